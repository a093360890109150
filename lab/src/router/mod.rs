//! `router`: one router on interfaces that exist already.

mod agent;
pub(crate) mod checks;
mod events;
mod following;
mod process;
mod report;

use std::cell::RefCell;
use std::io::{self, Write};
use std::mem::replace;
use std::path::Path;
use std::sync::Arc;

use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use xorfabric_control::RouterFile;
use xorfabric_dataplane::{Attachment, Backend, Findings, LiveRouter};
use xorfabric_deploy::{Interface, InterfaceGuard};
use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::{Bytes, may_group_thousands};

pub(crate) use self::events::{Event, Events};
pub use self::process::RouterOptions;
use self::process::{check_present, tell_shortcomings, unusable};
pub(crate) use self::process::{find_interfaces, say_ready};
use self::report::Report;
use crate::collector::Export;
use crate::document::{self, Document};
use crate::{Error, Registry, console, cores, fabric, metrics};

/// The largest router file, in MiB. It is enough for the Internet's routes.
const LARGEST_FILE: u64 = 128;
/// Forwards as the file at `path` says, until a signal asks it to end, and then prints the
/// counters. SIGUSR1 shows them on standard error.
pub fn serve_router(
    registry: &Registry,
    path: &Path,
    options: &RouterOptions,
) -> Result<(), Error> {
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
        return agent::serve_agent(registry, path, document, written, options);
    }
    let (file, interfaces, table) = load(&document, written)?;
    crate::collector::admit(file.collector().map(|(to, _)| to), options.allow_remote_collector)?;
    // From here on, a signal must not keep the interfaces from being restored.
    let events = Events::catch()?;
    let start = |backend| Running::start(&file, &interfaces, &table, backend);
    let (backend, running) = fabric::with_backend(file.backend, start);
    let running = running.map_err(unusable(backend))?;
    running.warn(&interfaces, &file);
    let (router, followed) = (Arc::downgrade(&running.router), interfaces.clone());
    events.beside(move || match following::follow(&router, &followed) {
        Ok(()) => Error::failed("the engine has stopped"),
        Err(error) => Error::during("follow the interfaces")(error),
    })?;
    tell_shortcomings(backend);
    if let Some((to, every)) = file.collector() {
        Export::start(to, running.router.report(every)?)?;
    }
    let names = Vec::from_iter(file.interfaces().map(String::from));
    let router = Arc::downgrade(&running.router);
    metrics::export(registry, metrics, move || {
        let stats = router.upgrade().ok_or(io::ErrorKind::NotConnected)?.stats()?;
        metrics::publish_router(&names, &stats);
        Ok(())
    })?;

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

fn load(
    document: &Document,
    written: toml::Table,
) -> Result<(RouterFile, Vec<Interface>, IpTable), Error> {
    let blame = |invalid| document.blame(&invalid, &[] as &[(String, &str)]);
    let is_top = |key: &str| RouterFile::TOP_KEYS.contains(&key);
    let read = |table| document::interpret::<RouterFile>(table, RouterFile::FORMAT, is_top);
    let file = read(written).map_err(blame)?;
    // A file can be huge, so it is parsed again only if it could have a number with grouped digits.
    if document.text.split([' ', '\t', '\r', '\n', '=', ',', '}', '#']).any(may_group_thousands) {
        document::grouped::check(&document.text, read, |_| false).map_err(blame)?;
    }

    // A mistake in the file is reported first, and on any machine.
    let found = find_interfaces(file.interfaces(), &Interface::all()?);
    let facts = found.iter().flatten().filter_map(|one| Some((one.mac?, one.mtu)));
    let mut table = file.table(&facts.collect::<Vec<_>>()).map_err(blame)?;
    let interfaces = cores::check("cpus", &file.cpus).and(found).map_err(blame)?;
    checks::check_pauses(&table.common, &interfaces).map_err(blame)?;
    for (port, interface) in table.ports.iter_mut().zip(&interfaces) {
        let frames = interface.device(file.ring, false).frames_beyond_ring(file.threads);
        port.table.headroom += Bytes::new((frames * table.common.max_frame()) as u64);
    }
    table.verify().map_err(Error::failed)?;
    Ok((file, interfaces, table))
}

struct Running {
    // The sockets must close before the guards restore their interfaces.
    router: Arc<LiveRouter>,
    guards: RefCell<Vec<InterfaceGuard>>,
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
            let name = &interface.name;
            if let Some(cause) = checks::too_many_queues(interface, file.threads).filter(|_| is_xdp)
            {
                return Err(io::Error::other(cause));
            }
            (interface.borrow(is_xdp))
                .map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
        };
        let guards = interfaces.iter().map(borrow).collect::<Result<_, _>>()?;
        let nics: Vec<_> =
            interfaces.iter().map(|one| one.device(file.ring, file.busy_poll)).collect();
        Ok(Self {
            router: Arc::new(LiveRouter::start(table, backend, &nics, &file.cpus)?),
            guards: RefCell::new(guards),
        })
    }

    fn warn(&self, interfaces: &[Interface], file: &RouterFile) {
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
        if file.cpus.len() > 1 && file.threads == 1 {
            tracing::warn!(
                "cpus: one thread forwards, on any of these cores; for one on each, set `threads`"
            );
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
                for address in found.duplicates.iter().filter(|own| !known.duplicates.contains(own))
                {
                    tracing::warn!(
                        "{name}: another node on the link has {address}, so the router does not use it"
                    );
                }
                known.duplicates = found.duplicates;
                if found.polls_driver
                    && !replace(&mut known.polls_driver, true)
                    && let Err(error) =
                        self.guards.borrow_mut()[port].defer_interrupts(Path::new("/sys"))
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
