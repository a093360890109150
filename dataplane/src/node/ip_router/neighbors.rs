//! The MACs of a router's neighbours, and the packets that wait for one.
//!
//! A MAC is trusted until a timeout. If it has been used by then, the neighbour is probed by unicast while packets
//! still flow. If it has not been used, or if three requests get no reply, it is forgotten (RFC 4861 section 7.3,
//! and the same for ARP).
//!
//! One of several equal next hops is a *gateway*. Once in use, it is probed every second, used or not. It is dead while
//! it does not reply, or its port has no carrier.

use std::net::IpAddr;

use rustc_hash::FxHashMap;
use serde::Serialize;
use xorfabric_proto::ip_table::{IpTable, LinkState, NextHop};
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::{PortId, Time};

use super::Forwarding;
use crate::pool::{Frame, Pool, Queue};

/// The most neighbours that are learnt, besides those that the table names.
const MOST_LEARNT: usize = 8192;
/// The most learnt neighbours that may be unresolved, so that a scan of a network leaves room for others.
const MOST_UNKNOWN: usize = 1024;
/// The most packets that may wait for one neighbour's MAC, and for all neighbours together.
const MOST_WAITING: [usize; 2] = [512, 8192];
const QUESTIONS: u8 = 3;
const QUESTION_INTERVAL: Time = Time::millis(1000);
/// How long a gateway's reply holds at most, and the time between requests to one that has yet to be found dead.
const GATEWAY_TIMEOUT: Time = Time::millis(1000);
const GATEWAY_INTERVAL: Time = Time::millis(300);
/// The least time between two runs of the timers, since each run looks at all neighbours.
const TICK: Time = Time::millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct NeighborId(u32);

struct Neighbor {
    hop: NextHop,
    /// How packets reach the neighbour, or `None` until its MAC is known.
    way: Option<Forwarding>,
    /// Whether a packet has gone to the neighbour since it was last heard from.
    is_used: bool,
    /// Whether a route names the neighbour, so that its id must stay valid.
    is_pinned: bool,
    is_fixed: bool,
    is_gateway: bool,
    /// Whether the neighbour has left its last requests unanswered, and whether its port has no carrier.
    is_silent: bool,
    is_cut_off: bool,
    /// The number of requests sent since the neighbour was last heard from.
    asked: u8,
    deadline: Time,
    waiting: Queue,
    waiting_count: usize,
}

impl Neighbor {
    /// Returns the time from one request to the next.
    fn interval(&self) -> Time {
        if self.is_gateway && self.asked <= QUESTIONS {
            GATEWAY_INTERVAL
        } else {
            QUESTION_INTERVAL
        }
    }
    fn mac(&self) -> Option<Mac> {
        self.way.and_then(|way| way.addresses.first_chunk().copied())
    }
}

/// A neighbour whose MAC a router knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NeighborStats {
    /// The port that the neighbour is on.
    pub port: PortId,
    /// The neighbour's IP address.
    pub address: IpAddr,
    /// The neighbour's MAC address.
    pub mac: Mac,
}

/// What a timer asks of the router.
pub(super) enum Event {
    /// Send a request to this neighbour: to its MAC if one is given, and otherwise to all stations.
    Ask(NextHop, Option<Mac>),
    /// Drop these packets, whose neighbour has not replied.
    GiveUp(Queue),
}

pub(super) struct Neighbors {
    /// For each port, a `Forwarding` template whose neighbour MAC is all zeros.
    ports: Vec<Forwarding>,
    all: Vec<Neighbor>,
    ids: FxHashMap<NextHop, NeighborId>,
    free: Vec<NeighborId>,
    /// The number of neighbours that are not pinned. `unknown` counts those of them that have no MAC yet.
    learnt: usize,
    unknown: usize,
    waiting: usize,
    timeout: Time,
    deadline: Time,
    /// How far [`Self::poll`] has come, and the earliest deadline that it has passed.
    cursor: (usize, Time),
}

impl Neighbors {
    pub(super) fn new(table: &IpTable) -> Self {
        let named: usize = table.routes.iter().map(|route| route.1.len()).sum();
        let most = MOST_LEARNT + table.neighbors.len() + named.min(MOST_LEARNT);
        let ports = table.ports.iter().enumerate().map(|(index, port)| Forwarding {
            addresses: std::array::from_fn(|at| at.checked_sub(6).map_or(0, |at| port.mac[at])),
            port: PortId::new(index),
            mtu: port.table.link.mtu as u16,
            is_tagged: port.priority_tag,
            is_sink: port.int.sink,
        });
        let mut neighbors = Self {
            ports: ports.collect(),
            all: Vec::with_capacity(most),
            // A map that is at most half full is never reallocated.
            ids: FxHashMap::with_capacity_and_hasher(2 * most, Default::default()),
            free: Vec::with_capacity(MOST_LEARNT),
            learnt: 0,
            unknown: 0,
            waiting: 0,
            timeout: table.neighbor_timeout,
            deadline: Time::NEVER,
            cursor: (0, Time::NEVER),
        };
        for &(hop, mac) in &table.neighbors {
            let (id, way) = (neighbors.pin(hop), neighbors.way(hop.0, mac));
            let neighbor = &mut neighbors.all[id.0 as usize];
            (neighbor.way, neighbor.is_fixed) = (Some(way), true);
        }
        neighbors
    }

