//! RFC 1812 and RFC 4443, one packet at a time.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

#[test]
fn a_packet_changes_only_in_its_macs_and_ttl_and_loses_its_padding_and_tag() {
    for [from, _, to] in [V4, V6] {
        let (mut harness, frame) = (router("", [""; 2]), udp(from, to, 48));
        let padded = [&frame[..], &[0xee; 9]].concat();
        let tagged = [&frame[..12], &[0x81, 0, 0x60, 0], &frame[12..]].concat();
        for sent in [&frame, &padded, &tagged] {
            assert_eq!(exchange(&mut harness, 0, sent), [forwarded(&frame, HOSTS[1])]);
        }
    }
}

#[test]
fn the_longest_prefix_wins() {
    let routes = "route = [{ to = 'default', via = '198.18.0.2' }, { to = '::/0', via = '2001:2::2' },\
        { to = '10.0.0.0/8', via = '198.18.1.2' }, { to = '10.1.2.3', via = '198.18.0.2' },\
        { to = '198.18.0.128/25', via = '198.18.1.2' }, { to = '2001:2:5::/48', via = '2001:2:1::2' }]";
    let mut harness = router(routes, [""; 2]);
    for (to, port) in [("11.0.0.1", 0), ("10.1.2.2", 1), ("10.1.2.3", 0), ("198.18.0.200", 1)] {
        assert_eq!(exchange(&mut harness, 0, &udp(V4[0], to, 60))[0].1[..6], HOSTS[port], "{to}");
    }
    for (to, port) in [("2001:2:5:ffff::1", 1), ("2001:2:6::1", 0)] {
        assert_eq!(exchange(&mut harness, 0, &udp(V6[0], to, 60))[0].1[..6], HOSTS[port], "{to}");
    }
}

#[test]
fn flows_spread_evenly_over_equal_paths_and_each_keeps_its_own() {
    let choices = |node_id: u32, len| {
        let top = format!(
            "telemetry.node_id = {node_id}\n\
             route = [{{ to = '10.0.0.0/8', via = '198.18.0.2' }}, {{ to = '10.0.0.0/8', via = '198.18.1.2' }}]"
        );
        let mut harness = router(&top, [""; 2]);
        let flow = |port: u16| {
            let frame = udp(V4[0], "10.0.0.1", len);
            exchange(
                &mut harness,
                0,
                &changed(frame, |p| p[20..22].copy_from_slice(&port.to_be_bytes())),
            )[0]
            .0
        };
        (0..1000).map(flow).collect::<Vec<_>>()
    };
    let (ours, another_routers) = (choices(1, 60), choices(2, 60));
    assert!((450..550).contains(&ours.iter().sum::<usize>()));
    assert_eq!(ours, choices(1, 900));
    let alike = ours.iter().zip(another_routers).filter(|(a, b)| *a == b).count();
    assert!((450..550).contains(&alike), "{alike}");
}

#[test]
fn each_problem_has_its_reason_and_its_error() {
    let [v4, v6] = [V4, V6].map(|[from, _, to]| move |len| udp(from, to, len));
    let option = |bytes: [u8; 4]| {
        changed(v4(100), |packet| {
            packet[0] = 0x46;
            packet[20..24].copy_from_slice(&bytes);
        })
    };
    for (frame, reason, source, error) in [
        (with_ttl(v4(100), 1), "ttl", V4[1], [11, 0, 0, 0, 0, 0]),
        (with_ttl(v4(100), 0), "ttl", V4[1], [11, 0, 0, 0, 0, 0]),
        (with_ttl(v6(1500), 1), "ttl", V6[1], [3, 0, 0, 0, 0, 0]),
        (udp(V4[0], "10.0.0.1", 100), "no_route", V4[1], [3, 0, 0, 0, 0, 0]),
        (udp(V6[0], "2001:2:9::1", 100), "no_route", V6[1], [1, 0, 0, 0, 0, 0]),
        (changed(v4(1401), |packet| packet[6] = 0x40), "mtu", V4[1], [3, 4, 0, 0, 5, 120]),
        (v6(1401), "mtu", V6[1], [2, 0, 0, 0, 5, 120]),
        (udp(V4[0], "198.18.1.1", 100), "unsupported", "198.18.1.1", [3, 3, 0, 0, 0, 0]),
        (udp(V6[0], V6[1], 100), "unsupported", V6[1], [1, 4, 0, 0, 0, 0]),
        (packet(V4[0], V4[1], 6, 100), "unsupported", V4[1], [3, 2, 0, 0, 0, 0]),
        (option([7, 9, 4, 0]), "malformed", V4[1], [12, 0, 21, 0, 0, 0]),
    ] {
        let mut harness = router("", [""; 2]);
        let [sent] = &exchange(&mut harness, 0, &frame)[..] else { panic!("no single {error:?}") };
        assert_eq!(
            (icmp_to_host(sent), drops(&harness)),
            ((source.into(), error), vec![(reason, 1)])
        );
        assert!(frame[14..].starts_with(&ip(&sent.1).payload()[8..]));
        assert_eq!(harness.frames_in_use(), 0);
    }
}

