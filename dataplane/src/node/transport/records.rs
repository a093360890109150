//! What an adapter is told of a flow, and what it reports of flows.

use crate::measure::add_each;
use crate::rates::Rates;
use serde::{Deserialize, Serialize};
use xorfabric_proto::settings::Spray;
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::flow::HEADERS_LEN;
use xorfabric_proto::wire::flow::{FLOW_BITS, MOST_LABELS};
use xorfabric_proto::{FlowId, HostId, Lane, Rate, Time, nanos};

use crate::measure::Recorder;

/// A flow that an adapter is to send. Its times count from the start of the traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowSpec {
    /// The flow's number.
    pub id: FlowId,
    /// The number of the traffic under which the flow's packets are counted.
    pub label: u16,
    /// The number of the flow's transport in the fabric's tables.
    pub transport: u8,
    /// The adapter that sends.
    pub source: HostId,
    /// The adapter that receives.
    pub destination: HostId,
    /// The UDP source port of both ends, which routers hash to choose a path.
    pub entropy: u16,
    /// How the flow's transport is to choose the path of each packet, if it sprays.
    pub spray: Spray,
    /// A number that no flow has. Flows between two adapters that have the same one share their congestion control.
    pub connection: Option<FlowId>,
    /// The class of the flow's packets.
    pub class: u8,
    /// The bytes of payload.
    pub bytes: u64,
    /// The first so many of those bytes have been sent before, by another adapter, and count as retransmitted.
    pub sent_before: u64,
    /// The IP bytes of a full packet: more than the headers, and at most the hosts' MTU.
    pub packet_len: u16,
    /// The highest rate on the wire, if that is below the link's.
    pub rate: Option<Rate>,
    /// An earlier flow of the same adapter and workload that must have sent all its payload before this one starts.
    pub after: Option<FlowId>,
    /// When the flow starts.
    #[serde(with = "nanos")]
    pub start: Time,
    /// When the sender gives the flow up.
    #[serde(with = "nanos")]
    pub stop: Time,
    /// The sender also gives the flow up if no new payload is acknowledged for this long.
    #[serde(with = "nanos")]
    pub patience: Time,
}

impl FlowSpec {
    /// Returns a flow that starts at once under go-back-N, and is never given up.
    pub fn new(
        id: FlowId,
        [source, destination]: [HostId; 2],
        bytes: u64,
        packet_len: u16,
    ) -> Self {
        Self {
            id,
            label: 0,
            transport: 0,
            source,
            destination,
            entropy: 0,
            spray: Spray::default(),
            connection: None,
            class: 0,
            bytes,
            sent_before: 0,
            packet_len,
            rate: None,
            after: None,
            start: Time::ZERO,
            stop: Time::NEVER,
            patience: Time::NEVER,
        }
    }

    /// Returns whether a fabric with these `common` tables can send the flow.
    pub fn fits(&self, common: &Common) -> bool {
        (HEADERS_LEN + 1..=common.host_mtu).contains(&self.packet_len.into())
            && self.source.index().max(self.destination.index()) < common.host_count
            && usize::from(self.transport) <= common.transports.len()
            && usize::from(self.class) < Lane::COUNT
            && self.id.0 >> FLOW_BITS == 0
            && usize::from(self.label) < MOST_LABELS
            && self.rate.is_none_or(|rate| rate.as_bps() > 0)
    }
}

/// What adapters tell the code that starts flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FlowNews {
    /// Something has happened to a flow.
    Event(FlowEvent),
    /// An adapter has stopped a flow, as it was asked to, so that another can send the rest.
    Recalled {
        /// The flow.
        flow: FlowId,
        /// The bytes of its payload that had been sent.
        sent: u64,
        /// The bytes of its payload that had been acknowledged.
        acknowledged: u64,
    },
    /// An adapter has found that its link has failed, or works again.
    Link {
        /// The adapter.
        adapter: HostId,
        /// Whether its link works.
        is_up: bool,
    },
}

/// What an adapter tells a workload about one of its flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowEvent {
    /// The flow.
    pub flow: FlowId,
    /// What has happened.
    pub kind: FlowEventKind,
    /// When it happened, counted from the start of the traffic.
    #[serde(with = "nanos")]
    pub at: Time,
}

/// What can happen to a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FlowEventKind {
    /// The receiver has all of the payload.
    Received,
    /// The sender knows that, which ends the FCT.
    Completed,
    /// The sender has given the flow up.
    Abandoned,
    /// A packet has reached the receiver with a wrong byte.
    Corrupted,
}

/// What became of a flow that has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowOutcome {
    /// When the sender knew that all had arrived, counted from the start of the traffic.
    pub finished: Option<Time>,
    /// The IP bytes that the receiver accepted within the measured window.
    pub watched_bytes: u64,
}

/// The counts of the data packets of one traffic's flows. A retransmission counts as another packet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowCounts {
    /// The packets that left their adapter.
    pub sent: u64,
    /// The sent packets whose payload had been sent before.
    pub retransmitted: u64,
    /// The packets that reached the other adapter intact, in order or not.
    pub delivered: u64,
    /// The packets that arrived with a wrong byte.
    pub corrupt: u64,
    /// Further arrivals of a packet that was delivered.
    pub duplicated: u64,
    /// The packets that were delivered after a later packet of the same flow.
    pub reordered: u64,
    /// The IP bytes that receivers have accepted before each sample of the time series, and after the one before.
    pub accepted_bytes: Vec<u64>,
    /// What the flows of the run's watchlist have delivered.
    pub rates: Rates,
    /// The latency of the delivered packets from one adapter to the other, in nanoseconds.
    pub latency: Recorder,
}

impl Default for FlowCounts {
    fn default() -> Self {
        Self {
            sent: 0,
            retransmitted: 0,
            delivered: 0,
            corrupt: 0,
            duplicated: 0,
            reordered: 0,
            accepted_bytes: Vec::new(),
            rates: Rates::default(),
            latency: Recorder::fine(),
        }
    }
}

impl FlowCounts {
    /// Returns the counts of `label` in `all`, which grows to have them.
    #[inline]
    pub(crate) fn of(all: &mut Vec<Self>, label: usize) -> &mut Self {
        if all.len() <= label {
            all.resize_with(label + 1, Self::default);
        }
        &mut all[label]
    }

    /// Adds the counts of another shard, which may claim any numbers.
    pub(crate) fn merge(&mut self, other: &Self) {
        macro_rules! add {
            ($($field:ident),*) => {
                let Self { latency, accepted_bytes, rates, $($field),* } = other;
                self.rates.merge(rates);
                add_each(&mut self.accepted_bytes, accepted_bytes);
                self.latency.merge(latency);
                $(self.$field = self.$field.saturating_add(*$field);)*
            };
        }
        add!(sent, retransmitted, delivered, corrupt, duplicated, reordered);
    }
}
