//! Testbeds, with namespaces for machines. Only IP joins them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::machine;
use crate::netns::Netns;
use crate::service::{Service, eventually};
use crate::support::{BINARY, Ended, assert_lossless, finish, number, xorfabric};

const TOOLS: [&str; 7] = ["curl", "ethtool", "ip", "nsenter", "ping", "setpriv", "unshare"];
const NAMES: [&str; 2] = ["a", "b"];
const CONTROL: &str = "tcp:192.0.2.1:7700";
/// r0 is on the first machine, and r1 on the second.
const PAIR: &str = "hotspot --set topology.kind=mesh --set topology.dims=[2] --set traffic=[] --set routing.hello=50ms";

/// Two machines with the files and links of a scenario.
struct Testbed {
    machines: [Netns; 2],
    folder: TempDir,
}

impl Testbed {
    fn new(scenario: &str) -> Self {
        let bed =
            Self { machines: [false; 2].map(Netns::new), folder: tempfile::tempdir().unwrap() };
        let ([a, b], out) = (&bed.machines, bed.path(""));
        a.join("wan", b, "wan", "mtu 9000");
        for (number, machine) in (1..).zip(&bed.machines) {
            machine.run(&format!("ip address add 192.0.2.{number}/24 dev wan; ip link set lo up"));
        }
        let flags = format!(
            "--machine a=192.0.2.1 --machine b=192.0.2.2 --name {} --out {}",
            a.name,
            out.display()
        );
        xorfabric(&format!("testbed {scenario} {flags}")).with_code(0);
        (0..2).for_each(|machine| drop(bed.links(machine, "up").with_code(0)));
        bed
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join("bed").join(file)
    }

    /// A program on a machine, in the testbed's folder. It sees the same mounts as the test.
    fn on(&self, machine: usize, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.machines[machine].name));
        command.args(program.split_whitespace()).current_dir(self.path(""));
        command
    }

    fn links(&self, machine: usize, action: &str) -> Ended {
        // It gets what its unit would give it.
        let script = format!(
            "setpriv --bounding-set -all,+net_admin,+sys_admin sh {}/links.sh {action}",
            NAMES[machine]
        );
        finish(&mut self.on(machine, &script))
    }

    fn control(&self, scenario: &str) -> Service {
        let arguments =
            format!("{BINARY} control {scenario} --listen {CONTROL} --certificates certificates");
        let mut daemon = Service::start(&mut self.on(0, &arguments));
        daemon.await_words("ready");
        daemon
    }

    fn router(&self, number: usize) -> Service {
        Service::start(
            &mut self
                .on(number, &format!("{BINARY} router --config {}/r{number}.toml", NAMES[number])),
        )
    }

    /// Starts all routers and hosts of a machine, as children of a `wrapper`.
    fn start_all(&self, machine: usize, wrapper: &str) -> Service {
        let script = format!(
            "for file in r*.toml; do {BINARY} router --config $file & done; exec {BINARY} hosts --config hosts.toml"
        );
        // They end with their namespace of processes.
        let mut command = self.on(machine, &format!("unshare --pid --kill-child {wrapper} sh -c"));
        Service::start(command.arg(script).current_dir(self.path(NAMES[machine])))
    }

    fn run(&self, arguments: &str) -> Ended {
        finish(&mut self.on(0, &format!("timeout 120 {BINARY} run {arguments} --listen {CONTROL} --certificates certificates")))
    }

    fn pings(&self) -> bool {
        let host = format!("{}-h0", self.machines[0].name);
        let ping = "ping -c 1 -W 1 -s 1472 198.18.0.2".split(' ');
        finish(Command::new("ip").args(["netns", "exec", &host]).args(ping)).code == Some(0)
    }

    /// curl on the second machine, for a `path` of the daemon.
    fn curl(&self, flags: &str, path: &str) -> Ended {
        let url = format!(
            "--resolve xorfabric-control:7700:192.0.2.1 https://xorfabric-control:7700{path}"
        );
        finish(&mut self.on(1, &format!("curl --silent --show-error --fail-with-body --noproxy * --max-time 20 {flags} {url}")))
    }

    fn get(&self, path: &str) -> Value {
        self.curl("--cacert b/ca.pem --cert b/client.pem", path).with_code(0).json()
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        (0..2).for_each(|machine| drop(self.links(machine, "down")));
    }
}

