//! Adaptive routing on a whole Dragonfly, after UGAL-L (Kim, Dally, Scott and Abts, 2008).
//!
//! In its own group a packet weighs the minimal path against those through any other group, each by
//! queue × distance. It carries no intermediate destination, so the router with the global link
//! decides again. Each global hop moves it to the next lane, which rules out cycles.

use xorfabric_proto::RouterId;
use xorfabric_proto::routes::{Choice, Choices};

use super::{Algorithm, Arrival, Graph, Style};
use crate::topology::Groups;

pub(super) const LANES: usize = 3;
/// The distance of a global link, where a local one is 1. So no detour is as short as a minimal path.
const GLOBAL: u8 = 3;

pub(super) struct Ugal<'a> {
    pub(super) graph: &'a Graph<'a>,
    pub(super) groups: Groups,
}

impl Ugal<'_> {
    /// The distance of the minimal path.
    fn distance(&self, from: RouterId, to: RouterId) -> u8 {
        let (here, there) = (self.groups.of(from), self.groups.of(to));
        if here == there {
            return (from != to).into();
        }
        let gateways = [self.groups.gateway(here, there), self.groups.gateway(there, here)];
        u8::from(from != gateways[0]) + GLOBAL + u8::from(to != gateways[1])
    }

    fn next_lane(&self, at: RouterId, arrival: Arrival) -> usize {
        let was_global =
            arrival.from.is_some_and(|from| self.groups.of(from) != self.groups.of(at));
        (arrival.lane + usize::from(was_global)).min(LANES - 1)
    }
}

impl Algorithm for Ugal<'_> {
    fn style(&self) -> Style {
        // Faults replace it with shortest paths and their escapes.
        Style { lanes: LANES, is_adaptive: true, reroutes: true, has_escapes: true }
    }

    fn kind_of(&self, at: RouterId, arrival: Arrival) -> usize {
        arrival.from.map_or(LANES, |_| self.next_lane(at, arrival))
    }

    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices {
        let (here, there) = (self.groups.of(at), self.groups.of(to));
        let lane = self.next_lane(at, arrival);
        let (may_detour, shortest) = (lane == 0 && here != there, self.distance(at, to));
        let choice = |(port, next)| {
            let is_global = self.groups.of(next) != here;
            let minimal_from_next = self.distance(next, to) + if is_global { GLOBAL } else { 1 };
            let weight = match (is_global, arrival.from) {
                (true, _) if may_detour => minimal_from_next,
                (false, Some(_)) if may_detour => return None,
                _ if minimal_from_next == shortest => shortest,
                // The next router takes a global link of its own, to some third group.
                (false, None) if may_detour => 3 + 2 * GLOBAL,
                _ => return None,
            };
            Some(Choice::new(port, lane).with_weight(weight))
        };
        self.graph.neighbors(at).filter_map(choice).collect()
    }
}
