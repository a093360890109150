//! Scenarios: the file, what the command line changes in it, and its checks.

pub mod examples;
mod files;
mod flows;

mod overrides;
mod schema;
mod senders;
mod source;
mod streams;
mod topology_file;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xorfabric_control::Plan;
use xorfabric_dataplane::Daemon;
use xorfabric_proto::settings::{self, Settings};
use xorfabric_proto::{Invalid, Time, build};

pub(crate) use files::Input;
pub(crate) use flows::{Flows, Supply};
pub use overrides::Override;
pub use schema::scenario_schema;
pub(crate) use senders::Sender;
pub(crate) use source::Parcel;
pub use source::Source;
pub(crate) use streams::{Arrivals, Burst, Kind, Stream, Traffic};

use self::files::{Files, Refusal};
use self::topology_file::TopologyFile;
use crate::Error;
use crate::import::Scale;

/// The version of the scenario format.
const FORMAT: i64 = 1;
const MOST_FOLLOWED: u64 = 10_000_000;
const MOST_INTERVALS: u64 = 10_000;

/// A scenario file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scenario {
    /// The version of the format, 1.
    format: i64,
    /// All that is random follows from it.
    pub(crate) seed: u64,
    /// For how long traffic is offered.
    pub(crate) duration: Time,
    /// The start that latency and throughput leave out.
    pub(crate) warmup: Time,
    /// How long the fabric then has to empty.
    pub(crate) drain_timeout: Time,
    pub(crate) topology: settings::Topology,
    #[serde(skip_serializing_if = "Scale::is_usual")]
    scale: Scale,
    pub(crate) engine: Engine,
    adapter: settings::Adapter,
    pub(crate) routing: settings::Routing,
    pub(crate) flow_control: settings::FlowControl,
    ecn: settings::Ecn,
    rate_control: settings::RateControl,
    pub(crate) coding: settings::Coding,
    repair: settings::Repair,
    pub(crate) reliable: settings::Reliable,
    pub(crate) telemetry: settings::Telemetry,
    pub(crate) report: Report,
    broadcast: settings::Broadcast,
    fault: Vec<settings::Fault>,
    pub(crate) traffic: Vec<Traffic>,
}

impl Default for Scenario {
    fn default() -> Self {
        let Settings {
            topology,
            adapter,
            routing,
            flow_control,
            ecn,
            rate_control,
            coding,
            repair,
            reliable,
            telemetry,
            ..
        } = Settings::default();
        Self {
            format: FORMAT,
            seed: 1,
            duration: Time::millis(2000),
            warmup: Time::ZERO,
            drain_timeout: Time::millis(5000),
            topology,
            scale: Scale::default(),
            engine: Engine::default(),
            adapter,
            routing,
            flow_control,
            ecn,
            rate_control,
            coding,
            repair,
            reliable,
            telemetry,
            report: Report::default(),
            broadcast: settings::Broadcast::default(),
            fault: Vec::new(),
            traffic: Vec::new(),
        }
    }
}

impl Scenario {
    /// Checks what the daemon is not told.
    fn check(&self) -> Result<(), Invalid> {
        if self.duration == Time::ZERO {
            return Err(Invalid::new("duration", "it cannot be 0", "give a time such as \"2s\""));
        } else if self.warmup >= self.duration {
            let cause =
                format!("{} leaves nothing of the duration, {}", self.warmup, self.duration);
            return Err(Invalid::new("warmup", cause, "shorten `warmup`, or lengthen `duration`"));
        } else if self.engine.threads == 0 {
            return Err(Invalid::new("engine.threads", "it cannot be 0", "give 1 or more"));
        } else if self.engine.tolerance == Some(Time::ZERO) {
            return Err(Invalid::new(
                "engine.tolerance",
                "it cannot be 0",
                "give a time such as \"1ms\"",
            ));
        }
        let Report { followed, intervals } = self.report;
        for (key, count, most) in
            [("followed", followed, MOST_FOLLOWED), ("intervals", intervals as u64, MOST_INTERVALS)]
        {
            if count > most {
                return Err(Invalid::new(
                    format!("report.{key}"),
                    format!("{count} is too many"),
                    format!("give 0 to {most}"),
                ));
            }
        }
        if self.telemetry.collector.is_some_and(|to| to.port() == 0) {
            return Err(Invalid::new(
                "telemetry.collector",
                "port 0 is reserved",
                "give the collector's port",
            ));
        }
        self.scale.check()
    }

