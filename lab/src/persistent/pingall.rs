//! `pingall`: an ICMP echo from every host's kernel to every other's.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use pnet_packet::icmp::IcmpTypes;
use pnet_packet::icmp::echo_reply::EchoReplyPacket;
use pnet_packet::icmp::echo_request::MutableEchoRequestPacket;
use pnet_packet::{Packet as _, util};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Protocol, Socket, Type};
use xorfabric_control::Plan;
use xorfabric_deploy::named;
use xorfabric_proto::wire::ipv4::Packet;
use xorfabric_proto::{HostId, NodeId, Time, address};

use super::state::State;
use crate::Registry;
use crate::{Error, print};

const ATTEMPTS: usize = 3;
/// Each host has one ping in flight at a time, unless the reply takes longer than this.
const ROUND: Duration = Duration::from_millis(10);
/// The time that queues and the machine may add to an RTT.
const SLACK: Time = Time::millis(700);
const PAIRS_SHOWN: usize = 20;

type Pairs = BTreeSet<(usize, usize)>;

struct Pinger {
    sockets: Vec<Socket>,
    identifier: u16,
    /// The pairs of hosts whose ping has been sent, and has had no reply.
    waiting: Pairs,
}

/// Pings every ordered pair of hosts of the fabric `name`, and fails if any does not reply.
pub fn pingall(registry: &Registry, name: &str) -> Result<(), Error> {
    let state = State::open(name)?;
    let plan = state.case(registry)?.plan;
    let (hosts, silent) = (plan.tables.adapters.len(), silent_pairs(&state, &plan, |_| true)?);
    let all = hosts * (hosts - 1);
    print(format_args!("{} of {all} pairs of hosts answered\n", all - silent.len()))?;
    refuse_silence(name, &silent)
}

/// Fails if there are any `silent` pairs in the fabric `name`, and names them.
pub(super) fn refuse_silence(name: &str, silent: &Pairs) -> Result<(), Error> {
    let shown: Vec<_> =
        silent.iter().take(PAIRS_SHOWN).map(|(from, to)| format!("h{from} -> h{to}")).collect();
    let more = if silent.len() > PAIRS_SHOWN { ", …" } else { "" };
    match silent.len() {
        0 => Ok(()),
        _ => {
            Err(Error::failed(format!("no answer to {ATTEMPTS} pings: {}{more}", shown.join(", ")))
                .remedy(format!("`xorfabric status {name}` shows what was dropped, and why")))
        }
    }
}

/// Pings the `wanted` pairs of hosts, and returns the pairs whose second host does not reply to the first.
pub(super) fn silent_pairs(
    state: &State,
    plan: &Plan,
    wanted: impl Fn((usize, usize)) -> bool,
) -> Result<Pairs, Error> {
    state.connect_to_engine()?;
    crate::fabric::acquire_privilege()?;
    let hosts = plan.tables.adapters.len();
    let links = plan.tables.nodes().flat_map(|(_, ports)| ports).map(|port| port.link);
    let slowest =
        links.map(|link| link.delay + link.jitter + link.frame_time(256)).max().unwrap_or_default();
    let timeout = SLACK + slowest * 2 * (plan.proof.longest_path as u64 + 1);

    let jobs: Vec<_> = (0..hosts).map(|host| (NodeId::from(HostId::new(host)), ())).collect();
    let sockets = named::open(&state.manifest()?.namespaces)?.run(&jobs, |()| {
        Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::ICMPV4))
    })?;
    let mut pinger =
        Pinger { sockets, identifier: std::process::id() as u16, waiting: BTreeSet::new() };
    for attempt in 0..ATTEMPTS {
        for distance in 1..hosts {
            let mut pairs: Vec<_> =
                (0..hosts).map(|from| (from, (from + distance) % hosts)).collect();
            pairs.retain(|pair| attempt == 0 && wanted(*pair) || pinger.waiting.contains(pair));
            pairs.iter().for_each(|&pair| pinger.send(pair));
            pinger.wait(ROUND, |waiting| pairs.iter().any(|pair| waiting.contains(pair)))?;
        }
        pinger.wait(timeout.into(), |waiting| !waiting.is_empty())?;
    }
    Ok(pinger.waiting)
}

impl Pinger {
    fn send(&mut self, (from, to): (usize, usize)) {
        self.waiting.insert((from, to));
        let mut bytes = [0; 64];
        if let Some(mut echo) = MutableEchoRequestPacket::new(&mut bytes) {
            echo.set_icmp_type(IcmpTypes::EchoRequest);
            echo.set_identifier(self.identifier);
            echo.set_checksum(util::checksum(echo.packet(), 1));
        }
        // A ping that cannot be sent is reported like one without a reply.
        let _ = self.sockets[from]
            .send_to(&bytes, &SocketAddrV4::new(address::of_host(HostId::new(to)), 0).into());
    }

    /// Receives replies for up to `time`, while `unfinished` is true of the pairs that still wait.
    fn wait(&mut self, time: Duration, unfinished: impl Fn(&Pairs) -> bool) -> io::Result<()> {
        let (deadline, mut buffer) = (Instant::now() + time, [0; 256]);
        while unfinished(&self.waiting)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            let mut ready: Vec<_> =
                self.sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
            poll(&mut ready, Timespec::try_from(left).ok().as_ref())?;
            for host in (0..ready.len()).filter(|&host| !ready[host].revents().is_empty()) {
                let len = (&self.sockets[host]).read(&mut buffer).unwrap_or(0);
                if let Some(answerer) = self.answerer(&buffer[..len]) {
                    self.waiting.remove(&(host, answerer.index()));
                }
            }
        }
        Ok(())
    }

    /// Returns the host that sent `packet`, if the packet is a reply to one of our pings.
    fn answerer(&self, packet: &[u8]) -> Option<HostId> {
        let packet = Packet::parse(packet)?;
        let echo = EchoReplyPacket::new(packet.payload())?;
        let ours = echo.get_icmp_type() == IcmpTypes::EchoReply
            && echo.get_identifier() == self.identifier;
        address::host_at(packet.source(), self.sockets.len()).filter(|_| ours)
    }
}
