//! Links that change: carrier, MTU and MAC, dead gateways, MLD and duplicate address detection.

use xorfabric_proto::ip_table::LinkState;

use super::*;

const UP: LinkState = LinkState { has_carrier: true, mtu: 1400, mac: PORTS[1] };
const DOWN: LinkState = LinkState { has_carrier: false, ..UP };
const SECOND: Time = Time::millis(1000);

/// Sends one packet of each of 200 flows to a network behind the router. Returns the MAC that each went to.
fn gateways(harness: &mut RouterHarness) -> Vec<Option<Mac>> {
    let of_flow = |flow| {
        harness.send(0, [&udp(V4[0], &format!("198.19.0.{flow}"), 100)[..]]);
        let sent = output(harness, Time::micros(10))
            .into_iter()
            .find(|(_, frame)| frame[12..14] == [8, 0]);
        sent.and_then(|(_, frame)| frame.first_chunk().copied())
    };
    (1..=200).map(of_flow).collect()
}

/// Asserts that the flows of the `dead` gateway have moved to all the others, and that no other flow has moved.
#[track_caller]
fn assert_moved(before: &[Option<Mac>], after: &[Option<Mac>], dead: Mac) {
    let mut stand_ins = std::collections::BTreeSet::new();
    for (&before, &after) in before.iter().zip(after) {
        assert!(
            after.is_some() && after != Some(dead) && (before == after || before == Some(dead))
        );
        stand_ins.extend(after.filter(|_| before != after));
    }
    assert_eq!(stand_ins.len(), 2);
}

#[test]
fn a_lost_carrier_moves_the_flows_of_its_gateway_and_no_others_and_they_come_back() {
    let top = "route = [{ to = '198.19.0.0/16', via = ['198.18.0.2', '198.18.0.3', '198.18.1.2'] }]\n\
        [[neighbor]]\naddress = '198.18.0.3'\nmac = '04:00:00:00:00:03'";
    let mut harness = router(top, [""; 2]);
    let before = gateways(&mut harness);
    harness.follow(1, DOWN);
    assert_moved(&before, &gateways(&mut harness), HOSTS[1]);
    harness.follow(1, UP);
    assert_eq!(gateways(&mut harness), before);
}

#[test]
fn a_gateway_that_stops_answering_loses_its_flows_until_it_answers_again() {
    const OTHER: Mac = [4, 0, 0, 0, 1, 9];
    let top =
        "route = [{ to = '198.19.0.0/16', via = ['198.18.0.2', '198.18.1.2', '198.18.1.9'] }]";
    let start = [8, 6, 0, 1, 8, 0, 6, 4, 0, 2];
    let reply =
        [&PORTS[1][..], &OTHER, &start, &OTHER, &[198, 18, 1, 9], &PORTS[1], &[198, 18, 1, 1]]
            .concat();
    let mut harness = router(top, [""; 2]);
    // Packets that wait for a gateway that never answers take another.
    let waiting = gateways(&mut harness).iter().filter(|to| to.is_none()).count();
    let later = output(&mut harness, SECOND);
    assert!(waiting > 40 && later.iter().filter(|(_, frame)| frame[13] == 0).count() == waiting);

    harness.send(1, [&reply[..]]);
    output(&mut harness, SOON);
    let before = gateways(&mut harness);
    assert!(before.contains(&Some(OTHER)));
    assert_eq!(output(&mut harness, SECOND * 2).len(), 4);
    assert_moved(&before, &gateways(&mut harness), OTHER);
    assert_eq!(output(&mut harness, SECOND * 10).len(), 10);
    exchange(&mut harness, 1, &reply);
    assert_eq!((gateways(&mut harness), drops(&harness)), (before, vec![]));
}

