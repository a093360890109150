//! The settings of rate control, F-PFC and the watchdog. Their defaults follow each link or path.

use std::collections::BTreeSet;

use xorfabric_proto::congestion::{self, FinePfc, Path, Signal};
use xorfabric_proto::faults::Condition;
use xorfabric_proto::mechanism::Chosen;
use xorfabric_proto::planning::NodeMechanisms;
use xorfabric_proto::settings::{FlowControlKind, PauseEncoding, RateControl, Settings, Watchdog};
use xorfabric_proto::table::Tables;
use xorfabric_proto::{Bytes, Invalid, Rate, Time};

use crate::buffers;
use crate::rccc::{RCCC_ALGORITHMS, sender_algorithm};
use crate::usual::{Usual, if_uniform, resolve_keys};

const TARGET_FRAMES: u64 = 4;
const ROUND_TRIPS: std::ops::RangeInclusive<u32> = 2..=1000;
const USUAL_ROUND_TRIPS: u32 = 4;
/// Checks the settings of rate control, and switches on the INT or ECN marking that rate control and F-PFC need.
pub(crate) fn choose_rate_control(
    settings: &mut Settings,
    tables: &mut Tables,
    nodes: &dyn NodeMechanisms,
    usual: &Usual,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    const LONGEST: Time = congestion::RateControl::LONGEST_BASE_RTT;
    let written = &settings.rate_control;
    if let Some(time) = written.round_trip.filter(|&time| time == Time::ZERO || time > LONGEST) {
        let remedy = format!(
            "give more than 0 and at most {LONGEST}, or leave it out for {}",
            usual.base_rtt()
        );
        return Err(Invalid::new(
            "rate_control.round_trip",
            format!("it cannot be {time}"),
            remedy,
        ));
    }
    let Path { line_rate, base_rtt, frame, .. } = usual.path();
    let path = Path::new(
        line_rate,
        written.round_trip.unwrap_or(base_rtt.min(LONGEST)),
        frame,
        usual.time_unit(),
    );
    for (name, keys) in &written.keys {
        nodes.congestion_control(name, &mut keys.clone(), &path)?;
    }
    let [names, _] = nodes.names();
    let known = [vec!["none"], names, RCCC_ALGORITHMS.map(|(name, _)| name).into()].concat();
    let name = &written.algorithm[..];
    if !known.contains(&name) {
        return Err(Invalid::unknown("rate_control.algorithm", "algorithm", name, &known));
    }
    let name = sender_algorithm(name);
    let keys = written.keys.get(name).cloned().unwrap_or_default();
    let signal = (name != "none")
        .then(|| nodes.congestion_control(name, &mut keys.clone(), &path))
        .transpose()?;
    let algorithm = Chosen { name: name.into(), keys };
    let table = signal.map(|signal| congestion::RateControl {
        algorithm,
        signal,
        base_rtt: written.round_trip,
        frame,
        time_unit: usual.time_unit(),
        has_ack_priority: written.ack_priority,
        is_adaptive: false,
        has_trimming: settings.flow_control.kind == FlowControlKind::Trim,
        is_receiver_driven: tables.common.rccc.is_some(),
    });
    if signal.is_some() && tables.ports().any(|port| port.link.rate == Rate::UNLIMITED) {
        warnings.push(
            "rate control takes an unlimited link for one of 10Gbit, and HPCC sees no load on it"
                .into(),
        );
    }
    let needs_marks = signal.is_some_and(Signal::needs_marks)
        || tables.common.rccc.is_some_and(|rccc| rccc.adapts_to().is_some());
    let ecn = &mut settings.ecn;
    let is_marking = *ecn
        .marking
        .get_or_insert(needs_marks || settings.hosts_use_dctcp || settings.has_spraying);
    if !is_marking && needs_marks {
        warnings
            .push("with `ecn.marking = false`, this rate control never hears of congestion".into());
    }
    if !is_marking && settings.hosts_use_dctcp {
        warnings
            .push("with `ecn.marking = false`, the hosts' DCTCP never hears of congestion".into());
    }
    if signal.is_none() && !is_marking && written.round_trip.is_some() {
        warnings.push("rate_control.round_trip has no effect without an algorithm".into());
    }
    if signal.is_none() && settings.adapter.clock_offset > Time::ZERO {
        warnings.push("adapter.clock_offset has no effect without rate control".into());
    }

    settings.telemetry.int |= settings.telemetry.collector.is_some();
    settings.telemetry.int |= settings.flow_control.kind == FlowControlKind::FPfc;
    tables.common.rate_control = table;
    tables.common.clock_offset = settings.adapter.clock_offset;
    Ok(())
}

