//! Priority flow control (IEEE 802.1Qbb), with fixed or dynamic thresholds for each ingress port and lane.

use xorfabric_proto::congestion::{DynamicThreshold, Pooling};
use xorfabric_proto::settings::PauseEncoding;
use xorfabric_proto::table::{Common, Link, PortTable};
use xorfabric_proto::wire::ethernet::{self, Mac};
use xorfabric_proto::wire::pfc::Pause;
use xorfabric_proto::{Lane, LaneSet, Time};

use super::{Charges, Env, FlowControl, Frame, SharedBuffer};

/// What only a pause needs is boxed, so that a port takes fewer cache lines.
pub(crate) struct Pfc {
    lossless: LaneSet,
    /// The link whose rate converts the peer's pause quanta into time.
    link: Box<Link>,
    /// The earliest of all timers, kept here so that asking is one load.
    deadline: Time,

    // State for pausing the peer.
    xoff: u64,
    xon: u64,
    pooling: Option<Pooling>,
    dynamic: Option<DynamicThreshold>,
    /// Under a dynamic threshold, the XON of each full lane when that last changed.
    last_xon: Box<Charges>,
    headroom: u64,
    encoding: PauseEncoding,
    charged: Charges,
    full: LaneSet,
    /// For each lane in `full`, the charge in bytes at which its headroom starts.
    filled_at: Charges,
    storm: LaneSet,
    /// The lanes that the peer was last told to pause, from `full` and `storm`.
    announced: LaneSet,
    refresh_every: Time,
    refresh_at: Time,

    // State for obeying the peer's pauses.
    paused: LaneSet,
    paused_until: Box<[Time; Lane::COUNT]>,
    /// The time that any lane has been paused, counted up to `counted_until`.
    paused_time: Time,
    lane_paused_time: Box<[Time; Lane::COUNT]>,
    counted_until: Time,
}

impl Pfc {
    pub(super) fn new(common: &Common, port: &PortTable) -> Self {
        let mut pfc = Self {
            lossless: common.lossless,
            link: Box::default(),
            deadline: Time::NEVER,
            xoff: port.buffers.xoff.get(),
            xon: port.buffers.xon.get(),
            pooling: port.buffers.pooling,
            dynamic: port.buffers.dynamic,
            last_xon: Box::default(),
            headroom: 0,
            encoding: common.pause_encoding,
            filled_at: [0; Lane::COUNT],
            storm: LaneSet::EMPTY,
            charged: [0; Lane::COUNT],
            full: LaneSet::EMPTY,
            announced: LaneSet::EMPTY,
            refresh_every: Time::NEVER,
            refresh_at: Time::NEVER,
            paused: LaneSet::EMPTY,
            paused_until: Box::default(),
            paused_time: Time::ZERO,
            lane_paused_time: Box::default(),
            counted_until: Time::ZERO,
        };
        pfc.retune(port);
        pfc
    }

    #[inline]
    fn xoff(&self, lane: Lane, charges: &Charges) -> u64 {
        self.pooling
            .map_or(self.xoff, |pooling| pooling.ceiling(lane, |other| charges[other.index()]))
    }

    fn xon(&self, lane: Lane, charges: &Charges) -> u64 {
        match self.dynamic {
            Some(_) => self.last_xon[lane.index()],
            None => self.pooling.map_or(self.xon, |_| self.xoff(lane, charges) / 2),
        }
    }

    /// Returns the bytes that `lane` has in the router's buffer: those above its reserve, and not in its headroom.
    #[inline(always)]
    fn in_pool(&self, lane: Lane, dynamic: &DynamicThreshold) -> u64 {
        let bytes = if self.full.contains(lane) { &self.filled_at } else { &self.charged };
        bytes[lane.index()].saturating_sub(dynamic.reserve.get())
    }

    /// Does what [`FlowControl::admit`] does, for a lossless lane that draws on the router's `buffer`.
    #[inline(always)]
    fn admit_shared(
        &mut self,
        lane: Lane,
        bytes: u64,
        dynamic: DynamicThreshold,
        buffer: &mut SharedBuffer,
    ) -> bool {
        let (before, held) = (self.in_pool(lane, &dynamic), self.charged[lane.index()]);
        let xoff = dynamic.xoff(buffer.free()).min(held.max(dynamic.reserve.get()) + buffer.free());
        if held + bytes > xoff || self.full.contains(lane) {
            // The frame that crosses the threshold is the first in the headroom.
            if !self.admit_beyond(lane, held + bytes, held) {
                return false;
            }
            self.last_xon[lane.index()] = dynamic.xon(xoff).min(self.filled_at[lane.index()]);
        }
        self.charged[lane.index()] += bytes;
        buffer.change(before, self.in_pool(lane, &dynamic));
        buffer.note_lane(held + bytes, xoff);
        true
    }

