//! The sender's part of congestion control: keeps each channel to its algorithm's rate and window.

use rustc_hash::FxHashMap;
use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::rate::{self, Feedback, Measurement, Shim, Stamp, Ticket};
use xorfabric_proto::wire::{int, order, repair};
use xorfabric_proto::{FlowId, Lane, Time};

use super::{Identity, Paths};
use crate::congestion::{Ack, CongestionControl, Controller, Limits, Trim};
use crate::memory::prefetch_few;
use crate::node::adapter::QueueKey;
use crate::node::pacer::Pacer;
use crate::node::transport::Loss;
use crate::pool::View;

/// A window that stays full for this many base RTTs lets one more frame's bytes go, since all may have been lost. After
/// `LINEAR_TIMEOUTS` in a row, the timeout doubles each time, up to `MOST_DOUBLINGS` times.
const TIMEOUT: u64 = 4;
const LINEAR_TIMEOUTS: u32 = 6;
const MOST_DOUBLINGS: u32 = 4;
/// After a timeout, ACKs may be getting lost. So they are not spaced out for this many frames.
const WARY_FRAMES: u64 = 256;
/// The timeout for a reliable flow, which doubles at once. Its packet is then the probe that follows its default RTO.
const FLOW_TIMEOUT: u64 = 32;
/// After this many base RTTs with nothing to send, a channel starts afresh, as a new flow would.
const IDLE: u64 = 64;
/// The most bytes that an adapter adds to a host's packet.
const MOST_ADDED: u64 =
    (int::MOST_SOURCE_LEN + rate::LEN + order::LEN + repair::MAX_OVERHEAD) as u64;

/// What an ACK reports about the packet that it acknowledges.
pub(in crate::node::adapter) struct Sample<'a> {
    pub(in crate::node::adapter) rtt: Time,
    pub(in crate::node::adapter) is_marked: bool,
    pub(in crate::node::adapter) measurement: &'a Measurement,
}

/// The state of one channel. Its counts are of bytes on the wire.
struct State {
    controller: Controller,
    base_rtt: Time,
    /// The wire bytes sent so far. `landed` counts those of them that are acknowledged or lost.
    sent: u64,
    landed: u64,
    /// The wire bytes of ACKs that gave no sample. The algorithm hears of them with the next that does.
    unsampled: u64,
    /// The wire bytes sent in packets with the shim. Their feedback echoes this count, which advances `shim_landed`.
    shim_sent: u64,
    shim_landed: u64,
    /// The value of `sent` when the last round ended.
    round: u64,
    /// When the last packet left.
    sent_at: Time,
    pacer: Pacer,
    /// The value of `sent` when a packet last asked for an ACK. `asked_at` is when that happened.
    asked: u64,
    asked_at: Time,
    /// The times that the window has timed out since the last ACK.
    timeouts: u32,
    /// The wire bytes that the last timeout still lets go. Without this, a backlog of short packets for a dead host
    /// would leave a hundred times as slowly as one of long packets.
    allowance: u64,
    /// The value of `sent` up to which ACKs are not spaced out.
    wary_until: u64,
    /// Whether more packets were waiting when the last packet left.
    has_more: bool,
}

impl State {
    /// Returns fresh state for a channel that has already sent `sent` wire bytes, `shim_sent` of them with the shim.
    fn new((path, controller): &(Path, Controller), sent: u64, shim_sent: u64) -> Self {
        Self {
            controller: controller.clone(),
            base_rtt: path.base_rtt,
            sent,
            landed: sent,
            unsampled: 0,
            shim_sent,
            shim_landed: shim_sent,
            round: sent,
            sent_at: Time::ZERO,
            pacer: Pacer::default(),
            asked: 0,
            asked_at: Time::ZERO,
            timeouts: 0,
            allowance: 0,
            wary_until: 0,
            has_more: true,
        }
    }

    fn in_flight(&self) -> u64 {
        self.sent - self.landed
    }

    /// Returns the algorithm, after running its timer if that is due.
    fn controller(&mut self, now: Time) -> &mut Controller {
        if self.controller.timer() <= now {
            self.controller.on_timer(now);
        }
        &mut self.controller
    }

    fn land(&mut self, bytes: u64) {
        self.landed += bytes.min(self.in_flight());
    }
}

pub(in crate::node::adapter) struct Limiter {
    own: Identity,
    paths: Paths,
    /// Whether each reliable flow has a channel to itself.
    pub(in crate::node::adapter) is_per_flow: bool,
    frame: u64,
    /// The longest that a packet waits for another on the adapter's link.
    frame_time: Time,
    signal: Signal,
    channels: FxHashMap<QueueKey, State>,
}

