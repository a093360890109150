//! Rate control, end to end: what a source makes of feedback.
//!
//! An algorithm is one file with its `parameters!` and an `Algorithm`, and one line in `algorithms!`
//! below. The adapter does the rest: it stamps, answers, paces, and keeps to the window.

#[macro_use]
mod registry;

mod cmdpd;
mod dcqcn;
mod dctcp;
mod hpcc;
#[cfg(test)]
mod tests;
mod timely;

use serde::{Deserialize, Serialize};

use crate::table::PortTable;
use crate::wire::rate::LinkReport;
use crate::{Bytes, Invalid, Rate, Time};

algorithms! {
    cmdpd,
    dcqcn,
    dctcp,
    hpcc,
    timely,
}

/// What defaults are scaled by, and sources start from. All bytes here are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Path {
    /// The rate of the source's link.
    pub line: Rate,
    /// The base RTT, which is at least that of the longest path over usual links.
    pub round_trip: Time,
    /// The longest frame.
    pub frame: Bytes,
}

impl Path {
    /// A path from its three parts.
    pub fn new(line: Rate, round_trip: Time, frame: Bytes) -> Self {
        Self { line, round_trip, frame }
    }

    /// The bytes that a round trip holds.
    pub fn capacity(&self) -> Bytes {
        self.line.bytes_in(self.round_trip)
    }

    /// One of so many equal `parts` of the line's rate.
    fn share(&self, parts: u64) -> Rate {
        Rate::bps(self.line.as_bps() / parts)
    }

    /// The rate at which so many `bytes` leave in a `time`.
    fn pace(bytes: u64, time: Time) -> Rate {
        let bps = u128::from(bytes) * 8_000_000_000 / u128::from(time.as_nanos().max(1));
        Rate::bps(bps.try_into().unwrap_or(u64::MAX))
    }
}

/// What an algorithm needs of destinations and routers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Packets are answered.
    Answers,
    /// The answers have the deviation of their packets' delay.
    Deviations,
    /// They say whether a router has marked their packet.
    Marks,
    /// They have what INT said of each link.
    Meters,
    /// Only marked packets are answered, at least this far apart.
    Notices(Time),
}

impl Signal {
    /// Whether routers must mark.
    pub fn needs_marks(self) -> bool {
        matches!(self, Self::Marks | Self::Notices(_))
    }
}

/// How a source may send to one destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The rate at which it paces.
    pub rate: Rate,
    /// A packet may start while fewer bytes than this are unanswered.
    pub window: u64,
}

/// Feedback, as it reaches a source.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Answer<'a> {
    /// When.
    pub now: Time,
    /// Since its packet left.
    pub round_trip: Time,
    /// The bytes that it answers for the first time.
    pub bytes: u64,
    /// Whether its packet left after the last answer that ended a round. So there is one in each round trip.
    pub ends_round: bool,
    /// Whether a router has marked its packet.
    pub is_marked: bool,
    /// By how much its packet took longer than the quickest like it.
    pub deviation: Time,
    /// The links that its packet left routers by.
    pub links: &'a [LinkReport],
}

/// It is implemented for the algorithm's `Parameters`.
trait Algorithm: Send + 'static {
    /// Whether each reliable flow is a source by itself. All else to one destination and class is one together.
    const IS_PER_FLOW: bool = true;

    /// What is kept for each source.
    type State: Send;

    fn signal(&self) -> Signal;

    /// The state before the first packet, and after a long silence.
    fn start(&self, path: &Path, now: Time) -> Self::State;

    /// Runs any timers up to `now`, and gives the limits for the next packet.
    fn limits(&self, path: &Path, state: &mut Self::State, now: Time) -> Limits;

    /// Notes that so many `bytes` have left.
    fn sent(&self, _path: &Path, _state: &mut Self::State, _bytes: u64) {}

    fn handle_answer(&self, path: &Path, state: &mut Self::State, answer: &Answer);
}

