//! Finding programs: others, and the one that serves this process's helpers.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

static IS_COMMAND_LINE: AtomicBool = AtomicBool::new(false);

/// Declares that this program is the whole command line, so that it can be started again as a helper.
pub fn declare_command_line() {
    IS_COMMAND_LINE.store(true, Ordering::Relaxed);
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path)
        .map(|folder| folder.join(name))
        .find(|program| is_executable(program))
}

pub(crate) fn is_on_path(name: &str) -> bool {
    find(name).is_some()
}

/// Returns the program that has the verbs of guests and of programs. That is this one, unless it only uses the library.
pub(crate) fn own() -> io::Result<PathBuf> {
    if IS_COMMAND_LINE.load(Ordering::Relaxed) {
        return std::env::current_exe();
    }
    let missing = "guests and programs need `xorfabric` on the path, or a program that calls `xorfabric::main`";
    find("xorfabric").ok_or_else(|| io::Error::other(missing)).and_then(std::path::absolute)
}
