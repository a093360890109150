//! The end of a live run: merges what the engine and the hosts measured into one result.

use std::cmp::max_by_key;
use std::io;
use xorfabric_dataplane::Recorder;

use xorfabric_dataplane::{Cause, DropReason, Final, Outage};
use xorfabric_proto::{RouterId, Time};

use super::tails::Followed;
use crate::fabric::{Deployment, EngineInUse};
use crate::fidelity::{self, Evidence, Fidelity, MeanPath, Noise, Stalls};
use crate::results::{Measured, Mode};
use crate::traffic::HostReport;
use crate::traffic::{FlowList, Lateness, Program, Started, Tally, judge_saturation};
use crate::units;
use crate::{Case, Error};

/// The most unplanned link outages that a verdict names.
const SHOWN: usize = 3;

pub(super) struct Gathering<'a> {
    results: Final,

    started: Started<'a>,
    of_workloads: Lateness,
    restarted: Vec<RouterId>,
    /// One report from each machine that has hosts.
    pub(super) reports: Vec<HostReport>,
    /// The packets that were followed, if any were.
    pub(super) followed: Option<Followed>,
}

impl<'a> Gathering<'a> {
    pub(super) fn halt(
        deployment: &Deployment,
        started: Started<'a>,
        of_workloads: Lateness,
    ) -> io::Result<Self> {
        let results = deployment.fabric.lock()?.halt()?;
        let restarted =
            deployment.agents.as_ref().map(|agents| agents.restarted()).unwrap_or_default();
        Ok(Self { results, started, of_workloads, restarted, reports: Vec::new(), followed: None })
    }

    pub(super) fn measure(
        self,
        mut flow_list: FlowList,
        engine: EngineInUse,
    ) -> Result<Measured, Error> {
        let case = flow_list.case;
        let (scenario, streams) = (&case.scenario, &case.streams[..]);
        let Self { results, started, mut of_workloads, restarted, reports, followed } = self;
        let Final { mut snapshot, meters, accounting, flows: report, series, timing: samples } =
            results;
        let timing = samples.timing();
        let mut stalls = [samples.stalls, of_workloads.stalls.take()].concat();
        let drops = &mut snapshot.fabric.counters.drops;
        if drops[DropReason::Pool] > 0 {
            return Err(Error::out_of_frames());
        }
        let mut tally = Tally::new(
            streams,
            case.plan.tables.adapters.len(),
            scenario.warmup..scenario.duration,
        );
        let mut programs = Vec::new();
        let mut lateness = Recorder::fine();
        let (mut not_offered, mut ended) = (0, Time::ZERO);
        for own in reports {
            tally.add(own.counted);
            programs.extend(own.programs);
            flow_list.add(own.tcp);
            lateness.merge(&own.lateness);
            stalls.extend(own.stalls);
            drops[DropReason::KernelRing] += own.in_kernel;
            (not_offered, ended) = (not_offered + own.not_offered, ended.max(own.ended));
        }
        let mut traffic = tally.finish(&accounting);
        let flows = flow_list.finish(started, report, &accounting, &mut traffic);
        Program::report(case, programs, &mut traffic);

        let counts = || {
            traffic
                .iter()
                .zip(streams)
                .filter_map(|(result, stream)| Some((result.counts?, stream)))
        };
        let of_packets = counts().filter(|(_, stream)| stream.is_packets());
        let lost: u64 = counts().map(|(all, _)| all.lost.saturating_sub(all.corrupt)).sum();
        let drops = &snapshot.fabric.counters.drops;
        let lost_to_faults = snapshot.links.iter().map(|link| link.lost_to_faults).sum();
        let carried = snapshot.links.iter().map(|link| ([link.from, link.to], link.packets));
        let path = MeanPath::in_use(&fidelity::link_settings(&case.plan.tables), carried.clone());
        let watched = ended - scenario.warmup;
        // Links count their frames during the warm-up too, but the engine's timing leaves it out.
        let watched_share = watched.as_secs() / ended.as_secs().max(1e-9);
        // The many packets of one traffic must not hide that a workload has reacted late.
        let [of_hosts, of_workloads] =
            [lateness, of_workloads.lateness].map(|own| own.distribution());
        let source_lateness = max_by_key(of_workloads, of_hosts, |own| own.p99.or(own.max));
        let evidence = Evidence {
            offered: of_packets.map(|(all, _)| all.offered).sum(),
            not_offered,
            kernel_drops: drops[DropReason::KernelRing]
                + drops[DropReason::LinkDown].saturating_sub(lost_to_faults),
            unexplained_losses: lost.saturating_sub(
                drops.total() - drops[DropReason::ControlLoss]
                    + snapshot.fabric.counters.trimmed_packets,
            ),
            hops: case.plan.proof.longest_path,
            is_multi_process: case.plan.tables.common.is_multi_process(),
            source_lateness,
            timing,
            watched,
            path: path.unwrap_or_else(|| MeanPath::typical(&case.plan)),
            frames: watched_share * carried.map(|(_, packets)| packets as f64).sum::<f64>(),
            peak_pps: fidelity::peak_pps(case),
        };
        judge_saturation(case, &flows, &snapshot.fabric, evidence.share_behind(), &mut traffic);
        let noise = Noise {
            stalls: Stalls::new(stalls, evidence.shortest_stall()),
            timing,
            source_lateness: evidence.source_lateness,
            path: evidence.path,
            window: scenario.warmup..ended,
        };
        followed.unwrap_or_else(|| Followed::none(case)).judge(case, noise, &flows, &mut traffic);

        let mut fidelity = Fidelity::live(scenario, &evidence);
        for outage in
            snapshot.outages.iter().filter(|outage| is_unplanned(case, outage)).take(SHOWN)
        {
            let (link, at) = (outage.target, units::time(outage.start_ns));
            fidelity.object(format!("the link {link} failed at {at}, which the scenario did not ask for: its cable failed, or a router stalled"));
        }
        for router in restarted {
            fidelity.object(format!("{router} started again, and lost its packets and counters"));
        }
        Ok(Measured {
            mode: Mode::Live,
            guests: None,
            engine,
            fidelity,
            traffic,
            flows,
            series,
            snapshot,
            meters,
        })
    }
}

/// Returns whether neither a fault nor the loss of hellos in the scenario can explain an `outage`.
fn is_unplanned(case: &Case, outage: &Outage) -> bool {
    let mut ports = case
        .plan
        .tables
        .nodes()
        .flat_map(|(node, ports)| ports.iter().map(move |port| (node, port)));
    matches!(outage.cause, Cause::Silence | Cause::NoCarrier)
        && !ports.any(|(node, port)| {
            port.link.loss_control && outage.target.covers([node, port.peer].into())
        })
}
