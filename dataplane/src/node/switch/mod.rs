//! What every router has between choosing a packet's port and sending it: the charge to its
//! ingress, one FIFO for each egress port and lane, the INT stamp and the ECN mark.
//!
//! A frame has its next Ethernet header before it is queued, while its bytes are in the cache.

mod arbitration;
mod due;
mod overflow;
mod policy;
mod sending;
mod trim;
mod watch;

use self::due::DuePorts;
use crate::memory::prefetch;
use xorfabric_proto::congestion::DynamicThreshold;
use xorfabric_proto::random::Rng;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Common, Int, PortTable};

use xorfabric_proto::wire::original::Encapsulation;
use xorfabric_proto::{Bytes, Lane, LanePlan, LaneSet, PortId, Time};

use self::overflow::Contest;
use self::policy::Red;
pub use self::policy::{PortInfo, QueuePolicy, QueueState, QueuedPacket, Verdict};
use self::trim::Headers;
use super::flow_control::{FlowControl, SharedBuffer};

use self::watch::Watchdog;
use super::scheduler::Scheduler;
use super::{EgressState, Env, Event, Port};
use crate::counters::DropReason;
use crate::pool::{Frame, Metadata, Pool, Queue, Sublist, View};

/// The most packets that may wait in one router without being charged to a link, beside those of its trees.
const MOST_UNCHARGED: usize = 256;

pub(crate) struct Switch {
    pub(super) node_id: u32,
    lossless: LaneSet,
    lossy: LaneSet,
    pub(crate) buffer: SharedBuffer,
    /// The lossy lanes that draw on `buffer`. Flow control accounts for the lossless lanes that do.
    pooled_lossy: LaneSet,
    uncharged: usize,
    most_uncharged: usize,
    /// Whether any lossy lane has ever been full.
    has_overflowed: bool,
    /// The settings of INT. They are not used if no packet carries any.
    int: Int,
    has_repair: bool,
    has_trimming: bool,
    /// Whether the ports have a user's queue policy.
    pub(super) has_policies: bool,
    is_oldest_first: bool,
    lanes: LanePlan,
    encapsulation: Encapsulation,
    /// The user's watchdog, and that of the lanes of parity's paths. `watchdog_at` is when the next tick of either ends.
    watchdogs: Vec<Watchdog>,
    watchdog_at: Time,
    /// Scratch space for the watchdog: the ticks for which each ingress port and lane's backlog has been stalled.
    stillness: Vec<[Option<u8>; Lane::COUNT]>,

    // Each of these vectors has one entry for every port.
    pub(super) ports: Vec<Port>,
    egress: Vec<Egress>,
    /// For each port, a time no later than when it next has work, and no earlier than when its link is free.
    due: DuePorts,
}

/// The queues and queueing settings of one egress port.
struct Egress {
    queues: [Queue; Lane::COUNT],
    headers: Headers,
    /// When the router has something of its own to send.
    own_work: Time,
    /// The length in bytes beyond which INT may not grow a packet.
    int_limit: usize,
    /// The bytes that may wait on lossy lanes, unless they draw on the router's buffer by `dynamic`.
    buffer: u64,
    dynamic: Option<DynamicThreshold>,
    marking: Option<Red>,
    policy: Option<Box<dyn QueuePolicy>>,
    contest: Contest,
    /// The random source that draws the winner of `contest`.
    rng: Rng,
}

/// The path of a packet through a switch: its ingress port and lane, and then its egress port and lane.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Turn(u64);

impl Turn {
    const NONE: Self = Self(u64::MAX);

    #[inline(always)]
    fn new(from: (PortId, Lane), to: (PortId, Lane)) -> Self {
        let end = |(port, lane): (PortId, Lane)| (port.index() << 8 | lane.index()) as u64;
        Self(end(from) << 32 | end(to))
    }

    #[inline(always)]
    fn ends(self) -> [(PortId, Lane); 2] {
        let end = |bits: u32| (PortId::new(bits as usize >> 8), Lane::new(bits as usize));
        [end((self.0 >> 32) as u32), end(self.0 as u32)]
    }
}

