//! GOAL, the language in which LogGOPSim, Schedgen and ATLAHS describe what each rank of a program does.

use crate::units::counted;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use xorfabric_proto::Time;

use super::{LARGEST_FLOW, Scale, Text};
use crate::Error;

/// The first bytes of GOAL's binary form.
const BINARY_MAGIC: &str = "\x7f\x10\0\0\0\0\0\0";
const FORMS: &str = "a line is `l1: send 8b to 1 tag 0`, `l2: recv 8b from 1 tag 0`, `l3: calc 1000` or `l3 requires l2`";
/// The tag of a send that is written as -1. Only a receive of any tag takes it.
const NO_TAG: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Send {
        to: u32,
        tag: u64,
        bytes: u64,
        nic: Option<u8>,
    },
    /// A receive, for which `None` stands for any source or tag.
    Receive {
        from: Option<u32>,
        tag: Option<u64>,
    },
    Calc(Time),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    pub(crate) rank: u32,
    pub(crate) cpu: u32,
    pub(crate) action: Action,
    /// Where the operation is in the file.
    pub(crate) span: Range<usize>,
}

/// A dependency: the operation `to` waits for the end of the operation `from`, or for its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Edge {
    from: u32,
    pub(crate) to: u32,
    pub(crate) is_on_start: bool,
}

#[derive(Debug)]
pub(crate) struct Goal {
    pub(crate) text: Arc<Text>,
    pub(crate) ranks: u32,
    pub(crate) operations: Vec<Operation>,
    /// The dependencies, sorted.
    pub(crate) edges: Vec<Edge>,
}

#[derive(Clone, Copy)]
struct Word<'a> {
    text: &'a str,
    at: usize,
}

/// Cuts a file into statements: the words of a line, of which a brace is one by itself. Comments are left out.
struct Statements<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Iterator for Statements<'a> {
    type Item = Vec<Word<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut words = Vec::new();
        while let rest = &self.text[self.at..]
            && let Some(first) = rest.chars().next()
        {
            let is_brace = matches!(first, '{' | '}');
            if (first == '\n' || is_brace) && !words.is_empty() {
                break;
            }
            let until = |end: Option<usize>| end.unwrap_or(rest.len());
            self.at += if first.is_whitespace() {
                first.len_utf8()
            } else if rest.starts_with("//") || first == '#' {
                until(rest.find('\n'))
            } else if let Some(length) = rest.strip_prefix("/*").and_then(|own| own.find("*/")) {
                length + 4
            } else {
                let is_gap = |c: char| c.is_whitespace() || "{}:/#".contains(c);
                // A comment that is never closed is one word, which no statement has.
                let length = if rest.starts_with("/*") {
                    rest.len()
                } else {
                    until(rest.find(is_gap)).max(1)
                };
                words.push(Word { text: &rest[..length], at: self.at });
                length
            };
            if is_brace {
                break;
            }
        }
        (!words.is_empty()).then_some(words)
    }
}

