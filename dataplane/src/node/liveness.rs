//! Link failure detection, by carrier and by hellos that find a link that has fallen silent.
//!
//! Hello intervals are counted on the fabric's clock. An engine that runs late ends only one interval, however
//! many it has missed.

use xorfabric_proto::Time;
use xorfabric_proto::faults::{Condition, Health};
use xorfabric_proto::table::Hellos;
use xorfabric_proto::wire::hello::Hello;

/// A peer that is silent for this many hello intervals is asked for a reply. Its frames may be lost by chance.
const ASK_AFTER: u32 = 2;

pub(crate) struct Liveness {
    health: Health,
    /// The link's true condition. The node itself sees only whether there is a carrier.
    condition: Condition,
    /// The hello settings, or `None` if hellos are off.
    hellos: Option<Hellos>,
    /// The length of this link's hello interval. `tick_at` is when the current interval ends.
    interval: Time,
    tick_at: Time,
    /// Whether the link may lose control frames, such as hellos and PFC resumes, at any time.
    loses_control: bool,
    /// For how many more intervals without a pause the link is still watched after a black hole has ended.
    hellos_after_repair: u8,
    /// The number of hello intervals in the link's RTT. A slow or long link may miss that many more hellos.
    slack: u32,
    /// Whether any frame has arrived in this interval. `misses` counts the silent intervals before it.
    pub(super) has_heard: bool,
    misses: u32,
    peer_has_lost_us: bool,
    /// The number of hello intervals since the link was last up.
    doubts: u32,
    /// The link's count of sent frames at the last tick, plus the hellos sent since.
    sent: u64,
    owes_hello: bool,
    /// Whether the next hello asks for a reply. Only `tick` and a new `doubt` set this, so replies cannot loop.
    has_question: bool,
    was_paused: bool,
}

impl Liveness {
    pub(super) fn new(hellos: Option<Hellos>) -> Self {
        Self {
            health: Health::Up,
            condition: Condition::Up,
            hellos,
            interval: Time::NEVER,
            tick_at: Time::NEVER,
            loses_control: false,
            hellos_after_repair: 0,
            slack: 0,
            has_heard: false,
            misses: 0,
            peer_has_lost_us: false,
            doubts: 0,
            sent: 0,
            owes_hello: false,
            has_question: false,
            was_paused: false,
        }
    }

    #[inline(always)]
    pub(crate) fn health(&self) -> Health {
        self.health
    }

    #[inline(always)]
    pub(super) fn condition(&self) -> Condition {
        self.condition
    }

    #[inline(always)]
    pub(super) fn owes_hello(&self) -> bool {
        self.owes_hello
    }

    /// Returns when the current hello interval ends.
    #[inline(always)]
    pub(super) fn tick_at(&self) -> Time {
        self.tick_at
    }

    /// Starts or stops the hello timer, according to whether there is anything to detect. Call it after any change.
    pub(super) fn schedule(&mut self, now: Time) {
        let Some(hellos) = self.hellos else { return };
        let is_unsettled = match self.condition {
            Condition::Up => {
                self.health != Health::Up || self.hellos_after_repair > 0 || self.loses_control
            }
            _ => self.health != Health::Down,
        };
        if hellos.is_on_demand && !is_unsettled {
            self.tick_at = Time::NEVER;
        } else if self.tick_at == Time::NEVER {
            // Continue as if the link had exchanged hellos since time zero.
            self.tick_at = self.interval * (now.as_nanos() / self.interval.as_nanos() + 1);
            self.has_heard |= self.health == Health::Up;
        }
    }

    /// Adapts the hello interval to a link whose RTT is `base_rtt`. `loses_control` says whether the link may
    /// lose control frames.
    pub(super) fn set_link(&mut self, base_rtt: Time, loses_control: bool) {
        self.loses_control = loses_control;
        self.interval = match self.hellos {
            Some(hellos) if hellos.is_on_demand => base_rtt * Hellos::ROUND_TRIPS,
            Some(hellos) => hellos.interval,
            None => Time::NEVER,
        }
        .max(Time::nanos(1));
        let intervals = base_rtt.as_nanos() / self.interval.as_nanos();
        self.misses = if self.has_lost_peer() { u32::MAX } else { 0 };
        self.slack = intervals.min(u64::from(u32::MAX / 2)) as u32;
    }

    pub(super) fn has_lost_peer(&self) -> bool {
        self.hellos.is_some_and(|hellos| self.misses >= u32::from(hellos.misses) + self.slack)
    }

    /// Sets the link's true condition. A link that has lost its carrier, or whose failure `is_known`, is declared down
    /// at once. With hellos, it is used again only when both ends have heard each other.
    pub(super) fn set_condition(&mut self, condition: Condition, is_known: bool) {
        let before = std::mem::replace(&mut self.condition, condition);
        if before == Condition::Blackhole {
            self.hellos_after_repair = ASK_AFTER as u8;
        }
        if condition == Condition::Down || is_known {
            (self.health, self.has_heard) = (Health::Down, false);
            (self.misses, self.peer_has_lost_us) = (u32::MAX, self.hellos.is_some());
        } else if self.hellos.is_none() {
            self.health = Health::Up;
        } else {
            self.owes_hello |= before == Condition::Down;
        }
    }

