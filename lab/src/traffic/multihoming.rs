//! Flows of hosts with several adapters. Such a flow is sent in parts, each by one pair of adapters: one part on each
//! pair if it is striped, and a new part for what is left whenever an adapter's link fails.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use xorfabric_dataplane::{Fabric, Shards};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xorfabric_dataplane::{FlowEvent, FlowEventKind, FlowNews, FlowOutcome, FlowReport, FlowSpec};
use xorfabric_proto::random::mix;
use xorfabric_proto::wire::flow::FLOW_BITS;
use xorfabric_proto::{FlowId, HostId, Rate, Time};

use crate::map::Map;
use crate::workload::MOST_FLOWS;
use crate::{Case, Error};

/// A flow's first part has the flow's own id. Other parts count down from this one.
const LAST_ID: u32 = (1 << FLOW_BITS) - 1;
/// Live, an open-loop flow is handed to its adapters this long before its start, so that it starts on time.
const LIVE_LEAD: Time = Time::millis(20);

/// What the adapters are to do.
#[derive(Default)]
pub(crate) struct Orders {
    pub(crate) flows: Vec<FlowSpec>,
    /// The flows that each adapter is to stop.
    pub(crate) recalls: BTreeMap<HostId, Vec<FlowId>>,
}

impl Orders {
    pub(crate) fn is_empty(&self) -> bool {
        self.flows.is_empty() && self.recalls.is_empty()
    }

    pub(crate) fn give<S: Shards + ?Sized>(self, fabric: &mut Fabric<S>) {
        fabric.add_flows(self.flows);
        self.recalls.into_iter().for_each(|(adapter, flows)| fabric.recall_flows(adapter, flows));
    }
}

/// How a flow uses the adapters of its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// It keeps to its pair of adapters, whatever happens.
    Fixed,
    /// It keeps to its pair of adapters while both work.
    Movable,
    Striped,
}

/// A flow that has not ended.
struct Whole {
    spec: FlowSpec,
    placement: Placement,
    /// The parts that have not ended, and the number of parts that have yet to arrive.
    parts: SmallVec<[FlowId; 2]>,
    unreceived: usize,
}

struct Part {
    whole: FlowId,
    adapters: [HostId; 2],
    bytes: u64,
    sent_before: u64,
    is_received: bool,
}

pub(super) struct Multihoming<'a> {
    case: &'a Case,
    map: Map<'a>,
    /// The open-loop flows that have yet to be handed to adapters, in the order of their starts.
    held: VecDeque<(FlowSpec, Placement)>,
    lead: Time,
    /// The adapters whose links are known to have failed.
    failed: BTreeSet<HostId>,
    /// When the peers of an adapter learn that its link has failed, or works again.
    changes: VecDeque<(Time, HostId, bool)>,
    wholes: FxHashMap<FlowId, Whole>,
    parts: FxHashMap<FlowId, Part>,
    /// The flow of each part that has an id of its own, from [`LAST_ID`] down.
    owners: Vec<FlowId>,
    completed: Vec<(FlowId, Time)>,
}

impl<'a> Multihoming<'a> {
    pub(super) fn new(case: &'a Case, held: VecDeque<(FlowSpec, Placement)>) -> Self {
        let map = Map::new(&case.plan);
        Self {
            case,
            held,
            lead: case.plan.tables.common.live.map_or(Time::ZERO, |_| LIVE_LEAD),
            failed: map.failed_at_start().collect(),
            map,
            changes: VecDeque::new(),
            wholes: FxHashMap::default(),
            parts: FxHashMap::default(),
            owners: Vec::new(),
            completed: Vec::new(),
        }
    }

    /// Returns whether any flow may yet have to be moved.
    pub(super) fn is_busy(&self) -> bool {
        !self.wholes.is_empty() || !self.held.is_empty()
    }

    /// Returns when [`Self::poll`] has work.
    pub(super) fn deadline(&self) -> Time {
        let start = self.held.front().map_or(Time::NEVER, |(spec, _)| spec.start - self.lead);
        self.changes.front().map_or(start, |&(at, ..)| at.min(start))
    }

