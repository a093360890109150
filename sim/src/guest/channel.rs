//! The Unix sockets to a guest.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::{Patience, violation};

/// The wall-clock time after which a silent guest's [`Patience`] is asked.
const SILENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// The bytes of room for the descriptors that come with one message.
const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(2));

/// Waits until one of the `sockets` has a message or is closed, and returns its index.
pub(super) fn wait<const N: usize>(
    sockets: [BorrowedFd; N],
    patience: &mut dyn Patience,
) -> io::Result<usize> {
    let mut all = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN));
    for silences in 0.. {
        if !matches!(poll(&mut all, Some(&SILENCE)), Ok(0) | Err(Errno::INTR)) {
            break;
        }
        patience.on_silence(silences == 0)?;
    }
    Ok(all.iter().position(|socket| !socket.revents().is_empty()).unwrap_or(0))
}

/// Reads what has arrived into `bytes`. Returns its length, and the first descriptor that came with it.
///
/// A kernel writes each message in one piece, so nothing here ever waits for the rest of one.
pub(super) fn receive(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); ANCILLARY];
    let mut ancillary = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len = recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut ancillary, flags)?.bytes;
    if len == 0 {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    let descriptor = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((len, descriptor))
}

/// Sends one message, with these `descriptors`.
pub(super) fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); ANCILLARY];
    let mut ancillary = SendAncillaryBuffer::new(&mut room);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    match retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(bytes)], &mut ancillary, flags))? {
        len if len == bytes.len() => Ok(()),
        _ => Err(violation("no room for a reply")),
    }
}
