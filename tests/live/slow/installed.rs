//! The program as users install it, away from its source.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::prepared;
use crate::machine;
use crate::support::{finish, number};

/// The demo, by the `program` in `folder`: as root, and as a user who has nothing.
fn assert_demo_runs(folder: &Path, program: &str) {
    fs::set_permissions(folder, Permissions::from_mode(0o777)).unwrap();
    for (user, backend) in
        [("", "af_xdp"), ("--reuid 65534 --regid 65534 --clear-groups", "af_packet")]
    {
        let mut demo = Command::new("setpriv");
        demo.args(user.split_whitespace()).arg(folder.join(program)).args([
            "demo",
            "--json",
            "--set",
            "duration=600ms",
        ]);
        let result = finish(demo.current_dir(folder).env_clear().env("PATH", "/usr/bin"))
            .with_code(0)
            .json();
        let runs = result["runs"].as_array().unwrap();
        assert!(runs.len() == 8 && runs.iter().all(|run| run["engine"]["backend"] == backend));
        assert!(runs.iter().all(|run| number(run, "traffic.victim.delivered") > 0.0));
        fs::remove_file(folder.join("report.html")).unwrap();
    }
}

#[test]
#[ignore = "slow"]
fn the_debian_package_installs_and_its_demo_runs() {
    let Some(_machine) = machine(&["dpkg", "setpriv"]) else { return };
    let root = tempfile::tempdir().unwrap();
    // The machine's own list of packages shows that the dependencies are met.
    fs::create_dir_all(root.path().join("var/lib/dpkg/updates")).unwrap();
    finish(
        Command::new("cp")
            .args(["-r", "/var/lib/dpkg/status", "/var/lib/dpkg/info"])
            .arg(root.path().join("var/lib/dpkg")),
    )
    .with_code(0);
    let dpkg = || {
        let mut dpkg = Command::new("dpkg");
        dpkg.arg("--root").arg(root.path()).args(["--log=/dev/null", "--no-triggers"]);
        dpkg
    };
    finish(dpkg().arg("--install").arg(prepared("debian", "xorfabric_"))).with_code(0);
    for file in [
        "usr/share/man/man1/xorfabric.1.gz",
        "usr/share/bash-completion/completions/xorfabric",
        "lib/systemd/system/xorfabric-router@.service",
    ] {
        assert!(root.path().join(file).metadata().unwrap().len() > 500, "{file}");
    }
    assert_demo_runs(root.path(), "usr/bin/xorfabric");
    finish(dpkg().args(["--purge", "xorfabric"])).with_code(0);
    assert!(!root.path().join("usr/bin/xorfabric").exists());
}

#[test]
#[ignore = "slow"]
fn the_wheel_that_pip_builds_from_git_gives_the_command_and_the_module() {
    let Some(_machine) = machine(&["setpriv"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let wheel = prepared("wheels", "xorfabric-");
    let inside = |program: &str| {
        let mut command = Command::new(folder.path().join("bin").join(program));
        command.current_dir(folder.path()).env("PATH", "/usr/bin");
        command
    };
    let python = prepared("python/bin", "python");
    finish(Command::new(python).args(["-m", "venv"]).arg(folder.path())).with_code(0);
    let offline = ["install", "--no-index", "--find-links"];
    finish(inside("pip").args(offline).arg(wheel.parent().unwrap()).arg(&wheel)).with_code(0);
    assert_demo_runs(folder.path(), "bin/xorfabric");
    let script = "import xorfabric\n\
        result = xorfabric.run('hotspot', sim=True, set={'duration': '1s'})\n\
        print(result.traffic.set_index('traffic').to_json(orient='index'))";
    let traffic = finish(inside("python").args(["-c", script])).with_code(0).json();
    assert!(number(&traffic, "victim.delivered") > 0.0);
}

#[test]
#[ignore = "slow"]
fn what_cargo_installs_from_git_runs_its_demo() {
    let Some(_machine) = machine(&["setpriv"]) else { return };
    let folder = tempfile::tempdir().unwrap();
    fs::copy(prepared("installed/bin", "xorfabric"), folder.path().join("xorfabric")).unwrap();
    assert_demo_runs(folder.path(), "xorfabric");
}
