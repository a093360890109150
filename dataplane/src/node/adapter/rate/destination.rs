//! The destination's part: answers packets, and measures the deviation of their delay.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xorfabric_proto::rate::Signal;
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::{self, Packet, UDP_LEN};
use xorfabric_proto::wire::original::{Dress, Original};
use xorfabric_proto::wire::rate::{Feedback, LinkReport, MAX_LINKS, Shim, Stamp};
use xorfabric_proto::wire::reliable::Header;
use xorfabric_proto::{HostId, Lane, PortId, Time, build};

use super::{Identity, Paths};
use crate::node::{Env, tag_packet};
use crate::pool::{Frame, Receipt};

/// What INT said of a packet's links.
pub(in crate::node::adapter) type Links = SmallVec<[LinkReport; MAX_LINKS]>;

/// A least delay is forgotten after one to two epochs of so many round trips, in case the path has become longer.
const EPOCH: u64 = 1 << 14;
/// Long packets take longer at each hop, so packets are compared within this many classes of size.
const SIZES: usize = 4;

/// The least delays of this epoch and the one before. They have the offset of two clocks in them.
struct Base {
    epoch: u64,
    least: [Stamp; 2],
}

pub(in crate::node::adapter) struct Destination {
    own: Identity,
    paths: Paths,
    /// What the algorithm needs on each of those.
    signals: Vec<Signal>,
    dress: Dress,
    host_count: usize,
    mtu: usize,
    ttl: u8,
    /// By source, routers on the way, and class of size.
    bases: FxHashMap<(HostId, u8, u8), Base>,
    /// When each channel of each source may get its next notice.
    notices: FxHashMap<(HostId, Lane, Option<u32>), Time>,
}

impl Destination {
    pub(super) fn new(common: &Common, own: Identity, paths: Paths, signals: Vec<Signal>) -> Self {
        let (host_count, mtu, ttl) = (common.host_count, common.host_mtu, common.host_ttl);
        let (bases, notices) = Default::default();
        Self { own, paths, signals, dress: Dress::of(common), host_count, mtu, ttl, bases, notices }
    }

    /// Forgets the least delays of `hosts` whose clocks may have changed.
    pub(in crate::node::adapter) fn forget(&mut self, hosts: impl Fn(HostId) -> bool) {
        self.bases.retain(|kind, _| !hosts(kind.0));
    }

    fn deviation(&mut self, now: Time, shim: &Shim, packet: &Packet) -> Time {
        let delay = Stamp::new(now + self.own.clock_offset).minus(shim.ticket.stamp);
        let size = (packet.total_len() * SIZES / self.mtu).min(SIZES - 1);
        let kind = (shim.ticket.host, shim.ttl.wrapping_sub(packet.ttl()), size as u8);
        let round_trip = self.paths.all[self.paths.index_of(shim.ticket.host)].round_trip;
        let epoch = now.as_nanos() / (round_trip * EPOCH).as_nanos().max(1);
        let base = self.bases.entry(kind).or_insert(Base { epoch, least: [delay; 2] });
        if base.epoch != epoch {
            *base = Base { epoch, least: [delay, base.least[0]] };
        } else if delay.lead(base.least[0]).is_none() {
            base.least[0] = delay;
        }
        base.least.iter().filter_map(|&least| delay.lead(least)).max().unwrap_or_default()
    }

    /// The feedback for the packet in `frame`, which came on `lane` by these `links`, if any is due.
    pub(in crate::node::adapter) fn answer(
        &mut self,
        env: &mut Env,
        frame: &Frame,
        lane: Lane,
        links: &[LinkReport],
    ) -> Option<Frame> {
        let bytes = &env.pool.bytes(frame)[TAGGED_LEN..];
        let packet = Packet::parse(bytes)?;
        let shim =
            Shim::parse(&packet).filter(|shim| shim.ticket.host.index() < self.host_count)?;
        let (source, is_marked, class) =
            (shim.ticket.host, ip::ecn(bytes) == ip::CE, packet.class());
        // The shim has only a hash of the flow, which two flows may share.
        let flow = match shim.ticket.is_alone {
            true => {
                let datagram = Original::parse(bytes, self.dress)?.payload;
                Some(Header::parse_payload(datagram.get(UDP_LEN..)?)?.0.flow)
            }
            false => None,
        };
        let mut deviation = Time::ZERO;
        match self.signals[self.paths.index_of(source)] {
            Signal::Notices(gap) if is_marked => {
                if self.notices.len() == self.notices.capacity() {
                    self.notices.retain(|_, next| *next > env.now);
                }
                let next = self.notices.entry((source, lane, flow)).or_default();
                *next = (*next <= env.now).then_some(env.now + gap)?;
            }
            _ if !shim.asks => return None,
            Signal::Deviations => deviation = self.deviation(env.now, &shim, &packet),
            _ => {}
        }

        // All feedback for one channel takes one path, and so keeps its order.
        let mut ticket = shim.ticket;
        let of_hosts = (source.index() ^ self.own.host.index().rotate_left(8)) as u16;
        ticket.host = self.own.host;
        if !ticket.is_alone {
            ticket.flow_hash = of_hosts;
        }
        let answer = env.blank_frame(TAGGED_LEN + Feedback::packet_len(links.len()))?;
        let bytes = env.pool.bytes_mut(&answer);
        let feedback = build!(Feedback { ticket, is_marked, deviation, flow });
        feedback.emit(source, [class, self.ttl], links, &mut bytes[TAGGED_LEN..]);
        tag_packet(bytes, lane);
        *env.pool.receipt_mut(&answer) = Receipt {
            is_own: true,
            is_feedback: true,
            ..Receipt::new(env.now, PortId::default(), lane)
        };
        env.counters.feedback_packets += 1;
        Some(answer)
    }
}
