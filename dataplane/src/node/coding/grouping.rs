//! Chooses which packets of a window are coded together.
//!
//! The window is cut into as few groups as can hold it, so that it is drained at the full rate, and no
//! flow is reordered. Among those cuts, the best wastes the fewest byte-hops. A group wastes the detours
//! of all its packets but the longest, to the best decoder that they all pass, and the padding of
//! each to the longest. Finding the best cut is NP-hard, so a greedy one is improved by exchanges.

use xorfabric_proto::spans::MAX_SPANS;

/// The most packets that grouping looks at.
pub(super) const WINDOW: usize = 16;
const IMPOSSIBLE: u32 = 1 << 26;

/// A set of packets of a window, with a bit for each.
pub(super) type Set = u16;

/// What grouping knows of a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Candidate {
    pub(super) len: u16,
    /// The spans that the packet can ride, with a bit for each.
    pub(super) spans: u8,
    /// The packet's flow. Packets of one flow keep their order.
    pub(super) flow: u32,
}

/// The byte-hops that a recovery packet wastes on the shortest path around one span.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Price {
    pub(super) per_byte: u32,
    pub(super) per_piece: u32,
}

pub(super) fn members(mut set: Set) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let member = (set != 0).then(|| set.trailing_zeros() as usize % WINDOW);
        set &= set.wrapping_sub(1);
        member
    })
}

/// The sums from which a group's waste follows.
#[derive(Clone, Copy)]
struct Tally {
    count: u32,
    bytes: u32,
    longest: u32,
    spans: u8,
}

impl Tally {
    const EMPTY: Self = Self { count: 0, bytes: 0, longest: 0, spans: u8::MAX };

    #[inline]
    fn with(self, Candidate { len, spans, .. }: Candidate) -> Self {
        let (bytes, longest) = (self.bytes + u32::from(len), self.longest.max(len.into()));
        Self { count: self.count + 1, bytes, longest, spans: self.spans & spans }
    }
}

pub(super) struct Grouper<'a> {
    packets: [Candidate; WINDOW],
    /// For each packet, the previous packet of its flow, if there is one.
    after: [Set; WINDOW],
    all: Set,
    prices: &'a [Price; MAX_SPANS],
}

impl<'a> Grouper<'a> {
    /// Creates a grouper for up to [`WINDOW`] packets, given in the order of their queue.
    pub(super) fn new(
        window: impl Iterator<Item = Candidate>,
        prices: &'a [Price; MAX_SPANS],
    ) -> Self {
        let mut grouper =
            Self { packets: [Candidate::default(); WINDOW], after: [0; WINDOW], all: 0, prices };
        for (index, packet) in (0..WINDOW).zip(window) {
            let before =
                grouper.packets[..index].iter().rposition(|other| other.flow == packet.flow);
            (grouper.packets[index], grouper.after[index]) =
                (packet, before.map_or(0, |at| 1 << at));
            grouper.all |= 1 << index;
        }
        grouper
    }

    #[inline]
    fn tally(&self, group: Set) -> Tally {
        members(group).fold(Tally::EMPTY, |tally, member| tally.with(self.packets[member]))
    }

    /// Returns the least waste of a group, in byte-hops, and the span that achieves it.
    #[inline]
    fn price(&self, Tally { count, bytes, longest, spans }: Tally) -> (u32, usize) {
        let of_span = |span: usize| {
            let Price { per_byte, per_piece } = self.prices[span % MAX_SPANS];
            ((bytes - longest) * per_byte + (count - 1) * per_piece + count * longest - bytes, span)
        };
        if count < 2 {
            (0, 0)
        } else {
            members(spans.into()).map(of_span).min().unwrap_or((IMPOSSIBLE, 0))
        }
    }

    #[inline]
    fn waste(&self, group: Set) -> u32 {
        self.price(self.tally(group)).0
    }

    /// Returns the span that `group` should ride.
    pub(super) fn span(&self, group: Set) -> usize {
        self.price(self.tally(group)).1
    }

