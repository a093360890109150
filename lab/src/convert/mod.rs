//! `import`: turns another tool's whole experiment into a scenario.

mod config;
mod congestion;
mod roce;

use std::path::Path;

use self::config::Config;
use crate::Error;

/// Returns the text of the scenario that the file at `path` describes, and warns of each setting that it leaves out.
/// The scenario's paths count from the working folder.
pub fn import(path: &Path) -> Result<String, Error> {
    let text = config::read(path)?;
    let config = Config::new(&text)?;
    let scenario = roce::scenario(&config, path)?;
    config.into_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(scenario)
}

/// Returns a TOML table with these keys and values.
macro_rules! table {
    ($($key:literal = $value:expr),* $(,)?) => {
        toml::Table::from_iter([$(($key.to_owned(), toml::Value::from($value))),*])
    };
}
use table;
