//! A shard with its incoming mail, and the thread on which it runs its windows.

use rustix::time::{ClockId, clock_gettime};
use std::io;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use xorfabric_dataplane::{Bounds, Mail, Receive, Shard};
use xorfabric_proto::Time;

/// A thread waits this long for a window before it sleeps. Waking can take as long as a small window.
const PATIENCE: Duration = Duration::from_micros(500);

/// A shard, and the mail from each shard that it has yet to take in.
pub(crate) struct Partition {
    pub(crate) shard: Shard,
    pub(crate) mail: Vec<Mail>,
    /// The number of turns that nodes took in the latest window.
    pub(crate) turns: usize,
    /// The CPU time that the shard has taken in a window that was shared among threads.
    pub(crate) cpu_time: Duration,
}

impl Partition {
    pub(crate) fn next_event(&self) -> Time {
        self.mail.iter().map(Mail::earliest).fold(self.shard.next_event(), Time::min)
    }

    pub(crate) fn take_mail(&mut self) {
        let full = self.mail.iter_mut().filter(|mail| mail.earliest() != Time::NEVER);
        full.for_each(|mail| self.shard.deliver(mail));
    }

    pub(crate) fn run(&mut self, bounds: Bounds, receive: Option<Receive>) {
        self.take_mail();
        self.turns += self.shard.run(bounds, receive);
    }

    /// Does what [`Self::run`] does, and adds to `cpu_time`.
    pub(crate) fn run_timed(&mut self, bounds: Bounds, receive: Option<Receive>) {
        let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let started = now();
        self.run(bounds, receive);
        self.cpu_time += now() - started;
    }
}

pub(crate) struct Worker {
    windows: Sender<(Box<Partition>, Bounds)>,
    finished: Receiver<Box<Partition>>,
    thread: Option<JoinHandle<()>>,
}

/// Returns the next item, or `None` if the sender has gone.
fn wait<T>(receiver: &Receiver<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        match receiver.try_recv() {
            Err(TryRecvError::Empty) if started.elapsed() < PATIENCE => std::thread::yield_now(),
            Err(_) => return receiver.recv().ok(),
            Ok(item) => return Some(item),
        }
    }
}

impl Worker {
    /// Starts a thread, which ends once the worker is dropped.
    pub(crate) fn new() -> io::Result<Self> {
        let (windows, orders) = mpsc::channel::<(Box<Partition>, Bounds)>();
        let (results, finished) = mpsc::channel();
        let work = move || {
            while let Some((mut partition, bounds)) = wait(&orders) {
                partition.run_timed(bounds, None);
                // The simulation may have been given up meanwhile.
                let _ = results.send(partition);
            }
        };
        let thread = std::thread::Builder::new().name("simulator".into()).spawn(work)?;
        Ok(Self { windows, finished, thread: Some(thread) })
    }

    /// Starts to run a `partition` within `bounds`. [`Self::finish`] must follow.
    pub(crate) fn start(&self, partition: Box<Partition>, bounds: Bounds) {
        // If the thread has gone, `finish` says why.
        let _ = self.windows.send((partition, bounds));
    }

    /// Returns the partition once it has run. If the thread has panicked, so does this one.
    pub(crate) fn finish(&mut self) -> Box<Partition> {
        wait(&self.finished).unwrap_or_else(|| {
            let panic = self.thread.take().and_then(|thread| thread.join().err());
            std::panic::resume_unwind(panic.unwrap_or_else(|| Box::new(())))
        })
    }
}
