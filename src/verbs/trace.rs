use clap::Args;
use xorfabric_lab::persistent::{TraceOptions, trace};
use xorfabric_lab::{Error, Registry};

use super::Format;

/// Tell the story of the next packets in a running fabric, hop by hop
#[derive(Args)]
pub(crate) struct Trace {
    /// The fabric's name
    name: String,
    /// Only packets from this host
    #[arg(long, value_name = "HOST")]
    from: Option<String>,
    /// Only packets to this node
    #[arg(long, value_name = "NODE")]
    to: Option<String>,
    /// Only tcp, udp, icmp, or the IP protocol with this number
    #[arg(long)]
    protocol: Option<String>,
    /// Only packets from or to this port
    #[arg(long)]
    port: Option<u16>,
    /// Only packets of this class
    #[arg(long, value_parser = clap::value_parser!(u8).range(0..8))]
    class: Option<u8>,
    /// How many packets to show
    #[arg(short = 'c', long, default_value = "5", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    count: u16,
    /// End after this long, such as 10s, if not all have come
    #[arg(long, value_name = "TIME")]
    timeout: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Trace {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let options = TraceOptions {
            from: self.from,
            to: self.to,
            protocol: self.protocol,
            port: self.port,
            class: self.class,
            count: self.count.into(),
            timeout: self.timeout,
            json: self.format.json,
        };
        trace(registry, &self.name, &options)
    }
}
