//! `check`: what a scenario would build, and whether it is safe.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;
use xorfabric_control::{Channel, Reservations};

use xorfabric_proto::Lane;

use crate::scenario::{Kind, Stream};
use crate::units;
use crate::{Case, Error, collector, printable};

/// The findings about one scenario.
#[derive(Serialize)]
pub struct Check<'a> {
    #[serde(skip)]
    case: &'a Case,
    host_count: usize,
    router_count: usize,
    link_count: usize,
    algorithm: &'a str,
    lanes: usize,
    /// For each class, the priority of each of its routing lanes.
    priorities: BTreeMap<u8, Vec<Lane>>,
    recovery_priority: Option<Lane>,
    fabric_mtu: usize,
    memory_bytes: u64,
    deadlock_free: bool,
    cycle: Option<&'a [Channel]>,
    /// The number of sets of failed links that were checked, including the set at the start.
    state_count: usize,
    unreachable_pairs: usize,
    /// What the recovery lane and the decoders reserve, if anything is coded.
    coding: Option<Reservations>,
    /// The longest that a router's own process may stall without losing a packet that has entered the fabric.
    longest_safe_stall_ns: Option<u64>,
    /// The longest that a router's own process may stall without losing what its hosts send at line rate.
    longest_host_stall_ns: Option<u64>,
    traffic: BTreeMap<&'a str, TrafficCheck>,
    /// The programs that a live run would start, with the rights of its user.
    commands: Vec<CommandCheck<'a>>,
    /// Where telemetry reports would be sent.
    collector: Option<SocketAddr>,
}

#[derive(Serialize)]
struct CommandCheck<'a> {
    traffic: &'a str,
    hosts: Vec<String>,
    /// The program and its arguments.
    command: &'a [String],
}

impl<'a> CommandCheck<'a> {
    fn of(stream: &'a Stream) -> Option<Self> {
        let Kind::Command { words: command, .. } = &stream.kind else { return None };
        let hosts = stream.senders.iter().map(|sender| sender.host.to_string()).collect();
        Some(Self { traffic: &stream.name, hosts, command })
    }
}

impl fmt::Display for CommandCheck<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Quotes show where each word ends, whatever it holds.
        let line = format!("{:?} on {}: {:?}", self.traffic, self.hosts.join(", "), self.command);
        f.write_str(&printable(&line))
    }
}

#[derive(Serialize)]
struct TrafficCheck {
    sources: usize,
    /// The mean payload of a flow. It is `None` for traffic without flows, and for a workload.
    mean_flow_bytes: Option<f64>,
}

impl<'a> Check<'a> {
    /// Reads the findings from the plan of `case`, and audits the buffers that coding has reserved.
    pub fn new(case: &'a Case) -> Result<Self, Error> {
        let coding = case.plan.reservations().transpose().map_err(|cause| {
            Error::failed(format!(
                "coding could lose packets, which is a bug in xorfabric: {cause}"
            ))
        })?;
        let (plan, common) = (&case.plan, &case.plan.tables.common);
        let classes = case.scenario.flow_control.classes.iter().flatten();

        let traffic = case.streams.iter().map(|stream| {
            (
                &stream.name[..],
                TrafficCheck {
                    sources: stream.source_count(),
                    mean_flow_bytes: stream.flows().and_then(|flows| flows.supply.mean_bytes()),
                },
            )
        });
        Ok(Self {
            case,
            coding,
            host_count: plan.adapters().len(),
            router_count: plan.tables.routers.len() - plan.relays().len(),
            link_count: plan.link_count() - plan.relays().len(),
            algorithm: &case.scenario.routing.algorithm,
            lanes: common.lanes.per_class(),
            priorities: classes
                .map(|&class| (class, common.lanes.of_class(class).collect()))
                .collect(),
            recovery_priority: common.lanes.recovery(),
            fabric_mtu: common.fabric_mtu,
            memory_bytes: crate::memory::of_simulation(case),
            deadlock_free: plan.deadlock().is_none(),
            cycle: plan.deadlock(),
            state_count: plan.state_count,
            unreachable_pairs: plan.proof.unreachable_pairs,
            longest_safe_stall_ns: plan.safe_stall().map(|stall| stall.fabric.as_nanos()),
            longest_host_stall_ns: plan.safe_stall().map(|stall| stall.hosts.as_nanos()),
            traffic: traffic.collect(),
            commands: case.streams.iter().filter_map(CommandCheck::of).collect(),
            collector: case.scenario.telemetry.collector,
        })
    }

