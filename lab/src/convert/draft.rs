//! What all converters share: reading their files, and checking the scenario that they have drafted.

use std::path::{Path, PathBuf};

use toml::Table;

use crate::import::Text;
use crate::{Case, Error, Source, document};

/// The largest file that is read, in MiB.
const LARGEST_FILE: u64 = 512;

/// Returns a TOML table with these keys and values.
macro_rules! table {
    ($($key:literal = $value:expr),* $(,)?) => {
        toml::Table::from_iter([$(($key.to_owned(), toml::Value::from($value))),*])
    };
}
pub(super) use table;

pub(super) fn read(path: &Path) -> Result<Text, Error> {
    let bytes = document::read(path, LARGEST_FILE).map_err(|error| {
        Error::bad_input(
            format!("cannot read {}: {error}", path.display()),
            "give a config.txt of HPCC or ConWeave, a configuration of BookSim, or a topology of containerlab",
        )
    })?;
    Ok(Text::new(path.display().to_string(), &bytes))
}

/// Returns the path from the working folder of the file that the configuration at `config` calls `name`. Simulators run
/// in some folder above their configuration, so it is looked for from the working folder, and then from each of those.
pub(super) fn find(name: &str, config: &Path) -> Option<PathBuf> {
    let here = std::env::current_dir().unwrap_or_default();
    let config = config.canonicalize().ok()?;
    let folders = [here.as_path()].into_iter().chain(config.ancestors().skip(1));
    let found = folders.map(|folder| folder.join(name)).find(|path| path.is_file())?;
    Some(found.strip_prefix(&here).unwrap_or(&found).to_owned())
}

/// Returns the text and the case of the `scenario` that was made from the file at `path`.
pub(super) fn load(scenario: &Table, path: &Path) -> Result<(String, Case), Error> {
    let text = scenario.to_string();
    let name = format!("the scenario for {}", path.display());
    let case =
        Source::parse(name, text.as_bytes(), &Default::default())?.in_working_folder().load(&[])?;
    Ok((text, case))
}
