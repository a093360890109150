//! What guests leave behind: their programs' results, their flows' FCTs, and why any of them ended early.

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use xorfabric_deploy::guest::{CONSOLE, Sandbox};
use xorfabric_proto::{HostId, NodeId, Time};

use super::plan::{EVENTS, Event, name_of};
use crate::traffic::{Ended, KEPT_BYTES, MOST_FILE_BYTES, Program, TcpPart, collect_files};
use crate::{Case, Error, units};

/// What a result with guests says, wherever it is shown.
pub(crate) const NO_COMPUTING_TIME: &str = "Programs ran on guests, where computing takes no virtual time. `guest.syscall_cost` and `guest.packet_cost` slow a host down.";

/// The most bytes that are read of a guest's events, and of what its kernel has printed.
const MOST_READ: u64 = 256 << 20;

/// The field `guests` of a run's result.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GuestsResult {
    hosts: Vec<NodeId>,
    /// The release of Linux that the guests ran.
    pub(crate) kernel: String,
    /// Always false: only system calls and packets can be given a cost.
    computing_takes_time: bool,
    /// The packets that came when a guest's NIC or UDP socket was full.
    pub(crate) dropped_packets: u64,
    pub(crate) failures: Vec<Failure>,
}

/// A guest that ended before the run did.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    host: NodeId,
    /// The process that was stuck, or that found no memory.
    program: Option<String>,
    at_ns: u64,
    pub(crate) reason: String,
}

/// All that the guests of a run have left.
pub(crate) struct Outcome {
    pub(crate) result: GuestsResult,
    /// The result of each program, with the number of its stream.
    pub(crate) programs: Vec<(usize, Ended)>,
    pub(crate) tcp: Vec<TcpPart>,
    /// The bytes of programs' files that may yet be kept.
    room: u64,
}

/// A guest that has been ended, and the folder that it shared.
pub(super) struct EndedGuest {
    host: HostId,
    sandbox: Sandbox,
    complaint: String,
    events: Vec<Event>,
}

impl EndedGuest {
    pub(super) fn of(host: HostId, mut sandbox: Sandbox) -> Self {
        let mut guest = Self { host, complaint: sandbox.end(), sandbox, events: Vec::new() };
        let (text, _) = guest.read(EVENTS, MOST_READ);
        guest.events = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        guest
    }

