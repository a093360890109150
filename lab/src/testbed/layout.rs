//! `testbed`: all that each machine needs, written from a scenario.

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use xorfabric_control::Plan;
use xorfabric_deploy::HOST_INTERFACE;
use xorfabric_deploy::rpc::endpoint::Address;
use xorfabric_deploy::rpc::tls;
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::ip;
use xorfabric_proto::{NodeId, PortId, RouterId, address};

use crate::agent_file::{AgentFile, FORMAT, Host, HostsFile, Port};
use crate::{Case, Error, Override, Source, report};

const USUAL_PORT: u16 = 7700;
const CERTIFICATES: &str = "certificates";
const SCRIPT: &str = include_str!("../../../deploy/links.sh");
/// The bytes that a tunnel adds, over IPv4 and over IPv6: the outer IP, UDP and VXLAN headers, and the inner Ethernet
/// header with its tag.
const TUNNEL_OVERHEAD: [usize; 2] = [20 + 8 + 8 + 18, 40 + 8 + 8 + 18];

/// The flags of `testbed`.
#[derive(Clone, Debug, Default)]
pub struct LayoutOptions {
    /// The `KEY=VALUE` overrides for the scenario.
    pub set: Vec<String>,
    /// The machines, each as `NAME=ADDRESS`.
    pub machines: Vec<String>,
    /// The routers that are placed by the user, each as `ROUTER=MACHINE`. Other routers are spread evenly.
    pub places: Vec<String>,
    /// Where the daemon will listen, if not on the first machine.
    pub control: Option<String>,
    /// The prefix of the hosts' namespaces, each of which is called `NAME-HOST`.
    pub name: String,
    /// The folder to make.
    pub out: PathBuf,
}

struct Layout<'a> {
    case: &'a Case,
    tables: &'a Tables,
    machines: Vec<(&'a str, IpAddr)>,
    /// For each router, the index of its machine.
    machine_of: Vec<usize>,
    control: String,
    name: &'a str,
}

/// Returns whether `name` is safe in a path, and as a word of the shell.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= 48
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn machines(flags: &[String]) -> Result<Vec<(&str, IpAddr)>, Error> {
    let mut machines = Vec::<(&str, IpAddr)>::new();
    for flag in flags {
        let bad = |cause: &str, remedy: &str| {
            Error::bad_input(format!("--machine {flag}: {cause}"), remedy)
        };
        let pair = flag
            .split_once('=')
            .and_then(|(name, address)| Some((name, address.parse::<IpAddr>().ok()?)));
        let (name, address) = pair
            .ok_or_else(|| bad("this is no name and IP address", "write it as in a=192.0.2.1"))?;
        if !is_plain(name) || name == CERTIFICATES {
            return Err(bad(
                "this cannot name its folder",
                "use letters, digits, `-`, `_` and `.`",
            ));
        } else if !(address.is_loopback() || ip::is_one_host(address))
            || address.is_ipv6() && ip::is_link_local(address)
        {
            return Err(bad(
                "no tunnel can lead to this address",
                "give the one at which the other machines reach it",
            ));
        } else if machines.iter().any(|other| other.0 == name || other.1 == address) {
            return Err(bad("another machine has this name or address", "give each its own"));
        } else if machines.iter().any(|other| other.1.is_ipv4() != address.is_ipv4()) {
            return Err(bad(
                "a tunnel cannot join IPv4 to IPv6",
                "give all machines addresses of one version",
            ));
        }
        machines.push((name, address));
    }
    match machines.is_empty() {
        true => {
            Err(Error::bad_input("there is no machine", "give each, as in `--machine a=192.0.2.1`"))
        }
        false => Ok(machines),
    }
}

