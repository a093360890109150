//! htsim's connection matrices: flows, the triggers that start them, and failed links.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use xorfabric_proto::Time;

use super::flow_list::{Hosts, Listed, PACKET_BYTES, TimeUnit, size};
use super::text::{Row, counted};
use super::{Reading, Scale, Text, Unit};
use crate::Error;

const TRIGGER_FORMS: &str =
    "write `trigger id 1 oneshot`, `trigger id 1 multishot` or `trigger id 1 barrier count 4`";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TriggerKind {
    /// Each firing starts the next flow.
    Multishot,
    /// The firing with this number starts all flows. A `oneshot` is a barrier of one.
    Barrier(usize),
}

#[derive(Debug)]
pub(crate) struct Trigger {
    pub(crate) id: u64,
    pub(crate) kind: TriggerKind,
    /// The indices of the flows that the trigger starts.
    pub(crate) flows: Vec<usize>,
}

/// How a flow depends on others. Triggers are known by their indices.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wiring {
    pub(crate) started_by: Option<usize>,
    pub(crate) on_completed: Option<usize>,
    pub(crate) on_received: Option<usize>,
    /// The id of the connection on which the flow is a message.
    pub(crate) connection: Option<u64>,
    /// Where the flow is in the file.
    pub(crate) span: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Matrix {
    pub(crate) text: Arc<Text>,
    /// The flows, and the wiring of each. A flow of 0 bytes is to send for as long as the traffic lasts.
    pub(crate) flows: Vec<Listed>,
    pub(crate) wirings: Vec<Wiring>,
    pub(crate) triggers: Vec<Trigger>,
}

/// A level of htsim's fat-tree, from the hosts up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Tor,
    Aggregation,
    Core,
}

/// A link that is down from the start: the one with the number `link` at a `switch` of a `tier`.
pub(crate) struct Failure<'a> {
    pub(crate) row: Row<'a>,
    pub(crate) tier: Tier,
    pub(crate) switch: usize,
    pub(crate) link: usize,
}

fn is_trigger(row: &Row) -> bool {
    row.says(0, "trigger")
}

fn is_failure(row: &Row) -> bool {
    row.says(0, "failure")
}

/// Returns the number that follows the word `key` in `row`.
fn value_of(row: &Row, key: &str) -> Result<u64, Error> {
    let at = (1..row.fields.len()).find(|&at| row.says(at, key)).unwrap_or(row.fields.len());
    row.whole(at + 1, &format!("`{key}`"))
}

fn trigger(row: &Row) -> Result<Trigger, Error> {
    let has = |word| (1..row.fields.len()).any(|at| row.says(at, word));
    let kind = match row.fields.len() {
        4 if has("oneshot") => TriggerKind::Barrier(1),
        4 if has("multishot") => TriggerKind::Multishot,
        6 if has("barrier") && value_of(row, "count")? > 0 => {
            TriggerKind::Barrier(value_of(row, "count")? as usize)
        }
        _ => return Err(row.refuse("this is no trigger", TRIGGER_FORMS)),
    };
    Ok(Trigger { id: value_of(row, "id")?, kind, flows: Vec::new() })
}

/// Reads the lines of flows.
struct Connections<'a> {
    hosts: Hosts<'a>,
    scale: Scale,
    unit: f64,
    time_unit: Option<TimeUnit>,
    /// The index of each trigger, by its id.
    triggers: BTreeMap<u64, usize>,
    /// The place of the first flow with a `prio`.
    with_priority: Option<String>,
}

