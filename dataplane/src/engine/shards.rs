//! The shards of one fabric, wherever they run.

use xorfabric_proto::{NodeId, Time};

use super::deadlock;
use super::merge::Merge;
use super::request::{Change, Request, Response};

use super::status::{Answers, Status};
use crate::counters::Counters;

/// Carries requests to shards: by a call in a simulation, by a channel to threads, or by a socket to processes.
pub trait Shards {
    /// Returns the number of shards, present or not.
    fn count(&self) -> usize;

    /// Returns the number of the shard that has `node`.
    fn shard_of(&self, node: NodeId) -> usize;

    /// Sends each shard what `request` returns for its number, all at once. Returns the number and the response of each
    /// shard that has answered. An absent shard does not answer.
    fn ask(&mut self, request: &mut dyn FnMut(usize) -> Option<Request>) -> Vec<(usize, Response)>;

    /// Returns what the shards' clock reads at this [`machine_time`](super::machine_time), or `None` in virtual time.
    fn clock_at(&self, machine_time: Time) -> Option<Time>;

    /// Returns the longest time from when a link delivers a frame until the frame's next node has it.
    fn handover(&self) -> Time;

    /// Returns the link states and the counters of all shards.
    fn status(&mut self) -> Status {
        self.gather(|| Request::Status)
    }

    /// Returns the last counters of the shards that can no longer answer.
    fn departed_counters(&self) -> Counters {
        Counters::default()
    }

    /// Returns whether a shard that cannot be given new tables still forwards by its old ones.
    fn has_stray(&self) -> bool {
        false
    }

    /// Returns whether the shards can still be asked. They cannot once a thread has panicked.
    fn is_alive(&self) -> bool {
        true
    }
}

/// The operations that are built on [`Shards::ask`].
pub(super) trait Gather: Shards {
    /// Sends all shards a request, and returns their merged result.
    fn gather<T: Merge + TryFrom<Response>>(&mut self, request: impl Fn() -> Request) -> T {
        let mut merged = T::default();
        for (_, response) in self.ask(&mut |_| Some(request())) {
            T::try_from(response).into_iter().for_each(|part| merged.merge(part));
        }
        merged
    }

    /// Sends all shards a request that has no result. Returns once the request has taken effect.
    fn tell_all(&mut self, request: impl Fn() -> Request) {
        self.ask(&mut |_| Some(request()));
    }

    /// Sends the shard of `node` a request that has no result.
    fn tell(&mut self, node: NodeId, request: Request) {
        let owner = self.shard_of(node);
        let mut request = Some(request);
        self.ask(&mut |shard| request.take_if(|_| shard == owner));
    }

    /// Sends each shard one request with the `items` whose node it has. An item without a node goes to all shards.
    fn distribute<T: Clone>(
        &mut self,
        items: Vec<T>,
        node_of: fn(&T) -> Option<NodeId>,
        request: fn(Vec<T>) -> Request,
    ) {
        let mut shares = vec![Vec::new(); self.count()];
        for item in items {
            match node_of(&item) {
                Some(node) => shares[self.shard_of(node)].push(item),
                None => shares.iter_mut().for_each(|share| share.push(item.clone())),
            }
        }
        self.ask(&mut |shard| {
            Some(std::mem::take(&mut shares[shard])).filter(|own| !own.is_empty()).map(request)
        });
    }

    /// Returns once all these `changes` have taken effect.
    fn apply_changes(&mut self, changes: Vec<Change>) {
        self.distribute(changes, Change::node, Request::Apply);
    }

    /// Returns whether queues pause each other in a cycle. Shards are not asked at one instant, so a queue counts only
    /// if it has not moved by the time that all shards have been asked.
    fn is_deadlocked(&mut self) -> bool {
        let stuck = |shards: &mut Self, queues| {
            deadlock::stuck(queues, |questions| {
                shards.gather::<Answers>(|| Request::WouldPause(questions.to_vec()))
            })
        };
        let paused = self.gather(|| Request::PausedQueues);
        let mut queues = stuck(self, paused);
        if !queues.is_empty() {
            let again: Vec<_> = self.gather(|| Request::PausedQueues);
            queues.retain(|queue| again.contains(queue));
        }
        !stuck(self, queues).is_empty()
    }
}

impl<S: Shards + ?Sized> Gather for S {}
