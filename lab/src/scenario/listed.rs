//! Reads a traffic's `flows.file`: a list of flows, a connection matrix or a GOAL schedule.

use std::sync::Arc;

use xorfabric_proto::{HostId, Rate, Time};

use super::supply::Supply;
use crate::Error;
use crate::import::{self, Goal, Hosts, LARGEST_FLOW, Matrix, Reading, Scale, Text};
use crate::jobs::goal::{Placed, Replay};
use crate::jobs::rehearse;
use crate::jobs::triggers::Triggers;

/// What a file's flows run on.
#[derive(Clone, Copy)]
pub(super) struct Stage<'a> {
    pub(super) hosts: Hosts<'a>,
    pub(super) scale: Scale,
    /// The hosts of the traffic's `from`, in its order, or else all hosts.
    pub(super) ranks: &'a [HostId],
    /// The adapters of each host.
    pub(super) adapters: &'a [Vec<HostId>],
    /// For how long the traffic lasts.
    pub(super) span: Time,
    /// The most that any host can send.
    pub(super) top_rate: Rate,
}

/// Reads a GOAL schedule, and refuses it if it cannot finish.
pub(super) fn goal(
    text: &Arc<Text>,
    stage: Stage,
    eager_bytes: u64,
    warnings: &mut Vec<String>,
) -> Result<Supply, Error> {
    let goal = Goal::read(text, stage.ranks.len(), stage.scale)?;
    let placed = Placed { hosts: stage.ranks[..goal.ranks as usize].into(), goal, eager_bytes };
    let missing = placed.goal.missing_nic(|rank| stage.adapters[placed.hosts[rank].index()].len());
    warnings.extend(missing.map(|place| {
        format!("{place}: the host has no such `nic`, so the number counts modulo its adapters")
    }));
    // With wildcards, the order of arrivals decides what matches what. Then only the run can tell.
    if !placed.goal.has_wildcards() {
        let mut replay = Replay::new(&placed);
        rehearse(&mut replay)?;
        warnings.extend(replay.unreceived());
    }
    Ok(Supply::Goal(Box::new(placed)))
}

/// Reads a list of flows or a connection matrix, and refuses a matrix with a flow that can never start.
pub(super) fn flows(
    text: &Arc<Text>,
    stage: Stage,
    reading: &mut Reading,
    warnings: &mut Vec<String>,
) -> Result<Supply, Error> {
    if !Matrix::is_form_of(text) {
        return import::flow_list(text, stage.hosts, stage.scale, reading, warnings)
            .map(Supply::Listed);
    }
    let mut matrix = Matrix::read(text, stage.hosts.count, stage.scale, reading, warnings)?;
    for flow in matrix.flows.iter_mut().filter(|flow| flow.bytes == 0) {
        flow.bytes = stage.top_rate.bytes_in(stage.span - flow.start).get().clamp(1, LARGEST_FLOW);
        flow.stop = stage.span;
    }
    if !matrix.has_dependencies() {
        return Ok(Supply::Listed(matrix.flows));
    }
    rehearse(&mut Triggers::new(&matrix))?;
    Ok(Supply::Triggered(Box::new(matrix)))
}
