//! A sender and a receiver, with a channel that the test controls.

use proptest::prelude::*;
use xorfabric_proto::Rate;
use xorfabric_proto::table::{self, Common};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::{Bytes, LanePlan, build};

use super::*;
use crate::testing::seeded;

/// What the channel does to a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Passes,
    Lost,
    Doubled,
    /// It comes after the next that does.
    Late,
    Damaged,
    AckLost,
}

fn header(bytes: &[u8]) -> Header {
    Header::parse(&Packet::parse(&bytes[TAGGED_LEN..]).unwrap()).unwrap().0
}

/// Sends 20 packets, of which the first have these `fates`. Gives the counts, and the bytes that were taken.
fn transfer(fates: &[Fate]) -> (FlowPackets, u64) {
    let reliable =
        build!(table::Reliable { window: Some(Bytes::new(800)), timeout: Some(Time::millis(1)) });
    let common = build!(Common { reliable, lanes: LanePlan::new(&[0], 1, false).unwrap() });
    let ends = [0, 1].map(HostId::new);
    let order =
        FlowOrder { ends, bytes: 950, packet_len: 100, stop: Time::NEVER, ..FlowOrder::default() };
    let (mut sender, mut receiver) = (
        Sender::new(&common, &Default::default(), Rate::bps(1), vec![order]),
        Receiver::new(&common, ends[1]),
    );
    let (mut env, mut fates, mut late, mut has_turn) =
        (Env::for_tests(), fates.iter(), Vec::new(), false);
    env.unfinished = 1;
    while env.unfinished > 0 {
        if !has_turn {
            env.now = sender.deadline();
            assert_ne!(env.now, Time::NEVER, "the flow has stalled");
            has_turn = sender.poll(&mut env).is_some();
            continue;
        }
        let (frame, wants_more) = sender.take_turn(&mut env, 0);
        has_turn = wants_more;
        let Some(frame) = frame else { continue };
        let mut bytes = env.pool.bytes(&frame).to_vec();
        let fate = header(&bytes).is_data().then(|| fates.next().copied()).flatten();
        env.pool.free(frame);
        *bytes.last_mut().unwrap() ^= u8::from(fate == Some(Fate::Damaged));
        let arrivals = match fate {
            Some(Fate::Lost) => Vec::new(),
            Some(Fate::Late) => {
                late.push(bytes);
                Vec::new()
            }
            Some(Fate::Damaged) => vec![bytes],
            _ if !header(&bytes).is_data() => vec![bytes],
            _ => vec![bytes; 1 + usize::from(fate == Some(Fate::Doubled))]
                .into_iter()
                .chain(late.drain(..))
                .collect(),
        };
        for bytes in arrivals {
            let frame = env.blank_frame(bytes.len()).unwrap();
            env.pool.bytes_mut(&frame).copy_from_slice(&bytes);
            if let Some(ack) = receiver
                .receive(&mut env, header(&bytes), &frame)
                .filter(|_| fate != Some(Fate::AckLost))
            {
                let ack = header(env.pool.bytes(&ack));
                has_turn |= sender.handle_ack(&mut env, &ack).is_some();
            }
        }
    }
    (Account::sum(env.accounts.iter()), receiver.watched().map(|flow| flow.1).sum())
}

#[test]
fn it_goes_back_at_once_for_a_gap_and_after_a_timeout_for_the_last_packet() {
    let retransmitted =
        |before, fate| transfer(&[vec![Fate::Passes; before], vec![fate]].concat()).0.retransmitted;
    assert_eq!(
        [(3, Fate::Passes), (3, Fate::Lost), (19, Fate::Lost)]
            .map(|(at, fate)| retransmitted(at, fate)),
        [0, 2, 1]
    );
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_flow_finishes_and_each_harm_is_counted_exactly(
        fates in prop::collection::vec(
            prop::sample::select(&[Fate::Passes, Fate::Lost, Fate::Doubled, Fate::Late, Fate::Damaged, Fate::AckLost][..]),
            0..19,
        ),
    ) {
        let (counts, taken) = transfer(&fates);
        let count = |wanted| fates.iter().filter(|&&fate| fate == wanted).count() as u64;
        prop_assert_eq!((taken, counts.sent - counts.retransmitted), (950 + 20 * HEADERS_LEN as u64, 20));
        prop_assert_eq!(
            [counts.sent - counts.delivered - counts.corrupt, counts.duplicated, counts.reordered, counts.corrupt],
            [Fate::Lost, Fate::Doubled, Fate::Late, Fate::Damaged].map(count)
        );
    }
}
