//! The fabric's mechanisms, faults and observations, under guests.

use crate::support::number;
use crate::{lab, numbers_after, output, program};

#[test]
fn the_demo_shows_that_pfc_holds_redis_up_and_that_f_pfc_and_coding_do_not() {
    let Some(lab) = lab(&["redis-server", "redis-benchmark"]) else { return };
    let table = lab.xorfabric("demo --guests --out results").with_code(0).stdout;
    let p99 = |title: &str| {
        let row = table.lines().find(|line| line.starts_with(&format!("| {title} "))).unwrap();
        numbers_after(row, "|")[2]
    };
    assert!(p99("PFC") >= 2.0 * p99("F-PFC") && p99("PFC") >= 2.0 * p99("PFC, XOR"), "{table}");
    assert!(table.contains("computing takes no virtual time"), "{table}");

    let read = |name: &str| std::fs::read_to_string(lab.path().join("results").join(name)).unwrap();
    assert!(read("report.html").contains("computing takes no virtual time"));
    let result: serde_json::Value = serde_json::from_str(&read("result.json")).unwrap();
    let runs = result["runs"].as_array().unwrap();
    assert!(
        table.contains("% paused") && number(&runs[1], "fabric.coded_packets") > 0.0,
        "{table}"
    );
    // The hot spot lasts for all of the benchmark: 2,000 requests, eight at a time, from 2 ms on.
    for run in runs {
        let mean_ms = numbers_after(output(run, "victim").lines().last().unwrap(), "\"")[1];
        assert!(2.0 + mean_ms * 2000.0 / 8.0 < 12.0, "{}", output(run, "victim"));
    }
}

#[test]
fn a_transfer_arrives_intact_under_each_mechanism_and_across_a_fault() {
    let Some(lab) = lab(&["socat"]) else { return };
    let traffic = program("sink", "h15", "0s", "socat -u TCP-LISTEN:7 - | sha256sum")
        + &program(
            "source",
            "h0",
            "1ms",
            "head -c 3M /dev/urandom >/tmp/data; socat -b 65536 -u /tmp/data TCP:h15:7; sha256sum </tmp/data",
        )
        + "[[traffic]]\nname = 'busy'\nfrom = 'h1'\nto = 'h14'\nload = 0.9\nstart = '1ms'\n";
    lab.save(&format!("duration = '2500us'\n{traffic}"));
    let both_ways_out = "[{at='1200us',link=['r0','r8'],action='down'},{at='1500us',link=['r0','r8'],action='up'},{at='1800us',link=['r0','r9'],action='down'}]";
    for flags in [
        "flow_control.kind=f-pfc --set coding.drain=segment --set telemetry.int=true",
        "flow_control.kind=credit --set routing.algorithm=adaptive",
        "rate_control.algorithm=hpcc",
        "rate_control.algorithm=dcqcn --set repair.segment=8 --set topology.loss=0.002",
        &format!("routing.reroute=true --set fault={both_ways_out}"),
    ] {
        let [run] = lab.runs(&format!("--set {flags}"));
        assert_eq!(output(&run, "sink"), output(&run, "source"), "{flags}");
        assert!(run["traffic"]["source"]["tail"].is_object(), "{flags}");
        assert_eq!(
            run["outages"].as_array().unwrap().is_empty(),
            !flags.contains("fault"),
            "{flags}"
        );
    }
}

#[test]
fn a_capture_has_the_packets_of_guests_with_valid_checksums() {
    let Some(lab) = lab(&["tshark"]) else { return };
    lab.save("traffic = [{ name = 't', from = 'h0', to = 'h15', transport = 'tcp', flows.size = '100kB' }]");
    lab.xorfabric("capture s.toml h15:eth0 --sim -w t.pcapng").with_code(0);
    let mut tshark = std::process::Command::new("tshark");
    tshark.args(
        "-n -o tcp.check_checksum:TRUE -T fields -e tcp.len -Y tcp.checksum.status==1 -r"
            .split(' '),
    );
    let lens = crate::support::finish(tshark.arg(lab.path().join("t.pcapng"))).with_code(0).stdout;
    assert_eq!(lens.lines().map(|len| len.parse::<u32>().unwrap()).sum::<u32>(), 100_000);
}

#[test]
fn a_guest_shares_its_adapter_with_generated_traffic_and_takes_the_errors_that_this_draws() {
    let Some(lab) = lab(&["ping"]) else { return };
    // The generated packets fill most of a slow link, and those for h14 soon have no route.
    let generated = "[[traffic]]\nname = 'load'\nfrom = 'h0'\nto = 'h15'\nrate = '8G'
        [[traffic]]\nname = 'lost'\nfrom = 'h1'\nto = 'h14'\nrate = '100M'
        [[traffic]]\nname = 'flow'\nfrom = 'h0'\nto = 'h15'\ntransport = 'tcp'\nflows.size = '200kB'\n";
    let settings = "duration = '5ms'\nrouting.reroute = true\nfault = [{ at = '0s', link = ['r7', 'h14'], action = 'down' }]\n";
    let sleeper = program("sleeper", "h1", "0s", "for n in $(seq 30); do sleep 0.000003; done");
    let [run] =
        lab.save(&format!("{settings}{generated}{sleeper}")).runs("--set topology.host_rate=10G");
    assert_eq!(output(&run, "sleeper"), "");
    assert!(
        number(&run, "traffic.flow.flows.completion_ns.max") < 1.5e6,
        "{}",
        run["traffic"]["flow"]
    );
    assert_eq!(run["traffic"]["load"]["refused"], 0);
}
