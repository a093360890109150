//! Parity over disjoint paths: the source's adapter spreads each segment and its XOR over paths that share no link, and
//! the destination's adapter restores the packet of any one path. The resequencer then restores the order.
//! `docs/repair.md` has the protocol.
//!
//! All frames here have a tagged header, and no INT.

mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use xorfabric_proto::table::{self, Common, PortTable};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::{Marks, Packet};
use xorfabric_proto::wire::parity::{self, Kind, Shim};
use xorfabric_proto::{HostId, Lane, PortId, Time, address};

use self::receiver::Receiver;
use self::sender::Sender;
use crate::counters::DropReason;
use crate::gf256::xor_into;
use crate::node::{Env, tag_packet};
use crate::pool::{Frame, Metadata, Queue};

/// The other host, and the lane on which the class enters the fabric.
type Peer = (HostId, Lane);

/// What both directions of an adapter have in common.
struct Endpoint {
    host: HostId,
    ttl: u8,
    settings: table::Parity,
    /// The number of paths to each host.
    path_counts: Vec<u8>,
    /// The adapter's own pieces, each with its lane in its metadata.
    to_fabric: Queue,
}

impl Endpoint {
    /// Returns the number of paths to `host`, if there are enough for parity.
    fn paths_to(&self, host: HostId) -> Option<u8> {
        self.path_counts.get(host.index()).copied().filter(|&count| count > 1)
    }

    /// Sends a piece of `len` bytes on `lane`. `write` writes its IP packet.
    fn send(&mut self, env: &mut Env, lane: Lane, len: usize, write: impl FnOnce(&mut [u8])) {
        let Some(frame) = env.blank_frame(TAGGED_LEN + len) else { return };
        let bytes = env.pool.bytes_mut(&frame);
        write(&mut bytes[TAGGED_LEN..]);
        tag_packet(bytes, lane);
        *env.pool.metadata_mut(&frame) = Metadata::new(env.now, PortId::default(), lane);
        self.to_fabric.push(&mut env.pool, frame);
    }

    /// Sends parity or a report to `peer`.
    fn send_own(&mut self, env: &mut Env, (to, lane): Peer, class: u8, shim: Shim, payload: &[u8]) {
        let (hosts, turns) = ([self.host, to], self.settings.turns);
        self.send(env, lane, parity::overhead(turns) + payload.len(), |packet| {
            shim.emit(turns, hosts, class, payload, packet);
        });
    }
}

/// Both directions of parity at one adapter.
pub(super) struct Parity {
    endpoint: Endpoint,
    sender: Sender,
    receiver: Receiver,
}

impl Parity {
    pub(super) fn new(
        common: &Common,
        settings: table::Parity,
        host: HostId,
        table: &PortTable,
    ) -> Self {
        let path_counts = table.disjoint_paths.clone();
        Self {
            endpoint: Endpoint {
                host,
                ttl: common.host_ttl,
                settings,
                path_counts,
                to_fabric: Queue::default(),
            },
            sender: Sender::new(&table.paths),
            receiver: Receiver::default(),
        }
    }

    /// Adds a packet to its peer's segment, as it leaves on `lane`. The segment ends with it if it `is_last` of a flow.
    pub(super) fn protect(&mut self, env: &mut Env, frame: &Frame, lane: Lane, is_last: bool) {
        self.sender.protect(env, &mut self.endpoint, frame, lane, is_last);
    }

    /// Returns whether the latest segment to `peer` has room for more packets.
    pub(super) fn has_open_segment(&self, peer: Peer) -> bool {
        self.sender.has_open_segment(peer)
    }

    /// Handles a packet from the fabric, which has come for the class that enters on `lane`. Returns the packets that go
    /// on, without their shims: this one, and one that it has let the adapter restore.
    pub(super) fn receive(
        &mut self,
        env: &mut Env,
        frame: Frame,
        lane: Lane,
    ) -> [Option<Frame>; 2] {
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..]);
        let Some(packet) = packet.filter(|packet| packet.protocol() == parity::PROTOCOL) else {
            return [Some(frame), None];
        };
        let source = address::node_at(packet.source()).and_then(|node| node.host());
        let source = source.and_then(|host| Some((host, self.endpoint.paths_to(host)?)));
        let (len, class) = (TAGGED_LEN + packet.total_len(), packet.class());
        let Some(((shim, _), (host, paths))) = Shim::parse(packet.payload()).zip(source) else {
            env.discard(frame, DropReason::Malformed);
            return [None, None];
        };
        let peer = (host, lane);
        if shim.kind == Kind::Report {
            self.sender.suspect(peer, shim.index);
            env.pool.free(frame);
            return [None, None];
        }
        if let Some(silent) = self.receiver.hear(peer, shim.path, paths) {
            let marks = Marks::new(self.endpoint.ttl);
            let report = Shim { kind: Kind::Report, index: silent, marks, ..shim };
            self.endpoint.send_own(env, peer, class, report, &[]);
        }
        env.pool.trim(&frame, 0, len);
        self.receiver.receive(env, self.endpoint.settings, peer, shim, frame)
    }

    /// Returns whether the packet with this `sequence` number from `peer` has arrived, or has been restored.
    pub(super) fn has(&self, peer: Peer, sequence: u32) -> bool {
        self.receiver.has(peer, sequence)
    }

    /// Forgets the state of the `hosts` whose adapters have restarted, and so number their packets from 0 again.
    pub(super) fn forget(&mut self, hosts: impl Fn(HostId) -> bool) {
        self.receiver.forget(hosts);
    }

    /// Returns a piece that the adapter has made itself, and that is to leave before all queued packets.
    pub(super) fn pop_own(&mut self, env: &Env) -> Option<Frame> {
        self.endpoint.to_fabric.pop(&env.pool)
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.sender.deadline()
    }

    pub(super) fn poll(&mut self, env: &mut Env) {
        self.sender.poll(env, &mut self.endpoint);
    }
}

/// XORs `bytes` into `sum`, which grows if it is shorter.
fn add(sum: &mut Vec<u8>, bytes: &[u8]) {
    sum.resize(sum.len().max(bytes.len()), 0);
    xor_into(sum, bytes);
}
