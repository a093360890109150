//! Tests that connect the repair of two adapters directly.

use proptest::prelude::*;
use xorfabric_proto::settings::Segment;
use xorfabric_proto::table::{PathProfile, PathTable};
use xorfabric_proto::wire::ip;

use super::*;
use crate::testing::{packet, seeded, tables};

const LANE: Lane = Lane::new(0);
const BUDGET: Time = Time::millis(2);

/// Repair from h0 to h1, over a path that has been reported to lose 5%.
struct Pair {
    env: Env,
    ends: [Repair; 2],
    sent: Vec<Vec<u8>>,
    /// The numbers of the packets that h1 has been given.
    delivered: Vec<usize>,
}

impl Pair {
    fn new(segment: Segment) -> Self {
        let common =
            tables(|s| (s.repair.segment, s.repair.budget) = (Some(segment), Some(BUDGET))).common;
        let paths = PathTable {
            usual: PathProfile { base_rtt: BUDGET * 10, ..Default::default() },
            ..Default::default()
        };
        let mut ends = [0, 1]
            .map(|host| Repair::new(&common, common.repair.unwrap(), HostId::new(host), &paths));
        ends[0].sender.set_loss((HostId::new(1), LANE), 3277);
        Self { env: Env::for_tests(), ends, sent: Vec::new(), delivered: Vec::new() }
    }

    fn take(env: &mut Env, frames: &mut Queue) -> Vec<Vec<u8>> {
        let bytes = |_| {
            let frame = frames.pop(&env.pool)?;
            let bytes = env.pool.bytes(&frame).to_vec();
            env.pool.free(frame);
            Some(bytes)
        };
        (0..).map_while(bytes).collect()
    }

    /// Sends a packet of one of two flows. Returns its frame and any repair frames that follow it.
    fn send(&mut self, flow: u16, len: usize) -> Vec<Vec<u8>> {
        let mut sent = packet(0, 1, flow, len);
        sent[28..30].copy_from_slice(&(self.sent.len() as u16).to_be_bytes());
        let frame = self.env.pool.copy_in(&[&[0; TAGGED_LEN], &sent[..]].concat()).unwrap();
        self.ends[0].protect(&mut self.env, &frame, LANE);
        let mut frames = Queue::default();
        frames.push(&mut self.env.pool, frame);
        frames.append(&mut self.env.pool, std::mem::take(&mut self.ends[0].output.to_fabric));
        ip::decrement_ttl(&mut sent);
        self.sent.push(sent);
        Self::take(&mut self.env, &mut frames)
    }

    /// Hands h1's adapter a frame that has passed one router.
    fn deliver(&mut self, bytes: &[u8]) {
        let frame = self.env.pool.copy_in(bytes).unwrap();
        ip::decrement_ttl(&mut self.env.pool.bytes_mut(&frame)[TAGGED_LEN..]);
        self.ends[1].receive(&mut self.env, frame, LANE);
        self.collect();
    }

    fn collect(&mut self) {
        Self::take(&mut self.env, &mut self.ends[1].output.to_fabric);
        for frame in Self::take(&mut self.env, &mut self.ends[1].output.to_host) {
            self.delivered.push(
                self.sent
                    .iter()
                    .position(|sent| *sent == frame[TAGGED_LEN..])
                    .expect("a wrong byte"),
            );
        }
    }

    /// Advances the clock by `time`, and returns the repair packets that are then sent.
    fn wait(&mut self, time: Time) -> Vec<Vec<u8>> {
        self.env.now += time;
        self.ends.iter_mut().for_each(|end| end.poll(&mut self.env));
        self.collect();
        Self::take(&mut self.env, &mut self.ends[0].output.to_fabric)
    }
}