/// Consecutive packets of one batch that take the same `Turn`. As long as each would change only byte counts, they are
/// charged and queued together, with the same outcome as one by one.
pub(super) struct Run {
    turn: Turn,
    frames: Sublist,
    /// The most bytes that the run may grow to.
    room: u64,
}

impl Run {
    pub(super) const NONE: Self = Self { turn: Turn::NONE, frames: Sublist::EMPTY, room: 0 };

    /// Adds the batch's next frame, which goes `to` this port and lane, to the run. Returns it if it cannot join.
    #[inline(always)]
    pub(super) fn join(
        &mut self,
        view: &mut View,
        to: (PortId, Lane),
        frame: Frame,
    ) -> Result<(), Frame> {
        let (len, metadata) = (view.len(), view.metadata());
        let turn = Turn::new((metadata.port, metadata.lane), to);
        if turn != self.turn || self.frames.bytes() + len as u64 > self.room {
            return Err(frame);
        }
        metadata.charge = len as u16;
        self.frames.extend(frame, len);
        Ok(())
    }
}

impl Switch {
    /// Creates a switch. Each port comes with its table, and the longest packet that it can send, INT included.
    /// The ports share a `buffer`, unless each has its own.
    pub(super) fn new<'a>(
        common: &Common,
        node_id: u32,
        buffer: Option<Bytes>,
        ports: impl Iterator<Item = (Port, &'a PortTable, usize)>,
    ) -> Self {
        let with_egress = |(index, (port, table, int_limit)): (u64, (Port, &PortTable, usize))| {
            // Each port has its own random streams, so that what happens at one changes nothing at another.
            let rng = |purpose| Rng::new(common.seed, purpose, u64::from(node_id) << 16 | index);
            let egress = Egress {
                queues: Default::default(),
                headers: Headers::new(table.header_buffer.get(), common.usual_frame()),
                own_work: Time::NEVER,
                int_limit,
                buffer: table.buffers.buffer.get(),
                dynamic: table.buffers.dynamic.map(|mut dynamic| {
                    // An empty queue always has room for a frame.
                    dynamic.reserve = dynamic.reserve.max(Bytes::new(common.plain_frame() as u64));
                    dynamic
                }),
                marking: table.marking.map(|settings| Red { settings, rng: rng("marking") }),
                policy: None,
                contest: Contest::default(),
                rng: rng("overflow"),
            };
            (port, egress)
        };
        let (ports, egress): (Vec<_>, _) = (0..).zip(ports).map(with_egress).unzip();
        let lossy = common.lanes.data().without(common.lossless);
        Self {
            node_id,
            lossless: common.lossless,
            lossy,
            buffer: SharedBuffer::new(buffer),
            pooled_lossy: if buffer.is_some() { lossy } else { LaneSet::EMPTY },
            uncharged: 0,
            most_uncharged: MOST_UNCHARGED,
            has_overflowed: false,
            int: common.int.unwrap_or_default(),
            has_repair: common.repair.is_some(),
            has_trimming: common.flow_control == FlowControlKind::Trim,
            has_policies: false,
            is_oldest_first: common.steering.is_oldest_first,
            lanes: common.lanes.clone(),
            encapsulation: Encapsulation::of(common),
            watchdogs: Watchdog::all(common),
            watchdog_at: Time::NEVER,
            stillness: Vec::new(),
            due: DuePorts::new(ports.len()),
            ports,
            egress,
        }
    }

    /// Gives each port its queue policy, before any traffic.
    pub(crate) fn set_policies(&mut self, common: &Common, policies: Vec<Box<dyn QueuePolicy>>) {
        self.has_policies = true;
        for ((port, egress), policy) in self.ports.iter_mut().zip(&mut self.egress).zip(policies) {
            let priority = policy.priority().unwrap_or_else(|| common.priority.clone());
            port.scheduler = Scheduler::new(common, &priority, |class| policy.weight(class));
            egress.policy = Some(policy);
        }
    }

