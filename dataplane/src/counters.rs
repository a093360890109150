//! The event counters of an engine. They are plain integers that only the engine's own thread touches.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The reason why a frame was dropped. Every dropped frame has exactly one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        const REASON_NAMES: &[&str] = &[$($name,)*];
    };
}

drop_reasons! {
    /// A lossy lane's buffer was full, or a lossless lane's headroom.
    BufferFull = "buffer_full",
    /// The queue policy dropped the packet.
    QueuePolicy = "queue_policy",
    /// A link lost a frame that carried a packet.
    LinkLoss = "link_loss",
    /// A link had failed, or an interface did not take frames.
    LinkDown = "link_down",
    /// The destination is not a host that can be reached.
    NoRoute = "no_route",
    /// ARP or neighbour discovery did not resolve the next hop's MAC, or too much was already waiting for it.
    NoNeighbor = "no_neighbor",
    /// The packet had an address that no router forwards from or to, or came in a multicast or broadcast frame.
    Martian = "martian",
    /// The frame, or the request for a MAC address, was for another station on the link.
    OtherHost = "other_host",
    /// The TTL ran out.
    Ttl = "ttl",
    /// The frame was too long.
    Mtu = "mtu",
    /// The watchdog was dropping the packets of the frame's lane.
    Watchdog = "watchdog",
    /// The frame was a piece of a coding group that could not be restored in order.
    Undecodable = "undecodable",
    /// The packet arrived after repair (FEC) had already restored it.
    Duplicate = "duplicate",
    /// A header was short, contradictory, or impossible where it arrived.
    Malformed = "malformed",
    /// The frame had a protocol that the fabric does not carry.
    Unsupported = "unsupported",
    /// A pause, credit, hello, probe or coding ACK was lost, or parity for a failed path. No packet was lost with it.
    ControlLoss = "control_loss",
    /// A ring or socket buffer of the kernel was full.
    KernelRing = "kernel_ring",
    /// The engine had no frame left.
    Pool = "pool",
}

impl DropReason {
    /// Returns the reason's name as results spell it, such as `buffer_full`.
    pub fn name(self) -> &'static str {
        REASON_NAMES[self as usize]
    }
}

/// The number of dropped frames for each reason.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "BTreeMap<String, u64>")]
pub struct Drops([u64; REASON_NAMES.len()]);

impl Drops {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum = sum.saturating_add(count));
    }
    /// Returns the name and count of every reason.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        REASON_NAMES.iter().copied().zip(self.0)
    }

    /// Returns the number of dropped frames over all reasons.
    pub fn total(&self) -> u64 {
        self.0.into_iter().fold(0, u64::saturating_add)
    }
}

impl Index<DropReason> for Drops {
    type Output = u64;

    fn index(&self, reason: DropReason) -> &u64 {
        &self.0[reason as usize]
    }
}

impl IndexMut<DropReason> for Drops {
    fn index_mut(&mut self, reason: DropReason) -> &mut u64 {
        &mut self.0[reason as usize]
    }
}

impl Serialize for Drops {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl From<BTreeMap<String, u64>> for Drops {
    fn from(counts: BTreeMap<String, u64>) -> Self {
        Self(std::array::from_fn(|i| counts.get(REASON_NAMES[i]).copied().unwrap_or(0)))
    }
}

/// The counts of events in the whole fabric.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// The dropped frames, by reason.
    pub drops: Drops,
    /// Packets that met a full queue at their own adapter, and so never entered the fabric.
    pub refused: u64,
    /// PFC frames sent: pauses, their refreshes, and resumes.
    pub pause_frames: u64,
    /// Frames of credit-based flow control sent.
    pub credit_frames: u64,
    /// Packets that F-PFC has made only to carry a rate.
    pub rate_frames: u64,
    /// Times that a port's watchdog began to drop.
    pub watchdog_detections: u64,
    /// Times that a port's watchdog stopped dropping.
    pub watchdog_restores: u64,
    /// Plain packets that routers have marked as congested.
    pub marked_packets: u64,
    /// Packets that routers have cut down to their headers.
    #[serde(default)]
    pub trimmed_packets: u64,
    /// The ACKs and CNPs that adapters have sent for congestion control.
    pub feedback_packets: u64,
    /// Hellos sent.
    pub hello_frames: u64,
    /// Times that a waiting packet was moved to another port or lane.
    pub rerouted_packets: u64,
    /// ICMP echo replies and errors that routers made.
    pub icmp_packets: u64,
    /// Packets that a router cut into fragments.
    pub fragmented_packets: u64,
    /// Coded packets that were sent in place of a group.
    pub coded_packets: u64,
    /// Packets sent along a decoding path.
    pub recovery_packets: u64,
    /// Packets that came out of complete XOR groups.
    pub decoded_packets: u64,
    /// Repair (FEC) packets that adapters have sent after segments.
    pub repair_packets: u64,
    /// Lost packets that adapters have restored from repair packets.
    pub repaired_packets: u64,
    /// Packets of in-network collectives that routers have added to a sum.
    #[serde(default)]
    pub combined_packets: u64,
}

impl Counters {
    /// Adds the counters of another thread or process. The sums saturate, since another process may claim any number.
    pub fn merge(&mut self, other: &Self) {
        self.drops.merge(&other.drops);
        // The pattern names every field, so a new field that is not added here fails to compile.
        macro_rules! add {
            ($($field:ident),*) => {
                let Self { drops: _, $($field),* } = other;
                $(self.$field = self.$field.saturating_add(*$field);)*
            };
        }
        add!(
            refused,
            pause_frames,
            credit_frames,
            rate_frames,
            watchdog_detections,
            watchdog_restores,
            marked_packets,
            trimmed_packets,
            feedback_packets,
            hello_frames,
            rerouted_packets,
            icmp_packets,
            fragmented_packets,
            coded_packets,
            recovery_packets,
            decoded_packets,
            repair_packets,
            repaired_packets,
            combined_packets
        );
    }
}
