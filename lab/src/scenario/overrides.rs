//! `--set` and `--vary`: changes to a scenario from the command line.

use std::fmt;

use toml::{Table, Value};
use xorfabric_proto::did_you_mean;

use super::ranges;
use crate::Error;

const MAX_RUNS: usize = 10_000;

/// The keys of a traffic that exclude each other. Setting a key on the left removes those on its right from the file.
const ALTERNATIVES: &[(&str, &[&str])] = &[
    ("rate", &["load"]),
    ("load", &["rate"]),
    ("pattern", &["from", "to"]),
    ("from", &["pattern"]),
    ("to", &["pattern"]),
    ("flows.size", &["cdf", "file"]),
    ("flows.cdf", &["size", "file"]),
    ("flows.file", &["size", "cdf"]),
];

/// One value for one dotted key.
#[derive(Clone, Debug)]
pub struct Override {
    flag: &'static str,
    pub(crate) key: String,
    /// The value as it was typed.
    pub(crate) text: String,
    pub(crate) value: Value,
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}={}", self.flag, self.key, self.text)
    }
}

impl Override {
    /// Returns the override of `key` by `text`. The text is read as TOML, or else as a bare word or a list of them.
    pub(crate) fn new(flag: &'static str, key: &str, text: &str) -> Self {
        fn read(text: &str) -> Value {
            let inner = text
                .strip_prefix('[')
                .and_then(|rest| rest.strip_suffix(']'))
                .filter(|i| !i.contains('['));
            let bare = || {
                inner.map_or(text.into(), |inner| {
                    split_list(inner).map(read).collect::<Vec<_>>().into()
                })
            };
            text.parse().unwrap_or_else(|_| bare())
        }
        Self { flag, key: key.trim().into(), text: text.trim().into(), value: read(text.trim()) }
    }

    /// Returns the override that makes a fabric multi-process, as every testbed is.
    pub(crate) fn per_router() -> Self {
        Self::new("on a testbed,", "engine.processes", "per-router")
    }

    /// Reads the arguments of `--set`.
    pub fn from_sets(arguments: &[String]) -> Result<Vec<Self>, Error> {
        let read = |argument: &String| {
            split("--set", argument).map(|(key, text)| Self::new("--set", key, text))
        };
        arguments.iter().map(read).collect()
    }

    /// Returns every combination of one of `first` with a value of each `--vary`. The last varies fastest.
    pub(crate) fn combinations(
        first: Vec<Vec<Self>>,
        varies: &[String],
    ) -> Result<Vec<Vec<Self>>, Error> {
        varies.iter().try_fold(first, |so_far, argument| {
            let (key, texts) = split("--vary", argument)?;

            let refuse = |cause, remedy| {
                Err(Error::bad_input(format!("--vary {argument}: {cause}"), remedy))
            };
            let mut values = Vec::new();
            for text in split_list(texts) {
                match ranges::expand(text, MAX_RUNS.saturating_sub(values.len())) {
                    Ok(own) => values.extend(own.iter().map(|text| Self::new("--vary", key, text))),
                    Err(cause) => {
                        return refuse(
                            cause.into(),
                            "write it as in `1..8`, `0.1..0.9:0.1` or `10G..100G:10G`",
                        );
                    }
                }
            }
            if values.iter().any(|value| value.text.is_empty()) {
                return refuse("a value is empty".into(), "write `--vary KEY=V1,V2`");
            } else if so_far.iter().flatten().any(|earlier| earlier.key == key.trim()) {
                return refuse(
                    format!("{key} is varied already"),
                    "vary each key once; `demo` varies the mechanism itself",
                );
            } else if so_far.len() * values.len() > MAX_RUNS {
                return refuse(
                    format!("this makes more than the limit of {MAX_RUNS} runs"),
                    "split the sweep",
                );
            }
            let extend = |run: &Vec<Self>| {
                values
                    .iter()
                    .map(|v| [&run[..], std::slice::from_ref(v)].concat())
                    .collect::<Vec<_>>()
            };
            Ok(so_far.iter().flat_map(extend).collect())
        })
    }

    /// Applies `all` overrides to `table`, and returns each with its key as errors spell it.
    pub(super) fn apply_all<'a>(
        all: &'a [Self],
        table: &mut Table,
    ) -> Result<Vec<(String, &'a Self)>, Error> {
        let mut root = Value::Table(std::mem::take(table));
        let changed = all.iter().map(|change| Ok((change.apply(&mut root)?, change))).collect();
        if let Value::Table(root) = root {
            *table = root;
        }
        changed
    }

    fn apply(&self, root: &mut Value) -> Result<String, Error> {
        let refuse =
            |cause: String, remedy: String| Error::bad_input(format!("{self}: {cause}"), remedy);
        let (mut place, mut rest, mut path) = (root, self.key.as_str(), String::new());
        while !rest.is_empty() {
            let (step, after) = rest.split_once('.').unwrap_or((rest, ""));
            (place, rest) = match place {
                Value::Table(table) => {
                    if path.starts_with("traffic[") && after.is_empty() {
                        let own = format!("{path}.{step}");
                        let cleared = ALTERNATIVES
                            .iter()
                            .filter(|(key, _)| {
                                own.split_once("].").is_some_and(|own| own.1 == *key)
                            })
                            .flat_map(|pair| pair.1);
                        // An incast draws its hosts from `from` and `to`.
                        let pattern = if step == "pattern" {
                            Some(&self.value)
                        } else {
                            table.get("pattern")
                        };
                        let is_incast = pattern.and_then(Value::as_str) == Some("incast");
                        let is_kept =
                            |key: &str| is_incast && matches!(key, "pattern" | "from" | "to");
                        cleared
                            .filter(|other| !is_kept(other))
                            .for_each(|other| _ = table.remove(*other));
                    }
                    path = if path.is_empty() { step.into() } else { format!("{path}.{step}") };
                    let is_list =
                        matches!(&path[..], "traffic" | "topology.link" | "fault" | "ecn.by_rate");
                    let empty =
                        if is_list { Value::Array(Vec::new()) } else { Table::new().into() };
                    (table.entry(step).or_insert(empty), after)
                }
                Value::Array(items) => {
                    let (index, after) = find_item(items, rest).ok_or_else(|| {
                        refuse(format!("{path} has no `{step}`"), describe_items(items, step))
                    })?;
                    path = format!("{path}[{index}]");
                    (&mut items[index], after)
                }
                _ => {
                    return Err(refuse(
                        format!("{path} has no keys within it"),
                        format!("set `{path}` itself"),
                    ));
                }
            };
        }
        *place = self.value.clone();
        Ok(path)
    }
}

