//! What a transport can ask of its adapter.

use xorfabric_proto::wire::flow::{COMMON_LEN, Header, Kind, LONGEST_TRANSPORT_HEADER};
use xorfabric_proto::wire::rate::Measurement;
use xorfabric_proto::{FlowId, Time};

use super::records::{FlowEventKind, FlowSpec};
use super::table::{Action, FlowTable, Loss};
use super::{Packet, Segment};
use crate::node::Env;

/// The adapter, during a call of its [`Transport`](super::Transport). A call for a flow that has ended does nothing.
pub struct Nic<'a> {
    pub(in crate::node) env: &'a mut Env,
    pub(in crate::node) table: &'a mut FlowTable,
    /// Returns the window of a flow's congestion control.
    pub(in crate::node) window_of: &'a dyn Fn(&FlowSpec) -> u64,
}

impl Nic<'_> {
    /// Returns the time on the adapter's clock. Only differences of it have a meaning.
    #[inline]
    pub fn now(&self) -> Time {
        self.env.now
    }

    /// At the sender: returns the bytes on the wire that congestion control lets `flow` have in flight, or `u64::MAX`.
    pub fn window(&self, flow: FlowId) -> u64 {
        self.table.senders.get(&flow).map_or(u64::MAX, |sending| (self.window_of)(&sending.spec))
    }

    /// At the sender: asks for turns on the link for `flow`. They come as congestion control and pauses allow.
    #[inline]
    pub fn request_turn(&mut self, flow: FlowId) {
        self.table.request_turn(self.env.now, flow);
    }

    /// At the sender: reports that so many bytes of `payload` in flight have been acknowledged. That opens the
    /// window of congestion control.
    #[inline]
    pub fn acknowledged(&mut self, flow: FlowId, payload: u64) {
        if let Some(sending) = self.table.senders.get_mut(&flow).filter(|_| payload > 0) {
            sending.progress_at = self.env.now;
            sending.acknowledged += payload;
            self.table.actions.push_back(Action::Acked(sending.spec, sending.land(payload)));
        }
    }

    /// At the sender: reports that so many bytes of `payload` in flight are lost. Congestion control hears of it.
    pub fn lost(&mut self, flow: FlowId, payload: u64) {
        self.lose(flow, payload, Loss::Missing);
    }

    /// At the sender: as [`Self::lost`], for bytes whose RTO has ended.
    pub fn timed_out(&mut self, flow: FlowId, payload: u64) {
        self.lose(flow, payload, Loss::Timeout);
    }

    /// At the sender: as [`Self::lost`], for a trimmed packet that left `rtt` ago.
    pub fn trimmed(&mut self, flow: FlowId, payload: u64, rtt: Time, is_last_hop: bool) {
        self.lose(flow, payload, Loss::Trimmed { rtt, is_last_hop });
    }

    fn lose(&mut self, flow: FlowId, payload: u64, loss: Loss) {
        if let Some(sending) = self.table.senders.get_mut(&flow) {
            self.table.actions.push_back(Action::Lost(sending.spec, sending.land(payload), loss));
        }
    }

    /// At the sender: sends the receiver a packet with this `header`, of up to 128 bytes, and this `entropy` or else
    /// the flow's. It does not wait for congestion control, and in routers it queues behind the flow's data.
    pub fn message(&mut self, flow: FlowId, header: &[u8], entropy: Option<u16>) {
        let segment = Segment { entropy, ..Segment::message(header) };
        let frame = self.table.send(self.env, flow, &segment, (0, Time::ZERO), |_| false);
        self.table.actions.extend(frame.map(Action::Send));
    }

    /// At the sender: reports that all of `flow` has been acknowledged. That ends the flow and its FCT.
    pub fn complete(&mut self, flow: FlowId) {
        self.table.actions.push_back(Action::End(flow, Some(FlowEventKind::Completed)));
    }

    /// At the receiver: counts a data `packet` toward the throughput. Call it once for each part of the payload.
    #[inline]
    pub fn accept(&mut self, packet: &Packet) {
        let Some(flow) = self.table.receivers.get_mut(&packet.flow) else { return };
        let len =
            packet.payload.map_or(0, |payload| payload + (COMMON_LEN + packet.header.len()) as u64);
        flow.accept(self.env, packet.flow, self.table.host, len);
    }

    /// At the receiver: reports that all of `flow` has arrived, which a workload may be waiting for.
    pub fn received(&mut self, flow: FlowId) {
        if let Some(receiving) = self.table.receivers.get_mut(&flow).filter(|own| !own.is_whole) {
            receiving.is_whole = true;
            self.env.tell_workload(receiving.label, flow, FlowEventKind::Received);
        }
    }

    /// At the receiver: sends the sender of `flow` a packet with this `header`, of up to 128 bytes. It leaves before
    /// all data. The first reply to a data packet also carries that packet's timestamp, ECN mark and INT.
    pub fn reply(&mut self, flow: FlowId, header: &[u8]) {
        assert!(header.len() <= LONGEST_TRANSPORT_HEADER, "a transport's header is too long");
        let Some(receiving) = self.table.receivers.get(&flow) else { return };
        let echo = self.table.echo.take_if(|echo| echo.flow == flow);
        let header = Header {
            kind: match &echo {
                Some(echo) if echo.is_marked => Kind::MarkedAck,
                Some(_) => Kind::Ack,
                None => Kind::ToSender,
            },
            transport: receiving.transport,
            label: receiving.label,
            flow,
            serial: 0,
            timestamp: echo.as_ref().map_or(0, |echo| echo.timestamp),
            transport_header: header,
        };
        let measurement = &self.table.measurement;
        let mut len = header.packet_headers_len();
        let has_measurement = echo.is_some() && *measurement != Measurement::default();
        if has_measurement {
            let mut lens =
                (0..=measurement.links.len()).rev().map(|links| len + Measurement::len_with(links));
            len = lens.find(|&len| len <= self.table.mtu).unwrap_or(len);
        }
        let route = (receiving.peer, receiving.entropy, receiving.class);
        let frame = self.table.frame(self.env, &header, route, len, |rest| {
            if !rest.is_empty() {
                measurement.emit(rest);
            }
        });
        self.table.actions.extend(frame.map(Action::Send));
    }
}
