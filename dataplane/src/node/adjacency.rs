//! The adjacency check: how a router that runs as its own process verifies the router at the other end of a link.
//!
//! Each hello carries its sender's `RouterIdentity`. The link is *closed* until the peer is the right router with the
//! same tables, a pause frame and a tagged frame of the fabric's full length have come from it, and it has heard of
//! this router's current incarnation. A port takes no packets from a closed link, and counts the peer as silent.

use std::fmt;

use serde::{Deserialize, Serialize};
use xorfabric_proto::settings::{FlowControlKind, PauseEncoding};
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::ethernet::{self, MIN_FRAME, Mac, TAGGED_LEN};
use xorfabric_proto::wire::hello::{self, RouterIdentity};
use xorfabric_proto::wire::own;
use xorfabric_proto::wire::pfc::Pause;
use xorfabric_proto::{Lane, RouterId};

use super::Env;
use crate::pool::Frame;

/// A trial frame counts as lost for good once this many hellos have arrived without it.
const MOST_TRIES: u8 = 5;
/// Even a busy link gets a hello after this many hello intervals, in case its cable has been moved.
const IDENTITY_EVERY: u32 = 50;

/// Why a link stays closed, though hellos come over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mismatch {
    /// The link leads to this router, which is not the expected one.
    Cable(RouterId),
    /// The router at the far end has different tables.
    Settings,
    /// Pause frames do not arrive.
    Pauses,
    /// Frames with a payload of this many bytes do not arrive.
    LongFrames(usize),
    /// Frames arrive without their priority tags.
    Tags,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cable(other) => {
                write!(f, "it is cabled to {other}; move the cable, or mend the port's `interface`")
            }
            Self::Settings => {
                f.write_str("its far end has other settings; give both routers the same `control`")
            }
            Self::Pauses => f.write_str(
                "pause frames do not arrive, since a NIC or a bridge takes them; \
                 set `flow_control.pause_encoding = \"private\"`",
            ),
            Self::Tags => f.write_str(
                "frames arrive without their priority tags; give the interface that sends them \
                 `ethtool -K ITS_NAME txvlan off`, or use af_packet",
            ),
            Self::LongFrames(mtu) => write!(
                f,
                "long frames do not arrive; give all that carries them room for an MTU of {mtu}"
            ),
        }
    }
}

pub(super) struct Adjacency {
    /// This router's identity. It also holds the peer's incarnation, and whether this router accepts that peer.
    own: RouterIdentity,
    expected: RouterId,
    pauses: Option<PauseEncoding>,
    mtu: usize,
    /// Whether the router has received its whole configuration, and so may open links.
    pub(super) is_invited: bool,
    is_open: bool,
    pub(super) mismatch: Option<Mismatch>,

    has_pause: bool,
    /// Whether the last long trial frame kept its priority tag, or `None` until one has arrived.
    has_tags: Option<bool>,
    tries: u8,
    is_accepted: bool,
    /// The number of trial frames already sent ahead of the next hello.
    trials_sent: u8,
    ticks: u32,
}

impl Adjacency {
    pub(super) fn new(common: &Common, own: RouterIdentity, expected: RouterId) -> Self {
        let pauses = !common.lossless.is_empty() && common.flow_control != FlowControlKind::Credit;
        Self {
            own,
            expected,
            pauses: pauses.then_some(common.pause_encoding),
            mtu: common.fabric_mtu,
            is_invited: false,
            is_open: false,
            mismatch: None,
            has_pause: !pauses,
            has_tags: None,
            tries: 0,
            is_accepted: false,
            trials_sent: 0,
            ticks: 0,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Ends a hello interval, and returns whether a hello is due even on a busy link.
    pub(super) fn tick(&mut self) -> bool {
        self.ticks = (self.ticks + 1) % IDENTITY_EVERY;
        self.ticks == 0
    }

    /// Returns the next trial frame, if one must precede the pending hello. The trial pause frame pauses no lane.
    pub(super) fn trial(&mut self, env: &mut Env, source: Mac) -> Option<Frame> {
        let count = if self.is_accepted { 0 } else { 1 + u8::from(self.pauses.is_some()) };
        (self.trials_sent < count).then_some(())?;
        self.trials_sent += 1;
        let Some(encoding) = self.pauses.filter(|_| self.trials_sent == 1) else {
            let frame = env.blank_frame(TAGGED_LEN + self.mtu)?;
            let bytes = env.pool.bytes_mut(&frame);
            ethernet::emit_addresses(bytes, own::NEXT_NODE, source);
            ethernet::emit_tagged(bytes, Lane::default(), ethernet::XORFABRIC);
            hello::emit_trial(&mut bytes[TAGGED_LEN..]);
            return Some(frame);
        };
        let frame = env.blank_frame(MIN_FRAME)?;
        Pause::default().emit(source, encoding, env.pool.bytes_mut(&frame).first_chunk_mut()?);
        Some(frame)
    }

    /// Returns the identity for a hello that is about to be sent, and restarts the count of trial frames.
    pub(super) fn identity(&mut self) -> RouterIdentity {
        self.trials_sent = 0;
        self.own
    }

    /// Notes a control frame other than a hello. Returns whether the port has no further use for the frame.
    pub(super) fn absorbs(&mut self, frame: &[u8]) -> bool {
        if Pause::of_frame(frame).is_some() {
            self.has_pause = true;
            return false;
        }
        let trial = own::link_message(frame).filter(|payload| hello::is_trial(payload));
        if let Some(payload) = trial.filter(|payload| payload.len() >= self.mtu) {
            self.has_tags = Some(frame.len() - payload.len() == TAGGED_LEN);
        }
        trial.is_some() || !self.is_open
    }

    /// Checks the identity in a hello. Returns whether it shows a new incarnation of the peer.
    pub(super) fn on_identity(&mut self, identity: Option<RouterIdentity>) -> bool {
        let wrong = match identity {
            _ if !self.is_invited => return false,
            Some(identity) if identity.router != self.expected => {
                Err(Mismatch::Cable(identity.router))
            }
            Some(identity) if identity.fabric == self.own.fabric => Ok(identity),
            _ => Err(Mismatch::Settings),
        };
        let Ok(identity) = wrong else {
            (self.is_open, self.is_accepted, self.own.accepts) = (false, false, false);
            self.mismatch = wrong.err();
            return false;
        };
        let is_new = self.own.knows != identity.incarnation;
        let accepts = self.has_pause && self.has_tags == Some(true);
        (self.own.knows, self.own.accepts) = (identity.incarnation, accepts);
        self.tries = if is_new || accepts { 0 } else { self.tries.saturating_add(1) };
        let lacking = match (self.has_pause, self.has_tags) {
            (false, _) => Mismatch::Pauses,
            (_, None) => Mismatch::LongFrames(self.mtu),
            _ => Mismatch::Tags,
        };
        self.mismatch = (self.tries >= MOST_TRIES).then_some(lacking);
        let knows_us = identity.knows == self.own.incarnation;
        (self.is_open, self.is_accepted) = (knows_us && accepts, knows_us && identity.accepts);
        is_new
    }
}
