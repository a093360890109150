//! Says how a scenario differs from the one that a saved run had.

use serde_json::Value;

/// The most changes that are named. A change of one key also changes the defaults that follow from it.
const MOST_NAMED: usize = 4;
/// The most characters of a value that are shown.
const LONGEST_VALUE: usize = 60;

/// Returns what has changed from the `saved` record of a scenario to the `current` one, if anything has that bears on a
/// run. Comments and layout do not.
pub(super) fn between(saved: &Value, current: &Value) -> Option<String> {
    let mut changes = Vec::new();
    collect("", saved, current, &mut changes);
    // The first input is the scenario's own file, whose content the settings have shown.
    let [before, after] = [saved, current]
        .map(|record| record["inputs"].as_array().and_then(|all| all.get(1..)).unwrap_or_default());
    for (before, after) in
        before.iter().zip(after).filter(|(before, after)| before["name"] == after["name"])
    {
        let hash = if before["content_sha256"].is_null() { "sha256" } else { "content_sha256" };
        if before[hash] != after[hash] {
            changes.insert(0, format!("the file {} has changed", after["name"]));
        }
    }
    if changes.len() > MOST_NAMED {
        let more = changes.split_off(MOST_NAMED).len();
        changes.push(format!("and {more} more"));
    }
    (!changes.is_empty()).then(|| changes.join("; "))
}

/// Adds a sentence to `changes` for each value at or under `key` that differs.
fn collect(key: &str, before: &Value, after: &Value, changes: &mut Vec<String>) {
    let within =
        |step: &str| if key.is_empty() { step.to_owned() } else { format!("{key}.{step}") };
    match (before, after) {
        _ if before == after || key == "inputs" => {}
        (Value::Object(old), Value::Object(new)) => {
            for step in new.keys().chain(old.keys().filter(|step| !new.contains_key(*step))) {
                collect(&within(step), &before[step], &after[step], changes);
            }
        }
        (Value::Array(old), Value::Array(new))
            if old.len() == new.len() && old.iter().all(Value::is_object) =>
        {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                let step = old["name"].as_str().map_or(index.to_string(), String::from);
                collect(&within(&step), old, new, changes);
            }
        }
        _ => changes.push(format!("`{key}` was {}, and is now {}", shown(before), shown(after))),
    }
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => "not set".into(),
        Value::Array(all) if all.iter().any(Value::is_object) => format!("a list of {}", all.len()),
        _ => {
            let text = value.to_string();
            let end = text.floor_char_boundary(LONGEST_VALUE);
            format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })
        }
    }
}
