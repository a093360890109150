//! Each algorithm against figures worked out from its paper's equations.

use proptest::prelude::*;
use xorfabric_proto::Bytes;
use xorfabric_proto::wire::int::Meter;

use super::*;
use crate::testing::seeded;

const LINE: Rate = Rate::bps(10_000_000_000);
const BASE_RTT: Time = Time::micros(20);
/// What that holds.
const BDP: u64 = 25_000;

fn start(algorithm: &str) -> Controller {
    built_in()
        .build(algorithm, &mut Default::default(), &Path::new(LINE, BASE_RTT, Bytes::new(1500)))
        .unwrap()
}

fn link(id: u32, queue_bytes: u32, meter: Meter) -> LinkReport {
    LinkReport { id, queue_bytes, meter }
}

/// The one that ends this `round`.
fn ack(round: u64) -> Ack<'static> {
    let now = BASE_RTT * round;
    Ack { now, rtt: BASE_RTT, bytes: 1500, ends_round: true, ..Ack::default() }
}

/// Returns the limits at `now`, after any timer has run.
fn limits_at(controller: &mut Controller, now: Time) -> Limits {
    if controller.timer() <= now {
        controller.on_timer(now);
    }
    controller.limits()
}

/// Returns the limits after `ack`, which DCQCN takes as a CNP.
fn after(controller: &mut Controller, ack: Ack) -> Limits {
    limits_at(controller, ack.now);
    controller.on_ack(&ack);
    controller.on_cnp(ack.now);
    controller.limits()
}

#[test]
fn dctcp_halves_its_window_for_the_losses_of_one_round() {
    let mut dctcp = start("dctcp");
    (0..2).for_each(|_| dctcp.on_loss(Time::ZERO, 1500));
    assert_eq!(dctcp.limits().window, BDP / 2);
    assert_eq!(after(&mut dctcp, ack(1)).window, BDP / 2 + 1500);
    dctcp.on_loss(BASE_RTT, 1500);
    assert_eq!(dctcp.limits().window, 7000);
}

#[test]
fn cmdpd_gives_up_what_was_waiting_once_in_a_rtt() {
    let (mut cmdpd, [queueing_delay, rtt]) = (start("cmdpd"), [20, 50].map(Time::micros));
    let late = |round| Ack { queueing_delay, rtt, ..ack(round) };
    let windows = [4, 5, 8].map(|round| after(&mut cmdpd, late(round)).window);
    assert_eq!(windows, [15_000, 15_000, 9000]);
    let limits = after(&mut cmdpd, Ack { bytes: 9000, ..ack(9) });
    assert_eq!((limits.window, limits.rate), (9390, Rate::bps(9390 * 400_000)));
}

#[test]
fn dcqcn_halves_at_first_then_recovers_in_five_steps_and_adds() {
    let mut dcqcn = start("dcqcn");
    let megabits = |limits: Limits| limits.rate.as_bps() / 1_000_000;
    assert_eq!([0, 0].map(|round| megabits(after(&mut dcqcn, ack(round)))), [5000, 2500]);
    let rates =
        [1, 2, 5, 6].map(|timers| megabits(limits_at(&mut dcqcn, Time::micros(55) * timers)));
    assert_eq!(rates, [3750, 4375, 4921, 5010]);
    // After 256 timers without a notice, α is 1/e.
    let mut dcqcn = start("dcqcn");
    after(&mut dcqcn, ack(0));
    assert_eq!(megabits(after(&mut dcqcn, ack(704))), 8164);
}

#[test]
fn hpcc_goes_by_its_busiest_link_and_reacts_to_a_queue_once() {
    let mut hpcc = start("hpcc");
    let mut window = |round: u64, ends_round| {
        let (could, queue) = (round * BDP, BDP as u32 * 9 / 10);
        let links = [
            link(1, 0, Meter::new(LINE, could, could / 2)),
            link(2, queue, Meter::new(LINE, could, could)),
        ];
        after(&mut hpcc, Ack { links: &links, ends_round, ..ack(round) }).window
    };
    // A load of 1.9 halves it, and 125 bytes are added. A meter's rate is rounded down a little.
    let windows =
        [(1, false), (2, false), (3, true), (4, true)].map(|(round, ends)| window(round, ends));
    let expected = [BDP, 12_625, 12_625, 6437];
    assert!(
        windows.iter().zip(expected).all(|(&got, want)| got.abs_diff(want) < want / 200),
        "{windows:?}"
    );
}

#[test]
fn timely_follows_the_gradient_between_its_thresholds() {
    let mut timely = start("timely");
    let trips = [20, 120, 40, 40, 25].into_iter().zip(1..);
    let rates = trips.map(|(micros, round)| {
        let limits = after(&mut timely, Ack { rtt: Time::micros(micros), ..ack(round) });
        limits.rate.as_bps().div_ceil(10_000_000)
    });
    assert_eq!(rates.collect::<Vec<_>>(), [1000, 600, 610, 620, 630]);

    let mut timely = start("timely");
    let mut rate =
        |micros, round| after(&mut timely, Ack { rtt: Time::micros(micros), ..ack(round) }).rate;
    rate(40, 1);
    assert_eq!(rate(44, 2).as_bps().div_ceil(10_000_000), 960);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn any_feedback_leaves_a_source_able_to_send(
        acks in prop::collection::vec((0..1u64 << 24, any::<[u32; 5]>(), any::<[bool; 2]>()), 1..40),
    ) {
        for name in built_in().names() {
            let (mut controller, mut now) = (start(name), Time::ZERO);
            prop_assert!(controller.limits().rate >= LINE, "{name}");
            for &(gap, [trip, queueing_delay, bytes, queue, could], [ends_round, is_marked]) in &acks {
                now += Time::nanos(gap);
                let [rtt, queueing_delay] = [trip, queueing_delay].map(|nanos| Time::nanos(u64::from(nanos) >> (gap % 33)));
                let links = [link(1, queue, Meter::new(LINE, could.into(), bytes.into()))];
                let bytes = u64::from(bytes % 3000 + 1);
                let ack = Ack { now, rtt, bytes, ends_round, is_marked, queueing_delay, links: &links };
                controller.on_sent(now, bytes);
                prop_assert!(after(&mut controller, ack).window > 0, "{name}");
            }
        }
    }
}
