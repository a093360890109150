//! Credit-based flow control, with a fixed buffer for each lane or a pool that the lanes share.
//!
//! A receiver tells its sender how many bytes it may have sent in total: those received so far, plus the free room. The
//! sender in turn says how many it has sent, so bytes that the link has lost count as received. A sender that stays out
//! of credit requests more, so a lost grant does not stall it either.
//!
//! Credit cannot be taken back, so a pool is not granted in parts. Each lane is granted all that it could have alone.
//! The sender, which knows what each lane holds, keeps the lanes to their ceilings.

use xorfabric_proto::congestion::Pooling;
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::credit::Credits;
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::wire::own;
use xorfabric_proto::{Lane, LaneSet, Time};

use super::SharedBuffer;
use super::{Charges, Env, FlowControl, Frame};

/// While the peer replies that it has no room, credit requests back off, up to this many times the first wait.
const LONGEST_BACKOFF: u64 = 64;

/// Returns by how much the wrapping count `a` is ahead of `b`.
#[inline]
fn lead(a: u32, b: u32) -> i64 {
    (a.wrapping_sub(b) as i32).into()
}

pub(crate) struct Credit {
    lossless: LaneSet,
    room: i64,
    pooling: Option<Pooling>,
    frame: i64,

    // State for granting credit to the peer.
    /// The most bytes that may be charged to a lane. Only a decoder needs more than `room`.
    most: u64,
    charged: [u64; Lane::COUNT],
    received: [u32; Lane::COUNT],
    granted: [u32; Lane::COUNT],
    /// The lanes that have freed enough room to be worth a grant.
    freed: LaneSet,
    must_speak: bool,
    /// The lanes that get no grants, because of a pause storm.
    storm: LaneSet,

    // State for sending with the peer's credit.
    sent: [u32; Lane::COUNT],
    told: [u32; Lane::COUNT],
    limit: [u32; Lane::COUNT],
    /// The lanes without credit for the longest frame.
    paused: LaneSet,
    /// The time for which any lane has been out of credit, counted up to `counted_until`.
    paused_time: Time,
    lane_paused_time: Box<[Time; Lane::COUNT]>,
    counted_until: Time,
    first_wait: Time,
    /// The least time between credit requests, so that they do not fill the ring of a peer that has stalled.
    least_wait: Time,
    backoff: u64,
    ask_at: Time,
    has_asked: bool,
}

impl Credit {
    pub(super) fn new(common: &Common, port: &PortTable) -> Self {
        let (room, frame) = (port.buffers.xoff.get() as i64, common.usual_frame() as i64);
        let mut credit = Self {
            lossless: common.lossless,
            room,
            frame,
            pooling: port.buffers.pooling,
            storm: LaneSet::EMPTY,
            most: 0,
            charged: [0; Lane::COUNT],
            received: [0; Lane::COUNT],
            granted: [room as u32; Lane::COUNT],
            freed: LaneSet::EMPTY,
            must_speak: false,
            sent: [0; Lane::COUNT],
            told: [0; Lane::COUNT],
            limit: [room as u32; Lane::COUNT],
            paused: LaneSet::EMPTY,
            paused_time: Time::ZERO,
            lane_paused_time: Box::default(),
            counted_until: Time::ZERO,
            first_wait: Time::ZERO,
            least_wait: common
                .hellos
                .filter(|_| common.is_multi_process())
                .map_or(Time::ZERO, |h| h.interval / 4),
            backoff: 1,
            ask_at: Time::NEVER,
            has_asked: false,
        };
        credit.retune(port);
        credit
    }

    #[inline]
    fn grantable(&self, lane: usize) -> u32 {
        let free = self.received[lane].wrapping_add((self.room - self.charged[lane] as i64) as u32);
        if self.storm.contains(Lane::new(lane)) { self.granted[lane] } else { free }
    }

    #[inline]
    fn ceiling(&self, lane: Lane, held: impl Fn(Lane) -> u64) -> u64 {
        self.pooling.map_or(self.room as u64, |pooling| pooling.ceiling(lane, held))
    }

    /// Returns the lanes whose credit depends on what `lane` holds.
    #[inline]
    fn affected(&self, lane: Lane) -> LaneSet {
        self.pooling
            .map_or_else(|| [lane].into_iter().collect(), |pooling| pooling.lanes)
            .within(self.lossless)
    }

    /// Returns the bytes that the peer believes `lane` to hold here, once all that it has sent has arrived.
    #[inline]
    fn ungranted(&self, lane: Lane) -> u64 {
        (self.room - lead(self.granted[lane.index()], self.received[lane.index()])).max(0) as u64
    }

    #[inline]
    fn update_freed(&mut self, changed: Lane) {
        for lane in self.affected(changed).iter() {
            let gain = lead(self.grantable(lane.index()), self.granted[lane.index()]);
            let part = || {
                Common::credit_part(
                    self.ceiling(lane, |other| self.ungranted(other)),
                    self.frame as usize,
                )
            };
            self.freed.set(lane, gain > 0 && gain as u64 >= part());
        }
    }