impl Limiter {
    pub(super) fn new(own: Identity, paths: Paths, is_per_flow: bool) -> Self {
        let (Path { line_rate, frame, .. }, controller) = &paths.controllers[0];
        Self {
            own,
            is_per_flow,
            frame: frame.get(),
            frame_time: line_rate.time_for(frame.get() + MOST_ADDED) + Time::nanos(1),
            signal: controller.signal(),
            channels: FxHashMap::default(),
            paths,
        }
    }

    /// Starts to fetch the channels, if they are few.
    pub(in crate::node::adapter) fn prefetch(&self) {
        prefetch_few(self.channels.values());
    }

    /// Returns the state of a channel that has a packet to send.
    fn state(&mut self, now: Time, channel: QueueKey) -> &mut State {
        let start = || self.paths.to(channel.destination.host().unwrap_or_default());
        let state = self.channels.entry(channel).or_insert_with(|| State::new(start(), 0, 0));
        if !state.has_more && channel.flow.is_none() && now - state.sent_at >= state.base_rtt * IDLE
        {
            // What is still in flight has been lost or paused, and feedback for it would be stale.
            *state = State::new(start(), state.sent, state.shim_sent);
        }
        state
    }

    /// Returns when the next packet of `channel` may leave, unless feedback comes before.
    pub(in crate::node::adapter) fn ready_at(&mut self, now: Time, channel: QueueKey) -> Time {
        let state = self.state(now, channel);
        let Limits { rate, window, .. } = state.controller(now).limits();
        state.has_more = true;
        let paced = state.pacer.ready_at(rate);
        if state.in_flight() < window.max(1) || state.allowance > 0 {
            return paced;
        }
        let (rtts, linear) =
            if channel.flow.is_some() { (FLOW_TIMEOUT, 0) } else { (TIMEOUT, LINEAR_TIMEOUTS) };
        let doublings = state.timeouts.saturating_sub(linear).min(MOST_DOUBLINGS);
        let timeout = state.sent_at + state.base_rtt * (rtts << doublings);
        paced.max(timeout).min(state.controller.timer().max(now + Time::nanos(1)))
    }

    /// Notes that a packet of `bytes` wire bytes leaves, and whether the channel `has_more` to send. Returns whether
    /// the packet is to ask for an ACK.
    pub(in crate::node::adapter) fn on_sent(
        &mut self,
        now: Time,
        channel: QueueKey,
        bytes: u64,
        has_more: bool,
    ) -> bool {
        let Self { frame, frame_time, signal, .. } = *self;
        let state = self.state(now, channel);
        let Limits { rate, window, ack_spacing } = state.controller(now).limits();
        if state.in_flight() >= window.max(1) && state.allowance == 0 {
            state.timeouts = state.timeouts.saturating_add(1);
            state.wary_until = state.sent + frame * WARY_FRAMES;
            // After the longest timeout, all that is in flight is taken for lost, as it is on an idle channel.
            let is_given_up = state.timeouts > LINEAR_TIMEOUTS + MOST_DOUBLINGS;
            let bytes = if is_given_up { window.max(frame) } else { frame };
            state.allowance = if channel.flow.is_none() { bytes } else { 0 };
        }
        // The allowance ends when another packet of this size would not fit.
        state.allowance = if state.allowance >= 2 * bytes { state.allowance - bytes } else { 0 };
        state.sent += bytes;
        state.sent_at = now;
        state.has_more = has_more;
        state.pacer.sent(now, rate, bytes, frame_time);
        state.controller.on_sent(now, bytes);

        let unasked = state.sent - state.asked;
        let is_due = if ack_spacing > 0 && state.sent >= state.wary_until {
            unasked >= ack_spacing
        } else {
            // An ACK for each short packet would double the load.
            unasked >= frame / 2 || now - state.asked_at >= state.base_rtt
        };
        let keeps_window_open = state.in_flight() >= window
            || state.in_flight() >= window / 2 && state.asked <= state.landed;
        let needs_acks = window != u64::MAX || !matches!(signal, Signal::Cnp(_));
        let asks = keeps_window_open || is_due && needs_acks;
        if asks {
            state.asked = state.sent;
            state.asked_at = now;
        }
        asks
    }

