//! A traffic that has passed its checks: a stream of packets, of flows or of programs.

use std::collections::BTreeSet;

use xorfabric_proto::{Bytes, Rate, Time};

use super::senders::Sender;
use super::settings::Scenario;
use super::supply::{Flows, Supply};
use super::traffic::{Arrivals, Burst};

/// What a traffic is made of.
#[derive(Debug)]
pub(crate) enum Kind {
    Packets,
    Flows(Flows),
    /// A program and its arguments, which run on each sender. If it `is_mpi`, they are the ranks of one job.
    Command {
        words: Vec<String>,
        is_mpi: bool,
    },
}

/// A traffic that has passed its checks.
#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// The traffic class, or `None` if each flow has its own.
    pub(crate) class: Option<u8>,
    /// IP bytes of each full packet.
    pub(crate) size: usize,
    /// The IP bits per second of each sender while it is on, if packets or flows arrive at a rate.
    pub(crate) bps: Option<f64>,
    pub(crate) arrivals: Arrivals,
    /// The number of flows that arrive together, from as many senders for one host, if the stream is a series of incasts.
    pub(crate) fan_in: Option<usize>,

    pub(crate) burst: Option<Burst>,
    pub(crate) start: Time,
    /// When the stream's running flows are given up, or `Time::NEVER`.
    pub(crate) give_up: Time,
    /// When the stream stops. That is no later than the scenario's duration, or for a program the end of the drain.
    pub(crate) stop: Time,
    /// The senders. For a stream of packets they are adapters, not hosts. A flow list has none.
    pub(crate) senders: Vec<Sender>,
}

impl Stream {
    pub(crate) fn is_packets(&self) -> bool {
        matches!(self.kind, Kind::Packets)
    }

    pub(crate) fn flows(&self) -> Option<&Flows> {
        if let Kind::Flows(flows) = &self.kind { Some(flows) } else { None }
    }

    /// Returns the key for which the stream needs a real kernel, and so guests in a simulation, if it does.
    pub(crate) fn guest_key(&self) -> Option<&'static str> {
        match &self.kind {
            Kind::Command { is_mpi: true, .. } => Some("mpi"),
            Kind::Command { .. } => Some("command"),
            Kind::Flows(Flows { tcp: Some(_), .. }) => Some("transport"),
            _ => None,
        }
    }

    /// Returns whether a workload starts the stream's flows while the run goes on.
    pub(crate) fn has_workload(&self) -> bool {
        self.flows().is_some_and(|flows| flows.supply.is_workload())
    }

    /// Returns whether adapters send the stream's flows, which they do under every transport but TCP.
    pub(crate) fn is_in_adapters(&self) -> bool {
        self.flows().is_some_and(|flows| flows.tcp.is_none())
    }

    /// Returns the mean nanoseconds between one sender's packets or flows, if they arrive at a rate.
    pub(crate) fn gap(&self) -> Option<f64> {
        let bytes =
            self.flows().map_or(self.size as f64, |flows| flows.supply.mean_ip_bytes(self.size));
        self.bps.map(|bps| bytes * 8e9 / bps)
    }

    /// Returns the number of hosts that send.
    pub(crate) fn source_count(&self) -> usize {
        match self.flows().and_then(|flows| flows.supply.listed()) {
            Some(all) => all.iter().map(|flow| flow.ends[0]).collect::<BTreeSet<_>>().len(),
            _ => self.senders.iter().map(|sender| sender.share).sum::<f64>().round() as usize,
        }
    }

    /// Returns an estimate of the most flows that the stream starts. A workload counts as one for each sender.
    pub(crate) fn flow_count(&self) -> f64 {
        match (self.flows().map(|flows| flows.supply.totals()), self.gap()) {
            (None, _) => 0.0,
            (Some(Some((count, _))), _) => count,
            (_, gap) => {
                self.senders.len() as f64
                    * gap.map_or(1.0, |gap| (self.stop - self.start).as_nanos() as f64 / gap)
            }
        }
    }

    /// Returns a warning if the stream may not do what was meant.
    pub(super) fn doubt(&self, scenario: &Scenario) -> Option<String> {
        let (span, end) = (self.stop - self.start, scenario.duration + scenario.drain_timeout);
        let (supply, host_rate) =
            (self.flows().map(|flows| &flows.supply), scenario.topology.host_rate?);
        if self.source_count() == 0 {
            return Some("sends nothing: no host has a living partner but itself".into());
        } else if span == Time::ZERO && matches!(self.kind, Kind::Command { .. }) {
            return Some(
                "never runs: it starts after `duration` and `drain_timeout` are over".into(),
            );
        } else if span == Time::ZERO {
            return Some("sends nothing: it starts after the duration".into());
        } else if let Some(Supply::Listed(all)) = supply
            && let late @ 1.. = all.iter().filter(|flow| flow.start >= span).count()
        {
            let last = self.start + all.iter().map(|flow| flow.start).max()?;
            return Some(format!(
                "leaves out {late} of its {} flows: they start up to {last}, and it stops at {}; raise `duration`",
                all.len(),
                self.stop
            ));
        } else if let Some(largest) = supply
            .filter(|_| self.give_up == Time::NEVER)
            .filter(|supply| {
                supply.listed().is_none_or(|all| all.iter().all(|flow| flow.stop != span))
            })
            .map(Supply::largest)
            .filter(|&largest| host_rate != Rate::UNLIMITED && host_rate.time_for(largest) > end)
        {
            return Some(format!(
                "has flows of up to {}, which cannot finish: they send until `drain_timeout` is over",
                Bytes::new(largest)
            ));
        }
        let rate = Rate::bps(self.bps? as u64);
        let senders = if self.is_packets() { 1 } else { self.senders.len() };
        (self.gap()? * self.fan_in.unwrap_or(1) as f64 > span.as_nanos() as f64 * senders as f64)
            .then(|| {
                format!(
                    "may send nothing: {rate} per second is too slow for one {}",
                    if self.is_packets() {
                        "packet"
                    } else {
                        self.fan_in.map_or("flow", |_| "incast")
                    }
                )
            })
    }
}