    /// Returns the text in the first `most` bytes of a file in the shared folder, and the number of bytes beyond.
    fn read(&self, name: &str, most: u64) -> (String, u64) {
        let read = || {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(
                self.sandbox.folder().join(name),
                flags,
                Mode::empty(),
            )?);
            let mut bytes = Vec::new();
            (&file).take(most).read_to_end(&mut bytes)?;
            io::Result::Ok((
                String::from_utf8_lossy(&bytes).into(),
                file.metadata()?.len().saturating_sub(most),
            ))
        };
        read().unwrap_or_default()
    }

    /// Returns why the guest was lost, as the end of a sentence about it, and the process that was the cause.
    fn explain(&self, case: &Case, error: &io::Error) -> (String, Option<String>) {
        let (settings, console) = (&case.scenario.guest, self.read(CONSOLE, MOST_READ).0);
        // The kernel starts each line with its level, as in `<4>`.
        let lines = || {
            console
                .lines()
                .map(|line| line.strip_prefix('<').and_then(|rest| rest.get(2..)).unwrap_or(line))
        };
        let hungry = lines().find_map(|line| Some(line.split_once(" invoked oom-killer")?.0));
        let panic = lines().find_map(|line| line.strip_prefix("Kernel panic - not syncing: "));
        let stood_still = |who: &str| {
            format!(
                "was stopped by the watchdog: {who} ran for {} of CPU time while virtual time stood still; make it sleep or wait, or raise `guest.watchdog`",
                settings.watchdog
            )
        };
        match (self.events.last(), hungry) {
            (Some(Event::Stuck(name)), _) => {
                (stood_still(&format!("`{name}`")), Some(name.clone()))
            }
            (_, Some(name)) => (
                format!(
                    "ran out of memory in `{name}`; raise `guest.memory`, which is {}",
                    settings.memory
                ),
                Some(name.into()),
            ),
            (Some(Event::Failed(error)), _) => (format!("failed: {}", error.in_one_line()), None),
            _ if error.kind() == io::ErrorKind::TimedOut => (stood_still("its kernel"), None),
            _ if error.kind() == io::ErrorKind::InvalidData => (format!("failed: {error}"), None),
            _ => {
                let own = self.complaint.lines().next().or(panic).or(lines().next_back());
                (format!("died: {}", own.unwrap_or("its kernel has exited")), None)
            }
        }
    }

    /// Returns the error for a guest that was lost to this `error` before time zero.
    pub(super) fn boot_failure(mut self, case: &Case, error: &io::Error) -> Error {
        if let Some(Event::Failed(error)) =
            self.events.pop_if(|event| matches!(event, Event::Failed(_)))
        {
            return error;
        }
        let (cause, _) = self.explain(case, error);
        tracing::debug!("the kernel of {} printed: {}", self.host, self.read(CONSOLE, MOST_READ).0);
        Error::failed(format!("the guest of {} did not boot: it {cause}", self.host))
            .remedy("`--log-level debug` shows all that its kernel printed; `xorfabric guest build` makes a kernel that works")
    }

    fn result_of(&self, program: &Program, is_lost: bool, room: &mut u64) -> Ended {
        let [(stdout, more), (stderr, yet_more)] =
            ["stdout", "stderr"].map(|kind| self.read(&name_of(program.stream, kind), KEPT_BYTES));
        let mut ended = Ended {
            host: self.host.into(),
            exit_code: None,
            signal: None,
            stopped: false,
            stdout,
            stderr,
            omitted_bytes: more + yet_more,
            files: collect_files(&self.sandbox.folder().join(name_of(program.stream, "out")), room),
        };
        for event in &self.events {
            match *event {
                Event::Started(stream) if stream == program.stream && is_lost => {
                    ended.signal = Some(rustix::process::Signal::KILL.as_raw());
                }
                Event::Stopped(stream) if stream == program.stream => ended.stopped = true,
                Event::Ended(stream, code, signal) if stream == program.stream => {
                    (ended.exit_code, ended.signal) = (code, signal);
                }
                _ => {}
            }
        }
        ended
    }
}

impl Outcome {
    pub(super) fn new() -> Self {
        let result = GuestsResult {
            hosts: Vec::new(),
            kernel: String::new(),
            computing_takes_time: false,
            dropped_packets: 0,
            failures: Vec::new(),
        };
        Self { result, programs: Vec::new(), tcp: Vec::new(), room: MOST_FILE_BYTES }
    }

    /// Adds a guest that had these `programs`. Its `fate` is the packets that its NIC dropped, or when and how it was lost.
    pub(super) fn add<'a>(
        &mut self,
        case: &Case,
        guest: EndedGuest,
        programs: impl Iterator<Item = &'a Program>,
        fate: Result<u64, (Time, io::Error)>,
    ) {
        let (host, mut names) = (guest.host, Vec::new());
        self.result.hosts.push(host.into());
        for program in programs {
            self.programs
                .push((program.stream, guest.result_of(program, fate.is_err(), &mut self.room)));
            names.push(format!("`{}`", case.streams[program.stream].name));
        }
        match fate {
            Ok(dropped) => self.result.dropped_packets += dropped,
            Err((at, error)) => {
                let (cause, program) = guest.explain(case, &error);
                let runs = if names.is_empty() { "TCP flows".into() } else { names.join(" and ") };
                let reason = format!(
                    "at {} the guest of {host}, which runs {runs}, {cause}",
                    units::time(at.as_nanos())
                );
                self.result.failures.push(Failure {
                    host: host.into(),
                    program,
                    at_ns: at.as_nanos(),
                    reason,
                });
            }
        }
        let mut overflowed = 0;
        for event in guest.events {
            match event {
                Event::Overflowed(count) => overflowed = count,
                Event::Booted(release) => self.result.kernel = release,
                Event::Tcp(part) => self.tcp.push(part),
                _ => {}
            }
        }
        self.result.dropped_packets = self.result.dropped_packets.saturating_add(overflowed);
    }
}
