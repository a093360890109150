//! Congestion control: how a sender turns ACKs, CNPs and losses into a rate and a window.
//!
//! An algorithm only decides. The adapter gathers the feedback, paces packets and keeps to the window, for
//! reliable flows and for the hosts' own packets alike.

#[macro_use]
mod parameters;

mod cmdpd;
mod dcqcn;
mod dctcp;
mod hpcc;
mod nscc;
mod swift;
#[cfg(test)]
mod tests;
mod timely;
mod window;

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::mechanism::{Catalog, Factory};
use xorfabric_proto::wire::int::LinkReport;
use xorfabric_proto::{Rate, Time};

/// How fast a sender may send. All bytes are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The rate at which the adapter paces packets, or [`Rate::UNLIMITED`].
    pub rate: Rate,
    /// A packet may start while fewer bytes than this are in flight. `u64::MAX` means no window.
    pub window: u64,
    /// The adapter asks for an ACK once in so many bytes, and whenever the window needs one. With 0, it asks for
    /// nearly every packet.
    pub ack_spacing: u64,
}

impl Limits {
    /// Returns the limits with this pacing `rate` and this `window`.
    pub fn new(rate: Rate, window: u64) -> Self {
        Self { rate, window, ack_spacing: 0 }
    }

    /// Returns these limits with one ACK in so many `bytes`.
    pub fn with_ack_spacing(self, bytes: u64) -> Self {
        Self { ack_spacing: bytes, ..self }
    }
}

/// An ACK, as congestion control sees it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Ack<'a> {
    /// When the ACK arrived.
    pub now: Time,
    /// The RTT of the packet that the ACK answers.
    pub rtt: Time,
    /// The bytes on the wire that are acknowledged for the first time.
    pub bytes: u64,
    /// The bytes on the wire that are still in flight.
    pub in_flight: u64,
    /// Whether the ACK covers a packet that left after the last round ended. There is one such ACK in each RTT.
    pub ends_round: bool,
    /// Whether the packet had an ECN mark.
    pub is_marked: bool,
    /// If the signal [is a delay](Signal::is_delay), by how much the packet took longer one way than the quickest like it.
    pub queueing_delay: Time,
    /// Under [`Signal::Int`], the queue and the counts of each link by which the packet left a router.
    pub links: &'a [LinkReport],
}

/// A NACK for a trimmed packet, as congestion control sees it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Trim {
    /// When the NACK arrived.
    pub now: Time,
    /// The time since the packet left.
    pub rtt: Time,
    /// The bytes that the packet had on the wire.
    pub bytes: u64,
    /// The bytes on the wire that are still in flight.
    pub in_flight: u64,
    /// Whether the last router of the path has trimmed the packet.
    pub is_last_hop: bool,
}

/// The congestion control of one sender: a reliable flow, or all of a host's own packets to one destination and class.
///
/// One value is made for each path of an adapter, and each sender starts with a clone of that.
pub trait CongestionControl: Send {
    /// Returns the feedback that the algorithm needs. Marking and INT are switched on to match.
    fn signal(&self) -> Signal;

    /// Returns whether each reliable flow is a sender by itself. If not, it shares the state of the host's own packets.
    fn is_per_flow(&self) -> bool {
        true
    }

    /// Returns the rate and the window for the next packet.
    fn limits(&self) -> Limits;

    /// Is called after a packet of so many bytes on the wire has left.
    fn on_sent(&mut self, _now: Time, _bytes: u64) {}

    /// Is called for each ACK of a data packet.
    fn on_ack(&mut self, _ack: &Ack) {}

    /// Is called for each CNP, under [`Signal::Cnp`].
    fn on_cnp(&mut self, _now: Time) {}

    /// Is called when the flow's transport has found so many bytes in flight to be lost.
    fn on_loss(&mut self, _now: Time, _bytes: u64) {}

    /// Is called for a packet that a router has trimmed. By default that counts as any other loss.
    fn on_trim(&mut self, trim: &Trim) {
        self.on_loss(trim.now, trim.bytes);
    }

