//! Tests that connect an encoder and a decoder directly.

use proptest::prelude::*;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::table::PortTable;
use xorfabric_proto::wire::coding::{MAX_OVERHEAD, Route};
use xorfabric_proto::wire::ip::{Marks, Packet};
use xorfabric_proto::{PortId, RouterId, Time};

use super::*;
use crate::gf256::xor_into;
use crate::pool::{Metadata, Queue};
use crate::testing::{packet, seeded, tables};

const LANE: Lane = Lane::new(0);
const DRAINS: [Drain; 3] = [Drain::Xor, Drain::Segment, Drain::Detour];

/// Both ends of a span that starts with the link from r0 to r1.
struct Pair {
    env: Env,
    codec: Codec,
    encoder: Encoder,
    decoder: Decoder,
    span: usize,
    /// The most bytes that the decoder may hold.
    bound: u64,
    table: PortTable,
    sent: Vec<Vec<u8>>,
    released: Vec<Vec<u8>>,
    dropped: usize,
}

impl Pair {
    fn near(drain: Drain) -> Self {
        Self::new(drain, false, 0)
    }

    /// Returns a pair whose paths have all been probed and found idle. Span 1 goes on to a third router.
    fn new(drain: Drain, protect: bool, span: usize) -> Self {
        let tables = tables(|settings| {
            (settings.coding.drain, settings.coding.protect) = (drain, protect);
            settings.coding.greedy = true;
            (settings.coding.budget, settings.coding.group) = (Some(Time::millis(50)), Some(8));
            (settings.topology.host_rate, settings.routing.algorithm) =
                ("1G".parse().ok(), "dor".into());
        });
        let (common, exit) = (&tables.common, (RouterId::new(0), PortId::new(1)));
        let table = tables.routers[0].ports[1].clone();
        let last = table.coding.spans[span].onward.last().map_or(exit, |onward| onward.0);
        let last = &tables.routers[last.0.index()].ports[last.1.index()];
        let end = &tables.routers[last.peer.position(0)].ports[last.peer_port.index()];
        let codec = Codec::new(common, common.coding.unwrap(), common.fabric_mtu - MAX_OVERHEAD);
        let mut pair = Self {
            env: Env::for_tests(),
            encoder: Encoder::new(common, &codec, exit, &table),
            decoder: Decoder::new(&codec, last.peer_port, end),
            bound: end.decoder_reserve.get() + table.coding.spans[span].room.get(),
            codec,
            span,
            table,
            sent: Vec::new(),
            released: Vec::new(),
            dropped: 0,
        };
        assert!(!pair.would_code(), "nothing is known of any path");
        pair.run_until(Time::millis(10), true);
        pair
    }

    fn frame(&mut self, number: usize, len: usize) -> (Frame, Vec<u8>) {
        let to =
            self.table.coding.spans[self.span].hosts.iter().next().map_or(1, |host| host.index());
        let packet = packet(0, to, number as u16, len);
        let mut frame = [&[0; TAGGED_LEN], &packet[..]].concat();
        ethernet::emit_tagged(&mut frame, LANE, ethernet::IPV4);
        (self.env.pool.copy_in(&frame).unwrap(), packet)
    }

    /// Returns whether a congested queue would be drained over this pair's span.
    fn would_code(&mut self) -> bool {
        let mut queue = Queue::default();
        for number in 0..2 {
            let (frame, _) = self.frame(number, 100);
            queue.push(&mut self.env.pool, frame);
        }
        let group = self.encoder.choose(&self.env, &self.codec, (LANE, &queue), |_| Some(0));
        while let Some(frame) = queue.pop(&self.env.pool) {
            self.env.pool.free(frame);
        }
        group.is_some_and(|group| group.span == self.span)
    }

    /// Sends packets of these lengths as one group, and returns the frames. The frame on the span comes first.
    fn send(&mut self, lens: &[usize]) -> Vec<Vec<u8>> {
        let mut frames = Frames::new();
        for &len in lens {
            let (frame, packet) = self.frame(self.sent.len(), len);
            self.sent.push(packet);
            frames.push(frame);
        }
        let Self { env, encoder, codec, span, .. } = self;
        let all: Vec<_> = if let [alone] = &frames[..] {
            encoder.send_alone(&mut env.pool, LANE, alone);
            frames
        } else {
            let mut recovery = Recovery::new();
            let direct = encoder.encode(env, codec, (LANE, *span), &mut frames, &mut recovery);
            direct.into_iter().chain(recovery.into_iter().map(|piece| piece.1)).collect()
        };
        all.into_iter().map(|frame| self.take(frame)).collect()
    }