fn placement(
    plan: &Plan,
    machines: &[(&str, IpAddr)],
    flags: &[String],
) -> Result<Vec<usize>, Error> {
    let mut machine_of = plan.placement(machines.len());
    for flag in flags {
        let (router, machine) = flag.split_once('=').unwrap_or((flag, ""));
        let router = plan.find_node("--place", router).map_err(Error::from_flag)?.router();
        let (router, machine) =
            router.zip(machines.iter().position(|known| known.0 == machine)).ok_or_else(|| {
                let remedy =
                    format!("write it as in r0={}; a host is where its router is", machines[0].0);
                Error::bad_input(format!("--place {flag}: this is no router and machine"), remedy)
            })?;
        machine_of[router.index()] = machine;
    }
    Ok(machine_of)
}

/// Writes a folder with the certificates and a subfolder for each machine. Returns the instructions for the user.
pub fn write_layout(source: &Source, options: &LayoutOptions) -> Result<String, Error> {
    let sets = [Override::from_sets(&options.set)?, vec![Override::per_router()]].concat();
    let (case, machines) = (source.load(&sets).inspect(Case::warn)?, machines(&options.machines)?);
    case.may_run()?;
    let usual = || format!("tcp:{}", SocketAddr::new(machines[0].1, USUAL_PORT));
    let control = options.control.clone().unwrap_or_else(usual);
    let remedy = "give `tcp:HOST:PORT`, where all machines reach the daemon";
    let address = control
        .parse::<Address>()
        .map_err(|cause| Error::bad_input(format!("--control: {cause}"), remedy))?;
    if matches!(address, Address::Unix(path) if path.is_relative()) {
        return Err(Error::bad_input(
            "--control: each machine's folder would have its own socket",
            "give its whole path",
        ));
    } else if !is_plain(&options.name) {
        let message = format!("--name: {:?} cannot name a namespace", options.name);
        return Err(Error::bad_input(message, "use letters, digits, `-`, `_` and `.`"));
    }
    let machine_of = placement(&case.plan, &machines, &options.places)?;
    let layout = Layout {
        case: &case,
        tables: &case.plan.tables,
        machines,
        machine_of,
        control,
        name: &options.name,
    };

    // The folder appears whole or not at all, and can replace only an empty folder.
    let out = &options.out;
    let write = || {
        let parent = std::path::absolute(out)?.parent().map(Path::to_owned).unwrap_or_default();
        fs::create_dir_all(&parent)?;
        let draft = tempfile::Builder::new().prefix(".testbed").tempdir_in(parent)?;
        layout.write(draft.path()).and_then(|()| fs::rename(draft.path(), out))
    };
    write().map_err(|error| {
        Error::bad_input(
            format!("cannot write {}: {error}", out.display()),
            "choose a new folder for `--out`",
        )
    })?;
    Ok(layout.summary(out))
}

fn interface(router: NodeId, peer: NodeId) -> String {
    format!("{router}-{peer}")
}

fn write_toml(path: PathBuf, file: &impl Serialize) -> io::Result<()> {
    fs::write(path, toml::to_string(file).map_err(io::Error::other)?)
}

