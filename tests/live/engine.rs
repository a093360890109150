//! The engine's settings: threads, cores and offload.

use std::fs;

use crate::fabric::{Fabric, start_until};
use crate::support::{assert_lossless, finish, number, runs, xorfabric};
use crate::{BACKENDS, machine};

/// Thresholds of a few frames, so that a pause that came late would overflow its headroom.
const TIGHT: &str = "incast --set duration=400ms --set topology.rate=20M --set traffic.burst.rate=18M \
    --set traffic.burst.burst.on=200ms --set flow_control.xoff=6kB --set flow_control.xon=3kB";

#[test]
fn threads_lose_nothing_under_pauses_and_coding_even_on_one_core() {
    let Some(_machine) = machine(&[]) else { return };
    for (backend, keys) in
        BACKENDS.into_iter().zip(["threads=2", "threads=5 --set engine.cpus=[0]"])
    {
        for run in runs::<4>(&format!(
            "{TIGHT} --set engine.backend={backend} --set engine.{keys} \
             --vary engine.wiring=veth,memory --vary coding.drain=off,xor"
        )) {
            assert_lossless(&run);
            assert!(number(&run, "fabric.pause_frames") > 100.0, "{}", run["fabric"]);
            let links = run["links"].as_array().unwrap();
            assert_eq!(links.len(), 96);
            let stamped =
                links.iter().filter_map(|link| link["int"]["queue_bytes"]["samples"].as_u64());
            assert!(stamped.sum::<u64>() > 0);
        }
    }
}

#[test]
fn threads_keep_to_their_cores_and_memory_wiring_joins_them_without_a_veth() {
    let Some(_machine) = machine(&["ip"]) else { return };
    let fabric = Fabric::up(
        "incast --set engine.threads=2 --set engine.cpus=[0] --set engine.wiring=memory",
    );
    xorfabric(&format!("pingall {}", fabric.name)).with_code(0);
    let tasks =
        fs::read_dir(format!("/proc/{}/task", fabric.status()["pids"]["engine"][0])).unwrap();
    let states = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
    let pinned = states
        .filter(|s| s.starts_with("Name:\tengine\n") && s.contains("Cpus_allowed_list:\t0\n"));
    assert_eq!(pinned.count(), 2);
    let links = |router| finish(&mut fabric.on(&format!("r{router}"), "ip -brief link")).stdout;
    let ends = (0..20).map(links).collect::<String>();
    assert_eq!(ends.lines().filter(|line| line.starts_with('r')).count(), 0);
    assert_eq!(ends.lines().filter(|line| line.starts_with('h')).count(), 16);

    let refused = xorfabric("run incast --set engine.cpus=[0,9999]").with_code(2).stderr;
    assert!(refused.contains("cannot run on core 9999"), "{refused}");
}

#[test]
fn with_offload_long_frames_cross_as_real_packets_and_a_file_keeps_its_bytes() {
    let Some(_machine) = machine(&["ethtool", "ip", "socat"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let [sent, received] =
        ["sent", "received"].map(|name| folder.path().join(name).display().to_string());
    let bytes: Vec<_> =
        (0..5_000_000u32).flat_map(|n| n.wrapping_mul(0x9e37_79b9).to_le_bytes()).collect();
    fs::write(&sent, &bytes).unwrap();

    for (version, keys) in [(4, "engine.wiring=memory"), (6, "engine.threads=2")] {
        let fabric = Fabric::up(&format!(
            "incast --set topology.rate=unlimited --set adapter.offload=true --set {keys}"
        ));
        let features = finish(&mut fabric.on("h0", "ethtool -k eth0")).stdout;
        assert!(features.contains("tcp-segmentation-offload: on"), "{features}");
        let listen =
            format!("socat -d -d -b 1000000 -u TCP{version}-LISTEN:5000 CREATE:{received}");
        let mut receiver = start_until(&mut fabric.on("h15", &listen), "listening");
        let send = format!("socat -b 1000000 -u OPEN:{sent} TCP{version}:h15:5000");
        finish(&mut fabric.on("h0", &send)).with_code(0);
        assert!(receiver.wait().unwrap().success() && fs::read(&received).unwrap() == bytes);

        // Both hosts saw far fewer frames than the fabric carried packets.
        let status = fabric.status();
        let entering =
            status["links"].as_array().unwrap().iter().find(|link| link["from"] == "h0").unwrap();
        let packets = number(entering, "packets");
        assert!(packets * 1500.0 > bytes.len() as f64, "{entering}");
        for (host, direction) in [("h0", "tx"), ("h15", "rx")] {
            let stats = finish(&mut fabric.on(host, "ip -json -stats link show eth0")).json();
            assert!(
                number(&stats[0], &format!("stats64.{direction}.packets")) < packets / 2.0,
                "{stats}"
            );
        }
        assert_eq!(
            number(&status, "fabric.drops.mtu") + number(&status, "fabric.drops.malformed"),
            0.0
        );
    }
}

#[test]
fn with_offload_the_generator_loses_nothing() {
    let Some(_machine) = machine(&[]) else { return };
    let [veth, memory] =
        runs(&format!("{TIGHT} --set adapter.offload=true --vary engine.wiring=veth,memory"));
    [&veth, &memory].into_iter().for_each(assert_lossless);
    assert_eq!([&veth, &memory].map(|run| run["engine"]["backend"].as_str().unwrap()), BACKENDS);
}

#[test]
fn hosts_discover_a_narrow_link_and_other_packets_are_cut_for_it() {
    let Some(_machine) = machine(&["iperf3", "ping", "tracepath"]) else { return };
    let fabric = Fabric::up("hotspot --set topology.link=[{ends=['r1','r2'],mtu=1300}]");
    finish(&mut fabric.on("h0", "ping -c 1 -W 5 -M dont -s 1472 h7")).with_code(0);
    assert!(number(&fabric.status(), "fabric.fragmented_packets") > 0.0);
    for version in ["-4", "-6"] {
        let path = finish(&mut fabric.on("h0", &format!("tracepath {version} -n h7"))).stdout;
        assert!(path.contains("pmtu 1300 hops 5"), "{path}");
        let report = fabric.iperf3("h0", "h2", &format!("{version} --bytes 2M")).report();
        assert!(number(&report, "end.sum_received.bytes") > 1e5);
    }
}
