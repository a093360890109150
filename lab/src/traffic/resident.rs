//! The resident: PID 1 of a `command`'s own PID namespace. It becomes the host, runs the program, and reports how the
//! program ended. When its standard input closes, for whatever reason, nothing of the program is left.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, wait};
use serde::{Deserialize, Serialize};
use xorfabric_proto::NodeId;

use super::program::{KeptFiles, MOST_FILE_BYTES, Program, collect_files};
use crate::Error;

/// The first line that a resident reads. It responds with an empty line when it is ready, and starts the program at the
/// next line that it reads.
#[derive(Serialize, Deserialize)]
pub(super) struct Launch {
    pub(super) host: NodeId,
    pub(super) etc: Vec<(String, String)>,
    pub(super) words: Vec<OsString>,
}

/// A line that a resident writes once its program has started.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// The program's exit code, or the signal that ended the program.
    Status([Option<i32>; 2]),
    Files(KeptFiles),
}

fn send(mut channel: &UnixStream, report: &Report) -> io::Result<()> {
    channel.write_all((serde_json::to_string(report)? + "\n").as_bytes())
}

/// Runs this process as the resident of one program. Only `run` starts a resident.
pub fn serve_resident() -> Result<(), Error> {
    if getpid() != Pid::INIT {
        return Err(Error::failed("only `run` starts a resident"));
    }
    let mut channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut lines = BufReader::new(channel.try_clone()?).lines().map_while(Result::ok);
    let launch: Launch =
        serde_json::from_str(&lines.next().unwrap_or_default()).map_err(Error::failed)?;
    // The mounted files outlive their temporary folder.
    let etc = tempfile::tempdir()?;
    launch.etc.iter().try_for_each(|(name, text)| std::fs::write(etc.path().join(name), text))?;
    xorfabric_deploy::become_node(launch.host, etc.path())?;
    etc.close()?;
    writeln!(channel)?;

    let Some(((program, arguments), _)) = launch.words.split_first().zip(lines.next()) else {
        return Ok(());
    };
    let (out, scratch) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).process_group(0);
    command.envs(Program::environment(std::env::var_os("PATH"), out.path(), scratch.path())?);
    let mut child = command.spawn().map_err(Error::during(format!("run {}", program.display())))?;
    let (group, for_status) = (Pid::from_child(&child), channel.try_clone()?);
    let waiter = std::thread::spawn(move || {
        let status = child.wait().map_or([None; 2], |status| [status.code(), status.signal()]);
        send(&for_status, &Report::Status(status))
    });
    lines.for_each(drop);
    // The program may have ended long ago. Its orphans are this process's to reap.
    Program::stop(group, || {
        while waiter.is_finished() && matches!(wait(WaitOptions::NOHANG), Ok(Some(_))) {}
    });
    // The group of PID 1 stands for all other processes of this namespace. They must not wait for the run to read the files.
    let _ = kill_process_group(Pid::INIT, Signal::KILL);
    let _ = waiter.join();
    // The run may have been killed, and listen no more.
    let _ = send(&channel, &Report::Files(collect_files(out.path(), &mut { MOST_FILE_BYTES })));
    Ok(())
}
