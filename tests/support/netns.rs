//! Network namespaces with no way out, and routers and stock programs in them.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::{BINARY, Ended, finish};

/// It goes when this is dropped.
pub(crate) struct Netns {
    pub(crate) name: String,
}

impl Netns {
    /// Without `ipv6`, its kernel sends nothing of its own.
    pub(crate) fn new(ipv6: bool) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("test{}n{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        finish(Command::new("ip").args(["netns", "add", &name])).with_code(0);
        let netns = Self { name };
        for (setting, value) in [("disable_ipv6", u8::from(!ipv6)), ("accept_dad", 0)] {
            netns.set(&format!("ipv6/conf/default/{setting}"), value);
        }
        netns
    }

    /// Changes a setting under `/proc/sys/net`.
    pub(crate) fn set(&self, setting: &str, value: u8) {
        let path = format!("/proc/sys/net/{setting}");
        self.inside(|| std::fs::write(path, value.to_string()).unwrap());
    }

    /// A program in here, as the very process that is started. Keep it in a [`Process`].
    pub(crate) fn service(&self, program: &str) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]).args(program.split_whitespace());
        command
    }

    /// A program in here. It is ended after two minutes, whatever becomes of the test.
    pub(crate) fn command(&self, program: &str) -> Command {
        self.service(&format!("timeout --foreground 120 {program}"))
    }

    /// Runs programs, which are separated by semicolons, and gives what they print.
    #[track_caller]
    pub(crate) fn run(&self, programs: &str) -> String {
        let mut printed = String::new();
        for program in programs.split(';') {
            printed += &finish(&mut self.command(program)).with_code(0).stdout;
        }
        printed
    }

    /// Joins `ours` in here to `theirs` in `other` by a veth with these `options`, and brings it up.
    #[track_caller]
    pub(crate) fn join(&self, ours: &str, other: &Self, theirs: &str, options: &str) {
        let there = &other.name;
        self.run(&format!(
            "ip link add {ours} {options} type veth peer {theirs} {options} netns {there}"
        ));
        self.run(&format!("ip link set {ours} up"));
        other.run(&format!("ip link set {theirs} up"));
    }

    /// Does `work` on a thread in here.
    pub(crate) fn inside<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        let file = File::open(format!("/run/netns/{}", self.name)).unwrap();
        let moved = || {
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(moved).join().unwrap())
    }

    /// `xorfabric router` with a file that says `config`, and these `flags`. Keep the file until the
    /// router has read it.
    pub(crate) fn router_command(&self, config: &str, flags: &str) -> (Command, NamedTempFile) {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(config.as_bytes()).unwrap();
        let mut command = self.service("");
        command.args([BINARY, "router", "--config"]).arg(file.path());
        command.args(flags.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
        (command, file)
    }

    /// Returns once the router forwards.
    #[track_caller]
    pub(crate) fn router(&self, config: &str) -> Router {
        let (mut command, _file) = self.router_command(config, "--json");
        let mut child = command.spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let mut router = Router { process: Process(child), stderr, said: String::new() };
        while !router.said.ends_with("ready\n") {
            let read = router.stderr.read_line(&mut router.said).unwrap();
            assert!(read > 0, "the router ended:\n{}", router.said);
        }
        router
    }
}

impl Drop for Netns {
    fn drop(&mut self) {
        finish(Command::new("ip").args(["netns", "delete", &self.name]));
    }
}

/// A program that is asked to end when this is dropped.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    pub(crate) fn end(&mut self, signal: Signal) -> Option<i32> {
        if self.0.try_wait().unwrap().is_none() {
            // It may have been stopped.
            for signal in [signal, Signal::CONT] {
                kill_process(Pid::from_child(&self.0), signal).unwrap();
            }
        }
        self.0.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end(Signal::TERM);
    }
}

pub(crate) struct Router {
    pub(crate) process: Process,
    stderr: BufReader<ChildStderr>,
    said: String,
}

impl Router {
    /// Ends it by `signal`, if it has not ended by itself.
    pub(crate) fn end(mut self, signal: Signal) -> Ended {
        let mut pipe = self.process.0.stdout.take().unwrap();
        let printed = std::thread::spawn(move || std::io::read_to_string(&mut pipe).unwrap());
        let code = self.process.end(signal);
        self.stderr.read_to_string(&mut self.said).unwrap();
        Ended { code, stdout: printed.join().unwrap(), stderr: self.said }
    }

    /// Ends it, and gives its counters.
    #[track_caller]
    pub(crate) fn stop(self) -> Value {
        self.end(Signal::TERM).with_code(0).json()
    }
}
