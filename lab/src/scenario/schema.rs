//! The JSON Schema of scenario files. It describes their shape; only `check` knows whether the values fit each other.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::{Value, json};
use xorfabric_control::RCCC_ALGORITHMS;
use xorfabric_proto::mechanism::Description;
use xorfabric_proto::planning::NodeMechanisms;

use super::settings::Scenario;
use crate::registry::Registry;

/// Returns the settings for draft 7, which editors of TOML read.
fn settings() -> SchemaSettings {
    SchemaSettings::draft07().with_transform(without_nulls())
}

/// Removes the defaults that TOML cannot write.
fn without_nulls() -> impl Transform + Clone + Send + 'static {
    RecursiveTransform(|schema: &mut Schema| {
        if let Some(all) = schema.as_object_mut() {
            all.retain(|key, value| key != "default" || !(value.is_null() || value.is_object()));
        }
    })
}

/// Returns the schema of the keys of one `mechanism`.
fn keys_of(mechanism: &Description) -> Value {
    let mut schema = (mechanism.schema)(
        &mut settings().with(|all| all.inline_subschemas = true).into_generator(),
    );
    without_nulls().transform(&mut schema);
    schema.to_value()
}

/// Returns the schema of scenarios, with the keys of all mechanisms in `registry`.
pub fn scenario_schema(registry: &Registry) -> Value {
    let mut schema = settings().into_generator().into_root_schema_for::<Scenario>().to_value();
    schema["required"] = json!(["topology"]);
    schema["properties"]["transport"] = json!({ "$ref": "#/definitions/Transports" });

    let types = &mut schema["definitions"];
    types["Transports"] = json!({ "description": "The keys of registered transports.", "type": "object", "additionalProperties": false });
    types["Topology"]["required"] = json!(["kind"]);
    types["Topology"]["properties"]["kind"] = json!({ "description": "The name of the shape.", "enum": xorfabric_control::topology_kinds() });
    let [congestion_controls, policies] = registry.nodes.names();
    types["Routing"]["properties"]["algorithm"]["enum"] = json!(registry.routings.names());
    types["RateControl"]["properties"]["algorithm"]["enum"] = json!(
        [vec!["none"], congestion_controls, RCCC_ALGORITHMS.map(|(name, _)| name).into()].concat()
    );
    types["Traffic"]["properties"]["transport"]["enum"] = json!(registry.transport_names());
    if !policies.is_empty() {
        types["Queue"]["properties"]["policy"]["enum"] = json!(policies);
    }
    for (section, mechanisms) in registry.sections() {
        let name = match section {
            "rate_control" => "RateControl",
            "routing" => "Routing",
            "queue" => "Queue",
            _ => "Transports",
        };
        for mechanism in mechanisms {
            let keys = keys_of(&mechanism);
            if keys.get("properties").is_some() {
                types[name]["properties"][mechanism.name] = keys;
            }
        }
    }
    let with_kind = |workload: &Description| {
        let mut keys = keys_of(workload);
        keys["properties"]["kind"] = json!({ "const": workload.name });
        keys
    };
    let workloads: Vec<_> = registry.workloads.descriptions().iter().map(with_kind).collect();
    let workload = &mut types["Traffic"]["properties"]["workload"];
    workload["required"] = json!(["kind"]);
    if !workloads.is_empty() {
        workload["anyOf"] = workloads.into();
    }
    schema
}
