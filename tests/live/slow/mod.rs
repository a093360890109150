//! Tests that take minutes, or large packages. `scripts/test --slow` prepares and runs them.

mod installed;
mod slurm;
mod soak;
mod virtual_machines;

use std::path::{Path, PathBuf};

/// The one entry of a `folder` under `target` whose name starts with `prefix`.
#[track_caller]
fn prepared(folder: &str, prefix: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target").join(folder);
    let name =
        crate::entries(folder.to_str().unwrap()).into_iter().find(|name| name.starts_with(prefix));
    folder.join(name.unwrap_or_else(|| {
        panic!("{} has no {prefix}…; use scripts/test --slow", folder.display())
    }))
}
