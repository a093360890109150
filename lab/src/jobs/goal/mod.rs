//! Replays a GOAL schedule: each message is a flow, and each operation starts when its dependencies allow.

mod matching;
mod stall;

use crate::units::counted;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use xorfabric_dataplane::{FlowEvent, FlowEventKind};
use xorfabric_proto::{FlowId, HostId, Time};

use self::matching::{Envelope, Matching};
use super::{Job, JobResult, ScheduleResult};
use crate::Error;
use crate::import::{Action, Goal};
use crate::workload::{Context, NewFlow, Workload};

/// A GOAL schedule, and where it runs.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) goal: Goal,
    /// The host of each rank.
    pub(crate) hosts: Vec<HostId>,
    /// A send of up to this many bytes ends at once. A longer one ends when its receive does.
    pub(crate) eager_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Waiting,
    Started,
    Ended,
}

/// A stream of computation of one rank.
#[derive(Default)]
struct Cpu {
    /// Since when a `calc` has held the cpu, if one does.
    held_since: Option<Time>,
    /// The sends and the `calc`s that are ready, and wait for the cpu.
    waiting: VecDeque<u32>,
}

/// A message whose receive has not ended.
#[derive(Default)]
struct Message {
    receive: Option<u32>,
    has_arrived: bool,
}

pub(crate) struct Replay<'a> {
    placed: &'a Placed,
    goal: &'a Goal,
    phases: Vec<Phase>,
    /// For each operation, the number of its dependencies that are not met yet.
    unmet: Vec<u32>,
    ready: VecDeque<u32>,
    cpus: FxHashMap<(u32, u32), Cpu>,
    /// When each running `calc` ends.
    calcs: BinaryHeap<Reverse<(Time, u32)>>,
    matching: Matching,
    /// The messages by their sends, and the send of each flow that has yet to arrive.
    messages: FxHashMap<u32, Message>,
    in_flight: FxHashMap<FlowId, u32>,
    finished: usize,
    started_at: Time,
    last_end: Time,
}

impl<'a> Replay<'a> {
    pub(crate) fn new(placed: &'a Placed) -> Self {
        let goal = &placed.goal;
        let mut unmet = vec![0; goal.operations.len()];
        goal.edges.iter().for_each(|edge| unmet[edge.to as usize] += 1);
        Self {
            placed,
            goal,
            phases: vec![Phase::Waiting; unmet.len()],
            ready: (0..).zip(&unmet).filter(|(_, unmet)| **unmet == 0).map(|own| own.0).collect(),
            unmet,
            cpus: FxHashMap::default(),
            calcs: BinaryHeap::new(),
            matching: Matching::new(goal.has_wildcards()),
            messages: FxHashMap::default(),
            in_flight: FxHashMap::default(),
            finished: 0,
            started_at: Time::ZERO,
            last_end: Time::ZERO,
        }
    }

    /// Returns a warning if some messages have been sent, but not received.
    pub(crate) fn unreceived(&self) -> Option<String> {
        let first = &self.goal.operations[self.matching.unmatched().min()? as usize];
        Some(format!(
            "{}: no receive takes this message; {} in all",
            self.goal.text.place_of(first.span.start),
            counted(self.matching.unmatched().count(), "such message")
        ))
    }

    /// Moves an operation to its next `phase`, which meets the dependencies on that.
    fn enter(&mut self, now: Time, index: u32, phase: Phase) {
        self.phases[index as usize] = phase;
        let is_start = phase == Phase::Started;
        for edge in self.goal.edges_from(index).iter().filter(|own| own.is_on_start == is_start) {
            self.unmet[edge.to as usize] -= 1;
            if self.unmet[edge.to as usize] == 0 {
                self.ready.push_back(edge.to);
            }
        }
        if !is_start {
            self.finished += 1;
            self.last_end = now;
        }
    }

    /// Starts all operations that are ready, and those that this makes ready.
    fn run(&mut self, context: &mut Context) {
        while let Some(index) = self.ready.pop_front() {
            let own = &self.goal.operations[index as usize];
            let cpu = self.cpus.entry((own.rank, own.cpu)).or_default();
            // A send takes no time of its cpu, so it still goes ahead of a `calc` that starts at the same instant.
            let must_wait = cpu.held_since.is_some_and(|since| match own.action {
                Action::Calc(_) => true,
                Action::Send { .. } => since < context.now(),
                Action::Receive { .. } => false,
            });
            if must_wait {
                cpu.waiting.push_back(index);
            } else {
                self.begin(context, index);
            }
        }
    }

