//! When each port of a switch next has work.

use xorfabric_proto::{PortId, Time};

/// The number of ports whose keys fill a cache line.
const GROUP: usize = 8;
/// Any later time counts as never. It is 73 years.
const LATEST: u64 = u64::MAX / GROUP as u64;

/// A time in nanoseconds times [`GROUP`], plus the place of its port in a group.
type Key = u64;

/// A time for each port. The ports are in groups, so that finding the earliest does not look at them all.
pub(super) struct DuePorts {
    groups: Vec<[Key; GROUP]>,
    /// The least key of each group.
    least: Vec<Key>,
    /// The earliest time and its port.
    first: (Time, PortId),
}

#[inline(always)]
fn time_of(key: Key) -> Time {
    if key / GROUP as u64 == LATEST { Time::NEVER } else { Time::nanos(key / GROUP as u64) }
}

impl DuePorts {
    pub(super) fn new(ports: usize) -> Self {
        let groups = ports.div_ceil(GROUP);
        Self {
            groups: vec![[Key::MAX; GROUP]; groups],
            least: vec![Key::MAX; groups],
            first: (Time::NEVER, PortId::default()),
        }
    }

    #[inline(always)]
    pub(super) fn of(&self, port: PortId) -> Time {
        time_of(self.groups.as_flattened()[port.index()])
    }

    /// Returns the earliest time and its port.
    #[inline(always)]
    pub(super) fn first(&self) -> (Time, PortId) {
        self.first
    }

    #[inline(always)]
    pub(super) fn set(&mut self, port: PortId, time: Time) {
        let (index, place) = (port.index() / GROUP, port.index() % GROUP);
        let key = time.as_nanos().min(LATEST) * GROUP as u64 + place as u64;
        let (group, least) = (&mut self.groups[index], &mut self.least[index]);
        if key <= std::mem::replace(&mut group[place], key) {
            *least = key.min(*least);
            if time < self.first.0 {
                self.first = (time, port);
            }
            return;
        }

        *least = group.iter().copied().fold(Key::MAX, Key::min);
        let (mut first_index, mut first_key) = (0, Key::MAX);
        for (index, &key) in self.least.iter().enumerate() {
            if key < first_key {
                (first_index, first_key) = (index, key);
            }
        }
        let port = first_index * GROUP + first_key as usize % GROUP;
        self.first = (time_of(first_key), PortId::new(port));
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::random::Rng;

    use super::*;

    #[test]
    fn it_agrees_with_a_search() {
        let mut rng = Rng::new(1, "due", 0);
        for ports in [1, 8, 9, 256] {
            let (mut due, mut plain) = (DuePorts::new(ports), vec![Time::NEVER; ports]);
            for _ in 0..5000 {
                let port = if rng.below(2) == 0 {
                    rng.below(ports as u64) as usize
                } else {
                    due.first().1.index() % ports
                };
                plain[port] =
                    if rng.below(3) == 0 { Time::NEVER } else { Time::nanos(rng.below(300)) };
                due.set(PortId::new(port), plain[port]);
                assert_eq!(due.of(PortId::new(port)), plain[port]);
                let (time, first) = due.first();
                assert_eq!(Some(&time), plain.iter().min());
                assert!(time == Time::NEVER || plain[first.index()] == time);
            }
        }
    }
}
