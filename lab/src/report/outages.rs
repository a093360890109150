//! The table of outages.

use xorfabric_dataplane::{Cause, Outage, Snapshot};

use super::{table, units};

/// A table of so many of the latest. JSON has them all.
const SHOWN: usize = 20;

/// What failed in a fabric and what that cost, after an empty line; or nothing if nothing did.
pub(crate) fn outages(title: &str, snapshot: &Snapshot) -> String {
    let Snapshot { outages, fabric, .. } = snapshot;
    let mut text = String::new();
    if !outages.is_empty() {
        let header = [
            title,
            "cause",
            "start",
            "noticed after",
            "length",
            "repaired at",
            "lost",
            "pairs cut off",
        ];
        let hidden = outages.len().saturating_sub(SHOWN);
        text = format!("\n{}", table(2, &header, outages[hidden..].iter().map(row)));
        if hidden > 0 {
            text += &format!("`--json` also has the {hidden} before these.\n");
        }
    }
    if fabric.table_swaps > 0 {
        let times = if fabric.table_swaps == 1 {
            "once".into()
        } else {
            format!("{} times", fabric.table_swaps)
        };
        let held = match fabric.held_ns {
            0 => "without holding the adapters".into(),
            held => format!("for which all adapters were held for {}", units::time(held)),
        };
        text += &format!("New tables were installed {times}, {held}.\n");
    }
    if fabric.unreachable_pairs > 0 {
        text += &format!(
            "\nPARTITIONED: {} ordered pairs of hosts have no route.\n",
            fabric.unreachable_pairs
        );
    }
    text
}

fn row(outage: &Outage) -> Vec<String> {
    let cause = match outage.cause {
        Cause::Blackhole => "black hole",
        Cause::NoCarrier => "no carrier",
        Cause::Silence => "silence",
        _ => "down",
    };
    let time = |nanos: Option<u64>, otherwise: &str| nanos.map_or(otherwise.into(), units::time);
    vec![
        outage.target.to_string(),
        cause.into(),
        units::time(outage.start_ns),
        time(outage.detected_ns.map(|at| at - outage.start_ns), "-"),
        time(outage.length_ns, "not over"),
        time(outage.repaired_ns, "-"),
        outage.lost.to_string(),
        outage.unreachable_pairs.to_string(),
    ]
}
