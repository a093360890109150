//! Flow control, hop by hop.
//!
//! To add a mechanism, write a file that implements [`FlowControl`], and add it to [`Flow`].

mod pfc;
mod tail_drop;

use enum_dispatch::enum_dispatch;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::{Lane, LaneSet, Time};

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
    TailDrop,
}

impl Flow {
    pub(super) fn new(common: &Common, port: &PortTable) -> Self {
        match common.flow_control {
            FlowControlKind::Pfc => Pfc::new(common, port).into(),
            _ => TailDrop::default().into(),
        }
    }
}
