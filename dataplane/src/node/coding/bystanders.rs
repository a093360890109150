//! Who else uses a link, and would wait behind the frames that draining adds to it.
//!
//! A frame is never preempted, so even a piece that takes a gap delays the next packet by up to a frame's time. That
//! can double a small packet's latency. A router knows traffic only by its ingress port and lane, so that is what it
//! remembers for each link.

use xorfabric_proto::table::Link;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::original::{Encapsulation, Original};
use xorfabric_proto::wire::{coding, flow, ip};
use xorfabric_proto::{Lane, PortId, Time};

/// A link's users are remembered for this many full frames at least, and for twice as many at most.
const MEMORY_FRAMES: u64 = 2048;
/// No ACK is longer than this many bytes, with all its headers.
const LONGEST_ACK: usize = 400;

/// The bit of all ports from number 63 on. They cannot be told apart, so each counts as a bystander of the others.
const HIGH_PORTS: u64 = 1 << 63;

/// A set of ingress ports and lanes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Inputs([u64; Lane::COUNT]);

impl Inputs {
    /// Returns the set of all lanes of `port`.
    #[inline]
    pub(crate) fn of_port(port: PortId) -> Self {
        Self([bit(port); Lane::COUNT])
    }

    #[inline]
    pub(crate) fn insert(&mut self, port: PortId, lane: Lane) {
        self.0[lane.index()] |= bit(port);
    }
}

#[inline]
fn bit(port: PortId) -> u64 {
    1 << port.index().min(63)
}

/// The inputs whose packets have lately left by one link.
pub(crate) struct Users {
    period: Time,
    period_ends: Time,
    /// The inputs of this period, and those of this period and the one before.
    current: Inputs,
    recent: Inputs,
    /// The ports of `recent`, whatever their lanes.
    ports: u64,
}

impl Users {
    pub(crate) fn new(link: &Link, frame: usize) -> Self {
        let period = link.paced().frame_time(frame).max(Time::nanos(1)) * MEMORY_FRAMES;
        let (current, recent) = Default::default();
        Self { period, period_ends: period, current, recent, ports: 0 }
    }

    /// Notes a class's `frame` that came by this `port` and `lane`, unless it is an ACK. No flow waits for a single ACK.
    #[inline]
    pub(crate) fn record(
        &mut self,
        now: Time,
        (port, lane): (PortId, Lane),
        frame: &[u8],
        encapsulation: Encapsulation,
    ) {
        self.advance(now);
        if self.current.0[lane.index()] & bit(port) == 0 && !is_ack(frame, encapsulation) {
            self.current.insert(port, lane);
            self.recent.insert(port, lane);
            self.ports |= bit(port);
        }
    }

    /// Returns whether the link has a user that is not among the `known` inputs.
    #[inline]
    pub(crate) fn has_others(&mut self, now: Time, known: &Inputs) -> bool {
        self.advance(now);
        let is_unknown = |(own, known): (&u64, u64)| own & (!known | HIGH_PORTS) != 0;
        self.ports != 0 && self.recent.0.iter().zip(known.0).any(is_unknown)
    }

    /// Returns whether packets from `port` take the link.
    pub(crate) fn carries(&mut self, now: Time, port: PortId) -> bool {
        self.advance(now);
        self.ports & bit(port) != 0
    }

    /// Returns whether the packets from `port` share the link with those from another port.
    pub(crate) fn merges(&mut self, now: Time, port: PortId) -> bool {
        self.carries(now, port) && self.ports != bit(port) & !HIGH_PORTS
    }

    /// Returns for how long a user is remembered at least.
    pub(crate) fn memory(&self) -> Time {
        self.period
    }

    #[inline]
    fn advance(&mut self, now: Time) {
        if now >= self.period_ends {
            let is_next = now < self.period_ends + self.period;
            let last = std::mem::take(&mut self.current);
            self.recent = if is_next { last } else { Inputs::default() };
            self.ports = self.recent.0.iter().fold(0, |all, own| all | own);
            self.period_ends = now + self.period;
        }
    }
}

/// Returns whether a tagged `frame` has nothing but an ACK or other feedback: of a flow, of rate control or of TCP.
#[inline(never)]
fn is_ack(frame: &[u8], encapsulation: Encapsulation) -> bool {
    let payload = &frame[TAGGED_LEN..];
    if frame.len() > LONGEST_ACK || coding::is_message(payload) {
        return false;
    }
    let is_bare_tcp = |packet: &Original| {
        let header_len = packet.payload.get(12).map(|offset| usize::from(offset >> 4) * 4);
        packet.protocol == ip::TCP && header_len == Some(packet.payload.len())
    };
    Original::parse(payload, encapsulation).is_none_or(|packet| {
        is_bare_tcp(&packet)
            || flow::Header::of_original(&packet).is_some_and(|own| own.kind.is_for_sender())
    })
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::Rate;

    use super::*;
    use crate::testing::packet;

    #[test]
    fn a_user_is_remembered_for_one_period_or_two() {
        let link = Link { rate: Rate::bps(100_000_000), ..Default::default() };
        let mut users = Users::new(&link, 1226);
        let frame = [&[0; TAGGED_LEN], &packet(0, 1, 0, 100)[..]].concat();
        let ([one, two], lane) = ([1, 2].map(PortId::new), Lane::new(0));
        let period = users.memory();
        users.record(period / 2, (one, lane), &frame, Encapsulation::default());
        assert!(!users.has_others(period, &Inputs::of_port(one)) && !users.merges(period, one));
        assert!(users.has_others(period * 3 / 2, &Inputs::of_port(two)));

        users.record(period * 3 / 2, (two, lane), &frame, Encapsulation::default());
        assert!(users.merges(period * 3 / 2, one) && !users.merges(period * 3 / 2, PortId::new(3)));
        assert!(!users.has_others(period * 2, &Inputs::of_port(two)));
        assert!(!users.has_others(period * 3, &Inputs::default()));

        let [high, higher] = [70, 134].map(PortId::new);
        users.record(period * 3, (high, lane), &frame, Encapsulation::default());
        assert!(users.has_others(period * 3, &Inputs::of_port(higher)));
    }
}