    /// Ends a hello interval. `sent` is the link's total count of frames of any kind, `is_busy` says whether it is
    /// sending one now, and `is_paused` whether any lane is paused.
    pub(super) fn tick(&mut self, now: Time, sent: u64, is_busy: bool, is_paused: bool) {
        self.tick_at = now + self.interval;
        self.hellos_after_repair = self.hellos_after_repair.saturating_sub(u8::from(!is_paused));
        if self.condition == Condition::Down {
            return;
        } else if std::mem::take(&mut self.has_heard) {
            self.hear();
        } else {
            self.misses = self.misses.saturating_add(1);
        }
        // A black hole too short to be noticed may have swallowed a resume.
        let stays_paused = std::mem::replace(&mut self.was_paused, is_paused) && is_paused;
        self.has_question =
            self.misses >= ASK_AFTER + self.slack || self.peer_has_lost_us || stays_paused;
        let is_silent = std::mem::replace(&mut self.sent, sent) == sent && !is_busy;
        self.owes_hello |= is_silent || self.has_question;
        self.doubts = self.doubts.saturating_add((self.health != Health::Up).into());
        self.judge();
    }

    pub(super) fn on_hello(&mut self, hello: Hello) {
        if self.hellos.is_some() {
            self.peer_has_lost_us = hello.has_lost_peer;
            self.owes_hello |= hello.asks;
            self.hear();
            self.judge();
        }
    }

    /// Counts the peer as silent until it is heard again, and asks it for a reply at once.
    pub(super) fn doubt(&mut self) {
        if self.hellos.is_some() && self.condition != Condition::Down {
            let is_new = !self.has_lost_peer();
            (self.misses, self.has_heard) = (u32::MAX, false);
            (self.owes_hello, self.has_question) =
                (self.owes_hello || is_new, self.has_question || is_new);
            self.judge();
        }
    }

    /// Schedules a hello, even if the link carries other traffic.
    pub(super) fn send_hello_soon(&mut self) {
        self.owes_hello |= self.condition != Condition::Down;
    }

    /// Returns the pending hello, and counts it as sent.
    pub(super) fn take_hello(&mut self) -> Hello {
        (self.owes_hello, self.sent) = (false, self.sent + 1);
        Hello {
            asks: std::mem::take(&mut self.has_question),
            has_lost_peer: self.has_lost_peer(),
            paused: Default::default(),
            identity: None,
        }
    }

    fn hear(&mut self) {
        self.owes_hello |= self.has_lost_peer();
        self.misses = 0;
    }

    fn judge(&mut self) {
        let give_up =
            self.hellos.map_or(0, |hellos| u32::from(hellos.misses) * (Hellos::GIVE_UP - 1));
        (self.health, self.doubts) = match self.health {
            _ if !self.has_lost_peer() && !self.peer_has_lost_us => (Health::Up, 0),
            Health::Down => (Health::Down, 0),
            _ if self.doubts >= give_up => (Health::Down, 0),
            _ => (Health::Suspected, self.doubts),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The two ends of a link, each with the number of frames that it has sent.
    struct Ends([(Liveness, u64); 2]);

    impl Ends {
        fn new() -> Self {
            Self([(); 2].map(|()| {
                (
                    Liveness::new(Some(Hellos {
                        interval: Time::millis(20),
                        misses: 4,
                        ..Default::default()
                    })),
                    0,
                )
            }))
        }

        /// Runs for `intervals` hello intervals, and returns each end's health. `passes` says whose frames arrive.
        fn run(&mut self, intervals: usize, passes: [bool; 2]) -> [Health; 2] {
            for _ in 0..intervals {
                self.0.iter_mut().for_each(|(end, sent)| end.tick(Time::ZERO, *sent, false, false));
                for from in [0, 1, 0, 1, 0, 1] {
                    if self.0[from].0.owes_hello() {
                        let hello = self.0[from].0.take_hello();
                        self.0[from].1 += 1;
                        self.0[1 - from].0.has_heard |= passes[from];
                        passes[from].then(|| self.0[1 - from].0.on_hello(hello));
                    }
                }
                assert!(self.0.iter().all(|end| !end.0.owes_hello()), "hellos answer each other");
            }
            self.0.each_ref().map(|end| end.0.health())
        }
    }

    #[test]
    fn silence_is_suspected_after_four_misses_and_given_up_after_twenty() {
        let mut ends = Ends::new();
        assert_eq!((ends.run(10, [true; 2]), ends.0[0].1), ([Health::Up; 2], 10));
        assert_eq!(ends.run(4, [false; 2]), [Health::Up; 2]);
        assert_eq!(ends.run(1, [false; 2]), [Health::Suspected; 2]);
        assert_eq!(ends.run(15, [false; 2]), [Health::Suspected; 2]);
        assert_eq!(ends.run(1, [false; 2]), [Health::Down; 2]);
        assert_eq!(ends.run(1, [true; 2]), [Health::Up; 2]);
    }

    #[test]
    fn a_long_link_may_miss_its_round_trip_too() {
        let mut ends = Ends::new();
        ends.0.iter_mut().for_each(|end| end.0.set_link(Time::millis(65), false));
        assert_eq!(
            [ends.run(6, [false; 2]), ends.run(1, [false; 2])],
            [[Health::Up; 2], [Health::Suspected; 2]]
        );
    }

    #[test]
    fn a_link_that_fails_one_way_is_left_by_both_ends() {
        let mut ends = Ends::new();
        assert_eq!(ends.run(6, [true, false]), [Health::Suspected; 2]);
        assert_eq!(ends.run(20, [true, false]), [Health::Down; 2]);
        assert_eq!(ends.run(2, [true; 2]), [Health::Up; 2]);
    }

    #[test]
    fn a_link_that_carries_anything_else_gets_no_hello() {
        let (mut end, _) = Ends::new().0.into_iter().next().unwrap();
        for sent in 1..100 {
            end.has_heard = true;
            end.tick(Time::ZERO, sent, false, false);
            assert!(!end.owes_hello() && end.health() == Health::Up);
        }
    }
}