/// Kills them when it is dropped. `unshare` heeds no gentler signal.
struct Machines([Service; 2]);

impl Drop for Machines {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|all| _ = all.process.end(Signal::KILL));
    }
}

#[test]
fn routers_on_two_threads_keep_the_order_of_a_cable_with_several_queues_and_its_mtu() {
    let Some(_machine) = machine(&TOOLS) else { return };
    let traffic = "--set traffic=[{name='t',from='h0',to='h1',rate='30M',flows.size='100kB'},{name='p',from='h0',to='h1',rate='9M'}]";
    let scenario = format!(
        "{PAIR} {traffic} --set topology.link=[{{ends=['r1','h1'],rate='20M'}}] --set duration=1s"
    );
    let bed = Testbed::new(&scenario);
    let [a, b] = &bed.machines;
    a.join("cable", b, "cable", "numrxqueues 4 numtxqueues 4");
    for (number, name) in NAMES.iter().enumerate() {
        let path = bed.path(&format!("{name}/r{number}.toml"));
        let mut file: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
        let ports = file["port"].as_array_mut().unwrap();
        let to_router =
            ports.iter_mut().find(|port| port["peer"].as_str().unwrap().starts_with('r'));
        to_router.unwrap()["interface"] = "cable".into();
        file.insert("threads".into(), 2.into());
        file.insert("backend".into(), crate::BACKENDS[number].into());
        fs::write(path, file.to_string()).unwrap();
    }
    let _all = Machines([bed.start_all(0, ""), bed.start_all(1, "")]);
    let run = &bed.run(&format!("{scenario} --json")).with_code(0).json()["runs"][0];
    assert_lossless(run);
    assert!(
        number(run, "traffic.t.flows.retransmitted") == 0.0
            && number(run, "traffic.p.delivered") > 100.0,
        "{run}"
    );

    let _daemon = bed.control(PAIR);
    assert!(eventually(|| bed.pings()));
    a.run("ip link set cable mtu 1400");
    assert!(eventually(|| !a.run("ip link show cable").contains("mtu 1400") && bed.pings()));
}

#[test]
fn the_hot_spot_codes_across_two_machines_and_loses_nothing() {
    let Some(_machine) = machine(&[&TOOLS[..], &["shellcheck"]].concat()) else { return };
    let slower = "--set topology.rate=20M --set traffic.west.rate=14M --set traffic.east.rate=14M --set traffic.victim.rate=400k";
    let scenario = format!("hotspot {slower} --set duration=2s --set routing.hello=100ms");
    let bed = Testbed::new(&format!(
        "{scenario} --place r0=a --place r1=a --place r2=a --place r3=a --place r7=b --place r12=b"
    ));
    finish(Command::new("shellcheck").arg(bed.path("a/links.sh"))).with_code(0);
    let _all = Machines([bed.start_all(0, ""), bed.start_all(1, "--time --monotonic 1000000")]);

    let result = bed
        .run(&format!("{scenario} --vary coding.drain=off,xor --json --out result"))
        .with_code(0)
        .json();
    let [plain, coded] = [0, 1].map(|index| &result["runs"][index]);
    for run in [plain, coded] {
        assert_lossless(run);
        // The victim's hosts share a machine, and the others' do not.
        assert!(number(run, "traffic.victim.latency_ns.p50") > 0.0 && run["engine"]["clocks"] == 2);
        assert!(
            run["traffic"]["west"]["latency_ns"].is_null()
                && number(run, "traffic.west.throughput_bps") > 1e6
        );
    }
    assert!(number(plain, "fabric.pause_frames") > 0.0 && plain["fabric"]["coded_packets"] == 0);
    assert!(number(coded, "fabric.decoded_packets") > 100.0, "{}", coded["fabric"]);
    assert!(bed.path("result/report.html").exists());
}

