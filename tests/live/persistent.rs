//! Fabrics under `up`, with stock programs on their hosts.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::fabric::{Fabric, start_until};
use crate::support::{command, finish, number, xorfabric};
use crate::{BACKENDS, entries, machine};

/// Slow links, so that they and not the machine are what TCP fills.
const SLOW: &str = "--set topology.rate=20M";

fn pingall(fabric: &Fabric) -> String {
    xorfabric(&format!("pingall {}", fabric.name)).with_code(0).stdout
}

fn namespaces(fabric: &Fabric) -> usize {
    entries("/run/netns")
        .iter()
        .filter(|name| name.starts_with(&format!("{}-", fabric.name)))
        .count()
}

fn process(id: f64) -> Pid {
    Pid::from_raw(id as i32).unwrap()
}

#[test]
fn every_host_reaches_every_other_with_full_size_packets() {
    let Some(_machine) = machine(&["ping", "ip"]) else { return };
    for (backend, (scenario, pairs, far)) in
        BACKENDS.iter().flat_map(|b| [(b, ("hotspot", 600, "h12")), (b, ("incast", 240, "h15"))])
    {
        let fabric = Fabric::up(&format!(
            "{scenario} --set engine.backend={backend} --set coding.drain=xor"
        ));
        // The very first packet gets through, over the longest path, with INT on.
        let ping = format!("ping -c 1 -W 5 -M do -s 1472 {far}");
        assert!(finish(&mut fabric.on("h0", &ping)).with_code(0).stdout.contains("ttl=59"));
        assert_eq!(pingall(&fabric), format!("{pairs} of {pairs} pairs of hosts answered\n"));

        // A host that has forgotten its gateway finds it by ARP, and fragments need no INT.
        finish(&mut fabric.on("h0", "ip neighbour flush dev eth0")).with_code(0);
        finish(&mut fabric.on("h0", &format!("ping -c 1 -W 5 -s 5000 {far}"))).with_code(0);

        let status = fabric.status();
        assert_eq!(
            (&status["engine"]["backend"], &status["hosts"]["h1"]["ipv4"]),
            (&(*backend).into(), &"198.18.0.2".into())
        );
        assert!(
            status["fabric"]["drops"].as_object().unwrap().values().all(|count| count == 0),
            "{}",
            status["fabric"]
        );
    }
}

#[test]
fn ipv6_traceroute_and_path_mtu_discovery_work_between_hosts() {
    let Some(_machine) = machine(&["ip", "iperf3", "ping", "tracepath", "traceroute"]) else {
        return;
    };
    for backend in BACKENDS {
        let fabric = Fabric::up(&format!(
            "hotspot {SLOW} --set engine.backend={backend} --set coding.drain=xor"
        ));
        let on_h0 = |program: &str| finish(&mut fabric.on("h0", program));
        assert_eq!(fabric.status()["hosts"]["h12"]["ipv6"], "2001:2::d");
        on_h0("ping -6 -c 1 -W 5 -M do -s 1452 h12").with_code(0);
        on_h0("ip neighbour flush dev eth0").with_code(0);
        on_h0("ping -6 -c 1 -W 5 -s 5000 h12").with_code(0);

        let transfers = [("h0", "h7"), ("h3", "h12")]
            .map(|(from, to)| fabric.iperf3(from, to, "--version6 --time 1"));
        assert!(
            transfers
                .map(|transfer| number(&transfer.report(), "end.sum_received.bytes"))
                .iter()
                .all(|&bytes| bytes > 0.0)
        );
        let status = fabric.status();
        assert!(number(&status, "fabric.decoded_packets") > 0.0);
        assert_eq!(
            number(&status, "fabric.drops.unsupported") + number(&status, "fabric.drops.malformed"),
            0.0
        );

        for (version, nobody) in [("-4", "198.18.9.9"), ("-6", "2001:2::909")] {
            let hops = |arguments: &str| {
                let lines = on_h0(&format!("traceroute {version} -q 1 -w 5 {arguments}"))
                    .with_code(0)
                    .stdout;
                lines
                    .lines()
                    .skip(1)
                    .filter_map(|line| line.split_whitespace().nth(1))
                    .collect::<Vec<_>>()
                    .join(" ")
            };
            assert_eq!(
                [hops("h7"), hops("-I h24"), hops("r6")],
                ["r0 r1 r2 r7 h7", "r0 r4 r24 h24", "r0 r1 r6"]
            );
            assert!(
                on_h0(&format!("tracepath {version} -n h7"))
                    .with_code(0)
                    .stdout
                    .contains("pmtu 1500 hops 5 back 5")
            );
            on_h0(&format!("ping {version} -c 1 -W 5 r12")).with_code(0);
            assert!(
                on_h0(&format!("ping -c 1 -W 5 {nobody}"))
                    .with_code(1)
                    .stdout
                    .to_lowercase()
                    .contains("unreachable")
            );
        }
    }
}

