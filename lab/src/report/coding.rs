//! What coding cost in each run that codes, and why there was no more of it.

use crate::results::Run;
use crate::units;

const HEADER: [&str; 7] =
    ["run", "declined for", "mean group", "largest", "far decoded", "extra byte-hops", "added p99"];

/// Returns the table of coding, or an empty string if no run codes. Each run comes with its title,
/// whose column is left out if `skip` is 1.
pub(super) fn table<'a>(runs: impl Iterator<Item = (String, &'a Run)>, skip: usize) -> String {
    let row = |(title, run): (String, &Run)| {
        let coding = run.snapshot.fabric.coding?;
        let (made, none) = (coding.encoders, || "-".to_owned());
        let reasons = made.declined.iter().filter(|reason| reason.1 > 0);
        let reasons: Vec<_> = reasons.map(|(name, count)| format!("{count} {name}")).collect();
        let sign = if made.extra_byte_hops < 0 { "-" } else { "" };
        let mut row = vec![
            title,
            if reasons.is_empty() { none() } else { reasons.join(", ") },
            made.group_packets.mean.map_or_else(none, |mean| format!("{mean:.1}")),
            made.group_packets.max.map_or_else(none, |most| most.to_string()),
            made.far_groups.to_string(),
            format!("{sign}{}", units::size(made.extra_byte_hops.unsigned_abs())),
            coding.added_delay_ns.p99.map_or_else(none, units::time),
        ];
        Some(row.split_off(skip))
    };
    let rows: Vec<_> = runs.filter_map(row).collect();
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n{}", super::table(2 - skip, &HEADER[skip..], rows))
    }
}
