//! Where the ports of a shard's nodes lead.

use xorfabric_proto::{PortId, Time};

use crate::pool::Batch;

/// A port of a node, by the node's position in its shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct End {
    pub(super) node: u32,
    pub(super) port: PortId,
}

/// Where the frames of a port go.
#[derive(Clone, Copy)]
pub(super) enum Wire {
    /// To another node, in memory.
    Inside(End),
    /// To a node in the shard with this number, which is part of the same simulation.
    Remote(u16, End),
    /// To the engine, by the I/O port with this index.
    Outside(u32),
}

/// Frames that have reached an I/O port.
pub(super) struct Output {
    pub(super) io_port: usize,
    pub(super) frames: Batch,
}

/// What limits how far one node can run ahead.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    /// The least delay of the links that lead to the node within its shard.
    pub(super) delay: Time,
    pub(super) has_remote_peer: bool,
}
