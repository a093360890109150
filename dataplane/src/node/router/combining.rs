//! How a router takes in the packets of in-network collectives, and queues what its combiners make of them.

use xorfabric_proto::address;
use xorfabric_proto::faults::Health;
use xorfabric_proto::overlay::Branch;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::reduction::{HEADERS_LEN, Header};

use super::{DropReason, Env, Frame, Metadata, Router, tag_packet};
use crate::node::combiner::{Combiner, Outgoing};

impl Router {
    /// Installs the router's part of all trees. A tree that stays keeps its sums.
    pub(super) fn install_branches(&mut self, branches: Vec<Branch>) {
        // A port has at most a window of new packets waiting, and as many repeats.
        let room = branches.iter().map(|own| own.group.slots * (own.children.len() + 1)).sum();
        self.switch.reserve_uncharged(room);
        let mut earlier = std::mem::take(&mut self.combiners);
        for branch in branches {
            let same = earlier.iter().position(|combiner| combiner.branch == branch);
            self.combiners
                .push(same.map_or_else(|| Combiner::new(branch), |at| earlier.swap_remove(at)));
        }
    }

    /// Consumes an uncharged packet for this router if it belongs to a collective, and returns any other.
    pub(super) fn combine(&mut self, env: &mut Env, frame: Frame) -> Option<Frame> {
        let (port, bytes) = (env.pool.metadata(&frame).port, &env.pool.bytes(&frame)[TAGGED_LEN..]);
        let packet = Packet::parse(bytes).filter(|_| self.common.has_groups);
        let Some((packet, (header, chunk))) = packet.zip(packet.as_ref().and_then(Header::parse))
        else {
            return Some(frame);
        };
        let (peer, class) = (self.switch.ports[port.index()].peer.0, packet.class());
        // A packet that has come the long way round a failed link is not from the node at this port.
        let is_from_peer = address::node_at(packet.source()) == Some(peer)
            && packet.total_len() <= self.common.host_mtu;
        self.chunk.clear();
        self.chunk.extend_from_slice(chunk);
        env.pool.free(frame);

        let combiner = self.combiners.iter_mut().find(|own| own.branch.group.label == header.label);
        let combiner = combiner.filter(|_| is_from_peer)?;
        let (lane, window) = (self.common.lanes.entry(class), combiner.branch.group.window());
        let (switch, id, most_waiting) =
            (&mut self.switch, self.id, window * self.common.usual_frame() as u64);
        let is_added = combiner.receive(
            env.now,
            (port, peer.host().is_some()),
            (header, &self.chunk),
            |outgoing| {
                let Outgoing { port, header, chunk, is_repeat } = outgoing;
                // Repeats leave half of the room to new packets, however short they are.
                if is_repeat
                    && (switch.queue(port, lane).bytes() > most_waiting
                        || switch.is_uncharged_room_half_full())
                {
                    return;
                }
                let len = TAGGED_LEN + HEADERS_LEN + chunk.len();
                let has_room = switch.has_room(port, lane, len);
                let egress = &mut switch.ports[port.index()];
                let Some(frame) = env.blank_frame(len) else {
                    return;
                };
                let bytes = env.pool.bytes_mut(&frame);
                header
                    .emit([id.into(), egress.peer.0], class, &mut bytes[TAGGED_LEN..])
                    .copy_from_slice(chunk);
                tag_packet(bytes, lane);
                egress.address(bytes);
                *env.pool.metadata_mut(&frame) =
                    Metadata { is_own: true, ..Metadata::new(env.now, port, lane) };
                env.pool.set_followed(&frame, false);
                match egress.health() {
                    Health::Down => egress.lose(env, frame),
                    _ if !has_room => env.discard(frame, DropReason::BufferFull),
                    _ => switch.enqueue_uncharged(env, port, lane, frame),
                }
            },
        );
        env.counters.combined_packets += u64::from(is_added);
        None
    }
}
