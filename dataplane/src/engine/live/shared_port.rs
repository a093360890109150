//! What the threads of a standalone router have in common at one port: its pauses, and its rate.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use xorfabric_proto::settings::PauseEncoding;
use xorfabric_proto::wire::ethernet::{self, MIN_FRAME};
use xorfabric_proto::wire::pfc::Pause;
use xorfabric_proto::{LaneSet, Rate, Time};

/// Sends a frame at once, ahead of all that waits for the link. Returns whether the interface took it.
pub(super) type Express = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;

pub(super) struct SharedPort {
    express: Express,
    encoding: PauseEncoding,
    /// The lanes that each thread wants paused. The lock is held while a pause is sent, so that they leave in order.
    wanted: Mutex<Vec<LaneSet>>,
    /// The port's rate, if it has one and several threads.
    rate: Option<Rate>,
    /// When all that the threads have sent would have left at that rate, in nanoseconds of the wall clock.
    free_at: AtomicU64,
}

impl SharedPort {
    pub(super) fn new(
        express: Express,
        encoding: PauseEncoding,
        rate: Rate,
        threads: usize,
    ) -> Self {
        Self {
            express,
            encoding,
            wanted: Mutex::new(vec![LaneSet::EMPTY; threads]),
            rate: Some(rate).filter(|&rate| rate != Rate::UNLIMITED && threads > 1),
            free_at: AtomicU64::new(0),
        }
    }

    /// Sends the `pause` of one `thread` from the MAC `source`, but resumes no lane that another thread wants paused.
    /// Returns the lanes that it has so kept paused, or `None` if the interface refused the frame.
    pub(super) fn send_pause(
        &self,
        thread: usize,
        source: ethernet::Mac,
        mut pause: Pause,
    ) -> Option<LaneSet> {
        let mut wanted = self.wanted.lock().unwrap_or_else(PoisonError::into_inner);
        // Each pause names all lanes that its thread wants paused.
        let own: LaneSet =
            pause.lanes.iter().filter(|lane| pause.quanta[lane.index()] > 0).collect();
        pause.lanes = pause.lanes.with(std::mem::replace(&mut wanted[thread], own));
        let paused =
            wanted.iter().fold(LaneSet::EMPTY, |all, &lanes| all.with(lanes)).within(pause.lanes);
        paused.iter().for_each(|lane| pause.quanta[lane.index()] = u16::MAX);
        let mut frame = [0; MIN_FRAME];
        pause.emit(source, self.encoding, &mut frame);
        (self.express)(&frame).then_some(paused.without(own))
    }

    /// Books the link for `frames` that one thread has just finished. Returns when that thread may start its next, or
    /// `None` if the threads share no rate.
    #[inline]
    pub(super) fn book<'a>(
        &self,
        now: Time,
        frames: impl Iterator<Item = &'a [u8]>,
    ) -> Option<Time> {
        let time = self.rate?.time_for(frames.map(|frame| ethernet::wire_len(frame.len())).sum());
        let after = |free_at| Time::nanos(free_at).max(now - time) + time;
        self.free_at
            .fetch_update(Relaxed, Relaxed, |free_at| Some(after(free_at).as_nanos()))
            .ok()
            .map(after)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_lane_resumes_only_when_no_thread_wants_it_paused() {
        let (sender, sent) = mpsc::channel();
        let express = Box::new(move |frame: &[u8]| {
            sender.send(Pause::of_frame(frame).unwrap().quanta[0]).is_ok()
        });
        let port = SharedPort::new(express, PauseEncoding::Ieee, Rate::UNLIMITED, 2);
        for (thread, quanta) in [(0, u16::MAX), (1, u16::MAX), (0, 0), (1, 0), (0, 0)] {
            let pause = Pause { lanes: LaneSet::from_bits(1), quanta: [quanta; 8] };
            assert!(port.send_pause(thread, [2; 6], pause).is_some());
        }
        assert!(sent.try_iter().eq([u16::MAX, u16::MAX, u16::MAX, 0, 0]));
    }
}
