//! A program of `command` or `mpi`, in a guest.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use xorfabric_deploy::guest::{self, Family};
use xorfabric_deploy::{HOST_INTERFACE, host_drops, lock};

use super::{Init, report, shared, spawn};
use crate::Error;
use crate::guests::plan::{Event, name_of};
use crate::traffic::{KEPT_BYTES, Program, STOP_GRACE};

/// Runs `program` from its start to its stop.
pub(super) fn run<'scope>(
    init: &Init,
    program: &Program,
    scope: &'scope Scope<'scope, '_>,
) -> Result<(), Error> {
    let stream = program.stream;
    let (out, scratch) =
        (shared(&name_of(stream, "out")), format!("/dev/shm/{}", name_of(stream, "scratch")));
    fs::create_dir(&out)?;
    fs::create_dir(&scratch)?;
    // The tracer reaps all processes, so the shell says if the program is missing. Some programs close every
    // descriptor up to their limit, which takes a microsecond for each, so that is Linux's usual one and not init's.
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", r#"ulimit -Sn 1024; exec "$@""#, "xorfabric"])
        .args(&program.words)
        .process_group(0);
    // A yield would be one more poll to hold.
    command
        .env_clear()
        .env("OMPI_MCA_mpi_yield_when_idle", "0")
        .envs(init.plan.environment.iter().cloned());
    let path =
        init.plan.environment.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
    command.envs(Program::environment(path, &out, scratch.as_ref())?).env("TMPDIR", "/tmp");
    let [stdout, stderr] = ["stdout", "stderr"].map(|kind| {
        let ((from, to), file) = (io::pipe()?, File::create(shared(&name_of(stream, kind)))?);
        spawn(scope, move || keep(from, &file));
        io::Result::Ok(to)
    });
    command.stdin(Stdio::null()).stdout(stdout?).stderr(stderr?);
    init.tracer.adopt(&mut command)?;
    let family = Family::found()?;
    guest::run_first()?;

    let origin = *init.origin.wait();
    let until = |time| (origin + Duration::from(time)).saturating_duration_since(Instant::now());
    thread::sleep(until(program.start));
    let child = { command }.spawn()?;
    let (waiter, ended) = mpsc::channel();
    lock(&init.waiting).insert(child.id(), waiter);
    report(&Event::Started(stream))?;

    let mut status = ended.recv_timeout(until(program.stop)).ok();
    if status.is_none() {
        report(&Event::Stopped(stream))?;
        Program::stop(Pid::from_child(&child), || {});
        status = ended.recv_timeout(STOP_GRACE).ok();
    }
    report(&Event::Ended(
        stream,
        status.and_then(|own| own.code()),
        status.and_then(|own| own.signal()),
    ))?;
    report(&Event::Overflowed(host_drops(HOST_INTERFACE)?.udp_buffers))?;
    init.finish_one()?;
    thread::sleep(until(program.stop));
    Ok(family.kill()?)
}

/// Copies the start of a program's output to `file`. The rest only makes the file longer, which takes no room.
fn keep(mut output: PipeReader, mut file: &File) -> Result<(), Error> {
    guest::run_first()?;
    let (mut bytes, mut len) = (vec![0; 1 << 16], 0);
    while let count @ 1.. = output.read(&mut bytes)? {
        if len < KEPT_BYTES {
            io::Write::write_all(&mut file, &bytes[..count])?;
        } else {
            file.set_len(len + count as u64)?;
        }
        len += count as u64;
    }
    Ok(())
}
