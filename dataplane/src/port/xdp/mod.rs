//! AF_XDP, as in the kernel's `af_xdp` document.

mod copying;
mod in_place;
mod ring;
mod socket;

use std::io;

pub(crate) use self::copying::CopyingSocket;
pub(crate) use self::in_place::{InPlaceSocket, umem_pool};
use super::bpf::Redirect;

/// The bytes that the kernel keeps free in each chunk, before a received frame.
const CHUNK_HEADROOM: usize = 256;
/// The longest frame, in bytes, that fits a veth's page. A longer one is split over chunks, which needs Linux 6.6.
const LONGEST_WHOLE_FRAME: usize = 3500;
/// The largest chunk size in bytes. No chunk may be larger than the smallest page.
const LARGEST_CHUNK: usize = 4096;
/// The most chunks of one frame.
const MOST_PARTS: usize = 5;

fn chunk_size(max_frame: usize) -> usize {
    (CHUNK_HEADROOM + max_frame).next_power_of_two().clamp(LARGEST_CHUNK / 2, LARGEST_CHUNK)
}

/// Returns the most chunks that a frame of `len` bytes can take.
fn chunks_of(len: usize) -> usize {
    len.div_ceil(chunk_size(len) - CHUNK_HEADROOM)
}

pub(super) fn shortcomings() -> Vec<String> {
    socket::shortcomings().unwrap_or_default()
}

pub(super) fn check(max_frame: usize) -> io::Result<()> {
    Redirect::load(1, max_frame > LONGEST_WHOLE_FRAME)?;
    socket::raw_socket().map(drop)
}
