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

/// The fractional bits of the link's clock, which counts fractions of a nanosecond so that no rounding adds up.
const FRACTION_BITS: u32 = 32;

/// The kind of a frame, which decides how a link counts it and whether the link may lose it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// A frame that carries a packet, plain or coded.
    Packet,
    /// A frame that tests a decoding path or a span, and so is lost as a packet would be.
    Probe,
    /// A control frame, which is for the next node only.
    Control,
    /// A hello. Its losses are drawn from a separate random stream, so hellos do not affect which pauses are lost.
    Hello,
}

pub(crate) struct Link {
    port: PortId,
    settings: table::Link,
    /// The most frames that the link takes at once. Only a link with no loss or jitter takes several.
    pub(super) burst: usize,
    /// Whether the link has loss or jitter.
    is_random: bool,
    per_byte: u64,
    per_frame: u64,
    /// When the last frame's last bit leaves, in nanoseconds with `FRACTION_BITS` fractional bits.
    busy_until: u128,
    last_arrival: Time,
    /// When the last frame with a packet reaches the other end.
    pub(crate) last_packet_arrival: Time,
    /// The wire bytes of all frames sent so far.
    wire_bytes: u64,
    /// The transmission time and the wire bytes of the frames that were sent before the last `retune`.
    sent_before: (Time, u64),
    rng: Box<Rng>,
    hello_rng: Box<Rng>,
    /// The number of frames sent that carried a packet.
    pub(crate) packets: u64,
    /// The total bytes of the frames that carried a packet.
    pub(crate) bytes: u64,
    /// The number of frames sent that carried no packet.
    pub(crate) control_frames: u64,
}

impl Link {
    pub(crate) fn new(port: PortId, settings: table::Link, burst: usize, rng: Rng) -> Self {
        let mut link = Self {
            port,
            settings,
            burst,
            is_random: false,
            per_byte: 0,
            per_frame: 0,
            busy_until: 0,
            last_arrival: Time::ZERO,
            last_packet_arrival: Time::ZERO,
            wire_bytes: 0,
            sent_before: (Time::ZERO, 0),
            hello_rng: Box::new(Rng::new(rng.clone().below(u64::MAX), "hellos", 0)),
            rng: Box::new(rng),
            packets: 0,
            bytes: 0,
            control_frames: 0,
        };
        link.retune(settings, burst);
        link
    }

    /// Changes the link's settings, from the next frame on.
    pub(super) fn retune(&mut self, settings: table::Link, burst: usize) {
        let (time, bytes) = self.sent_before;
        self.sent_before = (time + self.time_for(self.wire_bytes - bytes), self.wire_bytes);
        (self.settings, self.burst) = (settings, burst);
        self.is_random = settings.loss > 0.0 || settings.jitter > Time::ZERO;
        (self.per_byte, self.per_frame) = match settings.rate {
            Rate::UNLIMITED => (0, UNPACED_FRAME_GAP.as_nanos() << FRACTION_BITS),
            rate => (rate.time_for(1 << FRACTION_BITS).as_nanos(), 0),
        };
    }

    /// Returns the time that `bytes` take on the wire, or zero if the link is not paced.
    #[inline]
    pub(super) fn time_for(&self, bytes: u64) -> Time {
        Time::nanos(((u128::from(bytes) * u128::from(self.per_byte)) >> FRACTION_BITS) as u64)
    }

    /// Returns when the next frame can start.
    #[inline]
    pub(crate) fn free_at(&self) -> Time {
        Time::nanos((self.busy_until >> FRACTION_BITS) as u64)
    }

    #[inline]
    pub(super) fn is_paced(&self) -> bool {
        self.per_byte > 0
    }

    pub(crate) fn delay(&self) -> Time {
        self.settings.delay
    }

    pub(super) fn mtu(&self) -> usize {
        self.settings.mtu
    }

    /// Returns the total time that the link has spent sending up to `now`, or `None` if it is not paced.
    pub(crate) fn busy_time(&self, now: Time) -> Option<Time> {
        // A link that is down is held, not busy.
        let ahead =
            Some(self.free_at()).filter(|&at| at != Time::NEVER).map_or(Time::ZERO, |at| at - now);
        (self.settings.rate != Rate::UNLIMITED).then(|| {
            self.sent_before.0 + self.time_for(self.wire_bytes - self.sent_before.1) - ahead
        })
    }

    /// Returns the link's state for INT, or `None` if it is not paced.
    pub(super) fn meter(&self, now: Time) -> Option<Meter> {
        let rate = Some(self.settings.rate).filter(|&rate| rate != Rate::UNLIMITED)?;
        Some(Meter::new(rate, rate.bytes_in(now).get(), self.wire_bytes))
    }

