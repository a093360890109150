//! What the simulator and a guest's init tell each other, through files in the folder that they share.

use std::collections::BTreeSet;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use xorfabric_deploy::guest::Network;
use xorfabric_proto::random::Rng;
use xorfabric_proto::{HostId, Time};

use crate::results::VERSION;
use crate::traffic::{FlowList, Program, TcpPart, TcpPlan};
use crate::{Case, fabric};

/// The file that has the [`Plan`].
pub(super) const PLAN: &str = "plan.json";
/// The file to which init adds a line for each [`Event`].
pub(super) const EVENTS: &str = "events";

/// The numbers that init broadcasts: at time zero, and once the guest has nothing left that the run must wait for.
pub(super) const READY: u64 = 1;
pub(super) const IDLE: u64 = 2;

/// All that one guest does.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) version: String,
    pub(super) host: HostId,
    pub(super) seed: u64,
    pub(super) network: Network,
    pub(super) etc: Vec<(String, String)>,
    pub(super) sysctl: Vec<(String, String)>,
    pub(super) syscall_cost: Time,
    pub(super) folder: OsString,
    pub(super) environment: Vec<(OsString, OsString)>,
    pub(super) programs: Vec<Program>,
    pub(super) tcp: TcpPlan,
    /// The end of the drain.
    #[serde(with = "xorfabric_proto::nanos")]
    pub(super) end: Time,
}

/// What has happened in a guest. A program is known by the number of its stream.
#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// The guest runs this release of Linux.
    Booted(String),
    Started(usize),
    /// The program was still running when its time was over.
    Stopped(usize),
    /// The program has ended with this exit code, or by this signal.
    Ended(usize, Option<i32>, Option<i32>),
    Tcp(TcpPart),
    /// So many datagrams have found their socket's buffer full, so far.
    Overflowed(u64),
    /// The watchdog has interrupted the process of this name. The guest ends.
    Stuck(String),
    /// Init has failed. The guest ends.
    Failed(crate::Error),
}

/// Returns the name of the file or folder in which the program of a `stream` has its `stdout`, `stderr` or `out`.
pub(super) fn name_of(stream: usize, kind: &str) -> String {
    format!("{stream}.{kind}")
}

/// Returns the hosts that need a guest: those with a program, and the ends of flows over TCP.
pub(super) fn hosts(flow_list: &FlowList, programs: &[Program]) -> BTreeSet<HostId> {
    let of_tcp = flow_list.flows.iter().filter(|flow| flow_list.congestion(flow).is_some());
    of_tcp
        .flat_map(|flow| flow.adapters)
        .chain(programs.iter().map(|program| program.host))
        .collect()
}

impl Plan {
    pub(super) fn new(
        flow_list: &FlowList,
        all_programs: &[Program],
        host: HostId,
    ) -> std::io::Result<Self> {
        let Case { scenario, plan, .. } = flow_list.case;
        Ok(Self {
            version: VERSION.into(),
            host,
            seed: Rng::new(scenario.seed, "guest", host.index() as u64).below(u64::MAX),
            network: Network::of(&plan.tables, host),
            etc: fabric::etc_files(&plan.tables, plan.tables.common.carries_ipv6()).into(),
            sysctl: scenario.guest.sysctls(),
            syscall_cost: scenario.guest.syscall_cost,
            folder: std::env::current_dir()?.into(),
            environment: std::env::vars_os().collect(),
            programs: all_programs.iter().filter(|program| program.host == host).cloned().collect(),
            tcp: flow_list.tcp_plan(|end| end == host),
            end: scenario.duration + scenario.drain_timeout,
        })
    }
}
