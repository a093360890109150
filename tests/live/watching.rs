//! `top`, `trace`, metrics, telemetry reports and the tail of a live run.

use std::net::UdpSocket;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::fabric::Fabric;
use crate::service::eventually;
use crate::support::{BINARY, Ended, command, finish, number, runs, xorfabric};
use crate::{BACKENDS, machine};

/// The stories that `trace FLAGS` tells while `work` is done.
fn traced(fabric: &Fabric, flags: &str, work: impl FnOnce()) -> Vec<Value> {
    let mut trace = command(&format!("trace {} --json --timeout 30s {flags}", fabric.name));
    let mut trace = trace.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(trace.stderr.as_mut().unwrap(), &mut [0; "waiting".len()]).unwrap();
    work();
    Ended::from(trace.wait_with_output().unwrap()).with_code(0).json()["packets"]
        .as_array()
        .unwrap()
        .clone()
}

fn steps(story: &Value, event: &str) -> String {
    let steps = story["steps"].as_array().unwrap().iter().filter(|step| step["event"] == event);
    steps.map(|step| step["node"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn trace_tells_each_hop_of_the_packets_that_match_and_where_one_is_dropped() {
    let Some(_machine) = machine(&["ping"]) else { return };
    for (backend, sets) in BACKENDS
        .into_iter()
        .zip(["engine.threads=2", "repair.segment=dynamic --set rate_control.algorithm=hpcc"])
    {
        let fabric = Fabric::up(&format!("hotspot --set engine.backend={backend} --set {sets}"));
        let ping =
            |flags: &str| drop(finish(&mut fabric.on("h0", &format!("ping -i 0.05 -W 1 {flags}"))));
        let stories = traced(&fabric, "--to h17 --protocol icmp -c 2", || {
            xorfabric(&format!("trace {} --timeout 1s", fabric.name)).with_code(1);
            ["-c 2 h1", "-c 1 h17", "-c 2 -6 h17"].into_iter().for_each(ping);
        });
        assert_eq!(Vec::from_iter(stories.iter().map(|story| &story["bytes"])), [84, 104]);
        for story in &stories {
            assert_eq!(
                [steps(story, "left"), steps(story, "delivered")],
                ["h0 r0 r1 r2 r22 r17", "h17"],
                "{story}"
            );
        }
        let story = &traced(&fabric, "--from h0 -c 1", || ping("-c 1 -t 3 h17"))[0];
        assert!(story["outcome"] == "ttl" && steps(story, "dropped") == "r2", "{story}");
    }
}

#[test]
fn top_and_the_metrics_show_a_congested_link_and_trace_its_coding() {
    let Some(_machine) = machine(&["curl", "iperf3", "promtool", "tmux"]) else { return };
    let collector = UdpSocket::bind("127.0.0.1:0").unwrap();
    let fabric = Fabric::up(&format!(
        "hotspot --metrics 0 --set topology.rate=10M --set topology.host_rate=40M --set coding.drain=xor --set telemetry.collector={}",
        collector.local_addr().unwrap()
    ));
    let transfer = fabric.iperf3("h0", "h1", "--udp --bitrate 16M --time 6");
    assert!(eventually(|| number(&fabric.status(), "fabric.coded_packets") > 0.0));
    let stories = traced(&fabric, "--protocol udp --port 5201 -c 200", || ());
    assert!(
        stories
            .iter()
            .any(|story| steps(story, "coded") == "r0" && steps(story, "delivered") == "h1")
    );

    let table = xorfabric(&format!("top {} --interval 300ms", fabric.name)).with_code(0).stdout;
    let hot: Vec<_> = table
        .lines()
        .find(|line| line.contains("r0 -> r1 "))
        .unwrap()
        .split('|')
        .map(str::trim)
        .collect();
    assert!(hot[2] == "up" && hot[3] != "0%" && hot[8] != "0", "{table}");
    let folder = tempfile::tempdir().unwrap();
    let tmux = |words: &[&str]| {
        finish(Command::new("tmux").arg("-S").arg(folder.path().join("tmux")).args(words))
    };
    tmux(&[
        "new",
        "-d",
        "-x",
        "100",
        "-y",
        "12",
        &format!("timeout 60 {BINARY} top {}", fabric.name),
    ])
    .with_code(0);
    let soon = |holds: &dyn Fn() -> bool| {
        (0..300).any(|_| (std::thread::sleep(Duration::from_millis(50)), holds()).1)
    };
    assert!(soon(&|| ["h0 -> r0", "(q)uit"]
        .iter()
        .all(|text| tmux(&["capture-pane", "-p"]).stdout.contains(text))));
    tmux(&["send", "q"]);
    assert!(soon(&|| tmux(&["has-session"]).code != Some(0)));
    transfer.report();

    let status = fabric.status();
    let address = status["metrics"].as_str().unwrap();
    let page = finish(Command::new("curl").args([
        "--silent",
        "--fail",
        "--noproxy",
        "*",
        &format!("http://{address}/metrics"),
    ]))
    .with_code(0)
    .stdout;
    std::fs::write(folder.path().join("page"), &page).unwrap();
    finish(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(folder.path().join("page")).unwrap()),
    )
    .with_code(0);
    let value = |start: String| {
        page.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok()).unwrap()
    };
    let coded = value(format!("xorfabric_coded_packets_total{{fabric=\"{}\"}} ", fabric.name));
    assert!(
        address.starts_with("127.0.0.1:")
            && coded >= number(&status, "fabric.coded_packets")
            && coded > 0.0
    );
    assert_eq!(
        value(format!(
            "xorfabric_link_groups_total{{fabric=\"{}\",from=\"r0\",to=\"r1\"}} ",
            fabric.name
        )),
        coded
    );

    let mut report = [0; 2000];
    collector.set_nonblocking(true).unwrap();
    assert!(collector.recv(&mut report).is_ok() && report[..7] == [0x20, 0, 0, 0, 0, 1, 0]);
    assert_eq!(Fabric::up("incast").status()["metrics"], Value::Null);
}

#[test]
fn the_parts_of_a_live_tail_add_up_and_its_pauses_are_found() {
    let Some(_machine) = machine(&[]) else { return };
    let slow = "--set topology.rate=10M --set traffic.west.rate=7M --set traffic.east.rate=7M --set traffic.victim.rate=0.4M";
    for run in runs::<2>(&format!(
        "hotspot {slow} --set duration=2s --set warmup=1s --vary engine.threads=1,2"
    )) {
        let (victim, tail) = (&run["traffic"]["victim"], &run["traffic"]["victim"]["tail"]);
        let sum: f64 = ["source", "queueing", "paused", "decoding", "wire", "lateness"]
            .map(|part| number(tail, &format!("{part}_ns")))
            .iter()
            .sum();
        assert!((sum / number(tail, "latency_ns") - 1.0).abs() < 0.001, "{tail}");
        assert!(
            tail["followed"] == victim["latency_ns"]["samples"] && number(tail, "paused_ns") > 0.0,
            "{victim}"
        );
        assert_eq!([&tail["worst_hop"]["from"], &tail["worst_hop"]["to"]], ["r1", "r2"]);
        assert!(run["timeline"]["peak_queue_bytes"].as_array().unwrap().len() > 50);
    }
}
