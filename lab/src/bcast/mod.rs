//! `bcast`: timing broadcasts, live or simulated. Each algorithm and size has a fabric of its own, so that all meet
//! the same traffic and faults.

mod flows;
mod options;
mod report;
mod route;
#[cfg(test)]
mod tests;
mod timing;

use crate::workload::MOST_FLOWS;
use std::num::NonZero;

use xorfabric_control::{BROADCAST_ALGORITHMS, Tree};
use xorfabric_proto::{Bytes, Invalid, Time};

pub use self::options::BroadcastOptions;
use self::report::{Outcome, Report};
use self::route::Group;
use self::timing::{Task, Timing};
use crate::console::{Console, Interrupt, Progress};
use crate::run::{live, sim};
use crate::scenario::{Flows, Kind, Sender, Stream, Supply};
use crate::traffic::Application;
use crate::{Case, Error, Override, Source, fabric, print, print_json};

const LARGEST_SIZE: Bytes = Bytes::new(10_000_000_000);
/// The most pieces of one message, for all receivers together. Each piece is a flow that waits in a list.
const MOST_PIECES: u64 = 1 << 20;
const MOST_ROUNDS: u64 = 10_000;
/// The duration of the background traffic, unless it has flows that must be drawn before the run.
const ENDLESS: Time = Time::millis(100_000_000);

/// Times each algorithm at each size, and prints the result. If one fails or is interrupted, those that are done are
/// still printed. The process must not have started a thread yet.
pub fn broadcast(source: &Source, options: &BroadcastOptions) -> Result<(), Error> {
    let mut stage = Stage::new(source, options)?;
    let trees = trees(&stage.case, options)?;
    let tasks = tasks(&stage.case, options, trees.first().map_or(0, |tree| tree.1.edges.len()))?;
    let groups = trees.iter().map(|(_, tree)| Group::new(&stage.case, tree));
    let groups = groups.collect::<Result<Vec<_>, _>>()?;
    if !options.sim {
        fabric::acquire_privilege()?;
    }

    let (console, mut outcomes) = (Console::new(Interrupt::catch()?), Vec::new());
    let ended = tasks.iter().try_for_each(|&task| {
        trees.iter().zip(&groups).try_for_each(|(&(algorithm, _), group)| {
            let progress = console.progress(&format!("{algorithm}, {}", Bytes::new(task.size)));
            outcomes.push(stage.measure(algorithm, group, task, &progress)?);
            Ok::<_, Error>(())
        })
    });
    let report = Report::new(&stage.case, options, &trees, &outcomes);
    if !outcomes.is_empty() {
        if options.json { print_json(&report) } else { print(&report) }?;
    }
    ended.and_then(|()| report.verdict())
}

/// The scenario of a broadcast, with background traffic that lasts long enough.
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
        stage.case.warnings.retain(|warning| !warning.starts_with("`[reliable]`"));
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

    /// Times one algorithm at one size. A measurement that outlasts the background traffic would be too good, so it is
    /// repeated with a longer duration.
    fn measure(
        &mut self,
        algorithm: &'static str,
        group: &Group,
        task: Task,
        progress: &Progress,
    ) -> Result<Outcome, Error> {
        loop {
            self.case.streams.push(stream_of(&self.case, group, task));
            let mut timing = Timing::new(&self.case, group, task);
            let run = if self.is_live { live::run } else { sim::run };
            let measured = run(&self.case, progress, Some(&mut timing));
            let own =
                measured.as_ref().ok().and_then(|measured| measured.traffic.last()?.flows.as_ref());
            let resent_packets = own.and_then(|flows| flows.retransmitted).unwrap_or(0);
            let factor = (1.25 / timing.progress()).clamp(2.0, 32.0).ceil() as u64;
            let times = timing.is_done().then(|| timing.finish(resent_packets));
            self.case.streams.pop();
            match (measured?, times) {
                (measured, Some(times)) => {
                    return Ok(Outcome::new(&self.case, algorithm, task, times?, measured));
                }
                _ => self.lengthen(self.case.scenario.duration * factor)?,
            }
        }
    }
}

/// Returns the traffic under which the flows of a broadcast are counted.
fn stream_of(case: &Case, group: &Group, task: Task) -> Stream {
    Stream {
        name: "bcast".into(),
        kind: Kind::Flows(Flows::of(Supply::Workload(None))),
        class: Some(task.class),
        size: group.mtu(),
        bps: None,
        arrivals: Default::default(),
        fan_in: None,
        burst: None,
        start: case.scenario.warmup,
        give_up: Time::NEVER,
        stop: case.scenario.duration,
        senders: vec![Sender::alone(group.root)],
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
        let task =
            Task { size, piece, class: options.class.unwrap_or(0), rounds, is_live: !options.sim };
        let flows = task.flow_count(receivers as u64);
        if flows > MOST_FLOWS {
            let cause = format!(
                "timing {text} takes {flows:.0} flows, more than the limit of {MOST_FLOWS}"
            );
            return Err(refuse(
                "sizes",
                cause,
                "give fewer `--rounds` or `--hosts`, or a larger `--piece`".into(),
            ));
        }
        Ok(task)
    };
    options.sizes.iter().map(task).collect()
}
