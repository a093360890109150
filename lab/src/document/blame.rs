//! Traces a bad setting to the line or flag that set it.

use std::fmt::Display;
use std::ops::Range;

use toml::de::{DeTable, DeValue};
use xorfabric_proto::Invalid;

use crate::Error;

/// Puts one of serde's messages in a user's words.
pub(crate) fn reword(key: &str, message: &str, is_top: impl Fn(&str) -> bool) -> Invalid {
    let (cause, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
    let quoted = |prefix| cause.strip_prefix(prefix).and_then(|rest: &str| rest.strip_suffix('`'));
    let known: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
    if let Some(word) = quoted("unknown field `") {
        let mut unknown = Invalid::unknown(key, "key", word, &known);
        if key != word && is_top(word) {
            unknown.remedy =
                format!("`{word}` belongs at the top of the file, before any [section]");
        }
        return unknown;
    } else if let Some(word) = quoted("unknown variant `") {
        return Invalid::unknown(key, "value", word, &known);
    } else if let Some(word) = quoted("missing field `") {
        return Invalid::new(key, format!("`{word}` is missing"), format!("add `{word} = …`"));
    }
    let expected = match expected {
        "u8" => "a small whole number, 0 or more",
        "u16" => "a whole number up to 65535",
        "u32" | "u64" | "i64" | "usize" => "a whole number, 0 or more",
        "f64" => "a plain number such as 0.01",
        "a boolean" => "`true` or `false`, without quotes",
        "a sequence" => {
            "a list in [brackets], such as [5, 5] or [\"r0\", \"r1\"]; or head each table [[like.this]]"
        }
        "" | "string only" | "string or table" => "one of the documented words, in quotes",
        other => other,
    };
    let found = cause.strip_prefix("invalid type: ").or(cause.strip_prefix("invalid value: "));
    let cause = found.map_or(cause.into(), |found| match found {
        "map" => "a table is not allowed here".into(),
        "sequence" => "a list is not allowed here".into(),
        "unit variant" => "this is not allowed here".into(),
        _ => format!("the {found} is not allowed here"),
    });
    Invalid::new(key, cause, format!("give {expected}"))
}

/// Returns the error for `invalid`, pointing at its flag or line. `changed` has the keys that flags have set, as
/// [`Invalid`] spells them.
pub(super) fn locate(
    invalid: &Invalid,
    file: &str,
    text: &str,
    changed: &[(String, impl Display)],
) -> Error {
    let Invalid { key, cause, remedy, .. } = invalid;
    let is_within = |inner: &str, outer| {
        inner.strip_prefix(outer).is_some_and(|r| r.is_empty() || r.starts_with(['.', '[']))
    };
    let (span, is_exact) = find(text, key);
    let flag = changed
        .iter()
        .rev()
        .find(|(set, _)| is_within(key, set) || is_within(set, key) && !is_exact);
    match (flag, span) {
        (Some((_, flag)), _) => Error::bad_input(format!("{flag}: {key}: {cause}"), remedy),
        (None, Some(span)) => {
            Error::bad_input(format!("{key}: {cause}"), remedy).at(file, text, span)
        }
        (None, None) => Error::bad_input(format!("{file}: {key}: {cause}"), remedy),
    }
}

/// Returns the span of `key` in the file, or else of the nearest table around it, and whether the span
/// is the key's own.
fn find(text: &str, key: &str) -> (Option<Range<usize>>, bool) {
    let Ok(root) = DeTable::parse(text) else { return (None, false) };
    let root = DeValue::Table(root.into_inner());
    let (mut value, mut span) = (&root, None);
    for step in key.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
        let found = match value {
            DeValue::Table(table) => {
                table.iter().find(|(name, _)| name.get_ref() == step).map(|(name, value)| {
                    let is_section = value.span().start < name.span().start;
                    (
                        value,
                        if is_section { name.span() } else { name.span().start..value.span().end },
                    )
                })
            }
            DeValue::Array(items) => {
                step.parse().ok().and_then(|i: usize| items.get(i)).map(|item| (item, item.span()))
            }
            _ => None,
        };
        let Some((inner, place)) = found else { return (span, false) };
        (value, span) = (inner.get_ref(), Some(place));
    }
    (span, true)
}
