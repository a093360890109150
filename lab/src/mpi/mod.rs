//! Open MPI on the hosts of a fabric: its launcher and settings, and the jobs of `mpi`.

mod job;
mod launcher;

pub(crate) use self::job::{SCRATCH, words};
pub use self::job::{launch, reach, serve};
pub(crate) use self::launcher::Launcher;
