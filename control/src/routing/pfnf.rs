//! Positive-first on one network and negative-first on the other (Upadhyay, Varavithya and
//! Mohapatra, 1997), with misrouting around faults.

use super::escape::Escaping;
use super::turns::{Hop, Model};
use super::{Built, Graph};

pub(super) fn new<'a>(graph: &'a Graph) -> Built<'a> {
    Ok(Box::new(Escaping::with_turns(graph, Model { heading: |_, _| 0, allows })?.with_spares()))
}

/// Returns whether `network` allows `hop`. A packet first makes all its hops in its network's direction.
fn allows(network: usize, hop: Hop) -> bool {
    let comes_first = |offset: isize| offset.signum() == [1, -1][network];
    comes_first(hop.offsets[hop.dimension]) || !hop.offsets.into_iter().any(comes_first)
}