    /// Takes over the thresholds of a `port` whose link has changed.
    pub(super) fn retune(&mut self, port: PortId, table: &PortTable) {
        let egress = &mut self.egress[port.index()];
        if let Some((red, settings)) = egress.marking.as_mut().zip(table.marking) {
            red.settings = settings;
        }
        if self.has_trimming {
            egress.buffer = table.buffers.buffer.get();
        }
    }

    /// Sets the MTU of `port`, and the length beyond which INT may not grow a packet there.
    pub(super) fn set_mtu(&mut self, port: PortId, mtu: usize, int_limit: usize) {
        self.ports[port.index()].link.set_mtu(mtu);
        self.egress[port.index()].int_limit = int_limit;
    }

    /// Returns the queue of one egress port and lane.
    #[inline]
    pub(crate) fn queue(&self, port: PortId, lane: Lane) -> &Queue {
        &self.egress[port.index()].queues[lane.index()]
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.due.first().0.min(self.watchdog_at)
    }

    /// Returns a port that has work now, and whose link is free.
    #[inline(always)]
    pub(super) fn next_due(&self, now: Time) -> Option<PortId> {
        let (time, port) = self.due.first();
        (time <= now).then_some(port)
    }

    /// Starts to fetch the state of all ports.
    pub(super) fn prefetch(&self, pool: &Pool) {
        prefetch(&self.ports[..]);
        prefetch(&self.egress[..]);
        for (port, egress) in self.ports.iter().zip(&self.egress) {
            port.depth.prefetch();
            port.ready().iter().for_each(|lane| egress.queues[lane.index()].prefetch_slot(pool));
        }
    }

    /// Charges a frame to the ingress port and lane in its metadata, and returns it. Drops it if there is no room.
    #[inline(always)]
    pub(super) fn charge(&mut self, env: &mut Env, frame: Frame) -> Option<Frame> {
        let charge = env.pool.len(&frame) as u16;
        let metadata = env.pool.metadata_mut(&frame);
        let port = metadata.port;
        if !self.admit((port, metadata.lane), charge.into()) {
            env.discard(frame, DropReason::BufferFull);
            self.reschedule(port);
            return None;
        }
        metadata.charge = charge;
        self.on_flow_control(port);
        Some(frame)
    }

    #[inline(always)]
    fn admit(&mut self, (port, lane): (PortId, Lane), bytes: u64) -> bool {
        if self.pooled_lossy.contains(lane) {
            self.buffer.change(0, bytes);
        }
        self.ports[port.index()].flow.admit(lane, bytes, &mut self.buffer)
    }

    /// Undoes [`Self::charge`], if the frame was charged.
    #[inline]
    pub(super) fn release(&mut self, metadata: &mut Metadata) {
        let charge = std::mem::take(&mut metadata.charge);
        self.release_bytes((metadata.port, metadata.lane), charge.into());
    }

    #[inline(always)]
    fn release_bytes(&mut self, (port, lane): (PortId, Lane), bytes: u64) {
        if bytes > 0 {
            if self.pooled_lossy.contains(lane) {
                self.buffer.change(bytes, 0);
            }
            self.ports[port.index()].flow.release(lane, bytes, &mut self.buffer);
            self.on_flow_control(port);
        }
    }

    /// Drops a frame that may have been charged.
    #[cold]
    pub(super) fn discard(&mut self, env: &mut Env, frame: Frame, reason: DropReason) {
        self.release(env.pool.metadata_mut(&frame));
        env.discard(frame, reason);
    }

    /// Returns the bytes that may now wait on the lossy lanes of `port` together.
    #[inline(always)]
    fn lossy_limit(&self, port: PortId) -> u64 {
        let egress = &self.egress[port.index()];
        egress.dynamic.map_or(egress.buffer, |dynamic| dynamic.xoff(self.buffer.free()))
    }

    #[inline(always)]
    fn lossy_bytes(&self, port: PortId) -> u64 {
        self.lossy.iter().map(|lane| self.queue(port, lane).bytes()).sum()
    }

