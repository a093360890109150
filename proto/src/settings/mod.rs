//! The sections of a scenario that describe the fabric.
//!
//! An `Option` is a setting whose default depends on others. Planning fills the default in.

mod ecn;
mod flow_control;
mod repair;
mod uet;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZero;

use serde::{Deserialize, Serialize};

pub use self::ecn::{Ecn, EcnAtRate, EcnCurve};
pub use self::flow_control::{
    FinePfc, FlowControl, FlowControlKind, PauseEncoding, Sharing, Watchdog,
};
pub use self::repair::{PathCount, Repair, Scheme, Segment};
pub use self::uet::{Rccc, Spray};
use crate::condition::Condition;
use crate::mechanism::Keys;
use crate::{Bytes, Rate, Time};

/// The keys of the registered mechanisms of one section, by name. The reader of a scenario fills them in.
pub type MechanismKeys = BTreeMap<String, Keys>;

/// Settings that have passed their checks, and have every default filled in that holds for the whole fabric.
/// Unlike the input that they were made from, they cannot be changed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Resolved<T>(T);

impl<T> Resolved<T> {
    /// Marks `settings` as resolved. Only the code that has resolved them calls this.
    pub fn seal(settings: T) -> Self {
        Self(settings)
    }

    /// Returns the settings as input, which resolves to the same settings again.
    pub fn into_input(self) -> T {
        self.0
    }
}

impl<T> std::ops::Deref for Resolved<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Everything that the control daemon needs to plan a fabric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The seed for the ECMP hash, and for the links' jitter and loss.
    pub seed: u64,
    /// The number of threads among which the routers are split. Zero counts as one.
    pub threads: usize,
    /// The lag of the engine, if the fabric runs on the wall clock. Some defaults depend on that.
    pub live: Option<EngineLag>,
    /// Whether each router is a process of its own.
    #[serde(default)]
    pub is_multi_process: bool,
    /// In a multi-process fabric, the number of frames that may wait in the kernel for each port.
    #[serde(default)]
    pub ring: Option<usize>,
    /// Whether the kernel's DCTCP carries any traffic. Routers then mark at a step.
    #[serde(default)]
    pub hosts_use_dctcp: bool,
    /// Whether any traffic sprays its packets, and so steers by ECN marks.
    #[serde(default)]
    pub has_spraying: bool,
    /// The `[topology]` section.
    pub topology: Topology,
    /// The `[adapter]` section.
    pub adapter: Adapter,
    /// The `[routing]` section.
    pub routing: Routing,
    /// The `[flow_control]` section.
    pub flow_control: FlowControl,
    /// The `[ecn]` section.
    pub ecn: Ecn,
    /// The `[rate_control]` section.
    pub rate_control: RateControl,
    /// The `[coding]` section.
    pub coding: Coding,
    /// The `[repair]` section.
    pub repair: Repair,
    /// The `[reliable]` section.
    pub reliable: Reliable,
    /// The `[transport]` section, with a table for each registered transport that a traffic uses.
    #[serde(skip_deserializing)]
    pub transport: MechanismKeys,
    /// The `[queue]` section.
    #[serde(default)]
    pub queue: Queue,
    /// The `[telemetry]` section.
    pub telemetry: Telemetry,
    /// The `[broadcast]` section.
    #[serde(default)]
    pub broadcast: Broadcast,
    /// The `[[fault]]` entries.
    pub fault: Vec<Fault>,
}

/// The shape of the fabric, and what its links are like.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Topology {
    /// The name of the topology's shape.
    pub kind: String,
    /// Routers along each dimension of a torus or mesh.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dims: Option<Vec<usize>>,
    /// Ports of each router in a fat-tree.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub k: Option<usize>,
    /// Routers with hosts in a leaf-spine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leaves: Option<usize>,
    /// Routers without hosts in a leaf-spine or a rail topology.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spines: Option<usize>,
    /// Hosts of a rail topology.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub servers: Option<usize>,
    /// Adapters of each host in a rail topology.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rails: Option<usize>,
    /// Routers in each group of a Dragonfly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routers_per_group: Option<usize>,
    /// Links from each router of a Dragonfly to other groups.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub global_links: Option<usize>,
    /// Hosts on each router that has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts_per_router: Option<usize>,
    /// The file that lists the links. The code that reads the file puts them in `link`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The rate of links between routers.
    pub rate: Rate,
    /// The rate of the hosts' links.
    pub host_rate: Option<Rate>,
    /// The propagation delay of links.
    pub delay: Time,
    /// The propagation delay of the hosts' links, in place of `delay`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_delay: Option<Time>,
    /// The propagation delay of the links between the groups of a Dragonfly, in place of `delay`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub global_delay: Option<Time>,
    /// The hosts' MTU.
    #[serde(serialize_with = "as_number")]
    pub mtu: Bytes,
    /// The share of frames lost on each link between routers.
    pub loss: f64,
    /// Links to make, or to change.
    pub link: Vec<Link>,
}

