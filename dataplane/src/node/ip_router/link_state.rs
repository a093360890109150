//! How the router follows its interfaces, and what it tells a link that has come up: its multicast groups (MLD), and the
//! addresses that it is about to use (duplicate address detection).
//!
//! Addresses are optimistic, as in RFC 4429: they work at once, and are given up if another node claims one.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use xorfabric_proto::ip_table::LinkState;
use xorfabric_proto::wire::ip;
use xorfabric_proto::wire::mld::{self, Query, Report, ReportKind};
use xorfabric_proto::wire::neighbor::{self, Message};
use xorfabric_proto::{PortId, Time};

use super::{Env, Interface, IpRouter};

/// For how long another node may claim an address. The groups are then reported again, in case the first report was lost.
const PROBATION: Time = Time::millis(1000);

/// What a port has told its link.
pub(super) struct Presence {
    /// Whether the link has been greeted since it last got its carrier.
    has_greeted: bool,
    probation_ends: Time,
    duplicates: Vec<IpNet>,
}

impl Default for Presence {
    fn default() -> Self {
        Self { has_greeted: false, probation_ends: Time::NEVER, duplicates: Vec::new() }
    }
}

impl IpRouter {
    /// Takes over the `state` that the interface of `port` now has. The MTU never rises above that in the table.
    pub(crate) fn follow(&mut self, env: &mut Env, port: PortId, state: LinkState) {
        let own = &mut self.interfaces[port.index()];
        own.has_moved |= std::mem::replace(&mut own.table.mac, state.mac) != state.mac;
        let was_greeted = std::mem::replace(&mut own.presence.has_greeted, state.has_carrier);
        let mtu = state.mtu.min(own.table.table.link.mtu);
        self.switch.ports[port.index()].mac = state.mac;
        self.switch.set_mtu(port, mtu, if own.table.int.sink { usize::MAX } else { mtu });
        self.neighbors.follow(env.now, port, LinkState { mtu, ..state });
        if state.has_carrier && !was_greeted {
            own.table.addresses.append(&mut own.presence.duplicates);
            self.greet(env, port);
        }
        if state.has_carrier
            && std::mem::take(&mut self.interfaces[port.index()].has_moved)
            && self.speaks
        {
            self.announce_mac(env, port);
        }
    }

    /// Returns the networks of `port`, even those in which it has given up its address.
    pub(super) fn networks(&self, port: PortId) -> impl Iterator<Item = &IpNet> {
        let own = &self.interfaces[port.index()];
        own.table.addresses.iter().chain(&own.presence.duplicates)
    }

    /// Returns the port on whose link another node has taken the router's `address`, if any.
    pub(super) fn port_of_duplicate(&self, address: IpAddr) -> Option<PortId> {
        let has_lost =
            |own: &Interface| own.presence.duplicates.iter().any(|net| net.addr() == address);
        self.interfaces.iter().position(has_lost).map(PortId::new)
    }

    /// Returns the IPv6 addresses of `port`. A port with only a link-local one keeps silent about that.
    fn ipv6_addresses(&self, port: PortId) -> Vec<Ipv6Addr> {
        let own = &self.interfaces[port.index()];
        let is_chosen = |net: &IpNet| net.addr().is_ipv6() && !ip::is_link_local(net.addr());
        if !self.networks(port).any(is_chosen) {
            return Vec::new();
        }
        let v6 = |net: &IpNet| if let IpAddr::V6(v6) = net.addr() { Some(v6) } else { None };
        own.table.addresses.iter().filter_map(v6).collect()
    }

    fn greet(&mut self, env: &mut Env, port: PortId) {
        let addresses = self.ipv6_addresses(port);
        if addresses.is_empty() {
            return;
        }
        self.interfaces[port.index()].presence.probation_ends = env.now + PROBATION;
        self.probation_at = self.probation_at.min(env.now + PROBATION);
        if self.speaks {
            self.report_groups(env, port, Query { group: None, answer: ReportKind::Joined });
            let mac = self.interfaces[port.index()].table.mac;
            for address in addresses {
                let question = Message::question(Ipv6Addr::UNSPECIFIED.into(), mac, address.into());
                self.send_message(env, port, &question, None);
            }
        }
    }

    /// Tells all neighbours the port's new MAC, by gratuitous ARP and unsolicited advertisements.
    fn announce_mac(&mut self, env: &mut Env, port: PortId) {
        let table = self.interfaces[port.index()].table.clone();
        for address in table.addresses.iter().map(IpNet::addr) {
            let message = match address {
                IpAddr::V4(_) => Message::question(address, table.mac, address),
                IpAddr::V6(_) => {
                    Message::question(Ipv6Addr::UNSPECIFIED.into(), table.mac, address)
                        .answer(table.mac)
                }
            };
            self.send_message(env, port, &message, None);
        }
    }

    /// Reports each group of `port` that a `query` asks for.
    pub(super) fn report_groups(&mut self, env: &mut Env, port: PortId, query: Query) {
        let addresses = self.ipv6_addresses(port);
        let source = addresses.iter().copied().find(Ipv6Addr::is_unicast_link_local);
        let mut groups: Vec<_> = addresses.into_iter().map(neighbor::solicited_group).collect();
        groups.extend((!groups.is_empty()).then_some(mld::ALL_ROUTERS));
        groups.sort_unstable();
        groups.dedup();
        let (mac, source) =
            (self.interfaces[port.index()].table.mac, source.unwrap_or(Ipv6Addr::UNSPECIFIED));
        for group in
            groups.into_iter().filter(|&group| query.group.is_none_or(|asked| asked == group))
        {
            let report = Report { kind: query.answer, source, mac, group };
            self.send_on_link(env, port, report.frame_len(), |frame| report.emit(frame));
        }
    }

    /// Gives up the address that a `message` claims, if it is still on probation.
    pub(super) fn heed_claim(&mut self, port: PortId, message: &Message) {
        let own = &mut self.interfaces[port.index()];
        let is_claim =
            !message.is_question && message.sender.is_ipv6() && message.mac != Some(own.table.mac);
        if is_claim && own.presence.probation_ends != Time::NEVER {
            let claimed = own.table.addresses.extract_if(.., |net| net.addr() == message.sender);
            own.presence.duplicates.extend(claimed);
        }
    }

    #[cold]
    pub(super) fn end_probations(&mut self, env: &mut Env) {
        for port in (0..self.interfaces.len()).map(PortId::new) {
            let presence = &mut self.interfaces[port.index()].presence;
            if presence.probation_ends <= env.now {
                presence.probation_ends = Time::NEVER;
                if presence.has_greeted && self.speaks {
                    self.report_groups(
                        env,
                        port,
                        Query { group: None, answer: ReportKind::Joined },
                    );
                }
            }
        }
        self.probation_at = self
            .interfaces
            .iter()
            .map(|own| own.presence.probation_ends)
            .fold(Time::NEVER, Time::min);
    }

    /// Returns the addresses of `port` that another node has claimed. They are tried again when the link next comes up.
    pub(crate) fn duplicates(&self, port: usize) -> Vec<IpAddr> {
        self.interfaces[port].presence.duplicates.iter().map(IpNet::addr).collect()
    }
}