#[test]
fn a_node_has_its_documented_interfaces_and_no_way_out() {
    let Some(_machine) = machine(&["ip"]) else { return };
    let fabric = Fabric::up("hotspot --set topology.dims=[5,3]");
    let output = |node: &str, program| finish(&mut fabric.on(node, program)).with_code(0).stdout;
    assert_eq!(output("r2", "ls /sys/class/net"), "h2\nlo\nr1\nr12\nr3\nr7\n");
    assert_eq!(
        output("h2", "ip route").trim(),
        "198.18.0.0/15 via 198.19.0.3 dev eth0 proto static onlink"
    );
    assert_eq!(output("h2", "uname -n"), "h2\n");
    assert!((0..15).all(|host| output(&format!("h{host}"), "ip neighbour").contains("STALE")));
    finish(Command::new("ip").args(["-n", &format!("{}-h2", fabric.name), "link", "show", "eth0"]))
        .with_code(0);

    finish(fabric.on("h0", "sh -c").arg("exit 42")).with_code(42);
    assert!(
        finish(&mut fabric.on("h77", "true")).with_code(2).stderr.contains("did you mean `h7`?")
    );
}

#[test]
fn a_file_sent_by_tcp_through_a_coded_hot_spot_keeps_its_hash() {
    let Some(_machine) = machine(&["iperf3", "socat", "sha256sum"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let [sent, received] =
        ["sent", "received"].map(|name| folder.path().join(name).display().to_string());
    fs::write(
        &sent,
        (0..1_000_000u32)
            .flat_map(|n| n.wrapping_mul(0x9e37_79b9).to_le_bytes())
            .collect::<Vec<_>>(),
    )
    .unwrap();
    let hash = |file: &str| {
        finish(Command::new("sha256sum").arg(file)).with_code(0).stdout[..64].to_owned()
    };

    for backend in BACKENDS {
        let fabric = Fabric::up(&format!(
            "hotspot {SLOW} --set engine.backend={backend} --set coding.drain=xor"
        ));
        let mut receiver = start_until(
            &mut fabric.on("h7", &format!("socat -d -d -u TCP4-LISTEN:5000 CREATE:{received}")),
            "listening",
        );
        let rival = fabric.iperf3("h3", "h12", "--time 3 --congestion cubic");
        finish(&mut fabric.on("h0", &format!("socat -u OPEN:{sent} TCP4:h7:5000"))).with_code(0);
        assert!(receiver.wait().unwrap().success());
        assert!(number(&rival.report(), "end.sum_received.bytes") > 0.0);

        assert_eq!(hash(&received), hash(&sent));
        let status = fabric.status();
        assert!(number(&status, "fabric.decoded_packets") > 100.0, "{}", status["fabric"]);
        assert_eq!(
            number(&status, "fabric.drops.undecodable") + number(&status, "fabric.drops.malformed"),
            0.0
        );
    }
}

/// For each pause frame in `file`, as tshark reads it: destination, opcode, class vector and the
/// time of priority 0.
fn pauses(file: &Path) -> Vec<String> {
    let fields = ["eth.dst", "macc.opcode", "macc.cbfc.enbv", "macc.cbfc.pause_time.c0"]
        .map(|field| ["-e", field]);
    let mut tshark = Command::new("tshark");
    tshark
        .args(["-n", "-Y", "macc && !_ws.malformed && !_ws.expert", "-T", "fields", "-r"])
        .arg(file);
    let mut lines: Vec<_> = finish(tshark.args(fields.as_flattened()))
        .with_code(0)
        .stdout
        .lines()
        .map(String::from)
        .collect();
    lines.sort();
    lines.dedup();
    lines
}

#[test]
fn tshark_decodes_our_pause_frames_as_802_1qbb() {
    let Some(_machine) = machine(&["iperf3", "tshark"]) else { return };
    for backend in BACKENDS {
        let fabric = Fabric::up(&format!("hotspot {SLOW} --set engine.backend={backend}"));
        let folder = tempfile::tempdir().unwrap();
        let mut files = vec![folder.path().join("ours.pcapng")];
        let mut captures = vec![start_until(
            command(&format!("capture {} r1:r2 -w", fabric.name)).arg(&files[0]),
            "capturing",
        )];
        // The kernel's own capture sees the same frames, unless XDP takes them first.
        if backend == "af_packet" {
            files.push(folder.path().join("kernel.pcapng"));
            captures.push(start_until(
                fabric.on("r1", "tshark -n -i r2 -w").arg(&files[1]),
                "Capture started",
            ));
        }
        let transfers = [("h0", "h7"), ("h3", "h12")]
            .map(|(from, to)| fabric.iperf3(from, to, "--udp --bitrate 14M --time 2"));
        for report in transfers.map(|transfer| transfer.report()) {
            assert_eq!(number(&report["end"]["streams"][0], "udp.out_of_order"), 0.0);
        }

        for (mut capture, file) in captures.into_iter().zip(files) {
            kill_process(Pid::from_child(&capture), Signal::INT).unwrap();
            capture.wait().unwrap();
            assert_eq!(
                pauses(&file),
                [0, 65535].map(|time| format!("01:80:c2:00:00:01\t0x0101\t0x0001\t{time}"))
            );
        }
    }
}

#[test]
fn down_needs_no_scenario_and_spares_all_else() {
    let Some(_machine) = machine(&["ip"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ring.toml");
    fs::write(&file, "topology = { kind = 'torus', dims = [3] }").unwrap();
    let [first, second] = [(); 2].map(|()| Fabric::up(&file.display().to_string()));
    xorfabric(&format!("up hotspot --name {}", first.name)).with_code(1);
    drop(folder);

    let pids = first.status()["pids"].clone();
    xorfabric(&format!("down {}", first.name)).with_code(0);
    assert_eq!((namespaces(&first), namespaces(&second)), (0, 6));
    for id in [&pids["engine"][0], &pids["control"]] {
        assert!(fs::read_link(format!("/proc/{id}/exe")).is_err(), "process {id} lives");
    }
    assert!(pingall(&second).starts_with("6 of 6"));
    let listed = xorfabric("status").with_code(0).stdout;
    assert!(listed.contains(&second.name) && !listed.contains(&first.name), "{listed}");
    xorfabric(&format!("down {}", first.name)).with_code(1);

    // Someone else's namespace is in the way of a new fabric, which leaves it as it was.
    let ip = |verb| finish(Command::new("ip").args(["netns", verb, &format!("{}-h1", first.name)]));
    ip("add").with_code(0);
    let (refused, left) =
        (xorfabric(&format!("up hotspot --name {}", first.name)), namespaces(&first));
    ip("delete").with_code(0);
    assert!(refused.with_code(1).stderr.contains("-h1 exists") && left == 1);
    assert!(!entries("/run/xorfabric").contains(&first.name));
}

#[test]
fn forwarding_outlives_the_daemon_and_down_outlives_the_engine() {
    let Some(_machine) = machine(&[]) else { return };
    let fabric = Fabric::up("grid");
    let status = fabric.status();
    kill_process(process(number(&status, "pids.control")), Signal::KILL).unwrap();
    assert!(pingall(&fabric).starts_with("132 of 132"));
    assert!(fabric.status()["pids"]["control"].is_null());

    kill_process(process(status["pids"]["engine"][0].as_f64().unwrap()), Signal::KILL).unwrap();
    xorfabric(&format!("status {}", fabric.name)).with_code(1);
    xorfabric(&format!("down {}", fabric.name)).with_code(0);
    assert_eq!(namespaces(&fabric), 0);
}

#[test]
fn pingall_names_the_pairs_that_fail() {
    let Some(_machine) = machine(&[]) else { return };
    let broken = "--set topology.kind=mesh --set topology.dims=[3] --set topology.link=[{ends=['r1','r2'],loss=1}]";
    let fabric = Fabric::up(&format!("hotspot {broken} --set traffic=[]"));
    let ended = xorfabric(&format!("pingall {}", fabric.name)).with_code(1);
    assert!(
        ended.stdout.starts_with("2 of 6")
            && ended.stderr.contains("h0 -> h2, h1 -> h2, h2 -> h0, h2 -> h1")
    );
}
