//! The hosts of a simulation as they make and count the packets of open-loop traffic.
//!
//! If the simulation has several threads, both jobs get a thread of their own, so that the others wait less for them.

use std::io;

use std::sync::mpsc::{self, SyncSender};
use std::thread::{Builder, Scope, ScopedJoinHandle};

use xorfabric_proto::wire::ip::UDP_LEN;
use xorfabric_proto::wire::ipv4::Packet;
use xorfabric_proto::{HostId, Time, address};
use xorfabric_sim::Simulation;

use crate::Case;
use crate::probe::{self, Probe};
use crate::scenario::Stream;
use crate::traffic::{Schedule, Tally};

/// The packets that are made at once, if they may be sent ahead: about so many for each host, and at least `BATCH`.
const AHEAD_PER_HOST: usize = 64;
/// The records in one batch for the tally's thread, and the most such batches that wait.
const BATCH: usize = 4096;
const WAITING_BATCHES: usize = 256;

/// The packets of some span of time, and when the next packet after them is due.
type Span = (Vec<Probe>, Time);

enum Record {
    Offered(Probe),
    /// A packet of a stream has arrived at this time. Its probe is `None` if it is damaged.
    Received(Time, usize, Option<Probe>),
    /// No packet that arrived earlier than those so far will follow.
    Settled,
}

impl Record {
    #[inline]
    fn count(self, tally: &mut Tally) {
        match self {
            Self::Offered(probe) => tally.offer(&probe),
            Self::Received(now, stream, probe) => tally.count(now, stream, probe),
            Self::Settled => tally.settle(),
        }
    }
}

enum Counter<'scope> {
    Here(Tally),
    Thread {
        batch: Vec<Record>,
        batches: SyncSender<Vec<Record>>,
        thread: ScopedJoinHandle<'scope, Tally>,
    },
}

impl Counter<'_> {
    #[inline]
    fn add(&mut self, record: Record) {
        match self {
            Self::Here(tally) => record.count(tally),
            Self::Thread { batch, batches, .. } => {
                batch.push(record);
                if batch.len() == BATCH {
                    // If the thread has panicked, joining it says so.
                    let _ = batches.send(std::mem::replace(batch, Vec::with_capacity(BATCH)));
                }
            }
        }
    }
}

pub(super) struct Packets<'scope> {
    case: &'scope Case,
    spans: Box<dyn Iterator<Item = Span> + 'scope>,
    next_due: Time,
    counter: Counter<'scope>,
    /// Whether packets have their filler, which is then checked.
    has_payloads: bool,
    is_settled: bool,
}

impl<'scope> Packets<'scope> {
    /// Returns the packets of `case`, which go into `tally`. Unless they may be sent `ahead` of their time, they are
    /// made instant by instant. Threads are used if there is a `scope` for them.
    pub(super) fn new(
        case: &'scope Case,
        mut tally: Tally,
        has_payloads: bool,
        ahead: bool,
        scope: Option<&'scope Scope<'scope, '_>>,
    ) -> io::Result<Self> {
        let mut schedule = Schedule::new(&case.streams, case.scenario.seed);
        let next_due = schedule.next_due();
        let packets = BATCH.max(AHEAD_PER_HOST * case.plan.tables.adapters.len());
        let length = Time::nanos((packets as f64 * 1e9 / schedule.peak_rate()) as u64);
        let length = if ahead { length.min(Time::LONGEST) } else { Time::ZERO };
        let spans = std::iter::from_fn(move || {
            let start = Some(schedule.next_due()).filter(|&due| due != Time::NEVER)?;
            Some((
                schedule.take_until((start + length).min(case.scenario.duration.max(start))),
                schedule.next_due(),
            ))
        });
        let with = |spans: Box<dyn Iterator<Item = Span> + 'scope>, counter| Self {
            case,
            spans,
            next_due,
            counter,
            has_payloads,
            is_settled: true,
        };
        let Some(scope) = scope.filter(|_| next_due != Time::NEVER) else {
            return Ok(with(Box::new(spans), Counter::Here(tally)));
        };
        let (made, ready) = mpsc::sync_channel(1);
        let make = move || spans.into_iter().try_for_each(|span| made.send(span)).is_ok();
        Builder::new().name("generator".into()).spawn_scoped(scope, make)?;
        let (batches, records) = mpsc::sync_channel::<Vec<Record>>(WAITING_BATCHES);
        let thread = Builder::new().name("tally".into()).spawn_scoped(scope, move || {
            records.into_iter().flatten().for_each(|record| record.count(&mut tally));
            tally
        })?;
        let counter = Counter::Thread { batch: Vec::new(), batches, thread };
        Ok(with(Box::new(ready.into_iter()), counter))
    }

    /// Returns when the next packet is due.
    #[inline]
    pub(super) fn next_due(&self) -> Time {
        self.next_due
    }

    /// Sends the next packets, each for the time at which it is due. Each is shown to `before` first.
    pub(super) fn send_more(
        &mut self,
        fabric: &mut Simulation,
        mut before: impl FnMut(&Simulation, &Probe),
    ) {
        let probes;
        (probes, self.next_due) = self.spans.next().unwrap_or((Vec::new(), Time::NEVER));
        for probe in probes {
            before(fabric, &probe);
            self.send(fabric, probe);
        }
    }

    #[inline]
    fn send(&mut self, fabric: &mut Simulation, probe: Probe) {
        let Stream { class, size, .. } = self.case.streams[probe.stream];
        let (class, ttl) = (class.unwrap_or(0), self.case.plan.tables.common.host_ttl);
        let written = if self.has_payloads { size } else { probe::HEADERS_LEN };
        fabric.send_at(probe.due, probe.from, [size, written], |packet| {
            if self.has_payloads {
                probe.emit_packet(class, ttl, packet);
            } else {
                probe.emit_headers(class, ttl, packet);
            }
        });
        self.counter.add(Record::Offered(probe));
    }

    /// Stands in for the kernel of a `host` that receives an IP packet. Returns whether the packet is one of ours.
    /// [`Self::settle`] must follow, once all packets up to some time have been received.
    #[inline]
    pub(super) fn receive(&mut self, now: Time, host: HostId, bytes: &[u8]) -> bool {
        let streams = &self.case.streams;
        let is_generated = |stream: &usize| streams.get(*stream).is_some_and(Stream::is_packets);
        let Some(stream) = probe::stream_of(bytes).filter(is_generated) else { return false };
        let parse = if self.has_payloads { Probe::parse } else { Probe::parse_header };
        let whole =
            Packet::parse(bytes).filter(|packet| packet.total_len() == streams[stream].size);
        let probe = whole.and_then(|packet| {
            let from = address::host_at(packet.source(), self.case.plan.tables.adapters.len())?;
            parse(stream, from, host, packet.payload().get(UDP_LEN..)?)
        });
        self.counter.add(Record::Received(now, stream, probe));
        self.is_settled = false;
        true
    }

    /// Notes that no packet will be received that arrived before those so far.
    #[inline]
    pub(super) fn settle(&mut self) {
        if !std::mem::replace(&mut self.is_settled, true) {
            self.counter.add(Record::Settled);
        }
    }

    pub(super) fn finish(self) -> Tally {
        match self.counter {
            Counter::Here(tally) => tally,
            Counter::Thread { batch, batches, thread } => {
                let _ = batches.send(batch);
                drop(batches);
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }
        }
    }
}
