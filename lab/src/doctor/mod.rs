//! `doctor`: what this machine can do, found by trying it.

mod interface;

use std::fmt;

use serde::Serialize;
use xorfabric_deploy::Privilege;

pub use self::interface::InterfaceDoctor;
use crate::console::{Console, Interrupt};
use crate::run::sim;
use crate::{Error, Override, Source, fabric, guests};

const TWO_ROUTERS: &str = "topology = { kind = 'mesh', dims = [2] }";

/// The findings about this machine.
#[derive(Serialize)]
pub struct Doctor {
    kernel: String,
    cpus: usize,
    /// `root`, `user namespace` or `none`.
    privilege: &'static str,
    af_xdp: Finding,
    af_packet: Finding,
    guests: Finding,
}

#[derive(Serialize)]
struct Finding {
    works: bool,
    reason: Option<String>,
}

impl Doctor {
    /// Starts a fabric of two routers on each backend, and simulates one with a guest. The process must not have started a thread.
    pub fn examine() -> Self {
        let privilege = fabric::acquire_privilege();
        let try_backend = |backend| {
            let reason = match &privilege {
                Ok(_) => start_fabric(backend).err().map(|error| error.to_string()),
                Err(error) => Some(error.to_string()),
            };
            Finding { works: reason.is_none(), reason }
        };
        Self {
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            af_xdp: try_backend("af_xdp"),
            af_packet: try_backend("af_packet"),
            guests: {
                let reason = boot_guest().err().map(|error| error.in_one_line());
                Finding { works: reason.is_none(), reason }
            },
            privilege: match privilege {
                Ok(Privilege::Root) => "root",
                Ok(_) => "user namespace",
                Err(_) => "none",
            },
        }
    }
}

fn start_fabric(backend: &str) -> Result<(), Error> {
    let source = Source::parse("doctor".into(), TWO_ROUTERS.as_bytes(), &Default::default())?;
    let case = source.load(&[Override::new("doctor", "engine.backend", backend)])?;
    let (tables, settings) = (&case.plan.tables, &case.scenario.engine);
    let namespaces = fabric::build_namespaces(tables, settings)?;
    fabric::start(tables.clone().into(), &case.registry, &namespaces, settings, case.daemon())
        .map(drop)
}

fn boot_guest() -> Result<(), Error> {
    if !guests::default_kernel().is_some_and(|kernel| kernel.exists()) {
        return Err(
            Error::failed("their kernel has not been built").remedy("run `xorfabric guest build`")
        );
    }
    let text =
        format!("{TWO_ROUTERS}\ntraffic = [{{ name = 'true', from = 'h0', command = 'true' }}]");
    let case = Source::parse("doctor".into(), text.as_bytes(), &Default::default())?
        .load_to_run(&[], false)?;
    let measured = sim::run(&case, &Console::new(Interrupt::default()).silent(), None)?;
    match (measured.fidelity.reasons.first(), measured.traffic[0].commands.as_deref()) {
        (None, Some([ended])) if ended.exit_code == Some(0) => Ok(()),
        (Some(reason), _) => Err(Error::failed(reason)),
        _ => Err(Error::failed("a guest boots, but cannot run `true`")),
    }
}

impl fmt::Display for Doctor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel     Linux {}", self.kernel)?;
        let remark = if self.cpus < 2 {
            " (a live run wants two: one for the engine, one for the hosts)"
        } else {
            ""
        };
        writeln!(f, "cores      {}{remark}", self.cpus)?;
        writeln!(f, "privilege  {}", self.privilege)?;
        for (name, finding) in
            [("af_xdp", &self.af_xdp), ("af_packet", &self.af_packet), ("guests", &self.guests)]
        {
            writeln!(f, "{name:10} {}", finding.reason.as_deref().unwrap_or("works"))?;
        }
        let advice = match (self.privilege, self.af_xdp.works || self.af_packet.works) {
            ("root", true) if !self.guests.works => {
                "`demo`, `run` and `up` work, but `--sim` cannot run programs."
            }
            ("root", true) => "Everything works: `demo`, `run` and `up`.",
            ("root", false) => "Only `--sim` works here.",
            (_, true) => "`demo` and `run` work, on af_packet. For af_xdp and for `up`, use sudo.",
            (_, false) => "Only `--sim` works for this user. For a live fabric, try sudo.",
        };
        writeln!(f, "\n{advice}")
    }
}
