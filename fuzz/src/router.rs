//! A standalone router, fed any frames at any time.

use std::net::IpAddr;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use xorfabric_control::RouterFile;
use xorfabric_dataplane::RouterHarness;
use xorfabric_proto::Time;
use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::wire::ethernet::{self, Header};
use xorfabric_proto::wire::ip::Packet;

use crate::samples::{FRAMES, forge, host_frames, ip_start};

/// Settings that each make a router file when [`ROUTES`] follows them.
pub(crate) const SETTINGS: [&str; 3] = [
    "",
    "flow_control = { kind = 'pfc', xoff = '3kB', watchdog = '100ms' }\necn.marking = true\nneighbor_timeout = '2s'",
    "flow_control = { buffer = '8kB', classes = [0, 3] }\ntelemetry.max_hops = 1",
];
pub(crate) const ROUTES: &str = "
port = [
  { interface = 'a', address = ['198.18.0.1/24', '2001:2::1/64'], int = ['source', 'sink'] },
  { interface = 'b', address = ['198.18.1.1/24', '2001:2:0:1::1/64'], int = 'transit', rate = '10M', priority_tag = true },
  { interface = 'c', address = '198.18.2.1/31' },
]
route = [{ to = '198.19.0.0/16', via = ['198.18.1.2', '198.18.1.3'] }, { to = '10.0.0.0/8', via = '198.18.2.0' }]
neighbor = [{ address = '198.18.1.2', mac = '06:06:06:06:06:06' }, { address = '198.18.2.0', mac = '06:06:06:06:06:07' }]";
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const MTUS: [usize; 3] = [1500, 1400, 68];

static TABLES: LazyLock<[IpTable; 3]> = LazyLock::new(|| {
    let table = |keys| {
        toml::from_str::<RouterFile>(&format!("{keys}{ROUTES}"))
            .unwrap()
            .table(&MTUS.map(|mtu| (MAC, mtu)))
    };
    SETTINGS.map(|keys| table(keys).unwrap())
});

static SAMPLES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let addresses = [
        ["198.18.0.2", "198.19.0.1", "198.18.0.1"],
        ["198.18.0.2", "198.18.1.3", "198.18.1.1"],
        ["198.18.1.2", "10.0.0.1", "198.18.1.1"],
        ["2001:2::2", "2001:2:0:1::2", "2001:2:0:1::1"],
        ["2001:2:0:1::2", "2001:2::2", "2001:2::1"],
    ];
    let of_hosts = addresses.map(|all| all.map(|address| address.parse::<IpAddr>().unwrap()));
    let mut frames =
        of_hosts.map(|[own, other, router]| host_frames(MAC, own, [other, router])).concat();
    // A fabric's frames add INT and pauses.
    let to_us = |frame: &Vec<u8>| {
        if ethernet::is_group([frame[0]; 6]) { frame.clone() } else { [&MAC, &frame[6..]].concat() }
    };
    frames.extend(FRAMES[0].iter().map(to_us));
    frames
});

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    crate::any_choices(3, 200)
}

pub(crate) fn play(input: &[u8]) {
    let input = &mut Unstructured::new(input);
    let mut harness = RouterHarness::new(input.choose(&*TABLES).unwrap()).unwrap();
    while !input.is_empty() && step(&mut harness, input).is_ok() {}
    (0..MTUS.len()).for_each(|port| harness.set_stalled(port, false));
    // This time outlasts any pause, and the address resolution of any neighbour.
    harness.run_for(Time::millis(10_000), assert_sound);
    assert_eq!(harness.frames_in_use(), 0);
    std::hint::black_box(harness.stats());
}

fn step(harness: &mut RouterHarness, input: &mut Unstructured) -> Result<()> {
    let port = input.choose_index(MTUS.len())?;
    match input.int_in_range(0..=15)? {
        0 => harness.set_stalled(port, input.arbitrary()?),
        1..4 => harness.run_for(Time::micros(1 << input.int_in_range(0..=21)?), assert_sound),
        _ => {
            let frame = forge(input, &SAMPLES)?;
            harness.send(port, std::iter::repeat_n(&frame[..], *input.choose(&[1, 1, 2, 9])?));
        }
    }
    Ok(())
}

fn assert_sound(_: Time, port: usize, frame: &[u8]) {
    if let ethernet::IPV4 | ethernet::IPV6 = Header::parse(frame).unwrap().ether_type {
        let packet = Packet::parse(&frame[ip_start(frame)..]).unwrap();
        assert!(packet.total_len() <= MTUS[port] && packet.ttl() > 0);
    }
}
