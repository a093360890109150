//! What a testbed and its members say to each other. Instants are nanoseconds of the member's clock.

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::Health;
use xorfabric_proto::{RouterId, Time, nanos};

use super::taps::{Reading, Wanted};
use crate::counters::Counters;
use crate::engine::census::Remains;
use crate::engine::crew::{Order, Place};
use crate::engine::deadlock::{Blocked, Question};
use crate::engine::flows::FlowPart;
use crate::engine::live::timing::{Stall, TimingSamples};
use crate::engine::meters::{Meters, Pages};
use crate::engine::snapshot::Portion;
use crate::node::{FlowOrder, Mismatch};

/// What a testbed asks of a member, which answers each with one [`Word`].
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct Call(pub(super) Request);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request {
    Obey(Vec<Order>),
    /// The life of each router. The first lets it open its links.
    Meet(Vec<u64>),
    /// This router may have died.
    Doubt(RouterId),
    Watch(Watch),
    /// Its hosts' flows, of so many in all.
    Post(Vec<FlowOrder>, usize),
    KeepHistory(#[serde(with = "nanos")] Time, usize),
    Drain,
    IsEmpty,
    Blocked,
    Holds(Vec<Question>),
    Portion,
    Meters,
    Pages,
    Stalls,
    Timing,
    Read(Wanted),
    Halt,
}

/// When traffic starts, and if it is a run's, the time from then that is measured and the number of its labels.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Watch {
    #[serde(with = "nanos")]
    pub(super) start: Time,
    pub(super) run: Option<([Time; 2], usize)>,
}

/// What a member says: how things stand with it, and its answer if it has been called.
#[derive(Serialize, Deserialize)]
pub struct Word {
    pub(super) sight: Sight,
    pub(super) answer: Option<Answer>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Sight {
    /// Rises with each. News and an answer can overtake each other.
    pub(super) number: u64,
    pub(super) life: u64,
    /// Whether its routes or decoding paths are no longer those that it started with.
    pub(super) is_changed: bool,
    /// Whether it may open its links.
    pub(super) is_invited: bool,
    pub(super) ports: Vec<PortSight>,
    pub(super) counters: Counters,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct PortSight {
    pub(super) place: Place,
    pub(super) health: Health,
    pub(super) lost: u64,
    pub(super) mismatch: Option<Mismatch>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Done,
    /// Whether it is empty, and the frames with a packet that its links have carried.
    Emptiness(bool, u64),
    Blocked(Vec<Blocked>),
    Holds(Vec<bool>),
    Portion(Box<Portion>),
    Meters(Box<Meters>),
    Pages(Pages),
    Stalls(Vec<Stall>),
    Timing(Box<TimingSamples>),
    Reading(Reading),
    Ending(Box<Ending>),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ending {
    pub(super) portion: Portion,
    pub(super) remains: Remains,
    pub(super) flows: FlowPart,
    pub(super) timing: TimingSamples,
}
