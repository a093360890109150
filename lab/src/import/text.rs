//! A table in a text file, however an editor or a spreadsheet has saved it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;
use std::sync::OnceLock;

use xorfabric_proto::may_group_thousands;

use crate::Error;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Text {
    /// The name of the file in messages.
    pub(crate) name: String,
    text: String,
    /// The columns in which a point certainly marks decimals.
    #[serde(skip)]
    decimal_columns: OnceLock<BTreeSet<usize>>,
}

/// A line that is neither blank nor a comment.
#[derive(Clone)]
pub(crate) struct Row<'a> {
    text: &'a Text,
    pub(super) span: Range<usize>,
    pub(crate) fields: Vec<&'a str>,
}

impl Text {
    /// Decodes UTF-8, or UTF-16 with a byte order mark. Invalid bytes can only be in comments, or in
    /// fields that are then refused.
    pub(crate) fn new(name: String, bytes: &[u8]) -> Self {
        let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
            String::from_utf16_lossy(
                &rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>(),
            )
        };
        let text = match bytes {
            [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
            _ => String::from_utf8_lossy(bytes).into_owned(),
        };
        Self {
            name,
            text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"),
            decimal_columns: OnceLock::new(),
        }
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = Row<'_>> + Clone {
        let lines = self.text.split('\n').scan(0, |start, line| {
            let span = *start..*start + line.len();
            *start = span.end + 1;
            Some((span, line))
        });
        lines.filter_map(|(span, line)| {
            let end = [line.find('#'), line.find("//")].into_iter().flatten().min();
            let fields = fields(&line[..end.unwrap_or(line.len())]);
            let is_content = fields.first().is_some_and(|first| !first.starts_with('%'));
            is_content.then_some(Row { text: self, span, fields })
        })
    }

    /// Returns the first row that is no title. If there is none, the error says that the file has no `what`.
    pub(super) fn first_row(&self, what: &str, remedy: &str) -> Result<Row<'_>, Error> {
        self.rows().find(|row| !row.is_heading()).ok_or_else(|| self.lacks(what, remedy))
    }

    /// Returns the comment on the line above `row`, without its mark. NumPy writes a table's header as such a comment.
    pub(super) fn comment_above(&self, row: &Row) -> Option<Row<'_>> {
        let before = self.text[..row.span.start].trim_end();
        let line = before.rsplit('\n').next()?.trim_start();
        let comment = line.strip_prefix(['#', '%']).or(line.strip_prefix("//"))?;
        let span = before.len() - comment.len()..before.len();
        Some(Row { text: self, span, fields: fields(comment) })
    }

    /// Returns whether `column` has a number such as `9000.000` or `0.000`. Whoever wrote that gives every number
    /// three decimals, and does not separate thousands by a point.
    fn has_three_decimals(&self, column: usize) -> bool {
        let is_decimal = |field: &str| {
            field.split_once('.').is_some_and(|(_, decimals)| decimals.len() == 3)
                && field.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
                && number(field).is_some()
                && !may_group_thousands(field)
        };
        let find = || {
            let fields = self.rows().flat_map(|row| row.fields.into_iter().enumerate());
            fields.filter(|(_, field)| is_decimal(field)).map(|(index, _)| index).collect()
        };
        self.decimal_columns.get_or_init(find).contains(&column)
    }

    pub(crate) fn all(&self) -> &str {
        &self.text
    }

    pub(crate) fn part(&self, span: Range<usize>) -> &str {
        &self.text[span]
    }

    /// Returns the number of the line with the byte at `offset`.
    pub(crate) fn line_of(&self, offset: usize) -> usize {
        self.text[..offset].matches('\n').count() + 1
    }

    /// Returns the file and the line of the byte at `offset`, as `name:line`.
    pub(crate) fn place_of(&self, offset: usize) -> String {
        format!("{}:{}", self.name, self.line_of(offset))
    }

    /// Returns an error that points at this `span` of the file.
    pub(crate) fn refuse_at(
        &self,
        span: Range<usize>,
        cause: impl Display,
        remedy: impl Display,
    ) -> Error {
        Error::bad_input(cause, remedy).at(&self.name, &self.text, span)
    }

    /// Returns the error for a file that has no `what`. `remedy` describes the expected form.
    pub(crate) fn lacks(&self, what: &str, remedy: &str) -> Error {
        Error::bad_input(format!("it has no {what}"), remedy).at(&self.name, &self.text, 0..0)
    }
}

fn is_gap(c: char) -> bool {
    c.is_whitespace() || ",;\"".contains(c)
}

