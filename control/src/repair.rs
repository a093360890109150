//! The settings of end-to-end repair.

use xorfabric_proto::settings::{Segment, Settings};
use xorfabric_proto::table::{Repair, Tables};
use xorfabric_proto::wire::repair::MAX_PACKETS;
use xorfabric_proto::{Invalid, Time};

/// Sets the parameters of repair, in the settings and the tables. No path passes more than `routers` routers.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    usual_budget: Time,
    routers: usize,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let budget = *settings.repair.budget.get_or_insert(usual_budget);
    if budget == Time::ZERO {
        return Err(Invalid::new(
            "repair.budget",
            "it cannot be 0",
            "give a few frame times, or set `segment = \"off\"`",
        ));
    }
    let packets = match settings.repair.segment {
        Segment::Off => return Ok(()),
        Segment::Packets(count) if !(1..=MAX_PACKETS as u64).contains(&count) => {
            let remedy = format!("give 1 to {MAX_PACKETS}, `dynamic` or `off`");
            return Err(Invalid::new(
                "repair.segment",
                format!("a segment cannot have {count} packets"),
                remedy,
            ));
        }
        Segment::Packets(count) => Some(count as usize),
        _ => None,
    };
    let mtus = tables.nodes().flat_map(|(_, ports)| ports).map(|port| port.link.mtu);
    let (common, longest_packet) = (&tables.common, mtus.fold(tables.common.host_mtu, usize::min));
    if longest_packet < common.host_mtu {
        warnings.push(format!("repair protects no packet of more than {longest_packet} bytes, the narrowest link's MTU"));
    }

    if packets.is_none() && budget * 4 < usual_budget {
        warnings.push(format!("a repair.budget of {budget} leaves segments so short that their repair packets may double the load"));
    }
    tables.common.repair = Some(Repair {
        budget,
        packets,
        report_every: usual_budget,
        least_ttl: routers as u8 + 1,
        longest_packet,
    });
    Ok(())
}
