//! Which of a run's packets are followed through the fabric.

use std::sync::Arc;

use xorfabric_dataplane::Pick;
use xorfabric_proto::random::mix;
use xorfabric_proto::wire::flow::{self, Header};
use xorfabric_proto::wire::ip::{self, UDP_LEN};
use xorfabric_proto::wire::original::Original;
use xorfabric_proto::{HostId, Rate, address};

use super::flows::FlowList;
use crate::{Case, probe};

/// All traffics together follow at most this multiple of `report.followed` packets, unless
/// `LEAST_FOLLOWED` for each is more.
const FULL_SHARES: u64 = 5;
const LEAST_FOLLOWED: u64 = 100;

/// The choice of the packets to follow. It uses a hash of each packet's number, so it is independent of
/// the packet's fate.
#[derive(Clone, Default)]
pub(crate) struct Sample {
    /// For each stream, the share of packets that is followed, in units of 2⁻³².
    shares: Arc<[u64]>,
}

impl Sample {
    pub(crate) fn new(case: &Case, flow_list: &FlowList) -> Self {
        let (scenario, streams) = (&case.scenario, &case.streams);
        let asked = scenario.report.followed;
        let wanted = (asked.saturating_mul(FULL_SHARES) / streams.len().max(1) as u64)
            .max(LEAST_FOLLOWED)
            .min(asked);
        let mut flow_bytes = vec![0.0; streams.len()];
        flow_list
            .flows
            .iter()
            .for_each(|flow| flow_bytes[usize::from(flow.stream)] += flow.bytes as f64);
        let fastest = case
            .plan
            .tables
            .adapters
            .iter()
            .map(|port| port.link.rate)
            .max()
            .unwrap_or(Rate::UNLIMITED);

        let share = |(stream, flow_bytes): (&crate::scenario::Stream, f64)| {
            let (sources, end) =
                (stream.source_count() as f64, scenario.duration + scenario.drain_timeout);
            let bytes = match (stream.is_packets(), stream.bps) {
                (true, Some(bps)) => {
                    let on =
                        stream.burst.map_or(1.0, |b| b.on.as_secs() / (b.on + b.off).as_secs());
                    sources * bps / 8.0
                        * on
                        * (stream.stop - stream.start.max(scenario.warmup)).as_secs()
                }
                // A workload's flows are not known yet, so its sources are taken to send at full rate.
                _ if stream.has_workload() => {
                    sources * fastest.as_bps() as f64 / 8.0 * (stream.stop - stream.start).as_secs()
                }
                _ => flow_bytes.min(sources * fastest.as_bps() as f64 / 8.0 * end.as_secs()),
            };
            let packets = (bytes / stream.size as f64).max(1.0);
            ((wanted as f64 / packets).min(1.0) * 2f64.powi(32)) as u64
        };
        Self { shares: streams.iter().zip(flow_bytes).map(share).collect() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shares.iter().all(|&share| share == 0)
    }

    /// Returns the key of a stream's packet with this `number` from this `sender`, if the packet is followed.
    #[inline]
    fn key(&self, stream: usize, sender: u64, number: u64) -> Option<u64> {
        let hash = mix(mix(0, sender << 16 | stream as u64), number);
        (hash >> 32 < *self.shares.get(stream)?).then_some(hash << 16 | stream as u64)
    }

    #[inline]
    pub(super) fn key_of_probe(&self, stream: usize, from: HostId, sequence: u64) -> Option<u64> {
        self.key(stream, from.index() as u64, sequence)
    }

    pub(crate) fn stream_of(key: u64) -> usize {
        (key as u16).into()
    }

    pub(crate) fn pick(&self) -> Pick {
        let sample = self.clone();
        Pick::By(Arc::new(move |packet: &Original| {
            let ports = packet.ports().filter(|_| packet.protocol == ip::UDP)?;
            let payload = packet.payload.get(UDP_LEN..)?;
            if ports[1] == flow::PORT {
                let (header, _) = Header::parse_udp_payload(payload)
                    .filter(|(header, _)| header.kind.is_data())?;
                let number = header.timestamp << u16::BITS | u64::from(packet.id);
                return sample.key(header.label.into(), header.flow.0.into(), number);
            }
            let from = address::node_at(packet.addresses[0])?.host()?;
            sample.key_of_probe(probe::stream_at(ports)?, from, probe::sequence_of(payload)?)
        }))
    }
}
