//! Every parser of bytes on the wire, and the code that uses what each parser accepts.

use std::hint::black_box;
use std::net::Ipv4Addr;

use xorfabric_proto::wire::coding::{self, Envelope};
use xorfabric_proto::wire::credit::Credits;
use xorfabric_proto::wire::fragment::Fragment;
use xorfabric_proto::wire::hello::Hello;
use xorfabric_proto::wire::icmp::{Problem, Reply};
use xorfabric_proto::wire::int::{self, Stack};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::neighbor::Message;
use xorfabric_proto::wire::offload::{self, Cut, LONGEST_HEADERS, Merge, Work};
use xorfabric_proto::wire::original::{Encapsulation, Original};
use xorfabric_proto::wire::pfc::Pause;
use xorfabric_proto::wire::progress::Progress;
use xorfabric_proto::wire::{flow, options, own, parity, rate, repair, report};
use zerocopy::FromBytes;

use crate::samples::{FRAMES, PLANS, ip_start, mend};

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    FRAMES.concat()
}

pub(crate) fn play(input: &[u8]) {
    let (mut frame, start) = (input.to_vec(), ip_start(input));
    for is_mended in [false, true] {
        if is_mended {
            mend(&mut frame[start..]);
        }
        black_box((
            own::link_message(&frame),
            own::is_for_next_node(&frame),
            Pause::of_frame(&frame),
        ));
        offloads(&frame);
        own_messages(&frame[start..]);
        Packet::parse(&frame[start..])
            .into_iter()
            .for_each(|packet| ip_packet(&packet, &frame[start..]));
        xorfabric_lab::fuzzing::read_datagram(&frame[start..]);
    }
}

/// Tries the offloads. The MACs stand in for the kernel's metadata of a frame, and the frame's halves for two
/// consecutive frames.
fn offloads(frame: &[u8]) {
    black_box(offload::is_unfinished(frame));
    if let Some(cut) =
        Work::read_from_prefix(frame).ok().and_then(|(work, _)| Cut::new(work, frame))
    {
        cut.lens().enumerate().take(8).for_each(|(index, len)| cut.emit(index, &mut vec![0; len]));
    }
    let (first, second) = frame.split_at(frame.len() / 2);
    if let Some(mut merge) = Merge::new(first) {
        merge.add(second);
        merge.emit(&mut [0; LONGEST_HEADERS]);
    }
}

fn own_messages(payload: &[u8]) {
    black_box((
        Pause::parse(payload),
        Hello::parse(payload),
        Progress::parse(payload),
        coding::has_packet(payload),
    ));
    if let Some(credits) = Credits::parse(payload) {
        let mut again = vec![0; credits.payload_len()];
        credits.emit(&mut again);
        assert_eq!(Credits::parse(&again), Some(credits));
    }
    if let Some(envelope) = Envelope::parse(payload) {
        assert!(
            envelope.header_len() <= envelope.whole_len() && envelope.whole_len() <= payload.len()
        );
        envelope.hops(payload).for_each(|hop| _ = black_box(hop));
    }
    Message::parse_arp(payload).into_iter().for_each(answer);
}

fn answer(message: Message) {
    let answer = message.answer([2; 6]);
    answer.emit(&mut vec![0; answer.frame_len()], message.mac);
}

/// Asserts that the `len` bytes which `emit` makes of a packet are a valid packet too.
fn assert_sound(len: usize, emit: impl FnOnce(&mut [u8])) {
    let mut bytes = vec![0; len];
    emit(&mut bytes);
    assert_eq!(Packet::parse(&bytes).map(|packet| packet.total_len()), Some(len));
}

fn ip_packet(packet: &Packet, bytes: &[u8]) {
    let bytes = &bytes[..packet.total_len()];
    black_box((
        packet.flow_hash(),
        packet.flow_key(),
        repair::Shim::parse(packet),
        rate::Shim::parse(packet),
    ));
    black_box(rate::Feedback::parse(packet));
    black_box(flow::Header::parse(packet).map(|(header, payload)| header.is_intact(payload)));
    Message::parse_discovery(packet).into_iter().for_each(answer);
    for remove in [parity::remove, rate::remove, repair::remove] {
        let mut copy = bytes.to_vec();
        let start = remove(&mut copy);
        assert!(Packet::parse(&copy[start..]).is_some());
    }
    for common in PLANS.iter().map(|plan| &plan.tables.common) {
        black_box(
            Original::parse(bytes, Encapsulation::of(common)).map(|original| original.ports()),
        );
        if let Some(stack) = common.int.and_then(|settings| Stack::parse(packet, settings)) {
            black_box((stack.hops().count(), stack.rate_word(), report::emit(1, 1, bytes)));
            let mut copy = bytes.to_vec();
            int::decapsulate(&mut copy, stack.added_len(), stack.protocol());
            assert!(Packet::parse(&copy[stack.added_len()..]).is_some());
        }
    }

    let error = Reply::error(bytes, Problem::TimeExceeded, packet.destination(), 64, 1500);
    for reply in [error, Reply::echo(packet, 64)].into_iter().flatten() {
        assert_sound(reply.total_len(), |out| reply.emit(out));
    }
    if let Packet::V4(v4) = packet {
        for fragment in Fragment::cut(v4, 68).into_iter().flatten() {
            assert_sound(fragment.total_len(), |out| fragment.emit(bytes, out));
        }
        let mut copy = bytes.to_vec();
        if options::process(&mut copy, Ipv4Addr::LOCALHOST, 1).is_ok() {
            assert!(Packet::parse(&copy).is_some());
        }
    }
}
