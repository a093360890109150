//! How routers pick among their choices, and how adapters restore the order of packets.

use xorfabric_proto::settings::{Granularity, Routing};
use xorfabric_proto::table::{Reordering, Selection, Steering, Tables};
use xorfabric_proto::{Bytes, Invalid};

use crate::routing::Style;
use crate::usual::Usual;

/// The number of hops by which local rerouting around faults may make a path longer than the longest.
const HOPS_ASIDE: usize = 2;
/// By default an adapter may hold this many times what the buffers along the longest path hold.
const REORDER_BUFFERS: u64 = 8;

/// Returns how routers select among their choices, and fills in `granularity`, `in_order` and `oldest_first`.
/// `is_spread` says whether parity spreads each flow over several paths.
pub(crate) fn selection(
    routing: &mut Routing,
    style: Style,
    is_grid: bool,
    is_spread: bool,
    warnings: &mut Vec<String>,
) -> Selection {
    if style.is_adaptive {
        routing.granularity.get_or_insert(Granularity::Packet);
    } else if routing.granularity == Some(Granularity::Flowlet) {
        warnings.push(format!(
            "routing.granularity = \"flowlet\" has no effect: `{}` keeps each flow on the path of its hash",
            routing.algorithm
        ));
    }
    let selection = match routing.granularity {
        Some(Granularity::Packet) if style.is_adaptive => Selection::Packet,
        Some(Granularity::Packet) => Selection::Spray,
        _ if style.is_adaptive => Selection::Flowlet,
        _ if style.reroutes => Selection::Hash,
        _ => Selection::Fixed,
    };
    if selection.is_by_packet() || is_spread {
        routing.in_order.get_or_insert(true);
    } else if routing.in_order.take().is_some() {
        warnings.push("routing.in_order has no effect without `granularity = \"packet\"`".into());
    }
    if is_spread {
        // Routers would write each packet's age into bytes that parity has summed.
        if routing.oldest_first.take() == Some(true) {
            warnings.push("routing.oldest_first has no effect with `repair.paths`".into());
        }
    } else if routing.in_order == Some(true) {
        routing.oldest_first.get_or_insert(is_grid && selection == Selection::Packet);
    } else if routing.oldest_first.take().is_some() {
        warnings.push("routing.oldest_first has no effect where no order is restored".into());
    }
    selection
}

/// Sets the steering and the reordering. A usual port holds `backlog`, and no path of the first tables
/// passes more than `routers` routers.
pub(crate) fn set(
    routing: &mut Routing,
    tables: &mut Tables,
    (style, selection): (Style, Selection),
    (usual, backlog): (&Usual, Bytes),
    routers: usize,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let common = &mut tables.common;
    let frame = common.max_frame();
    let has_flowlets =
        selection == Selection::Flowlet || selection == Selection::Hash && style.has_escapes;
    if has_flowlets {
        // A packet must not overtake one that met a full lane at every hop.
        let link = &usual.router_link;
        let hop = link.nominal_rate().time_for(backlog.get()) + link.longest_crossing(frame);
        routing.flowlet_gap.get_or_insert(hop * usual.routers as u64 + usual.global_delay);
    } else if routing.flowlet_gap.is_some() {
        warnings.push(
            "routing.flowlet_gap has no effect without an adaptive algorithm and `granularity = \"flowlet\"`"
                .into(),
        );
    }
    common.steering = Steering {
        selection,
        has_escapes: style.has_escapes,
        is_oldest_first: routing.oldest_first == Some(true),
        least_spare_ttl: usize::from(common.host_ttl).saturating_sub(routers + HOPS_ASIDE) as u8,
        flowlet_gap: routing.flowlet_gap.unwrap_or_default(),
    };

    let frame = Bytes::new(frame as u64);
    if let Some(buffer) = routing.reorder_buffer.filter(|&buffer| buffer < frame) {
        let cause = format!("{buffer} cannot hold one frame");
        let remedy = format!("give at least {frame}, or set `in_order = false`");
        return Err(Invalid::new("routing.reorder_buffer", cause, remedy));
    }
    if routing.in_order != Some(true) {
        if routing.reorder_buffer.is_some() {
            warnings.push("routing.reorder_buffer has no effect where no order is restored".into());
        }
        return Ok(());
    }
    let along_path = backlog.max(crate::buffers::DEFAULT_BUFFER) * (usual.routers as u64 + 1);
    let buffer = *routing.reorder_buffer.get_or_insert(along_path * REORDER_BUFFERS);
    common.reordering = Some(Reordering { buffer, least_ttl: routers as u8 + 1 });
    Ok(())
}
