//! The Wireshark dissector, in tshark.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use crate::fabric::{Fabric, start_until};
use crate::machine;
use crate::support::{command, finish, number, runs, xorfabric};

/// Frames that tshark or the dissector finds fault with, or that neither knows. Generated traffic has no UDP checksum.
pub(crate) const FAULTY: &str =
    "_ws.malformed || _ws.lua.error || _ws.expert.severity >= warning || data";

/// A line with the `fields` of each frame in `file` that passes the `filter`.
pub(crate) fn read(file: &Path, filter: &str, fields: &str) -> Vec<String> {
    let script = file.with_extension("lua");
    std::fs::write(&script, xorfabric("dissector").with_code(0).stdout).unwrap();
    let mut tshark = Command::new("tshark");
    tshark.arg("-r").arg(file).args([
        "-X",
        &format!("lua_script:{}", script.display()),
        "-Y",
        filter,
        "-T",
        "fields",
    ]);
    let ended = finish(tshark.args(fields.split(' ').flat_map(|field| ["-e", field]))).with_code(0);
    assert!(!ended.stderr.contains("Lua"), "{}", ended.stderr);
    ended.stdout.lines().map(|line| line.replace('\t', " ")).collect()
}

/// A pcap file with these Ethernet `frames`.
fn write(file: &Path, frames: &[Vec<u8>]) {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let record = |frame: &Vec<u8>| {
        [words(&[0, 0, frame.len() as u32, frame.len() as u32]), frame.clone()].concat()
    };
    let start = words(&[0xa1b2_c3d4, 2 | 4 << 16, 0, 0, 65_535, 1]);
    std::fs::write(
        file,
        start.into_iter().chain(frames.iter().flat_map(record)).collect::<Vec<_>>(),
    )
    .unwrap();
}

