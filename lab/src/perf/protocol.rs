//! The control protocol between client and server: a line of JSON for each message, on a TCP connection of its own.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use xorfabric_deploy::TcpState;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, Type};
use xorfabric_dataplane::Distribution;
use xorfabric_proto::{Invalid, Time};

pub(super) const VERSION: u32 = 2;
/// The bytes of the header that starts each block or datagram: its sequence number, and the time when it was due.
pub(super) const HEADER_LEN: usize = 16;
/// How long an end waits for a response that takes no work.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_MESSAGE: usize = 1 << 17;
pub(super) const LONGEST_TEST: Time = Time::millis(86_400_000);

/// How much all streams of a test send together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Amount {
    Bytes(u64),
    Blocks(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Test {
    pub(super) is_udp: bool,
    /// The payload rate of each stream in bits per second, or 0 for no limit.
    pub(super) bps: u64,
    pub(super) duration: Time,
    /// What is sent, if the test ends with that and not with its duration.
    pub(super) amount: Option<Amount>,
    pub(super) length: usize,
    pub(super) streams: usize,
    pub(super) is_reverse: bool,
    pub(super) dscp: u8,
    pub(super) congestion: Option<String>,
}

impl Test {
    /// Checks the test's parameters. The key of an error is the client's flag.
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let longest = if self.is_udp { 65_507 } else { 1 << 20 };
        let (flag, cause, remedy) = match self {
            _ if !(Time::millis(1)..=LONGEST_TEST).contains(&self.duration) => {
                ("-t", "a test cannot take that long", "give 0.001 to 86400 seconds".into())
            }
            _ if !(HEADER_LEN..=longest).contains(&self.length) => (
                "-l",
                "that length cannot be sent",
                format!("give {HEADER_LEN} to {longest} bytes"),
            ),
            Self { streams: 0 | 129.., .. } => {
                ("-P", "there cannot be so many streams", "give 1 to 128".into())
            }
            Self { dscp: 64.., .. } => {
                ("--dscp", "there is no such code point", "give 0 to 63".into())
            }
            Self { is_udp: true, congestion: Some(_), .. } => {
                ("-C", "UDP has no congestion control", "leave out one of `-C` and `-u`".into())
            }
            _ => return Ok(()),
        };
        Err(Invalid::new(flag, cause, remedy))
    }

    /// Returns the most blocks that the stream with this `index` sends. As in iperf3, bytes are rounded up to whole blocks.
    pub(super) fn blocks_of(&self, index: usize) -> u64 {
        let all = match self.amount {
            None => return u64::MAX,
            Some(Amount::Bytes(bytes)) => bytes.div_ceil(self.length as u64),
            Some(Amount::Blocks(blocks)) => blocks,
        };
        all / self.streams as u64 + u64::from((index as u64) < all % self.streams as u64)
    }

    /// Creates a socket for one of the test's streams.
    pub(super) fn socket(&self, domain: Domain) -> io::Result<Socket> {
        let socket =
            Socket::new(domain, if self.is_udp { Type::DGRAM } else { Type::STREAM }, None)?;
        self.configure(&socket).map(|()| socket)
    }

    pub(super) fn configure(&self, socket: &Socket) -> io::Result<()> {
        let tos = u32::from(self.dscp) << 2;
        // A socket for IPv6 may carry IPv4 too.
        socket.set_tos_v4(tos)?;
        if socket.domain()? == Domain::IPV6 {
            socket.set_tclass_v6(tos)?;
        }
        if self.is_udp {
            // Only root may go past the machine's limit.
            return rustix::net::sockopt::set_socket_recv_buffer_size_force(socket, 8 << 20)
                .or_else(|_| socket.set_recv_buffer_size(8 << 20));
        }
        socket.set_tcp_nodelay(true)?;
        let Some(name) = &self.congestion else { return Ok(()) };
        socket.set_tcp_congestion(name.as_bytes()).map_err(|error| {
            io::Error::other(format!("cannot use the congestion control `{name}`: {error}"))
        })
    }
}

