//! An encoder and a decoder, joined by hand.

use proptest::prelude::*;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::wire::coding::{MAX_OVERHEAD, Route};
use xorfabric_proto::{PortId, RouterId, Time, build};

use super::*;
use crate::testing::{packet, seeded, tables};

const LANE: Lane = Lane::new(0);

/// Both ends of the link from r0 to r1.
struct Pair {
    env: Env,
    encoder: Encoder,
    decoder: Decoder,
    /// The port by which each decoding path starts.
    path_ports: Vec<PortId>,
    protects: bool,
    sent: Vec<Vec<u8>>,
    released: Vec<Vec<u8>>,
    dropped: usize,
}

/// A frame on its way, and the path that it takes unless it is on the congested link.
type InFlight = (Option<usize>, Vec<u8>);

impl Pair {
    /// A pair whose paths have all been probed, and were found idle.
    fn new(drain: Drain) -> Self {
        let tables = tables(|settings| {
            (settings.coding.drain, settings.coding.budget) = (drain, Some(Time::millis(50)))
        });
        let (common, out) = (&tables.common, &tables.routers[0].ports[1]);
        let back = &tables.routers[1].ports[out.peer_port.index()];
        let mut pair = Self {
            env: Env::for_tests(),
            encoder: Encoder::new(
                common,
                common.coding.unwrap(),
                (RouterId::new(0), PortId::new(1)),
                out,
            ),
            decoder: Decoder::new(common.lanes.data(), Time::ZERO, back),
            path_ports: out.paths.iter().map(|path| path.port).collect(),
            protects: false,
            sent: Vec::new(),
            released: Vec::new(),
            dropped: 0,
        };
        assert!(
            pair.encoder.reserve(Time::ZERO, LANE, 100).is_none(),
            "nothing is known of any path"
        );
        pair.run_until(Time::ZERO, |_| true);
        pair
    }

    fn path_of(&self, port: PortId) -> usize {
        self.path_ports.iter().position(|&start| start == port).unwrap()
    }

    /// Sends packets of these lengths as one group.
    fn send(&mut self, lens: &[usize]) -> Vec<InFlight> {
        let frames = lens.iter().map(|&len| {
            self.sent.push(packet(0, 1, self.sent.len() as u16, len));
            let mut frame = [&[0; TAGGED_LEN], &self.sent.last().unwrap()[..]].concat();
            ethernet::emit_tagged(&mut frame, LANE, ethernet::IPV4);
            self.env.pool.copy_in(&frame).unwrap()
        });
        let mut frames = frames.collect::<Vec<_>>().into_iter();
        let Self { env, encoder, .. } = self;
        let mut with_ticket = |env: &Env, frame| {
            let ticket = encoder.reserve(env.now, LANE, env.pool.len(&frame) + MAX_OVERHEAD);
            (frame, ticket.unwrap())
        };
        let (direct, recovery) = if self.protects {
            let members = frames.map(|frame| with_ticket(env, frame)).collect();
            let (direct, recovery) = encoder.encode_protected(env, LANE, members);
            (direct.unwrap(), recovery)
        } else {
            let mut group = Group::new(frames.next().unwrap());
            frames
                .map(|frame| with_ticket(env, frame))
                .for_each(|(frame, ticket)| group.add(&env.pool, frame, ticket));
            encoder.encode(env, LANE, group)
        };
        let recovery: Vec<_> =
            recovery.into_iter().map(|(port, frame)| (Some(self.path_of(port)), frame)).collect();
        let take = |(path, frame)| {
            let bytes = self.env.pool.bytes(&frame).to_vec();
            self.env.pool.free(frame);
            (path, bytes)
        };
        [(None, direct)].into_iter().chain(recovery).map(take).collect()
    }

