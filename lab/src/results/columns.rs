//! The columns in which a sweep's CSV files carry the varied values.

use serde_json::Value;

use crate::files::inert;

/// Returns the name of the column for a varied `key` in a file that has these `other` columns.
pub(crate) fn varied_name(key: &str, other: &[impl AsRef<str>]) -> String {
    match other.iter().any(|name| name.as_ref() == key) {
        true => format!("varied.{key}"),
        false => inert(key),
    }
}

/// Returns the cell for a varied `value`. A list or a table is written as JSON.
pub(crate) fn varied_cell(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), inert)
}
