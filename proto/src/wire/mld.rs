//! A listener's part of Multicast Listener Discovery: version 2 (RFC 3810), and version 1 (RFC 2710) where a querier
//! asks in that. A switch that snoops forwards neighbour solicitations only to those who report their group.

use std::net::{IpAddr, Ipv6Addr};

use super::ethernet::{self, Mac, UNTAGGED_LEN};
use super::icmp::{self, ICMPV6};
use super::ip::{Header, Packet};
use super::ipv6;

const QUERY: u8 = 130;
const OLD_REPORT: u8 = 131;
const REPORT: u8 = 143;
/// The bytes of any message of version 1.
const OLD_LEN: usize = 24;
/// The types of a record that listens to all sources: as an answer, and as news.
const MODE_IS_EXCLUDE: u8 = 2;
const CHANGE_TO_EXCLUDE: u8 = 4;
/// A hop-by-hop header with the Router Alert option for MLD, and padding.
const ROUTER_ALERT: [u8; 8] = [ICMPV6, 0, 5, 2, 0, 0, 1, 0];
const ALL_MLD_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x16);

/// The group of all routers on a link.
pub const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);

/// Returns whether `packet` is another listener's report.
pub fn is_report(packet: &Packet) -> bool {
    matches!(packet, Packet::V6(v6) if v6.destination().is_multicast() && matches!(v6.upper_layer(), Some((ICMPV6, [OLD_REPORT | REPORT, ..]))))
}

/// A querier's question for the groups that have listeners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// The one group that is asked for, or `None` for all.
    pub group: Option<Ipv6Addr>,
    /// The kind of report that answers the query.
    pub answer: ReportKind,
}

impl Query {
    /// Returns the query in `packet`, if it is an intact one from a querier on the link.
    pub fn parse(packet: &Packet) -> Option<Self> {
        let Packet::V6(v6) = packet else { return None };
        let (ICMPV6, message @ [QUERY, ..]) = v6.upper_layer()? else { return None };
        let group = Ipv6Addr::from(*message.get(8..)?.first_chunk::<16>()?);
        let is_sound = v6.ttl() == 1
            && v6.source().is_unicast_link_local()
            && icmp::sum([packet.source(), packet.destination()], message) == 0xffff;
        let answer =
            if message.len() == OLD_LEN { ReportKind::Version1 } else { ReportKind::Answer };
        is_sound
            .then_some(Self { group: Some(group).filter(|group| !group.is_unspecified()), answer })
    }
}

/// Why, and in which version, a group is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReportKind {
    /// The listener has joined the group.
    Joined,
    /// A querier has asked.
    Answer,
    /// The querier knows only version 1.
    Version1,
}

/// A listener's report of one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Why, and in which version, the group is reported.
    pub kind: ReportKind,
    /// The listener's link-local address.
    pub source: Ipv6Addr,
    /// The listener's MAC address.
    pub mac: Mac,
    /// The group.
    pub group: Ipv6Addr,
}

impl Report {
    /// Returns the length in bytes of the report's frame.
    pub fn frame_len(&self) -> usize {
        let message = if self.kind == ReportKind::Version1 { OLD_LEN } else { OLD_LEN + 4 };
        UNTAGGED_LEN + ipv6::HEADER_LEN + ROUTER_ALERT.len() + message
    }

    /// Writes the whole frame over [`Self::frame_len`] zeros.
    pub fn emit(&self, frame: &mut [u8]) {
        let (destination, start): (_, &[u8]) = match self.kind {
            ReportKind::Version1 => (self.group, &[OLD_REPORT]),
            ReportKind::Joined => {
                (ALL_MLD_ROUTERS, &[REPORT, 0, 0, 0, 0, 0, 0, 1, CHANGE_TO_EXCLUDE])
            }
            ReportKind::Answer => {
                (ALL_MLD_ROUTERS, &[REPORT, 0, 0, 0, 0, 0, 0, 1, MODE_IS_EXCLUDE])
            }
        };
        ethernet::emit_addresses(frame, ipv6::multicast_mac(destination), self.mac);
        ethernet::emit_untagged(frame, ethernet::IPV6);
        let addresses = [self.source, destination].map(IpAddr::V6);
        let header = Header { addresses, protocol: ipv6::HOP_BY_HOP, class: 0, ttl: 1 };
        let (options, message) =
            header.emit(&mut frame[UNTAGGED_LEN..]).split_at_mut(ROUTER_ALERT.len());
        options.copy_from_slice(&ROUTER_ALERT);
        message[..start.len()].copy_from_slice(start);
        let group_at = message.len() - size_of::<Ipv6Addr>();
        message[group_at..].copy_from_slice(&self.group.octets());
        icmp::seal(addresses, message);
    }
}