    /// Frees `frame`, and returns its bytes as they are at the end of its source route.
    fn take(&mut self, frame: Frame) -> Vec<u8> {
        let mut bytes = self.env.pool.bytes(&frame).to_vec();
        self.env.pool.free(frame);
        while envelope(&bytes).is_some_and(|envelope| envelope.next.is_some()) {
            Envelope::take_turn(&mut bytes[TAGGED_LEN..]);
        }
        bytes
    }

    fn deliver(&mut self, bytes: &[u8]) {
        let Self { env, codec, decoder, .. } = self;
        let (frame, mut outcome) = (env.pool.copy_in(bytes).unwrap(), Outcome::default());
        *env.pool.metadata_mut(&frame) = Metadata::new(env.now, PortId::new(0), LANE);
        match envelope(bytes).map(|envelope| envelope.message) {
            Some(Message::Recovery(route, piece)) => {
                decoder.on_piece((env, codec), (route, piece), frame, &mut outcome)
            }
            _ => decoder.push(env, codec, frame, &mut outcome),
        }
        self.collect(outcome);
    }

    fn collect(&mut self, outcome: Outcome) {
        self.decoder.review(&self.env);
        let (pool, Outcome { frames, surplus, undecodable, malformed, excess }) =
            (&mut self.env.pool, outcome);
        for (kind, mut queue) in
            [frames, surplus, undecodable, malformed, excess].into_iter().enumerate()
        {
            while let Some(frame) = queue.pop(pool) {
                self.released
                    .extend((kind == 0).then(|| pool.bytes(&frame)[TAGGED_LEN..].to_vec()));
                self.dropped += usize::from(kind > 1);
                pool.free(frame);
            }
        }
    }

    /// Runs the timers. Messages take no time, and probes arrive if the paths `work`.
    fn run_until(&mut self, end: Time, work: bool) {
        loop {
            while let Some((Message::Ack(span, ack), _)) =
                self.decoder.poll_ack(&self.env, |_| 0, false)
            {
                self.encoder.on_ack(self.env.now, span, &ack);
            }
            self.env.now =
                self.env.now.max(self.encoder.deadline().min(self.decoder.ack_at()).min(end));
            let mut outcome = Outcome::default();
            match self.encoder.poll(self.env.now) {
                Some(ControlMessage::Probe(
                    _,
                    Message::Probe(Route { path, sequence, .. }, span),
                    _,
                )) if work => {
                    self.decoder.on_probe(
                        self.env.now,
                        span,
                        Route { path, sequence, spare_kbps: 100_000 },
                    );
                }
                Some(ControlMessage::Settle(Message::Settle(span, settled), _)) => {
                    self.decoder.on_settle(
                        (&mut self.env, &self.codec),
                        span,
                        settled,
                        &mut outcome,
                    );
                }
                Some(ControlMessage::Marker(lane, marker, _)) => {
                    let frame = bare(&mut self.env, Some(lane), &marker, &[]).unwrap();
                    let bytes = self.take(frame);
                    self.deliver(&bytes);
                }
                None if self.env.now >= end => return,
                _ => {}
            }
            self.collect(outcome);
        }
    }

    /// Returns the numbers of the released packets. Each must be as it was sent, except for its marks.
    fn released(&self) -> Vec<usize> {
        let bare = |packet: &Vec<u8>| {
            let mut packet = packet.clone();
            Marks::take(&mut packet);
            packet
        };
        let number = |packet| self.sent.iter().position(|sent| bare(sent) == bare(packet));
        self.released.iter().map(|packet| number(packet).expect("a wrong byte")).collect()
    }
}

#[test]
fn the_link_carries_a_true_xor_and_no_more_than_the_longest_packet() {
    let mut pair = Pair::near(Drain::Xor);
    let frames = pair.send(&[100, 900, 300]);
    let mut sum = pair.sent[1].clone();
    [0, 2].into_iter().for_each(|other| xor_into(&mut sum, &pair.sent[other]));
    assert!(frames[0].ends_with(&sum) && frames[0].len() <= TAGGED_LEN + 900 + MAX_OVERHEAD);
    assert!(frames[1].ends_with(&pair.sent[0]) && frames[2].ends_with(&pair.sent[2]));

    let mut control = Pair::near(Drain::Detour);
    assert!(control.send(&[100, 900, 300])[0].ends_with(&control.sent[1]));
}

#[test]
fn groups_get_a_spare_piece_once_a_frame_has_been_lost_but_not_under_detour() {
    for (drain, lost) in DRAINS.into_iter().flat_map(|drain| [0, 1].map(|lost| (drain, lost))) {
        let mut pair = Pair::near(drain);
        for (number, frame) in pair.send(&[700, 900, 800]).iter().enumerate() {
            if number != lost {
                pair.deliver(frame);
            }
        }
        pair.run_until(Time::millis(200), true);
        assert_eq!(pair.send(&[700, 900, 800]).len(), if drain == Drain::Detour { 3 } else { 4 });
    }
}

