//! A switch's part in the [watchdog](crate::node::watchdog): its ticks, and its drops.

use xorfabric_proto::table::Common;
use xorfabric_proto::wire::progress::Progress;
use xorfabric_proto::{Lane, LaneSet, PortId, Time};

use super::{DropReason, Env, FlowControl, Switch};
use crate::node::watchdog::TICKS;

/// The timer of the watchdog of some lanes.
#[derive(Clone, Copy)]
pub(super) struct Watchdog {
    lanes: LaneSet,
    /// Whether the lanes are those of parity's paths.
    has_paths: bool,
    tick: Time,
    /// When the current tick ends. Ticks stop while the switch is empty.
    due: Time,
}

impl Watchdog {
    /// Returns the watchdogs that the fabric's routers have.
    pub(super) fn all(common: &Common) -> Vec<Self> {
        let is_path = |&lane: &Lane| {
            let own = common.lanes.routing_lane(lane).zip(common.parity);
            own.is_some_and(|(lane, parity)| lane >= parity.first_lane)
        };
        let paths: LaneSet = common.lossless.iter().filter(is_path).collect();
        let new = |lanes, has_paths, tick| Self { lanes, has_paths, tick, due: Time::NEVER };
        let users = common.watchdog.map(|timeout| {
            let tick = (timeout / TICKS.into()).max(Time::nanos(1));
            new(common.lanes.data().without(paths), false, tick)
        });
        let of_paths = common.parity.filter(|_| !paths.is_empty());
        users.into_iter().chain(of_paths.map(|own| new(paths, true, own.watchdog_tick))).collect()
    }
}

impl Switch {
    /// Ends the watchdogs' current ticks, if they are over.
    #[inline]
    pub(in crate::node) fn run_watchdog(&mut self, env: &mut Env) {
        if self.watchdog_at <= env.now {
            self.end_ticks(env);
        }
    }

    #[inline(never)]
    fn end_ticks(&mut self, env: &mut Env) {
        for index in 0..self.watchdogs.len() {
            let Watchdog { lanes, has_paths, tick, due } = self.watchdogs[index];
            if due > env.now {
                continue;
            }
            self.ports.iter_mut().for_each(|port| port.tick_watchdog(env, lanes, has_paths));
            if has_paths {
                for port in &mut self.ports {
                    let lanes = port.holding().within(lanes);
                    port.watch.owe(Progress { lanes, ticks: [0; Lane::COUNT] });
                }
            } else {
                self.vouch(env, lanes);
            }
            (0..self.ports.len()).for_each(|port| self.reschedule(PortId::new(port)));
            let is_idle = self.ports.iter().all(|port| {
                port.depth.level() == 0
                    && port.watch.dropping.is_empty()
                    && port.holding().is_empty()
            });
            self.watchdogs[index].due = if is_idle { Time::NEVER } else { env.now + tick };
        }
        self.watchdog_at = self.watchdogs.iter().map(|own| own.due).fold(Time::NEVER, Time::min);
    }

    /// Starts the watchdogs' ticks. Call it when frames arrive.
    #[inline(always)]
    pub(in crate::node) fn wake_watchdog(&mut self, now: Time) {
        for watchdog in &mut self.watchdogs {
            watchdog.due = watchdog.due.min(now + watchdog.tick);
            self.watchdog_at = self.watchdog_at.min(watchdog.due);
        }
    }

    /// Prepares a progress report for each peer that this switch pauses. An ingress backlog counts as stalled for only
    /// as long as the most recently moving queue that holds any of it.
    #[inline(never)]
    fn vouch(&mut self, env: &Env, lanes: LaneSet) {
        if self.ports.iter().all(|port| port.holding().is_empty()) {
            return;
        }
        let mut still = std::mem::take(&mut self.stillness);
        still.clear();
        still.resize(self.ports.len(), [None; Lane::COUNT]);
        for (port, egress) in self.ports.iter().zip(&self.egress) {
            for lane in self.lossless.iter() {
                let ticks = port.watch.still(lane);
                for (_, metadata) in egress.queues[lane.index()].frames(&env.pool) {
                    let least = &mut still[metadata.port.index()][metadata.lane.index()];
                    *least = Some(least.map_or(ticks, |least| least.min(ticks)));
                }
            }
        }
        for (port, still) in self.ports.iter_mut().zip(&still) {
            // A backlog that is in no queue is in a decoder, which has timers of its own.
            let (lanes, ticks) =
                (port.holding().within(lanes), still.map(|ticks| ticks.unwrap_or(0)));
            port.watch.owe(Progress { lanes, ticks });
        }
        self.stillness = still;
    }

    /// Drops the packets on the lanes of `port` for which the watchdog has fired.
    #[cold]
    pub(super) fn drop_watched(&mut self, env: &mut Env, port: PortId) {
        let state = &mut self.ports[port.index()];
        state.watch.review(env, state.flow.paused());
        for lane in state.watch.dropping.iter() {
            let mut waiting = self.take_queue(env, (port, lane));
            while let Some(frame) = waiting.pop(&env.pool) {
                self.forget(env.pool.metadata_mut(&frame));
                env.discard(frame, DropReason::Watchdog);
            }
        }
    }
}
