//! The source's part of parity: gives each packet of a segment another path, and ends the segment with its XOR.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use xorfabric_proto::table::PathTable;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::{Marks, Packet};
use xorfabric_proto::wire::parity::{self, Kind, Shim};
use xorfabric_proto::{Lane, Time, address};

use super::{Endpoint, Env, Frame, Peer, add};

/// A report of a silent path holds for this many segments. The receiver repeats it several times as often.
const SUSPECTED_FOR: u32 = 128;

#[derive(Default)]
struct Destination {
    /// The number of paths, and the path of the last piece.
    paths: u8,
    last_path: u8,
    next_sequence: u32,
    /// The path that has been reported silent, and the number of segments for which that still holds.
    suspect: (u8, u32),

    /// The packets of the open segment, and their XOR.
    count: u8,
    sum: Vec<u8>,
    class: u8,
    /// The path that this segment's packets avoid, since none should have to wait for its repair. If its turn has come
    /// meanwhile, it takes the parity, which shows when it works again.
    avoided: Option<u8>,
    parity_path: Option<u8>,
    closes_at: Time,
}

impl Destination {
    fn next_path(&mut self) -> u8 {
        self.last_path = (self.last_path + 1) % self.paths;
        self.last_path
    }

    fn next_path_for_data(&mut self) -> u8 {
        if Some(self.next_path()) != self.avoided {
            return self.last_path;
        }
        self.parity_path = self.avoided;
        self.next_path()
    }

    /// Ends the open segment, and sends its parity. The XOR of one packet is a copy, which needs no second IP header.
    fn close(&mut self, env: &mut Env, endpoint: &mut Endpoint, peer: Peer) {
        let (count, turns) = (std::mem::take(&mut self.count), endpoint.settings.turns);
        let path = self.parity_path.take().unwrap_or_else(|| self.next_path());
        let sequence = self.next_sequence.wrapping_sub(count.into());
        let shim = Shim {
            kind: Kind::Parity,
            index: count,
            path,
            sequence,
            marks: Marks::capable(endpoint.ttl),
        };
        if count == 1 {
            let copy = Shim { kind: Kind::Copy, index: 0, marks: Marks::of(&self.sum), ..shim };
            endpoint.send(env, peer.1, parity::len(turns) + self.sum.len(), |packet| {
                packet[parity::len(turns)..].copy_from_slice(&self.sum);
                copy.insert(turns, packet);
            });
        } else {
            endpoint.send_own(env, peer, self.class, shim, &self.sum);
        }
        self.sum.clear();
        env.counters.repair_packets += 1;
        env.unfinished -= 1;
    }
}

pub(super) struct Sender {
    paths: PathTable,
    destinations: FxHashMap<Peer, Destination>,
    /// When each segment that was opened must end. Most have ended before.
    closing: BinaryHeap<Reverse<(Time, Peer)>>,
}

impl Sender {
    pub(super) fn new(paths: &PathTable) -> Self {
        Self {
            paths: paths.clone(),
            destinations: FxHashMap::default(),
            closing: BinaryHeap::new(),
        }
    }

    pub(super) fn suspect(&mut self, peer: Peer, path: u8) {
        if let Some(to) = self.destinations.get_mut(&peer).filter(|to| path < to.paths) {
            to.suspect = (path, SUSPECTED_FOR);
        }
    }

    pub(super) fn has_open_segment(&self, peer: Peer) -> bool {
        self.destinations.get(&peer).is_some_and(|to| to.count > 0)
    }

    /// Protects a packet, unless a router may drop or fragment it by the rules of IP. Parity would deliver it after all.
    pub(super) fn protect(
        &mut self,
        env: &mut Env,
        endpoint: &mut Endpoint,
        frame: &Frame,
        lane: Lane,
        is_last: bool,
    ) {
        let (settings, bytes) = (endpoint.settings, &mut env.pool.bytes_mut(frame)[TAGGED_LEN..]);
        let packet = Packet::parse(bytes).filter(|packet| {
            packet.is_whole()
                && packet.protocol() != parity::PROTOCOL
                && packet.ttl() >= settings.repair.least_ttl
                && packet.total_len() <= settings.repair.longest_packet
                && address::node_at(packet.source()) == Some(endpoint.host.into())
        });
        let Some((host, class)) = packet.and_then(|packet| {
            Some((address::node_at(packet.destination())?.host()?, packet.class()))
        }) else {
            return;
        };
        let Some(paths) = endpoint.paths_to(host) else { return };
        let to = self.destinations.entry((host, lane)).or_insert_with(|| {
            // Hosts that start together should not all take the same path at the same time.
            let last_path = ((endpoint.host.index() + host.index() / 2) % usize::from(paths)) as u8;
            Destination { paths, last_path, ..Destination::default() }
        });
        // The receiver writes the checksum afresh before it adds a packet, and must get the same bytes.
        let marks = Marks::take(bytes);
        marks.put(bytes);
        add(&mut to.sum, bytes);

        let most = if settings.is_duplicate { 1 } else { settings.width.min(paths.into()) - 1 };
        let ends = is_last
            || usize::from(to.count) + 1 >= most.min(settings.repair.packets.unwrap_or(most));
        if to.count == 0 {
            to.avoided = (to.suspect.1 > 0).then_some(to.suspect.0);
            to.suspect.1 = to.suspect.1.saturating_sub(1);
            // The rest of the budget is for the parity to be sent.
            to.closes_at = env.now + settings.repair.longest_wait(self.paths.to(host)) * 3 / 4;
            self.closing.extend((!ends).then_some(Reverse((to.closes_at, (host, lane)))));
            env.unfinished += 1;
        }
        let shim = Shim {
            kind: Kind::Data,
            index: to.count,
            path: to.next_path_for_data(),
            sequence: to.next_sequence,
            marks,
        };
        (to.count, to.class) = (to.count + 1, class);
        to.next_sequence = to.next_sequence.wrapping_add(1);
        let bytes = env.pool.grow_front(frame, parity::len(settings.turns));
        shim.insert(settings.turns, &mut bytes[TAGGED_LEN..]);
        if ends {
            to.close(env, endpoint, (host, lane));
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.closing.peek().map_or(Time::NEVER, |Reverse((at, _))| *at)
    }

    pub(super) fn poll(&mut self, env: &mut Env, endpoint: &mut Endpoint) {
        while self.deadline() <= env.now
            && let Some(Reverse((_, peer))) = self.closing.pop()
        {
            if let Some(to) = self
                .destinations
                .get_mut(&peer)
                .filter(|to| to.count > 0 && to.closes_at <= env.now)
            {
                to.close(env, endpoint, peer);
            }
        }
    }
}
