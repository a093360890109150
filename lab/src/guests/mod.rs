//! Guests: the hosts of a simulation that run real programs, or the kernel's TCP, on User-Mode Linux.

mod build;
mod connections;
mod init;
mod kernel;
mod outcome;
mod plan;
mod running;
mod stand_in;
mod watchdog;

pub use xorfabric_deploy::guest::serve_jail;

pub use self::build::build_kernel;
pub(crate) use self::connections::too_many_connections;
pub use self::init::serve_init;
pub(crate) use self::kernel::default_kernel;
pub(crate) use self::outcome::{GuestsResult, NO_COMPUTING_TIME};
pub(crate) use self::running::Guests;
