//! The programs of `command`, in a live run. Each has a [resident](super::resident) on its host.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};
use xorfabric_deploy::Namespaces;
use xorfabric_proto::{NodeId, Time};

use super::TrafficResult;
use super::resident::{Launch, Status};
use crate::scenario::Kind;
use crate::{Case, fabric};

/// The most bytes that are kept of a program's standard output, and of its standard error.
const KEPT_BYTES: u64 = 16 << 20;

/// The exit status and the output of a program on one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(crate) host: NodeId,
    pub(crate) exit_code: Option<i32>,
    pub(crate) signal: Option<i32>,
    /// Whether the program was still running when its time was over.
    pub(crate) stopped: bool,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    /// The bytes of output that were left out of `stdout` and `stderr`.
    pub(crate) omitted_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Running,
    Ended,
    Stopped,
}

struct Program {
    stream: usize,
    host: NodeId,
    span: [Time; 2],
    stage: Stage,
    resident: Child,
    channel: BufReader<UnixStream>,
    outputs: [JoinHandle<(String, u64)>; 2],
}

/// The programs of one run. Dropping this ends them all.
pub(crate) struct Programs(Vec<Program>);

fn keep(output: Option<impl Read + Send + 'static>) -> io::Result<JoinHandle<(String, u64)>> {
    let mut output = output.ok_or(io::ErrorKind::BrokenPipe)?;
    std::thread::Builder::new().spawn(move || {
        let mut kept = Vec::new();
        let rest = output
            .by_ref()
            .take(KEPT_BYTES)
            .read_to_end(&mut kept)
            .and_then(|_| io::copy(&mut output, &mut io::sink()));
        (String::from_utf8_lossy(&kept).into_owned(), rest.unwrap_or(0))
    })
}

impl Program {
    fn prepare(
        stream: usize,
        span: [Time; 2],
        launch: &Launch,
        namespaces: &Namespaces,
    ) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("resident")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        let mut resident = namespaces.spawn_first(launch.host, command)?;
        let outputs = [keep(resident.stdout.take())?, keep(resident.stderr.take())?];
        let asked = writeln!(ours, "{}", serde_json::to_string(launch)?);
        let mut channel = BufReader::new(ours);
        if !matches!(asked.and_then(|()| channel.read_line(&mut String::new())), Ok(1..)) {
            let [_, errors] = outputs;
            resident.wait()?;
            return Err(io::Error::other(errors.join().unwrap_or_default().0));
        }
        Ok(Self {
            stream,
            host: launch.host,
            span,
            stage: Stage::Waiting,
            resident,
            channel,
            outputs,
        })
    }

    fn has_answered(&self) -> bool {
        rustix::event::poll(
            &mut [PollFd::new(self.channel.get_ref(), PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1)
    }

    fn stop(&mut self) {
        self.stage = if self.stage == Stage::Running && !self.has_answered() {
            Stage::Stopped
        } else {
            self.stage
        };
        // A resident that has already exited need not be told.
        let _ = self.channel.get_ref().shutdown(Shutdown::Write);
    }
}

impl Programs {
    /// Starts a resident for each program of `case` whose host is in `namespaces`. The programs do not start yet.
    pub(crate) fn prepare(case: &Case, namespaces: &Namespaces) -> io::Result<Self> {
        let mut all = Vec::new();
        for (index, stream) in
            case.streams.iter().enumerate().filter(|(_, stream)| stream.start < stream.stop)
        {
            let Kind::Command(words) = &stream.kind else { continue };
            for sender in stream.senders.iter().filter(|sender| namespaces.has(sender.host)) {
                let launch = Launch {
                    host: sender.host.into(),
                    etc: fabric::etc_files(&case.plan.tables).into(),
                    words: words.clone(),
                };
                all.push(Program::prepare(
                    index,
                    [stream.start, stream.stop],
                    &launch,
                    namespaces,
                )?);
            }
        }
        Ok(Self(all))
    }

    /// Starts and stops the programs whose time has come. Returns whether any program has yet to end.
    pub(crate) fn tend(&mut self, now: Time) -> bool {
        for program in &mut self.0 {
            match program.stage {
                Stage::Waiting if program.span[0] <= now => {
                    program.stage = writeln!(program.channel.get_ref())
                        .map_or(Stage::Ended, |()| Stage::Running);
                }
                Stage::Running if program.has_answered() => program.stage = Stage::Ended,
                Stage::Running | Stage::Ended if program.span[1] <= now => program.stop(),
                _ => {}
            }
        }
        self.0.iter().any(|program| matches!(program.stage, Stage::Waiting | Stage::Running))
    }

    /// Ends all programs, and returns the result of each with the number of its stream.
    pub(crate) fn finish(mut self) -> Vec<(usize, Ended)> {
        self.0.iter_mut().for_each(Program::stop);
        let collect = |mut program: Program| {
            let line = program.channel.lines().map_while(Result::ok).next();
            let own = program.resident.wait().ok().and_then(|status| status.code());
            // If the resident reported no status, its own failure counts as the program's.
            let [exit_code, signal] = line
                .and_then(|line| serde_json::from_str::<Status>(&line).ok())
                .unwrap_or([own.filter(|&code| code != 0), None]);
            let [(stdout, more), (stderr, yet_more)] =
                program.outputs.map(|output| output.join().unwrap_or_default());
            let (host, stopped) = (program.host, program.stage == Stage::Stopped);
            (
                program.stream,
                Ended {
                    host,
                    exit_code,
                    signal,
                    stopped,
                    stdout,
                    stderr,
                    omitted_bytes: more + yet_more,
                },
            )
        };
        self.0.into_iter().map(collect).collect()
    }

    /// Replaces the `results` of all streams of programs.
    pub(crate) fn report(
        case: &Case,
        mut ended: Vec<(usize, Ended)>,
        results: &mut [TrafficResult],
    ) {
        ended.retain(|(stream, _)| *stream < results.len());
        ended.sort_by_key(|(_, ended)| ended.host);
        for (stream, result) in case.streams.iter().zip(&mut *results) {
            if matches!(stream.kind, Kind::Command(_)) {
                *result = TrafficResult { commands: Some(Vec::new()), ..TrafficResult::default() };
            }
        }
        ended.into_iter().for_each(|(stream, ended)| {
            results[stream].commands.get_or_insert_default().push(ended)
        });
    }
}
