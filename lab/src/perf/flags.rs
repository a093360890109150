//! The flags, with iperf3's units and defaults.

use std::net::IpAddr;

use xorfabric_proto::Time;

use super::protocol::{self, Amount, Test};
use crate::Error;

const USUAL_TCP_BLOCK: usize = 128 << 10;
const USUAL_UDP_BPS: u64 = 1 << 20;

/// The flags of `perf`.
#[derive(Clone, Debug)]
pub struct PerfOptions {
    /// The server to test against. If this is `None`, the process runs as the server.
    pub client: Option<String>,
    /// The server's port.
    pub port: u16,
    /// The local address to bind to.
    pub bind: Option<IpAddr>,
    /// `Some(true)` to use only IPv6, `Some(false)` to use only IPv4, or `None` for either.
    pub ipv6: Option<bool>,
    /// Serve one test only.
    pub one_off: bool,
    /// Use UDP, not TCP.
    pub udp: bool,
    /// The payload rate of each stream in bits per second, as in `50M`. With 0 there is no limit.
    pub bitrate: Option<String>,
    /// The seconds for which to send.
    pub time: f64,
    /// The bytes to send on all streams together, as in `100M`, in place of `time`.
    pub bytes: Option<String>,
    /// The blocks or datagrams to send on all streams together, in place of `time`.
    pub blocks: Option<String>,
    /// The bytes of a block or datagram, as in `64K`.
    pub length: Option<String>,
    /// The number of streams.
    pub parallel: usize,
    /// Let the server send.
    pub reverse: bool,
    /// The seconds between reports, or 0 for none.
    pub interval: f64,
    /// Print one JSON document for each test.
    pub json: bool,
    /// The DSCP of the packets: a number, or a name such as `AF31`.
    pub dscp: Option<String>,
    /// The name of TCP's congestion control algorithm.
    pub congestion: Option<String>,
    /// Measure the RTT even where both ends share a clock.
    pub round_trip: bool,
}

impl Default for PerfOptions {
    fn default() -> Self {
        Self {
            client: None,
            port: 5201,
            bind: None,
            ipv6: None,
            one_off: false,
            udp: false,
            bitrate: None,
            time: 10.0,
            bytes: None,
            blocks: None,
            length: None,
            parallel: 1,
            reverse: false,
            interval: 1.0,
            json: false,
            dscp: None,
            congestion: None,
            round_trip: false,
        }
    }
}

/// Parses a number with an optional K, M, G or T, which multiplies it by a power of `base`. One of `units` may follow.
fn scaled(text: &str, base: f64, units: &[&str]) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let text = units.iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(&text);
    let power = ['k', 'm', 'g', 't']
        .iter()
        .position(|&letter| text.ends_with(letter))
        .map_or(0, |at| at + 1);
    let number = text[..text.len() - power.min(1)].parse::<f64>().ok()? * base.powi(power as i32);
    (number == 0.0 || (1.0..1e18).contains(&number)).then_some(number as u64)
}

/// Parses a DSCP, which is a number or a name from RFC 2474, 2597 or 3246.
fn dscp(text: &str) -> Option<u8> {
    match text.to_lowercase().as_bytes() {
        b"ef" => Some(46),
        [b'c', b's', class @ b'0'..=b'7'] => Some((class - b'0') << 3),
        [b'a', b'f', class @ b'1'..=b'4', drop @ b'1'..=b'3'] => {
            Some((class - b'0') << 3 | (drop - b'0') << 1)
        }
        [b'0', b'x', ..] => u8::from_str_radix(&text[2..], 16).ok(),
        _ => text.parse().ok(),
    }
}

fn read<T>(
    flag: &str,
    text: &Option<String>,
    parse: impl Fn(&str) -> Option<T>,
    remedy: &str,
) -> Result<Option<T>, Error> {
    let refuse = |text| Error::bad_input(format!("{flag}: it cannot be `{text}`"), remedy);
    text.as_deref().map(|text| parse(text).ok_or_else(|| refuse(text))).transpose()
}

impl PerfOptions {
    pub(super) fn interval(&self) -> Result<Time, Error> {
        match self.interval {
            0.0 => Ok(Time::NEVER),
            0.1..=60.0 => Ok(Time::nanos((self.interval * 1e9).round() as u64)),
            other => Err(Error::bad_input(
                format!("-i: it cannot be {other}"),
                "give 0.1 to 60 seconds, or 0 for no reports",
            )),
        }
    }

    /// Returns the test that the flags ask for. A UDP test without `-l` gets the shortest length, which the client
    /// later replaces with one that fits the path.
    pub(super) fn test(&self) -> Result<Test, Error> {
        let bps = read(
            "-b",
            &self.bitrate,
            |text| scaled(text, 1000.0, &["bit/s", "bps", "bit"]),
            "give bits a second, such as 50M",
        )?;
        let length = read(
            "-l",
            &self.length,
            |text| scaled(text, 1024.0, &[]),
            "give bytes, such as 1400 or 64K",
        )?;
        let count = |text: &str| scaled(text, 1024.0, &["b"]).filter(|&count| count > 0);
        let bytes = read("-n", &self.bytes, count, "give bytes, such as 5000 or 100M")?;
        let blocks = read("-k", &self.blocks, count, "give a number, such as 500 or 10K")?;
        let amount = bytes.map(Amount::Bytes).or(blocks.map(Amount::Blocks));
        let test = Test {
            amount,
            is_udp: self.udp,
            bps: bps.unwrap_or(if self.udp { USUAL_UDP_BPS } else { 0 }),
            duration: amount
                .map_or(Time::nanos((self.time * 1e9).round() as u64), |_| protocol::LONGEST_TEST),
            length: length
                .map_or(if self.udp { protocol::HEADER_LEN } else { USUAL_TCP_BLOCK }, |length| {
                    length as usize
                }),
            streams: self.parallel,
            is_reverse: self.reverse,
            dscp: read(
                "--dscp",
                &self.dscp,
                dscp,
                "give 0 to 63, or a name such as CS3, AF31 or EF",
            )?
            .unwrap_or(0),
            congestion: self.congestion.clone(),
        };
        test.check().map(|()| test).map_err(Error::from_flag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_iperf3_reads_them() {
        let rates = ["50M", "1.5g", "100Mbit", "0", "-1", "M", "5x"]
            .map(|text| scaled(text, 1000.0, &["bit"]));
        assert_eq!(
            rates,
            [Some(50_000_000), Some(1_500_000_000), Some(100_000_000), Some(0), None, None, None]
        );
        assert_eq!(scaled("64K", 1024.0, &[]), Some(65_536));
        assert_eq!(
            ["24", "CS3", "af31", "EF", "0x2e", "af51"].map(dscp),
            [Some(24), Some(24), Some(26), Some(46), Some(46), None]
        );
    }
}
