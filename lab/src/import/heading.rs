//! A header row of column names. A header is only checked, since it may be any prose: it never chooses the column order
//! or the unit, but a file whose header contradicts them is refused.

use super::text::Row;
use super::{Reading, Text, TimeUnit, Unit};
use crate::Error;

/// For each column of a list of flows, the words that can name it. Our own name comes first.
const NAMES: [&[&str]; 7] = [
    &["src", "source", "from", "sender"],
    &["dst", "dest", "destination", "to", "receiver"],
    &["class", "pg", "priority", "prio"],
    &["port", "dport"],
    &["size", "bytes", "packets", "pkts"],
    &["start", "arrival"],
    &["stop", "end"],
];
const MULTIPLES: [&str; 10] =
    ["kb", "kib", "kbytes", "kilobytes", "mb", "mib", "mbytes", "megabytes", "gb", "bits"];
const PARTS_OF_SECONDS: [(TimeUnit, &[&str]); 4] = [
    (TimeUnit::Ps, &["ps", "picoseconds"]),
    (TimeUnit::Ns, &["ns", "nsec", "nanoseconds"]),
    (TimeUnit::Us, &["us", "µs", "usec", "microseconds"]),
    (TimeUnit::Ms, &["ms", "msec", "milliseconds"]),
];

pub(super) struct Heading<'a> {
    row: Row<'a>,
    /// The words of each column, in lower case.
    cells: Vec<Vec<String>>,
}

/// Splits `cell` into lower-case words. `sizeKB`, `size_kb` and `size (kB)` all have the same words.
fn words(cell: &str) -> Vec<String> {
    let (mut parted, mut lower_run) = (String::new(), 0);
    for letter in cell.chars() {
        parted.extend((letter.is_uppercase() && lower_run > 1).then_some(' '));
        parted.extend(letter.to_lowercase());
        lower_run = if letter.is_lowercase() { lower_run + 1 } else { 0 };
    }
    let words = parted.split(|c: char| !c.is_alphabetic());
    words.filter(|word| !word.is_empty()).map(String::from).collect()
}

impl<'a> Heading<'a> {
    /// Returns the last header row before the first row with several numbers, or else a comment that names its columns.
    pub(super) fn of(text: &'a Text) -> Option<Self> {
        let is_data = |row: &Row| !row.is_heading() && row.fields.len() > 1;
        let row = text.rows().take_while(|row| !is_data(row)).filter(Row::is_heading).last();
        row.map(Self::new).or_else(|| {
            let first = text.rows().find(is_data)?;
            let comment = Self::new(text.comment_above(&first).filter(Row::is_heading)?);
            let is_name = |word: &String| NAMES.iter().any(|names| names.contains(&&word[..]));
            // Prose has few words that name a column. A distribution has only one column that such words could name.
            let unnamed = comment.cells.iter().filter(|cell| !cell.iter().any(is_name)).count();
            (comment.cells.len() == first.fields.len() && unnamed <= 1).then_some(comment)
        })
    }

    fn new(row: Row<'a>) -> Self {
        let marks = [',', ';', '\t'];
        // A table's index has a column, but no name.
        let cells = match row.line().trim_end().trim_end_matches(marks) {
            line if line.contains(marks) => line.split(marks).map(words).collect(),
            _ => row.fields.iter().map(|field| words(field)).collect(),
        };
        Self { row, cells }
    }

    fn find(&self, among: &[&str]) -> Option<&String> {
        self.cells.iter().flatten().find(|word| among.contains(&&word[..]))
    }

    /// Refuses a header whose names are not in the order of `columns`.
    pub(super) fn check_order(&self, columns: &[&str]) -> Result<(), Error> {
        let known = |cell: &[String]| -> Vec<_> {
            let is_named = |names: &&[&str]| cell.iter().any(|word| names.contains(&&word[..]));
            NAMES.into_iter().filter(is_named).map(|names| names[0]).collect()
        };
        let is_misplaced = |(cell, column): (&Vec<String>, &&str)| {
            let known = known(cell);
            !known.is_empty() && !known.contains(column)
        };
        if self.cells.len() == columns.len() && self.cells.iter().zip(columns).any(is_misplaced) {
            return Err(self.row.refuse(
                format!("these names do not fit the columns `{}`", columns.join(" ")),
                "give the columns in that order and with no index, or set `flows.columns`; if the names are wrong, remove them",
            ));
        }
        Ok(())
    }

    /// Refuses a header that names another unit of size than the `usual` one, unless the scenario sets the unit.
    pub(super) fn check_sizes(&self, reading: &Reading, usual: Unit) -> Result<(), Error> {
        let (others, assumed) = match usual {
            Unit::Bytes => (&["packets", "pkts"][..], "bytes"),
            Unit::Packets => (&["bytes"][..], "packets"),
        };
        let is_open = reading.unit.is_none() && reading.packet_bytes.is_none();
        match self.find(&MULTIPLES).or(self.find(others)).filter(|_| is_open) {
            Some(word) => Err(self.row.refuse(
                format!("this says `{word}`, but the sizes would be read as {assumed}"),
                "set `flows.unit`, or set `flows.packet_bytes` to the bytes of one unit",
            )),
            None => Ok(()),
        }
    }

    /// Refuses a header that names another unit of time than seconds, unless the scenario sets the unit.
    pub(super) fn check_times(&self, reading: &Reading) -> Result<(), Error> {
        let said =
            PARTS_OF_SECONDS.iter().find_map(|(unit, names)| Some((unit, self.find(names)?)));
        match said.filter(|_| reading.time_unit.is_none()) {
            Some((unit, word)) => Err(self.row.refuse(
                format!("this says `{word}`, but the times would be read as seconds"),
                format!("set `flows.time_unit = \"{}\"`", format!("{unit:?}").to_lowercase()),
            )),
            None => Ok(()),
        }
    }
}
