//! Topologies: those of the ns-3 RDMA simulators, and BookSim's anynet.

use std::collections::{BTreeMap, BTreeSet};

use xorfabric_proto::settings::{self, Link};
use xorfabric_proto::{Rate, Time};

use super::text::{Row, counted};
use super::{Scale, Text};
use crate::Error;

const FORMS: &str =
    "an ns-3 topology starts `nodes switches links`, and an anynet file `router 0 node 0 …`";

/// A node: whether it is a host, and its number in the file.
type Node = (bool, u64);

/// A topology that has been read from a file.
pub(crate) struct Imported {
    /// The links. Hosts and routers are each numbered from 0, in the order of the file's numbers.
    pub(crate) links: Vec<Link>,
    /// Each host's number in the file.
    pub(crate) numbers: Vec<u64>,
    /// Each router's number in the file.
    routers: Vec<u64>,
}

impl Imported {
    /// Returns our name for the node that has this `number` in an ns-3 file.
    pub(crate) fn name_of(&self, number: u64) -> Option<String> {
        let host = self.numbers.binary_search(&number).map(|index| format!("h{index}"));
        host.or(self.routers.binary_search(&number).map(|index| format!("r{index}"))).ok()
    }
}

pub(crate) fn topology(
    text: &Text,
    usual: &settings::Topology,
    scale: Scale,
    warnings: &mut Vec<String>,
) -> Result<Imported, Error> {
    let first =
        text.rows().find(|row| !row.is_heading()).ok_or_else(|| text.lacks("topology", FORMS))?;
    let links = match first.says(0, "router") || first.says(0, "node") {
        true => anynet(text, usual.delay, scale)?,
        false => ns3(text, scale, warnings)?,
    };
    let nodes: BTreeSet<Node> = links.iter().flat_map(|link| link.0).collect();
    let [routers, numbers] = [false, true].map(|kind| {
        nodes.iter().filter(|node| node.0 == kind).map(|node| node.1).collect::<Vec<_>>()
    });
    if numbers.is_empty() {
        return Err(first.refuse("no host has a link", "add links to hosts"));
    }
    let name = |(is_host, number): Node| {
        let (letter, all) = if is_host { ('h', &numbers) } else { ('r', &routers) };
        format!("{letter}{}", all.partition_point(|&other| other < number))
    };
    let links = links.into_iter().map(|(ends, mut link)| {
        link.ends = ends.map(name).into();
        link
    });
    Ok(Imported { links: links.collect(), numbers, routers })
}

fn check_ends(row: &Row, [a, b]: [Node; 2]) -> Result<(), Error> {
    match () {
        () if a == b => {
            Err(row.refuse(format!("this joins {} to itself", a.1), "give the link two nodes"))
        }
        () if a.0 && b.0 => Err(
            row.refuse(format!("{} and {} are both hosts", a.1, b.1), "join each host to a switch")
        ),
        () => Ok(()),
    }
}

/// Returns the fields of a link, with any unit that stands alone joined to its number.
fn with_units(row: &Row) -> Vec<String> {
    row.fields.iter().fold(Vec::new(), |mut fields, field| {
        let is_bare = |last: &&mut String| {
            last.parse::<f64>().is_ok() && field.starts_with(char::is_alphabetic)
        };
        match fields.last_mut().filter(is_bare) {
            Some(number) => number.push_str(field),
            None => fields.push((*field).to_owned()),
        }
        fields
    })
}

