//! The messages of each collective under each algorithm.

use serde::{Deserialize, Serialize};

/// What a collective does with the ranks' buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Op {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
}

/// Who sends to whom in a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Algorithm {
    Ring,
    Tree,
    HalvingDoubling,
    Direct,
    InNetwork,
}

impl Op {
    /// Returns the factor from `size` over time to the bus bandwidth, as NCCL's tests define it.
    pub(crate) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => others,
            Self::Broadcast => 1.0,
        }
    }

    pub(crate) fn has_tree(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast)
    }
}

/// One message. Its sender starts it when it has received all its own messages of earlier steps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub(super) step: usize,
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) bytes: u64,
}

/// A collective among the ranks below `ranks`, of which there are at least two.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) op: Op,
    pub(crate) algorithm: Algorithm,
    pub(crate) ranks: usize,
    pub(crate) size: u64,
    /// For a broadcast by `tree`, the senders and receivers. Each rank receives before it sends.
    pub(crate) edges: Vec<[usize; 2]>,
}

/// One step in which each rank sends so many blocks to the peer that its own number gives.
struct Exchange {
    peer: Box<dyn Fn(usize) -> usize>,
    blocks: usize,
}

impl Shape {
    /// Returns the bytes of one rank's part of the buffer. The last part is padded.
    fn block(&self) -> u64 {
        self.size.div_ceil(self.ranks as u64)
    }

    /// Returns whether routers combine the ranks' packets. A rank's message is then its whole part in a round.
    pub(crate) fn is_in_network(&self) -> bool {
        self.algorithm == Algorithm::InNetwork
    }

    /// Returns the number of messages in one round.
    pub(crate) fn message_count(&self) -> usize {
        let (ranks, steps) = (self.ranks, self.distances().count());
        let phases = if self.op == Op::AllReduce { 2 } else { 1 };
        match (self.op, self.algorithm) {
            (_, Algorithm::InNetwork) => ranks,
            (Op::Broadcast, Algorithm::HalvingDoubling) => ranks - 1 + ranks * steps,
            (Op::Broadcast, _) => ranks - 1,
            (_, Algorithm::Tree) => 4 * (ranks - 1),
            (_, Algorithm::HalvingDoubling) => phases * ranks * steps,
            (_, Algorithm::Ring | Algorithm::Direct) => phases * ranks * (ranks - 1),
        }
    }

    /// Returns the bytes of each message and the most slices worth cutting it into, if a rank can pass a slice on
    /// while it receives the next.
    pub(crate) fn pipeline(&self) -> Option<(u64, usize)> {
        match (self.op, self.algorithm) {
            (Op::Broadcast, Algorithm::Ring) => Some((self.size, 16 * self.ranks)),
            (Op::Broadcast, Algorithm::Tree) => Some((self.size, 64)),
            (_, Algorithm::Tree) => Some((self.size.div_ceil(2), 64)),
            (Op::AllToAll, _)
            | (_, Algorithm::HalvingDoubling | Algorithm::Direct | Algorithm::InNetwork) => None,
            (_, Algorithm::Ring) => Some((self.block(), 2)),
        }
    }

    /// Returns whether a rank sends one message after another. In a scatter it has the data for all at once, and the
    /// first is the most urgent.
    pub(super) fn sends_in_turn(&self) -> bool {
        (self.op, self.algorithm) == (Op::Broadcast, Algorithm::HalvingDoubling)
    }

    /// Returns the messages of each channel. Channels run side by side, and do not wait for each other.
    pub(super) fn channels(&self) -> Vec<Vec<Message>> {
        let ranks = self.ranks;
        let messages = match (self.op, self.algorithm) {
            (_, Algorithm::InNetwork) => (0..ranks)
                .map(|from| Message { step: 0, from, to: (from + 1) % ranks, bytes: self.size })
                .collect(),
            (Op::Broadcast, Algorithm::Ring) => {
                down_a_tree(ranks, (1..ranks).map(|to| [to - 1, to]), self.size)
            }
            (Op::Broadcast, Algorithm::Direct) => {
                down_a_tree(ranks, (1..ranks).map(|to| [0, to]), self.size)
            }
            (Op::Broadcast, Algorithm::Tree) => {
                down_a_tree(ranks, self.edges.iter().copied(), self.size)
            }
            (Op::Broadcast, Algorithm::HalvingDoubling) => self.scatter_and_gather(),
            (_, Algorithm::Tree) => return self.double_binary_tree(),
            (_, Algorithm::Direct) => self.direct(),
            (_, Algorithm::Ring) => self.in_steps(0, self.ring()),
            (Op::AllToAll, _) => self.in_steps(0, self.bruck()),
            (Op::AllGather, _) => self.in_steps(0, self.doubling()),
            (Op::ReduceScatter, _) => self.in_steps(0, self.halving()),
            (Op::AllReduce, _) => self.in_steps(0, self.halving().chain(self.doubling())),
        };
        vec![messages]
    }

