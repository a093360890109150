//! Keeps a standalone router told of the carrier, MTU and MAC of its interfaces.

use std::io;
use std::sync::Weak;

use xorfabric_dataplane::LiveRouter;
use xorfabric_deploy::Interface;

/// Follows the `interfaces` of the `router` for as long as it exists, and logs each change.
pub(super) fn follow(router: &Weak<LiveRouter>, interfaces: &[Interface]) -> io::Result<()> {
    let mut known: Vec<_> = interfaces.iter().map(|_| None).collect();
    Interface::follow(interfaces, |port, state| {
        let Some(router) = router.upgrade() else { return false };
        let Interface { name, mtu, .. } = &interfaces[port];
        let before = known[port].replace(state);
        if before == Some(state) {
            return true;
        } else if let Some(before) = before {
            if before.has_carrier != state.has_carrier {
                tracing::info!(
                    "{name}: {}",
                    if state.has_carrier { "it has a carrier" } else { "it has no carrier" }
                );
            }
            if before.mtu != state.mtu && state.mtu > *mtu {
                tracing::warn!(
                    "{name}: the router keeps to an MTU of {mtu}; start it again to use {}",
                    state.mtu
                );
            }
        }
        router.follow(port, state).is_ok()
    })
}