#[test]
fn flows_and_programs_run_across_machines_from_files_that_only_the_daemon_has() {
    let Some(_machine) = machine(&TOOLS) else { return };
    let bed = Testbed::new(PAIR);
    let start = || Machines([bed.start_all(0, ""), bed.start_all(1, "--time --monotonic 5000")]);
    let all = start();
    fs::write(bed.path("sizes.txt"), "10000 0\n50000 100\n").unwrap();
    let flows = |name, keys| {
        format!("{{name='{name}',from='h0',to='h1',load=0.1,flows={{cdf='sizes.txt'}},{keys}}}")
    };
    let traffic = format!("{},{}", flows("own", "class=0"), flows("tcp", "transport='tcp'"));
    let result = bed
        .run(&format!("{PAIR} --set duration=1s --set traffic=[{traffic}] --json"))
        .with_code(0)
        .json();
    for traffic in result["runs"][0]["traffic"].as_object().unwrap().values() {
        assert!(
            number(traffic, "flows.started") > 10.0
                && traffic["flows"]["finished"] == traffic["flows"]["started"],
            "{traffic}"
        );
        assert!(
            number(traffic, "throughput_bps") > 1e6 && traffic["latency_ns"].is_null(),
            "{traffic}"
        );
    }

    let program = format!(
        "{PAIR} --set duration=500ms --set traffic=[{{name='t',from='h1',command=['hostname']}}] --json"
    );
    assert!(bed.run(&program).with_code(1).stderr.contains("`commands = true`"));
    drop(all);
    let file = fs::read_to_string(bed.path("b/hosts.toml")).unwrap();
    fs::write(bed.path("b/hosts.toml"), file.replace("commands = false", "commands = true"))
        .unwrap();
    let _all = start();
    assert_eq!(
        bed.run(&program).with_code(0).json()["runs"][0]["traffic"]["t"]["commands"][0]["stdout"],
        "h1\n"
    );
}

#[test]
fn routers_forward_without_their_daemon_and_strangers_get_nothing_from_it() {
    let Some(_machine) = machine(&TOOLS) else { return };
    let bed = Testbed::new(PAIR);
    // A host need not have the MAC that the fabric would give it.
    finish(
        Command::new("ip").args(
            format!("-n {}-h1 link set eth0 address 02:77:00:00:00:01", bed.machines[0].name)
                .split(' '),
        ),
    )
    .with_code(0);
    let mut routers = [0, 1].map(|number| bed.router(number));
    routers[1].await_words("waiting for the daemon");
    let mut daemon = bed.control(PAIR);
    daemon.await_words("all routers have joined");
    assert!(eventually(|| bed.pings()));

    xorfabric(&format!("certificates {}", bed.path("foreign").display())).with_code(0);
    let cut = r#"--json {"condition":[{"link":["r0","r1"]},"down"]}"#;
    for identity in ["", "--cert foreign/client.pem", "--cert certificates/control.pem"] {
        for (flags, path) in [("", "/v1/tables"), (cut, "/v1/link")] {
            let ended = bed.curl(&format!("--cacert b/ca.pem {identity} {flags}"), path);
            assert!(
                matches!(ended.code, Some(35 | 55 | 56)) && ended.stdout.is_empty(),
                "{:?} {}",
                ended.code,
                ended.stderr
            );
        }
    }
    let plain = finish(
        &mut bed.on(1, "curl --silent --noproxy * --max-time 20 http://192.0.2.1:7700/v1/tables"),
    );
    assert!(plain.code != Some(0) && !plain.stdout.contains("routers"));
    let other =
        finish(&mut bed.on(
            1,
            &format!("timeout 60 {BINARY} router --config b/r1.toml --certificates foreign"),
        ));
    assert!(other.with_code(1).stderr.contains("not of one set"));
    let old = bed.curl(
        "--cacert b/ca.pem --cert b/client.pem -H Connection:upgrade -H Upgrade:xorfabric/0.0.0",
        "/v1/join",
    );
    assert!(old.with_code(22).stdout.contains("install the same version"));
    assert!(bed.pings() && bed.get("/v1/counters")["outages"] == Value::Array(Vec::new()));
    bed.curl(&format!("--cacert b/ca.pem --cert b/client.pem {cut}"), "/v1/link").with_code(0);
    assert!(!bed.pings());
    bed.curl(
        &format!("--cacert b/ca.pem --cert b/client.pem {}", cut.replace("down", "up")),
        "/v1/link",
    )
    .with_code(0);

    daemon.process.end(Signal::KILL);
    routers[0].await_words("has gone");
    assert!(eventually(|| bed.pings()));
    let mut daemon = bed.control(PAIR);
    daemon.await_words("all routers have joined");
    assert!(
        number(&bed.get("/v1/counters"), "fabric.packet_hops") >= 12.0,
        "the routers have started again"
    );

    routers[1].process.end(Signal::KILL);
    assert!(eventually(|| bed.get("/v1/routers")["absent"] == serde_json::json!(["r1"])));
    routers[1] = bed.router(1);
    assert!(eventually(|| bed.pings()));
    assert!(routers.map(Service::stop)[0].contains("| r0 -> r1 | up"));
    assert!(!bed.machines[0].run("ip link show r0-r1").contains("PROMISC"));
}

