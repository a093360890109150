//! `router`: one router on interfaces that exist already.

mod events;
mod report;

use std::cell::RefCell;
use std::io::{self, Write};
use std::mem::replace;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use xorfabric_control::RouterFile;
use xorfabric_dataplane::{Attachment, Backend, Findings, LiveRouter, Nic};
use xorfabric_deploy::{Interface, Loan};
use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::{Invalid, build, may_group_thousands};

pub(crate) use self::events::{Event, Events};
use self::report::Report;
use crate::collector::Export;
use crate::document::{self, Document};
use crate::metrics::{self, Page};
use crate::{Error, console, cores, fabric, testbed};

/// In MiB. It is enough for the Internet's routes.
const LARGEST_FILE: u64 = 128;
/// One thread reads them all, and each costs the kernel memory for every frame of the UMEM.
const MOST_QUEUES: usize = 32;

/// The flags of `router`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RouterOptions {
    /// Print the counters as JSON.
    pub json: bool,
    /// A port on loopback, or an address, at which to serve Prometheus metrics.
    pub metrics: Option<String>,
    /// A folder of certificates, in place of the one that the file names.
    pub certificates: Option<PathBuf>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// The process that has started it, and with which it is to end.
    pub parent: Option<u32>,
}

/// Forwards as the file at `path` says, until a signal asks it to end, and then prints the
/// counters. SIGUSR1 shows them on standard error.
pub fn serve_router(path: &Path, options: &RouterOptions) -> Result<(), Error> {
    let (json, metrics) =
        (options.json, options.metrics.as_deref().map(metrics::address).transpose()?);
    if let Some(parent) = options.parent {
        set_parent_process_death_signal(Some(Signal::KILL)).map_err(io::Error::from)?;
        if getppid().is_none_or(|own| own.as_raw_pid() as u32 != parent) {
            return Err(Error::failed("its parent has ended"));
        }
    }
    let name = path.display().to_string();
    let bytes = document::read(path, LARGEST_FILE).map_err(|error| {
        Error::bad_input(format!("cannot read {name}: {error}"), "give a router file")
    })?;
    let (document, written) = Document::parse(name, &bytes, "port")?;
    if written.contains_key("name") || written.contains_key("control") {
        return testbed::serve_member(path, document, written, options);
    }
    let (file, interfaces, table) = load(&document, written)?;
    crate::collector::admit(file.collector().map(|(to, _)| to), options.allow_remote_collector)?;
    // From here on, a signal must not keep the interfaces from being given back.
    let events = Events::catch()?;
    let start = |backend| Running::start(&file, &interfaces, &table, backend);
    let (backend, running) = fabric::with_backend(file.backend, start);
    let running = running.map_err(unusable(backend))?;
    running.warn(&interfaces, file.cpus.len());
    tell_shortcomings(backend);
    if let Some((to, every)) = file.collector() {
        Export::start(to, running.router.report(every)?)?;
    }
    if let Some(address) = metrics {
        let (names, router) =
            (Vec::from_iter(file.interfaces().map(String::from)), Arc::downgrade(&running.router));
        let page = move || {
            Ok(Page::of_router(
                &names,
                &router.upgrade().ok_or(io::ErrorKind::NotConnected)?.stats()?,
            ))
        };
        tracing::info!("metrics are at http://{}/metrics", metrics::serve(address, page)?);
    }

    say_ready(json);
    let render = || {
        let report = Report::new(
            backend,
            &interfaces,
            running.router.attachments(),
            running.router.stats()?,
        );
        if json { console::to_json(&report) } else { Ok(report.to_string()) }
    };
    let outcome = running.watch(&interfaces, &events, || {
        render().map(|text| drop(io::stderr().write_all(text.as_bytes())))
    });
    console::print(render()?).and(outcome)
}

/// With nobody to read it, the router is still of use.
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

