//! Whether a traffic was past saturation: whether the fabric fell ever further behind what was offered.

use xorfabric_dataplane::{DropReason, FabricStats};

use super::backlog::{
    Allowance, BINS, Backlog, CONSTANT_DEVIATION, FLOW_DEVIATION, ROUNDING, Span,
};
use super::flows::{FlowRecord, ip_bytes};
use super::tally::{Counts, TrafficResult};
use crate::scenario::{Arrivals, Case, Kind, Stream, Supply};

/// Returns the backlog of bytes of these `flows`, each of which offers its bytes as fast as it could send them alone.
fn backlog_of(case: &Case, stream: &Stream, flows: &[&FlowRecord]) -> Backlog {
    let scenario = &case.scenario;
    let mut backlog = Backlog::new(stream, scenario.warmup);
    if let (None, Some(first), Some(last)) = (stream.bps, flows.first(), flows.last()) {
        backlog.span = Span { start: first.start.max(scenario.warmup), end: last.start };
    }
    for flow in flows {
        let Some(ideal) = flow.ideal else { continue };
        let bytes = ip_bytes(flow.bytes, stream.size) as f64;
        let end = flow.completion.map_or(flow.stop, |fct| flow.start + fct);
        let [start, ideal_end, watched_from, watched_until] = [
            flow.start,
            flow.start + ideal,
            flow.start.max(scenario.warmup),
            end.min(scenario.duration),
        ]
        .map(|time| backlog.span.position(time));
        let series = backlog.sources.entry(flow.ends[0]).or_default();
        series.spread(bytes, start, ideal_end);
        series.spread(-(flow.watched_bytes as f64), watched_from, watched_until);
        if start >= 0.0 {
            series.offered += bytes;
            series.variance += bytes * bytes;
        }
    }
    backlog
}

/// Sets `saturated` in each of the `results`. It is `None` for a program or a workload, and for a traffic that fell no
/// further behind than the live machine did, which was by `machine_share` of the run.
pub(crate) fn judge_saturation(
    case: &Case,
    flows: &[FlowRecord],
    fabric: &FabricStats,
    machine_share: f64,
    results: &mut [TrafficResult],
) {
    let mut by_stream = vec![Vec::new(); results.len()];
    // A flow that a fault has cut off says nothing of the fabric's capacity.
    let is_cut_off = |flow: &FlowRecord| fabric.unreachable_pairs > 0 && flow.completion.is_none();
    for flow in flows.iter().filter(|flow| !is_cut_off(flow)) {
        by_stream[usize::from(flow.stream)].push(flow);
    }
    let is_random = |stream: &Stream| stream.arrivals == Arrivals::Poisson;
    let randomness = if case.streams.iter().any(is_random) { 1.0 } else { CONSTANT_DEVIATION };
    let bursts = case.streams.iter().filter_map(|stream| stream.burst);
    let longest_period = bursts.map(|burst| burst.on + burst.off).max().unwrap_or_default();
    let drops = &fabric.counters.drops;
    let packet_drops = drops.total() - drops[DropReason::ControlLoss];
    let congestion_share = drops[DropReason::BufferFull] as f64 / packet_drops.max(1) as f64;

    for ((stream, flows), result) in case.streams.iter().zip(by_stream).zip(results) {
        let span = stream.stop - stream.start.max(case.scenario.warmup);
        let periods = longest_period.as_secs() / span.as_secs().max(1e-9);
        let usual = Allowance {
            randomness,
            stride: 1,
            burst_share: periods.min(1.0 / BINS as f64),
            machine_share: 0.0,
            rounding: 0.0,
            congestion_losses: 0.0,
            other_losses: 0.0,
        };
        result.saturated = match &stream.kind {
            Kind::Command { .. } => None,
            // A workload slows down with the fabric, so it offers no load that could be compared.
            Kind::Flows(_) if stream.has_workload() => None,
            Kind::Packets => {
                let Counts { lost, .. } = result.counts.unwrap_or_default();
                std::mem::take(&mut result.backlog).verdict(
                    machine_share,
                    Allowance {
                        rounding: ROUNDING,
                        congestion_losses: lost as f64 * congestion_share,
                        other_losses: lost as f64 * (1.0 - congestion_share),
                        ..usual
                    },
                )
            }
            // Flows that start once offer no rate to fall behind.
            Kind::Flows(own)
                if stream.bps.is_none() && !matches!(own.supply, Supply::Listed(_)) =>
            {
                Some(false)
            }
            Kind::Flows(_) => {
                // A few large flows make up most of the bytes, so the backlog rises in fits.
                let allowance = Allowance { randomness: FLOW_DEVIATION, stride: 2, ..usual };
                backlog_of(case, stream, &flows).verdict(machine_share, allowance)
            }
        };
    }
}