    fn in_steps(&self, first: usize, steps: impl Iterator<Item = Exchange>) -> Vec<Message> {
        let of_step = |(step, Exchange { peer, blocks })| {
            let bytes = self.block() * blocks as u64;
            (0..self.ranks).map(move |from| Message { step, from, to: peer(from), bytes })
        };
        (first..).zip(steps).flat_map(of_step).collect()
    }

    /// Returns the powers of two below the number of ranks.
    fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.ranks.next_power_of_two().ilog2()).map(|bit| 1 << bit)
    }

    fn shift(&self, by: usize, blocks: usize) -> Exchange {
        let ranks = self.ranks;
        Exchange { peer: Box::new(move |rank| (rank + by) % ranks), blocks }
    }

    /// Passes blocks to the next rank. All-to-all has nothing to pass on, and sends one rank further in each step.
    fn ring(&self) -> impl Iterator<Item = Exchange> {
        let phases = if self.op == Op::AllReduce { 2 } else { 1 };
        (1..=phases * (self.ranks - 1))
            .map(|step| self.shift(if self.op == Op::AllToAll { step } else { 1 }, 1))
    }

    /// Returns one step of recursive doubling or halving. Unless the ranks are a power of two, it is Bruck's step
    /// `by` so many ranks, which sends the same bytes in all.
    fn exchange(&self, distance: usize, by: usize) -> Exchange {
        match self.ranks.is_power_of_two() {
            true => Exchange { peer: Box::new(move |rank| rank ^ distance), blocks: distance },
            false => self.shift(by, distance.min(self.ranks - distance)),
        }
    }

    fn doubling(&self) -> impl Iterator<Item = Exchange> {
        self.distances().map(|distance| self.exchange(distance, self.ranks - distance))
    }

    fn halving(&self) -> impl Iterator<Item = Exchange> {
        self.distances().rev().map(|distance| self.exchange(distance, distance))
    }

    /// Bruck's all-to-all: a block moves in the steps for which its distance has a bit.
    fn bruck(&self) -> impl Iterator<Item = Exchange> {
        self.distances()
            .map(|bit| self.shift(bit, (0..self.ranks).filter(|far| far & bit != 0).count()))
    }

    /// Each rank sends each other rank a block at once. An all-reduce does so twice.
    fn direct(&self) -> Vec<Message> {
        let (ranks, bytes) = (self.ranks, self.block());
        let pairs =
            (1..ranks).flat_map(|by| (0..ranks).map(move |from| (from, (from + by) % ranks)));
        let of_step = |step| pairs.clone().map(move |(from, to)| Message { step, from, to, bytes });
        (0..if self.op == Op::AllReduce { 2 } else { 1 }).flat_map(of_step).collect()
    }

    /// Van de Geijn's broadcast: a binomial scatter from rank 0, and then an all-gather.
    fn scatter_and_gather(&self) -> Vec<Message> {
        let mut all = Vec::new();
        for (step, distance) in self.distances().rev().enumerate() {
            all.extend((distance..self.ranks).step_by(2 * distance).map(|to| {
                let bytes = self.block() * distance.min(self.ranks - to) as u64;
                Message { step, from: to - distance, to, bytes }
            }));
        }
        all.extend(self.in_steps(self.distances().count(), self.doubling()));
        all
    }

    /// The all-reduce of Sanders et al. and of NCCL: two binary trees each reduce and then broadcast half of the
    /// buffer, and the leaves of one are the inner ranks of the other.
    fn double_binary_tree(&self) -> Vec<Vec<Message>> {
        let ranks = self.ranks;
        // The ranks are in order from left to right, below rank 0. So the odd ranks are leaves.
        let parent = |rank: usize| {
            let bit = 1 << rank.trailing_zeros();
            Some((rank ^ bit) | bit << 1).filter(|&up| up < ranks).unwrap_or(rank ^ bit)
        };
        let mut children: Vec<_> = (1..ranks).collect();
        children.sort_by_key(|rank| std::cmp::Reverse(rank.trailing_zeros()));
        let edges = children.iter().map(|&rank| [parent(rank), rank]);
        let down = down_a_tree(ranks, edges, self.size.div_ceil(2));
        let depth = down.iter().map(|message| message.step + 1).max().unwrap_or(0);
        let up = down.iter().map(|&Message { step, from, to, bytes }| Message {
            step: depth - 1 - step,
            from: to,
            to: from,
            bytes,
        });
        let later = down.iter().map(|&message| Message { step: depth + message.step, ..message });
        let first: Vec<_> = up.chain(later).collect();
        let twin =
            |rank| if ranks.is_multiple_of(2) { ranks - 1 - rank } else { (rank + 1) % ranks };
        let second =
            first.iter().map(|&own| Message { from: twin(own.from), to: twin(own.to), ..own });
        vec![second.collect(), first]
    }
}

