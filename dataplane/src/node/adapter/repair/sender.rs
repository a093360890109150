//! The source's part of repair: sums each segment as its packets leave, and then sends the sums as repair packets.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use xorfabric_proto::table::{self, Common, PathTable};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::{Marks, Packet};
use xorfabric_proto::wire::repair::{Part, Place, SEQUENCES, SHIM_LEN, Shim};
use xorfabric_proto::{HostId, Lane, Time, address};

use super::loss::Redundancy;
use super::{
    Env, FlowKey, Frame, MOST_FLOWS, MOST_OPEN, Output, Peer, Timers, add_packet, own_packet,
};
use crate::gf256::Sums;

#[derive(Default)]
struct Destination {
    next_segment: u16,
    redundancy: Redundancy,
}

/// The next sequence number of each flow.
#[derive(Default)]
struct Sequences(FxHashMap<FlowKey, u16>);

impl Sequences {
    fn place(&mut self, flow: FlowKey, segment: u16, rows: usize) -> Place {
        if self.0.len() == MOST_FLOWS {
            self.0.clear();
        }
        let next = self.0.entry(flow).or_default();
        let sequence = std::mem::replace(next, (*next + 1) % SEQUENCES);
        Place { flow_hash: flow.1, segment, rows: rows as u8, sequence }
    }
}

struct Segment {
    number: u16,
    /// Identifies the segment for its timer. Unlike `number`, it never wraps.
    serial: u64,
    count: usize,
    sums: Sums,
    /// The class and marks of the segment's last packet, which its repair packets get too.
    like: (u8, Marks),
}

pub(super) struct Sender {
    host: HostId,
    host_count: usize,
    settings: table::Repair,
    destinations: FxHashMap<Peer, Destination>,
    sequences: Sequences,
    open: FxHashMap<FlowKey, Segment>,
    opened: u64,
    closing: Timers,
    spare: Vec<Sums>,
}

impl Sender {
    pub(super) fn new(
        common: &Common,
        settings: table::Repair,
        host: HostId,
        paths: &PathTable,
    ) -> Self {
        let (destinations, sequences, open, spare) = Default::default();
        // The rest of the budget is for the repair packets to be sent, and for jitter.
        let closing = Timers::new(settings, paths, 3);
        Self {
            host,
            host_count: common.host_count,
            settings,
            destinations,
            sequences,
            open,
            opened: 0,
            closing,
            spare,
        }
    }

    pub(super) fn set_loss(&mut self, peer: Peer, loss: u16) {
        self.destinations.entry(peer).or_default().redundancy = Redundancy::new(loss);
    }

    /// Returns the flow and class of a packet, if it can be protected. A packet that a router may drop or fragment by
    /// the rules of IP cannot be, or repair would deliver it after all.
    fn flow_of(&self, packet: &[u8], lane: Lane) -> Option<(FlowKey, u8)> {
        let packet = Packet::parse(packet)?;
        let to = address::node_at(packet.destination())?.host()?;
        let is_usual = packet.is_whole()
            && packet.ttl() >= self.settings.least_ttl
            && packet.total_len() <= self.settings.longest_packet
            && to.index() < self.host_count
            && address::node_at(packet.source()) == Some(self.host.into());
        is_usual.then(|| (((to, lane), packet.flow_hash()), packet.class()))
    }

    pub(super) fn protect(
        &mut self,
        env: &mut Env,
        frame: &Frame,
        lane: Lane,
        output: &mut Output,
    ) {
        let packet = &mut env.pool.bytes_mut(frame)[TAGGED_LEN..];
        let Some((flow, class)) = self.flow_of(packet, lane) else { return };
        let (to, has_room) =
            (self.destinations.entry(flow.0).or_default(), self.open.len() < MOST_OPEN);
        let most = self.settings.packets.unwrap_or(to.redundancy.most_packets);
        let segment = match self.open.entry(flow) {
            Entry::Occupied(open) => Some(open.into_mut()),
            Entry::Vacant(place) if has_room && to.redundancy.rows(most) > 0 => {
                let mut sums =
                    self.spare.pop().unwrap_or_else(|| Sums::new(self.settings.longest_packet));
                sums.reset(to.redundancy.rows(most).into());
                let (number, like) = (to.next_segment, (class, Marks::default()));
                (to.next_segment, self.opened) = (number.wrapping_add(1), self.opened + 1);
                self.closing.start(env.now, flow, self.opened);
                env.unfinished += 1;
                Some(place.insert(Segment { number, serial: self.opened, count: 0, sums, like }))
            }
            Entry::Vacant(_) => None,
        };
        let (place, index) = match segment {
            Some(segment) => {
                let index = segment.count as u8;
                (segment.count, segment.like) =
                    (segment.count + 1, (class, add_packet(&mut segment.sums, index, packet)));
                (self.sequences.place(flow, segment.number, segment.sums.rows()), index)
            }
            None => (self.sequences.place(flow, to.next_segment, 0), 0),
        };

        let bytes = env.pool.grow_front(frame, SHIM_LEN);
        bytes.copy_within(SHIM_LEN..SHIM_LEN + TAGGED_LEN, 0);
        Shim::Packet(place, Part::Data { index, met_congestion: false })
            .insert(&mut bytes[TAGGED_LEN..]);
        if usize::from(index) + 1 >= most {
            self.close(env, flow, output);
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.closing.deadline()
    }

    pub(super) fn poll(&mut self, env: &mut Env, output: &mut Output) {
        while let Some((flow, serial)) = self.closing.pop(env.now) {
            if self.open.get(&flow).is_some_and(|segment| segment.serial == serial) {
                self.close(env, flow, output);
            }
        }
    }

    fn close(&mut self, env: &mut Env, flow: FlowKey, output: &mut Output) {
        let Some(Segment { number, count, sums, like, .. }) = self.open.remove(&flow) else {
            return;
        };
        let rows = self
            .destinations
            .entry(flow.0)
            .or_default()
            .redundancy
            .rows(count)
            .min(sums.rows() as u8);
        for row in 0..rows {
            let part = Part::Repair { row, count: count as u8 };
            let shim = Shim::Packet(self.sequences.place(flow, number, rows.into()), part);
            if let Some(frame) =
                own_packet(env, self.host, flow.0, shim, like, sums.row(row.into()))
            {
                output.to_fabric.push(&mut env.pool, frame);
                env.counters.repair_packets += 1;
            }
        }
        env.unfinished -= 1;
        self.spare.push(sums);
    }
}
