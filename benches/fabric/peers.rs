//! The forwarders that we are compared with. Each moves frames from `in0` to `out0` on one core,
//! and does not look at them.

use std::process::Stdio;

use rustix::process::Pid;
use tempfile::TempDir;

use crate::fabric::start_until;
use crate::netns::{Netns, Process};

/// Where `scripts/bench` unpacks Open vSwitch. Installing it would start a service.
const OVS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/peers");

/// A running forwarder that we are compared with. Its processes end when this value is dropped.
pub(crate) struct Peer {
    /// The peer's processes. The process that forwards comes first.
    processes: Vec<Process>,
    _folder: Option<TempDir>,
}

impl Peer {
    pub(crate) fn forwarding_process(&self) -> Pid {
        Pid::from_child(&self.processes[0].0)
    }
}

/// Starts DPDK's testpmd with its driver for `backend`, and this size of `burst`.
pub(crate) fn testpmd(netns: &Netns, backend: &str, burst: usize, core: usize) -> Peer {
    let mut command = netns.service(&format!(
        "dpdk-testpmd --no-pci --no-huge -m 512 --no-shconf --no-telemetry --lcores 0@{core},1@{core} \
         --vdev net_{backend}0,iface=in0 --vdev net_{backend}1,iface=out0 -- --total-num-mbufs=16384 \
         --forward-mode=io --auto-start --stats-period 1 --no-mlockall --burst={burst}"
    ));
    let process = Process(start_until(command.stdin(Stdio::null()), "Port statistics"));
    Peer { processes: vec![process], _folder: None }
}

/// Starts Open vSwitch in user space, with one rule. It listens on Unix sockets in a folder of its own.
pub(crate) fn open_vswitch(netns: &Netns, xdp_mode: &str, core: usize) -> Peer {
    let folder = TempDir::new().unwrap();
    let at = folder.path().display();
    let env = format!("env OVS_RUNDIR={at} OVS_DBDIR={at} OVS_LOGDIR={at} OVS_SYSCONFDIR={at}");
    let spawn = |program: &str| {
        let mut command = netns.service(&format!("{env} {program}"));
        Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    };
    let control = format!("{env} {OVS}/usr/bin/ovs-vsctl --retry --timeout=30");
    netns.run(&format!(
        "{env} ovsdb-tool create {at}/conf.db {OVS}/usr/share/openvswitch/vswitch.ovsschema"
    ));
    let database = spawn(&format!("ovsdb-server {at}/conf.db --remote=punix:{at}/db.sock"));
    let mask = 1u128 << core;
    netns.run(&format!(
        "{control} --no-wait init -- set Open_vSwitch . other_config:pmd-cpu-mask={mask:x}"
    ));
    let switch = spawn(&format!("{OVS}/usr/lib/openvswitch-switch/ovs-vswitchd --disable-system"));
    let port = |name| {
        format!(
            "-- add-port br0 {name} -- set Interface {name} type=afxdp options:xdp-mode={xdp_mode}"
        )
    };
    netns.run(&format!(
        "{control} add-br br0 -- set Bridge br0 datapath_type=netdev fail_mode=secure {} {}; \
         {env} ovs-ofctl add-flow br0 in_port=in0,actions=output:out0",
        port("in0"),
        port("out0")
    ));
    Peer { processes: vec![switch, database], _folder: Some(folder) }
}
