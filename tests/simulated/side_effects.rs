//! What a scenario would do outside its fabric is shown first. Nothing here is sent beyond loopback.

use std::net::UdpSocket;

use serde_json::json;

use crate::scenario;
use crate::support::xorfabric;

const PAIR: &str = "duration = '10ms'\ntopology = { kind = 'mesh', dims = [2] }\n";

#[test]
fn check_shows_each_command_and_the_collector() {
    let (_folder, file) = scenario(&format!(
        "{PAIR}telemetry.collector = '192.0.2.1:9'
        traffic = [{{ name = 'a', from = ['h0', 'h1'], command = 'echo one' }}, {{ name = 'b', from = 'h1', command = ['true', 'x y'] }}]"
    ));
    let found = xorfabric(&format!("check {file} --json")).with_code(0).json();
    let commands = json!([
        { "traffic": "a", "hosts": ["h0", "h1"], "command": ["/bin/sh", "-c", "echo one"] },
        { "traffic": "b", "hosts": ["h1"], "command": ["true", "x y"] },
    ]);
    assert_eq!([&found["commands"], &found["collector"]], [&commands, &json!("192.0.2.1:9")]);
    let text = xorfabric(&format!("check {file}")).with_code(0).stdout;
    for part in
        [r#""b" on h1: ["true", "x y"]"#, "echo one", "192.0.2.1:9", "--allow-remote-collector"]
    {
        assert!(text.contains(part), "{text}");
    }
    let plain = xorfabric("check hotspot --json").with_code(0).json();
    assert_eq!([&plain["commands"], &plain["collector"]], [&json!([]), &json!(null)]);
}

#[test]
fn a_scenarios_text_cannot_forge_or_hide_a_line() {
    let odd = format!(r"x\u001b[2K\r\u009b1A\u202e\u2028\nforged{}forged", " ".repeat(200));
    // A name cannot have control characters.
    let name = format!(r"\u202e\u2028{}forged", " ".repeat(30));
    let (_folder, file) = scenario(&format!(
        r#"{PAIR}traffic = [{{ name = "a{name}", from = 'h0', command = "{odd}" }},
        {{ name = "b{name}", from = 'h0', to = 'h1', start = '1s', flows = {{ size = 100 }} }}]"#
    ));
    let ended = xorfabric(&format!("check {file}")).with_code(0);
    for text in [ended.stdout, ended.stderr] {
        assert!(
            text.contains("forged")
                && !text.contains("\nforged")
                && !text.contains(&" ".repeat(20)),
            "{text}"
        );
        assert!(text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{text:?}");
    }
    for wrong in ["\"x\\u001b[2K\" = 1", "seed = 1 # \x1b[2K"] {
        let (_folder, file) = scenario(wrong);
        let stderr = xorfabric(&format!("check {file}")).with_code(2).stderr;
        assert!(stderr.contains("[2K") && !stderr.contains('\x1b'), "{stderr:?}");
    }
}

#[test]
fn a_collector_beyond_loopback_is_refused_without_the_flag() {
    // With no traffic there would be no report to send, even if the refusal failed.
    let (folder, file) = scenario(PAIR);
    let out = folder.path().join("out");
    for collector in ["192.0.2.1:9", "[2001:db8::1]:9", "[::ffff:192.0.2.1]:9"] {
        for flags in ["--set telemetry.collector=", "--vary telemetry.collector=127.0.0.1:9,"] {
            let run = format!("run {file} --sim --out {} {flags}'{collector}'", out.display());
            let stderr = xorfabric(&run).with_code(2).stderr;
            assert!(
                stderr.contains("--allow-remote-collector") && !stderr.contains("run 1"),
                "{stderr}"
            );
        }
    }
    assert!(!out.exists());
}

#[test]
fn a_command_that_sends_to_a_collector_says_so() {
    let collector = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = collector.local_addr().unwrap();
    let (_folder, file) = scenario(&format!("{PAIR}telemetry.collector = '{address}'"));
    for verb in ["run", "bcast --sizes 8"] {
        let stderr = xorfabric(&format!("{verb} {file} --sim")).with_code(0).stderr;
        assert!(stderr.contains(&format!("collector at {address}")), "{verb}: {stderr}");
    }
}
