//! What keeps the threads of one fabric together.
//!
//! Each publishes a *floor*: it will do nothing before that time of the fabric's clock, and no frame
//! that it sent earlier is still unread. None runs more than the `thread_lead` of [`ENGINE_LAG`] past the lowest floor. So
//! when one thread stalls, all do, and a pause between threads still takes effect within the headroom.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use xorfabric_proto::Time;

use super::clock::ENGINE_LAG;

/// Frames that may be unread in the socket of another thread. Its ring must hold twice that.
pub const CROSS_THREAD_WINDOW: usize = 512;

/// A number with a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Shared(AtomicU64);

impl Shared {
    #[inline]
    fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    #[inline]
    fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }
}

struct TimeBounds {
    time_bounds: Vec<Shared>,
    /// Counts the times that one thread has taken over frames from another's floor.
    handovers: Shared,
}

/// One thread's place in its team.
pub(super) struct Worker {
    bounds: Arc<TimeBounds>,
    thread: usize,
}

impl Worker {
    pub(super) fn all(threads: usize) -> impl Iterator<Item = Self> {
        let time_bounds = (0..threads).map(|_| Shared::default()).collect();
        let bounds = Arc::new(TimeBounds { time_bounds, handovers: Shared::default() });
        (0..threads).map(move |thread| Self { bounds: bounds.clone(), thread })
    }

    #[inline]
    pub(super) fn set_time_bound(&self, time_bound: Time) {
        self.bounds.time_bounds[self.thread].set(time_bound.as_nanos());
    }

    /// How far this thread may run.
    #[inline]
    pub(super) fn limit(&self) -> Time {
        loop {
            // In a handover one floor falls and then another rises. Reading both at the wrong
            // moments would miss the frames.
            let before = self.bounds.handovers.get();
            let lowest = self.bounds.time_bounds.iter().map(Shared::get).fold(u64::MAX, u64::min);
            if self.bounds.handovers.get() == before {
                return Time::nanos(lowest) + ENGINE_LAG.thread_lead;
            }
        }
    }
}

/// One direction of a link between threads. The frames themselves take a veth.
#[derive(Default)]
struct Direction {
    sent: Shared,
    /// The sender's clock when it last sent.
    sent_at: Shared,
    /// Those that the receiver has read, or given up on.
    taken: Shared,
}

/// One end of a link between threads.
pub(super) struct CrossThreadLink {
    outward: Arc<Direction>,
    inward: Arc<Direction>,
    /// The earliest that any unread frame of ours can have been sent.
    unread_since: Time,
    /// The other end's count of sent frames, as we last saw it.
    seen: u64,
}

impl CrossThreadLink {
    pub(super) fn pair() -> [Self; 2] {
        let [there, back] = [(); 2].map(|()| Arc::<Direction>::default());
        [(there.clone(), back.clone()), (back, there)].map(|(outward, inward)| Self {
            outward,
            inward,
            unread_since: Time::NEVER,
            seen: 0,
        })
    }

    /// Must come before the frames are sent. They were due between these two times.
    #[inline]
    pub(super) fn announce(&mut self, frames: usize, [first, last]: [Time; 2]) {
        self.unread_since = self.unread_since.min(first);
        self.outward.sent_at.set(last.as_nanos());
        self.outward.sent.0.fetch_add(frames as u64, SeqCst);
    }

    /// The floor that our unread frames set, and whether they leave room for more.
    #[inline]
    pub(super) fn check(&mut self) -> (Time, bool) {
        let unread = self.outward.sent.get() - self.outward.taken.get();
        if unread == 0 {
            self.unread_since = Time::NEVER;
        }
        (self.unread_since, unread < CROSS_THREAD_WINDOW as u64)
    }

    /// After a read of the socket: the frames that have been announced since the last call, and a
    /// time that is not before any of those that were read were due.
    #[inline]
    pub(super) fn take_announced(&mut self) -> (usize, Time) {
        let sent = self.inward.sent.get();
        let new = sent - std::mem::replace(&mut self.seen, sent);
        (new as usize, Time::nanos(self.inward.sent_at.get()))
    }

    /// Says that only so many announced frames are still `expected`. The floor of `worker` must
    /// cover the others by now.
    #[inline]
    pub(super) fn acknowledge(&self, worker: &Worker, expected: usize) {
        let taken = self.seen - expected as u64;
        if taken != self.inward.taken.get() {
            worker.bounds.handovers.0.fetch_add(1, SeqCst);
            self.inward.taken.set(taken);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unread_frame_holds_all_threads_back_though_its_reader_sleeps() {
        let workers: Vec<_> = Worker::all(3).collect();
        let [mut sender, mut reader] = CrossThreadLink::pair();
        workers.iter().for_each(|worker| worker.set_time_bound(Time::NEVER));
        sender.announce(CROSS_THREAD_WINDOW, [Time::nanos(5), Time::nanos(9)]);
        let (time_bound, has_room) = sender.check();
        workers[0].set_time_bound(time_bound);
        assert_eq!(
            (workers[2].limit(), has_room),
            (Time::nanos(5) + ENGINE_LAG.thread_lead, false)
        );

        assert_eq!(reader.take_announced(), (CROSS_THREAD_WINDOW, Time::nanos(9)));
        reader.acknowledge(&workers[1], 1);
        assert_eq!(sender.check(), (Time::nanos(5), true));
        reader.acknowledge(&workers[1], 0);
        assert_eq!(sender.check(), (Time::NEVER, true));
    }
}
