//! The result of one run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use xorfabric_dataplane::{Meters, Snapshot, TimeSeries};
use xorfabric_proto::settings::Resolved;
use xorfabric_proto::{HostId, Rate};

use super::names::Names;
use super::timeline::{self, Timeline};
use super::{changes, records};
use crate::fabric::EngineInUse;
use crate::fidelity::Fidelity;
use crate::guests::GuestsResult;
use crate::scenario::Stream;
use crate::scenario::{Input, Scenario};
use crate::traffic::{FlowRecord, TrafficResult, fairness};
use crate::{Case, Override};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    Live,
    Sim,
}

/// All that the engine and the hosts measured in one run.
pub(crate) struct Measured {
    pub(crate) mode: Mode,
    pub(crate) engine: EngineInUse,
    pub(crate) fidelity: Fidelity,
    pub(crate) guests: Option<GuestsResult>,
    pub(crate) traffic: Vec<TrafficResult>,
    pub(crate) flows: Vec<FlowRecord>,
    pub(crate) series: TimeSeries,
    pub(crate) meters: Meters,
    pub(crate) snapshot: Snapshot,
}

#[derive(Serialize)]
pub(crate) struct Run {
    pub(crate) mode: Mode,
    #[serde(serialize_with = "by_key")]
    pub(crate) varied: Vec<Override>,
    pub(crate) scenario: ScenarioRecord,
    pub(crate) engine: EngineInUse,
    pub(crate) fidelity: Fidelity,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) guests: Option<GuestsResult>,
    /// The paths of the files that programs have left, from the folder of the result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) files: Vec<String>,
    /// The content of each of `files`, until that is saved.
    #[serde(skip)]
    pub(crate) contents: Vec<Vec<u8>>,
    #[serde(serialize_with = "by_name")]
    pub(crate) traffic: Vec<(String, TrafficResult)>,
    /// Jain's index over the sources of all traffic.
    pub(crate) fairness: Option<f64>,
    #[serde(flatten)]
    pub(crate) snapshot: Snapshot,
    timeline: Option<Timeline>,
}

#[derive(Serialize)]
pub(crate) struct ScenarioRecord {
    #[serde(flatten)]
    pub(crate) settings: Resolved<Scenario>,
    inputs: Vec<Input>,
}

impl ScenarioRecord {
    pub(crate) fn of(case: &Case) -> Self {
        Self { settings: case.scenario.clone(), inputs: case.inputs.clone() }
    }
}

/// The fields that are read back from a saved run. The others follow from the command that is being resumed.
#[derive(Deserialize)]
struct Saved {
    mode: Mode,
    engine: EngineInUse,
    fidelity: Fidelity,
    guests: Option<GuestsResult>,
    #[serde(default)]
    files: Vec<String>,
    traffic: BTreeMap<String, TrafficResult>,
    fairness: Option<f64>,
    #[serde(flatten)]
    snapshot: Snapshot,
    timeline: Option<Timeline>,
}

pub(crate) fn by_key<S: Serializer>(varied: &[Override], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(varied.iter().map(|varied| (&varied.key, &varied.value)))
}

