//! The journeys of single packets, joined from the notes of all nodes.

mod hops;
mod tail;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use xorfabric_dataplane::{Event, Note};
use xorfabric_proto::Time;

pub(crate) use self::hops::Trace;
pub(crate) use self::tail::{Loss, Parts, Split, Tail};

/// The notes on a packet that crosses five routers, rounded up.
const USUAL_NOTES: usize = 16;

/// The notes on a group's coded frame.
#[derive(Default)]
struct Ride {
    notes: Vec<Note>,
    /// The number of open journeys that the coded frame is part of.
    riders: usize,
}

pub(crate) struct Journeys {
    /// Whether a packet that is dropped may yet be restored.
    has_repair: bool,
    open: FxHashMap<u64, Vec<Note>>,
    rides: FxHashMap<u64, Ride>,
    /// The time of each ride's first note. `ended` has the time at which each journey ended.
    started_rides: VecDeque<(Time, u64)>,
    ended: VecDeque<(Time, u64)>,
    latest: Time,
}

impl Journeys {
    pub(crate) fn new(has_repair: bool) -> Self {
        let (open, rides, started_rides, ended) = Default::default();
        Self { has_repair, open, rides, started_rides, ended, latest: Time::ZERO }
    }

    /// Returns the time of the latest note.
    pub(crate) fn latest(&self) -> Time {
        self.latest
    }

    pub(crate) fn add(&mut self, note: Note) {
        self.latest = self.latest.max(note.at);
        if note.is_of_group {
            return self.ride(note.at, note.key).notes.push(note);
        }
        match note.event {
            Event::Grouped(group, _) => self.ride(note.at, group).riders += 1,
            Event::Dropped(_) if self.has_repair => {}
            Event::Dropped(_) | Event::Delivered | Event::Refused => {
                self.ended.push_back((note.at, note.key))
            }
            _ => {}
        }
        self.open.entry(note.key).or_insert_with(|| Vec::with_capacity(USUAL_NOTES)).push(note);
    }

    fn ride(&mut self, at: Time, group: u64) -> &mut Ride {
        self.rides.entry(group).or_insert_with(|| {
            self.started_rides.push_back((at, group));
            Ride::default()
        })
    }

    /// Drops the notes on groups that are older than `lag` and contain no traced packet.
    pub(crate) fn forget_rides(&mut self, lag: Time) {
        while let Some((_, group)) =
            self.started_rides.pop_front_if(|ride| ride.0 < self.latest - lag)
        {
            if self.rides.get(&group).is_some_and(|ride| ride.riders == 0) {
                self.rides.remove(&group);
            }
        }
    }

    /// Removes and returns a journey that ended at least `lag` before the latest note. The lag is needed because
    /// threads send their notes independently.
    pub(crate) fn pop_ended(&mut self, lag: Time) -> Option<Vec<Note>> {
        let until = self.latest - lag;
        self.forget_rides(lag);
        loop {
            let (_, key) = self.ended.pop_front_if(|end| end.0 <= until)?;
            if let Some(notes) = self.take(key) {
                return Some(notes);
            }
        }
    }

    /// Removes and returns all notes so far on the packet with this `key`, with the notes on its groups, in time order.
    pub(crate) fn take(&mut self, key: u64) -> Option<Vec<Note>> {
        let mut notes = self.open.remove(&key)?;
        for at in 0..notes.len() {
            if let Event::Grouped(group, _) = notes[at].event
                && let Some(ride) = self.rides.get_mut(&group)
            {
                notes.extend(&ride.notes);
                ride.riders = ride.riders.saturating_sub(1);
                if ride.riders == 0 {
                    self.rides.remove(&group);
                }
            }
        }
        // What happens at one instant happens in one node, whose notes are in order already.
        notes.sort_by_key(|note| note.at);
        Some(notes)
    }
}