    /// Returns an error if the tables can deadlock, even if the scenario allows running them.
    pub fn verdict(&self) -> Result<(), Error> {
        self.case.deadlock()
    }
}

impl fmt::Display for Check<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host_count, router_count, link_count, algorithm, lanes, .. } = self;
        let kind = &self.case.scenario.topology.kind;
        writeln!(
            f,
            "topology    {kind}: {host_count} hosts, {router_count} routers, {link_count} links"
        )?;
        writeln!(
            f,
            "routing     {algorithm}, {lanes} lane{} for each class",
            if *lanes == 1 { "" } else { "s" }
        )?;
        let of_class = |(class, lanes): (&u8, &Vec<Lane>)| {
            let priorities: Vec<_> = lanes.iter().map(|lane| lane.index().to_string()).collect();
            format!(
                "class {class} on {}",
                priorities.join(if priorities.len() > 2 { ", " } else { " and " })
            )
        };
        let recovery = self.recovery_priority.map(|lane| format!("recovery on {}", lane.index()));
        let priorities: Vec<_> = self.priorities.iter().map(of_class).chain(recovery).collect();
        writeln!(f, "priorities  {}", priorities.join("; "))?;
        writeln!(f, "fabric MTU  {}", self.fabric_mtu)?;
        writeln!(f, "memory      about {} for a simulation", units::size(self.memory_bytes))?;
        if let Some((fabric, hosts)) = self.longest_safe_stall_ns.zip(self.longest_host_stall_ns) {
            let [fabric, hosts] = [fabric, hosts].map(units::time);
            writeln!(
                f,
                "stall       {fabric} is the longest safe stall of a router's process, with full-size packets; {hosts} if its own hosts send at full rate"
            )?;
        }
        if self.state_count > 1 {
            let common = &self.case.plan.tables.common;
            let hellos = common
                .hellos
                .map_or("no hellos".into(), |hellos| format!("a hello every {}", hellos.interval));
            let mode = if common.is_multi_process() { "live" } else { "simulated" };
            writeln!(f, "{mode:12}{hellos}; the daemon reacts in {}", common.reaction)?;
            writeln!(
                f,
                "faults      {} states; the lines below are for the worst",
                self.state_count
            )?;
        }
        if let Some(coding) = self.coding {
            let Reservations { path_count, far_span_count, links_without_path, .. } = coding;
            writeln!(
                f,
                "coding      {path_count} decoding paths, {far_span_count} decoders beyond the next hop, {links_without_path} links with no way around"
            )?;
            writeln!(
                f,
                "recovery    every window has its room: up to {} at a port, and {} at a decoder",
                units::size(coding.recovery_reserve_bytes),
                units::size(coding.decoder_room_bytes)
            )?;
        }
        for (name, flows) in self
            .case
            .streams
            .iter()
            .filter_map(|stream| Some((printable(&stream.name), stream.flows()?)))
        {
            let Some(mean) = flows.supply.mean_bytes() else {
                writeln!(f, "flows       {name}: started by its workload")?;
                continue;
            };
            let [mean, largest] = [mean.round() as u64, flows.supply.largest()].map(units::size);
            let read = if flows.reading.is_empty() { "" } else { "; read with " };
            writeln!(
                f,
                "flows       {name}: {mean} in the mean, {largest} at most{read}{}",
                flows.reading
            )?;
        }
        for command in &self.commands {
            writeln!(f, "command     {command}")?;
        }
        match self.collector {
            Some(to) if collector::is_remote(to) => writeln!(
                f,
                "collector   {to} gets telemetry reports; it is beyond loopback, so a run needs {}",
                collector::FLAG
            )?,
            Some(to) => writeln!(f, "collector   {to} gets telemetry reports")?,
            None => {}
        }
        match self.unreachable_pairs {
            0 => writeln!(
                f,
                "reach       every host{} reaches every other",
                if self.case.plan.tables.faults.is_empty() { "" } else { " on a living router" }
            )?,
            pairs => writeln!(f, "reach       {pairs} ordered pairs of hosts have no route")?,
        }
        writeln!(f, "deadlock    {}", if self.deadlock_free { "impossible" } else { "POSSIBLE" })
    }
}