impl Default for Topology {
    fn default() -> Self {
        Self {
            kind: String::new(),
            dims: None,
            k: None,
            leaves: None,
            spines: None,
            servers: None,
            rails: None,
            routers_per_group: None,
            global_links: None,
            hosts_per_router: None,
            path: None,
            rate: Rate::bps(100_000_000),
            host_rate: None,
            delay: Time::micros(10),
            host_delay: None,
            global_delay: None,
            mtu: Bytes::new(1500),
            loss: 0.0,
            link: Vec::new(),
        }
    }
}

/// Writes a size as a bare number, as is the custom for packets.
pub(crate) fn as_number<S: serde::Serializer>(
    size: &Bytes,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(size.get())
}

/// One `[[topology.link]]` entry, which makes or changes a link. Its values hold in both directions, unless
/// a second entry with the ends swapped gives the other direction its own rate and delay.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Link {
    /// The names of the two nodes that the link joins.
    pub ends: Vec<String>,
    /// The link's rate, in place of the topology's.
    pub rate: Option<Rate>,
    /// The link's propagation delay, in place of the topology's.
    pub delay: Option<Time>,
    /// Whether an imported file makes this a host's link to a scale-up switch, such as an NVSwitch.
    #[serde(skip)]
    pub is_scale_up: bool,
    /// The most delay that is added to a frame, uniformly at random.
    pub jitter: Time,
    /// The share of frames that the link loses, in place of the topology's `loss`.
    pub loss: Option<f64>,
    /// Whether loss also hits hop-by-hop control frames.
    pub loss_control: bool,
    /// The longest packet that crosses the link whole, if that is less than the hosts' MTU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<Bytes>,
    /// The ECN thresholds of the link's ports, in place of those under `[ecn]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ecn: Option<EcnCurve>,
}

/// The hosts' adapters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Adapter {
    /// IP bytes that may wait for each destination and class.
    pub buffer: Bytes,
    /// Whether hosts leave checksums and segmentation to the adapter.
    pub offload: bool,
    /// The most by which an adapter's clock is ahead of the fabric's. Each adapter draws its own offset.
    pub clock_offset: Time,
}

impl Default for Adapter {
    fn default() -> Self {
        Self { buffer: Bytes::new(512_000), offload: false, clock_offset: Time::ZERO }
    }
}

/// How paths are chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Routing {
    /// The name of the routing algorithm, or `auto`.
    pub algorithm: String,
    /// Whether faults lead to new routes.
    pub reroute: Option<bool>,
    /// Whether a path is chosen for each packet or for each flowlet.
    pub granularity: Option<Granularity>,
    /// Whether the last adapter restores the order of packets that took different paths.
    pub in_order: Option<bool>,
    /// The most bytes that an adapter holds to restore the order of packets.
    pub reorder_buffer: Option<Bytes>,
    /// Whether a link sends the packet of a class that has waited longest in routers. It needs `in_order`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest_first: Option<bool>,
    /// The idle time that ends a flowlet.
    pub flowlet_gap: Option<Time>,
    /// Whether to run tables that fail the deadlock proof.
    pub allow_deadlock: bool,
    /// The interval of hellos on a silent link, or zero for none.
    pub hello: Option<Time>,
    /// The number of hello intervals without any frame after which a link is suspected.
    pub hello_misses: u8,
    /// The time from a node's detecting a fault until the daemon acts on it.
    pub reaction: Option<Time>,
    /// The keys of registered routing algorithms.
    #[serde(flatten, skip_deserializing)]
    #[schemars(skip)]
    pub keys: MechanismKeys,
}

impl Default for Routing {
    fn default() -> Self {
        Self {
            algorithm: "auto".into(),
            reroute: None,
            granularity: None,
            in_order: None,
            reorder_buffer: None,
            oldest_first: None,
            flowlet_gap: None,
            allow_deadlock: false,
            hello: None,
            hello_misses: 4,
            reaction: None,
            keys: MechanismKeys::new(),
        }
    }
}

/// The unit of traffic for which adaptive routing chooses a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Granularity {
    /// A path is chosen for each flowlet: the packets of a flow up to its next idle gap, which so keep their order.
    Flowlet,
    /// A path is chosen for each packet.
    Packet,
}

