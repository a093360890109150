//! The parts of the tables that say how routers share their buffers, limit senders and mark packets.

use serde::{Deserialize, Serialize};

use crate::mechanism::Chosen;
use crate::{Bytes, Lane, LaneSet, Rate, Time};

/// The path of a sender, by which congestion control scales its defaults. All bytes are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Path {
    /// The rate of the sender's link.
    pub line_rate: Rate,
    /// The base RTT, which is at least that of the longest path over the topology's usual links.
    pub base_rtt: Time,
    /// The length of the longest frame.
    pub frame: Bytes,
    /// What one microsecond of a datacenter fabric is on this path. Multiply a time that was chosen for 100 Gbit/s by
    /// it. It is 1 µs unless the links are slow or long, and never below 0.8 frame times or a twentieth of the base RTT.
    pub time_unit: Time,
    /// Whether routers choose each packet's path by the length of their queues.
    pub is_adaptive: bool,
    /// Whether routers trim the packets for which they have no room.
    pub has_trimming: bool,
    /// Whether receivers grant credit too, and so look after the last hop.
    pub is_receiver_driven: bool,
}

impl Path {
    /// Returns a path with this line rate, base RTT and longest frame, in a fabric with this unit of time.
    pub fn new(line_rate: Rate, base_rtt: Time, frame: Bytes, time_unit: Time) -> Self {
        let time_unit = time_unit.max(base_rtt / 20).max(line_rate.time_for(frame.get() * 4 / 5));
        Self {
            line_rate,
            base_rtt,
            frame,
            time_unit,
            is_adaptive: false,
            has_trimming: false,
            is_receiver_driven: false,
        }
    }

    /// Returns the bandwidth-delay product: the bytes that the sender's link carries in one base RTT.
    pub fn bdp(&self) -> Bytes {
        self.line_rate.bytes_in(self.base_rtt)
    }
}

/// The feedback that a congestion control needs from receivers and routers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Signal {
    /// Each packet gets an ACK, which gives its RTT.
    Rtt,
    /// Each packet gets an ACK, which also reports the packet's one-way queueing delay.
    QueueingDelay,
    /// As [`Self::QueueingDelay`], but the delay is at most the time for which the receiver's link has been busy. So
    /// queues in the middle of the fabric hardly count.
    LastHopDelay,
    /// Routers mark packets, and each ACK echoes its packet's ECN mark.
    Ecn,
    /// As [`Self::Ecn`], but a marked packet gets an ACK at once, and routers mark by the BDP.
    EcnAndRtt,
    /// Packets carry INT, and each ACK has the queue and the load of every link of the path.
    Int,
    /// Routers mark packets, and the receiver answers marks with CNPs that are at least this far apart.
    Cnp(Time),
}

impl Signal {
    /// Returns whether receivers measure the queueing delay of packets.
    pub fn is_delay(self) -> bool {
        matches!(self, Self::QueueingDelay | Self::LastHopDelay)
    }

    /// Returns whether routers must mark packets.
    pub fn needs_marks(self) -> bool {
        matches!(self, Self::Ecn | Self::EcnAndRtt | Self::Cnp(_))
    }
}

/// The congestion control of the adapters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateControl {
    /// The congestion control algorithm. The defaults of keys that are left out follow each sender's path.
    pub algorithm: Chosen,
    /// The feedback that the algorithm needs on a usual path.
    pub signal: Signal,
    /// The base RTT of all senders, unless each has that of its own path.
    pub base_rtt: Option<Time>,
    /// The length of the longest frame on the wire.
    pub frame: Bytes,
    /// The least [`Path::time_unit`].
    pub time_unit: Time,
    /// Whether routers send ACKs and CNPs before the data that waits.
    pub has_ack_priority: bool,
    /// See [`Path::is_adaptive`].
    pub is_adaptive: bool,
    /// See [`Path::has_trimming`].
    pub has_trimming: bool,
    /// See [`Path::is_receiver_driven`].
    pub is_receiver_driven: bool,
}
impl RateControl {
    /// The longest base RTT. Timestamps are compared within nine minutes, which must hold many RTTs.
    pub const LONGEST_BASE_RTT: Time = Time::millis(10_000);
}

/// The buffer limits of one port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffers {
    /// The bytes of lossy lanes that may wait to leave by the port.
    pub buffer: Bytes,
    /// The bytes from this port on one lane above which the lane is paused, or gets no more credit. With `pooling` or
    /// `dynamic`, this is the threshold while the other lanes are empty.
    pub xoff: Bytes,
    /// The bytes at or below which a paused lane resumes.
    pub xon: Bytes,
    /// How lossless lanes share the port's buffer, if they do.
    pub pooling: Option<Pooling>,
    /// How the port draws on its router's buffer, if it has none of its own. `buffer`, `xoff` and `xon` then hold
    /// while the rest of the router is empty.
    pub dynamic: Option<DynamicThreshold>,
}

