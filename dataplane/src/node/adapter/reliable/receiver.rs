//! The destination's part: takes packets in order, counts all that come, and acknowledges.

use rustc_hash::FxHashMap;
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::reliable::{HEADERS_LEN, Header, Kind};
use xorfabric_proto::{HostId, LanePlan, address};

use super::{Account, Env, Frame, Way};

/// It is kept after the flow's end, in case the last acknowledgement is lost.
#[derive(Default)]
struct Flow {
    expected: u32,
    /// The pass in which a gap was last reported.
    refused: Option<u8>,
    /// The highest serial number so far, and a bit for it and each before it that has come.
    highest: u32,
    seen: u128,
    watched_bytes: u64,
}

pub(in crate::node::adapter) struct Receiver {
    host: HostId,
    lanes: LanePlan,
    ttl: u8,
    flows: FxHashMap<u32, Flow>,
}

impl Receiver {
    pub(in crate::node::adapter) fn new(common: &Common, host: HostId) -> Self {
        Self {
            host,
            lanes: common.lanes.clone(),
            ttl: common.host_ttl,
            flows: FxHashMap::default(),
        }
    }

    /// Each flow that it has heard of, with its [watched bytes](super::FlowOutcome::watched_bytes).
    pub(in crate::node::adapter) fn watched(&self) -> impl Iterator<Item = (u32, u64)> {
        self.flows.iter().map(|(&id, flow)| (id, flow.watched_bytes))
    }

    /// Reads a frame of data or a probe that has this `header`, and returns its ACK or NAK if one is due.
    pub(in crate::node::adapter) fn receive(
        &mut self,
        env: &mut Env,
        mut header: Header,
        frame: &Frame,
    ) -> Option<Frame> {
        let bytes = &env.pool.bytes(frame)[TAGGED_LEN..];
        let packet = Packet::parse(bytes)?;
        let class = packet.class();
        let way = Way {
            ends: [self.host, address::node_at(packet.source())?.host()?],
            port: packet.ports()?.0,
            class,
            ttl: self.ttl,
            lane: self.lanes.entry(class),
        };
        if header.kind == Kind::Probe {
            let expected = self.flows.get(&header.flow).map_or(0, |flow| flow.expected);
            let has_gap = header.sequence.wrapping_sub(expected) as i32 > 0;
            header.kind = if has_gap { Kind::Nak } else { Kind::Ack };
            header.sequence = expected;
            return way.frame(env, &header, 0);
        }
        let account = Account::of(&mut env.accounts, header.label);
        if !header.is_intact(bytes.get(HEADERS_LEN..packet.total_len())?) {
            account.counts.corrupt += 1;
            return None;
        }
        let flow = self.flows.entry(header.flow).or_default();
        let age = flow.highest.wrapping_sub(header.serial) as i32;
        if age < 0 {
            (flow.highest, flow.seen) =
                (header.serial, flow.seen.unbounded_shl(age.unsigned_abs()));
        }
        let bit = 1u128.unbounded_shl(age.max(0) as u32);
        if flow.seen & bit != 0 {
            account.counts.duplicated += 1;
            return None;
        }
        flow.seen |= bit;
        account.counts.delivered += 1;
        account.counts.reordered += u64::from(age > 0);
        if header.sent >= env.window.start {
            account.latency.record((env.now - header.sent).as_nanos());
        }

        let (gap, asks) =
            (header.sequence.wrapping_sub(flow.expected) as i32, header.kind == Kind::Asking);
        if gap == 0 {
            (flow.expected, flow.refused) = (flow.expected.wrapping_add(1), None);
            account.taken_bytes += packet.total_len() as u64;
            flow.watched_bytes +=
                packet.total_len() as u64 * u64::from(env.window.contains(&env.now));
        }
        // A gap is reported once in each pass, and again whenever the source asks, since that report may be lost.
        let is_news = gap > 0 && flow.refused.replace(header.pass) != Some(header.pass);
        if !asks && !is_news {
            return None;
        }
        (header.kind, header.sequence) =
            (if gap > 0 { Kind::Nak } else { Kind::Ack }, flow.expected);
        way.frame(env, &header, 0)
    }
}