fn load(
    document: &Document,
    written: toml::Table,
) -> Result<(RouterFile, Vec<Interface>, IpTable), Error> {
    let blame = |invalid| document.blame(&invalid, &[] as &[(String, &str)]);
    let is_top = |key: &str| RouterFile::TOP_KEYS.contains(&key);
    let file: RouterFile =
        document::interpret(written, RouterFile::FORMAT, is_top).map_err(blame)?;
    // A file with the Internet's routes is read again only if it could have such a number.
    if document.text.split([' ', '\t', '\r', '\n', '=', ',', '}', '#']).any(may_group_thousands) {
        document::grouped::check::<RouterFile>(&document.text, |_| false).map_err(blame)?;
    }

    // A mistake in the file is told first, and on any machine.
    let found = find_interfaces(file.interfaces(), &Interface::all()?);
    let facts = found.iter().flatten().filter_map(|one| Some((one.mac?, one.mtu)));
    let table = file.table(&facts.collect::<Vec<_>>()).map_err(blame)?;
    let interfaces = cores::check("cpus", &file.cpus).and(found).map_err(blame)?;
    table.verify().map_err(Error::failed)?;
    Ok((file, interfaces, table))
}

/// Those of a file's ports, by their `names`.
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

struct Running {
    // The sockets close before their interfaces are given back.
    router: Arc<LiveRouter>,
    loans: RefCell<Vec<Loan>>,
}

impl Running {
    fn start(
        file: &RouterFile,
        interfaces: &[Interface],
        table: &IpTable,
        backend: Backend,
    ) -> io::Result<Self> {
        backend.check(table.common.max_frame())?;
        let is_xdp = backend == Backend::AfXdp;
        let borrow = |interface: &Interface| {
            let Interface { name, queues, .. } = interface;
            if is_xdp && *queues > MOST_QUEUES {
                return Err(io::Error::other(format!(
                    "{name}: queue {MOST_QUEUES}: at most {MOST_QUEUES} of its {queues} receive \
                     queues could be bound; give it fewer, as by `ethtool -L {name} combined 1`"
                )));
            }
            (interface.borrow(is_xdp))
                .map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
        };
        let loans = interfaces.iter().map(borrow).collect::<Result<_, _>>()?;
        let nic = |one: &Interface| {
            let (ring, busy_poll) = (file.ring, file.busy_poll);
            build!(Nic {
                name: one.name.clone(),
                is_veth: one.is_veth,
                queues: one.queues,
                ring,
                busy_poll
            })
        };
        let nics: Vec<_> = interfaces.iter().map(nic).collect();
        Ok(Self {
            router: Arc::new(LiveRouter::start(table, backend, &nics, &file.cpus)?),
            loans: RefCell::new(loans),
        })
    }

    fn warn(&self, interfaces: &[Interface], cores: usize) {
        for (interface, &attachment) in interfaces.iter().zip(self.router.attachments()) {
            let name = &interface.name;
            if attachment == Attachment::Generic && !interface.is_veth {
                tracing::warn!(
                    "{name}: its driver took no XDP program, so frames take the kernel's slower path"
                );
            }
            if interface.is_addressed {
                tracing::warn!(
                    "{name}: the kernel has an address there, but the router takes all frames"
                );
            }
        }
        if cores > 1 {
            tracing::warn!("cpus: one thread forwards, on any of these cores");
        }
    }

    /// Returns at a signal that ends the router, or with an error once an interface has gone.
    fn watch(
        &self,
        interfaces: &[Interface],
        events: &Events,
        show: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut known = vec![Findings::default(); interfaces.len()];
        loop {
            let event = events.next();
            for (port, found) in self.router.findings()?.into_iter().enumerate() {
                let (name, known) = (&interfaces[port].name, &mut known[port]);
                if found.unfinished_checksums && !replace(&mut known.unfinished_checksums, true) {
                    tracing::warn!(
                        "{name}: a peer sends unfinished checksums, so ping will work but TCP and UDP \
                         will not; switch off its checksum offload with `ethtool -K ITS_INTERFACE tx off`"
                    );
                }
                if found.polls_driver
                    && !replace(&mut known.polls_driver, true)
                    && let Err(error) =
                        self.loans.borrow_mut()[port].defer_interrupts(Path::new("/sys"))
                {
                    tracing::warn!("{name}: its interrupts stay on while it is polled: {error}");
                }
            }
            match event {
                Event::Show => show()?,
                Event::Look => check_present(interfaces)?,
                Event::End(outcome) => return outcome,
            }
        }
    }
}