impl Buffers {
    /// Returns the most bytes that one lane holds before it is paused or drops packets.
    pub fn limit(&self) -> Bytes {
        self.buffer.max(self.xoff)
    }
}

/// How much of its router's shared buffer a lane may take: a reserve, and α times what is free (Choudhury and Hahne,
/// 1998).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DynamicThreshold {
    /// The bytes that the lane has to itself.
    pub reserve: Bytes,
    /// α, in 65,536ths.
    alpha: u32,
    /// A paused lane resumes this far below its threshold.
    resume_offset: Bytes,
}

impl DynamicThreshold {
    const ONE: u64 = 1 << 16;

    /// Returns the threshold with this `reserve`, `alpha` and `resume_offset`.
    pub fn new(reserve: Bytes, alpha: f64, resume_offset: Bytes) -> Self {
        Self { reserve, alpha: (alpha * Self::ONE as f64).round() as u32, resume_offset }
    }

    /// Returns α.
    pub fn alpha(&self) -> f64 {
        f64::from(self.alpha) / Self::ONE as f64
    }

    /// Returns the bytes above which a lane is paused, or drops packets, while the buffer has `free` bytes.
    #[inline(always)]
    pub fn xoff(&self, free: u64) -> u64 {
        self.reserve.get().saturating_add(free.saturating_mul(self.alpha.into()) / Self::ONE)
    }

    /// Returns the bytes at or below which a lane with the threshold `xoff` resumes.
    #[inline]
    pub fn xon(&self, xoff: u64) -> u64 {
        xoff.saturating_sub(self.resume_offset.get()).max(self.reserve.get())
    }

    /// Returns the bytes that a lane can surely add, if it lies `gap` bytes below a threshold that falls as it grows.
    #[inline]
    pub fn room(&self, gap: u64) -> u64 {
        gap / (u64::from(self.alpha) / Self::ONE + 2)
    }
}

/// The buffer of one ingress port, as its lossless lanes share it by dynamic thresholds (Choudhury and
/// Hahne, 1998).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pooling {
    /// The lanes that share the buffer.
    pub lanes: LaneSet,
    /// The bytes that each lane has to itself, whatever the others hold. The deadlock proof of the routes relies on
    /// this.
    pub reserve: Bytes,
    /// The bytes that the lanes share beyond their reserves.
    pub pool: Bytes,
    /// The fraction that one lane may take of what the others leave of the pool: α / (1 + α), in 65,536ths.
    pub share: u16,
}

impl Pooling {
    /// Returns the most bytes that `lane` may hold, given the bytes that `held` returns for each other lane.
    #[inline]
    pub fn ceiling(&self, lane: Lane, held: impl Fn(Lane) -> u64) -> u64 {
        let others = self.lanes.iter().filter(|&other| other != lane);
        let taken: u64 = others.map(|other| held(other).saturating_sub(self.reserve.get())).sum();
        let left = u128::from(self.pool.get().saturating_sub(taken));
        self.reserve.get() + ((left * u128::from(self.share)) >> 16) as u64
    }
}

/// How F-PFC sets its rates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FinePfc {
    /// The backlog at which F-PFC holds each lane of an ingress port.
    pub target: Bytes,
    /// The number of link RTTs within which F-PFC aims to reach the target backlog.
    pub round_trips: u32,
    /// Whether the routes let lanes wait for each other in a cycle, if only for a while.
    pub has_cycles: bool,
}

/// The ECN marking curve. A packet is marked as it leaves a lane, by the bytes that still wait there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marking {
    /// The queue depth up to which no packet is marked.
    pub min: Bytes,
    /// The queue depth above which every packet is marked.
    pub max: Bytes,
    /// The probability of a mark at a queue depth of `max`.
    pub probability: f64,
}

impl Marking {
    /// Returns the probability of an ECN mark when `bytes` bytes are waiting.
    pub fn chance(&self, bytes: u64) -> f64 {
        let (min, max) = (self.min.get(), self.max.get());
        match bytes {
            _ if bytes <= min => 0.0,
            _ if bytes > max => 1.0,
            _ => self.probability * (bytes - min) as f64 / (max - min) as f64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lane_in_turn_takes_its_share_of_what_is_left_and_never_all() {
        let (reserve, pool) = (Bytes::new(100), Bytes::new(8000));
        let pooling = Pooling { lanes: LaneSet::from_bits(15), reserve, pool, share: 1 << 15 };
        let mut held = [0; 4];
        for lane in pooling.lanes.iter() {
            held[lane.index()] = pooling.ceiling(lane, |other| held[other.index()]);
        }
        assert_eq!(held, [4100, 2100, 1100, 600]);
        assert_eq!(pooling.ceiling(Lane::new(0), |_| 1 << 40), 100);
    }

    #[test]
    fn marks_rise_in_a_line_and_then_jump() {
        let marking = Marking { min: Bytes::new(100), max: Bytes::new(300), probability: 0.5 };
        assert_eq!([100, 200, 300, 301].map(|bytes| marking.chance(bytes)), [0.0, 0.25, 0.5, 1.0]);
    }
}
