//! The whole `xorfabric` command, with three mechanisms of its own. `docs/extending.md` walks through them.

mod pull;
mod queries;
mod trim;

use xorfabric::Registry;

fn main() -> std::process::ExitCode {
    let registry = Registry::default()
        .transport("pull", pull::Pull::new)
        .queue_policy("trim", trim::Trim::new)
        .workload("queries", queries::Queries::new);
    xorfabric::main(&registry)
}
