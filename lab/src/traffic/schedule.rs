//! When each packet or flow is due. The schedule depends on the scenario alone, never on what the fabric does.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use xorfabric_proto::random::Rng;
use xorfabric_proto::{HostId, Time};

use crate::probe::Probe;
use crate::scenario::{Arrivals, Burst, Sender, Stream};

/// One sender of one stream.
struct Source<'a> {
    index: usize,
    stream: &'a Stream,
    sender: &'a Sender,
    rng: Rng,
    /// The mean nanoseconds between packets.
    gap: f64,
    /// When the next packet is due, in nanoseconds of the time that the stream is on.
    clock: f64,
    /// Where in its gap a constant source sends, from 0 to 1. It moves by `drift` with each packet.
    ///
    /// Real senders have clocks of their own. With fixed phases, sources of equal rate would meet in
    /// the same order for the whole run, and the seed would decide which waits or is dropped.
    phase: f64,
    drift: f64,
    /// The target that a constant source starts with. Otherwise all would send to the same host at once.
    first_target: u64,
    sequence: u64,
}

impl<'a> Source<'a> {
    fn new(seed: u64, index: usize, stream: &'a Stream, sender: &'a Sender, gap: f64) -> Self {
        let mut rng = Rng::new(seed, &stream.name, sender.host.index() as u64);
        let mut source = Self {
            index,
            stream,
            sender,
            gap,
            clock: 0.0,
            phase: rng.fraction(),
            drift: 0.0,
            first_target: rng.below(sender.target_count() as u64),
            sequence: 0,
            rng,
        };
        source.wind();
        source
    }

    /// Advances the phase. The phase sweeps from one end of the gap to the other and back, at a new speed each time.
    fn drift(&mut self) {
        let next = self.phase + self.drift;
        if self.drift != 0.0 && (0.0..1.0).contains(&next) {
            self.phase = next;
        } else {
            let speed = self.sender.drift * (0.5 + self.rng.fraction() / 2.0);
            self.drift = if self.phase < 0.5 { speed } else { -speed };
        }
    }

    /// Sets the clock for the packet with the current sequence number.
    fn wind(&mut self) {
        self.clock = match self.stream.arrivals {
            Arrivals::Constant => {
                self.drift();
                (self.sequence as f64 + self.phase) * self.gap
            }
            // The library's logarithm, unlike the system's, is the same on every machine.
            Arrivals::Poisson => self.clock - libm::log(1.0 - self.rng.fraction()) * self.gap,
        };
    }

    fn due(&self) -> Option<Time> {
        let on_time = Time::nanos(self.clock as u64);
        let off_time = self
            .stream
            .burst
            .map_or(Time::ZERO, |b| b.off * (on_time.as_nanos() / b.on.as_nanos()));
        Some(self.stream.start + on_time + off_time).filter(|&due| due < self.stream.stop)
    }

    fn take(&mut self, due: Time) -> Probe {
        let targets = self.sender.target_count() as u64;
        let target = match self.stream.arrivals {
            Arrivals::Constant => (self.first_target + self.sequence) % targets,
            // Taking turns would make what each target sees smoother than Poisson.
            Arrivals::Poisson => self.rng.below(targets),
        };
        let to = self.sender.target(target as usize);
        let probe =
            Probe { stream: self.index, from: self.sender.host, to, sequence: self.sequence, due };
        self.sequence += 1;
        self.wind();
        probe
    }

    /// Returns the expected number of packets that are left, including the next one.
    fn remaining(&self) -> f64 {
        let span = (self.stream.stop - self.stream.start).as_nanos();
        let on_time = self.stream.burst.map_or(span, |Burst { on, off }| {
            let (on, period) = (on.as_nanos(), (on + off).as_nanos());
            span / period * on + (span % period).min(on)
        });
        ((on_time as f64 - self.clock) / self.gap).ceil().max(1.0)
    }
}

/// All packets of a scenario, in the order in which they are due.
pub(crate) struct Schedule<'a> {
    sources: Vec<Source<'a>>,
    next: BinaryHeap<Reverse<(Time, usize)>>,
}

impl<'a> Schedule<'a> {
    pub(crate) fn new(streams: &'a [Stream], seed: u64) -> Self {
        Self::of(streams.iter().enumerate().filter(|(_, stream)| stream.is_packets()), seed)
    }

