//! Log lines on standard error: as a person at a terminal wants them, or as JSON.

use std::fmt;
use std::io::Write;
use std::sync::OnceLock;

use clap::{Args, ValueEnum};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use xorfabric_lab::{Error, printable};

static CHOSEN: OnceLock<Flags> = OnceLock::new();

#[derive(Args, Clone)]
#[command(next_help_heading = "Logging")]
pub(crate) struct Flags {
    /// The least that is logged
    #[arg(
        long,
        global = true,
        env = "XORFABRIC_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    #[arg(value_parser = ["error", "warn", "info", "debug"])]
    log_level: String,
    /// With json, each line on standard error is an object with a time, a level and fields
    #[arg(
        long,
        global = true,
        env = "XORFABRIC_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: Style,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Style {
    Text,
    Json,
}

struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if *event.metadata().level() <= Level::WARN {
            write!(line, "warning: ")?;
        }
        // A message may quote a scenario, which must not be able to forge a line.
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(line, "{}", printable(&message))
    }
}

pub(crate) fn init(flags: Flags) {
    let flags = CHOSEN.get_or_init(|| flags);
    let filter =
        Targets::new().with_target("xorfabric", flags.log_level.parse().unwrap_or(Level::INFO));
    let layer =
        tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(std::io::stderr);
    let registry = tracing_subscriber::registry().with(filter);
    match flags.log_format {
        Style::Text => registry.with(layer.event_format(Plain)).init(),
        Style::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

/// Those by which another process logs as this one does.
pub(crate) fn flags() -> Vec<String> {
    let own = |flags: &Flags| {
        let format = if flags.log_format == Style::Json { "json" } else { "text" };
        vec![format!("--log-level={}", flags.log_level), format!("--log-format={format}")]
    };
    CHOSEN.get().map(own).unwrap_or_default()
}

/// Says why the command has failed.
pub(crate) fn failure(error: &Error) {
    if CHOSEN.get().is_some_and(|flags| flags.log_format == Style::Json) {
        return tracing::error!(remedy = error.advice(), exit_code = error.exit_code(), "{error}");
    }
    // With standard error gone, the exit code is all that can still be said.
    let _ = std::io::stderr().write_all(error.render().as_bytes());
}
