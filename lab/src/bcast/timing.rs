//! Timing a broadcast by the root's clock alone (de Supinski and Karonis, 1999).
//!
//! For each receiver i, the root times an empty round trip, and then a broadcast to which only i
//! replies. With their means, RTTᵢ and Eᵢ, the result is the largest Eᵢ − RTTᵢ/2. All hosts here share
//! a clock, so the true time is known as well.
//!
//! A reply that left at once would queue behind the other receivers' ACKs. So a receiver first waits for as long as
//! it has taken to ping all receivers at once, and the root subtracts that wait.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use xorfabric_control::Levels;
use xorfabric_dataplane::{FlowEvent, FlowEventKind};
use xorfabric_proto::{HostId, NodeId, Time};

use super::flows::{Content, Flows, Running};
use super::route::Group;
use crate::traffic::Application;
use crate::workload::{Context, Workload};
use crate::{Case, Error, units};

/// The number of back-to-back broadcasts from which the naive time is taken.
pub(super) const BACK_TO_BACK: u64 = 10;
const USUAL_ROUNDS: u64 = 3;
/// Live, a short broadcast gets as many rounds as fit in this time for each receiver, up to `MOST_LIVE_ROUNDS`.
const LIVE_TIME: Time = Time::millis(50);
const MOST_LIVE_ROUNDS: u64 = 100;

/// One step of a measurement. It starts when the previous step is over on every host, so that no two overlap.
#[derive(Clone, Copy)]
enum Step {
    /// The root pings all receivers at once, to find those that it cannot reach.
    RollCall,
    /// A broadcast that is not timed.
    Rehearsal,
    Ping(HostId),
    Broadcast(HostId),
    BackToBack,
}

/// The parameters of one measurement.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub(super) size: u64,
    pub(super) piece: Option<u64>,
    pub(super) class: u8,
    pub(super) rounds: Option<u64>,
    pub(super) is_live: bool,
}

impl Task {
    /// Returns about how many flows the measurement takes with so many `receivers`.
    pub(super) fn flow_count(&self, receivers: u64) -> f64 {
        let pieces = self.piece.map_or(1, |piece| self.size.div_ceil(piece).max(1));
        let timed = self.rounds.unwrap_or(USUAL_ROUNDS) * receivers;
        ((timed + 1 + BACK_TO_BACK) * receivers) as f64 * pieces as f64
            + (3 * timed + 2 * receivers) as f64
    }
}

/// The result of one measurement. `docs/broadcast.md` describes every field.
#[derive(Debug, Serialize)]
pub(super) struct Times {
    pub(super) measured_ns: u64,
    pub(super) true_ns: u64,
    pub(super) naive_ns: u64,
    last_receiver: NodeId,
    rounds: u64,
    /// The most messages between the root and a receiver.
    pub(super) depth: usize,
    pub(super) receivers_ok: usize,
    pub(super) damaged: Vec<NodeId>,
    pub(super) messages_by_level: Vec<u64>,
    pub(super) bytes_by_level: Vec<u64>,
    pub(super) resent_packets: u64,
    /// When the last step was over, from the start of the traffic.
    pub(super) ended_ns: u64,
}

/// Sums over all rounds, for one receiver.
#[derive(Clone, Copy, Default)]
struct Sums {
    round_trips: Time,
    answers: Time,
    messages: u64,
}

pub(super) struct Timing<'a> {
    task: Task,
    levels: &'a Levels,
    flows: Flows<'a>,
    receivers: Vec<HostId>,
    rounds: u64,
    /// The number of steps that have started. The last of them is under way.
    steps: u64,
    started_at: Time,
    /// When the root got the reply of the current step.
    answered_at: Option<Time>,
    arrived_at: Time,
    /// The bytes received so far of each incomplete message, by host and message number.
    partial: BTreeMap<(HostId, u64), u64>,
    damaged: BTreeSet<HostId>,
    /// The number of messages that the root has sent.
    messages: u64,
    sums: BTreeMap<HostId, Sums>,
    true_sum: Time,
    back_to_back: Time,
    /// For each level, the number of messages that arrived and their bytes.
    by_level: Vec<[u64; 2]>,
    /// The pairs of hosts between which a flow was given up. After the first, the root only probes which receivers it
    /// can still reach.
    silent: Vec<[HostId; 2]>,
}