    /// Returns the group of the first packet, with at most `most` packets. Only this group is sent now: the rest are
    /// cut afresh, together with the packets that arrive in the meantime.
    pub(super) fn first_group(&self, most: usize) -> Set {
        let twins = self.twins(most);
        if twins.count_ones() as usize == most || twins == self.all {
            return twins;
        }
        let (mut cut, mut groups, mut left) = ([0; WINDOW], 0, self.all);
        while left != 0 {
            cut[groups] = self.greedy_group(left, most);
            left &= !cut[groups];
            groups += 1;
        }
        // The first group must not shrink just because it lacks a partner now, and others have room.
        let count = self.all.count_ones() as usize;
        let least = cut[0].count_ones().min((count - (count.div_ceil(most) - 1) * most) as u32);
        while self.improve(&mut cut[..groups], (least, most as u32)) {}
        cut[0]
    }

    /// Returns the first packet and up to `most` - 1 like it in length and spans. No other group would waste less.
    fn twins(&self, most: usize) -> Set {
        let (head, mut group) = (self.packets[0], 1);
        for index in members(self.all & !1) {
            let Candidate { len, spans, .. } = self.packets[index];
            let is_twin = len == head.len
                && spans & head.spans == head.spans
                && (spans == head.spans || head.spans & 1 == 0);
            if is_twin && self.after[index] & !group == 0 && Set::count_ones(group) < most as u32 {
                group |= 1 << index;
            }
        }
        group
    }

    /// Returns a group that starts with the first packet in `left`, and grows by whichever packet adds the least waste.
    fn greedy_group(&self, left: Set, most: usize) -> Set {
        let mut group = left & left.wrapping_neg();
        let mut tally = self.tally(group);
        for _ in 1..most {
            let rest = left & !group;
            let free = members(rest).filter(|&index| self.after[index] & rest == 0);
            match free.map(|index| (self.price(tally.with(self.packets[index])).0, index)).min() {
                Some((..IMPOSSIBLE, index)) => {
                    (group, tally) = (group | 1 << index, tally.with(self.packets[index]));
                }
                _ => break,
            }
        }
        group
    }

    /// Returns whether the groups of `cut` can be sent in some order, starting with the first, that reorders no flow.
    fn keeps_order(&self, cut: &[Set]) -> bool {
        let is_free = |group: Set, sent: Set| {
            members(group).all(|member| self.after[member] & !(sent | group) == 0)
        };
        let mut sent = cut[0];
        while let Some(next) = cut.iter().find(|&&group| group & !sent != 0 && is_free(group, sent))
        {
            sent |= next;
        }
        is_free(cut[0], 0) && cut.iter().all(|group| group & !sent == 0)
    }

