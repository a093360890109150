//! The tables that configure every node. The control daemon builds them, and sends them as JSON.

mod paths;
mod verify;

use crate::overlay::{Membership, Overlay};
use serde::{Deserialize, Serialize};

pub use self::paths::{PathProfile, PathRange, PathTable};
use crate::congestion::{Buffers, FinePfc, Marking, Path, RateControl};
use crate::faults::{Conditions, Degradation, Fault, LinkId, Links};
use crate::mechanism::Chosen;
use crate::random::mix;
use crate::routes::Routes;
use crate::settings::{Drain, EngineLag, FlowControlKind, PauseEncoding, Rccc};
use crate::spans::PortCoding;
pub use crate::wire::int::Int;
use crate::wire::{coding, ethernet, ipv6, pfc};
use crate::{Bytes, HostId, LanePlan, LaneSet, NodeId, PortId, Rate, RouterId, Time};

/// The most frames that a link sends at once, and that are read from a socket at once.
pub const LONGEST_BURST: usize = 64;

/// The time between frames on a link that is not paced. No machine comes near this rate, but the gap bounds the bytes
/// in flight, and so the headroom.
pub const UNPACED_FRAME_GAP: Time = Time::nanos(10);

/// On a saturated link, a class's lane sends this many bytes for each byte of the recovery lane.
pub const RECOVERY_WEIGHT: u64 = 32;

/// The tables of a whole fabric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables {
    /// The settings that hold for every node.
    pub common: Common,
    /// One table for each router, in order.
    pub routers: Vec<RouterTable>,
    /// The port of each host's adapter, in order.
    pub adapters: Vec<PortTable>,
    /// The faults that the engine injects, in order.
    pub faults: Vec<Fault>,
    /// The links that the routes avoid.
    pub avoided: Links,
    /// The number of ordered pairs of hosts on working routers that have no route.
    pub unreachable_pairs: usize,
}

impl Tables {
    /// Returns the conditions of links and routers after the faults of time zero.
    pub fn first_conditions(&self) -> Conditions {
        let mut conditions = Conditions::default();
        for fault in self.faults.iter().filter(|fault| fault.at == Time::ZERO) {
            conditions.set(fault.target, fault.action);
        }
        conditions
    }

    /// Returns the worst that the faults degrade `link` at any time.
    pub fn worst_degradation(&self, link: LinkId) -> Degradation {
        let own = self.faults.iter().filter(|fault| fault.target.covers(link));
        own.map(|fault| fault.degradation).fold(Degradation::default(), Degradation::worst)
    }

    /// Returns the index of the thread that runs `node`.
    pub fn thread_of(&self, node: NodeId) -> usize {
        let router = node.host().map_or(node, |host| self.adapters[host.index()].peer);
        self.routers[router.position(0)].thread
    }

    /// Returns the most by which a live engine may hand over a frame between nodes `a` and `b` later than their link
    /// delivered it, on the fabric's clock. A simulation is never late.
    pub fn handover_delay(&self, a: NodeId, b: NodeId) -> Time {
        match self.common.live {
            None => Time::ZERO,
            Some(lag) if self.thread_of(a) == self.thread_of(b) => lag.step,
            Some(lag) => lag.step + lag.thread_lead,
        }
    }

    /// Returns the number of threads.
    pub fn thread_count(&self) -> usize {
        self.routers.iter().map(|router| router.thread + 1).max().unwrap_or(1)
    }

    /// Returns every link, with the ports at its ends.
    pub fn links(&self) -> impl Iterator<Item = (LinkId, [PortId; 2])> {
        self.nodes().flat_map(|(node, ports)| {
            let once = ports.iter().enumerate().filter(move |(_, port)| node < port.peer);
            once.map(move |(i, port)| ([node, port.peer].into(), [PortId::new(i), port.peer_port]))
        })
    }

    /// Returns the ports of all routers and adapters.
    pub fn ports(&self) -> impl Iterator<Item = &PortTable> + Clone {
        self.routers.iter().flat_map(|router| &router.ports).chain(&self.adapters)
    }

    /// Returns the ports of all routers and adapters, to be changed.
    pub fn ports_mut(&mut self) -> impl Iterator<Item = &mut PortTable> {
        self.routers.iter_mut().flat_map(|router| &mut router.ports).chain(&mut self.adapters)
    }

