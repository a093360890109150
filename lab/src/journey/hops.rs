//! One packet's journey, hop by hop, for people and as JSON.

use std::fmt;

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{EgressState, Event, Note};
use xorfabric_proto::wire::ip;
use xorfabric_proto::{NodeId, Time};

use crate::units;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Trace {
    from: NodeId,
    to: Option<NodeId>,
    protocol: String,
    ports: Option<[u16; 2]>,
    bytes: u16,
    /// How the journey ended: `delivered`, `refused`, the reason of a drop, or `unknown`.
    outcome: String,
    steps: Vec<Step>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Step {
    /// The nanoseconds since the adapter took the packet.
    at_ns: u64,
    node: NodeId,
    event: String,
    /// The next node, if the step has one. `lane` is then the priority on the link to it.
    to: Option<NodeId>,
    lane: Option<usize>,
    text: String,
}

fn time(time: Time) -> String {
    units::time(time.as_nanos())
}

impl Trace {
    /// Returns the trace of a packet from its `notes`, or `None` unless they start where the packet entered the fabric.
    pub(crate) fn of(notes: &[Note]) -> Option<Self> {
        let first = notes.first()?;
        let Event::Entered { to, protocol, ports, len, .. } = first.event else { return None };
        let protocol = match protocol {
            ip::TCP => "tcp".into(),
            ip::UDP => "udp".into(),
            1 | 58 => "icmp".into(),
            other => other.to_string(),
        };
        let outcome = "unknown".into();
        let mut story =
            Self { from: first.node, to, protocol, ports, bytes: len, outcome, steps: Vec::new() };
        // `waiting` says since when the packet has been queued, and at which egress.
        let (mut waiting, mut is_withdrawn) = ((first.at, None::<EgressState>), false);
        for note in notes {
            let it = if note.is_of_group { "its coded frame: " } else { "" };
            let (event, way, text) = match note.event {
                Event::Entered { .. } => ("entered", None, "the adapter takes it".into()),
                Event::Queued { way, held, ahead, .. } => {
                    let was_withdrawn = std::mem::take(&mut is_withdrawn);
                    if was_withdrawn
                        && waiting.1.is_some_and(|old| (old.to, old.lane) == (way.to, way.lane))
                    {
                        continue;
                    }
                    waiting = (note.at, Some(way));
                    let (event, how) = match held {
                        _ if was_withdrawn => ("rerouted", "routed again,".into()),
                        Time::ZERO => ("queued", "routed".into()),
                        _ => ("queued", format!("after {} in the decoder, routed", time(held))),
                    };
                    let (ahead, paused) = (
                        units::size(ahead.into()),
                        if way.is_paused { ", which is paused" } else { "" },
                    );
                    (
                        event,
                        Some(way),
                        format!(
                            "{how} to {} on lane {}{paused}, behind {ahead}",
                            way.to,
                            way.lane.index()
                        ),
                    )
                }
                Event::Left(way, _) => {
                    let paused =
                        waiting.1.map_or(Time::ZERO, |old| way.paused_time - old.paused_time);
                    let wait = match (note.at - waiting.0, paused) {
                        (Time::ZERO, _) => "at once".into(),
                        (wait, Time::ZERO) => format!("after {}", time(wait)),
                        (wait, paused) => {
                            format!("after {}, of which {} paused", time(wait), time(paused))
                        }
                    };
                    ("left", Some(way), format!("sent to {} {wait}", way.to))
                }
                Event::Grouped(_, count) => {
                    ("coded", None, format!("drained in a group of {count}"))
                }
                Event::Withdrawn(_) => {
                    is_withdrawn = true;
                    continue;
                }
                Event::Refused => {
                    story.outcome = "refused".into();
                    ("refused", None, "REFUSED: the queue for its destination is full".into())
                }
                Event::Dropped(reason) => {
                    story.outcome = reason.name().into();
                    ("dropped", None, format!("DROPPED: {}", reason.name()))
                }
                Event::Delivered => {
                    story.outcome = "delivered".into();
                    ("delivered", None, "delivered".into())
                }
                _ => continue,
            };
            story.steps.push(Step {
                at_ns: (note.at - first.at).as_nanos(),
                node: note.node,
                event: event.into(),
                to: way.map(|way| way.to),
                lane: way.map(|way| way.lane.index()),
                text: format!("{it}{text}"),
            });
        }
        Some(story)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, protocol, bytes, outcome, .. } = self;
        let to = self.to.map_or("no node".into(), String::from);
        let ports = self.ports.map(|[from, to]| format!(" {from} -> {to}")).unwrap_or_default();
        writeln!(f, "{from} -> {to}, {protocol}{ports}, {bytes} bytes: {outcome}")?;
        for Step { at_ns, node, text, .. } in &self.steps {
            writeln!(f, "  {:>9}  {:<6} {text}", units::time(*at_ns), node.to_string())?;
        }
        match &outcome[..] {
            "unknown" => writeln!(
                f,
                "  It is still inside, or was fragmented, or was lost in a group or in the kernel."
            ),
            _ => Ok(()),
        }
    }
}