    /// Recalls the parts whose adapters are now known to have failed, and starts the open-loop flows that are due.
    pub(super) fn poll(&mut self, now: Time, orders: &mut Orders) -> Result<(), Error> {
        let mut has_changed = false;
        while let Some((_, adapter, is_up)) = self.changes.pop_front_if(|change| change.0 <= now) {
            if is_up {
                self.failed.remove(&adapter);
            } else {
                self.failed.insert(adapter);
            }
            has_changed = true;
        }
        if has_changed {
            self.recall(orders);
        }
        while let Some((spec, placement)) =
            self.held.pop_front_if(|own| own.0.start - self.lead <= now)
        {
            self.start(spec, placement, orders)?;
        }
        Ok(())
    }

    pub(super) fn start(
        &mut self,
        spec: FlowSpec,
        placement: Placement,
        orders: &mut Orders,
    ) -> Result<(), Error> {
        self.wholes
            .insert(spec.id, Whole { spec, placement, parts: SmallVec::new(), unreceived: 0 });
        self.send(spec, Some(spec.id), false, orders)
    }

    fn works(&self, adapters: [HostId; 2]) -> bool {
        !adapters.iter().any(|adapter| self.failed.contains(adapter))
    }

    /// Returns the working pairs of adapters for a flow with this `spec`, nearest first. No two share an adapter.
    fn working_pairs(&mut self, spec: &FlowSpec) -> Vec<[HostId; 2]> {
        self.map.disjoint_pairs([spec.source, spec.destination], |own| !self.failed.contains(&own))
    }

    /// Sends the bytes of `spec`, which has the id and the first adapters of its flow, in one part or several. The
    /// first part gets `id` if there is one. The receiver has the bytes already if they `are_received`.
    fn send(
        &mut self,
        spec: FlowSpec,
        mut id: Option<FlowId>,
        are_received: bool,
        orders: &mut Orders,
    ) -> Result<(), Error> {
        let Some(placement) = self.wholes.get(&spec.id).map(|whole| whole.placement) else {
            return Ok(());
        };
        let own = [spec.source, spec.destination];
        let stays =
            placement == Placement::Fixed || placement == Placement::Movable && self.works(own);
        let mut pairs = if stays { Vec::new() } else { self.working_pairs(&spec) };
        // The flows of one connection move together, and those of many spread over all pairs.
        let turn =
            mix(0, spec.connection.unwrap_or(spec.id).0.into()) as usize % pairs.len().max(1);
        pairs.rotate_left(turn);
        let packets = spec.bytes.div_ceil(spec.packet_len.into()) as usize;
        pairs.truncate(if placement == Placement::Striped { packets } else { 1 });
        pairs.extend(pairs.is_empty().then_some(own));

        let rate_of = |pair: &[HostId; 2]| {
            let rates =
                pair.map(|own| self.case.plan.tables.adapters[own.index()].link.nominal_rate());
            u128::from(rates[0].min(rates[1]).as_bps())
        };
        let (mut bytes_left, mut rate_left) = (spec.bytes, pairs.iter().map(rate_of).sum::<u128>());
        for (adapters, rate) in pairs.iter().map(|pair| (*pair, rate_of(pair))).collect::<Vec<_>>()
        {
            let bytes = (u128::from(bytes_left) * rate / rate_left) as u64;
            bytes_left -= bytes;
            rate_left -= rate;
            if bytes == 0 {
                continue;
            }
            let part = id.take().map_or_else(|| self.new_id(spec.id), Ok)?;
            let earlier =
                spec.after.and_then(|after| self.wholes.get(&after)).map(|own| &own.parts);
            let is_beside = |other: &&FlowId| self.parts[other].adapters[0] == adapters[0];
            let share = |rate: Rate| {
                (u128::from(rate.as_bps()) * u128::from(bytes)).div_ceil(spec.bytes.into())
            };
            let sent_before =
                (u128::from(spec.sent_before) * u128::from(bytes) / u128::from(spec.bytes)) as u64;
            orders.flows.push(FlowSpec {
                sent_before,
                id: part,
                source: adapters[0],
                destination: adapters[1],
                bytes,
                rate: spec.rate.map(|rate| Rate::bps(share(rate) as u64)),
                after: earlier.and_then(|parts| parts.iter().rfind(is_beside).copied()),
                ..spec
            });
            self.parts.insert(
                part,
                Part { whole: spec.id, adapters, bytes, sent_before, is_received: are_received },
            );
            if let Some(whole) = self.wholes.get_mut(&spec.id) {
                whole.parts.push(part);
                whole.unreceived += usize::from(!are_received);
            }
        }
        Ok(())
    }

