//! A TOML file of ours, and errors that point into it.

mod blame;
pub(crate) mod grouped;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use xorfabric_proto::Invalid;

pub(crate) use self::blame::reword;
use crate::Error;

/// Returns the bytes of the file at `path`, or an error if the file is larger than `mebibytes` MiB.
pub(crate) fn read(path: &Path, mebibytes: u64) -> io::Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), mebibytes << 20);
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    match bytes.len() as u64 > limit {
        true => Err(io::Error::other(format!("it is larger than the limit of {mebibytes} MiB"))),
        false => Ok(bytes),
    }
}

pub(crate) struct Document {
    /// The name of the file in messages.
    pub(crate) name: String,
    pub(crate) text: String,
}

impl Document {
    /// Parses `bytes`, and returns the document and its TOML table. `repeated` names a table of which the file may have
    /// several, for the hint on a duplicate key.
    pub(crate) fn parse(
        name: String,
        bytes: &[u8],
        repeated: &str,
    ) -> Result<(Self, toml::Table), Error> {
        let text = std::str::from_utf8(bytes).map_err(|error| {
            let line =
                bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count() + 1;
            Error::bad_input(
                format!("{name}:{line}: this is not UTF-8, which TOML must be"),
                "save the file as UTF-8",
            )
        })?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text).to_owned();
        let table = text.parse().map_err(|error: toml::de::Error| {
            let remedy = match error.message().contains("duplicate") {
                true => format!(
                    "give each key once; each {repeated} is headed [[{repeated}]], in double brackets"
                ),
                false => "mend the TOML; an address or a value with a unit is a string, as in \
                          `rate = \"100Mbit\"`"
                    .into(),
            };
            let span = error.span().unwrap_or_default();
            Error::bad_input(error.message(), remedy).at(&name, &text, span)
        })?;
        Ok((Self { name, text }, table))
    }

    /// Returns the error for `invalid`, pointing at its flag or line. `changed` has the keys that flags
    /// have set, each with its flag.
    pub(crate) fn blame(&self, invalid: &Invalid, changed: &[(String, impl Display)]) -> Error {
        blame::locate(invalid, &self.name, &self.text, changed)
    }
}

/// Refuses a `table` of another `format`. Another format has other keys, and errors about those keys would mislead.
pub(crate) fn check_format(table: &toml::Table, format: i64) -> Result<(), Invalid> {
    let written = table.get("format").and_then(toml::Value::as_integer);
    let Some(other) = written.filter(|&written| written != format) else { return Ok(()) };
    let cause = format!("this version reads format {format}, not {other}");
    Err(Invalid::new("format", cause, "use the version of xorfabric that the file was written for"))
}

/// Deserializes a `table` of this `format`. `is_top` says whether a key belongs before any section.
pub(crate) fn interpret<T: DeserializeOwned>(
    table: toml::Table,
    format: i64,
    is_top: impl Fn(&str) -> bool,
) -> Result<T, Invalid> {
    check_format(&table, format)?;
    serde_path_to_error::deserialize(toml::Value::Table(table))
        .map_err(|error| blame::reword(&error.path().to_string(), error.inner().message(), is_top))
}
