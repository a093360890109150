//! The report of a test, as text or JSON in iperf3's form.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::SystemTime;

use serde_json::{Value, json};
use socket2::{SockAddr, Socket};
use xorfabric_deploy::TcpState;
use xorfabric_proto::Time;

use super::PerfOptions;
use super::protocol::{Amount, Session, Totals};
use crate::units;
use crate::{Error, print, print_json};

const COLUMNS: &str = "[ ID] Interval           Transfer     Bitrate";

pub(super) struct Report {
    is_json: bool,
    is_udp: bool,
    is_sender: bool,
    is_one_way: bool,
    /// The ID under which each stream is shown, which is its socket's file descriptor.
    ids: Vec<i32>,
    start: Value,
    intervals: Vec<Value>,
    /// The end of the last interval. `before` has the totals at that time.
    covered: Time,
    before: Vec<Totals>,
}

/// Formats `value` with three digits, a prefix for a power of `base`, and the `unit`.
fn scaled(value: f64, base: f64, unit: &str) -> String {
    let power = (0..4).find(|&power| value < base.powi(power + 1)).unwrap_or(4);
    let value = value / base.powi(power);
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:4.decimals$} {}{unit}", ["", "K", "M", "G", "T"][power as usize])
}

/// Returns the line of text for an `entry` of the JSON.
fn line(entry: &Value) -> String {
    let number = |key: &str| entry[key].as_f64().unwrap_or(0.0);
    let id = entry["socket"].as_i64().map_or("SUM".into(), |id| id.to_string());
    let (bytes, rate) = (
        scaled(number("bytes"), 1024.0, "Bytes"),
        scaled(number("bits_per_second"), 1000.0, "bits/sec"),
    );
    let rest = match ["jitter_ms", "packets", "retransmits"]
        .iter()
        .position(|key| entry.get(key).is_some())
    {
        Some(0) => format!(
            "{:5.3} ms  {}/{} ({:.2}%)",
            number("jitter_ms"),
            entry["lost_packets"],
            entry["packets"],
            number("lost_percent")
        ),
        Some(1) => entry["packets"].to_string(),
        Some(_) => format!(
            "{:3}   {}",
            number("retransmits"),
            entry["snd_cwnd"]
                .as_f64()
                .map_or(String::new(), |bytes| scaled(bytes, 1024.0, "Bytes"))
        ),
        None => String::new(),
    };
    format!("[{id:>3}] {:6.2}-{:<6.2} sec  {bytes}  {rate}  {rest}", number("start"), number("end"))
}

fn extend(entry: &mut Value, more: Value) {
    entry
        .as_object_mut()
        .into_iter()
        .zip(more.as_object())
        .for_each(|(entry, more)| entry.extend(more.clone()));
}

impl Report {
    pub(super) fn start(session: &Session, options: &PerfOptions) -> Result<Self, Error> {
        let Session { test, sockets, is_sender, is_one_way, .. } = session;
        let plain = |address: SocketAddr| (address.ip().to_canonical().to_string(), address.port());
        let connected = |socket: &Socket| {
            let [(local_host, local_port), (remote_host, remote_port)] =
                [socket.local_addr(), socket.peer_addr()].map(|address| {
                    address
                        .ok()
                        .as_ref()
                        .and_then(SockAddr::as_socket)
                        .map(plain)
                        .unwrap_or_default()
                });
            json!({ "socket": socket.as_raw_fd(), "local_host": local_host, "local_port": local_port, "remote_host": remote_host, "remote_port": remote_port })
        };
        let ((host, port), connected) = (
            plain(session.control.peer_addr()?),
            sockets.iter().map(connected).collect::<Vec<_>>(),
        );
        let (host, role) = (
            options.client.clone().unwrap_or(host),
            if session.is_client { "connecting_to" } else { "accepted_connection" },
        );
        if !options.json {
            let opening =
                if session.is_client { "Connecting to host" } else { "Accepted connection from" };
            let ends = |own: &Value| {
                let [id, near, near_port, far, far_port] =
                    ["socket", "local_host", "local_port", "remote_host", "remote_port"]
                        .map(|key| own[key].to_string().replace('"', ""));
                format!(
                    "[{id:>3}] local {near} port {near_port} connected to {far} port {far_port}\n"
                )
            };
            let reverse = if test.is_reverse && session.is_client {
                format!("Reverse mode, remote host {host} is sending\n")
            } else {
                String::new()
            };
            let more = match (test.is_udp, is_sender) {
                (true, true) => "         Total Datagrams",
                (true, false) => "         Jitter    Lost/Total Datagrams",
                (false, true) => "         Retr  Cwnd",
                (false, false) => "",
            };
            print(format!(
                "{opening} {host}, port {port}\n{reverse}{}{COLUMNS}{more}\n",
                connected.iter().map(ends).collect::<String>()
            ))?;
        }
        let (seconds, bytes, blocks) = match test.amount {
            None => (test.duration.as_secs(), 0, 0),
            Some(Amount::Bytes(bytes)) => (0.0, bytes, 0),
            Some(Amount::Blocks(blocks)) => (0.0, 0, blocks),
        };
        let start = json!({
            "connected": connected,
            "version": concat!("xorfabric ", env!("CARGO_PKG_VERSION")),
            "timestamp": { "timesecs": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() },
            role: { "host": host, "port": port },
            "target_bitrate": test.bps,
            "test_start": {
                "protocol": if test.is_udp { "UDP" } else { "TCP" },
                "num_streams": test.streams,
                "blksize": test.length,
                "omit": 0,
                "duration": if seconds.fract() == 0.0 { json!(seconds as u64) } else { json!(seconds) },
                "bytes": bytes,
                "blocks": blocks,
                "reverse": u8::from(test.is_reverse),
                "tos": test.dscp << 2,
                "target_bitrate": test.bps,
            },
        });
        Ok(Self {
            is_json: options.json,
            is_udp: test.is_udp,
            is_sender: *is_sender,
            is_one_way: *is_one_way,
            ids: sockets.iter().map(AsRawFd::as_raw_fd).collect(),
            start,
            intervals: Vec::new(),
            covered: Time::ZERO,
            before: vec![Totals::default(); sockets.len() + 1],
        })
    }

