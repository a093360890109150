//! The ECN thresholds of each router port.

use std::collections::BTreeMap;

use xorfabric_proto::congestion::{Marking, Signal};
use xorfabric_proto::faults::LinkId;
use xorfabric_proto::settings::{Ecn, EcnCurve, Settings};
use xorfabric_proto::table::{PortTable, Tables};
use xorfabric_proto::{Bytes, Invalid, RouterId, Time};

use crate::buffers;
use crate::topology::Topology;
use crate::usual::{Usual, if_uniform};

/// The defaults of HPCC's simulator. Kmin and DCTCP's step are what a port sends in so many microseconds, and Kmax is
/// a multiple of Kmin.
const MIN_MICROS: u64 = 32;
const STEP_MICROS: u64 = 24;
const MAX_FACTOR: u64 = 4;
/// A ramp treats a smaller BDP as one of this many frames, since a frame or two wait even without congestion.
const LEAST_RAMP_FRAMES: u64 = 8;
pub(crate) const USUAL_PROBABILITY: f64 = 0.2;

/// The default curve of ECN marking.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    /// DCQCN's slope.
    Slope,
    /// DCTCP's step.
    Step,
    /// Ultra Ethernet's ramp, from no mark at 0.2 BDP to all at 0.8.
    Ramp,
}

/// Gives each router port its ECN thresholds. The buffers must be in place.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    (topology, usual): (&Topology, &Usual),
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let ecn = &mut settings.ecn;
    let mut of_links = BTreeMap::new();
    for (index, entry) in settings.topology.link.iter().enumerate() {
        if let (Some(curve), [a, b]) = (entry.ecn, &entry.ends[..]) {
            let key = format!("topology.link[{index}]");
            let link = topology.find_link(&format!("{key}.ends"), [a, b])?;
            of_links.insert(link, (format!("{key}.ecn"), curve));
        }
    }
    let mut of_rates = BTreeMap::new();
    for (index, entry) in ecn.by_rate.iter().enumerate() {
        let key = format!("ecn.by_rate[{index}]");
        let curve = EcnCurve { min: entry.min, max: entry.max, probability: entry.probability };
        if of_rates.insert(entry.rate, (key.clone(), curve)).is_some() {
            let cause = format!("{} is listed twice", entry.rate);
            return Err(Invalid::new(format!("{key}.rate"), cause, "merge the two entries"));
        } else if tables.ports().all(|port| port.link.rate != entry.rate) {
            complete(&key, curve, default(&tables.adapters[0], usual, Time::ZERO, Shape::Slope))?;
            warnings.push(format!("{key} has no effect, since no link has {}", entry.rate));
        }
    }
    let is_marking = ecn.marking == Some(true);
    if !is_marking && (ecn.curve() != EcnCurve::default() || of_links.len() + of_rates.len() > 0) {
        warnings.push(
            "`[ecn]` has no effect without `marking = true`, or an algorithm that needs marks"
                .into(),
        );
    }

    let signal = tables.common.rate_control.as_ref().map(|table| table.signal);
    let has_rccc = tables.common.rccc.is_some();
    let shape = match signal {
        Some(Signal::Ecn) => Shape::Step,
        None if settings.hosts_use_dctcp => Shape::Step,
        Some(Signal::Cnp(_)) => Shape::Slope,
        Some(Signal::EcnAndRtt) => Shape::Ramp,
        _ if has_rccc || settings.has_spraying => Shape::Ramp,
        _ => Shape::Slope,
    };
    let base_rtt = settings.rate_control.round_trip.unwrap_or(usual.base_rtt());
    let general = ecn.curve();
    complete("ecn", general, default(&tables.adapters[0], usual, base_rtt, shape))?;
    let (mut uses_thresholds, mut uses_probability) = (false, false);
    for (index, router) in tables.routers.iter_mut().enumerate() {
        for port in &mut router.ports {
            let link = LinkId::from([RouterId::new(index).into(), port.peer]);
            let mut key = "ecn";
            let mut curve = EcnCurve::default();
            for (own_key, own) in
                [of_rates.get(&port.link.rate), of_links.get(&link)].into_iter().flatten()
            {
                key = own_key;
                curve = own.or(curve);
            }
            let marking = complete(key, curve.or(general), default(port, usual, base_rtt, shape))?;
            uses_thresholds |= curve.min.or(curve.max).is_none();
            uses_probability |= curve.probability.is_none() && marking.min < marking.max;
            // RCCC's receiver looks after its own link, so a mark from there would only mislead the sender.
            let is_left_to_rccc =
                has_rccc && port.peer.host().is_some() && !of_links.contains_key(&link);
            port.marking = (is_marking && !is_left_to_rccc).then_some(marking);
        }
    }

    if is_marking && !uses_thresholds && general.min.or(general.max).is_some() {
        warnings.push(
            "ecn.min and ecn.max have no effect: `ecn.by_rate` or a link's `ecn` covers every port"
                .into(),
        );
    }
    if is_marking && !uses_probability && general.probability.is_some() {
        warnings.push(
            "ecn.probability has no effect: every port has its own, or marks at a step".into(),
        );
    }
    let all = || tables.ports().filter_map(|port| Some((port.marking?, port.buffers)));
    if let Some((marking, _)) = all().find(|(marking, own)| marking.min >= own.limit()) {
        warnings.push(format!(
            "ecn.min is {}, so buffers may fill before anything is marked",
            marking.min
        ));
    }
    if uses_thresholds {
        ecn.min = ecn.min.or(if_uniform(all().map(|(marking, _)| marking.min)));
        ecn.max = ecn.max.or(if_uniform(all().map(|(marking, _)| marking.max)));
    }
    if uses_probability {
        ecn.probability =
            ecn.probability.or(if_uniform(all().map(|(marking, _)| marking.probability)));
    }
    Ok(())
}

