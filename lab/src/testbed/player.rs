//! `hosts`: plays the hosts of one machine, in each run of a daemon that it joins.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use serde::Serialize;
use xorfabric_control::channel::{Ear, Mouth};
use xorfabric_dataplane::machine_instant;
use xorfabric_deploy::{Interface, Namespaces};
use xorfabric_proto::{Invalid, NodeId, Time};

use super::client::{self, Parting};
use super::file::{self, Host, HostsFile};
use super::greeting::{self, Briefing, Errand, Role};
use crate::document::{self, Document};
use crate::router::{self, Event, Events};
use crate::run::{Hosts, Intervals};
use crate::scenario::{Kind, Parcel};
use crate::traffic::{Sample, Tally, Tcp, Workload};
use crate::{Case, Error};

/// In MiB.
const LARGEST_FILE: u64 = 16;

/// Serves the hosts of the file at `path` until a signal ends it. `certificates` stand in for those that it names.
pub fn serve_hosts(path: &Path, certificates: Option<&Path>) -> Result<(), Error> {
    let name = path.display().to_string();
    let bytes = document::read(path, LARGEST_FILE).map_err(|error| {
        Error::bad_input(format!("cannot read {name}: {error}"), "give a file of hosts")
    })?;
    let (document, written) = Document::parse(name, &bytes, "host")?;
    let blame = |invalid| document.blame(&invalid, &[] as &[(String, &str)]);
    let file: HostsFile =
        document::interpret(written, file::FORMAT, |key| HostsFile::TOP_KEYS.contains(&key))
            .map_err(blame)?;
    let hosts = file.hosts().map_err(blame)?;
    let dialer = file::dialer(path, &file.control, [certificates, file.certificates.as_deref()])
        .map_err(blame)?;
    for (at, host) in file.host.iter().enumerate() {
        let remedy = "make its namespace and its link first, as `links.sh` does";
        mtu_of(host).map_err(|error| blame(Invalid::new(format!("host[{at}]"), error, remedy)))?;
    }

    xorfabric_deploy::allow_many_descriptors();
    let events = Events::catch()?;
    events.beside(move || {
        client::keep_joining(&dialer, |mouth, ear, is_in| {
            if let Briefing::Refused(cause) =
                greeting::greet(mouth, ear, Role::Hosts(hosts.clone()))?
            {
                return Err(Parting::turned_away(&dialer, cause));
            }
            *is_in = true;
            let Errand::Prepare(parcel) = ear.hear()? else { return Ok(()) };
            play(&file, parcel, mouth, ear).or_else(|error| {
                mouth.say(&Err::<(), _>(error.in_one_line()))?;
                Err(Parting::Refused(error))
            })
        })
    })?;
    router::say_ready(false);
    loop {
        if let Event::End(outcome) = events.next() {
            return outcome;
        }
    }
}

fn namespaces<'a>(hosts: impl IntoIterator<Item = &'a Host>) -> io::Result<Namespaces> {
    Namespaces::existing(&Vec::from_iter(
        hosts.into_iter().map(|host| (host.name, host.namespace.clone())),
    ))
}

fn mtu_of(host: &Host) -> io::Result<usize> {
    let all = namespaces([host])?.run(&[(host.name, ())], |()| Interface::all())?.remove(0);
    let found = all.into_iter().find(|interface| interface.name == host.interface);
    found.map(|own| own.mtu).ok_or_else(|| {
        io::Error::other(format!("{} has no interface {}", host.name, host.interface))
    })
}

