//! Refuses a size or rate that TOML has read as a float, though its point may have separated thousands.
//!
//! TOML reads `200.000` as 200.0, and forgets the spelling. That is right for a `load`, but not for a `size`. To find out
//! which kind of key has such a number, the file is read again with NaN in its place, which no quantity accepts.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use xorfabric_proto::{Invalid, may_group_thousands};

/// Adds the spans of the floats under `value` that are written like `200.000` in `text`.
fn find(value: &Spanned<DeValue>, text: &str, spans: &mut Vec<Range<usize>>) {
    match value.get_ref() {
        DeValue::Table(table) => table.values().for_each(|inner| find(inner, text, spans)),
        DeValue::Array(items) => items.iter().for_each(|inner| find(inner, text, spans)),
        DeValue::Float(_) if text.get(value.span()).is_some_and(may_group_thousands) => {
            spans.push(value.span());
        }
        _ => {}
    }
}

/// Returns `text` with NaN in place of each float among its `values` that is written like `200.000`.
fn masked<'a>(text: &str, values: impl IntoIterator<Item = &'a Spanned<DeValue<'a>>>) -> String {
    let mut spans = Vec::new();
    values.into_iter().for_each(|value| find(value, text, &mut spans));
    spans.sort_by_key(|span| span.start);
    let mut masked = String::new();
    let mut copied = 0;
    for span in spans {
        masked += &text[copied..span.start];
        masked += "nan";
        copied = span.end;
    }
    masked + &text[copied..]
}

/// Returns the text of one TOML value with NaN in place of each float that is written like `200.000`.
pub(crate) fn masked_value(text: &str) -> String {
    masked(text, &DeValue::parse(text).ok())
}

/// Checks the `text` of a file that `read` has accepted. `amend` applies the [masked](masked_value)
/// values of the command line, and returns whether masking has changed any of them.
pub(crate) fn check<T>(
    text: &str,
    read: impl FnOnce(toml::Table) -> Result<T, Invalid>,
    amend: impl FnOnce(&mut toml::Table) -> bool,
) -> Result<(), Invalid> {
    let Ok(root) = DeTable::parse(text) else { return Ok(()) };
    let masked_text = masked(text, root.get_ref().values());
    let Ok(mut table) = masked_text.parse() else { return Ok(()) };
    if !amend(&mut table) && masked_text == text {
        return Ok(());
    }
    read(table).map(drop).map_err(|invalid| {
        Invalid::new(
            invalid.key,
            "the point in this number could mark decimals or separate thousands",
            "write it without a point: `200` or `200000`, but not `200.000`",
        )
    })
}
