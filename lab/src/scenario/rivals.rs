//! The keys of a `[[traffic]]` that rule each other out.

use xorfabric_control::Pattern;
use xorfabric_proto::Invalid;

use super::flows;
use super::traffic::{Program, Traffic};

impl Traffic {
    /// Returns the traffic's `command` or `mpi`.
    pub(super) fn program(&self) -> Option<&Program> {
        self.command.as_ref().or(self.mpi.as_ref())
    }

    /// Refuses a key that has no meaning beside the others.
    pub(super) fn check_keys(&self, prefix: &str) -> Result<(), Invalid> {
        let (is_command, is_tcp) =
            (self.program().is_some(), self.transport.as_deref() == Some("tcp"));
        let is_listed = self.flows.as_ref().is_some_and(flows::Written::is_listed);
        let collective = self.collective.as_ref().map(|_| "a `collective`");
        let by_workload = self.workload.as_ref().map(|_| "a `workload`").or(collective);
        let program = if self.command.is_some() { "a `command`" } else { "`mpi`" };
        let says_all = (is_command.then_some(program)).or(is_listed.then_some("a list of flows"));
        let is_once = self.flows.is_some() && self.rate.is_none() && self.load.is_none();
        let no_rate = says_all.or(by_workload);
        let no_arrivals = no_rate.or(is_once.then_some("flows without a `rate` or `load`"));
        let without_flows =
            (!self.has_flows()).then_some("traffic without `flows` or a `collective`");
        let not_by_workload = (is_command.then_some(program))
            .or(self.flows.as_ref().map(|_| "traffic with `flows`"))
            .or(is_tcp.then_some("TCP"));
        let keys = [
            ("mpi", self.mpi.is_some(), self.command.as_ref().map(|_| program)),
            ("workload", self.workload.is_some(), not_by_workload.or(collective)),
            ("collective", self.collective.is_some(), not_by_workload),
            ("flows", self.flows.is_some(), says_all.filter(|_| is_command)),
            ("class", self.class.is_some(), says_all.filter(|_| is_command)),
            (
                "size",
                self.size.is_some(),
                says_all.filter(|_| is_command).or(is_tcp.then_some("TCP, which fills the MTU")),
            ),
            ("to", self.to.is_some(), says_all.or(collective)),
            ("pattern", self.pattern.is_some(), no_rate),
            (
                "fan_in",
                self.fan_in.is_some(),
                (self.pattern != Some(Pattern::Incast))
                    .then_some("traffic without `pattern = \"incast\"`"),
            ),
            ("rate", self.rate.is_some(), no_rate),
            ("load", self.load.is_some(), no_rate),
            ("arrivals", self.arrivals.is_some(), no_arrivals),
            ("burst", self.burst.is_some(), no_arrivals),
            ("transport", self.transport.is_some(), without_flows),
            ("spray", self.spray.is_some(), without_flows),
            ("adapter", self.adapter.is_some(), without_flows),
            (
                "congestion",
                self.congestion.is_some(),
                (!is_tcp).then_some("traffic without `transport = \"tcp\"`"),
            ),
        ];
        match keys
            .into_iter()
            .find_map(|(key, is_given, rival)| Some((key, rival.filter(|_| is_given)?)))
        {
            Some((key, rival)) => Err(Invalid::new(
                format!("{prefix}.{key}"),
                format!("it has no meaning for {rival}"),
                "leave it out",
            )),
            None => Ok(()),
        }
    }
}
