//! The packets that an engine refused, and those that are still inside it.

use std::collections::BTreeMap;

use xorfabric_proto::wire::coding::{Message, Piece};
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::repair;

use super::whole::Whole;
use crate::node::{strip_int, xor_into};

/// Counts of packets, by [`Label`](super::Label).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Census {
    /// Those that met a full queue at their own adapter.
    pub refused: Vec<u64>,
    /// Those that are queued, on a link, or in an XOR that can still be decoded.
    pub inside: Vec<u64>,
}

impl Census {
    pub(super) fn of(whole: Whole) -> Self {
        let (network, env) = (whole.0[0], &whole.0[0].env);
        let mut inside = vec![0; env.refused.len()];
        let mut count = |packet: &[u8], in_fabric: bool| {
            let mut packet = packet.to_vec();
            let int = network.common.int.filter(|_| in_fabric);
            let start = int.map_or(0, |int| strip_int(&mut packet, int.udp_port, |_| {}));
            let has_shim = in_fabric && network.common.repair.is_some();
            let start = start + if has_shim { repair::remove(&mut packet[start..]) } else { 0 };
            if let Some(count) =
                (env.label)(&packet[start..]).and_then(|label| inside.get_mut(label))
            {
                *count += 1;
            }
        };

        // For each XOR group: its pieces that are missing, whether the XOR is among those that are not,
        // and the XOR of those.
        let mut groups = BTreeMap::new();
        let mut gather = |piece: Piece, is_sum: bool, bytes: &[u8]| {
            let key = (piece.origin, piece.lane, piece.group);
            let (missing, has_sum, sum) =
                groups.entry(key).or_insert((i32::from(piece.count), false, Vec::new()));
            sum.resize(sum.len().max(bytes.len()), 0);
            xor_into(sum, bytes);
            (*missing, *has_sum) = (*missing - 1, *has_sum | is_sum);
        };
        // The spare piece of a group may still be on its way when all its packets have gone on.
        let is_surplus = |piece: Piece| {
            let decoder = whole
                .port((piece.origin.0.into(), piece.origin.1))
                .and_then(|port| whole.decoder(port.peer));
            decoder.is_some_and(|(decoder, _)| {
                piece.protected && decoder.has_released(piece.lane, piece.group)
            })
        };

        for frame in whole.0.iter().flat_map(|network| network.env.pool.all_in_use()) {
            match Header::parse(frame).map(|header| (header.lane.is_some(), header.ether_type)) {
                Some((false, ethernet::IPV4 | ethernet::IPV6)) => {
                    count(&frame[UNTAGGED_LEN..], false)
                }
                Some((true, ethernet::IPV4 | ethernet::IPV6)) => count(&frame[TAGGED_LEN..], true),
                Some((true, ethernet::XORFABRIC)) => {
                    let Some(message) = Message::parse(&frame[TAGGED_LEN..]) else { continue };
                    let Some(len) = message.packet_len() else { continue };
                    let bytes = &frame[TAGGED_LEN + message.header_len()..][..len];
                    if let Message::Coded(piece) | Message::Recovery(_, piece) = message
                        && piece.xor
                    {
                        if is_surplus(piece) {
                            continue;
                        }
                        gather(piece, matches!(message, Message::Coded(_)), bytes);
                    }
                    if !matches!(message, Message::Coded(Piece { xor: true, .. })) {
                        count(bytes, true);
                    }
                }
                _ => {}
            }
        }
        groups
            .values()
            .filter(|(missing, has_sum, _)| *missing == 0 && *has_sum)
            .for_each(|(.., packet)| count(packet, true));
        let refused =
            |label: usize| whole.0.iter().map(|network| network.env.refused[label]).sum::<u64>();
        Self { refused: (0..inside.len()).map(refused).collect(), inside }
    }
}
