//! Checks that coding can neither lose a packet for want of room nor add a wait that the proof of the routes has not
//! seen. The audit reads only the finished tables, as a router would.

use std::collections::BTreeMap;

use serde::Serialize;
use xorfabric_proto::faults::Links;
use xorfabric_proto::routes::Routes;
use xorfabric_proto::spans::{PortCoding, RouterPort, Span, SpanId};
use xorfabric_proto::table::Tables;

use super::far::HostRuns;
use super::{all_exits, exits_of, far_end, links, port};

/// The resources that decoding paths take, in a fabric whose reservations hold. Links count once for each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Reservations {
    /// The number of decoding paths at the start.
    pub path_count: usize,
    /// The number of spans that have a path at the start and whose decoder is beyond the next router.
    pub far_span_count: usize,
    /// The number of working links between routers that have no decoding path, in the worst state.
    pub links_without_path: usize,
    /// The most bytes that any port reserves on the recovery lane.
    pub recovery_reserve_bytes: u64,
    /// The most bytes that any decoder reserves for pieces.
    pub decoder_room_bytes: u64,
}

impl Reservations {
    /// Returns these figures combined with the figures of a `later` state.
    pub(crate) fn include(self, later: Self) -> Self {
        Self {
            path_count: self.path_count.min(later.path_count),
            links_without_path: self.links_without_path.max(later.links_without_path),
            recovery_reserve_bytes: self.recovery_reserve_bytes.max(later.recovery_reserve_bytes),
            ..self
        }
    }
}

/// Audits the `coding` of one state, whose `routes` are installed while these links have `failed`.
pub(crate) fn audit(
    tables: &Tables,
    (routes, failed): (&[Routes], &Links),
    coding: &[Vec<PortCoding>],
) -> Result<Reservations, String> {
    let at = |(router, port): RouterPort| &coding[router.index()][port.index()];
    let name = |exit: RouterPort| format!("{} -> {}", exit.0, port(tables, exit).peer);
    let (failed, mut found) = (exits_of(tables, failed), Reservations::default());
    let runs = HostRuns::new(tables, routes.iter());
    let (mut windows, mut rooms) =
        (BTreeMap::<RouterPort, u64>::new(), BTreeMap::<RouterPort, u64>::new());
    for exit in all_exits(tables).filter(|&exit| far_end(tables, exit).is_some()) {
        for (number, span) in at(exit).spans.iter().enumerate() {
            let fault = |what: &str| format!("span {number} of {} {what}", name(exit));
            let decoder =
                check_span(tables, (routes, &runs, &failed), exit, span).map_err(fault)?;
            let end = at(decoder).ends.iter().find(|end| end.id == SpanId::new(exit, number));
            if end.is_none_or(|end| end.room < span.room || end.max_groups < span.max_groups) {
                return Err(fault("has no room at its decoder"));
            }
            *rooms.entry(decoder).or_default() += span.room.get();
            for path in &span.paths {
                let on_path = path.exits.iter();
                on_path.for_each(|&exit| *windows.entry(exit).or_default() += path.window.get());
            }
            found.path_count += span.paths.len();
            found.far_span_count += usize::from(number > 0 && !span.paths.is_empty());
        }
        let has_path = at(exit).spans.iter().any(|span| !span.paths.is_empty());
        found.links_without_path += usize::from(!has_path && !failed.contains(&exit));
    }

    for (exit, bytes) in windows {
        let reserve = at(exit).recovery_reserve.get();
        if bytes > reserve {
            return Err(format!("{} reserves {reserve} bytes for windows of {bytes}", name(exit)));
        }
        found.recovery_reserve_bytes = found.recovery_reserve_bytes.max(reserve);
    }
    for (entry, room) in rooms {
        // All that a decoder holds uncharged may be released at once, into a lane that is full.
        let port = port(tables, entry);
        if room + port.decoder_allowance.get() > port.headroom.get() {
            return Err(format!(
                "{} lacks the headroom for what it decodes from {}",
                entry.0, port.peer
            ));
        }
        found.decoder_room_bytes = found.decoder_room_bytes.max(room);
    }
    Ok(found)
}

/// Checks a `span` that starts at `exit`, and returns the router and port of its decoder.
fn check_span(
    tables: &Tables,
    (routes, runs, failed): (&[Routes], &HostRuns, &[RouterPort]),
    exit: RouterPort,
    span: &Span,
) -> Result<RouterPort, &'static str> {
    let follow = |links: &[RouterPort]| {
        let start = (exit.0, Default::default());
        links.iter().try_fold(start, |at: RouterPort, &next| {
            far_end(tables, next).filter(|_| at.0 == next.0)
        })
    };
    let own = links(exit, span);
    let decoder = follow(&own).ok_or("has a gap")?;
    if !runs.riding(tables, routes, (exit, span), &span.hosts).all(|(_, rides)| rides) {
        return Err("takes packets off their route");
    }
    for path in &span.paths {
        if follow(&path.exits).is_none_or(|end| end.0 != decoder.0) {
            return Err("has a path that misses its decoder");
        } else if path.exits.iter().any(|exit| own.contains(exit) || failed.contains(exit)) {
            return Err("has a path over its own or a failed link");
        }
    }
    Ok(decoder)
}