    /// Undoes [`Self::admit_shared`]. The headroom empties first, and the lane resumes only once it is empty.
    #[inline(always)]
    fn release_shared(
        &mut self,
        lane: Lane,
        bytes: u64,
        dynamic: DynamicThreshold,
        buffer: &mut SharedBuffer,
    ) {
        let before = self.in_pool(lane, &dynamic);
        self.charged[lane.index()] -= bytes;
        let (held, filled_at) = (self.charged[lane.index()], &mut self.filled_at[lane.index()]);
        *filled_at = held.min(*filled_at);
        buffer.change(before, self.in_pool(lane, &dynamic));
        if self.full.contains(lane) {
            let xon = dynamic.xon(dynamic.xoff(buffer.free())).min(self.filled_at[lane.index()]);
            self.last_xon[lane.index()] = xon;
            if held <= xon {
                self.full.remove(lane);
                self.update_deadline();
            }
        }
    }

    /// Returns the lanes that the peer is to pause.
    fn wanted(&self) -> LaneSet {
        self.full.with(self.storm)
    }

    /// Returns whether a total of `charged` bytes fits in the headroom of a lane that is full or is crossing `xoff`.
    fn admit_beyond(&mut self, lane: Lane, charged: u64, xoff: u64) -> bool {
        if !self.full.contains(lane) {
            self.filled_at[lane.index()] = xoff.max(self.charged[lane.index()]);
        }
        let fits = charged <= self.filled_at[lane.index()] + self.headroom;
        // A lane that holds nothing has no release that could resume it.
        if fits || self.charged[lane.index()] > 0 {
            self.full.insert(lane);
        }
        if !fits {
            // The peer cannot have heard the pause, so it is sent again.
            self.announced.remove(lane);
        }
        self.update_deadline();
        fits
    }

    /// Resumes each full lane that has fallen to XON. Bytes that one lane frees can raise the thresholds of all.
    fn resume(&mut self) {
        let before = self.full;
        self.full = before
            .iter()
            .filter(|&lane| self.charged(lane) > self.xon(lane, &self.charged))
            .collect();
        if self.full != before {
            self.update_deadline();
        }
    }

    fn update_deadline(&mut self) {
        let announce = if self.wanted() == self.announced { self.refresh_at } else { Time::ZERO };
        let resumes = self.paused.iter().map(|lane| self.paused_until[lane.index()]);
        self.deadline = resumes.fold(announce, Time::min);
    }

    /// Counts the paused time so far, and resumes the lanes whose pause has run out.
    fn expire(&mut self, now: Time) {
        for lane in self.paused.iter() {
            self.lane_paused_time[lane.index()] = self.lane_paused_time(now, lane);
        }
        (self.paused_time, self.counted_until) = (self.paused_time(now), now);
        self.paused =
            self.paused.iter().filter(|lane| self.paused_until[lane.index()] > now).collect();
    }
}

impl FlowControl for Pfc {
    #[inline]
    fn admit(&mut self, lane: Lane, bytes: u64, buffer: &mut SharedBuffer) -> bool {
        if let Some(dynamic) = self.dynamic.filter(|_| self.lossless.contains(lane)) {
            return self.admit_shared(lane, bytes, dynamic, buffer);
        }
        let charged = self.charged[lane.index()] + bytes;
        if self.lossless.contains(lane)
            && let xoff = self.xoff(lane, &self.charged)
            && (charged > xoff || self.full.contains(lane))
            && !self.admit_beyond(lane, charged, xoff)
        {
            return false;
        }
        self.charged[lane.index()] = charged;
        true
    }

    #[inline]
    fn quiet_room(&self, lane: Lane, buffer: &SharedBuffer) -> u64 {
        let below = |mark: u64| mark.saturating_sub(self.charged[lane.index()]);
        let room = match self.dynamic {
            _ if self.full.contains(lane) => below(self.filled_at[lane.index()] + self.headroom),
            Some(dynamic) => dynamic.room(below(dynamic.xoff(buffer.free()))),
            None => below(self.xoff(lane, &self.charged)),
        };
        if self.lossless.contains(lane) { room } else { u64::MAX }
    }

    #[inline]
    fn release(&mut self, lane: Lane, bytes: u64, buffer: &mut SharedBuffer) {
        if let Some(dynamic) = self.dynamic.filter(|_| self.lossless.contains(lane)) {
            return self.release_shared(lane, bytes, dynamic, buffer);
        }
        self.charged[lane.index()] -= bytes;
        if !self.full.is_empty() && self.dynamic.is_none() {
            self.resume();
        }
    }

    fn charged(&self, lane: Lane) -> u64 {
        self.charged[lane.index()]
    }

    fn holds_peer(&self, lane: Lane, charges: &Charges) -> bool {
        self.full.within(self.announced).contains(lane)
            && charges[lane.index()] > self.xon(lane, charges)
    }

