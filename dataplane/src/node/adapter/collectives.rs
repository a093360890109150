//! Where an adapter's flows and queues meet its [ranks](super::rank) in in-network collectives.

use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::reduction::{Header, Kind};
use xorfabric_proto::{FlowId, Lane, Time, address};

use super::rank::{Progress, Rank};
use super::{Adapter, Env, Frame};
use crate::node::transport::{Action, FlowEventKind, FlowSpec};

impl Adapter {
    /// Returns the index of the rank that sends the flows of the traffic with this `label`, if routers combine those.
    #[inline]
    pub(super) fn rank_of(&self, label: u16) -> Option<usize> {
        self.ranks.iter().position(|rank| rank.membership.group.label == label)
    }

    pub(super) fn start_round(&mut self, now: Time, rank: usize, spec: FlowSpec) {
        self.ranks[rank].start(spec, self.lanes.entry(spec.class));
        self.flows.table.request_turn(now, spec.id);
    }

    /// Returns the next chunk of a `rank`, whose `flow` has its turn on `lane`.
    #[inline(never)]
    pub(super) fn make_chunk(
        &mut self,
        env: &mut Env,
        lane: Lane,
        rank: usize,
        flow: FlowId,
    ) -> Option<Frame> {
        let frame = self.ranks[rank].send_next(env);
        let has_more = self.ranks[rank].may_send();
        self.queues.end_turn(lane, has_more);
        self.flows.table.senders.get_mut(&flow).into_iter().for_each(|own| own.has_turn = has_more);
        self.port.set_backlog(lane, !self.queues.is_empty(lane));
        self.act(env, None);
        frame
    }

    /// Returns when a rank next has a timeout.
    #[inline]
    pub(super) fn rank_timer(&self) -> Time {
        self.ranks.iter().map(|rank| rank.timeout_at).fold(Time::NEVER, Time::min)
    }

    pub(super) fn run_rank_timers(&mut self, env: &mut Env) {
        for rank in 0..self.ranks.len() {
            if self.ranks[rank].timeout_at <= env.now {
                self.ranks[rank].on_timeout(env);
                self.send_repeats(env, rank);
            }
        }
    }

    fn send_repeats(&mut self, env: &mut Env, rank: usize) {
        while let Some(frame) = self.ranks[rank].repeats.pop(&env.pool) {
            self.send_own(env, frame);
        }
    }

    /// Consumes a packet from the fabric if it is a router's packet of a collective, and returns any other.
    #[inline(never)]
    pub(super) fn take_total(&mut self, env: &mut Env, frame: Frame) -> Option<Frame> {
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..])
            .filter(|packet| address::node_at(packet.source()) == Some(self.port.peer.0));
        let Some((header, bytes)) = packet.as_ref().and_then(Header::parse) else {
            return Some(frame);
        };
        let Some(rank) = self.rank_of(header.label) else { return Some(frame) };
        let is_right = header.kind == Kind::Total && self.ranks[rank].is_right(&header, bytes);
        env.pool.free(frame);
        match header.kind {
            Kind::Request => self.ranks[rank].repeat(env, header.chunk),
            Kind::Total => {
                let progress = self.ranks[rank].on_total(env, header.chunk, is_right);
                self.note_progress(env, rank, progress);
            }
            Kind::Partial => {}
        }
        self.send_repeats(env, rank);
        self.act(env, None);
        None
    }

    fn note_progress(&mut self, env: &mut Env, rank: usize, progress: Progress) {
        let (rank, table): (&Rank, _) = (&self.ranks[rank], &mut self.flows.table);
        let Some(spec) = rank.round else { return };
        match progress {
            Progress::None => {}
            Progress::Corrupt => env.note_corrupt(spec.label, spec.id),
            Progress::Accepted(len, sent_at) => {
                table.accept_total(env, &spec, len, sent_at);
                if rank.is_done() {
                    env.tell_workload(spec.label, spec.id, FlowEventKind::Received);
                    table.actions.push_back(Action::End(spec.id, Some(FlowEventKind::Completed)));
                } else if rank.may_send() {
                    table.request_turn(env.now, spec.id);
                }
            }
        }
    }
}