impl<'a> Timing<'a> {
    pub(super) fn new(case: &'a Case, group: &'a Group, task: Task) -> Self {
        Self {
            task,
            levels: &case.plan.levels,
            flows: Flows::new(group, case.scenario.drain_timeout),
            receivers: group.depths.keys().copied().collect(),
            rounds: task.rounds.unwrap_or(USUAL_ROUNDS),
            steps: 0,
            started_at: Time::ZERO,
            answered_at: None,
            arrived_at: Time::ZERO,
            partial: BTreeMap::new(),
            damaged: BTreeSet::new(),
            messages: 0,
            sums: BTreeMap::new(),
            true_sum: Time::ZERO,
            back_to_back: Time::ZERO,
            by_level: vec![[0; 2]; case.plan.levels.all().len()],
            silent: Vec::new(),
        }
    }

    fn step_count(&self) -> u64 {
        3 + 2 * self.rounds * self.receivers.len() as u64
    }

    /// Returns the step that is under way. Receivers take turns, so that a change in the fabric affects all alike.
    fn step(&self) -> Option<Step> {
        let receiver = || self.receivers[(self.steps as usize - 3) / 2 % self.receivers.len()];
        Some(match self.steps {
            step if step == 0 || step > self.step_count() => return None,
            step if step == self.step_count() => Step::BackToBack,
            1 => Step::RollCall,
            2 => Step::Rehearsal,
            step if step % 2 == 1 => Step::Ping(receiver()),
            _ => Step::Broadcast(receiver()),
        })
    }

    fn start_step(&mut self, context: &mut Context) {
        self.steps += 1;
        self.started_at = context.now();
        self.answered_at = None;
        let root = self.flows.group.root;
        match self.step() {
            None => {}
            Some(Step::RollCall) => self.call_all(context, Content::Ping),
            Some(Step::Ping(receiver)) => self.flows.send(context, [root, receiver], Content::Ping),
            Some(Step::Rehearsal | Step::Broadcast(_)) => self.broadcast(context),
            Some(Step::BackToBack) => (0..BACK_TO_BACK).for_each(|_| self.broadcast(context)),
        }
    }

    fn call_all(&mut self, context: &mut Context, content: Content) {
        for &receiver in &self.receivers {
            self.flows.send(context, [self.flows.group.root, receiver], content);
        }
    }

    /// Sends the root's next message.
    fn broadcast(&mut self, context: &mut Context) {
        let size = self.task.size;
        let piece = self.task.piece.unwrap_or(size).max(1);
        for start in (0..size.max(1)).step_by(piece as usize) {
            let content = Content::Piece { message: self.messages, bytes: piece.min(size - start) };
            self.flows.pass_on(context, self.flows.group.root, content);
        }
        self.messages += 1;
    }

    /// Handles a `flow` that reached its receiver `at` this time.
    fn on_arrival(&mut self, context: &mut Context, flow: Running, at: Time) {
        let [_, host] = flow.hosts;
        match flow.content {
            Content::Ping => self.flows.reply(context, host, at),
            Content::Reply => self.answered_at = Some(at),
            Content::Probe => {}
            Content::Piece { message, bytes } => {
                let arrived = self.partial.entry((host, message)).or_default();
                *arrived += bytes;
                if *arrived == self.task.size {
                    self.partial.remove(&(host, message));
                    self.arrived_at = self.arrived_at.max(at);
                    self.sums.entry(host).or_default().messages += 1;
                    if let Some([messages, bytes]) =
                        self.by_level.get_mut(self.levels.between(flow.hosts))
                    {
                        *messages += 1;
                        *bytes += self.task.size;
                    }
                    if matches!(self.step(), Some(Step::Broadcast(answerer)) if answerer == host) {
                        self.flows.reply(context, host, at);
                    }
                }
                self.flows.pass_on(context, host, flow.content);
            }
        }
    }

