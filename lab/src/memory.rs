//! An estimate of the memory that a simulation takes.
//!
//! The costs here were measured. What queues hold depends on the run, and is judged from the load alone.

use xorfabric_dataplane::frame_memory;
use xorfabric_proto::Time;

use crate::Case;
use crate::scenario::Stream;

/// The bytes that the program takes before it has any fabric, and those of each guest.
const BASE: f64 = 26e6;
const GUEST: f64 = 32e6;
/// The bytes of each port: its tables, its state and its results; each interval of its time series; the histogram of
/// its queue, once it has had one; and its decoding paths.
const PORT: f64 = 4500.0;
const INTERVAL: f64 = 24.0;
const BUSY_PORT: f64 = 10_000.0;
const CODING_PORT: f64 = 20_000.0;
/// The bytes of the records of a flow that is known beforehand, of a workload's flow, and of a followed packet.
const FLOW: f64 = 550.0;
const WORKLOAD_FLOW: f64 = 1200.0;
const FOLLOWED: f64 = 900.0;
/// The bytes that the tally keeps for each packet on its way.
const TALLY: f64 = 50.0;
/// The packets of each source that have been made before they are due.
const AHEAD: f64 = 128.0;
/// If few flows are hashed onto each link, about this share of what they send at once meets a full link and waits.
const COLLIDING: f64 = 0.4;
/// Backpressure and loss keep all but this share of the routers' buffers empty.
const FILLED: f64 = 0.2;
/// A source with more targets than this spreads its packets evenly over the paths.
const FEW_TARGETS: usize = 8;

/// Returns the bytes that `stream` sends in all, and the most of them that are on links or in queues at once.
fn traffic_bytes(case: &Case, stream: &Stream) -> [f64; 2] {
    let tables = &case.plan.tables;
    let adapter = &tables.adapters[0];
    let line = adapter.link.nominal_rate().as_bps() as f64 / 8.0;
    let (sources, span) = (stream.source_count() as f64, (stream.stop - stream.start).as_secs());
    let load = stream.bps.map_or(1.0, |bps| bps / 8.0 / line);
    let in_time = |time: Time| sources * line * load.min(1.0) * time.as_secs();
    let bdp = in_time(adapter.paths.usual.base_rtt);
    let routers = case.plan.router_memory().get() as f64 * FILLED;
    let is_controlled = tables.common.rate_control.is_some() || tables.common.rccc.is_some();
    let Some(flows) = stream.flows() else {
        let all = sources * line * load * span;
        let targets = stream.senders.first().map_or(0, |sender| sender.target_count());
        let collides = if targets <= FEW_TARGETS && load > 0.5 { COLLIDING / 2.0 } else { 0.0 };
        let adapters = sources * targets as f64 * tables.common.adapter_buffer.get() as f64;
        let queued = (all * (1.0 - 1.0 / load).max(collides)).min(routers + adapters);
        return [all, all.min(bdp / 2.0 + queued + sources * AHEAD * stream.size as f64)];
    };
    let mean = flows.supply.mean_bytes().unwrap_or(bdp / sources.max(1.0));
    let all = stream.flow_count() * mean;
    let at_once = if flows.supply.listed().is_some() { all } else { sources * mean * load };
    let has_window = is_controlled || flows.transport > 0 || flows.tcp.is_some();
    let queued = (at_once * COLLIDING).min(if has_window { bdp } else { routers });
    [all, all.min(bdp / 2.0 + queued)]
}

/// Returns about the most bytes that a simulation of `case` keeps in memory.
pub(crate) fn of_simulation(case: &Case) -> u64 {
    let (tables, report) = (&case.plan.tables, &case.scenario.report);
    let frame = frame_memory(&tables.common, case.needs_payloads()) as f64;
    let (mut bytes, mut sources) = (BASE, 0);
    for stream in &case.streams {
        let [all, held] = traffic_bytes(case, stream).map(|bytes| bytes / stream.size as f64);
        bytes += held * (frame + if stream.is_packets() { TALLY } else { 0.0 });
        bytes += all.min(report.followed as f64) * FOLLOWED;
        bytes += stream.flow_count() * if stream.has_workload() { WORKLOAD_FLOW } else { FLOW };
        bytes += stream.guest_key().map_or(0.0, |_| stream.source_count() as f64 * GUEST);
        sources += stream.source_count();
    }
    let busy = (sources as f64 / tables.adapters.len() as f64).min(1.0);
    let coding = tables.common.coding.map_or(0.0, |_| CODING_PORT);
    let port = PORT + INTERVAL * report.intervals as f64 + BUSY_PORT * busy + coding;
    (bytes + 2.0 * case.plan.link_count() as f64 * port) as u64
}
