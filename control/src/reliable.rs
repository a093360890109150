//! The settings of the reliable transport.

use xorfabric_proto::Invalid;
use xorfabric_proto::settings::Settings;
use xorfabric_proto::table::{Reliable, Tables};

use crate::usual::{Usual, if_uniform};

/// Checks the window and the RTO, and sets them in the tables. The adapters' paths must be in place.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    usual: &Usual,
) -> Result<(), Invalid> {
    let mtu = settings.topology.mtu;
    let written = &mut settings.reliable;
    if let Some(window) = written.window.filter(|&window| window < mtu) {
        let cause = format!("{window} cannot hold one packet");
        let remedy = format!("give at least the MTU, {mtu}");
        return Err(Invalid::new("reliable.window", cause, remedy));
    }
    let round_trip = usual.round_trip();
    if let Some(timeout) = written.timeout.filter(|&timeout| timeout < round_trip) {
        let cause = format!("{timeout} is over before an ACK can come");
        let remedy = format!("give at least the base RTT, {round_trip}");
        return Err(Invalid::new("reliable.timeout", cause, remedy));
    }
    let table = Reliable { window: written.window, timeout: written.timeout };
    let round_trips = tables.adapters.iter().flat_map(|port| port.paths.round_trips());
    written.timeout = if_uniform(round_trips.map(|round_trip| table.timeout_for(round_trip)));
    tables.common.reliable = Reliable { window: written.window, timeout: written.timeout };
    Ok(())
}