impl Connections<'_> {
    fn trigger(&self, row: &Row, at: usize) -> Result<usize, Error> {
        let id = row.whole(at, "trigger")?;
        let unknown = || row.refuse(format!("there is no trigger {id}"), TRIGGER_FORMS);
        self.triggers.get(&id).copied().ok_or_else(unknown)
    }

    fn start(&self, row: &Row, at: usize) -> Result<Time, Error> {
        let is_zero = row.number(at, "start")? == 0.0;
        let unit = self.time_unit.or(is_zero.then_some(TimeUnit::S)).ok_or_else(|| {
            let cause =
                "`start` is picoseconds in some of htsim's programs, and microseconds in others";
            row.refuse(cause, "set `flows.time_unit` to \"ps\" or \"us\"")
        })?;
        Ok(self.scale.time(unit.read(row, at, "start")?))
    }

    fn read(&mut self, row: &Row) -> Result<(Listed, Wiring), Error> {
        let is_key = |field: &&str| field.starts_with(char::is_alphabetic);
        let mut at = row.fields.iter().position(is_key).unwrap_or(row.fields.len());
        let pair = row.fields[..at].concat();
        let (from, to) = pair
            .split_once("->")
            .ok_or_else(|| row.refuse("this is no connection", "start it as in `0->13`"))?;
        let numbers = [row.whole_in(from, "source")?, row.whole_in(to, "destination")?];
        let ends = self.hosts.find(row, numbers)?;
        let mut wiring = Wiring { span: row.span.clone(), ..Wiring::default() };
        let (mut bytes, mut start, mut id, mut is_message) = (None, None, None, false);
        let mut seen = Vec::new();
        while let Some(key) = row.fields.get(at).map(|key| key.to_lowercase()) {
            let value = at + 1;
            at += 2;
            match &key[..] {
                _ if seen.contains(&key) => {
                    return Err(row.refuse(format!("it has `{key}` twice"), "keep one"));
                }
                "size" if row.whole(value, "size")? == 0 => bytes = Some(0),
                "size" => bytes = Some(size(row, value, self.unit)?),
                "start" => start = Some(self.start(row, value)?),
                "id" => id = Some(row.whole(value, "id")?),
                "trigger" => wiring.started_by = Some(self.trigger(row, value)?),
                "send_done_trigger" => wiring.on_completed = Some(self.trigger(row, value)?),
                "recv_done_trigger" => wiring.on_received = Some(self.trigger(row, value)?),
                "prio" => {
                    row.whole(value, "priority")?;
                    self.with_priority.get_or_insert_with(|| row.place());
                }
                "msg" => {
                    is_message = true;
                    // The message's own number may be left out.
                    at -= usize::from(row.fields.get(value).is_none_or(is_key));
                }
                other => {
                    let remedy = "a flow may have `id`, `msg`, `size`, `start`, `trigger`, `send_done_trigger`, `recv_done_trigger` and `prio`";
                    return Err(row.refuse(format!("`{other}` cannot be imported"), remedy));
                }
            }
            seen.push(key);
        }
        wiring.connection = id.filter(|_| is_message);
        let Some(bytes) = bytes.filter(|_| start.is_some() != wiring.started_by.is_some()) else {
            let cause = "it needs a `size`, and a `start` or a `trigger` but not both";
            return Err(row.refuse(cause, "write, for example, `0->13 start 0 size 2000000`"));
        };
        let start = start.unwrap_or_default();
        Ok((Listed { ends, class: None, port: None, bytes, start, stop: Time::NEVER }, wiring))
    }
}

impl Matrix {
    /// Returns whether `text` is meant as a connection matrix.
    pub(crate) fn is_form_of(text: &Text) -> bool {
        text.rows().take(4).any(|row| {
            !row.is_heading()
                && (row.says(0, "connections") || row.fields.iter().any(|own| own.contains("->")))
        })
    }