    pub(super) fn way(&self, port: PortId, mac: Mac) -> Forwarding {
        let mut way = self.ports[port.index()];
        way.addresses[..mac.len()].copy_from_slice(&mac);
        way
    }

    /// Returns a permanent id for `hop`. All permanent ids are given out before the first packet.
    pub(super) fn pin(&mut self, hop: NextHop) -> NeighborId {
        self.find(hop).unwrap_or_else(|| self.insert(hop, true))
    }

    /// Does what [`Self::pin`] does, for one of several equal next hops.
    pub(super) fn pin_gateway(&mut self, hop: NextHop) -> NeighborId {
        let id = self.pin(hop);
        self.all[id.0 as usize].is_gateway = true;
        id
    }

    /// Returns whether the neighbour is a gateway that is not known to be dead.
    #[inline(always)]
    pub(super) fn is_live_gateway(&self, id: NeighborId) -> bool {
        let neighbor = &self.all[id.0 as usize];
        neighbor.is_gateway && !neighbor.is_silent && !neighbor.is_cut_off
    }

    /// Takes over the `state` of a `port`. Gateways that have been in use are asked at once when its carrier returns.
    pub(super) fn follow(&mut self, now: Time, port: PortId, state: LinkState) {
        let template = &mut self.ports[port.index()];
        template.addresses[state.mac.len()..].copy_from_slice(&state.mac);
        template.mtu = state.mtu as u16;
        for id in (0..self.all.len() as u32).map(NeighborId) {
            let way = self.all[id.0 as usize].mac().map(|mac| self.way(port, mac));
            let neighbor = &mut self.all[id.0 as usize];
            if neighbor.hop.0 != port {
                continue;
            }
            neighbor.way = way;
            let is_back = std::mem::replace(&mut neighbor.is_cut_off, !state.has_carrier)
                && state.has_carrier;
            if is_back && neighbor.is_gateway && neighbor.deadline != Time::NEVER {
                neighbor.asked = 0;
                self.set_deadline(id, now);
            }
        }
    }

    #[inline]
    pub(super) fn find(&self, hop: NextHop) -> Option<NeighborId> {
        self.ids.get(&hop).copied()
    }

    fn insert(&mut self, hop: NextHop, is_pinned: bool) -> NeighborId {
        let neighbor = Neighbor {
            hop,
            way: None,
            is_used: false,
            is_pinned,
            is_fixed: false,
            is_gateway: false,
            is_silent: false,
            is_cut_off: false,
            asked: 0,
            deadline: Time::NEVER,
            waiting: Queue::default(),
            waiting_count: 0,
        };
        let id = self.free.pop().unwrap_or(NeighborId(self.all.len() as u32));
        match self.all.get_mut(id.0 as usize) {
            Some(old) => *old = neighbor,
            None => self.all.push(neighbor),
        }
        self.learnt += usize::from(!is_pinned);
        self.unknown += usize::from(!is_pinned);
        self.ids.insert(hop, id);
        id
    }

    /// Marks the neighbour as used, and returns how a packet reaches it, if its MAC is known.
    #[inline(always)]
    pub(super) fn reach(&mut self, id: NeighborId) -> Option<Forwarding> {
        let neighbor = &mut self.all[id.0 as usize];
        neighbor.is_used = true;
        neighbor.way
    }

    pub(super) fn hop(&self, id: NeighborId) -> NextHop {
        self.all[id.0 as usize].hop
    }

    /// Holds a packet until the MAC of `hop` is resolved, and returns whether a request must be sent now. Returns the
    /// frame as an error if there is no room for it.
    pub(super) fn hold(
        &mut self,
        pool: &mut Pool,
        now: Time,
        hop: NextHop,
        frame: Frame,
    ) -> Result<bool, Frame> {
        let has_room = self.learnt < MOST_LEARNT && self.unknown < MOST_UNKNOWN;
        let id = match self.find(hop) {
            _ if self.waiting == MOST_WAITING[1] => return Err(frame),
            Some(id) => id,
            None if has_room => self.insert(hop, false),
            None => return Err(frame),
        };
        let neighbor = &mut self.all[id.0 as usize];
        if neighbor.waiting_count == MOST_WAITING[0] {
            return Err(frame);
        }
        neighbor.waiting.push(pool, frame);
        neighbor.waiting_count += 1;
        self.waiting += 1;
        let is_first = neighbor.asked == 0;
        if is_first {
            neighbor.asked = 1;
            let at = now + neighbor.interval();
            self.set_deadline(id, at);
        }
        Ok(is_first)
    }

