//! What routers and adapters have in common at a link: link health, flow control, lane scheduling and pacing.

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::{Condition, Health};
use xorfabric_proto::random::Rng;
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::ethernet::{self, Header, Mac};
use xorfabric_proto::wire::hello::{Hello, RouterIdentity};
use xorfabric_proto::wire::own;
use xorfabric_proto::wire::pfc::Pause;
use xorfabric_proto::wire::progress::Progress;
use xorfabric_proto::{Lane, LaneSet, NodeId, PortId, Time, address};

use super::adjacency::{Adjacency, Mismatch};
use super::flow_control::{AnyFlowControl, FlowControl};
use super::link::{FrameKind, Link};
use super::liveness::Liveness;
use super::scheduler::Scheduler;
use super::watchdog::Watch;
use super::{Env, coding};
use crate::counters::DropReason;
use crate::gauge::Gauge;
use crate::pool::{Batch, Frame, Queue};

/// The counts of one priority at a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneStats {
    /// The lane's 802.1Q priority.
    pub priority: u8,
    /// The number of frames with a packet that left on this priority.
    pub packets: u64,
    /// The bytes of the frames counted in `packets`, from the Ethernet header on.
    pub bytes: u64,
    /// The number of PFC frames that told this port to pause the priority, whether it is lossless or not.
    pub pauses_received: u64,
    /// The number of PFC frames by which this port told its peer to pause the priority.
    pub pauses_sent: u64,
}

/// The parts of [`LaneStats`] that each packet changes.
#[derive(Clone, Copy, Default)]
struct Sent {
    packets: u64,
    bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct Pauses {
    received: u64,
    sent: u64,
}

pub(crate) struct Port {
    pub(crate) link: Link,
    pub(crate) flow: AnyFlowControl,
    /// The bytes of all frames that wait for this link.
    pub(crate) depth: Gauge,
    pub(crate) peer: (NodeId, PortId),
    /// The lanes with frames waiting.
    backlog: LaneSet,
    /// The lanes that may send: all of them, or none while the link has failed or the port `is_held`.
    open: LaneSet,
    is_held: bool,
    /// Whether flow control counts each frame.
    counts_frames: bool,
    liveness: Liveness,
    /// The adjacency check, if the peer runs in another process.
    adjacency: Option<Box<Adjacency>>,
    /// Whether the link has failed, or is closed.
    takes_nothing: bool,
    /// The number of packets that were lost on the link, or in front of it, because it had failed.
    pub(crate) lost: u64,
    pub(super) scheduler: Scheduler,
    lanes: [Sent; Lane::COUNT],
    pauses: Box<[Pauses; Lane::COUNT]>,
    pub(super) watch: Watch,
    /// Whether the port is in a pause storm, and the peer's lanes that a storm pauses.
    storm: (bool, LaneSet),
    pub(super) mac: Mac,
    peer_mac: Mac,
}

impl Port {
    pub(super) fn new(common: &Common, node: NodeId, id: PortId, table: &PortTable) -> Self {
        let place = (node.position(1 << 16) as u64) << 16 | id.index() as u64;
        let (flow, mut liveness) =
            (AnyFlowControl::new(common, node, table), Liveness::new(common.hellos));
        let loses_control = table.link.loss_control && table.link.loss > 0.0;
        liveness.set_link(table.link.base_rtt(common.plain_frame()), loses_control);
        liveness.schedule(Time::ZERO);
        Self {
            link: Link::new(
                id,
                table.link,
                common.burst(table),
                Rng::new(common.seed, "link", place),
            ),
            counts_frames: flow.counts_frames(),
            flow,
            depth: Gauge::default(),
            peer: (table.peer, table.peer_port),
            backlog: LaneSet::EMPTY,
            open: LaneSet::ALL,
            is_held: false,
            liveness,
            adjacency: None,
            takes_nothing: false,
            lost: 0,
            scheduler: Scheduler::new(common, &common.priority, |_| 1),
            lanes: Default::default(),
            pauses: Box::default(),
            watch: Watch::default(),
            storm: (false, common.lanes.data()),
            mac: address::mac(node, id),
            peer_mac: address::mac(table.peer, table.peer_port),
        }
    }

