//! Checks each `[[traffic]]`, and builds its stream.

use std::collections::BTreeSet;

use xorfabric_control::{Pattern, Plan};
use xorfabric_proto::mechanism::Chosen;
use xorfabric_proto::random::Rng;
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::wire::flow::HEADERS_LEN;
use xorfabric_proto::{Bytes, HostId, Invalid, Lane, Rate, Time};

use super::files::{Files, Refusal};
use super::flows::{self, Flows, Supply};
use super::senders::{self, Sender};
use super::settings::Scenario;
use super::stream::{Kind, Stream};
use super::traffic::{Arrivals, Program, Traffic};
use crate::import::Hosts;
use crate::map::Map;
use crate::probe;
use crate::registry::Registry;
use crate::workload::WorkloadInfo;

/// The most flows in a run. Each flow keeps a record in memory until the run ends.
pub(crate) const MOST_FLOWS: f64 = 20e6;
/// The default TCP congestion control. The kernel's own default is not used, since it differs between machines.
const USUAL_CONGESTION: &str = "cubic";

const USUAL_SIZE: u64 = 1500;
/// The highest `load`. A source may offer more than its link takes, but more than this is a slip, such as 80 for 80%.
const HIGHEST_LOAD: f64 = 10.0;

/// Returns the default classes: 0, and those that the traffic or its flow lists name. The hosts are not known yet,
/// except for their `numbers` in a topology file.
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
        // Errors in a list are reported when it is read again, with the real hosts.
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
    pub(super) registry: &'a Registry,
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
    /// Returns the traffic's `command` or `mpi`.
    fn program(&self) -> Option<&Program> {
        self.command.as_ref().or(self.mpi.as_ref())
    }

    /// Refuses a key that has no meaning beside the others.
    fn check_keys(&self, prefix: &str) -> Result<(), Invalid> {
        let (is_command, is_tcp) =
            (self.program().is_some(), self.transport.as_deref() == Some("tcp"));
        let is_listed = self.flows.as_ref().is_some_and(flows::Written::is_listed);
        let by_workload = self.workload.as_ref().map(|_| "a `workload`");
        let program = if self.command.is_some() { "a `command`" } else { "`mpi`" };
        let says_all = (is_command.then_some(program)).or(is_listed.then_some("a list of flows"));
        let is_once = self.flows.is_some() && self.rate.is_none() && self.load.is_none();
        let no_rate = says_all.or(by_workload);
        let no_arrivals = no_rate.or(is_once.then_some("flows without a `rate` or `load`"));
        let has_flows = self.flows.is_some() || self.workload.is_some();
        let keys = [
            ("mpi", self.mpi.is_some(), self.command.as_ref().map(|_| program)),
            (
                "workload",
                self.workload.is_some(),
                says_all
                    .filter(|_| is_command)
                    .or(self.flows.as_ref().map(|_| "traffic with `flows`"))
                    .or(is_tcp.then_some("TCP")),
            ),
            ("flows", self.flows.is_some(), says_all.filter(|_| is_command)),
            ("class", self.class.is_some(), says_all.filter(|_| is_command)),
            (
                "size",
                self.size.is_some(),
                says_all.filter(|_| is_command).or(is_tcp.then_some("TCP, which fills the MTU")),
            ),
            ("from", self.from.is_some(), says_all.filter(|_| is_listed)),
            ("to", self.to.is_some(), says_all),
            ("pattern", self.pattern.is_some(), no_rate),
            (
                "fan_in",
                self.fan_in.is_some(),
                (self.pattern != Some(Pattern::Incast))
                    .then_some("traffic without `pattern = \"incast\"`"),
            ),
            ("rate", self.rate.is_some(), no_rate),
            ("load", self.load.is_some(), no_rate),
            ("arrivals", self.arrivals.is_some(), no_arrivals),
            ("burst", self.burst.is_some(), no_arrivals),
            (
                "transport",
                self.transport.is_some(),
                (!has_flows).then_some("traffic without `flows`"),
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
        let is_tcp = self.transport.as_deref() == Some("tcp");
        let size = match is_tcp || self.program().is_some() {
            true => mtu,
            false => self.size.get_or_insert(Bytes::new(USUAL_SIZE.min(mtu))).get(),
        };
        let has_flows = self.flows.is_some() || self.workload.is_some();
        let least = if has_flows { HEADERS_LEN + 1 } else { probe::MIN_SIZE };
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

        let workload =
            self.resolve_workload(prefix, scenario.seed, host_count, context.registry)?;
        let is_mpi = self.mpi.is_some();
        let mut kind = match (self.program().cloned(), &mut self.flows) {
            (Some(Program::Line(line)), _) if !line.trim().is_empty() => {
                Kind::Command { words: vec!["/bin/sh".into(), "-c".into(), line], is_mpi }
            }
            (Some(Program::Words(words)), _) if !words.is_empty() => {
                Kind::Command { words, is_mpi }
            }
            (Some(_), _) if is_mpi => {
                return refuse("mpi", "it is empty", "give a program such as [\"./allreduce\"]");
            }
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
                let tcp =
                    is_tcp.then(|| self.congestion.get_or_insert(USUAL_CONGESTION.into()).clone());
                Kind::Flows(Flows { tcp, ..flows })
            }
            (None, None) if workload.is_some() => {
                Kind::Flows(Flows::of(Supply::Workload(workload.map(Box::new))))
            }
            (None, None) => Kind::Packets,
        };
        if let Kind::Flows(flows) = &mut kind {
            let name = self.transport.get_or_insert("reliable".into());
            let registered =
                plan.tables.common.transports.iter().position(|chosen| chosen.name == *name);
            flows.transport = registered.map_or(0, |position| position as u8 + 1);
        }
        let (senders, end) = match (&kind, &self.from) {
            (Kind::Command { .. }, None) => {
                return refuse(
                    "from",
                    "nothing says where it runs",
                    "name a host, or a list of them",
                );
            }
            (Kind::Command { .. }, Some(from)) => {
                let hosts = senders::hosts(&format!("{prefix}.from"), from, host_count)?;
                (
                    hosts.into_iter().map(Sender::alone).collect(),
                    (scenario.duration + scenario.drain_timeout).min(Time::LONGEST),
                )
            }
            (Kind::Flows(Flows { supply: Supply::Listed(_), .. }), _) => {
                (Vec::new(), scenario.duration)
            }
            (Kind::Flows(Flows { supply: Supply::Workload(Some(workload)), .. }), _) => {
                let (_, info) = &**workload;
                (info.sources.iter().copied().map(Sender::alone).collect(), scenario.duration)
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
        if self.program().is_none() && !self.flows.as_ref().is_some_and(flows::Written::is_listed) {
            self.class.get_or_insert(0);
        }
        // Only a `stop` that was asked for ends running flows, so none is filled in for them.
        let give_up = self.stop.unwrap_or(Time::NEVER);
        if !has_flows {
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
            fan_in: self.fan_in.filter(|_| self.repeats_incasts()),
            burst: self.burst,
            start: self.start,
            stop: give_up.min(end),
            senders,
        })
    }

    /// Builds the traffic's workload once, if it has one. That checks the workload's keys, and fills in their defaults.
    fn resolve_workload(
        &mut self,
        prefix: &str,
        seed: u64,
        host_count: usize,
        registry: &Registry,
    ) -> Result<Option<(Chosen, WorkloadInfo)>, Invalid> {
        let Some(written) = &mut self.workload else { return Ok(None) };
        let hosts = |key: &str, names: &Option<Vec<String>>| match names {
            Some(names) => senders::hosts(&format!("{prefix}.{key}"), names, host_count),
            None => Ok((0..host_count).map(HostId::new).collect()),
        };
        let seed = Rng::new(seed, &self.name, u64::MAX - 4).below(u64::MAX);
        let info = WorkloadInfo {
            sources: hosts("from", &self.from)?,
            destinations: hosts("to", &self.to)?,
            seed,
        };
        let mut keys = written.clone();
        let name = keys
            .remove("kind")
            .and_then(|kind| kind.as_str().map(String::from))
            .unwrap_or_default();
        if let Some(build) = registry.workloads.get(&name) {
            build(&mut keys, &info)
                .map_err(|invalid| invalid.under(&format!("{prefix}.workload")))?;
        }
        written.extend(keys.clone());
        Ok(Some((Chosen { name, keys }, info)))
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
