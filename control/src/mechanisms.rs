//! The settings of registered transports, of the queue policy, and of strict priority.

use xorfabric_proto::planning::NodeMechanisms;
use xorfabric_proto::settings::{MechanismKeys, Settings};
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::flow::MOST_TRANSPORTS;
use xorfabric_proto::{HostId, Invalid};

use crate::usual::resolve_keys;

/// Checks each transport that has `keys` for all adapters, and gives it a number in the tables.
pub(crate) fn set_transports(
    keys: &mut MechanismKeys,
    tables: &mut Tables,
    nodes: &dyn NodeMechanisms,
) -> Result<(), Invalid> {
    if keys.len() >= MOST_TRANSPORTS {
        let cause = format!("with go-back-N, these are more than the limit of {MOST_TRANSPORTS}");
        return Err(Invalid::new("transport", cause, "use fewer in one run"));
    }
    for name in Vec::from_iter(keys.keys().cloned()) {
        let chosen =
            resolve_keys(keys, &name, tables.adapters.iter().enumerate(), |keys, (host, port)| {
                nodes.transport(&name, keys, &tables.common, HostId::new(host), port)
            })?;
        tables.common.transports.push(chosen);
    }
    Ok(())
}

/// Checks `[queue]`, and puts its priorities and its policy into the tables. The buffers must be in place.
pub(crate) fn set_queues(
    settings: &mut Settings,
    tables: &mut Tables,
    nodes: &dyn NodeMechanisms,
) -> Result<(), Invalid> {
    let queue = &mut settings.queue;
    let classes = settings.flow_control.classes.as_deref().unwrap_or_default();
    for (at, class) in queue.priority.iter().enumerate() {
        if !classes.contains(class) || queue.priority[..at].contains(class) {
            let cause =
                format!("class {class} is listed twice, or is not among the classes, {classes:?}");
            return Err(Invalid::new(
                "queue.priority",
                cause,
                "list some of `flow_control.classes`, each once",
            ));
        }
    }
    tables.common.priority.clone_from(&queue.priority);
    let Some(name) = &queue.policy else { return Ok(()) };
    let [_, known] = nodes.names();
    if known.is_empty() {
        let remedy = "leave it out, or use a program that has registered the policy";
        return Err(Invalid::new(
            "queue.policy",
            format!("this program has no policy `{name}`"),
            remedy,
        ));
    } else if !known.contains(&&name[..]) {
        return Err(Invalid::unknown("queue.policy", "policy", name, &known));
    }
    let ports = tables.routers.iter().flat_map(|router| &router.ports);
    let chosen = resolve_keys(&mut queue.keys, name, ports, |keys, port| {
        nodes.queue_policy(name, keys, &tables.common, port)
    })?;
    tables.common.queue_policy = Some(chosen);
    Ok(())
}
