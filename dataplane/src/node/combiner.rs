//! One router's part of an in-network collective: it adds its children's chunks, and copies each total back to them.
//!
//! Chunk c has slot c mod `slots`. A rank sends chunk c + `slots`/2 only once it has the total of c, and no total is made
//! before all ranks have sent their part. So when a later chunk claims a slot, all ranks have the total that it held.
//!
//! Only ranks have timers. A partial sum that comes again is never added. It shows that something was lost, and the
//! router does again whatever it has last done for that chunk.

use xorfabric_proto::overlay::Branch;
use xorfabric_proto::wire::reduction::{self, Header, Kind};
use xorfabric_proto::{PortId, Time};

#[derive(Default)]
struct Slot {
    chunk: u64,
    /// Whether each child's partial sum is in `sum`, and the number of children whose sums are.
    has_child: Vec<bool>,
    children: usize,
    ranks: u16,
    sum: Vec<u8>,
    is_total: bool,
    /// The router repeats nothing for this chunk before this time. After one loss, all ranks send their chunk again.
    quiet_until: Time,
}

impl Slot {
    fn clear(&mut self, chunk: u64) {
        self.has_child.fill(false);
        self.sum.clear();
        (self.chunk, self.children, self.ranks) = (chunk, 0, 0);
        (self.is_total, self.quiet_until) = (false, Time::ZERO);
    }
}

/// A packet that the router is to send.
pub(super) struct Outgoing<'a> {
    pub(super) port: PortId,
    pub(super) header: Header,
    pub(super) chunk: &'a [u8],
    /// Whether the packet only makes up for a loss.
    pub(super) is_repeat: bool,
}

pub(super) struct Combiner {
    pub(super) branch: Branch,
    /// The slots that have been used so far.
    slots: Vec<Slot>,
}

impl Combiner {
    pub(super) fn new(branch: Branch) -> Self {
        Self { branch, slots: Vec::new() }
    }

    /// Handles a packet that has come by `port`, and calls `send` for each that follows from it. Returns whether a chunk
    /// was added to a sum. A packet from an earlier tree is ignored, except that a rank's own chunk is good in any.
    pub(super) fn receive(
        &mut self,
        now: Time,
        (port, is_from_rank): (PortId, bool),
        (header, chunk): (Header, &[u8]),
        mut send: impl FnMut(Outgoing),
    ) -> bool {
        let Branch { group, tree, parent, children } = &self.branch;
        let child = children.iter().position(|&child| child == port);
        let is_of_tree = match header.kind {
            Kind::Partial => child.is_some() && (is_from_rank || header.tree == *tree),
            Kind::Total | Kind::Request => *parent == Some(port),
        };
        let place = (header.chunk % group.slots as u64) as usize;
        if !is_of_tree || self.slots.get(place).is_some_and(|slot| slot.chunk > header.chunk) {
            return false;
        }
        let blank = || Slot { has_child: vec![false; children.len()], ..Slot::default() };
        self.slots.resize_with(self.slots.len().max(place + 1), blank);
        let slot = &mut self.slots[place];
        // A parent that asks for a chunk whose total it has sent has been given a new tree since.
        if slot.chunk < header.chunk || header.kind == Kind::Request && slot.is_total {
            slot.clear(header.chunk);
        }
        let mut send = |slot: &Slot, kind, port, is_repeat| {
            let chunk = if kind == Kind::Request { &[][..] } else { &slot.sum };
            let header = Header { kind, tree: *tree, ranks: slot.ranks, ..header };
            send(Outgoing { port, header, chunk, is_repeat });
        };

        match (header.kind, child) {
            (Kind::Total, _) if slot.is_total => {}
            (Kind::Total, _) => {
                chunk.clone_into(&mut slot.sum);
                (slot.ranks, slot.is_total) = (header.ranks, true);
                children.iter().for_each(|&child| send(slot, Kind::Total, child, false));
            }
            (Kind::Partial, _) if slot.is_total => send(slot, Kind::Total, port, true),
            (Kind::Partial, Some(child)) if !slot.has_child[child] => {
                reduction::add(&mut slot.sum, chunk);
                slot.has_child[child] = true;
                slot.children += 1;
                slot.ranks = slot.ranks.saturating_add(header.ranks);
                match parent {
                    _ if slot.children < children.len() => {}
                    Some(parent) => send(slot, Kind::Partial, *parent, false),
                    None => {
                        slot.is_total = true;
                        children.iter().for_each(|&child| send(slot, Kind::Total, child, false));
                    }
                }
                return true;
            }
            _ if now < slot.quiet_until => {}
            _ => {
                slot.quiet_until = now + group.rtt / 2;
                let missing = children.iter().zip(&slot.has_child).filter(|(_, has)| !**has);
                missing.for_each(|(&child, _)| send(slot, Kind::Request, child, true));
                if let Some(parent) = parent.filter(|_| slot.children == children.len()) {
                    send(slot, Kind::Partial, parent, true);
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::overlay::Group;

    use super::*;

    const PARENT: usize = 9;

    /// Gives a router with the children 1 and 2 a packet of one word, and returns what it sends.
    fn give(
        combiner: &mut Combiner,
        port: usize,
        kind: Kind,
        chunk: u64,
        word: u8,
    ) -> Vec<(usize, Kind, Vec<u8>)> {
        let (header, mut sent) = (Header { kind, label: 0, chunk, tree: 7, ranks: 1 }, Vec::new());
        combiner.receive(Time::ZERO, (PortId::new(port), false), (header, &[word]), |own| {
            sent.push((own.port.index(), own.header.kind, own.chunk.to_vec()));
        });
        sent
    }

    fn combiner(tree: u32) -> Combiner {
        let group = Group { slots: 4, ..Group::default() };
        let (parent, children) = (Some(PortId::new(PARENT)), [1, 2].map(PortId::new).into());
        Combiner::new(Branch { group, tree, parent, children })
    }

    #[test]
    fn a_chunk_that_comes_again_is_not_added_again_and_makes_up_for_each_loss() {
        let router = &mut combiner(7);
        assert_eq!(give(router, 1, Kind::Partial, 0, 10), []);
        assert_eq!(give(router, 1, Kind::Partial, 0, 10), [(2, Kind::Request, vec![])]);
        assert_eq!(give(router, 2, Kind::Partial, 0, 5), [(PARENT, Kind::Partial, vec![15])]);
        assert_eq!(give(router, 2, Kind::Partial, 0, 5), [(PARENT, Kind::Partial, vec![15])]);
        assert_eq!(
            give(router, PARENT, Kind::Total, 0, 99),
            [1, 2].map(|to| (to, Kind::Total, vec![99]))
        );
        assert_eq!(give(router, 2, Kind::Partial, 0, 5), [(2, Kind::Total, vec![99])]);
    }

    #[test]
    fn a_late_packet_of_a_slots_earlier_chunk_or_of_another_tree_changes_nothing() {
        let router = &mut combiner(7);
        give(router, 1, Kind::Partial, 4, 10);
        assert_eq!(give(router, 2, Kind::Partial, 0, 77), []);
        assert_eq!(give(router, 3, Kind::Partial, 4, 77), []);
        assert_eq!(give(router, 2, Kind::Total, 4, 77), []);
        assert_eq!(give(router, 2, Kind::Partial, 4, 5), [(PARENT, Kind::Partial, vec![15])]);
        assert_eq!(router.slots.len(), 1);

        let other = &mut combiner(8);
        assert_eq!([1, 2].map(|port| give(other, port, Kind::Partial, 0, 1)), [[], []]);
    }
}
