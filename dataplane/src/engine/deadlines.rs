//! When each node next has work.

use xorfabric_proto::Time;

/// A deadline in nanoseconds in the high half, and the index of its node in the low half.
type Key = u128;

/// One deadline for each node, in a tournament tree. A node moves its deadline with nearly every
/// frame, and in a heap each move would leave a stale entry behind.
pub(super) struct Deadlines {
    /// The tournament tree. Entry i is the earlier of entries 2i and 2i + 1. The second half has an entry for each
    /// node.
    tree: Vec<Key>,
}

impl Deadlines {
    pub(super) fn new(nodes: usize) -> Self {
        Self { tree: vec![Key::MAX; 2 * nodes.next_power_of_two()] }
    }

    /// Returns the earliest deadline and the index of its node.
    #[inline]
    pub(super) fn earliest(&self) -> (Time, usize) {
        (Time::nanos((self.tree[1] >> 64) as u64), self.tree[1] as u32 as usize)
    }

    #[inline(always)]
    pub(super) fn of(&self, node: usize) -> Time {
        Time::nanos((self.tree[self.tree.len() / 2 + node] >> 64) as u64)
    }

    #[inline]
    pub(super) fn set(&mut self, node: usize, deadline: Time) {
        let mut at = self.tree.len() / 2 + node;
        let mut winner = Key::from(deadline.as_nanos()) << 64 | node as Key;
        while at > 0 && self.tree[at] != winner {
            self.tree[at] = winner;
            winner = winner.min(self.tree[at ^ 1]);
            at /= 2;
        }
    }

    /// Moves the deadline of `node` forward to `time`, unless it is earlier already.
    #[inline(always)]
    pub(super) fn bring_forward(&mut self, node: usize, time: Time) {
        if time < self.of(node) {
            self.set(node, time);
        }
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::random::Rng;

    use super::*;

    #[test]
    fn the_tree_agrees_with_a_search() {
        let mut rng = Rng::new(1, "deadlines", 0);
        for nodes in [1, 2, 13, 40] {
            let (mut tree, mut plain) = (Deadlines::new(nodes), vec![Time::NEVER; nodes]);
            for _ in 0..1000 {
                let (node, deadline) =
                    (rng.below(nodes as u64) as usize, Time::nanos(rng.below(20)));
                tree.set(node, deadline);
                plain[node] = deadline;
                assert_eq!(Some(tree.earliest()), plain.iter().copied().zip(0..).min());
            }
        }
    }
}
