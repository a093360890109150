//! An engine's counters at one moment, as results and `status` show them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::Health;
use xorfabric_proto::{NodeId, PortId};

use super::crew::View;
use super::deadlock;
use super::outages::Outage;
use super::whole::Whole;
use crate::counters::Counters;
use crate::measure::Distribution;
use crate::node::{
    CodingStats, CodingSums, Collected, Collector, Decoder, DecoderStats, Encoder, EncoderStats,
    Env, FlowControl, IntStats, LaneStats, Logic, Node, Port,
};

/// All counters of a fabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The totals.
    pub fabric: FabricStats,
    /// One entry for each direction of each link.
    pub links: Vec<LinkStats>,
    /// The failures of links and routers, in the order of their starts.
    pub outages: Vec<Outage>,
}

/// The totals of a fabric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FabricStats {
    /// Drops, pauses and coding.
    #[serde(flatten)]
    pub counters: Counters,
    /// The deepest that any egress port of any router has been.
    pub peak_queue_bytes: u64,
    /// The most that any decoder has held.
    pub peak_decoder_bytes: u64,
    /// The most that any adapter has held to restore the order of packets.
    #[serde(default)]
    pub peak_reorder_bytes: u64,
    /// What coding has cost, if it is on.
    pub coding: Option<CodingStats>,
    /// Frames with a packet that routers have sent.
    pub packet_hops: u64,
    /// Whether lanes were seen to block each other in a cycle that only a fault can break.
    pub deadlocked: bool,
    /// Ordered pairs of hosts on living routers that the installed tables do not join.
    pub unreachable_pairs: usize,
    /// The times that new tables were installed.
    pub table_swaps: u64,
    /// For how long all adapters were held for that.
    pub held_ns: u64,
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
    /// What the sender holds of the link.
    pub health: Health,
    /// Packets that the sender dropped for want of the link, and those that the link lost on their way
    /// to the sender, while it had failed.
    pub lost_to_faults: u64,
    /// Frames with a packet, plain or coded, those that the link lost included.
    pub packets: u64,
    /// Their bytes, from the Ethernet header on.
    pub bytes: u64,
    /// Those of the packets that took it as part of a decoding path.
    #[serde(default)]
    pub recovery_packets: u64,
    /// Pauses, credits, hellos, probes and acknowledgements.
    pub control_frames: u64,
    /// For how long any lane was paused, or out of credit.
    pub paused_ns: u64,
    /// In a run: the share of the time after the warm-up for which it sent, if it is paced.
    #[serde(default)]
    pub load: Option<f64>,
    /// The share of that time for which any lane was paused, or out of credit.
    #[serde(default)]
    pub paused_share: Option<f64>,
    /// What waited for the link on all lanes, over time.
    pub queue_bytes: Distribution,
    /// The sender's counts for each priority that has any.
    pub lanes: Vec<LaneStats>,
    /// What INT said of this hop, if it is on and the sender is a router.
    pub int: Option<IntStats>,
    /// The groups that started here, if the fabric codes and the sender is a router.
    pub encoder: Option<EncoderStats>,
    /// What waited at the far end, if the fabric codes and both ends are routers.
    pub decoder: Option<DecoderStats>,
}

/// What one process has of a fabric's counters.
#[derive(Serialize, Deserialize)]
pub(super) struct Portion {
    pub(super) snapshot: Snapshot,
    /// What belongs to the links of other processes: the INT that its sinks have seen, and its decoders, by the
    /// ends of their links.
    int: Collected,
    decoders: Vec<([NodeId; 2], DecoderStats)>,
    coding: Option<CodingSums>,
}

/// Each port of a router that codes, with the node at its far end.
fn coders(whole: Whole<'_>) -> impl Iterator<Item = ([NodeId; 2], (&Encoder, &Decoder, &Env))> {
    whole.nodes().into_iter().flat_map(move |(id, node, _)| {
        let of_port = move |(index, port): (usize, &Port)| {
            Some(([port.peer.0, id], whole.coder((id, PortId::new(index)))?))
        };
        node.ports().iter().enumerate().filter_map(of_port)
    })
}

fn coding_sums(whole: Whole) -> Option<CodingSums> {
    CodingSums::of(coders(whole).map(|(_, coder)| (coder.0, coder.1)))
}

impl Portion {
    pub(super) fn of(whole: Whole) -> Self {
        let decoders = coders(whole).filter(|(ends, _)| ends[0].router().is_some());
        Self {
            snapshot: Snapshot::of(whole),
            int: whole.0.iter().flat_map(|network| network.env.collector.collected()).collect(),
            decoders: decoders
                .map(|(ends, (_, decoder, env))| (ends, decoder.stats(env)))
                .collect(),
            coding: coding_sums(whole),
        }
    }
}