struct Parser<'a> {
    goal: Goal,
    scale: Scale,
    /// The rank whose block is open, and its labels and dependencies so far.
    rank: Option<u32>,
    labels: FxHashMap<&'a str, u32>,
    dependencies: Vec<([Word<'a>; 2], bool)>,
    has_block: Vec<bool>,
}

fn span(words: &[Word]) -> Range<usize> {
    let end = words.last().map_or(0, |last| last.at + last.text.lines().next().map_or(0, str::len));
    words.first().map_or(0, |first| first.at)..end
}

fn says(word: &Word, keyword: &str) -> bool {
    word.text.eq_ignore_ascii_case(keyword)
}

impl<'a> Parser<'a> {
    fn refuse(&self, words: &[Word], cause: impl ToString, remedy: impl ToString) -> Error {
        self.goal.text.refuse_at(span(words), cause.to_string(), remedy.to_string())
    }

    /// Returns `word` as a number of at most `most`. Errors call it `what`.
    fn number(&self, word: Word, what: &str, most: u64) -> Result<u64, Error> {
        word.text.parse().ok().filter(|&number| number <= most).ok_or_else(|| {
            let cause =
                format!("`{}` cannot be its {what}", word.text.lines().next().unwrap_or(""));
            self.refuse(&[word], cause, format!("give a whole number from 0 to {most}"))
        })
    }

    fn rank(&self, word: Word) -> Result<u32, Error> {
        self.number(word, "rank", u64::from(self.goal.ranks) - 1).map(|rank| rank as u32)
    }

    fn operation(&self, words: &[Word<'a>]) -> Result<Action, Error> {
        let unknown = || self.refuse(words, "this is no operation", FORMS);
        let (size, peer) = match words {
            [verb, nanos] if says(verb, "calc") => {
                let nanos = self.number(*nanos, "time", Time::LONGEST.as_nanos())?;
                return Ok(Action::Calc(self.scale.time(nanos as f64)));
            }
            [_, size, unit, _, peer] if says(unit, "b") => (*size, *peer),
            [_, size, _, peer] => {
                let text = size.text.strip_suffix(['b', 'B']).ok_or_else(unknown)?;
                (Word { text, ..*size }, *peer)
            }
            _ => return Err(unknown()),
        };
        let bytes = self.number(size, "size in bytes", LARGEST_FLOW)?.max(1);
        let (verb, way) = (&words[0], &words[words.len() - 2]);
        if says(verb, "send") && says(way, "to") {
            Ok(Action::Send { to: self.rank(peer)?, tag: 0, bytes, nic: None })
        } else if says(verb, "recv") && says(way, "from") {
            let from = (peer.text != "-1").then(|| self.rank(peer)).transpose()?;
            Ok(Action::Receive { from, tag: Some(0) })
        } else {
            Err(unknown())
        }
    }

    /// Reads the operation in `words`, without its label, and then its options.
    fn add(&mut self, rank: u32, whole: &[Word<'a>], words: &[Word<'a>]) -> Result<(), Error> {
        let is_option = |word: &Word| ["tag", "cpu", "nic"].iter().any(|name| says(word, name));
        let (words, options) =
            words.split_at(words.iter().position(is_option).unwrap_or(words.len()));
        if words.is_empty() {
            return Err(self.refuse(whole, "this is no operation", FORMS));
        }
        let (mut action, mut cpu) = (self.operation(words)?, 0);
        for (index, option) in options.chunks(2).enumerate() {
            let is_repeated = options[..2 * index].iter().any(|other| says(other, option[0].text));
            let (&[name, value], false) = (option, is_repeated) else {
                return Err(self.refuse(option, "each option comes once, with a value", FORMS));
            };
            let tag =
                || (value.text != "-1").then(|| self.number(value, "tag", NO_TAG - 1)).transpose();
            let nic = || self.number(value, "nic", u8::MAX.into());
            match (&name.text.to_lowercase()[..], &mut action) {
                ("cpu", _) => cpu = self.number(value, "cpu", u32::MAX.into())? as u32,
                ("tag", Action::Send { tag: own, .. }) => *own = tag()?.unwrap_or(NO_TAG),
                ("tag", Action::Receive { tag: own, .. }) => *own = tag()?,
                ("nic", Action::Send { nic: own, .. }) => *own = Some(nic()? as u8),
                ("nic", Action::Receive { .. }) => _ = nic()?,
                _ => {
                    let remedy =
                        "a `calc` may have a `cpu`, and a message also a `tag` and a `nic`";
                    return Err(self.refuse(
                        option,
                        format!("it cannot have `{}`", name.text),
                        remedy,
                    ));
                }
            }
        }
        self.goal.operations.push(Operation { rank, cpu, action, span: span(whole) });
        Ok(())
    }

    fn statement(&mut self, rank: u32, words: &[Word<'a>]) -> Result<(), Error> {
        match words {
            [brace] if brace.text == "}" => self.close(),
            [later, how, earlier] if says(how, "requires") || says(how, "irequires") => {
                self.dependencies.push(([*earlier, *later], says(how, "irequires")));
                Ok(())
            }
            [label, colon, rest @ ..] if colon.text == ":" => {
                if self.labels.insert(label.text, self.goal.operations.len() as u32).is_some() {
                    let cause = format!("rank {rank} has the label `{}` twice", label.text);
                    return Err(self.refuse(words, cause, "rename one"));
                }
                self.add(rank, words, rest)
            }
            _ => self.add(rank, words, words),
        }
    }

    /// Ends the block of a rank.
    fn close(&mut self) -> Result<(), Error> {
        for (ends, is_on_start) in std::mem::take(&mut self.dependencies) {
            let [from, to] = ends.map(|word| {
                self.labels.get(word.text).copied().ok_or_else(|| {
                    let cause = format!("this rank has no label `{}`", word.text);
                    self.refuse(&[word], cause, "a dependency joins two operations of one rank")
                })
            });
            self.goal.edges.push(Edge { from: from?, to: to?, is_on_start });
        }
        self.labels.clear();
        self.rank = None;
        Ok(())
    }

    /// Opens the block of a rank, which starts with `words` and a `brace`.
    fn open(&mut self, words: &[Word<'a>], brace: Option<Vec<Word>>) -> Result<(), Error> {
        let rank = match (words, brace.as_deref()) {
            ([word, number], Some([Word { text: "{", .. }])) if says(word, "rank") => {
                self.rank(*number)?
            }
            _ => return Err(self.refuse(words, "this starts no rank", "write `rank 0 {`")),
        };
        if std::mem::replace(&mut self.has_block[rank as usize], true) {
            return Err(self.refuse(words, format!("rank {rank} comes twice"), "merge the two"));
        }
        self.rank = Some(rank);
        Ok(())
    }
}

impl Goal {
    /// Returns whether `text` is meant as a GOAL schedule.
    pub(crate) fn is_form_of(text: &Text) -> bool {
        let first = Statements { text: text.all(), at: 0 }.next().unwrap_or_default();
        text.all().starts_with(BINARY_MAGIC)
            || first.first().is_some_and(|word| says(word, "num_ranks") || says(word, "rank"))
    }

    /// Reads a schedule of up to `most_ranks` ranks.
    pub(crate) fn read(text: &Arc<Text>, most_ranks: usize, scale: Scale) -> Result<Self, Error> {
        if text.all().starts_with(BINARY_MAGIC) {
            return Err(Error::bad_input(
                format!("{} is in GOAL's binary form", text.name),
                "give the text from which `txt2bin` has made it",
            ));
        }
        let mut statements = Statements { text: text.all(), at: 0 };
        let mut parser = Parser {
            goal: Self { text: text.clone(), ranks: 0, operations: Vec::new(), edges: Vec::new() },
            scale,
            rank: None,
            labels: FxHashMap::default(),
            dependencies: Vec::new(),
            has_block: vec![false; most_ranks],
        };
        let mut opening = statements.next().unwrap_or_default();
        let ranks = match &opening[..] {
            [word, count] if says(word, "num_ranks") => {
                parser.number(*count, "count", u32::MAX.into())?
            }
            _ => {
                return Err(parser.refuse(
                    &opening,
                    "the number of ranks is missing",
                    "start with `num_ranks 4`",
                ));
            }
        };
        if !(1..=most_ranks as u64).contains(&ranks) {
            let cause =
                format!("it has {ranks} ranks, and only {} for them", counted(most_ranks, "host"));
            return Err(parser.refuse(&opening, cause, "each rank needs a host of its own"));
        }
        parser.goal.ranks = ranks as u32;
        while let Some(words) = statements.next() {
            match parser.rank {
                Some(rank) => parser.statement(rank, &words)?,
                None => {
                    parser.open(&words, statements.next())?;
                    opening = words;
                }
            }
        }
        if parser.rank.is_some() {
            return Err(parser.refuse(
                &opening,
                "this rank has no end",
                "add its `}`, or restore the rest of the file",
            ));
        } else if parser.goal.operations.is_empty() {
            return Err(text.lacks("operations", FORMS));
        }
        parser.goal.edges.sort_unstable();
        Ok(parser.goal)
    }

    /// Returns the dependencies on the operation with this `index`.
    pub(crate) fn edges_from(&self, index: u32) -> &[Edge] {
        let rest = &self.edges[self.edges.partition_point(|edge| edge.from < index)..];
        &rest[..rest.iter().take_while(|edge| edge.from == index).count()]
    }

    /// Returns where a send first names a `nic` that its rank lacks. `adapters` returns the number that a rank has.
    pub(crate) fn missing_nic(&self, adapters: impl Fn(usize) -> usize) -> Option<String> {
        let is_missing = |operation: &&Operation| {
            matches!(operation.action, Action::Send { nic: Some(nic), .. }
                if usize::from(nic) >= adapters(operation.rank as usize))
        };
        self.operations.iter().find(is_missing).map(|first| self.text.place_of(first.span.start))
    }

    /// Returns whether any receive takes any source or any tag.
    pub(crate) fn has_wildcards(&self) -> bool {
        self.operations.iter().any(|own| {
            matches!(own.action, Action::Receive { from, tag } if from.is_none() || tag.is_none())
        })
    }

    /// Returns the bytes of each message from one rank to another.
    pub(crate) fn messages(&self) -> impl Iterator<Item = u64> {
        self.operations.iter().filter_map(|own| match own.action {
            Action::Send { to, bytes, .. } if to != own.rank => Some(bytes),
            _ => None,
        })
    }
}
