//! The `config.txt` of the ns-3 RDMA simulators: a key and its values on each line.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use xorfabric_proto::{Rate, Time};

use crate::Error;
use crate::convert::draft;
use crate::import::{Row, Text};
/// The keys of the simulators' own output contain one of these words.
const OUTPUT_WORDS: [&str; 5] = ["OUTPUT", "_MON_", "MONITORING", "TRACE", "FLOW_INPUT_FILE"];

/// The settings of a file. It remembers which of them have been asked for, so that it can name all others.
pub(super) struct Config<'a> {
    rows: BTreeMap<String, Row<'a>>,
    used: RefCell<BTreeSet<&'static str>>,
    warnings: RefCell<Vec<String>>,
}

impl<'a> Config<'a> {
    pub(super) fn new(text: &'a Text) -> Result<Self, Error> {
        let mut rows = BTreeMap::new();
        let mut warnings = Vec::new();
        for mut row in text.rows() {
            // The simulators' own example explains each key in braces.
            row.fields
                .truncate(row.fields.iter().take_while(|field| !field.starts_with('{')).count());
            let Some(key) = row.fields.first().map(|key| key.to_uppercase()) else { continue };
            if let Some(earlier) = rows.insert(key.clone(), row) {
                warnings.push(format!("{}: a later {key} replaces this one", earlier.place()));
            }
        }
        if !rows.contains_key("TOPOLOGY_FILE") || !rows.contains_key("FLOW_FILE") {
            let remedy = "give a config.txt of HPCC or ConWeave; a scenario names a topology or a list of flows itself";
            return Err(text.lacks("TOPOLOGY_FILE and FLOW_FILE", remedy));
        }
        Ok(Self { rows, used: RefCell::default(), warnings: warnings.into() })
    }

    /// Returns whether the file has `key`, which does not count as using it.
    pub(super) fn has(&self, key: &str) -> bool {
        self.rows.contains_key(key)
    }

    pub(super) fn row(&self, key: &'static str) -> Option<&Row<'a>> {
        self.used.borrow_mut().insert(key);
        self.rows.get(key)
    }

    /// Counts these `keys` as used, since the simulator ignores them too in this experiment.
    pub(super) fn skip(&self, keys: &[&'static str]) {
        self.used.borrow_mut().extend(keys);
    }

    /// Returns the row of a `key` that has one value.
    fn single(&self, key: &'static str) -> Result<Option<&Row<'a>>, Error> {
        match self.row(key) {
            Some(row) if row.fields.len() != 2 => Err(row.refuse(
                format!("{key} takes one value"),
                "give each key a line, with a point for decimals",
            )),
            row => Ok(row),
        }
    }

    pub(super) fn number(&self, key: &'static str, default: f64) -> Result<f64, Error> {
        self.single(key)?.map_or(Ok(default), |row| row.number(1, "value"))
    }

    pub(super) fn whole(&self, key: &'static str, default: i64) -> Result<i64, Error> {
        self.single(key)?.map_or(Ok(default), |row| Ok(row.whole(1, "value")? as i64))
    }

    pub(super) fn flag(&self, key: &'static str, default: bool) -> Result<bool, Error> {
        Ok(self.whole(key, default.into())? != 0)
    }

    /// Returns the time under `key`, which counts in this `unit`.
    pub(super) fn time(&self, key: &'static str, default: f64, unit: Time) -> Result<Time, Error> {
        Ok(Time::nanos((self.number(key, default)? * unit.as_nanos() as f64).round() as u64))
    }

    pub(super) fn rate(&self, key: &'static str) -> Result<Option<Rate>, Error> {
        let parse = |row: &Row| {
            row.fields[1..]
                .join(" ")
                .parse()
                .map_err(|cause| row.refuse(cause, "give a rate such as `100Mb/s`"))
        };
        self.row(key).map(parse).transpose()
    }

    /// Returns a value for each link rate, from a count that is followed by so many pairs.
    pub(super) fn by_rate(&self, key: &'static str) -> Result<BTreeMap<Rate, f64>, Error> {
        let Some(row) = self.row(key) else { return Ok(BTreeMap::new()) };
        let count = row.whole(1, "count")?;
        if row.fields.len() as u64 != 2 + 2 * count {
            return Err(row.refuse(
                format!("it declares {count} pairs"),
                "give that many rates, each with its value",
            ));
        }
        let pair = |at| Ok((Rate::bps(row.whole(at, "rate")?), row.number(at + 1, "value")?));
        (2..row.fields.len()).step_by(2).map(pair).collect()
    }

    /// Returns the file that `key` names in the configuration at `config`.
    pub(super) fn file(&self, key: &'static str, config: &Path) -> Result<PathBuf, Error> {
        let row =
            self.row(key).ok_or_else(|| Error::bad_input(format!("{key} is missing"), "add it"))?;
        row.field(1, "path")?;
        // A path may have characters that separate or end other fields.
        let name = row.line().split_whitespace().nth(1).unwrap_or_default().trim_matches('"');
        draft::find(name, config).ok_or_else(|| {
            row.refuse(
                format!("there is no file {name}"),
                "run this in the folder in which the simulator runs",
            )
        })
    }

    /// Warns that the setting `key` is not carried over, and says what the scenario does `instead`.
    pub(super) fn lacks(&self, key: &'static str, instead: impl Display) {
        let setting = match self.row(key) {
            Some(row) => format!("{}: {}", row.place(), row.fields.join(" ")),
            None => format!("the simulator's default for {key}"),
        };
        self.warn(format!("{setting} is not carried over: {instead}"));
    }

    /// Does what [`Self::lacks`] does, unless the flag `key` has the value that is `carried`.
    pub(super) fn carries_only(
        &self,
        key: &'static str,
        [default, carried]: [bool; 2],
        instead: &str,
    ) -> Result<(), Error> {
        if self.flag(key, default)? != carried {
            self.lacks(key, instead);
        }
        Ok(())
    }

    pub(super) fn warn(&self, warning: String) {
        self.warnings.borrow_mut().push(warning);
    }

    /// Returns all warnings, with one for each setting that nothing has asked for.
    pub(super) fn into_warnings(self) -> Vec<String> {
        let used = self.used.into_inner();
        let unused = self.rows.iter().filter(|(key, _)| !used.contains(&key[..]));
        let (output, others): (Vec<_>, Vec<_>) =
            unused.partition(|(key, _)| OUTPUT_WORDS.iter().any(|word| key.contains(word)));
        let mut warnings = self.warnings.into_inner();
        warnings.extend(
            others.iter().map(|(key, row)| format!("{}: {key} is not carried over", row.place())),
        );
        if !output.is_empty() {
            let keys: Vec<_> = output.iter().map(|(key, _)| &key[..]).collect();
            warnings
                .push(format!("`run --out` writes the results, in place of {}", keys.join(", ")));
        }
        warnings
    }
}
