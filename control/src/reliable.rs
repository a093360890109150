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
    let base_rtt = usual.base_rtt();
    if let Some(timeout) = written.timeout.filter(|&timeout| timeout < base_rtt) {
        let cause = format!("{timeout} is over before an ACK can come");
        let remedy = format!("give at least the base RTT, {base_rtt}");
        return Err(Invalid::new("reliable.timeout", cause, remedy));
    }
    let table = Reliable { window: written.window, timeout: written.timeout };
    let base_rtts = tables.adapters.iter().flat_map(|port| port.paths.base_rtts());
    written.timeout = if_uniform(base_rtts.map(|base_rtt| table.timeout_for(base_rtt)));
    tables.common.reliable = Reliable { window: written.window, timeout: written.timeout };
    Ok(())
}