/// Refuses a `case` that these `hosts` would play wrongly, or may not.
fn check(file: &HostsFile, hosts: &[&Host], case: &Case) -> Result<(), Error> {
    let is_here = |node: NodeId| hosts.iter().any(|host| host.name == node);
    let mut commands = case.streams.iter().filter(|stream| matches!(stream.kind, Kind::Command(_)));
    if let Some(stream) = commands
        .find(|stream| !file.commands && stream.senders.iter().any(|one| is_here(one.host.into())))
    {
        let error = Error::failed(format!("{} would run a program", stream.name));
        return Err(error.remedy(
            "if the daemon may do that, set `commands = true` in that machine's file of hosts",
        ));
    }
    // The kernel's DCTCP asks for ECN by itself. These namespaces are the user's, so their settings are only read.
    let mut tcp = case.streams.iter().filter_map(|stream| stream.flows()?.tcp.as_deref());
    let needs_ecn =
        xorfabric_deploy::needs_tcp_ecn(&case.plan.tables) && tcp.any(|name| name != "dctcp");
    for &host in hosts {
        let asks = |(): &()| xorfabric_deploy::asks_for_tcp_ecn();
        if needs_ecn && !namespaces([host])?.run(&[(host.name, ())], asks)?[0] {
            let error = Error::failed(format!(
                "the scenario marks, but TCP on {} does not ask for ECN",
                host.name
            ));
            return Err(error.remedy("run `sysctl net.ipv4.tcp_ecn=1` in each host's namespace"));
        }
        let (mtu, wanted) = (mtu_of(host)?, case.plan.tables.common.host_mtu);
        if mtu != wanted {
            let error = Error::failed(format!(
                "{} has an MTU of {mtu}, and the scenario {wanted}",
                host.name
            ));
            return Err(error.remedy("give it the scenario's"));
        }
    }
    Ok(())
}

fn unaddressed(error: Error) -> Error {
    match error.has_cause(Errno::ADDRNOTAVAIL) {
        true => {
            error.remedy("each `[[host]]` must name the namespace that has that host's address")
        }
        false => error,
    }
}

/// Takes part in one run.
fn play(file: &HostsFile, parcel: Parcel, mouth: &Mouth, ear: &mut Ear) -> Result<(), Error> {
    fn answer(mouth: &Mouth, value: impl Serialize) -> io::Result<()> {
        mouth.say(&Ok::<_, String>(value))
    }
    let case = &parcel.load()?;
    let (scenario, count) = (&case.scenario, case.plan.tables.adapters.len());
    let own: Vec<_> = file.host.iter().filter(|host| host.name.position(0) < count).collect();
    check(file, &own, case)?;
    let (namespaces, mut workload) = (namespaces(own.iter().copied())?, Workload::new(case));
    let tcp = Tcp::open(&mut workload, &namespaces).map_err(unaddressed)?;
    let tally = Tally::new(&case.streams, count, scenario.warmup..scenario.duration);
    let tally = tally.observing(Intervals::of(case), Sample::default());
    let interface_of = |node| {
        own.iter().filter(|host| host.name == node).map(|host| &host.interface[..]).collect()
    };
    let mut hosts =
        Hosts::open(case, (&namespaces, &interface_of), tally, None).map_err(unaddressed)?;
    answer(mouth, ())?;
    let Errand::Start(start) = ear.hear()? else { return Ok(()) };
    answer(mouth, ())?;

    let [is_idle, is_over, is_lost] = &[false; 3].map(AtomicBool::new);
    let mut listen = || {
        while let Errand::IsIdle = ear.hear().inspect_err(|_| is_lost.store(true, Relaxed))? {
            answer(mouth, is_idle.load(Relaxed))?;
        }
        is_over.store(true, Relaxed);
        io::Result::Ok(())
    };
    let look = |_| {
        if is_lost.load(Relaxed) {
            Err(Error::failed("the daemon has left the run"))
        } else {
            Ok(())
        }
    };
    std::thread::scope(|scope| {
        let listener = std::thread::Builder::new().spawn_scoped(scope, &mut listen)?;
        let performed = hosts.perform((tcp, machine_instant(Time::nanos(start))), &look, |own| {
            is_idle.store(own, Relaxed);
            Ok(is_over.load(Relaxed))
        });
        is_idle.store(true, Relaxed);
        let listened = listener.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        performed.and(listened.map_err(Error::from))
    })?;
    let (played, _) = hosts.finish()?;
    answer(mouth, (played, workload.tcp_part()))?;
    // The daemon hangs up once it has all.
    let _ = ear.hear::<Errand>();
    Ok(())
}
