//! The accounting of packets: how many the adapters refused, and how many are still in flight.

use std::collections::BTreeMap;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::original::Encapsulation;

use serde::{Deserialize, Serialize};

use xorfabric_proto::table::Common;
use xorfabric_proto::wire::coding::{Envelope, Message, Piece};
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::order;
use xorfabric_proto::wire::{parity, rate, repair};

use super::merge::Merge;
use super::shard::Shard;
use super::status::Answers;
use crate::gf256::xor_into;
use crate::measure::add_each;
use crate::node::{Label, Node, strip_int};

/// Counts of packets, by [`Label`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accounting {
    /// The packets that met a full queue at their own adapter, by label.
    pub refused: Vec<u64>,
    /// The packets that are queued, on a link, or in a group that can still be decoded, by label.
    pub in_flight: Vec<u64>,
    /// The payloads of the coded frames that have yet to be counted. The frames of one group may lie in several shards.
    coded: Vec<Vec<u8>>,
    /// The packets with parity's shim that have yet to be counted. Their destination may have restored them already.
    spread: Vec<Vec<u8>>,
}

/// Returns the label of a `packet`, which has the fabric's headers if it is `in_fabric`.
fn label_of(common: &Common, label: Label, packet: &[u8], in_fabric: bool) -> Option<usize> {
    let mut packet = packet.to_vec();
    let int = common.int.filter(|_| in_fabric);
    let start = int.map_or(0, |int| strip_int(&mut packet, int, |_| {}));
    let has_shim = in_fabric && common.parity.is_some();
    let start = start + if has_shim { parity::remove(&mut packet[start..]) } else { 0 };
    let has_shim = in_fabric && common.rate_control.is_some();
    let start = start + if has_shim { rate::remove(&mut packet[start..]) } else { 0 };
    let has_shim = in_fabric && common.reordering.is_some();
    let start = start + if has_shim { order::remove(&mut packet[start..]) } else { 0 };
    let has_shim = in_fabric && common.repair.is_some();
    let start = start + if has_shim { repair::remove(&mut packet[start..]) } else { 0 };
    label(&packet[start..])
}

/// Returns the shim of a `packet` that parity has spread, and the packet's IP header.
fn spread<'a>(common: &Common, packet: &'a [u8]) -> Option<(parity::Shim, Packet<'a>)> {
    let at = Encapsulation::of(common).parity_shim_offset(packet)?;
    Some((parity::Shim::parse(&packet[at..])?.0, Packet::parse(packet)?))
}

/// Returns whether a node of `shard` has passed on what each of the `coded` payloads stands for. The spare piece of a
/// protected group may still be on its way then, and so may a packet that parity has restored.
pub(super) fn are_decoded(shard: &Shard, coded: &[Vec<u8>]) -> Answers {
    let is_decoded = |payload: &Vec<u8>| {
        if let Some((shim, packet)) = spread(&shard.common, payload) {
            let has_it = |node: &Node| matches!(node, Node::Adapter(adapter) if adapter.has_received(&packet, shim));
            return shard.nodes.iter().any(has_it);
        }
        let (_, Some((piece, _))) = contents(payload) else { return false };
        piece.protected
            && shard
                .nodes
                .iter()
                .any(|node| matches!(node, Node::Router(router) if router.has_released(&piece)))
    };
    Answers(coded.iter().map(is_decoded).collect())
}

impl Merge for Accounting {
    fn merge(&mut self, other: Self) {
        add_each(&mut self.refused, &other.refused);
        add_each(&mut self.in_flight, &other.in_flight);
        self.coded.extend(other.coded);
        self.spread.extend(other.spread);
    }
}

impl Accounting {
    pub(super) fn of(shard: &Shard) -> Self {
        let Shard { common, env, .. } = shard;
        let mut all = Self {
            refused: env.refused.clone(),
            in_flight: vec![0; env.refused.len()],
            ..Self::default()
        };
        for frame in env.pool.all_in_use() {
            match Header::parse(frame).map(|header| (header.lane.is_some(), header.ether_type)) {
                Some((false, ethernet::IPV4 | ethernet::IPV6)) => {
                    all.count(label_of(common, env.label, &frame[UNTAGGED_LEN..], false))
                }
                Some((true, ethernet::IPV4 | ethernet::IPV6 | ethernet::XORFABRIC)) => {
                    match contents(&frame[TAGGED_LEN..]) {
                        (packet, None) => all.count_in_fabric(common, env.label, packet),
                        _ => all.coded.push(frame[TAGGED_LEN..].to_vec()),
                    }
                }
                _ => {}
            }
        }
        all
    }

    /// Counts the packets that can still be decoded from the coded frames of all shards.
    pub(super) fn decode(
        mut self,
        common: &Common,
        label: Label,
        mut are_decoded: impl FnMut(&[Vec<u8>]) -> Answers,
    ) -> Self {
        let coded = std::mem::take(&mut self.coded);
        let Answers(is_decoded) = are_decoded(&coded);
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (payload, is_decoded) in coded.iter().zip(is_decoded) {
            if !is_decoded && let (bytes, Some((piece, is_coded))) = contents(payload) {
                groups
                    .entry((piece.span, piece.lane, piece.group))
                    .or_default()
                    .push((piece, is_coded, bytes));
            }
        }
        for packet in groups.values().flat_map(|pieces| packets(pieces)) {
            self.count_in_fabric(common, label, &packet);
        }
        let spread = std::mem::take(&mut self.spread);
        let Answers(is_restored) =
            if spread.is_empty() { Answers(Vec::new()) } else { are_decoded(&spread) };
        for (packet, _) in spread.iter().zip(is_restored).filter(|(_, is_restored)| !is_restored) {
            self.count(label_of(common, label, packet, true));
        }
        self
    }

    fn count_in_fabric(&mut self, common: &Common, label: Label, packet: &[u8]) {
        match spread(common, packet).map(|(shim, _)| shim.kind) {
            Some(parity::Kind::Data) => self.spread.push(packet.to_vec()),
            Some(_) => {}
            None => self.count(label_of(common, label, packet, true)),
        }
    }

    fn count(&mut self, label: Option<usize>) {
        if let Some(count) = label.and_then(|label| self.in_flight.get_mut(label)) {
            *count += 1;
        }
    }
}

/// Returns what the payload of a tagged frame carries. For a piece of a coded group, also returns the piece's header
/// and whether the piece takes the span rather than a decoding path.
fn contents(payload: &[u8]) -> (&[u8], Option<(Piece, bool)>) {
    let Some(envelope) = Envelope::parse(payload) else { return (payload, None) };
    let bytes = &payload[envelope.header_len()..envelope.whole_len()];
    match envelope.message {
        Message::Coded(piece) => (bytes, Some((piece, true))),
        Message::Recovery(_, piece) => (bytes, Some((piece, false))),
        _ => contents(bytes),
    }
}

/// Returns the packets that can still be recovered from these `pieces` of one group.
fn packets(pieces: &[(Piece, bool, &[u8])]) -> Vec<Vec<u8>> {
    let Piece { has_xor, count, .. } = pieces[0].0;
    let is_plain = |piece: &&(Piece, bool, &[u8])| !piece.1 || !has_xor;
    let mut packets: Vec<_> =
        pieces.iter().filter(is_plain).map(|piece| piece.2.to_vec()).collect();
    if packets.len() + 1 == usize::from(count)
        && let Some((.., sum)) = pieces.iter().find(|piece| !is_plain(piece))
    {
        let mut missing = sum.to_vec();
        packets.iter().for_each(|packet| xor_into(&mut missing, packet));
        packets.push(missing);
    }
    packets
}
