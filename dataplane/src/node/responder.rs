//! The packets that a router derives from other packets: ICMP replies, ICMP errors and fragments.
//!
//! Each is returned in a tagged frame whose header is still blank, with the metadata of the packet that caused it.

use crate::counters::DropReason;
use std::net::IpAddr;

use xorfabric_proto::Time;
use xorfabric_proto::table::{Common, Int};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::fragment::Fragment;
use xorfabric_proto::wire::icmp::{Problem, Reply};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::{order, parity, rate, repair};

use super::{Env, remove_shim, telemetry};
use crate::pool::{Frame, IntStack, Metadata, Queue};

/// The most ICMP errors that may be sent in one burst, as in Linux.
const ERROR_BURST: u64 = 50;

pub(super) struct Responder {
    ttl: u8,
    int: Option<Int>,
    has_repair: bool,
    has_parity: bool,
    has_order_shim: bool,
    /// The least time between two ICMP errors, on average over a long run.
    error_interval: Time,
    /// Whether congestion control needs ECN marks, or `None` if the fabric has no congestion control.
    rate_control: Option<bool>,
    /// When the errors so far would have been sent, at one in each `error_interval`. The second entry is for the errors
    /// that path MTU discovery needs, so that no flood of other errors holds them back.
    errors_until: [Time; 2],
}

impl Responder {
    pub(super) fn new(common: &Common) -> Self {
        Self {
            ttl: common.host_ttl,
            int: common.int,
            has_repair: common.repair.is_some(),
            has_parity: common.parity.is_some(),
            has_order_shim: common.reordering.is_some(),
            error_interval: common.icmp_interval,
            rate_control: common.rate_control.as_ref().map(|table| table.signal.needs_marks()),
            errors_until: [Time::ZERO; 2],
        }
    }

    /// Strips a packet's INT and shims, which leaves what its host sent. Returns the rate control shim, if it had one.
    pub(super) fn restore(&self, env: &mut Env, frame: &Frame) -> Option<rate::Shim> {
        match (std::mem::take(&mut env.pool.metadata_mut(frame).int), self.int) {
            (IntStack::Ours, Some(int)) => {
                telemetry::remove(&mut env.pool.view(frame), int, |_| {})
            }
            (IntStack::Foreign, _) => telemetry::remove_foreign(&mut env.pool.view(frame), |_| {}),
            _ => {}
        }
        if self.has_parity {
            remove_shim(&mut env.pool, frame, parity::remove);
        }
        let packet =
            self.rate_control.and_then(|_| Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..]));
        let shim = packet.as_ref().and_then(rate::Shim::parse);
        if shim.is_some() {
            remove_shim(&mut env.pool, frame, rate::remove);
        }
        if self.has_order_shim {
            remove_shim(&mut env.pool, frame, order::remove);
        }
        if self.has_repair {
            remove_shim(&mut env.pool, frame, repair::remove);
        }
        shim
    }

    /// Returns the reply to the packet in `frame`, if that packet is an echo request.
    pub(super) fn echo(&self, env: &mut Env, frame: &Frame) -> Option<Frame> {
        self.reply(env, frame, |bytes| Reply::echo(&Packet::parse(bytes)?, self.ttl))
    }

    /// Returns an ICMP error about the packet in `frame`, if one is allowed. The error is from `source` and fits `mtu`.
    pub(super) fn error(
        &mut self,
        env: &mut Env,
        frame: &Frame,
        problem: Problem,
        source: IpAddr,
        mtu: usize,
    ) -> Option<Frame> {
        let kind = usize::from(matches!(problem, Problem::TooBig(_)));
        let until = self.errors_until[kind].max(env.now) + self.error_interval;
        if until > env.now + self.error_interval * ERROR_BURST {
            return None;
        }
        self.reply(env, frame, |bytes| Reply::error(bytes, problem, source, self.ttl, mtu))
            .inspect(|_| self.errors_until[kind] = until)
    }

    fn reply(
        &self,
        env: &mut Env,
        frame: &Frame,
        answer: impl Fn(&[u8]) -> Option<Reply<'_>>,
    ) -> Option<Frame> {
        self.restore(env, frame);
        let len = answer(&env.pool.bytes(frame)[TAGGED_LEN..])?.total_len();
        let reply = derive(env, frame, len, |request, packet| {
            answer(request).into_iter().for_each(|reply| reply.emit(packet));
        })?;
        let metadata = env.pool.metadata_mut(&reply);
        (metadata.since, metadata.is_own) = (env.now, true);
        env.counters.icmp_packets += 1;
        Some(reply)
    }

    /// Returns fragments of the packet in `frame` that fit `mtu`, if the packet may be fragmented. The last fragment
    /// carries the rate control shim, so that the sender still gets feedback.
    pub(super) fn fragments(&self, env: &mut Env, frame: &Frame, mtu: usize) -> Option<Queue> {
        let shim = self.restore(env, frame);
        let cuts = match Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..])? {
            Packet::V4(packet) if packet.may_fragment() => Fragment::cut(&packet, mtu)?,
            _ => return None,
        };
        let mut fragments = Queue::default();
        let mut cuts = cuts.peekable();
        while let Some(cut) = cuts.next() {
            let write = |original: &[u8], packet: &mut [u8]| cut.emit(original, packet);
            if let Some(fragment) = derive(env, frame, cut.total_len(), write) {
                if let Some(shim) = shim.filter(|_| cuts.peek().is_none()) {
                    let bytes = env.pool.grow_front(&fragment, rate::LEN);
                    shim.insert(&mut bytes[TAGGED_LEN..], self.rate_control == Some(true));
                }
                fragments.push(&mut env.pool, fragment);
            }
        }
        env.counters.fragmented_packets += 1;
        Some(fragments)
    }
}

/// Returns a frame with a packet of `len` bytes, which `write` makes from the packet in `frame`.
fn derive(
    env: &mut Env,
    frame: &Frame,
    len: usize,
    write: impl FnOnce(&[u8], &mut [u8]),
) -> Option<Frame> {
    if env.pool.fill_in(frame).is_none() {
        env.counters.drops[DropReason::Pool] += 1;
        return None;
    }
    let made = env.blank_frame(TAGGED_LEN + len)?;
    let (bytes, original) = env.pool.pair(&made, frame);
    write(&original[TAGGED_LEN..], &mut bytes[TAGGED_LEN..]);
    *env.pool.metadata_mut(&made) = Metadata { charge: 0, ..env.pool.metadata(frame) };
    Some(made)
}
