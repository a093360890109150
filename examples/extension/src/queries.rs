//! A partition-aggregate workload: one host queries all workers, and queries again a while after the last answer.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xorfabric::workload::{Context, FlowEvent, FlowEventKind, NewFlow, Workload, WorkloadInfo};
use xorfabric::{Bytes, FlowId, HostId, Invalid, Time};

const QUERY_BYTES: u64 = 100;

/// The keys beside `kind = "queries"`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Keys {
    /// The size of each worker's answer.
    answer: Bytes,
    /// The time from the last answer of a round to the next queries.
    think: Time,
}

impl Default for Keys {
    fn default() -> Self {
        Self { answer: Bytes::new(100_000), think: Time::millis(1) }
    }
}

pub(crate) struct Queries {
    keys: Keys,
    aggregator: HostId,
    workers: Vec<HostId>,
    /// The worker of each query that is on its way.
    queries: HashMap<FlowId, HostId>,
    missing_answers: usize,
    next_round: Time,
}

impl Queries {
    pub(crate) fn new(keys: &mut Keys, traffic: &WorkloadInfo) -> Result<Self, Invalid> {
        let [aggregator] = traffic.sources[..] else {
            return Err(Invalid::new("", "one host sends the queries", "name it in `from`"));
        };
        let workers =
            traffic.destinations.iter().copied().filter(|&host| host != aggregator).collect();
        Ok(Self {
            keys: keys.clone(),
            aggregator,
            workers,
            queries: HashMap::new(),
            missing_answers: 0,
            next_round: Time::NEVER,
        })
    }
}

impl Workload for Queries {
    fn start(&mut self, context: &mut Context) {
        self.on_timer(context);
    }

    fn on_flow_event(&mut self, context: &mut Context, event: FlowEvent) {
        if event.kind != FlowEventKind::Received {
            return;
        }
        if let Some(worker) = self.queries.remove(&event.flow) {
            context.add_flow(NewFlow::new(worker, self.aggregator, self.keys.answer.get()));
        } else {
            self.missing_answers -= 1;
            if self.missing_answers == 0 {
                self.next_round = event.at + self.keys.think;
            }
        }
    }

    fn timer(&self) -> Time {
        self.next_round
    }

    fn on_timer(&mut self, context: &mut Context) {
        self.next_round = Time::NEVER;
        self.missing_answers = self.workers.len();
        for &worker in &self.workers {
            if let Some(query) =
                context.add_flow(NewFlow::new(self.aggregator, worker, QUERY_BYTES))
            {
                self.queries.insert(query, worker);
            }
        }
    }
}
