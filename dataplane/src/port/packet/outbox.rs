//! The frames that a packet socket has yet to send. Toward a host with offloads, packets of one TCP stream that are
//! queued together leave as one frame. No packet waits for another.

use std::io::IoSlice;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use smallvec::SmallVec;
use xorfabric_proto::wire::offload::{LONGEST_HEADERS, Merge, Work};
use zerocopy::IntoBytes;

use crate::pool::{Frame, Pool};
use crate::port::{BATCH, Flushed, sys};

const CAPACITY: usize = 2 * BATCH;

/// The headers that precede the bytes from the pool, in a message to a host with offloads.
#[derive(Clone, Copy)]
struct Start {
    work: Work,
    headers: [u8; LONGEST_HEADERS],
    headers_len: usize,
    frames: usize,
}

pub(super) struct Outbox {
    frames: Vec<Frame>,
    /// The headers of each message in a flush, or `None` without offloads.
    starts: Option<Vec<Start>>,
    pub(super) refused: u64,
}

impl Outbox {
    pub(super) fn new(offloads: bool) -> Self {
        let starts = offloads.then(|| Vec::with_capacity(CAPACITY));
        Self { frames: Vec::with_capacity(CAPACITY), starts, refused: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame, is_urgent: bool) -> Result<(), Frame> {
        if self.frames.len() >= CAPACITY + if is_urgent { BATCH } else { 0 } {
            return Err(frame);
        }
        self.frames.push(frame);
        Ok(())
    }

    #[inline]
    pub(super) fn flush(&mut self, socket: &OwnedFd, pool: &mut Pool) -> Flushed {
        if self.frames.is_empty() {
            return Flushed::default();
        }
        let (done, refused) = match &mut self.starts {
            None => send_plain(socket, pool, &self.frames),
            Some(starts) => send_merged(socket, pool, &self.frames, starts),
        };
        self.finish(pool, done, refused)
    }

    pub(super) fn refuse_all(&mut self, pool: &mut Pool) -> Flushed {
        self.finish(pool, self.frames.len(), self.frames.len())
    }

    #[inline]
    fn finish(&mut self, pool: &mut Pool, done: usize, refused: usize) -> Flushed {
        self.frames.drain(..done).for_each(|frame| pool.free(frame));
        self.refused += refused as u64;
        Flushed { sent: done - refused, refused }
    }
}

#[inline]
fn send_plain(socket: &OwnedFd, pool: &Pool, frames: &[Frame]) -> (usize, usize) {
    let mut parts = SmallVec::<[_; CAPACITY]>::new();
    parts.extend(frames.iter().map(|frame| IoSlice::new(pool.bytes(frame))));
    send(socket, parts.chunks(1).map(|message| (message, 1)))
}

fn send_merged(
    socket: &OwnedFd,
    pool: &Pool,
    frames: &[Frame],
    starts: &mut Vec<Start>,
) -> (usize, usize) {
    let mut bodies = SmallVec::<[&[u8]; CAPACITY]>::new();
    starts.clear();
    while let [first, rest @ ..] = &frames[bodies.len()..] {
        let (index, headers) = (bodies.len(), [0; LONGEST_HEADERS]);
        let mut start = Start { work: Work::default(), headers, headers_len: 0, frames: 1 };
        bodies.push(pool.bytes(first));
        if let Some(mut merge) = Merge::new(pool.bytes(first)) {
            bodies.extend(rest.iter().map_while(|frame| merge.add(pool.bytes(frame))));
            start.frames = bodies.len() - index;
            if start.frames > 1 {
                bodies[index] = merge.first_payload();
                (start.work, start.headers_len) = merge.emit(&mut start.headers);
            }
        }
        starts.push(start);
    }

    let (mut parts, mut bodies) = (SmallVec::<[_; 3 * CAPACITY]>::new(), bodies.iter());
    for start in &*starts {
        parts
            .extend([start.work.as_bytes(), &start.headers[..start.headers_len]].map(IoSlice::new));
        parts.extend(bodies.by_ref().take(start.frames).map(|body| IoSlice::new(body)));
    }
    let messages = starts
        .iter()
        .scan(&parts[..], |rest, start| Some((rest.split_off(..2 + start.frames)?, start.frames)));
    send(socket, messages)
}

/// Sends `messages` until the socket's buffer is full. Each message comes with the number of frames that it holds.
/// Returns how many frames were sent or refused, and how many of those the interface refused.
#[inline]
fn send<'a>(
    socket: &OwnedFd,
    mut messages: impl Iterator<Item = (&'a [IoSlice<'a>], usize)> + Clone,
) -> (usize, usize) {
    let (mut done, mut refused) = (0, 0);
    while let Some((_, frames)) = messages.clone().next() {
        let count = match sys::send_messages(socket, messages.clone().map(|message| message.0)) {
            Ok(0) | Err(Errno::AGAIN | Errno::INTR) => break,
            Ok(count) => count,
            Err(_) => {
                refused += frames;
                1
            }
        };
        done += messages.by_ref().take(count).map(|message| message.1).sum::<usize>();
    }
    (done, refused)
}
