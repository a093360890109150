//! Encodes the packets of a group into pieces, and decodes them again.
//!
//! The code is systematic: one piece is the XOR of all packets, and the others are packets as they are. A group of k
//! packets has k or k + 1 pieces, and for so few no code restores more. All frames here are tagged and have no coding
//! message before their payload. A group's frames are ordered by their `index`.

use smallvec::SmallVec;
use xorfabric_proto::table::{Coding, Common, Int};
use xorfabric_proto::wire::coding::{Envelope, MAX_SPAN_TURNS, Message};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::int::{Hop, Stack};
use xorfabric_proto::wire::ip::{Marks, Packet};

use crate::gf256::xor_into;
use crate::node::telemetry;
use crate::pool::{Frame, Pool};

/// All packets or pieces of a group.
pub(crate) type Frames = Vec<Frame>;

/// XORs the payloads of the `others` into that of `sum`.
#[inline]
pub(super) fn xor_frames<'a>(
    pool: &mut Pool,
    sum: &Frame,
    others: impl Iterator<Item = &'a Frame>,
) {
    for other in others {
        let (sum, other) = pool.pair(sum, other);
        xor_into(&mut sum[TAGGED_LEN..], &other[TAGGED_LEN..]);
    }
}

/// What the routers inside a span would have done to each packet of a group.
#[derive(Default)]
pub(super) struct Ride {
    routers: u8,
    marked: bool,
    hops: SmallVec<[Hop; MAX_SPAN_TURNS]>,
}

impl Ride {
    /// Returns whether the coded frame has passed any router.
    #[inline]
    pub(super) fn is_far(&self) -> bool {
        self.routers > 0
    }
    /// Returns the ride of a coded `frame` that has this `envelope`.
    pub(super) fn of(envelope: &Envelope, frame: &[u8]) -> Self {
        Self {
            routers: envelope.turns as u8,
            marked: matches!(envelope.message, Message::Coded(piece) if piece.marked),
            hops: envelope.hops(&frame[TAGGED_LEN..]).take(MAX_SPAN_TURNS).collect(),
        }
    }
}

/// The coding settings of one router, shared by all its ports.
pub(crate) struct Codec {
    pub(super) settings: Coding,
    pub(super) int: Option<Int>,
    /// The longest packet, in bytes, that leaves room for coding's headers.
    pub(super) mtu: usize,
}

impl Codec {
    pub(crate) fn new(common: &Common, settings: Coding, mtu: usize) -> Self {
        Self { settings, int: common.int_md(), mtu }
    }

    /// Trims a restored packet to its own length, and applies the TTL, ECN mark and INT hops of its `ride`.
    #[inline]
    pub(super) fn finish(&self, pool: &mut Pool, frame: &Frame, ride: &Ride) {
        let mut view = pool.view(frame);
        let Some(packet) = Packet::parse(&view.bytes()[TAGGED_LEN..]) else { return };
        let int = self.int.filter(|_| !ride.hops.is_empty());
        let int = int.filter(|&int| Stack::parse(&packet, int).is_some());
        view.trim(0, TAGGED_LEN + packet.total_len());
        if ride.routers > 0 {
            let packet = &mut view.bytes_mut()[TAGGED_LEN..];
            Marks::take(packet).after(ride.routers, ride.marked).put(packet);
        }
        for (hop, int) in ride.hops.iter().filter_map(|hop| Some(hop).zip(int)) {
            telemetry::stamp(view.again(), self.mtu, hop, int);
        }
    }
}
