//! What a router's process does whether it is standalone or an agent.

use std::io::{self, Write};
use std::path::PathBuf;

use xorfabric_dataplane::Backend;
use xorfabric_deploy::Interface;
use xorfabric_proto::Invalid;

use crate::Error;

/// The flags of `router`.
#[derive(Clone, Debug, Default)]
pub struct RouterOptions {
    /// Print the counters as JSON.
    pub json: bool,
    /// A port on loopback, or an address, at which to serve Prometheus metrics.
    pub metrics: Option<String>,
    /// A folder of certificates, in place of the one that the file names.
    pub certificates: Option<PathBuf>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// The id of the parent process. The router ends when that process does.
    pub parent: Option<u32>,
}

/// Prints "ready". A failed write is ignored, since the router is of use even if nobody reads its output.
pub(crate) fn say_ready(is_json: bool) {
    let _ = if is_json { writeln!(io::stderr(), "ready") } else { writeln!(io::stdout(), "ready") };
}

pub(crate) fn tell_shortcomings(backend: Backend) {
    backend.shortcomings().iter().for_each(|lack| tracing::info!("{lack}"));
}

pub(crate) fn unusable(backend: Backend) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let failed = Error::failed(format!("cannot use {backend}: {error}"));
        match error.kind() {
            io::ErrorKind::PermissionDenied => failed.remedy("run this with `sudo`"),
            io::ErrorKind::ResourceBusy => failed,
            _ => failed.remedy("`xorfabric doctor` says what this machine can do"),
        }
    }
}

/// Fails if any of the `interfaces` has gone.
pub(crate) fn check_present<'a>(
    interfaces: impl IntoIterator<Item = &'a Interface>,
) -> Result<(), Error> {
    interfaces.into_iter().find(|interface| !interface.exists()).map_or(Ok(()), |gone| {
        let error = Error::failed(format!("{}: the interface has gone", gone.name));
        Err(error.remedy("start the router again once it is back"))
    })
}

/// Returns the interfaces with the `names` that a file's ports give, from among `all`.
pub(crate) fn find_interfaces<'a>(
    names: impl Iterator<Item = &'a str>,
    all: &[Interface],
) -> Result<Vec<Interface>, Invalid> {
    let usable: Vec<_> = all.iter().filter(|one| one.mac.is_some()).map(|one| &one.name).collect();
    let find = |(index, name): (usize, &str)| {
        let key = format!("port[{index}].interface");
        match all.iter().find(|one| one.name == name) {
            Some(found) if found.mac.is_some() => Ok(found.clone()),
            Some(_) => {
                let cause = format!("{name} is no Ethernet interface");
                Err(Invalid::new(key, cause, "give a NIC, a veth or a tap"))
            }
            None if usable.is_empty() => {
                let cause = format!("there is no interface `{name}`");
                Err(Invalid::new(key, cause, "make it first, or start the router in its namespace"))
            }
            None => Err(Invalid::unknown(key, "interface", name, &usable)),
        }
    };
    names.enumerate().map(find).collect()
}
