//! Collectives. All ranks start a round together, and each sends a message once it has the data for it. A round ends
//! when its last message has arrived. Reducing takes no time.

mod algorithms;
mod result;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xorfabric_dataplane::{FlowEvent, FlowEventKind};
use xorfabric_proto::{FlowId, HostId, Rate, Time};

use self::algorithms::Message;
pub(crate) use self::algorithms::{Algorithm, Op, Shape};
pub(crate) use self::result::{CollectiveResult, Slowest};
use super::{Job, JobResult};
use crate::spread::Spread;
use crate::workload::{Context, NewFlow, Workload};

/// What one rank does in one step of a channel.
#[derive(Debug)]
struct Step {
    number: usize,
    /// The rank and the bytes of each message that it sends.
    sends: SmallVec<[(usize, u64); 1]>,
    /// The number of messages that it waits for.
    receives: usize,
}

/// A collective that has passed its checks.
#[derive(Debug)]
pub(crate) struct Collective {
    pub(crate) shape: Shape,
    /// The host of each rank.
    pub(crate) hosts: Vec<HostId>,
    pub(crate) rounds: usize,
    /// The time between the end of one round and the start of the next.
    pub(crate) gap: Time,
    /// The number of flows into which each message is cut.
    pub(crate) slices: usize,
    /// The steps of each rank in each channel, channel by channel.
    programs: Vec<Vec<Step>>,
}

impl Collective {
    pub(crate) fn new(
        shape: Shape,
        hosts: Vec<HostId>,
        rounds: usize,
        gap: Time,
        slices: usize,
    ) -> Self {
        let programs = shape.channels().into_iter().flat_map(|own| programs(own, shape.ranks));
        Self { programs: programs.collect(), shape, hosts, rounds, gap, slices }
    }

    pub(crate) fn flows_per_round(&self) -> usize {
        self.shape.message_count() * self.slices
    }

    /// Returns the bytes of each message of a round.
    pub(crate) fn messages(&self) -> impl Iterator<Item = u64> {
        self.programs.iter().flatten().flat_map(|step| &step.sends).map(|&(_, bytes)| bytes)
    }
}

/// Returns the steps of each rank in a channel with these `messages`.
fn programs(mut messages: Vec<Message>, ranks: usize) -> Vec<Vec<Step>> {
    fn step_of(steps: &mut Vec<Step>, number: usize) -> &mut Step {
        if steps.last().is_none_or(|last| last.number != number) {
            steps.push(Step { number, sends: SmallVec::new(), receives: 0 });
        }
        let last = steps.len() - 1;
        &mut steps[last]
    }
    messages.sort_by_key(|message| message.step);
    let mut all: Vec<_> = (0..ranks).map(|_| Vec::new()).collect();
    for Message { step, from, to, bytes } in messages {
        step_of(&mut all[from], step).sends.push((to, bytes));
        step_of(&mut all[to], step).receives += 1;
    }
    all
}

/// One slice's way through the steps of one rank in one channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Strand {
    /// The index into [`Collective::programs`].
    program: usize,
    slice: usize,
}

/// One flow of the current round.
struct Transfer {
    from: usize,
    to: Strand,
    step: usize,
    bytes: u64,
    /// The transfer whose arrival has let this one start.
    cause: Option<usize>,
    started_at: Time,
    took: Time,
}

/// The rounds of a collective in one run.
pub(crate) struct Rounds<'a> {
    collective: &'a Collective,
    /// The rate by which a transfer's time is judged.
    line_rate: Rate,
    warmup: Time,
    /// No round starts from this time on.
    stop: Time,
    next_round: Time,
    /// When the current round started, if one is under way.
    started_at: Option<Time>,
    /// For each strand, the index of the step whose messages it waits for.
    cursors: Vec<usize>,
    /// The messages that a strand has had for a step that it has not finished.
    arrived: FxHashMap<(Strand, usize), usize>,
    transfers: Vec<Transfer>,
    in_flight: FxHashMap<FlowId, usize>,
    /// The latest flow from each program to each rank, or to any if it sends in turn. The next waits for it.
    latest: FxHashMap<(usize, Option<usize>), FlowId>,
    /// The start and the time of each finished round.
    finished: Vec<(Time, Time)>,
    slowest: Option<Slowest>,
}

impl<'a> Rounds<'a> {
    pub(crate) fn new(
        collective: &'a Collective,
        line_rate: Rate,
        warmup: Time,
        stop: Time,
    ) -> Self {
        Self {
            collective,
            line_rate,
            warmup,
            stop,
            next_round: Time::NEVER,
            started_at: None,
            cursors: vec![0; collective.programs.len() * collective.slices],
            arrived: FxHashMap::default(),
            transfers: Vec::new(),
            in_flight: FxHashMap::default(),
            latest: FxHashMap::default(),
            finished: Vec::new(),
            slowest: None,
        }
    }

    fn cursor(&mut self, strand: Strand) -> &mut usize {
        &mut self.cursors[strand.program * self.collective.slices + strand.slice]
    }

    fn start_round(&mut self, context: &mut Context) {
        self.next_round = Time::NEVER;
        self.started_at = Some(context.now());
        self.cursors.fill(0);
        self.transfers.clear();
        for slice in 0..self.collective.slices {
            for program in 0..self.collective.programs.len() {
                let strand = Strand { program, slice };
                self.send(context, strand, None);
                self.advance(context, strand, None);
            }
        }
    }

