//! The sending end of a link: its rate, delay, jitter and loss.
//!
//! A node paces its own links, so queues form in the node, where flow control, INT and coding can
//! see them.

use xorfabric_proto::random::Rng;
use xorfabric_proto::table::{self, UNPACED_FRAME_GAP};
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::wire::int::Meter;
use xorfabric_proto::{PortId, Rate, Time};

use super::{Departure, Env};
use crate::counters::DropReason;
use crate::pool::{Frame, Queue};

/// The link's own clock counts in these fractions of a nanosecond, so that no rounding adds up.
const FRACTION_BITS: u32 = 32;

/// What a frame is to a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// It carries a packet, plain or coded.
    Packet,
    /// It tests a decoding path or a span, and so is lost as a packet would be.
    Probe,
    /// It is for the next node only.
    Control,
    /// The same, but a hello. Its losses are drawn apart, so that hellos do not decide which pauses are lost.
    Hello,
}

pub(crate) struct Link {
    port: PortId,
    settings: table::Link,
    /// The most frames that it takes at once. Only a link with no rate, loss or jitter takes several.
    pub(super) burst: usize,
    per_byte: u64,
    per_frame: u64,
    /// When the last frame's last bit leaves.
    busy_until: u128,
    last_arrival: Time,
    /// When the last frame with a packet reaches the other end.
    pub(crate) last_packet_arrival: Time,
    /// What all its frames have taken on the wire.
    wire_bytes: u64,
    /// The time and the bytes of those that it sent at earlier rates.
    sent_before: (Time, u64),
    rng: Rng,
    hello_rng: Rng,
    /// Frames with a packet.
    pub(crate) packets: u64,
    /// The sum of their lengths.
    pub(crate) bytes: u64,
    /// All other frames.
    pub(crate) control_frames: u64,
}

impl Link {
    pub(crate) fn new(port: PortId, settings: table::Link, burst: usize, rng: Rng) -> Self {
        let mut link = Self {
            port,
            settings,
            burst,
            per_byte: 0,
            per_frame: 0,
            busy_until: 0,
            last_arrival: Time::ZERO,
            last_packet_arrival: Time::ZERO,
            wire_bytes: 0,
            sent_before: (Time::ZERO, 0),
            hello_rng: Rng::new(rng.clone().below(u64::MAX), "hellos", 0),
            rng,
            packets: 0,
            bytes: 0,
            control_frames: 0,
        };
        link.retune(settings, burst);
        link
    }

    /// Changes what the link is like, from the next frame on.
    pub(super) fn retune(&mut self, settings: table::Link, burst: usize) {
        let (time, bytes) = self.sent_before;
        self.sent_before = (time + self.time_for(self.wire_bytes - bytes), self.wire_bytes);
        (self.settings, self.burst) = (settings, burst);
        (self.per_byte, self.per_frame) = match settings.rate {
            Rate::UNLIMITED => (0, UNPACED_FRAME_GAP.as_nanos() << FRACTION_BITS),
            rate => (rate.time_for(1 << FRACTION_BITS).as_nanos(), 0),
        };
    }

    /// The time that so many `bytes` take, if the link is paced.
    #[inline]
    pub(super) fn time_for(&self, bytes: u64) -> Time {
        Time::nanos(((u128::from(bytes) * u128::from(self.per_byte)) >> FRACTION_BITS) as u64)
    }

    /// When the next frame can start.
    #[inline]
    pub(crate) fn free_at(&self) -> Time {
        Time::nanos((self.busy_until >> FRACTION_BITS) as u64)
    }

    #[inline]
    pub(super) fn is_paced(&self) -> bool {
        self.per_byte > 0
    }

    pub(super) fn mtu(&self) -> usize {
        self.settings.mtu
    }

    /// For how long it has been sending up to `now`, if it is paced.
    pub(crate) fn busy_time(&self, now: Time) -> Option<Time> {
        // A link that is down is held, not busy.
        let ahead =
            Some(self.free_at()).filter(|&at| at != Time::NEVER).map_or(Time::ZERO, |at| at - now);
        (self.settings.rate != Rate::UNLIMITED).then(|| {
            self.sent_before.0 + self.time_for(self.wire_bytes - self.sent_before.1) - ahead
        })
    }

    /// Its state for INT, if it is paced.
    pub(super) fn meter(&self, now: Time) -> Option<Meter> {
        let rate = Some(self.settings.rate).filter(|&rate| rate != Rate::UNLIMITED)?;
        Some(Meter::new(rate, rate.bytes_in(now).get(), self.wire_bytes))
    }

