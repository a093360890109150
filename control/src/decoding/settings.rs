//! Turns the `[coding]` settings into the thresholds at which queues are drained.

use xorfabric_proto::congestion::Buffers;
use xorfabric_proto::faults::Links;
use xorfabric_proto::settings::{self, Drain};
use xorfabric_proto::table::{Coding, Common, PortTable, Tables};
use xorfabric_proto::wire::coding::{MAX_GROUP, MAX_OVERHEAD, MAX_SEGMENT};
use xorfabric_proto::{Bytes, Invalid, Time};

use super::Atlas;
use crate::buffers;

const USUAL_GROUP: usize = 4;
/// A queue is drained when it holds this many frames more than a group. A decoder releases a group
/// at once, and that burst alone must not start coding at the next link.
const DRAIN_MARGIN: usize = 2;

/// Returns the bytes at which a queue with these `buffers` pauses its sender, or overflows.
pub(super) fn limit(common: &Common, buffers: Buffers) -> Bytes {
    if common.lossless.is_empty() { buffers.buffer } else { buffers.xoff }
}

/// Fills in `settings`, and the coding parts of `tables` for the state in which the `failed` links are down. A host's
/// full packet takes `frame_time` on a usual link.
pub(crate) fn set(
    settings: &mut settings::Coding,
    tables: &mut Tables,
    [usual_budget, frame_time]: [Time; 2],
    usual_buffers: Buffers,
    failed: &Links,
    warnings: &mut Vec<String>,
) -> Result<Atlas, Invalid> {
    let (drain, protect) = (settings.drain, settings.protect && settings.drain != Drain::Detour);
    let budget = *settings.budget.get_or_insert(usual_budget);
    if budget == Time::ZERO {
        let remedy = "give a few frame times, or set `drain = \"off\"`";
        return Err(Invalid::new("coding.budget", "it cannot be 0", remedy));
    }
    let common = &mut tables.common;
    let limit = limit(common, usual_buffers);
    // Unless `group` is given, a segment is limited only by the budget and by the room for the decoder's burst.
    let in_room = ((limit.get() * 3 / 5) as usize / common.usual_frame()).max(USUAL_GROUP);
    let in_budget = (budget.as_nanos() / frame_time.as_nanos().max(1)) as usize;
    let (usual, most) = match drain {
        Drain::Xor | Drain::Detour => (USUAL_GROUP, MAX_GROUP),
        _ => (in_budget.min(in_room).clamp(USUAL_GROUP, MAX_SEGMENT), MAX_SEGMENT),
    };
    let group = settings.group.unwrap_or(usual);
    if !(2..=most).contains(&group) {
        let cause = format!("a group cannot have {group} packets");
        let remedy = format!("give 2 to {MAX_GROUP}, or up to {MAX_SEGMENT} for `segment`");
        return Err(Invalid::new("coding.group", cause, remedy));
    } else if drain == Drain::Off {
        return Ok(Atlas::default());
    } else if group > in_room {
        warnings.push(format!(
            "a decoder releases {group} packets at once, but queues are limited to {limit}, so coding may do harm; \
             lower coding.group to {in_room}"
        ));
    }
    settings.group = Some(group);

    let with_margin = |frames| Bytes::new(((frames + DRAIN_MARGIN) * common.usual_frame()) as u64);
    // A queue that waited for the longest segment would cost more delay than decoding does.
    let awaited = match drain {
        Drain::Segment if group > USUAL_GROUP => USUAL_GROUP + (group - USUAL_GROUP) / 3,
        _ => group,
    };
    let (threshold, congested) = (with_margin(awaited).min(limit / 2), with_margin(group) * 2);

    let retry = budget.min(usual_budget * 2);
    let is_greedy = settings.greedy;
    common.coding =
        Some(Coding { drain, protect, is_greedy, group, threshold, congested, budget, retry });
    // No earlier stage has seen these bytes, so a fabric in which nothing is coded behaves as one without coding.
    common.fabric_mtu += MAX_OVERHEAD;

    let atlas = Atlas::new(tables, budget);
    let routes: Vec<_> = tables.routers.iter().map(|router| router.routes.clone()).collect();
    let coding = atlas.tables(tables, &routes, failed).into_iter().flatten();
    let ports = tables.routers.iter_mut().flat_map(|router| &mut router.ports);
    ports.zip(coding).for_each(|(port, coding)| port.coding = coding);

    let can_drain = |port: &&PortTable| port.coding.spans.iter().any(|span| !span.paths.is_empty());
    let drained = || tables.routers.iter().flat_map(|router| &router.ports).filter(can_drain);
    if drained().next().is_none() {
        warnings.push(format!(
            "no link has a way around it within coding.budget ({budget}), so nothing will be coded"
        ));
    }
    let sizes =
        drained().map(|port| (buffers::bdp(&port.link), self::limit(&tables.common, port.buffers)));
    if let Some((base_rtt, limit)) = sizes.filter(|(bdp, limit)| *limit < *bdp * 2).max() {
        warnings.push(format!(
            "a link's round trip holds {base_rtt}, but queues are limited to {limit}, so coding will react too late \
             and may do harm; raise flow_control.xoff or buffer to {}",
            base_rtt * 2
        ));
    }
    Ok(atlas)
}
