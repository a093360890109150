//! The messages between a daemon and its agents. Instants are on the agent's clock.

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{FlowNews, Mismatch, Request, Response, Status};
use xorfabric_proto::PortId;

use super::feeds::{Reading, Wanted};

/// What a daemon asks of an agent, which replies to each call once.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// A request for the agent's shard.
    Request(Request),
    /// Report what these feeds have produced since the last such call.
    Read(Wanted),
}

/// An agent's reply to a [`Call`].
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Response(Response),
    Reading(Reading),
}

/// What an agent sends its daemon.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The agent's status, and its reply if it has been called.
    Status(Box<AgentStatus>, Option<Reply>),
    /// An event of a workload's flow.
    FlowNews(FlowNews),
}

/// The state of one agent.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AgentStatus {
    /// A number that rises with each status, since a notification and a reply can overtake each other.
    pub(super) sequence: u64,
    /// A random number that is new whenever the agent starts.
    pub(super) incarnation: u64,
    /// Whether the routes or the decoding paths are no longer those that the agent started with.
    pub(super) has_new_tables: bool,
    /// Whether the agent may open its links.
    pub is_admitted: bool,
    pub(super) shard: Status,
}

impl AgentStatus {
    /// Returns the ports of the agent's router whose links stay closed, each with the reason.
    pub fn mismatches(&self) -> Vec<(PortId, Mismatch)> {
        self.shard.ports.iter().filter_map(|port| Some((port.place.1, port.mismatch?))).collect()
    }
}
