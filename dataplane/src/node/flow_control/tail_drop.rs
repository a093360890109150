//! No flow control. Every lane is lossy, so the egress port's buffer is the only limit.

use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::{Lane, LaneSet, Time};

use super::SharedBuffer;
use super::{Charges, Env, FlowControl, Frame};

#[derive(Default)]
pub(crate) struct TailDrop {
    charged: [u64; Lane::COUNT],
}

impl FlowControl for TailDrop {
    fn admit(&mut self, lane: Lane, bytes: u64, _: &mut SharedBuffer) -> bool {
        self.charged[lane.index()] += bytes;
        true
    }

    fn quiet_room(&self, _: Lane, _: &SharedBuffer) -> u64 {
        u64::MAX
    }

    fn release(&mut self, lane: Lane, bytes: u64, _: &mut SharedBuffer) {
        self.charged[lane.index()] -= bytes;
    }

    fn charged(&self, lane: Lane) -> u64 {
        self.charged[lane.index()]
    }

    fn holds_peer(&self, _: Lane, _: &Charges) -> bool {
        false
    }

    fn paused(&self) -> LaneSet {
        LaneSet::EMPTY
    }

    fn paused_time(&self, _: Time) -> Time {
        Time::ZERO
    }

    fn on_control(&mut self, _: Time, _: &[u8]) -> bool {
        false
    }

    fn deadline(&self) -> Time {
        Time::NEVER
    }

    fn poll_control(&mut self, _: &mut Env, _: Mac, _: LaneSet) -> Option<Frame> {
        None
    }
}