    fn end_step(&mut self) {
        let answer =
            self.answered_at.unwrap_or(Time::NEVER) - self.started_at - self.flows.reply_delay;
        let took = self.arrived_at - self.started_at;
        match self.step() {
            Some(Step::RollCall) => self.flows.reply_delay = answer,
            Some(Step::Rehearsal) if self.task.is_live && self.task.rounds.is_none() => {
                let round = took + self.flows.reply_delay;
                let fitting = LIVE_TIME.as_nanos() / round.as_nanos().max(1);
                self.rounds = fitting.clamp(USUAL_ROUNDS, MOST_LIVE_ROUNDS);
            }
            Some(Step::Ping(host)) => self.sums.entry(host).or_default().round_trips += answer,
            Some(Step::Broadcast(host)) => {
                self.sums.entry(host).or_default().answers += answer;
                self.true_sum += took;
            }
            Some(Step::BackToBack) => self.back_to_back = took,
            _ => {}
        }
    }

    /// Returns the result, once the measurement is done. `resent_packets` counts its flows' retransmissions.
    pub(super) fn finish(mut self, resent_packets: u64) -> Result<Times, Error> {
        self.silent.sort();
        if let Some(&hosts) = self.silent.first() {
            let cause = format!(
                "after {}, nothing gets",
                units::time(self.flows.patience(hosts).as_nanos())
            );
            let remedy = "look for a fault or a deadlock; if the fabric is only congested, raise `drain_timeout`";
            return Err(self.flows.group.unreachable(&self.silent, &cause).remedy(remedy));
        }
        let one_way = |sums: &Sums| (sums.answers - sums.round_trips / 2) / self.rounds;
        let (measured, last) =
            self.sums.iter().map(|(&host, sums)| (one_way(sums), host)).max().unwrap_or_default();
        let damaged: Vec<NodeId> = self.damaged.iter().map(|&host| host.into()).collect();
        let is_ok = |&(&host, sums): &(&HostId, &Sums)| {
            sums.messages == self.messages && !damaged.contains(&host.into())
        };
        let for_each_message =
            |kind: usize| self.by_level.iter().map(|sums| sums[kind] / self.messages).collect();
        Ok(Times {
            measured_ns: measured.as_nanos(),
            true_ns: (self.true_sum / (self.rounds * self.receivers.len() as u64)).as_nanos(),
            naive_ns: (self.back_to_back / BACK_TO_BACK).as_nanos(),
            last_receiver: last.into(),
            rounds: self.rounds,
            depth: self.flows.group.depths.values().copied().max().unwrap_or(0),
            receivers_ok: self.sums.iter().filter(is_ok).count(),
            damaged,
            messages_by_level: for_each_message(0),
            bytes_by_level: for_each_message(1),
            resent_packets,
            ended_ns: self.started_at.as_nanos(),
        })
    }
}

impl Workload for Timing<'_> {
    fn start(&mut self, context: &mut Context) {
        self.start_step(context);
    }

    fn on_flow_event(&mut self, context: &mut Context, event: FlowEvent) {
        let Some(&flow) = self.flows.running.get(&event.flow) else { return };
        match event.kind {
            FlowEventKind::Corrupted => _ = self.damaged.insert(flow.hosts[1]),
            FlowEventKind::Completed => self.flows.count_end(event.flow),
            FlowEventKind::Received => {
                self.flows.count_end(event.flow);
                self.on_arrival(context, flow, event.at);
            }
            FlowEventKind::Abandoned => {
                self.flows.running.remove(&event.flow);
                if self.silent.is_empty() {
                    // The sender may itself be the host that is cut off, and others may be too.
                    self.flows.running.clear();
                    self.call_all(context, Content::Probe);
                }
                self.silent.push(flow.hosts);
            }
        }
        if self.flows.running.is_empty() && self.silent.is_empty() {
            self.end_step();
            self.start_step(context);
        }
    }
}

impl Application for Timing<'_> {
    fn progress(&self) -> f64 {
        self.messages.saturating_sub(1) as f64 / (self.step_count() / 2 + BACK_TO_BACK) as f64
    }

    fn is_done(&self) -> bool {
        !self.silent.is_empty() && self.flows.running.is_empty() || self.steps > self.step_count()
    }
}
