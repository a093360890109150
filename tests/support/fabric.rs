//! A fabric under `up`, and stock programs on its hosts.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;

use crate::support::{Ended, command, finish, xorfabric};

/// It goes down when this is dropped.
pub(crate) struct Fabric {
    pub(crate) name: String,
}

impl Fabric {
    /// `xorfabric up ARGUMENTS`, under a name of its own.
    #[track_caller]
    pub(crate) fn up(arguments: &str) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("test{}x{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let fabric = Self { name };
        xorfabric(&format!("up {arguments} --name {}", fabric.name)).with_code(0);
        fabric
    }

    /// A program on a node. It is ended after a minute, whatever becomes of the test.
    pub(crate) fn on(&self, node: &str, program: &str) -> Command {
        command(&format!("exec {} {node} -- timeout 60 {program}", self.name))
    }

    #[track_caller]
    pub(crate) fn status(&self) -> Value {
        xorfabric(&format!("status {} --json", self.name)).with_code(0).json()
    }

    /// `xorfabric link NAME ARGUMENTS`, which must succeed.
    #[track_caller]
    pub(crate) fn link(&self, arguments: &str) {
        xorfabric(&format!("link {} {arguments}", self.name)).with_code(0);
    }

    /// Starts stock iperf3 between two hosts, with `flags` for the client.
    pub(crate) fn iperf3(&self, from: &str, to: &str, flags: &str) -> Transfer {
        let server =
            start_until(&mut self.on(to, "iperf3 --server --one-off --forceflush"), "listening");
        let mut client = self.on(from, &format!("iperf3 --client {to} --json {flags}"));
        Transfer { server, client: client.stdout(Stdio::piped()).spawn().unwrap() }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        finish(&mut command(&format!("down {}", self.name)));
    }
}

/// Starts a program, and returns once it has printed `word`. The rest of its output is thrown away.
#[track_caller]
pub(crate) fn start_until(command: &mut Command, word: &str) -> Child {
    let (reader, writer) = std::io::pipe().unwrap();
    let child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    // The command keeps its ends of the pipe until it is given others.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
    let mut before = Vec::new();
    let found =
        lines.by_ref().inspect(|line| before.push(line.clone())).any(|line| line.contains(word));
    assert!(found, "{command:?} ended without saying {word:?}:\n{}", before.join("\n"));
    std::thread::spawn(move || lines.for_each(drop));
    child
}

pub(crate) struct Transfer {
    server: Child,
    client: Child,
}

impl Transfer {
    /// The client's report, once both have ended.
    #[track_caller]
    pub(crate) fn report(mut self) -> Value {
        let report = Ended::from(self.client.wait_with_output().unwrap()).with_code(0).json();
        self.server.wait().unwrap();
        report
    }
}