#[test]
fn a_lowered_mtu_draws_errors_and_a_new_mac_is_used_and_announced() {
    let (mut harness, mac) = (router("", [""; 2]), [2, 0, 0, 0, 0, 0xc]);
    harness.follow(1, UP);
    output(&mut harness, SECOND * 2);
    harness.follow(1, LinkState { mtu: 1300, mac, ..UP });
    let announced = output(&mut harness, SOON);
    assert!(
        announced.len() == 3
            && announced.iter().all(|(_, frame)| frame[6..12] == mac && frame[0] & 1 == 1)
    );
    let error = exchange(&mut harness, 0, &udp(V6[0], V6[2], 1301));
    assert_eq!(icmp_to_host(&error[0]).1, [2, 0, 0, 0, 5, 20]);
    assert_eq!(exchange(&mut harness, 0, &udp(V4[0], V4[2], 1300))[0].1[6..12], mac);
    // The pool and the sockets were made for the first MTU.
    harness.follow(1, LinkState { mtu: 9000, mac, ..UP });
    assert_eq!(
        [1400, 1401].map(|len| exchange(&mut harness, 0, &udp(V6[0], V6[2], len))[0].0),
        [1, 0]
    );
}

/// Returns the type of the ICMPv6 message in each frame, with its last 16 bytes as an address. Checks each checksum.
fn messages(frames: Vec<(usize, Vec<u8>)>) -> Vec<(u8, String)> {
    let read = |(_, frame): (usize, Vec<u8>)| {
        let Packet::V6(v6) = ip(&frame) else { panic!("{frame:?}") };
        let message = &v6.payload()[if v6.protocol() == 0 { 8 } else { 0 }..];
        let checksum = icmpv6::checksum(
            &icmpv6::Icmpv6Packet::new(message).unwrap(),
            &v6.source(),
            &v6.destination(),
        );
        assert_eq!(message[2..4], checksum.to_be_bytes());
        (message[0], IpAddr::from(*message.last_chunk::<16>().unwrap()).to_string())
    };
    frames.into_iter().map(read).collect()
}

/// Returns a multicast frame with this ICMPv6 `message`, whose checksum is filled in.
fn multicast(from: &str, ttl: u8, message: &[u8]) -> Vec<u8> {
    let mut frame = with_ttl(packet(from, "ff02::1", 58, 40 + message.len()), ttl);
    frame[..6].copy_from_slice(&[0x33, 0x33, 0, 0, 0, 1]);
    frame[54..].copy_from_slice(message);
    let checksum = icmp_checksum(&frame);
    frame[56..58].copy_from_slice(&checksum);
    frame
}

#[test]
fn groups_are_reported_when_a_link_comes_up_and_when_a_querier_asks() {
    let reports = |kind| {
        ["ff02::2", "ff02::1:ff00:1", "ff02::1:ff00:b"].map(|group| (kind, group.to_owned()))
    };
    let probes = ["2001:2:1::1", "fe80::ff:fe00:b"].map(|address| (135, address.to_owned()));
    let mut harness = router("", [""; 2]);
    for _ in 0..2 {
        harness.follow(1, UP);
        assert_eq!(
            messages(output(&mut harness, SECOND * 5)),
            [&reports(143)[..], &probes, &reports(143)].concat()
        );
        harness.follow(1, DOWN);
    }
    harness.follow(1, UP);
    output(&mut harness, SECOND * 5);
    for (len, kind) in [(28, 143), (24, 131)] {
        let query = multicast("fe80::9", 1, &[&[130][..], &vec![0; len - 1]].concat());
        assert_eq!(messages(exchange(&mut harness, 1, &query)), reports(kind));
    }
}

#[test]
fn an_address_that_another_node_claims_in_time_is_given_up() {
    let own = "2001:2:1::1".parse::<std::net::Ipv6Addr>().unwrap().octets();
    let claim = multicast(
        "2001:2:1::1",
        255,
        &[&[136, 0, 0, 0, 0x20, 0, 0, 0][..], &own, &[2, 1], &HOSTS[1]].concat(),
    );
    let question = multicast(
        V6[2],
        255,
        &[&[135, 0, 0, 0, 0, 0, 0, 0][..], &own, &[1, 1], &HOSTS[1]].concat(),
    );
    for (after, answers) in [(SOON, 0), (SECOND * 2, 1)] {
        let mut harness = router("", [""; 2]);
        harness.follow(1, UP);
        output(&mut harness, after);
        exchange(&mut harness, 1, &claim);
        assert_eq!(exchange(&mut harness, 1, &question).len(), answers);
        // A ping is answered by the router, or makes it ask for the address's new owner.
        assert_eq!(
            exchange(&mut harness, 0, &message(V6[0], "2001:2:1::1", 128))[0].0,
            1 - answers
        );
    }
}
