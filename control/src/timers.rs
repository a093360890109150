//! The times of routing: flowlets, patience with a blocked lane, hellos and the daemon's reaction.

use xorfabric_proto::faults::Condition;
use xorfabric_proto::settings::{Granularity, Settings};
use xorfabric_proto::table::{Hellos, Selection, Steering, Tables};
use xorfabric_proto::{Invalid, Time, build};

use crate::routing::Style;

const LIVE_HELLO: Time = Time::millis(20);
const ROUND_TRIPS_PER_HELLO: u64 = 4;
/// By how much going round faults on local knowledge may make a path longer than the longest.
const HOPS_ASIDE: usize = 2;
/// A link that has just fallen silent can miss one interval, and the question about it takes another.
const FEWEST_MISSES: u8 = 3;

/// Sets them, in the settings and the tables. The longest path has so many `hops`.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    style: Style,
    hops: usize,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let (frame, xoff) = (tables.common.max_frame(), tables.common.xoff.get());
    let links = || tables.nodes().flat_map(|(_, ports)| ports).map(|port| port.link);
    let mut crossings: Vec<_> = links().map(|link| link.longest_crossing(frame)).collect();
    crossings.sort_unstable();
    let [quickest, crossing, slowest] =
        [0, crossings.len() / 2, crossings.len() - 1].map(|at| crossings[at]);
    let backlog = links().map(|link| link.nominal_rate().time_for(xoff)).max().unwrap_or_default();
    let has_black_hole = tables.faults.iter().any(|fault| fault.action == Condition::Blackhole);
    let can_fall_silent =
        has_black_hole || links().any(|link| link.loss_control && link.loss > 0.0);

    let routing = &mut settings.routing;
    let selection = match routing.granularity {
        _ if !style.is_adaptive && !style.reroutes => Selection::Fixed,
        _ if !style.is_adaptive => Selection::Hash,
        Granularity::Packet => Selection::Packet,
        _ => Selection::Flowlet,
    };
    // A packet must not overtake one that met a full lane at every hop.
    let flowlet_gap = *routing.flowlet_gap.get_or_insert((backlog + slowest) * hops as u64);
    let patience = match selection {
        Selection::Packet => crossing * 2,
        _ => flowlet_gap.max(crossing * 2),
    };
    let least_spare_ttl =
        usize::from(tables.common.host_ttl).saturating_sub(hops + HOPS_ASIDE) as u8;
    tables.common.steering = build!(Steering {
        selection,
        has_escapes: style.has_escapes,
        least_spare_ttl,
        flowlet_gap,
        patience
    });

    // In virtual time the daemon computes at no cost, and only the news and the tables travel.
    let there_and_back = if settings.is_live { Time::ZERO } else { crossing * 2 * hops as u64 };
    tables.common.reaction = *routing.reaction.get_or_insert(there_and_back);

    let (usual, shortest) = (crossing * 2 * ROUND_TRIPS_PER_HELLO, quickest * 2);
    let interval = *routing.hello.get_or_insert(match settings.is_live {
        true => LIVE_HELLO.max(shortest),
        false => usual * u64::from(can_fall_silent),
    });
    if interval > Time::ZERO && interval < shortest {
        let cause = format!("{interval} is less than any link's round trip");
        let remedy = format!("give at least {shortest}, or \"0s\" for no hellos");
        return Err(Invalid::new("routing.hello", cause, remedy));
    } else if routing.hello_misses < FEWEST_MISSES {
        let cause = format!("with {} a link that works could be suspected", routing.hello_misses);
        return Err(Invalid::new(
            "routing.hello_misses",
            cause,
            format!("give {FEWEST_MISSES} or more"),
        ));
    }
    if has_black_hole && interval == Time::ZERO {
        warnings.push("without hellos, no black hole is found or routed around".into());
    }
    tables.common.hellos =
        (interval > Time::ZERO).then(|| build!(Hellos { interval, misses: routing.hello_misses }));
    Ok(())
}
