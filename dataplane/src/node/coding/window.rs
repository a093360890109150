//! The packets at the head of a congested queue that could be grouped with its first packet.

use smallvec::SmallVec;
use xorfabric_proto::wire::coding::{self, MAX_SEGMENT};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::{HostId, PortId, address};

use super::grouping::Candidate;
use crate::pool::{Pool, Queue};

/// Positions in a queue, in rising order.
pub(crate) type Places = SmallVec<[u8; MAX_SEGMENT]>;

impl Candidate {
    /// Returns the packet's destination. For grouping, a flow is all traffic from one host to another.
    #[inline]
    pub(super) fn host(&self) -> HostId {
        HostId::new((self.flow & 0xffff) as usize)
    }
}

#[derive(Default)]
pub(super) struct Window {
    /// The candidate packets, each with its queue position. Empty if the first frame is not a host's plain packet.
    pub(super) packets: Vec<(u8, Candidate)>,
    /// The ingress ports of the coding messages in the window. Those frames may hold earlier packets of any flow that
    /// comes by the same port, so no packet from such a port may pass them.
    barred: SmallVec<[PortId; 8]>,
}

impl Window {
    pub(super) fn with_capacity(depth: usize) -> Self {
        Self { packets: Vec::with_capacity(depth), ..Self::default() }
    }

    /// Reads the first `depth` frames of `queue`, or only the first `group` if no others could make a better group.
    /// `spans_of` returns the spans that a packet to a host can ride.
    #[inline]
    pub(super) fn read(
        &mut self,
        (pool, queue): (&Pool, &Queue),
        (group, depth): (usize, usize),
        spans_of: impl Fn(HostId, &Packet) -> u8,
    ) {
        self.packets.clear();
        self.barred.clear();
        for (place, (frame, metadata)) in (0..depth as u8).zip(queue.frames(pool)) {
            let payload = Some(&frame[TAGGED_LEN..]).filter(|payload| !coding::is_message(payload));
            let candidate = payload.and_then(Packet::parse).and_then(|packet| {
                let host = |address| address::node_at(address)?.host();
                let (from, to) = (host(packet.source())?, host(packet.destination())?);
                let flow = (from.index() << 16 | to.index()) as u32;
                Some(Candidate { len: frame.len() as u16, spans: spans_of(to, &packet), flow })
            });
            match candidate {
                _ if self.barred.contains(&metadata.port) => {}
                Some(candidate) => self.packets.push((place, candidate)),
                None if place == 0 || self.barred.len() == self.barred.inline_size() => break,
                None if payload.is_none() => self.barred.push(metadata.port),
                None => {}
            }
            if self.packets.len() == group
                && self.packets.iter().all(|own| own.1 == self.packets[0].1)
            {
                break;
            }
        }
    }

    /// Returns the length of the longest candidate's frame, in bytes.
    pub(super) fn longest(&self) -> usize {
        self.packets.iter().map(|packet| packet.1.len).max().unwrap_or(0).into()
    }

    /// Returns the positions of the first packet and the next ones of its flow, up to `most`, while they can ride
    /// `span`.
    pub(super) fn segment(&self, span: usize, most: usize) -> Places {
        let flow = self.packets.first().map(|first| first.1.flow);
        let own = self.packets.iter().filter(|packet| Some(packet.1.flow) == flow);
        own.take(most)
            .map_while(|(place, packet)| (packet.spans >> span & 1 == 1).then_some(*place))
            .collect()
    }
}
