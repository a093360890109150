//! The event loop. Nodes take turns, and the node with the earliest event is next. A node handles its events by time.
//! At one instant it takes its arrivals by port, and then decides what to send.

use crate::pool::Batch;
use xorfabric_proto::Time;

use super::inbox::{Arrival, Due};
use super::shard::{End, Output, Shard, Wire};
use crate::node::{Env, Logic, Node};

impl Shard {
    /// Returns when the next event is due.
    #[inline]
    pub fn next_event(&self) -> Time {
        self.deadlines.earliest().0.min(self.outputs.next_time())
    }

    /// Runs event by event until frames reach an I/O port, and returns them. Returns `None` at `horizon`, which must be
    /// finite.
    #[inline]
    pub(super) fn advance(&mut self, horizon: Time) -> Option<Output> {
        let horizon = horizon.max(self.env.now);
        loop {
            let (time, node) = self.deadlines.earliest();
            if let Some((at, output)) = self.outputs.pop_until(time.min(horizon)) {
                self.env.now = at;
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
        let Self { env, nodes, inboxes, due, taps, .. } = self;
        inboxes[index].take([start, end], due, |frames| frames.prefetch_slot(&env.pool));
        for (tapped, tap) in taps.iter_mut().filter(|(tapped, _)| tapped.node as usize == index) {
            for arrival in due.iter().filter(|arrival| arrival.port == tapped.port) {
                arrival.frames.iter(&env.pool).for_each(|frame| tap.observe(arrival.at, frame));
            }
        }
        self.in_inboxes -= due.len();
        env.now = start;
        let deadline = match &mut nodes[index] {
            Node::Router(router) => run_node(router, env, due, end, false),
            Node::Adapter(adapter) => run_node(adapter, env, due, end, env.has_payloads),
            Node::IpRouter(router) => run_node(router, env, due, end, false),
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
        let mut departures = std::mem::take(&mut self.env.departures);
        for departure in departures.drain(..) {
            let (at, frames) = (departure.arrives, departure.frames);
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
        self.env.departures = departures;
        self.deadlines.set(index, deadline.max(self.env.now).min(self.inboxes[index].earliest()));
        if let Some(journal) = &mut self.env.journal {
            journal.sign(self.ids[index], self.env.origin);
        }
    }
}

/// Lets a `node` handle the arrivals that are `due` and its deadlines, from now to `end`. Returns its next deadline.
#[inline(never)]
fn run_node(
    node: &mut impl Logic,
    env: &mut Env,
    due: &mut Due,
    end: Time,
    reads_payloads: bool,
) -> Time {
    if end > env.now {
        node.prefetch(&env.pool, due.len());
    }
    due.iter().for_each(|arrival| arrival.frames.prefetch(&env.pool, reads_payloads));
    let mut arrivals = due.drain();
    loop {
        let next = arrivals.next();
        let until = next.as_ref().map_or(end + Time::nanos(1), |next| next.at);
        loop {
            let deadline = node.deadline().max(env.now);
            if deadline >= until {
                break;
            }
            env.now = deadline;
            node.poll(env);
        }
        let Some(Arrival { at, port, frames }) = next else { return node.deadline() };
        env.now = at;
        node.on_frames(env, port, frames);
    }
}