    pub(super) fn covered(&self) -> Time {
        self.covered
    }

    /// Returns the JSON entry for what one side counted between two times. `index` is a stream's, or one past the last
    /// stream's for the sum of all.
    fn entry(
        &self,
        index: usize,
        of_sender: bool,
        [start, end]: [Time; 2],
        [before, after]: [&Totals; 2],
    ) -> Value {
        let (seconds, bytes) = ((end - start).as_secs(), after.bytes - before.bytes);
        let mut entry = self.ids.get(index).map_or(json!({}), |id| json!({ "socket": id }));
        let bps = if seconds > 0.0 { bytes as f64 * 8.0 / seconds } else { 0.0 };
        extend(
            &mut entry,
            json!({ "start": start.as_secs(), "end": end.as_secs(), "seconds": seconds, "bytes": bytes, "bits_per_second": bps }),
        );
        let packets = after.expected.saturating_sub(before.expected);
        // A datagram that an earlier interval has counted as lost makes up for no loss in this one.
        let in_time = (after.packets - before.packets).saturating_sub(after.late - before.late);
        let lost = packets.saturating_sub(in_time);
        let more = match (self.is_udp, of_sender) {
            (true, true) => json!({ "packets": packets }),
            (true, false) => json!({
                "jitter_ms": after.jitter_ns / 1e6,
                "lost_packets": lost,
                "packets": packets,
                "lost_percent": lost as f64 * 100.0 / packets.max(1) as f64,
                "out_of_order": after.out_of_order - before.out_of_order,
                "duplicated": after.duplicated - before.duplicated,
            }),
            (false, true) => {
                json!({ "retransmits": after.retransmits.saturating_sub(before.retransmits) })
            }
            (false, false) => json!({}),
        };
        extend(&mut entry, more);
        entry["sender"] = self.is_sender.into();
        entry
    }

    /// Returns the number of entries to print: one for each stream, and their sum if there are several streams.
    fn shown(&self) -> usize {
        self.ids.len() + usize::from(self.ids.len() > 1)
    }

    /// Ends an interval, with this end's `totals` and the `states` of its connections.
    pub(super) fn interval(
        &mut self,
        end: Time,
        totals: &[Totals],
        states: &[TcpState],
        is_shown: bool,
    ) -> Result<(), Error> {
        let entry = |index: usize| {
            let mut entry = self.entry(
                index,
                self.is_sender,
                [self.covered, end],
                [&self.before[index], &totals[index]],
            );
            if let Some(state) = states.get(index).filter(|_| self.is_sender && !self.is_udp) {
                extend(
                    &mut entry,
                    json!({
                        "snd_cwnd": state.cwnd_bytes,
                        "snd_wnd": state.receiver_window_bytes,
                        "rtt": state.rtt_us,
                        "rttvar": state.rtt_variation_us,
                        "pmtu": state.path_mtu,
                    }),
                );
            }
            entry["omitted"] = false.into();
            entry
        };
        let mut entries: Vec<_> = (0..totals.len()).map(entry).collect();
        (self.covered, self.before) = (end, totals.to_vec());
        if self.is_json {
            let sum = entries.pop();
            self.intervals.push(json!({ "streams": entries, "sum": sum }));
        } else if is_shown {
            print(
                entries[..self.shown()]
                    .iter()
                    .map(|entry| line(entry).trim_end().to_owned() + "\n")
                    .collect::<String>(),
            )?;
        }
        Ok(())
    }

