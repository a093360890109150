//! How a live thread serves requests. It adds what only it knows to the responses of its shard.

use xorfabric_proto::Time;

use super::Poller;
use crate::engine::live::sleep::pin_to_current_core;
use crate::engine::meters::Meters;
use crate::engine::request::{CarrierStep, Request, Response};
use crate::engine::snapshot::RawSnapshot;
use crate::engine::status::Occupancy;
use crate::engine::timing::machine_instant;

impl Poller {
    pub(in crate::engine::live) fn serve(&mut self, request: Request) -> Response {
        match request {
            Request::Start(at, run) => {
                let start = self.clock.wall_at(machine_instant(at));
                if let Some(run) = &run {
                    self.start_timing(start, run.warmup);
                }
                self.shard.serve(Request::Start(self.clock.fabric(start), run))
            }
            Request::Status => {
                self.has_rung = false;
                self.shard.publishers.publish(&mut self.shard.env, 1, Time::NEVER);
                self.shard.serve(request)
            }
            Request::IsEmpty => {
                let awaits_frames =
                    self.io_ports.iter().any(|io_port| io_port.expectation.frames() > 0);
                Occupancy::of(&self.shard, awaits_frames || !self.shard.is_empty()).into()
            }
            Request::Snapshot => {
                let mut snapshot = RawSnapshot::of(&self.shard);
                self.add_kernel_drops(&mut snapshot.fabric.counters.drops);
                snapshot.into()
            }
            Request::Meters => {
                let mut meters = Meters::of(&self.shard);
                self.add_kernel_drops(&mut meters.counters.drops);
                meters.into()
            }
            Request::Accounting => {
                self.empty_sockets();
                self.shard.serve(request)
            }
            Request::Stop => {
                self.is_stopped = true;
                self.shard.serve(request)
            }
            Request::Timing => self.take_timing().into(),
            Request::Pin => Vec::from_iter(pin_to_current_core()).into(),
            Request::Carrier(place, step) => {
                match step {
                    CarrierStep::Lose => self.lose_carrier(place),
                    CarrierStep::Flush => self.flush_stale(place),
                    CarrierStep::Regain => self.regain_carrier(place),
                }
                Response::Done
            }
            Request::Meet(incarnations) => {
                self.known_routers
                    .iter_mut()
                    .for_each(|known_routers| known_routers.meet(&mut self.shard, &incarnations));
                Response::Done
            }
            Request::Suspect(router) => {
                self.known_routers
                    .iter()
                    .for_each(|known_routers| known_routers.suspect(&mut self.shard, router));
                Response::Done
            }
            _ => self.shard.serve(request),
        }
    }

    /// Reads the frames that still wait in the sockets, which are in flight too.
    fn empty_sockets(&mut self) {
        /// The most batches that any ring holds.
        const MOST_BATCHES: usize = 1024;
        for (index, io_port) in self.io_ports.iter_mut().enumerate() {
            for _ in 0..MOST_BATCHES {
                let (1.., frames) = io_port.receive(&mut self.shard, index) else { break };
                frames.into_iter().for_each(|frames| self.shard.inject(Time::ZERO, index, frames));
            }
        }
    }
}
