//! Open MPI's `mpirun`, set up so that every byte crosses the fabric.

use std::env;
use std::process::Command;

use xorfabric_deploy::HOST_INTERFACE;

use crate::Error;

/// The names under which the launcher is looked for. Debian's `mpirun` may be MPICH's.
const NAMES: [&str; 2] = ["mpirun", "mpirun.openmpi"];

/// Open MPI's settings. They go in the environment, so the user's own and any `--mca` win.
const SETTINGS: [(&str, &str); 4] = [
    // Ranks would otherwise look for shared memory or RDMA.
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "tcp,self"),
    ("OMPI_MCA_btl_tcp_if_include", HOST_INTERFACE),
    // Each rank believes that it has a machine to itself. All would otherwise busy-poll, bound to the first core.
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
];
/// Up to version 4, only one component does one-sided communication over TCP.
const SETTINGS_OF_4: [(&str, &str); 4] = [
    ("OMPI_MCA_osc", "pt2pt"),
    ("OMPI_MCA_oob_tcp_if_include", HOST_INTERFACE),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
];
/// From version 5 on, PRRTE starts the ranks.
const SETTINGS_OF_5: [(&str, &str); 4] = [
    ("OMPI_MCA_osc", "rdma"),
    ("PRTE_MCA_prte_if_include", HOST_INTERFACE),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("PRTE_MCA_plm_ssh_no_tree_spawn", "1"),
];

pub(crate) struct Launcher {
    name: &'static str,
    /// The first number of Open MPI's version.
    version: u32,
}

impl Launcher {
    /// Finds Open MPI's launcher on the path.
    pub(crate) fn find() -> Result<Self, Error> {
        let try_name = |name| {
            let output = Command::new(name).arg("--version").output().ok()?;
            let text =
                String::from_utf8(output.stdout).ok().filter(|text| text.contains("open-mpi"))?;
            let version = text.split_once(") ")?.1.split('.').next()?.parse().ok()?;
            Some(Self { name, version })
        };
        NAMES.into_iter().find_map(try_name).ok_or_else(|| {
            Error::failed("Open MPI's `mpirun` is not on the path")
                .remedy("install it; on Debian, `apt install openmpi-bin libopenmpi-dev`")
        })
    }

    /// Returns the launcher's command, which reaches other hosts by `agent` in place of ssh. Open MPI cuts the agent's
    /// line at spaces and colons.
    pub(crate) fn command(&self, agent: &str) -> Command {
        let (own, agent_key) = match self.version {
            ..5 => (SETTINGS_OF_4, "OMPI_MCA_plm_rsh_agent"),
            _ => (SETTINGS_OF_5, "PRTE_MCA_plm_ssh_agent"),
        };
        let mut command = Command::new(self.name);
        command.envs(SETTINGS.into_iter().chain(own).filter(|(key, _)| env::var_os(key).is_none()));
        command.envs([
            (agent_key, agent),
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ]);
        command
    }
}
