//! A permutation of 1,024 hosts under NSCC, beside uet-htsim.

use std::process::Command;
use std::time::Instant;

use crate::support::{command, finish, number};
use crate::{ROUNDS, Target, report};

/// The variable that has the path of uet-htsim's `htsim_uec`.
const PEER: &str = "HTSIM_UEC";
const HOSTS: usize = 1024;
const SCENARIO: &str = "
topology = { kind = 'fat-tree', k = 16, rate = '100Gbit', delay = '1us', mtu = 4150 }
flow_control.kind = 'trim'
rate_control.algorithm = 'nscc'
transport.uet.paths = 128
traffic = [{ name = 't', transport = 'uet', size = 4150, flows.file = 'm.cm' }]";

/// Returns the seconds that `command` takes, and its output.
fn timed(command: &mut Command) -> (f64, crate::support::Ended) {
    let started = Instant::now();
    let ended = finish(command).with_code(0);
    (started.elapsed().as_secs_f64(), ended)
}

pub(crate) fn run() {
    let Some(peer) = std::env::var_os(PEER) else {
        return println!("| NOT RUN: set `{PEER}` to the path of uet-htsim's `htsim_uec` | | | |");
    };
    let peer = std::path::absolute(peer).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let flow = |from| {
        format!("{from}->{} id {} start 0 size 2000000\n", (397 * from + 11) % HOSTS, from + 1)
    };
    let matrix =
        format!("Nodes {HOSTS}\nConnections {HOSTS}\n{}", String::from_iter((0..HOSTS).map(flow)));
    std::fs::write(folder.path().join("m.cm"), matrix).unwrap();
    std::fs::write(folder.path().join("mine.toml"), SCENARIO).unwrap();

    let round = |_| {
        let (ours, ended) = timed(command("run mine.toml --sim --json").current_dir(&folder));
        let our_end = number(&ended.json()["runs"][0], "traffic.t.flows.last_end_ns") / 1e3;
        let flags = "-tm m.cm -sender_cc_only -paths 128 -end 30000".split(' ');
        let (theirs, ended) = timed(Command::new(&peer).args(flags).current_dir(&folder));
        let after = ended.stdout.split("finished at ").skip(1);
        let ends: Vec<f64> =
            after.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!(ends.len(), HOSTS);
        [ours, theirs / ours, our_end / ends.into_iter().fold(0.0, f64::max)]
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let column = |at: usize| rounds.iter().map(move |round| round[at]);
    report("1,024 hosts with 2 MB each (s)", column(0), 2, Target::None);
    report("Speed, times uet-htsim's", column(1), 1, Target::AtLeast(5.0));
    report("The last flow's end, times uet-htsim's", column(2), 3, Target::AtMost(1.1));
}
