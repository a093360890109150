//! A guest's kernel settings, names and addresses.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit, setrlimit};
use xorfabric_deploy::guest;

use crate::Error;
use crate::guests::plan::Plan;

/// The kernel scales the limits of its sockets to its memory. These are a server's, so that `guest.memory` changes no
/// figure. A guest that runs out of memory ends, rather than go on without one of its processes.
const USUAL_SYSCTLS: [(&str, &str); 8] = [
    ("fs.file-max", "4000000"),
    ("net.ipv4.tcp_rmem", "4096 131072 6291456"),
    ("net.ipv4.tcp_wmem", "4096 16384 4194304"),
    ("net.ipv4.tcp_mem", "1500000 2000000 3000000"),
    ("net.ipv4.udp_mem", "3000000 4000000 6000000"),
    ("net.ipv4.tcp_max_syn_backlog", "4096"),
    ("net.ipv4.tcp_max_tw_buckets", "262144"),
    ("vm.panic_on_oom", "1"),
];

fn path_of(name: &str) -> PathBuf {
    Path::new("/proc/sys").join(name.replace('.', "/"))
}

pub(super) fn prepare(plan: &Plan) -> Result<(), Error> {
    guest::seed_random_numbers(plan.seed)?;
    let most_files = Some(1 << 20);
    setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })
        .map_err(std::io::Error::from)?;
    let etc = Path::new("/dev/.etc");
    fs::create_dir(etc)?;
    plan.etc.iter().try_for_each(|(name, text)| fs::write(etc.join(name), text))?;
    plan.network.configure(etc)?;
    guest::enter_folder(plan.folder.as_ref()).map_err(Error::during("enter the working folder"))?;
    USUAL_SYSCTLS.iter().try_for_each(|(name, value)| fs::write(path_of(name), value))?;
    plan.sysctl.iter().try_for_each(|(name, value)| {
        fs::write(path_of(name), value).map_err(|_| {
            let cause = match path_of(name).exists() {
                true => format!("does not accept {name} = {value:?}"),
                false => format!("has no setting {name}"),
            };
            let remedy = "a `command` of `sysctl -a` lists the settings and their values";
            Error::bad_input(format!("guest.sysctl: the guests' kernel {cause}"), remedy)
        })
    })
}
