//! The keys of a router file.

use std::fmt;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::num::NonZero;

use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer};
use xorfabric_proto::settings::{self, Backend, FlowControlKind};
use xorfabric_proto::{Bytes, Invalid, Rate, Time};

/// A router file, as it is written.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RouterFile {
    pub(super) format: i64,
    /// The kind of socket that the ports use.
    pub backend: Backend,
    /// The cores on which the router may forward. If the list is empty, the scheduler decides.
    pub cpus: Vec<usize>,
    /// The number of threads that forward.
    pub threads: usize,
    /// Whether the router busy-polls: it never sleeps, and runs the NIC drivers itself.
    pub busy_poll: bool,
    /// The number of frames that may wait in the kernel for each port.
    pub ring: usize,
    pub(super) neighbor_timeout: Time,
    pub(super) port: Vec<Port>,
    pub(super) route: Vec<Route>,
    pub(super) neighbor: Vec<Neighbor>,
    pub(super) flow_control: FlowControl,
    pub(super) ecn: settings::Ecn,
    pub(super) telemetry: Telemetry,
}

impl RouterFile {
    /// The version of the router file format.
    pub const FORMAT: i64 = 1;
    /// The keys that stand before any section.
    pub const TOP_KEYS: &[&str] =
        &["format", "backend", "cpus", "threads", "busy_poll", "ring", "neighbor_timeout"];

    /// Checks the key `threads` of this file, or of an agent's.
    pub fn check_threads(threads: usize) -> Result<(), Invalid> {
        const MOST: usize = 64;
        let invalid = || {
            Invalid::new(
                "threads",
                format!("a router cannot have {threads}"),
                format!("give 1 to {MOST}"),
            )
        };
        (1..=MOST).contains(&threads).then_some(()).ok_or_else(invalid)
    }

    /// Returns the address to which INT sinks send telemetry reports, if any, and N: one packet in N is reported.
    pub fn collector(&self) -> Option<(SocketAddr, u32)> {
        Some((self.telemetry.collector?, self.telemetry.report_every.get()))
    }

    /// Returns the interface name of each port.
    pub fn interfaces(&self) -> impl Iterator<Item = &str> {
        self.port.iter().map(|port| port.interface.as_str())
    }
}

impl Default for RouterFile {
    fn default() -> Self {
        Self {
            format: Self::FORMAT,
            backend: Backend::Auto,
            cpus: Vec::new(),
            threads: 1,
            busy_poll: false,
            ring: 2048,
            // RFC 4861 section 10.
            neighbor_timeout: Time::millis(30_000),
            port: Vec::new(),
            route: Vec::new(),
            neighbor: Vec::new(),
            flow_control: FlowControl::default(),
            ecn: settings::Ecn::default(),
            telemetry: Telemetry::default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct Port {
    pub(super) interface: String,
    pub(super) address: List<String>,
    pub(super) rate: Option<Rate>,
    pub(super) int: Option<List<Role>>,
    #[serde(default)]
    pub(super) priority_tag: bool,
    #[serde(default)]
    pub(super) trust: Trust,
}

/// What says the class of an arriving packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Trust {
    #[default]
    Dscp,
    /// The priority code point of its 802.1Q tag, if it has one.
    Pcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    Source,
    Transit,
    Sink,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct Route {
    pub(super) to: String,
    pub(super) via: List<String>,
    pub(super) interface: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct Neighbor {
    pub(super) address: String,
    pub(super) mac: String,
    pub(super) interface: Option<String>,
}

/// The `[flow_control]` section. Its keys are as in a scenario, but flow control is off by default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct FlowControl {
    pub(super) kind: Option<FlowControlKind>,
    pub(super) classes: Option<Vec<u8>>,
    pub(super) lossless: Option<Vec<u8>>,
    pub(super) buffer: Option<Bytes>,
    pub(super) xoff: Option<Bytes>,
    pub(super) xon: Option<Bytes>,
    pub(super) sharing: Option<settings::Sharing>,
    pub(super) reserve: Option<Bytes>,
    pub(super) alpha: Option<f64>,
    pub(super) watchdog: settings::Watchdog,
    pub(super) pause_encoding: settings::PauseEncoding,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct Telemetry {
    pub(super) int: bool,
    pub(super) udp_port: u16,
    pub(super) node_id: Option<u32>,
    pub(super) max_hops: u8,
    collector: Option<SocketAddr>,
    report_every: NonZero<u32>,
}

impl Default for Telemetry {
    fn default() -> Self {
        let settings::Telemetry { int, udp_port, collector, report_every, .. } =
            settings::Telemetry::default();
        Self { int, udp_port, node_id: None, max_hops: 8, collector, report_every }
    }
}

/// One string, or a list of them.
#[derive(Clone, Debug)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl<'de, T: DeserializeOwned> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T>(PhantomData<T>);

        impl<'de, T: DeserializeOwned> Visitor<'de> for Items<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a value in quotes, or a list of them in [brackets]")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                T::deserialize(StrDeserializer::new(text)).map(|item| vec![item])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        deserializer.deserialize_any(Items(PhantomData)).map(Self)
    }
}
