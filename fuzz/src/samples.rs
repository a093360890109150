//! Valid fabrics and frames, for targets to start from.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use pnet_packet::{icmpv6, util};
use xorfabric_control::{Plan, Reduction};
use xorfabric_dataplane::{FlowSpec, Mechanisms, RunSpec};
use xorfabric_proto::settings::Settings;
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::ethernet::{self, Header, Mac, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::ip;
use xorfabric_proto::wire::neighbor::Message;
use xorfabric_proto::{HostId, NodeId, PortId, RouterId, Time, address};
use xorfabric_sim::Simulation;

const TORUS: &str = "topology = { kind = 'torus', dims = [3, 3], host_rate = '200M', link = [{ ends = ['r7', 'r8'], mtu = 1300 }] }";
/// Settings that between them use every mechanism. None loses a packet of [`congest`].
const MECHANISMS: [&str; 8] = [
    "coding = { drain = 'xor', greedy = true }\ntelemetry.int = true\nflow_control.xoff = '12kB'",
    "coding = { drain = 'segment', protect = true, greedy = true }\nflow_control = { kind = 'credit', buffer = '60kB' }\n\
     routing = { algorithm = 'pfnf', granularity = 'packet' }",
    "coding = { drain = 'detour', greedy = true }\nflow_control.kind = 'f-pfc'\nrate_control.algorithm = 'hpcc'",
    "rate_control.algorithm = 'cmdpd'\nrepair.segment = 'dynamic'\nrouting = { algorithm = 'adaptive', hello = '1ms' }\n\
     flow_control = { xoff = '4kB', watchdog = '4ms', pause_encoding = 'private' }",
    "coding = { drain = 'xor', protect = true, greedy = true }\nrate_control.algorithm = 'dcqcn'\nrepair.segment = 4\n\
     flow_control.kind = 'none'\ntelemetry.int = true\nrouting.algorithm = 'up-down'",
    "flow_control = { xoff = '4kB', classes = [0, 3] }\nrate_control.algorithm = 'timely'",
    "flow_control = { kind = 'trim', buffer = '60kB' }\nrate_control.algorithm = 'nscc+rccc'",
    "repair.paths = 'all'\nrate_control.algorithm = 'dcqcn'\ntelemetry.int = true",
];

/// The ranks of the in-network collective that each plan has, with the label 1.
const RANKS: [usize; 2] = [1, 4];

pub(crate) static PLANS: LazyLock<[Plan; 8]> =
    LazyLock::new(|| MECHANISMS.map(|keys| plan(&format!("{TORUS}\n{keys}"))));

/// For each of the [`PLANS`], one frame of each kind that a host or a router would see.
pub(crate) static FRAMES: LazyLock<[Vec<Vec<u8>>; 8]> = LazyLock::new(|| {
    let of_host = [0, 1].map(|version| {
        let [own, other, router] =
            [host(8), host(7), router(8)].map(|node| address::both(node)[version]);
        host_frames([2; 6], own, [other, router])
    });
    PLANS.each_ref().map(|plan| [of_host.concat(), fabric_frames(&plan.tables)].concat())
});

pub(crate) fn host(number: usize) -> NodeId {
    HostId::new(number).into()
}

pub(crate) fn router(number: usize) -> NodeId {
    RouterId::new(number).into()
}

/// Returns the plan for these keys of [`Settings`].
pub(crate) fn plan(keys: &str) -> Plan {
    let mut settings = toml::Table::try_from(Settings::default()).unwrap();
    settings.extend(keys.parse::<toml::Table>().unwrap());
    let mut settings: Settings = settings.try_into().unwrap();
    settings.transport.insert("uet".into(), Default::default());
    let mut plan = Plan::new(settings, &Default::default(), &Mechanisms::default()).unwrap();
    let ranks = RANKS.map(HostId::new).into();
    plan.add_reduction(Reduction {
        label: 1,
        ranks,
        is_broadcast: false,
        packet_len: 500,
        slots: Some(4),
    });
    plan
}

pub(crate) fn simulation(tables: &Tables) -> Simulation {
    try_simulation(tables).unwrap()
}

/// Fails if the `tables` name a mechanism that there is not.
pub(crate) fn try_simulation(tables: &Tables) -> std::io::Result<Simulation> {
    let run = RunSpec { duration: Time::NEVER, labels: 2, has_flows: true, ..RunSpec::default() };
    Simulation::new(tables, &Mechanisms::default(), |_| Some(0), &run)
}

pub(crate) fn flow(from: usize, to: usize) -> FlowSpec {
    FlowSpec::new(xorfabric_proto::FlowId(0), [from, to].map(HostId::new), 3000, 500)
}

/// Returns a flow from h1 to h4 under each transport, and a round of the collective.
pub(crate) fn flows() -> Vec<FlowSpec> {
    let kinds = [(0, 0, 1), (1, 0, 1), (0, 1, RANKS[0]), (0, 1, RANKS[1])];
    let spec = |(id, (transport, label, from))| FlowSpec {
        id: xorfabric_proto::FlowId(id),
        transport,
        label,
        ..flow(from, 4)
    };
    (0..).zip(kinds).map(spec).collect()
}

/// Lets h0 and h2 overload the link from r1 to r4, and returns their packets.
pub(crate) fn congest(fabric: &mut Simulation) -> Vec<Vec<u8>> {
    let send = |number: u8| {
        let from = 2 * usize::from(number % 2);
        let ends = [host(from), host(4)].map(|node| address::both(node)[0]);
        let payload =
            [&[0, 9, 0, 9, 0, 0, 0, 0][..], &vec![number; 900 + usize::from(number)]].concat();
        let packet = packet(ends, ip::UDP, &[], &payload);
        fabric.send(HostId::new(from), packet.len(), |bytes| bytes.copy_from_slice(&packet));
        packet
    };
    (0..48).map(send).collect()
}

fn fabric_frames(tables: &Tables) -> Vec<Vec<u8>> {
    let mut fabric = simulation(tables);
    let ports = (0..5).map(|port| fabric.capture((router(1), PortId::new(port))).unwrap());
    let (mut captures, mut kinds) = (Vec::from_iter(ports), BTreeMap::new());
    fabric.add_flows(flows());
    congest(&mut fabric);
    fabric.run_until(Time::millis(30), |_, _, _| {});
    let mut keep = |_, frame: &[u8]| {
        let start = ip_start(frame);
        let kind = match frame[start - 2..start] == ethernet::IPV4.to_be_bytes() {
            // The last byte is the kind of a flow's or a collective's packet.
            true => [
                frame[start + 9],
                frame[start + 20] & 3,
                (frame.len() / 256) as u8,
                frame
                    .get(start + 29)
                    .filter(|_| matches!(frame[start + 28], 1 | 0x20))
                    .map_or(0, |&kind| kind),
            ],
            false => [frame[start - 1], frame[start + 1], (frame.len() / 256) as u8, 0],
        };
        kinds.insert(kind, frame.to_vec());
    };
    captures.iter_mut().for_each(|capture| capture.drain(&mut keep));
    kinds.into_values().collect()
}

fn packet(ends: [IpAddr; 2], protocol: u8, options: &[u8], payload: &[u8]) -> Vec<u8> {
    let len = |header: usize| ((header + payload.len()) as u16).to_be_bytes();
    let mut packet = match ends {
        [IpAddr::V4(from), IpAddr::V4(to)] => {
            let (start, len) = ([0x45 + options.len() as u8 / 4, 0], len(20 + options.len()));
            [
                &start[..],
                &len,
                &[0, 0, 0, 0, 64, protocol, 0, 0],
                &from.octets(),
                &to.octets(),
                options,
                payload,
            ]
            .concat()
        }
        [IpAddr::V6(from), IpAddr::V6(to)] => {
            [&[0x60, 0, 0, 0][..], &len(0), &[protocol, 64], &from.octets(), &to.octets(), payload]
                .concat()
        }
        _ => unreachable!("both ends have one version"),
    };
    mend(&mut packet);
    packet
}

/// Returns frames that a host at `own` might send to the MAC of its router: for some `other` host, and for the `router`
/// itself.
pub(crate) fn host_frames(mac: Mac, own: IpAddr, [other, router]: [IpAddr; 2]) -> Vec<Vec<u8>> {
    let (icmp, echo) = if own.is_ipv4() { (1, 8) } else { (58, 128) };
    let tcp = [&[0, 9, 0, 9, 0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x10, 1, 0, 0, 0, 0, 0][..], &[7; 1400]]
        .concat();
    let udp = [0, 9, 0, 9, 0, 12, 0, 0, 1, 2, 3, 4];
    let packets = [
        packet([own, other], ip::TCP, &[], &tcp),
        packet([own, other], ip::UDP, &[], &udp),
        packet([own, router], ip::UDP, &[], &udp),
        packet([own, router], icmp, &[], &[echo, 0, 0, 0, 0, 1, 0, 1, 9, 9]),
        // Record Route, and Timestamp.
        packet(
            [own, other],
            ip::TCP,
            &[7, 7, 4, 0, 0, 0, 0, 1, 68, 12, 5, 1, 0, 0, 0, 0, 0, 0, 0, 0],
            &tcp,
        ),
        // In IPv6, hop-by-hop options.
        packet([own, other], 0, &[], &[&[ip::UDP, 0, 1, 4, 0, 0, 0, 0][..], &udp].concat()),
    ];
    let frame = |packet: Vec<u8>| {
        [&mac[..], &[2; 6], &ip::ether_type(&packet).to_be_bytes(), &packet].concat()
    };
    let question = Message::question(own, [2; 6], router);
    let discovery =
        [question, Message::question(router, mac, other).answer([6; 6])].map(|message| {
            let mut frame = vec![0; message.frame_len()];
            message.emit(&mut frame, Some(mac));
            frame
        });
    packets.into_iter().map(frame).chain(discovery).collect()
}

/// Returns the offset of a frame's payload.
pub(crate) fn ip_start(frame: &[u8]) -> usize {
    let is_tagged = Header::parse(frame).is_some_and(|header| header.lane.is_some());
    frame.len().min(if is_tagged { TAGGED_LEN } else { UNTAGGED_LEN })
}

/// Corrects the checksums that routers check, without which few changes would get past a parser.
pub(crate) fn mend(packet: &mut [u8]) {
    let mut set = |at: usize, sum: &dyn Fn(&[u8]) -> Option<u16>| {
        if let Some(sum) = sum(packet).filter(|_| at + 2 <= packet.len()) {
            packet[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        }
    };
    let v4_header = |packet: &[u8]| {
        Some(4 * usize::from(packet.first().filter(|first| *first >> 4 == 4)? & 15))
    };
    set(10, &|packet| Some(util::checksum(packet.get(..v4_header(packet)?)?, 5)));
    set(22, &|packet| {
        (v4_header(packet)? == 20 && *packet.get(9)? == 1)
            .then_some(util::checksum(packet.get(20..)?, 1))
    });
    set(42, &|packet| {
        let address = |at: usize| Some((*packet.get(at..)?.first_chunk::<16>()?).into());
        let message = icmpv6::Icmpv6Packet::new(
            packet.get(40..).filter(|_| packet[0] >> 4 == 6 && packet[6] == 58)?,
        )?;
        Some(icmpv6::checksum(&message, &address(8)?, &address(24)?))
    });
}

/// Returns one of these `frames`, changed as the `input` chooses.
pub(crate) fn forge(input: &mut Unstructured, frames: &[Vec<u8>]) -> Result<Vec<u8>> {
    let mut frame = input.choose(frames)?.clone();
    for _ in 0..input.int_in_range(0..=6)? {
        let (at, len) = (input.int_in_range(0..=127)?.min(frame.len()), frame.len());
        match input.int_in_range(0..=15)? {
            0 => frame.truncate(at),
            1 => frame.resize(input.int_in_range(0..=2100)?, 0),
            // With the tag gone, a router's frame is one that a host could send.
            2 => drop(frame.drain(len.min(12)..len.min(16))),
            3 => drop(frame.splice(len.min(12)..len.min(12), [0x81, 0, input.arbitrary()?, 0])),
            4 => drop(frame.splice(at..at, input.arbitrary::<[u8; 4]>()?)),
            5 => frame[at..len.min(at + 4)].fill(*input.choose(&[0, 0xff])?),
            _ => drop(frame.splice(at..len.min(at + 1), [input.arbitrary()?])),
        }
    }
    if input.ratio(7, 8)? {
        let start = ip_start(&frame);
        mend(&mut frame[start..]);
    }
    Ok(frame)
}
