//! BookSim's anynet files, which list the neighbours of each router.

use std::collections::BTreeMap;

use xorfabric_proto::Time;
use xorfabric_proto::settings::Link;

use super::Scale;
use super::form::TOPOLOGY_FORMS;
use super::text::{Row, Text};
use super::topology::{Imported, Listing, Node};
use crate::Error;

/// Reads BookSim's anynet form. A latency counts in cycles, each of which is the topology's `delay`.
///
/// As in BookSim, a latency between routers holds only from the router that starts its row, and the other
/// direction takes one cycle unless it is listed too. The latency of a node's link holds both ways.
pub(super) fn read(text: &Text, delay: Time, scale: Scale) -> Result<Imported, Error> {
    // For each link, the latency from its first end and from its second.
    let mut latencies = BTreeMap::<[Node; 2], [Option<u64>; 2]>::new();
    for row in text.rows().skip_while(Row::is_heading) {
        let node = |at: usize| match row.says(at, "node") || row.says(at, "router") {
            true => {
                Ok(Node { is_host: row.says(at, "node"), number: row.whole(at + 1, "number")? })
            }
            false => Err(row.refuse(
                format!("`{}` is no kind of node", row.fields[at]),
                "write `router` or `node`, and a number",
            )),
        };
        let (head, mut at) = (node(0)?, 2);
        while at < row.fields.len() {
            let other = node(at)?;
            Node::check_ends(&row, [head, other])?;
            let has_latency =
                row.fields.get(at + 2).is_some_and(|field| !field.starts_with(char::is_alphabetic));
            let latency = has_latency.then(|| row.whole(at + 2, "latency")).transpose()?;
            let known = latencies.entry([head.min(other), head.max(other)]).or_default();
            let has_host = head.is_host || other.is_host;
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
    let mut links = Listing::default();
    for (ends, cycles) in latencies {
        let directions = cycles.map(|cycles| Link {
            delay: Some(scale.time(delay.as_nanos() as f64 * cycles.unwrap_or(1) as f64)),
            ..Link::default()
        });
        links.add_directions(ends, directions);
    }
    links.finish(&text.first_row("topology", TOPOLOGY_FORMS)?)
}
