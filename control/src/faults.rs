//! Turns `[[fault]]` entries into the script that an engine runs, and finds the states that the script reaches.

use xorfabric_proto::faults::{Condition, Conditions, Fault, Links, Target};
use xorfabric_proto::{Invalid, Time, settings};

use crate::topology::Topology;

/// The most `[[fault]]` entries. The limit exists because each state gets its own tables and proof
/// before anything runs.
const MOST_FAULTS: usize = 10_000;

/// Returns the faults sorted by time. Faults with the same time keep the order of the file.
pub(crate) fn script(
    written: &[settings::Fault],
    topology: &Topology,
    warnings: &mut Vec<String>,
) -> Result<Vec<Fault>, Invalid> {
    if written.len() > MOST_FAULTS {
        let cause = format!("there are more than the limit of {MOST_FAULTS} entries");
        return Err(Invalid::new("fault", cause, "split the experiment"));
    }
    let read = |(index, fault): (usize, &settings::Fault)| {
        Ok(Fault::new(target(&format!("fault[{index}]"), fault, topology)?, fault.action, fault.at))
    };
    let mut script = written.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
    script.sort_by_key(|fault| fault.at);
    let mut conditions = Conditions::default();
    for Fault { target, action, at, .. } in &script {
        if conditions.set(*target, *action) == *action {
            warnings
                .push(format!("the fault at {at} changes nothing: {target} itself is `{action}` already, and an `up` undoes only \
 the faults of its own `link` or `router`"));
        }
    }
    Ok(script)
}

fn target(key: &str, fault: &settings::Fault, topology: &Topology) -> Result<Target, Invalid> {
    let remedy = r#"give either `link = ["r0", "r1"]` or `router = "r5"`"#;
    match (fault.link.as_deref(), &fault.router) {
        (Some([a, b]), None) => {
            topology.find_link(&format!("{key}.link"), [a, b]).map(Target::Link)
        }
        (Some(_), None) => Err(Invalid::new(format!("{key}.link"), "a link has two ends", remedy)),
        (None, Some(name)) => {
            let key = format!("{key}.router");
            let node = topology.find_node(&key, name)?;
            let remedy = "to cut off a host, name its `link`";
            (node.router().map(|_| Target::Router(node)))
                .ok_or_else(|| Invalid::new(key, format!("{node} is not a router"), remedy))
        }
        _ => Err(Invalid::new(key, "a fault hits one link or one router", remedy)),
    }
}

/// Returns a warning if, during the run, a host loses one of several links. The flows on that link do
/// not move to another.
pub(crate) fn stranded_flows(states: &[(Time, Links)], topology: &Topology) -> Option<String> {
    let owners = topology.owners();
    let has_several = |owner| owners.iter().filter(|&&other| other == owner).count() > 1;
    let later = states.iter().filter(|(at, _)| *at > Time::ZERO);
    let host = (later.flat_map(|(_, failed)| failed.difference(&states[0].1)))
        .filter_map(|link| Some(owners[link.ends()[1].host()?.index()]))
        .find(|&owner| has_several(owner))?;
    Some(format!("a fault takes a link from {host}, and its flows do not move to its other links"))
}

/// Returns each set of failed links that `script` leads to, with the time at which it first occurs. The first set is
/// the state at time zero.
pub(crate) fn states(script: &[Fault], topology: &Topology) -> Vec<(Time, Links)> {
    let (mut conditions, mut states) = (Conditions::default(), Vec::new());
    if script.first().is_none_or(|first| first.at > Time::ZERO) {
        states.push((Time::ZERO, Links::new()));
    }
    for at_once in script.chunk_by(|a, b| a.at == b.at) {
        at_once.iter().for_each(|fault| _ = conditions.set(fault.target, fault.action));
        let failed =
            topology.links().filter(|&link| conditions.of(link) != Condition::Up).collect();
        if states.iter().all(|(_, known)| *known != failed) {
            states.push((at_once[0].at, failed));
        }
    }
    states
}
