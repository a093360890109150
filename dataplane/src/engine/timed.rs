//! A priority queue by time, in which items of the same time keep the order in which they were added.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use xorfabric_proto::Time;

pub(super) struct TimedQueue<T> {
    heap: BinaryHeap<Entry<T>>,
    added: u64,
}

struct Entry<T> {
    at: Time,
    number: u64,
    item: T,
}

impl<T> Ord for Entry<T> {
    /// Compares in reverse, since the heap returns its greatest entry first.
    fn cmp(&self, other: &Self) -> Ordering {
        (other.at, other.number).cmp(&(self.at, self.number))
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl<T> Eq for Entry<T> {}

impl<T> TimedQueue<T> {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self { heap: BinaryHeap::with_capacity(capacity), added: 0 }
    }

    #[inline]
    pub(super) fn push(&mut self, at: Time, item: T) {
        self.added += 1;
        self.heap.push(Entry { at, number: self.added, item });
    }

    #[inline]
    pub(super) fn next_time(&self) -> Time {
        self.heap.peek().map_or(Time::NEVER, |entry| entry.at)
    }

    /// Removes and returns the earliest item with its time, if that is no later than `time`.
    #[inline]
    pub(super) fn pop_until(&mut self, time: Time) -> Option<(Time, T)> {
        self.heap.peek().filter(|entry| entry.at <= time)?;
        self.heap.pop().map(|entry| (entry.at, entry.item))
    }

    pub(super) fn len(&self) -> usize {
        self.heap.len()
    }

    /// Returns all items, in no order.
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.heap.iter().map(|entry| &entry.item)
    }
}