impl Snapshot {
    /// The sum of `portions`, but for whether they are deadlocked.
    pub(super) fn join(portions: Vec<Portion>) -> Self {
        let (mut fabric, mut links) = (FabricStats::default(), Vec::new());
        let (mut collectors, mut decoders, mut coding) = (Vec::new(), BTreeMap::new(), Vec::new());
        for portion in portions {
            let own = portion.snapshot.fabric;
            fabric.counters.merge(&own.counters);
            fabric.packet_hops = fabric.packet_hops.saturating_add(own.packet_hops);
            fabric.peak_queue_bytes = fabric.peak_queue_bytes.max(own.peak_queue_bytes);
            fabric.peak_decoder_bytes = fabric.peak_decoder_bytes.max(own.peak_decoder_bytes);
            fabric.peak_reorder_bytes = fabric.peak_reorder_bytes.max(own.peak_reorder_bytes);
            fabric.elapsed_ns = fabric.elapsed_ns.max(own.elapsed_ns);
            links.extend(portion.snapshot.links);
            collectors.push(Collector::from(portion.int));
            decoders.extend(portion.decoders);
            coding.extend(portion.coding);
        }
        fabric.coding = coding.into_iter().reduce(CodingSums::plus).map(|sums| sums.stats());
        links.sort_by_key(|link: &LinkStats| link.from);
        for (port, link) in
            links.chunk_by_mut(|a, b| a.from == b.from).flat_map(|own| (0..).zip(own))
        {
            let place = (link.from.position(0) as u32, port);
            link.int = link.int.map(|_| Collector::stats(collectors.iter(), place));
            link.decoder = decoders.remove(&[link.from, link.to]);
        }
        Self { fabric, links, outages: Vec::new() }
    }

    /// All but what the steward knows.
    pub(super) fn of(whole: Whole) -> Self {
        let collectors = || whole.0.iter().map(|network| &network.env.collector);
        let (nodes, has_int) = (whole.nodes(), whole.0[0].common.int.is_some());
        let mut links = Vec::new();
        for &(from, node, env) in &nodes {
            links.extend((0..).zip(node.ports()).map(|(index, port)| LinkStats {
                from,
                to: port.peer.0,
                health: port.health(),
                lost_to_faults: port.lost,
                packets: port.link.packets,
                bytes: port.link.bytes,
                recovery_packets:
                    whole.0[0].common.lanes.recovery().map_or(0, |lane| port.packets_on(lane)),
                control_frames: port.link.control_frames,
                paused_ns: port.flow.blocked_time(env.now).as_nanos(),
                load: None,
                paused_share: None,
                queue_bytes: port.depth.distribution(env.now, &env.window),
                lanes: port.lane_stats(),
                int:
                    (from.router().filter(|_| has_int)).map(|router| {
                        Collector::stats(collectors(), (router.index() as u32, index))
                    }),
                encoder:
                    whole.coder((from, PortId::new(index.into()))).map(|(own, ..)| own.stats()),
                decoder:
                    from.router().and(whole.coder(port.peer)).map(|(_, far, env)| far.stats(env)),
            }));
        }

        let routers = nodes.iter().filter(|(id, ..)| id.router().is_some());
        let router_ports = || routers.clone().flat_map(|(_, node, _)| node.ports());
        let elapsed = whole.0.iter().map(|network| network.env.now - network.origin).max();
        let fabric = FabricStats {
            counters: whole.counters(),
            unreachable_pairs: 0,
            table_swaps: 0,
            held_ns: 0,
            peak_queue_bytes: router_ports().map(|port| port.depth.peak()).max().unwrap_or(0),
            packet_hops: router_ports().map(|port| port.link.packets).sum(),
            peak_decoder_bytes: coders(whole)
                .map(|(_, (_, decoder, _))| decoder.peak_bytes())
                .max()
                .unwrap_or(0),
            peak_reorder_bytes: (whole.0.iter().flat_map(|network| &network.nodes))
                .map(Node::peak_reorder_bytes)
                .max()
                .unwrap_or(0),
            coding: coding_sums(whole).map(|sums| sums.stats()),
            deadlocked: deadlock::exists(whole),
            elapsed_ns: elapsed.unwrap_or_default().as_nanos(),
        };
        Self { fabric, links, outages: Vec::new() }
    }
}
