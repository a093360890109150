//! Checks each `[[traffic]]`, and builds its stream.

use std::collections::BTreeSet;
use xorfabric_proto::wire::uet::TARGET_LEN;

use xorfabric_control::Plan;

use xorfabric_proto::random::Rng;
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::wire::flow::HEADERS_LEN;
use xorfabric_proto::{Bytes, HostId, Invalid, Lane, Rate, Time};

use super::carriers::Context;
use super::files::{Files, Refusal};
use super::flows;
use super::senders::{self, Sender};
use super::settings::Scenario;
use super::stream::{Kind, Stream};
use super::supply::{Flows, Supply};
use super::traffic::{Arrivals, Program, Traffic};
use crate::import::Hosts;
use crate::map::Map;
use crate::probe;

use crate::workload::MOST_FLOWS;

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
        if let Some(flows) = traffic.flows.as_ref().filter(|_| traffic.class.is_none()) {
            let hosts = Hosts { count: u16::MAX.into(), numbers };
            classes.extend(flows.classes(&format!("traffic[{index}].flows"), hosts, files));
        }
    }
    Ok(classes.into_iter().collect())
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
            stream.senders = stream
                .senders
                .iter()
                .flat_map(|sender| sender.on_adapters(&mut map, rng))
                .collect();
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
        let sets_df = stream.is_packets() || stream.is_in_adapters();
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
        let has_flows = self.has_flows();
        let pull_target =
            if self.uses("uet") && plan.tables.common.rccc.is_some() { TARGET_LEN } else { 0 };
        let least = if has_flows { HEADERS_LEN + pull_target + 1 } else { probe::MIN_SIZE };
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

        let ranks = match &self.from {
            Some(from) => senders::hosts_in_order(&format!("{prefix}.from"), from, host_count)?,
            None => (0..host_count).map(HostId::new).collect(),
        };
        let is_mpi = self.mpi.is_some();
        let kind = match (self.program().cloned(), has_flows) {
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
            (None, true) => Kind::Flows(self.resolve_flows(prefix, scenario, &ranks, context)?),
            (None, false) => Kind::Packets,
        };
        let alone = |hosts: &[HostId]| hosts.iter().copied().map(Sender::alone).collect();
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
            (Kind::Flows(Flows { supply, .. }), _) if !matches!(supply, Supply::Drawn(_)) => {
                let senders = match supply {
                    Supply::Goal(placed) => alone(&placed.hosts),
                    Supply::Collective(..) => alone(&ranks),
                    Supply::Workload(Some(workload)) => alone(&workload.1.sources),
                    _ => Vec::new(),
                };
                (senders, scenario.duration)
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
