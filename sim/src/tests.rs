//! Whole fabrics in virtual time, fed with packets and frames that no traffic generator makes.

use xorfabric_dataplane::DropReason;
use xorfabric_dataplane::ENGINE_LAG;
use xorfabric_proto::Rate;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::wire::ip::Packet;

use super::*;
use crate::testing::{congest, packet, tables};

const LATER: Time = Time::millis(100_000);

fn simulation(tables: &Tables) -> Simulation {
    let label = |bytes: &[u8]| {
        Packet::parse(bytes).filter(|packet| packet.protocol() == ip::UDP).map(|_| 0)
    };
    let run = RunSpec { duration: Time::NEVER, labels: 1, ..RunSpec::default() };
    Simulation::new(tables, &Mechanisms::default(), label, &run).unwrap()
}

fn send(fabric: &mut Simulation, from: usize, packet: &[u8]) {
    fabric.send(HostId::new(from), packet.len(), |bytes| bytes.copy_from_slice(packet));
}

fn drain(fabric: &mut Simulation) -> Vec<(Time, Vec<u8>)> {
    let mut received = Vec::new();
    fabric.run_until(LATER, |at, _, frame| received.push((at, frame[UNTAGGED_LEN..].to_vec())));
    assert!(fabric.is_empty());
    received
}

/// Returns `packet` with one byte of its header changed, and its checksum corrected.
fn with_header_byte(mut packet: Vec<u8>, at: usize, byte: u8) -> Vec<u8> {
    packet[at] = byte;
    let checksum =
        pnet_packet::ipv4::checksum(&pnet_packet::ipv4::Ipv4Packet::new(&packet).unwrap());
    packet[10..12].copy_from_slice(&checksum.to_be_bytes());
    packet
}

#[test]
fn a_packet_takes_the_time_of_its_links_and_changes_only_in_its_ttl() {
    let mut fabric = simulation(&tables(|_| {}));
    let mut sent = packet(0, 4, 1, 1500);
    send(&mut fabric, 0, &sent);
    (0..3).for_each(|_| ip::decrement_ttl(&mut sent));
    // Tag and framing add 42 bytes and INT 24, and each router 16 more. A byte takes 80 ns.
    let on_wire: u64 = (0..4).map(|routers| (1500 + 42 + 24 + 16 * routers) * 80 + 10_000).sum();
    let received = drain(&mut fabric);
    assert!((on_wire..=on_wire + 4).contains(&received[0].0.as_nanos()), "{:?}", received[0].0);
    assert_eq!(
        (received.len(), &received[0].1, fabric.snapshot().fabric.packet_hops),
        (1, &sent, 3)
    );
}

#[test]
fn fragments_and_options_cross_with_int_on() {
    let mut fabric = simulation(&tables(|_| {}));
    let more_fragments = with_header_byte(packet(0, 4, 1, 1500), 6, 0x20);
    let with_options = with_header_byte(packet(0, 4, 2, 1500), 0, 0x4f);
    let sent = [more_fragments, with_options];
    sent.iter().for_each(|packet| send(&mut fabric, 0, packet));
    let received: Vec<_> = drain(&mut fabric).into_iter().map(|(_, packet)| packet).collect();
    assert_eq!(received, sent.map(|packet| with_header_byte(packet, 8, 61)));
}

#[test]
fn each_bad_packet_is_dropped_for_its_own_reason() {
    let good = packet(0, 4, 1, 100);
    let mut bad_checksum = good.clone();
    bad_checksum[4] ^= 1;
    for (bad, reason) in [
        (with_header_byte(good.clone(), 8, 3), DropReason::Ttl),
        (with_header_byte(good.clone(), 16, 10), DropReason::NoRoute),
        (packet(0, 9, 1, 100), DropReason::NoRoute),
        (with_header_byte(good.clone(), 12, 127), DropReason::Martian),
        // This byte makes the packet's source a router.
        (with_header_byte(good.clone(), 13, 19), DropReason::Martian),
        (packet(0, 4, 1, 1501), DropReason::Mtu),
        (packet(0, 4, 1, 9000), DropReason::Mtu),
        (good[..99].to_vec(), DropReason::Malformed),
        (bad_checksum, DropReason::Malformed),
    ] {
        let mut fabric = simulation(&tables(|_| {}));
        send(&mut fabric, 0, &bad);
        // An error quotes the packet as its host sent it, without INT.
        let errors = drain(&mut fabric);
        assert_eq!(
            errors.len(),
            usize::from(matches!(reason, DropReason::Ttl | DropReason::NoRoute))
        );
        assert!(errors.iter().all(|(_, error)| error.len() == 128 && error.ends_with(&bad[12..])));
        let drops = fabric.snapshot().fabric.counters.drops;
        assert_eq!((drops[reason], drops.total()), (1, 1), "{reason:?}");
    }
}

