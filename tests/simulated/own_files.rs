//! No command replaces or removes a file unless it can prove that it wrote the file.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::scenario;
use crate::support::{Ended, command, finish};

const SMALL: &str = "duration = '20ms'
topology = { kind = 'mesh', dims = [2] }
traffic = [{ name = 't', pattern = 'uniform', load = 0.5, flows = { size = '20kB' } }]";
const RUN: &str = "run mine.toml --sim --out out";
const MANIFEST: &str = "out/.xorfabric-files.json";
/// One file of each kind that `RUN` writes.
const WRITTEN: [&str; 6] = [
    "out/result.json",
    "out/result.flows.csv",
    "out/result.fct.txt",
    "out/report.html",
    "out/plots/map-1.svg",
    "out/plots/latency-t.csv",
];

/// A working folder with the scenario in it.
struct Workspace(tempfile::TempDir);

impl Workspace {
    fn new() -> Self {
        Self(scenario(SMALL).0)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs the binary there. It finds programs in the folder `bin` first.
    fn run(&self, arguments: &str) -> Ended {
        let path = format!("{}:/usr/bin:/bin", self.path("bin").display());
        finish(command(arguments).current_dir(&self.0).env("PATH", path))
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Adds a note to the end of a file, and returns what the file held before.
    fn annotate(&self, name: &str) -> Vec<u8> {
        let before = self.read(name);
        self.write(name, [&before[..], b"my note\n"].concat());
        before
    }

    /// Returns all files under `folder`, by their paths from it.
    fn files(&self, folder: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(self.path(folder)).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let path = format!("{folder}/{name}");
            if self.path(&path).is_dir() {
                let inner = self.files(&path).into_iter();
                files.extend(inner.map(|(path, bytes)| (Path::new(&name).join(path), bytes)));
            } else {
                files.insert(name.into(), fs::read(self.path(&path)).unwrap_or_default());
            }
        }
        files
    }

    /// The command must name the file at `name`, run nothing, and change nothing.
    #[track_caller]
    fn assert_refused(&self, arguments: &str, name: &str) {
        let before = self.files(".");
        let stderr = self.run(arguments).with_code(2).stderr;
        assert!(stderr.contains(name) && !stderr.contains("run 1 of"), "{name}: {stderr}");
        assert!(self.files(".") == before, "{arguments} changed a file beside {name}");
    }

    /// Stands in for Slurm. It runs an array's tasks at once, except one whose number is in the file `broken`.
    fn mock_slurm(&self) {
        let sbatch = format!(
            r#"for word; do case $word in --test-only) exit;; --array=*) array=${{word#*=}};; esac; done
            for task in $(for range in $(echo $array | tr , ' '); do seq $(echo $range | tr - ' '); done); do
              if grep -qsx $task {}; then echo failed; else sh job.sh $task; fi >$task.log 2>&1
            done
            echo 7"#,
            self.path("broken").display()
        );
        for (name, script) in [("bin/sbatch", &sbatch[..]), ("bin/squeue", "")] {
            self.write(name, format!("#!/bin/sh\n{script}\n"));
            fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
    }
}

#[test]
fn a_run_that_a_shared_file_system_shows_late_is_waited_for() {
    let workspace = Workspace::new();
    workspace.mock_slurm();
    let late = "#!/bin/sh\nsh job.sh 0 >0.log 2>&1; mv 0.json hidden; (sleep 6; mv hidden 0.json) >/dev/null 2>&1 &\necho 7\n";
    workspace.write("bin/sbatch", late);
    workspace.run(&format!("{RUN} --slurm")).with_code(0);
}

#[test]
fn the_arrays_of_a_large_sweep_keep_to_jobs_together() {
    let workspace = Workspace::new();
    workspace.mock_slurm();
    let calls = workspace.path("calls");
    let sbatch = "echo \"$*\" >>CALLS; [ $(wc -l <CALLS) = 1 ] && echo 7"
        .replace("CALLS", &calls.display().to_string());
    workspace.write("bin/sbatch", format!("#!/bin/sh\n{sbatch}\n"));
    let seeds = Vec::from_iter((1..=1001).map(|seed| seed.to_string())).join(",");
    workspace.run(&format!("{RUN} --slurm --jobs 5 --vary seed={seeds}")).with_code(1);
    let calls = fs::read_to_string(calls).unwrap();
    let [first, second] = calls.lines().collect::<Vec<_>>()[..] else { panic!("{calls}") };
    assert!(first.contains("--array=0-999%5") && !first.contains("--dependency"), "{first}");
    assert!(
        second.contains("--array=0-0%5") && second.contains("--dependency=afterany:7"),
        "{second}"
    );
}

#[test]
fn a_users_file_or_link_in_the_way_is_refused_before_anything_runs() {
    for name in WRITTEN {
        let workspace = Workspace::new();
        workspace.write(name, "mine");
        workspace.assert_refused(RUN, name);
        workspace.assert_refused(&format!("{RUN} --force"), name);

        fs::remove_file(workspace.path(name)).unwrap();
        symlink("nowhere", workspace.path(name)).unwrap();
        workspace.assert_refused(&format!("{RUN} --force"), name);
    }
    let workspace = Workspace::new();
    workspace.write("paper/figure.svg", "mine");
    workspace.write("out/notes.txt", "mine");
    symlink("../paper", workspace.path("out/plots")).unwrap();
    workspace.assert_refused(&format!("{RUN} --force"), "out/plots is a link");
}

#[test]
fn a_users_other_files_outlast_every_command() {
    let workspace = Workspace::new();
    let names = [
        "out/plots/time-series.svg",
        "out/plots/latency-notes.csv",
        "out/result.seed=9.flows.csv",
        "out/.xorfabric-draft-notes",
        "out/slurm/0.json",
    ];
    names.iter().for_each(|name| workspace.write(name, "mine"));
    workspace.run(&format!("{RUN} --vary seed=1")).with_code(0);
    workspace.run(&format!("{RUN} --vary seed=1,2")).with_code(0);
    workspace.run("report out").with_code(0);
    workspace.run(&format!("{RUN} --force")).with_code(0);
    assert!(names.iter().all(|name| workspace.read(name) == b"mine"));
}

#[test]
fn an_edited_file_is_never_replaced_with_or_without_a_manifest() {
    for has_manifest in [true, false] {
        let workspace = Workspace::new();
        workspace.run(RUN).with_code(0);
        if !has_manifest {
            fs::remove_file(workspace.path(MANIFEST)).unwrap();
        }
        for name in WRITTEN {
            let original = workspace.annotate(name);
            workspace.assert_refused(&format!("{RUN} --force --set seed=2"), name);
            if !name.starts_with("out/result") {
                workspace.assert_refused("report out", name);
            }
            workspace.write(name, original);
        }
        // The result that replaces it has neither flows nor this traffic's plots.
        let other = "--set traffic=[{name='p',from='h0',to='h1',rate='1M'}]";
        workspace.run(&format!("{RUN} --force {other}")).with_code(0);
        workspace.run(&format!("run mine.toml --sim --out fresh {other}")).with_code(0);
        assert!(workspace.files("out") == workspace.files("fresh"));
    }
}

#[test]
fn a_sweep_is_extended_around_an_edited_record_but_not_beside_an_edited_report() {
    let workspace = Workspace::new();
    workspace.run(&format!("{RUN} --vary seed=1")).with_code(0);
    let report = workspace.annotate("out/report.html");
    workspace.assert_refused(&format!("{RUN} --vary seed=1,2"), "report.html");
    workspace.write("out/report.html", report);
    workspace.annotate("out/result.seed=1.flows.csv");
    workspace.run(&format!("{RUN} --vary seed=1,2")).with_code(0);
    assert!(workspace.read("out/result.seed=1.flows.csv").ends_with(b"my note\n"));
}

#[test]
fn a_folder_without_a_manifest_resumes_though_another_version_drew_its_report() {
    let workspace = Workspace::new();
    workspace.run(&format!("{RUN} --vary seed=1")).with_code(0);
    fs::remove_file(workspace.path(MANIFEST)).unwrap();
    for name in ["out/plots/map-1.svg", "out/report.html"] {
        let text = String::from_utf8(workspace.read(name)).unwrap();
        workspace.write(name, text.replace("Helvetica", "Courier"));
    }
    let resumed = workspace.run(&format!("{RUN} --vary seed=1,2")).with_code(0).stderr;
    assert!(resumed.contains("has 1 of 2 runs"), "{resumed}");
    workspace.run("run mine.toml --sim --out fresh --vary seed=1,2").with_code(0);
    assert!(workspace.files("out") == workspace.files("fresh"));
}

#[test]
fn a_manifest_cannot_name_a_file_outside_its_folder() {
    let workspace = Workspace::new();
    workspace.write(MANIFEST, r#"{"../mine.toml": ["any"]}"#);
    workspace.assert_refused(&format!("{RUN} --force"), "is damaged");
}

#[test]
fn a_capture_replaces_only_an_unedited_capture() {
    let workspace = Workspace::new();
    let capture = "capture mine.toml r0:r1 --sim -w frames.pcapng -c";
    workspace.run(&format!("{capture} 9")).with_code(0);
    let whole = workspace.annotate("frames.pcapng");
    workspace.assert_refused(&format!("{capture} 1"), "frames.pcapng");
    workspace.assert_refused("capture mine.toml r0:r1 --sim -w mine.toml", "mine.toml");
    // A capture that was killed ends within a frame.
    for len in [whole.len(), whole.len() - 10, 0] {
        workspace.write("frames.pcapng", &whole[..len]);
        workspace.run(&format!("{capture} 1")).with_code(0);
        assert!((100..whole.len() / 2).contains(&workspace.read("frames.pcapng").len()));
    }
}

#[test]
fn slurm_keeps_the_users_files_and_gives_the_files_of_a_local_sweep() {
    let workspace = Workspace::new();
    workspace.mock_slurm();
    let submit = "run mine.toml --vary seed=1,2,3 --slurm --out out";
    for name in ["out/slurm/job.sh", "out/slurm/1.log", "out/slurm/2.json"] {
        workspace.write(name, "mine");
        workspace.assert_refused(&format!("{submit} --force"), name);
        fs::remove_file(workspace.path(name)).unwrap();
    }
    workspace.write("out/slurm/2024.log", "mine");
    workspace.write("broken", "1\n");
    assert!(workspace.run(submit).with_code(1).stderr.contains("1 of 3 tasks failed"));
    let log = workspace.annotate("out/slurm/1.log");
    workspace.assert_refused(submit, "1.log");
    workspace.write("out/slurm/1.log", log);
    workspace.write("broken", "0\n2\n");
    workspace.run(submit).with_code(0);

    workspace.run("run mine.toml --vary seed=1,2,3 --sim --out local").with_code(0);
    let mut files = workspace.files("out");
    assert_eq!(files.remove(Path::new("slurm/2024.log")).unwrap(), b"mine");
    assert!(files == workspace.files("local"));

    // What a failed sweep leaves goes with the result that it belongs to.
    workspace.run(&format!("{submit} --force")).with_code(1);
    workspace.run(&format!("{RUN} --force")).with_code(0);
    assert_eq!(Vec::from_iter(workspace.files("out/slurm").into_keys()), [Path::new("2024.log")]);
}
