//! Keeps the workers of one fabric in lockstep.
//!
//! Each worker publishes a *time bound*: it will do nothing before that time of the fabric's clock, and no frame that
//! it sent earlier is still unread. No worker runs more than the `thread_lead` of [`ENGINE_LAG`] past the lowest time
//! bound. So when one worker stalls, all do, and a pause between threads still takes effect within the headroom.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use xorfabric_proto::Time;

use super::clock::ENGINE_LAG;

/// The number of frames that may be unread in the socket of another thread. That socket's ring must hold twice as many.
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
    /// The number of times that a worker has taken over frames that another worker's time bound covered.
    handovers: Shared,
}

/// One thread's handle on the time bounds of all workers.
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

    /// Returns the time up to which this worker may run.
    #[inline]
    pub(super) fn limit(&self) -> Time {
        loop {
            // In a handover one time bound falls and then another rises. Reading both at the wrong moments would miss
            // the frames.
            let before = self.bounds.handovers.get();
            let lowest = self.bounds.time_bounds.iter().map(Shared::get).fold(u64::MAX, u64::min);
            if self.bounds.handovers.get() == before {
                return Time::nanos(lowest) + ENGINE_LAG.thread_lead;
            }
        }
    }
}

/// One direction of a link between threads. The frames themselves take a veth or a pipe.
#[derive(Default)]
struct Direction {
    sent: Shared,
    /// The sender's clock when it last sent.
    sent_at: Shared,
    /// The number of frames that the receiver has read, or given up on.
    taken: Shared,
}

/// One end of a link between threads.
pub(super) struct CrossThreadLink {
    outward: Arc<Direction>,
    inward: Arc<Direction>,
    /// The earliest time at which any unread frame of this end can have been sent.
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

    /// Announces a number of `frames` that were due between `first` and `last`. Call it before the frames are sent.
    #[inline]
    pub(super) fn announce(&mut self, frames: usize, [first, last]: [Time; 2]) {
        self.unread_since = self.unread_since.min(first);
        self.outward.sent_at.set(last.as_nanos());
        self.outward.sent.0.fetch_add(frames as u64, SeqCst);
    }

    /// Returns the time bound that this end's unread frames set, and whether they leave room for more frames.
    #[inline]
    pub(super) fn check(&mut self) -> (Time, bool) {
        let unread = self.outward.sent.get() - self.outward.taken.get();
        if unread == 0 {
            self.unread_since = Time::NEVER;
        }
        (self.unread_since, unread < CROSS_THREAD_WINDOW as u64)
    }

    /// Returns the number of frames announced since the last call, and a time by which all frames that were read were
    /// due. Call it after a read of the socket.
    #[inline]
    pub(super) fn take_announced(&mut self) -> (usize, Time) {
        let sent = self.inward.sent.get();
        let new = sent - std::mem::replace(&mut self.seen, sent);
        (new as usize, Time::nanos(self.inward.sent_at.get()))
    }

    /// Tells the sender that all announced frames but `expected` have been taken. The time bound of `worker` must cover
    /// the taken frames by now.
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
