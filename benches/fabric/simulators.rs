//! Whole simulations beside those of other simulators. A variable has the path of each peer's program.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use tempfile::TempDir;

use crate::hpcc_cases::{REFERENCES, SHARED_SETTINGS, leaf_spine, mixed_flows};
use crate::support::{Ended, command, finish, number};
use crate::{ROUNDS, Target, report};

const UET: &str = "
topology = { kind = 'fat-tree', k = 16, rate = '100Gbit', delay = '1us', mtu = 4150 }
flow_control.kind = 'trim'
rate_control.algorithm = 'nscc'
transport.uet.paths = 128
traffic = [{ name = 't', transport = 'uet', size = 4150, flows.file = 'm.cm' }]";

/// What HPCC's simulator needs beside the settings that we import. It traces and monitors nothing.
const NS3_SETTINGS: &str = "TRACE_FILE trace.txt; TRACE_OUTPUT_FILE trace.out; FCT_OUTPUT_FILE fct.txt; \
    PFC_OUTPUT_FILE pfc.txt; QLEN_MON_FILE qlen.txt; QLEN_MON_START 3000000000; QLEN_MON_END 3000000001; \
    L2_CHUNK_SIZE 4000; L2_ACK_INTERVAL 1; GLOBAL_T 1; INT_MULTI 4; ENABLE_TRACE 0; LINK_DOWN 0 0 0; \
    KMIN_MAP 2 100000000000 400 400000000000 1600; KMAX_MAP 2 100000000000 1600 400000000000 6400; \
    PMAX_MAP 2 100000000000 0.2 400000000000 0.2";

/// Returns the path in this `variable`, which is that of a peer's `program`. Says so if there is none.
fn peer(variable: &str, program: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).map(|path| std::path::absolute(path).unwrap());
    if path.is_none() {
        println!("| NOT RUN: set `{variable}` to the path of {program} | | | |");
    }
    path
}

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    folder
}

/// Returns the seconds that `command` takes in `folder`, and its output.
fn timed(command: &mut Command, folder: &TempDir) -> (f64, Ended) {
    let started = Instant::now();
    let ended = finish(command.current_dir(folder)).with_code(0);
    (started.elapsed().as_secs_f64(), ended)
}

/// Returns a matrix in which each of so many `hosts` sends `size` bytes to its `partner`.
fn permutation(hosts: usize, size: u64, partner: fn(usize) -> usize) -> String {
    let flow =
        |from| format!("{from}->{} id {} start 0 size {size}\n", partner(from) % hosts, from + 1);
    format!("Nodes {hosts}\nConnections {hosts}\n{}", String::from_iter((0..hosts).map(flow)))
}

/// Returns the microseconds at which each flow has ended, from the `output` of htsim.
fn ends_in_htsim(output: &str) -> Vec<f64> {
    let after = output.split("finished at ").skip(1);
    after.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
}

/// Runs `ours` with one thread and with two, in turns with the peer that `theirs` runs and times.
fn race(name: &str, ours: &str, folder: &TempDir, target: f64, theirs: impl Fn() -> f64) {
    let own = |threads| {
        let arguments = format!("run {ours} --sim --json --set engine.threads={threads}");
        let (seconds, ended) = timed(&mut command(&arguments), folder);
        let run = &ended.json()["runs"][0];
        let mut traffic = run["traffic"].as_object().unwrap().values();
        assert!(traffic.all(|own| number(own, "flows.unfinished") == 0.0));
        seconds
    };
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [own(1), theirs(), own(2)]).collect();
    let ratio = |at: usize| rounds.iter().map(move |round| round[1] / round[at]);
    report(&format!("{name} (s)"), rounds.iter().map(|round| round[0]), 2, Target::None);
    report("Its speed, times the peer's", ratio(0), 1, Target::AtLeast(target));
    report("The same on two threads", ratio(2), 1, Target::None);
}

fn htsim(peer: &Path) {
    let folder = folder_with(&[("m.cm", &permutation(128, 15_000_000, |from| from + 16))]);
    let flags = "-nodes 128 -strat ecmp_host -paths 1 -mtu 1500 -linkspeed 100000 -end 100000 -q 200 \
        -o /dev/null -tm m.cm";
    race("`pod-shift`, beside htsim", "pod-shift", &folder, 10.0, || {
        let (seconds, ended) = timed(Command::new(peer).args(flags.split(' ')), &folder);
        assert_eq!(ends_in_htsim(&ended.stdout).len(), 128);
        seconds
    });
}

fn uet_htsim(peer: &Path) {
    let matrix = permutation(1024, 2_000_000, |from| 397 * from + 11);
    let folder = folder_with(&[("m.cm", &matrix), ("mine.toml", UET)]);
    let flags = "-tm m.cm -sender_cc_only -paths 128 -end 30000";
    race("1,024 hosts under NSCC, beside uet-htsim", "mine.toml", &folder, 10.0, || {
        let (seconds, ended) = timed(Command::new(peer).args(flags.split(' ')), &folder);
        assert_eq!(ends_in_htsim(&ended.stdout).len(), 1024);
        seconds
    });
}

fn ns3(peer: &Path) {
    for reference in REFERENCES.iter().filter(|own| ["dcqcn", "hpcc"].contains(&own.algorithm)) {
        let config = format!("{SHARED_SETTINGS}; {NS3_SETTINGS}; {}\n", reference.settings);
        let ours = format!(
            "topology={{kind='file',path='net.txt'}}\nrate_control.algorithm='{}'\n\
             traffic=[{{name='flows',size=1046,flows.file='flows.txt'}}]",
            reference.algorithm
        );
        let folder = folder_with(&[
            ("net.txt", &leaf_spine()),
            ("flows.txt", &mixed_flows(2685)),
            ("trace.txt", "0\n"),
            ("config.txt", &config.replace("; ", "\n")),
            ("mine.toml", &ours),
        ]);
        let name = format!("2,701 flows under `{}`, beside ns-3", reference.algorithm);
        race(&name, "mine.toml", &folder, 15.0, || {
            // Its libraries are in the folder above its own.
            let mut command = Command::new(peer);
            command.arg("config.txt").env("LD_LIBRARY_PATH", peer.ancestors().nth(2).unwrap());
            let (seconds, _) = timed(&mut command, &folder);
            let finished = std::fs::read_to_string(folder.path().join("fct.txt")).unwrap();
            assert_eq!(finished.lines().count(), 2701);
            seconds
        });
    }
}

pub(crate) fn run() {
    peer("HTSIM_ROCE", "csg-htsim's `htsim_roce`").inspect(|peer| htsim(peer));
    peer("HTSIM_UEC", "uet-htsim's `htsim_uec`").inspect(|peer| uet_htsim(peer));
    peer("HPCC_THIRD", "`build/scratch/third` of HPCC's simulator").inspect(|peer| ns3(peer));
}