    /// Returns the schedule of the packet or flow arrivals of those `streams` that have a rate. Each
    /// stream comes with its index.
    pub(super) fn of(streams: impl Iterator<Item = (usize, &'a Stream)>, seed: u64) -> Self {
        let of_stream = |(index, stream): (usize, &'a Stream)| {
            let gap = stream.gap();
            stream.senders.iter().filter_map(move |sender| {
                Some(Source::new(seed, index, stream, sender, gap? / sender.share))
            })
        };
        Self::of_sources(streams.flat_map(of_stream).collect())
    }

    /// Returns the schedule of the incasts of one `stream`, which has this `index`. Only their times have a meaning.
    /// They are as frequent as gives each sender its rate on average.
    pub(super) fn of_incasts(index: usize, stream: &'a Stream, seed: u64) -> Self {
        let share = stream.fan_in.unwrap_or(1) as f64 / stream.senders.len() as f64;
        let source = stream.senders.first().zip(stream.gap());
        Self::of_sources(Vec::from_iter(
            source.map(|(sender, gap)| Source::new(seed, index, stream, sender, gap * share)),
        ))
    }

    fn of_sources(sources: Vec<Source<'a>>) -> Self {
        let next = sources
            .iter()
            .enumerate()
            .filter_map(|(i, source)| Some(Reverse((source.due()?, i))))
            .collect();
        Self { sources, next }
    }

    /// Leaves out the senders that are not `here`.
    pub(crate) fn only(mut self, here: impl Fn(HostId) -> bool) -> Self {
        self.next.retain(|next| here(self.sources[next.0.1].sender.host));
        self
    }

    pub(crate) fn next_due(&self) -> Time {
        self.next.peek().map_or(Time::NEVER, |next| next.0.0)
    }

    /// Returns the mean number of packets in a second while all sources are on.
    pub(crate) fn peak_rate(&self) -> f64 {
        self.sources.iter().map(|source| 1e9 / source.gap).sum()
    }

    /// Removes and returns all packets up to `time`, source by source. That is much quicker than by their times.
    pub(crate) fn take_until(&mut self, time: Time) -> Vec<Probe> {
        let mut due_sources = Vec::new();
        while self.next_due() <= time {
            due_sources.extend(self.next.pop().map(|Reverse((_, index))| index));
        }
        due_sources.sort_unstable();
        let mut probes = Vec::new();
        for index in due_sources {
            let source = &mut self.sources[index];
            while let Some(due) = source.due() {
                if due > time {
                    self.next.push(Reverse((due, index)));
                    break;
                }
                probes.push(source.take(due));
            }
        }
        probes
    }

    /// Returns about how many packets are left. Counting them could take longer than the run.
    pub(crate) fn remaining(&self) -> u64 {
        self.next.iter().map(|next| self.sources[next.0.1].remaining()).sum::<f64>() as u64
    }
}

impl Iterator for Schedule<'_> {
    type Item = Probe;

    fn next(&mut self) -> Option<Probe> {
        let mut first = self.next.peek_mut()?;
        let Reverse((due, index)) = *first;
        let probe = self.sources[index].take(due);
        match self.sources[index].due() {
            Some(due) => *first = Reverse((due, index)),
            None => _ = PeekMut::pop(first),
        }
        Some(probe)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::testing::streams;

    fn probes(keys: &str) -> Vec<Probe> {
        let streams = streams(keys);
        let schedule = Schedule::new(&streams, 1);
        let expected = schedule.remaining() as f64;
        let probes: Vec<_> = schedule.collect();
        assert!(probes.is_sorted_by_key(|probe| probe.due));
        assert!(
            (probes.len() as f64 / expected - 1.0).abs() < 0.02,
            "{} of {expected}",
            probes.len()
        );
        probes
    }

    #[test]
    fn a_constant_source_has_its_exact_rate_and_spreads_evenly() {
        let probes = probes("from='h1', to=['h0','h1','h2','h3'], rate='12M', size=1000");
        let count = |host| probes.iter().filter(|probe| probe.to.index() == host).count();
        assert_eq!([0, 1, 2, 3].map(count), [1000, 0, 1000, 1000]);
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let probes = probes("from='h0', to='h1', rate='80M', size=500, arrivals='poisson'");
        let long =
            probes.windows(2).filter(|pair| pair[1].due - pair[0].due > Time::micros(100)).count();
        assert!((long as f64 / probes.len() as f64 - (-2f64).exp()).abs() < 0.01);
    }

    #[test]
    fn a_burst_holds_the_rate_only_while_on() {
        let probes = probes(
            "from='h0', to='h1', rate='8M', size=100, start='1s', stop='1.5s', burst={on='5ms', off='20ms'}",
        );
        assert_eq!(probes.len(), 20 * 50);
        assert!(
            probes
                .iter()
                .all(|p| p.due >= Time::millis(1000) && p.due.as_nanos() % 25_000_000 < 5_000_000)
        );
    }
}