    /// Handles an ACK for `bytes` wire bytes. There is a `sample` if the ACK was sent in reply to a data packet.
    pub(in crate::node::adapter) fn on_acked(
        &mut self,
        now: Time,
        channel: QueueKey,
        bytes: u64,
        sample: Option<&Sample>,
    ) {
        let Some(state) = self.channels.get_mut(&channel) else { return };
        state.land(bytes);
        state.timeouts = 0;
        state.allowance = 0;
        state.unsampled += bytes;
        let Some(&Sample { rtt, is_marked, measurement }) = sample else { return };
        let bytes = std::mem::take(&mut state.unsampled);
        let in_flight = state.in_flight();
        let ends_round = state.landed > state.round;
        if ends_round {
            state.round = state.sent;
        }
        let Measurement { queueing_delay, ref links } = *measurement;
        let controller = state.controller(now);
        controller.on_ack(&Ack {
            now,
            rtt,
            bytes,
            in_flight,
            ends_round,
            is_marked,
            queueing_delay,
            links,
        });
        if is_marked && matches!(self.signal, Signal::Cnp(_)) {
            controller.on_cnp(now);
        }
    }

    /// Notes that a transport has found `bytes` wire bytes to be lost.
    pub(in crate::node::adapter) fn on_lost(
        &mut self,
        now: Time,
        channel: QueueKey,
        bytes: u64,
        loss: Loss,
    ) {
        let Some(state) = self.channels.get_mut(&channel) else { return };
        state.land(bytes);
        let in_flight = state.in_flight();
        let controller = state.controller(now);
        match loss {
            Loss::Missing => controller.on_loss(now, bytes),
            Loss::Timeout => controller.on_timeout(now, bytes),
            Loss::Trimmed { rtt, is_last_hop } => {
                controller.on_trim(&Trim { now, rtt, bytes, in_flight, is_last_hop })
            }
        }
    }

    /// Returns the window of `channel`, or `u64::MAX` if it has none.
    pub(in crate::node::adapter) fn window(&self, channel: QueueKey) -> u64 {
        self.channels.get(&channel).map_or(u64::MAX, |state| state.controller.limits().window)
    }

    /// Notes that `flow` has ended with `in_flight` wire bytes unacknowledged. Frees the channel if it
    /// was the flow's own.
    pub(in crate::node::adapter) fn on_flow_end(
        &mut self,
        channel: QueueKey,
        flow: FlowId,
        in_flight: u64,
    ) {
        if channel.flow == Some(flow) {
            self.channels.remove(&channel);
        } else if let Some(state) = self.channels.get_mut(&channel) {
            state.land(in_flight);
        }
    }

    /// Returns the bytes of the shim that count against a rate or window. A delay is measured only of a sample of the
    /// packets, which is drawn after they have been counted.
    fn counted_shim_len(&self) -> usize {
        if self.signal.is_delay() { 0 } else { rate::LEN }
    }

    /// Counts a host's packet as it leaves for `channel`, and gives it the shim if the receiver has a use for that.
    /// INT will add `int_len` bytes, and `has_more` says whether another packet is waiting.
    pub(in crate::node::adapter) fn add_shim(
        &mut self,
        view: &mut View,
        now: Time,
        (channel, flow_hash): (QueueKey, u16),
        int_len: usize,
        has_more: bool,
    ) {
        let bytes = ethernet::wire_len(view.len() + int_len + self.counted_shim_len());
        let asks = self.on_sent(now, channel, bytes, has_more);
        let state = self.state(now, channel);
        state.shim_sent += bytes;
        if !asks && self.signal.is_delay() {
            return;
        }
        let state = self.state(now, channel);
        let sequence = state.shim_sent as u32;
        let stamp = Stamp::new(now + self.own.clock_offset);
        let ticket = Ticket { flow_hash, host: self.own.host, stamp, sequence };
        let ttl = Packet::parse(&view.bytes()[TAGGED_LEN..]).map_or(0, |packet| packet.ttl());
        view.grow_front(rate::LEN);
        Shim { ticket, asks, ttl }
            .insert(&mut view.bytes_mut()[TAGGED_LEN..], self.signal.needs_marks());
    }

    /// Handles a feedback `packet` for the shim, which came on `lane`. Returns its channel, unless it was ignored.
    pub(in crate::node::adapter) fn on_feedback(
        &mut self,
        now: Time,
        lane: Lane,
        packet: &Packet,
    ) -> Option<QueueKey> {
        let (Feedback { ticket, is_marked }, measurement) = Feedback::parse(packet)?;
        let channel = QueueKey::shared(ticket.host.into(), lane);
        let state = self.channels.get_mut(&channel)?;
        let behind = (state.shim_sent as u32).wrapping_sub(ticket.sequence);
        let bytes = state.shim_sent.checked_sub(behind.into())?.saturating_sub(state.shim_landed);
        let rtt = Stamp::new(now + self.own.clock_offset).lead(ticket.stamp)?;
        state.shim_landed += bytes;
        self.on_acked(
            now,
            channel,
            bytes,
            Some(&Sample { rtt, is_marked, measurement: &measurement }),
        );
        Some(channel)
    }
}
