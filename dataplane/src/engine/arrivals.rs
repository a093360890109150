//! The frames in flight on links, in a calendar queue (Brown, 1988).
//!
//! Time is cut into days. What is due on a coming day is only appended to that day's list, which is sorted
//! when the day begins. All of a day's frames are then known at once, and can be fetched into the cache together.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

use xorfabric_proto::Time;

/// The number of days that have a list. The entries of later days wait in a heap.
const DAYS: usize = u128::BITS as usize;
const FIRST_CAPACITY: usize = 64;

/// A queue of events by time. Events of the same time keep the order in which they were added.
pub(super) struct Arrivals<T> {
    /// The base-2 logarithm of a day's length in nanoseconds.
    shift: u32,
    today: u64,
    /// The entries of today and of earlier days, in order.
    current: VecDeque<Entry<T>>,
    /// The earliest time and the entries of each coming day, by its number modulo [`DAYS`]. `busy_days` has a bit for
    /// each day that has entries.
    days: Box<[(Time, Vec<Entry<T>>); DAYS]>,
    busy_days: u128,
    later: BinaryHeap<Entry<T>>,
    /// The time of the earliest entry after today.
    next: Time,
    added: u64,
    len: usize,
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
    /// Compares in reverse, since the heap returns its greatest entry first.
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
    /// Returns an empty queue, which is quickest if most items are added about this far `ahead` of their time.
    pub(super) fn new(ahead: Time) -> Self {
        Self {
            shift: (ahead.as_nanos() / (DAYS as u64 / 4)).max(1).ilog2(),
            today: 0,
            current: VecDeque::with_capacity(FIRST_CAPACITY),
            days: Box::new(std::array::from_fn(|_| {
                (Time::NEVER, Vec::with_capacity(FIRST_CAPACITY))
            })),
            busy_days: 0,
            later: BinaryHeap::with_capacity(DAYS * FIRST_CAPACITY),
            next: Time::NEVER,
            added: 0,
            len: 0,
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, at: Time, item: T) {
        (self.added, self.len) = (self.added + 1, self.len + 1);
        let (day, entry) = (at.as_nanos() >> self.shift, Entry { at, order: self.added, item });
        if day <= self.today {
            if self.current.len() == self.current.capacity() {
                self.grow();
            }
            return match self.current.back().is_none_or(|last| last.at <= at) {
                true => self.current.push_back(entry),
                false => {
                    self.current.insert(self.current.partition_point(|other| other.at <= at), entry)
                }
            };
        }
        self.next = self.next.min(at);
        if day - self.today >= DAYS as u64 {
            return self.later.push(entry);
        }
        self.append(day as usize % DAYS, entry);
    }

    #[inline(always)]
    fn append(&mut self, place: usize, entry: Entry<T>) {
        let (earliest, list) = &mut self.days[place];
        (*earliest, self.busy_days) = (entry.at.min(*earliest), self.busy_days | 1 << place);
        list.push(entry);
        if list.len() == list.capacity() {
            self.grow();
        }
    }

    /// Grows all lists at once, since any day may be as busy as the busiest so far.
    #[cold]
    fn grow(&mut self) {
        let capacity =
            2 * self.days.iter().map(|day| day.1.len()).fold(self.current.len(), usize::max);
        self.days.iter_mut().for_each(|day| day.1.reserve_exact(capacity - day.1.len()));
        self.current.reserve_exact(capacity.saturating_sub(self.current.len()));
    }

    #[inline]
    pub(super) fn next_time(&self) -> Time {
        self.current.front().map_or(self.next, |entry| entry.at)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Returns all items, in no order.
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        let coming = self.days.iter().flat_map(|day| &day.1);
        self.current.iter().chain(coming).chain(&self.later).map(|entry| &entry.item)
    }

    /// Removes and returns the earliest item. Most items are passed to `foresee` a little before their turn.
    #[inline(always)]
    pub(super) fn pop(&mut self, foresee: impl FnMut(&T)) -> Option<T> {
        if self.current.is_empty() {
            self.begin_day(foresee);
        }
        let entry = self.current.pop_front()?;
        self.len -= 1;
        Some(entry.item)
    }

    #[inline(never)]
    fn begin_day(&mut self, foresee: impl FnMut(&T)) {
        if self.len == 0 {
            return;
        }
        self.today = self.next.as_nanos() >> self.shift;
        let place = self.today as usize % DAYS;
        while self.later.peek().is_some_and(|entry| entry.at.as_nanos() >> self.shift == self.today)
            && let Some(entry) = self.later.pop()
        {
            self.append(place, entry);
        }
        let spare = std::mem::take(&mut self.current).into();
        let (_, mut list) = std::mem::replace(&mut self.days[place], (Time::NEVER, spare));
        list.iter().map(|entry| &entry.item).for_each(foresee);
        list.sort_unstable_by_key(Entry::key);
        (self.current, self.busy_days) = (list.into(), self.busy_days & !(1 << place));
        let idle_days = self.busy_days.rotate_right(place as u32).trailing_zeros() as usize;
        let later = self.later.peek().map_or(Time::NEVER, |entry| entry.at);
        self.next = self.days[(place + idle_days) % DAYS].0.min(later);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use xorfabric_proto::random::Rng;

    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_set_however_far_ahead_things_are_added() {
        let mut rng = Rng::new(1, "arrivals", 0);
        for ahead in [0, 100, 5000, 1 << 40] {
            let (mut calendar, mut plain, mut now) =
                (Arrivals::new(Time::nanos(ahead)), BTreeSet::new(), Time::ZERO);
            for number in 0..20_000 {
                if rng.below(2) == 0 {
                    let reach = 1 << rng.below(18);
                    let at = now + Time::nanos(rng.below(reach));
                    calendar.push(at, number);
                    plain.insert((at, number));
                } else {
                    let first = plain.pop_first();
                    assert_eq!(calendar.next_time(), first.map_or(Time::NEVER, |first| first.0));
                    assert_eq!(calendar.pop(|_| {}), first.map(|first| first.1));
                    now = first.map_or(now, |first| first.0);
                }
                assert_eq!([calendar.len(), calendar.iter().count()], [plain.len(); 2]);
            }
        }
    }
}
