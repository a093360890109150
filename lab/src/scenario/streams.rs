//! `[[traffic]]`: as it is written, and as the streams of packets, flows or programs that it stands for.

use std::collections::BTreeSet;

use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize};
use xorfabric_control::{Pattern, Plan};
use xorfabric_proto::random::Rng;
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::wire::reliable::HEADERS_LEN;
use xorfabric_proto::{Bytes, Invalid, Lane, Rate, Time};

use super::files::{Files, Refusal};
use super::flows::{self, Flows, Supply, Transport};
use super::{Scenario, Sender, senders};
use crate::import::Hosts;
use crate::traffic::{Map, probe};

/// Each has a record until the run ends.
const MOST_FLOWS: f64 = 20e6;
/// Not the machine's own default, which differs from one to the next.
const USUAL_CONGESTION: &str = "cubic";

const USUAL_SIZE: u64 = 1500;
/// A source may offer more than its link takes, but this much more is a slip, such as 80 for 80%.
const HIGHEST_LOAD: f64 = 10.0;

/// One `[[traffic]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Traffic {
    /// What results call it.
    pub(crate) name: String,
    /// 0 to 7.
    #[serde(skip_serializing_if = "Option::is_none")]
    class: Option<u8>,
    /// When it starts.
    #[serde(default)]
    start: Time,
    /// When it stops, if before the end. Flows that are still running then are given up.
    stop: Option<Time>,
    /// The sources.
    #[schemars(with = "Option<super::schema::Hosts>")]
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Option::is_none")]
    pub(super) from: Option<Vec<String>>,
    /// The destinations, over which each source spreads evenly.
    #[schemars(with = "Option<super::schema::Hosts>")]
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Option::is_none")]
    pub(super) to: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pattern: Option<Pattern>,
    /// The IP bits per second of each source.
    #[serde(skip_serializing_if = "Option::is_none")]
    rate: Option<Rate>,
    /// Or that as a share of `topology.host_rate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    load: Option<f64>,
    /// The IP bytes of a packet.
    #[serde(serialize_with = "size_as_number", skip_serializing_if = "Option::is_none")]
    size: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arrivals: Option<Arrivals>,
    #[serde(skip_serializing_if = "Option::is_none")]
    burst: Option<Burst>,
    /// Flows in place of packets.
    #[serde(skip_serializing_if = "Option::is_none")]
    flows: Option<flows::Written>,
    #[serde(skip_serializing_if = "Option::is_none")]
    transport: Option<Transport>,
    /// The kernel's congestion control, under TCP.
    #[serde(skip_serializing_if = "Option::is_none")]
    congestion: Option<String>,
    /// A program to run on each source, live only.
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<Program>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(
    untagged,
    expecting = "this is no command, expected a line for the shell, or a list of a program and its arguments"
)]
enum Program {
    Line(String),
    Words(Vec<String>),
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Arrivals {
    #[default]
    Constant,
    Poisson,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { on = \"5ms\", off = \"20ms\" }")]
pub(crate) struct Burst {
    pub(crate) on: Time,
    pub(crate) off: Time,
}

fn one_or_more<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let items = value.as_array().map_or(std::slice::from_ref(&value), |items| items);
    let names: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
    let refusal =
        || format!("`{value}` names no hosts, expected a host such as \"h0\", or a list of them");
    names.map(Some).ok_or_else(|| de::Error::custom(refusal()))
}

fn size_as_number<S: serde::Serializer>(
    size: &Option<Bytes>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    size.map(Bytes::get).serialize(serializer)
}

/// What a traffic is made of.
#[derive(Debug)]
pub(crate) enum Kind {
    Packets,
    Flows(Flows),
    /// A program and its arguments.
    Command(Vec<String>),
}

