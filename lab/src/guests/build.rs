//! `guest build`: makes the guests' kernel from a source of Linux.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::kernel::{OPTIONS, USUAL_REGISTER_BYTES, default_kernel, register_bytes};
use crate::Error;
use crate::console::{Console, Interrupt, Progress};
use crate::program::is_on_path;

/// The oldest release whose calendar is in shared memory, and which is still maintained.
const OLDEST: [u32; 2] = [6, 12];
const HOW_TO_GET: &str = "on Debian, `apt install linux-source-6.12`; or give a tarball from kernel.org as `--source PATH`";
/// About how many files a build compiles.
const FILES: f64 = 725.0;
/// The lines of a failed step's output that the error shows.
const SHOWN_LINES: usize = 15;

/// Builds the guests' kernel into the user's cache, unless it is there and need not be `replaced`. Returns its path.
/// Without a `source`, which is a tarball or a folder, it takes the distribution's.
pub fn build_kernel(source: Option<&Path>, replace: bool) -> Result<PathBuf, Error> {
    if std::env::consts::ARCH != "x86_64" {
        return Err(Error::failed(
            "guests need x86-64, since User-Mode Linux runs on nothing else",
        ));
    }
    let kernel = default_kernel().ok_or_else(|| {
        Error::failed("this user has no cache").remedy("set HOME or XDG_CACHE_HOME")
    })?;
    if let Some(missing) = source.filter(|source| !source.exists()) {
        return Err(Error::bad_input(
            format!("--source: there is no {}", missing.display()),
            HOW_TO_GET,
        ));
    } else if kernel.exists() && !replace {
        tracing::info!("the guests' kernel is there already; `--force` builds it again");
        return Ok(kernel);
    }
    let source =
        source.map_or_else(distribution_source, |given| Ok(std::path::absolute(given)?))?;
    let missing: Vec<_> = ["make", "gcc", "flex", "bison", "bc"]
        .into_iter()
        .filter(|tool| !is_on_path(tool))
        .collect();
    if !missing.is_empty() {
        let error = Error::failed(format!("building a kernel needs {}", missing.join(", ")));
        return Err(error.remedy(format!("on Debian, `apt install {}`", missing.join(" "))));
    }

    let cache = kernel.parent().unwrap_or(&kernel);
    let lock = fs::create_dir_all(cache).and_then(|()| File::open(cache));
    let lock = lock.map_err(Error::during(format!("write to {}", cache.display())))?;
    if lock.try_lock().is_err() {
        tracing::info!("waiting for another `guest build`");
        // Some shared file systems have no locks.
        let _ = lock.lock();
    }
    if !kernel.exists() || replace {
        let progress =
            Console::new(Interrupt::catch()?).progress(&format!("building {}", source.display()));
        // A build that was killed has left its folder.
        let tree = cache.join("build");
        let _ = fs::remove_dir_all(&tree);
        let built = build(&source, &tree, &progress)
            .and_then(|()| Ok(fs::rename(tree.join("linux"), &kernel)?));
        let _ = fs::remove_dir_all(&tree);
        built?;
    }
    Ok(kernel)
}

/// Returns the first two numbers of a version such as `6.12.4`.
fn version(text: &str) -> Option<[u32; 2]> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??])
}

/// Returns the oldest tarball that will do of those that Debian's and Ubuntu's `linux-source` packages have installed.
fn distribution_source() -> Result<PathBuf, Error> {
    let entries = fs::read_dir("/usr/src").into_iter().flatten().flatten();
    let tarballs = entries.filter_map(|entry| {
        let name = entry.file_name().into_string().ok().filter(|name| name.contains(".tar"))?;
        Some((version(name.strip_prefix("linux-source-")?)?, entry.path()))
    });
    let found = tarballs.filter(|(version, _)| *version >= OLDEST).min();
    found.map(|(_, path)| path).ok_or_else(|| {
        Error::failed("/usr/src has no source of Linux 6.12 or later").remedy(HOW_TO_GET)
    })
}

fn build(source: &Path, tree: &Path, progress: &Progress) -> Result<(), Error> {
    let make = |arguments: &[&str]| {
        let mut make = Command::new("make");
        // A kernel mixes these into its random numbers, which must not depend on where it was built.
        make.envs([
            ("KBUILD_BUILD_USER", "xorfabric"),
            ("KBUILD_BUILD_HOST", "guest"),
            ("KBUILD_BUILD_TIMESTAMP", "@0"),
        ]);
        make.current_dir(tree).arg("ARCH=um").args(arguments);
        make
    };
    progress.stage("unpacking")?;
    fs::create_dir(tree)?;
    let mut unpack = Command::new(if source.is_dir() { "cp" } else { "tar" });
    match source.is_dir() {
        true => unpack.args(["-R", "-P"]).arg(source.join(".")).arg(tree),
        false => unpack
            .args(["--strip-components=1", "--no-same-owner", "-xf"])
            .arg(source)
            .arg("-C")
            .arg(tree),
    };
    run(unpack, progress)?;

    let release = make(&["-s", "kernelversion"]).output()?.stdout;
    let release = String::from_utf8_lossy(&release);
    if version(&release).is_none_or(|version| version < OLDEST) {
        return Err(Error::bad_input(
            format!("{} is no source of Linux 6.12 or later", source.display()),
            HOW_TO_GET,
        ));
    }
    // Later releases find this size by themselves.
    let offsets = tree.join("arch/x86/um/user-offsets.c");
    let text = fs::read_to_string(&offsets)?;
    fs::write(
        &offsets,
        text.replace(&USUAL_REGISTER_BYTES.to_string(), &register_bytes().to_string()),
    )?;

    progress.stage("compiling")?;
    if source.is_dir() {
        run(make(&["mrproper"]), progress)?;
    }
    fs::write(tree.join("options"), OPTIONS)?;
    run(make(&["allnoconfig", "KCONFIG_ALLCONFIG=options"]), progress)?;
    let config = fs::read_to_string(tree.join(".config"))?;
    let mut wanted = OPTIONS.lines().filter(|line| line.starts_with("CONFIG_"));
    if let Some(lacking) = wanted.find(|option| config.lines().all(|line| line != *option)) {
        return Err(Error::failed(format!("Linux {} does not accept {lacking}", release.trim()))
            .remedy(HOW_TO_GET));
    }
    let jobs = std::thread::available_parallelism().map_or(1, NonZero::get);
    run(make(&[&format!("-j{jobs}"), "linux"]), progress)
}

/// Runs one step, and shows as progress the files that it compiles.
fn run(mut command: Command, progress: &Progress) -> Result<(), Error> {
    let name = command.get_program().display().to_string();
    let (output, input) = std::io::pipe()?;
    command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input);
    let mut child = { command }.spawn().map_err(Error::during(format!("run {name}")))?;
    let (mut compiled, mut others) = (0, Vec::new());
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        if !line.starts_with(b"  CC ") {
            others.push(String::from_utf8_lossy(&line).into_owned());
            continue;
        }
        compiled += 1;
        let share = (f64::from(compiled) / FILES).min(0.99);
        progress.tell(|| format!("{:.0}% compiled", 100.0 * share));
        if progress.advance(share).is_err() {
            rustix::process::kill_process(
                rustix::process::Pid::from_child(&child),
                rustix::process::Signal::TERM,
            )
            .ok();
        }
    }
    let status = child.wait()?;
    progress.check()?;
    if status.success() {
        return Ok(());
    }
    Err(Error::failed(format!(
        "{name} has failed:\n{}",
        others[others.len().saturating_sub(SHOWN_LINES)..].join("\n")
    )))
}
