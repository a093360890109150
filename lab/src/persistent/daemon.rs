//! The control daemon of a fabric that `up` has started. It is the only process that plans the fabric.

use std::fs;
use std::io::{self, Write};

use xorfabric_control::daemon;
use xorfabric_deploy::rpc::http;

use super::lifecycle::{Planned, ScenarioText, hear_from_up};
use super::state::State;
use crate::{Case, Error, Override, Registry, Source, fidelity};

/// The name of a fabric's own copy of its topology file. The original may be gone before the fabric is.
const TOPOLOGY_COPY: &str = "topology.txt";

/// Plans the fabric that `up` is starting under `name`, and serves its tables until SIGINT or SIGTERM.
pub fn serve_daemon(registry: &Registry, name: &str) -> Result<(), Error> {
    let text = hear_from_up()?;
    let state = State::open(name)?;
    // Writing fails if `up` was killed, and so the daemon ends by itself.
    let tell_up = |planned: &Planned| writeln!(io::stdout(), "{}", serde_json::to_string(planned)?);
    let case = match plan(registry, text, &state) {
        Ok(case) => case,
        Err(error) => return Ok(tell_up(&Err(error))?),
    };
    std::env::set_current_dir("/")?;
    let warnings =
        case.warnings.iter().cloned().chain(fidelity::beyond_the_machine(&case)).collect();
    let listener =
        http::listen(&state.control_socket()).map_err(Error::during("open the daemon's socket"))?;
    Ok(http::runtime()?.block_on(async {
        let stop = http::termination()?;
        tell_up(&Ok(warnings))?;
        http::serve(listener, daemon::api(case.plan.clone()), stop).await
    })?)
}

/// Plans the fabric, and records its scenario without the traffic.
fn plan(registry: &Registry, written: ScenarioText, state: &State) -> Result<Case, Error> {
    let source = Source::parse(written.name, written.text.as_bytes(), registry)?;
    let case = source.load_for(&Override::from_sets(&written.sets)?, true)?;
    case.may_run()?;
    let mut scenario = case.scenario.clone().into_input();
    scenario.traffic.clear();
    if let Some(file) = &case.topology_file {
        fs::write(state.scenario().with_file_name(TOPOLOGY_COPY), fs::read(&file.path)?)?;
        scenario.topology.path = Some(TOPOLOGY_COPY.into());
    }
    state.record_scenario(&scenario)?;
    Ok(case)
}
