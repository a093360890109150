//! What planning asks of the mechanisms that run in nodes.

use crate::congestion::{Path, Signal};
use crate::mechanism::Keys;
use crate::table::{Common, PortTable};
use crate::{HostId, Invalid};

/// The mechanisms that run in nodes, as far as planning needs them. Each method makes the mechanism called
/// `name` for one place, which checks its `keys` and fills in their defaults.
pub trait NodeMechanisms {
    /// Returns the names of the congestion controls, and those of the queue policies.
    fn names(&self) -> [Vec<&'static str>; 2];

    /// Makes a congestion control for `path`, and returns the signal that it needs.
    fn congestion_control(
        &self,
        name: &str,
        keys: &mut Keys,
        path: &Path,
    ) -> Result<Signal, Invalid>;

    /// Makes a transport for the adapter of `host`.
    fn transport(
        &self,
        name: &str,
        keys: &mut Keys,
        common: &Common,
        host: HostId,
        port: &PortTable,
    ) -> Result<(), Invalid>;

    /// Makes a queue policy for the `port` of a router.
    fn queue_policy(
        &self,
        name: &str,
        keys: &mut Keys,
        common: &Common,
        port: &PortTable,
    ) -> Result<(), Invalid>;
}
