//! Packet spraying: the entropy value (EV) of each packet of a flow, by which ECMP picks the packet's path.

mod bitmap;
mod mixed;
mod oblivious;
mod reps;

use xorfabric_proto::Time;
use xorfabric_proto::random::Rng;
use xorfabric_proto::settings::Spray;

use self::bitmap::Bitmap;
use self::mixed::Mixed;
use self::oblivious::Oblivious;
use self::reps::Reps;

/// The UDP source ports at which the EVs of a flow may start.
const FIRST_PORTS: std::ops::Range<u64> = 10_000..60_000;

/// What became of a packet, as far as its path is to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Feedback {
    Good,
    Marked,
    /// The packet was trimmed or dropped, and its path still works.
    Lost,
    Timeout,
}

enum Scheme {
    Oblivious(Oblivious),
    Bitmap(Bitmap),
    Reps(Reps),
    Mixed(Mixed),
    OnePath,
}

/// The spraying of one flow, or of one connection.
pub(super) struct Sprayer {
    scheme: Scheme,
    /// The UDP source port of EV 0.
    first_port: u16,
    rng: Rng,
}

impl Sprayer {
    /// Returns a sprayer over `count` EVs, which is a power of two.
    pub(super) fn new(spray: Spray, count: u16, base_rtt: Time, mut rng: Rng) -> Self {
        let scheme = match spray {
            Spray::Oblivious => Scheme::Oblivious(Oblivious::new(count)),
            Spray::Bitmap => Scheme::Bitmap(Bitmap::new(count)),
            Spray::Reps => Scheme::Reps(Reps::new(count, base_rtt)),
            Spray::Mixed => Scheme::Mixed(Mixed::new(count)),
            Spray::None => Scheme::OnePath,
        };
        let first_port = FIRST_PORTS.start + rng.below(FIRST_PORTS.end - FIRST_PORTS.start);
        Self { scheme, first_port: first_port as u16, rng }
    }

    /// Returns the EV of the next packet.
    #[inline]
    pub(super) fn next(&mut self) -> u16 {
        match &mut self.scheme {
            Scheme::Oblivious(own) => own.next(&mut self.rng),
            Scheme::Bitmap(own) => own.next(&mut self.rng),
            Scheme::Reps(own) => own.next(&mut self.rng),
            Scheme::Mixed(own) => own.next(&mut self.rng),
            Scheme::OnePath => 0,
        }
    }

    /// Returns the UDP source port for `ev`, or `None` if the flow keeps its own.
    #[inline]
    pub(super) fn port(&self, ev: u16) -> Option<u16> {
        (!matches!(self.scheme, Scheme::OnePath)).then_some(self.first_port + ev)
    }

    #[inline]
    pub(super) fn on_feedback(&mut self, now: Time, ev: u16, feedback: Feedback) {
        match &mut self.scheme {
            Scheme::Bitmap(own) => own.on_feedback(ev, feedback),
            Scheme::Reps(own) => own.on_feedback(now, ev, feedback),
            Scheme::Mixed(own) => own.on_feedback(ev, feedback),
            Scheme::Oblivious(_) | Scheme::OnePath => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sprayer(spray: Spray) -> Sprayer {
        Sprayer::new(spray, 16, Time::micros(10), Rng::new(1, "test", 0))
    }

    fn take(sprayer: &mut Sprayer, count: usize) -> Vec<u16> {
        (0..count).map(|_| sprayer.next()).collect()
    }

    #[test]
    fn a_walk_uses_each_value_once_in_a_turn() {
        for spray in [Spray::Oblivious, Spray::Bitmap, Spray::Mixed] {
            for turn in take(&mut sprayer(spray), 64).chunks_mut(16) {
                turn.sort();
                assert!(turn.iter().copied().eq(0..16));
            }
        }
    }

    #[test]
    fn a_bitmap_skips_a_value_for_as_many_turns_as_its_penalty() {
        let mut sprayer = sprayer(Spray::Bitmap);
        sprayer.on_feedback(Time::ZERO, 5, Feedback::Lost);
        let values = take(&mut sprayer, 4 * 15 + 16);
        assert!(!values[..60].contains(&5) && values[60..].contains(&5));
    }

    #[test]
    fn good_values_are_used_again_in_order() {
        for (spray, expected) in [(Spray::Mixed, 0..10), (Spray::Reps, 2..10)] {
            let mut sprayer = sprayer(spray);
            sprayer.on_feedback(Time::ZERO, 15, Feedback::Marked);
            (0..10).for_each(|ev| sprayer.on_feedback(Time::ZERO, ev, Feedback::Good));
            assert!(take(&mut sprayer, expected.len()).into_iter().eq(expected));
        }
    }

    #[test]
    fn after_a_timeout_reps_keeps_to_what_has_worked_until_it_thaws() {
        let mut sprayer = sprayer(Spray::Reps);
        (1..4).for_each(|ev| sprayer.on_feedback(Time::ZERO, ev, Feedback::Good));
        sprayer.on_feedback(Time::ZERO, 2, Feedback::Timeout);
        assert!(take(&mut sprayer, 40).iter().all(|ev| [1, 3].contains(ev)));
        sprayer.on_feedback(Time::millis(20), 1, Feedback::Good);
        assert!(take(&mut sprayer, 16).iter().any(|&ev| ev > 3));
    }
}
