//! The times of fault handling: hellos, the daemon's reaction, and the limit on ICMP errors.

use xorfabric_proto::faults::Condition;
use xorfabric_proto::settings::Settings;
use xorfabric_proto::table::{Hellos, Tables};
use xorfabric_proto::{Invalid, Time};

use crate::usual::Usual;

const LIVE_HELLO: Time = Time::millis(20);
/// The interval to which a live router limits its ICMP errors, as Linux does.
pub(crate) const LIVE_ICMP_INTERVAL: Time = Time::millis(1);
/// The least `routing.hello_misses`. A link that has just gone idle can miss one interval, and probing
/// it takes another.
const FEWEST_MISSES: u8 = 3;

/// Sets the hello interval, the daemon's reaction time and the ICMP interval, in the settings and the tables.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    usual: &Usual,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let frame = tables.common.max_frame();
    let base_rtts = tables.ports().map(|port| port.link.base_rtt(frame));
    let shortest = base_rtts.clone().min().unwrap_or_default();
    let longest = base_rtts.max().unwrap_or_default();

    let routing = &mut settings.routing;
    if settings.live.is_some() {
        routing.reaction.get_or_insert(Time::ZERO);
        routing.hello.get_or_insert(LIVE_HELLO.max(shortest));
    }
    // In virtual time the daemon computes at no cost, and only the link-state report and the tables travel.
    let there_and_back =
        usual.router_link.base_rtt(frame) * usual.routers as u64 + usual.global_delay * 2;
    tables.common.reaction = *routing.reaction.get_or_insert(there_and_back);
    tables.common.icmp_interval =
        if settings.live.is_some() { LIVE_ICMP_INTERVAL } else { usual.base_rtt() };

    let interval = routing.hello.unwrap_or(longest * Hellos::ROUND_TRIPS);
    if interval > Time::ZERO && interval < shortest {
        let cause = format!("{interval} is less than any link's round trip");
        let remedy = format!("give at least {shortest}, or \"0s\" for no hellos");
        return Err(Invalid::new("routing.hello", cause, remedy));
    } else if routing.hello_misses < FEWEST_MISSES {
        let cause = format!("with {} a link that works could be suspected", routing.hello_misses);
        let remedy = format!("give {FEWEST_MISSES} or more");
        return Err(Invalid::new("routing.hello_misses", cause, remedy));
    }
    let has_black_hole = tables.faults.iter().any(|fault| fault.action == Condition::Blackhole);
    if has_black_hole && interval == Time::ZERO {
        warnings.push("without hellos, no black hole is found or routed around".into());
    }
    tables.common.hellos = (interval > Time::ZERO).then(|| Hellos {
        interval,
        is_on_demand: routing.hello.is_none(),
        misses: routing.hello_misses,
    });
    Ok(())
}
