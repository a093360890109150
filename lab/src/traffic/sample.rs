//! Which of a run's packets are followed through the fabric.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use xorfabric_dataplane::Pick;
use xorfabric_proto::random::mix;
use xorfabric_proto::wire::flow::{self, Header};
use xorfabric_proto::wire::ip::{self, UDP_LEN};
use xorfabric_proto::wire::original::Original;
use xorfabric_proto::{HostId, Rate, address};

use super::flows::FlowList;
use super::tcp;
use crate::scenario::Kind;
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
    of_guests: Option<Arc<GuestSample>>,
}

/// The choice among the packets that guests send. Their number is not known beforehand, so those with the lowest keys
/// are kept, and the highest key that is still followed falls as the run goes on.
struct GuestSample {
    wanted: usize,
    highest_keys: Vec<AtomicU64>,
    /// The stream of each flow over TCP, by its source and its source port.
    flows: FxHashMap<(HostId, u16), usize>,
    /// For each host that runs programs, their stream. It is `None` if there are several, whose packets look alike.
    programs: FxHashMap<HostId, Option<usize>>,
}

impl GuestSample {
    fn new(flow_list: &FlowList, wanted: usize) -> Option<Self> {
        let streams = &flow_list.case.streams;
        let over_tcp = flow_list.flows.iter().filter(|flow| flow_list.congestion(flow).is_some());
        let flows: FxHashMap<_, _> =
            over_tcp.map(|flow| ((flow.adapters[0], flow.port), flow.stream.into())).collect();
        let mut programs = FxHashMap::default();
        for (index, stream) in
            streams.iter().enumerate().filter(|(_, own)| matches!(own.kind, Kind::Command { .. }))
        {
            for host in BTreeSet::from_iter(stream.senders.iter().map(|sender| sender.host)) {
                programs.entry(host).and_modify(|only| *only = None).or_insert(Some(index));
            }
        }
        let highest_keys = streams.iter().map(|_| AtomicU64::new(u64::MAX)).collect();
        (wanted > 0 && flows.len() + programs.len() > 0).then_some(Self {
            wanted,
            highest_keys,
            flows,
            programs,
        })
    }

    fn key(&self, packet: &Original) -> Option<u64> {
        let from = address::node_at(packet.addresses[0])?.host()?;
        let is_listener = |port: u16| tcp::PORTS.contains(&port);
        let stream = match packet.ports().filter(|_| packet.protocol == ip::TCP) {
            Some([port, to]) if is_listener(to) && self.flows.contains_key(&(from, port)) => {
                self.flows[&(from, port)]
            }
            Some([port, _]) if is_listener(port) && !self.flows.is_empty() => return None,
            _ => (*self.programs.get(&from)?)?,
        };
        // A transport header has a checksum of the rest.
        let words =
            packet.payload.as_chunks().0.iter().take(4).map(|word| u64::from_le_bytes(*word));
        let hash = words.fold(mix(0, (from.index() as u64) << 16 | u64::from(packet.id)), mix);
        Some(hash << 16 | stream as u64)
            .filter(|&key| key <= self.highest_keys[stream].load(Relaxed))
    }
}

impl Sample {
    /// Returns the sample of a run. The packets of programs and of TCP are followed only if it `is_simulated`.
    pub(crate) fn new(case: &Case, flow_list: &FlowList, is_simulated: bool) -> Self {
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
            let totals = stream.flows().and_then(|flows| flows.supply.totals());
            let bytes = match (stream.is_packets(), stream.bps) {
                (true, Some(bps)) => {
                    let on =
                        stream.burst.map_or(1.0, |b| b.on.as_secs() / (b.on + b.off).as_secs());
                    sources * bps / 8.0
                        * on
                        * (stream.stop - stream.start.max(scenario.warmup)).as_secs()
                }
                _ if stream.has_workload() && totals.is_some() => {
                    totals.map_or(0.0, |(_, bytes)| bytes)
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
        let of_guests =
            is_simulated.then(|| GuestSample::new(flow_list, wanted as usize)).flatten();
        Self {
            shares: streams.iter().zip(flow_bytes).map(share).collect(),
            of_guests: of_guests.map(Arc::new),
        }
    }

    /// Keeps only as many of the `followed` packets of one stream of guests as are wanted, if there are over `slack`
    /// times as many. What is left in the end does not depend on when this is called.
    pub(crate) fn thin_out<T>(&self, followed: &mut Vec<(u64, T)>, slack: usize) {
        let Some(own) = self.of_guests.as_ref().filter(|own| followed.len() > slack * own.wanted)
        else {
            return;
        };
        followed.sort_by_key(|(key, _)| *key);
        followed.truncate(own.wanted);
        followed
            .last()
            .into_iter()
            .for_each(|(key, _)| own.highest_keys[Self::stream_of(*key)].store(*key, Relaxed));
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
            let is_own =
                |ports: &[u16; 2]| ports[1] == flow::PORT || probe::stream_at(*ports).is_some();
            let Some(ports) =
                packet.ports().filter(|ports| packet.protocol == ip::UDP && is_own(ports))
            else {
                return sample.of_guests.as_ref()?.key(packet);
            };

            if ports[1] == flow::PORT {
                let header = Header::of_original(packet).filter(|header| header.kind.is_data())?;
                let number = header.timestamp << u16::BITS | u64::from(packet.id);
                return sample.key(header.label.into(), header.flow.0.into(), number);
            }
            let payload = packet.payload.get(UDP_LEN..)?;
            let from = address::node_at(packet.addresses[0])?.host()?;
            sample.key_of_probe(probe::stream_at(ports)?, from, probe::sequence_of(payload)?)
        }))
    }
}
