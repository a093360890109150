//! The properties of links, and their checks.

use std::collections::BTreeMap;

use xorfabric_proto::faults::LinkId;
use xorfabric_proto::settings::{self, Topology as Settings};
use xorfabric_proto::table::Link;
use xorfabric_proto::wire::{ipv4, ipv6};
use xorfabric_proto::{Invalid, NodeId, Rate, Time};

use super::{Shape, find_node, no_link};

const SLOWEST_LINK: Rate = Rate::bps(1000);
const LONGEST_DELAY: Time = Time::millis(10_000);

/// Returns the properties of each link of `shape`: the topology's defaults, overridden by `[[topology.link]]`.
pub(super) fn link_properties(
    settings: &mut Settings,
    shape: &Shape,
) -> Result<Vec<Link>, Invalid> {
    let mtu = settings.mtu.get() as usize;
    let between_routers =
        Link { loss: settings.loss, ..Link::new(mtu, settings.rate, settings.delay) };
    let host_rate = *settings.host_rate.get_or_insert(settings.rate);
    let to_host = Link::new(mtu, host_rate, settings.delay);
    check_link("topology.", &between_routers)?;
    check_link("topology.host_", &to_host)?;

    let positions: BTreeMap<_, _> =
        shape.links.iter().map(|&ends| LinkId::from(ends)).zip(0..).collect();
    let has_host = |ends: &[NodeId; 2]| ends.iter().any(|end| end.host().is_some());
    let mut links: Vec<Link> = shape
        .links
        .iter()
        .map(|ends| if has_host(ends) { to_host } else { between_routers })
        .collect();
    let mut changed = vec![false; links.len()];

    for (index, entry) in settings.link.iter_mut().enumerate() {
        let prefix = format!("topology.link[{index}].");
        let [a, b] =
            ends_of(index, entry, |key, name| find_node(key, name, shape.hosts, shape.routers))?;
        let (key, [a, b]) = (format!("{prefix}ends"), shape.further.resolve([a, b]));
        let Some(&at) = positions.get(&LinkId::from([a, b])) else {
            let others = shape.links.iter().filter(|ends| ends.contains(&a)).flatten();
            return Err(no_link(&key, [a, b], others.copied().filter(|&end| end != a)));
        };
        if std::mem::replace(&mut changed[at], true) {
            let cause = format!("the link between {a} and {b} is listed twice");
            return Err(Invalid::new(
                key,
                cause,
                "merge the two entries; each holds for both directions",
            ));
        }
        let link = &mut links[at];
        link.rate = *entry.rate.get_or_insert(link.rate);
        link.delay = *entry.delay.get_or_insert(link.delay);
        link.loss = *entry.loss.get_or_insert(link.loss);
        link.return_delay = entry.return_delay;
        link.jitter = entry.jitter;
        link.loss_control = entry.loss_control;
        check_link(&prefix, link)?;
        if let Some(own) = entry.mtu {
            link.mtu = own.get() as usize;
            check_mtu(format!("{prefix}mtu"), link.mtu, mtu, has_host(&[a, b]))?;
        }
    }
    Ok(links)
}

fn check_mtu(key: String, mtu: usize, of_hosts: usize, has_host: bool) -> Result<(), Invalid> {
    // Hosts that have IPv6 rely on its smallest MTU.
    let smallest = if of_hosts >= ipv6::MIN_MTU { ipv6::MIN_MTU } else { ipv4::MIN_MTU };
    if has_host {
        Err(Invalid::new(key, "a host's link has the hosts' MTU", "set `topology.mtu`"))
    } else if !(smallest..=of_hosts).contains(&mtu) {
        let remedy = format!("give {smallest} up to `topology.mtu`, {of_hosts}");
        Err(Invalid::new(key, format!("{mtu} is not a usable MTU"), remedy))
    } else {
        Ok(())
    }
}

/// Returns the two nodes of the `[[topology.link]]` at `index`. `find` turns each key and name into a node.
pub(super) fn ends_of(
    index: usize,
    entry: &settings::Link,
    find: impl Fn(&str, &str) -> Result<NodeId, Invalid>,
) -> Result<[NodeId; 2], Invalid> {
    let key = format!("topology.link[{index}].ends");
    match &entry.ends[..] {
        [a, b] if a != b => Ok([find(&format!("{key}[0]"), a)?, find(&format!("{key}[1]"), b)?]),
        _ => Err(Invalid::new(
            key,
            "a link joins two different nodes",
            r#"write `ends = ["r0", "r1"]`"#,
        )),
    }
}

pub(crate) fn check_link(prefix: &str, link: &Link) -> Result<(), Invalid> {
    let too_long = format!("keep it within {LONGEST_DELAY}");
    let (key, cause, remedy) = if !(0.0..=1.0).contains(&link.loss) {
        ("loss", format!("{} is not a share", link.loss), "give 0 to 1: 0.01 is 1%".into())
    } else if link.rate < SLOWEST_LINK {
        let remedy = format!("rates are bits per second; give at least {SLOWEST_LINK}");
        ("rate", format!("{} is too slow for a link", link.rate), remedy)
    } else if let delay = link.delay.max(link.reversed().delay)
        && delay > LONGEST_DELAY
    {
        ("delay", format!("{delay} is too long for a link"), too_long)
    } else if link.jitter > LONGEST_DELAY {
        ("jitter", format!("{} is too long for a link", link.jitter), too_long)
    } else {
        return Ok(());
    };
    Err(Invalid::new(format!("{prefix}{key}"), cause, remedy))
}
