//! `bcast`: timing broadcasts, live or simulated. Each algorithm and size has a fabric of its own, so that all meet
//! the same traffic and faults.

mod channel;
mod group;
mod host;
mod message;
mod outbox;
mod packet;
mod report;
mod route;
#[cfg(test)]
mod tests;
mod timing;

use std::num::NonZero;

use xorfabric_control::{BROADCAST_ALGORITHMS, Tree};
use xorfabric_proto::{Bytes, Invalid, Time};

use self::group::Wiring;
use self::report::{Outcome, Report};
use self::timing::{Task, Timing};
use crate::console::{Console, Interrupt, Progress};
use crate::run::{live, sim};
use crate::traffic::Application;
use crate::{Case, Error, Override, Source, fabric, print, print_json};

const LARGEST_SIZE: Bytes = Bytes::new(10_000_000_000);
/// Of one message, for all receivers together. Each waits in a list.
const MOST_PIECES: u64 = 1 << 20;
const MOST_ROUNDS: u64 = 10_000;
/// For how long the traffic goes on, unless it has flows that must be drawn beforehand.
const ENDLESS: Time = Time::millis(100_000_000);

/// The flags of `bcast`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BroadcastOptions {
    /// Run in virtual time.
    pub sim: bool,
    /// `KEY=VALUE` for the scenario.
    pub set: Vec<String>,
    /// The names of the algorithms, or `all`.
    pub algorithms: Vec<String>,
    /// The root, if not the first of the hosts.
    pub root: Option<String>,
    /// A list such as `h0,h4-h7`, if not all hosts take part.
    pub hosts: Option<String>,
    /// The sizes of the messages, such as `256kB`.
    pub sizes: Vec<String>,
    /// The size of the pieces in which a message is passed on, if not whole.
    pub piece: Option<String>,
    /// The class of all packets, if not 0.
    pub class: Option<u8>,
    /// The broadcasts that are timed for each receiver.
    pub rounds: Option<NonZero<u64>>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// Show the trees too.
    pub tree: bool,
    /// Print the result as JSON, not as tables.
    pub json: bool,
    /// Fail if a run is not faithful.
    pub strict: bool,
}

/// Times each algorithm at each size, and prints the result. If one fails or is interrupted, those that are done are
/// still printed. The process must not have started a thread yet.
pub fn broadcast(source: &Source, options: &BroadcastOptions) -> Result<(), Error> {
    let mut stage = Stage::new(source, options)?;
    let trees = trees(&stage.case, options)?;
    let tasks = tasks(&stage.case, options, trees.first().map_or(0, |tree| tree.1.edges.len()))?;
    let wirings = trees.iter().map(|(_, tree)| Wiring::new(&stage.case, tree));
    let wirings = wirings.collect::<Result<Vec<_>, _>>()?;
    if !options.sim {
        fabric::acquire_privilege()?;
    }

    let (console, mut outcomes) = (Console::new(Interrupt::catch()?), Vec::new());
    let ended = tasks.iter().try_for_each(|&task| {
        trees.iter().zip(&wirings).try_for_each(|(&(algorithm, _), wiring)| {
            let progress = console.progress(&format!("{algorithm}, {}", Bytes::new(task.size)));
            outcomes.push(stage.measure(algorithm, wiring, task, &progress)?);
            Ok::<_, Error>(())
        })
    });
    let report = Report::new(&stage.case, options, &trees, &outcomes);
    if !outcomes.is_empty() {
        if options.json { print_json(&report) } else { print(&report) }?;
    }
    ended.and_then(|()| report.verdict())
}

/// The scenario, with traffic that lasts long enough.
struct Stage<'a> {
    source: &'a Source,
    sets: Vec<Override>,
    is_live: bool,
    case: Case,
}

impl<'a> Stage<'a> {
    fn new(source: &'a Source, options: &BroadcastOptions) -> Result<Self, Error> {
        let (sets, is_live) = (Override::from_sets(&options.set)?, !options.sim);
        let mut stage = Self { case: source.load_to_run(&sets, is_live)?, source, sets, is_live };
        stage.case.may_run()?;
        if stage.case.streams.iter().all(|stream| stream.flows().and(stream.bps).is_none()) {
            stage.lengthen(stage.case.scenario.warmup + ENDLESS)?;
        }
        stage.case.warn();
        let collector = stage.case.scenario.telemetry.collector;
        crate::collector::admit(collector, options.allow_remote_collector)?;
        Ok(stage)
    }

    fn lengthen(&mut self, duration: Time) -> Result<(), Error> {
        let longer = Override::new("bcast", "duration", &duration.to_string());
        self.case = self.source.load_to_run(&[&self.sets[..], &[longer]].concat(), self.is_live)?;
        Ok(())
    }

