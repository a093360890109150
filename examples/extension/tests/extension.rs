//! The extension's command, simulated and live.

use std::process::{Command, Output};

use serde_json::Value;

fn command(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xorfabric-extension"));
    command.args(arguments.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap()
}

#[track_caller]
fn json(arguments: &str) -> Value {
    let output = command(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn runs(flags: &str) -> Vec<Value> {
    json(&format!("run incast.toml --json {flags}"))["runs"].as_array().unwrap().clone()
}

#[track_caller]
fn count(run: &Value, path: &str) -> u64 {
    run.pointer(path).and_then(Value::as_u64).unwrap_or_else(|| panic!("there is no {path}"))
}

/// Checks that several rounds have finished, and that each trimmed packet was sent again.
#[track_caller]
fn assert_trims_and_recovers(run: &Value) {
    let flows = &run["traffic"]["search"]["flows"];
    assert!(count(flows, "/finished") >= 3 * 14 && count(flows, "/unfinished") == 0, "{flows}");
    let trimmed = count(run, "/fabric/trimmed_packets");
    assert!(trimmed > 0 && count(flows, "/retransmitted") >= trimmed, "{trimmed} for {flows}");
    assert_eq!(count(run, "/traffic/search/lost"), trimmed);
}

mod simulated {
    use super::*;

    #[test]
    fn only_trimmed_packets_are_sent_again_and_the_link_stays_full() {
        for run in runs("--sim --vary seed=1,2,3") {
            assert_trims_and_recovers(&run);
            assert_eq!(
                count(&run, "/traffic/search/flows/retransmitted"),
                count(&run, "/fabric/trimmed_packets")
            );
            assert!(
                run["traffic"]["search"]["throughput_bps"].as_f64() > Some(16e6),
                "{}",
                run["traffic"]
            );
        }
    }

    #[test]
    fn flows_finish_on_links_that_lose_packets() {
        for run in runs("--sim --set topology.loss=0.05 --vary seed=1,2,3") {
            let flows = &run["traffic"]["search"]["flows"];
            assert!(count(flows, "/finished") >= 14 && count(flows, "/unfinished") == 0, "{flows}");
            assert!(count(&run, "/fabric/drops/link_loss") > 0);
        }
    }

    #[test]
    fn its_keys_are_swept_resolved_and_in_the_schema() {
        let runs = runs("--sim --vary transport.pull.first_window=1,16");
        assert!(
            count(&runs[0], "/fabric/trimmed_packets") < count(&runs[1], "/fabric/trimmed_packets")
        );
        assert!(runs[0]["scenario"]["transport"]["pull"]["rto"].is_string());
        assert_eq!(runs[0]["scenario"]["queue"]["trim"]["class"], 1);

        let types = &json("schema")["definitions"];
        assert!(
            types["Transports"]["properties"]["pull"]["properties"]["first_window"].is_object()
        );
        assert!(types["Queue"]["properties"]["trim"]["properties"]["threshold"].is_object());
        assert!(
            types["Traffic"]["properties"]["workload"]["anyOf"][0]["properties"]["think"]
                .is_object()
        );
    }

    #[test]
    fn a_bad_key_is_named_with_its_remedy() {
        for (set, said) in [
            ("transport.pull.first_windw=3", "did you mean `first_window`?"),
            ("transport.pul.rto=1ms", "did you mean `pull`?"),
            ("transport.pull.first_window=0", "transport.pull.first_window: it cannot be 0"),
            ("queue.trim.threshold=1MB", "queue.trim.threshold: a port holds only"),
            ("queue.trim.threshold=12.000", "could mark decimals or separate thousands"),
            ("queue.policy=trimm", "did you mean `trim`?"),
            ("traffic.search.transport=push", "unknown value `push`"),
            ("traffic.search.workload.kind=query", "did you mean `queries`?"),
            ("traffic.search.workload.think=true", "traffic[0].workload.think: "),
            ("traffic.search.from=['h0','h1']", "one host sends the queries"),
            ("traffic.search.load=0.5", "no meaning for a `workload`"),
        ] {
            let output = command(&format!("check incast.toml --set {set}"));
            let error = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(2) && error.contains(said), "{set}: {error}");
        }
    }
}

mod live {
    use super::*;

    #[test]
    fn it_runs_on_threads_and_in_a_process_for_each_router() {
        for engine in ["threads=1", "threads=2", "processes=per-router"] {
            // The machine can stall for longer than the default RTO.
            let run = &runs(&format!("--set transport.pull.rto=1s --set engine.{engine}"))[0];
            assert_eq!(run["mode"], "live");
            assert_trims_and_recovers(run);
        }
    }
}

#[test]
fn the_manual_shows_the_code_as_it_is() {
    let words = |text: &str| {
        Vec::from_iter(text.split_whitespace().filter(|word| *word != "//!")).join(" ")
    };
    let sources = [
        include_str!("../src/main.rs"),
        include_str!("../src/pull.rs"),
        include_str!("../src/queries.rs"),
        include_str!("../src/trim.rs"),
        include_str!("../../../src/lib.rs"),
    ];
    let sources = words(&sources.concat());
    for block in include_str!("../../../docs/extending.md").split("```rust").skip(1) {
        let (code, _) = block.split_once("```").unwrap();
        assert!(sources.contains(&words(code)), "{code}");
    }
}