    /// For each pair of groups, makes the best swap of two packets or move of one. Returns whether anything changed. No
    /// group grows beyond `most` packets. The first group keeps its first packet, and at least `least` packets.
    fn improve(&self, cut: &mut [Set], (least, most): (u32, u32)) -> bool {
        let mut has_changed = false;
        for (a, b) in (1..cut.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let (first, second) = (cut[a], cut[b]);
            let mut best = (self.waste(first) + self.waste(second), 0);
            let singles = |group: Set| members(group & !1).map(|member| 1 << member).chain([0]);
            for moved in singles(first).flat_map(|out| singles(second).map(move |into| out | into))
            {
                let sizes = [first ^ moved, second ^ moved].map(Set::count_ones);
                if sizes[0].max(sizes[1]) > most || a == 0 && sizes[0] < least {
                    continue;
                }
                (cut[a], cut[b]) = (first ^ moved, second ^ moved);
                let waste = self.waste(cut[a]) + self.waste(cut[b]);
                if waste < best.0 && self.keeps_order(cut) {
                    best = (waste, moved);
                }
            }
            (cut[a], cut[b]) = (first ^ best.1, second ^ best.1);
            has_changed |= best.1 != 0;
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::random::Rng;

    use super::*;

    /// The span sets of the next router and of a tree of decoders beyond it. A deeper decoder has a shorter detour.
    const BRANCHES: [u8; 6] = [0b1, 0b11, 0b101, 0b1011, 0b1_0011, 0b10_0101];

    fn prices() -> [Price; MAX_SPANS] {
        [(2, 3), (1, 3), (1, 3), (0, 3), (0, 3), (0, 3), (0, 0), (0, 0)]
            .map(|(per_byte, hops)| Price { per_byte, per_piece: hops * 31 })
    }

    /// Returns the total waste of the groups that a router would send, one after another.
    fn as_sent(window: &[Candidate], most: usize) -> u32 {
        let (prices, mut left, mut waste, mut groups) = (prices(), window.to_vec(), 0, 0);
        while !left.is_empty() {
            let grouper = Grouper::new(left.iter().copied(), &prices);
            let group = grouper.first_group(most);
            assert!(
                group & 1 == 1
                    && group.count_ones() as usize <= most
                    && grouper.keeps_order(&[group])
            );
            (waste, groups) = (waste + grouper.waste(group), groups + 1);
            left = members(grouper.all & !group).map(|member| left[member]).collect();
        }
        assert_eq!(groups, window.len().div_ceil(most));
        waste
    }

    /// Returns the least waste of all cuts into the fewest groups, in any order that reorders no flow.
    fn optimum(window: &[Candidate], most: usize) -> u32 {
        let prices = prices();
        let grouper = Grouper::new(window.iter().copied(), &prices);
        let sets = || 0..=grouper.all;
        let wastes: Vec<_> = sets().map(|set| grouper.waste(set)).collect();
        let mut least: Vec<_> = sets().map(|sent| if sent == 0 { 0 } else { IMPOSSIBLE }).collect();
        for _ in 0..window.len().div_ceil(most) {
            let with_one_more = |sent: Set| {
                let subsets =
                    std::iter::successors(Some(sent), |&set| (set != 0).then(|| (set - 1) & sent));
                let groups = subsets.filter(|group| group.count_ones() as usize <= most);
                let all = groups
                    .map(|group| least[usize::from(sent & !group)] + wastes[usize::from(group)]);
                if grouper.keeps_order(&[sent]) { all.min().unwrap() } else { IMPOSSIBLE }
            };
            least = sets().map(with_one_more).collect();
        }
        least[usize::from(grouper.all)]
    }

    #[test]
    fn it_comes_within_a_tenth_of_the_exact_optimum_on_average() {
        let mut rng = Rng::new(1, "windows", 0);
        let mut below = |limit: usize| rng.below(limit as u64) as usize;
        let mut ratio = |number: usize| {
            let flows: Vec<_> =
                (0..2 + below(9)).map(|_| BRANCHES[below(BRANCHES.len())]).collect();
            let (count, most) = (5 + below(6), 2 + below(3));
            let packet = |_| {
                let len = if number.is_multiple_of(2) {
                    64 + below(1437)
                } else {
                    [64, 576, 1500][below(3)]
                };
                let flow = below(flows.len());
                Candidate { len: len as u16, spans: flows[flow], flow: flow as u32 }
            };
            let window: Vec<_> = (0..count).map(packet).collect();
            f64::from(as_sent(&window, most)) / f64::from(optimum(&window, most))
        };
        let mut ratios: Vec<_> = (0..1000).map(&mut ratio).collect();
        ratios.sort_by(f64::total_cmp);
        let mean = ratios.iter().sum::<f64>() / 1000.0;
        println!(
            "mean {mean:.3}, median {:.3}, p99 {:.2}, worst {:.2}",
            ratios[500], ratios[990], ratios[999]
        );
        assert!(ratios[0] >= 1.0 && mean <= 1.1, "{mean}");
    }

    #[test]
    fn packets_join_those_of_their_own_size_and_decoder() {
        let group = |packets: &[(u16, u8)]| {
            let window =
                (0..).zip(packets).map(|(flow, &(len, spans))| Candidate { len, spans, flow });
            let prices = prices();
            let grouper = Grouper::new(window, &prices);
            (grouper.first_group(2), grouper.span(grouper.first_group(2)))
        };
        assert_eq!(
            group(&[(100, 0b1011), (1500, 0b1011), (1500, 0b1011), (90, 0b1011)]),
            (0b1001, 3)
        );
        assert_eq!(group(&[(900, 0b11), (900, 0b101), (900, 0b11), (900, 0b101)]), (0b101, 1));
        assert_eq!(group(&[(900, 0b10), (900, 0b101), (900, 0b1)]).0, 0b1, "no span is common");
    }
}
