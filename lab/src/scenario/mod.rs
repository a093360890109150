//! Scenarios: the file, what the command line changes in it, and its checks.

mod adapters;
mod carriers;
mod case;
mod collective;
pub mod examples;
mod failures;
mod files;
mod flows;
mod guest;
mod in_network;
mod keys;
mod listed;
mod overrides;
mod ranges;
mod rivals;
mod schema;
mod senders;
mod settings;
mod source;
mod stream;
mod streams;
mod supply;
mod topology_file;
mod traffic;
mod watched;

pub use case::Case;
pub(crate) use files::Input;
pub(crate) use flows::decades;
pub use overrides::Override;
pub use schema::scenario_schema;
pub(crate) use senders::{Sender, draw_incast};
pub(crate) use settings::{Engine, Scenario, Wiring};
pub(crate) use source::Bundle;
pub use source::Source;
pub(crate) use stream::{Kind, Stream};
pub(crate) use supply::{Flows, Supply};

pub(crate) use traffic::{Arrivals, Burst};

#[cfg(test)]
pub(crate) mod testing {
    use super::{Source, Stream};

    /// Returns the streams of a two-second scenario on four hosts, whose one traffic has these `keys`.
    pub(crate) fn streams(keys: &str) -> Vec<Stream> {
        let text =
            format!("topology = {{ kind='mesh', dims=[4] }}\ntraffic = [{{ name='t', {keys} }}]");
        Source::parse("test".into(), text.as_bytes(), &Default::default())
            .unwrap()
            .load(&[])
            .unwrap()
            .streams
    }
}
