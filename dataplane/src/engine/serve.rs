//! How a shard serves requests, between two events.

use xorfabric_proto::Time;

use super::accounting::{self, Accounting};
use super::deadlock;
use super::flows::FlowReport;
use super::meters::Meters;
use super::request::{Change, Observer, Request, Response, RunSpec};
use super::sampler::Sampler;
use super::series::TimeSeries;
use super::shard::Shard;
use super::snapshot::RawSnapshot;
use super::status::{Occupancy, Status};
use crate::node::{Logic, Node};

impl Shard {
    /// Serves a `request` that [fits](Request::fits) the tables. A request that is only for live shards does nothing.
    pub fn serve(&mut self, request: Request) -> Response {
        match request {
            Request::Status => return Status::take(self).into(),
            Request::Drain => return Occupancy::before_swap(self).into(),
            Request::IsEmpty => return Occupancy::of(self, !self.is_empty()).into(),
            Request::PausedQueues => return deadlock::paused_queues(self).into(),
            Request::WouldPause(questions) => return deadlock::answer(self, &questions).into(),
            Request::IsDecoded(frames) => return accounting::are_decoded(self, &frames).into(),
            Request::Snapshot => return RawSnapshot::of(self).into(),
            Request::Meters => return Meters::of(self).into(),
            Request::Accounting => return Accounting::of(self).into(),
            Request::Flows => return FlowReport::of(self).into(),
            Request::TimeSeries => return TimeSeries::take(self).into(),
            Request::Apply(changes) => changes.into_iter().for_each(|change| self.apply(change)),
            Request::Start(origin, run) => self.start(origin, run),
            Request::AddFlows(flows) => {
                for flow in flows {
                    self.with_node(flow.source.into(), |node, env| {
                        if let Node::Adapter(adapter) = node {
                            adapter.add_flow(env, flow);
                        }
                    });
                }
            }
            Request::Recall(adapter, flows) => self.with_node(adapter.into(), |node, env| {
                if let Node::Adapter(adapter) = node {
                    adapter.recall_flows(env, &flows);
                }
            }),
            Request::Observe(observer) => self.observe(observer),
            Request::Stop => self.publishers.close(&mut self.env),
            Request::Timing
            | Request::Carrier(..)
            | Request::Pin
            | Request::Meet(_)
            | Request::Suspect(_) => {}
        }
        Response::Done
    }

    fn start(&mut self, origin: Time, run: Option<RunSpec>) {
        self.env.origin = origin;
        let Some(run) = run else { return };
        self.env.window = origin + run.warmup..origin + run.duration;
        self.env.refused.resize(run.labels, 0);
        self.env.workload_labels = run.workload_labels;
        self.env.watchlist = run.watchlist;
        let sampler = |node: &Node| {
            Sampler::new(
                node.ports().len(),
                origin + run.first_interval,
                run.interval,
                run.intervals,
            )
        };
        self.samplers = self.nodes.iter().map(sampler).collect();
        for node in self.nodes.iter_mut().filter(|_| run.has_flows) {
            if let Node::Adapter(adapter) = node {
                adapter.enable_flows();
            }
        }
    }

    fn observe(&mut self, observer: Observer) {
        match observer {
            Observer::Notes(pick, publisher) => {
                let journal = self.journal(pick);
                self.publishers.send_notes(&mut self.env, journal, publisher);
            }
            Observer::Reports(every, publisher) => {
                self.publishers.send_reports(&mut self.env, every, publisher)
            }
            Observer::Frames(place, tap) => self.taps.extend(self.end(place).map(|end| (end, tap))),
            Observer::FlowEvents(sender) => self.publishers.flow_events = Some(sender),
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Retune((id, port), table) => {
                let common = self.common.clone();
                let delay = self.port((id, port)).map(|port| port.link.delay());
                self.with_node(id, |node, env| node.retune(env, &common, port, &table));
                if delay.is_some_and(|delay| delay != table.link.delay) {
                    self.find_lookaheads();
                }
            }
            Change::Condition(place, condition, storms) => self.with_port(place, |port, env| {
                port.set_condition(env, condition, false);
                port.set_storm(storms);
            }),
            Change::Routes(id, routes) => {
                self.with_router(id, |router, env| router.install(env, routes))
            }
            Change::Coding { router, ports, failed, has_routes } => {
                self.with_router(router, |router, env| {
                    router.install_coding(env, &ports, &failed, has_routes)
                });
            }
            Change::Overlay(id, overlay) => {
                self.with_router(id, |router, _| router.install_overlay(overlay))
            }
            Change::Hold(is_held) => self.with_each_node(|node, env| {
                if let Node::Adapter(adapter) = node {
                    adapter.hold(env.now, is_held);
                }
            }),
        }
    }
}
