//! The machine's side of guests: the sandbox in which a User-Mode Linux kernel runs, and what its init needs of it.
//!
//! Guests are x86-64 programs, so the numbers of system calls and registers here are that architecture's.

mod filter;
mod inside;
mod jail;
mod launch;
mod polling;
mod sandbox;
#[expect(unsafe_code, reason = "the system calls that have no safe wrapper")]
mod sys;
mod tracer;

pub use self::inside::{
    Family, Network, broadcast, enter_folder, mount_files, run_first, seed_random_numbers, set_date,
};
pub use self::jail::serve_jail;
pub use self::polling::Polling;
pub use self::sandbox::{Sandbox, SandboxSpec};
pub use self::tracer::{Tracer, TracerEvent};

/// Where a guest's init has the folder that it shares with the simulator.
pub const SHARED_FOLDER: &str = "/dev/xorfabric";
/// The file in the shared folder to which a guest's kernel prints.
pub const CONSOLE: &str = "console";

/// Where the sandbox has the shared folder. It covers the machine's own `/proc`, and the guest mounts its own there.
const SHARED_IN_JAIL: &str = "/proc";
