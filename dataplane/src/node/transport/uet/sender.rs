//! A flow at its sender.

use xorfabric_proto::Time;
use xorfabric_proto::wire::uet::{Header, Sack, Transmission, Wrapped};

use super::rccc::Credit;
use super::recovery::{Recovery, Step};
use super::scoreboard::{LARGEST_SPAN, Scoreboard, Sent};
use super::spray::{Feedback, Sprayer};
use crate::node::transport::{Flow, Nic, Packet, Segment};

/// How a flow is cut into packets.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) bytes: u64,
    pub(super) packets: u64,
    /// The payload of a full packet, and the bytes that each packet takes on the wire beside its payload.
    pub(super) full_payload: u64,
    pub(super) overhead: u64,
}

impl Layout {
    #[inline]
    fn payload(&self, psn: u64) -> u64 {
        (self.bytes - psn * self.full_payload).min(self.full_payload)
    }

    #[inline]
    pub(super) fn full_wire_len(&self) -> u64 {
        self.full_payload + self.overhead
    }
}

pub(super) struct Sender {
    pub(super) flow: Flow,
    pub(super) layout: Layout,
    /// The most packets in flight, whatever congestion control allows.
    pub(super) window: u64,
    /// Whether each packet requests an ACK.
    pub(super) always_asks: bool,
    /// The index of the flow's sprayer in the transport.
    pub(super) sprayer: usize,
    pub(super) board: Scoreboard,
    pub(super) recovery: Recovery,
    pub(super) credit: Option<Credit>,
    /// Whether the flow has requested a turn on the link.
    pub(super) is_ready: bool,
    /// The time of the flow's valid entry in the heap of timers.
    pub(super) timer: Time,
}

impl Sender {
    #[inline]
    fn has_packet(&self) -> bool {
        let end = self.layout.packets.min(self.board.cumulative() + LARGEST_SPAN);
        self.board.lost_count() > 0 || self.board.fresh() < end
    }

    #[inline]
    fn needs_credit(&self) -> bool {
        self.credit.as_ref().is_some_and(Credit::is_spent) && self.has_packet()
    }

    #[inline]
    pub(super) fn may_send(&self) -> bool {
        self.has_packet() && self.board.in_flight() < self.window && !self.needs_credit()
    }

    #[inline]
    pub(super) fn deadline(&mut self) -> Time {
        let needs_credit = self.needs_credit();
        self.recovery.deadline(&mut self.board, needs_credit)
    }

    /// Returns the flow's pull target under RCCC. `rivals` flows share the adapter's link.
    #[inline]
    fn pull_target(&self, nic: &Nic, rivals: u64) -> Option<Wrapped> {
        let credit = self.credit.as_ref()?;
        let packet = self.layout.full_wire_len();
        let waiting = self.layout.packets - self.board.fresh() + self.board.lost_count();
        let allowed = nic.window(self.flow.id).saturating_add(2 * packet);
        Some(credit.target((waiting * packet).min(allowed), packet, rivals))
    }

    /// Returns the next packet. The flow [must be free to send](Self::may_send).
    #[inline]
    pub(super) fn next_segment(
        &mut self,
        nic: &Nic,
        sprayer: &mut Sprayer,
        rivals: u64,
    ) -> Segment {
        let sent = self.board.send(nic.now(), sprayer.next());
        self.recovery.on_sent(nic.now());
        let payload = self.layout.payload(sent.psn);
        if let Some(credit) = &mut self.credit {
            credit.spend(payload + self.layout.overhead);
        }
        let has_more = self.may_send();
        let header = Header::Data {
            packet: sent.transmission(),
            asks: self.always_asks || !has_more || sent.attempt > 0,
            is_last: sent.psn + 1 == self.layout.packets,
            target: self.pull_target(nic, rivals),
        };
        let mut segment = Segment::data(&header.bytes(), payload);
        segment.is_retransmission = sent.attempt > 0;
        segment.entropy = sprayer.port(sent.ev);
        segment.has_more = has_more;
        segment
    }

