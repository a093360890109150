//! `run`, live.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::fabric::start_until;
use crate::support::{
    BINARY, assert_lossless, command, finish, hot_spot_figures, number, runs, total, xorfabric,
};
use crate::{BACKENDS, entries, machine};

/// The hot spot at a fifth of its speed, which even a debug build on a busy machine keeps up with.
const SLOW: &str = "hotspot --set duration=1s --set topology.rate=20M --set traffic.west.rate=14M \
    --set traffic.east.rate=14M --set traffic.victim.rate=400k";
const NOBODY: u32 = 65534;

#[test]
fn the_hot_spot_loses_nothing_on_either_backend() {
    let Some(_machine) = machine(&[]) else { return };
    let [simulated] = runs(&format!("{SLOW} --sim"));
    for backend in BACKENDS {
        let [off, detour, xor, segment] = runs(&format!(
            "{SLOW} --set engine.backend={backend} --vary coding.drain=off,detour,xor,segment"
        ));
        for run in [&off, &detour, &xor, &segment] {
            assert_lossless(run);
            assert_eq!(
                (&run["mode"], &run["engine"]["backend"]),
                (&"live".into(), &backend.into())
            );
            assert!(number(run, "fidelity.lateness_ns.samples") > total(run, "delivered"));
        }
        assert!(hot_spot_figures(&off)[2] > 0.0 && number(&xor, "fabric.decoded_packets") > 0.0);
        assert!([&xor, &segment].iter().all(|run| number(run, "fabric.coding.far_groups") > 0.0));
        assert!(total(&off, "offered") <= total(&simulated, "offered"));
    }
}

#[test]
fn no_packet_is_quicker_live_than_its_links_allow() {
    let Some(_machine) = machine(&[]) else { return };
    let quiet = "hotspot --set duration=500ms --set topology.delay=2ms --set traffic.west.rate=1M --set traffic.east.rate=1M";
    let [simulated] = runs(&format!("{quiet} --sim"));
    for live in runs::<2>(&format!("{quiet} --vary engine.wiring=veth,memory")) {
        assert_lossless(&live);
        assert!(
            number(&live, "traffic.victim.latency_ns.p50")
                >= number(&simulated, "traffic.victim.latency_ns.p50")
        );
    }
}

#[test]
fn an_incast_on_a_fat_tree_loses_nothing() {
    let Some(_machine) = machine(&[]) else { return };
    let all: Vec<_> = (1..16).map(|host| format!("h{host}")).collect();
    let flood = format!(
        "--set traffic.burst.from=[{}] --set traffic.burst.rate=18M --set topology.rate=20M",
        all.join(",")
    );
    let long =
        "--set traffic.burst.burst.on=200ms --set duration=400ms --set traffic.probe.class=3";
    for run in runs::<2>(&format!(
        "incast {flood} {long} --set drain_timeout=30s --vary engine.backend=af_xdp,af_packet"
    )) {
        assert_lossless(&run);
        assert!(number(&run, "fabric.pause_frames") > 0.0);
    }
}

#[test]
fn too_much_for_the_machine_is_not_faithful_and_still_adds_up() {
    let Some(_machine) = machine(&[]) else { return };
    let huge = "--set topology.rate=100G --set traffic.west.rate=70G --set traffic.east.rate=70G --set duration=500ms";
    let ended = xorfabric(&format!("run hotspot {huge} --set coding.drain=xor --json --strict"))
        .with_code(3);
    let run = &ended.json()["runs"][0];
    assert!(run["fidelity"]["faithful"] == false && run["fidelity"]["suggested_rate"].is_string());
    assert!(
        ended.stderr.contains("were offered") && ended.stderr.contains("topology.rate"),
        "{}",
        ended.stderr
    );
    assert_eq!(total(run, "lost"), number(run, "fabric.drops.kernel_ring"), "{}", run["fabric"]);
    assert_eq!(total(run, "corrupt") + total(run, "duplicated") + total(run, "reordered"), 0.0);
}

