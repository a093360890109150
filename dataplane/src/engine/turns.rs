//! The event loop. Nodes take turns, and the node with the earliest event is next. A node handles its events by time.
//! At one instant it takes its arrivals by port, and then decides what to send.

use super::sampler::Sampler;
use crate::pool::Batch;
use xorfabric_proto::Time;

use super::inbox::{Arrival, Due};
use super::shard::Shard;
use super::wires::{End, Output, Wire};
use crate::node::{Env, Logic, Node};

/// A frame's headers are fetched into the cache so many places before their turn, and its slot's record twice as early.
pub(super) const FORESIGHT: usize = 6;

impl Shard {
    /// Returns when the next event is due.
    #[inline]
    pub fn next_event(&self) -> Time {
        self.deadlines.earliest().0.min(self.outputs.next_time())
    }

    /// Runs event by event until frames reach an I/O port, and returns them. Returns `None` at `horizon`, which must be
    /// finite. A live engine may have put the clock forward, and all that is overdue then happens at once.
    #[inline]
    pub(super) fn advance(&mut self, horizon: Time) -> Option<Output> {
        let horizon = horizon.max(self.env.now);
        loop {
            let (time, node) = self.deadlines.earliest();
            let time = time.max(self.env.now);
            if let Some((at, output)) = self.outputs.pop_until(time.min(horizon)) {
                self.env.now = at.max(self.env.now);
                return Some(output);
            } else if time > horizon {
                self.env.now = horizon;
                return None;
            }
            self.take_turn(node, [time, time]);
        }
    }

    /// Lets the node with this `index` handle all its events from `start`, which is its first, to `end`.
    #[inline(always)]
    pub(super) fn take_turn(&mut self, index: usize, [start, end]: [Time; 2]) {
        let Self { env, nodes, samplers, inboxes, due, taps, .. } = self;
        inboxes[index].take([start, end], due);
        for (tapped, tap) in taps.iter_mut().filter(|(tapped, _)| tapped.node as usize == index) {
            for arrival in (0..)
                .map_while(|place| due.get(place))
                .filter(|arrival| arrival.port == tapped.port)
            {
                arrival.frames.iter(&env.pool).for_each(|frame| tap.observe(arrival.at, frame));
            }
        }
        self.in_inboxes -= due.len();
        env.now = start;
        let sampler = &mut samplers[index];
        let deadline = match &mut nodes[index] {
            Node::Router(router) => run_node((router, sampler), env, due, end, false),
            Node::Adapter(adapter) => run_node((adapter, sampler), env, due, end, env.has_payloads),
            Node::IpRouter(router) => run_node((router, sampler), env, due, end, false),
        };
        self.follow_up(index, deadline);
    }

    /// Lets `frames` arrive at a port `at` this time.
    #[inline(always)]
    pub(super) fn send_to(&mut self, End { node, port }: End, at: Time, frames: Batch) {
        self.inboxes[node as usize].push(Arrival { at, port, frames });
        self.in_inboxes += 1;
        self.deadlines.bring_forward(node as usize, at);
    }

    /// Puts the frames that a node has sent on their links, and notes when its next event is due.
    #[inline(always)]
    pub(super) fn follow_up(&mut self, index: usize, deadline: Time) {
        for place in 0..self.env.departures.len() {
            let departure = &mut self.env.departures[place];
            let (at, frames) = (departure.arrives, std::mem::take(&mut departure.frames));
            match self.wires[index][departure.port.index()] {
                Wire::Inside(end) => self.send_to(end, at, frames),
                Wire::Remote(shard, end) => {
                    self.outboxes[usize::from(shard)].post(&mut self.env, at, end, frames);
                }
                Wire::Outside(io_port) => {
                    self.outputs.push(at, Output { io_port: io_port as usize, frames });
                }
            }
        }
        self.env.departures.clear();
        self.deadlines.set(index, deadline.max(self.env.now).min(self.inboxes[index].earliest()));
        if let Some(journal) = &mut self.env.journal {
            journal.sign(self.ids[index], self.env.origin);
        }
    }
}

/// Lets a `node` handle the arrivals that are `due` and its deadlines, from now to `end`. Returns its next deadline.
#[inline(never)]
fn run_node(
    (node, sampler): (&mut impl Logic, &mut Sampler),
    env: &mut Env,
    due: &mut Due,
    end: Time,
    reads_payloads: bool,
) -> Time {
    if end > env.now {
        node.prefetch(&env.pool, due.len());
    }
    if due.len() > 1 || reads_payloads {
        let first = |count| (0..count).map_while(|place| due.get(place));
        first(2 * FORESIGHT).for_each(|own| own.frames.prefetch_slot(&env.pool));
        first(FORESIGHT).for_each(|own| own.frames.prefetch(&env.pool, reads_payloads));
    }
    env.samples = sampler.taken;
    let mut step_to = |node: &mut _, env: &mut Env, time| {
        env.now = time;
        if sampler.catch_up(node, time) {
            env.samples = sampler.taken;
        }
    };
    let mut place = 0;
    loop {
        let next = due.take(place);
        let until = next.as_ref().map_or(end + Time::nanos(1), |next| next.at);
        while let deadline = node.deadline().max(env.now)
            && deadline < until
        {
            step_to(node, env, deadline);
            node.poll(env);
        }
        let Some(Arrival { at, port, frames }) = next else { return node.deadline() };
        due.get(place + 2 * FORESIGHT).inspect(|own| own.frames.prefetch_slot(&env.pool));
        due.get(place + FORESIGHT).inspect(|own| own.frames.prefetch(&env.pool, reads_payloads));
        step_to(node, env, at.max(env.now));
        node.on_frames(env, port, frames);
        place += 1;
    }
}