    fn begin(&mut self, context: &mut Context, index: u32) {
        let (own, now) = (&self.goal.operations[index as usize], context.now());
        self.enter(now, index, Phase::Started);
        match own.action {
            Action::Calc(Time::ZERO) => self.enter(now, index, Phase::Ended),
            Action::Calc(time) => {
                self.cpus.entry((own.rank, own.cpu)).or_default().held_since = Some(now);
                self.calcs.push(Reverse(((now + time).min(Time::LONGEST), index)));
            }
            Action::Send { .. } => self.send(context, index),
            Action::Receive { from, tag } => {
                let wanted = Envelope { to: own.rank, from, tag };
                if let Some(send) = self.matching.receive(wanted, index) {
                    self.update(now, send, |message| message.receive = Some(index));
                }
            }
        }
    }

    fn send(&mut self, context: &mut Context, index: u32) {
        let own = &self.goal.operations[index as usize];
        let Action::Send { to, tag, bytes, nic } = own.action else { return };
        let [source, destination] = [own.rank, to].map(|rank| self.placed.hosts[rank as usize]);
        if source != destination {
            let flow = NewFlow {
                adapter: nic.map(usize::from),
                ..NewFlow::new(source, destination, bytes)
            };
            let Some(id) = context.add_flow(flow) else { return };
            self.in_flight.insert(id, index);
        }
        if bytes <= self.placed.eager_bytes {
            self.enter(context.now(), index, Phase::Ended);
        }
        let receive =
            self.matching.send(Envelope { to, from: Some(own.rank), tag: Some(tag) }, index);
        let has_arrived = source == destination;
        self.update(context.now(), index, |message| *message = Message { receive, has_arrived });
    }

    /// Applies a `change` to the message of `send`. Once that has arrived and has a receive, both operations end.
    fn update(&mut self, now: Time, send: u32, change: impl FnOnce(&mut Message)) {
        let message = self.messages.entry(send).or_default();
        change(message);
        if let Message { receive: Some(receive), has_arrived: true } = *message {
            self.messages.remove(&send);
            self.enter(now, receive, Phase::Ended);
            if self.phases[send as usize] != Phase::Ended {
                self.enter(now, send, Phase::Ended);
            }
        }
    }
}

impl Workload for Replay<'_> {
    fn start(&mut self, context: &mut Context) {
        self.started_at = context.now();
        self.run(context);
    }

    fn on_flow_event(&mut self, context: &mut Context, event: FlowEvent) {
        if event.kind == FlowEventKind::Received
            && let Some(send) = self.in_flight.remove(&event.flow)
        {
            self.update(context.now(), send, |message| message.has_arrived = true);
            self.run(context);
        }
    }

    fn timer(&self) -> Time {
        self.calcs.peek().map_or(Time::NEVER, |Reverse((at, _))| *at)
    }

    fn on_timer(&mut self, context: &mut Context) {
        while self.timer() <= context.now()
            && let Some(Reverse((_, index))) = self.calcs.pop()
        {
            let own = &self.goal.operations[index as usize];
            self.enter(context.now(), index, Phase::Ended);
            let key = (own.rank, own.cpu);
            self.cpus.entry(key).or_default().held_since = None;
            while let Some(cpu) = self.cpus.get_mut(&key).filter(|cpu| cpu.held_since.is_none())
                && let Some(next) = cpu.waiting.pop_front()
            {
                self.begin(context, next);
            }
            self.run(context);
        }
    }
}

impl Job for Replay<'_> {
    fn is_done(&self) -> bool {
        self.finished == self.phases.len()
    }

    fn stall(&self) -> Option<Error> {
        let is_still = self.in_flight.is_empty() && self.calcs.is_empty() && !self.is_done();
        is_still.then(|| stall::explain(self)).flatten()
    }

    fn result(&self) -> JobResult {
        JobResult::Schedule(ScheduleResult {
            operations: self.phases.len(),
            finished: self.finished,
            completion_ns: self.is_done().then(|| (self.last_end - self.started_at).as_nanos()),
        })
    }
}
