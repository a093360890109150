//! Entry points through which the fuzz targets reach private parsers.

use std::hint::black_box;

use xorfabric_proto::HostId;
use xorfabric_proto::table::Tables;

use crate::import::{Form, Text};
use crate::probe::{self, Probe};
use crate::{Case, Error, Source};

/// Loads a `scenario`. The only file that it can read is `f`, whose content is `file`.
pub fn load(scenario: &[u8], file: &[u8]) -> Result<Case, Error> {
    Source::parse("fuzzed.toml".into(), scenario, &Default::default())?
        .with_only("f", file)
        .load(&[])
}

/// Converts a `file` as `import` does. Returns `None` for a file that names others, since no input may open those.
pub fn convert(file: &[u8]) -> Option<Result<String, Error>> {
    let text = Text::new("f".into(), file);
    let names_files =
        Form::of(&text) == Some(Form::RoceConfig) || text.all().to_lowercase().contains("anynet");
    (!names_files).then(|| crate::convert::convert(&text, "/dev/null".as_ref(), &mut Vec::new()))
}

/// Returns the tables that were planned for `case`.
pub fn tables(case: &Case) -> &Tables {
    &case.plan.tables
}

/// Parses `bytes` in both ways that hosts read from the fabric: as an IP packet, and as a probe's payload.
pub fn read_datagram(bytes: &[u8]) {
    black_box(probe::label(bytes));
    black_box(Probe::parse(0, HostId::new(0), HostId::new(1), bytes));
}
