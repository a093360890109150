//! The watchdog: it finds a lane that holds packets and stays blocked, and has them dropped until the
//! block ends.
//!
//! Pauses spread, so a lane may stand still for no fault of its peer. A router that blocks a lane for a real
//! backlog therefore vouches for that, and says for how long it has been still. So only the port next to a
//! storm fires, and congestion fires none. Where all vouch for each other in a deadlock, they fire later.

use xorfabric_proto::wire::progress::Progress;
use xorfabric_proto::{Lane, LaneSet};

use super::Env;

/// The watchdog's time has so many ticks.
pub(crate) const TICKS: u8 = 16;
/// For how many the peer's word holds.
const VOUCHED_TICKS: u8 = TICKS / 2;

/// The state of one egress port.
#[derive(Default)]
pub(super) struct Watch {
    /// For each lane: its packets at the last tick, and the ticks since it or what it waits for has moved.
    packets: [u64; Lane::COUNT],
    still: [u8; Lane::COUNT],
    /// The ticks for which the peer's word still holds.
    vouched: [u8; Lane::COUNT],
    pub(super) dropping: LaneSet,
    /// What the peer has yet to be told.
    pub(super) owed: Option<Progress>,
}

impl Watch {
    pub(super) fn still(&self, lane: Lane) -> u8 {
        self.still[lane.index()]
    }

    /// Ends a tick of a lane that has sent so many `packets` in all, and `is_stuck` or not.
    pub(super) fn tick(&mut self, env: &mut Env, lane: Lane, packets: u64, is_stuck: bool) {
        let (still, vouched) = (&mut self.still[lane.index()], &mut self.vouched[lane.index()]);
        let has_moved = std::mem::replace(&mut self.packets[lane.index()], packets) != packets;
        *still =
            if has_moved || !is_stuck || self.dropping.contains(lane) { 0 } else { *still + 1 };
        *vouched = vouched.saturating_sub(1);
        if *still > TICKS * if *vouched > 0 { 2 } else { 1 } {
            env.counters.watchdog_detections += u64::from(self.dropping.is_empty());
            self.dropping.insert(lane);
        } else if *still == TICKS + TICKS / 2 {
            // The engine looks for a deadlock before dropping breaks it.
            env.link_changed_at = env.link_changed_at.min(env.now);
        }
    }

    /// Restores the lanes that are no longer `paused`.
    pub(super) fn review(&mut self, env: &mut Env, paused: LaneSet) {
        let was_dropping = !self.dropping.is_empty();
        self.dropping = self.dropping.within(paused);
        env.counters.watchdog_restores += u64::from(was_dropping && self.dropping.is_empty());
    }

    pub(super) fn on_progress(&mut self, progress: Progress) {
        for lane in progress.lanes.iter().map(Lane::index) {
            self.still[lane] = self.still[lane].min(progress.ticks[lane]);
            self.vouched[lane] = VOUCHED_TICKS;
        }
    }
}
