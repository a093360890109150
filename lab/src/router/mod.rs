//! `router`: one router on interfaces that exist already.

mod report;

use std::cell::RefCell;
use std::io::{self, Write};
use std::mem::replace;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use xorfabric_control::RouterFile;
use xorfabric_dataplane::{Attachment, Backend, Findings, LiveRouter, Nic};
use xorfabric_deploy::{Interface, Loan};
use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::{Invalid, build};

use self::report::Report;
use crate::document::{self, Document};
use crate::{Error, console, cores, fabric};

/// In MiB. It is enough for the Internet's routes.
const LARGEST_FILE: u64 = 128;
/// One thread reads them all, and each costs the kernel memory for every frame of the UMEM.
const MOST_QUEUES: usize = 32;
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Forwards as the file at `path` says, until a signal asks it to end, and then prints the
/// counters. SIGUSR1 shows them on standard error.
pub fn serve_router(path: &Path, json: bool) -> Result<(), Error> {
    let (file, interfaces, table) = load(path)?;
    // From here on, a signal must not keep the interfaces from being given back.
    let signals = catch_signals().map_err(Error::during("catch signals"))?;
    let start = |backend| Running::start(&file, &interfaces, &table, backend);
    let (backend, running) = fabric::with_backend(file.backend, start);
    let running = running.map_err(|error| {
        let failed = Error::failed(format!("cannot use {backend}: {error}"));
        match error.kind() {
            io::ErrorKind::PermissionDenied => failed.remedy("run this with `sudo`"),
            io::ErrorKind::ResourceBusy => failed,
            _ => failed.remedy("`xorfabric doctor` says what this machine can do"),
        }
    })?;
    running.warn(&interfaces, file.cpus.len());

    // With nobody to read it, the router is still of use.
    let _ = if json { writeln!(io::stderr(), "ready") } else { writeln!(io::stdout(), "ready") };
    let render = || {
        let report = Report::new(
            backend,
            &interfaces,
            running.router.attachments(),
            running.router.stats()?,
        );
        if json { console::to_json(&report) } else { Ok(report.to_string()) }
    };
    let outcome = running.watch(&interfaces, &signals, || {
        render().map(|text| drop(io::stderr().write_all(text.as_bytes())))
    });
    console::print(render()?).and(outcome)
}

fn load(path: &Path) -> Result<(RouterFile, Vec<Interface>, IpTable), Error> {
    let name = path.display().to_string();
    let bytes = document::read(path, LARGEST_FILE).map_err(|error| {
        Error::bad_input(format!("cannot read {name}: {error}"), "give a router file")
    })?;
    let (document, written) = Document::parse(name, &bytes, "port")?;
    let blame = |invalid| document.blame(&invalid, &[] as &[(String, &str)]);
    let is_top = |key: &str| RouterFile::TOP_KEYS.contains(&key);
    let file: RouterFile =
        document::interpret(written, RouterFile::FORMAT, is_top).map_err(blame)?;

    // A mistake in the file is told first, and on any machine.
    let found = find_interfaces(&file, &Interface::all()?);
    let facts = found.iter().flatten().filter_map(|one| Some((one.mac?, one.mtu)));
    let table = file.table(&facts.collect::<Vec<_>>()).map_err(blame)?;
    let interfaces = cores::check("cpus", &file.cpus).and(found).map_err(blame)?;
    table.verify().map_err(Error::failed)?;
    Ok((file, interfaces, table))
}

fn find_interfaces(file: &RouterFile, all: &[Interface]) -> Result<Vec<Interface>, Invalid> {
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
    file.interfaces().enumerate().map(find).collect()
}

fn catch_signals() -> io::Result<Receiver<i32>> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1])?;
    let (caught, receiver) = mpsc::channel();
    let pass_on = move || signals.forever().try_for_each(|signal| caught.send(signal));
    std::thread::Builder::new().spawn(pass_on).map(|_| receiver)
}

struct Running {
    // The sockets close before their interfaces are given back.
    router: LiveRouter,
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
            router: LiveRouter::start(table, backend, &nics, &file.cpus)?,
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
        signals: &Receiver<i32>,
        show: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut known = vec![Findings::default(); interfaces.len()];
        loop {
            let signal = signals.recv_timeout(LOOK_EVERY);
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
            match signal {
                Ok(SIGUSR1) => show()?,
                Err(RecvTimeoutError::Timeout) => {}
                _ => return Ok(()),
            }
            if let Some(gone) = interfaces.iter().find(|interface| !interface.exists()) {
                let error = Error::failed(format!("{}: the interface has gone", gone.name));
                return Err(error.remedy("start the router again once it is back"));
            }
        }
    }
}