#[test]
fn a_stall_is_reported_but_neither_loses_nor_reorders() {
    let Some(_machine) = machine(&[]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let arguments = format!(
        "run {SLOW} --set duration=4s --set warmup=1s --set coding.drain=xor --out {}",
        folder.path().display()
    );
    let mut run = start_until(&mut command(&arguments), "run 1 of 1");
    // Wherever its four seconds of traffic lie, several of these fall within them.
    while run.try_wait().unwrap().is_none() {
        for (signal, millis) in [(Signal::STOP, 60), (Signal::CONT, 400)] {
            kill_process(Pid::from_child(&run), signal).unwrap();
            std::thread::sleep(Duration::from_millis(millis));
        }
    }
    let result: Value =
        serde_json::from_slice(&fs::read(folder.path().join("result.json")).unwrap()).unwrap();
    assert_lossless(&result["runs"][0]);
    assert_eq!(result["runs"][0]["fidelity"]["faithful"], false);
    // The warm-up ends at one packet for both, though the fabric's clock has slipped by then.
    let victim = &result["runs"][0]["traffic"]["victim"];
    assert_eq!(victim["tail"]["followed"], victim["latency_ns"]["samples"]);
}

/// The network namespaces that process `id` holds or is in.
fn namespaces_of(id: &str) -> BTreeSet<PathBuf> {
    let held =
        entries(&format!("/proc/{id}/fd")).into_iter().map(|fd| format!("/proc/{id}/fd/{fd}"));
    let entered = entries(&format!("/proc/{id}/task"))
        .into_iter()
        .map(|task| format!("/proc/{id}/task/{task}/ns/net"));
    let links = held.chain(entered).filter_map(|link| fs::read_link(link).ok());
    links.filter(|target| target.to_string_lossy().starts_with("net:")).collect()
}

#[test]
fn nothing_is_left_after_ctrl_c_or_a_kill_and_finished_runs_are_saved() {
    let Some(_machine) = machine(&[]) else { return };
    let traces = || ["/run/netns", "/run/xorfabric", "/sys/class/net", "/sys/fs/bpf"].map(entries);
    let finished =
        [".xorfabric-files.json", "plots", "report.html", "result.json"].map(String::from);
    let killed = [".xorfabric-files.json", "result.json"].map(String::from);
    for (signal, code, kept) in
        [(Signal::INT, Some(130), &finished[..]), (Signal::KILL, None, &killed[..])]
    {
        let (before, folder) = (traces(), tempfile::tempdir().unwrap());
        let mut run = command(&format!(
            "run {SLOW} --vary duration=400ms,60s --out {}",
            folder.path().display()
        ));
        let mut run = start_until(run.env("TMPDIR", folder.path()), "run 2 of 2");
        let made = (0..3000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            Some(&namespaces_of(&run.id().to_string()) - &namespaces_of("self"))
                .filter(|made| made.len() == 50)
        });
        kill_process(Pid::from_child(&run), signal).unwrap();
        assert_eq!(run.wait().unwrap().code(), code);

        let made = made.expect("a namespace for each node");
        assert!(entries("/proc").iter().all(|id| namespaces_of(id).is_disjoint(&made)));
        assert_eq!((traces(), entries(folder.path().to_str().unwrap())), (before, kept.to_vec()));
        let result: Value =
            serde_json::from_slice(&fs::read(folder.path().join("result.json")).unwrap()).unwrap();
        assert_eq!(result["runs"].as_array().unwrap().len(), 1);
    }
}

/// A copy of the binary where any user can run it.
fn public_copy() -> (tempfile::TempDir, PathBuf) {
    let folder =
        tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir().unwrap();
    let binary = folder.path().join("xorfabric");
    // Another process copies it, so that no child of this one can inherit it open for writing.
    finish(Command::new("install").arg(BINARY).arg(&binary)).with_code(0);
    (folder, binary)
}

#[test]
fn without_root_a_run_uses_a_user_namespace_and_af_packet() {
    let Some(_machine) = machine(&[]) else { return };
    let (_folder, binary) = public_copy();
    let as_nobody = |arguments: &str| {
        finish(
            Command::new(&binary)
                .args(arguments.split_whitespace())
                .current_dir("/")
                .uid(NOBODY)
                .gid(NOBODY),
        )
    };
    let ended = as_nobody(&format!("run {SLOW} --set coding.drain=xor --json")).with_code(0);
    assert_lossless(&ended.json()["runs"][0]);
    assert!(
        ended.json()["runs"][0]["engine"]["backend"] == "af_packet"
            && ended.stderr.contains("using af_packet")
    );

    assert!(
        as_nobody("run hotspot --set engine.backend=af_xdp")
            .with_code(1)
            .stderr
            .contains("needs root")
    );
    assert!(as_nobody("up hotspot --name mine").with_code(1).stderr.contains("sudo"));
    let doctor = as_nobody("doctor --json").with_code(0).json();
    assert_eq!(
        (&doctor["af_xdp"]["works"], &doctor["af_packet"]["works"]),
        (&false.into(), &true.into())
    );
}

#[test]
fn where_user_namespaces_are_forbidden_the_message_offers_sudo_or_sim() {
    let Some(_machine) = machine(&["unshare", "setpriv"]) else { return };
    // The limit is that of a user namespace of the test's own, and the binary gets no capability.
    let script = format!(
        "echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all {BINARY} demo"
    );
    let stderr = finish(Command::new("unshare").args(["--map-root-user", "sh", "-c", &script]))
        .with_code(1)
        .stderr;
    assert!(stderr.contains("`sudo`") && stderr.contains("`--sim`"), "{stderr}");
}

#[test]
fn long_frames_cross_either_backend() {
    let Some(_machine) = machine(&[]) else { return };
    // The longest that fit one chunk of AF_XDP, the shortest that need two, and jumbo frames.
    for mtu in [3352, 3700, 9000] {
        let long = format!(
            "--set topology.mtu={mtu} --set traffic.west.size={mtu} --set traffic.east.size={}",
            mtu - 7
        );
        for run in runs::<2>(&format!(
            "{SLOW} {long} --set coding.drain=xor --vary engine.backend=af_xdp,af_packet"
        )) {
            assert_lossless(&run);
            assert!(number(&run, "fabric.decoded_packets") > 0.0);
        }
    }
}
