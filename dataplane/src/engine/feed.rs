//! How notes, INT reports and flow events leave a shard.
//!
//! A slow reader of notes or reports holds up a simulation, but misses those of a live engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender, TrySendError};
use std::time::Duration;

use xorfabric_proto::Time;

use crate::node::{Env, FlowNews, Journal, Note, Reporter};

/// The most batches that wait for a reader. A live thread sends at most one each millisecond.
const WAITING_BATCHES: usize = 8192;

/// The reader's end of a stream of items that shards produce. Dropping it makes the shards stop producing them.
pub struct Feed<T> {
    batches: Receiver<Vec<T>>,
    missed: Arc<AtomicU64>,
}

/// A shard's end of a [`Feed`].
#[derive(Clone)]
pub struct Publisher<T> {
    batches: SyncSender<Vec<T>>,
    missed: Arc<AtomicU64>,
    is_live: bool,
}

impl<T> Feed<T> {
    /// Waits up to `time` for the next batch, which is empty if none came. Returns `None` once the feed has closed.
    pub fn next(&self, time: Duration) -> Option<Vec<T>> {
        match self.batches.recv_timeout(time) {
            Err(RecvTimeoutError::Disconnected) => None,
            batch => Some(batch.unwrap_or_default()),
        }
    }

    /// Removes and returns all items that have come, with the number that were left out since the last call.
    pub fn take(&self) -> (Vec<T>, u64) {
        (self.batches.try_iter().flatten().collect(), self.missed.swap(0, Ordering::Relaxed))
    }

    /// Returns the number of items that were left out because the reader was too slow.
    pub fn missed(&self) -> u64 {
        self.missed.load(Ordering::Relaxed)
    }
}

impl<T> Publisher<T> {
    pub(super) fn new(is_live: bool) -> (Self, Feed<T>) {
        let (sender, batches) = mpsc::sync_channel(WAITING_BATCHES);
        let missed = Arc::<AtomicU64>::default();
        (Self { batches: sender, missed: missed.clone(), is_live }, Feed { batches, missed })
    }

    /// Returns whether the feed still exists. The answer is only reliable for a publisher without clones.
    pub fn has_reader(&self) -> bool {
        Arc::strong_count(&self.missed) > 1
    }

    /// Counts `count` items as missed.
    pub fn miss(&self, count: u64) {
        self.missed.fetch_add(count, Ordering::Relaxed);
    }

    /// Sends a batch, and returns whether the feed still exists.
    pub fn send(&self, batch: Vec<T>) -> bool {
        match self.batches.try_send(batch) {
            Err(TrySendError::Disconnected(_)) => return false,
            Err(TrySendError::Full(batch)) if !self.is_live => {
                return self.batches.send(batch).is_ok();
            }
            Err(TrySendError::Full(batch)) => self.miss(batch.len() as u64),
            Ok(()) => {}
        }
        true
    }
}

/// The publishers of one shard.
#[derive(Default)]
pub(super) struct Publishers {
    notes: Option<Publisher<Note>>,
    reports: Option<Publisher<Vec<u8>>>,
    pub(super) flow_events: Option<Sender<FlowNews>>,
}

impl Publishers {
    pub(super) fn send_notes(
        &mut self,
        env: &mut Env,
        journal: Journal,
        publisher: Publisher<Note>,
    ) {
        env.journal = Some(Box::new(journal));
        self.notes = Some(publisher);
    }

    pub(super) fn send_reports(
        &mut self,
        env: &mut Env,
        every: u32,
        publisher: Publisher<Vec<u8>>,
    ) {
        env.collector.reporter = Some(Box::new(Reporter::new(every)));
        self.reports = Some(publisher);
    }

    /// Sends the notes up to `time` if there are at `least` that many, and the reports likewise. Stops making notes or reports whose
    /// reader has gone.
    #[inline]
    pub(super) fn publish(&mut self, env: &mut Env, least: usize, time: Time) {
        if let Some((publisher, journal)) = self.notes.as_ref().zip(env.journal.as_mut())
            && journal.has_batch(least)
            && !publisher.send(journal.take(time))
        {
            self.notes = None;
            env.journal = None;
        }
        if let Some((publisher, reporter)) =
            self.reports.as_ref().zip(env.collector.reporter.as_mut())
            && reporter.reports.len() >= least
            && !publisher.send(std::mem::take(&mut reporter.reports))
        {
            self.reports = None;
            env.collector.reporter = None;
        }
    }

    /// Sends the flow events, and returns whether there were any.
    #[inline]
    pub(super) fn publish_flow_events(&self, env: &mut Env) -> bool {
        if env.flow_events.is_empty() {
            return false;
        }
        env.interrupt_at = env.link_changed_at;
        for event in env.flow_events.drain(..) {
            // The workloads may have ended.
            let _ = self.flow_events.as_ref().map(|sender| sender.send(event));
        }
        true
    }

    /// Flushes and closes all feeds.
    pub(super) fn close(&mut self, env: &mut Env) {
        self.publish(env, 1, Time::NEVER);
        *self = Self::default();
        env.journal = None;
        env.collector.reporter = None;
    }
}