    /// Starts the flows of the step that `strand` has just reached, because of the transfer `cause`.
    fn send(&mut self, context: &mut Context, strand: Strand, cause: Option<usize>) {
        let Collective { programs, hosts, slices, .. } = self.collective;
        let Some(step) = programs[strand.program].get(*self.cursor(strand)) else { return };
        let from = strand.program % hosts.len();
        for &(to, whole) in &step.sends {
            let bytes = (whole + strand.slice as u64) / *slices as u64;
            let line =
                (strand.program, Some(to).filter(|_| !self.collective.shape.sends_in_turn()));
            let flow = NewFlow {
                after: self.latest.get(&line).copied(),
                is_on_connection: true,
                // The tree leads to these adapters and no others.
                path: self
                    .collective
                    .shape
                    .is_in_network()
                    .then_some(([hosts[from], hosts[to]], 0)),
                ..NewFlow::new(hosts[from], hosts[to], bytes)
            };
            // A flow that would start too late never arrives, so its round stays unfinished.
            let id = context.add_flow(flow).unwrap_or(FlowId(u32::MAX));
            self.latest.insert(line, id);
            self.in_flight.insert(id, self.transfers.len());
            self.transfers.push(Transfer {
                from,
                to: Strand { program: strand.program - from + to, ..strand },
                step: step.number,
                bytes,
                cause,
                started_at: context.now(),
                took: Time::ZERO,
            });
        }
    }

    /// Takes `strand` past all steps whose messages it has.
    fn advance(&mut self, context: &mut Context, strand: Strand, cause: Option<usize>) {
        while let Some(step) = self.collective.programs[strand.program].get(*self.cursor(strand))
            && self.arrived.get(&(strand, step.number)).copied().unwrap_or(0) == step.receives
        {
            self.arrived.remove(&(strand, step.number));
            *self.cursor(strand) += 1;
            self.send(context, strand, cause);
        }
    }

    /// Ends the round whose `last` transfer has arrived `now`.
    fn end_round(&mut self, now: Time, last: usize) {
        let Some(started_at) = self.started_at.take() else { return };
        let took = (now - started_at).as_nanos();
        // On a tree all ranks wait for the same totals, so their times do not show who has held them up.
        if started_at >= self.warmup
            && !self.collective.shape.is_in_network()
            && self.slowest.as_ref().is_none_or(|slowest| took > slowest.completion_ns)
        {
            let [rank, peer] = self.slowest_pair(last);
            let ends = [rank, peer].map(|rank| self.collective.hosts[rank]);
            self.slowest = Some(Slowest {
                round: self.finished.len(),
                completion_ns: took,
                rank,
                host: ends[0].into(),
                peer,
                link: None,
                during: started_at..now,
                ends,
            });
        }
        self.finished.push((started_at, now - started_at));
        let next = now + self.collective.gap;
        if self.finished.len() < self.collective.rounds && next < self.stop {
            self.next_round = next;
        }
    }

    /// Returns the sender and the receiver whose transfers took most time, beyond that of their bytes at the line
    /// rate, on the chain of causes that ends with the transfer `last`.
    fn slowest_pair(&self, last: usize) -> [usize; 2] {
        let mut lost = BTreeMap::<_, Time>::new();
        for index in std::iter::successors(Some(last), |&index| self.transfers[index].cause) {
            let Transfer { from, to, bytes, took, .. } = self.transfers[index];
            *lost.entry([from, to.program % self.collective.hosts.len()]).or_default() +=
                took - self.line_rate.time_for(bytes);
        }
        lost.into_iter().max_by_key(|&(_, time)| time).map_or([0, 1], |(pair, _)| pair)
    }
}

impl Workload for Rounds<'_> {
    fn start(&mut self, context: &mut Context) {
        self.start_round(context);
    }

    fn on_flow_event(&mut self, context: &mut Context, event: FlowEvent) {
        if event.kind != FlowEventKind::Received {
            return;
        }
        let Some(index) = self.in_flight.remove(&event.flow) else { return };
        let transfer = &mut self.transfers[index];
        transfer.took = context.now() - transfer.started_at;
        let strand = transfer.to;
        *self.arrived.entry((strand, transfer.step)).or_default() += 1;
        self.advance(context, strand, Some(index));
        if self.in_flight.is_empty() {
            self.end_round(context.now(), index);
        }
    }

    fn timer(&self) -> Time {
        self.next_round
    }

    fn on_timer(&mut self, context: &mut Context) {
        self.start_round(context);
    }
}

impl Job for Rounds<'_> {
    fn is_done(&self) -> bool {
        self.started_at.is_none() && self.next_round == Time::NEVER
    }

    fn result(&self) -> JobResult {
        let Collective { shape, rounds, .. } = self.collective;
        let watched = self.finished.iter().filter(|(start, _)| *start >= self.warmup);
        let unfinished = usize::from(self.started_at.is_some_and(|start| start >= self.warmup));
        let times = watched.map(|(_, took)| took.as_nanos()).collect();
        let completion_ns = Spread::new(times, unfinished, unfinished, |nanos| nanos as f64);
        let bps = completion_ns.mean.map(|nanos| shape.size as f64 * 8e9 / nanos);
        JobResult::Collective(CollectiveResult {
            ranks: shape.ranks,
            rounds: *rounds,
            rounds_ns: self.finished.iter().map(|(_, took)| took.as_nanos()).collect(),
            completion_ns,
            algorithm_bandwidth_bps: bps,
            bus_bandwidth_bps: bps.map(|bps| bps * shape.op.bus_factor(shape.ranks)),
            slowest: self.slowest.clone(),
            is_cut_off: self.started_at.is_some(),
        })
    }
}