    /// Returns whether `len` more bytes may wait on a lane.
    #[inline(always)]
    pub(super) fn has_room(&self, port: PortId, lane: Lane, len: usize) -> bool {
        let fits = |bytes: u64| bytes + len as u64 <= self.lossy_limit(port);
        self.lossless.contains(lane)
            || fits(self.ports[port.index()].depth.level())
            || fits(self.lossy_bytes(port))
    }

    #[inline(always)]
    pub(super) fn enqueue(&mut self, env: &mut Env, port: PortId, lane: Lane, frame: Frame) {
        self.ports[port.index()].queued(env, lane, env.pool.len(&frame));
        let (queue, now) = (&mut self.egress[port.index()].queues[lane.index()], env.now);
        env.note(&frame, |frame| {
            Event::queued(now, frame, (&self.ports[port.index()], lane), queue.bytes())
        });
        let is_first = queue.is_empty();
        if self.is_oldest_first {
            arbitration::insert(
                env.now,
                self.encapsulation,
                queue,
                &mut env.pool,
                &mut env.origins,
                frame,
            );
        } else if env.pool.metadata(&frame).is_feedback {
            queue.push_feedback(&mut env.pool, frame);
        } else {
            queue.push(&mut env.pool, frame);
        }
        if is_first {
            self.update_due(port);
        }
    }

    /// Finishes `run`, accepts the packet that could not join it, and returns the next run.
    #[inline(always)]
    pub(super) fn accept(
        &mut self,
        env: &mut Env,
        run: Run,
        to: (PortId, Lane),
        frame: Frame,
    ) -> Run {
        let Metadata { port, lane, .. } = env.pool.metadata(&frame);
        let (turn, before) = (Turn::new((port, lane), to), run.turn);
        self.finish(env, run);
        self.accept_one(env, to, frame);
        // Working out the room pays only where packets do follow each other.
        let may_join =
            turn == before && !(self.is_oldest_first || self.has_policies || self.has_trimming);
        Run { turn, room: if may_join { self.quiet_room(turn) } else { 0 }, ..Run::NONE }
    }

    /// Charges a packet and queues it, or drops it.
    pub(super) fn accept_one(
        &mut self,
        env: &mut Env,
        (port, mut lane): (PortId, Lane),
        mut frame: Frame,
    ) {
        if self.has_policies {
            let Some(kept) = self.apply_policy(env, port, lane, frame) else { return };
            (lane, frame) = kept;
        }
        if !self.lossless.contains(lane) {
            self.accept_lossy(env, port, lane, frame);
        } else if let Some(frame) = self.charge(env, frame) {
            self.enqueue(env, port, lane, frame);
        }
    }

    fn quiet_room(&self, turn: Turn) -> u64 {
        let [from, to] = turn.ends();
        let waiting = self.ports[to.0.index()].depth.level();
        let at_egress = if self.lossless.contains(to.1) {
            u64::MAX
        } else {
            // Beyond half of the buffer, each packet needs a look of its own.
            let gap = (self.lossy_limit(to.0) / 2).saturating_sub(waiting);
            self.egress[to.0.index()].dynamic.map_or(gap, |dynamic| dynamic.room(gap))
        };
        at_egress.min(self.ports[from.0.index()].flow.quiet_room(from.1, &self.buffer))
    }

    /// Queues the packets of a run. Call it before anything else is done with the switch.
    #[inline(always)]
    pub(super) fn finish(&mut self, env: &mut Env, run: Run) {
        if run.frames.bytes() > 0 {
            let frames = run.frames.into_queue(&mut env.pool);
            self.accept_all(env, run.turn, frames);
        }
    }

    fn accept_all(&mut self, env: &mut Env, turn: Turn, frames: Queue) {
        let [from, (port, lane)] = turn.ends();
        let is_admitted = self.admit(from, frames.bytes());
        debug_assert!(is_admitted);
        self.ports[port.index()].queued(env, lane, frames.bytes() as usize);
        let (queue, now) = (&mut self.egress[port.index()].queues[lane.index()], env.now);
        env.note_all(&frames, |frame| {
            Event::queued(now, frame, (&self.ports[port.index()], lane), queue.bytes())
        });
        queue.append(&mut env.pool, frames);
        self.note_lossy(port, lane);
        self.reschedule(port);
    }