fn udp_frame(port: u16, payload: &[u8]) -> Vec<u8> {
    let [[a, b], [c, d], [e, f]] =
        [28 + payload.len() as u16, port, 8 + payload.len() as u16].map(u16::to_be_bytes);
    let ip = [0x45, 0, a, b, 0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
    [&[2; 12][..], &[8, 0], &ip, &[0xc0, 0, c, d, e, f, 0, 0], payload].concat()
}

#[test]
fn every_kind_of_frame_of_a_simulated_run_is_read_whole() {
    let Some(_machine) = machine(&["tshark"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let (file, mut kinds, mut protocols) =
        (folder.path().join("run.pcapng"), BTreeSet::new(), BTreeSet::new());
    let flow = "traffic.east={name='east',from='h3',to='h12',flows={size='1MB'}}";
    for (port, sets) in [
        ("r2:r7", "coding.drain=xor --set routing.hello=1ms --set topology.link=[{ends=['r6','r7'],loss=0.1}]".into()),
        ("r2:r7", "coding.drain=xor --set drain_timeout=50ms --set fault=[{link=['r7','r12'],action='pause-storm',at='50ms'}]".into()),
        ("r1:r6", "coding.drain=xor".into()),
        ("r2:r7", "coding.drain=segment --set flow_control.kind=credit --set fault=[{link=['r1','r6'],action='down',at='50ms'}]".into()),
        ("r2:r7", format!("rate_control.algorithm=hpcc --set repair.segment=dynamic --set topology.loss=0.01 --set {flow}")),
        ("r2:r7", "rate_control.algorithm=hpcc --set telemetry.int=false".into()),
        ("r1:r2", "flow_control.pause_encoding=private --set flow_control.watchdog=20ms".into()),
        ("h0:eth0", "flow_control.kind=f-pfc".into()),
        ("h7:eth0", format!("repair.paths=all --set rate_control.algorithm=dcqcn --set topology.loss=0.1 --set {flow}")),
        ("h0:eth0", "traffic=[{name='job',collective={op='all-reduce',algorithm='in-network',size='30kB'}}] --set topology.loss=0.05".into()),
    ] {
        let scenario = format!("hotspot --sim --set duration=100ms --set warmup=0s --set {sets}");
        xorfabric(&format!("capture {} {port} -w {}", scenario, file.display())).with_code(0);
        assert_eq!(read(&file, FAULTY, "frame.number frame.protocols _ws.expert.message"), [""; 0], "{sets}");

        let frames = read(&file, "frame", "frame.protocols xorfabric.kind");
        for (stack, kind) in frames.iter().filter_map(|frame| frame.split_once(' ')) {
            protocols.extend(stack.split(':').map(String::from));
            kinds.extend(kind.split(',').filter_map(|kind| kind.parse::<u8>().ok()));
        }
        if sets == "coding.drain=xor" {
            let [run] = runs(&scenario);
            let ends = |link: &&serde_json::Value| [&link["from"], &link["to"]].iter().all(|end| *end == "r1" || *end == "r6");
            let both = run["links"].as_array().unwrap().iter().filter(ends);
            assert_eq!(frames.len() as f64, both.map(|link| number(link, "packets") + number(link, "control_frames")).sum::<f64>());
            assert_eq!(BTreeSet::from_iter(read(&file, "xorfabric.kind == 2 && ip.src == 198.18.0.1", "int.hop.node")), ["2,1,0".into()].into());
        }
    }
    assert_eq!(kinds, (1..=11).collect());
    for protocol in [
        "int",
        "xorfabric_hpcc",
        "xorfabric_repair",
        "xorfabric_parity",
        "xorfabric_reduction",
        "xorfabric_rate",
        "xorfabric_flow",
        "xorfabric_traffic",
    ] {
        assert!(protocols.contains(protocol), "{protocol} is not among {protocols:?}");
    }
}

#[test]
fn the_acks_and_naks_of_a_flow_are_read_with_the_links_that_they_report() {
    let Some(_machine) = machine(&["tshark"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("flow.pcapng");
    let flow = "traffic.east={name='east',from='h3',to='h12',flows={size='1MB'}}";
    let sets = format!("--set rate_control.algorithm=hpcc --set topology.loss=0.02 --set {flow}");
    xorfabric(&format!("capture hotspot h12:eth0 --sim {sets} -c 200 -w {}", file.display()))
        .with_code(0);
    assert_eq!(read(&file, FAULTY, "frame.number"), [""; 0]);
    let fields = "xorfabric_flow.opcode xorfabric_flow.link.id";
    let replies = BTreeSet::from_iter(read(&file, "xorfabric_flow.kind == 5", fields));
    // A link's id is 67 times its router plus its port. These are of r3, r2, r7 and r12.
    assert_eq!(Vec::from_iter(replies), ["2 202,137,473,804", "3 202,137,473,804"]);
}

#[test]
fn every_header_of_uet_is_read() {
    let Some(_machine) = machine(&["tshark"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("uet.pcapng");
    let incast =
        "traffic.job={name='job',from='h1-h15',to='h0',transport='uet',flows={size='100kB'}}";
    let sets = format!(
        "--set rate_control.algorithm=rccc --set topology.loss=0.02 --set transport.uet.probes=true --set {incast}"
    );
    xorfabric(&format!("capture all-reduce h0:eth0 --sim {sets} -w {}", file.display()))
        .with_code(0);
    assert_eq!(read(&file, FAULTY, "frame.number"), [""; 0]);
    let values = |filter, field| Vec::from_iter(BTreeSet::from_iter(read(&file, filter, field)));
    assert_eq!(values("xorfabric_flow", "xorfabric_flow.uet.opcode"), ["0", "1", "2", "3", "4"]);
    assert_eq!(values("xorfabric_flow.uet.last == 1", "xorfabric_flow.uet.psn"), ["68"]);
    assert_eq!(values("xorfabric_flow.uet.opcode == 3", "xorfabric_flow.uet.last_hop"), ["0", "1"]);
    assert!(values("xorfabric_flow.uet.sack", "xorfabric_flow.uet.cumulative").len() > 1);
    assert!(values("xorfabric_flow.kind == 7", "xorfabric_flow.uet.target").len() > 1);
}

#[test]
fn tcp_is_found_inside_the_int_of_a_live_capture() {
    let Some(_machine) = machine(&["iperf3", "tshark"]) else { return };
    let fabric = Fabric::up(
        "hotspot --set topology.rate=20M --set topology.host_rate=60M --set coding.drain=xor",
    );
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("live.pcapng");
    let mut capture = start_until(
        &mut command(&format!("capture {} r0:r1 -c 1000 -w {}", fabric.name, file.display())),
        "capturing",
    );
    fabric.iperf3("h0", "h6", "--time 2 --congestion cubic").report();
    assert!(capture.wait().unwrap().success());
    assert_eq!(read(&file, "_ws.malformed || _ws.lua.error", "frame.number"), [""; 0]);
    assert!(!read(&file, "int.hop.node == 0 && tcp.dstport == 5201", "frame.number").is_empty());
    assert!(!read(&file, "xorfabric.kind == 1", "frame.number").is_empty());
}

/// The shims and headers are those of the INT specification's examples: two hops of at most eight, each with its
/// node and queue.
#[test]
fn the_examples_of_the_specification_and_a_report_are_read_and_a_short_frame_is_malformed() {
    let Some(_machine) = machine(&["tshark"]) else { return };
    let header = [0x20, 0, 2, 6, 0x90, 0, 0, 0, 0, 0, 0, 0];
    let hops = [0, 0, 0, 2, 1, 0, 1, 0, 0, 0, 0, 1, 3, 0, 0, 9];
    let tcp = [0xc0, 1, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 1, 0, 0, 0, 0, 0];
    let before_tcp = udp_frame(9555, &[&[0x18, 7, 0, 6][..], &header, &hops, &tcp].concat());
    let in_udp = udp_frame(9555, &[&[0x14, 7, 0x30, 0x39][..], &header, &hops].concat());
    let report = udp_frame(32766, &xorfabric_proto::wire::report::emit(7, 5, &before_tcp[14..]));
    let short = udp_frame(9555, &[&[0x18, 7, 0, 6][..], &header].concat());

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("examples.pcap");
    write(&file, &[before_tcp, in_udp, report, short]);
    let fields = "int.remaining_hops int.hop.node int.hop.queue_id int.hop.queue_bytes tcp.dstport int.port int_report.node int_report.sequence";
    assert_eq!(
        read(&file, "!_ws.malformed && !(_ws.expert.severity >= error)", fields),
        ["6 2,1 1,3 256,9 80   ", "6 2,1 1,3 256,9  12345  ", "6 2,1 1,3 256,9   7 5"]
    );
    assert_eq!(read(&file, "int.short", "frame.number"), ["4"]);
}
