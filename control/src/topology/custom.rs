//! A topology that is listed link by link.

use std::collections::BTreeSet;

use xorfabric_proto::faults::LinkId;
use xorfabric_proto::{HostId, Invalid, NodeId, RouterId, did_you_mean};

use super::{MAX_HOSTS, MAX_ROUTERS, Settings, Shape, ends_of, within_limit};

pub(super) fn shape(settings: &mut Settings) -> Result<Shape, Invalid> {
    listed(settings, "link")
}

/// Builds the shape of a topology whose links have been read from a file.
pub(super) fn imported(settings: &mut Settings) -> Result<Shape, Invalid> {
    match settings.path {
        Some(_) => listed(settings, "path"),
        None => Err(Invalid::new(
            "topology.path",
            "this kind of topology needs it",
            "set `path` to the file",
        )),
    }
}

/// Builds the shape of `settings.link`. A shape that is too large is blamed on `key`.
fn listed(settings: &Settings, key: &str) -> Result<Shape, Invalid> {
    let read = |(index, entry)| ends_of(index, entry, read_name);
    let mut all = settings.link.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
    // A second entry with the same ends describes the other direction.
    let mut seen = BTreeSet::new();
    all.retain(|&ends| seen.insert(LinkId::from(ends)));
    let is_direct = |ends: &[NodeId; 2]| ends.iter().all(|end| end.host().is_some());
    let numbers = |of_hosts: bool| {
        let ends = all.iter().flatten().filter(|end| end.host().is_some() == of_hosts);
        ends.map(|end| end.position(0)).collect::<BTreeSet<_>>()
    };
    let mut shape = Shape { hosts: count_without_gaps('h', &numbers(true))?, ..Shape::default() };
    if !all.iter().all(is_direct) {
        shape.routers = count_without_gaps('r', &numbers(false))?;
    }
    let relays = all.iter().filter(|ends| is_direct(ends)).count();
    within_limit(key, shape.routers + relays, MAX_ROUTERS, "routers and links between hosts")?;
    for ends in all {
        if is_direct(&ends) {
            let relay = RouterId::new(shape.routers).into();
            shape.routers += 1;
            shape.relays.0.insert(ends.into(), relay);
            shape.links.extend(ends.map(|host| [host, relay]));
        } else {
            shape.links.push(ends);
        }
    }

    // Each link of a host after its first gets an adapter of its own.
    let mut linked = BTreeSet::new();
    let has_known_host = |&index: &usize| {
        shape.links[index].iter().filter_map(|end| end.host()).any(|host| !linked.insert(host))
    };
    let further: Vec<_> = (0..shape.links.len()).filter(has_known_host).collect();
    within_limit(key, shape.hosts + further.len(), MAX_HOSTS, "hosts")?;
    for index in further {
        let ([a, b], adapter) = (shape.links[index], HostId::new(shape.hosts));
        // Routers sort before hosts.
        shape.further.0.insert((a.max(b), a.min(b)), adapter);
        (shape.links[index], shape.hosts) = (shape.further.resolve([a, b]), shape.hosts + 1);
    }
    Ok(shape)
}

fn read_name(key: &str, name: &str) -> Result<NodeId, Invalid> {
    name.parse().map_err(|cause| {
        let digits = name.trim_start_matches(|c: char| !c.is_ascii_digit());
        let number = digits.parse::<u16>().ok();
        let guess =
            did_you_mean(name, number.iter().flat_map(|n| [format!("h{n}"), format!("r{n}")]));
        Invalid::new(key, cause, format!("{guess}hosts are h0, h1, … and routers r0, r1, …"))
    })
}

fn count_without_gaps(letter: char, numbers: &BTreeSet<usize>) -> Result<usize, Invalid> {
    match (0..numbers.len().max(1)).find(|number| !numbers.contains(number)) {
        None => Ok(numbers.len()),
        Some(gap) => Err(Invalid::new(
            "topology.link",
            format!("no link mentions {letter}{gap}"),
            r#"list the links, as in `ends = ["h0", "r0"]`, and number nodes from 0 without gaps"#,
        )),
    }
}