    fn new_id(&mut self, whole: FlowId) -> Result<FlowId, Error> {
        let id = LAST_ID - self.owners.len() as u32;
        if f64::from(id) < MOST_FLOWS {
            let cause = format!(
                "the flows have been cut into over {} further parts, which is the limit",
                self.owners.len()
            );
            return Err(Error::failed(cause)
                .remedy("shorten `duration`, or give the traffic one `adapter`"));
        }
        self.owners.push(whole);
        Ok(FlowId(id))
    }

    /// Recalls each part that has a failed adapter, and for which there is a pair that works.
    fn recall(&mut self, orders: &mut Orders) {
        let mut stranded: Vec<_> = (self.parts.iter())
            .filter(|(_, part)| !self.works(part.adapters))
            .map(|(&id, part)| (part.whole, id, part.adapters[0]))
            .collect();
        stranded.sort_unstable();
        for (whole, part, source) in stranded {
            let Whole { spec, placement, .. } = self.wholes[&whole];

            if placement != Placement::Fixed && !self.working_pairs(&spec).is_empty() {
                orders.recalls.entry(source).or_default().push(part);
            }
        }
    }

    /// Removes and returns a part that has ended.
    fn remove(&mut self, id: FlowId) -> Option<(Part, &mut Whole)> {
        let part = self.parts.remove(&id)?;
        let whole = self.wholes.get_mut(&part.whole)?;
        whole.parts.retain(|other| *other != id);
        Some((part, whole))
    }

    /// Takes the adapters' `news` of parts and links, and adds what that means for whole flows to `events`.
    pub(super) fn on_news(
        &mut self,
        now: Time,
        news: FlowNews,
        events: &mut Vec<FlowEvent>,
        orders: &mut Orders,
    ) -> Result<(), Error> {
        match news {
            FlowNews::Link { adapter, is_up } => {
                let delay = self.case.plan.tables.adapters[0].paths.usual.base_rtt;
                self.changes.push_back((now + delay, adapter, is_up));
            }
            FlowNews::Recalled { flow, sent, acknowledged } => {
                let Some((part, whole)) = self.remove(flow) else { return Ok(()) };
                whole.unreceived -= usize::from(!part.is_received);
                let rest = FlowSpec {
                    bytes: part.bytes.saturating_sub(acknowledged).max(1),
                    sent_before: sent.max(part.sent_before).saturating_sub(acknowledged),
                    ..whole.spec
                };
                self.send(rest, None, part.is_received, orders)?;
            }
            FlowNews::Event(event) => self.on_event(event, events),
        }
        Ok(())
    }

    fn on_event(&mut self, event: FlowEvent, events: &mut Vec<FlowEvent>) {
        let Some(part) = self.parts.get_mut(&event.flow) else { return };
        let flow = part.whole;
        let Some(whole) = self.wholes.get_mut(&flow) else { return };
        let mut tell = |kind| events.push(FlowEvent { flow, kind, ..event });
        // Live, the sender's word can overtake the receiver's.
        let has_arrived = matches!(event.kind, FlowEventKind::Received | FlowEventKind::Completed);
        if has_arrived && !std::mem::replace(&mut part.is_received, true) {
            whole.unreceived -= 1;
            if whole.unreceived == 0 {
                tell(FlowEventKind::Received);
            }
        }
        match event.kind {
            FlowEventKind::Received => {}
            FlowEventKind::Corrupted => tell(event.kind),
            FlowEventKind::Completed => {
                if self.remove(event.flow).is_some_and(|(_, whole)| whole.parts.is_empty()) {
                    self.wholes.remove(&flow);
                    self.completed.push((flow, event.at));
                    tell(event.kind);
                }
            }
            FlowEventKind::Abandoned => {
                for part in self.wholes.remove(&flow).into_iter().flat_map(|whole| whole.parts) {
                    self.parts.remove(&part);
                }
                tell(event.kind);
            }
        }
    }

    /// Turns the adapters' `report` on parts into one on whole flows.
    pub(super) fn merge_parts(&self, report: &mut FlowReport) {
        for (id, outcome) in &mut report.outcomes {
            *id = self.owners.get(LAST_ID.wrapping_sub(id.0) as usize).copied().unwrap_or(*id);
            outcome.finished = None;
        }
        let finished = |&(id, at)| (id, FlowOutcome { finished: Some(at), watched_bytes: 0 });
        report.outcomes.extend(self.completed.iter().map(finished));
    }
}
