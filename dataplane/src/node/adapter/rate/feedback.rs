//! The receiver's part of congestion control: when a packet gets an ACK or a CNP, and its queueing delay.

use rustc_hash::FxHashMap;
use xorfabric_proto::congestion::Signal;
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::wire::rate::{self, Measurement, Shim, Stamp, Ticket};
use xorfabric_proto::{FlowId, HostId, Lane, PortId, Time};

use super::{Identity, Paths};
use crate::congestion::CongestionControl;
use crate::node::{Env, tag_packet};
use crate::pool::{Frame, Metadata};

/// A minimum delay is forgotten after one to two epochs of this many base RTTs, in case the path has become longer.
const EPOCH: u64 = 1 << 14;
/// Long packets take longer at each hop, so packets are compared within this many classes of size.
const SIZES: usize = 4;

/// A data packet that has reached its receiver.
#[derive(Clone, Copy)]
pub(in crate::node::adapter) struct Arrival {
    pub(in crate::node::adapter) source: HostId,
    pub(in crate::node::adapter) lane: Lane,
    /// The packet's reliable flow, or `None` if it has the shim.
    pub(in crate::node::adapter) flow: Option<FlowId>,
    pub(in crate::node::adapter) is_marked: bool,
    /// Whether the sender's limiter has asked for an ACK.
    pub(in crate::node::adapter) asks: bool,
    /// When the packet left, on its sender's clock.
    pub(in crate::node::adapter) sent: Stamp,
    /// The routers that the packet has passed.
    pub(in crate::node::adapter) routers: u8,
    pub(in crate::node::adapter) len: usize,
}

/// The feedback that a data packet's sender is to get.
pub(in crate::node::adapter) struct Verdict {
    /// Whether the packet must get an ACK or a CNP.
    pub(in crate::node::adapter) is_due: bool,
    pub(in crate::node::adapter) is_marked: bool,
    pub(in crate::node::adapter) queueing_delay: Time,
}

/// Identifies a set of packets whose one-way delays are compared with each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Peers {
    source: HostId,
    routers: u8,
    size: u8,
    /// Whether the packets belong to reliable flows, whose timestamps come from another clock than the shim's.
    is_of_flow: bool,
}

/// The minimum one-way delays of this epoch and of the one before. They include the offset between two clocks.
struct LeastDelay {
    epoch: u64,
    least: [Stamp; 2],
}

/// For how long the adapter's incoming link has been busy. It may have been idle for 1/64 of that time.
#[derive(Default)]
struct BusyPeriod {
    since: Time,
    /// The period is over if no frame has arrived by this time and its own transmission time.
    until: Time,
}

pub(in crate::node::adapter) struct Feedback {
    own: Identity,
    signal: Signal,
    busy: BusyPeriod,
    paths: Paths,
    host_count: usize,
    mtu: usize,
    ttl: u8,
    least_delays: FxHashMap<Peers, LeastDelay>,
    /// When each channel of each sender may get its next CNP.
    next_cnp: FxHashMap<(HostId, Lane, Option<FlowId>), Time>,
}

impl Feedback {
    pub(super) fn new(common: &Common, own: Identity, paths: Paths) -> Self {
        Self {
            own,
            signal: paths.controllers[0].1.signal(),
            busy: BusyPeriod::default(),
            paths,
            host_count: common.host_count,
            mtu: common.host_mtu,
            ttl: common.host_ttl,
            least_delays: FxHashMap::default(),
            next_cnp: FxHashMap::default(),
        }
    }

    /// Forgets the minimum delays of the `hosts` whose clocks may have changed.
    pub(in crate::node::adapter) fn forget(&mut self, hosts: impl Fn(HostId) -> bool) {
        self.least_delays.retain(|peers, _| !hosts(peers.source));
    }

    /// Notes that a frame of `len` bytes has come from the fabric.
    pub(in crate::node::adapter) fn on_frame(&mut self, now: Time, len: usize) {
        if self.signal == Signal::LastHopDelay {
            let (path, _) = &self.paths.controllers[0];
            let wire = ethernet::wire_len(len);
            let until =
                self.busy.until + path.line_rate.time_for(wire + wire / 64) + Time::nanos(1);
            if until < now {
                self.busy.since = now;
            }
            self.busy.until = until.clamp(now, now + path.line_rate.time_for(path.frame.get() * 2));
        }
    }