    #[inline]
    fn available(&self, lane: Lane) -> i64 {
        let denied = self.room - self.ceiling(lane, |other| self.held_by_peer(other)) as i64;
        lead(self.limit[lane.index()], self.sent[lane.index()]) - denied
    }

    /// Returns the subset of `lanes` that has no credit for the longest frame.
    #[inline]
    fn lacking(&self, lanes: LaneSet) -> LaneSet {
        lanes.iter().filter(|&lane| self.available(lane) < self.frame).collect()
    }

    fn set_out_of_credit(&mut self, now: Time, paused: LaneSet) {
        for lane in self.paused.iter() {
            self.lane_paused_time[lane.index()] += now - self.counted_until;
        }
        (self.paused_time, self.counted_until) = (self.paused_time(now), now);
        let has_progress = !self.paused.without(paused).is_empty();
        if has_progress || self.paused.is_empty() {
            self.backoff = 1;
            self.ask_at = if paused.is_empty() { Time::NEVER } else { now + self.first_wait };
        }
        self.paused = paused;
    }
}

impl FlowControl for Credit {
    #[inline]
    fn admit(&mut self, lane: Lane, bytes: u64, buffer: &mut SharedBuffer) -> bool {
        let fits = bytes <= self.quiet_room(lane, buffer);
        if fits {
            self.charged[lane.index()] += bytes;
            self.update_freed(lane);
        }
        fits
    }

    #[inline]
    fn quiet_room(&self, lane: Lane, _: &SharedBuffer) -> u64 {
        if self.lossless.contains(lane) { self.most - self.charged[lane.index()] } else { u64::MAX }
    }

    #[inline]
    fn release(&mut self, lane: Lane, bytes: u64, _: &mut SharedBuffer) {
        self.charged[lane.index()] -= bytes;
        self.update_freed(lane);
    }

    fn charged(&self, lane: Lane) -> u64 {
        self.charged[lane.index()]
    }

    fn holds_peer(&self, lane: Lane, charges: &Charges) -> bool {
        let held = |lane: Lane| self.ungranted(lane).min(charges[lane.index()]);
        held(lane) + self.frame as u64 > self.ceiling(lane, held)
    }

    /// Assumes the worst case, in which other lanes' bytes in flight leave `lane` no more than its reserve.
    fn may_hold_peer(&self, lane: Lane) -> bool {
        self.lossless.contains(lane)
            && self.ungranted(lane) + self.frame as u64 > self.ceiling(lane, |_| u32::MAX.into())
    }

    #[inline]
    fn paused(&self) -> LaneSet {
        self.paused
    }

    fn paused_time(&self, now: Time) -> Time {
        self.paused_time + (now - self.counted_until) * u64::from(!self.paused.is_empty())
    }

    fn lane_paused_time(&self, now: Time, lane: Lane) -> Time {
        self.lane_paused_time[lane.index()]
            + (now - self.counted_until) * u64::from(self.paused.contains(lane))
    }

    fn counts_frames(&self) -> bool {
        true
    }

    #[inline]
    fn arrived(&mut self, _: Time, lane: Lane, frame: &[u8]) {
        self.received[lane.index()] = self.received[lane.index()].wrapping_add(frame.len() as u32);
        self.update_freed(lane);
    }

    #[inline]
    fn sent(&mut self, now: Time, lane: Lane, len: usize) {
        if self.lossless.contains(lane) {
            let sent = &mut self.sent[lane.index()];
            *sent = sent.wrapping_add(len as u32);
            let untold = sent.wrapping_sub(self.told[lane.index()]);
            // Report the sent count, so that credit for lost frames returns before the lane runs out.
            self.must_speak |= i64::from(untold) >= self.room;
            let paused = self.paused.with(self.lacking(self.affected(lane)));
            if paused != self.paused {
                self.set_out_of_credit(now, paused);
            }
        }
    }

    #[inline]
    fn allowed_frames(&self, lane: Lane) -> usize {
        let frames = (self.available(lane) / self.frame) as usize;
        if self.lossless.contains(lane) { frames } else { usize::MAX }
    }

    #[inline]
    fn held_by_peer(&self, lane: Lane) -> u64 {
        (self.room - lead(self.limit[lane.index()], self.sent[lane.index()])).max(0) as u64
    }

    fn on_control(&mut self, now: Time, frame: &[u8]) -> bool {
        let Some(credits) = own::link_message(frame).and_then(Credits::parse) else { return false };
        for lane in credits.lanes.within(self.lossless).iter() {
            self.limit[lane.index()] = credits.limit[lane.index()];
            self.received[lane.index()] = credits.sent[lane.index()];
            self.update_freed(lane);
        }
        self.must_speak |= credits.asks;
        let paused = self.lacking(self.lossless);
        if std::mem::take(&mut self.has_asked) && paused == self.paused && !self.paused.is_empty() {
            self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
            self.ask_at = now + self.first_wait * self.backoff;
        }
        self.set_out_of_credit(now, paused);
        true
    }

