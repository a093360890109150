//! How a sender finds the losses of which no NACK tells it: by probes, and by the RTO.
//!
//! Sprayed packets overtake each other, so a gap proves nothing. But a probe with a packet's own EV queues behind that
//! packet, and if the receiver then lacks the packet, it is lost.

use xorfabric_proto::Time;

use super::scoreboard::{Scoreboard, Sent};

/// The most times that the RTO doubles.
const MOST_DOUBLINGS: u32 = 6;
/// A receiver delays an ACK for at most this many base RTTs.
pub(super) const ACK_DELAY_RTTS: u64 = 2;

/// What a sender is to do when a timer is due.
pub(super) enum Step {
    /// Send a probe along the path of this packet.
    Probe(Sent),
    /// Send a probe on any path, since nothing has been heard for an RTO.
    Ask,
    /// Send this packet again.
    TimeOut(Sent),
}

pub(super) struct Recovery {
    base_rtt: Time,
    least_rto: Time,
    has_probes: bool,
    is_lossless: bool,
    /// A running maximum of the RTT, which decays.
    recent_rtt: Time,
    /// When the latest packet left of which the receiver has told.
    answered: Time,
    /// When the receiver was last heard from.
    heard_at: Time,
    /// When the flow last sent a packet or heard the receiver, and the probes for its newest packet since.
    active_at: Time,
    tail_probes: u32,
    /// When the packets that have had a probe get another.
    probe_again_at: Time,
    /// The RTOs in a row without a word from the receiver, and when the last one ended.
    timeouts: u32,
    timed_out_at: Time,
}

impl Recovery {
    pub(super) fn new(
        now: Time,
        base_rtt: Time,
        least_rto: Time,
        has_probes: bool,
        is_lossless: bool,
    ) -> Self {
        Self {
            base_rtt,
            least_rto,
            has_probes,
            is_lossless,
            recent_rtt: base_rtt,
            answered: Time::ZERO,
            heard_at: now,
            active_at: now,
            tail_probes: 0,
            probe_again_at: Time::NEVER,
            timeouts: 0,
            timed_out_at: Time::ZERO,
        }
    }

    #[inline]
    pub(super) fn on_sent(&mut self, now: Time) {
        self.active_at = now;
    }

    /// Notes any packet from the receiver, which may answer the packet that was `sent`, and may give an `rtt`.
    #[inline]
    pub(super) fn on_heard(&mut self, now: Time, sent: Option<Sent>, rtt: Option<Time>) {
        self.heard_at = now;
        self.active_at = now;
        self.tail_probes = 0;
        if std::mem::take(&mut self.timeouts) > 0 {
            self.answered = self.answered.max(self.timed_out_at);
        }
        self.answered = self.answered.max(sent.map_or(Time::ZERO, |sent| sent.at));
        if let Some(rtt) = rtt {
            self.recent_rtt = rtt.max(self.recent_rtt - (self.recent_rtt - rtt) / 16);
        }
    }

    #[inline]
    fn rto(&self) -> Time {
        self.least_rto.max(self.recent_rtt * 2) * (1 << self.timeouts)
    }

    /// Returns when the RTO of the `oldest` packet ends, or that of a flow which only waits for credit.
    #[inline]
    fn timeout_at(&self, oldest: Option<Sent>) -> Time {
        match oldest {
            Some(sent) if self.timeouts == 0 || !self.is_lossless => sent.at + self.rto(),
            _ => self.active_at.max(self.timed_out_at) + self.rto(),
        }
    }

    /// Returns when a packet that a later one has overtaken gets a probe.
    #[inline]
    fn probe_at(&self, sent: Option<Sent>) -> Time {
        let overtaken = sent.filter(|sent| sent.at < self.answered);
        overtaken.map_or(Time::NEVER, |sent| sent.at + self.recent_rtt + self.base_rtt / 2)
    }

    /// Returns when the newest packet gets a probe, since nothing follows that could overtake it.
    #[inline]
    fn tail_probe_at(&self) -> Time {
        let silence = self.recent_rtt + self.base_rtt * (ACK_DELAY_RTTS + 1);
        self.active_at + silence * (1 << self.tail_probes)
    }

    /// Returns when [`Self::next_step`] has work.
    #[inline]
    pub(super) fn deadline(&self, board: &mut Scoreboard, needs_credit: bool) -> Time {
        let oldest = board.oldest();
        match oldest {
            None if !needs_credit => Time::NEVER,
            Some(_) if self.has_probes => (self.timeout_at(oldest).min(self.tail_probe_at()))
                .min(self.probe_at(board.oldest_unprobed()))
                .min(self.probe_again_at),
            _ => self.timeout_at(oldest),
        }
    }

    /// Returns the next thing that is due, if any.
    pub(super) fn next_step(
        &mut self,
        now: Time,
        board: &mut Scoreboard,
        needs_credit: bool,
    ) -> Option<Step> {
        let oldest = board.oldest();
        if (oldest.is_some() || needs_credit) && self.timeout_at(oldest) <= now {
            return Some(self.time_out(now, oldest));
        }
        let oldest = oldest.filter(|_| self.has_probes)?;
        if self.probe_again_at <= now {
            self.probe_again_at = Time::NEVER;
            board.forget_probes();
        }
        let unprobed = board.oldest_unprobed();
        if self.probe_at(unprobed) <= now {
            board.note_probe();
            // A probe can be lost too. The wait for the next doubles with the age of the oldest packet.
            self.probe_again_at = self.probe_again_at.min(now + (now - oldest.at));
            unprobed.map(Step::Probe)
        } else if self.tail_probe_at() <= now {
            self.tail_probes = (self.tail_probes + 1).min(u32::BITS);
            board.newest().map(Step::Probe)
        } else {
            None
        }
    }

    fn time_out(&mut self, now: Time, oldest: Option<Sent>) -> Step {
        let is_silent = now - self.heard_at >= self.least_rto;
        // In a lossless class, a packet that nothing has overtaken is more likely paused than lost.
        let lost = oldest
            .filter(|sent| !self.is_lossless || sent.at < self.answered && self.timeouts == 0);
        if lost.is_none_or(|sent| is_silent && sent.at >= self.timed_out_at && sent.attempt > 0) {
            self.timeouts = (self.timeouts + 1).min(MOST_DOUBLINGS);
            self.timed_out_at = now;
        }
        lost.map_or(Step::Ask, Step::TimeOut)
    }
}
