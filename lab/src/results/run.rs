//! The result of one run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use xorfabric_dataplane::{Meters, Snapshot, TimeSeries};
use xorfabric_proto::settings::Resolved;
use xorfabric_proto::{HostId, NodeId};

use super::records;
use super::timeline::Timeline;
use crate::fabric::EngineInUse;
use crate::fidelity::Fidelity;
use crate::guests::GuestsResult;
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

impl Run {
    pub(crate) fn new(case: &Case, varied: &[Override], measured: Measured) -> Self {
        let Measured { mode, engine, fidelity, guests, mut traffic, mut snapshot, series, .. } =
            measured;
        let varied_json = by_key(varied, serde_json::value::Serializer).unwrap_or_default();
        let (files, contents) =
            records::take_files(case, &varied_json, &mut traffic).into_iter().unzip();
        let of_host = |(host, own): (usize, Vec<HostId>)| {
            own.into_iter().map(move |adapter| (adapter.into(), HostId::new(host).into()))
        };
        let owners: BTreeMap<NodeId, NodeId> =
            case.plan.adapters().into_iter().enumerate().flat_map(of_host).collect();
        let hops =
            traffic.iter_mut().filter_map(|result| Some(&mut result.tail.as_mut()?.worst_hop));
        let links = snapshot.links.iter_mut().flat_map(|link| [&mut link.from, &mut link.to]);
        for end in links.chain(hops.flat_map(|hop| [&mut hop.from, &mut hop.to])) {
            *end = *owners.get(end).unwrap_or(end);
        }
        let bytes = traffic.iter_mut().map(|result| std::mem::take(&mut result.bytes_by_interval));
        Self {
            timeline: Timeline::new(case, &series, bytes, &mut snapshot.links),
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

    /// Reads a `saved` run. Returns `None` unless it matches `case` and `varied` in every field.
    pub(crate) fn restore(case: &Case, varied: &[Override], saved: &Value) -> Option<Self> {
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
        } = Saved::deserialize(saved).ok()?;
        let traffic = case
            .streams
            .iter()
            .map(|stream| traffic.remove_entry(&stream.name))
            .collect::<Option<_>>()?;
        let run = Self {
            mode,
            varied: varied.to_vec(),
            scenario: ScenarioRecord::of(case),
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
        (serde_json::to_value(&run).ok()? == *saved).then_some(run)
    }
}
