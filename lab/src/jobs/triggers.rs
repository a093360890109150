//! Runs one of htsim's connection matrices, in which the end of a flow can fire a trigger that starts others.

use crate::units::counted;
use rustc_hash::FxHashMap;
use xorfabric_dataplane::{FlowEvent, FlowEventKind};
use xorfabric_proto::{FlowId, Time};

use super::{Job, JobResult, ScheduleResult};
use crate::Error;
use crate::import::{Matrix, TriggerKind, Wiring};
use crate::workload::{Context, NewFlow, Workload};

/// The most links of a chain of waits that an error shows.
const SHOWN: usize = 4;

pub(crate) struct Triggers<'a> {
    matrix: &'a Matrix,
    started_at: Time,
    /// How often each trigger has fired.
    firings: Vec<usize>,
    has_started: Vec<bool>,
    /// The line of each flow that has started, and how many of its two events are still to come.
    running: FxHashMap<FlowId, (usize, u8)>,
    /// The latest message of each connection.
    latest: FxHashMap<u64, FlowId>,
    finished: usize,
    last_end: Time,
}

impl<'a> Triggers<'a> {
    pub(crate) fn new(matrix: &'a Matrix) -> Self {
        Self {
            matrix,
            started_at: Time::ZERO,
            firings: vec![0; matrix.triggers.len()],
            has_started: vec![false; matrix.flows.len()],
            running: FxHashMap::default(),
            latest: FxHashMap::default(),
            finished: 0,
            last_end: Time::ZERO,
        }
    }

    fn start_flow(&mut self, context: &mut Context, index: usize) {
        let listed = &self.matrix.flows[index];
        let connection = self.matrix.wirings[index].connection;
        let flow = NewFlow {
            start: self.started_at + listed.start,
            stop: self.started_at + listed.stop,
            after: connection.and_then(|id| self.latest.get(&id).copied()),
            is_on_connection: connection.is_some(),
            ..NewFlow::new(listed.ends[0], listed.ends[1], listed.bytes)
        };
        if let Some(id) = context.add_flow(flow) {
            self.has_started[index] = true;
            self.running.insert(id, (index, 2));
            self.latest.extend(connection.map(|connection| (connection, id)));
        }
    }

    fn fire(&mut self, context: &mut Context, index: usize) {
        let trigger = &self.matrix.triggers[index];
        self.firings[index] += 1;
        let firings = self.firings[index];
        let started = match trigger.kind {
            TriggerKind::Multishot => trigger.flows.get(firings - 1..firings),
            TriggerKind::Barrier(count) => (firings == count).then_some(&trigger.flows[..]),
        };
        for &flow in started.unwrap_or_default() {
            self.start_flow(context, flow);
        }
    }
}

impl Workload for Triggers<'_> {
    fn start(&mut self, context: &mut Context) {
        self.started_at = context.now();
        let Matrix { flows, wirings, .. } = self.matrix;
        let mut timed: Vec<_> =
            (0..flows.len()).filter(|&index| wirings[index].started_by.is_none()).collect();
        timed.sort_by_key(|&index| flows[index].start);
        timed.into_iter().for_each(|index| self.start_flow(context, index));
    }

    fn on_flow_event(&mut self, context: &mut Context, event: FlowEvent) {
        let Some((index, awaited)) = self.running.get_mut(&event.flow) else { return };
        let wiring = &self.matrix.wirings[*index];
        let (trigger, is_end) = match event.kind {
            FlowEventKind::Received => (wiring.on_received, false),
            FlowEventKind::Completed => (wiring.on_completed, true),
            FlowEventKind::Abandoned => {
                *awaited = 1;
                (None, false)
            }
            FlowEventKind::Corrupted => return,
        };
        // A flow of size 0 is background, and no part of the schedule.
        let is_end = is_end && self.matrix.flows[*index].stop == Time::NEVER;
        *awaited -= 1;
        if *awaited == 0 {
            self.running.remove(&event.flow);
        }
        if is_end {
            self.finished += 1;
            self.last_end = self.last_end.max(event.at);
        }
        trigger.into_iter().for_each(|trigger| self.fire(context, trigger));
    }
}

impl Job for Triggers<'_> {
    fn is_done(&self) -> bool {
        self.running.is_empty()
    }

    fn stall(&self) -> Option<Error> {
        let Matrix { text, wirings, triggers, .. } = self.matrix;
        let waiting = || (0..wirings.len()).filter(|&index| !self.has_started[index]);
        let mut flow = waiting().next().filter(|_| self.running.is_empty())?;
        let mut unstarted_firers = vec![None; triggers.len()];
        for index in waiting() {
            let Wiring { on_completed, on_received, .. } = wirings[index];
            for trigger in on_completed.into_iter().chain(on_received) {
                unstarted_firers[trigger].get_or_insert(index);
            }
        }
        let (mut chain, mut is_seen) = (Vec::new(), vec![false; wirings.len()]);
        let ending = loop {
            let trigger = wirings[flow].started_by?;
            if std::mem::replace(&mut is_seen[flow], true) {
                chain.drain(..chain.iter().position(|&(other, _)| other == flow)?);
                break "so they wait for each other".to_owned();
            }
            chain.push((flow, triggers[trigger].id));
            match unstarted_firers[trigger] {
                Some(next) => flow = next,
                None => {
                    break format!("which fires only {}", counted(self.firings[trigger], "time"));
                }
            }
        };
        let shown = &chain[chain.len().saturating_sub(SHOWN)..];
        let link = |&(flow, trigger): &(usize, u64)| {
            let line = text.line_of(wirings[flow].span.start);
            format!("the flow of line {line} waits for trigger {trigger}")
        };
        let links: Vec<_> = shown.iter().map(link).collect();
        Some(text.refuse_at(
            wirings[shown.last()?.0].span.clone(),
            format!(
                "{} can never start: {}, {ending}",
                counted(waiting().count(), "flow"),
                links.join("; ")
            ),
            "let enough flows fire that trigger, of which none waits for it or has `size 0`",
        ))
    }

    fn result(&self) -> JobResult {
        let operations = self.matrix.flows.iter().filter(|flow| flow.stop == Time::NEVER).count();
        let took = (self.last_end - self.started_at).as_nanos();
        JobResult::Schedule(ScheduleResult {
            operations,
            finished: self.finished,
            completion_ns: (self.finished == operations).then_some(took),
        })
    }
}