/// What one end has counted of one stream, or of all streams together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    /// The payload bytes that were sent or received.
    pub(super) bytes: u64,
    pub(super) packets: u64,
    /// The number of packets that this end knows to have been sent.
    pub(super) expected: u64,
    pub(super) out_of_order: u64,
    /// The datagrams that arrived only after an interval had counted them as lost.
    pub(super) late: u64,
    pub(super) duplicated: u64,
    pub(super) jitter_ns: f64,
    pub(super) retransmits: u64,
    /// The time at which the stream ended or was last active, from the start of the test.
    pub(super) end: Time,
    pub(super) latency: Distribution,
    pub(super) connection: Extremes,
}

/// The windows and RTTs that a TCP sender's kernel has reported at the ends of the intervals.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Extremes {
    pub(super) max_cwnd_bytes: u64,
    pub(super) max_receiver_window_bytes: u64,
    pub(super) min_rtt_us: u64,
    pub(super) max_rtt_us: u64,
    rtt_sum_us: u64,
    samples: u64,
}

impl Extremes {
    pub(super) fn add(&mut self, state: &TcpState) {
        self.max_cwnd_bytes = self.max_cwnd_bytes.max(state.cwnd_bytes);
        self.max_receiver_window_bytes =
            self.max_receiver_window_bytes.max(state.receiver_window_bytes);
        self.min_rtt_us =
            if self.samples == 0 { state.rtt_us } else { self.min_rtt_us.min(state.rtt_us) };
        self.max_rtt_us = self.max_rtt_us.max(state.rtt_us);
        self.rtt_sum_us += state.rtt_us;
        self.samples += 1;
    }

    pub(super) fn mean_rtt_us(&self) -> u64 {
        self.rtt_sum_us / self.samples.max(1)
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    /// The client's first message. Under UDP it has the port of each stream.
    Hello {
        version: u32,
        test: Test,
        ports: Vec<u16>,
    },
    Refused(String),
    /// The server's response to `Hello`, with the name of the server's clock and its current time in nanoseconds.
    Accepted {
        cookie: u64,
        clock: Option<String>,
        now: u64,
    },
    /// The first message on each TCP stream.
    Join {
        cookie: u64,
    },
    Start {
        is_one_way: bool,
    },
    Go,
    /// Ends the test early.
    Stop,
    /// The sender has finished. The values are the number of datagrams that it sent on each stream.
    Sent(Vec<u64>),
    /// One end's totals: an entry for each stream, and last their sum. The receiver sends its totals first.
    Totals(Vec<Totals>),
}

impl Message {
    pub(super) fn send(&self, mut to: &TcpStream) -> io::Result<()> {
        to.write_all((serde_json::to_string(self)? + "\n").as_bytes())
    }

    /// Reads one message, and no byte beyond it.
    pub(super) fn receive(mut from: &TcpStream) -> io::Result<Self> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while line.last() != Some(&b'\n')
            && line.len() < LONGEST_MESSAGE
            && line.first().is_none_or(|first| b"{\"".contains(first))
        {
            from.read_exact(&mut byte).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => io::Error::other("the other end does not answer"),
                _ => io::Error::other("the other end has gone"),
            })?;
            line.push(byte[0]);
        }
        serde_json::from_slice(&line)
            .map_err(|_| io::Error::other("the other end is not `xorfabric perf` of this version"))
    }

    /// Returns the error for a message that was not expected. For `Refused`, the error is the other end's reason.
    pub(super) fn out_of_turn(self) -> io::Error {
        io::Error::other(if let Self::Refused(why) = self {
            why
        } else {
            "the other end spoke out of turn".into()
        })
    }
}

/// Configures a connection for control messages: blocking, with timeouts and without Nagle's algorithm.
pub(super) fn prepare(control: &TcpStream) -> io::Result<()> {
    control.set_nodelay(true)?;
    SockRef::from(control).set_nonblocking(false)?;
    control.set_write_timeout(Some(PATIENCE))?;
    control.set_read_timeout(Some(PATIENCE))
}

/// Returns a name for this process's monotonic clock. Two processes with the same name read the same time.
pub(super) fn clock_name() -> Option<String> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()? + &offsets)
}

pub(super) fn now() -> Time {
    let now = clock_gettime(ClockId::Monotonic);
    Time::nanos(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
}

pub(super) struct Session {
    pub(super) test: Test,
    pub(super) control: TcpStream,
    pub(super) sockets: Vec<Socket>,
    pub(super) is_client: bool,
    pub(super) is_sender: bool,
    pub(super) is_one_way: bool,
}
