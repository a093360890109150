//! A traffic's `flows`: as they are written, and as the sizes or the list that they stand for.

use serde::{Deserialize, Serialize};
use xorfabric_proto::mechanism::Chosen;
use xorfabric_proto::wire::flow::HEADERS_LEN;
use xorfabric_proto::{Bytes, Invalid};

use super::files::{Files, Refusal};
use crate::import::{
    self, Cdf, Columns, Hosts, Interpolation, LARGEST_FLOW, Listed, Reading, Scale, TimeUnit, Unit,
};
use crate::workload::WorkloadInfo;

const MOST_BUCKETS: usize = 1000;
/// The number of quantiles of a size distribution over which the unused part of a flow's last packet is averaged.
const STRATA: u32 = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { size = \"1MB\" }")]
pub(super) struct Written {
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cdf: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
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
    buckets: Option<Vec<Bytes>>,
}

/// Returns the default size buckets: the powers of ten from 1,000 up to the first that holds `largest` bytes.
pub(crate) fn decades(largest: u64) -> Vec<u64> {
    (3..).map(|power| 10u64.pow(power)).take_while(|&edge| edge / 10 < largest.max(1000)).collect()
}

/// Where flows come from.
#[derive(Debug)]
pub(crate) enum Supply {
    Drawn(Cdf),
    Listed(Vec<Listed>),
    /// A registered workload starts the flows during the run. With `None`, the run's application does.
    Workload(Option<Box<(Chosen, WorkloadInfo)>>),
}

#[derive(Debug)]
pub(crate) struct Flows {
    pub(crate) supply: Supply,
    /// The kernel's congestion control, if the flows use TCP.
    pub(crate) tcp: Option<String>,
    /// The number of the flows' transport in the tables, unless they use TCP. 0 is go-back-N.
    pub(crate) transport: u8,
    /// The upper edge in bytes of each size bucket of the report, rising. The last bucket holds all remaining flows.
    pub(crate) buckets: Vec<u64>,
    /// A description for people of how the flows' file was read, such as its units.
    pub(crate) reading: String,
}

impl Flows {
    /// Returns flows from `supply` that go-back-N sends.
    pub(crate) fn of(supply: Supply) -> Self {
        Self { supply, tcp: None, transport: 0, buckets: Vec::new(), reading: String::new() }
    }
}

impl Supply {
    /// Returns the mean payload of a flow, if that is known before the run.
    pub(crate) fn mean_bytes(&self) -> Option<f64> {
        match self {
            Self::Drawn(cdf) => Some(cdf.mean()),
            Self::Listed(all) => {
                Some(all.iter().map(|flow| flow.bytes as f64).sum::<f64>() / all.len() as f64)
            }
            Self::Workload(_) => None,
        }
    }

    /// Returns the mean IP bytes of a flow, headers included, if a full packet has `packet_len` IP bytes.
    pub(super) fn mean_ip_bytes(&self, packet_len: usize) -> f64 {
        let payload = (packet_len - HEADERS_LEN) as u64;
        let unused = |bytes: u64| (bytes.next_multiple_of(payload) - bytes) as f64;
        let unused = match self {
            Self::Drawn(cdf) => {
                let sizes = (0..STRATA)
                    .map(|stratum| cdf.size_at((f64::from(stratum) + 0.5) / f64::from(STRATA)));
                sizes.map(unused).sum::<f64>() / f64::from(STRATA)
            }
            Self::Listed(all) => {
                all.iter().map(|flow| unused(flow.bytes)).sum::<f64>() / all.len() as f64
            }
            Self::Workload(_) => 0.0,
        };
        let mean = self.mean_bytes().unwrap_or(0.0);
        mean + (mean + unused) / payload as f64 * HEADERS_LEN as f64
    }

    pub(crate) fn largest(&self) -> u64 {
        match self {
            Self::Drawn(cdf) => cdf.size_at(1f64.next_down()),
            Self::Listed(all) => all.iter().map(|flow| flow.bytes).max().unwrap_or(0),
            Self::Workload(_) => 0,
        }
    }
}

impl Written {
    pub(super) fn is_listed(&self) -> bool {
        self.file.is_some()
    }

    /// Checks this table, which is the value of `key`, reads the file that it names, and fills in its defaults.
    pub(super) fn resolve(
        &mut self,
        key: &str,
        (hosts, scale): (Hosts, Scale),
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
        let Self { unit, interpolation, columns, time_unit, .. } = *self;
        let mut reading = Reading {
            unit,
            packet_bytes: self.packet_bytes.map(Bytes::get),
            interpolation,
            columns,
            time_unit,
        };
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
                (
                    Supply::Listed(import::flow_list(&text, hosts, scale, &mut reading, warnings)?),
                    interpolation.is_some(),
                )
            }
            _ => {
                return refuse(
                    "",
                    "flows have one of `size`, `cdf` and `file`".into(),
                    "write `flows = { size = \"1MB\" }`",
                );
            }
        };
        if unused {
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
