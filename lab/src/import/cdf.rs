//! Distributions of flow sizes.

use serde::{Deserialize, Serialize};

use super::text::Row;
use super::{LARGEST_FLOW, Reading, Text, Unit};
use crate::Error;

const FORMS: &str = "each line is `size probability`, or `packets 1 probability`";
/// The payload of NetSys's packets, in bytes.
const PACKET_BYTES: u64 = 1460;
/// No published distribution in bytes ends below this size, and web search in packets does.
const SMALL_MAXIMUM: f64 = 50_000.0;
/// Every published distribution in packets starts below this size.
const SMALL_MINIMUM: f64 = 100.0;
/// No published distribution in bytes has a median below this size, and data mining in packets does.
const SMALL_MEDIAN: f64 = 8.0;
/// No published distribution in packets reaches this size, and most in bytes do.
const LARGE_MAXIMUM: f64 = 1_000_000.0;
/// The share by which a declared mean may differ from the mean of the points.
const MEAN_TOLERANCE: f64 = 0.01;

/// Which flow sizes occur between two points of a distribution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Interpolation {
    /// All sizes between two points occur equally often.
    Linear,
    /// Only the listed sizes occur.
    Steps,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Cdf {
    /// Each point is a size in bytes and the share of flows that are no larger. The last share is 1.
    points: Vec<[f64; 2]>,
    interpolation: Interpolation,
}

/// Returns whether the sizes of these `points` can be taken to count the `usual` unit of their form. Tools keep
/// distributions in bytes and in packets side by side: Homa's files, which start with a mean, mix both in one folder.
fn fits_unit(points: &[[f64; 2]], usual: Unit, has_mean: bool) -> bool {
    let [largest, end] = points[points.len() - 1];
    if usual == Unit::Packets {
        return largest < LARGE_MAXIMUM;
    }
    let starts_small = points.iter().any(|&[size, _]| size > 0.0 && size < SMALL_MINIMUM);
    let has_small_median =
        points.iter().any(|&[size, share]| size < SMALL_MEDIAN && share >= end / 2.0);
    !(has_small_median || largest < SMALL_MAXIMUM && (has_mean || starts_small))
}

impl Cdf {
    pub(crate) fn read(
        text: &Text,
        reading: &mut Reading,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let mut rows = text.rows().skip_while(Row::is_heading).peekable();
        let mean = rows
            .next_if(|row| row.fields.len() == 1)
            .map(|row| row.number(0, "mean"))
            .transpose()?;
        let rows: Vec<_> = rows.skip_while(Row::is_heading).collect();
        let (first, last) =
            rows.first().zip(rows.last()).ok_or_else(|| text.lacks("sizes", FORMS))?;
        let columns = first.fields.len();

        let mut points = Vec::<[f64; 2]>::new();
        for row in &rows {
            if row.fields.len() != columns
                || columns != 2 && (columns != 3 || row.whole(1, "").ok() != Some(1))
            {
                return Err(row.refuse(
                    "this is no point of a distribution",
                    format!("{FORMS}, with a point for decimals"),
                ));
            }
            row.check_ungrouped(0, "size")?;
            let mut bare = row.clone();
            bare.fields[columns - 1] = row.fields[columns - 1].trim_end_matches('%');
            let point = [row.number(0, "size")?, bare.number(columns - 1, "probability")?];
            for (column, what) in ["size", "probability"].into_iter().enumerate() {
                if let Some(before) = points.last().filter(|before| before[column] > point[column])
                {
                    let cause =
                        format!("the {what} falls from {} to {}", before[column], point[column]);
                    return Err(
                        row.refuse(cause, "in a cumulative distribution, neither column may fall")
                    );
                }
            }
            points.push(point);
        }

        let [largest, end] = points[points.len() - 1];
        if [1.0, 100.0].iter().all(|whole| (end / whole - 1.0).abs() > 1e-3) {
            return Err(last.refuse(
                format!("the distribution ends at {end}"),
                "end it at 1, or at 100 for percent",
            ));
        }
        let usual = if columns == 3 { Unit::Packets } else { Unit::Bytes };
        if reading.unit.is_none()
            && reading.packet_bytes.is_none()
            && !fits_unit(&points, usual, mean.is_some())
        {
            return Err(last.refuse(
                format!("sizes up to {largest} could count bytes or packets"),
                format!("set `flows.unit` to \"bytes\", or to \"packets\" for those of {PACKET_BYTES} bytes or of `flows.packet_bytes`"),
            ));
        }
        let unit = reading.unit_bytes(text, usual, PACKET_BYTES, warnings)?;
        if !(1.0..=LARGEST_FLOW as f64).contains(&(largest * unit)) {
            return Err(last.refuse(
                format!("the largest flow cannot have {} bytes", largest * unit),
                format!("give 1 to {LARGEST_FLOW}"),
            ));
        }
        let is_usual = reading.interpolation.is_none();
        let usual = mean.map_or(Interpolation::Linear, |_| Interpolation::Steps);
        let points = points.iter().map(|[size, share]| [size * unit, share / end]).collect();
        let cdf = Self { points, interpolation: *reading.interpolation.get_or_insert(usual) };
        let steps_mean = cdf.mean() / unit;
        if let Some(mean) = mean.filter(|_| is_usual)
            && (steps_mean - mean).abs() > MEAN_TOLERANCE * mean
        {
            return Err(first.refuse(
                format!("the lone number above declares a mean of {mean}, but as steps these points have {steps_mean:.1}"),
                "correct or remove that line, or set `flows.interpolation` to \"linear\" or \"steps\"",
            ));
        }
        Ok(cdf)
    }

    /// Returns a distribution in which every flow has `bytes` bytes.
    pub(crate) fn constant(bytes: u64) -> Self {
        Self { points: vec![[bytes as f64, 1.0]], interpolation: Interpolation::Steps }
    }

    /// Returns the mean flow size, in bytes.
    pub(crate) fn mean(&self) -> f64 {
        let parts = self.points.windows(2).map(|pair| {
            let [[from, before], [to, after]] = [pair[0], pair[1]];
            (after - before)
                * if self.interpolation == Interpolation::Steps { to } else { (from + to) / 2.0 }
        });
        self.points[0][0] * self.points[0][1] + parts.sum::<f64>()
    }

    /// Returns the size in bytes, at least 1, that this `share` of flows does not exceed. `share` must be below 1.
    pub(crate) fn size_at(&self, share: f64) -> u64 {
        let at = self.points.partition_point(|point| point[1] <= share).min(self.points.len() - 1);
        let [to, after] = self.points[at];
        let size = match at.checked_sub(1).map(|before| self.points[before]) {
            Some([from, before]) if self.interpolation == Interpolation::Linear => {
                from + (to - from) * (share - before) / (after - before)
            }
            _ => to,
        };
        (size.round() as u64).max(1)
    }
}