    /// Keeps the link busy up to `until`, replacing any earlier busy time.
    pub(super) fn hold(&mut self, until: Time) {
        self.busy_until = u128::from(until.as_nanos()) << FRACTION_BITS;
    }

    /// Keeps the link busy at least up to `until`.
    pub(super) fn delay_to(&mut self, until: Time) {
        self.busy_until = self.busy_until.max(u128::from(until.as_nanos()) << FRACTION_BITS);
    }

    pub(super) fn set_mtu(&mut self, mtu: usize) {
        self.settings.mtu = mtu;
    }

    /// Starts one frame. The link must be free.
    #[inline(always)]
    pub(super) fn send_one(&mut self, env: &mut Env, frame: Frame, kind: FrameKind) {
        let mut frames = Queue::default();
        frames.push(&mut env.pool, frame);
        self.send(env, frames, 1, kind);
    }

    /// Starts a burst of `count` frames, which arrive with the last. The link must be free.
    #[inline(always)]
    pub(super) fn send(&mut self, env: &mut Env, mut frames: Queue, count: usize, kind: FrameKind) {
        let (len, count) = (frames.bytes(), count as u64);
        let start = self.busy_until.max(u128::from(env.now.as_nanos()) << FRACTION_BITS);
        let wire_len = match count > 1 && self.is_paced() {
            true => {
                frames.frames(&env.pool).map(|(frame, _)| ethernet::wire_len(frame.len())).sum()
            }
            false => ethernet::wire_len(len as usize),
        };
        self.wire_bytes += wire_len;
        let bytes = u128::from(wire_len) * u128::from(self.per_byte);
        self.busy_until = start + bytes + u128::from(self.per_frame * count);
        if kind == FrameKind::Packet {
            self.packets += count;
            self.bytes += len;
        } else {
            self.control_frames += count;
        }

        let mut arrives =
            Time::nanos(self.busy_until.div_ceil(1 << FRACTION_BITS) as u64) + self.settings.delay;
        if self.is_random {
            match self.draw(kind) {
                Ok(jitter) => arrives += jitter,
                Err(reason) => {
                    return frames
                        .pop(&env.pool)
                        .into_iter()
                        .for_each(|frame| env.discard(frame, reason));
                }
            }
        }
        // Frames never overtake, even if the previous one drew more jitter or left when the delay was longer.
        arrives = arrives.max(self.last_arrival);
        self.last_arrival = arrives;
        if kind == FrameKind::Packet {
            self.last_packet_arrival = arrives;
            env.last_packet_arrival = env.last_packet_arrival.max(arrives);
        }
        env.departures.push(Departure { port: self.port, arrives, frames: frames.into_batch() });
    }

    /// Returns the jitter of the next frame, or the reason why it is lost.
    #[inline(never)]
    fn draw(&mut self, kind: FrameKind) -> Result<Time, DropReason> {
        let table::Link { jitter, loss, loss_control, .. } = self.settings;
        let rng = if kind == FrameKind::Hello { &mut self.hello_rng } else { &mut self.rng };
        let may_be_lost = matches!(kind, FrameKind::Packet | FrameKind::Probe) || loss_control;
        if loss > 0.0 && may_be_lost && rng.fraction() < loss {
            let is_packet = kind == FrameKind::Packet;
            return Err(if is_packet { DropReason::LinkLoss } else { DropReason::ControlLoss });
        }
        Ok(if jitter > Time::ZERO { Time::nanos(rng.below(jitter.as_nanos() + 1)) } else { jitter })
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    /// Returns the arrival times, in nanoseconds, of 1000 frames of 60 bytes that are sent back to back.
    fn arrivals(settings: table::Link, kind: FrameKind) -> Vec<u64> {
        let mut env = Env::for_tests();
        let mut link = Link::new(PortId::new(0), settings, 1, Rng::new(1, "link", 0));
        for _ in 0..1000 {
            env.now = link.free_at();
            let frame = env.blank_frame(60).unwrap();
            link.send_one(&mut env, frame, kind);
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
        let arrive = |loss_control, kind| {
            arrivals(table::Link { loss: 0.3, loss_control, ..Default::default() }, kind).len()
        };
        assert!((650..750).contains(&arrive(false, FrameKind::Packet)));
        assert!((650..750).contains(&arrive(true, FrameKind::Control)));
        assert_eq!(arrive(false, FrameKind::Control), 1000);
    }
}
