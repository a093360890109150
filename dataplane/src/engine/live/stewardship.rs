//! The threads beside a live engine that see to faults. One runs the [`Steward`] between two turns of
//! the engine's loop. The other waits for the daemon, so that a slow one delays nothing else.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};

use xorfabric_proto::Time;
use xorfabric_proto::faults::{Report, Update};

use super::poller::Poller;
use super::threads::Threads;
use crate::engine::steward::{Daemon, Steward};
use crate::engine::whole::Crew;

/// The engine is stopped for the steward no more often than this.
const SHORTEST_SLEEP: Time = Time::micros(100);
/// The proof follows each path by recursion.
const DAEMON_STACK: usize = 16 << 20;

/// Why the steward's thread wakes.
pub(super) enum Wake {
    /// A node or a caller has changed something.
    News,
    Answer(Option<Update>),
    Stop,
}

/// The steward, and the engine that it may stop.
#[derive(Clone)]
pub(super) struct Post {
    pub(super) threads: Arc<Threads>,
    steward: Arc<Mutex<Steward>>,
}

impl Post {
    /// Does `work` while all threads of the engine stand still.
    pub(super) fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Steward, &mut [Poller]) -> R + Send + 'static,
    ) -> io::Result<R> {
        let steward = self.steward.clone();
        self.threads
            .call(move |all| work(&mut steward.lock().unwrap_or_else(PoisonError::into_inner), all))
    }
}

pub(super) fn crew(all: &mut [Poller]) -> Crew<'_> {
    Crew(all.iter_mut().map(|poller| &mut poller.network).collect())
}

/// Dropping it stops the engine too.
pub(super) struct Stewardship {
    pub(super) post: Post,
    bell: Sender<Wake>,
    thread: Option<JoinHandle<()>>,
}

impl Stewardship {
    /// The pollers of `threads` ring the `bell`.
    pub(super) fn start(
        threads: Threads,
        steward: Steward,
        mut daemon: Option<Daemon>,
        (bell, wakes): (Sender<Wake>, Receiver<Wake>),
    ) -> io::Result<Self> {
        let post = Post { threads: Arc::new(threads), steward: Arc::new(Mutex::new(steward)) };
        let ((ask, reports), answers) = (mpsc::channel::<Report>(), bell.clone());
        Builder::new().name("asker".into()).stack_size(DAEMON_STACK).spawn(move || {
            for report in reports {
                let answer = daemon.as_mut().and_then(|daemon| daemon(&report).ok());
                // The engine may have stopped meanwhile.
                let _ = answers.send(Wake::Answer(answer));
            }
        })?;
        let own = post.clone();
        let thread =
            Builder::new().name("steward".into()).spawn(move || run(&own, &wakes, &ask))?;
        Ok(Self { post, bell, thread: Some(thread) })
    }

    /// Changes something by [`Post::call`], and lets the steward act on that.
    pub(super) fn change(
        &self,
        work: impl FnOnce(&mut Steward, &mut [Poller]) + Send + 'static,
    ) -> io::Result<()> {
        self.post.call(work)?;
        self.bell.send(Wake::News).map_err(|_| io::Error::other("the engine has stopped"))
    }
}

impl Drop for Stewardship {
    fn drop(&mut self) {
        // It has ended already if the engine has.
        let _ = self.bell.send(Wake::Stop);
        self.thread.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn run(post: &Post, wakes: &Receiver<Wake>, ask: &Sender<Report>) {
    let mut wake = Wake::News;
    while !matches!(wake, Wake::Stop) {
        let step = post.call(|steward, all| {
            all.iter_mut().for_each(Poller::listen_again);
            let crew = &mut crew(all);
            if let Wake::Answer(answer) = wake {
                steward.handle_answer(crew, answer);
            }
            (steward.step(crew), steward.deadline() - crew.now())
        });
        let Ok((report, wait)) = step else { return };
        report.into_iter().for_each(|report| drop(ask.send(report)));
        wake = match wakes.recv_timeout(wait.clamp(SHORTEST_SLEEP, Time::LONGEST).into()) {
            Ok(wake) => wake,
            Err(RecvTimeoutError::Timeout) => Wake::News,
            Err(RecvTimeoutError::Disconnected) => Wake::Stop,
        };
    }
}
