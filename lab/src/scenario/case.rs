//! A scenario that is ready to run.

use std::path::PathBuf;
use std::sync::Arc;

use xorfabric_control::{Plan, Plans};
use xorfabric_dataplane::{Daemon, ENGINE_LAG};
use xorfabric_proto::settings::Resolved;
use xorfabric_proto::{Invalid, Time};

use super::files::{Files, Input, Refusal};
use super::settings::{Engine, Processes, Scenario};
use super::stream::Stream;
use super::streams;
use super::supply::{Flows, Supply};
use super::topology_file::TopologyFile;
use super::watched::Watched;
use super::{carriers, failures, in_network};
use crate::error::Error;
use crate::registry::Registry;

/// A scenario that has passed its checks, with every default filled in and its tables built.
pub struct Case {
    pub(crate) scenario: Resolved<Scenario>,
    pub(crate) registry: Registry,
    pub(crate) plan: Arc<Plan>,
    pub(crate) streams: Vec<Stream>,
    pub(crate) warnings: Vec<String>,
    /// The scenario's own file, and those that it names.
    pub(crate) inputs: Vec<Input>,
    pub(crate) topology_file: Option<TopologyFile>,
    pub(crate) watched: Watched,
    /// Whether INT was asked for, and not only brought along by a mechanism.
    pub(crate) asks_for_int: bool,
    /// Where the guests' kernel should be, if that is known.
    pub(crate) guest_kernel: Option<PathBuf>,
}

impl Case {
    /// Returns whether a simulation would need guests.
    pub(crate) fn has_guests(&self) -> bool {
        self.streams.iter().any(|stream| stream.guest_key().is_some())
    }

    /// Returns whether a simulation must store the payloads of packets.
    pub(crate) fn needs_payloads(&self) -> bool {
        let common = &self.plan.tables.common;
        self.scenario.engine.payloads
            || self.scenario.telemetry.collector.is_some()
            || common.coding.is_some()
            || common.restores_packets()
            || common.has_groups
            || self.has_guests()
    }

    /// Checks `scenario` and plans its fabric. If `is_live` is `None`, only a multi-process fabric is planned as live.
    pub(super) fn new(
        mut scenario: Scenario,
        is_live: Option<bool>,
        mut files: Files,
        registry: &Registry,
        plans: &Plans,
    ) -> Result<Self, Refusal> {
        scenario.check()?;
        let (is_simulated, is_live_run) = (is_live == Some(false), is_live == Some(true));
        let reliable = scenario.reliable.clone();
        let is_live = is_live.unwrap_or(scenario.engine.processes == Processes::PerRouter);
        let mut warnings = scenario.choose_transports();
        let asks_for_int = scenario.telemetry.int;
        let topology_file = TopologyFile::expand(
            &mut scenario.topology,
            scenario.scale,
            &mut files,
            &mut warnings,
        )?;
        let numbers = topology_file.as_ref().map(|file| &file.numbers[..]);
        let classes = streams::classes(&scenario, numbers, &mut files)?;
        scenario.flow_control.classes.get_or_insert(classes);

        let mut settings = scenario.settings(is_live.then_some(ENGINE_LAG));
        let tiers = topology_file.as_ref().and_then(|file| file.tiers);
        settings.fault.extend(failures::of_matrices(&scenario, tiers, &mut files)?);
        let written_faults = scenario.fault.len();
        let mut plan =
            plans.plan(settings, &registry.routings, &registry.nodes).map_err(|invalid| {
                topology_file.iter().fold(invalid, |invalid, file| file.blame(invalid))
            })?;
        scenario.adopt(&plan.settings);
        scenario.fault.truncate(written_faults);
        if let Some(file) = &topology_file {
            scenario.topology.link.clone_from(&file.entries);
        }

        warnings.extend(plan.warnings.iter().cloned());
        let context = carriers::Context {
            plan: &plan,
            registry,
            numbers,
            files: &mut files,
            warnings: &mut warnings,
        };
        let streams = streams::resolve(&mut scenario, context)?;
        in_network::add_trees(&mut scenario, &streams, &mut plan, &mut warnings)?;
        carriers::check_credit(&scenario, &mut warnings)?;
        if let Some(host) = plan.host_that_loses_a_link()
            && let Some(stream) = streams.iter().find(|own| !own.is_in_adapters())
        {
            warnings.push(format!("a fault takes a link from {host}, and traffic `{}` does not move to its other links", stream.name));
        }
        // A run goes on for as long as a program does.
        let end = streams.iter().map(|stream| stream.stop.max(scenario.duration)).max();
        if let Some(last) =
            plan.tables.faults.last().filter(|last| end.is_some_and(|end| last.at > end))
        {
            warnings.push(format!(
                "the fault at {} comes after the traffic, so `run` may end before it",
                last.at
            ));
        }
        let usual_timeout = xorfabric_proto::table::Reliable::default()
            .timeout_for(plan.tables.adapters[0].paths.usual.base_rtt);
        let has_reliable_keys = reliable.window.is_some()
            || reliable.timeout.is_some_and(|timeout| timeout != usual_timeout);
        if has_reliable_keys
            && streams
                .iter()
                .filter_map(Stream::flows)
                .all(|own| own.tcp.is_some() || own.transport > 0)
        {
            warnings
                .push("`[reliable]` has no effect without flows that use that transport".into());
        }
        let Engine { threads, payloads, .. } = scenario.engine;
        let for_simulation = Engine { threads, payloads, ..Engine::default() };
        if is_simulated && (scenario.engine != for_simulation || scenario.adapter.offload) {
            warnings.push(
                "adapter.offload and all keys of `[engine]` but `threads` and `payloads` have no effect in a simulation"
                    .into(),
            );
        }
        let is_watched = scenario.telemetry.collector.is_some()
            || plan.tables.common.watchdog.is_some()
            || plan.tables.common.hellos.is_some_and(|hellos| !hellos.is_on_demand)
            || streams.iter().any(|own| own.guest_key().is_some());
        if is_simulated && threads > 1 && is_watched {
            warnings.push(
                "engine.threads has no effect in a simulation with guests, a collector, a watchdog or `routing.hello`".into(),
            );
        } else if is_live_run && payloads {
            warnings.push(
                "engine.payloads has no effect live, where payloads are always checked".into(),
            );
        }
        if scenario.guest != Default::default()
            && (is_live_run || streams.iter().all(|own| own.guest_key().is_none()))
        {
            warnings.push(
                "`[guest]` has no effect but on a `command`, `mpi` or TCP in a simulation".into(),
            );
        }
        let guest_kernel = match &scenario.guest.kernel {
            Some(given) => std::path::absolute(files.find("guest.kernel", given)).ok(),
            None => crate::guests::default_kernel(),
        };
        let has_list = |flows: &Flows| {
            flows.supply.listed().is_some() || matches!(flows.supply, Supply::Goal(_))
        };
        warnings.extend(scenario.scale.unused(
            topology_file.as_ref().is_some_and(|file| file.has_rates),
            topology_file.is_some() || streams.iter().filter_map(Stream::flows).any(has_list),
        ));
        let mut case = Self {
            watched: Watched::default(),
            scenario: Resolved::seal(scenario),
            registry: registry.clone(),
            plan: Arc::new(plan),
            streams,
            warnings,
            inputs: files.inputs,
            topology_file,
            asks_for_int,
            guest_kernel,
        };
        let report = &case.scenario.report;
        case.watched = Watched::new(
            &report.links,
            &report.flows,
            &case.plan,
            &case.streams,
            case.has_multihoming(),
        )?;
        Ok(case)
    }

