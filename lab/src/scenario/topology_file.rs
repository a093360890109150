//! `topology.kind = "file"`: the links of a file, as the scenario changes them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use xorfabric_proto::Invalid;
use xorfabric_proto::settings::{Link, Topology};

use super::files::{Files, Refusal};
use crate::import::{self, Described, Imported, Scale, Tiers};

const KEY: &str = "topology.path";

pub(crate) struct TopologyFile {
    pub(crate) path: PathBuf,
    /// Each host's number in the file.
    pub(crate) numbers: Vec<u64>,
    pub(super) has_rates: bool,
    pub(super) tiers: Option<Tiers>,
    /// The scenario's own `topology.link` entries.
    pub(super) entries: Vec<Link>,
    /// For each of the file's links that an entry changes, the index of that entry.
    changed_by: BTreeMap<usize, usize>,
}

/// Returns the value that occurs most often.
fn commonest<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().max_by_key(|entry| entry.1).map(|entry| entry.0)
}

impl TopologyFile {
    /// Reads the file that `topology` names, if any, and puts its links into `topology`. A file that describes one
    /// of the generated kinds turns `topology` into that kind.
    pub(super) fn expand(
        topology: &mut Topology,
        scale: Scale,
        files: &mut Files,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>, Refusal> {
        let Some(path) = topology.path.clone().filter(|_| topology.kind == "file") else {
            return Ok(None);
        };
        let described =
            import::topology(&*files.read(KEY, &path)?, topology.delay, scale, warnings)?;
        let Imported { mut links, numbers, tiers, .. } = match described {
            Described::Links(imported) => imported,
            Described::Kind(shape) => {
                let Topology {
                    rate, host_rate, delay, host_delay, global_delay, mtu, loss, ..
                } = *topology;
                let link = std::mem::take(&mut topology.link);
                *topology = Topology {
                    rate,
                    host_rate,
                    delay,
                    host_delay,
                    global_delay,
                    mtu,
                    loss,
                    link,
                    ..*shape
                };
                return Ok(None);
            }
        };
        adopt_usual(topology, &links, warnings);
        let has_rates = links.iter().any(|link| link.rate.is_some());
        let changed_by = apply(&topology.link, &mut links, &path)?;
        let entries = std::mem::replace(&mut topology.link, links);
        Ok(Some(Self {
            path: files.find(KEY, &path),
            numbers,
            has_rates,
            tiers,
            entries,
            changed_by,
        }))
    }

    /// Points an error about one of the expanded links at what the user wrote: the link's entry, or `topology.path`.
    pub(super) fn blame(&self, mut invalid: Invalid) -> Invalid {
        if let Some((place, rest)) =
            invalid.key.strip_prefix("topology.link[").and_then(|rest| rest.split_once(']'))
        {
            let entry = place.parse().ok().and_then(|place: usize| self.changed_by.get(&place));
            invalid.key = entry.map_or(KEY.into(), |entry| format!("topology.link[{entry}]{rest}"));
        }
        invalid
    }
}

/// Changes the `links` of the file at `path` by the scenario's `entries`. Returns the entry for each changed link.
fn apply(
    entries: &[Link],
    links: &mut Vec<Link>,
    path: &str,
) -> Result<BTreeMap<usize, usize>, Invalid> {
    let mut places: BTreeMap<_, _> = links.iter().map(|link| link.ends.clone()).zip(0..).collect();
    let written: BTreeSet<_> = entries.iter().map(|entry| &entry.ends).collect();
    let swapped = |entry: &Link| Vec::from_iter(entry.ends.iter().rev().cloned());
    // Where the scenario describes both directions, each needs an entry among the file's links.
    for entry in entries.iter().filter(|entry| written.contains(&swapped(entry))) {
        if let (None, Some(&other)) = (places.get(&entry.ends), places.get(&swapped(entry))) {
            places.insert(entry.ends.clone(), links.len());
            links.push(Link { ends: entry.ends.clone(), ..links[other].clone() });
        }
    }
    let mut changed_by = BTreeMap::new();
    for (index, entry) in entries.iter().enumerate() {
        let other = Some(swapped(entry)).filter(|ends| !written.contains(ends));
        let own: Vec<usize> = [Some(&entry.ends), other.as_ref()]
            .into_iter()
            .filter_map(|ends| places.get(ends?).copied())
            .collect();
        if own.is_empty() || own.iter().any(|place| changed_by.contains_key(place)) {
            let cause = format!("{:?} is no link of {path}, or is listed twice", entry.ends);
            let remedy =
                "hosts and routers are each numbered from 0, in the order of the file's numbers";
            return Err(Invalid::new(format!("topology.link[{index}].ends"), cause, remedy));
        }
        for place in own {
            let link = &links[place];
            links[place] = Link {
                ends: link.ends.clone(),
                rate: entry.rate.or(link.rate),
                delay: entry.delay.or(link.delay),
                loss: entry.loss.or(link.loss),
                is_scale_up: link.is_scale_up,
                ..entry.clone()
            };
            changed_by.insert(place, index);
        }
    }
    Ok(changed_by)
}

/// Sets the topology's rates and delay to the commonest among a file's `links`, if those have their own. Defaults and
/// loads are derived from these values.
fn adopt_usual(topology: &mut Topology, links: &[Link], warnings: &mut Vec<String>) {
    // A load is a share of the link that leaves the server.
    let links = || links.iter().filter(|link| !link.is_scale_up);
    if links().all(|link| link.delay.is_some()) && topology.host_delay.take().is_some() {
        warnings
            .push("topology.host_delay is ignored, since the file has one for each link".into());
    }
    let rate = |of_hosts| {
        let is_wanted = |link: &&Link| link.ends.iter().any(|end| end.starts_with('h')) == of_hosts;
        commonest(links().filter(is_wanted).filter_map(|link| link.rate))
    };
    let (Some(host_rate), Some(delay)) =
        (rate(true), commonest(links().filter_map(|link| link.delay)))
    else {
        return;
    };
    let (rate, usual) = (rate(false).unwrap_or(host_rate), Topology::default());
    for (key, factor, is_ignored) in [
        ("rate", "rates", ![rate, usual.rate].contains(&topology.rate)),
        ("host_rate", "rates", topology.host_rate.is_some_and(|written| written != host_rate)),
        ("delay", "times", ![delay, usual.delay].contains(&topology.delay)),
    ] {
        warnings.extend(is_ignored.then(|| format!("topology.{key} is ignored, since the file has one for each link; `scale.{factor}` changes those")));
    }
    (topology.rate, topology.host_rate, topology.delay) = (rate, Some(host_rate), delay);
}
