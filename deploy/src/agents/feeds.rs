//! Notes, INT reports and captures, which a daemon fetches from its agents in rounds.
//!
//! Each round names all feeds that are wanted, so an agent that has just started needs no other call.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{
    Capture, Fabric, Feed, Note, Observer, Pick, Place, Publisher, Request, Shards, Tap, Workers,
};
use xorfabric_proto::Time;

/// The feeds that a daemon wants. Each feed has a number that no other has had.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wanted {
    notes: Option<(u64, Pick)>,
    /// The number of the feed of INT reports, and the number of packets for each report.
    reports: Option<(u64, u32)>,
    captures: BTreeMap<u64, Place>,
}

/// What each feed has produced since the last round, with the number of items that were left out.
#[derive(Default, Serialize, Deserialize)]
pub struct Reading {
    notes: (Vec<Note>, u64),
    reports: (Vec<Vec<u8>>, u64),
    captures: BTreeMap<u64, (Vec<TimedFrame>, u64)>,
}

/// When a frame arrived, in nanoseconds, and its bytes.
type TimedFrame = (u64, Vec<u8>);

/// An agent's end of the feeds, each with its number.
#[derive(Default)]
pub(super) struct Sources {
    notes: Option<(u64, Feed<Note>)>,
    reports: Option<(u64, Feed<Vec<u8>>)>,
    captures: BTreeMap<u64, Capture>,
}

/// Keeps `feed` if it is the one that is `wanted`, or else replaces it. Returns what the feed has produced.
fn read_feed<W, T>(
    feed: &mut Option<(u64, Feed<T>)>,
    wanted: Option<(u64, W)>,
    open: impl FnOnce(W) -> Feed<T>,
) -> (Vec<T>, u64) {
    if feed.as_ref().map(|(number, _)| number) != wanted.as_ref().map(|(number, _)| number) {
        *feed = wanted.map(|(number, what)| (number, open(what)));
    }
    feed.as_ref().map(|(_, feed)| feed.take()).unwrap_or_default()
}

impl Sources {
    pub(super) fn read(&mut self, fabric: &mut Fabric<Workers>, wanted: Wanted) -> Reading {
        self.captures.retain(|number, _| wanted.captures.contains_key(number));
        let of_capture = |(number, place)| {
            let capture = self.captures.entry(number).or_insert_with(|| {
                let mut capture = Capture::new(SystemTime::UNIX_EPOCH);
                fabric
                    .shards
                    .ask(&mut |_| Some(Request::Observe(Observer::Frames(place, capture.tap()))));
                capture
            });
            let mut frames = Vec::new();
            capture.drain(|at, frame| {
                let at = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                frames.push((Time::from(at).as_nanos(), frame.to_vec()));
            });
            (number, (frames, capture.take_missed()))
        };
        Reading {
            captures: wanted.captures.into_iter().map(of_capture).collect(),
            notes: read_feed(&mut self.notes, wanted.notes, |pick| fabric.follow(&pick)),
            reports: read_feed(&mut self.reports, wanted.reports, |every| fabric.report(every)),
        }
    }
}

/// The daemon's end of the feeds.
#[derive(Default)]
pub(super) struct Sinks {
    wanted: Wanted,
    /// Whether the agents have any feed open.
    are_open: bool,
    last_number: u64,
    notes: Option<Publisher<Note>>,
    /// Notes whose packets may have earlier notes in the next round.
    held: Vec<Note>,
    reports: Option<Publisher<Vec<u8>>>,
    captures: BTreeMap<u64, Tap>,
}

impl Sinks {
    /// Feeds `observer` from the next round on. Flow events do not come in rounds, and are ignored.
    pub(super) fn add(&mut self, observer: Observer) {
        self.last_number += 1;
        let number = self.last_number;
        match observer {
            Observer::Notes(pick, publisher) => {
                self.wanted.notes = Some((number, pick));
                self.notes = Some(publisher);
                self.held.clear();
            }
            Observer::Reports(every, publisher) => {
                self.wanted.reports = Some((number, every));
                self.reports = Some(publisher);
            }
            Observer::Frames(place, tap) => {
                self.wanted.captures.insert(number, place);
                self.captures.insert(number, tap);
            }
            Observer::FlowEvents(_) => {}
        }
    }

    /// Returns what the next round is to ask for, or `None` if no round is needed.
    pub(super) fn wanted(&mut self) -> Option<Wanted> {
        self.notes.take_if(|publisher| !publisher.has_reader());
        self.reports.take_if(|publisher| !publisher.has_reader());
        self.captures.retain(|_, tap| tap.has_reader());
        self.wanted.notes.take_if(|_| self.notes.is_none());
        self.wanted.reports.take_if(|_| self.reports.is_none());
        self.wanted.captures.retain(|number, _| self.captures.contains_key(number));
        let wants_any = self.notes.is_some() || self.reports.is_some() || !self.captures.is_empty();
        (std::mem::replace(&mut self.are_open, wants_any) || wants_any).then(|| self.wanted.clone())
    }

    /// Passes on one agent's `reading`, and holds its notes for [`Self::end_round`]. The agent's clock is ahead by
    /// `lead` nanoseconds.
    pub(super) fn take(&mut self, reading: Reading, lead: i64) {
        let Reading { notes: (notes, missed_notes), reports: (reports, missed_reports), captures } =
            reading;
        self.held.extend(notes);
        self.notes.iter().for_each(|publisher| publisher.miss(missed_notes));
        if let Some(publisher) = &self.reports {
            publisher.miss(missed_reports);
            if !reports.is_empty() {
                publisher.send(reports);
            }
        }
        for (number, (frames, missed)) in captures {
            let Some(tap) = self.captures.get_mut(&number) else { continue };
            tap.miss(missed);
            frames.iter().for_each(|(at, frame)| {
                tap.observe(Time::nanos(at.saturating_sub_signed(lead)), frame)
            });
        }
    }

    /// Ends a round, and passes on the notes from before `complete_until`.
    pub(super) fn end_round(&mut self, complete_until: Time) {
        let complete: Vec<_> = self.held.extract_if(.., |note| note.at < complete_until).collect();
        if let Some(publisher) = self.notes.as_ref().filter(|_| !complete.is_empty()) {
            publisher.send(complete);
        }
    }
}
