//! The engine's side of `trace`: it streams the traces of the next packets that match a filter.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use axum::body::Body;
use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{Event, Feed, Filter, Note};
use xorfabric_proto::Time;

use crate::journey::{Journeys, Trace};

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// The wait after a packet's end, within which every thread has sent its notes on that packet.
const SETTLED: Duration = Duration::from_millis(50);
/// The trace of a packet that has not ended is sent incomplete after this long without a note.
const PATIENCE: Duration = Duration::from_secs(12);
/// Which packets to trace, and how many.
#[derive(Serialize, Deserialize)]
pub(crate) struct TraceRequest {
    pub(crate) filter: Filter,
    pub(crate) count: usize,
}

/// Builds the traces of the first packets that enter the fabric, in the order of their entry.
struct Tracer {
    feed: Feed<Note>,
    journeys: Journeys,
    unchosen: usize,
    /// For each chosen packet: its key, and when its trace is sent unless another note arrives first.
    chosen: VecDeque<(u64, Instant)>,
    has_repair: bool,
    /// Notes that may have overtaken those of the packet's own adapter.
    held: Vec<Note>,
    /// Only one trace runs at a time.
    _turn: tokio::sync::OwnedMutexGuard<()>,
}

impl Tracer {
    /// Returns a line of JSON for each trace that is complete, or `None` after the last trace.
    fn lines(&mut self) -> Option<Vec<u8>> {
        (self.unchosen > 0 || !self.chosen.is_empty()).then_some(())?;
        let (now, mut fresh) = (Instant::now(), Vec::new());
        while let batch @ [_, ..] = &self.feed.next(Duration::ZERO)?[..] {
            fresh.extend_from_slice(batch);
        }
        fresh.sort_by_key(|note| note.at);
        for note in fresh.iter().filter(|note| matches!(note.event, Event::Entered { .. })) {
            if self.unchosen > 0 && self.chosen.iter().all(|chosen| chosen.0 != note.key) {
                self.chosen.push_back((note.key, now + PATIENCE));
                self.unchosen -= 1;
            }
        }
        for note in std::mem::replace(&mut self.held, fresh) {
            let chosen = self.chosen.iter_mut().find(|chosen| chosen.0 == note.key);
            if note.is_of_group || chosen.is_some() {
                self.journeys.add(note);
            }
            if let Some((_, due)) = chosen {
                *due = match note.event {
                    Event::Dropped(_) if self.has_repair => now + SETTLED * 20,
                    Event::Delivered | Event::Refused | Event::Dropped(_) => now + SETTLED,
                    _ if *due <= now + SETTLED => *due,
                    _ => now + PATIENCE,
                };
            }
        }
        self.journeys.forget_rides(Time::millis(1000));

        let mut lines = Vec::new();
        while let Some((key, _)) = self.chosen.pop_front_if(|chosen| chosen.1 <= now) {
            if let Some(story) = self.journeys.take(key).and_then(|notes| Trace::of(&notes)) {
                lines.extend(serde_json::to_vec(&story).ok()?.into_iter().chain([b'\n']));
            }
        }
        Some(lines)
    }
}

/// Returns a response body that streams the traces of the first `count` packets in `feed`.
pub(super) fn body(
    count: usize,
    feed: Feed<Note>,
    has_repair: bool,
    turn: tokio::sync::OwnedMutexGuard<()>,
) -> Body {
    let tracer = Tracer {
        feed,
        journeys: Journeys::new(has_repair),
        unchosen: count,
        chosen: VecDeque::new(),
        has_repair,
        held: Vec::new(),
        _turn: turn,
    };
    let next = async |mut tracer: Tracer| {
        tokio::time::sleep(LOOK_EVERY).await;
        Some((io::Result::Ok(tracer.lines()?), tracer))
    };
    Body::from_stream(futures_util::stream::unfold(tracer, next))
}
