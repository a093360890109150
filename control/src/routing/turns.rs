//! Two virtual networks on a 2-D torus or mesh, each under its own turn model.
//!
//! A packet may take any hop that either network allows, on that network's lane. Wrap-around links
//! and such switching both break a turn model's own proof, so escape lanes go with them.

use xorfabric_proto::{PortId, RouterId};

use super::compass::{Compass, Leg};
use super::{Arrival, Graph};

/// A hop that brings a packet closer. East and north are up.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    /// The model's classification of the packet's last hop.
    pub(super) heading: usize,
    /// The dimension of this hop.
    pub(super) dimension: usize,
    /// The signed number of hops that remain in each dimension.
    pub(super) offsets: [isize; 2],
    /// The x coordinates of this router and of the destination.
    pub(super) columns: [usize; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Model {
    /// Classifies a packet's last hop, from its dimension and whether it led up. A packet from a host
    /// has the heading 0.
    pub(super) heading: fn(usize, bool) -> usize,
    /// Returns whether a network, 0 or 1, allows a hop.
    pub(super) allows: fn(usize, Hop) -> bool,
}

pub(super) struct Networks<'a> {
    compass: Compass<'a>,
    model: Model,
}

impl<'a> Networks<'a> {
    /// Returns the two networks of `model`, or `None` unless the topology is a torus or mesh of up to two dimensions.
    pub(super) fn new(graph: &'a Graph, model: Model) -> Option<Self> {
        let compass = graph.compass().filter(|compass| compass.dimensions() <= 2)?;
        Some(Self { compass, model })
    }
    /// Returns the heading of `arrival`, which is all that the turn model can distinguish about it.
    pub(super) fn kind_of(&self, at: RouterId, arrival: Arrival) -> usize {
        let heading = self.compass.heading(at, arrival.port);
        heading.map_or(0, |(dimension, up)| (self.model.heading)(dimension, up))
    }

    /// Returns whether each network allows leaving by `port`. Both allow a detour around a fault.
    pub(super) fn allow(
        &self,
        at: RouterId,
        to: RouterId,
        arrival: Arrival,
        port: PortId,
    ) -> [bool; 2] {
        let compass = &self.compass;
        let legs =
            || (0..compass.dimensions()).flat_map(|dimension| compass.legs(at, to, dimension));
        let Some(Leg { dimension, offset, .. }) = legs().find(|leg| leg.port == port) else {
            return [true; 2];
        };
        let hop = |other: isize| Hop {
            heading: self.kind_of(at, arrival),
            dimension,
            offsets: if dimension == 0 { [offset, other] } else { [other, offset] },
            columns: [at, to].map(|router| compass.coordinate(router, 0)),
        };
        // Half-way round the other dimension, either direction will do.
        let mut others = legs().filter(|leg| leg.dimension != dimension).map(|leg| leg.offset);
        let hops = [Some(others.next().unwrap_or(0)), others.next()].map(|other| other.map(hop));
        [0, 1].map(|network| hops.iter().flatten().any(|&hop| (self.model.allows)(network, hop)))
    }
}