    /// Keeps the link busy until a time, whatever it was told before.
    pub(super) fn hold(&mut self, until: Time) {
        self.busy_until = u128::from(until.as_nanos()) << FRACTION_BITS;
    }

    /// Starts one frame. The link must be free.
    #[inline]
    pub(super) fn send_one(&mut self, env: &mut Env, frame: Frame, cargo: FrameKind) {
        let mut frames = Queue::default();
        frames.push(&mut env.pool, frame);
        self.send(env, frames, 1, cargo);
    }

    /// Starts a burst of `count` frames, which arrive with the last. The link must be free.
    #[inline]
    pub(super) fn send(
        &mut self,
        env: &mut Env,
        mut frames: Queue,
        count: usize,
        cargo: FrameKind,
    ) {
        let (len, count) = (frames.bytes(), count as u64);
        let start = self.busy_until.max(u128::from(env.now.as_nanos()) << FRACTION_BITS);
        let wire_len = ethernet::wire_len(len as usize);
        self.wire_bytes += wire_len;
        let bytes = u128::from(wire_len) * u128::from(self.per_byte);
        self.busy_until = start + bytes + u128::from(self.per_frame * count);
        if cargo == FrameKind::Packet {
            self.packets += count;
            self.bytes += len;
        } else {
            self.control_frames += count;
        }

        let table::Link { delay, jitter, loss, loss_control, .. } = self.settings;
        let rng = if cargo == FrameKind::Hello { &mut self.hello_rng } else { &mut self.rng };
        let may_be_lost = matches!(cargo, FrameKind::Packet | FrameKind::Probe) || loss_control;
        if loss > 0.0 && may_be_lost && rng.fraction() < loss {
            let packet = cargo == FrameKind::Packet;
            let reason = if packet { DropReason::LinkLoss } else { DropReason::ControlLoss };
            return frames.pop(&env.pool).into_iter().for_each(|frame| env.discard(frame, reason));
        }
        let mut arrives = Time::nanos(self.busy_until.div_ceil(1 << FRACTION_BITS) as u64) + delay;
        if jitter > Time::ZERO {
            arrives += Time::nanos(rng.below(jitter.as_nanos() + 1));
        }
        // A frame waits for the one before it, if that drew more or the delay was longer then.
        arrives = arrives.max(self.last_arrival);
        self.last_arrival = arrives;
        if cargo == FrameKind::Packet {
            self.last_packet_arrival = arrives;
        }
        env.departures.push(Departure { port: self.port, arrives, frames: frames.into_batch() });
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    /// When each of 1000 frames of 60 bytes arrives, if they are sent back to back.
    fn arrivals(settings: table::Link, cargo: FrameKind) -> Vec<u64> {
        let mut env = Env::for_tests();
        let mut link = Link::new(PortId::new(0), settings, 1, Rng::new(1, "link", 0));
        for _ in 0..1000 {
            env.now = link.free_at();
            let frame = env.blank_frame(60).unwrap();
            link.send_one(&mut env, frame, cargo);
        }
        env.departures.iter().map(|departure| departure.arrives.as_nanos()).collect()
    }

    #[test]
    fn frames_of_under_two_nanoseconds_keep_the_exact_rate() {
        let settings = table::Link {
            rate: Rate::bps(400_000_000_000),
            delay: Time::nanos(5),
            ..Default::default()
        };
        assert_eq!(arrivals(settings, FrameKind::Packet)[999], 1680 + 5);
    }

    #[test]
    fn jitter_is_bounded_and_never_reorders() {
        let settings = table::Link {
            rate: Rate::bps(1_000_000_000),
            jitter: Time::micros(2),
            ..Default::default()
        };
        let arrivals = arrivals(settings, FrameKind::Packet);
        let added: Vec<_> = (1..).zip(&arrivals).map(|(n, at)| at - n * 672).collect();
        assert!(arrivals.is_sorted());
        assert!(added.iter().all(|&t| t <= 2000) && added.iter().any(|&t| t > 1900));
    }

    #[test]
    fn loss_spares_control_frames_unless_told_otherwise() {
        let arrive = |loss_control, cargo| {
            arrivals(table::Link { loss: 0.3, loss_control, ..Default::default() }, cargo).len()
        };
        assert!((650..750).contains(&arrive(false, FrameKind::Packet)));
        assert!((650..750).contains(&arrive(true, FrameKind::Control)));
        assert_eq!(arrive(false, FrameKind::Control), 1000);
    }
}
