//! Reads a scenario together with the keys of the registered mechanisms, which the `Scenario` type cannot know.

use xorfabric_proto::mechanism::{Description, Keys};
use xorfabric_proto::settings::MechanismKeys;
use xorfabric_proto::{Invalid, did_you_mean};

use super::settings::{FORMAT, Scenario};
use crate::document;
use crate::registry::Registry;

fn is_top(key: &str) -> bool {
    toml::Table::try_from(Scenario::default()).is_ok_and(|top| top.contains_key(key))
}

/// Checks the names and the types of a mechanism's `keys`, which are in the table at `path`.
fn check(mechanism: &Description, keys: &Keys, path: &str) -> Result<(), Invalid> {
    (mechanism.check)(keys).map_err(|invalid| {
        let invalid = invalid.under(path);
        document::reword(&invalid.key, &invalid.cause, is_top)
    })
}

/// Removes the tables of these `mechanisms` from a `section` of the scenario, and returns those that have keys.
fn take_section(
    table: &mut toml::Table,
    section: &str,
    mechanisms: &[Description],
) -> Result<MechanismKeys, Invalid> {
    let mut taken = MechanismKeys::new();
    let Some(toml::Value::Table(written)) = table.get_mut(section) else { return Ok(taken) };
    for mechanism in mechanisms {
        let path = format!("{section}.{}", mechanism.name);
        match written.remove(mechanism.name) {
            Some(toml::Value::Table(keys)) => {
                check(mechanism, &keys, &path)?;
                taken.extend((!keys.is_empty()).then(|| (mechanism.name.into(), keys)));
            }
            Some(_) => {
                return Err(Invalid::new(
                    &path,
                    "this is not allowed here",
                    format!("give a table, headed [{path}]"),
                ));
            }
            None => {}
        }
    }
    // No other key of these sections is a table, but for RCCC's.
    let names: Vec<_> = mechanisms.iter().map(|mechanism| mechanism.name).collect();
    let is_meant = |word: &str| {
        section == "transport" || word != "rccc" && !did_you_mean(word, &names).is_empty()
    };
    match written
        .iter()
        .find(|(word, value)| (value.is_table() || section == "transport") && is_meant(word))
    {
        Some((word, _)) => Err(unknown(&format!("{section}.{word}"), "key", word, &names)),
        None => Ok(taken),
    }
}

fn unknown(key: &str, what: &str, word: &str, names: &[&str]) -> Invalid {
    if names.is_empty() {
        let remedy = "leave it out, or use a program that has registered the mechanism";
        return Invalid::new(key, format!("this program has no mechanism `{word}`"), remedy);
    }
    Invalid::unknown(key, what, word, names)
}

/// Checks a traffic's `workload`, which is the table at `path`.
fn check_workload(workload: &Keys, path: &str, registry: &Registry) -> Result<(), Invalid> {
    let mut keys = workload.clone();
    let Some(toml::Value::String(kind)) = keys.remove("kind") else {
        return Err(Invalid::new(
            path,
            "`kind` is missing, or is no name",
            "write `workload = { kind = \"NAME\" }`",
        ));
    };
    match registry.workloads.descriptions().iter().find(|known| known.name == kind) {
        Some(known) => check(known, &keys, path),
        None => {
            Err(unknown(&format!("{path}.kind"), "workload", &kind, &registry.workloads.names()))
        }
    }
}

/// Reads the `table` of a scenario file.
pub(super) fn read(mut table: toml::Table, registry: &Registry) -> Result<Scenario, Invalid> {
    document::check_format(&table, FORMAT)?;
    let mut taken = Vec::new();
    for (section, mechanisms) in registry.sections() {
        taken.push((section, take_section(&mut table, section, &mechanisms)?));
    }
    table.retain(|key, value| key != "transport" || !value.is_table());
    let mut scenario: Scenario = document::interpret(table, FORMAT, is_top)?;
    for (section, keys) in taken {
        match section {
            "rate_control" => scenario.rate_control.keys = keys,
            "routing" => scenario.routing.keys = keys,
            "queue" => scenario.queue.keys = keys,
            _ => scenario.transport = keys,
        }
    }
    let transports = registry.transport_names();
    for (index, traffic) in scenario.traffic.iter().enumerate() {
        if let Some(name) = traffic.transport.as_deref().filter(|name| !transports.contains(name)) {
            return Err(Invalid::unknown(
                format!("traffic[{index}].transport"),
                "value",
                name,
                &transports,
            ));
        }
        if let Some(workload) = &traffic.workload {
            check_workload(workload, &format!("traffic[{index}].workload"), registry)?;
        }
    }
    Ok(scenario)
}