    /// Returns every node with its ports: the routers, then the adapters.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &[PortTable])> {
        let routers = self.routers.iter().enumerate();
        let adapters = self.adapters.iter().enumerate();
        routers
            .map(|(index, router)| (RouterId::new(index).into(), &router.ports[..]))
            .chain(adapters.map(|(i, port)| (HostId::new(i).into(), std::slice::from_ref(port))))
    }
}

/// The settings that hold for every node of a fabric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Common {
    /// The scenario's seed.
    pub seed: u64,
    /// The lag of the engine, if the fabric runs on the wall clock.
    pub live: Option<EngineLag>,
    /// The number of hosts.
    pub host_count: usize,
    /// The length in bytes of the largest IP packet that a host may send.
    pub host_mtu: usize,
    /// A TTL that carries a host's packet along the longest path.
    pub host_ttl: u8,
    /// The largest payload of a frame between nodes, in bytes, with room for all headers that nodes add.
    pub fabric_mtu: usize,
    /// The bytes of `fabric_mtu` that only INT on a detour around a fault can use.
    pub detour_room: usize,
    /// The assignment of the eight priorities to classes and recovery.
    pub lanes: LanePlan,
    /// The classes that links serve with strict priority, highest first. The others share what is left.
    pub priority: Vec<u8>,
    /// The queue policy of each router port, if the scenario has chosen one.
    pub queue_policy: Option<Chosen>,
    /// The transports besides go-back-N. They are numbered from 1, since go-back-N has the number 0.
    pub transports: Vec<Chosen>,
    /// How a router picks among its choices.
    pub steering: Steering,
    /// The settings for restoring the order of packets at the last adapter, if that is on.
    pub reordering: Option<Reordering>,
    /// The least time between two ICMP errors of a router, over a long run.
    pub icmp_interval: Time,
    /// The settings of hellos, if they are sent.
    pub hellos: Option<Hellos>,
    /// The time from a node's detecting a fault until the fault is reported to the daemon.
    pub reaction: Time,
    /// The mechanism of flow control.
    pub flow_control: FlowControlKind,
    /// The lanes that flow control keeps lossless.
    pub lossless: LaneSet,

    /// The frame format in which pauses are sent.
    pub pause_encoding: PauseEncoding,
    /// For how long a router's lane may be blocked before its packets are dropped.
    pub watchdog: Option<Time>,

    /// The adapters' rate control, if it is on.
    pub rate_control: Option<RateControl>,
    /// The keys of RCCC, if receivers grant credit.
    pub rccc: Option<Rccc>,
    /// The most by which an adapter's clock is ahead of the fabric's.
    pub clock_offset: Time,
    /// IP bytes that an adapter queues for each destination and class.
    pub adapter_buffer: Bytes,
    /// Whether a live adapter does its host's checksums and segmentation.
    pub offload: bool,
    /// The settings of INT, if it is on.
    pub int: Option<Int>,
    /// The settings for draining queues by coding, if that is on.
    pub coding: Option<Coding>,
    /// The settings of end-to-end repair (FEC), if it is on.
    pub repair: Option<Repair>,
    /// The settings of parity over disjoint paths, if it is on. Then `repair` is not.
    pub parity: Option<Parity>,
    /// Whether routers combine the packets of any collective.
    pub has_groups: bool,
    /// The reliable transport, for the flows that adapters are given.
    pub reliable: Reliable,
    /// The number of frames that may wait in the kernel for each port. It is set only in a multi-process fabric.
    #[serde(default)]
    pub ring: Option<usize>,
}

impl Common {
    /// The largest `fabric_mtu`.
    pub(crate) const LARGEST_MTU: usize = 1 << 14;
    /// The allowed range of `ring`, which is a power of two.
    pub const RINGS: std::ops::RangeInclusive<usize> = 256..=65_536;