fn ns3(
    text: &Text,
    scale: Scale,
    warnings: &mut Vec<String>,
) -> Result<Vec<([Node; 2], Link)>, Error> {
    let mut rows = text.rows().skip_while(Row::is_heading);
    let header = rows.next().ok_or_else(|| text.lacks("topology", FORMS))?;
    let link_count = match with_units(&header).len() {
        3 => header.whole(2, "count of links")?,
        4 | 6 => header.whole(3, "count of links")?,
        _ => return Err(header.refuse("this starts no topology", FORMS)),
    };
    let (node_count, switch_count) =
        (header.whole(0, "count of nodes")?, header.whole(1, "count of switches")?);
    let node = |row: &Row, index| match row.whole(index, "node")? {
        number if number < node_count => Ok(number),
        number => Err(row.refuse(
            format!("there is no node {number}"),
            format!("the file declares {node_count}, numbered from 0"),
        )),
    };

    let mut switches = BTreeSet::new();
    while (switches.len() as u64) < switch_count {
        let cause =
            format!("the file declares {switch_count} switches, and lists {}", switches.len());
        let refuse = |row: &Row| row.refuse(&cause, "list each switch once, before the links");
        let row = rows.by_ref().find(|row| !row.is_heading()).ok_or_else(|| refuse(&header))?;
        if (switches.len() + row.fields.len()) as u64 > switch_count {
            return Err(row.refuse(
                format!("this lists more than the {switch_count} switches that are declared"),
                "list each switch once, before the links",
            ));
        }
        for index in 0..row.fields.len() {
            if !switches.insert(node(&row, index)?) {
                return Err(row.refuse(
                    format!("switch {} is listed twice", row.fields[index]),
                    "list each switch once",
                ));
            }
        }
    }

    let (mut links, mut joined) = (Vec::new(), BTreeSet::new());
    counted((&header, link_count), "links", rows.skip_while(Row::is_heading), warnings, |row| {
        let fields = with_units(&row);
        let [_, _, rate, delay, loss] = &fields[..] else {
            return Err(row.refuse("this is no link", "a link is `a b rate delay error_rate`"));
        };
        let [a, b] = [node(&row, 0)?, node(&row, 1)?];
        let ends = [a, b].map(|number| (!switches.contains(&number), number));
        check_ends(&row, ends)?;
        if !joined.insert([a.min(b), a.max(b)]) {
            return Err(row.refuse(
                format!("{a} and {b} have a link already"),
                "give them one link, with the sum of the rates",
            ));
        }
        let rate: Rate = rate
            .parse()
            .map_err(|cause| row.refuse(cause, "give bits a second, such as `100Gbps`"))?;
        let delay: Time =
            delay.parse().map_err(|cause| row.refuse(cause, "give a delay such as `1000ns`"))?;
        let loss = loss.parse().ok().filter(|loss| (0.0..=1.0).contains(loss));
        let loss = loss.ok_or_else(|| {
            row.refuse(format!("`{}` cannot be its error rate", fields[4]), "give 0 to 1")
        })?;
        let (rate, delay) = (Some(scale.rate(rate)), Some(scale.time(delay.as_nanos() as f64)));
        links.push((
            ends,
            Link {
                rate,
                delay,
                loss: (loss > 0.0).then_some(loss),
                ends: Vec::new(),
                mtu: None,
                ecn: None,
                return_delay: None,
                jitter: Time::ZERO,
                loss_control: false,
            },
        ));
        Ok(())
    })?;
    let linked: BTreeSet<_> = joined.into_iter().flatten().collect();
    if let unused @ 1.. = node_count - linked.len() as u64 {
        warnings
            .push(format!("{}: {unused} of its nodes have no link, and are left out", text.name));
    }
    Ok(links)
}

/// Reads BookSim's anynet form. A latency counts in cycles, each of which is the topology's `delay`.
///
/// As in BookSim, a latency between routers holds only from the router that starts its row, and the other
/// direction takes one cycle unless it is listed too. The latency of a node's link holds both ways.
fn anynet(text: &Text, delay: Time, scale: Scale) -> Result<Vec<([Node; 2], Link)>, Error> {
    // For each link, the latency from its first end and from its second.
    let mut latencies = BTreeMap::<[Node; 2], [Option<u64>; 2]>::new();
    for row in text.rows().skip_while(Row::is_heading) {
        let node = |at: usize| match row.says(at, "node") || row.says(at, "router") {
            true => Ok((row.says(at, "node"), row.whole(at + 1, "number")?)),
            false => Err(row.refuse(
                format!("`{}` is no kind of node", row.fields[at]),
                "write `router` or `node`, and a number",
            )),
        };
        let (head, mut at) = (node(0)?, 2);
        while at < row.fields.len() {
            let other = node(at)?;
            check_ends(&row, [head, other])?;
            let has_latency =
                row.fields.get(at + 2).is_some_and(|field| !field.starts_with(char::is_alphabetic));
            let latency = has_latency.then(|| row.whole(at + 2, "latency")).transpose()?;
            let known = latencies.entry([head.min(other), head.max(other)]).or_default();
            let has_host = head.0 || other.0;
            for direction in (0..2).filter(|&from| has_host || from == usize::from(head > other)) {
                if let Some((earlier, later)) = known[direction].zip(latency)
                    && earlier != later
                {
                    let cause = format!("this link has a latency of {earlier} already");
                    return Err(row.refuse(cause, "give each direction of a link one latency"));
                }
                known[direction] = latency.or(known[direction]);
            }
            at += 2 + usize::from(has_latency);
        }
    }
    let link = |cycles: [Option<u64>; 2]| {
        let [there, back] =
            cycles.map(|cycles| scale.time(delay.as_nanos() as f64 * cycles.unwrap_or(1) as f64));
        Link {
            delay: Some(there),
            return_delay: (back != there).then_some(back),
            ends: Vec::new(),
            mtu: None,
            ecn: None,
            rate: None,
            jitter: Time::ZERO,
            loss: None,
            loss_control: false,
        }
    };
    Ok(latencies.into_iter().map(|(ends, cycles)| (ends, link(cycles))).collect())
}
