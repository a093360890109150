//! What the other crates agree on: units, names, settings, tables and bytes on the wire.
//!
//! Nothing here does I/O.

pub mod address;
pub mod congestion;
pub mod faults;
pub mod gf256;
mod ids;
mod invalid;
pub mod ip_table;
mod lanes;
pub mod nanos;
pub mod random;
pub mod rate;
pub mod routes;
pub mod settings;
pub mod spans;
pub mod table;
mod units;
pub mod wire;

pub use ids::{HostId, NodeId, PortId, RouterId};
pub use invalid::{Invalid, did_you_mean};
pub use lanes::{Lane, LanePlan, LaneSet};
pub use units::{Bytes, Rate, Time, may_group_thousands};

/// A struct literal for the `#[non_exhaustive]` structs of another crate: the fields that are not
/// named keep their defaults.
///
/// ```
/// # use xorfabric_proto::{build, settings::Telemetry};
/// let telemetry = build!(Telemetry { int: true });
/// assert_eq!(telemetry.udp_port, 9555);
/// ```
#[macro_export]
macro_rules! build {
    ($type:path { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        let mut built = <$type>::default();
        $(built.$field = $crate::build!(@value $field $($value)?);)*
        built
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}
