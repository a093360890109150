//! The odd-even turn model (Chiu, 2000) on one network, and its dual on the other.
//!
//! It forbids turns from east to north or south in even columns, and from north or south to west in
//! odd ones. The dual swaps the parities, so together they leave every packet all shortest paths.

use super::escape::Escaping;
use super::turns::{Hop, Model};
use super::{Built, Graph};

const EAST: usize = 1;
const NORTH_OR_SOUTH: usize = 2;

pub(super) fn new<'a>(graph: &'a Graph) -> Built<'a> {
    let heading =
        |dimension, up| if dimension == 0 { EAST * usize::from(up) } else { NORTH_OR_SOUTH };
    Ok(Box::new(Escaping::with_turns(graph, Model { heading, allows })?))
}

/// Returns whether `network` allows a hop. The hop must be no forbidden turn, nor leave only such a turn for later.
fn allows(network: usize, Hop { heading, dimension, offsets: [x, y], columns }: Hop) -> bool {
    let [here_is_odd, there_is_odd] = columns.map(|column| (column + network) % 2 == 1);
    match dimension {
        0 if x > 0 => y == 0 || x > 1 || there_is_odd,
        0 => !(here_is_odd && heading == NORTH_OR_SOUTH),
        _ if x < 0 => !here_is_odd,
        _ => here_is_odd || heading != EAST,
    }
}
