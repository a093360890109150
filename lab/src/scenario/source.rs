//! Reading a scenario.

use std::io;
use std::path::Path;

use serde::Serialize;
use sha2::{Digest, Sha256};
use xorfabric_proto::did_you_mean;

use super::{Case, FORMAT, Override, Scenario, examples};
use crate::document::{self, Document};
use crate::{Error, cores};

/// In MiB.
const LARGEST_FILE: u64 = 16;

/// A file that a result depends on.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Input {
    /// Without its folder, so that a result does not depend on where it was made.
    name: String,
    sha256: String,
}

/// A scenario as it is written.
pub struct Source {
    pub(crate) document: Document,
    pub(crate) input: Input,
    table: toml::Table,
}

impl Source {
    /// Reads the file at `path`, or if there is none, the built-in scenario of that name.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        if examples::names().any(|known| known == name) && (!path.exists() || path.is_dir()) {
            return Self::built_in(&name);
        }
        let bytes = document::read(path, LARGEST_FILE).map_err(|error| {
            let missing = error.kind() == io::ErrorKind::NotFound;
            let guess = did_you_mean(&name, examples::names().filter(|_| missing));
            let remedy =
                format!("{guess}give a scenario file, or a name from `xorfabric examples`");
            Error::bad_input(format!("cannot read {name}: {error}"), remedy)
        })?;
        Self::parse(name, &bytes)
    }

    /// The built-in scenario `name`.
    pub fn built_in(name: &str) -> Result<Self, Error> {
        Self::parse(format!("{name}.toml"), examples::text(name)?.as_bytes())
    }

    pub(crate) fn parse(name: String, bytes: &[u8]) -> Result<Self, Error> {
        let file_name =
            Path::new(&name).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let input = Input { name: file_name, sha256: format!("{:x}", Sha256::digest(bytes)) };
        let (document, table) = Document::parse(name, bytes, "traffic")?;
        Ok(Self { document, input, table })
    }

    /// Applies `overrides` in order, checks the result and plans its fabric.
    pub fn load(&self, overrides: &[Override]) -> Result<Case, Error> {
        self.load_for(overrides, false)
    }

    /// Like [`Self::load`]. A fabric that `is_live` has some other defaults, and must fit this machine's
    /// cores.
    pub fn load_for(&self, overrides: &[Override], is_live: bool) -> Result<Case, Error> {
        let mut table = self.table.clone();
        let changed = Override::apply_all(overrides, &mut table)?;
        let is_top = |key: &str| {
            toml::Table::try_from(Scenario::default()).is_ok_and(|top| top.contains_key(key))
        };
        let fits = |case: Case| {
            let cores = if is_live { &case.scenario.engine.cpus[..] } else { &[] };
            cores::check("engine.cpus", cores).map(|()| case)
        };
        document::interpret(table, FORMAT, is_top)
            .and_then(|scenario| Case::new(scenario, is_live))
            .and_then(fits)
            .map_err(|invalid| self.document.blame(&invalid, &changed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resolved_scenario_reads_back_as_itself() {
        for name in examples::names() {
            let scenario = Source::built_in(name).unwrap().load(&[]).unwrap().scenario;
            let text = toml::to_string(&scenario).unwrap();
            let again = Source::parse("again".into(), text.as_bytes()).unwrap().load(&[]).unwrap();
            assert_eq!(again.scenario, scenario);
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = format!("\u{feff}{}", examples::text("hotspot").unwrap().replace('\n', "\r\n"));
        let saved = Source::parse("saved".into(), text.as_bytes()).unwrap();
        assert_eq!(saved.table, Source::built_in("hotspot").unwrap().table);
    }
}
