//! Flows, the kernel's TCP, programs and imported topologies, live.

use std::fs;

use crate::fabric::Fabric;
use crate::machine;
use crate::support::{assert_lossless, finish, number, runs, xorfabric};

/// Host 2 has two links.
const TOPOLOGY: &str = "5 2 5\n0 1\n0 1 100Gbps 1us 0\n2 0 100Gbps 1us 0\n2 1 100Gbps 1us 0\n3 0 100Gbps 1us 0\n4 1 100Gbps 1us 0\n";

/// A scenario with this `traffic` on that topology, at 20 Mbit/s.
fn scenario(traffic: &str) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let head = "duration = '1s'\ndrain_timeout = '30s'\ntopology = { kind = 'file', path = 'net.txt' }\nscale = { rates = 0.0002, times = 100 }";
    fs::write(folder.path().join("net.txt"), TOPOLOGY).unwrap();
    fs::write(folder.path().join("mine.toml"), format!("{head}\ntraffic = [{traffic}]")).unwrap();
    let file = folder.path().join("mine.toml").display().to_string();
    (folder, file)
}

#[test]
fn the_same_flows_finish_over_either_transport() {
    let Some(_machine) = machine(&[]) else { return };
    let (_folder, file) = scenario(
        "{ name = 't', pattern = 'uniform', load = 0.4, class = 3, flows = { size = '30kB' } }",
    );
    let [simulated] = runs(&format!("{file} --sim"));
    let [reliable, threaded] = runs(&format!("{file} --vary engine.threads=1,2"));
    let [tcp] =
        runs(&format!("{file} --set traffic.t.transport=tcp --set traffic.t.congestion=reno"));
    for run in [&reliable, &threaded, &tcp] {
        let count = |run, field| number(run, &format!("traffic.t.flows.{field}"));
        assert_eq!(
            [count(run, "finished"), count(run, "unfinished")],
            [count(&simulated, "started"), 0.0]
        );
        let lanes = run["links"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|link| link["lanes"].as_array().unwrap());
        assert!(lanes.into_iter().all(|lane| lane["priority"] == 3), "{}", run["links"]);
    }
    [&reliable, &threaded].into_iter().for_each(assert_lossless);
    assert_eq!(reliable["traffic"]["t"]["sent"], simulated["traffic"]["t"]["sent"]);
    // TCP needs a round trip more, to connect.
    assert!(
        tcp["traffic"]["t"]["sent"].is_null() && number(&tcp, "traffic.t.flows.slowdown.p50") > 1.0
    );
    let said = xorfabric(&format!(
        "run {file} --set traffic.t.transport=tcp --set traffic.t.congestion=nothing"
    ))
    .with_code(2)
    .stderr;
    assert!(said.contains("reno"), "{said}");
}

#[test]
fn programs_run_on_their_hosts_leave_their_output_and_do_not_outlive_the_run() {
    let Some(_machine) = machine(&["iperf3"]) else { return };
    let (folder, file) = scenario(
        "{ name = 'server', from = 'h2', command = 'iperf3 --server --daemon' },
         { name = 'client', from = 'h1', start = '500ms', command = ['iperf3', '-c', 'h2', '-t', '1', '-J'] },
         { name = 'who', from = ['h0', 'h1'], command = 'hostname; echo oh >&2; exit 3' },
         { name = 'slow', from = 'h0', stop = '200ms', command = 'trap \"\" TERM; sleep 60' },
         { name = 'absent', from = 'h0', command = ['no-such-program'] }",
    );
    let [run] = runs(&file);
    let ended = |name: &str, index: usize| run["traffic"][name]["commands"][index].clone();
    let report = serde_json::from_str(ended("client", 0)["stdout"].as_str().unwrap()).unwrap();
    assert!(
        number(&report, "end.sum_received.bytes") > 0.0
            && run["traffic"]["client"]["throughput_bps"].is_null()
    );
    let who = r#"{"host":"h1","exit_code":3,"signal":null,"stopped":false,"stdout":"h1\n","stderr":"oh\n","omitted_bytes":0}"#;
    assert_eq!(ended("who", 1).to_string(), who);
    assert!(ended("slow", 0)["stopped"] == true && ended("slow", 0)["signal"] == 9);
    assert!(
        ended("absent", 0)["exit_code"] == 1
            && ended("absent", 0)["stderr"].to_string().contains("no-such-program")
    );
    let lines = crate::entries("/proc")
        .into_iter()
        .filter_map(|id| fs::read(format!("/proc/{id}/cmdline")).ok());
    assert!(lines.into_iter().all(|line| line != b"iperf3\0--server\0--daemon\0"));

    // A fabric that stays up needs its files no more.
    let fabric = Fabric::up(&file);
    drop(folder);
    fabric.link("h0 r1 set rate=5M");
    finish(&mut crate::support::command(&format!("pingall {}", fabric.name))).with_code(0);
}

#[test]
fn an_mpi_job_runs_across_the_fabric_and_its_ranks_leave_files() {
    let Some(_machine) = machine(&["mpicc.openmpi", "mpirun.openmpi"]) else { return };
    let (folder, file) = scenario(
        "{ name = 'job', from = 'h0-h2', mpi = './collectives | tee $XORFABRIC_OUT/line' }",
    );
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/live/collectives.c");
    let mut compiler = std::process::Command::new("mpicc.openmpi");
    finish(compiler.args([source, "-o", "collectives"]).current_dir(&folder)).with_code(0);
    let mut command = crate::support::command(&format!("run {file} --json --out results"));
    let result = finish(command.current_dir(&folder)).with_code(0).json();
    let (run, job) = (&result["runs"][0], &result["runs"][0]["traffic"]["job"]["commands"][0]);
    assert_eq!(job["stdout"].as_str().unwrap().matches(": 0 wrong").count(), 3, "{job}");
    assert!(job["exit_code"] == 0 && number(run, "fabric.packet_hops") > 1000.0, "{job}");
    let line = fs::read_to_string(folder.path().join("results/files/job/h2/line")).unwrap();
    assert!(line.starts_with("rank 2 of 3 on h2"), "{line}");
}
