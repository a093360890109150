//! Turns `[[fault]]` entries into the script that an engine runs, and finds the states that the script reaches.

use xorfabric_proto::faults::{Condition, Conditions, Degradation, Fault, Links, Target};
use xorfabric_proto::table::Link;
use xorfabric_proto::{Invalid, Rate, Time, settings};

use crate::topology::{Topology, check_link, loss_of_half};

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
        let key = format!("fault[{index}]");
        let target = target(&key, fault, topology)?;
        let degradation = degradation(&key, fault, target, topology)?;
        Ok(Fault { degradation, ..Fault::new(target, fault.action, fault.at) })
    };
    let mut script = written.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
    script.sort_by_key(|fault| fault.at);
    let mut conditions = Conditions::default();
    for Fault { target, action, at, .. } in &script {
        if conditions.set(*target, *action) == *action && *action != Condition::Degrade {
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
            let link = topology.find_link(&format!("{key}.link"), [a, b])?;
            // A fault of a link between hosts hits both its halves.
            let router = link.ends()[0];
            let is_relayed = topology.relays.contains(router);
            Ok(if is_relayed { Target::Router(router) } else { Target::Link(link) })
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

/// Returns how the `fault` at `key` degrades the links of its `target`, which is not at all under another action.
fn degradation(
    key: &str,
    fault: &settings::Fault,
    target: Target,
    topology: &Topology,
) -> Result<Degradation, Invalid> {
    let degradation =
        Degradation { rate: fault.rate, loss: fault.loss.unwrap_or(0.0), is_inbound: false };
    let given = fault.rate.map(|_| "rate").or(fault.loss.map(|_| "loss"));
    match (fault.action == Condition::Degrade, given) {
        (false, None) => return Ok(degradation),
        (false, Some(given)) => {
            let cause = format!("it has no meaning for `{}`", fault.action);
            return Err(Invalid::new(
                format!("{key}.{given}"),
                cause,
                "set `action = \"degrade\"`, or leave it out",
            ));
        }
        (true, None) => {
            let remedy = "add a `rate` such as \"25Gbit\", or a `loss` such as 0.01";
            return Err(Invalid::new(
                format!("{key}.action"),
                "nothing says how the link gets worse",
                remedy,
            ));
        }
        (true, Some(_)) => {}
    }
    let link = Link::new(0, fault.rate.unwrap_or(Rate::UNLIMITED), Time::ZERO);
    check_link(&format!("{key}."), &Link { loss: degradation.loss, ..link })?;
    let router = match target {
        Target::Link(link) => link.ends()[0],
        Target::Router(router) => router,
    };
    let ports = topology.routers[router.position(0)].iter();
    let own = ports.filter(|port| target.covers([router, port.peer].into()));
    let is_relay = topology.relays.contains(router);
    let rate = |link: &Link| if is_relay { link.reversed() } else { link.slower().reversed() }.rate;
    match (fault.rate, own.map(|port| rate(&port.link)).max()) {
        (Some(rate), Some(fastest)) if rate > fastest => Err(Invalid::new(
            format!("{key}.rate"),
            format!("{rate} is more than it has without the fault"),
            format!("give at most {fastest}"),
        )),
        _ if is_relay => Ok(Degradation {
            loss: loss_of_half(degradation.loss),
            is_inbound: true,
            ..degradation
        }),
        _ => Ok(degradation),
    }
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