fn split<'a>(flag: &str, argument: &'a str) -> Result<(&'a str, &'a str), Error> {
    let parts = argument
        .split_once('=')
        .filter(|(key, _)| key.split('.').all(|step| !step.trim().is_empty()));
    parts.ok_or_else(|| {
        let remedy = format!("write a dotted key and a value, as in `{flag} coding.drain=xor`");
        Error::bad_input(format!("{flag} {argument}: this is not KEY=VALUE"), remedy)
    })
}

/// Splits at the commas that are outside brackets, braces and quotes.
fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut quote, mut is_escaped) = (0usize, None, false);
    let is_separator = move |c| {
        match (quote, c) {
            _ if is_escaped => is_escaped = false,
            (Some('"'), '\\') => is_escaped = true,
            (None, '"' | '\'') => quote = Some(c),
            (None, '[' | '{') => depth += 1,
            (None, ']' | '}') => depth = depth.saturating_sub(1),
            _ => quote = quote.filter(|&open| open != c),
        }
        c == ',' && depth == 0 && quote.is_none()
    };
    text.split(is_separator).map(str::trim)
}

fn name_of(item: &Value) -> Option<&str> {
    item.get("name")?.as_str()
}

/// Returns the index of the item whose name or number starts `key`, and the rest of the key. A name may have dots.
fn find_item<'a>(items: &[Value], key: &'a str) -> Option<(usize, &'a str)> {
    let after = |start: &str| {
        key.strip_prefix(start)
            .and_then(|r| if r.is_empty() { Some(r) } else { r.strip_prefix('.') })
    };
    let by_name =
        items.iter().enumerate().filter_map(|(index, item)| Some((index, after(name_of(item)?)?)));
    let by_number = || (0..items.len()).find_map(|index| Some((index, after(&index.to_string())?)));
    by_name.min_by_key(|(_, rest)| rest.len()).or_else(by_number)
}

fn describe_items(items: &[Value], wanted: &str) -> String {
    let names: Vec<_> = items.iter().filter_map(name_of).collect();
    match (items.len(), names.len()) {
        (0, _) => "the scenario lists none; set the whole list, as in `[{key=value, …}]`".into(),
        (count, 0) => format!("give a number from 0 to {}", count - 1),
        _ => format!("{}the names are {}", did_you_mean(wanted, &names), names.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(file: &str, sets: &[&str]) -> Result<Table, Error> {
        let sets: Vec<_> = sets.iter().map(ToString::to_string).collect();
        let mut table = file.parse().unwrap();
        Override::apply_all(&Override::from_sets(&sets)?, &mut table)?;
        Ok(table)
    }

    #[test]
    fn values_are_toml_or_bare_words() {
        let found = changed("", &["a.b=[8, 8]", "a.c=5Mbit", "d='x=y'", "e=[h1, h2]", "f=0.5"]);
        let expected = "a = { b = [8, 8], c = '5Mbit' }\nd = 'x=y'\ne = ['h1', 'h2']\nf = 0.5";
        assert_eq!(found.unwrap(), expected.parse().unwrap());
    }

    #[test]
    fn traffic_is_found_by_name_and_a_load_replaces_its_rate() {
        let file = "traffic = [{ name = 'v1', rate = '1M' }, { name = 'v1.5', rate = '1M' }]";
        let expected = "traffic = [{ name = 'v1', rate = '2M' }, { name = 'v1.5', load = 0.5 }]";
        let found = changed(file, &["traffic.v1.5.load=0.5", "traffic.v1.rate=2M"]);
        assert_eq!(found.unwrap(), expected.parse().unwrap());
        for bad in ["traffic.v2.rate=1M", "traffic.v1.rate.x=1", "seed", "=1", "a..b=1"] {
            assert_eq!(changed(file, &[bad]).unwrap_err().exit_code(), 2, "{bad}");
        }
    }

    #[test]
    fn varied_values_multiply_with_the_last_fastest() {
        let varies = ["dims=[4,4],[8,8]".into(), "name=a,'b,c'".into()];
        let runs = Override::combinations(vec![Vec::new()], &varies).unwrap();
        let texts: Vec<_> =
            runs.iter().map(|run| format!("{} {}", run[0].text, run[1].text)).collect();
        assert_eq!(texts, ["[4,4] a", "[4,4] 'b,c'", "[8,8] a", "[8,8] 'b,c'"]);
    }
}
