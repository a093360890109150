//! Tells from its content which tool a file belongs to.

use super::text::{Row, Text};
use crate::Error;

pub(super) const TOPOLOGY_FORMS: &str = "a topology of ns-3 or SimAI starts with its counts, as in `nodes switches links`; \
htsim's with `Nodes`, `Tiers` and `Podsize`; and BookSim's with `topology = mesh;` or `router 0 node 0`";
/// A form shows within this many rows of a file.
const ROWS_LOOKED_AT: usize = 500;

/// The form of a file that describes a network or an experiment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Ns3,
    Anynet,
    Tiers,
    BookSim,
    RoceConfig,
    Containerlab,
    Matrix,
    Goal,
    Scenario,
    /// A form that nothing reads, with its name.
    Unread(&'static str),
}

/// Starts of lines that give a form away, in lower case and without spaces. The first match holds.
const SIGNS: &[(&[&str], Form)] = &[
    (&["topology_file", "flow_file"], Form::RoceConfig),
    (&["[topology]", "[[topology", "[[traffic]]", "topology={", "topology.kind="], Form::Scenario),
    (&["npus_count:", "topology:["], Form::Unread("a network of ASTRA-sim's analytical backend")),
    (&["frommininet", "importmininet"], Form::Unread("a Mininet script")),
    (&["<?xml", "<graphml"], Form::Unread("XML, such as GraphML or a SimGrid platform")),
    (&["graph["], Form::Unread("a GML graph")),
    (&["graph{", "digraph", "strictgraph", "strictdigraph"], Form::Unread("a Graphviz graph")),
    (&["switchname="], Form::Unread("Slurm's topology.conf")),
    (&["vendid=", "switchguid=", "caguid="], Form::Unread("the output of ibnetdiscover")),
    (&["submodules:"], Form::Unread("an OMNeT++ network in NED")),
    (&["|v|="], Form::Unread("a NetBench topology")),
    (&["topology:"], Form::Containerlab),
    (&["topology=", "routing_function=", "num_vcs=", "injection_rate="], Form::BookSim),
    (&["num_ranks"], Form::Goal),
];

impl Form {
    /// Returns the form of `text`, if it is a known one.
    pub(crate) fn of(text: &Text) -> Option<Self> {
        let rows: Vec<_> = text.rows().take(ROWS_LOOKED_AT).collect();
        let first = rows.iter().find(|row| !row.is_heading());
        // Prose may follow the links of an ns-3 file, so nothing after its counts is a sign.
        let is_counts = |row: &Row| {
            row.fields.len() >= 3
                && row.fields[..3].iter().all(|field| field.parse::<f64>().is_ok())
        };
        let rows = Vec::from_iter(rows.iter().take_while(|row| !is_counts(row)));
        let squeezed = |part: &str| part.to_lowercase().replace(char::is_whitespace, "");
        let statements: Vec<_> =
            rows.iter().flat_map(|row| row.line().split(';')).map(squeezed).collect();
        let has = |sign: &&str| {
            statements.iter().any(|statement| statement.trim_start_matches('"').starts_with(sign))
        };
        let has_key = |key| rows.iter().any(|row| row.says(0, key) && !row.is_heading());
        let opening = rows.first().map_or("", |row| row.line().trim());

        // A title above the counts may start with any word.
        if first.is_some_and(is_counts) {
            Some(Self::Ns3)
        } else if let Some((_, form)) = SIGNS.iter().find(|(signs, _)| signs.iter().any(has)) {
            Some(*form)
        } else if opening.starts_with('{') || opening == "[" {
            Some(Self::Unread("JSON"))
        } else if opening.starts_with("graph ") && opening.ends_with('{') {
            Some(Self::Unread("a Graphviz graph"))
        } else if has_key("Tiers") || has_key("Tier") {
            Some(Self::Tiers)
        } else if has_key("Connections") {
            Some(Self::Matrix)
        } else {
            first.filter(|row| row.says(0, "router") || row.says(0, "node")).map(|_| Self::Anynet)
        }
    }

    /// Returns the error for a `text` of this form that was given to a `reader` which does not take it.
    pub(crate) fn refuse(self, text: &Text, reader: &str) -> Error {
        const AS_TOPOLOGY: &str =
            "name it in a scenario: `topology = { kind = \"file\", path = \"…\" }`";
        const AS_FLOWS: &str = "name it in a traffic: `flows.file = \"…\"`";
        const BY_IMPORT: &str = "turn it into a scenario with `xorfabric import`";
        let (name, remedy) = match self {
            Self::Ns3 => ("a topology of ns-3 or SimAI", AS_TOPOLOGY),
            Self::Anynet => ("an anynet file of BookSim", AS_TOPOLOGY),
            Self::Tiers => ("a topology of htsim", AS_TOPOLOGY),
            Self::BookSim => ("a configuration of BookSim", BY_IMPORT),
            Self::RoceConfig => ("a config.txt of HPCC or ConWeave", BY_IMPORT),
            Self::Containerlab => ("a topology of containerlab", BY_IMPORT),
            Self::Matrix => ("a connection matrix of htsim", AS_FLOWS),
            Self::Goal => ("a GOAL schedule", AS_FLOWS),
            Self::Scenario => ("a scenario of xorfabric", "give it to `xorfabric run`"),
            Self::Unread(name) => {
                (name, "list its links as `[[topology.link]]` in a topology of the kind `custom`")
            }
        };
        text.refuse_at(0..0, format!("this is {name}, which {reader} does not read"), remedy)
    }
}