    pub(crate) fn read(
        text: &Arc<Text>,
        host_count: usize,
        scale: Scale,
        reading: &mut Reading,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        if reading.columns.is_some() {
            warnings
                .push(format!("{}: `flows.columns` has no effect on a matrix of htsim", text.name));
        }
        let mut rows = text.rows().filter(|row| !is_trigger(row) && !is_failure(row)).peekable();
        let mut declaring = None;
        while let Some(row) =
            rows.next_if(|row| row.is_heading() || row.fields[0].starts_with(char::is_alphabetic))
        {
            let count = if row.is_heading() { continue } else { row.whole(1, "count")? };
            let found = |is_one: fn(&Row) -> bool| text.rows().filter(is_one).count() as u64;
            match &row.fields[0].to_lowercase()[..] {
                "connections" => declaring = Some((row, count)),
                "nodes" if count != host_count as u64 => warnings.push(format!(
                    "{}: it is for {count} hosts, and the topology has {host_count}",
                    row.place()
                )),
                "nodes" => {}
                "triggers" if count == found(is_trigger) => {}
                "failures" if count == found(is_failure) => {}
                what @ ("triggers" | "failures") => {
                    let found = found(if what == "triggers" { is_trigger } else { is_failure });
                    let cause = format!("it declares {count} {what}, but {found} follow");
                    return Err(row.refuse(cause, "correct the count, or restore the rest"));
                }
                _ => {
                    let remedy = "the counts are `Nodes`, `Connections`, `Triggers` and `Failures`";
                    return Err(
                        row.refuse(format!("`{}` cannot be imported", row.fields[0]), remedy)
                    );
                }
            }
        }
        let all = || rows.clone().next().map(|first| (first, rows.clone().count() as u64));
        let (declaring, count) = (declaring.or_else(all).filter(|(_, count)| *count > 0))
            .ok_or_else(|| text.lacks("flows", "a line is `0->13 start 0 size 2000000`"))?;
        let mut matrix = Self {
            text: text.clone(),
            flows: Vec::new(),
            wirings: Vec::new(),
            triggers: Vec::new(),
        };
        let mut connections = Connections {
            hosts: Hosts { count: host_count, numbers: None },
            scale,
            unit: reading.unit_bytes(text, Unit::Bytes, PACKET_BYTES, warnings)?,
            time_unit: reading.time_unit,
            triggers: BTreeMap::new(),
            with_priority: None,
        };
        for row in text.rows().filter(is_trigger) {
            let trigger = trigger(&row)?;
            if connections.triggers.insert(trigger.id, matrix.triggers.len()).is_some() {
                return Err(row.refuse(format!("trigger {} comes twice", trigger.id), "keep one"));
            }
            matrix.triggers.push(trigger);
        }
        let mut ends_of = BTreeMap::new();
        counted((&declaring, count), "connections", rows, warnings, |row| {
            let (flow, wiring) = connections.read(&row)?;
            if wiring
                .connection
                .is_some_and(|id| *ends_of.entry(id).or_insert(flow.ends) != flow.ends)
            {
                let cause = "an earlier message with this `id` is between other hosts";
                return Err(row.refuse(cause, "give each connection an `id` of its own"));
            }
            if let Some(trigger) = wiring.started_by {
                matrix.triggers[trigger].flows.push(matrix.flows.len());
            }
            matrix.flows.push(flow);
            matrix.wirings.push(wiring);
            Ok(())
        })?;
        warnings.extend(connections.with_priority.map(|place| {
            format!("{place}: `prio` has no effect, since an adapter serves its flows in turn")
        }));
        Ok(matrix)
    }

    /// Returns whether any flow waits for another.
    pub(crate) fn has_dependencies(&self) -> bool {
        self.wirings.iter().any(|own| own.started_by.is_some() || own.connection.is_some())
    }

    /// Returns the failed links that the matrix in `text` lists.
    pub(crate) fn failures(text: &Text) -> Result<Vec<Failure<'_>>, Error> {
        let read = |row| {
            let tiers = [("tor", Tier::Tor), ("agg", Tier::Aggregation), ("core", Tier::Core)];
            let has = |row: &Row, word| (1..row.fields.len()).any(|at| row.says(at, word));
            let Some((_, tier)) = tiers.into_iter().find(|(name, _)| has(&row, name)) else {
                let remedy =
                    "write `failure switch_type AGG switch_id 0 link_id 1`, with TOR, AGG or CORE";
                return Err(row.refuse("this is no failure", remedy));
            };
            let switch = value_of(&row, "switch_id")? as usize;
            Ok(Failure { tier, switch, link: value_of(&row, "link_id")? as usize, row })
        };
        text.rows().filter(is_failure).map(read).collect()
    }
}