    #[inline]
    fn deadline(&self) -> Time {
        if self.must_speak || !self.freed.is_empty() { Time::ZERO } else { self.ask_at }
    }

    fn poll_control(&mut self, env: &mut Env, source: Mac, _: LaneSet) -> Option<Frame> {
        let asks = self.ask_at <= env.now;
        if asks {
            (self.ask_at, self.has_asked) = (env.now + self.first_wait, true);
        }
        (self.granted, self.told) = (std::array::from_fn(|lane| self.grantable(lane)), self.sent);
        (self.freed, self.must_speak) = (LaneSet::EMPTY, false);
        let credits = Credits { asks, lanes: self.lossless, limit: self.granted, sent: self.sent };
        env.counters.credit_frames += 1;
        env.link_message(source, credits.payload_len(), |payload| credits.emit(payload))
    }

    fn restart(&mut self) {
        self.must_speak = true;
    }

    /// Resets the counts, so neither end has credit until the other grants it. Bytes still held here are not granted.
    fn forget_peer(&mut self, now: Time) {
        [self.received, self.granted, self.sent, self.told, self.limit] = Default::default();
        self.set_out_of_credit(now, self.lossless);
    }

    fn set_storm(&mut self, lanes: LaneSet) {
        (self.storm, self.freed, self.must_speak) = (lanes, LaneSet::EMPTY, true);
    }

    fn retune(&mut self, port: &PortTable) {
        let (link, frame) = (&port.link, self.frame as usize);
        self.most = self.most.max(self.room as u64 + port.headroom.get());
        let wait = link.base_rtt(frame) + link.slower().nominal_rate().time_for(self.room as u64);
        self.first_wait = wait.max(self.least_wait);
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::Bytes;
    use xorfabric_proto::congestion::Buffers;

    use super::*;

    const LANE: Lane = Lane::new(2);

    /// Returns a receiver and its sender, with room for six frames of 1000 bytes. Their counts soon wrap.
    fn pair() -> [Credit; 2] {
        let (xoff, lossless) = (Bytes::new(6000), [LANE].into_iter().collect());
        let common = Common { lossless, fabric_mtu: 982, ..Default::default() };
        let port =
            PortTable { buffers: Buffers { xoff, ..Default::default() }, ..Default::default() };
        [(); 2].map(|()| {
            let (start, end) = ([u32::MAX - 2999; Lane::COUNT], [3000; Lane::COUNT]);
            let fresh = Credit::new(&common, &port);
            Credit { sent: start, told: start, received: start, granted: end, limit: end, ..fresh }
        })
    }

    /// Has `from` send its next credit frame when that is due. The frame reaches `to`, or is lost if `to` is `None`.
    fn exchange(from: &mut Credit, to: Option<&mut Credit>) {
        let mut env = Env::for_tests();
        env.now = from.deadline();
        assert_ne!(env.now, Time::NEVER);
        let frame = from.poll_control(&mut env, [2; 6], LaneSet::EMPTY).unwrap();
        assert!(to.is_none_or(|to| to.on_control(env.now, env.pool.bytes(&frame))));
    }

    #[test]
    fn a_sender_gets_just_the_room_that_is_freed() {
        let [mut receiver, mut sender] = pair();
        for left in (1..=6).rev() {
            assert_eq!((sender.allowed_frames(LANE), sender.paused()), (left, LaneSet::EMPTY));
            sender.sent(Time::ZERO, LANE, 1000);
            receiver.arrived(Time::ZERO, LANE, &[0; 1000]);
            assert!(receiver.admit(LANE, 1000, &mut SharedBuffer::new(None)));
        }
        assert!(sender.paused().contains(LANE) && receiver.holds_peer(LANE, &[6000; Lane::COUNT]));
        assert!(
            !receiver.admit(LANE, 1, &mut SharedBuffer::new(None))
                && receiver.deadline() == Time::NEVER
        );
        receiver.release(LANE, 2000, &mut SharedBuffer::new(None));
        exchange(&mut receiver, Some(&mut sender));
        assert_eq!((sender.allowed_frames(LANE), sender.held_by_peer(LANE)), (2, 4000));
        exchange(&mut sender, Some(&mut receiver));
        assert_eq!((sender.deadline(), receiver.deadline()), (Time::NEVER, Time::NEVER));
    }

    #[test]
    fn neither_lost_frames_nor_lost_credits_leak() {
        let [mut receiver, mut sender] = pair();
        sender.sent(Time::ZERO, LANE, 6000);
        receiver.arrived(Time::ZERO, LANE, &[0; 1000]);
        exchange(&mut receiver, None);
        exchange(&mut sender, None);
        exchange(&mut sender, Some(&mut receiver));
        exchange(&mut receiver, Some(&mut sender));
        assert_eq!(sender.allowed_frames(LANE), 6);
    }
}