/// Returns the default thresholds of `port`. They leave room for a long RTT, and stay well within a small buffer.
fn default(port: &PortTable, usual: &Usual, base_rtt: Time, shape: Shape) -> Marking {
    let bdp = port.link.nominal_rate().bytes_in(base_rtt).max(buffers::bdp(&port.link));
    if shape == Shape::Ramp {
        let frame = usual.frame as u64;
        let frames = bdp.min(port.buffers.limit()).get().div_ceil(frame).max(LEAST_RAMP_FRAMES);
        let min = Bytes::new(frames.div_ceil(5) * frame).min(port.buffers.limit() / 4);
        return Marking { min, max: min * MAX_FACTOR, probability: 1.0 };
    }
    let is_step = shape == Shape::Step;
    let (micros, parts) = if is_step { (STEP_MICROS, 3) } else { (MIN_MICROS, 6) };
    let min = usual.bytes_in_micros(&port.link, micros).max(bdp / 4);
    let min = min.min(port.buffers.limit() / parts).max(usual.path().frame * 2);
    match is_step {
        true => Marking { min, max: min, probability: 1.0 },
        false => Marking { min, max: min * MAX_FACTOR, probability: USUAL_PROBABILITY },
    }
}

/// Checks the `curve` that is written under `key`, and gives it the shape of the `usual` one where it is silent.
fn complete(key: &str, curve: EcnCurve, usual: Marking) -> Result<Marking, Invalid> {
    let factor = usual.max.get() / usual.min.get();
    let below = |max: Bytes| if factor == 1 { max } else { usual.min.min(max) };
    let min = curve.min.or(curve.max.map(below)).unwrap_or(usual.min);
    let max = curve.max.unwrap_or(min * factor);
    let probability = curve.probability.unwrap_or(if min < max && factor == 1 {
        USUAL_PROBABILITY
    } else {
        usual.probability
    });
    if max < min {
        Err(Invalid::new(
            format!("{key}.max"),
            format!("{max} is below `min`, {min}"),
            "raise it, or lower `min`",
        ))
    } else if !(0.0..=1.0).contains(&probability) {
        Err(Invalid::new(
            format!("{key}.probability"),
            format!("it cannot be {probability}"),
            "give 0 to 1",
        ))
    } else {
        Ok(Marking { min, max, probability })
    }
}

/// Returns the thresholds of all ports of a lone router, if it marks.
pub(crate) fn of_interfaces(ecn: &Ecn, usual: Marking) -> Result<Option<Marking>, Invalid> {
    if !ecn.by_rate.is_empty() {
        return Err(Invalid::new(
            "ecn.by_rate",
            "it is only for a fabric",
            "give `ecn.min` and `ecn.max`",
        ));
    }
    Ok(Some(complete("ecn", ecn.curve(), usual)?).filter(|_| ecn.marking == Some(true)))
}
