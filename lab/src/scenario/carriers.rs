//! Checks the flows of a `[[traffic]]`: where they come from, and the transport and the adapters that carry them.

use xorfabric_control::{Plan, RCCC_ALGORITHMS};
use xorfabric_proto::mechanism::Chosen;
use xorfabric_proto::random::Rng;
use xorfabric_proto::{HostId, Invalid, Rate, Time};

use super::files::{Files, Refusal};
use super::listed::Stage;
use super::senders;
use super::settings::Scenario;
use super::supply::{Flows, Supply};
use super::traffic::Traffic;
use crate::import::Hosts;
use crate::jobs::collective::Collective;
use crate::registry::Registry;
use crate::workload::WorkloadInfo;

/// The default TCP congestion control. The kernel's own default is not used, since it differs between machines.
const USUAL_CONGESTION: &str = "cubic";

/// What a traffic is checked against.
pub(super) struct Context<'a, 'b> {
    pub(super) plan: &'a Plan,
    pub(super) registry: &'a Registry,
    /// The hosts' numbers in the topology's file.
    pub(super) numbers: Option<&'a [u64]>,
    pub(super) files: &'a mut Files<'b>,
    pub(super) warnings: &'a mut Vec<String>,
}

impl Traffic {
    /// Checks the traffic's `flows`, `collective` or `workload`, and fills in their defaults. `ranks` has the hosts of
    /// `from` in its order, or else all hosts.
    pub(super) fn resolve_flows(
        &mut self,
        prefix: &str,
        scenario: &Scenario,
        ranks: &[HostId],
        context: &mut Context,
    ) -> Result<Flows, Refusal> {
        let refuse = |key: &str, cause: &str, remedy: &str| {
            Err(Invalid::new(format!("{prefix}.{key}"), cause, remedy).into())
        };
        let (plan, adapters) = (context.plan, context.plan.adapters());
        let pins = (self.adapter.as_ref())
            .map(|own| own.resolve(&format!("{prefix}.adapter"), ranks, plan, context.warnings))
            .transpose()?
            .unwrap_or_default();
        let rate_of = |own: &Vec<HostId>| {
            let links = own.iter().map(|adapter| plan.tables.adapters[adapter.index()].link);
            let rates = links.map(|link| link.top_rate(plan.tables.common.max_frame()).as_bps());
            rates.fold(0, if pins.is_striped { u64::saturating_add } else { u64::max })
        };
        let stage = Stage {
            hosts: Hosts { count: adapters.len(), numbers: context.numbers },
            scale: scenario.scale,
            ranks,
            adapters: &adapters,
            span: self.stop.unwrap_or(Time::NEVER).min(scenario.duration) - self.start,
            top_rate: Rate::bps(adapters.iter().map(rate_of).fold(1, u64::max)),
        };
        let workload =
            self.resolve_workload(prefix, scenario.seed, adapters.len(), context.registry)?;
        let mut flows = match (&mut self.flows, &mut self.collective) {
            (Some(written), _) => written.resolve(
                &format!("{prefix}.flows"),
                stage,
                context.files,
                context.warnings,
            )?,
            (_, Some(_)) if ranks.len() < 2 => {
                let key = if self.from.is_some() { "from" } else { "collective" };
                return refuse(
                    key,
                    "a collective needs two ranks or more",
                    "give `from` several hosts",
                );
            }
            (_, Some(written)) => {
                let key = format!("{prefix}.collective");
                let collective = written.resolve(&key, ranks.into(), plan, context.warnings)?;
                let rounds = most_rounds(&collective, stage, plan);
                Flows::of(Supply::Collective(Box::new(collective), rounds))
            }
            _ => Flows::of(Supply::Workload(workload.map(Box::new))),
        };

        if self.from.is_some() && flows.supply.listed().is_some() {
            return refuse("from", "it has no meaning for a list of flows", "leave it out");
        } else if self.uses("tcp") && flows.supply.is_workload() {
            let cause = "TCP cannot carry flows that wait for others";
            return refuse("transport", cause, "give `reliable` or `uet`");
        } else if self.uses("tcp") && pins.is_striped {
            return refuse(
                "adapter",
                "a TCP connection keeps to one adapter",
                "give `any`, or a number",
            );
        }
        if self.uses("tcp") {
            flows.tcp = Some(self.congestion.get_or_insert(USUAL_CONGESTION.into()).clone());
        }
        if self.uses("uet") {
            flows.spray = *self.spray.get_or_insert_default();
        } else if self.spray.is_some() {
            context
                .warnings
                .push(format!("{prefix}.spray has no effect without `transport = \"uet\"`"));
        }
        let name = self.transport.get_or_insert("reliable".into());
        let registered =
            plan.tables.common.transports.iter().position(|chosen| chosen.name == *name);
        Ok(Flows { transport: registered.map_or(0, |position| position as u8 + 1), pins, ..flows })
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
}

/// Returns the most rounds of a `collective` that can start on this `stage`.
fn most_rounds(collective: &Collective, stage: Stage, plan: &Plan) -> usize {
    let shape = &collective.shape;
    let bytes = shape.size as f64
        * if shape.is_in_network() { 1.0 } else { shape.op.bus_factor(shape.ranks) };
    let flight =
        plan.tables.adapters.iter().map(|port| port.link.delay).min().unwrap_or_default() * 2;
    let least = stage.top_rate.time_for(bytes as u64) + flight + collective.gap;
    collective.rounds.min((stage.span.as_nanos() / least.as_nanos().max(1)) as usize + 1)
}

/// Refuses RCCC if no traffic has a transport that heeds its credit, and warns of each traffic that has none.
pub(super) fn check_credit(scenario: &Scenario, warnings: &mut Vec<String>) -> Result<(), Invalid> {
    if RCCC_ALGORITHMS.iter().all(|(name, _)| *name != scenario.rate_control.algorithm) {
        return Ok(());
    }
    // A registered transport is told of RCCC, and may grant credit too.
    let heeds = |own: &Traffic| own.has_flows() && !own.uses("reliable") && !own.uses("tcp");
    let others: Vec<_> = scenario.traffic.iter().filter(|own| !heeds(own)).collect();
    if !others.is_empty() && others.len() == scenario.traffic.len() {
        let remedy = "give the flows `transport = \"uet\"`, or choose another algorithm";
        return Err(Invalid::new(
            "rate_control.algorithm",
            "RCCC paces only flows under `uet`, and there are none",
            remedy,
        ));
    }
    let warning = |own: &&Traffic| {
        format!("RCCC does not pace traffic `{}`, which is not under `uet`", own.name)
    };
    warnings.extend(others.iter().map(warning));
    Ok(())
}
