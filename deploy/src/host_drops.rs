//! Packets that a host's own kernel dropped, which no socket of the engine can count.

use std::{fs, io};

/// What one host's kernel has dropped since its namespace was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostDrops {
    /// The number of frames that did not fit the veth on their way to the adapter.
    pub sending: u64,
    /// The number of datagrams that did not fit the buffer of a UDP socket.
    pub udp_buffers: u64,
}

/// Returns the drops of the host in whose namespace the calling thread is, and which has this `interface`.
pub fn host_drops(interface: &str) -> io::Result<HostDrops> {
    let read = |file| fs::read_to_string(format!("/proc/thread-self/net/{file}"));
    parse(interface, &read("dev")?, &read("snmp")?)
        .ok_or_else(|| io::Error::other("cannot read the counters in /proc/net"))
}

fn parse(interface: &str, dev: &str, snmp: &str) -> Option<HostDrops> {
    // Eight columns for receiving, then bytes, packets and errors sent.
    const SEND_DROPS: usize = 11;
    let counters =
        dev.lines().find_map(|line| line.trim().strip_prefix(interface)?.strip_prefix(':'))?;
    let mut udp =
        snmp.lines().filter_map(|line| line.strip_prefix("Udp:")).map(str::split_whitespace);
    let (_, udp_buffers) =
        udp.next()?.zip(udp.next()?).find(|(name, _)| *name == "RcvbufErrors")?;
    let sending = counters.split_whitespace().nth(SEND_DROPS)?.parse().ok()?;
    Some(HostDrops { sending, udp_buffers: udp_buffers.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_right_columns() {
        let dev = "    lo: 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n  eth0: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16\n";
        let snmp = "Udp: InDatagrams RcvbufErrors SndbufErrors\nUdp: 70 71 72\nUdpLite: RcvbufErrors\nUdpLite: 0\n";
        assert_eq!(parse("eth0", dev, snmp), Some(HostDrops { sending: 12, udp_buffers: 71 }));
        assert_eq!(parse("eth0", "", snmp), None);
    }
}
