//! What an interface's driver says of itself, and what is known of such drivers.

use serde::Serialize;

use crate::sys::{self, Request};

/// The drivers whose cards drop each frame of EtherType 0x8808 that software sends. See `ice_vsi_setup` and
/// `i40e_add_filter_to_drop_tx_flow_control_frames` in Linux. The filter also covers their virtual functions.
const DROP_PAUSES: [&str; 3] = ["ice", "i40e", "iavf"];

/// The driver of an interface, and its settings.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Driver {
    /// The driver's name, if it tells.
    pub name: Option<String>,
    /// The descriptors in the card's ring for each receive queue, or 0 if it has none.
    pub receive_ring: usize,
    /// Whether the card itself obeys and sends 802.3x pauses, if it has such settings.
    pub pause: Option<PauseSettings>,
}

/// A card's own 802.3x flow control.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct PauseSettings {
    /// Whether the card obeys the pauses that it receives.
    pub rx: bool,
    /// Whether the card sends pauses when its own buffer fills.
    pub tx: bool,
}

impl Driver {
    /// Asks the driver of `interface`, in the calling thread's network namespace.
    pub(crate) fn of(interface: &str) -> Self {
        let ask = |request| sys::ethtool(interface, request).ok();
        Self {
            name: ask(Request::Driver).map(|words| crate::ethtool::text(&words[1..9])),
            receive_ring: ask(Request::Rings).map_or(0, |words| words[5] as usize),
            pause: ask(Request::Pause)
                .map(|words| PauseSettings { rx: words[2] != 0, tx: words[3] != 0 }),
        }
    }

    /// Returns whether the driver opens its spare queues to send XDP's frames. The device then delivers to those too.
    pub(crate) fn spreads_under_xdp(&self) -> bool {
        self.name.as_deref() == Some("virtio_net")
    }

    /// Returns the driver's name if its card drops the standard pause frames that a router sends.
    pub fn dropping_pauses(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| DROP_PAUSES.contains(name))
    }
}
