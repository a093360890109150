//! What can go wrong on the machine: a kill, a race, a full disk, and too little of what the kernel hands out.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::fabric::Fabric;
use crate::netns::Netns;
use crate::service::eventually;
use crate::support::{BINARY, Ended, command, finish, xorfabric};
use crate::{entries, machine};

const PAIR: &str = "hotspot --set topology.kind=mesh --set topology.dims=[2] --set traffic=[]";
const MANIFEST: &str = ".xorfabric-files.json";

fn unstarted(purpose: &str) -> Fabric {
    Fabric { name: format!("test{}{purpose}", std::process::id()) }
}

/// The folders, namespaces and processes that have a fabric's `name`.
fn traces(name: &str) -> Vec<String> {
    let commands = entries("/proc")
        .into_iter()
        .filter_map(|id| fs::read_to_string(format!("/proc/{id}/cmdline")).ok());
    let all = ["/run/xorfabric", "/run/netns"].into_iter().flat_map(entries).chain(commands);
    all.filter(|trace| trace.contains(name)).collect()
}

/// The binary, after these commands of the shell.
fn after(commands: &str, arguments: &str) -> Ended {
    finish(
        Command::new("sh")
            .args(["-c", &format!("{commands} \"$0\" \"$@\""), BINARY])
            .args(arguments.split_whitespace()),
    )
}

#[test]
fn down_and_up_work_after_up_was_killed_at_any_step() {
    let Some(_machine) = machine(&["strace"]) else { return };
    let (fabric, mut kills) = (unstarted("killed"), 0);
    let [up, down] = [format!("up {PAIR} --name {}", fabric.name), format!("down {}", fabric.name)];
    // Each step makes something by one of these calls. strace kills `up` as it enters each in turn.
    for calls in ["mkdir", "flock", "write", "rename", "mount", "clone"] {
        for nth in 1.. {
            let strace =
                format!("exec strace -o /dev/null -e inject=/^{calls}:signal=KILL:when={nth}");
            let was_killed = after(&strace, &up).code != Some(0);
            let ended = xorfabric(&down);
            assert!(
                ended.code == Some(0) || was_killed && ended.stderr.contains("no fabric called"),
                "{}",
                ended.stderr
            );
            assert!(
                eventually(|| traces(&fabric.name).is_empty()),
                "{calls} {nth}: {:?}",
                traces(&fabric.name)
            );
            if !was_killed {
                break;
            }
            kills += 1;
        }
    }
    assert!(kills > 25, "{kills}");
    xorfabric(&up).with_code(0);
    xorfabric(&format!("pingall {}", fabric.name)).with_code(0);
}

