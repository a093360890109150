//! The one error that reaches the user: what happened, where, what to do, and the exit code.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal};
use std::ops::Range;

use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource, Report,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xorfabric_proto::Invalid;

use crate::printable::without_controls;

/// Longer lines are not shown under a message.
const LONGEST_EXCERPT: usize = 400;

/// What any step may run out of, and the remedy.
const SHORTAGES: [(Errno, &str); 4] = [
    (
        Errno::MFILE,
        "allow more open files, as by `ulimit -n 65536` or LimitNOFILE; a live fabric takes about five for each port",
    ),
    (Errno::NFILE, "the machine has too many open files; raise the sysctl `fs.file-max`"),
    (
        Errno::NOSPC,
        "make room on that disk, or write to another. If it was a namespace, raise the sysctl `user.max_net_namespaces`",
    ),
    (Errno::DQUOT, "make room within your quota, or write to another disk"),
];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Kind {
    Failed = 1,
    BadInput = 2,
    Unfaithful = 3,
    Deadlock = 4,
    /// As a shell reports a command that SIGINT has ended.
    Interrupted = 130,
}

/// Why a command did not succeed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Error {
    kind: Kind,
    message: String,
    remedy: Option<String>,
    excerpt: Option<Box<Excerpt>>,
}

/// The place in a file that an error points at.
#[derive(Debug, Serialize, Deserialize)]
struct Excerpt {
    file: String,
    text: String,
    span: Range<usize>,
}

impl Error {
    fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: without_controls(&message.to_string()), remedy: None, excerpt: None }
    }

    pub(crate) fn failed(message: impl Display) -> Self {
        let error = Self::new(Kind::Failed, message);
        Self { remedy: error.remedy_of_shortage(), ..error }
    }

    fn remedy_of_shortage(&self) -> Option<String> {
        SHORTAGES.iter().find(|(code, _)| self.has_cause(*code)).map(|(_, remedy)| (*remedy).into())
    }

    /// It goes by the text, which is all that is left of an error that another layer or process has passed on.
    pub(crate) fn has_cause(&self, code: Errno) -> bool {
        self.message.contains(&format!("(os error {})", code.raw_os_error()))
    }

    pub(crate) fn bad_input(message: impl Display, remedy: impl Display) -> Self {
        Self::new(Kind::BadInput, message).remedy(remedy)
    }

    /// For a bad value whose key is the flag or argument that gave it.
    pub(crate) fn from_flag(invalid: Invalid) -> Self {
        Self::bad_input(format!("{}: {}", invalid.key, invalid.cause), invalid.remedy)
    }

    pub(crate) fn unfaithful(message: impl Display) -> Self {
        Self::new(Kind::Unfaithful, message)
    }

    pub(crate) fn deadlock(message: impl Display) -> Self {
        Self::new(Kind::Deadlock, message)
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(Kind::Interrupted, "interrupted")
    }

    /// The failure of a run whose engine could not hold all the frames that were in the fabric.
    pub(crate) fn out_of_frames() -> Self {
        Self::failed("the machine has no memory left for the frames that are in the fabric").remedy(
            "give it more memory or fewer `--jobs`, or lower `topology.mtu`, `adapter.buffer` or the load",
        )
    }

    /// Turns an I/O error into one that says what was being done.
    pub(crate) fn during<E: Into<io::Error>>(what: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::failed(format!("cannot {what}: {}", error.into()))
    }

    /// A shortage keeps its own.
    pub(crate) fn remedy(self, remedy: impl Display) -> Self {
        Self {
            remedy: self.remedy_of_shortage().or(Some(without_controls(&remedy.to_string()))),
            ..self
        }
    }

    /// Points at the bytes `span` of a file.
    pub(crate) fn at(mut self, file: &str, text: &str, span: Range<usize>) -> Self {
        let line = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        self.message = format!("{file}:{}: {}", line + 1, self.message);
        let is_short = |line: &str| line.len() <= LONGEST_EXCERPT;
        if text.lines().skip(line.saturating_sub(1)).take(3).all(is_short)
            && span.len() <= LONGEST_EXCERPT
        {
            self.excerpt =
                Some(Box::new(Excerpt { file: file.into(), text: without_controls(text), span }));
        }
        self
    }

    /// What the user can do about it.
    pub fn advice(&self) -> Option<&str> {
        self.remedy.as_deref()
    }

    /// With its remedy, for a log or another process.
    pub(crate) fn in_one_line(&self) -> String {
        self.remedy.iter().fold(self.message.clone(), |line, remedy| format!("{line}; {remedy}"))
    }

    /// The code with which the process ends.
    pub fn exit_code(&self) -> u8 {
        self.kind as u8
    }

    /// The text for standard error.
    pub fn render(&self) -> String {
        let colored = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let theme =
            if colored { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
        let diagnostic =
            MietteDiagnostic { help: self.remedy.clone(), ..MietteDiagnostic::new(&self.message) };
        let report = match self.excerpt.as_deref() {
            Some(Excerpt { file, text, span }) => {
                Report::new(diagnostic.with_label(LabeledSpan::underline(span.clone())))
                    .with_source_code(NamedSource::new(file, text.clone()))
            }
            None => Report::new(diagnostic),
        };
        let mut text = String::new();
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        handler
            .render_report(&mut text, report.as_ref())
            .map_or_else(|_| format!("{self}\n"), |()| text)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::failed(error)
    }
}
