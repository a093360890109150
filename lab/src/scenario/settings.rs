//! The keys of a scenario file, and their defaults.

use serde::{Deserialize, Serialize};
use xorfabric_proto::settings::EngineLag;
use xorfabric_proto::settings::{self, MechanismKeys, Settings};
use xorfabric_proto::{Invalid, Time};

use super::guest::Guest;
use super::traffic::Traffic;
use crate::import::Scale;

/// The version of the scenario format.
pub(super) const FORMAT: i64 = 1;
const MOST_FOLLOWED: u64 = 10_000_000;
const MOST_INTERVALS: u64 = 10_000;

/// A scenario file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scenario {
    /// The version of the format, 1.
    format: i64,
    /// The seed from which all random choices are derived.
    pub(crate) seed: u64,
    /// How long traffic is offered.
    pub(crate) duration: Time,
    /// The time at the start that latency and throughput leave out.
    pub(crate) warmup: Time,
    /// How long the fabric has to empty after `duration`.
    pub(crate) drain_timeout: Time,
    pub(crate) topology: settings::Topology,
    #[serde(skip_serializing_if = "Scale::is_usual")]
    pub(super) scale: Scale,
    pub(crate) engine: Engine,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) guest: Guest,
    pub(super) adapter: settings::Adapter,
    pub(crate) routing: settings::Routing,
    pub(crate) flow_control: settings::FlowControl,
    ecn: settings::Ecn,
    pub(super) rate_control: settings::RateControl,
    pub(crate) coding: settings::Coding,
    repair: settings::Repair,
    pub(crate) reliable: settings::Reliable,
    #[serde(skip_deserializing, skip_serializing_if = "MechanismKeys::is_empty")]
    #[schemars(skip)]
    pub(super) transport: MechanismKeys,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) queue: settings::Queue,
    pub(crate) telemetry: settings::Telemetry,
    pub(crate) report: Report,
    broadcast: settings::Broadcast,
    pub(super) fault: Vec<settings::Fault>,
    pub(crate) traffic: Vec<Traffic>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Implements the methods of `Scenario` that must name each section which describes the fabric.
macro_rules! fabric_sections {
    ($($section:ident),*) => {
        impl Default for Scenario {
            fn default() -> Self {
                Self {
                    format: FORMAT,
                    seed: 1,
                    duration: Time::millis(2000),
                    warmup: Time::ZERO,
                    drain_timeout: Time::millis(5000),
                    scale: Scale::default(),
                    engine: Engine::default(),
                    guest: Guest::default(),
                    report: Report::default(),
                    traffic: Vec::new(),
                    $($section: Default::default(),)*
                }
            }
        }

        impl Scenario {
            /// Returns the input for planning the fabric, for an engine that has this lag if it is `live`.
            pub(super) fn settings(&self, live: Option<EngineLag>) -> Settings {
                Settings {
                    seed: self.seed,
                    threads: self.engine.threads,
                    live,
                    is_multi_process: live.is_some() && self.engine.processes == Processes::PerRouter,
                    ring: self.engine.ring,
                    hosts_use_dctcp: self.guest.uses_dctcp() && live.is_none()
                        || self.traffic.iter().any(|own| own.congestion.as_deref() == Some("dctcp")),
                    has_spraying: self.traffic.iter().any(|own| own.uses("uet") && own.spray != Some(settings::Spray::None)),
                    $($section: self.$section.clone(),)*
                }
            }

            /// Takes over the defaults that planning has filled into `settings`.
            pub(super) fn adopt(&mut self, settings: &Settings) {
                self.engine.ring = settings.ring;
                $(self.$section = settings.$section.clone();)*
            }
        }
    };
}

fabric_sections!(
    topology,
    adapter,
    routing,
    flow_control,
    ecn,
    rate_control,
    coding,
    repair,
    reliable,
    transport,
    queue,
    telemetry,
    broadcast,
    fault
);

impl Scenario {
    /// Checks the keys that planning the fabric does not check.
    pub(super) fn check(&self) -> Result<(), Invalid> {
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
        let Report { followed, intervals, ref links, ref flows } = self.report;
        if intervals == 0 && links.len() + flows.len() > 0 {
            let cause = "with 0, there are no time series of the chosen links and flows";
            return Err(Invalid::new("report.intervals", cause, "give 1 or more"));
        }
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
        self.guest.check()?;
        self.scale.check()
    }

    /// Keeps a table under `[transport]` for exactly the registered transports that some traffic uses. Returns a
    /// warning for each table that was written but is unused.
    pub(super) fn choose_transports(&mut self) -> Vec<String> {
        let mut written = std::mem::take(&mut self.transport);
        let used = self.traffic.iter().filter_map(|traffic| traffic.transport.as_deref());
        for name in used.filter(|name| !["reliable", "tcp"].contains(name)) {
            self.transport
                .entry(name.into())
                .or_insert_with(|| written.remove(name).unwrap_or_default());
        }
        written
            .keys()
            .map(|name| {
                format!("`[transport.{name}]` has no effect without a traffic that uses it")
            })
            .collect()
    }
}

/// How a fabric runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Engine {
    pub(crate) backend: settings::Backend,
    pub(crate) wiring: Wiring,
    /// The number of threads among which the routers are split.
    pub(crate) threads: usize,
    /// Whether a simulation stores and checks the payloads even if no mechanism reads them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) payloads: bool,
    pub(crate) processes: Processes,
    /// In a multi-process fabric, the number of frames that may wait in the kernel for each port.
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
            payloads: false,
            processes: Processes::Shared,
            ring: None,
            cpus: Vec::new(),
            tolerance: None,
        }
    }
}

/// What a run records for its report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Report {
    /// About how many packets of each traffic are followed, to find where its tail latency arises.
    pub(crate) followed: u64,
    /// The number of intervals into which `duration` is cut for the time series.
    pub(crate) intervals: usize,
    /// The links whose time series are kept, each by its sender and its receiver.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) links: Vec<[String; 2]>,
    /// The flows whose time series are kept.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) flows: Vec<FlowChoice>,
}

impl Default for Report {
    fn default() -> Self {
        Self { followed: 20_000, intervals: 100, links: Vec::new(), flows: Vec::new() }
    }
}

/// Whether live routers share a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Processes {
    Shared,
    PerRouter,
}

/// What connects two routers in a live fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wiring {
    Veth,
    Memory,
}

/// One entry of `report.flows`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(
    untagged,
    expecting = "this names no flow, expected a flow's number, a traffic's name, or two hosts such as [\"h0\", \"h7\"]"
)]
pub(crate) enum FlowChoice {
    /// The flow with this number, counted from 0 in the order of their starts.
    Number(u32),
    /// Each pair of hosts of the traffic with this name.
    Traffic(String),
    /// All that the first host sends to the second.
    Hosts([String; 2]),
}