    #[inline]
    fn paused(&self) -> LaneSet {
        self.paused
    }

    fn paused_time(&self, now: Time) -> Time {
        let until = self.paused.iter().map(|lane| self.paused_until[lane.index()]).max();
        self.paused_time + (until.unwrap_or_default().min(now) - self.counted_until)
    }

    fn lane_paused_time(&self, now: Time, lane: Lane) -> Time {
        let until =
            if self.paused.contains(lane) { self.paused_until[lane.index()] } else { Time::ZERO };
        self.lane_paused_time[lane.index()] + (until.min(now) - self.counted_until)
    }

    fn on_control(&mut self, now: Time, frame: &[u8]) -> bool {
        let of_lossless =
            |pause: Pause| Pause { lanes: pause.lanes.within(self.lossless), ..pause };
        let Some(pause) = Pause::of_frame(frame).map(of_lossless).or_else(|| Pause::of_link(frame))
        else {
            return false;
        };
        self.expire(now);
        for lane in pause.lanes.iter() {
            self.paused_until[lane.index()] =
                now + self.link.pause_time(pause.quanta[lane.index()]);
            self.paused.insert(lane);
        }
        // A pause of zero quanta is a resume, and has run out already.
        self.expire(now);
        self.update_deadline();
        true
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.deadline
    }

    fn poll_control(&mut self, env: &mut Env, source: Mac, _: LaneSet) -> Option<Frame> {
        self.expire(env.now);
        let wanted = self.wanted();
        let due = wanted != self.announced || self.refresh_at <= env.now;
        // After a restart, a frame may resume lanes that were never paused. That is no sign of congestion.
        let is_counted = !wanted.is_empty() || self.refresh_at != Time::NEVER;
        let pause = due.then(|| {
            let lanes = wanted.with(self.announced);
            let quanta =
                std::array::from_fn(|i| u16::MAX * u16::from(wanted.contains(Lane::new(i))));
            self.announced = wanted;
            self.refresh_at =
                if wanted.is_empty() { Time::NEVER } else { env.now + self.refresh_every };
            Pause { lanes, quanta }
        });
        self.update_deadline();

        let pause = pause?;
        let frame = env.blank_frame(ethernet::MIN_FRAME)?;
        pause.emit(source, self.encoding, env.pool.bytes_mut(&frame).first_chunk_mut()?);
        env.counters.pause_frames += u64::from(is_counted);
        Some(frame)
    }

    fn pauses(&self) -> LaneSet {
        self.announced
    }

    fn confirm_pauses(&mut self, now: Time, paused: LaneSet) {
        self.expire(now);
        self.paused = self.paused.within(paused);
        self.update_deadline();
    }

    fn restart(&mut self) {
        // Pretend that the peer was told the opposite for each lane, so that all lanes are announced again.
        self.announced = self.lossless.without(self.wanted());
        self.update_deadline();
    }

    fn set_storm(&mut self, lanes: LaneSet) {
        self.storm = lanes;
        self.update_deadline();
    }