    /// Notes that a frame of `len` bytes now waits on `lane`.
    #[inline(always)]
    pub(super) fn queued(&mut self, env: &Env, lane: Lane, len: usize) {
        self.backlog.insert(lane);
        self.depth.set(env.now, &env.window, self.depth.level() + len as u64);
    }

    /// Notes that a frame of `len` bytes has left the queue of `lane`. `last` says whether that queue is now empty.
    #[inline(always)]
    pub(super) fn dequeued(&mut self, env: &Env, lane: Lane, len: usize, last: bool) {
        if last {
            self.backlog.remove(lane);
        }
        self.depth.set(env.now, &env.window, self.depth.level() - len as u64);
    }

    /// Sets whether `lane` has a frame to send, for a node in which not every queued frame may go.
    pub(super) fn set_backlog(&mut self, lane: Lane, has_frame: bool) {
        self.backlog.set(lane, has_frame);
    }

    /// Returns the lanes that have frames and may send them.
    #[inline]
    pub(super) fn ready(&self) -> LaneSet {
        self.backlog.within(self.open).without(self.flow.rate_limited())
    }

    /// Returns whether `lane` could send, if it had a frame.
    pub(super) fn is_open(&self, lane: Lane) -> bool {
        self.open.without(self.flow.nearly_paused()).contains(lane)
    }

    /// Returns the lanes that have frames but are held back by flow control.
    #[inline]
    pub(super) fn stuck(&self) -> LaneSet {
        self.backlog.within(self.open).within(self.flow.nearly_paused())
    }

    /// Returns when this port next has work, given that its node has work for it at `other_work`.
    #[inline(always)]
    pub(super) fn deadline(&self, other_work: Time) -> Time {
        let is_idle = self.ready().is_empty() && !self.owes_message() && !self.is_dropping();
        let work = if is_idle { self.flow.deadline().min(other_work) } else { Time::ZERO };
        work.max(self.link.free_at())
    }

    #[inline]
    fn owes_message(&self) -> bool {
        self.liveness.owes_hello() || self.watch.owed.is_some()
    }

    /// Returns whether frames are queued on a lane that the watchdog is dropping.
    #[inline]
    pub(super) fn is_dropping(&self) -> bool {
        !self.backlog.within(self.watch.dropping).is_empty()
    }

    /// Ends a tick of the watchdog of these `lanes`, which may be those of parity's paths.
    pub(super) fn tick_watchdog(&mut self, env: &mut Env, lanes: LaneSet, are_paths: bool) {
        self.watch.review(env, self.flow.paused());
        let stuck = self.backlog.within(self.open).within(self.flow.paused());
        for lane in lanes.iter() {
            self.watch.tick(
                env,
                lane,
                self.lanes[lane.index()].packets,
                stuck.contains(lane),
                are_paths,
            );
        }
    }

    /// Returns the peer's lanes that this port pauses for their backlog here, and not because of a pause storm.
    pub(super) fn holding(&self) -> LaneSet {
        self.storm.1.iter().filter(|&lane| !self.storm.0 && self.flow.may_hold_peer(lane)).collect()
    }

    /// Starts or ends a pause storm.
    pub(crate) fn set_storm(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.storm.0, is_on) != is_on {
            self.flow.set_storm(if is_on { self.storm.1 } else { LaneSet::EMPTY });
        }
    }

    pub(crate) fn packets_on(&self, lane: Lane) -> u64 {
        self.lanes[lane.index()].packets
    }

    /// Returns the counts of each priority that has any.
    pub(crate) fn lane_stats(&self) -> Vec<LaneStats> {
        let all = self.lanes.iter().zip(&*self.pauses).map(|(sent, pauses)| LaneStats {
            priority: 0,
            packets: sent.packets,
            bytes: sent.bytes,
            pauses_received: pauses.received,
            pauses_sent: pauses.sent,
        });
        let used = (0..).zip(all).filter(|(_, lane)| *lane != LaneStats::default());
        used.map(|(priority, lane)| LaneStats { priority, ..lane }).collect()
    }

    /// Notes the arrival of `frames`, and drops those that a failed or closed link loses. Call it for all frames that
    /// come over a fabric link. Returns whether the frames may have given flow control any work.
    #[inline(always)]
    pub(super) fn hear(&mut self, env: &mut Env, frames: &mut Batch) -> bool {
        if self.takes_nothing {
            self.lose_all(env, frames);
            return false;
        }
        self.liveness.has_heard = true;
        if self.counts_frames {
            self.count_arrivals(env, frames);
        }
        self.counts_frames
    }

