//! A topology that is listed link by link.

use std::collections::BTreeSet;

use xorfabric_proto::{HostId, Invalid, NodeId, did_you_mean};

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
    let mut further = Vec::new();
    let mut shape = Shape::default();
    let (mut hosts, mut routers) = (BTreeSet::new(), BTreeSet::new());
    for (index, entry) in settings.link.iter().enumerate() {
        let ends = ends_of(index, entry, read_name)?;
        if ends.iter().all(|end| end.host().is_some()) {
            let cause = format!("{} and {} are both hosts", ends[0], ends[1]);
            let remedy = "join each host to a router";
            return Err(Invalid::new(format!("topology.link[{index}].ends"), cause, remedy));
        }
        for end in ends {
            if end.router().is_some() {
                routers.insert(end.position(0));
            } else if !hosts.insert(end.position(0)) {
                further.push(index);
            }
        }
        shape.links.push(ends);
    }
    shape.hosts = count_without_gaps('h', &hosts)?;
    shape.routers = count_without_gaps('r', &routers)?;
    within_limit(key, shape.hosts + further.len(), MAX_HOSTS, "hosts")?;
    within_limit(key, shape.routers, MAX_ROUTERS, "routers")?;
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
