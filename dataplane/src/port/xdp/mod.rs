//! AF_XDP, as in the kernel's `af_xdp` document.

mod copying;
mod in_place;
#[cfg(test)]
mod late_driver;
mod ring;
mod socket;

use std::io;

pub(crate) use self::copying::CopyingSocket;
pub(crate) use self::in_place::{InPlaceSocket, umem_pool};
#[cfg(test)]
pub(crate) use self::late_driver::LateDriver;
use super::bpf::Redirect;
use super::{NetDevice, index_of};

/// The bytes that the kernel keeps free in each chunk, before a received frame.
const CHUNK_HEADROOM: usize = 256;
/// The longest frame, in bytes, that fits a veth's page. A longer one is split over chunks, which needs Linux 6.6.
const LONGEST_WHOLE_FRAME: usize = 3500;
/// The largest chunk size in bytes. No chunk may be larger than the smallest page.
const LARGEST_CHUNK: usize = 4096;
/// The most chunks of one frame.
const MOST_PARTS: usize = 5;

/// Our XDP program on one interface. It stays attached until this is dropped.
pub(crate) struct XdpProgram {
    redirect: Redirect,
    /// The interface's index.
    index: u32,
    /// Whether a frame may take several chunks.
    fragments: bool,
    /// Whether the program runs in the driver.
    pub(crate) is_native: bool,
}

impl XdpProgram {
    /// Attaches the program for frames of up to `max_frame` bytes: in the driver if that takes it, unless it
    /// `is_generic`. Some drivers offer zero copy only once they have a program.
    pub(crate) fn attach(nic: &NetDevice, max_frame: usize, is_generic: bool) -> io::Result<Self> {
        let (index, fragments) = (index_of(&nic.name)?, max_frame > LONGEST_WHOLE_FRAME);
        let mut redirect = Redirect::load(nic.queues, fragments)?;
        let is_native = redirect.attach(index, is_generic)?;
        Ok(Self { redirect, index, fragments, is_native })
    }
}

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
