//! Flows that wait for others: htsim's matrices with triggers, and GOAL schedules.

use serde_json::Value;

use crate::support::{Ended, number, xorfabric};
use crate::{link, scenario_with};

const FABRIC: &str = "
duration = '10ms'
topology = { kind = 'fat-tree', k = 4, rate = '100Gbit', delay = '1us' }
traffic = [{ name = 't', flows.file = 'f' }]";

fn play(file: &str, flags: &str) -> Ended {
    let (_folder, path) = scenario_with(FABRIC, &[("f", file)]);
    xorfabric(&format!("run {path} --sim --json {flags}"))
}

#[track_caller]
fn run(file: &str, flags: &str) -> Value {
    play(file, flags).with_code(0).json()["runs"][0].take()
}

/// Returns the time that the schedule in `file` takes, in whole tens of microseconds.
#[track_caller]
fn tens(file: &str) -> u64 {
    number(&run(file, ""), "traffic.t.schedule.completion_ns") as u64 / 10_000
}

/// Returns the message with which `file` is refused, on one line.
#[track_caller]
fn refusal(file: &str) -> String {
    play(file, "")
        .with_code(2)
        .stderr
        .replace('│', " ")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

/// Returns the schedule of ranks that each have these lines, with semicolons between them.
fn goal(ranks: &[&str]) -> String {
    let block = |(rank, lines): (usize, &&str)| {
        format!("rank {rank} {{\n{}\n}}\n", lines.replace("; ", "\n"))
    };
    format!(
        "num_ranks {}\n{}",
        ranks.len(),
        ranks.iter().enumerate().map(block).collect::<String>()
    )
}

/// A flow of this size from h0 to h15 arrives after 92 µs, and its ACK is back after 98.
const SIZE: &str = "size 1000000";

#[test]
fn each_kind_of_trigger_starts_its_flows_when_it_should() {
    let first = format!("0->15 start 0 {SIZE}");
    let chain = |key| format!("{first} {key} 7\n15->0 trigger 7 {SIZE}\ntrigger id 7 oneshot");
    assert_eq!([tens(&chain("send_done_trigger")), tens(&chain("recv_done_trigger"))], [19, 18]);

    let two = format!("{first} send_done_trigger 1\n4->8 start 0 size 3000000 send_done_trigger 1");
    let followers = "1->14 trigger 1 size 3000000\n5->9 trigger 1 size 1";
    assert_eq!(tens(&format!("{two}\n{followers}\ntrigger id 1 multishot")), 36);
    assert_eq!(tens(&format!("{two}\n{followers}\ntrigger id 1 barrier count 2")), 53);
}

#[test]
fn the_messages_of_one_connection_leave_in_turn() {
    let run = run(&format!("0->15 id 1 msg start 0 {SIZE}\n0->15 id 1 msg 2 start 0 {SIZE}"), "");
    let [first, second] =
        ["p50", "max"].map(|which| number(&run["traffic"]["t"]["flows"]["completion_ns"], which));
    assert!(first < 100e3 && second > 180e3);
}

#[test]
fn a_flow_of_size_zero_sends_until_the_duration_is_over() {
    let run = run(
        "Nodes 16\nConnections 2\n0->15 start 0 size 0\n1->2 start 0 size 1000",
        "--set duration=1ms",
    );
    let traffic = &run["traffic"]["t"];
    assert!(traffic["flows"]["stopped"] == 1 && traffic["flows"]["finished"] == 1);
    assert!(number(traffic, "throughput_bps") > 95e9 && number(&run, "fabric.elapsed_ns") < 1.1e6);
}

#[test]
fn a_flow_of_size_zero_is_no_part_of_the_schedule_s_time() {
    let chain = "0->1 start 0 size 1000 send_done_trigger 1\n1->0 trigger 1 size 1000\ntrigger id 1 oneshot";
    let [alone, beside] = [chain.to_owned(), format!("4->5 start 0 size 0\n{chain}")]
        .map(|file| run(&file, "--set duration=1ms")["traffic"]["t"]["schedule"].take());
    assert!(alone == beside && number(&alone, "completion_ns") < 10e3, "{alone} {beside}");
}

#[test]
fn a_nic_that_the_host_lacks_is_warned_of() {
    let file = "num_ranks 2\nrank 0 {\nsend 8b to 1 nic 1\n}\nrank 1 {\nrecv 8b from 0\n}";
    assert!(play(file, "").with_code(0).stderr.contains("f:3: the host has no such `nic`"));
}

#[test]
fn the_failures_of_a_matrix_take_their_links_down() {
    let failures =
        [("TOR", 3, 1, "r3", "r11"), ("AGG", 3, 0, "r11", "r18"), ("CORE", 1, 2, "r17", "r12")];
    for (tier, switch, number_there, from, to) in failures {
        let flows: String =
            (0..16).map(|host| format!("{host}->{} start 0 size 100000\n", host ^ 8)).collect();
        let file = format!(
            "Failures 1\n{flows}failure switch_type {tier} switch_id {switch} link_id {number_there}"
        );
        let run = run(&file, "--set traffic.t.transport=uet");
        let idle = run["links"].as_array().unwrap().iter().filter(|link| link["packets"] == 0);
        assert!(
            idle.count() >= 2
                && link(&run, from, to)["packets"] == 0
                && link(&run, to, from)["packets"] == 0
        );
        assert!(
            run["traffic"]["t"]["flows"]["finished"] == 16
                && run["scenario"]["fault"].as_array().unwrap().is_empty()
        );
    }
    assert!(
        refusal("0->1 start 0 size 9\nfailure switch_type AGG switch_id 8 link_id 0")
            .contains("f:2")
    );
}

#[test]
fn a_matrix_that_cannot_finish_is_refused_with_what_waits_for_what() {
    for (file, words) in [
        (
            "0->1 trigger 1 size 9 send_done_trigger 2\n1->0 trigger 2 size 9 send_done_trigger 1\ntrigger id 1 oneshot\ntrigger id 2 oneshot",
            "line 1 waits for trigger 1; the flow of line 2 waits for trigger 2, so they wait for each other",
        ),
        (
            "0->1 start 0 size 9 send_done_trigger 1\n1->0 trigger 1 size 9\ntrigger id 1 barrier count 2",
            "line 2 waits for trigger 1, which fires only 1 time",
        ),
        (
            "0->1 start 0 size 0 send_done_trigger 1\n1->0 trigger 1 size 9\ntrigger id 1 oneshot",
            "fires only 0 time",
        ),
        ("0->1 trigger 4 size 9", "there is no trigger 4"),
        ("Triggers 2\n0->1 start 0 size 9\ntrigger id 1 oneshot", "declares 2 triggers"),
    ] {
        assert!(refusal(file).contains(words), "{}", refusal(file));
    }
}

#[test]
fn computation_holds_its_cpu_and_both_kinds_of_dependency_hold() {
    let receive = "recv 8b from 0; ";
    for (lines, expected) in [
        ("a: calc 100000; b: calc 50000", 15),
        ("a: calc 100000; b: calc 50000 cpu 1", 10),
        ("a: calc 100000; b: calc 50000 cpu 1; b requires a", 15),
        ("a: calc 30000; b: calc 100000; c: calc 200000 cpu 1; b requires a; c irequires b", 23),
    ] {
        assert_eq!(tens(&goal(&[lines])), expected, "{lines}");
    }
    let after_the_message = format!("a: {receive}b: calc 200000; b requires a");
    for (lines, expected) in [
        ("a: calc 100000; b: send 8b to 1; b requires a", 30),
        ("a: calc 100000; b: send 8b to 1; b irequires a", 20),
        ("a: calc 100000; b: send 8b to 1; c: calc 10000 cpu 1; b requires c", 30),
        ("a: calc 100000; b: send 8b to 1 cpu 2; c: calc 10000 cpu 1; b requires c", 21),
    ] {
        assert_eq!(tens(&goal(&[lines, &after_the_message])), expected, "{lines}");
    }
}

#[test]
fn receives_match_by_source_and_tag_and_only_a_long_send_waits_for_its_own() {
    let sender = "send 8b to 1 tag 1; a: calc 100000; b: send 8b to 1 tag 2; b requires a";
    for (first, second, expected) in [
        ("0 tag 1", "0 tag 2", 20),
        ("0 tag 2", "0 tag 1", 30),
        ("-1 tag -1", "0 tag -1", 20),
        ("-1 tag 2", "-1 tag -1", 30),
    ] {
        let receiver =
            format!("a: recv 8b from {first}; b: calc 200000; b requires a; recv 8b from {second}");
        assert_eq!(tens(&goal(&[sender, &receiver])), expected, "{receiver}");
    }
    let late = "a: calc 100000; b: recv 1b from 0; b requires a";
    let send = |bytes| format!("a: send {bytes}b to 1; b: calc 200000; b requires a");
    assert_eq!([65_535, 65_536].map(|bytes| tens(&goal(&[&send(bytes), late]))), [20, 30]);
}

#[test]
fn ranks_run_on_the_hosts_of_from_and_on_through_the_drain() {
    let file = goal(&[
        "a: calc 50000000; b: send 100000b to 1; b requires a; send 0b to 0; recv 0b from 0",
        "recv 100000b from 0",
    ]);
    let whole = run(&file, "--set traffic.t.from=['h9','h4']");
    assert!(
        number(link(&whole, "h9", "r4"), "bytes") > 1e5
            && number(link(&whole, "r2", "h4"), "bytes") > 1e5
    );
    assert!(number(&whole, "traffic.t.flows.last_end_ns") > 50e6);
    let cut = &run(&file, "--set drain_timeout=1ms")["traffic"]["t"];
    assert!(cut["schedule"]["completion_ns"].is_null() && cut["schedule"]["finished"] == 2);
}

#[test]
fn a_schedule_reads_the_same_however_it_is_laid_out() {
    let plain = goal(&[
        "a: calc 100000; b: send 8b to 1 tag 3 cpu 1; b requires a",
        "recv 8b from 0 tag 3",
    ]);
    let loose = "\u{feff}/* two\r\nranks */ num_ranks 2 // here\r\nrank 1\r\n{ recv 8 b from 0 tag 3 }\r\n\r\nrank 0{\r\n\tb requires a\r\n\ta : calc 100000\r\nb:send 8b to 1 cpu 1 tag 3}";
    assert_eq!(run(loose, "")["traffic"], run(&plain, "")["traffic"]);
}

#[test]
fn a_schedule_that_cannot_finish_says_what_waits_for_what() {
    let waits_first = |peer| format!("a: recv 8b from {peer}; b: send 8b to {peer}; b requires a");
    let cases = [
        (
            goal(&["a: calc 1; b: calc 1; a requires b; b irequires a"]),
            "rank 0 `a: calc 1` (line 3) waits for rank 0 `b: calc 1` (line 4), which waits for the first in a cycle",
        ),
        (
            goal(&[&waits_first(1), &waits_first(0)]),
            "(line 3) waits for rank 1 `b: send 8b to 0` (line 9) waits for rank 1 `a: recv 8b from 0`",
        ),
        (
            goal(&["send 8b to 1 tag 1", "recv 8b from 0 tag 2"]),
            "rank 1 `recv 8b from 0 tag 2` (line 6), for which no send is left",
        ),
        (
            goal(&["send 8b to 1", "recv 8b from -1; recv 8b from -1"]),
            "(line 7), for which no send is left",
        ),
        (goal(&["send 99999b to 1", ""]), "no receive is left"),
        (goal(&["a: calc 1; a requires c"]), "no label `c`"),
        (goal(&["a: calc 1; a: calc 2"]), "`a` twice"),
        (goal(&["send 8b to 1"]), "`1` cannot be its rank"),
        (goal(&["send 8 to 0"]), "this is no operation"),
        (goal(&["calc 5 /* never closed"]), "f:3"),
        (goal(&[""; 17]), "17 ranks, and only 16 hosts"),
        ("num_ranks 1\nrank 0 {\ncalc 5".into(), "no end"),
        ("\x7f\x10\0\0\0\0\0\0\x02\0\0\0".into(), "binary form"),
    ];
    for (file, words) in cases {
        assert!(refusal(&file).contains(words), "{}", refusal(&file));
    }
    assert!(
        play(&goal(&["send 8b to 1", ""]), "")
            .with_code(0)
            .stderr
            .contains("f:3: no receive takes this message")
    );
}
