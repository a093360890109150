//! The PFC watchdog: it finds a lane that holds packets and stays paused, and drops its packets until the pause ends.
//!
//! Pauses spread, so a lane may stall through no fault of its peer. A router that pauses a lane for a real backlog
//! therefore vouches for the pause in a progress report, which says how long the backlog has been stalled. So only the
//! port next to a pause storm fires, and congestion fires none. In a deadlock, where all routers vouch for each other,
//! the watchdogs fire later.
//!
//! The lanes of parity's paths always have a watchdog, with a far shorter tick. A segment can spare the path through a
//! storm, but not the others to which its pauses would spread. Those lanes cannot deadlock, so one that is vouched for
//! never fires.

use xorfabric_proto::wire::progress::Progress;
use xorfabric_proto::{Lane, LaneSet};

use super::Env;

/// The number of ticks in the watchdog's timeout.
pub(crate) const TICKS: u8 = 16;
/// The number of ticks for which a peer's progress report stays valid.
const VOUCHED_TICKS: u8 = TICKS / 2;

/// The number of ticks in the timeout of the paths' lanes.
const PATH_TICKS: u8 = 6;

/// The watchdog's state for one egress port.
#[derive(Default)]
pub(super) struct Watch {
    /// Each lane's packet count at the last tick. `still` has the ticks since the lane, or what it waits for, moved.
    packets: Box<[u64; Lane::COUNT]>,
    still: [u8; Lane::COUNT],
    /// For each lane, the ticks for which the peer's progress report is still valid.
    vouched: [u8; Lane::COUNT],
    pub(super) dropping: LaneSet,
    /// The progress report that has yet to be sent to the peer.
    pub(super) owed: Option<Progress>,
}

impl Watch {
    pub(super) fn still(&self, lane: Lane) -> u8 {
        self.still[lane.index()]
    }

    /// Ends a tick for `lane`, which has sent `packets` in total. `is_stuck` says whether it has frames and is paused.
    pub(super) fn tick(
        &mut self,
        env: &mut Env,
        lane: Lane,
        packets: u64,
        is_stuck: bool,
        is_path: bool,
    ) {
        let (still, vouched) = (&mut self.still[lane.index()], &mut self.vouched[lane.index()]);
        let has_moved = std::mem::replace(&mut self.packets[lane.index()], packets) != packets;
        *still =
            if has_moved || !is_stuck || self.dropping.contains(lane) { 0 } else { *still + 1 };
        *vouched = vouched.saturating_sub(1);
        let timeout = match (is_path, *vouched) {
            (true, _) => PATH_TICKS,
            (false, 0) => TICKS,
            (false, _) => 2 * TICKS,
        };
        if *still > timeout {
            env.counters.watchdog_detections += u64::from(self.dropping.is_empty());
            self.dropping.insert(lane);
        } else if *still == TICKS + TICKS / 2 {
            // The engine looks for a deadlock before dropping breaks it.
            env.link_changed_at = env.link_changed_at.min(env.now);
        }
    }

    /// Stops dropping on the lanes that are no longer `paused`.
    pub(super) fn review(&mut self, env: &mut Env, paused: LaneSet) {
        let was_dropping = !self.dropping.is_empty();
        self.dropping = self.dropping.within(paused);
        env.counters.watchdog_restores += u64::from(was_dropping && self.dropping.is_empty());
    }

    /// Adds `progress` to the report that the peer is owed.
    pub(super) fn owe(&mut self, progress: Progress) {
        for lane in progress.lanes.iter() {
            let owed = self.owed.get_or_insert(progress);
            owed.lanes.insert(lane);
            owed.ticks[lane.index()] = progress.ticks[lane.index()];
        }
    }

    pub(super) fn on_progress(&mut self, progress: Progress) {
        for lane in progress.lanes.iter().map(Lane::index) {
            self.still[lane] = self.still[lane].min(progress.ticks[lane]);
            self.vouched[lane] = VOUCHED_TICKS;
        }
    }
}
