//! The links that htsim's connection matrices list as failed.

use xorfabric_proto::settings::{Fault, Topology};

use super::files::{Files, Refusal};
use super::settings::Scenario;
use crate::Error;
use crate::import::{Failure, Matrix, Tier, Tiers};

/// Returns the faults that the matrices of the scenario's traffic ask for. `tiers` are those of an htsim topology file.
pub(super) fn of_matrices(
    scenario: &Scenario,
    tiers: Option<Tiers>,
    files: &mut Files,
) -> Result<Vec<Fault>, Refusal> {
    let mut faults = Vec::new();
    for (index, traffic) in scenario.traffic.iter().enumerate() {
        let Some(path) = traffic.flows.as_ref().and_then(|flows| flows.file.as_ref()) else {
            continue;
        };
        let text = files.read(&format!("traffic[{index}].flows.file"), path)?;
        if Matrix::is_form_of(&text) {
            for failure in Matrix::failures(&text)? {
                let mut ends = routers(&failure, &scenario.topology, tiers)?;
                ends.sort_unstable();
                let link = Some(ends.map(|router| format!("r{router}")).into());
                let fault = Fault { link, ..Fault::default() };
                faults.extend((!faults.contains(&fault)).then_some(fault));
            }
        }
    }
    Ok(faults)
}

/// Returns the numbers of the routers at the ends of a failed link. The link leads up, or down from the top tier.
fn routers(
    failure: &Failure,
    topology: &Topology,
    tiers: Option<Tiers>,
) -> Result<[usize; 2], Error> {
    let Failure { row, tier, switch, link } = failure;
    if let Some(tiers) = tiers {
        let remedy = format!(
            "this tier has {} switches; those and their links are numbered from 0",
            tiers.count(*tier)
        );
        return tiers
            .link(*tier, *switch, *link)
            .ok_or_else(|| row.refuse("the topology has no such link", remedy));
    }
    let within = |switches: usize, links: usize| {
        (*switch < switches && *link < links).then_some(()).ok_or_else(|| {
            let remedy = format!(
                "this tier has {switches} switches with {links} such links each, numbered from 0"
            );
            row.refuse("the topology has no such link", remedy)
        })
    };
    // A topology that is too large is refused when it is planned.
    let small = |count: Option<usize>| count.unwrap_or(0).min(1 << 16);
    let (half, leaves, spines) =
        (small(topology.k) / 2, small(topology.leaves), small(topology.spines));
    let edges = 2 * half * half;
    match (&topology.kind[..], tier) {
        ("fat-tree", Tier::Tor) => {
            within(edges, half).map(|()| [*switch, edges + switch / half * half + link])
        }
        ("fat-tree", Tier::Aggregation) => {
            within(edges, half).map(|()| [edges + switch, 2 * edges + switch % half * half + link])
        }
        ("fat-tree", Tier::Core) => within(edges / 2, 2 * half)
            .map(|()| [2 * edges + switch, edges + link * half + switch / half]),
        ("leaf-spine", Tier::Tor) => within(leaves, spines).map(|()| [*switch, leaves + link]),
        ("leaf-spine", Tier::Aggregation) => {
            within(spines, leaves).map(|()| [leaves + switch, *link])
        }
        _ => Err(row.refuse(
            format!("a topology of the kind `{}` has no such tier", topology.kind),
            "use a `fat-tree`, a `leaf-spine` or htsim's topology file, or name the link in a [[fault]]",
        )),
    }
}
