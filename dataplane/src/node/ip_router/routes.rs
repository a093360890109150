//! What becomes of a packet, by its destination.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;
use xorfabric_proto::PortId;
use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::random::{mix, reduce};
use xorfabric_proto::wire::ip;

use super::fib::Fib;
use super::neighbors::{NeighborId, Neighbors};

/// No packet is forwarded to these prefixes (RFC 1812 section 5.3.7, RFC 4291), unless a route says so.
const MARTIANS: [&str; 6] =
    ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "240.0.0.0/4", "::/127", "::ffff:0:0/96"];
const GROUPS: [&str; 2] = ["224.0.0.0/4", "ff00::/8"];
const LINK_LOCAL: &str = "fe80::/10";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Action {
    Via(NeighborId),
    /// Forward by ECMP, via one of the gateways of the set with this number.
    Spread(u32),
    /// The destination itself is a neighbour on this port.
    Attached(PortId),
    /// The packet is for this router.
    Deliver,
    /// The packet is for a link-local address on the link that it came by.
    LinkLocal,
    Multicast,
    Martian,
    NoRoute,
}

pub(super) struct Routes {
    /// Maps a destination to an index into `actions`.
    pub(super) fib: Fib,
    actions: Vec<Action>,
    sets: Vec<Vec<NeighborId>>,
    /// The ECMP hash salt, which makes this router's choice among equal paths independent of other routers'.
    salt: u64,
    /// The bits that number hosts in the smallest attached IPv4 network that has a broadcast address.
    host_bits: u32,
}

impl Routes {
    pub(super) fn new(table: &IpTable, neighbors: &mut Neighbors) -> Self {
        let parsed = |texts: &'static [&str], action| {
            texts.iter().filter_map(move |text| Some((text.parse::<IpNet>().ok()?, action)))
        };
        let mut routes: Vec<_> = parsed(&MARTIANS, Action::Martian).collect();

        let (mut sets, mut known) = (Vec::new(), HashMap::new());
        for (prefix, hops) in &table.routes {
            let action = known.entry(hops).or_insert_with(|| match hops[..] {
                [only] => Action::Via(neighbors.pin(only)),
                _ => {
                    sets.push(hops.iter().map(|&hop| neighbors.pin_gateway(hop)).collect());
                    Action::Spread(sets.len() as u32 - 1)
                }
            });
            routes.push((*prefix, *action));
        }
        routes.extend(parsed(&GROUPS, Action::Multicast));
        routes.extend(parsed(&[LINK_LOCAL], Action::LinkLocal));

        let mut host_bits = u32::MAX;
        for (index, port) in table.ports.iter().enumerate() {
            for own in &port.addresses {
                if matches!(own.addr(), IpAddr::V6(v6) if v6.is_unicast_link_local()) {
                    continue;
                }
                routes.push((*own, Action::Attached(PortId::new(index))));
                // Broadcasts to a network are not forwarded (RFC 2644). A /31 has none (RFC 3021).
                if own.addr().is_ipv4() && own.prefix_len() < 31 {
                    host_bits &= u32::MAX >> own.prefix_len();
                    let ends = [own.network(), own.broadcast()];
                    routes.extend(ends.map(|end| (end.into(), Action::Martian)));
                }
                routes.push((own.addr().into(), Action::Deliver));
            }
        }

        let mut actions = vec![Action::NoRoute];
        let mut positions = HashMap::new();
        let routes = routes.into_iter().map(|(prefix, action)| {
            let position = positions.entry(action).or_insert_with(|| {
                actions.push(action);
                actions.len() as u32 - 1
            });
            (prefix, *position)
        });
        let fib = Fib::new(routes.collect());
        Self { fib, actions, sets, salt: mix(0, table.node_id.into()), host_bits }
    }

    #[inline(always)]
    pub(super) fn get(&self, destination: IpAddr) -> Action {
        self.actions[self.fib.get(destination) as usize]
    }

    /// Returns whether `source` is the network or broadcast address of an attached network (RFC 1812 section 4.2.2.11).
    /// Most addresses need no lookup.
    #[inline(always)]
    pub(super) fn is_network(&self, source: IpAddr) -> bool {
        matches!(source, IpAddr::V4(v4) if v4.to_bits().wrapping_add(1) & self.host_bits <= 1)
            && self.get(source) == Action::Martian
    }

    #[inline(always)]
    pub(super) fn may_forward_from(&self, source: IpAddr) -> bool {
        ip::may_forward_from(source) && !self.is_network(source)
    }

    /// Resolves [`Action::Spread`] by ECMP: returns the action for the gateway of `set` that `flow_hash` selects.
    #[inline(always)]
    pub(super) fn pick(&self, set: u32, flow_hash: u16, neighbors: &Neighbors) -> Action {
        let (set, hash) = (&self.sets[set as usize], mix(self.salt, flow_hash.into()));
        let usual = set[reduce(hash, set.len() as u64) as usize];
        Action::Via(if neighbors.is_live_gateway(usual) {
            usual
        } else {
            stand_in(set, hash, neighbors).unwrap_or(usual)
        })
    }
}

/// Returns the gateway of a `set` for a flow whose usual one is dead. By rendezvous hashing, the flow moves again only if
/// that gateway dies too, or a better one comes back.
#[inline(never)]
fn stand_in(set: &[NeighborId], hash: u64, neighbors: &Neighbors) -> Option<NeighborId> {
    let alive = (0..).zip(set).filter(|&(_, &gateway)| neighbors.is_live_gateway(gateway));
    alive.max_by_key(|&(place, _)| mix(hash, place)).map(|(_, &gateway)| gateway)
}
