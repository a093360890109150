//! Jobs: the built-in workloads whose flows depend on each other, and which have an end of their own.

pub(crate) mod collective;
pub(crate) mod goal;
pub(crate) mod triggers;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{FlowEvent, FlowEventKind};
use xorfabric_proto::{FlowId, Time};

use self::collective::CollectiveResult;
use crate::Error;
use crate::workload::{Context, NewFlow, Workload};

/// A workload that runs to its end, through the drain if it must.
pub(crate) trait Job: Workload {
    /// Returns whether the job will start no more flows, and waits for none.
    fn is_done(&self) -> bool;

    /// Returns what waits for what, if the job is not done and nothing is under way that could move it on.
    fn stall(&self) -> Option<Error> {
        None
    }

    fn result(&self) -> JobResult;
}

/// What a job adds to the result of its traffic.
#[expect(clippy::large_enum_variant, reason = "a traffic has only one")]
pub(crate) enum JobResult {
    Collective(CollectiveResult),
    Schedule(ScheduleResult),
}

/// The result of a schedule from a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ScheduleResult {
    /// The number of operations in a GOAL schedule, or of flows in a matrix, and how many of them have ended.
    pub(crate) operations: usize,
    pub(crate) finished: usize,
    /// The time from the traffic's start until the last operation ended, unless one did not.
    pub(crate) completion_ns: Option<u64>,
}

/// Runs `job` as if its flows took no time, and returns its [stall](Job::stall) if it does not reach its end.
pub(crate) fn rehearse(job: &mut dyn Job) -> Result<(), Error> {
    let mut events = VecDeque::new();
    let (mut now, mut flows) = (Time::ZERO, 0);
    let mut has_started = false;
    loop {
        let event = events.pop_front();
        if event.is_none() && has_started {
            now = job.timer();
        }
        if now == Time::NEVER {
            return job.stall().map_or(Ok(()), Err);
        }
        let add = &mut |new: NewFlow| {
            let flow = FlowId(flows);
            flows += 1;
            let kinds: &[_] = match new.stop {
                Time::NEVER => &[FlowEventKind::Received, FlowEventKind::Completed],
                _ => &[FlowEventKind::Abandoned],
            };
            events.extend(kinds.iter().map(|&kind| FlowEvent { flow, kind, at: now }));
            flow
        };
        let context = &mut Context { now, stop: Time::NEVER, add };
        match (event, std::mem::replace(&mut has_started, true)) {
            (Some(event), _) => job.on_flow_event(context, event),
            (None, true) => job.on_timer(context),
            (None, false) => job.start(context),
        }
    }
}
