//! A sender's record of its packets: which are in flight and since when, which are lost, and which are acknowledged.

use crate::memory::prefetch;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use xorfabric_proto::Time;
use xorfabric_proto::wire::uet::{ATTEMPTS, Transmission, Wrapped};

/// The most packets from the first that is not acknowledged to the last that has been sent.
pub(super) const LARGEST_SPAN: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    InFlight,
    Lost,
    Acknowledged,
}

/// The latest transmission of a packet.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub(super) psn: u64,
    pub(super) at: Time,
    pub(super) ev: u16,
    /// The number of earlier transmissions.
    pub(super) attempt: u32,
    state: State,
}

impl Sent {
    #[inline]
    pub(super) fn transmission(&self) -> Transmission {
        let attempt = (self.attempt % u32::from(ATTEMPTS)) as u8;
        Transmission { psn: Wrapped::of(self.psn), attempt }
    }
}

#[derive(Default)]
pub(super) struct Scoreboard {
    /// The first PSN that is not acknowledged. `packets` has all that have been sent from there on.
    cumulative: u64,
    packets: VecDeque<Sent>,
    /// The PSN and the attempt of each transmission, oldest first. Only the first is sure to be in flight.
    by_age: VecDeque<(u64, u32)>,
    /// The number of transmissions at the start of `by_age` that need no probe.
    probed: usize,
    /// The PSNs that wait to be sent again. Some have been acknowledged since.
    lost: BinaryHeap<Reverse<u64>>,
    lost_count: u64,
    in_flight: u64,
}

impl Scoreboard {
    /// Starts to fetch the oldest and the newest records.
    pub(super) fn prefetch(&self) {
        self.packets.front().into_iter().chain(self.packets.back()).for_each(prefetch);
        self.by_age.front().into_iter().chain(self.by_age.back()).for_each(prefetch);
    }
    /// Returns the first PSN that is not acknowledged.
    #[inline]
    pub(super) fn cumulative(&self) -> u64 {
        self.cumulative
    }

    /// Returns the first PSN that has never been sent.
    #[inline]
    pub(super) fn fresh(&self) -> u64 {
        self.cumulative + self.packets.len() as u64
    }

    /// Returns the number of packets that wait to be sent again.
    #[inline]
    pub(super) fn lost_count(&self) -> u64 {
        self.lost_count
    }

    /// Returns the number of packets in flight.
    #[inline]
    pub(super) fn in_flight(&self) -> u64 {
        self.in_flight
    }

    #[inline]
    fn get_mut(&mut self, psn: u64) -> Option<&mut Sent> {
        self.packets.get_mut(psn.checked_sub(self.cumulative)? as usize)
    }

    #[inline]
    fn if_in_flight(&self, (psn, attempt): (u64, u32)) -> Option<Sent> {
        let sent = self.packets.get(psn.checked_sub(self.cumulative)? as usize)?;
        (sent.state == State::InFlight && sent.attempt == attempt).then_some(*sent)
    }

    /// Returns the record of a `transmission`, unless that is no longer in flight.
    #[inline]
    pub(super) fn find(&self, transmission: Transmission) -> Option<Sent> {
        let index = transmission.psn.near(self.cumulative)?.checked_sub(self.cumulative)?;
        let sent = self.packets.get(index as usize)?;
        (sent.state == State::InFlight && sent.transmission() == transmission).then_some(*sent)
    }

    /// Returns the packet that has been in flight for longest.
    #[inline]
    pub(super) fn oldest(&self) -> Option<Sent> {
        self.if_in_flight(*self.by_age.front()?)
    }

    /// Returns the packet in flight that was sent last.
    pub(super) fn newest(&self) -> Option<Sent> {
        self.by_age.iter().rev().find_map(|&entry| self.if_in_flight(entry))
    }

    /// Returns the oldest packet in flight that has not been [probed](Self::note_probe).
    #[inline]
    pub(super) fn oldest_unprobed(&mut self) -> Option<Sent> {
        loop {
            if let Some(sent) = self.if_in_flight(*self.by_age.get(self.probed)?) {
                return Some(sent);
            }
            self.probed += 1;
        }
    }

    /// Notes a probe for the packet that [`Self::oldest_unprobed`] has just returned.
    pub(super) fn note_probe(&mut self) {
        self.probed += 1;
    }

    pub(super) fn forget_probes(&mut self) {
        self.probed = 0;
    }

    /// Notes that the lowest lost packet leaves `now` with this `ev`, or else the first fresh one. Returns that packet.
    #[inline]
    pub(super) fn send(&mut self, now: Time, ev: u16) -> Sent {
        let mut sent = Sent { psn: self.fresh(), at: now, ev, attempt: 0, state: State::InFlight };
        while let Some(Reverse(psn)) = self.lost.pop() {
            if let Some(old) = self.get_mut(psn).filter(|old| old.state == State::Lost) {
                sent = Sent { psn, attempt: old.attempt.wrapping_add(1).max(1), ..sent };
                *old = sent;
                self.lost_count -= 1;
                break;
            }
        }
        if sent.attempt == 0 {
            self.packets.push_back(sent);
        }
        self.by_age.push_back((sent.psn, sent.attempt));
        self.in_flight += 1;
        sent
    }

    /// Queues a packet that is in flight to be sent again.
    pub(super) fn lose(&mut self, psn: u64) {
        if let Some(sent) = self.get_mut(psn).filter(|sent| sent.state == State::InFlight) {
            sent.state = State::Lost;
            self.lost.push(Reverse(psn));
            self.lost_count += 1;
            self.in_flight -= 1;
            self.tidy();
        }
    }

    /// Notes that the packets with these `psns` have arrived, and calls `landed` for each that was in flight.
    #[inline]
    pub(super) fn acknowledge(
        &mut self,
        psns: impl Iterator<Item = u64>,
        mut landed: impl FnMut(u64),
    ) {
        for psn in psns {
            let Some(sent) = self.get_mut(psn) else { continue };
            match std::mem::replace(&mut sent.state, State::Acknowledged) {
                State::InFlight => {
                    self.in_flight -= 1;
                    landed(psn);
                }
                State::Lost => self.lost_count -= 1,
                State::Acknowledged => {}
            }
        }
        while self.packets.pop_front_if(|sent| sent.state == State::Acknowledged).is_some() {
            self.cumulative += 1;
        }
        self.tidy();
    }

    #[inline]
    fn tidy(&mut self) {
        while self.by_age.front().is_some_and(|&entry| self.if_in_flight(entry).is_none()) {
            self.by_age.pop_front();
            self.probed = self.probed.saturating_sub(1);
        }
    }
}