/// Checks the algorithm's parameters for each host's paths, and fills in the defaults that are the same
/// for all. The adapters' paths must be in place. `is_adaptive` says whether a flow's packets take paths of any length.
pub(crate) fn resolve_rate_control(
    written: &mut RateControl,
    tables: &mut Tables,
    is_adaptive: bool,
    nodes: &dyn NodeMechanisms,
) -> Result<(), Invalid> {
    let Some(table) = &mut tables.common.rate_control else { return Ok(()) };
    table.is_adaptive = is_adaptive;
    let paths: BTreeSet<_> = tables.adapters.iter().flat_map(|port| table.paths_of(port)).collect();
    written.round_trip = if_uniform(paths.iter().map(|path| path.base_rtt));
    table.base_rtt = written.round_trip;
    let name = sender_algorithm(&written.algorithm);
    table.algorithm = resolve_keys(&mut written.keys, name, &paths, |keys, path| {
        nodes.congestion_control(name, keys, path).map(drop)
    })?;
    Ok(())
}

/// Sets F-PFC and the watchdog. The thresholds must be in place.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    has_cycles: bool,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let (written, frame) = (&mut settings.flow_control, tables.common.usual_frame());
    let base_rtt = tables.ports().map(|port| port.link.base_rtt(frame)).max();
    let has_pool =
        tables.ports().any(|port| port.buffers.pooling.is_some() || port.buffers.dynamic.is_some());
    let has_storm = tables.faults.iter().any(|fault| fault.action == Condition::PauseStorm);
    let common = &mut tables.common;
    // A neighbour must have time to confirm a pause before the watchdog takes the pause for a storm.
    common.watchdog = watchdog(written.watchdog, base_rtt.unwrap_or_default() * 2)?;
    if has_storm && common.lossless.is_empty() {
        warnings.push("no class is lossless, so a pause storm stops nothing".into());
    }
    let unused = [
        ("watchdog", common.watchdog.is_some() && common.lossless.is_empty(), "a lossless class"),
        (
            "f_pfc",
            written.kind != FlowControlKind::FPfc && written.f_pfc != Default::default(),
            "`kind = \"f-pfc\"`",
        ),
        ("reserve", !has_pool && written.reserve.is_some(), "lanes that share a pool"),
        (
            "pause_encoding",
            written.pause_encoding != PauseEncoding::default()
                && (common.lossless.is_empty() || buffers::has_credits(common)),
            "a class that is paused",
        ),
        ("alpha", !has_pool && written.alpha.is_some(), "lanes that share a pool"),
    ];
    for (key, _, need) in unused.into_iter().filter(|unused| unused.1) {
        warnings.push(format!("flow_control.{key} has no effect without {need}"));
    }
    if let Some(count) = written.f_pfc.round_trips.filter(|count| !ROUND_TRIPS.contains(count)) {
        let remedy = format!("give {} to {}", ROUND_TRIPS.start(), ROUND_TRIPS.end());
        return Err(Invalid::new(
            "flow_control.f_pfc.round_trips",
            format!("it cannot be {count}"),
            remedy,
        ));
    }
    if written.kind == FlowControlKind::FPfc {
        let frame = Bytes::new(frame as u64);
        if let Some(target) = written.f_pfc.target.filter(|&target| target < frame) {
            let cause = format!("{target} is less than a frame");
            let remedy = format!("give at least {frame}");
            return Err(Invalid::new("flow_control.f_pfc.target", cause, remedy));
        }
        let round_trips = *written.f_pfc.round_trips.get_or_insert(USUAL_ROUND_TRIPS);
        for port in tables.ports_mut() {
            let default = (frame * TARGET_FRAMES).max(buffers::bdp(&port.link.reversed()) / 8);
            let target = written.f_pfc.target.unwrap_or(default);
            port.fine_pfc = Some(FinePfc { target, round_trips, has_cycles });
        }
        let all =
            || tables.ports().filter_map(|port| Some((port.fine_pfc?.target, port.buffers.xoff)));
        if let Some((target, xoff)) = all().find(|(target, xoff)| target >= xoff) {
            warnings
                .push(format!("F-PFC aims at a backlog of {target}, but PFC pauses above {xoff}"));
        }
        written.f_pfc.target = if_uniform(all().map(|(target, _)| target));
    }
    Ok(())
}

/// Returns the PFC watchdog's timeout, or `None` if the watchdog is off. A timeout below `shortest` is an error.
pub(crate) fn watchdog(written: Watchdog, shortest: Time) -> Result<Option<Time>, Invalid> {
    match written {
        Watchdog::After(time) if time < shortest => {
            let cause = format!("within {time} it could take any pause for a storm");
            Err(Invalid::new(
                "flow_control.watchdog",
                cause,
                format!("give at least {shortest}, or \"off\""),
            ))
        }
        Watchdog::After(time) => Ok(Some(time)),
        _ => Ok(None),
    }
}
