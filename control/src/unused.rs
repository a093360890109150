//! Warnings for the keys of a scenario that have no effect beside its other keys.
//!
//! Such keys are not an error, since a sweep may vary the key that switches their mechanism on.

use xorfabric_proto::Time;
use xorfabric_proto::settings::{Drain, FlowControlKind, Settings};
use xorfabric_proto::table::Tables;

/// Returns a warning for each key of the `written` settings that has no effect on the resulting `tables`. `budget` is
/// the default delay budget of coding and repair.
pub(crate) fn warnings(written: &Settings, tables: &Tables, budget: Time) -> Vec<String> {
    let defaults = Settings::default();
    let Settings { topology, routing, flow_control, coding, repair, telemetry, .. } = written;
    let common = &tables.common;
    let has_own_budget = |own: Option<Time>| own.is_some_and(|own| own != budget);
    let is_coding = coding.drain != Drain::Off;
    let is_lossless = !common.lossless.is_empty();
    let has_router_link = (tables.routers.iter().flat_map(|router| &router.ports))
        .any(|port| port.peer.router().is_some());
    let has_idle_loss_control =
        tables.ports().any(|port| port.link.loss_control && port.link.loss == 0.0);

    let mut warnings = Vec::new();
    let mut check = |key: &str, is_given: bool, has_effect: bool, need: &str| {
        if is_given && !has_effect {
            warnings.push(format!("{key} has no effect without {need}"));
        }
    };
    let sections = [
        (
            "rate_control",
            &written.rate_control.keys,
            crate::rccc::sender_algorithm(&written.rate_control.algorithm),
        ),
        ("routing", &routing.keys, &routing.algorithm),
        ("queue", &written.queue.keys, written.queue.policy.as_deref().unwrap_or_default()),
    ];
    for (section, keys, chosen) in sections {
        for (name, keys) in keys {
            check(
                &format!("`[{section}.{name}]`"),
                !keys.is_empty(),
                name == chosen,
                &format!("choosing `{name}`"),
            );
        }
    }
    check(
        "queue.priority",
        !common.priority.is_empty(),
        common.lanes.data().iter().count() > common.lanes.per_class(),
        "a second class",
    );
    check("topology.loss", topology.loss > 0.0, has_router_link, "a link between routers");
    check("a link's loss_control", has_idle_loss_control, false, "`loss`");
    check(
        "routing.hello_misses",
        routing.hello_misses != defaults.routing.hello_misses,
        common.hellos.is_some(),
        "hellos",
    );
    check(
        "flow_control.lossless",
        flow_control.lossless.as_ref().is_some_and(|classes| !classes.is_empty()),
        flow_control.kind.can_be_lossless(),
        "flow control that pauses, or credits",
    );
    check(
        "flow_control.header_buffer",
        flow_control.header_buffer.is_some(),
        flow_control.kind == FlowControlKind::Trim,
        "`kind = \"trim\"`",
    );
    check("flow_control.xoff", flow_control.xoff.is_some(), is_lossless, "a lossless class");
    check("flow_control.xon", flow_control.xon.is_some(), is_lossless, "a lossless class");
    check(
        "flow_control.headroom",
        flow_control.headroom.is_some(),
        is_lossless && flow_control.kind != FlowControlKind::Credit,
        "a class that is paused",
    );
    check(
        "rate_control.ack_priority",
        written.rate_control.ack_priority,
        common.rate_control.is_some(),
        "an algorithm",
    );
    check("coding.group", coding.group.is_some(), is_coding, "`coding.drain`");
    check("coding.greedy", coding.greedy, is_coding, "`coding.drain`");
    check("coding.budget", has_own_budget(coding.budget), is_coding, "`coding.drain`");
    check(
        "coding.protect",
        coding.protect,
        matches!(coding.drain, Drain::Xor | Drain::Segment),
        "`xor` or `segment`",
    );
    check(
        "repair.budget",
        has_own_budget(repair.budget),
        common
            .parity
            .map(|own| own.repair)
            .or(common.repair)
            .is_some_and(|own| own.packets.is_none()),
        "`repair.segment = \"dynamic\"`",
    );
    let has_parity = common.parity.is_some();
    check("repair.paths", repair.paths != defaults.repair.paths, has_parity, "`repair.segment`");
    check(
        "repair.scheme",
        repair.scheme != defaults.repair.scheme,
        has_parity,
        "several `repair.paths`",
    );
    check(
        "telemetry.udp_port",
        telemetry.udp_port != defaults.telemetry.udp_port,
        common.int_md().is_some(),
        "INT",
    );
    check(
        "telemetry.report_every",
        telemetry.report_every != defaults.telemetry.report_every,
        telemetry.collector.is_some(),
        "a `collector`",
    );
    warnings
}
