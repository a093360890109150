//! htsim's `.topo` files, which describe a fat-tree of two or three tiers by the radix of each.

use std::collections::BTreeMap;

use xorfabric_proto::Rate;
use xorfabric_proto::settings::Link;

use super::Scale;
use super::matrix::Tier;
use super::text::{Row, Text};
use super::topology::{Imported, Listing, Node, Tiers};
use crate::Error;

const HEADER_KEYS: [&str; 3] = ["Nodes", "Tiers", "Podsize"];
const TIER_KEYS: [&str; 9] = [
    "Downlink_speed_Gbps",
    "Downlink_Latency_ns",
    "Switch_Latency_ns",
    "Radix_Down",
    "Radix_Up",
    "Oversubscribed",
    "Bundle",
    "Queue_Up",
    "Queue_Down",
];
/// The largest count that is read, and the most links that are built. A plan has tighter limits.
const MOST: u64 = 1 << 20;

/// The header of a file, or one of its tiers.
struct Section<'a> {
    first: Row<'a>,
    rows: BTreeMap<&'static str, Row<'a>>,
}

impl Section<'_> {
    fn row(&self, key: &str) -> Result<&Row<'_>, Error> {
        let lacking = || {
            self.first
                .refuse(format!("this section has no `{key}`"), format!("add a line with `{key}`"))
        };
        self.rows.get(key).ok_or_else(lacking)
    }

    fn count(&self, key: &str) -> Result<u64, Error> {
        let row = self.row(key)?;
        match row.whole(1, "value")? {
            count @ 1..=MOST => Ok(count),
            count => {
                Err(row.refuse(format!("`{key}` cannot be {count}"), format!("give 1 to {MOST}")))
            }
        }
    }

    fn count_if_given(&self, key: &str) -> Result<Option<u64>, Error> {
        self.rows.contains_key(key).then(|| self.count(key)).transpose()
    }

    fn number(&self, key: &str) -> Result<f64, Error> {
        let row = self.row(key)?;
        row.check_ungrouped(1, "value")?;
        row.number(1, "value")
    }

    /// Returns the count under `key` divided by `divisor`, which errors call `what`.
    fn quotient(&self, key: &str, divisor: u64, what: &str) -> Result<u64, Error> {
        match self.count(key)? {
            count if count.is_multiple_of(divisor) => Ok(count / divisor),
            count => Err(self.row(key)?.refuse(
                format!("{count} is no multiple of {what}, {divisor}"),
                "correct one of the two",
            )),
        }
    }

    /// Refuses a count under `key` other than the `needed` one, which follows from `why`.
    fn check(&self, key: &str, needed: u64, why: &str) -> Result<(), Error> {
        match self.count_if_given(key)? {
            Some(count) if count != needed => Err(self.row(key)?.refuse(
                format!("`{key}` is {count}, but {why} make it {needed}"),
                "correct this line, or those others",
            )),
            _ => Ok(()),
        }
    }
}

/// Returns the header of `text`, and its tiers from the hosts up.
fn sections(text: &Text) -> Result<(Section<'_>, Vec<Section<'_>>), Error> {
    let first = text.first_row("tiers", "start it with `Nodes`, `Tiers` and `Podsize`")?;
    let mut header = Section { first, rows: BTreeMap::new() };
    let mut tiers = BTreeMap::new();
    let mut current = None;
    for row in text.rows().skip_while(Row::is_heading) {
        if row.fields.len() != 2 {
            return Err(
                row.refuse("this is not a key and one number", "write it as in `Radix_Down 4`")
            );
        } else if row.says(0, "Tier") {
            let number = *current.insert(row.whole(1, "number")?);
            if tiers.insert(number, Section { first: row.clone(), rows: BTreeMap::new() }).is_some()
            {
                return Err(row.refuse(
                    format!("tier {number} is described twice"),
                    "merge the two sections",
                ));
            }
            continue;
        }
        let (section, keys) = match current.and_then(|number| tiers.get_mut(&number)) {
            Some(tier) => (tier, &TIER_KEYS[..]),
            None => (&mut header, &HEADER_KEYS[..]),
        };
        let key = keys.iter().find(|key| row.says(0, key)).ok_or_else(|| {
            row.refuse(
                format!("`{}` is no key of this section", row.fields[0]),
                format!("the keys are {}", keys.join(", ")),
            )
        })?;
        if section.rows.insert(key, row.clone()).is_some() {
            return Err(
                row.refuse(format!("`{key}` is given twice"), "give it once in each section")
            );
        }
    }
    let count = header.count("Tiers")?;
    if !(2..=3).contains(&count) || !tiers.keys().copied().eq(0..count) {
        let cause =
            format!("it declares {count} tiers, and describes {:?}", Vec::from_iter(tiers.keys()));
        return Err(header
            .row("Tiers")?
            .refuse(cause, "give 2 or 3 tiers, each in a section from `Tier 0` on"));
    }
    Ok((header, tiers.into_values().collect()))
}

