//! Traffic patterns: who sends to whom, from the shape of the topology.

use serde::{Deserialize, Serialize};
use xorfabric_proto::random::Rng;
use xorfabric_proto::{HostId, RouterId};

use super::Grid;

/// A synthetic pattern of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// Each host sends to all the other hosts.
    Uniform,
    /// The host at (x, y) sends to the host at (y, x).
    Transpose,
    /// Each host sends to the host ⌈k/2⌉−1 steps further in every dimension, where k is the dimension's size.
    Tornado,
    /// Host i sends to host n−1−i, which complements every coordinate.
    BitComplement,
    /// Each host sends to the host whose number has the same bits in reverse order.
    BitReverse,
    /// Each host sends to the host whose number has the same bits, rotated left by one.
    Shuffle,
    /// Each host sends to the host one step further in every dimension.
    Neighbor,
    /// Each host sends to one host chosen at random, such that each also receives from one.
    Permutation,
    /// Each host sends to the host at the same position in the next pod, leaf or group.
    Shift,
    /// `fan_in` hosts send to one host at once.
    Incast,
}

impl Pattern {
    /// Returns the partner of each host, or `None` if every host may send to all the others. A topology that is no torus
    /// or mesh counts as one ring of hosts.
    pub(crate) fn partners(
        self,
        hosts: usize,
        grid: Option<&Grid>,
        hosts_per_pod: Option<usize>,
        rng: &mut Rng,
    ) -> Result<Option<Vec<HostId>>, &'static str> {
        let ring = Grid { dims: vec![hosts], wraps: true };
        let grid = grid.unwrap_or(&ring);
        let each = hosts / grid.dims.iter().product::<usize>();
        let moved = |change: &dyn Fn(&mut Vec<usize>)| {
            let partner = |host: usize| {
                let mut at: Vec<_> = grid.coordinates(RouterId::new(host / each)).collect();
                change(&mut at);
                grid.router_at(&at).index() * each + host % each
            };
            (0..hosts).map(partner).collect()
        };
        let onward = |steps: fn(usize) -> usize| {
            moved(&|at| at.iter_mut().zip(&grid.dims).for_each(|(x, &k)| *x = (*x + steps(k)) % k))
        };
        let partners: Vec<usize> = match self {
            Self::Uniform | Self::Incast => return Ok(None),
            Self::Transpose if matches!(grid.dims[..], [x, y] if x == y) => {
                moved(&|at| at.reverse())
            }
            Self::Transpose => {
                let side = hosts.isqrt();
                if side * side != hosts || grid.dims.len() == 2 {
                    return Err(
                        "a square torus or mesh, or another topology with a square number of hosts",
                    );
                }
                (0..hosts).map(|host| host % side * side + host / side).collect()
            }
            Self::BitReverse | Self::Shuffle if hosts < 2 || !hosts.is_power_of_two() => {
                return Err("a number of hosts that is a power of two");
            }
            Self::BitReverse => (0..hosts)
                .map(|host| host.reverse_bits() >> (usize::BITS - hosts.ilog2()))
                .collect(),
            Self::Shuffle => (0..hosts).map(|host| host * 2 % hosts + host * 2 / hosts).collect(),
            Self::Tornado => onward(|k| k.div_ceil(2) - 1),
            Self::Neighbor => onward(|_| 1),
            Self::BitComplement => (0..hosts).rev().collect(),
            Self::Permutation => {
                let mut partners: Vec<_> = (0..hosts).collect();
                // Sattolo's shuffle makes one cycle, so no host is left with itself.
                (1..hosts).rev().for_each(|i| partners.swap(i, rng.below(i as u64) as usize));
                partners
            }
            Self::Shift => {
                let pod = hosts_per_pod.ok_or("a fat-tree, a leaf-spine or a Dragonfly")?;
                (0..hosts).map(|host| (host + pod) % hosts).collect()
            }
        };
        Ok(Some(partners.into_iter().map(HostId::new).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::plan;

    fn partners(topology: &str, pattern: Pattern) -> Vec<usize> {
        let partners = plan(topology).unwrap().partners(pattern, "name").unwrap().unwrap();
        partners.into_iter().map(HostId::index).collect()
    }

    #[test]
    fn host_10_at_2_1_has_the_textbook_partners() {
        let patterns =
            [Pattern::Transpose, Pattern::Tornado, Pattern::BitComplement, Pattern::Neighbor];
        let found = patterns.map(|pattern| partners("kind='torus', dims=[8,8]", pattern)[10]);
        assert_eq!(found, [1 + 8 * 2, 5 + 8 * 4, 5 + 8 * 6, 3 + 8 * 2]);
        assert_eq!(partners("kind='fat-tree', k=4", Pattern::Shift)[13], 1);
        let patterns = [Pattern::Transpose, Pattern::BitReverse, Pattern::Shuffle];
        let found = patterns.map(|pattern| partners("kind='fat-tree', k=4", pattern)[0b1011]);
        assert_eq!(found, [0b1110, 0b1101, 0b0111]);
    }

    #[test]
    fn a_permutation_leaves_no_host_out() {
        let mut partners = partners("kind='fat-tree', k=4", Pattern::Permutation);
        assert!(partners.iter().enumerate().all(|(host, &partner)| host != partner));
        partners.sort_unstable();
        assert!(partners.into_iter().eq(0..16));
    }
}
