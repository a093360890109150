//! A run's traffic: when packets and flows are due, and what became of them.
//!
//! The same code runs live and simulated, except for the live-only `hosts`, [`sockets`] and [`programs`].

mod backlog;
mod completion;
mod driver;
mod flows;
mod hosts;
mod intervals;
mod multihoming;
mod open_loop;
mod program;
mod programs;
mod resident;
mod sample;
mod saturation;
mod schedule;
mod seen;
mod sockets;
mod tally;
mod tcp;

pub(crate) use self::completion::{FlowResult, Times};
pub(crate) use self::driver::{Application, Driver, Shared};
pub(crate) use self::flows::Started;
pub(crate) use self::flows::{FlowList, FlowRecord, TcpPart, TcpPlan};
pub(crate) use self::hosts::{HostReport, Hosts, LOOK_EVERY};
pub(crate) use self::intervals::Intervals;
pub(crate) use self::program::{
    Ended, KEPT_BYTES, MOST_FILE_BYTES, Program, STOP_GRACE, collect_files,
};
pub use self::resident::serve_resident;
pub(crate) use self::sample::Sample;
pub(crate) use self::saturation::judge_saturation;
pub(crate) use self::schedule::Schedule;
pub(crate) use self::seen::Seen;
pub(crate) use self::tally::{Counts, Tally, Timed, TrafficResult, fairness};
pub(crate) use self::tcp::{Lateness, Tcp};
