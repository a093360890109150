//! The `xorfabric` command, with the built-in mechanisms.

fn main() -> std::process::ExitCode {
    xorfabric::main(&xorfabric::Registry::default())
}
