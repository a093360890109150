//! Open-loop traffic: when packets and flows are due, what they hold, and what became of them.
//!
//! All of it is the same live and simulated, but for [`sockets`], [`tcp`] and [`programs`].

pub(crate) mod application;
mod completion;
mod flows;
mod map;
pub(crate) mod probe;
mod programs;
mod resident;
mod sample;
mod saturation;
mod schedule;
mod seen;
mod sockets;
mod tally;
mod tcp;

use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::reliable::Header;

pub(crate) use self::application::Application;
pub(crate) use self::completion::{FlowResult, Times};
pub(crate) use self::flows::{Flow, TcpPart, Workload};
pub(crate) use self::map::Map;
pub(crate) use self::programs::{Ended, Programs};
pub use self::resident::serve_resident;
pub(crate) use self::sample::Sample;
pub(crate) use self::saturation::judge_saturation;
pub(crate) use self::schedule::Schedule;
pub(crate) use self::seen::Seen;
pub(crate) use self::sockets::{Owner, Sockets};
pub(crate) use self::tally::{Counted, Counts, Tally, Timed, TrafficResult, fairness};
pub(crate) use self::tcp::Tcp;

/// The stream to which an IP packet belongs.
pub(crate) fn stream_of(packet: &[u8]) -> Option<usize> {
    let of_flow = || Header::parse(&Packet::parse(packet)?).filter(|parsed| parsed.0.is_data());
    probe::stream_of(packet).or_else(|| Some(of_flow()?.0.label.into()))
}
