//! A priority queue by time, in which items of the same time keep the order in which they were added.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

use xorfabric_proto::Time;

pub(super) struct TimedQueue<T> {
    /// The items that came in order, as those of one link do. The others are in `heap`.
    line: VecDeque<(Time, T)>,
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
        let (line, heap) = (VecDeque::with_capacity(capacity), BinaryHeap::with_capacity(capacity));
        Self { line, heap, added: 0 }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, at: Time, item: T) {
        if self.line.back().is_none_or(|last| last.0 <= at) {
            return self.line.push_back((at, item));
        }
        self.added += 1;
        self.heap.push(Entry { at, number: self.added, item });
    }

    #[inline]
    pub(super) fn next_time(&self) -> Time {
        let first = self.line.front().map_or(Time::NEVER, |first| first.0);
        self.heap.peek().map_or(first, |entry| entry.at.min(first))
    }

    /// Removes and returns the earliest item with its time, if that is no later than `time`.
    #[inline(always)]
    pub(super) fn pop_until(&mut self, time: Time) -> Option<(Time, T)> {
        // An item went to the heap for a later one in the line. So the line is not empty before the heap is, and of two
        // items with the same time, that in the line is the older.
        let first = self.line.front()?.0;
        if self.heap.peek().is_some_and(|entry| entry.at < first && entry.at <= time) {
            return self.heap.pop().map(|entry| (entry.at, entry.item));
        }
        (first <= time).then(|| self.line.pop_front())?
    }

    pub(super) fn len(&self) -> usize {
        self.line.len() + self.heap.len()
    }

    /// Returns all items, in no order.
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.line.iter().map(|(_, item)| item).chain(self.heap.iter().map(|entry| &entry.item))
    }
}
