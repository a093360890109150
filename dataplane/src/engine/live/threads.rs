//! The threads of a live engine, and how other threads send them commands.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;

use super::poller::Poller;
use super::sleep::{pin_to, ring};

/// Work for a thread, done between two turns of its loop.
type Command = Box<dyn FnOnce(&mut Poller) + Send>;

/// The threads of a live engine. Dropping this value stops them and closes their sockets.
#[derive(Default)]
pub(super) struct Threads {
    inboxes: Vec<Sender<Command>>,
    doorbells: Vec<OwnedFd>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    /// Starts one more thread, on these `cores`, or on any if none is given. The `doorbell` wakes its `poller`.
    pub(super) fn add(
        &mut self,
        cores: &[usize],
        doorbell: OwnedFd,
        poller: Poller,
    ) -> io::Result<()> {
        let (commands, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("engine".into());
        self.handles.push(thread.spawn(move || run(poller, &inbox))?);
        self.inboxes.push(commands);
        self.doorbells.push(doorbell);
        if !cores.is_empty() {
            let cores = cores.to_vec();
            self.call_one(self.handles.len() - 1, move |_| pin_to(&cores))??;
        }
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.handles.len()
    }

    /// Returns whether no thread has ended. A thread ends early only by a panic.
    pub(super) fn are_alive(&self) -> bool {
        !self.handles.iter().any(JoinHandle::is_finished)
    }

    /// Does `work` on one thread, and returns its result.
    pub(super) fn call_one<R: Send + 'static>(
        &self,
        thread: usize,
        work: impl FnOnce(&mut Poller) -> R + Send + 'static,
    ) -> io::Result<R> {
        self.send(thread, work).recv().map_err(|_| io::Error::other("the engine has stopped"))
    }

    /// Does `work` on each thread in turn, and returns the results.
    pub(super) fn call_all<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Poller) -> R + Clone + Send + 'static,
    ) -> io::Result<Vec<R>> {
        (0..self.len()).map(|thread| self.call_one(thread, work.clone())).collect()
    }

    /// Starts `work` on one thread, and returns the receiver of its result.
    pub(super) fn send<R: Send + 'static>(
        &self,
        thread: usize,
        work: impl FnOnce(&mut Poller) -> R + Send + 'static,
    ) -> Receiver<R> {
        let (reply, result) = mpsc::channel();
        // If the thread has gone, the receiver reports that.
        let _ = self.inboxes[thread].send(Box::new(move |poller| drop(reply.send(work(poller)))));
        ring(&self.doorbells[thread]);
        result
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.inboxes.clear();
        self.doorbells.iter().for_each(ring);
        // A panic of a thread has been printed, and has failed every call since.
        self.handles.drain(..).for_each(|handle| drop(handle.join()));
    }
}

/// Runs one thread's loop, which forwards until it is told to stop or [`Threads`] is dropped.
fn run(mut poller: Poller, commands: &Receiver<Command>) {
    // The default timer slack would make every sleep 50 µs longer. If this call fails, we only run later.
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
    while !poller.is_stopped {
        poller.turn();
        match commands.try_recv() {
            Ok(command) => command(&mut poller),
            Err(TryRecvError::Empty) => poller.rest(),
            Err(TryRecvError::Disconnected) => break,
        }
    }
    // Closing takes both cores, which the caller may need for its last measurements.
    commands.iter().for_each(|command| command(&mut poller));
    poller.close();
}