/// A traffic that has passed its checks.
#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// `None` where each flow has its own.
    pub(crate) class: Option<u8>,
    /// IP bytes of each full packet.
    pub(crate) size: usize,
    /// IP bits per second of each sender while it is on, if anything arrives at a rate.
    pub(crate) bps: Option<f64>,
    pub(crate) arrivals: Arrivals,

    pub(crate) burst: Option<Burst>,
    pub(crate) start: Time,
    /// When its running flows are given up, or never.
    pub(crate) give_up: Time,
    /// No later than the scenario's duration, or for a program the end of its drain.
    pub(crate) stop: Time,
    /// Those of packets are adapters. A list of flows has none.
    pub(crate) senders: Vec<Sender>,
}

impl Stream {
    pub(crate) fn is_packets(&self) -> bool {
        matches!(self.kind, Kind::Packets)
    }

    pub(crate) fn flows(&self) -> Option<&Flows> {
        if let Kind::Flows(flows) = &self.kind { Some(flows) } else { None }
    }

    /// The mean nanoseconds between one sender's packets or flows.
    pub(crate) fn gap(&self) -> Option<f64> {
        let bytes =
            self.flows().map_or(self.size as f64, |flows| flows.supply.mean_ip_bytes(self.size));
        self.bps.map(|bps| bytes * 8e9 / bps)
    }

    /// The hosts that send.
    pub(crate) fn source_count(&self) -> usize {
        match self.flows().map(|flows| &flows.supply) {
            Some(Supply::Listed(all)) => {
                all.iter().map(|flow| flow.ends[0]).collect::<BTreeSet<_>>().len()
            }
            _ => self.senders.len(),
        }
    }

    /// At most so many flows are to be expected.
    fn flow_count(&self) -> f64 {
        match (self.flows().map(|flows| &flows.supply), self.gap()) {
            (None, _) => 0.0,
            (Some(Supply::Listed(all)), _) => all.len() as f64,
            (_, gap) => {
                self.senders.len() as f64
                    * gap.map_or(1.0, |gap| (self.stop - self.start).as_nanos() as f64 / gap)
            }
        }
    }

    /// Why it may not do what was meant.
    fn doubt(&self, scenario: &Scenario) -> Option<String> {
        let (span, end) = (self.stop - self.start, scenario.duration + scenario.drain_timeout);
        let (supply, host_rate) =
            (self.flows().map(|flows| &flows.supply), scenario.topology.host_rate?);
        if self.source_count() == 0 {
            return Some("sends nothing: no host has a living partner but itself".into());
        } else if span == Time::ZERO {
            return Some("sends nothing: it starts after the duration".into());
        } else if let Some(Supply::Listed(all)) = supply
            && let late @ 1.. = all.iter().filter(|flow| flow.start >= span).count()
        {
            let last = self.start + all.iter().map(|flow| flow.start).max()?;
            return Some(format!(
                "leaves out {late} of its {} flows: they start up to {last}, and it stops at {}; raise `duration`",
                all.len(),
                self.stop
            ));
        } else if let Some(largest) = supply
            .filter(|_| self.give_up == Time::NEVER)
            .map(Supply::largest)
            .filter(|&largest| host_rate != Rate::UNLIMITED && host_rate.time_for(largest) > end)
        {
            return Some(format!(
                "has flows of up to {}, which cannot finish: they send until `drain_timeout` is over",
                Bytes::new(largest)
            ));
        }
        let rate = Rate::bps(self.bps? as u64);
        let senders = if self.is_packets() { 1 } else { self.senders.len() };
        (self.gap()? > span.as_nanos() as f64 * senders as f64).then(|| {
            format!(
                "may send nothing: {rate} per second is too slow for one {}",
                if self.is_packets() { "packet" } else { "flow" }
            )
        })
    }
}

