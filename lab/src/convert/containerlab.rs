//! The scenario for a topology of containerlab: its links, between nodes that become hosts or routers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use serde_norway::Value;
use toml::Table;
use xorfabric_proto::Rate;
use xorfabric_proto::settings::Topology;

use super::draft::{self, table};
use crate::import::Text;
use crate::{Error, printable};

/// The kinds of node that are plain machines. Every other kind is a router or a bridge.
const MACHINE_KINDS: [&str; 7] =
    ["", "linux", "ext-container", "k8s-kind", "generic_vm", "freebsd", "openbsd"];
/// A machine whose image has one of these in its name routes.
const ROUTING_IMAGES: [&str; 8] =
    ["frr", "bird", "quagga", "gobgp", "openbgpd", "vyos", "cumulus", "sonic"];
/// The names by which an endpoint means the machine that the lab runs on, or its networks.
const OUTSIDE: [&str; 3] = ["host", "macvlan", "mgmt-net"];
/// The largest file that is parsed, in bytes. The time to parse YAML grows with the square of its nesting.
const LARGEST_FILE: usize = 4 << 20;
const FIRST_LOAD: f64 = 0.1;

struct Lab<'a> {
    text: &'a Text,
    topology: &'a Value,
    /// The nodes' names, in the order of the file, and each node's place in that order.
    names: Vec<String>,
    places: BTreeMap<String, usize>,
}

/// Returns the text of a YAML value that is a word or a number.
fn word(value: &Value) -> Option<String> {
    value.as_str().map(String::from).or(value.as_u64().map(|number| number.to_string()))
}

/// Returns the text of the scenario for the lab `text` at `path`, once that scenario has passed its checks.
pub(super) fn convert(
    text: &Text,
    path: &Path,
    warnings: &mut Vec<String>,
) -> Result<String, Error> {
    let document = parse(text)?;
    let topology = &document["topology"];
    let nodes = topology["nodes"]
        .as_mapping()
        .ok_or_else(|| text.lacks("`topology.nodes`", "list the lab's nodes there"))?;
    let names: Vec<_> = nodes.keys().filter_map(word).collect();
    let lab = Lab { text, topology, places: names.iter().cloned().zip(0..).collect(), names };
    let links = lab.links(warnings)?;
    let is_host = lab.roles(&links);

    // Hosts and routers are each numbered in the order of the file.
    let mut own_names = BTreeMap::new();
    let (mut hosts, mut routers) = (0, 0);
    let mut legend = String::new();
    for (node, name) in lab.names.iter().enumerate() {
        let Some(&is_host) = is_host.get(&node) else {
            warnings.push(format!("{}: {name} has no link, and is left out", text.name));
            continue;
        };
        let (letter, count) = if is_host { ('h', &mut hosts) } else { ('r', &mut routers) };
        legend += &format!("# {letter}{count} is {name:?}\n");
        own_names.insert(node, format!("{letter}{count}"));
        *count += 1;
    }
    let rate = Topology::default().rate;
    let mut entries = Vec::new();
    for (ends, &count) in &links {
        let mut entry = table!("ends" = Vec::from(ends.map(|end| own_names[&end].clone())));
        if count > 1 {
            let [a, b] = ends.map(|end| &lab.names[end]);
            warnings.push(format!(
                "{}: the {count} links between {a} and {b} become one, with {count} times the rate",
                text.name
            ));
            entry.extend(table!("rate" = Rate::bps(rate.as_bps() * count).to_string()));
        }
        entries.push(entry);
    }
    if hosts < 2 {
        warnings.push(format!(
            "{}: the lab has fewer than two hosts, so each router gets one",
            text.name
        ));
        entries.extend((0..routers).map(|router| {
            table!("ends" = vec![format!("h{}", hosts + router), format!("r{router}")])
        }));
    }
    warnings.push(format!(
        "{}: only the links are carried over, not the nodes' images and configurations; links have {rate}, and the traffic is one to start from",
        text.name
    ));
    let scenario: Table = table!(
        "topology" = table!("kind" = "custom", "rate" = rate.to_string(), "link" = entries),
        "traffic" = vec![table!("name" = "all", "pattern" = "uniform", "load" = FIRST_LOAD)],
    );
    let (scenario, case) = draft::load(&scenario, path)?;
    warnings.extend(case.warnings);
    Ok(legend + &scenario)
}

