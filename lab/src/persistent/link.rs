//! `link`: changes one link of a persistent fabric.

use xorfabric_proto::faults::{Condition, LinkId, Target};
use xorfabric_proto::table::PortTable;
use xorfabric_proto::{Invalid, settings};

use super::state::State;
use crate::Registry;
use crate::api::{LINK, LinkChange};
use crate::fidelity;
use crate::{Case, Error, Override, Source};

const KEYS: [&str; 5] = ["rate", "delay", "jitter", "loss", "loss_control"];

/// Does `action` to the link between the nodes with these `names`, in the fabric called `name`. Only
/// `set` takes `values`, each as `KEY=VALUE`.
pub fn link(
    registry: &Registry,
    name: &str,
    names: [&str; 2],
    action: &str,
    values: &[String],
) -> Result<(), Error> {
    let condition = match (action, values) {
        ("up", []) => Some(Condition::Up),
        ("down", []) => Some(Condition::Down),
        ("blackhole", []) => Some(Condition::Blackhole),
        ("pause-storm", []) => Some(Condition::PauseStorm),
        ("set", [_, ..]) => None,
        ("set", []) => {
            return Err(Error::bad_input(
                "`set` has no values",
                "give some, such as `rate=10Mbit`",
            ));
        }
        _ => {
            let remedy = "give `down`, `up`, `blackhole` or `pause-storm` alone, or `set` with values such as `rate=10Mbit`";
            let words = [action].into_iter().chain(values.iter().map(String::as_str));
            return Err(Error::bad_input(
                format!("cannot do `{}` to a link", words.collect::<Vec<_>>().join(" ")),
                remedy,
            ));
        }
    };
    let state = State::open(name)?;
    let _lock = state.lock()?;
    let case = state.case(registry)?;
    let link = case
        .plan
        .find_link("", names)
        .map_err(|error| Error::bad_input(error.cause, error.remedy))?;
    if let Some(condition) = condition {
        if condition.has_failed() && !case.plan.reroutes() {
            let algorithm = &case.scenario.routing.algorithm;
            tracing::warn!(
                "`{algorithm}` does not route around faults, so all that needs this link is lost; \
                 `up` with `--set routing.reroute=true` would"
            );
        }
        return state.ask_engine(LINK, Some(&LinkChange::Condition(Target::Link(link), condition)));
    }

    let had_warning = fidelity::beyond_the_machine(&case).is_some();
    let changed = with_values(case, &state, names, values)?;
    if let Some(warning) = fidelity::beyond_the_machine(&changed).filter(|_| !had_warning) {
        tracing::warn!("{warning}");
    }
    let tables = &changed.plan.tables;
    let table = |(node, ports): (_, &[PortTable])| {
        ports.iter().find(|port| LinkId::from([node, port.peer]) == link).cloned()
    };
    let ends = tables.nodes().filter_map(table).collect::<Vec<_>>().try_into();
    let ends = ends.map_err(|_| Error::failed("the link does not have two ends"))?;
    state.ask_engine::<()>(LINK, Some(&LinkChange::Tables(link, ends)))?;
    state.record_scenario(&changed.scenario)
}

/// Plans the fabric again with `values` for the link between these `names`. The values thus get the checks of a
/// scenario file, and the headroom that they need.
fn with_values(
    case: Case,
    state: &State,
    names: [&str; 2],
    values: &[String],
) -> Result<Case, Error> {
    let mut scenario = case.scenario.into_input();
    // A persistent fabric has no flows, so their RTO need not exceed the new RTT.
    scenario.reliable = settings::Reliable::default();
    let (entries, ends) = (&mut scenario.topology.link, names.map(String::from));
    let is_own = |&index: &usize| ends.iter().all(|end| entries[index].ends.contains(end));
    // The link has an entry for each direction if those differ, and a change holds for both.
    let mut indices: Vec<_> = (0..entries.len()).filter(is_own).collect();
    if indices.is_empty() {
        indices.push(entries.len());
        entries.push(settings::Link { ends: ends.into(), ..settings::Link::default() });
    }
    let mut overrides = Vec::new();
    for value in values {
        let (key, text) = value.split_once('=').ok_or_else(|| {
            Error::bad_input(format!("`{value}` has no value"), "write it as in `rate=10Mbit`")
        })?;
        if !KEYS.contains(&key) {
            return Err(Error::from_flag(Invalid::unknown(value, "key", key, &KEYS)));
        }
        let change = |index| Override::new("link:", &format!("topology.link.{index}.{key}"), text);
        overrides.extend(indices.iter().map(change));
    }
    let text = toml::to_string(&scenario).map_err(Error::failed)?;
    Source::parse(state.scenario().display().to_string(), text.as_bytes(), &case.registry)?
        .load_for(&overrides, true)
}
