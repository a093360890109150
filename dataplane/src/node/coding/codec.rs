//! Encodes the packets of a group into pieces, and decodes them again. All frames here are tagged and have no coding
//! message before their payload. A group's frames are ordered by their `index`.

use smallvec::SmallVec;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::table::{Coding, Common, Int};
use xorfabric_proto::wire::coding::{Envelope, MAX_SEGMENT, MAX_SPAN_TURNS, Message};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::int::{Hop, Stack};
use xorfabric_proto::wire::ip::{Marks, Packet};

use crate::gf256::{Solution, Sums, xor_into};
use crate::node::telemetry;
use crate::pool::{Frame, Pool};

/// All packets or pieces of a group.
pub(crate) type Frames = SmallVec<[Frame; MAX_SEGMENT]>;
/// The pieces of a group by index, with `None` for each that has not arrived.
pub(super) type Arrivals = SmallVec<[Option<Frame>; MAX_SEGMENT]>;

const COLUMNS: [u8; MAX_SEGMENT] = {
    let (mut columns, mut index) = ([0; MAX_SEGMENT], 0);
    while index < MAX_SEGMENT {
        (columns[index], index) = (index as u8, index + 1);
    }
    columns
};

#[inline]
fn xor_frames<'a>(pool: &mut Pool, sum: &Frame, others: impl Iterator<Item = &'a Frame>) {
    for other in others {
        let (sum, other) = pool.pair(sum, other);
        xor_into(&mut sum[TAGGED_LEN..], &other[TAGGED_LEN..]);
    }
}

/// Solves for the `count` packets of a segment from as many `pieces`, each of which comes with its row.
fn solve<'a, 'b>(
    sums: &'a mut Sums,
    count: usize,
    pieces: impl Iterator<Item = (u8, &'b [u8])>,
) -> Option<Solution<'a>> {
    sums.reset(count);
    let add = |(row, piece): (u8, &[u8])| {
        sums.add_combination(row.into(), piece);
        row
    };
    let rows: SmallVec<[u8; MAX_SEGMENT]> = pieces.take(count).map(add).collect();
    sums.solve(&COLUMNS[..count], &rows)
}

/// Returns the `count` padded packets of a segment, or none if `pieces` are not enough. This function allocates.
pub(crate) fn segment_packets(count: usize, pieces: &[(u8, &[u8])]) -> Vec<Vec<u8>> {
    let len = pieces.iter().map(|piece| piece.1.len()).max().unwrap_or(0);
    let mut sums = Sums::new(len);
    let Some(solution) = solve(&mut sums, count, pieces.iter().copied()) else { return Vec::new() };
    let mut packets = vec![vec![0; len]; count];
    packets.iter_mut().enumerate().for_each(|(index, packet)| solution.write(index, packet));
    packets
}

/// What the routers inside a span would have done to each packet of a group.
#[derive(Default)]
pub(super) struct Ride {
    routers: u8,
    marked: bool,
    hops: SmallVec<[Hop; MAX_SPAN_TURNS]>,
}

impl Ride {
    /// Returns the ride of a coded `frame` that has this `envelope`.
    pub(super) fn of(envelope: &Envelope, frame: &[u8]) -> Self {
        Self {
            routers: envelope.turns as u8,
            marked: matches!(envelope.message, Message::Coded(piece) if piece.marked),
            hops: envelope.hops(&frame[TAGGED_LEN..]).take(MAX_SPAN_TURNS).collect(),
        }
    }
}

/// The coding settings and working memory of one router, shared by all its ports.
pub(crate) struct Codec {
    pub(super) settings: Coding,
    pub(super) int: Option<Int>,
    /// The longest packet, in bytes, that leaves room for coding's headers.
    pub(super) mtu: usize,
    sums: Sums,
}

impl Codec {
    pub(crate) fn new(common: &Common, settings: Coding, mtu: usize) -> Self {
        let mut sums = Sums::new(mtu);
        sums.reset(if settings.drain == Drain::Segment { settings.group } else { 0 });
        Self { settings, int: common.int_md(), mtu, sums }
    }

    /// Turns `frames` into pieces. The frame at index `coded` must be at least as long as every other. Under `xor` it
    /// may be a spare frame of zeros.
    #[inline]
    pub(super) fn combine(
        &mut self,
        pool: &mut Pool,
        drain: Drain,
        frames: &[Frame],
        coded: usize,
    ) {
        match (drain, frames.get(coded)) {
            (Drain::Xor, Some(sum)) => {
                xor_frames(pool, sum, frames[..coded].iter().chain(&frames[coded + 1..]));
            }
            (Drain::Segment, _) => {
                self.sums.reset(frames.len());
                for (column, frame) in frames.iter().enumerate() {
                    self.sums.add_packet(column, &pool.bytes(frame)[TAGGED_LEN..]);
                }
                for (row, frame) in frames.iter().enumerate() {
                    let row = self.sums.row(row);
                    let short = TAGGED_LEN + row.len() - pool.len(frame);
                    pool.grow_front(frame, short)[TAGGED_LEN..].copy_from_slice(row);
                }
            }
            _ => {}
        }
    }

    /// Turns at least `count` pieces into the packets, which may then have padding. Returns the piece that was not
    /// needed, if any. `coded` is the index of the piece that took the span, if it has arrived.
    #[inline]
    pub(super) fn restore(
        &mut self,
        pool: &mut Pool,
        drain: Drain,
        pieces: &mut Arrivals,
        count: usize,
        coded: Option<usize>,
    ) -> Option<Frame> {
        let missing = pieces[..count].iter().position(Option::is_none);
        if drain == Drain::Segment {
            let came =
                (0..).zip(pieces.iter()).filter_map(|(row, piece)| Some((row, piece.as_ref()?)));
            let solution = solve(
                &mut self.sums,
                count,
                came.map(|(row, frame)| (row, &pool.bytes(frame)[TAGGED_LEN..])),
            );

            for (index, frames) in (0..).step_by(2).zip(pieces[..count].chunks(2)) {
                match (&solution, frames) {
                    (Some(solution), [Some(a), Some(b)]) => {
                        let (a, b) = pool.pair(a, b);
                        solution.write_several(index, [&mut a[TAGGED_LEN..], &mut b[TAGGED_LEN..]]);
                    }
                    (Some(solution), [Some(last)]) => {
                        solution.write(index, &mut pool.bytes_mut(last)[TAGGED_LEN..])
                    }
                    _ => {}
                }
            }
        } else if let Some(coded) = coded.filter(|_| drain == Drain::Xor)
            && let Some(place) = missing.or(Some(coded).filter(|&coded| coded < count))
            && let Some(sum) = pieces[coded].take()
        {
            xor_frames(pool, &sum, pieces.iter().flatten());
            pieces[place] = Some(sum);
        }
        pieces[count].take()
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
