//! Follows a sample of a run's packets on a thread of its own, to find where each traffic's tail latency arises.

use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use rustc_hash::FxHashMap;
use xorfabric_dataplane::{Event, Feed, Note};
use xorfabric_proto::Time;

use super::holdup;
use crate::fidelity::{Noise, Passage};
use crate::journey::{Journeys, Loss, Split, Tail};
use crate::results::names::Names;
use crate::traffic::{FlowRecord, Sample, Timed, TrafficResult};
use crate::{Case, cores};

/// A live engine's threads have all sent their notes within this time, unless they stall.
const LIVE_LAG: Time = Time::millis(100);

pub(super) struct Tails {
    thread: JoinHandle<Ended>,
}

/// The journeys that have ended, each with its packet's key.
struct Ended {
    splits: Vec<(u64, Split)>,
    losses: Vec<(u64, Loss)>,
    /// The number of notes that the feed had no room for.
    missed: u64,
}

/// Returns the batches of a live `feed` once it has closed, or once they are many. This thread shares its core with the
/// hosts. However low its priority, each turn that it got for real work would make their packets a millisecond late.
fn put_off(feed: &Feed<Note>) -> Vec<Vec<Note>> {
    const MOST_NOTES: usize = 1 << 21;
    let (mut batches, mut notes) = (Vec::new(), 0);
    while notes < MOST_NOTES
        && let Some(batch) = feed.next(Duration::ZERO)
    {
        if batch.is_empty() {
            std::thread::sleep(Duration::from_millis(50));
        } else {
            notes += batch.len();
            batches.push(batch);
        }
    }
    batches
}

impl Tails {
    pub(super) fn start(
        case: &Case,
        feed: Feed<Note>,
        sample: &Sample,
        is_live: bool,
    ) -> io::Result<Self> {
        let (plan, warmup) = (case.plan.clone(), case.scenario.warmup);
        // Hosts say which of their own packets count, and a live fabric's clock may have slipped behind theirs.
        let is_timed_by_hosts: Vec<_> =
            case.streams.iter().map(|stream| is_live && stream.is_packets()).collect();
        let sample = sample.clone();
        let mut of_guests: Vec<_> =
            case.streams.iter().map(|stream| stream.guest_key().map(|_| Vec::new())).collect();
        let work = move || {
            cores::yield_to_others();
            let (mut journeys, mut splits) =
                (Journeys::new(plan.tables.common.restores_packets()), Vec::new());
            let mut losses = Vec::new();
            let mut take_ended = |journeys: &mut Journeys, lag| {
                while let Some(notes) = journeys.pop_ended(lag) {
                    let key = notes[0].key;
                    let stream = Sample::stream_of(key);
                    let counts =
                        |split: &Split| is_timed_by_hosts[stream] || split.started >= warmup;
                    let Some(split) = Split::of(&notes, &plan.tables, is_live).filter(counts)
                    else {
                        losses.extend(
                            Loss::of(&notes)
                                .filter(|_| of_guests[stream].is_none())
                                .map(|loss| (key, loss)),
                        );
                        continue;
                    };
                    let Some(own) = &mut of_guests[stream] else {
                        splits.push((key, split));
                        continue;
                    };
                    // A program may send the same bytes again while they are still on their way.
                    let is_entry = |note: &Note| matches!(note.event, Event::Entered { .. });
                    if notes.iter().rposition(is_entry) == Some(0) {
                        own.push((key, split));
                        sample.thin_out(own, 2);
                    }
                }
            };
            let mut put_off = if is_live { put_off(&feed) } else { Vec::new() }.into_iter();
            while let Some(batch) = put_off.next().or_else(|| feed.next(Duration::from_secs(1))) {
                for note in batch {
                    // A simulation's notes come in order. Where its batches end must not change the result.
                    if !is_live && note.at > journeys.latest() {
                        take_ended(&mut journeys, Time::ZERO);
                    }
                    journeys.add(note);
                }
                if is_live {
                    take_ended(&mut journeys, LIVE_LAG);
                }
            }
            take_ended(&mut journeys, Time::ZERO);
            for mut own in of_guests.into_iter().flatten() {
                sample.thin_out(&mut own, 1);
                splits.append(&mut own);
            }
            Ended { splits, losses, missed: feed.missed() }
        };
        Ok(Self { thread: std::thread::Builder::new().name("tails".into()).spawn(work)? })
    }

