//! One stream at one end: the loops that send, receive and time it.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::Socket;
use xorfabric_dataplane::Recorder;
use xorfabric_proto::Time;

use super::protocol::{HEADER_LEN, Test, Totals, now};
use crate::traffic::Seen;

/// The longest time that a waiting loop takes to notice that it must stop.
pub(super) const LOOK_EVERY: Time = Time::millis(20);
/// The least time between two echoes, so that they add little load.
const ECHO_GAP: Time = Time::micros(500);

pub(super) struct Meter {
    pub(super) totals: Totals,
    pub(super) latency: Recorder,
    /// The number of datagrams that the intervals so far have counted as received or lost.
    pub(super) reported: u64,
}

pub(super) struct Stream<'a> {
    pub(super) socket: &'a Socket,
    test: &'a Test,
    start: Time,
    meter: Mutex<Meter>,
}

/// Returns whether the failed call may simply be retried. For UDP that includes a closed port and a full queue.
fn is_passing(error: &io::Error, test: &Test) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        || test.is_udp
            && matches!(Errno::from_io_error(error), Some(Errno::CONNREFUSED | Errno::NOBUFS))
}

fn fields(header: &[u8; HEADER_LEN]) -> (u64, Time) {
    let both = u128::from_be_bytes(*header);
    ((both >> 64) as u64, Time::nanos(both as u64))
}

impl<'a> Stream<'a> {
    pub(super) fn new(socket: &'a Socket, test: &'a Test, start: Time) -> io::Result<Self> {
        socket.set_read_timeout(Some(LOOK_EVERY.into()))?;
        socket.set_write_timeout(Some(LOOK_EVERY.into()))?;
        Ok(Self {
            socket,
            test,
            start,
            meter: Mutex::new(Meter {
                totals: Totals::default(),
                latency: Recorder::fine(),
                reported: 0,
            }),
        })
    }

    pub(super) fn meter(&self) -> MutexGuard<'_, Meter> {
        self.meter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends so many `blocks`, but only for the test's duration, or until it is told to `stop`. A paced block is stamped
    /// with when it was due.
    pub(super) fn send(&self, blocks: u64, stop: &AtomicBool) -> io::Result<()> {
        let _ = rustix::thread::set_current_timer_slack(1.try_into().ok());
        let (test, mut block, mut written, mut count) =
            (self.test, vec![0; self.test.length], 0, 0u64);
        let gap = (test.bps > 0).then(|| test.length as f64 * 8e9 / test.bps as f64);
        while let now = now()
            && now < self.start + test.duration
            && count < blocks
            && !stop.load(Ordering::Relaxed)
        {
            let due = gap.map_or(now, |gap| self.start + Time::nanos((count as f64 * gap) as u64));
            if due > now {
                std::thread::sleep((due - now).min(LOOK_EVERY).into());
                continue;
            } else if written == 0 {
                block[..HEADER_LEN]
                    .copy_from_slice([count, due.as_nanos()].map(u64::to_be_bytes).as_flattened());
            }
            match rustix::net::send(self.socket, &block[written..], SendFlags::NOSIGNAL)
                .map_err(io::Error::from)
            {
                Ok(len) => {
                    written = (written + len) % test.length;
                    count += u64::from(written == 0);
                    let totals = &mut self.meter().totals;
                    (totals.bytes, totals.packets, totals.expected) =
                        (totals.bytes + len as u64, count, count);
                }
                Err(error) if is_passing(&error, test) => {}
                Err(error) => return Err(error),
            }
        }
        // A paced block takes its whole gap, or a few of them would show a rate above the one that was asked for.
        let paced = gap.map_or(Time::ZERO, |gap| Time::nanos((count as f64 * gap) as u64));
        let end = self.start + paced.min(test.duration);
        while count == blocks && now() < end && !stop.load(Ordering::Relaxed) {
            std::thread::sleep((end - now()).min(LOOK_EVERY).into());
        }
        self.meter().totals.end = (now() - self.start).min(test.duration);
        if test.is_udp { Ok(()) } else { self.socket.shutdown(Shutdown::Write) }
    }