/// The default classes: 0, and those that the traffic or its lists name. The hosts are not known yet, but for
/// their `numbers` in a file.
pub(super) fn classes(
    scenario: &Scenario,
    numbers: Option<&[u64]>,
    files: &mut Files,
) -> Result<Vec<u8>, Invalid> {
    let mut classes = BTreeSet::from([0]);
    for (index, traffic) in scenario.traffic.iter().enumerate() {
        if let Some(class) = traffic.class.filter(|&class| usize::from(class) >= Lane::COUNT) {
            return Err(Invalid::new(
                format!("traffic[{index}].class"),
                format!("there is no class {class}"),
                "give 0 to 7",
            ));
        }
        classes.extend(traffic.class);
        // What is wrong with a list is said when it is read again, for the real hosts.
        let hosts = Hosts { count: u16::MAX.into(), numbers };
        if let Some(mut flows) =
            traffic.flows.clone().filter(|flows| flows.is_listed() && traffic.class.is_none())
            && let Ok(flows) = flows.resolve(
                &format!("traffic[{index}].flows"),
                (hosts, scenario.scale),
                files,
                &mut Vec::new(),
            )
            && let Supply::Listed(all) = flows.supply
        {
            classes.extend(all.iter().filter_map(|flow| flow.class));
        }
    }
    Ok(classes.into_iter().collect())
}

/// What a traffic is checked against.
pub(super) struct Context<'a, 'b> {
    pub(super) plan: &'a Plan,
    /// The hosts' numbers in the topology's file.
    pub(super) numbers: Option<&'a [u64]>,
    pub(super) files: &'a mut Files<'b>,
    pub(super) warnings: &'a mut Vec<String>,
}

/// Checks the scenario's traffic, and fills in its defaults.
pub(super) fn resolve(
    scenario: &mut Scenario,
    mut context: Context,
) -> Result<Vec<Stream>, Refusal> {
    if scenario.traffic.len() > probe::MAX_STREAMS {
        let cause = format!("there are more than the limit of {} entries", probe::MAX_STREAMS);
        return Err(
            Invalid::new("traffic", cause, "list several hosts in one entry's `from`").into()
        );
    }
    let (mut names, mut streams, mut flow_count) = (BTreeSet::new(), Vec::new(), 0.0);
    let narrowest =
        context.plan.tables.nodes().flat_map(|(_, ports)| ports).map(|p| p.link.mtu).min();
    let (mut all, mut map) = (std::mem::take(&mut scenario.traffic), Map::new(context.plan));
    for (index, traffic) in all.iter_mut().enumerate() {
        let (prefix, name) = (format!("traffic[{index}]"), traffic.name.clone());
        let is_printable = !name.trim().is_empty() && !name.contains(char::is_control);
        if !is_printable || !names.insert(name.clone()) {
            let cause = format!(
                "{name:?} is {}",
                if is_printable { "taken" } else { "empty or unprintable" }
            );
            return Err(Invalid::new(
                format!("{prefix}.name"),
                cause,
                "give each traffic a name of its own",
            )
            .into());
        }
        let mut stream = traffic.stream(&prefix, scenario, map.host_count(), &mut context)?;
        if let Some(bps) = stream.bps.filter(|_| stream.arrivals == Arrivals::Constant) {
            let wire_len = ethernet::wire_len(ethernet::TAGGED_LEN + stream.size);
            let wire_bps = bps * wire_len as f64 / stream.size as f64;
            stream.senders.iter_mut().for_each(|sender| sender.set_drift(&mut map, wire_bps));
        }
        if stream.is_packets() && map.has_further_adapters() {
            let rng = &mut Rng::new(scenario.seed, &name, u64::MAX - 1);
            stream.senders =
                stream.senders.iter().map(|sender| sender.on_one_link(&mut map, rng)).collect();
        }
        flow_count += stream.flow_count();
        if flow_count > MOST_FLOWS {
            let cause = format!(
                "this makes about {flow_count:.0} flows, more than the limit of {MOST_FLOWS}"
            );
            return Err(Invalid::new(
                format!("{prefix}.flows"),
                cause,
                "shorten `duration`, and vary the seed instead",
            )
            .into());
        }
        context
            .warnings
            .extend(stream.doubt(scenario).map(|doubt| format!("traffic `{name}` {doubt}")));
        let sets_df =
            stream.is_packets() || stream.flows().is_some_and(|flows| flows.tcp.is_none());
        if let Some(mtu) = narrowest.filter(|&mtu| mtu < stream.size && sets_df) {
            context.warnings.push(format!(
                "traffic `{name}` has DF set, so a link with an MTU of {mtu} drops it"
            ));
        }
        streams.push(stream);
    }
    scenario.traffic = all;
    Ok(streams)
}