    /// Returns the number of frames that the link of `port` sends at once. Only a link without pacing, loss or jitter
    /// sends several. It never sends enough to fill a buffer alone, and sends single frames where a queue's depth
    /// starts coding or sets a rate.
    pub fn burst(&self, port: &PortTable) -> usize {
        let link = &port.link;
        let Buffers { buffer, xoff, .. } = port.buffers;
        let is_plain =
            link.rate == Rate::UNLIMITED && link.loss == 0.0 && link.jitter == Time::ZERO;
        let room = if self.lossless.is_empty() { buffer } else { xoff.min(buffer) };
        let fitting = (room.get() / 2 / self.max_frame() as u64).clamp(1, LONGEST_BURST as u64);
        let is_fine =
            self.coding.is_some() || port.fine_pfc.is_some() || self.rate_control.is_some();
        if is_plain && !is_fine { fitting as usize } else { 1 }
    }

    /// Returns the salt that makes the ECMP hash of `router` independent of the other routers' hashes.
    pub fn salt(&self, router: RouterId) -> u64 {
        mix(mix(0, self.seed), router.index() as u64)
    }

    /// Returns the fewest bytes of credit that are worth a credit frame, for a lane with `room` bytes of buffer.
    /// Smaller grants would take more of the reverse link, and an empty lane must be able to grant this much whenever
    /// its sender is out of credit.
    #[inline]
    pub fn credit_part(room: u64, max_frame: usize) -> u64 {
        (room / 6).min(room.saturating_sub(max_frame as u64)).max(1)
    }

    /// Returns whether adapters may restore a packet that has been dropped.
    pub fn restores_packets(&self) -> bool {
        self.repair.is_some() || self.parity.is_some()
    }

    /// Returns whether each router is a process of its own.
    pub fn is_multi_process(&self) -> bool {
        self.ring.is_some()
    }

    /// Returns the settings of INT if packets carry INT-MD, and not only HPCC's compact header.
    pub fn int_md(&self) -> Option<Int> {
        self.int.filter(|int| !int.is_compact)
    }

    /// Returns whether the hosts' MTU is enough for IPv6.
    pub fn carries_ipv6(&self) -> bool {
        self.host_mtu >= ipv6::MIN_MTU
    }

    /// Returns the length of the longest frame while no link has failed. Thresholds that count in frames use this
    /// length.
    pub fn usual_frame(&self) -> usize {
        self.plain_frame().saturating_sub(self.detour_room).max(1)
    }

    /// Returns the length of the longest frame that has no header of coding.
    pub fn plain_frame(&self) -> usize {
        self.max_frame().saturating_sub(self.coding.map_or(0, |_| coding::MAX_OVERHEAD))
    }

    /// Returns the longest frame between nodes, without its check sequence.
    pub fn max_frame(&self) -> usize {
        self.fabric_mtu + ethernet::TAGGED_LEN
    }
}

/// How a router picks among its choices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steering {
    /// The rule that selects among the choices of one role.
    pub selection: Selection,
    /// Whether any tables may have tentative choices.
    pub has_escapes: bool,
    /// The lowest TTL with which a packet may take a spare choice. A packet with less has come so far that it is
    /// circling.
    pub least_spare_ttl: u8,
    /// Whether links send the packet that has waited longest in routers, and not the one that came first.
    pub is_oldest_first: bool,
    /// The idle time that ends a flowlet.
    pub flowlet_gap: Time,
}

/// How the last adapter restores the order of packets that took different paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reordering {
    /// The most bytes of frames that one adapter holds to restore their order.
    pub buffer: Bytes,
    /// The lowest TTL with which a packet gets a sequence number. A packet with less might not arrive.
    pub least_ttl: u8,
}

/// The rule by which a router selects among the choices of one role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selection {
    /// ECMP by the flow's hash, even if the selected link has failed.
    #[default]
    Fixed,
    /// ECMP by the flow's hash, among the links that work.
    Hash,
    /// Packet spraying: a random choice for each packet, among the links that work.
    Spray,
    /// The least loaded choice at the start of each flowlet.
    Flowlet,
    /// The least loaded choice for each packet.
    Packet,
}

impl Selection {
    /// Returns whether the packets of one flow may each take another path.
    pub fn is_by_packet(self) -> bool {
        matches!(self, Self::Spray | Self::Packet)
    }
}

