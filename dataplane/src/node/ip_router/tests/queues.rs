//! Pacing, PFC and INT.

use proptest::prelude::*;
use xorfabric_proto::table::Int;
use xorfabric_proto::wire::int::Stack;
use xorfabric_proto::wire::ip;

use super::*;
use crate::testing::seeded;

const PFC: &str = "flow_control = { kind = 'pfc', lossless = [3], xoff = '20kB', buffer = '30kB' }";

pub(super) fn pause(class: usize, quanta: u16) -> Vec<u8> {
    let mut frame =
        [&[1, 0x80, 0xc2, 0, 0, 1][..], &HOSTS[1], &[0x88, 8, 1, 1, 0, 1 << class]].concat();
    frame.resize(60, 0);
    frame[18 + 2 * class..][..2].copy_from_slice(&quanta.to_be_bytes());
    frame
}

fn of_class(class: u8, len: usize) -> Vec<u8> {
    changed(udp(V4[0], V4[2], len), |packet| packet[1] = class << 5)
}

#[test]
fn a_pause_stops_its_class_alone_for_its_quanta_at_the_rate_of_the_port() {
    let mut harness = router(PFC, ["", "rate = '1Gbit'\npriority_tag = true"]);
    harness.send(1, [&pause(3, 1000)[..], &pause(0, 1000)]);
    harness.send(0, [&of_class(3, 83)[..], &of_class(0, 83), &of_class(5, 83)]);
    let mut seen = Vec::new();
    harness.run_for(SOON, |at, _, frame| seen.push((frame[14] >> 5, at.as_nanos())));
    // A quantum is 512 bit times. With its tag and framing, each frame takes 1000 bit times.
    seen.sort();
    assert_eq!([seen[0].1 + seen[2].1, seen[1].1], [3000, 513_000]);
    assert_eq!(seen.iter().map(|seen| seen.0).collect::<Vec<_>>(), [0, 3, 5]);
    assert_eq!(harness.stats().ports[1].paused_ns, 512_000);
}

#[test]
fn a_pause_of_the_whole_link_stops_lossy_classes_too() {
    let mut harness = router(PFC, ["", "rate = '1Gbit'"]);
    let mut whole = pause(0, 0);
    whole[14..18].copy_from_slice(&[0, 1, 0x03, 0xe8]);
    harness.send(1, [&whole[..]]);
    harness.send(0, [&of_class(3, 83)[..], &of_class(0, 83)]);
    assert_eq!([512, 3].map(|micros| output(&mut harness, Time::micros(micros)).len()), [0, 2]);
    assert_eq!(harness.stats().ports[1].paused_ns, 512_000);
}

#[test]
fn a_port_that_trusts_tags_takes_the_class_from_there() {
    let plain = of_class(1, 83);
    let tagged = [&plain[..12], &[0x81, 0, 3 << 5, 0], &plain[12..]].concat();
    for (trust, classes) in [("", [1, 1]), ("trust = 'pcp'", [3, 1])] {
        let mut harness = router(PFC, [trust, "priority_tag = true"]);
        assert_eq!(
            [&tagged, &plain].map(|frame| exchange(&mut harness, 0, frame)[0].1[14] >> 5),
            classes
        );
    }
}

#[test]
fn a_fast_port_keeps_its_rate_in_bursts_of_frames_of_any_size() {
    let mut harness = router("", ["", "rate = '100Gbit'"]);
    // With padding and framing these take 84 and 1166 bytes, which is 100 ns together.
    harness.send(0, [&of_class(0, 28)[..], &of_class(0, 1128)].repeat(200));
    let mut times = Vec::new();
    harness.run_for(SOON, |at, _, _| times.push(at.as_nanos()));
    assert_eq!((times.len(), times[399]), (400, 20_000));
    assert!(times[0] <= 8000 && times[0] == times[1]);
}

