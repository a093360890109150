//! Each algorithm against figures worked out from its paper's equations.

use proptest::prelude::*;

use super::*;
use crate::wire::int::Meter;
use crate::wire::testing::seeded;

const LINE: Rate = Rate::bps(10_000_000_000);
const ROUND_TRIP: Time = Time::micros(20);
/// What that holds.
const CAPACITY: u64 = 25_000;

fn start(algorithm: &str) -> Box<dyn Sources> {
    let settings = RateControl { algorithm: algorithm.into(), ..RateControl::default() };
    let path = Path::new(LINE, ROUND_TRIP, Bytes::new(1500));
    let mut sources = Table::new(&settings, path).unwrap().sources(&[path]).unwrap();
    sources.start(0, 0, Time::ZERO);
    sources
}

fn link(id: u32, queue_bytes: u32, meter: Meter) -> LinkReport {
    LinkReport { id, queue_bytes, meter }
}

/// The one that ends this `round`.
fn answer(round: u64) -> Answer<'static> {
    let now = ROUND_TRIP * round;
    Answer { now, round_trip: ROUND_TRIP, bytes: 1500, ends_round: true, ..Answer::default() }
}

fn after(sources: &mut dyn Sources, answer: Answer) -> Limits {
    sources.handle_answer(0, &answer);
    sources.limits(0, answer.now)
}

#[test]
fn cmdpd_gives_up_what_was_waiting_once_in_a_round_trip() {
    let (mut cmdpd, [deviation, round_trip]) = (start("cmdpd"), [20, 50].map(Time::micros));
    let late = |round| Answer { deviation, round_trip, ..answer(round) };
    let windows = [4, 5, 8].map(|round| after(&mut *cmdpd, late(round)).window);
    assert_eq!(windows, [15_000, 15_000, 9000]);
    let limits = after(&mut *cmdpd, Answer { bytes: 9000, ..answer(9) });
    assert_eq!((limits.window, limits.rate), (9390, Rate::bps(9390 * 400_000)));
}

#[test]
fn dcqcn_halves_at_first_then_recovers_in_five_steps_and_adds() {
    let mut dcqcn = start("dcqcn");
    let megabits = |limits: Limits| limits.rate.as_bps() / 1_000_000;
    assert_eq!([0, 0].map(|round| megabits(after(&mut *dcqcn, answer(round)))), [5000, 2500]);
    let rates = [1, 2, 5, 6].map(|timers| megabits(dcqcn.limits(0, Time::micros(55) * timers)));
    assert_eq!(rates, [3750, 4375, 4921, 5010]);
    // After 256 timers without a notice, α is 1/e.
    let mut dcqcn = start("dcqcn");
    after(&mut *dcqcn, answer(0));
    assert_eq!(megabits(after(&mut *dcqcn, answer(704))), 8164);
}

#[test]
fn hpcc_goes_by_its_busiest_link_and_reacts_to_a_queue_once() {
    let mut hpcc = start("hpcc");
    let mut window = |round: u64, ends_round| {
        let (could, queue) = (round * CAPACITY, CAPACITY as u32 * 9 / 10);
        let links = [
            link(1, 0, Meter::new(LINE, could, could / 2)),
            link(2, queue, Meter::new(LINE, could, could)),
        ];
        after(&mut *hpcc, Answer { links: &links, ends_round, ..answer(round) }).window
    };
    // A load of 1.9 halves it, and 125 bytes are added. A meter's rate is rounded down a little.
    let windows =
        [(1, false), (2, false), (3, true), (4, true)].map(|(round, ends)| window(round, ends));
    let expected = [CAPACITY, 12_625, 12_625, 6437];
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
        let limits =
            after(&mut *timely, Answer { round_trip: Time::micros(micros), ..answer(round) });
        limits.rate.as_bps().div_ceil(10_000_000)
    });
    assert_eq!(rates.collect::<Vec<_>>(), [1000, 600, 610, 620, 630]);

    let mut timely = start("timely");
    let mut rate = |micros, round| {
        after(&mut *timely, Answer { round_trip: Time::micros(micros), ..answer(round) }).rate
    };
    rate(40, 1);
    assert_eq!(rate(44, 2).as_bps().div_ceil(10_000_000), 960);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_feedback_leaves_a_source_able_to_send(
        answers in prop::collection::vec((0..1u64 << 24, any::<[u32; 5]>(), any::<[bool; 2]>()), 1..40),
    ) {
        for name in &RateControl::NAMES[1..] {
            let (mut sources, mut now) = (start(name), Time::ZERO);
            prop_assert!(sources.limits(0, now).rate >= LINE, "{name}");
            for &(gap, [trip, deviation, bytes, queue, could], [ends_round, is_marked]) in &answers {
                now += Time::nanos(gap);
                let [round_trip, deviation] = [trip, deviation].map(|nanos| Time::nanos(u64::from(nanos) >> (gap % 33)));
                let links = [link(1, queue, Meter::new(LINE, could.into(), bytes.into()))];
                let bytes = u64::from(bytes % 3000 + 1);
                let answer = Answer { now, round_trip, bytes, ends_round, is_marked, deviation, links: &links };
                sources.sent(0, bytes);
                prop_assert!(after(&mut *sources, answer).window > 0, "{name}");
            }
        }
    }
}
