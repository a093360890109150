//! Gathers the runs of a sweep into lines. Runs that differ only in their seed make one point, their mean.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::chart::{Line, Marks, Point};
use super::saved::Run;

/// The runs that make one line, or one bar.
pub(super) struct Series<'a> {
    /// The varied values that all these runs share, as `key=value` pairs. It is empty if there are none.
    pub(super) title: String,
    /// The title of the panel that the line belongs to, or an empty string.
    pub(super) panel: String,
    pub(super) runs: Vec<&'a Run>,
}

/// Groups `runs` by their varied values, except for the seed and the key `along` a line. Each value of the `panel` key
/// gets a panel.
pub(super) fn gather<'a>(
    runs: impl Iterator<Item = &'a Run>,
    along: Option<&str>,
    panel: Option<&str>,
) -> Vec<Series<'a>> {
    let left_out: Vec<_> = ["seed"].into_iter().chain(along).chain(panel).collect();
    let mut all = Vec::<Series>::new();
    let mut places = BTreeMap::new();
    for run in runs {
        let title = run.title_without(&left_out);
        let panel = panel.map(|key| run.title_of(key)).unwrap_or_default();
        // What little a deadlocked run has delivered is no point on the curve of the others.
        let place = *places
            .entry((title.clone(), panel.clone(), run.fabric.deadlocked))
            .or_insert(all.len());
        if place == all.len() {
            all.push(Series { title, panel, runs: Vec::new() });
        }
        all[place].runs.push(run);
    }
    all
}

/// Returns the varied values of `run` but for its seed.
pub(super) fn without_seed(run: &Run) -> Map<String, Value> {
    run.varied
        .iter()
        .filter(|(key, _)| *key != "seed")
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// What one run adds to a point.
pub(super) struct Sample {
    /// Samples with the same place make one point, and points are ordered by it. It is 0 or more.
    pub(super) place: f64,
    /// The coordinates, or `None` if the run lacks the figure. The other seeds' figures then make no point either,
    /// since the worst run would be missing from their mean.
    pub(super) at: Option<[f64; 2]>,
    pub(super) marks: Marks,
}

impl Series<'_> {
    /// Returns the series' title, or `otherwise` if it has none, with the warnings that its runs need.
    pub(super) fn label(&self, otherwise: &str) -> String {
        let title = if self.title.is_empty() { otherwise } else { &self.title };
        let unfaithful = self.runs.iter().filter(|run| !run.fidelity.faithful).count();
        let fidelity = match unfaithful {
            0 => "",
            count if count == self.runs.len() => " (not faithful)",
            _ => " (not all faithful)",
        };
        let deadlock =
            if self.runs.iter().any(|run| run.fabric.deadlocked) { " (deadlocked)" } else { "" };
        format!("{title}{deadlock}{fidelity}")
    }

    /// Returns the line through the `samples` of each run. `remark` follows its label in the legend.
    pub(super) fn line(
        &self,
        otherwise: &str,
        remark: String,
        samples: impl Fn(&Run) -> Vec<Sample>,
    ) -> Line {
        let mut places = BTreeMap::<_, (Vec<Sample>, &Run)>::new();
        for &run in &self.runs {
            for sample in samples(run) {
                // The bits of a float that is not negative sort as the float does.
                places.entry(sample.place.to_bits()).or_insert((Vec::new(), run)).0.push(sample);
            }
        }
        let point = |(samples, run): (Vec<Sample>, &Run)| {
            let all = samples.iter().map(|sample| sample.at).collect::<Option<Vec<_>>>()?;
            let mean = |axis: usize| match all.iter().all(|at| at[axis] == all[0][axis]) {
                true => all[0][axis],
                false => all.iter().map(|at| at[axis]).sum::<f64>() / all.len() as f64,
            };
            let marks =
                samples.iter().fold(Marks::default(), |marks, sample| marks.or(sample.marks));
            Some(Point { at: [mean(0), mean(1)], marks, varied: without_seed(run).into() })
        };
        Line {
            name: if self.title.is_empty() { otherwise.into() } else { self.title.clone() },
            label: self.label(otherwise) + &remark,
            panel: self.panel.clone(),
            points: places.into_values().filter_map(point).collect(),
        }
    }
}
