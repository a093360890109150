//! The result of `bcast`, as JSON and as tables.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use xorfabric_control::{Edge, Tree};
use xorfabric_dataplane::Counters;
use xorfabric_proto::{Bytes, NodeId, Time};

use super::options::BroadcastOptions;
use super::timing::{BACK_TO_BACK, Task, Times};
use crate::fabric::EngineInUse;
use crate::fidelity::Fidelity;
use crate::results::{FORMAT, Measured, Mode, ScenarioRecord, VERSION};
use crate::traffic::Counts;
use crate::{Case, Error};
use crate::{report, units};

/// The relative error of the measured time above which the report remarks on it.
const NOTABLE_ERROR: f64 = 0.1;

/// The result of one algorithm at one size.
#[derive(Serialize)]
pub(super) struct Outcome {
    algorithm: &'static str,
    size: u64,
    #[serde(flatten)]
    times: Times,
    engine: EngineInUse,
    fidelity: Fidelity,
    /// Whether the machine's own lateness could explain a good part of the times.
    noisy: bool,
    traffic: BTreeMap<String, Option<Counts>>,
    fabric: Counters,
}

impl Outcome {
    pub(super) fn new(
        case: &Case,
        algorithm: &'static str,
        task: Task,
        times: Times,
        measured: Measured,
    ) -> Self {
        let Measured { engine, fidelity, traffic, snapshot, .. } = measured;
        let names = case.streams.iter().map(|stream| stream.name.clone());
        Self {
            algorithm,
            size: task.size,
            noisy: fidelity.could_explain_mean(times.true_ns, times.depth),
            times,
            engine,
            fidelity,
            traffic: names.zip(traffic.iter().map(|result| result.counts)).collect(),
            fabric: snapshot.fabric.counters,
        }
    }

    /// Returns the measured time's error relative to the true time, if it is above `NOTABLE_ERROR`.
    fn error(&self) -> Option<f64> {
        let error = self.times.measured_ns as f64 / self.times.true_ns as f64 - 1.0;
        (error.abs() > NOTABLE_ERROR).then_some(error)
    }

    fn title(&self) -> String {
        format!("{}, {}", self.algorithm, Bytes::new(self.size))
    }
}

#[derive(Serialize)]
struct Level<'a> {
    name: &'a str,
    /// The number of the level's parts that have a host of the broadcast.
    parts: usize,
}

#[derive(Serialize)]
pub(super) struct Report<'a> {
    format: u32,
    version: &'static str,
    mode: Mode,
    root: NodeId,
    receivers: BTreeSet<NodeId>,
    piece: Option<u64>,
    class: u8,
    levels: Vec<Level<'a>>,
    results: &'a [Outcome],
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    trees: BTreeMap<&'a str, &'a [Edge]>,
    scenario: ScenarioRecord,
    #[serde(skip)]
    context: (&'a Case, &'a BroadcastOptions),
    #[serde(skip)]
    algorithms: Vec<&'a str>,
}