    fn deliver(&mut self, (path, bytes): &InFlight) {
        let (frame, mut outcome) = (self.env.pool.copy_in(bytes).unwrap(), Outcome::default());
        let is_ours = ethernet::Header::parse(bytes).unwrap().ether_type == ethernet::XORFABRIC;
        match Message::parse(&bytes[TAGGED_LEN..]).filter(|_| is_ours) {
            Some(Message::Coded(piece)) => {
                self.decoder.handle_piece(&mut self.env, piece, true, frame, &mut outcome)
            }
            Some(Message::Recovery(route, piece)) => {
                self.decoder.note_arrival(path.unwrap(), route);
                self.decoder.handle_piece(&mut self.env, piece, false, frame, &mut outcome);
            }
            Some(Message::Follower { next_group, .. }) => {
                self.decoder.handle_follower(&mut self.env, LANE, next_group, frame, &mut outcome);
            }
            _ => outcome.packets.push(&mut self.env.pool, frame),
        }
        self.collect(outcome);
    }

    fn collect(&mut self, mut outcome: Outcome) {
        let pool = &mut self.env.pool;
        while let Some(frame) = outcome.surplus.pop(pool) {
            pool.free(frame);
        }
        while let Some(frame) = outcome.packets.pop(pool) {
            self.released.push(pool.bytes(&frame)[TAGGED_LEN..].to_vec());
            pool.free(frame);
        }
        while let Some(frame) =
            outcome.undecodable.pop(pool).or_else(|| Some(outcome.rejected.take()?.0))
        {
            self.dropped += 1;
            pool.free(frame);
        }
    }

    /// Runs the timers. Control frames take no time, and probes cross the paths that `work`.
    fn run_until(&mut self, end: Time, work: impl Fn(usize) -> bool) {
        loop {
            if let Some(ack) = self.decoder.poll_ack(self.env.now, |_| 0, 0) {
                self.encoder.handle_ack(self.env.now, &ack);
            }
            if self.encoder.deadline() > end {
                self.env.now = end;
                return;
            }
            self.env.now = self.env.now.max(self.encoder.deadline());
            while let Some((port, probe)) = self.encoder.poll_probe(self.env.now) {
                if work(self.path_of(port)) {
                    let arrived = build!(Route { sequence: probe.sequence, spare_kbps: 100_000 });
                    self.decoder.note_arrival(self.path_of(port), arrived);
                }
            }
            if let Some(settled) = self.encoder.poll_settle(self.env.now) {
                let mut outcome = Outcome::default();
                self.decoder.handle_settle(&mut self.env, settled, &mut outcome);
                self.collect(outcome);
            }
        }
    }

    /// The numbers of the released packets, each of which must be as it was sent.
    fn released(&self) -> Vec<usize> {
        self.released
            .iter()
            .map(|packet| self.sent.iter().position(|sent| sent == packet).expect("a wrong byte"))
            .collect()
    }
}

#[test]
fn the_link_carries_a_true_xor_and_no_more_than_the_longest_packet() {
    let mut pair = Pair::new(Drain::Xor);
    let frames = pair.send(&[100, 900, 300]);
    let mut sum = pair.sent[1].clone();
    [0, 2].into_iter().for_each(|other| xor_into(&mut sum, &pair.sent[other]));
    assert!(frames[0].1.ends_with(&sum) && frames[0].1.len() <= TAGGED_LEN + 900 + MAX_OVERHEAD);
    assert!(frames[1].1.ends_with(&pair.sent[0]) && frames[2].1.ends_with(&pair.sent[2]));

    let mut control = Pair::new(Drain::Detour);
    assert!(control.send(&[100, 900, 300])[0].1.ends_with(&control.sent[1]));
}

#[test]
fn a_later_packet_waits_for_a_late_piece_and_nothing_is_dropped() {
    let mut pair = Pair::new(Drain::Xor);
    let (group, later) = (pair.send(&[500, 500]), pair.send(&[500]));
    pair.deliver(&group[0]);
    pair.deliver(&later[0]);
    // Twenty times the budget. A probe cannot pass the piece, so it stays unanswered too.
    pair.run_until(Time::millis(1000), |_| false);
    assert!(pair.released.is_empty());
    pair.deliver(&group[1]);
    assert_eq!((pair.released(), pair.dropped), (vec![0, 1, 2], 0));

    pair.run_until(Time::millis(1000), |_| true);
    assert!(pair.send(&[500])[0].1[TAGGED_LEN..] == pair.sent[3], "packets go plain again");
}

