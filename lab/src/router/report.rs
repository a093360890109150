//! A router's counters, as text and as JSON.

use std::fmt;
use std::net::IpAddr;

use serde::Serialize;
use xorfabric_dataplane::{
    Attachment, Backend, CollectedHop, Counters, Drops, PortStats, RouterStats,
};
use xorfabric_deploy::Interface;

use crate::{report, units};

/// The version of the JSON format.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub(super) struct Report {
    format: u32,
    backend: String,
    elapsed_ns: u64,
    drops: Drops,
    pause_frames: u64,
    watchdog_detections: u64,
    watchdog_restores: u64,
    marked_packets: u64,
    icmp_packets: u64,
    fragmented_packets: u64,
    ports: Vec<Port>,
    neighbors: Vec<Neighbor>,
    int: Vec<CollectedHop>,
}

#[derive(Serialize)]
struct Port {
    interface: String,
    attachment: Attachment,
    queues: usize,
    #[serde(flatten)]
    stats: PortStats,
}

#[derive(Serialize)]
struct Neighbor {
    interface: String,
    address: IpAddr,
    mac: String,
}

impl Report {
    pub(super) fn new(
        backend: Backend,
        interfaces: &[Interface],
        attachments: &[Attachment],
        stats: RouterStats,
    ) -> Self {
        let RouterStats { counters, ports, neighbors, int, elapsed_ns, .. } = stats;
        let ports =
            interfaces.iter().zip(attachments).zip(ports).map(|((one, &attachment), stats)| Port {
                interface: one.name.clone(),
                attachment,
                queues: one.queues,
                stats,
            });
        let neighbors = neighbors.iter().map(|neighbor| Neighbor {
            interface: interfaces[neighbor.port.index()].name.clone(),
            address: neighbor.address,
            mac: neighbor.mac.map(|byte| format!("{byte:02x}")).join(":"),
        });
        let (backend, ports, neighbors) =
            (backend.to_string(), ports.collect(), neighbors.collect());
        let Counters { drops, pause_frames, icmp_packets, fragmented_packets, .. } = counters;
        Self {
            format: FORMAT,
            backend,
            elapsed_ns,
            drops,
            pause_frames,
            watchdog_detections: counters.watchdog_detections,
            watchdog_restores: counters.watchdog_restores,
            marked_packets: counters.marked_packets,
            icmp_packets,
            fragmented_packets,
            ports,
            neighbors,
            int,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = |Port { interface, attachment, stats, .. }: &Port| {
            let attachment = match attachment {
                Attachment::ZeroCopy => "af_xdp, zero copy",
                Attachment::Native => "af_xdp, copying",
                Attachment::Generic => "af_xdp, generic",
                _ => "af_packet",
            };
            let counts = [stats.received, stats.taken, stats.packets, stats.control_frames];
            let deepest = units::size(stats.queue_bytes.max.unwrap_or(0));
            let words = [interface.clone(), attachment.into()].into_iter();
            let counts = counts.map(|count| count.to_string());
            words.chain(counts).chain([units::time(stats.paused_ns), deepest]).collect()
        };
        let header = [
            "port",
            "socket",
            "received",
            "taken",
            "packets sent",
            "control sent",
            "paused",
            "peak queue",
        ];
        write!(f, "{}", report::table(2, &header, self.ports.iter().map(port)))?;
        let Self { drops, pause_frames, icmp_packets, fragmented_packets, .. } = self;
        writeln!(f, "Dropped: {}", report::drops(drops))?;
        writeln!(
            f,
            "Sent {icmp_packets} ICMP packets and {pause_frames} pause frames, and fragmented {fragmented_packets} packets"
        )?;

        if !self.neighbors.is_empty() {
            let row =
                |n: &Neighbor| vec![n.address.to_string(), n.mac.clone(), n.interface.clone()];
            let rows = self.neighbors.iter().map(row);
            write!(f, "\n{}", report::table(3, &["neighbour", "MAC", "port"], rows))?;
        }
        if !self.int.is_empty() {
            let row = |hop: &CollectedHop| {
                let (latency, queue) = (hop.stats.hop_latency_ns, hop.stats.queue_bytes);
                let [p50, p99] = [latency.p50, latency.p99].map(|t| units::time(t.unwrap_or(0)));
                let queue = units::size(queue.p99.unwrap_or(0));
                vec![
                    hop.node_id.to_string(),
                    hop.port.to_string(),
                    latency.samples.to_string(),
                    p50,
                    p99,
                    queue,
                ]
            };
            let header = ["INT of node", "port", "packets", "latency p50", "p99", "queue p99"];
            write!(f, "\n{}", report::table(2, &header, self.int.iter().map(row)))?;
        }
        Ok(())
    }
}
