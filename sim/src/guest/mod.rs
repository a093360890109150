//! A guest: a host that runs User-Mode Linux, whose clock and NIC are the simulator.
//!
//! Either the simulator runs or one guest does, never both. A guest runs ahead of the fabric for as long as nothing can
//! reach it, and what it sends meanwhile waits for the fabric to catch up.

mod calendar;
mod channel;
#[expect(unsafe_code, reason = "copies to and from shared memory")]
mod memory;
mod moderation;
mod receive;
mod ring;
#[cfg(test)]
mod tests;
mod transmit;
mod vhost;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use xorfabric_proto::{HostId, Rate, Time};

use self::calendar::{Calendar, Message};
use self::moderation::Moderation;
pub use self::receive::INTERRUPT_LATENCY;
use self::receive::Receiver;
use self::transmit::Transmitter;
use self::vhost::{Device, RECEIVE, TRANSMIT};
use crate::Simulation;

/// The most virtual time for which a guest runs without a message to its calendar. So its silence shows that it is stuck.
const LONGEST_FREE_RUN: Time = Time::micros(10);
/// The most virtual time that a guest may take to boot.
const LONGEST_BOOT: Time = Time::millis(60_000);

/// The judge of how long to wait for a silent guest, on the wall clock.
pub trait Patience {
    /// Is called after each tenth of a second for which the guest has been silent. An error ends the wait.
    fn on_silence(&mut self, is_first: bool) -> io::Result<()>;
}

/// The sockets on which a guest's kernel looks for its calendar and its NIC.
pub struct GuestSockets {
    /// The socket of `time-travel=ext`.
    pub calendar: UnixStream,
    /// The socket of `virtio_uml.device`.
    pub nic: UnixStream,
}

/// What a guest's NIC is like.
#[derive(Clone, Copy)]
pub struct NicSpec {
    /// The host whose adapter it sends by.
    pub host: HostId,
    /// The rate of that adapter's link.
    pub rate: Rate,
    /// The time that the guest spends on each packet.
    pub packet_cost: Time,
    /// The least time between two interrupts during a bulk transfer.
    pub moderation: Time,
}

/// The simulator's end of a guest. After any error the guest is of no more use.
pub struct Guest {
    calendar: Calendar,
    device: Device,
    transmitter: Transmitter,
    receiver: Receiver,
    moderation: Moderation,
    /// The time on the guest's clock at which the fabric's is zero.
    origin: Time,
    /// When the guest wants to run again, on the fabric's clock.
    wake_at: Time,
    /// When the guest is interrupted for the frames that have left, unless it receives some before.
    completion_at: Time,
    /// The number that the guest has broadcast last.
    state: Option<u64>,
}

/// Returns the error for a guest that has given the simulator `what`.
#[cold]
fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its kernel gave the simulator {what}"))
}

