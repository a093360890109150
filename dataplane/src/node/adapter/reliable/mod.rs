//! The reliable transport. As in a RoCE NIC, the adapter makes a flow's packets itself when their turn comes,
//! and goes back to the first that was lost. `docs/flows.md` has the protocol.
//!
//! All frames here have a tagged header, and neither INT nor shims.

mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::reliable::{HEADERS_LEN, Header};
use xorfabric_proto::{HostId, Lane, PortId, Time};

pub(super) use self::receiver::Receiver;
pub(super) use self::sender::Sender;
use crate::counters::DropReason;
use crate::measure::{Distribution, Recorder};
use crate::node::Env;
use crate::pool::{Frame, Receipt};

/// A flow that an adapter is to send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FlowOrder {
    /// Its number, which no other in the fabric has.
    pub id: u32,
    /// The label under which its packets are counted.
    pub label: u16,
    /// Its source and destination.
    pub ends: [HostId; 2],
    /// The UDP port from which both send, and so what decides their paths.
    pub port: u16,
    /// Its class.
    pub class: u8,
    /// Its payload.
    pub bytes: u64,
    /// The IP bytes of a full packet: more than the transport's headers, and at most the hosts' MTU.
    pub packet_len: u16,
    /// When it starts, counted from the start of the traffic.
    #[serde(with = "xorfabric_proto::nanos")]
    pub start: Time,
    /// When its source gives it up.
    #[serde(with = "xorfabric_proto::nanos")]
    pub stop: Time,
}

/// What became of a flow that has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FlowOutcome {
    /// When its source knew that all had come, counted from the start of the traffic.
    pub finished: Option<Time>,
    /// The IP bytes that its destination took in order, within the time that distributions cover.
    pub watched_bytes: u64,
}

/// What became of the packets of one label's flows. One that is sent again counts as another packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FlowPackets {
    /// Those that left their adapter.
    pub sent: u64,
    /// Those among them whose payload had been sent before.
    pub retransmitted: u64,
    /// Those that reached the other adapter intact, in order or not.
    pub delivered: u64,
    /// Arrivals with a wrong byte.
    pub corrupt: u64,
    /// Further arrivals of one that was delivered.
    pub duplicated: u64,
    /// Deliveries after that of a later packet of the same flow.
    pub reordered: u64,
    /// From one adapter to the other.
    pub latency_ns: Distribution,
}

/// One thread's counts for one label.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Account {
    counts: FlowPackets,
    pub(crate) latency: Recorder,
    /// The IP bytes that were taken in order.
    pub(crate) taken_bytes: u64,
}

impl Default for Account {
    fn default() -> Self {
        Self { counts: FlowPackets::default(), latency: Recorder::fine(), taken_bytes: 0 }
    }
}

impl Account {
    #[inline]
    fn of(accounts: &mut Vec<Self>, label: u16) -> &mut Self {
        if accounts.len() <= label.into() {
            accounts.resize_with(usize::from(label) + 1, Self::default);
        }
        &mut accounts[usize::from(label)]
    }

    pub(crate) fn sum<'a>(all: impl Iterator<Item = &'a Self>) -> FlowPackets {
        let Self { mut counts, mut latency, .. } = Self::default();
        for one in all {
            let FlowPackets {
                sent, retransmitted, delivered, corrupt, duplicated, reordered, ..
            } = one.counts;
            (counts.sent, counts.retransmitted) =
                (counts.sent + sent, counts.retransmitted + retransmitted);
            (counts.delivered, counts.corrupt) =
                (counts.delivered + delivered, counts.corrupt + corrupt);
            (counts.duplicated, counts.reordered) =
                (counts.duplicated + duplicated, counts.reordered + reordered);
            latency.merge(&one.latency);
        }
        FlowPackets { latency_ns: latency.distribution(), ..counts }
    }
}

/// Both directions at one adapter.
pub(super) struct Reliable {
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
}

/// Where a packet goes, and how.
#[derive(Clone, Copy)]
struct Way {
    ends: [HostId; 2],
    port: u16,
    class: u8,
    ttl: u8,
    lane: Lane,
}

impl Way {
    /// A frame with so many bytes of `payload`. It has room for an Ethernet header.
    #[inline]
    fn frame(self, env: &mut Env, header: &Header, payload: usize) -> Option<Frame> {
        let Some(frame) = env.pool.alloc(TAGGED_LEN + HEADERS_LEN + payload) else {
            env.counters.drops[DropReason::Pool] += 1;
            return None;
        };
        header.emit(
            self.ends,
            self.port,
            [self.class, self.ttl],
            &mut env.pool.bytes_mut(&frame)[TAGGED_LEN..],
        );
        *env.pool.receipt_mut(&frame) = Receipt {
            is_feedback: header.is_ack(),
            ..Receipt::new(env.now, PortId::default(), self.lane)
        };
        Some(frame)
    }
}

/// The number nearest to `near` whose low bits are `wrapped`.
#[inline]
fn unwrap(wrapped: u32, near: u64) -> Option<u64> {
    near.checked_add_signed((wrapped.wrapping_sub(near as u32) as i32).into())
}
