//! Each algorithm against figures worked out from its equations.

use proptest::prelude::*;
use xorfabric_proto::Bytes;

use super::*;
use crate::testing::seeded;

const LINE: Rate = Rate::bps(10_000_000_000);
const BASE_RTT: Time = Time::micros(20);
/// What that holds.
const BDP: u64 = 25_000;

/// Returns the wire bytes of the frames of 1250 bytes that hold so much `payload`, beside 88 bytes of headers and framing.
fn wire(payload: u64) -> u64 {
    payload * 1250 / 1162
}

fn start(algorithm: &str) -> Controller {
    start_with(algorithm, "")
}

fn start_with(algorithm: &str, keys: &str) -> Controller {
    let path = Path::new(LINE, BASE_RTT, Bytes::new(1250), Time::micros(1));
    built_in().build(algorithm, &mut keys.parse().unwrap(), &path).unwrap()
}

fn megabits(limits: Limits) -> u64 {
    (limits.rate.as_bps() + 500_000) / 1_000_000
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
fn dctcp_cuts_at_the_first_mark_or_loss_and_not_again_for_the_same_window() {
    let mut dctcp = start("dctcp");
    dctcp.on_sent(Time::ZERO, 4500);
    let marked = Ack { is_marked: true, ends_round: false, ..ack(1) };
    assert_eq!([marked; 2].map(|ack| after(&mut dctcp, ack).window), [wire(BDP).div_ceil(2); 2]);
    dctcp.on_loss(BASE_RTT, 1500);
    assert_eq!(megabits(dctcp.limits()), 5000);
    dctcp.on_sent(BASE_RTT, 3000);
    // It grows by 1,000 bytes in 13 µs.
    assert_eq!(after(&mut dctcp, ack(2)).window, wire(BDP / 2 + 1538));
    dctcp.on_loss(BASE_RTT * 2, 1500);
    assert_eq!(dctcp.limits().window, wire(7019));
}

#[test]
fn cmdpd_gives_up_what_was_waiting_once_in_a_rtt() {
    let mut cmdpd = start_with("cmdpd", "target_scaling = '0s'");
    let [queueing_delay, rtt] = [16, 36].map(Time::micros);
    let late = |round| Ack { queueing_delay, rtt, ..ack(round) };
    // Each cut leaves 20/36 of the window, which is paced over 36 µs.
    assert_eq!([4, 5, 8].map(|round| megabits(after(&mut cmdpd, late(round)))), [3086, 3086, 1715]);
    let limits = after(&mut cmdpd, Ack { bytes: 7716, ..ack(9) });
    assert_eq!(limits.rate, Rate::bps((7716 + 390) * 400_000));
    assert_eq!((limits.window, limits.ack_spacing), (2 * 8106, 8106));
}

#[test]
fn cmdpd_spares_a_slow_sender_and_ignores_queues_that_do_not_count() {
    let rate_after = |bytes, queueing_delay| {
        let mut cmdpd = start("cmdpd");
        for round in 1..20 {
            after(&mut cmdpd, Ack { bytes, ..ack(round) });
        }
        let rtt = Time::micros(40);
        megabits(after(&mut cmdpd, Ack { bytes, queueing_delay, rtt, ..ack(20) }))
    };
    let [fast, slow] = [BDP, BDP / 16].map(|bytes| {
        [Time::ZERO, Time::micros(20)].map(|queueing_delay| rate_after(bytes, queueing_delay))
    });
    // The doubled RTT halves the rate only if it is the queue's. The fast sender also halves its window.
    assert!(fast[0] >= 10_000 && fast[1] < fast[0] * 26 / 100, "{fast:?}");
    assert!(slow[0] >= 10_000 && slow[1] > slow[0] * 49 / 100, "{slow:?}");
}

/// Returns DCQCN's rate in Mbit/s at each of these microseconds, after CNPs at 0 and 5 µs.
fn dcqcn_rates<const N: usize>(keys: &str, micros: [u64; N]) -> [u64; N] {
    let mut dcqcn = start_with("dcqcn", keys);
    after(&mut dcqcn, ack(0));
    assert_eq!(megabits(limits_at(&mut dcqcn, Time::micros(3))), 10_000);
    after(&mut dcqcn, Ack { now: Time::micros(5), ..ack(0) });
    micros.map(|at| megabits(limits_at(&mut dcqcn, Time::micros(at))))
}

#[test]
fn dcqcn_cuts_by_its_timer_and_keeps_the_target_until_the_rate_has_risen() {
    // α is (255/256)⁴ at the first cut, and 0.973 at the second.
    assert_eq!(dcqcn_rates("", [7, 8, 307, 308, 608]), [5078, 2607, 2607, 6304, 8152]);
    // One step of fast recovery, one of 2 Mbit/s, and then steps of 20.
    assert_eq!(dcqcn_rates("clamp_target = true", [308, 608, 908]), [3842, 4461, 4780]);
}

#[test]
fn a_rate_has_a_window_only_if_one_is_asked_for() {
    for algorithm in ["dcqcn", "timely"] {
        assert_eq!(start(algorithm).limits().window, u64::MAX);
    }
    let windows = ["window = 'fixed'", "window = 'scaled'"].map(|keys| {
        let mut dcqcn = start_with("dcqcn", keys);
        after(&mut dcqcn, ack(0));
        limits_at(&mut dcqcn, Time::micros(4)).window
    });
    assert_eq!(windows, [wire(BDP), wire(12_694)]);
}

#[test]
fn hpcc_goes_by_its_busiest_link_and_reacts_to_a_queue_once() {
    let mut hpcc = start("hpcc");
    let mut window = |round: u64, ends_round| {
        let (could, queue) = (round * 25_600, 22_528);
        let links = [
            LinkReport::new(1, LINE, 0, [could, could / 2]),
            LinkReport::new(2, LINE, queue, [could, could]),
        ];
        after(&mut hpcc, Ack { links: &links, ends_round, ..ack(round) }).window
    };
    // A load of 1.9 halves it, and 125 bytes are added. Each frame has 42 bytes of telemetry.
    // A report's rate is rounded a little.
    let windows =
        [(1, false), (2, false), (3, true), (4, true)].map(|(round, ends)| window(round, ends));
    let expected = [BDP, 12_625, 12_625, 6437].map(|payload| wire(payload) * 1292 / 1250);
    assert!(
        windows.iter().zip(expected).all(|(&got, want)| got.abs_diff(want) < want / 50),
        "{windows:?}"
    );
}

#[test]
fn timely_follows_the_gradient_between_its_thresholds() {
    let mut timely = start("timely");
    let trips = [20, 30, 50, 30, 1000, 40, 40, 40, 40, 40, 40].into_iter().zip(1..);
    let rates = trips.map(|(micros, round)| {
        megabits(after(&mut timely, Ack { rtt: Time::micros(micros), ..ack(round) }))
    });
    // The third gradient is 0.93. Above `high`, only the RTT counts. The sixth rise in a row is five times as large.
    assert_eq!(
        Vec::from_iter(rates),
        [10_000, 10_000, 2563, 2573, 1544, 1554, 1564, 1574, 1584, 1594, 1644]
    );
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
                let links = [LinkReport::new(1, LINE, queue.into(), [could.into(), bytes.into()])];
                let bytes = u64::from(bytes % 3000 + 1);
                let ack = Ack { now, rtt, bytes, in_flight: 0, ends_round, is_marked, queueing_delay, links: &links };
                controller.on_sent(now, bytes);
                prop_assert!(after(&mut controller, ack).window > 0, "{name}");
            }
        }
    }
}
