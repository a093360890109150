//! `topology.kind = "file"`: the links of a file, as the scenario changes them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use xorfabric_proto::Invalid;
use xorfabric_proto::settings::{Link, Topology};

use super::files::{Files, Refusal};
use crate::import::{self, Imported, Scale};

const KEY: &str = "topology.path";

pub(crate) struct TopologyFile {
    pub(crate) path: PathBuf,
    /// Each host's number in the file.
    pub(crate) numbers: Vec<u64>,
    pub(super) has_rates: bool,
    /// The scenario's own `topology.link` entries. `places` has the index of each among the file's links.
    pub(super) entries: Vec<Link>,
    places: Vec<usize>,
}

/// Returns the value that occurs most often.
fn commonest<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().max_by_key(|entry| entry.1).map(|entry| entry.0)
}

impl TopologyFile {
    /// Reads the file that `topology` names, if any, and puts its links into `topology`.
    pub(super) fn expand(
        topology: &mut Topology,
        scale: Scale,
        files: &mut Files,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>, Refusal> {
        let Some(path) = topology.path.clone().filter(|_| topology.kind == "file") else {
            return Ok(None);
        };
        let Imported { mut links, numbers, .. } =
            import::topology(&*files.read(KEY, &path)?, topology, scale, warnings)?;
        adopt_usual(topology, &links, warnings);
        let (has_rates, mut places) = (links.iter().any(|link| link.rate.is_some()), Vec::new());
        for (index, entry) in topology.link.iter().enumerate() {
            let key = format!("topology.link[{index}].ends");
            let place = links.iter().position(|link| {
                entry.ends.len() == 2 && link.ends.iter().all(|end| entry.ends.contains(end))
            });
            let place = place.filter(|place| !places.contains(place)).ok_or_else(|| {
                let cause = format!("{:?} is no link of {path}, or is listed twice", entry.ends);
                Invalid::new(key, cause, "hosts and routers are each numbered from 0, in the order of the file's numbers")
            })?;
            let link = &mut links[place];
            // A delay in the scenario holds both ways.
            link.return_delay.take_if(|_| entry.delay.is_some());
            (link.rate, link.delay, link.loss) =
                (entry.rate.or(link.rate), entry.delay.or(link.delay), entry.loss.or(link.loss));
            (link.jitter, link.loss_control, link.mtu) =
                (entry.jitter, entry.loss_control, entry.mtu);
            link.ecn = entry.ecn;
            places.push(place);
        }
        let entries = std::mem::replace(&mut topology.link, links);
        Ok(Some(Self { path: files.find(KEY, &path), numbers, has_rates, entries, places }))
    }

    /// Points an error about one of the expanded links at what the user wrote: the link's entry, or `topology.path`.
    pub(super) fn blame(&self, mut invalid: Invalid) -> Invalid {
        if let Some((place, rest)) =
            invalid.key.strip_prefix("topology.link[").and_then(|rest| rest.split_once(']'))
        {
            let entry = self.places.iter().position(|own| own.to_string() == place);
            invalid.key = entry.map_or(KEY.into(), |entry| format!("topology.link[{entry}]{rest}"));
        }
        invalid
    }
}

/// Sets the topology's rates and delay to the commonest among a file's `links`, if those have their own. Defaults and
/// loads are derived from these values.
fn adopt_usual(topology: &mut Topology, links: &[Link], warnings: &mut Vec<String>) {
    let rate = |of_hosts| {
        let is_wanted = |link: &&Link| link.ends.iter().any(|end| end.starts_with('h')) == of_hosts;
        commonest(links.iter().filter(is_wanted).filter_map(|link| link.rate))
    };
    let (Some(host_rate), Some(delay)) =
        (rate(true), commonest(links.iter().filter_map(|link| link.delay)))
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