impl Traffic {
    /// Refuses a key that has no meaning beside the others.
    fn check_keys(&self, prefix: &str) -> Result<(), Invalid> {
        let (is_command, is_tcp) = (self.command.is_some(), self.transport == Some(Transport::Tcp));
        let is_listed = self.flows.as_ref().is_some_and(flows::Written::is_listed);
        let says_all =
            (is_command.then_some("a `command`")).or(is_listed.then_some("a list of flows"));
        let is_once = self.flows.is_some() && self.rate.is_none() && self.load.is_none();
        let no_arrivals = says_all.or(is_once.then_some("flows without a `rate` or `load`"));
        let keys = [
            ("flows", self.flows.is_some(), says_all.filter(|_| is_command)),
            ("class", self.class.is_some(), says_all.filter(|_| is_command)),
            (
                "size",
                self.size.is_some(),
                says_all.filter(|_| is_command).or(is_tcp.then_some("TCP, which fills the MTU")),
            ),
            ("from", self.from.is_some(), says_all.filter(|_| is_listed)),
            ("to", self.to.is_some(), says_all),
            ("pattern", self.pattern.is_some(), says_all),
            ("rate", self.rate.is_some(), says_all),
            ("load", self.load.is_some(), says_all),
            ("arrivals", self.arrivals.is_some(), no_arrivals),
            ("burst", self.burst.is_some(), no_arrivals),
            (
                "transport",
                self.transport.is_some(),
                self.flows.is_none().then_some("traffic without `flows`"),
            ),
            (
                "congestion",
                self.congestion.is_some(),
                (!is_tcp).then_some("traffic without `transport = \"tcp\"`"),
            ),
        ];
        match keys
            .into_iter()
            .find_map(|(key, is_given, rival)| Some((key, rival.filter(|_| is_given)?)))
        {
            Some((key, rival)) => Err(Invalid::new(
                format!("{prefix}.{key}"),
                format!("it has no meaning for {rival}"),
                "leave it out",
            )),
            None => Ok(()),
        }
    }

