//! The threads of a live engine, and how others ask something of them.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::poller::Poller;

/// Work for a thread, done between two turns of its loop. It gives the poller back.
type Command = Box<dyn FnOnce(Poller) -> Option<Poller> + Send>;

/// Keeps the calling thread on the core where it is, and gives its number.
pub fn pin_to_current_core() -> io::Result<usize> {
    let core = sched_getcpu();
    pin_to(&[core]).map(|()| core)
}

/// Keeps the calling thread on these cores.
pub(super) fn pin_to(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| set.set(core));
    Ok(sched_setaffinity(None, &set)?)
}

/// Dropping it stops the threads and closes their sockets.
#[derive(Default)]
pub(super) struct Threads {
    /// Locked, so that all threads get the commands of two callers in one order.
    inboxes: Mutex<Vec<Sender<Command>>>,
    doorbells: Vec<OwnedFd>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    /// Starts one more, on some of these `cores` or on any. Its poller is made with its doorbell.
    pub(super) fn add(
        &mut self,
        cores: &[usize],
        poller: impl FnOnce(&OwnedFd) -> io::Result<Poller>,
    ) -> io::Result<()> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (poller, (commands, inbox)) = (poller(&doorbell)?, mpsc::channel());
        let thread = std::thread::Builder::new().name("engine".into());
        self.handles.push(thread.spawn(move || run(poller, &inbox))?);
        self.inboxes.get_mut().unwrap_or_else(PoisonError::into_inner).push(commands);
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

    /// Does `work` on one thread.
    pub(super) fn call_one<R: Send + 'static>(
        &self,
        thread: usize,
        work: impl FnOnce(&mut Poller) -> R + Send + 'static,
    ) -> io::Result<R> {
        let (reply, answer) = mpsc::channel();
        let command: Command = Box::new(move |mut poller| {
            let _ = reply.send(work(&mut poller));
            Some(poller)
        });
        self.send([(thread, command)], &answer)
    }

    /// Does `work` on the first thread, to which all others lend their pollers meanwhile.
    pub(super) fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut [Poller]) -> R + Send + 'static,
    ) -> io::Result<R> {
        let (mut commands, mut loans) = (Vec::<Command>::new(), Vec::new());
        for _ in 1..self.len() {
            let ((lend, borrow), (repay, repaid)) = (mpsc::channel(), mpsc::channel());
            commands.push(Box::new(move |poller| {
                lend.send(poller).ok().and_then(|()| repaid.recv().ok())
            }));
            loans.push((borrow, repay));
        }
        let (reply, answer) = mpsc::channel();
        let first: Command = Box::new(move |own| {
            let borrowed = loans.iter().map(|(borrow, _)| borrow.recv().ok());
            let mut all = [Some(own)].into_iter().chain(borrowed).collect::<Option<Vec<_>>>()?;
            let _ = reply.send(work(&mut all));
            loans.iter().zip(all.split_off(1)).for_each(|(loan, poller)| drop(loan.1.send(poller)));
            all.pop()
        });
        self.send([first].into_iter().chain(commands).enumerate(), &answer)
    }

    fn send<R>(
        &self,
        commands: impl IntoIterator<Item = (usize, Command)>,
        answer: &Receiver<R>,
    ) -> io::Result<R> {
        let inboxes = self.inboxes.lock().unwrap_or_else(PoisonError::into_inner);
        for (thread, command) in commands {
            // If either end has gone, receiving says so.
            let _ = inboxes[thread].send(command);
            ring(&self.doorbells[thread]);
        }
        drop(inboxes);
        answer.recv().map_err(|_| io::Error::other("the engine has stopped"))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.inboxes = Mutex::default();
        self.doorbells.iter().for_each(ring);
        // A panic of a thread has been printed, and has failed every call since.
        self.handles.drain(..).for_each(|handle| drop(handle.join()));
    }
}

fn ring(doorbell: &OwnedFd) {
    // Only a full counter makes this fail, and then the bell is ringing already.
    let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
}

/// Forwards until it is told to stop or its handle has gone.
fn run(mut poller: Poller, commands: &Receiver<Command>) {
    // The default slack would make every sleep 50 µs longer. Without it, we only run later.
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
    while !poller.is_stopped {
        poller.turn();
        match commands.try_recv() {
            Ok(command) => match command(poller) {
                Some(returned) => poller = returned,
                None => return,
            },
            Err(TryRecvError::Empty) => poller.rest(),
            Err(TryRecvError::Disconnected) => break,
        }
    }
    // Closing takes both cores, which the caller may need for its last measurements.
    commands.iter().for_each(drop);
    poller.close();
}