impl Guest {
    /// Runs a kernel that has just been started, until its first broadcast. The next step of its clock is time zero of
    /// the fabric.
    pub fn boot(
        sockets: GuestSockets,
        nic: NicSpec,
        patience: &mut dyn Patience,
    ) -> io::Result<Self> {
        let mut guest = Self {
            calendar: Calendar::new(sockets.calendar)?,
            device: Device::new(sockets.nic),
            transmitter: Transmitter::new(nic.host, nic.rate, nic.packet_cost),
            receiver: Receiver::new(nic.packet_cost),
            moderation: Moderation::new(nic.moderation),
            origin: Time::ZERO,
            wake_at: Time::ZERO,
            completion_at: Time::NEVER,
            state: None,
        };
        guest.serve(None, patience)?;
        guest.run_unplugged(LONGEST_BOOT, patience)?;
        if guest.state.is_none() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "its init never reported"));
        }
        guest.origin = std::mem::take(&mut guest.wake_at);
        Ok(guest)
    }

    /// Returns the number that the guest has broadcast last.
    pub fn state(&self) -> u64 {
        self.state.unwrap_or_default()
    }

    /// Returns the number of packets that came when the guest's NIC was full.
    pub fn dropped(&self) -> u64 {
        self.receiver.dropped
    }

    /// Returns whether the NIC holds no packet, in either direction.
    pub fn is_empty(&self) -> bool {
        self.transmitter.deadline() == Time::NEVER && self.receiver.interrupt_at == Time::NEVER
    }

    /// Returns when [`Self::step`] has work.
    #[inline]
    pub fn next_event(&self) -> Time {
        self.wake_at.min(self.transmitter.deadline()).min(self.interrupt_at())
    }

    #[inline]
    fn interrupt_at(&self) -> Time {
        self.receiver.interrupt_at.min(self.completion_at).max(self.moderation.next_allowed)
    }

    /// Takes a `frame` that has reached the host `now`. The guest hears of it [`INTERRUPT_LATENCY`] later, or after that.
    #[inline]
    pub fn on_frame(&mut self, now: Time, frame: &[u8]) {
        self.moderation.count(frame.len() as u64);
        self.receiver.on_frame(now, frame);
    }

    /// Notes that generated traffic of the guest's host is about to send a packet of `len` IP bytes. It may share a queue
    /// of the adapter with the guest's own.
    pub fn on_generated(&mut self, fabric: &Simulation, to: HostId, class: u8, len: usize) {
        self.transmitter.on_generated(fabric, to, class, len as u64);
    }

    /// Does what is due at the `fabric`'s time, up to which that must have run. Nothing that another host has yet to
    /// send may reach this one before `quiet_until`.
    pub fn step(
        &mut self,
        fabric: &mut Simulation,
        quiet_until: Time,
        patience: &mut dyn Patience,
    ) -> io::Result<()> {
        let now = fabric.now();
        if self.transmitter.deadline().min(self.interrupt_at()) <= now {
            let is_check = self.transmitter.check_at <= now;
            self.moderation.count(self.transmitter.poll(fabric));
            if !self.transmitter.completed.is_empty() {
                let at = if is_check { now + INTERRUPT_LATENCY } else { self.transmitter.check_at };
                self.completion_at = self.completion_at.min(at.max(now + INTERRUPT_LATENCY));
            }
        }
        if self.interrupt_at() <= now {
            self.interrupt(now, patience)?;
        }
        if self.wake_at > now {
            return Ok(());
        } else if self.wake_at < now {
            return Err(violation("a time in the past"));
        }
        let next_news = quiet_until.min(fabric.next_event()).min(self.transmitter.deadline());
        let free_until = self
            .moderation
            .earliest_for(next_news)
            .min(now + LONGEST_FREE_RUN)
            .min(self.interrupt_at());
        self.calendar.free_until(self.origin + free_until)?;
        self.calendar.run(self.origin + now)?;
        self.serve(Some(free_until), patience)
    }

    /// Runs the guest without a fabric, until its next broadcast or the time `end`. What it sends is discarded.
    pub fn run_unplugged(&mut self, end: Time, patience: &mut dyn Patience) -> io::Result<()> {
        let before = self.state;
        while self.state == before && self.wake_at < end {
            self.calendar.free_until(self.origin + self.wake_at + LONGEST_FREE_RUN)?;
            self.calendar.run(self.origin + self.wake_at)?;
            self.serve(None, patience)?;
        }
        Ok(())
    }

    /// Gives the guest the packets that are due, and the buffers of those that have left.
    fn interrupt(&mut self, now: Time, patience: &mut dyn Patience) -> io::Result<()> {
        self.completion_at = Time::NEVER;
        self.moderation.on_interrupt(now);
        let mut cause = None;
        let (ring, memory) = self.device.ring(TRANSMIT)?;
        if !self.transmitter.completed.is_empty() && ring.wants_interrupt(memory)? {
            cause = Some(TRANSMIT);
        }
        self.transmitter
            .completed
            .drain(..)
            .try_for_each(|head| ring.give_back(memory, head, 0))?;
        let (ring, memory) = self.device.ring(RECEIVE)?;
        // The driver frees what it has sent whenever it receives, so one interrupt serves both rings.
        if self.receiver.interrupt_at <= now
            && self.receiver.deliver(now, ring, memory)?
            && ring.wants_interrupt(memory)?
        {
            cause = Some(RECEIVE);
        }
        let Some(ring) = cause else { return Ok(()) };
        self.calendar.set_current(self.origin + now)?;
        self.device.interrupt(ring, patience)?;
        self.wake_at = self.calendar.requested()? - self.origin;
        Ok(())
    }

    /// Serves the running guest until it waits. `free_until` is how far it may run, or `None` if it is unplugged.
    fn serve(
        &mut self,
        mut free_until: Option<Time>,
        patience: &mut dyn Patience,
    ) -> io::Result<()> {
        loop {
            if channel::wait([self.calendar.socket.as_fd(), self.device.socket.as_fd()], patience)?
                == 0
            {
                match self.calendar.serve(self.state.is_none())? {
                    Message::Wait => break,
                    Message::Broadcast(state) => self.state = Some(state),
                    Message::Answered => {}
                }
                continue;
            }
            self.device.serve(|device, index| {
                let (ring, memory) = device.ring(index)?;
                let time = self.calendar.current()? - self.origin;
                match (index, &mut free_until) {
                    (RECEIVE, None) => Ok(()),
                    (_, None) => (0..ring.offered(memory)?).try_for_each(|_| {
                        ring.take(memory).and_then(|head| ring.give_back(memory, head, 0))
                    }),
                    (_, Some(free_until)) => {
                        match index {
                            RECEIVE => self.receiver.on_kick(time),
                            _ => self.transmitter.on_kick(time, ring, memory)?,
                        }
                        *free_until = self.moderation.earliest_for(time).min(*free_until);
                        self.calendar.free_until(self.origin + *free_until)
                    }
                }
            })?;
        }
        self.wake_at = self.calendar.requested()? - self.origin;
        Ok(())
    }
}
