//! Flow control, hop by hop.
//!
//! To add a mechanism, write a file that implements [`FlowControl`], and add it to [`Flow`].

mod credit;
mod pfc;
mod tail_drop;

use enum_dispatch::enum_dispatch;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::{Lane, LaneSet, Time};

use self::credit::Credit;
use self::pfc::Pfc;
use self::tail_drop::TailDrop;
use super::Env;
use crate::pool::Frame;

/// Both directions of one port: what the peer may send us, and what we may send it.
#[enum_dispatch]
pub(crate) trait FlowControl {
    /// Charges arriving `bytes` to `lane`. If there is no room, charges nothing and gives false.
    fn admit(&mut self, lane: Lane, bytes: u64) -> bool;

    /// The bytes that `lane` could be charged with no other effect than that, whether in one admission
    /// or in many. The switch then admits frames together. Zero is always right.
    fn quiet_room(&self, lane: Lane) -> u64;

    /// Undoes admissions, once their frames have left the node.
    fn release(&mut self, lane: Lane, bytes: u64);

    /// The bytes that are charged to `lane`.
    fn charged(&self, lane: Lane) -> u64;

    /// Whether the peer's `lane` is stopped, and stays so for as long as `bytes` remain charged.
    fn holds_peer(&self, lane: Lane, bytes: u64) -> bool;

    /// The lanes on which we may not send.
    fn blocked(&self) -> LaneSet;

    /// For how long, up to `now`, any lane has been blocked.
    fn blocked_time(&self, now: Time) -> Time;

    /// Whether it needs [`Self::arrived`], [`Self::sent`] and [`Self::allowed_frames`].
    fn counts_frames(&self) -> bool {
        false
    }

    /// Notes a frame that has come on a lane, whatever then becomes of it.
    fn arrived(&mut self, _lane: Lane, _len: usize) {}

    /// Notes frames that have been started on a lane.
    fn sent(&mut self, _now: Time, _lane: Lane, _bytes: usize) {}

    /// How many frames a lane that is not blocked may start at once.
    fn allowed_frames(&self, _lane: Lane) -> usize {
        usize::MAX
    }

    /// The bytes of a lane that are known to be on the link, or to wait at its far end.
    fn held_by_peer(&self, _lane: Lane) -> u64 {
        0
    }

    /// The lanes that the peer has been told to pause, for a hello to repeat.
    fn pauses(&self) -> LaneSet {
        LaneSet::EMPTY
    }

    /// Takes those of the peer's hello.
    fn confirm_pauses(&mut self, _now: Time, _paused: LaneSet) {}

    /// Tells the peer all that it should know, since it may have missed any frame.
    fn restart(&mut self) {}

    /// Follows a change to the link. Room that frames in flight may need is never taken away.
    fn retune(&mut self, _port: &PortTable) {}

    /// Reads a control frame from the peer. False if it is not this mechanism's.
    fn handle_control(&mut self, now: Time, frame: &[u8]) -> bool;

    /// When [`Self::poll_control`] has work.
    fn deadline(&self) -> Time;

    /// Runs the timers, and gives the frame that the peer must be sent, if any.
    fn poll_control(&mut self, env: &mut Env, source: Mac) -> Option<Frame>;
}

#[enum_dispatch(FlowControl)]
pub(crate) enum Flow {
    Pfc,
    Credit,
    TailDrop,
}

impl Flow {
    pub(super) fn new(common: &Common, port: &PortTable) -> Self {
        match common.flow_control {
            FlowControlKind::Pfc => Pfc::new(common, port).into(),
            FlowControlKind::Credit if !common.lossless.is_empty() => {
                Credit::new(common, port).into()
            }
            _ => TailDrop::default().into(),
        }
    }
}