#[test]
fn what_may_draw_no_error_is_only_counted() {
    let good = udp(V4[0], V4[2], 100);
    let with_byte = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    let source_route = |packet: &mut [u8]| (packet[0], packet[20], packet[21]) = (0x46, 131, 4);
    for (frame, reason) in [
        (with_ttl(message(V4[0], V4[2], 11), 1), "ttl"),
        (with_ttl(message(V6[0], V6[2], 1), 1), "ttl"),
        (with_ttl(changed(good.clone(), |packet| packet[7] = 1), 1), "ttl"),
        (with_byte(18, 9), "malformed"),
        (good[..113].to_vec(), "malformed"),
        (good[..14].to_vec(), "malformed"),
        (changed(good.clone(), |packet| packet[0] = 0x44), "malformed"),
        (changed(good.clone(), |packet| packet[0] = 0x55), "malformed"),
        (changed(good.clone(), |packet| packet[3] = 19), "malformed"),
        ([&good[..14], &udp(V6[0], V6[2], 100)[14..]].concat(), "malformed"),
        (udp("127.0.0.1", V4[2], 100), "martian"),
        (udp("224.0.0.1", V4[2], 100), "martian"),
        (udp("0.0.0.0", V4[1], 100), "martian"),
        (udp("169.254.0.1", V4[2], 100), "martian"),
        (udp("::", V6[2], 100), "martian"),
        (udp("198.18.0.255", V4[2], 100), "martian"),
        (udp("198.18.1.0", V4[1], 100), "martian"),
        (
            changed(udp(V4[0], V4[1], 100), |packet| {
                (packet[0], packet[20], packet[21], packet[22]) = (0x47, 131, 8, 4)
            }),
            "unsupported",
        ),
        (udp(V4[0], "127.0.0.1", 100), "martian"),
        (udp(V4[0], "198.18.1.255", 100), "martian"),
        (udp(V4[0], "255.255.255.255", 100), "martian"),
        (udp(V6[0], "fe80::9", 100), "martian"),
        ([&[0xff; 6], &good[6..]].concat(), "martian"),
        (udp(V4[0], "224.0.0.9", 100), "unsupported"),
        (udp(V6[0], "ff05::2", 100), "unsupported"),
        (message(V4[0], V4[1], 0), "unsupported"),
        (changed(good.clone(), source_route), "unsupported"),
        ([&good[..12], &[0x81, 0, 0, 5], &good[12..]].concat(), "unsupported"),
        (with_byte(12, 0x88), "unsupported"),
        (with_byte(5, 0x77), "other_host"),
    ] {
        let mut harness =
            router("route = [{ to = 'default', via = ['198.18.1.2', '2001:2:1::2'] }]", [""; 2]);
        let sent = exchange(&mut harness, 0, &frame);
        assert_eq!(
            (sent, drops(&harness), harness.frames_in_use()),
            (vec![], vec![(reason, 1)], 0),
            "{frame:x?}"
        );
    }
}

#[test]
fn every_address_answers_ping_whatever_its_ttl() {
    let mut harness = router("", [""; 2]);
    for (from, to, kinds) in [
        (V4[0], V4[1], [8, 0]),
        (V4[0], "198.18.1.1", [8, 0]),
        (V6[0], "2001:2:1::1", [128, 129]),
        (V6[0], "fe80::ff:fe00:a", [128, 129]),
    ] {
        let request = with_ttl(message(from, to, kinds[0]), 1);
        let reply = exchange(&mut harness, 0, &request).remove(0);
        assert_eq!((icmp_to_host(&reply).0, icmp_to_host(&reply).1[0]), (to.into(), kinds[1]));
        assert_eq!(
            (ip(&reply.1).ttl(), &ip(&reply.1).payload()[4..]),
            (64, &ip(&request).payload()[4..])
        );
    }
    assert_eq!((harness.stats().ports[0].taken, drops(&harness)), (4, vec![]));
}

