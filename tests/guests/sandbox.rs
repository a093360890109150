//! What a guest can and cannot do to the machine.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::support::{BINARY, finish};
use crate::{KERNEL, lab, output, program};

#[test]
fn a_guest_reads_the_users_files_and_only_its_out_folder_comes_back() {
    let Some(lab) = lab(&["mount"]) else { return };
    lab.write("mine", "kept\n");
    let line = r#"cat mine; echo changed >mine || echo refused
        mkdir /tmp/again; mount -t hostfs -o "$PWD" none /tmp/again; echo changed >/tmp/again/mine || echo refused
        echo scratch >"$PWD.scratch"; cat "$PWD.scratch"
        cd $XORFABRIC_OUT; mkdir deep; hostname >deep/name; ln -s /etc/passwd link"#;
    lab.save(&program("p", "h0-h1", "0s", line));
    for run in lab.runs::<2>("--vary seed=1,2 --out results") {
        assert_eq!(output(&run, "p"), "kept\nrefused\nrefused\nscratch\n");
        let names = ["h0", "h1"]
            .map(|host| format!("files.seed={}/p/{host}/deep/name", run["varied"]["seed"]));
        assert_eq!(run["files"], serde_json::json!(names));
        assert_eq!(fs::read_to_string(lab.path().join("results").join(&names[1])).unwrap(), "h1\n");
    }
    assert_eq!(fs::read_to_string(lab.path().join("mine")).unwrap(), "kept\n");
    assert!(!fs::exists(format!("{}.scratch", lab.path().display())).unwrap());

    // A larger sweep keeps the files of the runs that it resumes.
    lab.runs::<3>("--vary seed=1,2,3 --out results");
    assert!(lab.path().join("results/files.seed=1/p/h0/deep/name").exists());
    assert!(lab.xorfabric("run s.toml --sim").stderr.contains("only `--out DIR` keeps"));
}

#[test]
fn a_program_that_a_scenario_names_as_the_kernel_is_confined_too() {
    let Some(lab) = lab(&["socat", "mount"]) else { return };
    let (unix, udp) = (
        UnixListener::bind(lab.path().join("socket")).unwrap(),
        UdpSocket::bind("127.0.0.1:0").unwrap(),
    );
    let (folder, place) = (lab.path().display(), udp.local_addr().unwrap());
    let tries = format!(
        "#!/bin/sh\nPATH=/usr/bin:/bin; mount -o remount,rw /; touch {folder}/new
        for try in 1 2 3; do echo x | socat -u - UNIX-CONNECT:{folder}/socket; echo x | socat -u - UDP:{place}; done; echo tried all\n"
    );
    lab.write("kernel", &tries);
    fs::set_permissions(lab.path().join("kernel"), fs::Permissions::from_mode(0o755)).unwrap();
    lab.save(&format!("guest.kernel = 'kernel'\n{}", program("p", "h0", "0s", "true")));
    let said = lab.xorfabric("run s.toml --sim").with_code(1).stderr;
    assert!(said.contains("tried all"), "{said}");
    unix.set_nonblocking(true).and(udp.set_nonblocking(true)).unwrap();
    assert!(
        unix.accept().is_err() && udp.recv(&mut [0]).is_err() && !lab.path().join("new").exists()
    );
}

#[test]
fn an_ordinary_user_can_run_guests() {
    let Some(lab) = lab(&["setpriv", "ping"]) else { return };
    lab.save(&program("p", "h0", "0s", "ping -c 1 h1"));
    // Another user may not be able to reach the build or the cache.
    fs::set_permissions(lab.path(), fs::Permissions::from_mode(0o755)).unwrap();
    fs::copy(BINARY, lab.path().join("with space")).unwrap();
    fs::copy(KERNEL.as_ref().unwrap(), lab.path().join("linux")).unwrap();
    let mut command = Command::new("setpriv");
    if rustix::process::geteuid().is_root() {
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    }
    command.arg("./with space").args("run s.toml --sim --json --set guest.kernel=linux".split(' '));
    let result = finish(command.current_dir(lab.path())).with_code(0).json();
    assert!(output(&result["runs"][0], "p").contains("1 received"));
}

/// Returns the ids of all processes that descend from the one with this `id`.
fn descendants(id: u32) -> Vec<u32> {
    let is_child = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        entry
            .file_name()
            .to_str()?
            .parse()
            .ok()
            .filter(|_| status.contains(&format!("PPid:\t{id}\n")))
    };
    let children = fs::read_dir("/proc").unwrap().flatten().filter_map(is_child);
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn nothing_survives_kill_9_or_ctrl_c_while_a_program_spins() {
    let Some(lab) = lab(&[]) else { return };
    lab.save(&format!(
        "guest.watchdog = '1min'\n{}",
        program("p", "h0-h1", "0s", "sleep 9 & while :; do :; done")
    ));
    for signal in [rustix::process::Signal::KILL, rustix::process::Signal::INT] {
        let mut command = lab.command("run s.toml --sim");
        let mut run = command.env("TMPDIR", lab.path()).stderr(Stdio::null()).spawn().unwrap();
        // Each guest has two processes of the jail, its kernel and its init. One also runs the program.
        eventually(|| descendants(run.id()).len() >= 10);
        let all = descendants(run.id());
        rustix::process::kill_process(rustix::process::Pid::from_child(&run), signal).unwrap();
        assert!(matches!(run.wait().unwrap().code(), None | Some(130)));
        // A process that only waits to be reaped has no program.
        eventually(|| all.iter().all(|id| fs::read_link(format!("/proc/{id}/exe")).is_err()));
        assert_eq!(fs::read_dir(lab.path()).unwrap().count(), 1);
    }
}
