//! Fabrics across machines. `docs/testbed.md` has the whole picture.
//!
//! Each router's process joins the daemon as an agent, and so does a traffic `generator` for the hosts of each
//! machine. `layout` writes their files.

mod control;
mod generator;
mod generators;
mod layout;

pub(crate) use self::control::endpoint;
pub use self::control::{ControlOptions, make_certificates, serve_control};
pub use self::generator::serve_hosts;
pub(crate) use self::generators::Generators;
pub use self::layout::{LayoutOptions, write_layout};
