//! `report.links` and `report.flows`: the links and flows whose time series a run keeps.

use std::collections::BTreeSet;

use xorfabric_control::Plan;
use xorfabric_dataplane::{WatchedPair, Watchlist};
use xorfabric_proto::{FlowId, HostId, Invalid, NodeId};

use super::settings::FlowChoice;
use super::stream::Stream;

/// The most links that may be chosen, and the most flows.
const MOST_SERIES: usize = 64;

/// The chosen links and flows.
#[derive(Debug, Default)]
pub(crate) struct Watched {
    /// The sender and the receiver of each link.
    pub(crate) links: Vec<[NodeId; 2]>,
    pub(crate) flows: Watchlist,
}

impl Watched {
    /// Checks the chosen `links` and `flows`. If `flows_can_move` between adapters, they have no lasting numbers.
    pub(super) fn new(
        links: &[[String; 2]],
        flows: &[FlowChoice],
        plan: &Plan,
        streams: &[Stream],
        flows_can_move: bool,
    ) -> Result<Self, Invalid> {
        let mut watched = Self::default();
        check_count("report.links", links.len())?;
        for (index, [from, to]) in links.iter().enumerate() {
            let key = format!("report.links[{index}]");
            plan.find_link(&key, [from, to])?;
            watched.links.push([plan.find_node(&key, from)?, plan.find_node(&key, to)?]);
        }

        let adapters = plan.adapters();
        let mut count = 0;
        for (index, choice) in flows.iter().enumerate() {
            let key = format!("report.flows[{index}]");
            let (label, pairs) = match choice {
                FlowChoice::Number(_) if flows_can_move => {
                    let cause = "in this scenario, flows are split or moved between adapters, and have no single number";
                    return Err(Invalid::new(
                        key,
                        cause,
                        r#"name the flow's hosts, as in `["h0", "h7"]`"#,
                    ));
                }
                FlowChoice::Number(number) => {
                    watched.flows.flows.push(FlowId(*number));
                    (None, BTreeSet::new())
                }
                FlowChoice::Hosts([from, to]) => {
                    let host = |name| xorfabric_control::find_node(&key, name, adapters.len(), 0);
                    (
                        None,
                        [[host(from)?, host(to)?].map(|node| HostId::new(node.position(0)))].into(),
                    )
                }
                FlowChoice::Traffic(name) => {
                    let names: Vec<_> = streams.iter().map(|stream| &stream.name[..]).collect();
                    let label = names
                        .iter()
                        .position(|own| own == name)
                        .ok_or_else(|| Invalid::unknown(&key, "traffic", name, &names))?;
                    (Some(label as u16), pairs_of(&key, &streams[label])?)
                }
            };
            count += pairs.len().max(1);
            check_count("report.flows", count)?;
            // The senders of packets are adapters already, and those after the last host stand for themselves.
            let of = |host: HostId| adapters.get(host.index()).cloned().unwrap_or(vec![host]);
            for [from, to] in pairs {
                for from in of(from) {
                    watched.flows.pairs.extend(
                        of(to).into_iter().map(|to| WatchedPair { ends: [from, to], label }),
                    );
                }
            }
        }
        Ok(watched)
    }

    /// Returns whether nothing is chosen.
    pub(crate) fn is_empty(&self) -> bool {
        self.links.is_empty() && self.flows.is_empty()
    }
}

fn check_count(key: &str, count: usize) -> Result<(), Invalid> {
    if count <= MOST_SERIES {
        return Ok(());
    }
    let cause = format!("this chooses more than the limit of {MOST_SERIES} series");
    Err(Invalid::new(key, cause, r#"choose fewer, each by its two ends, as in `["h0", "h7"]`"#))
}

/// Returns the sources and destinations between which a `stream` sends, or one more than may be chosen.
fn pairs_of(key: &str, stream: &Stream) -> Result<BTreeSet<[HostId; 2]>, Invalid> {
    let listed = stream
        .flows()
        .and_then(|flows| flows.supply.listed())
        .into_iter()
        .flatten()
        .map(|flow| flow.ends);
    let drawn = stream.senders.iter().flat_map(|sender| {
        (0..sender.target_count()).map(|index| [sender.host, sender.target(index)])
    });
    let mut pairs = BTreeSet::new();
    for pair in listed.chain(drawn) {
        if pairs.insert(pair) && pairs.len() > MOST_SERIES {
            break;
        }
    }
    if pairs.is_empty() || !(stream.is_packets() || stream.flows().is_some()) {
        let cause =
            format!("it is not known beforehand between which hosts `{}` sends", stream.name);
        return Err(Invalid::new(
            key,
            cause,
            r#"for flows, name two hosts, as in `["h0", "h7"]`; for a program, choose its link"#,
        ));
    }
    Ok(pairs)
}