#[test]
fn a_wrong_file_a_bridge_that_takes_pauses_and_tags_and_other_settings_are_named() {
    let Some(_machine) = machine(&TOOLS) else { return };
    let bed = Testbed::new(PAIR);
    bed.machines[0].run(
        "ip link set r0-r1 down name tunnel; ip link add r0-r1 mtu 2000 type veth peer inner mtu 2000; ip link add name between type bridge; \
         ip link set tunnel master between up; ip link set inner master between up; ip link set between up",
    );
    let mut daemon = bed.control(PAIR);
    let file = fs::read_to_string(bed.path("b/r1.toml")).unwrap();
    for (from, to, code, said) in [
        ("peer = \"r0\"", "peer = \"r2\"", 2, "r1 has no link to r2"),
        ("name = \"r1\"", "name = \"r9\"", 1, "has no r9"),
    ] {
        fs::write(bed.path("b/wrong.toml"), file.replace(from, to)).unwrap();
        let stderr =
            finish(&mut bed.on(1, &format!("timeout 60 {BINARY} router --config b/wrong.toml")))
                .with_code(code)
                .stderr;
        assert!(stderr.contains(said), "{stderr}");
    }

    let mut routers = [0, 1].map(|number| bed.router(number));
    routers[0].await_words("r0-r1: the link to r1 stays closed: pause frames do not arrive");
    daemon.await_words("r1: the link to r0 stays closed: pause frames do not arrive");
    assert!(!bed.pings());
    daemon.stop();
    assert!(bed.run(PAIR).with_code(1).stderr.contains("pause_encoding"));

    let mut daemon = bed.control(&format!("{PAIR} --set flow_control.pause_encoding=private"));
    daemon
        .await_words("r0: the link to r1 stays closed: frames arrive without their priority tags");
    bed.machines[0].run("ethtool -K inner txvlan off");
    assert!(eventually(|| bed.pings()));
    routers[1].process.end(Signal::TERM);
    let mut other =
        Service::start(&mut bed.on(1, &format!("{BINARY} control {PAIR} --listen unix:b/other")));
    other.await_words("ready");
    fs::write(bed.path("b/r1.toml"), file.replace(CONTROL, "unix:other")).unwrap();
    bed.router(1).await_words("its far end has other settings");
}