    /// A measurement that outlasts the traffic would flatter, so it starts again with more.
    fn measure(
        &mut self,
        algorithm: &'static str,
        wiring: &Wiring,
        task: Task,
        progress: &Progress,
    ) -> Result<Outcome, Error> {
        loop {
            let (case, mut timing) = (&self.case, Timing::new(&self.case, wiring, task));
            let run = if self.is_live { live::run } else { sim::run };
            let measured = run(case, progress, Some(&mut timing))?;
            if timing.is_done() {
                return Ok(Outcome::new(case, algorithm, task, timing.finish()?, measured));
            }
            let factor = (1.25 / timing.progress()).clamp(2.0, 32.0).ceil() as u64;
            self.lengthen(case.scenario.duration * factor)?;
        }
    }
}

fn flag_error(mut invalid: Invalid) -> Error {
    invalid.key.insert_str(0, "--");
    Error::from_flag(invalid)
}

fn trees(case: &Case, options: &BroadcastOptions) -> Result<Vec<(&'static str, Tree)>, Error> {
    let hosts = options.hosts.as_deref();
    let first = hosts.and_then(|list| list.split([',', '-']).next());
    let (root, mut trees) = (options.root.as_deref().or(first).unwrap_or("h0"), Vec::new());
    let is_all = |name: &str| name == "all";
    if let Some(name) =
        options.algorithms.iter().find(|n| !is_all(n) && !BROADCAST_ALGORITHMS.contains(&&n[..]))
    {
        let known = [&BROADCAST_ALGORITHMS[..], &["all"]].concat();
        return Err(flag_error(Invalid::unknown("algorithm", "algorithm", name, &known)));
    }
    for name in &options.algorithms {
        for algorithm in
            BROADCAST_ALGORITHMS.into_iter().filter(|known| is_all(name) || known == name)
        {
            if trees.iter().all(|(other, _)| *other != algorithm) {
                let tree =
                    case.plan.levels.tree(algorithm, root, hosts).map_err(|mut invalid| {
                        invalid.key =
                            if options.root.is_some() { invalid.key } else { "hosts".into() };
                        flag_error(invalid)
                    })?;
                trees.push((algorithm, tree));
            }
        }
    }
    match trees.iter().any(|(_, tree)| tree.edges.is_empty()) {
        true => {
            Err(Error::bad_input(format!("{root} has nobody to send to"), "take two hosts or more"))
        }
        false => Ok(trees),
    }
}

fn tasks(case: &Case, options: &BroadcastOptions, receivers: usize) -> Result<Vec<Task>, Error> {
    let refuse =
        |flag, cause: String, remedy: String| flag_error(Invalid::new(flag, cause, remedy));
    let read = |flag, text: &String, least: u64| {
        let remedy = || format!("give {least} to {LARGEST_SIZE}, as in 1500, 256kB or 1MiB");
        match text.parse::<Bytes>().map_err(|cause| refuse(flag, cause, remedy()))? {
            size if size.get() >= least && size <= LARGEST_SIZE => Ok(size.get()),
            size => Err(refuse(flag, format!("it cannot be {size}"), remedy())),
        }
    };
    let piece = options.piece.as_ref().map(|text| read("piece", text, 1)).transpose()?;
    let (classes, rounds) = (&case.scenario.flow_control.classes, options.rounds.map(NonZero::get));
    if let Some(class) = options.class.filter(|class| !classes.iter().flatten().any(|c| c == class))
    {
        let remedy = "list it in `flow_control.classes`, which takes 0 to 7".into();
        return Err(refuse("class", format!("the fabric has no class {class}"), remedy));
    } else if rounds > Some(MOST_ROUNDS) {
        return Err(refuse(
            "rounds",
            "that is too many".into(),
            format!("give up to {MOST_ROUNDS}"),
        ));
    }
    let task = |text| {
        let size = read("sizes", text, 0)?;
        let least = size.div_ceil((MOST_PIECES / receivers.max(1) as u64).max(1));
        if piece.is_some_and(|piece| piece < least) {
            let cause =
                format!("{text} would make more than the limit of {MOST_PIECES} for all receivers");
            return Err(refuse("piece", cause, format!("give at least {least}")));
        }
        Ok(Task { size, piece, class: options.class.unwrap_or(0), rounds, is_live: !options.sim })
    };
    options.sizes.iter().map(task).collect()
}

/// Whether a `datagram` is one of a broadcast.
#[cfg(feature = "fuzzing")]
pub(crate) fn is_ours(datagram: &[u8]) -> bool {
    packet::Header::parse(datagram).is_some()
}
