//! The guests' kernel: its options, and its place in the user's cache.

use std::path::PathBuf;

use sha2::{Digest, Sha256};

pub(super) const OPTIONS: &str = include_str!("kernel.config");

/// The bytes that Linux 6.12 keeps of a thread's vector registers. A processor with AMX has more.
pub(super) const USUAL_REGISTER_BYTES: u32 = 2696;

/// Returns the bytes that a kernel for this machine must keep of a thread's vector registers.
pub(super) fn register_bytes() -> u32 {
    #[cfg(target_arch = "x86_64")]
    let own = std::arch::x86_64::__cpuid_count(0xd, 0).ebx;
    #[cfg(not(target_arch = "x86_64"))]
    let own = 0;
    own.max(USUAL_REGISTER_BYTES).next_multiple_of(8)
}

/// Returns where `guest build` puts the kernel, or `None` if the user has no home. The name follows from the options,
/// so a release that needs others does not find an earlier kernel.
pub(crate) fn default_kernel() -> Option<PathBuf> {
    let given =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = given.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let options: String = OPTIONS.lines().filter(|line| line.starts_with("CONFIG_")).collect();
    let hash = Sha256::digest(format!("{options}{}", register_bytes()));
    Some(cache.join(format!("xorfabric/linux-{hash:.12x}")))
}
