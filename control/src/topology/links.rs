//! The properties of links, and their checks.

use std::collections::BTreeMap;

use xorfabric_proto::faults::LinkId;
use xorfabric_proto::settings::{self, Topology as Settings};
use xorfabric_proto::table::Link;
use xorfabric_proto::wire::{ipv4, ipv6};
use xorfabric_proto::{Invalid, NodeId, Rate, Time};

use super::{Shape, direct, find_node, no_link};

const SLOWEST_LINK: Rate = Rate::bps(1000);
const LONGEST_DELAY: Time = Time::millis(10_000);

/// The most by which the rates of a link's two directions may differ. Beyond that, a pause could run out before the
/// slow direction has carried its refresh.
const MOST_ASYMMETRY: u64 = 100;

/// Returns the properties of each link of `shape`, in the direction from its first end: the topology's defaults,
/// overridden by `[[topology.link]]`.
pub(super) fn link_properties(
    settings: &mut Settings,
    shape: &Shape,
) -> Result<Vec<Link>, Invalid> {
    let mtu = settings.mtu.get() as usize;
    let local = Link { loss: settings.loss, ..Link::new(mtu, settings.rate, settings.delay) };
    let global = Link { delay: settings.global_delay.unwrap_or(settings.delay), ..local };
    let host_rate = *settings.host_rate.get_or_insert(settings.rate);
    let to_host = Link::new(mtu, host_rate, settings.host_delay.unwrap_or(settings.delay));
    check_link("topology.", &local)?;
    check_link("topology.global_", &global)?;
    check_link("topology.host_", &to_host)?;
    let usual = |[a, b]: [NodeId; 2]| match (a.router().zip(b.router()), shape.groups) {
        (None, _) => to_host,
        (Some((a, b)), Some(groups)) if groups.of(a) != groups.of(b) => global,
        _ => local,
    };

    let positions: BTreeMap<_, _> =
        shape.links.iter().map(|&ends| LinkId::from(ends)).zip(0..).collect();
    let mut links: Vec<Link> = shape.links.iter().copied().map(usual).collect();
    // The index of each entry so far and the link that it describes, by its ends in their written order.
    let mut described = BTreeMap::<[NodeId; 2], (usize, Link)>::new();
    for index in 0..settings.link.len() {
        let prefix = format!("topology.link[{index}].");
        let find = |key: &str, name: &str| find_node(key, name, shape.hosts, shape.routers);
        let [a, b] = ends_of(index, &settings.link[index], find)?;
        let key = format!("{prefix}ends");
        let position = |ends| {
            let [a, b] = shape.further.resolve(ends);
            positions.get(&LinkId::from([a, b])).copied().ok_or_else(|| {
                let others = shape.links.iter().filter(|ends| ends.contains(&a)).flatten();
                no_link(&key, [a, b], others.copied().filter(|&end| end != a))
            })
        };
        let at = position(shape.relays.resolve([a, b]))?;
        let relay = shape.relays.0.get(&LinkId::from([a, b]));
        let ends = if relay.is_some() { [a, b] } else { shape.further.resolve([a, b]) };

        if let Some(&(earlier, _)) = described.get(&[ends[1], ends[0]]) {
            settings.link[index] = inherited(&settings.link[index], &settings.link[earlier]);
        }
        let mut link = described_link(&prefix, &mut settings.link[index], usual(ends), ends)?;
        if described.insert(ends, (index, link)).is_some() {
            let cause = format!("the link from {a} to {b} is listed twice");
            let remedy =
                "merge the two entries, or swap the ends of one to describe the other direction";
            return Err(Invalid::new(key, cause, remedy));
        }
        if let Some((earlier, back)) = described.get(&[ends[1], ends[0]]) {
            check_directions(&prefix, &settings.link[index], &settings.link[*earlier])?;
            link = link.with_return(back);
        }
        match relay {
            None if shape.links[at] == ends => links[at] = link,
            None => links[at] = link.reversed(),
            Some(&relay) => {
                let [first, second] = direct::halves(if a < b { link } else { link.reversed() });
                links[at] = first;
                links[position([a.max(b), relay])?] = second;
            }
        }
    }
    Ok(links)
}

/// Returns the entry for the way `back`, with what it leaves out taken from the `first` entry of its link.
fn inherited(back: &settings::Link, first: &settings::Link) -> settings::Link {
    settings::Link {
        rate: back.rate.or(first.rate),
        delay: back.delay.or(first.delay),
        loss: back.loss.or(first.loss),
        mtu: back.mtu.or(first.mtu),
        ecn: back.ecn.or(first.ecn),
        jitter: if back.jitter == Time::ZERO { first.jitter } else { back.jitter },
        loss_control: back.loss_control || first.loss_control,
        ..back.clone()
    }
}

/// Returns the link between these `ends` as `entry` describes it, and fills in the entry's defaults from `usual`.
fn described_link(
    prefix: &str,
    entry: &mut settings::Link,
    usual: Link,
    ends: [NodeId; 2],
) -> Result<Link, Invalid> {
    let link = Link {
        mtu: entry.mtu.map_or(usual.mtu, |own| own.get() as usize),
        rate: *entry.rate.get_or_insert(usual.rate),
        delay: *entry.delay.get_or_insert(usual.delay),
        return_rate: None,
        return_delay: None,
        jitter: entry.jitter,
        loss: *entry.loss.get_or_insert(usual.loss),
        loss_control: entry.loss_control,
    };
    check_link(prefix, &link)?;
    if entry.mtu.is_some() {
        let has_host = ends.iter().any(|end| end.host().is_some());
        check_mtu(format!("{prefix}mtu"), link.mtu, usual.mtu, has_host)?;
    }
    Ok(link)
}

/// Checks that the entries for the two directions of a link differ only in their rate and delay.
fn check_directions(
    prefix: &str,
    own: &settings::Link,
    other: &settings::Link,
) -> Result<(), Invalid> {
    let shared = [
        ("loss", own.loss == other.loss),
        ("jitter", own.jitter == other.jitter),
        ("loss_control", own.loss_control == other.loss_control),
        ("mtu", own.mtu == other.mtu),
        ("ecn", own.ecn == other.ecn),
    ];
    if let Some((key, _)) = shared.into_iter().find(|(_, is_same)| !is_same) {
        let cause =
            format!("the two directions of this link differ in `{key}`, which holds for both");
        let remedy = "give both entries the same; only `rate` and `delay` may differ";
        return Err(Invalid::new(format!("{prefix}{key}"), cause, remedy));
    }
    match own.rate.zip(other.rate).map(|(a, b)| (a.min(b), a.max(b))) {
        Some((slow, fast)) if fast.as_bps() > slow.as_bps().saturating_mul(MOST_ASYMMETRY) => {
            let cause = format!("one direction of this link has {fast}, and the other only {slow}");
            let remedy = format!("keep the rates within {MOST_ASYMMETRY} times each other");
            Err(Invalid::new(format!("{prefix}rate"), cause, remedy))
        }
        _ => Ok(()),
    }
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
    } else if link.delay > LONGEST_DELAY {
        ("delay", format!("{} is too long for a link", link.delay), too_long)
    } else if link.jitter > LONGEST_DELAY {
        ("jitter", format!("{} is too long for a link", link.jitter), too_long)
    } else {
        return Ok(());
    };
    Err(Invalid::new(format!("{prefix}{key}"), cause, remedy))
}
