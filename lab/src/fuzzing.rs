//! The fuzz targets' way to parsers that are private.

use std::hint::black_box;

use xorfabric_proto::HostId;
use xorfabric_proto::table::Tables;

use crate::probe::{self, Probe};
use crate::{Case, Error, Source};

/// Loads a `scenario` that may name a `file` as `f`, and can read no other.
pub fn load(scenario: &[u8], file: &[u8]) -> Result<Case, Error> {
    Source::parse("fuzzed.toml".into(), scenario, &Default::default())?
        .with_only("f", file)
        .load(&[])
}

/// Those of a `case`.
pub fn tables(case: &Case) -> &Tables {
    &case.plan.tables
}

/// Reads `bytes` as all that hosts take from the fabric: as an IP packet, and as its payload.
pub fn read_datagram(bytes: &[u8]) {
    black_box(probe::label(bytes));
    black_box(Probe::parse(0, HostId::new(0), HostId::new(1), bytes));
}
