//! The usual links of a topology, by which the defaults that concern the whole fabric are scaled.
//!
//! A default follows the link or the path that it governs. Where it also needs a scale for the fabric, it takes that
//! scale from here, so that changing one link or adding a fault changes nothing elsewhere.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use xorfabric_proto::congestion::Path;
use xorfabric_proto::mechanism::{Chosen, Keys};
use xorfabric_proto::settings::{MechanismKeys, Topology as Settings};
use xorfabric_proto::table::{Link, PortTable, Tables};
use xorfabric_proto::wire::ethernet::{self, MIN_FRAME, TAGGED_LEN};
use xorfabric_proto::{Bytes, Invalid, NodeId, Rate, Time};

/// The longest path of the topology without faults, as if it had only usual links.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usual {
    pub(crate) host_link: Link,
    pub(crate) router_link: Link,
    /// The delay that a Dragonfly's global links add to the longest path, beyond that of other links.
    pub(crate) global_delay: Time,
    /// The number of routers on the longest path, and at least 1.
    pub(crate) routers: usize,
    /// The length in bytes of a frame that carries a host's longest packet.
    pub(crate) frame: usize,
}

impl Usual {
    /// Finds the usual links. In a generated topology they have the defaults in `settings`. In a topology that is
    /// listed link by link they are the most common links.
    pub(crate) fn new(settings: &Settings, tables: &Tables, routers: usize) -> Self {
        let mtu = settings.mtu.get() as usize;
        let delay = settings.delay;
        let mut router_link = Link::new(mtu, settings.rate, delay);
        let mut host_link = Link::new(
            mtu,
            settings.host_rate.unwrap_or(settings.rate),
            settings.host_delay.unwrap_or(delay),
        );
        if matches!(&settings.kind[..], "custom" | "file") {
            let ports = tables.routers.iter().flat_map(|router| &router.ports);
            // A GPU's link to its NVSwitch is no link of the network.
            let entries = settings.link.iter().filter(|entry| entry.is_scale_up);
            let ends = entries.flat_map(|entry| &entry.ends);
            let scale_up: BTreeSet<NodeId> = ends.filter_map(|end| end.parse().ok()).collect();
            let adapters = tables.adapters.iter().filter(|port| !scale_up.contains(&port.peer));
            host_link = commonest(adapters, mtu).unwrap_or(host_link);
            router_link = commonest(ports.filter(|port| port.peer.router().is_some()), mtu)
                .unwrap_or(host_link);
        }
        // A shortest path of a Dragonfly has up to four routers and one global link, and a detour has two.
        let global_links = if routers > 4 { 2 } else { 1 };
        let global = settings.global_delay.filter(|_| settings.kind == "dragonfly");
        let global_delay = global.map_or(Time::ZERO, |own| (own.max(delay) - delay) * global_links);
        Self {
            host_link,
            router_link,
            global_delay,
            routers: routers.max(1),
            frame: mtu + TAGGED_LEN,
        }
    }

    /// Returns the sum of `cost` over the links of the longest path.
    pub(crate) fn sum(&self, cost: impl Fn(&Link) -> Time) -> Time {
        let longer = Link { delay: self.router_link.delay + self.global_delay, ..self.router_link };
        let global = cost(&longer) - cost(&self.router_link);
        cost(&self.host_link) * 2 + cost(&self.router_link) * (self.routers as u64 - 1) + global
    }

    /// Returns what `link` adds to a base RTT: a full frame in its slower direction, and the shortest frame back.
    pub(crate) fn base_rtt_of(&self, link: &Link) -> Time {
        let link = link.slower().paced();
        link.frame_time(self.frame) + link.reversed().frame_time(MIN_FRAME) + link.two_way_delay()
    }

    /// Returns the base RTT of the longest path.
    pub(crate) fn base_rtt(&self) -> Time {
        self.sum(|link| self.base_rtt_of(link)).max(Time::nanos(1))
    }