#[test]
fn of_several_ups_with_one_name_one_wins_and_no_name_leaves_its_folder() {
    let Some(_machine) = machine(&[]) else { return };
    let fabric = unstarted("twice");
    let start = || {
        command(&format!("up {PAIR} --name {}", fabric.name))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut all =
        [(); 4].map(|()| start()).map(|child| Ended::from(child.wait_with_output().unwrap()));
    all.sort_by_key(|ended| ended.code);
    assert_eq!(
        all.each_ref().map(|ended| (ended.code, ended.stderr.contains("exists"))),
        [0, 1, 1, 1].map(|code| (Some(code), code == 1))
    );
    xorfabric(&format!("pingall {}", fabric.name)).with_code(0);

    for name in
        ["", ".", "..", "../netns", "/tmp", "a/../../netns", &format!("{}/", fabric.name), "a\nb"]
    {
        for verb in [&format!("up {PAIR} --name")[..], "down", "status", "pingall", "top", "trace"]
        {
            let stderr = finish(command(verb).arg(name)).with_code(2).stderr;
            assert!(stderr.contains("cannot name a fabric"), "{verb} {name}: {stderr}");
        }
    }
}

#[test]
fn a_full_disk_leaves_only_whole_files_and_the_sweep_can_be_finished() {
    let Some(_machine) = machine(&["unshare"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let sweep = "run lossy-path --sim --set duration=200ms --set warmup=0s --vary seed=1,2,3";
    let whole = folder.path().join("whole");
    xorfabric(&format!("{sweep} --out {}", whole.display())).with_code(0);
    let size = whole.join("result.json").metadata().unwrap().len();

    for (name, bytes) in [("none", 4096), ("some", size), ("all", 2 * size)] {
        let [disk, kept] = ["disk", name].map(|name| folder.path().join(name));
        // The small disk is gone with this namespace, so what it holds is copied.
        let script = format!(
            "mkdir -p {0} && mount -t tmpfs -o size={bytes} small {0} && {BINARY} {sweep} --out {0}; code=$?; cp -r {0} {1}; exit $code",
            disk.display(),
            kept.display()
        );
        let stderr = finish(Command::new("unshare").args(["--mount", "sh", "-c", &script]))
            .with_code(1)
            .stderr;
        assert!(stderr.contains("No space left") && stderr.contains("make room"), "{stderr}");
        let files = entries(kept.to_str().unwrap());
        assert!(
            files
                .iter()
                .all(|file| [MANIFEST, "plots", "report.html", "result.json"].contains(&&file[..]))
                && files.is_empty() == (name == "none"),
            "{name}: {files:?}"
        );
        assert!(
            fs::read_to_string(kept.join("report.html"))
                .ok()
                .is_none_or(|page| page.trim_end().ends_with("</html>"))
        );
        for plot in entries(kept.join("plots").to_str().unwrap()) {
            assert!(
                [&kept, &whole]
                    .map(|out| fs::read(out.join("plots").join(&plot)).unwrap())
                    .windows(2)
                    .all(|both| both[0] == both[1])
                    || name == "some"
            );
        }
        let finishing = if name == "all" { "report".into() } else { format!("{sweep} --out") };
        xorfabric(&format!("{finishing} {}", kept.display())).with_code(0);
        for file in ["result.json", "report.html"] {
            assert!(
                fs::read(kept.join(file)).unwrap() == fs::read(whole.join(file)).unwrap(),
                "{name}: {file}"
            );
        }
    }
}

#[test]
fn too_few_descriptors_or_too_little_locked_memory_get_a_remedy_and_leave_nothing() {
    let Some(_machine) = machine(&["setpriv"]) else { return };
    let fabric = unstarted("short");
    let run = format!(
        "run {PAIR} --set duration=50ms --set warmup=0s --set traffic=[{{name='t',pattern='uniform',load=0.1}}]"
    );
    let verbs = [run, format!("up {PAIR} --name {}", fabric.name)];
    for arguments in &verbs {
        let is_enough = |limit: &usize| {
            let ended = after(&format!("ulimit -n {limit}; exec"), arguments);
            assert!(
                ended.code == Some(0)
                    || ended.code == Some(1) && ended.stderr.contains("`ulimit -n"),
                "{limit}: {}",
                ended.stderr
            );
            assert!(
                ended.code == Some(0) || eventually(|| traces(&fabric.name).is_empty()),
                "{limit}: {:?}",
                traces(&fabric.name)
            );
            ended.code == Some(0)
        };
        assert!((8..200).step_by(2).find(is_enough).is_some_and(|limit| limit > 16));
    }
    xorfabric(&format!("down {}", fabric.name)).with_code(0);

    let poor = "ulimit -l 64; exec setpriv --bounding-set -ipc_lock";
    for arguments in &verbs {
        let stderr =
            after(poor, &format!("{arguments} --set engine.backend=af_xdp")).with_code(1).stderr;
        assert!(stderr.contains("`ulimit -l`") && traces(&fabric.name).is_empty(), "{stderr}");
    }
    let stderr = after(poor, &verbs[0]).with_code(0).stderr;
    assert!(stderr.contains("using af_packet") && stderr.contains("`ulimit -l`"), "{stderr}");
}

/// Returns the files of the result in `folder` by their names, without the hidden ones.
fn result_files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let plots = entries(folder.join("plots").to_str().unwrap());
    let mut names = entries(folder.to_str().unwrap());
    names.retain(|name| !name.starts_with('.') && name != "plots");
    names.extend(plots.iter().map(|name| format!("plots/{name}")));
    names.into_iter().map(|name| (name.clone(), fs::read(folder.join(name)).unwrap())).collect()
}

#[test]
fn a_sweep_that_is_killed_at_any_step_leaves_no_stale_file_and_can_be_finished() {
    let Some(_machine) = machine(&["strace"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let sweep = |name: &str, flags: &str| {
        format!(
            "run {PAIR} --sim --jobs 1 --set duration=20ms --set warmup=0s --set report={{followed=0,intervals=0}} \
             --set traffic=[{{name='t',from='h0',to='h1',load=0.5,flows={{size=9000}}}}] {flags} --out {}",
            folder.path().join(name).display()
        )
    };
    let whole = |name: &str, flags: &str| {
        xorfabric(&sweep(name, &format!("{flags} --force"))).with_code(0);
        result_files(&folder.path().join(name))
    };
    let old = whole("old", "--vary seed=1");
    let out = folder.path().join("out");
    for (flags, force) in
        [("--vary seed=1,2", ""), ("--vary seed=1,2 --set traffic.t.load=0.2", "--force")]
    {
        let new = whole("new", flags);
        let mut kills = 0;
        for call in ["rename", "unlink"] {
            for nth in 1.. {
                let _ = fs::remove_dir_all(&out);
                finish(Command::new("cp").arg("-r").arg(folder.path().join("old")).arg(&out))
                    .with_code(0);
                let strace =
                    format!("exec strace -o /dev/null -e inject=/^{call}:signal=KILL:when={nth}");
                if after(&strace, &sweep("out", &format!("{flags} {force}"))).code == Some(0) {
                    break;
                }
                kills += 1;
                let mut left = result_files(&out);
                let is_old = left.remove("result.json").unwrap() == old["result.json"];
                let expected = if is_old { &old } else { &new };
                for (name, bytes) in &left {
                    assert!(expected.get(name) == Some(bytes), "{call} {nth}: {name} is stale");
                }
                if is_old || !left.contains_key("report.html") {
                    let force = if is_old { force } else { "" };
                    xorfabric(&sweep("out", &format!("{flags} {force}"))).with_code(0);
                    assert_eq!(
                        entries(out.to_str().unwrap()),
                        entries(folder.path().join("new").to_str().unwrap())
                    );
                }
                assert!(result_files(&out) == new, "{call} {nth}");
            }
        }
        assert!(kills > 15, "{kills}");
    }
}

#[test]
fn no_verb_sends_beyond_loopback_without_the_flag() {
    let Some(_machine) = machine(&["ip"]) else { return };
    // The collector's address is this namespace's own, and no route leads out of it.
    let network = Netns::new(false);
    network.run("ip link set lo up; ip address add 192.0.2.1/32 dev lo; ip link add own type veth peer other");
    let collector = network.inside(|| std::net::UdpSocket::bind("192.0.2.1:0").unwrap());
    collector.set_nonblocking(true).unwrap();
    let address = collector.local_addr().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let router = folder.path().join("router.toml");
    let file = format!(
        "telemetry.collector = '{address}'\n[[port]]\ninterface = 'own'\naddress = '198.18.0.1/24'\n"
    );
    fs::write(&router, file).unwrap();

    let set = format!("--set telemetry.collector={address} --set duration=310ms");
    let run = format!("run hotspot --sim {set}");
    let fabric = unstarted("collector");
    for verb in [
        run.clone(),
        format!("run hotspot {set}"),
        format!("demo --sim {set}"),
        format!("bcast hotspot --sim {set}"),
        format!("up hotspot --name {} {set}", fabric.name),
        format!("router --config {}", router.display()),
    ] {
        let mut command = network.command(&format!("{BINARY} {verb}"));
        let stderr = finish(command.current_dir(&folder)).with_code(2).stderr;
        assert!(stderr.contains("--allow-remote-collector"), "{verb}: {stderr}");
    }
    assert!(collector.recv(&mut [0; 64]).is_err());
    network.run(&format!("{BINARY} {run} --allow-remote-collector"));
    assert!(collector.recv(&mut [0; 64]).is_ok());
}
