//! The record of outages: when each began, was noticed and ended, and what it cost.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use xorfabric_proto::Time;
use xorfabric_proto::faults::{LinkId, Links, Report, Target};

use crate::counters::{Counters, DropReason};

/// The most outages that are kept. A persistent fabric forgets older ones, and no scenario has more.
const MOST_KEPT: usize = 10_000;

/// What began an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// A fault took the link or router down.
    Down,
    /// A fault made the link or router a black hole.
    Blackhole,
    /// One of the link's interfaces went down.
    NoCarrier,
    /// The link fell silent by itself. When it did is not known, so the outage starts when it was detected.
    Silence,
}

/// One failure of a link or a router. Its times count from the start of the traffic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outage {
    /// The link or router that failed.
    #[serde(flatten)]
    pub target: Target,
    /// What began the outage.
    pub cause: Cause,
    /// When the outage began.
    pub start_ns: u64,
    /// When a node detected the outage.
    pub detected_ns: Option<u64>,
    /// When the link or router worked again.
    pub repaired_ns: Option<u64>,
    /// The time from the outage's start until all hosts that could reach each other could again: by new tables, or
    /// after the repair. It is `None` until then.
    pub length_ns: Option<u64>,
    /// The number of packets that the outage has cost.
    pub lost: u64,
    /// For how long all adapters were held for new tables, after the outage's start and after its repair.
    pub held_ns: u64,
    /// The number of packets that the adapters refused while they were held.
    pub refused: u64,
    /// The most ordered pairs of hosts on working routers that had no route during the outage.
    pub unreachable_pairs: usize,
}

#[derive(Clone)]
struct Entry {
    outage: Outage,
    links: Vec<LinkId>,
    unreachable_before: usize,
    /// Whether the target is repaired and its links are in use again.
    is_over: bool,
}

/// The state of the fabric against which the ledger reviews its outages.
pub(super) struct Situation<'a> {
    pub(super) now: Time,
    pub(super) report: &'a Report,
    /// Whether adapters are held for a swap.
    pub(super) is_swapping: bool,
    /// Whether the daemon has yet to answer the report.
    pub(super) is_waiting: bool,
    pub(super) unreachable_pairs: usize,
    pub(super) has_failed: &'a dyn Fn(LinkId) -> bool,
    /// Returns the number of packets that have been lost at both ends of a link so far.
    pub(super) lost_at: &'a dyn Fn(LinkId) -> u64,
    /// For how long adapters have been held so far.
    pub(super) held: Time,
    pub(super) counters: Counters,
}

#[derive(Clone, Default)]
pub(super) struct Ledger {
    entries: VecDeque<Entry>,
    /// The losses of each link that have been booked. `counted` and `held` are the booked totals of the fabric.
    counted_at: BTreeMap<LinkId, u64>,
    counted: Counters,
    held: Time,
}

impl Ledger {
    pub(super) fn open(
        &mut self,
        target: Target,
        links: Vec<LinkId>,
        cause: Cause,
        at: Time,
        unreachable_before: usize,
    ) {
        let outage = Outage {
            target,
            cause,
            start_ns: at.as_nanos(),
            detected_ns: None,
            repaired_ns: None,
            length_ns: None,
            lost: 0,
            held_ns: 0,
            refused: 0,
            unreachable_pairs: 0,
        };
        if self.entries.len() >= MOST_KEPT
            && let Some(oldest) = self.entries.iter().position(|e| e.is_over)
        {
            self.entries.remove(oldest);
        }
        self.entries.push_back(Entry { outage, links, unreachable_before, is_over: false });
    }

    fn current(&mut self) -> impl DoubleEndedIterator<Item = &mut Entry> {
        self.entries.iter_mut().filter(|entry| !entry.is_over)
    }

    /// Notes the repair of `target`, if it had failed for one of these `causes`.
    pub(super) fn repair(&mut self, target: Target, causes: &[Cause], at: Time) {
        for Entry { outage, .. } in self.current() {
            if outage.target == target && causes.contains(&outage.cause) {
                outage.repaired_ns.get_or_insert(at.as_nanos());
            }
        }
    }

