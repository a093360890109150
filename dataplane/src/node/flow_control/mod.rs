//! Flow control, hop by hop.
//!
//! To add a mechanism, write a file that implements [`FlowControl`], and add it to [`AnyFlowControl`].

mod buffer;
mod credit;
mod fine_pfc;
mod pfc;
mod tail_drop;

use enum_dispatch::enum_dispatch;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::{Lane, LaneSet, NodeId, Time};

pub use self::buffer::BufferUse;
pub(crate) use self::buffer::SharedBuffer;
use self::credit::Credit;
use self::fine_pfc::FinePfc;
use self::pfc::Pfc;
use self::tail_drop::TailDrop;
use super::Env;
use crate::pool::Frame;

/// A count of bytes for each lane of an ingress port.
pub(crate) type Charges = [u64; Lane::COUNT];

/// Flow control for both directions of one port: what the peer may send us, and what we may send it.
#[enum_dispatch]
pub(crate) trait FlowControl {
    /// Charges arriving `bytes` to `lane`. If there is no room, charges nothing and returns false. A lossless lane may
    /// draw on the router's `buffer`.
    fn admit(&mut self, lane: Lane, bytes: u64, buffer: &mut SharedBuffer) -> bool;

    /// Returns the bytes that could be charged to `lane` with no side effect, whether in one admission or in many. The
    /// switch admits frames together up to that amount. Zero is always a correct result.
    fn quiet_room(&self, lane: Lane, buffer: &SharedBuffer) -> u64;

    /// Undoes admissions, once their frames have left the node.
    fn release(&mut self, lane: Lane, bytes: u64, buffer: &mut SharedBuffer);

    /// Returns the bytes that are charged to `lane`.
    fn charged(&self, lane: Lane) -> u64;

    /// Returns whether the peer's `lane` is paused or out of credit, and stays so while these `charges` remain.
    fn holds_peer(&self, lane: Lane, charges: &Charges) -> bool;

    /// Returns whether the peer's `lane` may now be paused or out of credit because of its backlog here.
    fn may_hold_peer(&self, lane: Lane) -> bool {
        self.holds_peer(lane, &[u32::MAX.into(); Lane::COUNT])
    }

    /// Returns our lanes that are paused or out of credit, and so may not send until the peer allows it.
    fn paused(&self) -> LaneSet;

    /// Returns the paused lanes, plus those whose rate limit is so low that they are as good as paused.
    #[inline]
    fn nearly_paused(&self) -> LaneSet {
        self.paused()
    }

    /// Returns all lanes that may not send now: the paused ones, plus those that a rate limit delays.
    #[inline]
    fn rate_limited(&self) -> LaneSet {
        self.paused()
    }

    /// Returns the total time, up to `now`, for which any lane has been paused or out of credit.
    fn paused_time(&self, now: Time) -> Time;

    /// Returns the total time, up to `_now`, for which `_lane` has been paused or out of credit.
    fn lane_paused_time(&self, _now: Time, _lane: Lane) -> Time {
        Time::ZERO
    }

    /// Returns whether the mechanism needs calls to [`Self::arrived`], [`Self::sent`], [`Self::sign`] and
    /// [`Self::allowed_frames`].
    fn counts_frames(&self) -> bool {
        false
    }

    /// Notes a frame that has come on a lane, whatever then becomes of it.
    fn arrived(&mut self, _now: Time, _lane: Lane, _frame: &[u8]) {}

    /// Writes the mechanism's piggybacked data into a tagged frame that is about to start.
    fn sign(&mut self, _now: Time, _frame: &mut [u8]) {}

    /// Notes frames that have been started on a lane.
    fn sent(&mut self, _now: Time, _lane: Lane, _bytes: usize) {}

    /// Returns how many frames a lane that is not paused may start at once.
    fn allowed_frames(&self, _lane: Lane) -> usize {
        usize::MAX
    }

    /// Returns the bytes of a lane that are known to be on the link, or to wait at its far end.
    fn held_by_peer(&self, _lane: Lane) -> u64 {
        0
    }

    /// Returns the lanes that the peer has been told to pause, for a hello to repeat.
    fn pauses(&self) -> LaneSet {
        LaneSet::EMPTY
    }

    /// Applies the paused lanes that the peer's hello lists. Any other lane resumes.
    fn confirm_pauses(&mut self, _now: Time, _paused: LaneSet) {}

    /// Sends the peer the full flow control state again, since it may have missed any frame.
    fn restart(&mut self) {}

    /// Resets the state that is shared with the peer, because the peer has restarted.
    fn forget_peer(&mut self, _now: Time) {}

    /// Sets the peer's lanes that a pause storm keeps from sending, whatever their backlog.
    fn set_storm(&mut self, _lanes: LaneSet) {}

    /// Applies a change to the link. Room that frames in flight may need is never taken away.
    fn retune(&mut self, _port: &PortTable) {}

    /// Handles a control frame from the peer. Returns false if the frame does not belong to this mechanism.
    fn on_control(&mut self, now: Time, frame: &[u8]) -> bool;

    /// Returns when [`Self::poll_control`] next has work.
    fn deadline(&self) -> Time;

    /// Runs the timers, and returns the control frame that the peer must be sent, if any. If there is none, a packet
    /// follows unless all of the `waiting` lanes are paused or rate-limited.
    fn poll_control(&mut self, env: &mut Env, source: Mac, waiting: LaneSet) -> Option<Frame>;
}

#[enum_dispatch(FlowControl)]
// A tag of its own is quicker to read than one that is hidden in a field.
#[repr(u8)]
pub(crate) enum AnyFlowControl {
    Pfc,
    FinePfc,
    Credit,
    TailDrop,
}

impl AnyFlowControl {
    pub(super) fn new(common: &Common, node: NodeId, port: &PortTable) -> Self {
        match common.flow_control {
            FlowControlKind::Pfc | FlowControlKind::FPfc => FinePfc::new(common, node, port)
                .map_or_else(|| Pfc::new(common, port).into(), Self::from),
            FlowControlKind::Credit if !common.lossless.is_empty() => {
                Credit::new(common, port).into()
            }
            _ => TailDrop::default().into(),
        }
    }
}