    fn stream(
        &mut self,
        prefix: &str,
        scenario: &Scenario,
        host_count: usize,
        context: &mut Context,
    ) -> Result<Stream, Refusal> {
        let refuse = |key: &str, cause: &str, remedy: &str| {
            Err(Invalid::new(format!("{prefix}.{key}"), cause, remedy).into())
        };
        self.check_keys(prefix)?;
        let (plan, mtu) = (context.plan, scenario.topology.mtu.get());
        let is_tcp = self.transport == Some(Transport::Tcp);
        let size = match is_tcp || self.command.is_some() {
            true => mtu,
            false => self.size.get_or_insert(Bytes::new(USUAL_SIZE.min(mtu))).get(),
        };
        let least = if self.flows.is_some() { HEADERS_LEN + 1 } else { probe::MIN_SIZE };
        if !(least as u64..=mtu).contains(&size) {
            let remedy = format!("give {least} to {mtu} IP bytes, or change `topology.mtu`");
            return refuse("size", &format!("a packet cannot have {size} bytes"), &remedy);
        } else if let Some(stop) = self.stop.filter(|&stop| stop <= self.start) {
            return refuse(
                "stop",
                &format!("{stop} is not after the start, {}", self.start),
                "stop later",
            );
        } else if self.burst.is_some_and(|burst| burst.on == Time::ZERO) {
            return refuse("burst.on", "it cannot be 0", "give a time such as \"5ms\"");
        }

        let kind = match (&self.command, &mut self.flows) {
            (Some(Program::Line(line)), _) if !line.trim().is_empty() => {
                Kind::Command(["/bin/sh", "-c", line].map(String::from).into())
            }
            (Some(Program::Words(words)), _) if !words.is_empty() => Kind::Command(words.clone()),
            (Some(_), _) => {
                return refuse("command", "it is empty", "give one such as \"ping -c 3 h1\"");
            }
            (None, Some(written)) => {
                let hosts = Hosts { count: host_count, numbers: context.numbers };
                let flows = written.resolve(
                    &format!("{prefix}.flows"),
                    (hosts, scenario.scale),
                    context.files,
                    context.warnings,
                )?;
                self.transport.get_or_insert(Transport::Reliable);
                let tcp =
                    is_tcp.then(|| self.congestion.get_or_insert(USUAL_CONGESTION.into()).clone());
                Kind::Flows(Flows { tcp, ..flows })
            }
            (None, None) => Kind::Packets,
        };
        let (senders, end) = match (&kind, &self.from) {
            (Kind::Command(_), None) => {
                return refuse(
                    "from",
                    "nothing says where it runs",
                    "name a host, or a list of them",
                );
            }
            (Kind::Command(_), Some(from)) => {
                let hosts = senders::hosts(&format!("{prefix}.from"), from, host_count)?;
                (
                    hosts.into_iter().map(Sender::alone).collect(),
                    (scenario.duration + scenario.drain_timeout).min(Time::LONGEST),
                )
            }
            (Kind::Flows(Flows { supply: Supply::Listed(_), .. }), _) => {
                (Vec::new(), scenario.duration)
            }
            _ => (self.senders(prefix, plan, host_count)?, scenario.duration),
        };
        let is_packets = matches!(kind, Kind::Packets);
        let bps = (is_packets || self.rate.is_some() || self.load.is_some())
            .then(|| self.bps(prefix, plan))
            .transpose()?;
        if bps.is_some() {
            self.arrivals.get_or_insert(if is_packets {
                Arrivals::Constant
            } else {
                Arrivals::Poisson
            });
        }
        if self.command.is_none() && !self.flows.as_ref().is_some_and(flows::Written::is_listed) {
            self.class.get_or_insert(0);
        }
        // Only a `stop` that was asked for ends running flows, so none is filled in for them.
        let give_up = self.stop.unwrap_or(Time::NEVER);
        if self.flows.is_none() {
            self.stop.get_or_insert(end.max(self.start + Time::nanos(1)));
        }
        Ok(Stream {
            name: self.name.clone(),

            give_up,
            kind,
            class: self.class,
            size: size as usize,
            bps,
            arrivals: self.arrivals.unwrap_or_default(),
            burst: self.burst,
            start: self.start,
            stop: give_up.min(end),
            senders,
        })
    }

    fn bps(&self, prefix: &str, plan: &Plan) -> Result<f64, Invalid> {
        let host_rate = plan.settings.topology.host_rate.filter(|&rate| rate != Rate::UNLIMITED);
        let (key, cause, remedy) = match (self.rate, self.load, host_rate) {
            (Some(Rate::UNLIMITED), None, _) => {
                ("rate", "open-loop traffic needs a finite rate", "give one such as \"1Gbit\"")
            }
            (Some(rate), None, _) => return Ok(rate.as_bps() as f64),
            (None, Some(load), Some(rate)) if load > 0.0 && load <= HIGHEST_LOAD => {
                return Ok(load * rate.as_bps() as f64);
            }
            (None, Some(_), Some(_)) => (
                "load",
                "a load is above 0 and at most 10",
                "give a share of `host_rate`: 0.8 is 80%",
            ),
            (None, Some(_), None) => {
                ("load", "an unlimited `host_rate` has no shares", "give a `rate` instead")
            }
            (Some(_), Some(_), _) => {
                ("load", "`rate` and `load` both say how much to send", "keep one of them")
            }
            (None, None, _) => {
                ("rate", "nothing says how much to send", "add a `rate` or a `load`")
            }
        };
        Err(Invalid::new(format!("{prefix}.{key}"), cause, remedy))
    }
}
