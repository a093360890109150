//! The end of a live run: what its engine and its hosts have seen, as one result.

use std::io;

use xorfabric_dataplane::{
    Cause, Census, DropReason, FlowReport, History, Outage, Recorder, Snapshot, Stall, Timing,
};
use xorfabric_proto::{RouterId, Time};

use super::fidelity::{self, Evidence, Fidelity, MeanPath, Noise, Stalls};
use super::hosts::Played;
use super::result::{Measured, Mode};
use super::tails::Followed;
use crate::fabric::{EngineInUse, Forwarding};
use crate::report::units;
use crate::traffic::{Programs, Tally, Workload, judge_saturation};
use crate::{Case, Error};

/// Of the links that have failed by themselves.
const SHOWN: usize = 3;

pub(super) struct Gathering {
    history: History,
    ending: (Snapshot, Census, FlowReport, Timing),
    restarted: Vec<RouterId>,
    /// One for each machine with hosts.
    pub(super) played: Vec<Played>,
    /// The packets that were followed, if any were.
    pub(super) followed: Option<Followed>,
    /// The engine's stalls.
    stalls: Vec<Stall>,
}

impl Gathering {
    pub(super) fn halt(engine: &Forwarding) -> io::Result<Self> {
        let (history, restarted) = (engine.take_history()?, engine.restarted());
        let stalls = engine.take_stalls()?;
        let ending = engine.halt()?;
        Ok(Self { history, ending, restarted, played: Vec::new(), followed: None, stalls })
    }

    pub(super) fn measure(
        self,
        case: &Case,
        workload: Workload,
        engine: EngineInUse,
    ) -> Result<Measured, Error> {
        let (scenario, streams) = (&case.scenario, &case.streams[..]);
        let Self { history, ending, restarted, played, followed, mut stalls } = self;
        let (mut snapshot, census, report, timing) = ending;
        let drops = &mut snapshot.fabric.counters.drops;
        if drops[DropReason::Pool] > 0 {
            return Err(Error::out_of_frames());
        }
        let mut tally = Tally::new(
            streams,
            case.plan.tables.adapters.len(),
            scenario.warmup..scenario.duration,
        );
        let (mut programs, mut lateness) = (Vec::new(), Recorder::fine());
        let (mut not_offered, mut ended) = (0, Time::ZERO);
        for own in played {
            tally.add(own.counted);
            programs.extend(own.programs);
            lateness.merge(&own.lateness);
            stalls.extend(own.stalls);
            drops[DropReason::KernelRing] += own.in_kernel;
            (not_offered, ended) = (not_offered + own.not_offered, ended.max(own.ended));
        }
        let mut traffic = tally.finish(&census);
        let flows = workload.finish(&report, &census, &mut traffic);
        Programs::report(case, programs, &mut traffic);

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
        let evidence = Evidence {
            offered: of_packets.map(|(all, _)| all.offered).sum(),
            not_offered,
            kernel_drops: drops[DropReason::KernelRing]
                + drops[DropReason::LinkDown].saturating_sub(lost_to_faults),
            unexplained_losses: lost.saturating_sub(drops.total() - drops[DropReason::ControlLoss]),
            hops: case.plan.proof.longest_path,
            is_apart: case.plan.tables.common.is_apart(),
            source_lateness: lateness.distribution(),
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
        Ok(Measured { mode: Mode::Live, engine, fidelity, traffic, flows, history, snapshot })
    }
}

/// Whether neither a fault nor the loss of hellos in the scenario can explain an `outage`.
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