    /// Notes a message from `hop`, with its `mac` if the message had one. Returns how to reach `hop`, and the packets
    /// that have waited for it. An unknown neighbour is added only if `may_be_new`.
    pub(super) fn learn(
        &mut self,
        now: Time,
        hop: NextHop,
        mac: Option<Mac>,
        overrides: bool,
        may_be_new: bool,
    ) -> Option<(Forwarding, Queue)> {
        let is_new = may_be_new && mac.is_some() && self.learnt < MOST_LEARNT;
        let id = self.find(hop).or_else(|| is_new.then(|| self.insert(hop, false)))?;
        let known = self.all[id.0 as usize].mac();
        let mac = mac.or(known)?;
        let (way, neighbor) = (self.way(hop.0, mac), &mut self.all[id.0 as usize]);
        if neighbor.is_fixed || known.is_some_and(|known| known != mac && !overrides) {
            return None;
        }
        self.unknown -= usize::from(neighbor.way.replace(way).is_none() && !neighbor.is_pinned);
        (neighbor.asked, neighbor.is_used) = (0, !neighbor.waiting.is_empty());
        neighbor.is_silent = false;
        let timeout =
            if neighbor.is_gateway { self.timeout.min(GATEWAY_TIMEOUT) } else { self.timeout };
        self.set_deadline(id, now + timeout);
        Some((way, self.take_waiting(id)))
    }

    fn take_waiting(&mut self, id: NeighborId) -> Queue {
        let neighbor = &mut self.all[id.0 as usize];
        self.waiting -= std::mem::take(&mut neighbor.waiting_count);
        std::mem::take(&mut neighbor.waiting)
    }

    fn set_deadline(&mut self, id: NeighborId, at: Time) {
        self.all[id.0 as usize].deadline = at;
        self.deadline = self.deadline.min(at);
        self.cursor.1 = self.cursor.1.min(at);
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    /// Returns the next timer event that is due. Once it returns `None`, the deadline is in the future.
    pub(super) fn poll(&mut self, now: Time) -> Option<Event> {
        while let Some(neighbor) = self.all.get_mut(self.cursor.0) {
            let id = NeighborId(self.cursor.0 as u32);
            self.cursor.0 += 1;
            if neighbor.deadline > now {
                self.cursor.1 = self.cursor.1.min(neighbor.deadline);
            } else if neighbor.is_gateway
                && neighbor.asked >= QUESTIONS
                && (neighbor.asked == QUESTIONS || !neighbor.waiting.is_empty())
            {
                // It is asked again in this same run of the timers.
                neighbor.asked = QUESTIONS + 1;
                neighbor.is_silent = true;
                neighbor.way = None;
                self.cursor.0 -= 1;
                return Some(Event::GiveUp(self.take_waiting(id)));
            } else if neighbor.is_gateway
                || neighbor.asked < QUESTIONS && (neighbor.is_used || neighbor.way.is_none())
            {
                neighbor.asked = (neighbor.asked + 1).min(QUESTIONS + 1);
                let (ask, at) =
                    (Event::Ask(neighbor.hop, neighbor.mac()), now + neighbor.interval());
                let is_cut_off = neighbor.is_cut_off;
                self.set_deadline(id, at);
                if !is_cut_off {
                    return Some(ask);
                }
            } else {
                return Some(Event::GiveUp(self.forget(id)));
            }
        }
        self.deadline = std::mem::replace(&mut self.cursor, (0, Time::NEVER)).1.max(now + TICK);
        None
    }

    fn forget(&mut self, id: NeighborId) -> Queue {
        let neighbor = &mut self.all[id.0 as usize];
        let was_unknown = neighbor.way.take().is_none();
        (neighbor.asked, neighbor.deadline) = (0, Time::NEVER);
        if !neighbor.is_pinned {
            self.ids.remove(&neighbor.hop);
            self.free.push(id);
            self.learnt -= 1;
            self.unknown -= usize::from(was_unknown);
        }
        self.take_waiting(id)
    }

    pub(super) fn stats(&self) -> Vec<NeighborStats> {
        let known = |one: &Neighbor| {
            Some(NeighborStats { port: one.hop.0, address: one.hop.1, mac: one.mac()? })
        };
        let mut all: Vec<_> = self.all.iter().filter_map(known).collect();
        all.sort_by_key(|neighbor| (neighbor.port, neighbor.address));
        all
    }
}
