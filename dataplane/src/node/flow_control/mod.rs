//! Flow control, hop by hop.
//!
//! To add a mechanism, write a file that implements [`FlowControl`], and add it to [`AnyFlowControl`].

mod credit;
mod fine_pfc;
mod pfc;
mod tail_drop;

use enum_dispatch::enum_dispatch;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::{Lane, LaneSet, NodeId, Time};

use self::credit::Credit;
use self::fine_pfc::FinePfc;
use self::pfc::Pfc;
use self::tail_drop::TailDrop;
use super::Env;
use crate::pool::Frame;

/// Bytes for each lane of an ingress port.
pub(crate) type Charges = [u64; Lane::COUNT];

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

    /// Whether the peer's `lane` is stopped, and stays so for as long as these `charges` remain.
    fn holds_peer(&self, lane: Lane, charges: &Charges) -> bool;

    /// Whether the peer's `lane` may be stopped now, for its backlog here.
    fn may_hold_peer(&self, lane: Lane) -> bool {
        self.holds_peer(lane, &[u32::MAX.into(); Lane::COUNT])
    }

    /// The lanes on which we may not send until the peer says so.
    fn paused(&self) -> LaneSet;

    /// Those, and the ones that are as good as blocked.
    #[inline]
    fn nearly_paused(&self) -> LaneSet {
        self.paused()
    }

    /// Those, and the ones that only wait for their next frame's time.
    #[inline]
    fn rate_limited(&self) -> LaneSet {
        self.paused()
    }

    /// For how long, up to `now`, any lane has been blocked.
    fn paused_time(&self, now: Time) -> Time;

    /// The same for one lane.
    fn lane_paused_time(&self, _now: Time, _lane: Lane) -> Time {
        Time::ZERO
    }

    /// Whether it needs [`Self::arrived`], [`Self::sent`], [`Self::sign`] and [`Self::allowed_frames`].
    fn counts_frames(&self) -> bool {
        false
    }

    /// Notes a frame that has come on a lane, whatever then becomes of it.
    fn arrived(&mut self, _now: Time, _lane: Lane, _frame: &[u8]) {}

    /// Adds what it has to say to a tagged frame that is about to start.
    fn sign(&mut self, _now: Time, _frame: &mut [u8]) {}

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

    /// Starts afresh with a peer that has.
    fn forget_peer(&mut self, _now: Time) {}

    /// Keeps these lanes of the peer from sending, whatever they hold.
    fn set_storm(&mut self, _lanes: LaneSet) {}

    /// Follows a change to the link. Room that frames in flight may need is never taken away.
    fn retune(&mut self, _port: &PortTable) {}

    /// Reads a control frame from the peer. False if it is not this mechanism's.
    fn on_control(&mut self, now: Time, frame: &[u8]) -> bool;

    /// When [`Self::poll_control`] has work.
    fn deadline(&self) -> Time;

    /// Runs the timers, and gives the frame that the peer must be sent, if any. Without one, a
    /// packet follows if any of the `waiting` lanes is not withheld.
    fn poll_control(&mut self, env: &mut Env, source: Mac, waiting: LaneSet) -> Option<Frame>;
}

#[enum_dispatch(FlowControl)]
#[expect(clippy::large_enum_variant, reason = "a box would cost each packet an indirection")]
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