#[test]
fn a_probe_shows_that_the_last_piece_is_lost() {
    let mut pair = Pair::new(Drain::Xor);
    let group = pair.send(&[900, 500, 500]);
    group[..2].iter().for_each(|frame| pair.deliver(frame));
    pair.run_until(Time::millis(60), |_| true);
    assert_eq!((pair.released(), pair.dropped, pair.env.pool.in_use()), (vec![1], 1, 0));
}

#[test]
fn any_three_of_four_protected_pieces_give_all_three_packets() {
    for lost in 0..=4 {
        let mut pair = Pair { protects: true, ..Pair::new(Drain::Xor) };
        let group = pair.send(&[100, 900, 300]);
        group
            .iter()
            .enumerate()
            .filter(|piece| piece.0 != lost)
            .for_each(|(_, frame)| pair.deliver(frame));
        pair.run_until(Time::millis(60), |_| true);
        assert_eq!(
            (group.len(), pair.released(), pair.dropped, pair.env.pool.in_use()),
            (4, vec![0, 1, 2], 0, 0)
        );
    }
}

#[test]
fn a_dead_path_is_given_up_and_not_used_again() {
    let mut pair = Pair::new(Drain::Detour);
    let (group, later) = (pair.send(&[900, 500]), pair.send(&[500]));
    pair.deliver(&group[0]);
    pair.deliver(&later[0]);
    pair.run_until(Time::millis(1_000_000), |_| false);
    assert_eq!((pair.released(), pair.encoder.deadline()), (vec![0, 2], Time::NEVER));
    assert!(pair.encoder.reserve(pair.env.now, LANE, 100).is_none());
}

proptest! {
    #![proptest_config(seeded(200))]

    /// Each frame has a fate: lost, delivered once, or (if it is a piece) twice. The link keeps its
    /// order, and recovery packets come whenever they like.
    #[test]
    fn what_is_released_is_intact_in_order_and_all_that_can_be(
        groups in prop::collection::vec(prop::collection::vec((28..1500usize, 0..12u8, 0..40usize), 1..=8), 1..12),
        xor: bool,
        protects: bool,
    ) {
        let drain = if xor { Drain::Xor } else { Drain::Detour };
        let mut pair = Pair { protects: protects && xor, ..Pair::new(drain) };
        let (mut arrivals, mut expected) = (Vec::new(), 0);
        for (number, group) in groups.iter().enumerate() {
            let frames = pair.send(&group.iter().map(|entry| entry.0).collect::<Vec<_>>());
            // A spare piece has the first one's fate, moved on a little.
            let spare = (0, (group[0].1 + group[0].2 as u8) % 12, group[0].2);
            let fates: Vec<_> = group.iter().copied().chain([spare]).take(frames.len()).collect();
            let arrived = fates.iter().filter(|entry| entry.1 != 0).count();
            let xor_is_useless = xor && group[0].1 != 0 && arrived < group.len();
            expected += (arrived - usize::from(xor_is_useless)).min(group.len());
            for (frame, (_, fate, when)) in frames.into_iter().zip(fates).filter(|(_, entry)| entry.1 != 0) {
                let when = if frame.0.is_some() { when } else { number * 3 };
                if fate == 1 && group.len() > 1 {
                    arrivals.push((when + 5, frame.clone()));
                }
                arrivals.push((when, frame));
            }
        }
        arrivals.sort_by_key(|arrival| arrival.0);
        arrivals.iter().for_each(|(_, frame)| pair.deliver(frame));
        pair.run_until(Time::millis(2000), |_| true);

        let released = pair.released();
        prop_assert!(released.is_sorted_by(|a, b| a < b), "{released:?}");
        prop_assert_eq!((released.len(), pair.env.pool.in_use()), (expected, 0));
    }
}