/// One adapter's algorithm, with a state for each of its sources. Those have numbers,
/// from 0 on in the order of their first starts.
pub trait Sources: Send {
    /// What it needs on the path with this index.
    fn signal(&self, path: usize) -> Signal;

    /// Whether each reliable flow is a source by itself.
    fn is_per_flow(&self) -> bool;

    /// Starts the next `source`, or one that it has afresh, on the path with this index.
    fn start(&mut self, source: usize, path: usize, now: Time);

    /// How `source` may send `now`.
    fn limits(&mut self, source: usize, now: Time) -> Limits;

    /// Notes that so many `bytes` have left.
    fn sent(&mut self, source: usize, bytes: u64);

    /// Takes feedback.
    fn handle_answer(&mut self, source: usize, answer: &Answer);
}

struct States<A: Algorithm> {
    /// Each path, with the algorithm's parameters for it.
    paths: Vec<(Path, A)>,
    /// For each source, the index of its path, and its state.
    states: Vec<(usize, A::State)>,
}

impl<A: Algorithm> States<A> {
    fn of(&mut self, source: usize) -> (&A, &Path, &mut A::State) {
        let (index, state) = &mut self.states[source];
        let (path, algorithm) = &self.paths[*index];
        (algorithm, path, state)
    }
}

impl<A: Algorithm> Sources for States<A> {
    fn signal(&self, path: usize) -> Signal {
        let (_, algorithm) = &self.paths[path];
        algorithm.signal()
    }

    fn is_per_flow(&self) -> bool {
        A::IS_PER_FLOW
    }

    fn start(&mut self, source: usize, index: usize, now: Time) {
        let (path, algorithm) = &self.paths[index];
        let state = (index, algorithm.start(path, now));
        match self.states.get_mut(source) {
            Some(known) => *known = state,
            None => self.states.push(state),
        }
    }

    fn limits(&mut self, source: usize, now: Time) -> Limits {
        let (algorithm, path, state) = self.of(source);
        algorithm.limits(path, state, now)
    }

    fn sent(&mut self, source: usize, bytes: u64) {
        let (algorithm, path, state) = self.of(source);
        algorithm.sent(path, state, bytes);
    }

    fn handle_answer(&mut self, source: usize, answer: &Answer) {
        let (algorithm, path, state) = self.of(source);
        algorithm.handle_answer(path, state, answer);
    }
}

/// What adapters are told.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// What these leave out follows each source's path.
    settings: RateControl,
    /// The path of a usual host over usual links.
    pub path: Path,
}

impl Table {
    /// Stamps are compared within nine minutes, which must hold many round trips.
    pub const LONGEST_ROUND_TRIP: Time = Time::millis(10_000);

    /// Returns the table for checked `settings`, or `None` if they ask for no rate control.
    pub fn new(settings: &RateControl, path: Path) -> Option<Self> {
        (settings.algorithm != "none").then(|| Self { settings: settings.clone(), path })
    }

    /// What the algorithm needs.
    pub fn signal(&self) -> Signal {
        self.sources(&[self.path]).map_or(Signal::Answers, |sources| sources.signal(0))
    }

    /// Returns a path for each of the [base RTTs](crate::table::PathTable::round_trips) of the adapter with this `port`.
    pub fn paths_of(&self, port: &PortTable) -> Vec<Path> {
        let path = |own: Time| Path {
            line: port.link.nominal_rate(),
            round_trip: self.settings.round_trip.unwrap_or(own.min(Self::LONGEST_ROUND_TRIP)),
            frame: self.path.frame,
        };
        port.paths.round_trips().into_iter().map(path).collect()
    }

    /// Returns the algorithm for an adapter with these `paths`, or `None` if the table is not sound.
    pub fn sources(&self, paths: &[Path]) -> Option<Box<dyn Sources>> {
        self.settings.sources(paths)
    }
}
