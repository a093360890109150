//! What the other crates agree on: units, names, settings, tables and bytes on the wire.
//!
//! Nothing here does I/O.

pub mod address;
mod condition;
pub mod congestion;
pub mod faults;
mod ids;
mod invalid;
pub mod ip_table;
mod lanes;
pub mod mechanism;
pub mod nanos;
pub mod overlay;
pub mod planning;
pub mod random;
pub mod routes;
pub mod settings;
pub mod spans;
pub mod table;
mod units;
pub mod wire;

pub use ids::{FlowId, HostId, NodeId, PortId, RouterId};
pub use invalid::{Invalid, did_you_mean};
pub use lanes::{Lane, LanePlan, LaneSet};
pub use units::{Bytes, Rate, Time, may_group_thousands};