/// Returns the messages that take so many `bytes` along `edges`. The edge to a rank comes before those from it.
fn down_a_tree(ranks: usize, edges: impl Iterator<Item = [usize; 2]>, bytes: u64) -> Vec<Message> {
    let mut depths = vec![0; ranks];
    let message = |[from, to]: [usize; 2]| {
        depths[to] = depths[from] + 1;
        Message { step: depths[from], from, to, bytes }
    };
    edges.map(message).collect()
}

#[cfg(test)]
mod tests {
    use super::Algorithm::{Direct, HalvingDoubling, Ring, Tree};
    use super::Op::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
    use super::*;

    fn shapes() -> impl Iterator<Item = Shape> {
        let ops = [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast].into_iter();
        let pairs = ops.flat_map(|op| [Ring, Tree, HalvingDoubling, Direct].map(|own| (op, own)));
        let fitting = pairs.filter(|&(op, algorithm)| algorithm != Tree || op.has_tree());
        fitting.flat_map(|(op, algorithm)| {
            (2..=33).map(move |ranks| {
                let edges = (1..ranks).map(|to| [(to - 1) / 2, to]).collect();
                Shape { op, algorithm, ranks, size: 1000 * ranks as u64, edges }
            })
        })
    }

    #[test]
    fn every_rank_hears_from_all_whose_data_it_needs() {
        for shape in shapes() {
            let channels = shape.channels();
            assert_eq!(channels.iter().flatten().count(), shape.message_count(), "{shape:?}");
            for mut messages in channels {
                messages.sort_by_key(|message| message.step);
                let mut heard: Vec<u64> = (0..shape.ranks).map(|rank| 1 << rank).collect();
                for step in messages.chunk_by(|a, b| a.step == b.step) {
                    let before = heard.clone();
                    assert!(step.iter().all(|own| own.from != own.to && own.bytes > 0));
                    step.iter().for_each(|own| heard[own.to] |= before[own.from]);
                }
                let needed = if shape.op == Broadcast { 1 } else { (1 << shape.ranks) - 1 };
                assert!(heard.iter().all(|heard| heard & needed == needed), "{shape:?}");
            }
        }
    }

    #[test]
    fn the_bytes_are_those_of_the_textbooks() {
        for shape in shapes() {
            let (ranks, size) = (shape.ranks as u64, shape.size);
            let mut sent = vec![0; shape.ranks];
            shape.channels().iter().flatten().for_each(|own| sent[own.from] += own.bytes);
            let (total, most) = (sent.iter().sum::<u64>(), *sent.iter().max().unwrap());
            let bus = (size as f64 * shape.op.bus_factor(shape.ranks)).round() as u64;
            match (shape.op, shape.algorithm) {
                (Broadcast, HalvingDoubling) => assert_eq!(sent[0], 2 * (size - 1000)),
                (Broadcast, _) => assert_eq!(total, size * (ranks - 1)),
                (_, Tree) => assert!(total == bus * ranks && most <= 2 * size, "{shape:?}"),
                (AllToAll, HalvingDoubling) => {
                    assert_eq!(
                        most,
                        (0..ranks).map(|far| 1000 * u64::from(far.count_ones())).sum::<u64>()
                    )
                }
                _ => assert_eq!((total, most), (bus * ranks, bus), "{shape:?}"),
            }
        }
    }
}