    /// Exchanges the sections that describe the fabric with those of `settings`.
    fn swap_sections(&mut self, settings: &mut Settings) {
        macro_rules! swap {
            ($($section:ident),*) => { $(std::mem::swap(&mut self.$section, &mut settings.$section);)* };
        }
        swap!(
            topology,
            adapter,
            routing,
            flow_control,
            ecn,
            rate_control,
            coding,
            repair,
            reliable,
            telemetry,
            broadcast,
            fault
        );
    }
}

/// How a live fabric runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Engine {
    pub(crate) backend: settings::Backend,
    pub(crate) wiring: Wiring,
    /// The threads among which the routers are split.
    pub(crate) threads: usize,
    pub(crate) processes: Processes,
    /// With a process for each router, the frames that may wait in the kernel for each port.
    pub(crate) ring: Option<usize>,
    /// The core of each thread, or of each router's process, in turn.
    pub(crate) cpus: Vec<usize>,
    /// The p99 lateness that a faithful run may have. By default, the RTT of a full frame on the paths in use.
    pub(crate) tolerance: Option<Time>,
}

impl Default for Engine {
    fn default() -> Self {
        Self {
            backend: settings::Backend::Auto,
            wiring: Wiring::Veth,
            threads: 1,
            processes: Processes::Shared,
            ring: None,
            cpus: Vec::new(),
            tolerance: None,
        }
    }
}

/// What a run records for its report.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Report {
    /// About how many packets of each traffic are followed, to find where its tail went.
    pub(crate) followed: u64,
    /// The intervals into which `duration` is cut, for figures over time.
    pub(crate) intervals: usize,
}

impl Default for Report {
    fn default() -> Self {
        Self { followed: 20_000, intervals: 100 }
    }
}

/// Whether live routers share a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Processes {
    Shared,
    PerRouter,
}

/// What joins two routers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wiring {
    Veth,
    Memory,
}

/// A scenario that has passed its checks, with every default filled in and its tables built.
pub struct Case {
    pub(crate) scenario: Scenario,
    pub(crate) plan: Arc<Plan>,
    pub(crate) streams: Vec<Stream>,
    pub(crate) warnings: Vec<String>,
    /// The scenario's own file, and those that it names.
    pub(crate) inputs: Vec<Input>,
    pub(crate) topology_file: Option<TopologyFile>,
    /// Whether INT was asked for, and not only brought along by a mechanism.
    pub(crate) asks_for_int: bool,
}