/// One `[[fault]]` entry, which changes the condition of a link or a router.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Fault {
    /// The names of the ends of the link that the fault hits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Vec<String>>,
    /// The name of the router that the fault hits, in place of a `link`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub router: Option<String>,
    /// The condition that the link or router is put in.
    pub action: Condition,
    /// Under `degrade`, the rate to which the links are slowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// Under `degrade`, the share of packets that the links lose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    /// The time at which the fault happens.
    pub at: Time,
}

/// The adapters' congestion control.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct RateControl {
    /// The name of the congestion control algorithm, or `none`.
    pub algorithm: String,
    /// The base RTT by which the algorithm's defaults are scaled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip: Option<Time>,
    /// Whether routers send ACKs and CNPs before the data that waits.
    pub ack_priority: bool,
    /// The keys of RCCC, which runs at receivers.
    #[serde(skip_serializing_if = "Rccc::is_empty")]
    pub rccc: Rccc,
    /// The keys of the congestion control algorithms.
    #[serde(flatten, skip_deserializing)]
    #[schemars(skip)]
    pub keys: MechanismKeys,
}

impl Default for RateControl {
    fn default() -> Self {
        Self {
            algorithm: "none".into(),
            round_trip: None,
            ack_priority: false,
            rccc: Rccc::default(),
            keys: MechanismKeys::new(),
        }
    }
}

/// How links serve their queues.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Queue {
    /// The classes that have strict priority, highest first. The others share what is left.
    pub priority: Vec<u8>,
    /// The name of a registered queue policy for all router ports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The keys of the queue policies.
    #[serde(flatten, skip_deserializing)]
    #[schemars(skip)]
    pub keys: MechanismKeys,
}

/// How congested queues are drained.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Coding {
    /// The mechanism that drains a congested queue.
    pub drain: Drain,
    /// The most packets in a group or segment.
    pub group: Option<usize>,
    /// The most delay that coding may add at one hop.
    pub budget: Option<Time>,
    /// Whether a group or segment has one piece to spare even where no loss has been seen.
    pub protect: bool,
    /// Whether queues are drained even where that delays other traffic.
    pub greedy: bool,
}

/// The ways to drain a congested queue.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Drain {
    /// No coding: a queue drains only at the rate of its link.
    #[default]
    Off,
    /// A group's XOR takes the link, and all its packets but one take decoding paths.
    Xor,
    /// Combinations of one flow's packets take the link and the decoding paths.
    Segment,
    /// The control experiment: as `Xor`, but the packet that takes the link stays as it is.
    Detour,
}

/// The reliable transport of flows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Reliable {
    /// The IP bytes that a flow may have unacknowledged. If this is not set, there is no limit.
    pub window: Option<Bytes>,
    /// The RTO: for how long a flow waits for an ACK before it asks what has arrived.
    pub timeout: Option<Time>,
}

/// In-band network telemetry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Telemetry {
    /// Whether packets carry INT.
    pub int: bool,
    /// The UDP destination port that marks INT inside the fabric.
    pub udp_port: u16,
    /// Where sinks send their telemetry reports by UDP, such as "127.0.0.1:32766".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collector: Option<SocketAddr>,
    /// Each sink reports one packet out of this many.
    pub report_every: NonZero<u32>,
}

impl Default for Telemetry {
    fn default() -> Self {
        Self { int: false, udp_port: 9555, collector: None, report_every: NonZero::<u32>::MIN }
    }
}

/// What broadcast trees are told of the topology.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Broadcast {
    /// The levels of the topology, slowest first. If none are given, they are found from the links.
    pub level: Vec<Level>,
}

/// One `[[broadcast.level]]` entry, which divides the hosts into parts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Level {
    /// The name of the level in results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The hosts of each part. A router stands for its hosts.
    pub parts: Vec<Vec<String>>,
}

/// The kind of socket that a live engine is asked to use.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    /// AF_XDP, or AF_PACKET if that is not available.
    #[default]
    Auto,
    /// AF_XDP sockets only.
    AfXdp,
    /// AF_PACKET sockets only.
    AfPacket,
}

/// How far a live engine may let its nodes fall out of step. Planning adds headroom for that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EngineLag {
    /// The most by which the engine advances before it reads the frames between its nodes.
    pub step: Time,
    /// The most by which the clock of one thread may run ahead of another's.
    pub thread_lead: Time,
    /// The most time that the engine replays after a stall.
    pub catch_up: Time,
}
