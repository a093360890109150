//! The settings of end-to-end repair.

use xorfabric_proto::faults::Links;
use xorfabric_proto::settings::{self, Scheme, Segment, Settings};
use xorfabric_proto::table::{Link, Parity, Repair, Tables};
use xorfabric_proto::wire::repair::{MAX_OVERHEAD, MAX_PACKETS};
use xorfabric_proto::wire::{order, parity, rate};
use xorfabric_proto::{HostId, Invalid, Time};

use crate::disjoint::Disjoint;
use crate::topology::Topology;

/// The shortest tick of the paths' watchdog in a live fabric, whose routers can stall.
const LIVE_TICK: Time = Time::millis(10);

/// Returns the bytes by which repair makes the longest packet longer, on one path or on these `disjoint` ones.
pub(crate) fn overhead(settings: &settings::Repair, disjoint: Option<&Disjoint>) -> usize {
    match (disjoint, settings.segment.unwrap_or_default()) {
        (Some(disjoint), _) => parity::overhead(disjoint.longest - 1),
        (None, Segment::Off) => 0,
        (None, _) => MAX_OVERHEAD,
    }
}

/// Returns the default budget of parity over so many `paths`. A lost packet then takes less than twice as long as any
/// other, unless links are so slow that a host at half its rate could not fill a segment in that time.
pub(crate) fn parity_budget(tables: &Tables, paths: usize) -> Time {
    let adapter = &tables.adapters[0];
    let filling = adapter.link.paced().frame_time(tables.common.host_mtu) * (2 * paths as u64 - 2);
    (adapter.paths.usual.idle_delay * 6 / 5).max(filling * 4 / 3)
}

/// Turns the repair that [`set`] has put into `tables` into parity over the `disjoint` paths, while the `failed` links
/// are down. The paths' lanes start at `first_lane`.
pub(crate) fn spread(
    settings: &Settings,
    tables: &mut Tables,
    disjoint: &Disjoint,
    (topology, first_lane): (&Topology, usize),
    failed: &Links,
) {
    // A wait for credit that is under way must end within the watchdog's few ticks, and progress reports take little.
    let frame = tables.common.max_frame();
    let tick = |link: Link| (link.base_rtt(frame) / 3).max(link.frame_time(frame) * 4);
    let ports = tables.routers.iter().flat_map(|router| &router.ports);
    let ticks =
        ports.filter(|port| port.peer.router().is_some()).map(|port| tick(port.link.paced()));
    let least = if settings.live.is_some() { LIVE_TICK } else { Time::nanos(1) };
    let watchdog_tick = ticks.fold(least, Time::max);
    let common = &mut tables.common;
    // Parity's shim goes in after these.
    let shims = common.rate_control.as_ref().map_or(0, |_| rate::LEN)
        + common.reordering.map_or(0, |_| order::LEN);
    common.parity = common.repair.take().map(|repair| Parity {
        repair: Repair { longest_packet: repair.longest_packet + shims, ..repair },
        is_duplicate: settings.repair.scheme == Scheme::Duplicate,
        width: disjoint.widest,
        watchdog_tick,
        first_lane,
        turns: disjoint.longest - 1,
        longest_delay: disjoint.longest_delay,
    });
    let whole = disjoint.tables(topology, first_lane, &Links::new());
    for adapter in &mut tables.adapters {
        let count = |host| whole[adapter.peer.position(0)].to(HostId::new(host)).len() as u8;
        adapter.disjoint_paths = (0..common.host_count).map(count).collect();
    }
    let first =
        if failed.is_empty() { whole } else { disjoint.tables(topology, first_lane, failed) };
    tables.routers.iter_mut().zip(first).for_each(|(router, paths)| router.overlay.paths = paths);
}

/// Sets the parameters of repair, in the settings and the tables. No path passes more than `routers` routers.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    usual_budget: Time,
    routers: usize,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let budget = *settings.repair.budget.get_or_insert(usual_budget);
    if budget == Time::ZERO {
        return Err(Invalid::new(
            "repair.budget",
            "it cannot be 0",
            "give a few frame times, or set `segment = \"off\"`",
        ));
    }
    let packets = match settings.repair.segment.unwrap_or_default() {
        Segment::Off => return Ok(()),
        Segment::Packets(count) if !(1..=MAX_PACKETS as u64).contains(&count) => {
            let remedy = format!("give 1 to {MAX_PACKETS}, `dynamic` or `off`");
            return Err(Invalid::new(
                "repair.segment",
                format!("a segment cannot have {count} packets"),
                remedy,
            ));
        }
        Segment::Packets(count) => Some(count as usize),
        _ => None,
    };
    let mtus = tables.nodes().flat_map(|(_, ports)| ports).map(|port| port.link.mtu);
    let (common, longest_packet) = (&tables.common, mtus.fold(tables.common.host_mtu, usize::min));
    if longest_packet < common.host_mtu {
        warnings.push(format!("repair protects no packet of more than {longest_packet} bytes, the narrowest link's MTU"));
    }

    if packets.is_none() && budget * 4 < usual_budget {
        warnings.push(format!("a repair.budget of {budget} leaves segments so short that their repair packets may double the load"));
    }
    tables.common.repair = Some(Repair {
        budget,
        packets,
        report_every: usual_budget,
        least_ttl: routers as u8 + 1,
        longest_packet,
    });
    Ok(())
}
