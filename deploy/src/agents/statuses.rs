//! What the agents have last reported.

use std::collections::BTreeMap;
use std::time::Instant;

use xorfabric_dataplane::{Counters, Place, PortStatus, Status, machine_time};
use xorfabric_proto::Time;
use xorfabric_proto::faults::Health;
use xorfabric_proto::table::Tables;

use super::messages::AgentStatus;

/// The last status of each router's agent.
pub(super) struct Statuses {
    pub(super) routers: Vec<Entry>,
    /// When a link state or the set of agents first changed since the last [`Self::take`].
    pub(super) changed_at: Option<Time>,
    /// Whether an agent whose tables may differ from the others' has joined since the last [`Self::take`].
    pub(super) has_unknown_tables: bool,
}

#[derive(Clone, Default)]
pub(super) struct Entry {
    /// The number of the agent's connection, while it has one.
    pub(super) connection: Option<u64>,
    status: AgentStatus,
    /// What the router's earlier incarnations have counted, as far as they reported it.
    past: Counters,
    past_lost: BTreeMap<Place, u64>,
}

impl Statuses {
    pub(super) fn new(routers: usize) -> Self {
        Self {
            routers: vec![Entry::default(); routers],
            changed_at: None,
            has_unknown_tables: false,
        }
    }

    /// Takes a `status` that has come over this `connection` of a `router`.
    pub(super) fn update(&mut self, router: usize, connection: u64, status: AgentStatus) {
        let entry = &mut self.routers[router];
        let has_restarted = status.incarnation != entry.status.incarnation;
        if entry.connection != Some(connection)
            || !has_restarted && status.sequence < entry.status.sequence
        {
            return;
        }
        let earlier = std::mem::replace(&mut entry.status, status).shard;
        if has_restarted {
            entry.past.merge(&earlier.counters);
            for port in &earlier.ports {
                let past = entry.past_lost.entry(port.place).or_default();
                *past = past.saturating_add(port.lost);
            }
        }
        let health = |port: &PortStatus| port.health;
        if !earlier.ports.iter().map(health).eq(entry.status.shard.ports.iter().map(health)) {
            self.note_change();
        }
    }

    pub(super) fn note_change(&mut self) {
        self.changed_at.get_or_insert_with(|| machine_time(Instant::now()));
    }

    /// Returns the port at `place`, if its agent is present.
    pub(super) fn port(&self, tables: &Tables, place: Place) -> Option<&PortStatus> {
        let entry = &self.routers[tables.thread_of(place.0)];
        entry.connection.and(entry.status.shard.port(place))
    }

    /// Returns the best state in which any present neighbour of `router` sees its link to that router.
    pub(super) fn seen_by_neighbors(&self, tables: &Tables, router: usize) -> Option<Health> {
        let ports = tables.routers[router].ports.iter().filter(|port| port.peer.router().is_some());
        ports.filter_map(|port| Some(self.port(tables, (port.peer, port.peer_port))?.health)).min()
    }

    /// Returns what has been counted by agents that are absent, and by earlier incarnations.
    pub(super) fn departed_counters(&self) -> Counters {
        let mut counters = Counters::default();
        for entry in &self.routers {
            counters.merge(&entry.past);
            if entry.connection.is_none() {
                counters.merge(&entry.status.shard.counters);
            }
        }
        counters
    }

    /// Returns the status of the whole fabric, and resets the notes of change. The ports of an absent agent count as
    /// up, so that the other end alone decides the state of each link.
    pub(super) fn take(&mut self) -> Status {
        let mut counters = Counters::default();
        let mut ports = Vec::new();
        for entry in &self.routers {
            counters.merge(&entry.past);
            counters.merge(&entry.status.shard.counters);
            ports.extend(entry.status.shard.ports.iter().map(|port| PortStatus {
                health: entry.connection.map_or(Health::Up, |_| port.health),
                lost: port.lost.saturating_add(*entry.past_lost.get(&port.place).unwrap_or(&0)),
                ..*port
            }));
        }
        ports.sort_by_key(|port| port.place);
        Status {
            now: machine_time(Instant::now()),
            changed_at: self.changed_at.take(),
            has_unknown_tables: std::mem::take(&mut self.has_unknown_tables),
            ports,
            counters,
        }
    }
}
