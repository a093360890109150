//! Strict priority, and then deficit round robin, among the lanes of a link.
//!
//! A lane is charged after it has sent, and may run into debt, because the length of a coded frame
//! is not known before its group is chosen.

use xorfabric_proto::table::{Common, RECOVERY_WEIGHT};
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::{Lane, LaneSet};

pub(crate) struct Scheduler {
    /// The lanes of each class that has strict priority, highest first.
    priority: Vec<LaneSet>,
    quantum: [i32; Lane::COUNT],
    credit: [i32; Lane::COUNT],
    turn: Lane,
    /// The lane that sends in this turn. Under age-based arbitration it may be another lane of the same class.
    pub(super) sender: Lane,
}

impl Scheduler {
    /// Returns a scheduler that serves the classes of `priority` first, and the other classes by their `weight`.
    pub(crate) fn new(common: &Common, priority: &[u8], weight: impl Fn(u8) -> u32) -> Self {
        let full = ethernet::wire_len(common.usual_frame()) as i32;
        let mut quantum = [full; Lane::COUNT];
        for &class in common.lanes.classes() {
            for lane in common.lanes.of_class(class) {
                quantum[lane.index()] = full * weight(class).clamp(1, 1000) as i32;
            }
        }
        let priority =
            priority.iter().map(|&class| common.lanes.of_class(class).collect()).collect();
        if let Some(recovery) = common.lanes.recovery() {
            quantum[recovery.index()] = (full / RECOVERY_WEIGHT as i32).max(1);
        }
        Self {
            priority,
            quantum,
            credit: [0; Lane::COUNT],
            turn: Lane::default(),
            sender: Lane::default(),
        }
    }

    /// Returns the lane among `ready` that sends next. [`Self::charge`] must follow.
    #[inline]
    pub(crate) fn pick(&mut self, ready: LaneSet) -> Option<Lane> {
        let urgent =
            self.priority.iter().map(|&lanes| ready.within(lanes)).find(|lanes| !lanes.is_empty());
        let ready = urgent.unwrap_or(ready);
        let mut lanes = ready.iter();
        let first = lanes.next()?;
        if lanes.next().is_none() {
            // A lane that has the link to itself takes nothing from the others, so it owes nothing.
            self.turn = first;
            self.sender = first;
            self.credit[first.index()] = 0;
            return Some(first);
        }
        while !ready.contains(self.turn) || self.credit[self.turn.index()] <= 0 {
            let credit = &mut self.credit[self.turn.index()];
            // Credit cannot be saved up while a lane is empty or paused.
            *credit = (*credit).min(0);
            let later = ready.bits().rotate_right(self.turn.index() as u32 + 1).trailing_zeros();
            self.turn = Lane::new(self.turn.index() + 1 + later as usize);
            self.credit[self.turn.index()] += self.quantum[self.turn.index()];
        }
        self.sender = self.turn;
        Some(self.turn)
    }

    /// Charges the picked lane for a frame of `len` bytes.
    #[inline]
    pub(crate) fn charge(&mut self, len: usize) {
        let credit = &mut self.credit[self.turn.index()];
        if *credit > 0 {
            *credit -= ethernet::wire_len(len) as i32;
        }
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::LanePlan;

    use super::*;

    /// Returns the wire bytes that each lane sends if always ready. `lens` pairs each lane with its frame length.
    fn shares(lens: &[(usize, usize)]) -> Vec<f64> {
        shares_with(lens, &[], |_| 1)
    }

    #[test]
    fn priority_comes_first_and_weights_share_the_rest() {
        let all = [(0, 1518), (1, 1518), (2, 1518)];
        assert_eq!(shares_with(&all, &[2, 1], |_| 1)[..2], [0.0, 0.0]);
        let sent = shares_with(&all[..2], &[2], |class| 1 + 2 * u32::from(class));
        assert!((sent[1] / sent[0] - 3.0).abs() < 0.001, "{sent:?}");
    }

    fn shares_with(lens: &[(usize, usize)], priority: &[u8], weight: fn(u8) -> u32) -> Vec<f64> {
        let lanes = LanePlan::new(&[0, 1, 2], 1, true).unwrap();
        let mut scheduler = Scheduler::new(
            &Common { fabric_mtu: 1500, lanes, ..Default::default() },
            priority,
            weight,
        );
        let ready = lens.iter().map(|&(lane, _)| Lane::new(lane)).collect();
        let mut sent = vec![0.0; lens.len()];
        for _ in 0..100_000 {
            let lane = scheduler.pick(ready).unwrap();
            let at = lens.iter().position(|entry| entry.0 == lane.index()).unwrap();
            scheduler.charge(lens[at].1);
            sent[at] += ethernet::wire_len(lens[at].1) as f64;
        }
        sent
    }

    #[test]
    fn classes_get_equal_bytes_whatever_their_frames() {
        let sent = shares(&[(0, 1518), (1, 64), (2, 700)]);
        assert!(sent.iter().all(|bytes| (bytes / sent[0] - 1.0).abs() < 0.001), "{sent:?}");
    }

    #[test]
    fn recovery_gets_its_small_share() {
        let sent = shares(&[(0, 1518), (7, 1518)]);
        assert!((sent[0] / sent[1] - RECOVERY_WEIGHT as f64).abs() < 0.5, "{sent:?}");
    }
}
