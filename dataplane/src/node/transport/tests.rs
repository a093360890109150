//! Two adapters that send one flow by a built-in transport, over a link that the test controls.

use proptest::prelude::*;
use xorfabric_proto::mechanism::Chosen;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::flow::{HEADERS_LEN, Header};
use xorfabric_proto::wire::ip;
use xorfabric_proto::{Bytes, LanePlan, PortId};

use super::*;
use crate::node::{Env, Logic, Mechanisms};
use crate::pool::Queue;
use crate::testing::seeded;

/// What the link does to a packet.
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

fn is_data(frame: &[u8]) -> bool {
    Header::parse(&ip::Packet::parse(&frame[TAGGED_LEN..]).unwrap()).unwrap().0.kind.is_data()
}

const GO_BACK_N: u8 = 0;
const UET: u8 = 1;

/// Sends 20 packets by this `transport`, of which the first have these `fates`, and returns their counts.
fn transfer(transport: u8, fates: &[Fate]) -> FlowCounts {
    let reliable =
        tables::Reliable { window: Some(Bytes::new(800)), timeout: Some(Time::millis(1)) };
    let lanes = LanePlan::new(&[0], 1, false).unwrap();
    let common = Common {
        reliable,
        lanes,
        transports: vec![Chosen { name: "uet".into(), keys: Default::default() }],
        host_count: 2,
        host_mtu: 1500,
        fabric_mtu: 1500,
        ..Common::default()
    };
    let hosts = [0, 1].map(HostId::new);
    let mut port = PortTable::default();
    port.paths.usual.base_rtt = Time::micros(10);
    port.paths.usual.loaded_delay = Time::millis(1);
    let mut adapters =
        hosts.map(|host| Mechanisms::default().adapter(&common, host, &port).unwrap());
    let mut env = Env::for_tests();
    env.refused = vec![0];
    adapters.iter_mut().for_each(|adapter| adapter.enable_flows());
    let spec = FlowSpec::new(FlowId(0), hosts, 950, HEADERS_LEN as u16 + 48);
    adapters[0].add_flow(&mut env, FlowSpec { transport, ..spec });
    let mut fates = fates.iter();
    let mut late = Vec::new();
    let mut loses_ack = false;
    while env.unfinished > 0 {
        let from = usize::from(adapters[1].deadline() <= adapters[0].deadline().max(env.now));
        env.now = adapters[from].deadline().max(env.now);
        assert_ne!(env.now, Time::NEVER, "the flow has stalled");
        adapters[from].poll(&mut env);
        let Some(mut departure) = env.departures.pop() else { continue };
        let frame = departure.frames.pop(&env.pool).unwrap();
        let mut bytes = env.pool.bytes(&frame).to_vec();
        env.pool.free(frame);
        let fate = is_data(&bytes).then(|| fates.next().copied()).flatten();
        *bytes.last_mut().unwrap() ^= u8::from(fate == Some(Fate::Damaged));
        let was_losing_ack = std::mem::replace(&mut loses_ack, fate == Some(Fate::AckLost));
        let arrivals = match fate {
            _ if from == 1 && was_losing_ack => Vec::new(),
            Some(Fate::Lost) => Vec::new(),
            Some(Fate::Late) => {
                late.push(bytes);
                Vec::new()
            }
            _ if fate == Some(Fate::Damaged) || !is_data(&bytes) => vec![bytes],
            _ => [vec![bytes; 1 + usize::from(fate == Some(Fate::Doubled))], late.split_off(0)]
                .concat(),
        };
        let mut frames = Queue::default();
        for bytes in arrivals {
            let frame = env.pool.copy_in(&bytes).unwrap();
            frames.push(&mut env.pool, frame);
        }
        adapters[1 - from].on_frames(&mut env, PortId::new(0), frames.into_batch());
    }
    env.flow_counts.remove(0)
}

#[test]
fn go_back_n_repeats_all_from_a_gap_on_and_uet_only_what_is_lost() {
    let retransmitted = |transport| {
        [(3, Fate::Passes), (3, Fate::Lost), (19, Fate::Lost), (3, Fate::Late)].map(
            |(before, fate)| {
                transfer(transport, &[vec![Fate::Passes; before], vec![fate]].concat())
                    .retransmitted
            },
        )
    };
    assert_eq!(retransmitted(GO_BACK_N)[..3], [0, 2, 1]);
    assert_eq!(retransmitted(UET), [0, 1, 1, 0]);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_flow_finishes_and_each_harm_is_counted_exactly(
        transport in GO_BACK_N..=UET,
        fates in prop::collection::vec(
            prop::sample::select(&[Fate::Passes, Fate::Lost, Fate::Doubled, Fate::Late, Fate::Damaged, Fate::AckLost][..]),
            0..19,
        ),
    ) {
        let counts = transfer(transport, &fates);
        let count = |wanted| fates.iter().filter(|&&fate| fate == wanted).count() as u64;
        prop_assert_eq!((counts.accepted_bytes[0], counts.sent - counts.retransmitted), (950 + 20 * HEADERS_LEN as u64, 20));
        prop_assert_eq!(
            [counts.sent - counts.delivered - counts.corrupt, counts.duplicated, counts.reordered, counts.corrupt],
            [Fate::Lost, Fate::Doubled, Fate::Late, Fate::Damaged].map(count)
        );
    }
}
