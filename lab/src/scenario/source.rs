//! Reading a scenario.

use std::io;
use std::path::{Path, PathBuf};
use xorfabric_control::Plans;

use serde::{Deserialize, Serialize};
use xorfabric_proto::{Invalid, Time, did_you_mean};

use super::case::Case;
use super::files::{Files, Input, Refusal, Shelf, Stock};
use super::overrides::Override;
use super::settings::Scenario;

use super::{examples, keys};
use crate::document::{self, Document, grouped};
use crate::registry::Registry;
use crate::{Error, cores};

/// The largest scenario file, in MiB.
const LARGEST_FILE: u64 = 16;

/// A scenario as it is written.
pub struct Source {
    pub(crate) document: Document,
    /// The path or built-in name by which a command line refers to the scenario.
    pub(crate) argument: PathBuf,
    input: Input,
    /// The folder to which the scenario's paths are relative.
    folder: PathBuf,
    table: toml::Table,
    shelf: Shelf,
    plans: Plans,
    pub(crate) registry: Registry,
}

/// All that another machine needs to load the same case.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bundle {
    name: String,
    text: String,
    files: Stock,
    /// The key and the value of each override.
    overrides: Vec<[String; 2]>,
}

impl Bundle {
    pub(crate) fn load(self, registry: &Registry) -> Result<Case, Error> {
        let source = Source {
            shelf: self.files.into(),
            ..Source::parse(self.name, self.text.as_bytes(), registry)?
        };
        let overrides = self.overrides.iter().map(|[key, text]| Override::new("--set", key, text));
        source.load(&overrides.collect::<Vec<_>>())
    }
}

impl Source {
    /// Returns the bundle of a case that has already been loaded with these `overrides`.
    pub(crate) fn bundle(&self, overrides: &[Override]) -> Bundle {
        Bundle {
            name: self.document.name.clone(),
            text: self.document.text.clone(),
            files: self.shelf.stock(),
            overrides: overrides.iter().map(|one| [one.key.clone(), one.text.clone()]).collect(),
        }
    }

    /// Returns this source, restricted to reading one file with this `name` and these `bytes`.
    #[cfg(feature = "fuzzing")]
    pub(crate) fn with_only(self, name: &str, bytes: &[u8]) -> Self {
        let text = crate::import::Text::new(name.into(), bytes);
        Self {
            shelf: vec![((name.into(), false), Input::new(name.as_ref(), bytes), text)].into(),
            ..self
        }
    }

    /// Reads the file at `path`, or if there is none, the built-in scenario of that name.
    pub fn open(path: &Path, registry: &Registry) -> Result<Self, Error> {
        let name = path.display().to_string();
        if examples::names().any(|known| known == name) && (!path.exists() || path.is_dir()) {
            return Self::built_in(&name, registry);
        }
        let bytes = document::read(path, LARGEST_FILE).map_err(|error| {
            let missing = error.kind() == io::ErrorKind::NotFound;
            let guess = did_you_mean(&name, examples::names().filter(|_| missing));
            let remedy =
                format!("{guess}give a scenario file, or a name from `xorfabric examples`");
            Error::bad_input(format!("cannot read {name}: {error}"), remedy)
        })?;
        Ok(Self { argument: path.into(), ..Self::parse(name, &bytes, registry)? })
    }

    /// Returns the built-in scenario `name`.
    pub(crate) fn built_in(name: &str, registry: &Registry) -> Result<Self, Error> {
        let source =
            Self::parse(format!("{name}.toml"), examples::text(name)?.as_bytes(), registry)?;
        Ok(Self { argument: name.into(), ..source })
    }

    /// Parses a scenario from its `bytes`. Messages call it `name`, and its paths are relative to the folder of `name`.
    pub fn parse(name: String, bytes: &[u8], registry: &Registry) -> Result<Self, Error> {
        let (input, folder) = (
            Input::new(name.as_ref(), bytes),
            Path::new(&name).parent().map(Path::to_owned).unwrap_or_default(),
        );
        let (document, table) = Document::parse(name, bytes, "traffic")?;
        Ok(Self {
            document,
            argument: PathBuf::new(),
            input,
            folder,
            table,
            shelf: Shelf::default(),
            plans: Plans::default(),
            registry: registry.clone(),
        })
    }

    /// Returns this source with its paths relative to the working folder, whatever its name.
    pub(crate) fn in_working_folder(self) -> Self {
        Self { folder: PathBuf::new(), ..self }
    }