    fn retune(&mut self, port: &PortTable) {
        *self.link = Link { rate: port.pause_rate.unwrap_or(port.link.rate), ..port.link };
        self.headroom = self.headroom.max(port.headroom.get());
        // The peer counts a pause at its own rate. A refresh must arrive in time even if it draws more jitter than the
        // pause did.
        let longest = port.link.reversed().pause_time(u16::MAX);
        self.refresh_every = ((longest - port.link.jitter) / 2).max(Time::nanos(1));
        if !self.wanted().is_empty() {
            self.restart();
        }
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::congestion::Buffers;
    use xorfabric_proto::{Bytes, Rate};

    use super::*;

    const LOSSLESS: Lane = Lane::new(3);
    const LOSSY: Lane = Lane::new(0);
    /// The longest pause: 65535 quanta at 100 Mbit/s.
    const LONGEST: Time = Time::nanos(335_539_200);

    fn pfc() -> Pfc {
        let (xoff, xon, lossless) =
            (Bytes::new(1000), Bytes::new(400), [LOSSLESS].into_iter().collect());
        let link = Link { rate: Rate::bps(100_000_000), ..Default::default() };
        Pfc::new(
            &Common { lossless, ..Default::default() },
            &PortTable {
                link,
                buffers: Buffers { xoff, xon, ..Default::default() },
                headroom: Bytes::new(500),
                ..Default::default()
            },
        )
    }

    /// Delivers the PFC frame that `receiver` has due at `now`, if any. Returns the lanes then paused at `sender`.
    fn exchange(receiver: &mut Pfc, sender: &mut Pfc, now: Time) -> Option<LaneSet> {
        let mut env = Env::for_tests();
        env.now = now;
        let frame = receiver.poll_control(&mut env, [2; 6], LaneSet::EMPTY)?;
        assert!(sender.on_control(now, env.pool.bytes(&frame)));
        Some(sender.paused())
    }

    #[test]
    fn pauses_above_xoff_and_resumes_at_xon() {
        let (mut receiver, mut sender) = (pfc(), pfc());
        assert!(
            receiver.admit(LOSSLESS, 1000, &mut SharedBuffer::new(None))
                && receiver.admit(LOSSY, 9000, &mut SharedBuffer::new(None))
        );
        assert_eq!(receiver.deadline(), Time::NEVER);
        assert!(
            receiver.admit(LOSSLESS, 500, &mut SharedBuffer::new(None))
                && !receiver.admit(LOSSLESS, 1, &mut SharedBuffer::new(None))
        );
        assert_eq!(
            exchange(&mut receiver, &mut sender, Time::nanos(10)),
            Some(LaneSet::from_bits(8))
        );
        receiver.release(LOSSLESS, 1099, &mut SharedBuffer::new(None));
        assert_eq!(exchange(&mut receiver, &mut sender, Time::nanos(20)), None);
        receiver.release(LOSSLESS, 1, &mut SharedBuffer::new(None));
        assert_eq!(exchange(&mut receiver, &mut sender, Time::nanos(70)), Some(LaneSet::EMPTY));
        assert_eq!(sender.paused_time(Time::nanos(500)), Time::nanos(60));
        assert_eq!((receiver.deadline(), sender.deadline()), (Time::NEVER, Time::NEVER));
    }

    #[test]
    fn a_shared_buffer_pauses_by_what_is_free_and_resumes_just_below() {
        let dynamic = Some(DynamicThreshold::new(Bytes::new(100), 1.0, Bytes::new(30)));
        let [mut first, mut second] = [(); 2].map(|()| Pfc { dynamic, ..pfc() });
        let buffer = &mut SharedBuffer::new(Some(Bytes::new(1200)));
        let mut fill = |port: &mut Pfc| {
            while port.full.is_empty() {
                assert!(port.admit(LOSSLESS, 10, buffer));
            }
            port.charged(LOSSLESS)
        };
        // Each takes its reserve, half of what it finds, and one frame of headroom.
        assert_eq!([fill(&mut first), fill(&mut second)], [710, 410]);
        assert!(second.admit(LOSSLESS, 490, buffer) && !second.admit(LOSSLESS, 1, buffer));
        assert_eq!(buffer.free(), 300);
        second.release(LOSSLESS, 510, buffer);
        assert!(!second.full.is_empty());
        second.release(LOSSLESS, 10, buffer);
        assert!(second.full.is_empty());
        second.release(LOSSLESS, 380, buffer);
        first.release(LOSSLESS, 710, buffer);
        assert_eq!((buffer.free(), buffer.usage().unwrap().peak_bytes), (1200, 900));
    }

    #[test]
    fn a_pause_is_refreshed_in_time_and_otherwise_runs_out() {
        let (mut receiver, mut sender) = (pfc(), pfc());
        assert!(receiver.admit(LOSSLESS, 1001, &mut SharedBuffer::new(None)));
        exchange(&mut receiver, &mut sender, Time::ZERO).unwrap();
        assert_eq!((receiver.deadline(), sender.deadline()), (LONGEST / 2, LONGEST));
        exchange(&mut receiver, &mut sender, LONGEST / 2).unwrap();
        assert_eq!(exchange(&mut sender, &mut receiver, LONGEST * 2), None);
        assert_eq!(sender.paused(), LaneSet::EMPTY);
        assert_eq!(sender.paused_time(LONGEST * 3), LONGEST / 2 + LONGEST);
    }

    #[test]
    fn a_pause_that_was_not_heeded_is_repeated_at_once() {
        let (mut receiver, mut sender) = (pfc(), pfc());
        assert!(receiver.admit(LOSSLESS, 1500, &mut SharedBuffer::new(None)));
        exchange(&mut receiver, &mut pfc(), Time::ZERO).unwrap();
        assert!(!receiver.admit(LOSSLESS, 100, &mut SharedBuffer::new(None)));
        assert_eq!(
            exchange(&mut receiver, &mut sender, Time::nanos(1)),
            Some(LaneSet::from_bits(8))
        );
    }

    #[test]
    fn a_pause_for_a_lossy_lane_is_ignored() {
        let mut frame = [0; ethernet::MIN_FRAME];
        Pause { lanes: LaneSet::from_bits(0xff), quanta: [9; 8] }.emit(
            [2; 6],
            PauseEncoding::Ieee,
            &mut frame,
        );
        let mut sender = pfc();
        assert!(sender.on_control(Time::ZERO, &frame));
        assert_eq!(sender.paused(), LaneSet::from_bits(8));
    }
}
