//! ARP and neighbour discovery.

use xorfabric_proto::wire::neighbor::Message;

use super::*;

const STRANGER: Mac = [6; 6];
const SECOND: Time = Time::millis(1000);
/// For each IP version, the addresses of a sender, an unknown host on port 1, and the router on that port.
const CASES: [[&str; 3]; 2] =
    [[V4[0], "198.18.1.7", "198.18.1.1"], [V6[0], "2001:2:1::7", "2001:2:1::1"]];

fn emit(message: Message, to: Option<Mac>) -> Vec<u8> {
    let mut frame = vec![0; message.frame_len()];
    message.emit(&mut frame, to);
    frame
}

fn asking(sender: &str, mac: Mac, wanted: &str) -> Message {
    Message::question(sender.parse().unwrap(), mac, wanted.parse().unwrap())
}

pub(super) fn question(sender: &str, wanted: &str) -> Vec<u8> {
    emit(asking(sender, STRANGER, wanted), None)
}

#[test]
fn packets_wait_for_the_answer_and_keep_their_order() {
    for [from, to, own] in CASES {
        let (mut harness, asked) = (router("", [""; 2]), asking(own, PORTS[1], to));
        let frames: Vec<_> = (889..=1400).map(|len| udp(from, to, len)).collect();
        harness.send(0, frames.iter().map(Vec::as_slice));
        assert_eq!(output(&mut harness, SOON), [(1, emit(asked, None))]);
        let sent = exchange(&mut harness, 1, &emit(asked.answer(STRANGER), Some(PORTS[1])));
        assert!(sent.into_iter().eq(frames.iter().map(|frame| forwarded(frame, STRANGER))));
        assert_eq!((drops(&harness), harness.stats().neighbors.len()), (vec![], 5));
    }
}

#[test]
fn after_three_questions_the_source_is_told() {
    for ([from, to, own], error) in CASES.into_iter().zip([[3, 1], [1, 3]]) {
        let mut harness = router("", [""; 2]);
        harness.send(0, [&udp(from, to, 100)[..]]);
        for _ in 0..3 {
            assert_eq!(
                output(&mut harness, SECOND - SOON),
                [(1, emit(asking(own, PORTS[1], to), None))]
            );
        }
        assert_eq!(icmp_to_host(&output(&mut harness, SECOND)[0]).1[..2], error);
        assert_eq!((drops(&harness), harness.frames_in_use()), (vec![("no_neighbor", 1)], 0));
    }
}

#[test]
fn only_a_question_for_the_port_is_answered_and_learnt_from() {
    for [from, stranger, own] in CASES {
        let mut harness = router("", [""; 2]);
        assert_eq!(exchange(&mut harness, 0, &question(stranger, own)), []);
        let unasked = asking(own, PORTS[1], stranger).answer(STRANGER);
        assert_eq!(exchange(&mut harness, 1, &emit(unasked, Some(PORTS[1]))), []);
        assert_eq!(
            (drops(&harness), harness.stats().neighbors.len()),
            (vec![("other_host", 1)], 4)
        );

        let answer = emit(asking(stranger, STRANGER, own).answer(PORTS[1]), Some(STRANGER));
        assert_eq!(exchange(&mut harness, 1, &question(stranger, own)), [(1, answer)]);
        let frame = udp(from, stranger, 100);
        assert_eq!(exchange(&mut harness, 0, &frame), [forwarded(&frame, STRANGER)]);
    }
}

#[test]
fn a_mac_in_use_is_checked_without_a_gap_and_a_new_one_is_found() {
    for [from, to, own] in CASES {
        let (mut harness, frame) = (router("neighbor_timeout = '5s'", [""; 2]), udp(from, to, 100));
        let asked = asking(own, PORTS[1], to);
        exchange(&mut harness, 1, &question(to, own));
        exchange(&mut harness, 0, &frame);
        assert_eq!(output(&mut harness, SECOND * 5), [(1, emit(asked, Some(STRANGER)))]);
        assert_eq!(exchange(&mut harness, 0, &frame), [forwarded(&frame, STRANGER)]);
        // The neighbour has moved, and so does not hear requests to its old MAC.
        assert_eq!(output(&mut harness, SECOND * 3).len(), 2);
        assert_eq!(exchange(&mut harness, 0, &frame), [(1, emit(asked, None))]);
        let sent = exchange(&mut harness, 1, &emit(asked.answer([8; 6]), Some(PORTS[1])));
        assert_eq!(sent, [forwarded(&frame, [8; 6])]);
    }
}

#[test]
fn an_unused_mac_is_forgotten_in_silence_and_a_fixed_one_never_changes() {
    let mut harness = router("", [""; 2]);
    exchange(&mut harness, 1, &question("198.18.1.7", "198.18.1.1"));
    exchange(&mut harness, 1, &question(V4[2], "198.18.1.1"));
    assert_eq!((output(&mut harness, SECOND * 29), harness.stats().neighbors.len()), (vec![], 5));
    assert_eq!((output(&mut harness, SECOND * 2), harness.stats().neighbors.len()), (vec![], 4));
    assert_eq!(exchange(&mut harness, 0, &udp(V4[0], V4[2], 100))[0].1[..6], HOSTS[1]);
}

#[test]
fn a_scan_leaves_room_for_gateways_and_for_those_who_speak_and_leaves_nothing_behind() {
    let mut harness = router("route = [{ to = '2001:2:9::/48', via = '2001:2:1::8' }]", [""; 2]);
    for round in 0..3 {
        let scan = (0..5000).map(|n| udp(V6[0], &format!("2001:2:1::{round}:1:{n:x}"), 60));
        harness.send(0, scan.collect::<Vec<_>>().iter().map(Vec::as_slice));
        assert_eq!(output(&mut harness, SOON).len(), 1024);
        assert_eq!(exchange(&mut harness, 0, &udp(V6[0], "2001:2:9::1", 60)).len(), 1);
        exchange(&mut harness, 1, &question("2001:2:1::7", "2001:2:1::1"));
        assert_eq!(exchange(&mut harness, 0, &udp(V6[0], "2001:2:1::7", 60))[0].1[..6], STRANGER);
        output(&mut harness, SECOND * 40);
        assert_eq!(
            (drops(&harness), harness.frames_in_use()),
            (vec![("no_neighbor", 5001 * (round + 1))], 0)
        );
    }
}