    /// Returns the scenario as it is written, without planning its fabric.
    pub(crate) fn read(&self) -> Result<Scenario, Error> {
        keys::read(self.table.clone(), &self.registry)
            .map_err(|invalid| self.document.blame(&invalid, &[] as &[(String, &str)]))
    }

    /// Applies `overrides` in order, checks the result and plans its fabric. A file that the scenario names is read
    /// only the first time.
    pub fn load(&self, overrides: &[Override]) -> Result<Case, Error> {
        self.load_for(overrides, false)
    }

    /// Loads the scenario like [`Self::load`]. A fabric that `is_live` has some other defaults, and must fit this
    /// machine's cores.
    pub fn load_for(&self, overrides: &[Override], is_live: bool) -> Result<Case, Error> {
        self.load_checked(overrides, is_live.then_some(true), |case| {
            cores::check("engine.cpus", if is_live { &case.scenario.engine.cpus } else { &[] })
        })
    }

    /// Loads the scenario like [`Self::load`], for a run that `is_live` or else is simulated.
    pub(crate) fn load_to_run(&self, overrides: &[Override], is_live: bool) -> Result<Case, Error> {
        match is_live {
            true => self.load_for(overrides, true),
            false => self.load_checked(overrides, Some(false), Case::check_simulated),
        }
    }

    fn load_checked(
        &self,
        overrides: &[Override],
        is_live: Option<bool>,
        check: impl Fn(&Case) -> Result<(), Invalid>,
    ) -> Result<Case, Error> {
        let mut table = self.table.clone();
        let changed = Override::apply_all(overrides, &mut table)?;
        let read = |table| keys::read(table, &self.registry);
        let files = || Files {
            shelf: &self.shelf,
            folder: &self.folder,
            flagged: changed.iter().map(|(key, _)| &key[..]).collect(),
            inputs: vec![self.input.clone()],
        };
        let load = || {
            let has_duration = table.contains_key("duration");
            let mut scenario = read(table)?;
            grouped::check(&self.document.text, read, |table| {
                let mask = |one: &Override| {
                    Override::new("--set", &one.key, &grouped::masked_value(&one.text))
                };
                let masked: Vec<_> = overrides.iter().map(mask).collect();
                Override::apply_all(&masked, table).is_ok()
                    && overrides.iter().zip(&masked).any(|(a, b)| a.text != b.text)
            })?;
            let mut case =
                Case::new(scenario.clone(), is_live, files(), &self.registry, &self.plans)?;
            if !has_duration && let Some(duration) = duration_for_lists(&case) {
                scenario.duration = duration;
                case = Case::new(scenario, is_live, files(), &self.registry, &self.plans)?;
            }
            Ok(check(&case).map(|()| case)?)
        };
        load().map_err(|refusal| match refusal {
            Refusal::Setting(invalid) => self.document.blame(&invalid, &changed),
            Refusal::File(error) => error,
        })
    }
}

/// Returns a duration in whole seconds within which every listed flow of `case` starts, or `None` if the case's own
/// duration is long enough.
fn duration_for_lists(case: &Case) -> Option<Time> {
    const SECOND: u64 = 1_000_000_000;
    let duration = case.scenario.duration;
    let unstopped = case.streams.iter().filter(|stream| stream.stop >= duration);
    let last_starts = unstopped.filter_map(|stream| {
        Some(stream.start + stream.flows()?.supply.listed()?.iter().map(|flow| flow.start).max()?)
    });
    let last = last_starts.max().filter(|&last| last >= duration)?;
    Some(Time::nanos((last.as_nanos() / SECOND + 1).saturating_mul(SECOND)).min(Time::LONGEST))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resolved_scenario_reads_back_as_itself() {
        for name in examples::names() {
            let scenario =
                Source::built_in(name, &Default::default()).unwrap().load(&[]).unwrap().scenario;
            let text = toml::to_string(&scenario).unwrap();
            let again = Source::parse("again".into(), text.as_bytes(), &Registry::default())
                .unwrap()
                .load(&[])
                .unwrap();
            assert_eq!(again.scenario, scenario);
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = format!("\u{feff}{}", examples::text("hotspot").unwrap().replace('\n', "\r\n"));
        let saved = Source::parse("saved".into(), text.as_bytes(), &Registry::default()).unwrap();
        assert_eq!(saved.table, Source::built_in("hotspot", &Default::default()).unwrap().table);
    }
}
