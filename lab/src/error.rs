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

/// The longest line, in bytes, that is shown as an excerpt under a message.
const LONGEST_EXCERPT: usize = 400;

/// The resource shortages that any step may hit, each with its remedy.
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
    /// The code that a shell reports for a command that SIGINT has ended.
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

    /// Returns whether the OS error `code` caused this error. It searches the message, since only text is left of an
    /// error that another layer or process has passed on.
    pub(crate) fn has_cause(&self, code: Errno) -> bool {
        self.message.contains(&format!("(os error {})", code.raw_os_error()))
    }

    pub(crate) fn bad_input(message: impl Display, remedy: impl Display) -> Self {
        Self::new(Kind::BadInput, message).remedy(remedy)
    }

    /// Returns the error for a bad value on the command line. The key of `invalid` is the flag or argument.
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

    /// Returns the error of a run whose engine had no memory for all the frames in flight.
    pub(crate) fn out_of_frames() -> Self {
        Self::failed("the machine has no memory left for the frames that are in the fabric").remedy(
            "give it more memory or fewer `--jobs`, or lower `topology.mtu`, `adapter.buffer` or the load",
        )
    }

    /// Returns a function that turns an I/O error into "cannot `what`: cause".
    pub(crate) fn during<E: Into<io::Error>>(what: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::failed(format!("cannot {what}: {}", error.into()))
    }

    /// Sets the remedy. An error that a resource shortage caused keeps the shortage's remedy.
    pub(crate) fn remedy(self, remedy: impl Display) -> Self {
        Self {
            remedy: self.remedy_of_shortage().or(Some(without_controls(&remedy.to_string()))),
            ..self
        }
    }

    /// Points the error at the bytes `span` of `text`, the content of `file`.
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

    /// Returns the remedy: what the user can do about the error.
    pub fn advice(&self) -> Option<&str> {
        self.remedy.as_deref()
    }

    /// Returns the message and the remedy as one line, for a log or another process.
    pub(crate) fn in_one_line(&self) -> String {
        self.remedy.iter().fold(self.message.clone(), |line, remedy| format!("{line}; {remedy}"))
    }

    /// Returns the code with which the process should exit.
    pub fn exit_code(&self) -> u8 {
        self.kind as u8
    }

    /// Returns the error as it is shown on standard error, with its excerpt and remedy.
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
