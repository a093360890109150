//! What a [steward](super::steward) asks of its nodes, whether they are in this process or in others.

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::{Condition, Health};
use xorfabric_proto::routes::Routes;
use xorfabric_proto::spans::{Exit, PortCoding};
use xorfabric_proto::table::{PortTable, Tables};
use xorfabric_proto::{NodeId, PortId, RouterId, Time};

use super::deadlock;
use super::network::Network;
use super::whole::Whole;
use crate::counters::Counters;
use crate::node::{Logic, Node};

/// The port of a node.
pub(super) type Place = (NodeId, PortId);

/// One change to nodes. Each replaces the last of its kind for the same place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Order {
    /// Another rate, delay, jitter or loss.
    Retune(Place, Box<PortTable>),
    /// What a link really is, and whether this end has a pause storm.
    Condition(Place, Condition, bool),
    Routes(RouterId, Routes),
    /// New decoding paths are safe at any time. Far spans must wait until the fabric `has_routes` of theirs.
    Coding {
        router: RouterId,
        ports: Vec<PortCoding>,
        failed: Vec<Exit>,
        has_routes: bool,
    },
    /// Keeps all packets out of the fabric, or lets them in because the answer to a fault is in place.
    Hold(bool),
}

/// Reading the nodes.
pub(super) trait View {
    fn now(&self) -> Time;

    /// What the node holds of its link, and the packets that it has lost to faults there.
    fn state(&self, place: Place) -> Option<(Health, u64)>;

    fn counters(&self) -> Counters;
}

/// Changing them.
pub(super) trait Crew: View {
    /// When the health of a link first changed since the last call, or never.
    fn take_news(&mut self) -> Time;

    /// Returns once all these `orders` have taken effect.
    fn obey(&mut self, orders: Vec<Order>);

    /// Whether the routers and links hold nothing that a swap must wait for, and the frames with a packet that all links have
    /// carried.
    fn drain(&mut self) -> (bool, u64);

    fn is_deadlocked(&mut self) -> bool;
}

impl Order {
    /// The node that it is for, unless it is for all.
    pub(super) fn node(&self) -> Option<NodeId> {
        match *self {
            Self::Retune((node, _), _) | Self::Condition((node, _), ..) => Some(node),
            Self::Routes(router, _) | Self::Coding { router, .. } => Some(router.into()),
            Self::Hold(_) => None,
        }
    }

    /// Whether nodes with these `tables` can obey it. It may have come over a socket.
    pub(super) fn fits(&self, tables: &Tables) -> bool {
        match self {
            Self::Retune(place, _) | Self::Condition(place, ..) => (tables.nodes())
                .any(|(node, ports)| node == place.0 && place.1.index() < ports.len()),
            Self::Routes(router, routes) => tables.takes_routes(*router, routes),
            Self::Coding { router, ports, .. } => tables.takes_coding(*router, ports),
            Self::Hold(_) => true,
        }
    }
}

/// The networks of all threads of this process, while they stand still.
pub(super) struct Hands<'a>(pub(super) Vec<&'a mut Network>);

impl Hands<'_> {
    fn read<R>(&self, work: impl FnOnce(Whole) -> R) -> R {
        work(Whole(&self.0.iter().map(|network| &**network).collect::<Vec<_>>()))
    }
}

impl View for Hands<'_> {
    fn now(&self) -> Time {
        self.read(|whole| whole.now())
    }

    fn state(&self, place: Place) -> Option<(Health, u64)> {
        self.0.iter().find_map(|network| Whole(&[network]).state(place))
    }

    fn counters(&self) -> Counters {
        self.read(|whole| whole.counters())
    }
}

impl Crew for Hands<'_> {
    fn take_news(&mut self) -> Time {
        let take =
            |network: &mut &mut Network| std::mem::replace(&mut network.env.news_at, Time::NEVER);
        self.0.iter_mut().map(take).fold(Time::NEVER, Time::min)
    }

    fn obey(&mut self, orders: Vec<Order>) {
        for order in orders {
            let has = |network: &&mut &mut Network| {
                order.node().is_some_and(|node| network.ids.binary_search(&node).is_ok())
            };
            match self.0.iter_mut().find(has) {
                Some(network) => network.obey(order),
                None => self.0.iter_mut().for_each(|network| network.obey(order.clone())),
            }
        }
    }

    fn drain(&mut self) -> (bool, u64) {
        let (mut is_empty, mut carried) = (true, 0);
        for network in &mut self.0 {
            network.with_each_node(|node, env| {
                if let Node::Router(router) = node {
                    is_empty &= router.drain_for_swap(env);
                }
                is_empty &= node.ports().iter().all(|port| port.link.last_cargo_arrival <= env.now);
                carried += node.ports().iter().map(|port| port.link.packets).sum::<u64>();
            });
        }
        (is_empty, carried)
    }

    fn is_deadlocked(&mut self) -> bool {
        self.read(deadlock::exists)
    }
}

impl Network {
    fn obey(&mut self, order: Order) {
        match order {
            Order::Retune((id, port), table) => {
                let common = self.common.clone();
                self.with_node(id, |node, env| node.retune(env, &common, port, &table));
            }
            Order::Condition((id, port), condition, storms) => {
                self.with_port((id, port), |port, env| {
                    port.set_condition(env, condition, false);
                    port.set_storm(storms);
                })
            }
            Order::Routes(id, routes) => {
                self.with_router(id, |router, env| router.install(env, routes))
            }
            Order::Coding { router, ports, failed, has_routes } => {
                self.with_router(router, |router, env| {
                    router.install_coding(env, &ports, &failed, has_routes);
                });
            }
            Order::Hold(is_held) => self.with_each_node(|node, env| {
                if let Node::Adapter(adapter) = node {
                    adapter.hold(env.now, is_held);
                }
            }),
        }
    }
}