    #[inline(never)]
    fn count_arrivals(&mut self, env: &Env, frames: &Batch) {
        for frame in frames.iter(&env.pool) {
            if let Some(lane) = Header::parse(frame).and_then(|header| header.lane)
                && !own::is_for_next_node(frame)
            {
                self.flow.arrived(env.now, lane, frame);
            }
        }
    }

    #[cold]
    fn lose_all(&mut self, env: &mut Env, frames: &mut Batch) {
        let (is_closed, mut kept) = (self.liveness.condition() == Condition::Up, Queue::default());
        while let Some(frame) = frames.pop(&env.pool) {
            match is_closed && own::is_for_next_node(env.pool.bytes(&frame)) {
                true => kept.push(&mut env.pool, frame),
                false => self.lose(env, frame),
            }
        }
        *frames = kept.into_batch();
    }

    /// Closes the link until its peer, a router, has passed the adjacency check. `own` has this router's name,
    /// fabric and incarnation.
    pub(crate) fn introduce(&mut self, env: &mut Env, common: &Common, own: RouterIdentity) {
        if let Some(peer) = self.peer.0.router() {
            self.adjacency = Some(Box::new(Adjacency::new(common, own, peer)));
            self.doubt(env);
        }
    }

    /// Allows the port to open a link that `introduce` has closed.
    pub(crate) fn invite(&mut self) {
        if let Some(adjacency) = &mut self.adjacency {
            adjacency.is_invited = true;
            self.liveness.send_hello_soon();
        }
    }

    /// Marks the link as suspected until the peer replies.
    pub(crate) fn doubt(&mut self, env: &mut Env) {
        self.change_liveness(env, Liveness::doubt);
    }

    pub(crate) fn mismatch(&self) -> Option<Mismatch> {
        self.adjacency.as_ref()?.mismatch
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.adjacency.as_ref().is_some_and(|peer| !peer.is_open())
    }

    /// Drops a frame because the link has failed.
    #[cold]
    pub(super) fn lose(&mut self, env: &mut Env, frame: Frame) {
        let bytes = env.pool.bytes(&frame);
        let is_packet = Header::parse(bytes).is_some_and(|header| match header.ether_type {
            ethernet::XORFABRIC => {
                header.lane.is_some() && coding::frame_kind(bytes) == FrameKind::Packet
            }
            _ => !own::is_for_next_node(bytes),
        });
        self.lost += u64::from(is_packet);
        env.discard(frame, if is_packet { DropReason::LinkDown } else { DropReason::ControlLoss });
    }

    #[inline(always)]
    pub(crate) fn health(&self) -> Health {
        self.liveness.health()
    }

    /// Sets the link's true condition. If the failure `is_known`, no hello is needed to detect it.
    pub(crate) fn set_condition(&mut self, env: &mut Env, condition: Condition, is_known: bool) {
        match (self.liveness.condition(), condition) {
            (before, after) if before == after => return,
            (_, Condition::Down) => self.link.hold(Time::NEVER),
            (Condition::Down, _) => self.link.hold(env.now),
            _ => {}
        }
        self.change_liveness(env, |liveness| liveness.set_condition(condition, is_known));
    }

    /// Returns whether the port owes a hello, or may send one later.
    pub(crate) fn sends_hellos(&self) -> bool {
        self.tick_at() != Time::NEVER || self.liveness.owes_hello()
    }

    /// Returns when [`Self::tick`] is due.
    #[inline(always)]
    pub(super) fn tick_at(&self) -> Time {
        self.liveness.tick_at()
    }

    /// Ends a hello interval.
    pub(super) fn tick(&mut self, env: &mut Env) {
        let (sent, is_busy) =
            (self.link.packets + self.link.control_frames, self.link.free_at() > env.now);
        // Credit flow control sends its own requests when a lane stays out of credit.
        let is_paused =
            !matches!(self.flow, AnyFlowControl::Credit(_)) && !self.flow.paused().is_empty();
        let now = env.now;
        self.change_liveness(env, |liveness| liveness.tick(now, sent, is_busy, is_paused));
        if self.adjacency.as_mut().is_some_and(|peer| peer.tick()) {
            self.liveness.send_hello_soon();
        }
    }