impl Case {
    /// Where nobody says whether it `is_live`, it is only if its routers are processes of their own.
    fn new(
        mut scenario: Scenario,
        is_live: Option<bool>,
        mut files: Files,
    ) -> Result<Self, Refusal> {
        scenario.check()?;
        let Engine { threads, processes, ring, .. } = scenario.engine;
        let is_simulated = is_live == Some(false);
        let reliable = scenario.reliable.clone();
        let is_live = is_live.unwrap_or(processes == Processes::PerRouter);
        let is_apart = is_live && processes == Processes::PerRouter;
        let (mut warnings, asks_for_int) = (Vec::new(), scenario.telemetry.int);
        let topology_file = TopologyFile::expand(
            &mut scenario.topology,
            scenario.scale,
            &mut files,
            &mut warnings,
        )?;
        let numbers = topology_file.as_ref().map(|file| &file.numbers[..]);
        let classes = streams::classes(&scenario, numbers, &mut files)?;
        scenario.flow_control.classes.get_or_insert(classes);

        let mut settings =
            build!(Settings { seed: scenario.seed, threads, is_live, is_apart, ring });
        scenario.swap_sections(&mut settings);
        let plan = Plan::new(settings).map_err(|invalid| {
            topology_file.iter().fold(invalid, |invalid, file| file.blame(invalid))
        })?;
        scenario.swap_sections(&mut plan.settings.clone());
        scenario.engine.ring = plan.settings.ring;
        if let Some(file) = &topology_file {
            scenario.topology.link.clone_from(&file.entries);
        }

        warnings.extend(plan.warnings.iter().cloned());
        if let Some(last) = plan
            .tables
            .faults
            .last()
            .filter(|last| last.at > scenario.duration && !scenario.traffic.is_empty())
        {
            warnings.push(format!(
                "the fault at {} comes after the traffic, so `run` may end before it",
                last.at
            ));
        }
        let context =
            streams::Context { plan: &plan, numbers, files: &mut files, warnings: &mut warnings };
        let streams = streams::resolve(&mut scenario, context)?;
        let usual_timeout = xorfabric_proto::table::Reliable::default()
            .timeout_for(plan.tables.adapters[0].paths.usual.round_trip);
        let has_reliable_keys = reliable.window.is_some()
            || reliable.timeout.is_some_and(|timeout| timeout != usual_timeout);
        if has_reliable_keys
            && streams.iter().filter_map(Stream::flows).all(|own| own.tcp.is_some())
        {
            warnings
                .push("`[reliable]` has no effect without flows that use that transport".into());
        }
        if is_simulated && (scenario.engine != Engine::default() || scenario.adapter.offload) {
            warnings.push("`[engine]` and adapter.offload have no effect in a simulation".into());
        }
        let has_list = |flows: &Flows| matches!(flows.supply, Supply::Listed(_));
        warnings.extend(scenario.scale.unused(
            topology_file.as_ref().is_some_and(|file| file.has_rates),
            topology_file.is_some() || streams.iter().filter_map(Stream::flows).any(has_list),
        ));
        Ok(Self {
            scenario,
            plan: Arc::new(plan),
            streams,
            warnings,
            inputs: files.inputs,
            topology_file,
            asks_for_int,
        })
    }

    /// Refuses traffic that needs a kernel.
    fn check_simulated(&self) -> Result<(), Invalid> {
        self.streams.iter().enumerate().try_for_each(|(index, stream)| {
            let (key, cause, remedy) = match &stream.kind {
                Kind::Command(_) => {
                    ("command", "a program cannot run in virtual time", "leave out `--sim`")
                }
                Kind::Flows(Flows { tcp: Some(_), .. }) => (
                    "transport",
                    "the kernel's TCP cannot run in virtual time",
                    "leave out `--sim`, or use `reliable`",
                ),
                _ => return Ok(()),
            };
            Err(Invalid::new(format!("traffic[{index}].{key}"), cause, remedy))
        })
    }

    /// Logs what was accepted but may not do what was meant.
    pub fn warn(&self) {
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }

    /// An error that shows the cycle, if the tables can deadlock.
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

    /// The daemon of a fabric that `run` plays, which is in this process.
    pub(crate) fn daemon(&self) -> Daemon {
        let plan = self.plan.clone();
        Box::new(move |report| plan.update(report).map_err(std::io::Error::other))
    }

    /// Like [`Self::deadlock`], unless the scenario allows that.
    pub(crate) fn may_run(&self) -> Result<(), Error> {
        if self.scenario.routing.allow_deadlock { Ok(()) } else { self.deadlock() }
    }
}

#[cfg(test)]
pub(crate) mod testing {
    use super::{Source, Stream};

    /// The streams of a scenario of two seconds on four hosts, whose one traffic has these keys.
    pub(crate) fn streams(keys: &str) -> Vec<Stream> {
        let text =
            format!("topology = {{ kind='mesh', dims=[4] }}\ntraffic = [{{ name='t', {keys} }}]");
        Source::parse("test".into(), text.as_bytes()).unwrap().load(&[]).unwrap().streams
    }
}