/// Returns the shape that the radices give, once they agree with each other. `bundles` has the number of parallel links
/// from each tier down.
fn shape(header: &Section, tiers: &[Section], bundles: &[u64]) -> Result<Tiers, Error> {
    let tors_per_pod =
        header.quotient("Podsize", tiers[0].count("Radix_Down")?, "the `Radix_Down` of tier 0")?;
    let aggs_per_pod = tiers[0].quotient("Radix_Up", bundles[1], "the `Bundle` of tier 1")?;
    tiers[0].check("Bundle", 1, "hosts with one link")?;
    tiers[1].row("Radix_Down")?;
    tiers[1].check(
        "Radix_Down",
        tors_per_pod * bundles[1],
        "a pod's ToR switches and their bundles",
    )?;
    let (pods, cores_per_agg) = match tiers.get(2) {
        Some(core) => (
            core.quotient("Radix_Down", bundles[2], "its `Bundle`")?,
            tiers[1].quotient("Radix_Up", bundles[2], "the `Bundle` of tier 2")?,
        ),
        None => (1, 0),
    };
    header.check(
        "Nodes",
        pods * header.count("Podsize")?,
        "`Podsize` and the top tier's `Radix_Down`",
    )?;
    for pair in tiers.windows(2) {
        let ports = pair[0].count("Radix_Down")? as f64 / pair[0].count("Radix_Up")? as f64;
        let bandwidth = ports * pair[0].number("Downlink_speed_Gbps")?
            / pair[1].number("Downlink_speed_Gbps")?;
        if let Some(stated) = pair[0].count_if_given("Oversubscribed")?
            && ![ports, bandwidth].contains(&(stated as f64))
        {
            let cause = format!(
                "the radices and speeds make this tier oversubscribed by {bandwidth}, not by {stated}"
            );
            return Err(pair[0]
                .row("Oversubscribed")?
                .refuse(cause, "correct this line, or the radices"));
        }
    }
    let links = pods
        .saturating_mul(header.count("Podsize")? + aggs_per_pod * (tors_per_pod + cores_per_agg));
    if links > MOST {
        return Err(header.first.refuse(
            format!("this makes more than the limit of {MOST} links"),
            "choose a smaller topology",
        ));
    }
    let [pods, tors_per_pod, aggs_per_pod, cores_per_agg] =
        [pods, tors_per_pod, aggs_per_pod, cores_per_agg].map(|count| count as usize);
    Ok(Tiers { pods, tors_per_pod, aggs_per_pod, cores_per_agg })
}

pub(super) fn read(
    text: &Text,
    scale: Scale,
    warnings: &mut Vec<String>,
) -> Result<Imported, Error> {
    let (header, tiers) = sections(text)?;
    let bundle = |tier: &Section| Ok(tier.count_if_given("Bundle")?.unwrap_or(1));
    let bundles = tiers.iter().map(bundle).collect::<Result<Vec<_>, Error>>()?;
    let shape = shape(&header, &tiers, &bundles)?;

    // For each tier, the link from the tier below up to it, and the link back down.
    let mut directions = Vec::new();
    let mut latency_below = 0.0;
    for (tier, &bundle) in tiers.iter().zip(&bundles) {
        let gbps = tier.number("Downlink_speed_Gbps")? * bundle as f64;
        let rate = format!("{gbps}Gbps").parse::<Rate>().map_err(|cause| {
            tier.rows["Downlink_speed_Gbps"].refuse(cause, "give Gbit/s, such as 100")
        })?;
        let wire = tier.number("Downlink_Latency_ns")?;
        let has_latency = tier.rows.contains_key("Switch_Latency_ns");
        let latency = if has_latency { tier.number("Switch_Latency_ns")? } else { 0.0 };
        // A switch's latency comes before its queues, so it adds to the delay of each link into it.
        directions.push([latency, latency_below].map(|switch| Link {
            rate: Some(scale.rate(rate)),
            delay: Some(scale.time(wire + switch)),
            ..Link::default()
        }));
        latency_below = latency;
        if bundle > 1 {
            warnings.push(format!(
                "{}: each bundle becomes one link with {bundle} times the rate, so no flows collide within it",
                tier.rows["Bundle"].place()
            ));
        }
        for row in ["Queue_Up", "Queue_Down"].iter().filter_map(|key| tier.rows.get(key)) {
            warnings.push(format!(
                "{}: {} is not carried over; set `flow_control.buffer`",
                row.place(),
                row.fields[0]
            ));
        }
    }

    let mut links = Listing::default();
    let hosts_per_tor = tiers[0].count("Radix_Down")?;
    for host in 0..shape.count(Tier::Tor) as u64 * hosts_per_tor {
        links.add_directions(
            [Node::host(host), Node::router(host / hosts_per_tor)],
            directions[0].clone(),
        );
    }
    for (tier, directions) in [Tier::Tor, Tier::Aggregation].into_iter().zip(&directions[1..]) {
        for switch in 0..shape.count(tier) {
            for ends in (0..).map_while(|link| shape.link(tier, switch, link)) {
                links.add_directions(
                    ends.map(|router| Node::router(router as u64)),
                    directions.clone(),
                );
            }
        }
    }
    Ok(Imported { tiers: Some(shape), ..links.finish(&header.first)? })
}