#[test]
fn a_later_packet_waits_for_a_late_piece_and_nothing_is_dropped() {
    for span in 0..2 {
        let mut pair = Pair::new(Drain::Xor, false, span);
        let (group, later) = (pair.send(&[500, 500]), pair.send(&[500]));
        pair.deliver(&group[0]);
        pair.deliver(&later[0]);
        // This is twenty times the budget. A probe cannot pass the piece, so it gets no ACK either.
        pair.run_until(Time::millis(1000), false);
        assert!(pair.released.is_empty());
        pair.deliver(&group[1]);
        assert_eq!((pair.released(), pair.dropped), (vec![0, 1, 2], 0));

        pair.run_until(Time::millis(1010), true);
        assert!(pair.send(&[500])[0][TAGGED_LEN..] == pair.sent[3], "packets go plain again");
    }
}

#[test]
fn a_probe_shows_that_the_last_piece_is_lost() {
    let mut pair = Pair::near(Drain::Xor);
    let group = pair.send(&[900, 500, 500]);
    group[..2].iter().for_each(|frame| pair.deliver(frame));
    pair.run_until(Time::millis(80), true);
    assert_eq!((pair.released(), pair.dropped, pair.env.pool.in_use()), (vec![1], 1, 0));
}

#[test]
fn any_three_of_four_protected_pieces_give_all_three_packets() {
    for (drain, lost) in
        DRAINS[..2].iter().flat_map(|&drain| (0..=4).map(move |lost| (drain, lost)))
    {
        let mut pair = Pair::new(drain, true, 0);
        let group = pair.send(&[100, 900, 300]);
        (0..4).filter(|&piece| piece != lost).for_each(|piece| pair.deliver(&group[piece]));
        pair.run_until(Time::millis(80), true);
        assert_eq!(
            (group.len(), pair.released(), pair.dropped, pair.env.pool.in_use()),
            (4, vec![0, 1, 2], 0, 0)
        );
    }
}

#[test]
fn a_dead_path_is_given_up_and_not_used_again() {
    let mut pair = Pair::near(Drain::Detour);
    let (group, later) = (pair.send(&[900, 500]), pair.send(&[500]));
    pair.deliver(&group[0]);
    pair.deliver(&later[0]);
    pair.run_until(Time::millis(10_000_000), false);
    assert_eq!((pair.released(), pair.encoder.deadline()), (vec![0, 2], Time::NEVER));
    assert!(!pair.would_code());
}

#[test]
fn a_far_decoder_applies_the_ttl_and_the_mark_of_the_router_that_was_ridden_past() {
    let mut pair = Pair::new(Drain::Xor, false, 1);
    let mut frames: Frames = [2, 0]
        .into_iter()
        .map(|ecn| {
            let (frame, _) = pair.frame(0, 200);
            let packet = &mut pair.env.pool.bytes_mut(&frame)[TAGGED_LEN..];
            packet[1] = ecn;
            Marks::take(packet).put(packet);
            frame
        })
        .collect();
    let mut recovery = Recovery::new();
    let coded =
        pair.encoder.encode(&mut pair.env, &pair.codec, (LANE, 1), &mut frames, &mut recovery);
    let mut coded = pair.take(coded.unwrap());
    let Some(Message::Coded(mut piece)) = envelope(&coded).map(|envelope| envelope.message) else {
        panic!()
    };
    piece.marked = true;
    Message::Coded(piece).emit(&[Turn::default()], &mut coded[TAGGED_LEN..]);
    Envelope::take_turn(&mut coded[TAGGED_LEN..]);
    pair.deliver(&coded);
    for (_, frame) in recovery {
        let bytes = pair.take(frame);
        pair.deliver(&bytes);
    }
    let marks =
        pair.released.iter().map(|packet| (Packet::parse(packet).unwrap().ttl(), packet[1]));
    assert_eq!(
        marks.collect::<Vec<_>>(),
        [(63, 3), (63, 0)],
        "only a packet that takes part in ECN is marked"
    );
}

#[test]
fn a_far_group_without_its_coded_frame_is_dropped_and_its_span_shunned() {
    let mut pair = Pair::new(Drain::Detour, false, 1);
    assert!(pair.would_code());
    let (group, later) = (pair.send(&[500, 500]), pair.send(&[500]));
    pair.deliver(&group[1]);
    pair.deliver(&later[0]);
    pair.run_until(Time::millis(1000), true);
    assert_eq!((pair.released(), pair.dropped, pair.env.pool.in_use()), (vec![2], 1, 0));
    for (end, is_used) in [(1100, false), (20_000, false), (20_100, true)] {
        pair.run_until(Time::millis(end), true);
        assert_eq!(pair.would_code(), is_used, "{end}");
    }
}