    /// Prints the final summary, with the totals of the sender and of the receiver.
    pub(super) fn finish(self, [sent, received]: &[Vec<Totals>; 2]) -> Result<(), Error> {
        let whole = |index: usize, of_sender, all: &[Totals]| {
            self.entry(
                index,
                of_sender,
                [Time::ZERO, all[index].end],
                [&Totals::default(), &Totals { late: 0, ..all[index] }],
            )
        };
        let (timed, kind) =
            if self.is_one_way { (received, "one-way") } else { (sent, "round-trip") };
        let both = |index| {
            let [mut sender, receiver] = [whole(index, true, sent), whole(index, false, received)];
            if self.is_udp {
                extend(
                    &mut sender,
                    json!({ "jitter_ms": 0.0, "lost_packets": 0, "lost_percent": 0.0 }),
                );
            }
            [sender, receiver]
        };
        if !self.is_json {
            let more = if self.is_udp { "Jitter    Lost/Total Datagrams" } else { "Retr" };
            let lines = (0..self.shown())
                .flat_map(|index| both(index).into_iter().zip(["sender", "receiver"]));
            let lines: String =
                lines.map(|(entry, side)| format!("{:<66}  {side}\n", line(&entry))).collect();
            let (all, latency) = (&received[self.ids.len()], timed[self.ids.len()].latency);
            let harms = if all.out_of_order > 0 || all.duplicated > 0 {
                format!(
                    "{} datagrams came out of order, and {} again\n",
                    all.out_of_order, all.duplicated
                )
            } else {
                String::new()
            };
            let [p50, p99, p999, max] = [latency.p50, latency.p99, latency.p999, latency.max]
                .map(|nanos| nanos.map_or("-".into(), units::time));
            let latency = format!(
                "Latency, {}: p50 {p50}, p99 {p99}, p99.9 {p999}, max {max}, of {} samples",
                kind.replace('-', " "),
                latency.samples
            );
            return print(format!(
                "{}\n{COLUMNS}         {more}\n{lines}{harms}{latency}\n",
                "- ".repeat(25).trim_end()
            ));
        }
        let latency = |index: usize| {
            let mut latency = json!({ "kind": kind });
            extend(&mut latency, json!(timed[index].latency));
            latency
        };
        let stream = |index| match both(index) {
            [mut sender, receiver] if !self.is_udp => {
                let connection = &sent[index].connection;
                let extremes = json!({
                    "max_snd_cwnd": connection.max_cwnd_bytes,
                    "max_snd_wnd": connection.max_receiver_window_bytes,
                    "max_rtt": connection.max_rtt_us,
                    "min_rtt": connection.min_rtt_us,
                    "mean_rtt": connection.mean_rtt_us(),
                });
                extend(&mut sender, extremes);
                json!({ "sender": sender, "receiver": receiver, "latency_ns": latency(index) })
            }
            both => json!({ "udp": udp(both, self.is_sender), "latency_ns": latency(index) }),
        };
        let (last, streams) = (self.ids.len(), (0..self.ids.len()).map(stream).collect::<Vec<_>>());
        let [sum_sent, sum_received] = both(last);
        let mut end = json!({ "streams": streams, "sum_sent": sum_sent, "sum_received": sum_received, "latency_ns": latency(last) });
        if self.is_udp {
            end["sum"] = udp(both(last), self.is_sender);
        }
        print_json(&json!({ "start": self.start, "intervals": self.intervals, "end": end }))
    }
}

/// Returns iperf3's single entry for both ends of a UDP stream: this end's bytes, and the receiver's losses.
fn udp([sender, mut receiver]: [Value; 2], is_sender: bool) -> Value {
    for key in ["end", "seconds", "bytes", "bits_per_second"].into_iter().filter(|_| is_sender) {
        receiver[key] = sender[key].clone();
    }
    receiver
}
