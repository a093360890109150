//! An engine's counters at one moment, as results and `status` show them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xorfabric_proto::NodeId;
use xorfabric_proto::faults::Health;

use super::merge::Merge;
use super::outages::Outage;
use super::shard::Shard;
use crate::counters::Counters;
use crate::measure::Distribution;
use crate::node::{
    BufferUse, CodingStats, CodingSums, Collected, Collector, DecoderStats, EncoderStats,
    FlowControl, IntStats, LaneStats, Node,
};

/// All counters of a fabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The totals of the fabric.
    pub fabric: FabricStats,
    /// One entry for each direction of each link.
    pub links: Vec<LinkStats>,
    /// The failures of links and routers, in the order of their starts.
    pub outages: Vec<Outage>,
}

/// The totals of a fabric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FabricStats {
    /// The totals of drops, pauses and coding.
    #[serde(flatten)]
    pub counters: Counters,
    /// The deepest that any egress port of any router has been.
    pub peak_queue_bytes: u64,
    /// How full the routers' shared buffers have been, unless each port has its own.
    #[serde(default)]
    pub buffer: Option<BufferUse>,
    /// The most bytes that any decoder has held.
    pub peak_decoder_bytes: u64,
    /// The most bytes that any adapter has held to restore the order of packets.
    #[serde(default)]
    pub peak_reorder_bytes: u64,
    /// What coding has cost, if it is on.
    pub coding: Option<CodingStats>,
    /// The number of frames with a packet that routers have sent.
    pub packet_hops: u64,
    /// Whether lanes were seen to block each other in a cycle that only a fault can break.
    pub deadlocked: bool,
    /// The number of ordered pairs of hosts on working routers that the installed tables do not connect.
    pub unreachable_pairs: usize,
    /// The number of times that new tables were installed.
    pub table_swaps: u64,
    /// For how long all adapters were held for swaps of tables.
    pub held_ns: u64,
    /// The sum of the links' `paused_ns`.
    #[serde(default)]
    pub paused_ns: u64,
    /// The time that all counts cover, `paused_ns` too.
    pub elapsed_ns: u64,
}

/// One direction of a link. A host's link is between its adapter and its router.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkStats {
    /// The sender.
    pub from: NodeId,
    /// The receiver.
    pub to: NodeId,
    /// The state of the link, as the sender sees it.
    pub health: Health,
    /// The number of packets lost while the link had failed: those that the sender dropped for want of the link, and
    /// those that the link lost on their way to the sender.
    pub lost_to_faults: u64,
    /// The number of frames with a packet, plain or coded, including the frames that the link lost.
    pub packets: u64,
    /// The bytes of the frames with a packet, from the Ethernet header on.
    pub bytes: u64,
    /// The number of packets that took the link as part of a decoding path. They count in `packets` too.
    #[serde(default)]
    pub recovery_packets: u64,
    /// The number of pauses, credits, hellos, probes and ACKs.
    pub control_frames: u64,
    /// For how long any lane was paused, or out of credit.
    pub paused_ns: u64,
    /// In a run, the share of the time after the warm-up for which the link sent, if the link is paced.
    #[serde(default)]
    pub load: Option<f64>,
    /// In a run, the share of the time after the warm-up for which any lane was paused, or out of credit.
    #[serde(default)]
    pub paused_share: Option<f64>,
    /// The distribution over time of the bytes queued for the link on all lanes.
    pub queue_bytes: Distribution,
    /// The sender's counts for each priority that has any.
    pub lanes: Vec<LaneStats>,
    /// The INT measurements of this hop, if INT is on and the sender is a router.
    pub int: Option<IntStats>,
    /// The counts of the groups that started at this link, if the fabric codes and the sender is a router.
    pub encoder: Option<EncoderStats>,
    /// What waited in the decoder at the link's far end, if the fabric codes and both ends are routers.
    pub decoder: Option<DecoderStats>,
}

/// The counters of shards, with the samples from which [`Snapshot`]'s distributions are made.
#[derive(Default, Serialize, Deserialize)]
pub struct RawSnapshot {
    pub(super) fabric: FabricStats,
    links: Vec<LinkStats>,
    /// The INT that each shard's sinks have seen, of any shard's links.
    int: Vec<Collected>,
    /// Each decoder, with the ends of the link that leads to it.
    decoders: Vec<([NodeId; 2], DecoderStats)>,
    coding: Option<CodingSums>,
}

