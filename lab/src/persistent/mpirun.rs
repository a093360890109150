//! `mpirun`: Open MPI on the hosts of a persistent fabric.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::{env, fs};

use super::pingall::{refuse_silence, silent_pairs};
use super::state::State;
use crate::Error;
use crate::Registry;
use crate::mpi::Launcher;

/// Replaces this process, which must have one thread, with `mpirun` on the first host of the fabric `name`.
pub fn mpirun(
    registry: &Registry,
    name: &str,
    arguments: &[OsString],
) -> Result<Infallible, Error> {
    let state = State::open(name)?;
    let launcher = Launcher::find()?;
    let (manifest, plan) = (state.manifest()?, state.case(registry)?.plan);
    let (hosts, is_chosen) = (plan.adapters().len(), arguments.iter().any(chooses_hosts));
    // Open MPI would wait for minutes for a host that it cannot reach.
    let silent = silent_pairs(&state, &plan, |(from, to)| from == 0 && to < hosts && !is_chosen)?;
    refuse_silence(name, &silent).map_err(|error| {
        error.remedy("mend the link, or name the other hosts, as in `-- --host h0,h1 PROGRAM`")
    })?;

    let (host_file, agent) = (state.mpi_file("hosts"), state.mpi_file("agent"));
    let prepare = || {
        let _lock = state.lock()?;
        let draft = state.mpi_file("draft");
        let _ = fs::remove_file(&draft);
        fs::write(&draft, (0..hosts).map(|host| format!("h{host} slots=1\n")).collect::<String>())?;
        fs::rename(&draft, &host_file)?;
        // Open MPI cuts the agent's name at spaces and colons, which this program's path may have.
        std::os::unix::fs::symlink(env::current_exe()?, &draft)?;
        fs::rename(&draft, &agent)
    };
    prepare().map_err(Error::during("prepare for Open MPI"))?;

    let mut command = launcher.command(&format!("{} rsh --fabric={name}", agent.display()));
    command.arg("--default-hostfile").arg(host_file).args(arguments);

    xorfabric_deploy::enter_node(manifest.find("h0")?, &state.etc())?;
    Err(Error::during("run mpirun")(command.exec()))
}

fn chooses_hosts(argument: &OsString) -> bool {
    let flag = argument.to_str().and_then(|text| text.strip_prefix('-')).unwrap_or_default();
    ["H", "host", "hostfile", "machinefile"].contains(&flag.trim_start_matches('-'))
}
