//! Stock programs on guests, in virtual time. These tests need the kernel that `xorfabric guest build` makes.

mod clock;
mod failures;
mod mechanisms;
mod mpi;
mod sandbox;
#[path = "../support/mod.rs"]
#[expect(dead_code, reason = "the other suites use the rest")]
mod support;
mod tcp;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::support::{Ended, command, finish};

/// A k=4 fat-tree at 100 Gbit/s. From h0 to h15 there are five routers, and six links of 1 µs.
const FAT_TREE: &str = "topology = { kind = 'fat-tree', k = 4, rate = '100G', delay = '1us' }\n";

/// The guests' kernel, if it has been built.
static KERNEL: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    // With no tools on the path, this cannot start to build one.
    let ended = finish(command("guest build").env("PATH", ""));
    (ended.code == Some(0)).then(|| ended.stdout.trim_end().into())
});

/// A folder with a scenario, in which the binary is run.
struct Lab(tempfile::TempDir);

/// Returns a lab, if the kernel and all `programs` are there. Otherwise the test must return, having said so loudly; in
/// CI it fails.
#[track_caller]
fn lab(programs: &[&str]) -> Option<Lab> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_there =
        |program: &&str| std::env::split_paths(&path).any(|folder| folder.join(program).exists());
    let mut lacking: Vec<_> =
        programs.iter().copied().filter(|program| !is_there(program)).collect();
    lacking.extend(KERNEL.is_none().then_some("`xorfabric guest build`"));
    if lacking.is_empty() {
        return Some(Lab(tempfile::tempdir().unwrap()));
    }
    let message = format!(
        "NOT RUN: the test at {} needs {}",
        std::panic::Location::caller(),
        lacking.join(", ")
    );
    assert!(std::env::var_os("CI").is_none(), "{message}");
    // Unlike `eprintln!`, this is not hidden when the test passes.
    let _ = writeln!(std::io::stderr(), "{message}");
    None
}

/// Returns a `[[traffic]]` that runs a `line` on `hosts`, from `start` on.
fn program(name: &str, hosts: &str, start: &str, line: &str) -> String {
    format!(
        "[[traffic]]\nname = '{name}'\nfrom = '{hosts}'\nstart = '{start}'\ncommand = '''{line} '''\n"
    )
}

impl Lab {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path().join(name), text).unwrap();
    }

    /// Saves the fat-tree with the `rest` of a scenario as `s.toml`. Unless that says otherwise, it lasts 1 ms.
    fn save(&self, rest: &str) -> &Self {
        let duration = if rest.contains("duration =") { "" } else { "duration = '1ms'\n" };
        self.write("s.toml", &format!("{FAT_TREE}{duration}{rest}"));
        self
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = command(arguments);
        command.current_dir(self.path());
        command
    }

    fn xorfabric(&self, arguments: &str) -> Ended {
        finish(&mut self.command(arguments))
    }

    /// Simulates the saved scenario with these `flags`, and returns its `N` runs.
    #[track_caller]
    fn runs<const N: usize>(&self, flags: &str) -> [Value; N] {
        let result =
            self.xorfabric(&format!("run s.toml --sim --json {flags}")).with_code(0).json();
        result["runs"].as_array().unwrap().clone().try_into().unwrap()
    }

    /// Compiles a C program of the tests with `compiler`, as `name` in the folder.
    fn compile(&self, compiler: &str, source: &str, name: &str) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(source);
        finish(Command::new(compiler).args(["-O2", "-o"]).arg(self.path().join(name)).arg(source))
            .with_code(0);
    }
}

/// Returns what the first program of a `traffic` has printed. It must have succeeded.
#[track_caller]
fn output<'a>(run: &'a Value, traffic: &str) -> &'a str {
    let ended = &run["traffic"][traffic]["commands"][0];
    assert!(
        ended["exit_code"] == 0 && run["fidelity"]["faithful"] == true,
        "{ended}\n{}",
        run["fidelity"]
    );
    ended["stdout"].as_str().unwrap()
}

/// Returns the number that follows each occurrence of `word` in `text`.
fn numbers_after(text: &str, word: &str) -> Vec<f64> {
    let number = |rest: &str| {
        rest.trim_start().split(|c: char| !c.is_ascii_digit() && c != '.').next()?.parse().ok()
    };
    text.split(word).skip(1).filter_map(number).collect()
}