#[test]
fn without_a_rate_a_pause_outlasts_a_late_refresh() {
    let mut harness = router(PFC, [""; 2]);
    harness.send(1, [&pause(3, u16::MAX)[..]]);
    harness.send(0, [&of_class(3, 83)[..]]);
    assert_eq!([335, 1].map(|millis| output(&mut harness, Time::millis(millis)).len()), [0, 1]);
}

#[test]
fn a_full_lossless_class_pauses_its_sender_and_a_lossy_one_is_dropped() {
    let mut harness = router(PFC, [""; 2]);
    harness.set_stalled(1, true);
    harness.send(0, [&of_class(3, 982)[..], &of_class(0, 982)].repeat(100));
    let sent_to_host =
        |quanta| (0, [&pause(3, quanta)[..6], &PORTS[0], &pause(3, quanta)[12..]].concat());
    assert_eq!(output(&mut harness, Time::micros(100)), [sent_to_host(u16::MAX)]);
    assert_eq!(drops(&harness), [("buffer_full", 70)]);
    harness.set_stalled(1, false);
    let sent = output(&mut harness, SOON);
    assert!(sent.len() == 131 && sent.contains(&sent_to_host(0)));
}

#[test]
fn int_goes_from_source_to_sink_and_the_host_gets_what_was_sent() {
    let hop = |id, roles, frame: &[u8]| {
        let top = format!("telemetry.node_id = {id}");
        let mut harness = router(&top, roles);
        (
            exchange(&mut harness, 0, &[&PORTS[0], &frame[6..]].concat()).remove(0).1,
            harness.stats().int,
        )
    };
    let nodes = |frame: &[u8]| {
        let stack = Stack::parse(&ip(frame), Int { udp_port: 9555, ..Default::default() });
        stack.iter().flat_map(Stack::hops).map(|hop| hop.node).collect::<Vec<_>>()
    };
    for [from, _, to] in [V4, V6] {
        let frame = udp(from, to, 200);
        let first = hop(1, ["int = 'source'", ""], &frame).0;
        let second = hop(2, ["", "int = 'transit'"], &first).0;
        let blind = hop(3, [""; 2], &second).0;
        let (last, collected) = hop(4, ["", "int = ['source', 'sink']"], &blind);
        assert_eq!(
            [&first, &second, &blind].map(|frame| nodes(frame)),
            [&[1][..], &[2, 1], &[2, 1]]
        );
        assert_eq!(last, forwarded(&with_ttl(frame, 61), HOSTS[1]).1);
        assert_eq!(collected.iter().map(|hop| hop.node_id).collect::<Vec<_>>(), [1, 2, 4]);

        // A sink collects from a packet that fits its port only without INT.
        let carried = exchange(
            &mut router("", ["", "int = 'source'"]),
            1,
            &[&PORTS[1], &udp(to, from, 1400)[6..]].concat(),
        );
        let mut harness = router(
            "route = [{ to = '198.18.0.2', via = '198.18.1.2' }, { to = '2001:2::2', via = '2001:2:1::2' }]",
            ["", "int = 'sink'"],
        );
        for start in [&[][..], &[0x81, 0, 0, 0]] {
            let frame = [&PORTS[0], &carried[0].1[6..12], start, &carried[0].1[12..]].concat();
            assert_eq!(
                (frame.len(), exchange(&mut harness, 0, &frame)[0].1.len()),
                (1454 + start.len(), 1414)
            );
        }
        assert_eq!(
            harness.stats().int.iter().map(|hop| hop.stats.queue_bytes.samples).collect::<Vec<_>>(),
            [2, 2]
        );

        // INT never makes a packet too big.
        let full = udp(from, to, 1400);
        assert_eq!(hop(1, ["int = 'source'", ""], &full).0, forwarded(&full, HOSTS[1]).1);
    }
}