#[test]
fn a_narrow_link_cuts_a_packet_or_reports_it_as_its_host_sent_it() {
    let link = toml::from_str("ends = ['r1', 'r4']\nmtu = 1300").unwrap();
    let mut fabric = simulation(&tables(|settings| settings.topology.link = vec![link]));
    let (fits, long) = (packet(0, 4, 1, 1300), packet(0, 4, 2, 1301));
    [&fits, &long, &with_header_byte(long.clone(), 6, 0)]
        .iter()
        .for_each(|p| send(&mut fabric, 0, p));
    let mut received: Vec<_> = drain(&mut fabric).into_iter().map(|(_, packet)| packet).collect();
    received.sort_by_key(Vec::len);
    assert_eq!(received.iter().map(Vec::len).collect::<Vec<_>>(), [21, 576, 1300, 1300]);
    let error = &received[1][20..];
    assert_eq!(
        (&error[..2], &error[6..8], &error[20..]),
        (&[3, 4][..], &[5, 20][..], &long[12..548])
    );
    let counters = fabric.snapshot().fabric.counters;
    assert_eq!((counters.fragmented_packets, counters.drops[DropReason::Mtu]), (1, 1));
}

#[test]
fn bursts_on_links_that_are_not_paced_keep_their_order_and_fit_the_headroom() {
    for (xoff, delay) in [("6kB", "0s"), ("256kB", "0s"), ("256kB", "1us")] {
        let mut fabric = simulation(&tables(|settings| {
            (settings.coding.drain, settings.flow_control.xoff) = (Drain::Off, xoff.parse().ok());
            (settings.topology.rate, settings.topology.delay) =
                (Rate::UNLIMITED, delay.parse().unwrap());
            settings.topology.link =
                vec![toml::from_str("ends = ['r4', 'h4']\nrate = '1G'").unwrap()];
            settings.adapter.buffer = "20MB".parse().unwrap();
        }));
        for number in 0..6000 {
            [0, 1, 2]
                .into_iter()
                .for_each(|from| send(&mut fabric, from, &packet(from, 4, number, 1500)));
        }
        let mut next = [0u16; 3];
        for (_, packet) in drain(&mut fabric) {
            let next = &mut next[usize::from(packet[15]) - 1];
            assert_eq!(packet[20..22], next.to_be_bytes());
            *next += 1;
        }
        assert!(
            next == [6000; 3] && fabric.snapshot().fabric.counters.pause_frames > 0,
            "{next:?}"
        );
    }
}

#[test]
fn errors_are_limited_in_rate() {
    let mut fabric = simulation(&tables(|settings| settings.live = Some(ENGINE_LAG)));
    let mut errors = 0;
    for number in 0..10_000 {
        fabric.run_until(Time::micros(20) * number, |_, _, _| errors += 1);
        send(&mut fabric, 0, &packet(0, 9, 1, 100));
    }
    // A burst of 50, and then one in each of the 200 ms.
    assert!((249..=250).contains(&(errors + drain(&mut fabric).len())), "{errors}");
}

#[test]
fn a_flood_between_hosts_and_routers_pauses_nothing() {
    let mut fabric =
        simulation(&tables(|settings| settings.topology.host_rate = "1G".parse().ok()));
    let to_router = with_header_byte(packet(0, 4, 1, 1500), 17, 19);
    let mut errors = 0;
    for step in 0..1000 {
        fabric.run_until(Time::micros(15) * step, |_, _, _| errors += 1);
        send(&mut fabric, 0, &to_router);
    }
    errors += drain(&mut fabric).len() as u64;
    let counters = fabric.snapshot().fabric.counters;
    assert!(counters.pause_frames == 0 && counters.icmp_packets > 50, "{counters:?}");
    assert!(counters.drops[DropReason::BufferFull] > 0, "{counters:?}");
    assert_eq!(counters.drops.total() + errors, 1000 + counters.icmp_packets);
}