/// Splits `line` into fields. A comma between two digits stays in its field if the field is quoted, or if the line
/// separates numbers by something else. Such a comma marks decimals or thousands, so the number is later refused
/// instead of being read as two.
fn fields(line: &str) -> Vec<&str> {
    let is_digit = |c: char| c.is_ascii_digit();
    let has_other_gaps = line.contains(',')
        && line.split(',').any(|part| {
            let parts = part.split(is_gap).filter(|part| !part.is_empty());
            parts.clone().zip(parts.skip(1)).any(|(before, after)| {
                before.ends_with(char::is_alphanumeric) && after.starts_with(is_digit)
            })
        });
    let is_one_quote = line.split('"').filter(|part| !part.trim().is_empty()).count() == 1;
    let (mut fields, mut start, mut is_quoted) = (Vec::new(), 0, false);
    for (at, gap) in line.match_indices(is_gap) {
        is_quoted ^= gap == "\"" && !is_one_quote;
        let is_in_number = gap == ","
            && (has_other_gaps || is_quoted)
            && line[..at].ends_with(is_digit)
            && line[at + 1..].starts_with(is_digit);
        if !is_in_number {
            fields.push(&line[std::mem::replace(&mut start, at + gap.len())..at]);
        }
    }
    fields.push(&line[start..]);
    fields.retain(|field| !field.is_empty());
    fields
}

fn number(field: &str) -> Option<f64> {
    field.parse().ok().filter(|number: &f64| number.is_finite())
}

impl Row<'_> {
    pub(crate) fn refuse(&self, cause: impl Display, remedy: impl Display) -> Error {
        self.text.refuse_at(self.span.clone(), cause, remedy)
    }

    pub(crate) fn line(&self) -> &str {
        &self.text.text[self.span.clone()]
    }

    /// Returns the row's file and line number, as `name:line`.
    pub(crate) fn place(&self) -> String {
        self.text.place_of(self.span.start)
    }

    /// Returns whether the row is a header of column names. A row with a typo in one number is not.
    pub(super) fn is_heading(&self) -> bool {
        !self.fields.iter().any(|field| field.starts_with(|c: char| c.is_ascii_digit() || c == '.'))
    }

    /// Returns whether the field at `index` is this word, in any case.
    pub(super) fn says(&self, index: usize, word: &str) -> bool {
        self.fields.get(index).is_some_and(|field| field.eq_ignore_ascii_case(word))
    }

    /// Returns the field at `index`. Errors call the field `what`.
    pub(crate) fn field(&self, index: usize, what: &str) -> Result<&str, Error> {
        let lacking = || self.refuse(format!("its {what} is missing"), "complete the line");
        self.fields.get(index).copied().ok_or_else(lacking)
    }

    /// Returns the field at `index` as a number that is not negative. Errors call the field `what`.
    pub(crate) fn number(&self, index: usize, what: &str) -> Result<f64, Error> {
        let field = self.field(index, what)?;
        number(field).filter(|&number| number >= 0.0).ok_or_else(|| {
            self.refuse(
                format!("`{field}` cannot be its {what}"),
                "give a plain number, 0 or more, with a point for decimals",
            )
        })
    }

    /// Returns the field at `index` as a whole number. Errors call the field `what`.
    pub(crate) fn whole(&self, index: usize, what: &str) -> Result<u64, Error> {
        self.check_ungrouped(index, what)?;
        self.whole_in(self.field(index, what)?, what)
    }

    /// Returns whether the field at `index` is written like `200.000`, and its column does not show what that means.
    pub(super) fn may_be_grouped(&self, index: usize) -> bool {
        self.fields.get(index).is_some_and(|field| may_group_thousands(field))
            && !self.text.has_three_decimals(index)
    }

    /// Refuses the field at `index` if its point may separate thousands, as in `200.000`. Errors call the field `what`.
    pub(super) fn check_ungrouped(&self, index: usize, what: &str) -> Result<(), Error> {
        if !self.may_be_grouped(index) {
            return Ok(());
        }
        let field = self.fields[index];
        let grouped = field.replace('.', "");
        let decimal = match field.strip_suffix(".000") {
            Some(whole) => whole.to_owned(),
            None => format!("{field}0"),
        };
        Err(self.refuse(
            format!(
                "the point in its {what}, `{field}`, could mark decimals or separate thousands"
            ),
            format!("write `{decimal}` or `{grouped}`"),
        ))
    }

    /// Returns `part`, any piece of the row's text, as a whole number. Errors call the piece `what`.
    pub(super) fn whole_in(&self, part: &str, what: &str) -> Result<u64, Error> {
        let whole =
            number(part).filter(|number| (0.0..1e18).contains(number) && number.fract() == 0.0);
        let refuse = || {
            self.refuse(format!("`{part}` cannot be its {what}"), "give a whole number, 0 or more")
        };
        whole.map(|number| number as u64).ok_or_else(refuse)
    }
}

/// Calls `read` for the `count` rows that the row `declaring` announces. Further rows are ignored with a warning, since
/// the programs that these files were written for stop there too.
pub(super) fn counted<'a>(
    (declaring, count): (&Row, u64),
    what: &str,
    mut rows: impl Iterator<Item = Row<'a>>,
    warnings: &mut Vec<String>,
    mut read: impl FnMut(Row<'a>) -> Result<(), Error>,
) -> Result<(), Error> {
    for found in 0..count {
        let cause = || format!("it declares {count} {what}, but only {found} follow");
        read(
            rows.next().ok_or_else(|| {
                declaring.refuse(cause(), "correct the count, or restore the rest")
            })?,
        )?;
    }
    if let Some(surplus) = rows.next() {
        warnings.push(format!(
            "{}: all from here on is ignored, since the file declares {count} {what}",
            surplus.place()
        ));
    }
    Ok(())
}