    /// Returns the followed packets of each traffic, once the feed has ended. Hosts have `timed` their own packets.
    pub(super) fn collect(self, case: &Case, timed: &[Timed]) -> Followed {
        let Ended { splits, losses, missed } =
            self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let mut followed = Followed::none(case);
        if missed > 0 {
            tracing::warn!("the machine was too busy to follow packets; lower `report.followed`");
            return followed;
        }
        for (key, loss) in losses {
            followed.losses[Sample::stream_of(key)].push(loss);
        }
        let timed: FxHashMap<_, _> = timed.iter().map(|packet| (packet.key, *packet)).collect();
        for (key, split) in splits {
            let stream = Sample::stream_of(key);
            let measured = if case.streams[stream].is_packets() {
                timed.get(&key).copied()
            } else {
                // The packets of flows and of programs are timed from one adapter to the other.
                Some(Timed { key, due: split.started, latency: split.took })
            };
            followed.by_stream[stream].extend(measured.map(|measured| (measured, split)));
        }
        followed
    }

    /// Gives each of the `results` of a simulation its tail, once the feed has ended.
    pub(super) fn finish(self, case: &Case, timed: &[Timed], results: &mut [TrafficResult]) {
        self.collect(case, timed).give_tails(case, results, false);
    }
}

/// The packets of a run that were followed to their end.
pub(super) struct Followed {
    by_stream: Vec<Vec<(Timed, Split)>>,
    /// For each stream, the followed packets that links have lost.
    losses: Vec<Vec<Loss>>,
}

impl Followed {
    /// Returns the empty set of followed packets, for a run of `case` that follows none.
    pub(super) fn none(case: &Case) -> Self {
        Self {
            by_stream: case.streams.iter().map(|_| Vec::new()).collect(),
            losses: case.streams.iter().map(|_| Vec::new()).collect(),
        }
    }

    /// Gives the `results` of a live run the machine's share of their figures, and their tails.
    pub(super) fn judge(
        mut self,
        case: &Case,
        noise: Noise,
        flows: &[FlowRecord],
        results: &mut [TrafficResult],
    ) {
        let passage = |(timed, split): &(Timed, Split)| Passage {
            due: timed.due,
            entered: split.started,
            latency: timed.latency,
            in_fabric: split.waited() + split.on_wires(),
            waited: split.waited(),
        };
        self.by_stream.iter_mut().for_each(|all| all.sort_by_key(|(timed, _)| timed.due));
        let passages: Vec<Vec<_>> =
            self.by_stream.iter().map(|all| all.iter().map(passage).collect()).collect();
        let disturbed = noise.judge(case, &passages, flows, results);

        // A disturbed packet's wait beyond the longest undisturbed wait is due to a queue that a stall left behind.
        for (all, disturbed) in self.by_stream.iter_mut().zip(disturbed) {
            let others = all.iter().zip(&disturbed).filter(|(_, disturbed)| !**disturbed);
            if let Some(longest) = others.map(|((_, split), _)| split.waited()).max() {
                all.iter_mut().for_each(|(_, split)| split.blame_machine_beyond(longest));
            }
        }
        self.give_tails(case, results, true);
    }

    fn give_tails(self, case: &Case, results: &mut [TrafficResult], is_live: bool) {
        let names = Names::new(&case.plan);
        for ((result, all), losses) in results.iter_mut().zip(self.by_stream).zip(self.losses) {
            if let Some(slowest) = result.collective.as_mut().and_then(|own| own.slowest.as_mut()) {
                let splits: Vec<_> = all.iter().map(|(_, split)| split).collect();
                holdup::blame(slowest, &case.plan, &splits, &losses);
            }
            let all = all.into_iter().map(|(timed, split)| (timed.latency, split));
            result.tail = Tail::of(all.collect(), is_live, |ends| names.of_link(ends));
        }
    }
}
