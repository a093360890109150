//! `hosts`: the traffic generator for the hosts of one machine. It joins a daemon, and takes part in each of its runs.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use serde::Serialize;
use xorfabric_dataplane::machine_instant;
use xorfabric_deploy::handshake::{self, JoinReply, Role};
use xorfabric_deploy::rpc::channel::{Receiver, Sender};
use xorfabric_deploy::{Interface, Namespaces};
use xorfabric_proto::{Invalid, NodeId, Time};

use super::generators::Command;
use crate::agent_file::{self, Host, HostsFile};
use crate::document::{self, Document};
use crate::joining::{self, Disconnect};
use crate::router::{self, Event, Events};
use crate::scenario::Kind;
use crate::traffic::{FlowList, Hosts, Intervals, Sample, Tally, Tcp};
use crate::{Case, Error, Registry};

/// The largest file of hosts, in MiB.
const LARGEST_FILE: u64 = 16;

/// Generates traffic for the hosts of the file at `path` until a signal ends the process. `certificates` replaces the
/// folder that the file names.
pub fn serve_hosts(
    registry: &Registry,
    path: &Path,
    certificates: Option<&Path>,
) -> Result<(), Error> {
    let name = path.display().to_string();
    let bytes = document::read(path, LARGEST_FILE).map_err(|error| {
        Error::bad_input(format!("cannot read {name}: {error}"), "give a file of hosts")
    })?;
    let (document, written) = Document::parse(name, &bytes, "host")?;
    let blame = |invalid| document.blame(&invalid, &[] as &[(String, &str)]);
    let file: HostsFile =
        document::interpret(written, agent_file::FORMAT, |key| HostsFile::TOP_KEYS.contains(&key))
            .map_err(blame)?;
    let hosts = file.hosts().map_err(blame)?;
    let dialer =
        agent_file::dialer(path, &file.control, [certificates, file.certificates.as_deref()])
            .map_err(blame)?;
    for (at, host) in file.host.iter().enumerate() {
        let remedy = "make its namespace and its link first, as `links.sh` does";
        mtu_of(host).map_err(|error| blame(Invalid::new(format!("host[{at}]"), error, remedy)))?;
    }

    xorfabric_deploy::allow_many_descriptors();
    let events = Events::catch()?;
    let registry = registry.clone();
    events.beside(move || {
        joining::keep_joining(&dialer, |sender, receiver, is_in| {
            if let JoinReply::Refused(cause) =
                handshake::greet(sender, receiver, Role::Hosts(hosts.clone()))?
            {
                return Err(Disconnect::turned_away(&dialer, cause));
            }
            *is_in = true;
            let Command::Prepare(bundle) = receiver.receive()? else { return Ok(()) };
            bundle
                .load(&registry)
                .and_then(|case| generate(&file, &case, sender, receiver))
                .or_else(|error| {
                    sender.send(&Err::<(), _>(error.in_one_line()))?;
                    Err(Disconnect::Refused(error))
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

/// Returns an error if these `hosts` would run `case` wrongly, or are not allowed to run its programs.
fn check(file: &HostsFile, hosts: &[&Host], case: &Case) -> Result<(), Error> {
    let is_here = |node: NodeId| hosts.iter().any(|host| host.name == node);
    let mut commands =
        case.streams.iter().filter(|stream| matches!(stream.kind, Kind::Command { .. }));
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

/// The most bytes of programs' files in a machine's report, which must fit in one message.
const MOST_SENT_FILE_BYTES: u64 = 32 << 20;

fn unaddressed(error: Error) -> Error {
    match error.has_cause(Errno::ADDRNOTAVAIL) {
        true => {
            error.remedy("each `[[host]]` must name the namespace that has that host's address")
        }
        false => error,
    }
}

/// Takes part in one run.
fn generate(
    file: &HostsFile,
    case: &Case,
    sender: &Sender,
    receiver: &mut Receiver,
) -> Result<(), Error> {
    fn answer(sender: &Sender, value: impl Serialize) -> io::Result<()> {
        sender.send(&Ok::<_, String>(value))
    }
    let (scenario, count) = (&case.scenario, case.plan.tables.adapters.len());
    let own: Vec<_> = file.host.iter().filter(|host| host.name.position(0) < count).collect();
    check(file, &own, case)?;
    let (namespaces, flow_list) = (namespaces(own.iter().copied())?, FlowList::new(case));
    let tcp = Tcp::open(flow_list.tcp_plan(|host| namespaces.has(host)), &namespaces)
        .map_err(unaddressed)?;
    let tally = Tally::new(&case.streams, count, scenario.warmup..scenario.duration);
    let tally = tally.observing(Intervals::of(case), &case.watched.flows, Sample::default());
    let interface_of = |node| {
        own.iter().filter(|host| host.name == node).map(|host| &host.interface[..]).collect()
    };
    let mut hosts =
        Hosts::open(case, (&namespaces, &interface_of), tally, None).map_err(unaddressed)?;
    answer(sender, ())?;
    let Command::Start(start) = receiver.receive()? else { return Ok(()) };
    answer(sender, ())?;

    let [is_idle, is_over, is_lost] = &[false; 3].map(AtomicBool::new);
    let mut listen = || {
        while let Command::IsIdle =
            receiver.receive().inspect_err(|_| is_lost.store(true, Relaxed))?
        {
            answer(sender, is_idle.load(Relaxed))?;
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
        let performed = hosts.run((tcp, machine_instant(Time::nanos(start))), &look, |own| {
            is_idle.store(own, Relaxed);
            Ok(is_over.load(Relaxed))
        });
        is_idle.store(true, Relaxed);
        let listened = listener.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        performed.and(listened.map_err(Error::from))
    })?;
    let (mut generated, _) = hosts.finish()?;
    let mut room = MOST_SENT_FILE_BYTES;
    generated.programs.iter_mut().for_each(|(_, ended)| ended.files.fit(&mut room));
    answer(sender, generated)?;
    // The daemon closes the connection once it has all reports.
    let _ = receiver.receive::<Command>();
    Ok(())
}
