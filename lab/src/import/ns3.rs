//! The topologies of the ns-3 RDMA simulators: HPCC, DCQCN, ConWeave, PowerTCP and SimAI.

use std::collections::BTreeSet;

use xorfabric_proto::settings::Link;
use xorfabric_proto::{Rate, Time};

use super::Scale;
use super::form::TOPOLOGY_FORMS;
use super::text::{Row, Text, counted};
use super::topology::{Imported, Listing, Node};
use crate::Error;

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

/// The counts in a file's first row.
struct Header {
    nodes: u64,
    /// All switches. The first `scale_up` of them in the file's list are SimAI's NVSwitches.
    switches: u64,
    scale_up: u64,
    links: u64,
}

impl Header {
    fn read(row: &Row) -> Result<Self, Error> {
        let count = |index, what| row.whole(index, &format!("count of {what}"));
        // SimAI ends the row with a GPU's name, where PowerTCP has a rate.
        let names_gpu =
            row.fields.get(5).is_some_and(|field| field.starts_with(char::is_alphabetic))
                && row.fields[4..6].concat().parse::<Rate>().is_err();
        let (scale_up, switches, links) = match with_units(row).len() {
            _ if names_gpu => (count(2, "NVSwitches")?, count(3, "switches")?, count(4, "links")?),
            3 => (0, count(1, "switches")?, count(2, "links")?),
            4 | 6 => (0, count(1, "switches")?, count(3, "links")?),
            _ => return Err(row.refuse("this starts no topology", TOPOLOGY_FORMS)),
        };
        Ok(Self { nodes: count(0, "nodes")?, switches: scale_up + switches, scale_up, links })
    }
}

pub(super) fn read(
    text: &Text,
    scale: Scale,
    warnings: &mut Vec<String>,
) -> Result<Imported, Error> {
    let mut rows = text.rows().skip_while(Row::is_heading);
    let header = rows.next().ok_or_else(|| text.lacks("topology", TOPOLOGY_FORMS))?;
    let Header { nodes: node_count, switches: switch_count, scale_up, links: link_count } =
        Header::read(&header)?;
    let node = |row: &Row, index| match row.whole(index, "node")? {
        number if number < node_count => Ok(number),
        number => Err(row.refuse(
            format!("there is no node {number}"),
            format!("the file declares {node_count}, numbered from 0"),
        )),
    };

    let (mut switches, mut nv_switches) = (BTreeSet::new(), BTreeSet::new());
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
            if (switches.len() as u64) < scale_up {
                nv_switches.insert(node(&row, index)?);
            }
            if !switches.insert(node(&row, index)?) {
                return Err(row.refuse(
                    format!("switch {} is listed twice", row.fields[index]),
                    "list each switch once",
                ));
            }
        }
    }

    let (mut links, mut joined) = (Listing::default(), BTreeSet::new());
    counted((&header, link_count), "links", rows.skip_while(Row::is_heading), warnings, |row| {
        let fields = with_units(&row);
        let [_, _, rate, delay, loss] = &fields[..] else {
            return Err(row.refuse("this is no link", "a link is `a b rate delay error_rate`"));
        };
        let [a, b] = [node(&row, 0)?, node(&row, 1)?];
        let ends = [a, b].map(|number| Node { is_host: !switches.contains(&number), number });
        Node::check_ends(&row, ends)?;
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
        let is_scale_up = nv_switches.contains(&a) || nv_switches.contains(&b);
        let loss = (loss > 0.0).then_some(loss);
        links.add(ends, Link { rate, delay, loss, is_scale_up, ..Link::default() });
        Ok(())
    })?;
    let linked: BTreeSet<_> = joined.into_iter().flatten().collect();
    if let unused @ 1.. = node_count - linked.len() as u64 {
        warnings
            .push(format!("{}: {unused} of its nodes have no link, and are left out", text.name));
    }
    links.finish(&header)
}
