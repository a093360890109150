//! `mpirun`: Open MPI on the hosts of a persistent fabric.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use xorfabric_deploy::HOST_INTERFACE;

use super::pingall::{refuse_silence, silent_pairs};
use super::state::State;
use crate::Error;
use crate::Registry;

/// The names under which Open MPI's launcher is looked for. Debian's `mpirun` may be MPICH's.
const LAUNCHERS: [&str; 2] = ["mpirun", "mpirun.openmpi"];

/// Open MPI's settings. They go in the environment, so the user's own and any `--mca` win.
const SETTINGS: [(&str, &str); 8] = [
    // Every byte crosses the fabric. Ranks would otherwise look for shared memory or RDMA.
    ("pml", "ob1"),
    ("btl", "tcp,self"),
    ("osc", "pt2pt"),
    ("btl_tcp_if_include", HOST_INTERFACE),
    ("oob_tcp_if_include", HOST_INTERFACE),
    // Each rank believes that it has a machine to itself. All would otherwise busy-poll, bound to the first core.
    ("mpi_yield_when_idle", "1"),
    ("hwloc_base_binding_policy", "none"),
    ("plm_rsh_no_tree_spawn", "1"),
];

/// Replaces this process, which must have one thread, with `mpirun` on the first host of the fabric `name`.
pub fn mpirun(
    registry: &Registry,
    name: &str,
    arguments: &[OsString],
) -> Result<Infallible, Error> {
    let state = State::open(name)?;
    let mut command = Command::new(find_launcher()?);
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

    let agent = format!("{} rsh --fabric={name}", agent.display());
    let own = [("plm_rsh_agent", &agent[..])];
    let settings =
        SETTINGS.iter().chain(&own).map(|(key, value)| (format!("OMPI_MCA_{key}"), value));
    command.envs(settings.filter(|(key, _)| key.ends_with("agent") || env::var_os(key).is_none()));
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command.arg("--default-hostfile").arg(host_file).args(arguments);

    xorfabric_deploy::enter_node(manifest.find("h0")?, &state.etc())?;
    Err(Error::during("run mpirun")(command.exec()))
}

fn chooses_hosts(argument: &OsString) -> bool {
    let flag = argument.to_str().and_then(|text| text.strip_prefix('-')).unwrap_or_default();
    ["H", "host", "hostfile", "machinefile"].contains(&flag.trim_start_matches('-'))
}

fn find_launcher() -> Result<&'static str, Error> {
    let is_open_mpi = |name: &&str| {
        let version = Command::new(name).arg("--version").output();
        version.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("open-mpi"))
    };
    LAUNCHERS.into_iter().find(is_open_mpi).ok_or_else(|| {
        Error::failed("Open MPI's `mpirun` is not on the path")
            .remedy("install it; on Debian, `apt install openmpi-bin libopenmpi-dev`")
    })
}
