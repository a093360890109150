//! A switch's part in the [watchdog](crate::node::watchdog): its ticks, and its drops.

use xorfabric_proto::wire::progress::Progress;
use xorfabric_proto::{Lane, PortId, Time};

use super::{DropReason, Env, FlowControl, Switch};

impl Switch {
    /// Ends the watchdog's current tick, if it is over.
    #[inline]
    pub(in crate::node) fn run_watchdog(&mut self, env: &mut Env) {
        if self.watchdog_at <= env.now {
            self.ports.iter_mut().for_each(|port| port.tick_watchdog(env));
            self.vouch(env);
            (0..self.ports.len()).for_each(|port| self.reschedule(PortId::new(port)));
            let is_idle = self.ports.iter().all(|port| {
                port.depth.level() == 0
                    && port.watch.dropping.is_empty()
                    && port.holding().is_empty()
            });
            self.watchdog_at = if is_idle { Time::NEVER } else { env.now + self.watchdog_tick };
        }
    }

    /// Starts the watchdog's ticks, which stop while the switch is empty. Call it when frames arrive.
    #[inline(always)]
    pub(in crate::node) fn wake_watchdog(&mut self, now: Time) {
        self.watchdog_at = self.watchdog_at.min(now + self.watchdog_tick);
    }

    /// Prepares a progress report for each peer that this switch pauses. An ingress backlog counts as stalled for only
    /// as long as the most recently moving queue that holds any of it.
    #[inline(never)]
    fn vouch(&mut self, env: &Env) {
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
            let (lanes, ticks) = (port.holding(), still.map(|ticks| ticks.unwrap_or(0)));
            port.watch.owed = (!lanes.is_empty()).then_some(Progress { lanes, ticks });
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
