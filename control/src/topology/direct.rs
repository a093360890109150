//! Links that join two hosts.
//!
//! An adapter always belongs to a router, which gives it a thread and the far end of its link. So a link between two
//! hosts is built as two halves with a *relay* router between them. A frame is sent at the link's rate on the first
//! half, and the relay passes it on so much faster that the second half adds only its share of the delay.

use std::collections::BTreeMap;

use xorfabric_proto::faults::LinkId;
use xorfabric_proto::table::Link;
use xorfabric_proto::{NodeId, Rate};

/// A relay sends this many times as fast as its link, which is as much as the directions of a link may differ.
const RELAY_SPEEDUP: u64 = 100;

const FASTEST_RELAY: Rate = Rate::bps(10_000_000_000_000);

/// The relay of each link between two hosts. Relays are numbered after all other routers.
#[derive(Debug, Default)]
pub(crate) struct Relays(pub(crate) BTreeMap<LinkId, NodeId>);

impl Relays {
    /// Returns whether `node` is a relay.
    pub(crate) fn contains(&self, node: NodeId) -> bool {
        self.0.values().any(|&relay| relay == node)
    }
    /// Returns the ends of the link between two nodes. For two hosts, those are the ends of the half that stands for
    /// the whole link, which has its jitter.
    pub(super) fn resolve(&self, ends: [NodeId; 2]) -> [NodeId; 2] {
        let link = LinkId::from(ends);
        self.0.get(&link).map_or(ends, |&relay| [link.ends()[0], relay])
    }
}

/// Returns the share that each half must lose for the whole link to lose `loss`.
pub(crate) fn loss_of_half(loss: f64) -> f64 {
    1.0 - (1.0 - loss).sqrt()
}

/// Returns the two halves of a `link` that leads from the host with the lower number to the other. Each half leads from
/// its host to the relay.
pub(super) fn halves(link: Link) -> [Link; 2] {
    let relayed = |rate: Rate| match rate {
        Rate::UNLIMITED => rate,
        _ => Rate::bps(rate.as_bps() * RELAY_SPEEDUP).min(FASTEST_RELAY),
    };
    let half = |outward: Link, inward: Link| {
        let from_host = Link::new(link.mtu, outward.rate, outward.delay / 2);
        let to_host = Link::new(link.mtu, relayed(inward.rate), inward.delay - inward.delay / 2);
        let (loss, loss_control) = (loss_of_half(link.loss), link.loss_control);
        Link { loss, loss_control, ..from_host.with_return(&to_host) }
    };
    [Link { jitter: link.jitter, ..half(link, link.reversed()) }, half(link.reversed(), link)]
}