#[test]
fn a_packet_without_df_is_cut_to_fit() {
    let (mut harness, frame) = (router("", [""; 2]), udp(V4[0], V4[2], 1500));
    let sent = exchange(&mut harness, 0, &frame);
    let shape = |(_, frame): &(_, Vec<u8>)| {
        let theirs = Ipv4Packet::new(&frame[14..]).unwrap();
        (
            theirs.get_total_length(),
            theirs.get_flags(),
            theirs.get_fragment_offset(),
            theirs.get_ttl(),
        )
    };
    assert_eq!(sent.iter().map(shape).collect::<Vec<_>>(), [(1396, 1, 0, 63), (124, 0, 172, 63)]);
    assert!(sent.iter().flat_map(|(_, frame)| ip(frame).payload()).eq(ip(&frame).payload()));
    assert_eq!(exchange(&mut harness, 0, &udp(V4[0], V4[2], 1400)).len(), 1);
    assert_eq!((harness.stats().counters.fragmented_packets, drops(&harness)), (1, vec![]));
}

#[test]
fn a_recorded_route_gets_the_address_of_the_way_out() {
    let with = |option: [u8; 8]| {
        changed(udp(V4[0], V4[2], 100), |packet| {
            packet[0] = 0x47;
            packet[20..28].copy_from_slice(&option);
        })
    };
    let sent = exchange(&mut router("", [""; 2]), 0, &with([7, 7, 4, 0, 0, 0, 0, 0]));
    assert_eq!(sent, [forwarded(&with([7, 7, 8, 198, 18, 1, 1, 0]), HOSTS[1])]);
}

#[test]
fn a_flood_of_errors_is_limited_and_does_not_hold_back_too_big() {
    let (mut harness, mut errors) = (router("", [""; 2]), 0);
    for _ in 0..1000 {
        harness.send(0, [&with_ttl(udp(V4[0], V4[2], 100), 1)[..]; 10]);
        errors += output(&mut harness, Time::micros(100)).len();
    }
    // Expect a burst of 50 errors, and then one per millisecond for the rest of the 100 ms.
    assert_eq!((errors, drops(&harness)), (149, vec![("ttl", 10_000)]));
    harness.send(0, [&with_ttl(udp(V4[0], V4[2], 100), 1)[..], &udp(V6[0], V6[2], 1500)]);
    assert!(output(&mut harness, SOON).iter().any(|error| icmp_to_host(error).1[0] == 2));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn damaged_frames_are_all_accounted_for(
        harms in prop::collection::vec((0..8usize, 0..70usize, any::<u8>(), any::<bool>(), 0..3000usize), 200),
    ) {
        let mut harness = router("flow_control.kind = 'pfc'", ["int = 'transit'", "int = 'sink'"]);
        let carried = exchange(&mut router("", ["int = 'source'", ""]), 0, &udp(V4[0], V4[2], 1300));
        let frames = [
            udp(V4[0], V4[2], 1500),
            udp(V6[0], "2001:2:1::7", 100),
            message(V4[0], V4[1], 8),
            changed(udp(V4[0], V4[2], 100), |packet| (packet[0], packet[20]) = (0x4f, 68)),
            [&PORTS[0], &carried[0].1[6..]].concat(),
            neighbors::question("198.18.0.7", V4[1]),
            neighbors::question("2001:2::7", V6[1]),
            queues::pause(3, 9),
        ];
        for (which, at, byte, mend, keep) in harms {
            let mut frame = frames[which].clone();
            frame.get_mut(at).into_iter().for_each(|old| *old = byte);
            if mend && frame.len() > 74 {
                frame = changed(frame, |_| {});
            }
            frame.truncate(keep);
            exchange(&mut harness, 0, &frame);
        }
        output(&mut harness, Time::millis(100_000));
        prop_assert_eq!(harness.frames_in_use(), 0);
        prop_assert!(harness.stats().counters.drops.total() > 0 && harness.stats().ports[1].packets > 0);
    }
}