impl<'a> Report<'a> {
    pub(super) fn new(
        case: &'a Case,
        options: &'a BroadcastOptions,
        trees: &'a [(&'a str, Tree)],
        results: &'a [Outcome],
    ) -> Self {
        let root = trees.first().map(|(_, tree)| tree.root).unwrap_or_default();
        let edges = trees.iter().flat_map(|(_, tree)| &tree.edges);
        let receivers: BTreeSet<_> = edges.map(|edge| edge.to).collect();
        let levels = case.plan.levels.all().iter().map(|level| {
            let parts = receivers.iter().chain([&root]).map(|host| level.part_of[host.position(0)]);
            Level { name: &level.name, parts: parts.collect::<BTreeSet<_>>().len() }
        });
        let shown = trees.iter().filter(|_| options.tree);
        Self {
            format: FORMAT,
            version: VERSION,
            mode: if options.sim { Mode::Sim } else { Mode::Live },
            root,
            levels: levels.collect(),
            receivers,
            piece: options.piece.as_ref().and_then(|piece| piece.parse().ok()).map(Bytes::get),
            class: options.class.unwrap_or(0),
            results,
            trees: shown.map(|(name, tree)| (*name, &tree.edges[..])).collect(),
            scenario: ScenarioRecord::of(case),
            context: (case, options),
            algorithms: trees.iter().map(|tree| tree.0).collect(),
        }
    }

    /// Returns an error if wrong bytes arrived, or under `--strict` if a run was not faithful.
    pub(super) fn verdict(&self) -> Result<(), Error> {
        let (options, all) = (self.context.1, self.results.len());
        for outcome in self.results.iter().filter(|_| options.json) {
            let warn = |reason| tracing::warn!("{}: not faithful: {reason}", outcome.title());
            outcome.fidelity.reasons.iter().for_each(warn);
        }
        let is_harmed = |outcome: &&Outcome| {
            outcome.times.receivers_ok < self.receivers.len() || !outcome.times.damaged.is_empty()
        };
        if let Some(outcome) = self.results.iter().find(is_harmed) {
            let names: Vec<_> = outcome.times.damaged.iter().map(NodeId::to_string).collect();
            let message = format!("{}: wrong bytes came to {}", outcome.title(), names.join(", "));
            return Err(
                Error::failed(message).remedy("a fabric must never do that; please report it")
            );
        }
        match self.results.iter().filter(|outcome| !outcome.fidelity.faithful).count() {
            count @ 1.. if options.strict => {
                Err(Error::unfaithful(format!("{count} of {all} runs were not faithful")))
            }
            _ => Ok(()),
        }
    }

    /// Returns a table with a row for each size, and a column for each algorithm.
    fn overview(&self) -> String {
        let rows = self.results.chunks(self.algorithms.len()).map(|row| {
            let times = row.iter().map(|outcome| {
                let own = outcome
                    .error()
                    .map(|_| format!(" (true: {})", units::time(outcome.times.true_ns)));
                marked(outcome, outcome.times.measured_ns) + &own.unwrap_or_default()
            });
            [row[0].size.to_string()].into_iter().chain(times).collect()
        });
        report::table(0, &[&["size"][..], &self.algorithms].concat(), rows)
    }

    fn details(&self) -> String {
        let header = ["algorithm", "size", "measured", "true", "naive", "verified"];
        let header: Vec<_> = header.into_iter().chain(self.levels.iter().map(|l| l.name)).collect();
        let rows = self.results.iter().map(|outcome| {
            let Times { measured_ns, true_ns, naive_ns, receivers_ok, .. } = outcome.times;
            let times = [measured_ns, true_ns, naive_ns].map(|nanos| marked(outcome, nanos));
            let verified = format!("{receivers_ok} of {}", self.receivers.len());
            let levels = outcome.times.messages_by_level.iter().zip(&outcome.times.bytes_by_level);
            [outcome.algorithm.into(), outcome.size.to_string()]
                .into_iter()
                .chain(times.into_iter().chain([verified]))
                .chain(
                    levels.map(|(messages, &bytes)| format!("{messages}, {}", units::size(bytes))),
                )
                .collect()
        });
        report::table(1, &header, rows)
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec![format!(
            "A level shows its messages and their bytes. `naive` is the mean of {BACK_TO_BACK} broadcasts back to back, which overlap."
        )];
        if self.results.iter().any(|outcome| outcome.noisy) {
            notes.push(report::STAR_NOTE.into());
        }
        let ended = Time::nanos(self.results.iter().map(|o| o.times.ended_ns).max().unwrap_or(0));
        let case = self.context.0;
        for stream in &case.streams {
            let name = &stream.name;
            let lasts = stream.start <= case.scenario.warmup && stream.stop >= ended;
            notes.push(match stream.bps.is_some() && lasts {
                true => format!("The traffic `{name}` ran beside every broadcast."),
                false => format!(
                    "The traffic `{name}` may have met only some broadcasts: they went on until {}.",
                    units::time(ended.as_nanos())
                ),
            });
        }
        if let Some(fault) =
            case.plan.tables.faults.iter().find(|fault| fault.at > case.scenario.warmup)
        {
            let (target, at, ended) = (fault.target, fault.at, units::time(ended.as_nanos()));
            notes.push(format!(
                "The fault of {target} at {at} met only some broadcasts, or none: they went on until {ended}. Times may blend the fabric before and after it; one without `at` is there for all."
            ));
        }
        for outcome in self.results {
            let (title, resent_packets) = (outcome.title(), &outcome.times.resent_packets);
            if let Some(error) = outcome.error() {
                notes.push(format!(
                    "{title}: the measured time is off by {:+.0}%. The method needs round trips that are alike both ways, and the same receiver to be last in each of enough `--rounds`.",
                    error * 100.0
                ));
            }
            if *resent_packets > 0 {
                notes.push(format!("{title}: {resent_packets} packets were sent again."));
            }
            if !outcome.fidelity.faithful {
                notes.push(format!(
                    "{title}: NOT FAITHFUL:\n  {}",
                    outcome.fidelity.reasons.join("\n  ")
                ));
            }
        }
        notes
    }

    fn draw(
        &self,
        f: &mut fmt::Formatter<'_>,
        edges: &[Edge],
        from: NodeId,
        margin: &str,
    ) -> fmt::Result {
        let mut own = edges.iter().filter(|edge| edge.from == from).peekable();
        while let Some(edge) = own.next() {
            let (branch, below) =
                if own.peek().is_some() { ("|- ", "|  ") } else { ("`- ", "   ") };
            writeln!(f, "{margin}{branch}{} ({})", edge.to, self.levels[edge.level].name)?;
            self.draw(f, edges, edge.to, &format!("{margin}{below}"))?;
        }
        Ok(())
    }
}

fn marked(outcome: &Outcome, nanos: u64) -> String {
    format!("{}{}", if outcome.noisy { "* " } else { "" }, units::time(nanos))
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = match self.results.first().filter(|_| self.mode == Mode::Live) {
            Some(outcome) => format!("live on {}", outcome.engine.backend),
            None => "simulated".into(),
        };
        let pieces = self.piece.map(|piece| format!(", in pieces of {}", Bytes::new(piece)));
        let parts: Vec<_> =
            self.levels.iter().map(|l| format!("{} ({})", l.name, l.parts)).collect();
        let (root, count, pieces) = (self.root, self.receivers.len(), pieces.unwrap_or_default());
        writeln!(
            f,
            "From {root} to {count} hosts{pieces}, {how}. Levels and their parts: {}.\n",
            parts.join(", ")
        )?;
        for name in &self.algorithms {
            if let Some(edges) = self.trees.get(name) {
                writeln!(f, "{name}:\n  {root}")?;
                self.draw(f, edges, root, "  ").and_then(|()| writeln!(f))?;
            }
        }
        if self.algorithms.len() > 1 {
            writeln!(f, "{}", self.overview())?;
        }
        writeln!(f, "{}\n{}", self.details(), self.notes().join("\n"))
    }
}
