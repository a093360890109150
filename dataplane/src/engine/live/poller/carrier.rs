//! Links whose interfaces have lost their carrier. What the kernel loses on them is their outage's cost.

use xorfabric_proto::ip_table::LinkState;
use xorfabric_proto::{NodeId, PortId};

use super::Poller;
use crate::port::Rings;

impl Poller {
    /// Tells a standalone router the `state` that the interface of a `port` now has.
    pub(in crate::engine::live) fn follow(&mut self, port: usize, state: LinkState) {
        // The router's clock stands still while it sleeps.
        self.turn();
        self.io_ports[port].is_cut = !state.has_carrier;
        self.io_ports[port].retry(&mut self.shard, port, self.clock.wall());
        self.shard.with_ip_router(|router, env| router.follow(env, PortId::new(port), state));
    }
    /// Notes that the link at the port `end` has no carrier, if that port is in this shard.
    pub(super) fn lose_carrier(&mut self, end: (NodeId, PortId)) {
        if let Some(index) = self.shard.io_port_at(end) {
            self.io_ports[index].is_cut = true;
            self.cut.push((end, index));
            self.blame_carriers();
        }
    }

    /// Sends what the socket has kept since the carrier was lost. Both ends must do so before either regains its
    /// carrier.
    pub(super) fn flush_stale(&mut self, end: (NodeId, PortId)) {
        if let Some(index) = self.shard.io_port_at(end) {
            self.io_ports[index].socket.0.flush(&mut self.shard.env.pool);
        }
    }

    pub(super) fn regain_carrier(&mut self, end: (NodeId, PortId)) {
        self.blame_carriers();
        for (_, index) in self.cut.extract_if(.., |cut| cut.0 == end) {
            if index >= self.cross_links.start {
                self.io_ports[index].receive_expected(&mut self.shard, index);
            }
            self.io_ports[index].is_cut = false;
        }
    }

    /// Counts all frames that failed to reach or to leave a port without carrier as that port's losses.
    pub(super) fn blame_carriers(&mut self) {
        for &(end, index) in &self.cut {
            let io_port = &mut self.io_ports[index];
            let missing = io_port.expectation.write_off() as u64;
            self.lost_to_carrier += missing;
            let lost = missing + std::mem::take(&mut io_port.untaken);
            self.shard.with_port(end, |port, _| port.lost += lost);
        }
    }
}
