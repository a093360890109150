//! The programs of `command`, in a live run. Each has a [resident](super::resident) on its host.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec};
use xorfabric_deploy::Namespaces;
use xorfabric_proto::{NodeId, Time};

use super::program::{Ended, KEPT_BYTES, KeptFiles, MOST_FILE_BYTES, Program};
use super::resident::{Launch, Report};
use crate::{Case, fabric, program};

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Running,
    Ended,
    Stopped,
}

struct Resident {
    stream: usize,
    host: NodeId,
    span: [Time; 2],
    stage: Stage,
    resident: Child,
    channel: BufReader<UnixStream>,
    outputs: [JoinHandle<(String, u64)>; 2],
}

/// The programs of one run. Dropping this ends them all.
pub(crate) struct Programs(Vec<Resident>);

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

impl Resident {
    fn prepare(
        stream: usize,
        span: [Time; 2],
        launch: &Launch,
        namespaces: &Namespaces,
    ) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(program::own()?);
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
        let tables = &case.plan.tables;
        let etc = fabric::etc_files(tables, xorfabric_deploy::has_ipv6(tables));
        let own = Program::all(case)?.into_iter().filter(|program| namespaces.has(program.host));
        let prepare = |Program { stream, host, start, stop, words }| {
            let launch = Launch { host: host.into(), etc: etc.clone().into(), words };
            Resident::prepare(stream, [start, stop], &launch, namespaces)
        };
        own.map(prepare).collect::<io::Result<_>>().map(Self)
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
        self.0.iter_mut().for_each(Resident::stop);
        let mut room = MOST_FILE_BYTES;
        let collect = |mut program: Resident| {
            let (mut status, mut files) = (None, KeptFiles::default());
            for line in program.channel.lines().map_while(Result::ok) {
                match serde_json::from_str(&line) {
                    Ok(Report::Status(own)) => status = Some(own),
                    Ok(Report::Files(own)) => files = own,
                    Err(_) => {}
                }
            }
            files.fit(&mut room);
            let own = program.resident.wait().ok().and_then(|status| status.code());
            // If the resident reported no status, its own failure counts as the program's.
            let [exit_code, signal] = status.unwrap_or([own.filter(|&code| code != 0), None]);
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
                    files,
                },
            )
        };
        self.0.into_iter().map(collect).collect()
    }
}
