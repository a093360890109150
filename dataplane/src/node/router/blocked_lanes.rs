//! Timers for when the packets of each paused lane are due to be routed again.

use xorfabric_proto::{Lane, LaneSet, PortId, Time};

#[derive(Clone, Copy)]
struct Watch {
    /// The lanes that had packets and were paused, when the port was last looked at.
    stuck: LaneSet,
    /// When each `stuck` lane is due. Once its packets have been looked at, this is `Time::NEVER` until another comes.
    due: [Time; Lane::COUNT],
    /// For how long a lane of this port may be paused before its packets are routed again.
    patience: Time,
}

pub(super) struct BlockedLanes {
    /// The timers of each port. Empty if no packet is ever routed again.
    ports: Vec<Watch>,
    /// A time no later than when the first lane is due.
    deadline: Time,
}

impl BlockedLanes {
    /// Creates the timers. `patience` yields, for each port, how long a lane may be paused before it is due.
    pub(super) fn new(patience: impl Iterator<Item = Time>) -> Self {
        let watch =
            |patience| Watch { stuck: LaneSet::EMPTY, due: [Time::NEVER; Lane::COUNT], patience };
        Self { ports: patience.map(watch).collect(), deadline: Time::NEVER }
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        !self.ports.is_empty()
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    /// Notes which lanes of `port` are `stuck` now.
    pub(super) fn update(&mut self, now: Time, port: PortId, stuck: LaneSet) {
        let known = &mut self.ports[port.index()].stuck;
        *known = known.within(stuck);
        stuck.without(*known).iter().for_each(|lane| self.add_packet(now, (port, lane)));
    }

    /// Notes that a packet joins a paused lane.
    pub(super) fn add_packet(&mut self, now: Time, (port, lane): (PortId, Lane)) {
        if !self.is_pending((port, lane))
            && let Some(watch) = self.ports.get_mut(port.index())
        {
            watch.stuck.insert(lane);
            watch.due[lane.index()] = now + watch.patience;
            self.deadline = self.deadline.min(now + watch.patience);
        }
    }

    /// Returns whether the packets of a lane have yet to be routed again.
    pub(super) fn is_pending(&self, (port, lane): (PortId, Lane)) -> bool {
        let is_due =
            |watch: &Watch| watch.stuck.contains(lane) && watch.due[lane.index()] != Time::NEVER;
        self.ports.get(port.index()).is_some_and(is_due)
    }

    /// Returns a port and lane whose packets are due to be routed again. Call it until it returns `None`.
    pub(super) fn pop(&mut self, now: Time) -> Option<(PortId, Lane)> {
        let mut next = Time::NEVER;
        for (port, watch) in self.ports.iter_mut().enumerate() {
            for lane in watch.stuck.iter() {
                let due = &mut watch.due[lane.index()];
                if *due <= now {
                    *due = Time::NEVER;
                    return Some((PortId::new(port), lane));
                }
                next = next.min(*due);
            }
        }
        self.deadline = next;
        None
    }
}
