//! Turns a router file into the table of a standalone router.

mod addresses;
mod file;

use crate::marking;
use std::net::IpAddr;
use xorfabric_proto::congestion::Marking;

use ipnet::IpNet;
use xorfabric_proto::ip_table::{IntRoles, IpPort, IpTable};
use xorfabric_proto::settings::{self, FlowControlKind, Watchdog};
use xorfabric_proto::table::{Common, Int, LONGEST_BURST, Link, PortTable};
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::wire::{int, ipv4, ipv6, neighbor};
use xorfabric_proto::{Bytes, Invalid, Lane, Rate, Time};

pub use self::file::RouterFile;
use self::file::{Role, Trust};
use crate::timers;
use crate::topology::check_link;
use crate::{buffers, congestion, plan};

const MOST_PORTS: usize = 64;
const RINGS: std::ops::RangeInclusive<usize> = 128..=32_768;
const SHORTEST_TIMEOUT: Time = Time::millis(100);
/// The allowed MTUs in bytes, from IPv4's smallest to the usual limit of NICs.
const MTUS: std::ops::RangeInclusive<usize> = ipv4::MIN_MTU..=RouterFile::LARGEST_MTU;
/// Unless they are given, `xoff` and the buffer hold at least this many of the longest bursts.
const BURSTS_PER_LANE: u64 = 2;
/// Headroom covers a full ring, and a peer that takes this long to obey a pause.
const PEER_REACTION: Time = Time::millis(1);

/// The link rate that is assumed for the pauses that a port without a `rate` receives. A peer sends a resume anyway,
/// but a software peer can be milliseconds late with a refresh, and the whole queue would then leave at once.
const PATIENT_RATE: Rate = Rate::bps(100_000_000);

impl RouterFile {
    /// The largest MTU of a port.
    pub const LARGEST_MTU: usize = 9710;
    /// Checks the file and builds its table. `interfaces` has the MAC and MTU of each port's interface; a port that it
    /// lacks gets a placeholder MAC and an MTU of 1500.
    pub fn table(&self, interfaces: &[(Mac, usize)]) -> Result<IpTable, Invalid> {
        self.check_top()?;
        Self::check_threads(self.threads)?;
        let addresses = addresses::of_ports(self)?.into_iter().enumerate();
        let port = |(index, addresses)| {
            self.port(index, addresses, interfaces.get(index).copied().unwrap_or(([2; 6], 1500)))
        };
        let mut ports = addresses.map(port).collect::<Result<Vec<_>, _>>()?;
        let common = self.common(&mut ports)?;
        for port in &mut ports {
            let in_ring = Bytes::new(((self.ring + LONGEST_BURST) * common.max_frame()) as u64);
            port.table.headroom = in_ring + port.table.link.nominal_rate().bytes_in(PEER_REACTION);
        }

        let own = || ports.iter().flat_map(|port| &port.addresses).map(IpNet::addr);
        let usual_id = match own().find(IpAddr::is_ipv4).or_else(|| own().next()) {
            Some(IpAddr::V4(first)) => first.to_bits(),
            Some(IpAddr::V6(first)) => (first.to_bits() >> 64 ^ first.to_bits()) as u32,
            None => 0,
        };
        Ok(IpTable {
            node_id: self.telemetry.node_id.unwrap_or(usual_id),
            routes: addresses::routes(self, &ports)?,
            neighbors: addresses::neighbors(self, &ports)?,
            neighbor_timeout: self.neighbor_timeout,
            threads: self.threads,
            common,
            ports,
        })
    }

    fn check_top(&self) -> Result<(), Invalid> {
        let (key, cause, remedy) = if !(1..=MOST_PORTS).contains(&self.port.len()) {
            let remedy = "give each a [[port]] with an `interface` and an `address`";
            ("port", format!("a router has 1 to {MOST_PORTS} ports"), remedy.into())
        } else if !RINGS.contains(&self.ring) || !self.ring.is_power_of_two() {
            let remedy = format!("give a power of two from {} to {}", RINGS.start(), RINGS.end());
            ("ring", format!("a ring cannot have {} frames", self.ring), remedy)
        } else if self.neighbor_timeout < SHORTEST_TIMEOUT {
            let cause = format!("{} is too short", self.neighbor_timeout);
            ("neighbor_timeout", cause, format!("give at least {SHORTEST_TIMEOUT}"))
        } else if self.telemetry.udp_port == 0 {
            ("telemetry.udp_port", "port 0 is reserved".into(), "give 1 to 65535".into())
        } else if !(1..=int::MAX_HOPS).contains(&self.telemetry.max_hops.into()) {
            let cause = format!("INT cannot hold {} hops", self.telemetry.max_hops);
            ("telemetry.max_hops", cause, format!("give 1 to {}", int::MAX_HOPS))
        } else {
            return Ok(());
        };
        Err(Invalid::new(key, cause, remedy))
    }

