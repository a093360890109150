//! A traffic's `flows`: as they are written, and as the sizes or the list that they stand for.

use serde::{Deserialize, Serialize};

use xorfabric_proto::{Bytes, Invalid};

use super::files::{Files, Refusal};
use super::listed::{self, Stage};
use super::supply::{Flows, Supply};
use crate::import::{
    self, Cdf, Columns, Goal, Hosts, Interpolation, LARGEST_FLOW, Matrix, Reading, Scale, TimeUnit,
    Unit,
};

/// LogGOPSim's default for the longest send that does not wait for its receive.
const USUAL_EAGER: Bytes = Bytes::new(65_535);

const MOST_BUCKETS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { size = \"1MB\" }")]
pub(super) struct Written {
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cdf: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unit: Option<Unit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    packet_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    interpolation: Option<Interpolation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    columns: Option<Columns>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time_unit: Option<TimeUnit>,
    /// In a GOAL schedule, the longest send that ends without waiting for its receive.
    #[serde(skip_serializing_if = "Option::is_none")]
    eager: Option<Bytes>,
    buckets: Option<Vec<Bytes>>,
}

/// Returns the default size buckets: the powers of ten from 1,000 up to the first that holds `largest` bytes.
pub(crate) fn decades(largest: u64) -> Vec<u64> {
    (3..).map(|power| 10u64.pow(power)).take_while(|&edge| edge / 10 < largest.max(1000)).collect()
}

impl Written {
    pub(super) fn is_listed(&self) -> bool {
        self.file.is_some()
    }

    fn reading(&self) -> Reading {
        let Self { unit, interpolation, columns, time_unit, .. } = *self;
        Reading {
            unit,
            packet_bytes: self.packet_bytes.map(Bytes::get),
            interpolation,
            columns,
            time_unit,
        }
    }

    /// Returns the classes that the flows of this table's list name. Errors in the list are left to [`Self::resolve`].
    pub(super) fn classes(&self, key: &str, hosts: Hosts, files: &mut Files) -> Vec<u8> {
        let text =
            self.file.as_ref().and_then(|path| files.read(&format!("{key}.file"), path).ok());
        let list = text.filter(|text| !Goal::is_form_of(text) && !Matrix::is_form_of(text));
        let read = |text| {
            import::flow_list(text, hosts, Scale::default(), &mut self.reading(), &mut Vec::new())
                .ok()
        };
        list.as_deref().and_then(read).into_iter().flatten().filter_map(|flow| flow.class).collect()
    }

    /// Checks this table, which is the value of `key`, reads the file that it names, and fills in its defaults.
    pub(super) fn resolve(
        &mut self,
        key: &str,
        stage: Stage,
        files: &mut Files,
        warnings: &mut Vec<String>,
    ) -> Result<Flows, Refusal> {
        let refuse = |inner: &str, cause: String, remedy: &str| {
            Err(Invalid::new(format!("{key}{inner}"), cause, remedy).into())
        };
        for (inner, size) in [(".size", self.size), (".packet_bytes", self.packet_bytes)] {
            if let Some(size) = size.filter(|size| !(1..=LARGEST_FLOW).contains(&size.get())) {
                return refuse(
                    inner,
                    format!("it cannot be {size}"),
                    &format!("give 1 to {LARGEST_FLOW} bytes"),
                );
            }
        }
        if self.unit == Some(Unit::Bytes) && self.packet_bytes.is_some() {
            warnings.push(format!("{key}.packet_bytes has no effect with `unit = \"bytes\"`"));
        }
        let Self { interpolation, columns, time_unit, .. } = *self;
        let mut reading = self.reading();
        let (supply, unused) = match (self.size, &self.cdf, &self.file) {
            (Some(size), None, None) => {
                (Supply::Drawn(Cdf::constant(size.get())), reading != Reading::default())
            }
            (None, Some(path), None) => {
                let cdf =
                    Cdf::read(&*files.read(&format!("{key}.cdf"), path)?, &mut reading, warnings)?;
                (Supply::Drawn(cdf), columns.is_some() || time_unit.is_some())
            }
            (None, None, Some(path)) => {
                let text = files.read(&format!("{key}.file"), path)?;
                if Goal::is_form_of(&text) {
                    let eager = self.eager.get_or_insert(USUAL_EAGER).get();
                    (listed::goal(&text, stage, eager, warnings)?, reading != Reading::default())
                } else {
                    (listed::flows(&text, stage, &mut reading, warnings)?, interpolation.is_some())
                }
            }
            _ => {
                return refuse(
                    "",
                    "flows have one of `size`, `cdf` and `file`".into(),
                    "write `flows = { size = \"1MB\" }`",
                );
            }
        };
        if unused || self.eager.is_some() && !matches!(supply, Supply::Goal(_)) {
            warnings.push(format!("{key} has keys on how to read a kind of file that it does not name; they are ignored"));
        }
        (self.unit, self.packet_bytes) = (reading.unit, reading.packet_bytes.map(Bytes::new));
        (self.interpolation, self.columns, self.time_unit) =
            (reading.interpolation, reading.columns, reading.time_unit);

        let largest = supply.largest();
        let mut buckets: Vec<_> = self
            .buckets
            .get_or_insert_with(|| decades(largest).into_iter().map(Bytes::new).collect())
            .iter()
            .map(|edge| edge.get())
            .collect();
        if !buckets.is_sorted_by(|a, b| a < b)
            || buckets.contains(&0)
            || buckets.len() > MOST_BUCKETS
        {
            let remedy = format!(
                "give up to {MOST_BUCKETS} rising sizes above 0, as in [\"10kB\", \"1MB\"]"
            );
            return refuse(".buckets", "these cannot divide flows by size".into(), &remedy);
        }
        buckets.extend(Some(largest).filter(|largest| buckets.last() < Some(largest)));
        Ok(Flows { buckets, reading: reading.to_string(), ..Flows::of(supply) })
    }
}