    fn change_liveness(&mut self, env: &mut Env, change: impl FnOnce(&mut Liveness)) {
        let (before, had_lost_peer) = (self.health(), self.liveness.has_lost_peer());
        change(&mut self.liveness);
        self.liveness.schedule(env.now);
        self.takes_nothing = self.liveness.condition() != Condition::Up || self.is_closed();
        // The peer must know of a pause before it hears that it may send again.
        if had_lost_peer && !self.liveness.has_lost_peer()
            || before != Health::Up && self.health() == Health::Up
        {
            self.flow.restart();
        }
        if self.health() != before {
            env.note_link_change();
            self.hold(self.is_held);
        }
    }

    /// Holds all packets back if `is_held`, and otherwise lets them go again.
    pub(crate) fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
        self.open =
            if is_held || self.health() != Health::Up { LaneSet::EMPTY } else { LaneSet::ALL };
    }

    /// Applies a change to the link's rate, delay, jitter or loss.
    pub(super) fn retune(&mut self, common: &Common, table: &PortTable) {
        self.link.retune(table.link, common.burst(table));
        self.flow.retune(table);
        let loses_control = table.link.loss_control && table.link.loss > 0.0;
        self.liveness.set_link(table.link.base_rtt(common.plain_frame()), loses_control);
    }

    /// Handles a frame without a lane that no other part of the node has claimed.
    pub(super) fn on_control(&mut self, env: &mut Env, frame: Frame) {
        let bytes = env.pool.bytes(&frame);
        if let Some(hello) = own::link_message(bytes).and_then(Hello::parse) {
            self.on_hello(env, hello);
        } else if !self.adjacency.as_mut().is_some_and(|peer| peer.absorbs(bytes))
            && !self.obey(env.now, bytes)
            && Pause::of_frame(bytes).is_none()
        {
            return env.discard(frame, DropReason::Unsupported);
        }
        env.pool.free(frame);
    }

    fn on_hello(&mut self, env: &mut Env, hello: Hello) {
        if let Some(peer) = &mut self.adjacency {
            let (before, is_new) = (peer.mismatch, peer.on_identity(hello.identity));
            if peer.mismatch != before {
                env.note_link_change();
            }
            if is_new {
                self.flow.forget_peer(env.now);
            }
            if is_new || self.is_closed() {
                self.doubt(env);
            }
            if is_new || hello.asks {
                self.liveness.send_hello_soon();
            }
        }
        if !self.is_closed() {
            self.flow.confirm_pauses(env.now, hello.paused);
            self.change_liveness(env, |liveness| liveness.on_hello(hello));
        }
    }

    /// Applies a flow control frame, or a progress report from the peer's watchdog. Returns false for any other frame.
    pub(super) fn obey(&mut self, now: Time, frame: &[u8]) -> bool {
        self.count_pause(frame, |pauses| &mut pauses.received);
        self.obey_uncounted(now, frame)
    }

    pub(super) fn obey_uncounted(&mut self, now: Time, frame: &[u8]) -> bool {
        if let Some(progress) = own::link_message(frame).and_then(Progress::parse) {
            self.watch.on_progress(progress);
            return true;
        }
        self.flow.on_control(now, frame)
    }

    /// Counts a pause of each of these `lanes` as sent.
    pub(super) fn count_pauses_sent(&mut self, lanes: LaneSet) {
        lanes.iter().for_each(|lane| self.pauses[lane.index()].sent += 1);
    }

    fn count_pause(&mut self, frame: &[u8], count: fn(&mut Pauses) -> &mut u64) {
        let Some(pause) = Pause::of_frame(frame).or_else(|| Pause::of_link(frame)) else { return };
        for lane in pause.lanes.iter().map(Lane::index) {
            *count(&mut self.pauses[lane]) += u64::from(pause.quanta[lane] > 0);
        }
    }

    /// Runs the flow control timers, and sends a control frame or a hello if one is due. Returns whether a frame has
    /// started. The link must be free.
    #[inline]
    pub(super) fn send_control(&mut self, env: &mut Env) -> bool {
        (self.flow.deadline() <= env.now || self.owes_message()) && self.send_due_control(env)
    }

    #[inline(never)]
    fn send_due_control(&mut self, env: &mut Env) -> bool {
        let is_due = self.flow.deadline() <= env.now;
        let waiting = self.backlog.within(self.open);
        let mut frame = is_due.then(|| self.flow.poll_control(env, self.mac, waiting)).flatten();
        if let Some(frame) = &frame {
            self.count_pause(env.pool.bytes(frame), |pauses| &mut pauses.sent);
        } else if let Some(progress) = self.watch.owed.take() {
            frame = env.link_message(self.mac, 0, |payload| progress.emit(payload));
        }
        let kind = if frame.is_some() { FrameKind::Control } else { FrameKind::Hello };
        if frame.is_none() && self.liveness.owes_hello() {
            frame = self.adjacency.as_mut().and_then(|peer| peer.trial(env, self.mac));
        }
        if frame.is_none() && self.liveness.owes_hello() {
            let mut hello = self.liveness.take_hello();
            hello.paused = self.flow.pauses();
            hello.identity = self.adjacency.as_mut().map(|peer| peer.identity());
            env.counters.hello_frames += 1;
            frame = env.link_message(self.mac, 0, |payload| hello.emit(payload));
        }
        frame.map(|frame| self.link.send_one(env, frame, kind)).is_some()
    }

    /// Returns how many frames `lane` may start at once, up to `most`.
    #[inline(always)]
    pub(super) fn allowed_frames(&self, lane: Lane, most: usize) -> usize {
        if self.counts_frames { most.min(self.flow.allowed_frames(lane)) } else { most }
    }

    /// Returns the lane that sends next. [`Self::took_turn`] must follow, for a frame from that lane.
    #[inline(always)]
    pub(super) fn next_lane(&mut self) -> Option<Lane> {
        self.scheduler.pick(self.ready())
    }

    /// Lets `lane` send in place of the lane that [`Self::next_lane`] has picked. The picked lane is still charged.
    pub(super) fn pass_turn(&mut self, lane: Lane) {
        self.scheduler.sender = lane;
    }

    #[inline(always)]
    pub(super) fn took_turn(&mut self, now: Time, packets: usize, len: usize) {
        let lane = &mut self.lanes[self.scheduler.sender.index()];
        lane.packets += packets as u64;
        lane.bytes += if packets > 0 { len as u64 } else { 0 };
        self.scheduler.charge(len);
        if self.counts_frames {
            self.flow.sent(now, self.scheduler.sender, len);
        }
    }

    /// Starts a packet of a lossy `lane` that has not waited in that lane's queue. The link must be free.
    #[inline]
    pub(super) fn send_out_of_turn(&mut self, env: &mut Env, lane: Lane, frame: Frame) {
        self.lanes[lane.index()].packets += 1;
        self.lanes[lane.index()].bytes += env.pool.len(&frame) as u64;
        self.link.send_one(env, frame, FrameKind::Packet);
    }

    /// Lets flow control write into the first of the tagged `frames` that are about to start. A mechanism that writes
    /// into frames sends no bursts.
    #[inline(always)]
    pub(super) fn sign_first(&mut self, env: &mut Env, frames: &Queue) {
        if self.counts_frames
            && let Some(frame) = frames.first_mut(&mut env.pool)
        {
            self.flow.sign(env.now, frame);
        }
    }

    /// Addresses a frame to the peer.
    #[inline]
    pub(super) fn address(&self, frame: &mut [u8]) {
        ethernet::emit_addresses(frame, self.peer_mac, self.mac);
    }

    /// Addresses one frame and starts it. The link must be free.
    #[inline]
    pub(super) fn send(&mut self, env: &mut Env, frame: Frame, kind: FrameKind) {
        self.address(env.pool.bytes_mut(&frame));
        self.send_addressed(env, frame, kind);
    }

    /// Starts one frame that has its addresses. The link must be free.
    #[inline(always)]
    pub(super) fn send_addressed(&mut self, env: &mut Env, frame: Frame, kind: FrameKind) {
        if kind != FrameKind::Control {
            if self.counts_frames {
                self.flow.sign(env.now, env.pool.bytes_mut(&frame));
            }
            self.took_turn(env.now, (kind == FrameKind::Packet).into(), env.pool.len(&frame));
        }
        self.link.send_one(env, frame, kind);
    }
}
