//! A guest's clock: the calendar of User-Mode Linux's `time-travel=ext`, in shared memory.
//!
//! `include/uapi/linux/um_timetravel.h` defines the protocol. All times here are on the guest's own clock.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use xorfabric_proto::Time;

use super::memory::Memory;
use super::{channel, violation};

const ACK: u32 = 0;
const START: u32 = 1;
const WAIT: u32 = 3;
const RUN: u32 = 6;
const GET_TIME_OF_DAY: u32 = 8;
const BROADCAST: u32 = 9;

/// The version of the shared page, and the offsets of its fields. Each guest has a calendar to itself, as client 0.
const VERSION: u32 = 2;
const LEN: u64 = 4;
const FREE_UNTIL: u64 = 8;
const CURRENT_TIME: u64 = 16;
const MOST_CLIENTS: u64 = 26;
const REQUESTED_TIME: u64 = 4096 + 8;
const SHARED_LEN: u32 = 8192;

pub(super) struct Calendar {
    pub(super) socket: UnixStream,
    file: File,
    shared: Memory,
}

/// What a guest has told its calendar.
pub(super) enum Message {
    /// The guest waits for the time that it has requested.
    Wait,
    /// A program in the guest has written this number to `/sys/kernel/um-ext-time/bc-message`.
    Broadcast(u64),
    /// A step of the guest's start, which needs nothing more.
    Answered,
}

impl Calendar {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        let file =
            File::from(memfd_create("calendar", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(SHARED_LEN.into())?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let shared = Memory::map(&file, 0, SHARED_LEN.into(), 0)?;
        shared.write(0, &VERSION.to_le_bytes())?;
        shared.write(LEN, &SHARED_LEN.to_le_bytes())?;
        shared.write(MOST_CLIENTS, &1u16.to_le_bytes())?;
        Ok(Self { socket, file, shared })
    }

    fn get(&self, field: u64) -> io::Result<Time> {
        self.shared.read(field).map(u64::from_le_bytes).map(Time::nanos)
    }

    /// Returns the time at which the waiting guest wants to run again.
    pub(super) fn requested(&self) -> io::Result<Time> {
        self.get(REQUESTED_TIME)
    }

    /// Returns the time of the guest's latest kick.
    pub(super) fn current(&self) -> io::Result<Time> {
        self.get(CURRENT_TIME)
    }

    /// Sets the time at which the guest takes an interrupt.
    pub(super) fn set_current(&self, time: Time) -> io::Result<()> {
        self.shared.write(CURRENT_TIME, &time.as_nanos().to_le_bytes())
    }

    /// Lets the guest advance its clock by itself to any time before `time`.
    pub(super) fn free_until(&self, time: Time) -> io::Result<()> {
        self.shared.write(FREE_UNTIL, &time.as_nanos().to_le_bytes())
    }

    /// Wakes the waiting guest at `time`, which must be what it has requested.
    pub(super) fn run(&self, time: Time) -> io::Result<()> {
        self.set_current(time)?;
        channel::send(&self.socket, &encode(RUN, 0, time.as_nanos()), &[])
    }

    /// Reads the message that has arrived, and answers it. A broadcast ends the guest's free run if `stops_at_broadcast`.
    pub(super) fn serve(&self, stops_at_broadcast: bool) -> io::Result<Message> {
        let mut bytes = [0; 16];
        channel::receive(&self.socket, &mut bytes)?;
        let all = u128::from_le_bytes(bytes);
        // An ACK with a time of 0 names client 0, or the start of 1970. The guest's init sets the date.
        let ack = encode(ACK, (all >> 32) as u32, 0);
        match all as u32 {
            WAIT => Ok(Message::Wait),
            START => {
                channel::send(&self.socket, &ack, &[self.file.as_fd()]).map(|()| Message::Answered)
            }
            GET_TIME_OF_DAY => channel::send(&self.socket, &ack, &[]).map(|()| Message::Answered),
            BROADCAST => {
                if stops_at_broadcast {
                    self.free_until(Time::ZERO)?;
                }
                channel::send(&self.socket, &ack, &[])
                    .map(|()| Message::Broadcast((all >> 64) as u64))
            }
            _ => Err(violation("a message that no kernel since Linux 6.12 sends")),
        }
    }
}

fn encode(operation: u32, sequence: u32, time: u64) -> [u8; 16] {
    (u128::from(operation) | u128::from(sequence) << 32 | u128::from(time) << 64).to_le_bytes()
}