#[test]
fn the_hot_path_allocates_nothing_and_gives_every_frame_back() {
    const RING: usize = 2048;
    let mut harness = router(PFC, ["int = 'source'", "int = 'sink'"]);
    let (held, unknown) = (pause(3, 100), udp(V4[0], "198.18.1.7", 100));
    let (expired, long) = (with_ttl(of_class(0, 100), 1), udp(V4[0], V4[2], 1500));
    let frames =
        [of_class(3, 500), of_class(0, 500), udp(V6[0], V6[2], 100), expired, long, unknown];
    let mut forwarded = 0;
    let mut ringful = |_| {
        harness.send(1, [&held[..]]);
        harness.send(0, frames.iter().map(Vec::as_slice).cycle().take(RING));
        harness.run_for(Time::millis(4000), |_, port, _| forwarded += port);
        assert_eq!(harness.frames_in_use(), 0);
    };
    // The first round gives the histograms their size.
    ringful(0);
    assert_eq!(allocation_counter::measure(|| (0..100).for_each(&mut ringful)).count_total, 0);

    let counters = harness.stats().counters;
    let paths = [counters.pause_frames, counters.icmp_packets, counters.fragmented_packets];
    assert!(forwarded > 100 * RING / 6 && paths.iter().all(|&count| count > 100), "{counters:?}");
    assert!(drops(&harness).iter().map(|drop| drop.0).eq(["buffer_full", "no_neighbor", "ttl"]));
}

proptest! {
    #![proptest_config(seeded(32))]

    /// Compares with tagged frames sent one at a time, which take the slow path and join no run.
    #[test]
    fn the_fast_path_and_runs_do_just_what_the_slow_path_does(
        bursts in prop::collection::vec((0..6usize, 1..30usize, 60..1500usize), 40),
        is_paced: bool,
    ) {
        let frames = bursts.into_iter().flat_map(|(kind, count, len)| {
            let frame = match kind {
                0 | 1 => of_class(3, len),
                2 => of_class(0, len),
                3 => udp(V6[0], V6[2], len),
                4 => udp(V4[2], V4[0], len),
                _ => udp(V4[0], &format!("10.0.0.{}", len % 7), len),
            };
            vec![frame; count]
        });
        let frames: Vec<_> = frames.collect();
        let top = format!("{PFC}\nring = 128\nroute = [{{ to = 'default', via = ['198.18.0.2', '198.18.1.2'] }}]");
        let ports = ["int = 'source'", if is_paced { "rate = '1Gbit'" } else { "" }];
        let [mut fast, mut slow] = [(); 2].map(|()| router(&top, ports));
        fast.send(0, frames.iter().map(Vec::as_slice));
        for frame in &frames {
            slow.send(0, [&[&frame[..12], &[0x81, 0, 0, 0], &frame[12..]].concat()[..]]);
        }
        prop_assert!(output(&mut fast, SOON * 10) == output(&mut slow, SOON * 10));
        prop_assert_eq!(fast.stats(), slow.stats());
        prop_assert!(fast.stats().counters.pause_frames > 0 && !drops(&fast).is_empty());
    }
}

#[test]
fn only_packets_that_take_part_in_ecn_are_marked_and_no_mark_is_cleared() {
    for ([from, _, to], threshold) in [(V4, "0"), (V6, "0"), (V4, "'1MB'")] {
        let ecn = format!("ecn = {{ marking = true, min = {threshold}, max = {threshold} }}");
        let mut harness = router(&ecn, ["", "rate = '10M'"]);
        // The last packet leaves an empty queue behind it.
        for ecn in [0, 1, 2, 3, 1] {
            let mut frame = udp(from, to, 100);
            ip::set_ecn(&mut frame[14..], ecn);
            harness.send(0, [&frame[..]]);
        }
        let sent = output(&mut harness, SOON);
        let marks: Vec<_> = sent.iter().map(|(_, frame)| ip::ecn(&frame[14..])).collect();
        assert_eq!(marks, if threshold == "0" { [0, 3, 3, 3, 1] } else { [0, 1, 2, 3, 1] });
        assert!(sent.iter().all(|(_, frame)| *frame == changed(frame.clone(), |_| {})));
    }
}