    /// Makes room for so many uncharged `packets` more than usual. Packets of earlier trees still need theirs.
    pub(super) fn reserve_uncharged(&mut self, packets: usize) {
        self.most_uncharged = self.most_uncharged.max(MOST_UNCHARGED + packets);
    }

    /// Returns whether at least half of the room for uncharged packets is taken.
    pub(super) fn is_uncharged_room_half_full(&self) -> bool {
        2 * self.uncharged >= self.most_uncharged
    }

    /// Queues a packet without charging it, so it pauses no link. Drops it if too many such are queued already.
    pub(super) fn enqueue_uncharged(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
        frame: Frame,
    ) {
        if self.uncharged >= self.most_uncharged {
            return env.discard(frame, DropReason::BufferFull);
        }
        self.uncharged += 1;
        self.enqueue(env, port, lane, frame);
    }

    /// Removes and returns all packets of a queue. Each must be queued again, or [forgotten](Self::forget).
    pub(super) fn take_queue(&mut self, env: &mut Env, (port, lane): (PortId, Lane)) -> Queue {
        let queue = std::mem::take(&mut self.egress[port.index()].queues[lane.index()]);
        self.ports[port.index()].dequeued(env, lane, queue.bytes() as usize, true);
        let now = env.now;
        env.note_all(&queue, |_| {
            Event::Withdrawn(EgressState::of(now, &self.ports[port.index()], lane))
        });
        queue
    }

    /// Frees the room of a packet that was queued, and now goes no further.
    pub(super) fn forget(&mut self, metadata: &mut Metadata) {
        self.uncharged -= usize::from(metadata.charge == 0);
        self.release(metadata);
    }

    /// Releases the charge of a packet that stays queued, unless too many are uncharged. Returns whether it did.
    pub(super) fn try_to_loosen(&mut self, metadata: &mut Metadata) -> bool {
        let may = metadata.charge == 0 || self.uncharged < self.most_uncharged;
        if may {
            self.release_charge(metadata);
        }
        may
    }

    /// Releases the charges of all packets of a queue, however many. The packets stay queued.
    pub(super) fn loosen_all(&mut self, env: &mut Env, port: PortId, lane: Lane) {
        let mut waiting = self.take_queue(env, (port, lane));
        while let Some(frame) = waiting.pop(&env.pool) {
            self.release_charge(env.pool.metadata_mut(&frame));
            self.enqueue(env, port, lane, frame);
        }
    }

    fn release_charge(&mut self, metadata: &mut Metadata) {
        self.uncharged += usize::from(metadata.charge > 0);
        self.release(metadata);
    }

    /// Sets when the router next has something of its own to send by `port`.
    #[inline(always)]
    pub(super) fn set_own_work(&mut self, port: PortId, at: Time) {
        self.egress[port.index()].own_work = at;
        self.update_due(port);
    }

    /// Recomputes when `port` is due. Call it after anything is done to the port directly.
    #[inline(never)]
    pub(super) fn reschedule(&mut self, port: PortId) {
        self.update_due(port);
    }

    #[inline(always)]
    fn update_due(&mut self, port: PortId) {
        let Egress { own_work, headers, .. } = &self.egress[port.index()];
        let has_header = self.has_trimming && !headers.is_empty() && self.takes_headers(port);
        let own_work = if has_header { Time::ZERO } else { *own_work };
        self.due.set(port, self.ports[port.index()].deadline(own_work));
    }

    /// Like [`Self::reschedule`], where only flow control can have found new work.
    #[inline(always)]
    fn on_flow_control(&mut self, port: PortId) {
        if self.ports[port.index()].flow.deadline() < self.due.of(port) {
            self.reschedule(port);
        }
    }
}
