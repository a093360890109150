//! RCCC, Ultra Ethernet's congestion control at the receiver, as uet-htsim has it. A sender says how much credit it
//! wants, and its receiver grants credit to all its senders in turn, at the rate of its own link.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use xorfabric_proto::wire::uet::{Header, Wrapped};
use xorfabric_proto::{FlowId, Time};

use super::oversubscription::Oversubscription;
use crate::node::transport::Nic;

/// The bytes in one unit of the credit in headers.
const QUANTUM: u64 = 256;

/// A flow's credit at its sender, in bytes on the wire.
pub(super) struct Credit {
    /// The credit that is left. The last packet may overdraw it.
    left: i64,
    most: u64,
    /// The quanta that the receiver has granted in all.
    granted: u64,
    /// Whether the flow still spends the credit that it gave itself at the start.
    is_speculating: bool,
    base_rtt: Time,
    /// The earliest time for the next request to send (RTS).
    next_request: Time,
}

impl Credit {
    pub(super) fn new(most: u64, base_rtt: Time) -> Self {
        let left = most as i64;
        Self { left, most, granted: 0, is_speculating: true, base_rtt, next_request: Time::ZERO }
    }

    #[inline]
    pub(super) fn is_spent(&self) -> bool {
        self.left <= 0
    }

    #[inline]
    pub(super) fn spend(&mut self, bytes: u64) {
        self.left -= bytes as i64;
    }

    #[inline]
    pub(super) fn stop_speculating(&mut self) {
        if std::mem::take(&mut self.is_speculating) {
            self.left = self.left.min(0);
        }
    }

    pub(super) fn on_pull(&mut self, granted: Wrapped) {
        let more = granted.near(self.granted).unwrap_or(0).saturating_sub(self.granted);
        self.granted += more;
        self.left = (self.left + (more * QUANTUM) as i64).min(self.most as i64);
    }

    /// Returns the pull target of a flow that could send `backlog` bytes in packets of `packet` bytes, and shares its
    /// link among `rivals`.
    #[inline]
    pub(super) fn target(&self, backlog: u64, packet: u64, rivals: u64) -> Wrapped {
        let mut demand = backlog.min(self.most).saturating_add_signed(-self.left);
        if self.is_speculating && backlog > 0 {
            demand = demand.max(packet);
        }
        // A flow that has overdrawn its credit must get enough to send again.
        let debt = if backlog > 0 { (1 - self.left).max(0) as u64 } else { 0 };
        Wrapped::of(self.granted + (demand / rivals.max(1)).max(debt).div_ceil(QUANTUM))
    }

    /// Returns whether a flow that has a packet to send again must ask for credit now. It asks at most once in an RTT.
    pub(super) fn take_request(&mut self, now: Time) -> bool {
        let is_due = self.is_spent() && now >= self.next_request;
        if is_due {
            self.next_request = now + self.base_rtt;
        }
        is_due
    }
}

/// A flow's credit at its receiver, in quanta.
struct Demand {
    granted: u64,
    target: u64,
    /// The most by which `granted` may be ahead of `target`.
    most_ahead: u64,
    /// Whether the flow is in the pacer's `active` queue, and whether in its `idle` one.
    is_active: bool,
    is_idle: bool,
}

/// The pacer of one receiving adapter.
pub(super) struct PullPacer {
    /// The nanoseconds between two quanta.
    gap: f64,
    /// The most quanta in one pull.
    pull: u64,
    demands: FxHashMap<FlowId, Demand>,
    /// The flows that want credit. Those in `idle` get some ahead while none does.
    active: VecDeque<FlowId>,
    idle: VecDeque<FlowId>,
    /// When the credit granted so far has been paid for, and the fraction of a nanosecond beyond that.
    free_at: Time,
    fraction: f64,
    pub(super) oversubscription: Option<Oversubscription>,
}

impl PullPacer {
    /// Returns a pacer that grants `bps` in pulls of up to `pull` bytes.
    pub(super) fn new(bps: f64, pull: u64, oversubscription: Option<Oversubscription>) -> Self {
        Self {
            gap: QUANTUM as f64 * 8e9 / bps,
            pull: pull.div_ceil(QUANTUM).max(1),
            demands: FxHashMap::default(),
            active: VecDeque::new(),
            idle: VecDeque::new(),
            free_at: Time::ZERO,
            fraction: 0.0,
            oversubscription,
        }
    }

    /// Notes the pull `target` of a flow whose sender holds up to `most` bytes of credit. A packet that `is_lost` keeps
    /// the flow among those that get credit ahead, since the sender has yet to learn that it needs more.
    #[inline]
    pub(super) fn on_target(
        &mut self,
        now: Time,
        flow: FlowId,
        target: Wrapped,
        most: u64,
        is_lost: bool,
    ) {
        if self.timer() == Time::NEVER {
            self.free_at = self.free_at.max(now);
        }
        let most_ahead = most / QUANTUM;
        let new = Demand { granted: 0, target: 0, most_ahead, is_active: false, is_idle: false };
        let demand = self.demands.entry(flow).or_insert(new);
        let target = target.near(demand.granted).unwrap_or(0);
        let has_risen = target > demand.target;
        demand.target = demand.target.max(target);
        if demand.target > demand.granted && !demand.is_active {
            demand.is_active = true;
            self.active.push_back(flow);
        } else if (has_risen || is_lost) && !demand.is_active && !demand.is_idle {
            demand.is_idle = true;
            self.idle.push_back(flow);
        }
    }

    /// Repeats the last pull of `flow`, which may have been lost.
    pub(super) fn repeat(&self, nic: &mut Nic, flow: FlowId) {
        if let Some(demand) = self.demands.get(&flow) {
            nic.reply(flow, &Header::Pull(Wrapped::of(demand.granted)).bytes());
        }
    }

    pub(super) fn end_flow(&mut self, flow: FlowId) {
        self.demands.remove(&flow);
    }

    #[inline]
    pub(super) fn timer(&self) -> Time {
        if self.active.is_empty() && self.idle.is_empty() { Time::NEVER } else { self.free_at }
    }

    pub(super) fn on_timer(&mut self, nic: &mut Nic) {
        while self.timer() <= nic.now() {
            let Some((flow, quanta)) = self.grant() else { continue };
            self.repeat(nic, flow);
            let share = self.oversubscription.as_mut().map_or(1.0, |own| own.share(nic.now()));
            let nanos = self.fraction + quanta as f64 * self.gap / share;
            self.free_at += Time::nanos(nanos as u64);
            self.fraction = nanos.fract();
        }
    }

    /// Gives the next flow its turn. Returns that flow and its new quanta, unless it gets none.
    fn grant(&mut self) -> Option<(FlowId, u64)> {
        let active = self.active.pop_front();
        let flow = active.or_else(|| self.idle.pop_front())?;
        let demand = self.demands.get_mut(&flow)?;
        let limit = if active.is_some() {
            demand.is_active = false;
            demand.target
        } else {
            demand.is_idle = false;
            demand.target + demand.most_ahead
        };
        let quanta = limit.saturating_sub(demand.granted).min(self.pull);
        demand.granted += quanta;
        if demand.granted < demand.target {
            demand.is_active = true;
            self.active.push_back(flow);
        } else if demand.granted < demand.target + demand.most_ahead && !demand.is_idle {
            demand.is_idle = true;
            self.idle.push_back(flow);
        }
        (quanta > 0).then_some((flow, quanta))
    }
}