fn parse(text: &Text) -> Result<Value, Error> {
    if text.all().len() > LARGEST_FILE {
        return Err(text.refuse_at(
            0..0,
            "it is larger than the limit of 4 MiB",
            "choose a smaller lab",
        ));
    } else if let Some(row) = text.rows().find(|row| row.line().trim_start().starts_with("{{")) {
        return Err(row.refuse(
            "this is a template of containerlab",
            "give the topology that containerlab renders from it",
        ));
    }
    let refuse = |error: serde_norway::Error| {
        let at = error.location().map_or(0, |place| text.all().floor_char_boundary(place.index()));
        text.refuse_at(
            at..at,
            format!("this is no YAML: {}", printable(&error.to_string())),
            "correct it, and indent with spaces",
        )
    };
    let mut document: Value = serde_norway::from_str(text.all()).map_err(refuse)?;
    document.apply_merge().map_err(refuse)?;
    Ok(document)
}

impl Lab<'_> {
    /// Returns an error that points at the last place where the file has `words`.
    fn refuse(&self, words: &str, cause: impl Display, remedy: &str) -> Error {
        let span = self.text.all().rfind(words).map_or(0..0, |at| at..at + words.len());
        self.text.refuse_at(span, cause, remedy)
    }

    /// Returns the number of links between each pair of nodes. A link to the world outside the lab is left out.
    fn links(&self, warnings: &mut Vec<String>) -> Result<BTreeMap<[usize; 2], u64>, Error> {
        const REMEDY: &str = r#"write it as `endpoints: ["leaf1:eth1", "spine1:eth1"]`"#;
        let mut links = BTreeMap::new();
        for (number, link) in (1..).zip(self.topology["links"].as_sequence().into_iter().flatten())
        {
            let mut warn =
                |what: String| warnings.push(format!("{}: link {number} {what}", self.text.name));
            if let Some(kind) = link["type"].as_str().filter(|&kind| kind != "veth") {
                warn(format!("has the type `{kind}`, and is left out"));
                continue;
            }
            let endpoints = link["endpoints"].as_sequence().into_iter().flatten();
            let endpoints: Vec<_> =
                endpoints.filter_map(|end| word(end).or_else(|| word(&end["node"]))).collect();
            let [a, b] = &endpoints[..] else {
                let words = endpoints.first().map_or("links:", String::as_str);
                return Err(self.refuse(
                    words,
                    format!("link {number} does not have two endpoints"),
                    REMEDY,
                ));
            };
            let node = |endpoint: &String| {
                let name = endpoint.split(':').next().unwrap_or_default();
                match self.places.get(name) {
                    None if !OUTSIDE.contains(&name) => Err(self.refuse(
                        endpoint,
                        format!("there is no node `{name}`"),
                        "add it to `topology.nodes`",
                    )),
                    place => Ok(place.copied()),
                }
            };
            match node(a)?.zip(node(b)?) {
                None => warn("leads out of the lab, and is left out".into()),
                Some((a, b)) if a == b => warn("joins a node to itself, and is left out".into()),
                Some((a, b)) => *links.entry([a.min(b), a.max(b)]).or_default() += 1,
            }
            if !link["mtu"].is_null() {
                warn("has an `mtu`, which is not carried over; set `topology.mtu`".into());
            }
        }
        match links.is_empty() {
            true => Err(self.text.lacks("link between two nodes in `topology.links`", REMEDY)),
            false => Ok(links),
        }
    }

    /// Returns a `property` of a node, which it may inherit from its group, its kind or the defaults.
    fn property(&self, node: usize, property: &str) -> String {
        let own = &self.topology["nodes"][&self.names[node]];
        let group = &self.topology["groups"][own["group"].as_str().unwrap_or_default()];
        let defaults = &self.topology["defaults"];
        let kind = [own, group, defaults].into_iter().find_map(|keys| keys["kind"].as_str());
        let of_kind = &self.topology["kinds"][kind.unwrap_or_default()];
        let value =
            [own, group, of_kind, defaults].into_iter().find_map(|keys| keys[property].as_str());
        value.unwrap_or_default().to_lowercase()
    }

    /// Returns whether each node with a link is a host. A machine is, unless it runs routing software or has several
    /// neighbours among which is another machine. It then stands between the others.
    fn roles(&self, links: &BTreeMap<[usize; 2], u64>) -> BTreeMap<usize, bool> {
        let mut neighbors = BTreeMap::<usize, Vec<usize>>::new();
        for &[a, b] in links.keys() {
            neighbors.entry(a).or_default().push(b);
            neighbors.entry(b).or_default().push(a);
        }
        let is_machine = |&node: &usize| {
            let image = self.property(node, "image");
            MACHINE_KINDS.contains(&&self.property(node, "kind")[..])
                && !ROUTING_IMAGES.iter().any(|name| image.contains(name))
        };
        let machines: BTreeSet<_> = neighbors.keys().copied().filter(is_machine).collect();
        let role = |(node, own): (usize, Vec<usize>)| {
            let forwards = own.len() > 1 && own.iter().any(|other| machines.contains(other));
            (node, machines.contains(&node) && !forwards)
        };
        neighbors.into_iter().map(role).collect()
    }
}
