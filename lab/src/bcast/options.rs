//! The flags of `bcast`.

use std::num::NonZero;

/// The flags of `bcast`.
#[derive(Clone, Debug, Default)]
pub struct BroadcastOptions {
    /// Run in virtual time.
    pub sim: bool,
    /// The `KEY=VALUE` overrides for the scenario.
    pub set: Vec<String>,
    /// The names of the algorithms, or `all`.
    pub algorithms: Vec<String>,
    /// The root, if not the first of the hosts.
    pub root: Option<String>,
    /// A list such as `h0,h4-h7`, if not all hosts take part.
    pub hosts: Option<String>,
    /// The sizes of the messages, such as `256kB`.
    pub sizes: Vec<String>,
    /// The size of the pieces in which a message is passed on, if not whole.
    pub piece: Option<String>,
    /// The class of all packets, if not 0.
    pub class: Option<u8>,
    /// The number of broadcasts that are timed for each receiver.
    pub rounds: Option<NonZero<u64>>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// Show the trees too.
    pub tree: bool,
    /// Print the result as JSON, not as tables.
    pub json: bool,
    /// Fail if a run is not faithful.
    pub strict: bool,
}