    /// Returns the bytes that `link` carries in the base RTT of the longest path, or in its own if that is longer.
    pub(crate) fn bdp_of(&self, link: &Link) -> Bytes {
        link.nominal_rate().bytes_in(self.base_rtt().max(link.two_way_delay()))
    }

    /// Returns the longest path as rate control sees it.
    pub(crate) fn path(&self) -> Path {
        let frame = Bytes::new(ethernet::wire_len(self.frame));
        Path::new(self.host_link.nominal_rate(), self.base_rtt(), frame, self.time_unit())
    }

    /// Returns the link by which the defaults of hardware are scaled: a host's, unless that has no rate.
    pub(crate) fn scale_link(&self) -> Link {
        if self.host_link.rate == Rate::UNLIMITED { self.router_link } else { self.host_link }
            .paced()
    }

    /// Returns the bytes that the [`Self::scale_link`] carries in one [`Self::time_unit`].
    pub(crate) fn unit_bytes(&self) -> Bytes {
        const FASTEST_MODELLED: Rate = Rate::bps(100_000_000_000);
        let link = self.scale_link();
        let in_flight =
            link.rate.bytes_in(link.delay).min(FASTEST_MODELLED.bytes_in(Time::micros(1)));
        let frame = Bytes::new(ethernet::wire_len(self.frame));
        link.rate.bytes_in(Time::micros(1)).max(in_flight).max(frame * 4 / 5)
    }

    /// Returns what one microsecond of a datacenter fabric is in this one.
    ///
    /// Buffers, ECN thresholds and the timers of congestion control have defaults that were chosen for links of 1 µs.
    /// A fabric with slower and longer links counts as a slow-motion model of one with the same bytes in flight, up to
    /// 100 Gbit/s. No unit is shorter than 0.8 frame times, as at 10 Gbit/s.
    pub(crate) fn time_unit(&self) -> Time {
        self.scale_link().rate.time_for(self.unit_bytes().get()).max(Time::micros(1))
    }

    /// Returns the bytes that `link` carries in so many [time units](Self::time_unit).
    pub(crate) fn bytes_in_micros(&self, link: &Link, count: u64) -> Bytes {
        let speedup = link.nominal_rate().as_bps() as f64 / self.scale_link().rate.as_bps() as f64;
        Bytes::new(((self.unit_bytes() * count).get() as f64 * speedup).round() as u64)
    }
}

/// Returns a link with the rate and the delay that most of these ports have. A tie goes to the better link, since the
/// worse one is more likely to be a degraded copy of it.
fn commonest<'a>(ports: impl Iterator<Item = &'a PortTable>, mtu: usize) -> Option<Link> {
    let mut counts = BTreeMap::new();
    for port in ports {
        *counts.entry((port.link.rate, Reverse(port.link.delay))).or_insert(0) += 1;
    }
    let ((rate, Reverse(delay)), _) = counts.into_iter().max_by_key(|&(_, count)| count)?;
    Some(Link::new(mtu, rate, delay))
}

/// Lets `build` make the mechanism called `name` for each of its `places`, and returns the mechanism as the tables
/// carry it. Its keys in `section` get their defaults filled in if those are the same for all places.
pub(crate) fn resolve_keys<P>(
    section: &mut MechanismKeys,
    name: &str,
    places: impl IntoIterator<Item = P>,
    build: impl Fn(&mut Keys, P) -> Result<(), Invalid>,
) -> Result<Chosen, Invalid> {
    let written = section.get(name).cloned().unwrap_or_default();
    let resolve = |place| {
        let mut keys = written.clone();
        build(&mut keys, place).map(|()| keys)
    };
    let all = places.into_iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
    let keys = if_uniform(all).unwrap_or(written);
    if !keys.is_empty() {
        section.insert(name.into(), keys.clone());
    }
    Ok(Chosen { name: name.into(), keys })
}

/// Returns the value that all of `values` have, or `None` if they differ.
///
/// Resolved settings show a default only if it is the same everywhere. They then plan the same fabric again.
pub(crate) fn if_uniform<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = values.into_iter();
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)
}
