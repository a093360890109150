//! An engine's counters at one moment, as results and `status` show them.

use serde::{Deserialize, Serialize};
use xorfabric_proto::{NodeId, PortId};

use super::deadlock;
use super::network::Whole;
use crate::counters::Counters;
use crate::measure::Distribution;
use crate::node::{Collector, DecoderStats, FlowControl, IntStats, Logic, Node};

/// All counters of a fabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The totals.
    pub fabric: FabricStats,
    /// One entry for each direction of each link.
    pub links: Vec<LinkStats>,
}

/// The totals of a fabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FabricStats {
    /// Drops, pauses and coding.
    #[serde(flatten)]
    pub counters: Counters,
    /// The deepest that any egress port of any router has been.
    pub peak_queue_bytes: u64,
    /// The most that any decoder has held.
    pub peak_decoder_bytes: u64,
    /// Frames with a packet that routers have sent.
    pub packet_hops: u64,
    /// Whether lanes block each other in a cycle that nothing can break.
    pub deadlocked: bool,
    /// The time that all counts cover, `paused_ns` too.
    pub elapsed_ns: u64,
}

/// One direction of a link. A host's link is between its adapter and its router.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkStats {
    /// The sender.
    pub from: NodeId,
    /// The receiver.
    pub to: NodeId,
    /// Frames with a packet, plain or coded, those that the link lost included.
    pub packets: u64,
    /// Their bytes, from the Ethernet header on.
    pub bytes: u64,
    /// Pauses, probes and acknowledgements.
    pub control_frames: u64,
    /// For how long any lane was paused.
    pub paused_ns: u64,
    /// What waited for the link on all lanes, over time.
    pub queue_bytes: Distribution,
    /// What INT said of this hop, if it is on and the sender is a router.
    pub int: Option<IntStats>,
    /// What waited at the far end, if the fabric codes and both ends are routers.
    pub decoder: Option<DecoderStats>,
}

impl Snapshot {
    pub(super) fn of(whole: Whole) -> Self {
        let decoder = |(node, port): (NodeId, PortId)| match whole.find(node)? {
            (Node::Router(router), env) => Some((router.decoder(port)?, env)),
            _ => None,
        };
        let collectors = || whole.0.iter().map(|network| &network.env.collector);
        let (nodes, has_int) = (whole.nodes(), whole.0[0].common.int.is_some());
        let mut links = Vec::new();
        for &(from, node, env) in &nodes {
            links.extend((0..).zip(node.ports()).map(|(index, port)| LinkStats {
                from,
                to: port.peer.0,
                packets: port.link.packets,
                bytes: port.link.bytes,
                control_frames: port.link.control_frames,
                paused_ns: port.flow.blocked_time(env.now).as_nanos(),
                queue_bytes: port.depth.distribution(env.now, &env.window),
                int:
                    (from.router().filter(|_| has_int)).map(|router| {
                        Collector::stats(collectors(), (router.index() as u32, index))
                    }),
                decoder: from.router().and(decoder(port.peer)).map(|(far, env)| far.stats(env)),
            }));
        }

        let routers = nodes.iter().filter(|(id, ..)| id.router().is_some());
        let router_ports = || routers.clone().flat_map(|(_, node, _)| node.ports());
        let mut counters = Counters::default();
        whole.0.iter().for_each(|network| counters.merge(&network.env.counters));
        let elapsed = whole.0.iter().map(|network| network.env.now - network.origin).max();
        let fabric = FabricStats {
            counters,
            peak_queue_bytes: router_ports().map(|port| port.depth.peak()).max().unwrap_or(0),
            packet_hops: router_ports().map(|port| port.link.packets).sum(),
            peak_decoder_bytes: router_ports()
                .filter_map(|port| Some(decoder(port.peer)?.0.peak_bytes()))
                .max()
                .unwrap_or(0),
            deadlocked: deadlock::exists(whole),
            elapsed_ns: elapsed.unwrap_or_default().as_nanos(),
        };
        Self { fabric, links }
    }
}
