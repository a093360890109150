//! The config files of the processes that join a daemon: a router's agent, and a machine's traffic generator.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xorfabric_deploy::HOST_INTERFACE;
use xorfabric_deploy::rpc::endpoint::{Address, Dialer};
use xorfabric_proto::settings::Backend;
use xorfabric_proto::{HostId, Invalid, NodeId, RouterId};

pub(crate) const FORMAT: i64 = 1;

fn format() -> i64 {
    FORMAT
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AgentFile {
    #[serde(default = "format")]
    pub(crate) format: i64,
    pub(crate) name: NodeId,
    pub(crate) control: String,
    pub(crate) certificates: Option<PathBuf>,
    #[serde(default)]
    pub(crate) backend: Backend,
    #[serde(default)]
    pub(crate) cpus: Vec<usize>,
    pub(crate) threads: Option<usize>,
    #[serde(default)]
    pub(crate) busy_poll: bool,
    #[serde(default)]
    pub(crate) port: Vec<Port>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Port {
    pub(crate) interface: String,
    pub(crate) peer: NodeId,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HostsFile {
    #[serde(default = "format")]
    pub(crate) format: i64,
    pub(crate) control: String,
    pub(crate) certificates: Option<PathBuf>,
    /// Whether the daemon may start the programs of a traffic's `command` on this machine.
    #[serde(default)]
    pub(crate) commands: bool,
    #[serde(default)]
    pub(crate) host: Vec<Host>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Host {
    pub(crate) name: NodeId,
    /// The host's network namespace. Without one, the machine itself is the host.
    pub(crate) namespace: Option<String>,
    #[serde(default = "host_interface")]
    pub(crate) interface: String,
}

fn host_interface() -> String {
    HOST_INTERFACE.into()
}

/// Returns the index of the first item of `all` whose `key` equals that of an earlier item.
fn repeated<T, K: PartialEq>(all: &[T], key: impl Fn(&T) -> K) -> Option<usize> {
    (0..all.len()).find(|&at| all[..at].iter().any(|earlier| key(earlier) == key(&all[at])))
}

impl AgentFile {
    pub(crate) const TOP_KEYS: &[&str] =
        &["format", "name", "control", "certificates", "backend", "cpus", "threads", "busy_poll"];

    /// Checks what needs neither the machine nor the daemon, and returns the router that the file names.
    pub(crate) fn router(&self) -> Result<RouterId, Invalid> {
        self.threads.map(xorfabric_control::RouterFile::check_threads).transpose()?;
        let twice = |at: usize, key, value: &dyn std::fmt::Display| {
            Invalid::new(
                format!("port[{at}].{key}"),
                format!("an earlier port has {value}"),
                "give each its own",
            )
        };
        if let Some(at) = repeated(&self.port, |port| port.peer) {
            return Err(twice(at, "peer", &self.port[at].peer));
        } else if let Some(at) = repeated(&self.port, |port| port.interface.clone()) {
            return Err(twice(at, "interface", &self.port[at].interface));
        }
        let cause = format!("{} is a host", self.name);
        self.name
            .router()
            .ok_or_else(|| Invalid::new("name", cause, "give a router, such as \"r3\""))
    }

    /// Returns, for each of the router's `peers` in the fabric, the index of its `[[port]]` in the file.
    pub(crate) fn places(&self, peers: &[NodeId]) -> Result<Vec<usize>, Invalid> {
        let (name, all) =
            (self.name, peers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
        let remedy = format!("give it one [[port]] for each of {all}");
        if let Some(at) = self.port.iter().position(|port| !peers.contains(&port.peer)) {
            let cause =
                format!("in the daemon's fabric, {name} has no link to {}", self.port[at].peer);
            return Err(Invalid::new(format!("port[{at}].peer"), cause, remedy));
        }
        let place = |&peer: &NodeId| {
            let cause = format!("in the daemon's fabric, {name} has a link to {peer} too");
            self.port
                .iter()
                .position(|port| port.peer == peer)
                .ok_or_else(|| Invalid::new("name", cause, &remedy))
        };
        peers.iter().map(place).collect()
    }
}

impl HostsFile {
    pub(crate) const TOP_KEYS: &[&str] = &["format", "control", "certificates", "commands"];

    /// Checks the file, and returns the hosts that it lists.
    pub(crate) fn hosts(&self) -> Result<Vec<HostId>, Invalid> {
        if self.host.is_empty() {
            return Err(Invalid::new(
                "host",
                "the file has none",
                "add a [[host]] with its `name`",
            ));
        } else if let Some(at) = repeated(&self.host, |host| host.name) {
            let cause = format!("{} is there already", self.host[at].name);
            return Err(Invalid::new(format!("host[{at}].name"), cause, "list each once"));
        } else if let Some(at) = repeated(&self.host, |host| host.namespace.clone()) {
            let cause =
                "an earlier host has the same network, so their packets would bypass the fabric";
            return Err(Invalid::new(
                format!("host[{at}]"),
                cause,
                "give each its own `namespace`",
            ));
        }
        let host = |(at, host): (usize, &Host)| {
            let cause = format!("{} is a router", host.name);
            host.name.host().ok_or_else(|| {
                Invalid::new(format!("host[{at}].name"), cause, "give a host, such as \"h3\"")
            })
        };
        self.host.iter().enumerate().map(host).collect()
    }
}

/// Returns a dialer for the daemon at `control`. Paths in `file` are relative to its folder. `certificates` has the
/// flag's folder and then the file's, and the flag wins.
pub(crate) fn dialer(
    file: &Path,
    control: &str,
    certificates: [Option<&Path>; 2],
) -> Result<Dialer, Invalid> {
    let folder = file.parent().unwrap_or(file);
    let address = match control.parse() {
        Ok(Address::Unix(path)) => Address::Unix(folder.join(path)),
        other => other.map_err(|cause| {
            Invalid::new("control", cause, "give \"unix:PATH\" or \"tcp:HOST:PORT\"")
        })?,
    };
    let key = if certificates[1].is_some() { "certificates" } else { "control" };
    let certificates =
        certificates[0].map(Path::to_owned).or(certificates[1].map(|path| folder.join(path)));
    let remedy = "let `certificates` name a folder with the `ca.pem` and `client.pem` of `xorfabric certificates`";
    Dialer::new(address, certificates.as_deref()).map_err(|error| Invalid::new(key, error, remedy))
}