impl RawSnapshot {
    pub(super) fn of(shard: &Shard) -> Self {
        let Shard { env, common, .. } = shard;
        let links = shard.ports().map(|(place, port)| LinkStats {
            from: place.0,
            to: port.peer.0,
            health: port.health(),
            lost_to_faults: port.lost,
            packets: port.link.packets,
            bytes: port.link.bytes,
            recovery_packets: common.lanes.recovery().map_or(0, |lane| port.packets_on(lane)),
            control_frames: port.link.control_frames,
            paused_ns: port.flow.paused_time(env.now).as_nanos(),
            load: None,
            paused_share: None,
            queue_bytes: port.depth.distribution(env.now, &env.window),
            lanes: port.lane_stats(),
            int: common.int_md().and(place.0.router()).map(|_| IntStats::default()),
            encoder: shard.coder(place).map(|(encoder, _)| encoder.stats()),
            decoder: None,
        });
        let coders = || {
            shard
                .ports()
                .filter_map(|(place, port)| Some(([port.peer.0, place.0], shard.coder(place)?)))
        };
        let router_ports =
            || shard.ports().filter_map(|((node, _), port)| node.router().and(Some(port)));
        let fabric = FabricStats {
            counters: env.counters.clone(),
            peak_queue_bytes: router_ports().map(|port| port.depth.peak()).max().unwrap_or(0),
            buffer: shard
                .nodes
                .iter()
                .filter_map(|node| match node {
                    Node::Router(router) => router.switch.buffer.usage(),
                    _ => None,
                })
                .reduce(BufferUse::max),
            packet_hops: router_ports().map(|port| port.link.packets).sum(),
            peak_decoder_bytes: coders()
                .map(|(_, (_, decoder))| decoder.peak_bytes())
                .max()
                .unwrap_or(0),
            peak_reorder_bytes: shard.nodes.iter().map(Node::peak_reorder_bytes).max().unwrap_or(0),
            elapsed_ns: (env.now - env.origin).as_nanos(),
            // The rest is known only of the whole fabric.
            ..FabricStats::default()
        };
        let decoders = coders().filter(|([sender, _], _)| sender.router().is_some());
        Self {
            fabric,
            links: links.collect(),
            int: vec![env.collector.collected()],
            decoders: decoders.map(|(ends, (_, decoder))| (ends, decoder.stats(env))).collect(),
            coding: CodingSums::of(coders().map(|(_, coder)| coder)),
        }
    }

    /// Returns the snapshot, without the outages and the other counts of the fault manager.
    pub(super) fn summarise(self) -> Snapshot {
        let Self { mut fabric, mut links, int, decoders, coding } = self;
        let collectors: Vec<_> = int.into_iter().map(Collector::from).collect();
        let mut decoders = BTreeMap::from_iter(decoders);
        fabric.coding = coding.map(|sums| sums.stats());
        fabric.paused_ns = links.iter().map(|link| link.paused_ns).fold(0, u64::saturating_add);
        links.sort_by_key(|link| link.from);
        for (port, link) in
            links.chunk_by_mut(|a, b| a.from == b.from).flat_map(|own| (0..).zip(own))
        {
            let place = (link.from.position(0) as u32, port);
            link.int = link.int.map(|_| Collector::stats(collectors.iter(), place));
            link.decoder = decoders.remove(&[link.from, link.to]);
        }
        Snapshot { fabric, links, outages: Vec::new() }
    }
}

impl Merge for RawSnapshot {
    fn merge(&mut self, other: Self) {
        let (all, own) = (&mut self.fabric, other.fabric);
        all.counters.merge(&own.counters);
        all.packet_hops = all.packet_hops.saturating_add(own.packet_hops);
        all.peak_queue_bytes = all.peak_queue_bytes.max(own.peak_queue_bytes);
        all.buffer = all.buffer.into_iter().chain(own.buffer).reduce(BufferUse::max);
        all.peak_decoder_bytes = all.peak_decoder_bytes.max(own.peak_decoder_bytes);
        all.peak_reorder_bytes = all.peak_reorder_bytes.max(own.peak_reorder_bytes);
        all.elapsed_ns = all.elapsed_ns.max(own.elapsed_ns);
        self.links.extend(other.links);
        self.int.extend(other.int);
        self.decoders.extend(other.decoders);
        self.coding = self.coding.take().into_iter().chain(other.coding).reduce(CodingSums::plus);
    }
}