    /// Returns an error if some traffic needs guests, and their kernel is missing.
    pub(super) fn check_simulated(&self) -> Result<(), Invalid> {
        let needs = self
            .streams
            .iter()
            .enumerate()
            .find_map(|(index, stream)| Some((index, stream.guest_key()?)));
        match (needs, &self.scenario.guest.kernel) {
            (None, _) => Ok(()),
            _ if self.guest_kernel.as_deref().is_some_and(crate::program::is_executable) => Ok(()),
            (_, Some(given)) => {
                let remedy = "give the path from the scenario's folder, or leave it out and run `xorfabric guest build`";
                Err(Invalid::new(
                    "guest.kernel",
                    format!("there is no executable file {given}"),
                    remedy,
                ))
            }
            (Some((index, key)), None) => Err(Invalid::new(
                format!("traffic[{index}].{key}"),
                "in virtual time this needs guests, whose kernel has not been built",
                "run `xorfabric guest build` once, or leave out `--sim`",
            )),
        }
    }

    /// Returns whether flows may have to move between the adapters of a host, or be striped over them.
    pub(crate) fn has_multihoming(&self) -> bool {
        let is_striped =
            self.streams.iter().filter_map(Stream::flows).any(|own| own.pins.is_striped);
        (is_striped || !self.plan.tables.faults.is_empty())
            && self.streams.iter().any(Stream::is_in_adapters)
            && self.plan.adapters().len() < self.plan.tables.adapters.len()
    }

    /// Logs the warnings about settings that were accepted, but may not do what was meant.
    pub fn warn(&self) {
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }

    /// Returns an error that shows the cycle, if the tables can deadlock.
    pub(crate) fn deadlock(&self) -> Result<(), Error> {
        let Some(cycle) = self.plan.deadlock() else { return Ok(()) };
        let channels: Vec<_> = cycle.iter().map(ToString::to_string).collect();
        let algorithm = &self.scenario.routing.algorithm;
        let when = match self.plan.cycle_from {
            Time::ZERO => String::new(),
            from => format!(" after the fault at {from}"),
        };
        let message =
            format!("the tables of `{algorithm}` can deadlock{when}: {}", channels.join(", "));
        Err(Error::deadlock(message).remedy(match self.scenario.routing.allow_deadlock {
            true => "`run` and `up` accept them, since `routing.allow_deadlock` is set",
            false => "`routing.algorithm = \"auto\"` is safe; `routing.allow_deadlock = true` runs these anyway",
        }))
    }

    /// Returns a control daemon that computes new tables after faults in this process.
    pub(crate) fn daemon(&self) -> Daemon {
        let plan = self.plan.clone();
        Box::new(move |report| plan.update(report).map_err(std::io::Error::other))
    }

    /// Returns the error of [`Self::deadlock`], unless the scenario sets `routing.allow_deadlock`.
    pub(crate) fn may_run(&self) -> Result<(), Error> {
        if self.scenario.routing.allow_deadlock { Ok(()) } else { self.deadlock() }
    }
}
