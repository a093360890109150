//! Matches receives with sends by source and tag, as MPI does: each takes the oldest of the other kind that fits.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

/// What a receive asks for, or what a message is. `None` stands for any.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Envelope {
    pub(super) to: u32,
    pub(super) from: Option<u32>,
    pub(super) tag: Option<u64>,
}

/// The posted receives and the unexpected messages of all ranks. Both are known by their operations' numbers.
#[derive(Default)]
pub(super) struct Matching {
    has_wildcards: bool,
    /// The receives, each with the count of those that were posted before it.
    posted: FxHashMap<Envelope, VecDeque<(u64, u32)>>,
    posts: u64,
    /// The messages, under each envelope that could ask for them. Those in `unmatched` are still there.
    unexpected: FxHashMap<Envelope, VecDeque<u32>>,
    unmatched: FxHashSet<u32>,
}

fn pop<T>(queues: &mut FxHashMap<Envelope, VecDeque<T>>, envelope: Envelope) -> Option<T> {
    let queue = queues.get_mut(&envelope)?;
    let first = queue.pop_front();
    if queue.is_empty() {
        queues.remove(&envelope);
    }
    first
}

impl Matching {
    pub(super) fn new(has_wildcards: bool) -> Self {
        Self { has_wildcards, ..Self::default() }
    }

    /// Returns the receive that takes the message of the operation `send`. If there is none, the message is kept.
    pub(super) fn send(&mut self, message: Envelope, send: u32) -> Option<u32> {
        let any_source = Envelope { from: None, ..message };
        let all = [message, any_source].map(|own| [own, Envelope { tag: None, ..own }]);
        let fitting = &all.as_flattened()[..if self.has_wildcards { 4 } else { 1 }];
        let first = |&envelope: &Envelope| Some((*self.posted.get(&envelope)?.front()?, envelope));
        if let Some((_, envelope)) = fitting.iter().filter_map(first).min_by_key(|own| own.0) {
            return pop(&mut self.posted, envelope).map(|(_, receive)| receive);
        }
        self.unmatched.insert(send);
        fitting.iter().for_each(|&own| self.unexpected.entry(own).or_default().push_back(send));
        None
    }

    /// Returns the send whose message the operation `receive` takes. If there is none, the receive is kept.
    pub(super) fn receive(&mut self, wanted: Envelope, receive: u32) -> Option<u32> {
        while let Some(send) = pop(&mut self.unexpected, wanted) {
            if self.unmatched.remove(&send) {
                return Some(send);
            }
        }
        self.posted.entry(wanted).or_default().push_back((self.posts, receive));
        self.posts += 1;
        None
    }

    /// Returns the sends that no receive has taken.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = u32> {
        self.unmatched.iter().copied()
    }
}
