//! `routes`: the paths between two nodes, their lanes, and the decoding paths around their links.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;
use xorfabric_control::{Detours, Path, Paths};
use xorfabric_proto::NodeId;

use crate::{Case, Error};

/// The paths between two nodes of one scenario, as they are at its start.
#[derive(Serialize)]
pub struct Routes<'a> {
    from: NodeId,
    to: NodeId,
    algorithm: &'a str,
    lanes: usize,
    #[serde(flatten)]
    found: Paths,
}

impl<'a> Routes<'a> {
    /// Reads up to `most` paths from the tables, between the nodes named `from` and `to`.
    pub fn new(case: &'a Case, from: &str, to: &str, most: usize) -> Result<Self, Error> {
        let find = |flag, name| case.plan.find_node(flag, name).map_err(Error::from_flag);
        let (from, to) = (find("--from", from)?, find("--to", to)?);
        if from == to {
            return Err(Error::bad_input(
                format!("--from and --to are both {from}"),
                "name two nodes",
            ));
        }
        Ok(Self {
            from,
            to,
            algorithm: &case.scenario.routing.algorithm,
            lanes: case.plan.tables.common.lanes.per_class(),
            found: case.plan.paths(from, to, most),
        })
    }
}

/// Returns `path` as one line, as in `h0 -0-> r0 -0,1(2)-> r1`.
fn line(path: &Path) -> String {
    let list = |lanes: &BTreeSet<u8>| lanes.iter().map(u8::to_string).collect::<Vec<_>>().join(",");
    let hops = path.steps.iter().zip(&path.nodes[1..]).map(|(step, node)| {
        match list(&step.escape_lanes) {
            escapes if escapes.is_empty() => format!(" -{}-> {node}", list(&step.lanes)),
            escapes => format!(" -{}({escapes})-> {node}", list(&step.lanes)),
        }
    });
    format!("{}{}", path.nodes[0], hops.collect::<String>())
}

impl fmt::Display for Routes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            from,
            to,
            algorithm,
            found: Paths { path_count, paths, decoding_paths, .. },
            ..
        } = self;
        let count = match path_count {
            0 => return writeln!(f, "`{algorithm}` has no path from {from} to {to}."),
            1 => "1 path".into(),
            &u64::MAX => format!("at least {path_count} paths"),
            _ => format!("{path_count} paths"),
        };
        let has_escapes =
            paths.iter().flat_map(|path| &path.steps).any(|step| !step.escape_lanes.is_empty());
        let legend = if has_escapes { ", and in brackets its escape lanes" } else { "" };
        writeln!(
            f,
            "`{algorithm}` has {count} from {from} to {to}. Each arrow has its lanes{legend}.\n"
        )?;
        paths.iter().try_for_each(|path| writeln!(f, "  {}", line(path)))?;
        if *path_count > paths.len() as u64 {
            writeln!(f, "  … `--limit` shows more")?;
        }
        let names = |nodes: &[NodeId]| nodes.iter().map(NodeId::to_string).collect::<Vec<_>>();
        if !decoding_paths.is_empty() {
            writeln!(f, "\nDecoding paths around those links, each to the router that decodes:\n")?;
        }
        decoding_paths.iter().try_for_each(|Detours { span, paths, .. }| {
            let ways: Vec<_> = paths.iter().map(|path| names(&path[1..]).join(" ")).collect();
            writeln!(f, "  {} by {}", names(span).join(" -> "), ways.join(", or "))
        })
    }
}