/// The settings of hellos, by which nodes detect a link that has fallen silent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hellos {
    /// The time between two hellos on a link that carries nothing else.
    pub interval: Time,
    /// Whether hellos are sent only on links that have something to find out, each at an interval of four of its own
    /// RTTs. That spares a simulation the hellos of healthy links.
    pub is_on_demand: bool,
    /// The number of hello intervals without any frame after which a link is suspected.
    pub misses: u8,
}

impl Hellos {
    /// A silent link is declared down after this many times `misses` intervals. A peer that only stalls is back by
    /// then.
    pub const GIVE_UP: u32 = 5;

    /// The number of a link's RTTs in a hello interval that is derived from the link.
    pub const ROUND_TRIPS: u64 = 4;

    /// Returns how long a link is silent before it is declared down.
    pub fn patience(self) -> Time {
        self.interval * u64::from(u32::from(self.misses) * Self::GIVE_UP)
    }
}

/// When and how routers drain a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coding {
    /// How the pieces of a group are made.
    pub drain: Drain,
    /// The most packets in a group or segment.
    pub group: usize,
    /// Whether each group or segment has one piece to spare, even where no loss has been seen.
    pub protect: bool,
    /// Whether queues are drained even where that delays bystanders.
    pub is_greedy: bool,
    /// The depth of a lane's queue above which it is drained.
    pub threshold: Bytes,
    /// The backlog that neither draining nor a decoder's bursts explain. Coding avoids queues that are this congested.
    pub congested: Bytes,
    /// The most delay that a decoding path may add.
    pub budget: Time,
    /// The interval that paces coding's ACKs, probes and settlements. It is the budget, unless that is unusually long.
    pub retry: Time,
}

/// How adapters repair lost packets by forward error correction (FEC).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    /// The most delay that repair may add to a dynamic segment.
    pub budget: Time,
    /// The number of packets in each segment, if that is fixed: up to [`crate::wire::repair::MAX_PACKETS`].
    pub packets: Option<usize>,
    /// The least time between two reports of one source's loss.
    pub report_every: Time,
    /// The lowest TTL with which a packet is protected. A packet with less might not arrive.
    pub least_ttl: u8,
    /// The length in bytes of the longest packet that is protected. A longer one might not fit a link.
    pub longest_packet: usize,
}

impl Repair {
    /// A segment of a fixed size stays open for up to this many base RTTs. That is half the default RTO, so a lost
    /// packet is repaired before its sender times out.
    const ROUND_TRIPS: u64 = 16;

    /// Returns the longest that a packet on this `path` waits for the repair of an earlier one.
    pub fn longest_wait(&self, path: PathProfile) -> Time {
        if self.packets.is_some() { path.base_rtt * Self::ROUND_TRIPS } else { self.budget }
    }
}

/// How adapters spread each segment over paths that share no link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parity {
    /// When a segment ends, and which packets are protected.
    pub repair: Repair,
    /// Whether each packet is sent twice, in place of a segment's XOR.
    pub is_duplicate: bool,
    /// The most pieces of a segment. Where there are more paths, segments take turns on them.
    pub width: usize,
    /// The tick of the watchdog of the paths' lanes.
    pub watchdog_tick: Time,
    /// The first of each class's routing lanes that belong to the paths.
    pub first_lane: usize,
    /// The turns for which each piece has room.
    pub turns: usize,
    /// The longest that a piece takes over an idle path.
    pub longest_delay: Time,
}

/// The settings of the reliable transport, by which adapters send flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reliable {
    /// The IP bytes that a flow may have unacknowledged, if that is limited.
    pub window: Option<Bytes>,
    /// The RTO, unless it follows each flow's path.
    pub timeout: Option<Time>,
}

impl Reliable {
    /// The number of base RTTs in the default RTO.
    const ROUND_TRIPS: u64 = 32;

    /// Returns the RTO of a flow whose path has this base RTT.
    pub fn timeout_for(&self, base_rtt: Time) -> Time {
        self.timeout.unwrap_or((base_rtt * Self::ROUND_TRIPS).min(Time::LONGEST))
    }
}