    fn port(
        &self,
        index: usize,
        mut addresses: Vec<IpNet>,
        (mac, mtu): (Mac, usize),
    ) -> Result<IpPort, Invalid> {
        let (port, key) = (&self.port[index], format!("port[{index}].interface"));
        let has_ipv6 = addresses.iter().any(|own| own.addr().is_ipv6());
        let smallest = if has_ipv6 { ipv6::MIN_MTU } else { *MTUS.start() };
        if self.interfaces().take(index).any(|other| other == port.interface) {
            let remedy = "give it one [[port]], whose `address` may be a list";
            return Err(Invalid::new(key, format!("{} is listed twice", port.interface), remedy));
        } else if !(smallest..=*MTUS.end()).contains(&mtu) {
            let with = if has_ipv6 { "an IPv6 address and " } else { "" };
            let cause = format!("{} has {with}an MTU of {mtu}", port.interface);
            let remedy = format!("give it {smallest} to {} with `ip link set`", MTUS.end());
            return Err(Invalid::new(key, cause, remedy));
        }
        if mtu >= ipv6::MIN_MTU {
            addresses.push(IpNet::new_assert(neighbor::link_local(mac).into(), 64));
        }

        let link = Link::new(mtu, port.rate.unwrap_or(Rate::UNLIMITED), Time::ZERO);
        check_link(&format!("port[{index}]."), &link)?;
        let roles = port.int.as_ref().map_or(&[][..], |roles| &roles.0);
        let int = IntRoles {
            source: roles.contains(&Role::Source),
            transit: self.telemetry.int || !roles.is_empty(),
            sink: roles.contains(&Role::Sink),
        };
        let pause_rate = port.rate.filter(|&rate| rate != Rate::UNLIMITED).or(Some(PATIENT_RATE));
        let table = PortTable {
            pause_rate,
            ..PortTable::new(Default::default(), Default::default(), link)
        };
        Ok(IpPort {
            table,
            mac,
            addresses,
            priority_tag: port.priority_tag,
            trusts_tag: port.trust == Trust::Pcp,
            int,
        })
    }

    /// Returns the settings that all `ports` share, and sets each port's buffers and ECN marking.
    fn common(&self, ports: &mut [IpPort]) -> Result<Common, Invalid> {
        let written = self.flow_control.clone();
        let mut flow_control = settings::FlowControl {
            header_buffer: None,
            kind: written.kind.unwrap_or(FlowControlKind::None),
            classes: written.classes.or(Some((0..Lane::COUNT as u8).collect())),
            lossless: written.lossless,
            switch_buffer: None,
            headroom: None,
            buffer: written.buffer,
            xoff: written.xoff,
            xon: written.xon,
            sharing: written.sharing,
            reserve: written.reserve,
            alpha: written.alpha,
            pause_encoding: written.pause_encoding,
            watchdog: Default::default(),
            f_pfc: Default::default(),
        };
        let pauses = flow_control.lossless.is_some()
            || written.xoff.or(written.xon).or(written.reserve).is_some()
            || written.sharing.is_some()
            || written.alpha.is_some()
            || written.watchdog != Watchdog::Off;
        if written.kind.is_none() && pauses {
            let cause = "these keys are for PFC, which a router has only if it is asked for";
            return Err(Invalid::new("flow_control", cause, "add `kind = \"pfc\"`"));
        } else if matches!(
            written.kind,
            Some(FlowControlKind::Credit | FlowControlKind::FPfc | FlowControlKind::Trim)
        ) {
            let cause = "credits, F-PFC and trimming work only between the nodes of a fabric";
            return Err(Invalid::new("flow_control.kind", cause, "use `pfc` or `none`"));
        }

        let mut common = plan::lanes(&mut flow_control, 1, false)?;
        let mtu = ports.iter().map(|port| port.table.link.mtu).fold(ipv6::MIN_MTU, usize::max);
        (common.host_mtu, common.fabric_mtu, common.host_ttl) = (mtu, mtu, plan::USUAL_TTL);
        let (udp_port, max_hops) = (self.telemetry.udp_port, self.telemetry.max_hops);
        common.int = ports.iter().any(|port| port.int.transit).then_some(Int {
            udp_port,
            max_hops,
            has_meters: false,
            is_compact: false,
        });

        let share = Bytes::new((LONGEST_BURST * common.max_frame()) as u64 * BURSTS_PER_LANE);
        let is_shared =
            written.sharing.is_some() || written.reserve.is_some() || written.alpha.is_some();
        if flow_control.buffer.is_none() && !common.lossless.is_empty() && !is_shared {
            flow_control.xoff.get_or_insert(share);
        }
        let buffers =
            buffers::thresholds(&mut flow_control, &common, share.max(buffers::DEFAULT_BUFFER))?;
        common.icmp_interval = timers::LIVE_ICMP_INTERVAL * self.threads as u64;
        common.watchdog = congestion::watchdog(written.watchdog, PEER_REACTION * 2)?;
        let frame = Bytes::new(common.max_frame() as u64);
        let min = (buffers.buffer / 16).max(frame * 2);
        let usual = Marking { min, max: min * 8, probability: marking::USUAL_PROBABILITY };
        let marking = marking::of_interfaces(&self.ecn, usual)?;
        for port in ports {
            port.table.buffers = buffers;
            port.table.marking = marking;
        }
        Ok(common)
    }
}
