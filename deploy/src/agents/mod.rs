//! A fabric whose routers are processes of their own, on any machines.
//!
//! Each process is an [`Agent`]: one shard, with one router and its hosts' adapters. In the daemon, [`Agents`] are the
//! shards of a fabric. The user of this module carries each [`Call`] to its agent, and each [`Message`] back, in order.

mod agent;
mod connections;
mod feeds;
mod messages;
mod remote;
mod statuses;

pub use agent::{Agent, AgentOptions};
pub use connections::Caller;
pub use messages::{AgentStatus, Call, Message};
pub use remote::{Agents, Inbox};