    fn queueing_delay(&mut self, now: Time, arrival: &Arrival, base_rtt: Time) -> Time {
        let delay = Stamp::new(now + self.own.clock_offset).minus(arrival.sent);
        let size = (arrival.len * SIZES / self.mtu).min(SIZES - 1) as u8;
        let peers = Peers {
            source: arrival.source,
            routers: arrival.routers,
            size,
            is_of_flow: arrival.flow.is_some(),
        };
        let epoch = now.as_nanos() / (base_rtt * EPOCH).as_nanos().max(1);
        let known =
            self.least_delays.entry(peers).or_insert(LeastDelay { epoch, least: [delay; 2] });
        if known.epoch != epoch {
            *known = LeastDelay { epoch, least: [delay, known.least[0]] };
        } else if delay.lead(known.least[0]).is_none() {
            known.least[0] = delay;
        }
        known.least.iter().filter_map(|&least| delay.lead(least)).max().unwrap_or_default()
    }

    /// Measures a data packet, and returns the feedback for its sender.
    pub(in crate::node::adapter) fn observe(&mut self, now: Time, arrival: &Arrival) -> Verdict {
        let mut verdict = Verdict {
            is_due: arrival.asks,
            is_marked: arrival.is_marked,
            queueing_delay: Time::ZERO,
        };
        // Most packets need no look at their path.
        if !arrival.is_marked && !self.signal.is_delay() {
            return verdict;
        }
        let (path, controller) = self.paths.to(arrival.source);
        match controller.signal() {
            Signal::EcnAndRtt | Signal::Cnp(Time::ZERO) => verdict.is_due |= arrival.is_marked,
            Signal::Cnp(gap) if arrival.is_marked => {
                let flow = arrival.flow.filter(|_| controller.is_per_flow());
                if self.next_cnp.len() == self.next_cnp.capacity() {
                    self.next_cnp.retain(|_, next| *next > now);
                }
                let next = self.next_cnp.entry((arrival.source, arrival.lane, flow)).or_default();
                verdict.is_marked = *next <= now;
                if verdict.is_marked {
                    verdict.is_due = true;
                    *next = now + gap;
                }
            }
            // A transport may acknowledge a packet that has not asked for an ACK.
            signal if signal.is_delay() && (arrival.asks || arrival.flow.is_some()) => {
                let most = if signal == Signal::LastHopDelay {
                    now - self.busy.since
                } else {
                    Time::NEVER
                };
                verdict.queueing_delay = self.queueing_delay(now, arrival, path.base_rtt).min(most);
            }
            _ => {}
        }
        verdict
    }

    /// Returns the ACK or CNP for the packet in `frame`, which came on `lane`, if it has the shim and feedback is due.
    /// `measurement` holds the INT reports of the links that the packet crossed.
    pub(in crate::node::adapter) fn ack_shim(
        &mut self,
        env: &mut Env,
        frame: &Frame,
        lane: Lane,
        measurement: &mut Measurement,
    ) -> Option<Frame> {
        let bytes = &env.pool.bytes(frame)[TAGGED_LEN..];
        let packet = Packet::parse(bytes)?;
        let shim =
            Shim::parse(&packet).filter(|shim| shim.ticket.host.index() < self.host_count)?;
        let source = shim.ticket.host;
        let class = packet.class();
        let arrival = Arrival {
            source,
            lane,
            flow: None,
            is_marked: ip::ecn(bytes) == ip::CE,
            asks: shim.asks,
            sent: shim.ticket.stamp,
            routers: shim.ttl.wrapping_sub(packet.ttl()),
            len: packet.total_len(),
        };
        let verdict = Some(self.observe(env.now, &arrival)).filter(|verdict| verdict.is_due)?;
        measurement.queueing_delay = verdict.queueing_delay;

        // All feedback between two hosts takes one path, and so keeps its order.
        let flow_hash = (source.index() ^ self.own.host.index().rotate_left(8)) as u16;
        let ticket = Ticket { host: self.own.host, flow_hash, ..shim.ticket };
        let answer =
            env.blank_frame(TAGGED_LEN + rate::Feedback::packet_len(measurement.links.len()))?;
        let bytes = env.pool.bytes_mut(&answer);
        let feedback = rate::Feedback { ticket, is_marked: verdict.is_marked };
        feedback.emit(source, [class, self.ttl], measurement, &mut bytes[TAGGED_LEN..]);
        tag_packet(bytes, lane);
        *env.pool.metadata_mut(&answer) = Metadata {
            is_own: true,
            is_feedback: true,
            ..Metadata::new(env.now, PortId::default(), lane)
        };
        env.counters.feedback_packets += 1;
        Some(answer)
    }
}