    /// Notes that from `at` on, the nodes see exactly these links as `failed`. Hellos can detect a failure up to `lag`
    /// after its repair.
    pub(super) fn notice(&mut self, failed: &Links, at: Time, lag: Time, unreachable_pairs: usize) {
        for entry in self.entries.iter_mut().filter(|entry| entry.outage.detected_ns.is_none()) {
            let is_recent =
                entry.outage.repaired_ns.is_some_and(|repair| at <= Time::nanos(repair) + lag);
            if is_recent && entry.links.iter().any(|link| failed.contains(link)) {
                (entry.is_over, entry.outage.length_ns) = (false, None);
            }
        }
        let mut unexplained = failed.clone();
        for Entry { outage, links, .. } in self.current() {
            links.iter().for_each(|link| _ = unexplained.remove(link));
            if links.iter().any(|link| failed.contains(link)) {
                outage.detected_ns.get_or_insert(at.as_nanos().max(outage.start_ns));
            } else if outage.cause == Cause::Silence {
                outage.repaired_ns.get_or_insert(at.as_nanos());
            }
        }
        for link in unexplained {
            self.open(Target::Link(link), vec![link], Cause::Silence, at, unreachable_pairs);
            self.entries
                .back_mut()
                .into_iter()
                .for_each(|new| new.outage.detected_ns = Some(at.as_nanos()));
        }
    }

    /// Books the losses since the last review, and ends the outages that are over. A loss at a link goes to that link's
    /// latest outage. A loss that any outage may have caused goes to the latest of all.
    pub(super) fn review(&mut self, situation: &Situation) {
        // The counts may be what other processes claim.
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        let Situation { report, counters: Counters { drops, refused, .. }, .. } = situation;
        let before = std::mem::replace(&mut self.counted, situation.counters.clone());
        let held = situation.held - std::mem::replace(&mut self.held, situation.held);
        let changed_at =
            |entry: &&mut Entry| entry.outage.repaired_ns.unwrap_or(entry.outage.start_ns);
        if held > Time::ZERO
            && let Some(Entry { outage, .. }) = self.entries.iter_mut().max_by_key(changed_at)
        {
            outage.held_ns += held.as_nanos();
            add(&mut outage.refused, refused.saturating_sub(before.refused));
        }
        let new = |reason| drops[reason].saturating_sub(before.drops[reason]);
        let mut unroutable = new(DropReason::NoRoute);
        let (mut astray, undecodable) = (new(DropReason::Ttl), new(DropReason::Undecodable));
        // A decoder can give up long after the cause. Where no link loses by chance, that was a fault.
        match self.entries.back_mut().filter(|_| drops[DropReason::LinkLoss] == 0) {
            Some(latest) => add(&mut latest.outage.lost, undecodable),
            None => add(&mut astray, undecodable),
        }
        let is_avoided =
            |link: &LinkId| report.installed.last().is_some_and(|all| all.contains(link));
        let is_doubted =
            |link: &LinkId| report.down.contains(link) || report.suspected.contains(link);

        let is_any_open = self.entries.iter().any(|entry| entry.outage.length_ns.is_none());
        for entry in self.entries.iter_mut().rev().filter(|entry| !entry.is_over) {
            let Entry { outage, links, .. } = entry;
            for &link in &*links {
                let lost = (situation.lost_at)(link);
                add(
                    &mut outage.lost,
                    lost.saturating_sub(self.counted_at.insert(link, lost).unwrap_or(0)),
                );
            }
            // After further faults, a link that was only suspected may be needed again.
            if outage.repaired_ns.is_none() && !links.iter().all(is_avoided) {
                outage.length_ns = None;
            }
            if outage.length_ns.is_none() {
                add(&mut outage.lost, std::mem::take(&mut astray));
                outage.unreachable_pairs =
                    outage.unreachable_pairs.max(situation.unreachable_pairs);
            }
            let cuts_off = links.iter().any(|link| link.ends()[1].host().is_some());
            if outage.length_ns.is_none()
                || cuts_off
                || !is_any_open && situation.unreachable_pairs > 0
            {
                add(&mut outage.lost, std::mem::take(&mut unroutable));
            }

            let is_back = |link: &LinkId| !is_doubted(link) && !is_avoided(link);
            let is_in_use = outage.repaired_ns.is_some()
                && links.iter().all(|link| is_back(link) || (situation.has_failed)(*link));
            entry.is_over = is_in_use && !situation.is_waiting;
            let is_routed_around = links.iter().all(is_avoided)
                && situation.unreachable_pairs <= entry.unreachable_before;
            if (is_in_use || is_routed_around) && !situation.is_swapping || entry.is_over {
                outage
                    .length_ns
                    .get_or_insert(situation.now.as_nanos().saturating_sub(outage.start_ns));
            }
        }
    }

    pub(super) fn into_outages(self) -> Vec<Outage> {
        self.entries.into_iter().map(|entry| entry.outage).collect()
    }
}
