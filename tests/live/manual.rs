//! The commands that the manual shows, and the stored files that need interfaces.
//!
//! A page's `sh` blocks run in order, in one shell. A `text` block right after one has lines that it must print. Comments
//! before a block say more: `not run: REASON`, `file: NAME` to save it, and `given: COMMAND` for what it takes for granted.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::netns::Netns;
use crate::service::Service;
use crate::support::{BINARY, finish};
use crate::{entries, machine};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The script of a `page`, and the lines that it must print.
fn script(page: &str) -> (String, Vec<&str>) {
    let (mut script, mut shown, mut follows_commands) = (String::new(), Vec::new(), false);
    let parts = Vec::from_iter(page.split("```"));
    for (before, block) in parts.chunks_exact(2).map(|pair| (pair[0], pair[1])) {
        let (kind, body) = block.split_once('\n').unwrap();
        let comments = |word: &'static str| {
            before.lines().filter_map(move |line| line.strip_prefix(word)?.strip_suffix(" -->"))
        };
        script.extend(comments("<!-- given: ").map(|command| format!("{command}\n")));
        script.extend(
            comments("<!-- file: ").map(|name| format!("cat >{name} <<'END'\n{body}END\n")),
        );
        if kind == "text" && follows_commands && before.trim().is_empty() {
            shown.extend(body.lines());
        }
        follows_commands = kind == "sh" && comments("<!-- not run: ").next().is_none();
        script.extend(follows_commands.then_some(body));
    }
    (script, shown)
}

#[test]
fn each_command_of_the_manual_works_and_prints_what_is_shown() {
    let Some(_machine) = machine(&[
        "cc",
        "curl",
        "ethtool",
        "ip",
        "iperf3",
        "mpirun.openmpi",
        "redis-benchmark",
        "traceroute",
        "tshark",
        "unshare",
    ]) else {
        return;
    };
    let docs = entries(&format!("{ROOT}/docs")).into_iter().filter(|name| name.ends_with(".md"));
    let pages = Vec::from_iter(docs.map(|name| format!("docs/{name}")).chain(["README.md".into()]));
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let follow = |name: &String| {
        let (page, folder) = (
            fs::read_to_string(PathBuf::from(ROOT).join(name)).unwrap(),
            tempfile::tempdir().unwrap(),
        );
        let (script, shown) = script(&page);
        // Names and processes are its own, and go with it. It has no way out.
        let mut shell = Command::new("unshare");
        shell.args("--net --pid --kill-child --mount-proc timeout 300 bash -exc".split(' '));
        shell.arg(format!("mount -t tmpfs own /run; ip link set lo up\n{script}"));
        let ended = finish(shell.current_dir(&folder).env("PATH", &path).env("SOURCE", ROOT));
        assert_eq!(ended.code, Some(0), "{name}:\n{}", ended.stderr);
        for line in shown {
            assert!(
                ended.stdout.lines().any(|own| own == line),
                "{name} shows\n{line}\nbut it printed\n{}",
                ended.stdout
            );
        }
        ended.stderr.lines().filter(|line| line.starts_with("+ xorfabric ")).count()
    };
    let commands: usize = std::thread::scope(|scope| {
        let halves = [0, 1].map(|half| {
            let own = pages.iter().skip(half).step_by(2);
            scope.spawn(|| own.map(follow).sum::<usize>())
        });
        halves.into_iter().map(|half| half.join().unwrap()).sum()
    });
    assert!(commands > 50, "{commands}");
}

#[test]
fn the_router_files_of_format_1_still_start_their_programs() {
    let Some(_machine) = machine(&["ip"]) else { return };
    let netns = Netns::new(true);
    netns.join("in0", &netns, "out0", "");
    for (verb, file, words) in [
        ("router", "router", "ready"),
        ("router", "member", "waiting for the daemon"),
        ("hosts", "hosts", "ready"),
    ] {
        let mut started = Service::start(&mut netns.service(&format!(
            "{BINARY} {verb} --config {ROOT}/tests/fixtures/format-1/{file}.toml"
        )));
        started.await_words(words);
        started.stop();
    }
}
