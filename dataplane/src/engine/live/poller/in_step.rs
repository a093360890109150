//! The parts of a turn that keep a worker in lockstep with the other workers.

use xorfabric_proto::Time;

use super::{PeerKind, Poller, Worker};

impl Poller {
    /// Publishes this worker's time bound, and returns the time up to which it may run. Returns `None` if a ring of
    /// another thread has no room for what this worker might send.
    pub(super) fn limit(&mut self, wall: Time) -> Option<Time> {
        self.is_held = !self.publish_time_bound(self.clock.fabric(wall));
        self.worker.as_ref().filter(|_| !self.is_held).map(Worker::limit)
    }

    /// Publishes this worker's time bound, with the promise that no frame from outside enters before `entry`. Returns
    /// whether all cross-thread links have room.
    pub(super) fn publish_time_bound(&mut self, entry: Time) -> bool {
        let own = self.shard.next_event().min(entry).max(self.shard.env.now);
        let cross_links =
            self.io_ports[self.cross_links.clone()].iter_mut().filter_map(|io_port| {
                if let PeerKind::Thread(cross_link) = &mut io_port.peer_kind {
                    Some(cross_link.check())
                } else {
                    None
                }
            });
        let (time_bound, has_room) =
            cross_links.fold((own, true), |a, b| (a.0.min(b.0), a.1 && b.1));
        self.worker.iter().for_each(|worker| worker.set_time_bound(time_bound));
        has_room
    }

    /// Reads the cross-thread links. Their frames enter no earlier than they were due, or they would cross their link
    /// in less than its delay.
    pub(super) fn receive_from_threads(&mut self, wall: Time) {
        for index in self.cross_links.clone() {
            let io_port = &mut self.io_ports[index];
            let (received, frames) = io_port.receive_expected(&mut self.shard, index);
            let PeerKind::Thread(cross_link) = &mut io_port.peer_kind else { continue };
            let (sent, due) = cross_link.take_announced();
            io_port.expectation.add(sent);
            io_port.expectation.settle(wall, received);
            if let Some(frames) = frames {
                self.shard.inject(due, index, frames);
            }
            if sent + received + io_port.expectation.frames() > 0 {
                self.worked_at = wall;
            }
        }
        self.publish_time_bound(self.clock.fabric(wall));
        for io_port in &self.io_ports[self.cross_links.clone()] {
            if let (PeerKind::Thread(cross_link), Some(worker)) = (&io_port.peer_kind, &self.worker)
            {
                cross_link.acknowledge(worker, io_port.expectation.frames());
            }
        }
    }
}
