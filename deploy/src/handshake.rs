//! The handshake by which a process joins a daemon. A traffic generator then gets commands, and an agent gets calls,
//! each as a `Result` whose error is why the agent is turned away.

use std::os::unix::fs::MetadataExt;
use std::time::Instant;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::machine_time;
use xorfabric_proto::table::Tables;
use xorfabric_proto::{HostId, RouterId};

use crate::agents::AgentStatus;
use crate::rpc::channel::{Receiver, Sender};

/// The number of round trips that compare two clocks. The one with the lowest RTT counts.
const CLOCK_ROUNDS: usize = 8;

/// The first message that a joining process sends.
#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    /// The name of the process's clock. Processes with the same name read the same time.
    pub(super) clock: String,
    pub(super) role: Role,
}

/// What a joining process is.
#[derive(Serialize, Deserialize)]
pub enum Role {
    /// The agent of a router, with the fabric that it forwards for already, if any.
    Router(RouterId, Option<u64>),
    /// The traffic generator of these hosts.
    Hosts(Vec<HostId>),
}

/// What the daemon answers a joining process.
#[derive(Serialize, Deserialize)]
pub enum JoinReply<T = Tables> {
    /// The daemon asks for the process's time. Another reply will follow.
    Clock,
    /// The process is turned away for this reason.
    Refused(String),
    /// For an agent: the number of the fabric, and the tables unless the agent has them.
    Fabric(u64, Option<T>),
    /// For a traffic generator: commands will follow.
    Wait,
}

/// An agent's answer to [`JoinReply::Fabric`]: its backend and its status, or why it cannot take part.
pub type Readiness = Result<(String, Box<AgentStatus>), String>;

fn now() -> u64 {
    machine_time(Instant::now()).as_nanos()
}

/// Returns the name of this process's monotonic clock, which identifies one boot and one time namespace.
pub(super) fn own_clock() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let boot = boot.unwrap_or_else(|_| format!("unknown {} {}", std::process::id(), now()));
    format!("{} {}", boot.trim(), fs::metadata("/proc/self/ns/time").map_or(0, |space| space.ino()))
}

/// Returns by how many nanoseconds the other end's clock is ahead, give or take half an RTT.
pub(super) fn measure_lead(sender: &Sender, receiver: &mut Receiver) -> io::Result<i64> {
    let round = |_| {
        let sent = now();
        sender.send(&JoinReply::<()>::Clock)?;
        let (theirs, round_trip) = (receiver.receive::<u64>()?, now() - sent);
        Ok((round_trip, theirs.wrapping_sub(sent + round_trip / 2) as i64))
    };
    let rounds = (0..CLOCK_ROUNDS).map(round).collect::<io::Result<Vec<_>>>()?;
    Ok(rounds.into_iter().min().unwrap_or_default().1)
}

/// Sends the daemon this process's `role`, answers each request for the time, and returns the daemon's final reply.
pub fn greet(sender: &Sender, receiver: &mut Receiver, role: Role) -> io::Result<JoinReply> {
    sender.send(&Greeting { clock: own_clock(), role })?;
    loop {
        match receiver.receive()? {
            JoinReply::Clock => sender.send(&now())?,
            briefing => return Ok(briefing),
        }
    }
}
