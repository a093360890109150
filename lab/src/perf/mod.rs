//! `perf`: a traffic generator between any two machines, with iperf3's flags and output, plus latency.
//!
//! [`client`] and [`server`] agree on a test and open its sockets. From there both run a [`session`].

mod client;
mod flags;
mod protocol;
mod report;
mod server;
mod session;
mod stream;

pub use self::flags::PerfOptions;
use crate::console::Interrupt;
use crate::{Error, print_json};

/// Runs one test against a server; or without one, serves tests until it is interrupted.
pub fn perf(options: &PerfOptions) -> Result<(), Error> {
    let (test, interval) = (options.test()?, options.interval()?);
    let interrupt = Interrupt::catch()?;
    let Some(host) = &options.client else { return server::serve(options, interval, &interrupt) };
    client::run(host, test, options, interval, &interrupt)
        .inspect_err(|error| report_failure(options, error))?;
    interrupt.check()
}

/// With `--json`, prints `error` as a JSON document too, as iperf3 does.
fn report_failure(options: &PerfOptions, error: &Error) {
    if options.json {
        // An error in printing is ignored, since the original failure is what matters.
        let _ = print_json(
            &serde_json::json!({ "start": {}, "intervals": [], "end": {}, "error": error.to_string() }),
        );
    }
}
