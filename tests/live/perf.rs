//! `perf`, across a fabric.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::fabric::{Fabric, start_until};
use crate::machine;
use crate::support::{BINARY, Ended, finish, number};

const PAIR: &str = "torus-load --set traffic=[] --set topology={kind='mesh',dims=[2],rate='20M',delay='2ms'} --set flow_control={classes=[0,3]}";

/// One test from h0 to h1. The server's command starts with `before`.
fn perf(fabric: &Fabric, before: &str, flags: &str) -> Ended {
    let mut server =
        start_until(&mut fabric.on("h1", &format!("{before} {BINARY} perf -s -1")), "listening");
    let ended = finish(&mut fabric.on("h0", &format!("{BINARY} perf -c h1 {flags}"))).with_code(0);
    assert!(server.wait().unwrap().success());
    ended
}

fn keys(value: &Value) -> BTreeSet<&str> {
    value.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn its_json_has_the_fields_of_iperf3_and_all_bytes_arrive() {
    let Some(_machine) = machine(&["iperf3"]) else { return };
    let fabric = Fabric::up(PAIR);
    for flags in ["-t 1 -P 2", "-t 1 -R -6", "-t 1 -u -b 2M -l 1000 -P 2", "-t 1 -u -b 2M -R"] {
        let (ours, theirs) = (
            perf(&fabric, "", &format!("{flags} -J")).json(),
            fabric.iperf3("h0", "h1", flags).report(),
        );
        for place in
            ["/end/sum_sent", "/end/sum_received", "/intervals/0/sum", "/start/connected/0"]
        {
            let [ours, theirs] =
                [&ours, &theirs].map(|report| keys(report.pointer(place).unwrap()));
            assert!(ours.is_superset(&theirs), "{flags}, {place}: {:?}", &theirs - &ours);
        }
        if !flags.contains("-u") && !flags.contains("-R") {
            for place in ["/intervals/0/streams/0", "/end/streams/0/sender"] {
                let [ours, theirs] =
                    [&ours, &theirs].map(|report| keys(report.pointer(place).unwrap()));
                assert!(ours.is_superset(&theirs), "{place}: {:?}", &theirs - &ours);
            }
            // The path's RTT is 12 ms.
            let rtt = |kind| number(&ours["end"]["streams"][0]["sender"], kind);
            assert!([12e3, rtt("min_rtt"), rtt("mean_rtt"), rtt("max_rtt")].is_sorted());
        }
        assert_eq!(
            ours["end"]["sum_sent"]["bytes"], ours["end"]["sum_received"]["bytes"],
            "{flags}"
        );
        // There are three links of 2 ms, and TCP's payload is under 19 Mbit/s.
        assert!(
            ours["end"]["latency_ns"]["kind"] == "one-way"
                && number(&ours, "end.latency_ns.p50") > 6e6
        );
        assert!(
            (1e5..19e6).contains(&number(&ours, "end.sum_received.bits_per_second")),
            "{}",
            ours["end"]
        );
    }
}

#[test]
fn it_sends_the_bytes_or_the_blocks_that_it_is_asked_for() {
    let Some(_machine) = machine(&[]) else { return };
    let fabric = Fabric::up(PAIR);
    for (flags, bytes) in
        [("-n 300K -l 10K -P 3", 307_200.0), ("-k 7 -l 1000 -R", 7e3), ("-u -k 50 -l 200", 1e4)]
    {
        let report = perf(&fabric, "", &format!("{flags} -J")).json();
        assert_eq!(number(&report, "end.sum_received.bytes"), bytes, "{flags}");
    }
    let paced = perf(&fabric, "", "-u -b 100K -k 2 -l 1000 -J").json();
    assert!(number(&paced, "end.sum_received.bits_per_second") < 110e3, "{}", paced["end"]);
}

#[test]
fn reordering_is_no_loss_and_makes_none_negative() {
    let Some(_machine) = machine(&[]) else { return };
    let paths = "torus-load --set traffic=[] --set flow_control={} \
        --set topology={kind='leaf-spine',leaves=2,spines=2,link=[{ends=['r0','r2'],delay='30ms'}]} \
        --set routing={algorithm='ecmp',granularity='packet',in_order=false}";
    let report = perf(&Fabric::up(paths), "", "-u -R -b 1M -l 250 -t 1 -i 0.1 -J").json();
    assert!(number(&report["end"]["streams"][0], "udp.out_of_order") > 0.0);
    assert_eq!(number(&report, "end.sum.lost_packets"), 0.0);
    let intervals = report["intervals"].as_array().unwrap();
    assert!(intervals.iter().all(|interval| number(interval, "sum.lost_packets") >= 0.0));
}

#[test]
fn it_counts_what_the_fabric_loses_in_the_class_that_it_is_given() {
    let Some(_machine) = machine(&[]) else { return };
    let fabric = Fabric::up(&format!("{PAIR} --set topology.loss=0.03"));
    let report = perf(&fabric, "", "-u -b 2M -l 250 -t 1 --dscp CS3 -J").json();
    let status = fabric.status();
    let on_lane_3 = |ends: [&str; 2]| {
        let link = status["links"]
            .as_array()
            .unwrap()
            .iter()
            .find(|link| link["from"] == ends[0] && link["to"] == ends[1]);
        link.unwrap()["lanes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|lane| lane["priority"] == 3)
            .map(|lane| number(lane, "packets"))
            .unwrap()
    };
    let [sent, arrived] = [["h0", "r0"], ["r1", "h1"]].map(on_lane_3);
    let found = ["sum.packets", "sum.lost_packets", "latency_ns.samples"]
        .map(|path| number(&report["end"], path));
    assert!(
        found == [sent, sent - arrived, arrived] && sent > arrived,
        "{found:?} of {sent} and {arrived}"
    );
}

#[test]
fn with_two_clocks_it_reports_round_trips() {
    let Some(_machine) = machine(&["unshare"]) else { return };
    let (fabric, elsewhere) = (Fabric::up(PAIR), "unshare --time --fork --monotonic 86400");
    for flags in ["-u", "-u -R", "-b 1M -l 1K", "-b 1M -l 1K -R"] {
        let latency =
            &perf(&fabric, elsewhere, &format!("-t 0.3 -J {flags}")).json()["end"]["latency_ns"];
        assert!(
            latency["kind"] == "round-trip" && (12e6..60e9).contains(&number(latency, "p50")),
            "{flags}: {latency}"
        );
    }
    let text = perf(&fabric, elsewhere, "-u -t 1 -i 0.5").stdout;
    assert!(
        ["0.50-1.00   sec", "Mbits/sec", "receiver", "Latency, round trip: p50"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
    let alone = finish(&mut fabric.on("h0", &format!("{BINARY} perf -c h1 -p 9 -J"))).with_code(1);
    assert!(alone.json()["error"].to_string().contains("cannot reach h1"));
}
