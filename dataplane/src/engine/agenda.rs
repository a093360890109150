//! What happens next: frames that are on their way, and the nodes' deadlines.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use xorfabric_proto::Time;

/// Things that each happen once. Those of the same time keep the order in which they were added.
pub(super) struct Arrivals<T> {
    heap: BinaryHeap<Entry<T>>,
    added: u64,
}

struct Entry<T> {
    at: Time,
    order: u64,
    item: T,
}

impl<T> Entry<T> {
    fn key(&self) -> u128 {
        u128::from(self.at.as_nanos()) << 64 | u128::from(self.order)
    }
}

impl<T> Ord for Entry<T> {
    /// Reversed, since the heap gives the greatest first.
    fn cmp(&self, other: &Self) -> Ordering {
        other.key().cmp(&self.key())
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl<T> Eq for Entry<T> {}

impl<T> Arrivals<T> {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self { heap: BinaryHeap::with_capacity(capacity), added: 0 }
    }

    #[inline]
    pub(super) fn push(&mut self, at: Time, item: T) {
        self.added += 1;
        self.heap.push(Entry { at, order: self.added, item });
    }

    #[inline]
    pub(super) fn next_time(&self) -> Time {
        self.heap.peek().map_or(Time::NEVER, |entry| entry.at)
    }

    /// In no order.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &T> {
        self.heap.iter().map(|entry| &entry.item)
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<T> {
        self.heap.pop().map(|entry| entry.item)
    }
}

/// One deadline for each node, in a tournament tree. A node moves its deadline with nearly every
/// frame, and in a heap each move would leave a stale entry behind.
pub(super) struct Deadlines {
    /// Entry i is the earlier of 2i and 2i + 1. The second half are the nodes.
    tree: Vec<(Time, u32)>,
}

impl Deadlines {
    pub(super) fn new(nodes: usize) -> Self {
        Self { tree: vec![(Time::NEVER, 0); 2 * nodes.next_power_of_two()] }
    }

    /// The earliest deadline, and whose it is.
    #[inline]
    pub(super) fn earliest(&self) -> (Time, usize) {
        (self.tree[1].0, self.tree[1].1 as usize)
    }

    #[inline]
    pub(super) fn set(&mut self, node: usize, deadline: Time) {
        let mut at = self.tree.len() / 2 + node;
        let mut winner = (deadline, node as u32);
        while at > 0 && self.tree[at] != winner {
            self.tree[at] = winner;
            let rival = self.tree[at ^ 1];
            winner = if rival < winner { rival } else { winner };
            at /= 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::random::Rng;

    use super::*;

    #[test]
    fn arrivals_of_one_instant_keep_their_order() {
        let mut arrivals = Arrivals::with_capacity(0);
        (0..100).for_each(|n| arrivals.push(Time::nanos(n % 2), n));
        let expected = (0..100).step_by(2).chain((1..100).step_by(2));
        assert!(std::iter::from_fn(|| arrivals.pop()).eq(expected));
    }

    #[test]
    fn the_tree_agrees_with_a_search() {
        let mut rng = Rng::new(1, "deadlines", 0);
        for nodes in [1, 2, 13] {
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
