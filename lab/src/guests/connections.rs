//! The rate of TCP connections beyond which a guest, and not the fabric, sets their FCTs.

use std::collections::{BTreeMap, VecDeque};

use xorfabric_proto::Time;

use crate::traffic::FlowList;

/// A connection costs each of its guests up to 2.5 µs, for reads of the clock and a call that fails. At this rate a
/// guest is busy for more than half of the time.
const MOST_CONNECTIONS: usize = 250;
const WINDOW: Time = Time::millis(1);

/// Returns why the FCTs of these flows cannot be trusted, if some guest has too many of them in a short time.
pub(crate) fn too_many_connections(flow_list: &FlowList) -> Option<String> {
    let mut recent = BTreeMap::<_, VecDeque<Time>>::new();
    for flow in flow_list.flows.iter().filter(|flow| flow_list.congestion(flow).is_some()) {
        for host in flow.adapters {
            let starts = recent.entry(host).or_default();
            while starts.pop_front_if(|start| *start + WINDOW <= flow.start).is_some() {}
            starts.push_back(flow.start);
            if starts.len() > MOST_CONNECTIONS {
                return Some(format!(
                    "the guest of {host} has more than {MOST_CONNECTIONS} new TCP connections in {WINDOW}, so their FCTs show that guest's own speed; spread them over more hosts, or use `reliable`"
                ));
            }
        }
    }
    None
}
