//! The packets that an engine refused, and those that are still inside it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xorfabric_proto::gf256::xor_into;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::coding::{Envelope, Message, Piece};
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::order;
use xorfabric_proto::wire::{rate, repair};

use super::whole::Whole;
use crate::measure::add_each;
use crate::node::{Label, Node, segment_packets, strip_int};

/// Counts of packets, by [`Label`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Census {
    /// Those that met a full queue at their own adapter.
    pub refused: Vec<u64>,
    /// Those that are queued, on a link, or in a group that can still be decoded.
    pub inside: Vec<u64>,
}

/// What one process has of that. A group's pieces may lie in several.
#[derive(Serialize, Deserialize)]
pub(super) struct Remains {
    /// All but the groups.
    census: Census,
    /// The payload of each frame with a piece.
    pieces: Vec<Vec<u8>>,
}

/// The label of a `packet`, which has the fabric's headers if it is `in_fabric`.
fn label_of(common: &Common, label: Label, packet: &[u8], in_fabric: bool) -> Option<usize> {
    let mut packet = packet.to_vec();
    let int = common.int.filter(|_| in_fabric);
    let start = int.map_or(0, |int| strip_int(&mut packet, int, |_| {}));
    let has_shim = in_fabric && common.rate_control.is_some();
    let start = start + if has_shim { rate::remove(&mut packet[start..]) } else { 0 };
    let has_shim = in_fabric && common.reordering.is_some();
    let start = start + if has_shim { order::remove(&mut packet[start..]) } else { 0 };
    let has_shim = in_fabric && common.repair.is_some();
    let start = start + if has_shim { repair::remove(&mut packet[start..]) } else { 0 };
    label(&packet[start..])
}

impl Remains {
    pub(super) fn of(whole: Whole) -> Self {
        let (common, env) = (&whole.0[0].common, &whole.0[0].env);
        let refused =
            |label: usize| whole.0.iter().map(|network| network.env.refused[label]).sum::<u64>();
        let (labels, mut pieces) = (env.refused.len(), Vec::new());
        let mut census =
            Census { refused: (0..labels).map(refused).collect(), inside: vec![0; labels] };

        // The spare piece of a group may still be on its way when all its packets have gone on.
        let is_surplus = |piece: &Piece| {
            let routers = whole.0.iter().flat_map(|network| &network.nodes);
            piece.protected && { routers }
                .any(|node| matches!(node, Node::Router(router) if router.has_released(piece)))
        };
        for frame in whole.0.iter().flat_map(|network| network.env.pool.all_in_use()) {
            match Header::parse(frame).map(|header| (header.lane.is_some(), header.ether_type)) {
                Some((false, ethernet::IPV4 | ethernet::IPV6)) => {
                    census.count(label_of(common, env.label, &frame[UNTAGGED_LEN..], false));
                }
                Some((true, ethernet::IPV4 | ethernet::IPV6 | ethernet::XORFABRIC)) => {
                    match contents(&frame[TAGGED_LEN..]) {
                        (packet, None) => census.count(label_of(common, env.label, packet, true)),
                        (_, Some((piece, _))) if is_surplus(&piece) => {}
                        _ => pieces.push(frame[TAGGED_LEN..].to_vec()),
                    }
                }
                _ => {}
            }
        }
        Self { census, pieces }
    }
}

impl Census {
    pub(super) fn of(whole: Whole) -> Self {
        Self::join(&whole.0[0].common, whole.0[0].env.label, &[Remains::of(whole)])
    }

    pub(super) fn join(common: &Common, label: Label, all: &[Remains]) -> Self {
        let (mut census, mut groups) = (Self::default(), BTreeMap::<_, Vec<_>>::new());
        for Remains { census: own, pieces } in all {
            add_each(&mut census.refused, &own.refused);
            add_each(&mut census.inside, &own.inside);
            for (bytes, piece) in pieces.iter().map(|payload| contents(payload)) {
                let Some((piece, is_coded)) = piece else { continue };
                let group = groups.entry((piece.span, piece.lane, piece.group)).or_default();
                group.push((piece, is_coded, bytes));
            }
        }
        for packet in groups.values().flat_map(|pieces| packets(pieces)) {
            census.count(label_of(common, label, &packet, true));
        }
        census
    }

    fn count(&mut self, label: Option<usize>) {
        if let Some(count) = label.and_then(|label| self.inside.get_mut(label)) {
            *count += 1;
        }
    }
}

/// What the payload of a tagged frame carries. If that is a piece, it comes with its header, and with
/// whether it takes the span.
fn contents(payload: &[u8]) -> (&[u8], Option<(Piece, bool)>) {
    let Some(envelope) = Envelope::parse(payload) else { return (payload, None) };
    let bytes = &payload[envelope.header_len()..envelope.whole_len()];
    match envelope.message {
        Message::Coded(piece) => (bytes, Some((piece, true))),
        Message::Recovery(_, piece) => (bytes, Some((piece, false))),
        _ => contents(bytes),
    }
}

/// The packets that can still be had from these `pieces` of one group.
fn packets(pieces: &[(Piece, bool, &[u8])]) -> Vec<Vec<u8>> {
    let Piece { drain, count, .. } = pieces[0].0;
    if drain == Drain::Segment {
        let rows: Vec<_> = pieces.iter().map(|(piece, _, bytes)| (piece.index, *bytes)).collect();
        return segment_packets(count.into(), &rows);
    }
    let is_plain = |piece: &&(Piece, bool, &[u8])| !piece.1 || drain == Drain::Detour;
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