fn by_name<S: Serializer>(
    traffic: &[(String, TrafficResult)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(traffic.iter().map(|(name, result)| (name, result)))
}

/// Returns the bits per second at which all sources of `stream` would have a load of 1.
fn capacity(case: &Case, stream: &Stream) -> Option<f64> {
    let adapters = &case.plan.tables.adapters;
    let usual = case.scenario.topology.host_rate.filter(|&rate| rate != Rate::UNLIMITED)?;
    let bps = if adapters.iter().any(|port| port.link.rate == usual) {
        usual.as_bps() as f64 * stream.source_count() as f64
    } else {
        // All links have been given rates of their own.
        let rate = |host: HostId| adapters[host.index()].link.nominal_rate().as_bps() as f64;
        stream.senders.iter().map(|sender| rate(sender.host) * sender.share).sum()
    };
    (bps > 0.0).then_some(bps)
}

impl Run {
    pub(crate) fn new(case: &Case, varied: &[Override], measured: Measured) -> Self {
        let Measured {
            mode, engine, fidelity, guests, mut traffic, mut snapshot, mut series, ..
        } = measured;
        let varied_json = by_key(varied, serde_json::value::Serializer).unwrap_or_default();
        let (files, contents) =
            records::take_files(case, &varied_json, &mut traffic).into_iter().unzip();
        let names = Names::new(&case.plan);
        for (result, stream) in traffic.iter_mut().zip(&case.streams) {
            let shares = result.throughput_bps.zip(capacity(case, stream));
            result.accepted_load = shares.map(|(bps, capacity)| bps / capacity);
        }
        for outage in &mut snapshot.outages {
            outage.target = names.of_target(outage.target);
        }
        let mut lost_at_relays = BTreeMap::new();
        for link in snapshot.links.iter().filter(|link| names.is_relay(link.from)) {
            lost_at_relays.insert(names.of_link([link.from, link.to]), link.lost_to_faults);
        }
        let mut links = Vec::new();
        series.links.resize_with(snapshot.links.len(), || (snapshot.links[0].from, Vec::new()));
        for (mut link, (_, intervals)) in
            std::mem::take(&mut snapshot.links).into_iter().zip(std::mem::take(&mut series.links))
        {
            if !names.is_relay(link.from) {
                timeline::set_shares(case, &mut link, &intervals);
                [link.from, link.to] = names.of_link([link.from, link.to]);
                link.lost_to_faults += lost_at_relays.get(&[link.from, link.to]).unwrap_or(&0);
                links.push((link, intervals));
            }
        }
        let timeline = Timeline::new(
            case,
            &names,
            &links,
            &series.accepted_bytes,
            &traffic,
            snapshot.fabric.elapsed_ns,
        );
        snapshot.links = links.into_iter().map(|(link, _)| link).collect();
        Self {
            timeline,
            mode,
            varied: varied.to_vec(),
            scenario: ScenarioRecord::of(case),
            engine,
            fidelity,
            guests,
            files,
            contents,
            fairness: fairness(traffic.iter().flat_map(|result| &result.shares)),
            traffic: case.streams.iter().map(|stream| stream.name.clone()).zip(traffic).collect(),
            snapshot,
        }
    }

    /// Reads a `saved` run that was made with these `varied` values. Unless it is a run of `case` in the `wanted` mode,
    /// the error says what has changed.
    pub(crate) fn restore(
        case: &Case,
        varied: &[Override],
        wanted: Mode,
        saved: &Value,
    ) -> Result<Self, String> {
        const DAMAGED: &str = "a run in it has been edited, or was written by another build";
        let mut scenario = ScenarioRecord::of(case);
        changes::between(&saved["scenario"], &serde_json::to_value(&scenario).unwrap_or_default())
            .map_or(Ok(()), Err)?;
        // A kept run still tells from which files it came.
        scenario.inputs = Vec::deserialize(&saved["scenario"]["inputs"]).map_err(|_| DAMAGED)?;
        let Saved {
            mode,
            engine,
            fidelity,
            guests,
            files,
            mut traffic,
            fairness,
            snapshot,
            timeline,
        } = Saved::deserialize(saved).map_err(|_| DAMAGED)?;
        if mode != wanted {
            return Err(if mode == Mode::Sim {
                "its runs were simulated, and these would be live"
            } else {
                "its runs were live, and these would be simulated"
            }
            .into());
        }
        let traffic = case
            .streams
            .iter()
            .map(|stream| traffic.remove_entry(&stream.name))
            .collect::<Option<_>>()
            .ok_or(DAMAGED)?;
        let run = Self {
            mode,
            varied: varied.to_vec(),
            scenario,
            engine,
            fidelity,
            guests,
            files,
            contents: Vec::new(),
            traffic,
            fairness,
            snapshot,
            timeline,
        };
        serde_json::to_value(&run)
            .is_ok_and(|again| again == *saved)
            .then_some(run)
            .ok_or(DAMAGED.into())
    }
}