/// The table of one router.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouterTable {
    /// The router's ports.
    pub ports: Vec<PortTable>,
    /// The routes of plain packets, which are not coded.
    pub routes: Routes,
    /// The router's disjoint paths and trees.
    pub overlay: Overlay,
    /// The thread of a live engine that runs the router and its hosts' adapters.
    pub thread: usize,
    /// The bytes that the router's ports share beyond their reserves, unless each has a buffer of its own.
    pub buffer: Option<Bytes>,
}

/// The table of one port, and of the link behind it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortTable {
    /// The node at the other end of the link.
    pub peer: NodeId,
    /// The peer's port at the other end of the link.
    pub peer_port: PortId,
    /// What the link does to the frames that leave by this port.
    pub link: Link,
    /// The port's buffer limits. Under credits, both ends of a link have the same limits.
    pub buffers: Buffers,
    /// Under trimming, the bytes of headers that may wait at the port.
    pub header_buffer: Bytes,
    /// The settings of F-PFC, if it is on.
    pub fine_pfc: Option<FinePfc>,
    /// The settings of ECN marking, if it is on.
    pub marking: Option<Marking>,
    /// At an adapter, the paths to all hosts.
    pub paths: PathTable,
    /// At an adapter, the number of paths over which parity spreads the packets to each host.
    pub disjoint_paths: Vec<u8>,
    /// At an adapter, the in-network collectives in which it has a rank.
    pub groups: Vec<Membership>,
    /// The bytes that may still arrive on a lane after it has passed `xoff`.
    pub headroom: Bytes,
    /// The rate by which the port converts received pause quanta to time, if that is not the link's rate.
    pub pause_rate: Option<Rate>,
    /// The port's spans and decoding paths.
    pub coding: PortCoding,
    /// The bytes that may wait on a lane in the decoder of the incoming link before they count toward `xoff`. This
    /// covers all that arrives while decoding paths meet their budget.
    pub decoder_allowance: Bytes,
    /// The most bytes that may wait in the decoder of the incoming link.
    pub decoder_reserve: Bytes,
}

impl PortTable {
    /// Returns the port of a `link` to `peer`, before planning has given it buffers and mechanisms.
    pub fn new(peer: NodeId, peer_port: PortId, link: Link) -> Self {
        Self { peer, peer_port, link, ..Self::default() }
    }

    /// Returns the port after a `degradation`. Its ECN thresholds, and a buffer of its own that trims, shrink with its
    /// rate, so that they stand for the same delay.
    pub fn degraded(&self, common: &Common, degradation: Degradation) -> Self {
        let mut port = self.clone();
        let both = self.link.degraded(degradation);
        port.link = match (degradation.is_inbound, self.peer.host()) {
            (false, _) => both,
            (true, None) => both.with_return(&self.link.reversed()),
            (true, Some(_)) => Link { loss: both.loss, ..self.link }.with_return(&both.reversed()),
        };
        let share =
            port.link.nominal_rate().as_bps() as f64 / self.link.nominal_rate().as_bps() as f64;
        let least = Bytes::new(2 * common.usual_frame() as u64);
        let shrink = |bytes: &mut Bytes| {
            *bytes = Bytes::new((bytes.get() as f64 * share) as u64).max(least).min(*bytes)
        };
        if let Some(marking) = &mut port.marking {
            shrink(&mut marking.min);
            shrink(&mut marking.max);
        }
        if common.flow_control == FlowControlKind::Trim {
            shrink(&mut port.buffers.buffer);
        }
        port
    }
}

/// What a link does to frames.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// The length in bytes of the longest packet, not counting what INT and coding add within a fabric.
    pub mtu: usize,
    /// The rate on the wire, framing included.
    pub rate: Rate,
    /// The propagation delay.
    pub delay: Time,
    /// The rate of the other direction, if that differs.
    pub return_rate: Option<Rate>,
    /// The propagation delay of the other direction, if that differs.
    pub return_delay: Option<Time>,
    /// The most delay that is added to a frame at random.
    pub jitter: Time,
    /// The share of frames that are lost.
    pub loss: f64,
    /// Whether hop-by-hop control frames are lost too.
    pub loss_control: bool,
}

impl Default for Link {
    fn default() -> Self {
        Self::new(1500, Rate::UNLIMITED, Time::ZERO)
    }
}