#[test]
fn a_line_does_not_wait_for_good_when_a_far_encoder_falls_silent() {
    let mut pair = Pair::new(Drain::Xor, false, 1);
    let (group, later) = (pair.send(&[500, 500]), pair.send(&[500]));
    [&group[0], &later[0]].into_iter().for_each(|frame| pair.deliver(frame));
    assert!(pair.decoder.overdue_at() > pair.table.coding.spans[1].paths[0].patience);
    let mut outcome = Outcome::default();
    pair.env.now = pair.decoder.overdue_at();
    pair.decoder.advance_all(&mut pair.env, &pair.codec, &mut outcome);
    pair.collect(outcome);
    assert_eq!((pair.released(), pair.dropped), (vec![2], 1));
}

#[test]
fn a_decoder_holds_no_more_than_is_reserved_whatever_it_is_sent() {
    let mut pair = Pair::near(Drain::Xor);
    let frames = pair.send(&[1400, 1400, 1400]);
    pair.env.pool = Pool::new(100_000, 128, 1700).unwrap();
    for (group, frame) in
        (0..40_000).flat_map(|group| [0, 1].map(|piece| (group % 4000, &frames[piece])))
    {
        let mut frame = frame.clone();
        let at = TAGGED_LEN + envelope(&frame).unwrap().header_len() - 9;
        frame[at..at + 4].copy_from_slice(&u32::to_be_bytes(group));
        pair.deliver(&frame);
    }
    let peak = pair.decoder.peak_bytes();
    assert!(pair.released.is_empty() && (pair.bound - 3000..=pair.bound).contains(&peak), "{peak}");
}

/// Generates groups in which each packet has a length, a fate and an arrival time.
fn groups() -> impl Strategy<Value = Vec<Vec<(usize, u8, usize)>>> {
    prop::collection::vec(prop::collection::vec((28..1500usize, 0..12u8, 0..40usize), 1..=8), 1..12)
}

/// Sends `groups`, and returns how many packets must be released. Each frame is lost or arrives once, and a piece may
/// arrive twice. Recovery packets arrive in any order, and so do the frames on the span unless `keeps_order`.
fn play(pair: &mut Pair, groups: &[Vec<(usize, u8, usize)>], keeps_order: bool) -> usize {
    let (mut arrivals, mut expected) = (Vec::new(), 0);
    for (number, group) in groups.iter().enumerate() {
        let frames = pair.send(&group.iter().map(|entry| entry.0).collect::<Vec<_>>());
        // A spare piece's fate is derived from the first packet's.
        let spare = (0, (group[0].1 + group[0].2 as u8) % 12, group[0].2);
        let fates: Vec<_> = group.iter().copied().chain([spare]).take(frames.len()).collect();
        let (arrived, has_coded) =
            (fates.iter().filter(|entry| entry.1 != 0).count(), group[0].1 != 0);
        expected += match pair.codec.settings.drain {
            _ if pair.span > 0 && !has_coded => 0,
            _ if arrived >= group.len() => group.len(),
            Drain::Detour => arrived,
            _ => arrived - usize::from(has_coded),
        };
        for (index, (frame, (_, fate, when))) in frames.into_iter().zip(fates).enumerate() {
            let when = if index == 0 && keeps_order { number * 3 } else { when };
            arrivals.extend((fate == 1 && group.len() > 1).then(|| (when + 5, frame.clone())));
            arrivals.extend((fate != 0).then_some((when, frame)));
        }
    }
    arrivals.sort_by_key(|arrival| arrival.0);
    arrivals.iter().for_each(|(_, frame)| pair.deliver(frame));
    pair.run_until(Time::millis(5000), true);
    expected
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn what_is_released_is_intact_in_order_and_all_that_can_be(groups in groups(), drain in 0..3usize, protect: bool, span in 0..2usize) {
        let mut pair = Pair::new(DRAINS[drain], protect, span);
        let expected = play(&mut pair, &groups, true);
        let released = pair.released();
        prop_assert!(released.is_sorted_by(|a, b| a < b), "{released:?}");
        prop_assert_eq!((released.len(), pair.env.pool.in_use()), (expected, 0));
    }

    #[test]
    fn no_order_of_arrival_gives_a_wrong_byte_or_a_packet_twice(groups in groups(), drain in 0..3usize, protect: bool, span in 0..2usize) {
        let mut pair = Pair::new(DRAINS[drain], protect, span);
        play(&mut pair, &groups, false);
        let mut released = pair.released();
        released.sort_unstable();
        prop_assert!(released.is_sorted_by(|a, b| a < b), "{released:?}");
        prop_assert_eq!(pair.env.pool.in_use(), 0);
    }
}
