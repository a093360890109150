use std::net::IpAddr;

use clap::{ArgGroup, Args};
use xorfabric_lab::{Error, PerfOptions, Registry};

/// Measure throughput and latency between two hosts, with iperf3's flags
#[derive(Args)]
#[command(group(ArgGroup::new("role").required(true)))]
pub(crate) struct Perf {
    /// Wait for tests, on all addresses unless -B names one
    #[arg(short, long, group = "role")]
    server: bool,
    /// Run a test against this server
    #[arg(short, long, value_name = "HOST", group = "role")]
    client: Option<String>,
    /// The server's port
    #[arg(short, long, default_value_t = 5201)]
    port: u16,
    /// The address of this end
    #[arg(short = 'B', long, value_name = "ADDRESS")]
    bind: Option<IpAddr>,
    /// Use only IPv4
    #[arg(short = '4', long, conflicts_with = "version6")]
    version4: bool,
    /// Use only IPv6
    #[arg(short = '6', long)]
    version6: bool,
    /// Seconds between reports, or 0 for none
    #[arg(short, long, value_name = "SECONDS", default_value_t = 1.0)]
    interval: f64,
    /// Print one JSON document for each test
    #[arg(short = 'J', long)]
    json: bool,
    /// Serve one test, and exit
    #[arg(short = '1', long, conflicts_with = "client")]
    one_off: bool,
    /// Use UDP, not TCP
    #[arg(short, long, conflicts_with = "server")]
    udp: bool,
    /// Bits of payload a second for each stream, as in 50M; 0 is no limit [default: 0, or 1M for UDP]
    #[arg(short, long, alias = "bandwidth", value_name = "RATE", conflicts_with = "server")]
    bitrate: Option<String>,
    /// Seconds for which to send
    #[arg(short, long, value_name = "SECONDS", default_value_t = 10.0, conflicts_with = "server")]
    time: f64,
    /// Bytes to send on all streams together, in place of -t, as in 100M
    #[arg(short = 'n', long, value_name = "BYTES", conflicts_with_all = ["server", "time"])]
    bytes: Option<String>,
    /// Blocks or datagrams to send on all streams together, in place of -t
    #[arg(short = 'k', long, value_name = "N", conflicts_with_all = ["server", "time", "bytes"])]
    blockcount: Option<String>,
    /// Bytes of a block or datagram [default: 128K, or the path's MSS for UDP]
    #[arg(short, long, value_name = "BYTES", conflicts_with = "server")]
    length: Option<String>,
    /// The number of streams
    #[arg(short = 'P', long, value_name = "N", default_value_t = 1, conflicts_with = "server")]
    parallel: usize,
    /// Let the server send
    #[arg(short = 'R', long, conflicts_with = "server")]
    reverse: bool,
    /// The DSCP of the streams: 0 to 63, or a name such as AF31
    #[arg(long, conflicts_with = "server")]
    dscp: Option<String>,
    /// TCP's congestion control
    #[arg(short = 'C', long, value_name = "NAME", conflicts_with = "server")]
    congestion: Option<String>,
    /// Measure round trips even where both ends share a clock
    #[arg(long, conflicts_with = "server")]
    round_trip: bool,
}

impl Perf {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        xorfabric_lab::perf(&PerfOptions {
            client: self.client,
            port: self.port,
            bind: self.bind,
            ipv6: (self.version4 || self.version6).then_some(self.version6),
            interval: self.interval,
            json: self.json,
            one_off: self.one_off,
            udp: self.udp,
            bitrate: self.bitrate,
            time: self.time,
            bytes: self.bytes,
            blocks: self.blockcount,
            length: self.length,
            parallel: self.parallel,
            reverse: self.reverse,
            dscp: self.dscp,
            congestion: self.congestion,
            round_trip: self.round_trip,
        })
    }
}