#[test]
fn the_units_are_sound_and_their_capabilities_are_enough() {
    let Some(_machine) = machine(&[&TOOLS[..], &["systemd-analyze"]].concat()) else {
        return;
    };
    let bed = Testbed::new(&format!("{PAIR} --set engine.backend=af_xdp"));
    let read = |unit: &str| {
        fs::read_to_string(format!(
            "{}/deploy/systemd/xorfabric-{unit}.service",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap()
    };
    for (unit, most_exposure) in [("control", 15), ("router@", 30), ("hosts", 35), ("links", 60)] {
        let file = bed.path(&format!("xorfabric-{unit}.service"));
        fs::write(&file, read(unit).replace("/usr/bin/xorfabric", BINARY)).unwrap();
        let analyze = |flags: &str| {
            finish(Command::new("systemd-analyze").args(flags.split(' ')).arg(&file)).with_code(0)
        };
        assert!(!analyze("verify --man=no").stderr.contains("xorfabric"));
        analyze(&format!("security --offline=true --threshold={most_exposure}"));
    }

    // The user owns none of root's files, and may not search the folders that the program was built in.
    fs::copy(BINARY, bed.path("xorfabric")).unwrap();
    finish(Command::new("chown").args(["-R", "65534"]).arg(bed.folder.path())).with_code(0);
    let start = |machine, unit: &str, arguments: &str| {
        let text = read(unit);
        let listed =
            text.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap();
        let all = format!("-all{}", listed.replace(' ', "").replace("CAP_", ",+").to_lowercase());
        let user = format!(
            "setpriv --reuid 65534 --regid 65534 --clear-groups --bounding-set {all} --inh-caps {all} --ambient-caps {all}"
        );
        Service::start(&mut bed.on(machine, &format!("{user} ./xorfabric {arguments}")))
    };
    let _all = [0, 1].map(|machine| {
        let name = NAMES[machine];
        [
            ("router@", format!("router --config {name}/r{machine}.toml")),
            ("hosts", format!("hosts --config {name}/hosts.toml")),
        ]
        .map(|(unit, arguments)| start(machine, unit, &arguments))
    });
    let traffic =
        "--set duration=500ms --set traffic=[{name='t',from='h0',to='h1',rate='5M'}] --json";
    let run = &bed.run(&format!("{PAIR} {traffic}")).with_code(0).json()["runs"][0];
    assert_lossless(run);
    assert!(run["engine"]["backend"] == "af_xdp" && number(run, "traffic.t.latency_ns.p50") > 0.0);
    assert_eq!(run["fabric"]["pause_frames"], 0);
    assert!(
        bed.run(&format!("{PAIR} --set engine.backend=af_packet"))
            .with_code(1)
            .stderr
            .contains("use af_xdp")
    );
}

#[test]
fn a_second_testbed_leaves_the_first_alone_and_a_real_link_that_fails_spoils_a_run() {
    let Some(_machine) = machine(&TOOLS) else { return };
    let bed = Testbed::new(PAIR);
    let flags = format!(
        "--machine a=192.0.2.1 --machine b=192.0.2.2 --out {}",
        bed.path("other").display()
    );
    xorfabric(&format!("testbed {PAIR} {flags}")).with_code(0);
    let refused = finish(&mut bed.on(0, "sh other/a/links.sh up")).with_code(1);
    assert!(refused.stderr.contains("holds one testbed"));
    finish(&mut bed.on(0, "sh other/a/links.sh down")).with_code(0);

    let _all = Machines([bed.start_all(0, ""), bed.start_all(1, "")]);
    let mut run = Service::start(&mut bed.on(0, &format!(
        "{BINARY} run {PAIR} --log-level debug --set duration=3s --set engine.tolerance=9s --listen {CONTROL} --certificates certificates"
    )));
    run.await_words("sending");
    bed.machines[0].run("sleep 0.5; ip link set wan down; sleep 0.8; ip link set wan up");
    run.await_words("the link r0 - r1 failed at");
}
