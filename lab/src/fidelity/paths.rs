//! The delays of the paths that a fabric's packets take. They set how late a faithful engine may be.

use rustc_hash::FxHashMap;
use xorfabric_control::Plan;
use xorfabric_proto::table::{Link, Tables};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::{NodeId, Time};

/// The settings of each direction of each link, by its sender and receiver.
pub(crate) type LinkSettings = FxHashMap<[NodeId; 2], Link>;

/// Returns the settings of all links in `tables`.
pub(crate) fn link_settings(tables: &Tables) -> LinkSettings {
    let ports = tables.nodes().flat_map(|(node, ports)| ports.iter().map(move |port| (node, port)));
    ports.map(|(node, port)| ([node, port.peer], port.link)).collect()
}

/// Returns the time for which a frame of the full MTU occupies `link`.
pub(super) fn full_frame_time(link: &Link) -> Time {
    link.frame_time(link.mtu + TAGGED_LEN)
}

/// The path of the average packet from one host to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MeanPath {
    /// The number of links on the path, including those of both hosts.
    pub(super) links: f64,
    /// The serialisation time of a full frame, summed over the path's links.
    pub(super) sending: Time,
    /// The sum of the links' propagation delays.
    pub(super) propagation: Time,
}

impl MeanPath {
    /// Returns the mean over the packets that links have `carried`, or `None` if no host has sent a packet.
    pub(crate) fn in_use(
        settings: &LinkSettings,
        carried: impl Iterator<Item = ([NodeId; 2], u64)> + Clone,
    ) -> Option<Self> {
        let from_hosts = carried.clone().filter(|([from, _], _)| from.host().is_some());
        let sent: u64 = from_hosts.map(|(_, packets)| packets).sum();
        let weighted = carried.filter_map(|(ends, packets)| {
            Some((settings.get(&ends)?, packets as f64 / sent as f64))
        });
        (sent > 0).then(|| Self::sum(weighted))
    }

    /// Returns a path of average links that is as long as the fabric's longest, for when no traffic is known.
    pub(crate) fn typical(plan: &Plan) -> Self {
        let ports = || plan.tables.nodes().flat_map(|(_, ports)| ports);
        let weight = (plan.proof.longest_path + 1).max(2) as f64 / ports().count() as f64;
        Self::sum(ports().map(|port| (&port.link, weight)))
    }

    /// Adds up links, each weighted by how often the average packet crosses it.
    fn sum<'a>(weighted: impl Iterator<Item = (&'a Link, f64)>) -> Self {
        let mut links = 0.0;
        let mut sending = 0.0;
        let mut propagation = 0.0;
        for (link, weight) in weighted {
            links += weight;
            sending += weight * full_frame_time(link).as_nanos() as f64;
            propagation += weight * link.delay.as_nanos() as f64;
        }
        Self {
            links: f64::max(links, 1.0),
            sending: Time::nanos(sending.round() as u64),
            propagation: Time::nanos(propagation.round() as u64),
        }
    }

    /// Returns the RTT of a full frame on an idle fabric. It is the default tolerance.
    pub(super) fn base_rtt(&self) -> Time {
        (self.sending + self.propagation) * 2
    }

    /// Returns the share of a `time` on the whole path that falls to one link.
    pub(super) fn per_link(&self, time: Time) -> Time {
        Time::nanos((time.as_nanos() as f64 / self.links) as u64)
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::{HostId, Rate, RouterId};

    use super::*;

    #[test]
    fn only_the_links_that_carry_packets_count() {
        let [h0, h1] = [0, 1].map(|index| NodeId::from(HostId::new(index)));
        let [r0, r1] = [0, 1].map(|index| NodeId::from(RouterId::new(index)));
        let link = |delay| Link {
            rate: Rate::bps(100_000_000),
            delay: Time::micros(delay),
            ..Default::default()
        };
        let settings = LinkSettings::from_iter([
            ([h0, r0], link(10)),
            ([r0, h1], link(30)),
            ([r0, r1], link(50_000)),
        ]);
        let path = |far| {
            MeanPath::in_use(
                &settings,
                [([h0, r0], 10), ([r0, h1], 10), ([r0, r1], far)].into_iter(),
            )
        };
        // A tagged frame of 1500 IP bytes takes 123.36 us at 100 Mbit/s.
        assert_eq!(path(0).unwrap().base_rtt(), Time::nanos(2 * (2 * 123_360 + 40_000)));
        assert_eq!(path(5).unwrap().propagation, Time::micros(25_040));
        assert!(MeanPath::in_use(&settings, [([r0, r1], 3)].into_iter()).is_none());
    }
}
