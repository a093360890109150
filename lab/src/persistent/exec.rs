//! `exec`: any program, on a node.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::state::State;
use crate::Error;

/// Replaces this process, which must have one thread, with `program` on `node` of the fabric `name`. The exit code,
/// signals and standard streams are therefore the program's own.
pub fn exec(
    name: &str,
    node: &str,
    program: &OsStr,
    arguments: &[OsString],
) -> Result<Infallible, Error> {
    let state = State::open(name)?;
    xorfabric_deploy::enter_node(state.manifest()?.find(node)?, &state.etc())?;
    let error = Command::new(program).args(arguments).exec();
    Err(Error::during(format!("run {}", program.display()))(error)
        .remedy("nodes run this machine's own programs; check that it is installed"))
}