#[test]
fn packets_pass_at_once_until_one_is_missing_and_then_wait_for_its_repair() {
    let mut pair = Pair::new(Segment::Dynamic);
    let frames = [100, 1500, 30, 700, 64].map(|len| pair.send(1, len).remove(0));
    [0, 2, 4].into_iter().for_each(|index| pair.deliver(&frames[index]));
    assert_eq!(pair.delivered, [0]);
    assert!(pair.wait(BUDGET / 2).is_empty());
    let repairs = pair.wait(BUDGET / 4);
    repairs.iter().for_each(|frame| pair.deliver(frame));
    assert_eq!((repairs.len(), &pair.delivered[..]), (2, &[0, 1, 2, 3, 4][..]));

    // A packet that was only late is not delivered again, even after its segment is forgotten.
    pair.deliver(&frames[1]);
    pair.wait(BUDGET * 10);
    pair.deliver(&frames[3]);
    assert_eq!((pair.delivered.len(), pair.env.counters.drops[DropReason::Duplicate]), (5, 2));
}

#[test]
fn nothing_is_held_for_longer_than_the_budget() {
    let mut pair = Pair::new(Segment::Dynamic);
    let frames = [100; 3].map(|len| pair.send(1, len).remove(0));
    pair.deliver(&frames[2]);
    let repairs = pair.wait(BUDGET - Time::nanos(1));
    assert!(pair.delivered.is_empty());
    pair.wait(Time::nanos(1));
    repairs.iter().for_each(|frame| pair.deliver(frame));
    assert_eq!(pair.delivered, [2]);
}

#[test]
fn a_fixed_segment_waits_for_its_last_packet() {
    let mut pair = Pair::new(Segment::Packets(3));
    assert_eq!([100; 2].map(|len| pair.send(1, len).len()), [1, 1]);
    assert!(pair.wait(BUDGET * 100).is_empty());
    assert_eq!(pair.send(1, 100).len(), 3);
}

#[test]
fn one_that_stays_short_ends_after_twelve_round_trips() {
    let mut pair = Pair::new(Segment::Packets(3));
    pair.send(1, 100);
    assert!(pair.wait(BUDGET * 119).is_empty());
    assert!(!pair.wait(BUDGET).is_empty());
}

proptest! {
    #![proptest_config(seeded(300))]

    /// Each frame is lost, late by up to 40 frames, or on time; a repair packet may also come twice.
    #[test]
    fn no_wrong_byte_and_no_packet_twice_whatever_the_path_does(
        packets in prop::collection::vec((1..3u16, 30..1500usize, 0..600u64), 1..80),
        fates in prop::collection::vec((0..10u8, 1..40usize), 200),
        reorders: bool,
    ) {
        let (mut pair, mut fates) = (Pair::new(Segment::Dynamic), fates.into_iter().cycle());
        let (mut late, mut arrived) = (Vec::<(usize, Vec<u8>)>::new(), Vec::new());
        for (flow, len, micros) in packets.iter().copied().chain([(1, 30, 9000), (1, 30, 9000)]) {
            let mut frames = pair.wait(Time::micros(micros));
            let own = frames.len();
            frames.extend(pair.send(flow, len));
            for ((index, frame), (fate, delay)) in frames.into_iter().enumerate().zip(&mut fates) {
                if fate == 1 && reorders || fate == 2 && index != own {
                    late.push((delay, frame.clone()));
                }
                if fate > 1 {
                    pair.deliver(&frame);
                }
                arrived.extend((index == own && (fate > 1 || fate == 1 && reorders)).then_some(pair.sent.len() - 1));
                late.iter_mut().for_each(|one| one.0 -= 1);
                late.extract_if(.., |one| one.0 == 0).for_each(|(_, frame)| pair.deliver(&frame));
            }
        }
        late.iter().for_each(|(_, frame)| pair.deliver(frame));
        pair.wait(BUDGET * 10);

        for flow in [1, 2].into_iter().filter(|_| !reorders) {
            prop_assert!(pair.delivered.iter().filter(|&&number| pair.sent[number][21] == flow).is_sorted());
        }
        pair.delivered.sort_unstable();
        prop_assert!(pair.delivered.is_sorted_by(|a, b| a < b), "{:?}", pair.delivered);
        prop_assert!(arrived.iter().all(|number| pair.delivered.contains(number)));
        prop_assert_eq!((pair.env.pool.in_use(), pair.env.unfinished), (0, 0));
        prop_assert!(pair.ends.iter().all(|end| end.deadline() == Time::NEVER));
    }
}