impl Layout<'_> {
    fn machine(&self, node: NodeId) -> usize {
        self.machine_of[self.tables.thread_of(node)]
    }

    fn nodes_on(&self, machine: usize) -> impl Iterator<Item = NodeId> {
        self.tables.nodes().map(|(node, _)| node).filter(move |&node| self.machine(node) == machine)
    }

    fn namespace(&self, host: NodeId) -> String {
        format!("{}-{host}", self.name)
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        tls::make_certificates(&folder.join(CERTIFICATES))?;
        for (machine, (name, _)) in
            self.machines.iter().enumerate().filter(|(at, _)| self.machine_of.contains(at))
        {
            let own = folder.join(name);
            fs::create_dir(&own)?;
            for file in [tls::AUTHORITY, tls::CLIENT] {
                fs::copy(folder.join(CERTIFICATES).join(file), own.join(file))?;
            }
            for router in self.nodes_on(machine).filter_map(NodeId::router) {
                write_toml(own.join(format!("{router}.toml")), &self.router_file(router))?;
            }
            let host = |name| Host {
                name,
                namespace: Some(self.namespace(name)),
                interface: HOST_INTERFACE.into(),
            };
            let host: Vec<_> =
                self.nodes_on(machine).filter(|node| node.host().is_some()).map(host).collect();
            if !host.is_empty() {
                let (control, certificates) = (self.control.clone(), Some(".".into()));
                write_toml(
                    own.join("hosts.toml"),
                    &HostsFile { format: FORMAT, control, certificates, commands: false, host },
                )?;
            }
            fs::write(
                own.join("links.sh"),
                self.script(machine, RandomState::new().hash_one(machine)),
            )?;
            fs::set_permissions(own.join("links.sh"), Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    fn router_file(&self, router: RouterId) -> AgentFile {
        let peers = self.tables.routers[router.index()].ports.iter().map(|port| port.peer);
        AgentFile {
            format: FORMAT,
            name: router.into(),
            control: self.control.clone(),
            certificates: Some(".".into()),
            backend: self.case.scenario.engine.backend,
            cpus: Vec::new(),
            threads: None,
            busy_poll: false,
            port: peers
                .map(|peer| Port { interface: interface(router.into(), peer), peer })
                .collect(),
        }
    }

    fn script(&self, machine: usize, mark: u64) -> String {
        let common = &self.tables.common;
        let mut lines = vec![
            format!("mark=xorfabric-{mark:016x}"),
            format!(
                "fabric_mtu={} host_mtu={} ttl={}",
                common.fabric_mtu, common.host_mtu, common.host_ttl
            ),
            format!(
                "offload={} ipv6={}",
                if common.offload { "on" } else { "off" },
                common.carries_ipv6()
            ),
            format!("tcp_ecn={}", xorfabric_deploy::needs_tcp_ecn(self.tables)),
        ];
        for (number, (link, _)) in (1..).zip(self.tables.links()) {
            let [near, far] = match link.ends() {
                [a, b] if self.machine(a) == machine => [a, b],
                [a, b] if self.machine(b) == machine => [b, a],
                _ => continue,
            };
            let own = interface(near, far);
            lines.push(if far.host().is_some() {
                let mac =
                    address::mac(far, PortId::new(0)).map(|byte| format!("{byte:02x}")).join(":");
                let ([v4, v6], [via4, via6]) = (address::both(far), address::both(near));
                format!("host {own} {} {mac} {v4} {via4} {v6} {via6}", self.namespace(far))
            } else if self.machine(far) == machine {
                format!("veth {own} {}", interface(far, near))
            } else {
                format!(
                    "tunnel {own} {number} {} {}",
                    self.machines[machine].1,
                    self.machines[self.machine(far)].1
                )
            });
        }
        format!("{SCRIPT}{}\n", lines.join("\n"))
    }

    fn summary(&self, out: &Path) -> String {
        let row = |(machine, (name, address)): (usize, &(&str, IpAddr))| {
            let count = |is_host| {
                self.nodes_on(machine).filter(|node| node.host().is_some() == is_host).count()
            };
            let leaves = |[a, b]: [usize; 2]| (a == machine) != (b == machine);
            let tunnels = self
                .tables
                .links()
                .filter(|(link, _)| leaves(link.ends().map(|end| self.machine(end))));
            let counts =
                [count(false), count(true), tunnels.count()].map(|count| count.to_string());
            [name.to_string(), address.to_string()].into_iter().chain(counts).collect()
        };
        let header = ["machine", "address", "routers", "hosts", "tunnels"];
        let table = report::table(2, &header, self.machines.iter().enumerate().map(row));
        let mtu = self.tables.common.fabric_mtu
            + TUNNEL_OVERHEAD[usize::from(self.machines[0].1.is_ipv6())];
        let (control, certificates) = (&self.control, out.join(CERTIFICATES));
        format!(
            "{table}\nCopy each machine its folder from {}. Tunnels need an MTU of {mtu} between the machines. On each, as root:\n  \
             ./links.sh up\n  xorfabric router --config ROUTER.toml    # for each router\n  xorfabric hosts --config hosts.toml\n\
             Then, where the daemon is to be:\n  xorfabric run SCENARIO --listen {control} --certificates {}\n",
            out.display(),
            certificates.display()
        )
    }
}