    /// Reads until the stream ends or `stop` is set. `take` gets the time, the number of bytes that have arrived, and
    /// the headers that those bytes complete. Over TCP the headers are `length` bytes apart.
    fn read(
        &self,
        length: usize,
        stop: &AtomicBool,
        mut take: impl FnMut(Time, usize, &[[u8; HEADER_LEN]]),
    ) -> io::Result<()> {
        let (mut socket, mut buffer, mut headers) = (self.socket, vec![0; 256 << 10], Vec::new());
        let (mut header, mut offset) = ([0; HEADER_LEN], 0);
        while !stop.load(Ordering::Relaxed) {
            let len = match socket.read(&mut buffer) {
                Ok(0) if !self.test.is_udp => break,
                Ok(len) if !self.test.is_udp || len == length => len,
                Err(error) if !is_passing(&error, self.test) => return Err(error),
                _ => continue,
            };
            let mut rest = &buffer[..len];
            while let Some(part) =
                rest.split_off(..rest.len().min(length - offset)).filter(|part| !part.is_empty())
            {
                header.iter_mut().skip(offset).zip(part).for_each(|(to, from)| *to = *from);
                headers.extend(
                    (offset < HEADER_LEN && offset + part.len() >= HEADER_LEN).then_some(header),
                );
                offset = (offset + part.len()) % length;
            }
            take(now(), len, &headers);
            headers.clear();
        }
        Ok(())
    }

    /// Receives and counts the stream. Unless latency `is_one_way`, headers are echoed so that the
    /// sender can time them.
    pub(super) fn receive(&self, is_one_way: bool, stop: &AtomicBool) -> io::Result<()> {
        let (mut seen, mut transit, mut echo_at, mut owed) =
            (Seen::default(), None, Time::ZERO, Vec::new());
        self.read(self.test.length, stop, |now, len, headers| {
            let Meter { totals, latency, reported } = &mut *self.meter();
            for (number, due) in headers.iter().map(fields) {
                if self.test.is_udp && !seen.insert(number) {
                    totals.duplicated += 1;
                    return;
                }
                totals.out_of_order += u64::from(number < totals.expected);
                totals.late += u64::from(number < *reported);
                (totals.packets, totals.expected) =
                    (totals.packets + 1, totals.expected.max(number.saturating_add(1)));
                // RFC 3550, section 6.4.1.
                let latest = now.as_nanos().wrapping_sub(due.as_nanos());
                let change = transit
                    .replace(latest)
                    .map_or(0, |before| (latest.wrapping_sub(before) as i64).unsigned_abs());
                totals.jitter_ns += (change as f64 - totals.jitter_ns) / 16.0;
                if is_one_way {
                    latency.record((now - due).as_nanos());
                }
            }
            (totals.bytes, totals.end) = (totals.bytes + len as u64, now - self.start);
            if let Some(header) =
                headers.first().filter(|_| !is_one_way && now >= echo_at && owed.is_empty())
            {
                (owed, echo_at) = (header.to_vec(), now + ECHO_GAP);
            }
            if !owed.is_empty() {
                owed.drain(
                    ..rustix::net::send(
                        self.socket,
                        &owed,
                        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
                    )
                    .unwrap_or(0),
                );
            }
        })
    }

    /// Records the RTT of each header that the receiver echoes.
    pub(super) fn time_echoes(&self, stop: &AtomicBool) -> io::Result<()> {
        self.read(HEADER_LEN, stop, |now, _, headers| {
            headers.iter().for_each(|header| {
                self.meter().latency.record((now - fields(header).1).as_nanos())
            });
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixDatagram;

    use super::*;
    use crate::PerfOptions;

    #[test]
    fn loss_duplication_and_reordering_are_each_counted_exactly() {
        let (test, stop) = (
            PerfOptions { udp: true, ..PerfOptions::default() }.test().unwrap(),
            AtomicBool::new(false),
        );
        let (near, far) = UnixDatagram::pair().unwrap();
        let socket = Socket::from(OwnedFd::from(far));
        let stream = Stream::new(&socket, &test, now()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| stream.receive(true, &stop));
            for number in [0, 1, 4, 2, 3, 3, 4, 4, 6, 9] {
                near.send([number, now().as_nanos()].map(u64::to_be_bytes).as_flattened()).unwrap();
            }
            (0..1000)
                .take_while(|_| stream.meter().totals.expected < 10)
                .for_each(|_| std::thread::sleep(LOOK_EVERY.into()));
            stop.store(true, Ordering::Relaxed);
        });
        let Totals { bytes, packets, expected, out_of_order, duplicated, .. } =
            stream.meter().totals;
        assert_eq!([bytes, expected - packets, out_of_order, duplicated], [7 * 16, 3, 2, 3]);
    }
}
