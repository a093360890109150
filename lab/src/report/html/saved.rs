//! A result, as it is read back.

use std::io::BufReader;
use std::path::Path;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use xorfabric_dataplane::{FabricStats, LinkStats, Outage};
use xorfabric_proto::Time;

use crate::Error;
use crate::demo::{DEMO_KEYS, MECHANISMS};
use crate::fabric::EngineInUse;
use crate::fidelity::Fidelity;
use crate::results::{FORMAT, Mode, Timeline};
use crate::traffic::TrafficResult;

#[derive(Deserialize)]
pub(super) struct Saved {
    format: u32,
    pub(super) version: String,
    pub(super) runs: Vec<Run>,
}

#[derive(Deserialize)]
pub(super) struct Run {
    pub(super) mode: Mode,
    pub(super) varied: Map<String, Value>,
    pub(super) scenario: Value,
    pub(super) engine: EngineInUse,
    pub(super) fidelity: Fidelity,
    pub(super) guests: Option<crate::guests::GuestsResult>,
    #[serde(deserialize_with = "in_order")]
    pub(super) traffic: Vec<(String, TrafficResult)>,
    pub(super) fabric: FabricStats,
    pub(super) links: Vec<LinkStats>,
    #[serde(default)]
    pub(super) outages: Vec<Outage>,
    pub(super) timeline: Option<Timeline>,
}

fn in_order<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<(String, TrafficResult)>, D::Error> {
    let entry = |(name, value)| {
        Ok((name, serde_json::from_value(value).map_err(serde::de::Error::custom)?))
    };
    Map::deserialize(deserializer)?.into_iter().map(entry).collect()
}

/// Returns the error for a result `file` that cannot be read.
pub(super) fn unreadable(file: &Path, cause: impl std::fmt::Display) -> Error {
    let remedy =
        format!("give a folder that `run --out` or `demo --out` has written, in format {FORMAT}");
    Error::bad_input(format!("cannot read {}: {cause}", file.display()), remedy)
}

impl Saved {
    pub(super) fn read(file: &Path) -> Result<Self, Error> {
        let refuse = |cause: String| unreadable(file, cause);
        let reader =
            BufReader::new(std::fs::File::open(file).map_err(|error| refuse(error.to_string()))?);
        match serde_json::from_reader::<_, Self>(reader)
            .map_err(|error| refuse(error.to_string()))?
        {
            Self { format, .. } if format != FORMAT => {
                Err(refuse(format!("it has format {format}")))
            }
            saved if saved.runs.is_empty() => Err(refuse("it has no run".into())),
            saved => Ok(saved),
        }
    }
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Run {
    /// Returns the demo's name for the run's mechanism, if the run is one of the demo's.
    pub(super) fn mechanism(&self) -> Option<&'static str> {
        let is_it = |values: [&str; 3]| {
            let mut own = self.varied.iter().map(|(key, value)| (&key[..], value.as_str()));
            DEMO_KEYS
                .into_iter()
                .zip(values)
                .all(|(key, value)| own.next() == Some((key, Some(value))))
        };
        MECHANISMS.iter().find(|mechanism| is_it(mechanism.1)).map(|mechanism| mechanism.0)
    }

    /// Returns the varied values that set the run apart, except for the keys in `left_out`. The title
    /// is empty if nothing was varied.
    pub(super) fn title_without(&self, left_out: &[&str]) -> String {
        let mechanism = self.mechanism();
        let others = self.varied.iter().skip(mechanism.map_or(0, |_| DEMO_KEYS.len()));
        let others = others
            .filter(|(key, _)| !left_out.contains(&&key[..]))
            .map(|(key, value)| format!("{}={}", self.shorten(key), text(value)));
        mechanism.map(String::from).into_iter().chain(others).collect::<Vec<_>>().join(", ")
    }

    /// Returns the run's value of one varied `key`, as `key=value`.
    pub(super) fn title_of(&self, key: &str) -> String {
        format!("{}={}", self.shorten(key), self.varied.get(key).map(text).unwrap_or_default())
    }

    /// Returns the second key that the sweep varies, not counting the seed. The demo's mechanisms count as one key.
    pub(super) fn second_key(&self) -> Option<&str> {
        let first = self.mechanism().map_or(1, |_| DEMO_KEYS.len());
        self.varied.keys().filter(|key| *key != "seed").nth(first).map(String::as_str)
    }

    /// Returns the last word of a varied `key` if that tells it from the other varied keys, or else the whole key.
    fn shorten<'a>(&self, key: &'a str) -> &'a str {
        let last = |key: &'a str| key.rsplit('.').next().unwrap_or(key);
        let alike = self.varied.keys().filter(|other| other.rsplit('.').next() == Some(last(key)));
        if self.varied.len() > 1 && alike.count() == 1 { last(key) } else { key }
    }

    /// Returns a plot's `title`, followed by the run's label if the run needs one.
    pub(super) fn heading(&self, title: &str) -> String {
        if self.varied.is_empty() && self.warning().is_empty() {
            title.into()
        } else {
            format!("{title}: {}", self.label())
        }
    }

    pub(super) fn title(&self) -> String {
        Some(self.title_without(&[])).filter(|title| !title.is_empty()).unwrap_or("the run".into())
    }

    /// Returns the warning that must accompany the run's figures wherever they are shown, or an empty string.
    pub(super) fn warning(&self) -> &'static str {
        match (self.fidelity.faithful, self.fabric.deadlocked) {
            (true, false) => "",
            (true, true) => " (deadlocked)",
            (false, false) => " (not faithful)",
            (false, true) => " (deadlocked, not faithful)",
        }
    }

    pub(super) fn label(&self) -> String {
        self.title() + self.warning()
    }

    pub(super) fn result(&self, name: &str) -> Option<&TrafficResult> {
        self.traffic.iter().find(|traffic| traffic.0 == name).map(|traffic| &traffic.1)
    }

    pub(super) fn time(&self, key: &str) -> Time {
        Time::deserialize(&self.scenario[key]).unwrap_or_default()
    }
}
