//! The settings in a configuration of BookSim 2: statements such as `k = 8;`, and comments after `//`.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;

use crate::Error;
use crate::import::text::Text;

struct Setting<'a> {
    value: &'a str,
    span: Range<usize>,
}

/// The settings of a file. It remembers which of them have been asked for, so that it can name all others.
pub(crate) struct Config<'a> {
    pub(crate) text: &'a Text,
    settings: BTreeMap<String, Setting<'a>>,
    used: RefCell<BTreeSet<&'static str>>,
}

impl<'a> Config<'a> {
    /// Reads the statements of `text`. As in BookSim, a later value of a key replaces an earlier one.
    pub(crate) fn new(text: &'a Text) -> Result<Self, Error> {
        let mut settings = BTreeMap::new();
        for row in text.rows() {
            let line = text.part(row.span.clone());
            let code =
                line.split("//").next().and_then(|code| code.split('#').next()).unwrap_or(line);
            for statement in
                code.split(';').map(str::trim).filter(|statement| !statement.is_empty())
            {
                let is_word = |word: &str| {
                    !word.is_empty() && !word.contains(|c: char| c == '=' || c.is_whitespace())
                };
                let (key, value) = (statement.split_once('='))
                    .map(|(key, value)| (key.trim(), value.trim().trim_matches('"')))
                    .filter(|(key, value)| {
                        is_word(key) && !value.is_empty() && !value.contains('=')
                    })
                    .ok_or_else(|| {
                        row.refuse(
                            format!("`{statement}` is no setting"),
                            "write each as in `k = 8;`",
                        )
                    })?;
                settings.insert(key.to_lowercase(), Setting { value, span: row.span.clone() });
            }
        }
        Ok(Self { text, settings, used: RefCell::default() })
    }

    /// Returns the value of `key` as it is written, or BookSim's `default`.
    pub(crate) fn word(&self, key: &'static str, default: &'a str) -> &'a str {
        self.used.borrow_mut().insert(key);
        self.settings.get(key).map_or(default, |setting| setting.value)
    }

    /// Returns the number under `key`, which must be 0 or more.
    pub(crate) fn number(&self, key: &'static str, default: f64) -> Result<f64, Error> {
        match self.word(key, "") {
            "" => Ok(default),
            list if list.starts_with('{') => Err(self.refuse(
                key,
                format!("`{key}` is a list, and only one class of traffic is read"),
                "give one number",
            )),
            word => {
                word.parse().ok().filter(|number| (0.0..1e15).contains(number)).ok_or_else(|| {
                    self.refuse(
                        key,
                        format!("`{word}` cannot be its `{key}`"),
                        "give a plain number, 0 or more, with a point for decimals",
                    )
                })
            }
        }
    }

    /// Returns the whole number under `key`, which must be within `least` and a million.
    pub(crate) fn whole(&self, key: &'static str, default: u32, least: u32) -> Result<u32, Error> {
        const MOST: u32 = 1_000_000;
        match self.word(key, "") {
            "" => Ok(default),
            word => word.parse().ok().filter(|number| (least..=MOST).contains(number)).ok_or_else(
                || {
                    self.refuse(
                        key,
                        format!("`{word}` cannot be its `{key}`"),
                        format!("give one whole number from {least} to {MOST}"),
                    )
                },
            ),
        }
    }

    /// Returns an error that points at the line of `key`, or at the file if it has none.
    pub(crate) fn refuse(&self, key: &str, cause: impl Display, remedy: impl Display) -> Error {
        self.text.refuse_at(
            self.settings.get(key).map_or(0..0, |setting| setting.span.clone()),
            cause,
            remedy,
        )
    }

    /// Returns the setting of `key` with its file and line, for a warning.
    pub(crate) fn quote(&self, key: &str) -> String {
        match self.settings.get(key) {
            Some(Setting { value, span }) => {
                format!("{}: {key} = {value}", self.text.place_of(span.start))
            }
            None => format!("BookSim's default for {key}"),
        }
    }

    /// Returns the keys that nothing has asked for, in the order of the file.
    pub(crate) fn unused(&self) -> Vec<&str> {
        let used = self.used.borrow();
        let mut unused: Vec<_> =
            self.settings.iter().filter(|(key, _)| !used.contains(key.as_str())).collect();
        unused.sort_by_key(|(_, setting)| setting.span.start);
        unused.into_iter().map(|(key, _)| key.as_str()).collect()
    }
}