    /// Takes an ACK, a NACK or a pull.
    #[inline]
    pub(super) fn on_packet(&mut self, nic: &mut Nic, sprayer: &mut Sprayer, packet: &Packet) {
        let (now, flow) = (nic.now(), self.flow.id);
        let Some(header) = Header::parse(packet.header) else { return };
        if let Some(credit) = &mut self.credit {
            credit.stop_speculating();
        }
        let by_mark = |is_marked| if is_marked { Feedback::Marked } else { Feedback::Good };
        match header {
            Header::Ack { packet: cause, answers_probe, is_missing, cumulative, sack } => {
                let sent = cause.and_then(|cause| self.board.find(cause));
                self.recovery.on_heard(now, sent, packet.rtt);
                self.acknowledge(nic, cumulative, sack, cause.filter(|_| !is_missing));
                match sent {
                    Some(sent) if is_missing => self.on_missing(nic, sprayer, sent),
                    Some(sent) if !answers_probe => {
                        sprayer.on_feedback(now, sent.ev, by_mark(packet.is_marked))
                    }
                    _ => {}
                }
            }
            Header::Nack { packet: trimmed, is_last_hop, is_marked } => {
                self.recovery.on_heard(now, None, None);
                let Some(sent) = self.board.find(trimmed) else { return };
                self.board.lose(sent.psn);
                nic.trimmed(flow, self.layout.payload(sent.psn), now - sent.at, is_last_hop);
                // All paths share the last hop, so none is to blame for it.
                let feedback = if is_last_hop { by_mark(is_marked) } else { Feedback::Lost };
                sprayer.on_feedback(now, sent.ev, feedback);
            }
            Header::Pull(granted) => {
                self.recovery.on_heard(now, None, None);
                self.credit.iter_mut().for_each(|credit| credit.on_pull(granted));
            }
            Header::Data { .. } | Header::Probe { .. } => {}
        }
    }

    #[inline]
    fn acknowledge(
        &mut self,
        nic: &mut Nic,
        cumulative: Wrapped,
        sack: Option<Sack>,
        arrived: Option<Transmission>,
    ) {
        let known = self.board.cumulative();
        let in_order = known..cumulative.near(known).unwrap_or(0).min(self.board.fresh());
        let (base, mut bits) =
            sack.and_then(|sack| Some((sack.base.near(known)?, sack.bits))).unwrap_or((0, 0));
        let selected = std::iter::from_fn(|| {
            let lowest = (bits != 0).then(|| base + u64::from(bits.trailing_zeros()));
            bits &= bits.wrapping_sub(1);
            lowest
        });
        let arrived = arrived.and_then(|packet| packet.psn.near(known));
        let mut payload = 0;
        self.board.acknowledge(in_order.chain(selected).chain(arrived), |psn| {
            payload += self.layout.payload(psn)
        });
        nic.acknowledged(self.flow.id, payload);
        if self.board.cumulative() == self.layout.packets {
            nic.complete(self.flow.id);
        }
    }

    /// Queues a packet again that a probe has found to be missing.
    fn on_missing(&mut self, nic: &mut Nic, sprayer: &mut Sprayer, sent: Sent) {
        // The same ACK, or one that has overtaken it, may have covered the packet.
        if self.board.find(sent.transmission()).is_some() {
            self.board.lose(sent.psn);
            nic.lost(self.flow.id, self.layout.payload(sent.psn));
            sprayer.on_feedback(nic.now(), sent.ev, Feedback::Lost);
        }
    }

    /// Sends the probes that are due, and queues the packets again whose RTO has ended.
    pub(super) fn on_timer(&mut self, nic: &mut Nic, sprayer: &mut Sprayer) {
        let (now, flow) = (nic.now(), self.flow.id);
        let mut has_timed_out = false;
        loop {
            let needs_credit = self.needs_credit();
            match self.recovery.next_step(now, &mut self.board, needs_credit) {
                Some(Step::Probe(sent)) => self.probe(nic, sprayer, Some(sent)),
                Some(Step::Ask) => self.probe(nic, sprayer, None),
                Some(Step::TimeOut(sent)) => {
                    self.board.lose(sent.psn);
                    nic.timed_out(flow, self.layout.payload(sent.psn));
                    sprayer.on_feedback(now, sent.ev, Feedback::Timeout);
                    has_timed_out = true;
                }
                None => break,
            }
        }
        if has_timed_out && self.credit.as_mut().is_some_and(|credit| credit.take_request(now)) {
            self.probe(nic, sprayer, None);
        }
    }

    fn probe(&self, nic: &mut Nic, sprayer: &mut Sprayer, about: Option<Sent>) {
        let header = Header::Probe {
            packet: about.map(|sent| sent.transmission()),
            target: self.pull_target(nic, 1),
        };
        let ev = about.map_or_else(|| sprayer.next(), |sent| sent.ev);
        nic.message(self.flow.id, &header.bytes(), sprayer.port(ev));
    }
}