    /// Is called for so many bytes in flight whose RTO has ended. By default that counts as any other loss.
    fn on_timeout(&mut self, now: Time, bytes: u64) {
        self.on_loss(now, bytes);
    }

    /// Returns when [`Self::on_timer`] is due, or [`Time::NEVER`].
    fn timer(&self) -> Time {
        Time::NEVER
    }

    /// Is called once the timer is due. A sender with a full window is woken for it on time. Any other gets the call
    /// before its next packet or ACK, so the algorithm must catch up to `_now`.
    fn on_timer(&mut self, _now: Time) {}
}

/// A user's algorithm, which can be cloned behind a pointer.
pub(crate) trait Custom: CongestionControl {
    fn boxed_clone(&self) -> Box<dyn Custom>;
}

impl<T: CongestionControl + Clone + 'static> Custom for T {
    fn boxed_clone(&self) -> Box<dyn Custom> {
        Box::new(self.clone())
    }
}

impl Clone for Box<dyn Custom> {
    fn clone(&self) -> Self {
        (**self).boxed_clone()
    }
}

/// Any algorithm. The built-in ones need neither an allocation nor an indirect call.
#[derive(Clone)]
pub(crate) enum Controller {
    Cmdpd(cmdpd::Cmdpd),
    Dcqcn(dcqcn::Dcqcn),
    Dctcp(dctcp::Dctcp),
    Hpcc(hpcc::Hpcc),
    Nscc(nscc::Nscc),
    Swift(swift::Swift),
    Timely(timely::Timely),
    Custom(Box<dyn Custom>),
}

/// Declares methods of [`Controller`] that call those of its algorithm.
macro_rules! dispatch {
    ($(fn $name:ident($this:ident: $receiver:ty $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {
        $(fn $name($this: $receiver $(, $argument: $type)*) -> $result {
            match $this {
                Self::Cmdpd(own) => own.$name($($argument),*),
                Self::Dcqcn(own) => own.$name($($argument),*),
                Self::Dctcp(own) => own.$name($($argument),*),
                Self::Hpcc(own) => own.$name($($argument),*),
                Self::Nscc(own) => own.$name($($argument),*),
                Self::Swift(own) => own.$name($($argument),*),
                Self::Timely(own) => own.$name($($argument),*),
                Self::Custom(own) => own.$name($($argument),*),
            }
        })*
    };
}

impl CongestionControl for Controller {
    dispatch! {
        fn signal(self: &Self) -> Signal;
        fn is_per_flow(self: &Self) -> bool;
        fn limits(self: &Self) -> Limits;
        fn on_sent(self: &mut Self, now: Time, bytes: u64) -> ();
        fn on_ack(self: &mut Self, ack: &Ack) -> ();
        fn on_cnp(self: &mut Self, now: Time) -> ();
        fn on_loss(self: &mut Self, now: Time, bytes: u64) -> ();
        fn on_trim(self: &mut Self, trim: &Trim) -> ();
        fn on_timeout(self: &mut Self, now: Time, bytes: u64) -> ();
        fn timer(self: &Self) -> Time;
        fn on_timer(self: &mut Self, now: Time) -> ();
    }
}

/// Returns the catalog of the built-in algorithms.
pub(crate) fn built_in() -> Catalog<Factory<Path, Controller>> {
    let mut catalog = Catalog::new("rate_control");
    macro_rules! register {
        ($($module:ident::$name:ident),*) => {
            $(catalog.register(stringify!($module), |config: &mut $module::Config, path: &Path| {
                Ok(Controller::$name($module::$name::new(config.resolve(path)?, *path)))
            });)*
        };
    }
    register!(
        cmdpd::Cmdpd,
        dcqcn::Dcqcn,
        dctcp::Dctcp,
        hpcc::Hpcc,
        nscc::Nscc,
        swift::Swift,
        timely::Timely
    );
    catalog
}

/// Returns the rate at which so many `bytes` leave in a `time`.
fn pacing_rate(bytes: u64, time: Time) -> Rate {
    let bps = u128::from(bytes) * 8_000_000_000 / u128::from(time.as_nanos().max(1));
    Rate::bps(bps.try_into().unwrap_or(u64::MAX))
}