#[test]
fn the_accounting_finds_every_packet_at_every_moment_also_inside_an_xor() {
    for drain in [Drain::Xor, Drain::Segment] {
        [false, true].into_iter().for_each(|protect| take_accounting(drain, protect));
    }
}

fn take_accounting(drain: Drain, protect: bool) {
    let fast_hosts = tables(|settings| {
        (settings.coding.drain, settings.coding.group) = (drain, Some(4));
        (settings.topology.host_rate, settings.coding.protect) = ("200M".parse().ok(), protect)
    });
    let mut fabric = simulation(&fast_hosts);
    congest(|from, packet| send(&mut fabric, from, packet));
    let mut delivered = 0;
    for step in 0..400 {
        fabric.run_until(Time::micros(97) * step, |_, _, _| delivered += 1);
        assert_eq!(fabric.accounting().in_flight[0] + delivered, 400, "step {step}");
    }
    assert!(fabric.is_empty());
    let coded = fabric.snapshot().fabric.counters.coded_packets;
    assert!(coded > 20, "{coded}");
}

#[test]
fn running_ahead_on_any_number_of_threads_changes_no_frame_and_no_count() {
    for drain in [Drain::Off, Drain::Segment] {
        let tables = tables(|settings| {
            settings.coding.drain = drain;
            settings.topology.delay = Time::micros(300);
            settings.flow_control.xoff = "20kB".parse().ok();
        });
        let outcome = |threads, lead| {
            let run = RunSpec { duration: Time::NEVER, ..RunSpec::default() };
            let mut fabric =
                Simulation::on_threads(&tables, &Mechanisms::default(), |_| None, &run, threads)
                    .unwrap();
            fabric.run_ahead_until(lead);
            congest(|from, packet| send(&mut fabric, from, packet));
            let received = self::drain(&mut fabric);
            assert_eq!(received.len(), 400);
            (received, format!("{:?}", fabric.snapshot()))
        };
        let event_by_event = outcome(1, Time::ZERO);
        for (threads, lead) in [(1, LATER), (2, LATER), (9, LATER), (3, Time::ZERO)] {
            assert!(outcome(threads, lead) == event_by_event, "{threads} threads, to {lead}");
        }
    }
}

#[test]
fn the_hot_path_allocates_nothing_and_gives_every_frame_back() {
    const WARM_UP: u64 = 300;
    // Class 0 pauses, class 1 is dropped at a full buffer, and both are coded.
    let mut fabric = simulation(&tables(|settings| {
        (settings.flow_control.classes, settings.flow_control.lossless) =
            (Some(vec![0, 1]), Some(vec![0]));
        (settings.flow_control.buffer, settings.flow_control.xoff) =
            ("30kB".parse().ok(), "20kB".parse().ok());
    }));
    let mut packets = Vec::new();
    congest(|from, packet| {
        packets.extend([
            (from, packet.to_vec()),
            (from, with_header_byte(packet.to_vec(), 1, 1 << 5)),
        ]);
    });
    packets.push((0, with_header_byte(packet(0, 4, 1, 100), 8, 1)));
    let mut burst = |number: u64| {
        packets.iter().for_each(|(from, packet)| send(&mut fabric, *from, packet));
        fabric.run_until(Time::millis(1000) * (number + 1), |_, _, _| {});
        assert!(fabric.is_empty());
    };
    // Histograms grow when they meet a new high, as they do at first. Sized for any value from the
    // start, they would more than double the memory of a large simulation.
    (0..WARM_UP).for_each(&mut burst);
    let allocations = allocation_counter::measure(|| (WARM_UP..WARM_UP + 300).for_each(&mut burst));
    assert_eq!(allocations.count_total, 0, "{allocations:?}");

    let counters = fabric.snapshot().fabric.counters;
    let paths = [
        counters.pause_frames,
        counters.coded_packets,
        counters.icmp_packets,
        counters.drops[DropReason::BufferFull],
    ];
    assert!(paths.iter().all(|&count| count >= 300), "{counters:?}");
}