impl Link {
    /// Returns a link with no jitter and no loss, and with the same delay in both directions.
    pub fn new(mtu: usize, rate: Rate, delay: Time) -> Self {
        Self {
            mtu,
            rate,
            delay,
            return_rate: None,
            return_delay: None,
            jitter: Time::ZERO,
            loss: 0.0,
            loss_control: false,
        }
    }

    /// Returns the link with the rate and the delay of `back` in its other direction.
    pub fn with_return(&self, back: &Self) -> Self {
        Self {
            return_rate: Some(back.rate).filter(|&rate| rate != self.rate),
            return_delay: Some(back.delay).filter(|&delay| delay != self.delay),
            ..*self
        }
    }

    /// Returns the rate that a stream of frames of `max_frame` bytes reaches. It is finite even if the link is not
    /// paced.
    pub fn top_rate(&self, max_frame: usize) -> Rate {
        let unpaced = ethernet::wire_len(max_frame) * 8_000_000_000 / UNPACED_FRAME_GAP.as_nanos();
        if self.rate == Rate::UNLIMITED { Rate::bps(unpaced) } else { self.rate }
    }

    /// Returns the rate by which pause quanta are measured. A link that is not paced counts as 10 Gbit/s.
    pub fn nominal_rate(&self) -> Rate {
        if self.rate == Rate::UNLIMITED { Rate::bps(10_000_000_000) } else { self.rate }
    }

    /// Returns the duration of a PFC pause of `quanta` quanta.
    pub fn pause_time(&self, quanta: u16) -> Time {
        self.nominal_rate().time_for(u64::from(quanta) * pfc::QUANTUM_BYTES)
    }

    /// Returns the time that a frame of `len` bytes occupies the link, rounded down.
    pub fn frame_time(&self, len: usize) -> Time {
        self.top_rate(len).time_for(ethernet::wire_len(len))
    }

    /// Returns the link after a `degradation`.
    pub fn degraded(&self, degradation: Degradation) -> Self {
        let slowed = |link: Self| Self {
            rate: degradation.rate.map_or(link.rate, |rate| rate.min(link.rate)),
            ..link
        };
        Self {
            loss: self.loss.max(degradation.loss),
            ..slowed(*self).with_return(&slowed(self.reversed()))
        }
    }

    /// Returns the other direction of the link.
    pub fn reversed(&self) -> Self {
        let delay = self.return_delay.unwrap_or(self.delay);
        Self { rate: self.return_rate.unwrap_or(self.rate), delay, ..*self }.with_return(self)
    }

    /// Returns the direction of the link that has the lower rate, or this one if both have the same.
    pub fn slower(&self) -> Self {
        if self.return_rate.is_some_and(|rate| rate < self.rate) { self.reversed() } else { *self }
    }

    /// Returns the link at its [nominal rate](Self::nominal_rate).
    pub fn paced(&self) -> Self {
        Self { rate: self.nominal_rate(), ..*self }
    }

    /// Returns the most propagation delay there and back, with jitter.
    pub fn two_way_delay(&self) -> Time {
        self.delay + self.reversed().delay + self.jitter * 2
    }

    /// Returns the longest time in which a frame of `len` bytes crosses the link, and another comes back.
    pub fn base_rtt(&self, len: usize) -> Time {
        self.frame_time(len) + self.reversed().frame_time(len) + self.two_way_delay()
    }

    /// Returns the longest time from sending the first bit of a frame of `len` bytes until its last bit arrives.
    pub fn longest_crossing(&self, len: usize) -> Time {
        self.frame_time(len) + self.delay + self.jitter
    }
}

impl RateControl {
    /// Returns a path for each of the [base RTTs](crate::table::PathTable::base_rtts) of the adapter with this
    /// `port`.
    pub fn paths_of(&self, port: &PortTable) -> Vec<Path> {
        let path = |own: Time| {
            let base_rtt = self.base_rtt.unwrap_or(own.min(Self::LONGEST_BASE_RTT));
            Path {
                is_adaptive: self.is_adaptive,
                has_trimming: self.has_trimming,
                is_receiver_driven: self.is_receiver_driven,
                ..Path::new(port.link.nominal_rate(), base_rtt, self.frame, self.time_unit)
            }
        };
        port.paths.base_rtts().into_iter().map(path).collect()
    }
}
