//! Mechanisms that a scenario chooses by name, each with a table of its own keys.
//!
//! A [`Catalog`] holds the mechanisms of one kind. Built-in ones are registered in the same way as a user's.

use std::fmt;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Invalid;

/// The keys of one mechanism, as the scenario has them.
pub type Keys = toml::Table;

/// The type into which the keys of a mechanism are read. Derive `Serialize`, `Deserialize` and `JsonSchema` for it.
///
/// Give it `#[serde(default, deny_unknown_fields)]`, so that each key may be left out and a misspelt key is refused.
pub trait Config: Serialize + DeserializeOwned + JsonSchema + 'static {}

impl<T: Serialize + DeserializeOwned + JsonSchema + 'static> Config for T {}

/// The [`Config`] of a mechanism that has no keys.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoKeys {}

/// A mechanism that the scenario has chosen, as the tables carry it to the nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chosen {
    /// The name under which the mechanism is registered.
    pub name: String,
    /// The keys that the scenario gives the mechanism.
    pub keys: Keys,
}

/// The name, schema and check of a registered mechanism, as the scenario reader needs them.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    /// The name by which a scenario chooses the mechanism.
    pub name: &'static str,
    /// Returns the JSON Schema of the mechanism's keys.
    pub schema: fn(&mut SchemaGenerator) -> Schema,
    /// Checks the names and types of the keys. An error has the key and serde's message, but no remedy.
    pub check: fn(&Keys) -> Result<(), Invalid>,
}

/// Makes a `T` for the context `X`, and writes the defaults that it has used into the keys.
pub type Factory<X, T> = dyn Fn(&mut Keys, &X) -> Result<T, Invalid> + Send + Sync;

/// The registered mechanisms of one kind, each with a factory of the type `F`.
pub struct Catalog<F: ?Sized> {
    /// The table of the scenario under which each mechanism has its keys.
    pub section: &'static str,
    entries: Vec<(Description, Arc<F>)>,
}

impl<F: ?Sized> Catalog<F> {
    /// Returns an empty catalog for this `section` of a scenario.
    pub fn new(section: &'static str) -> Self {
        Self { section, entries: Vec::new() }
    }

    /// Adds a mechanism whose keys are read into a `C`. Panics if `name` is taken, or is no plain TOML key.
    pub fn insert<C: Config>(&mut self, name: &'static str, factory: Arc<F>) {
        const RESERVED: [&str; 7] = ["", "algorithm", "auto", "none", "policy", "reliable", "tcp"];
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        assert!(
            is_plain && !RESERVED.contains(&name) && !self.names().contains(&name),
            "`{name}` cannot be registered under [{}]; choose a new name of letters, digits, `-` and `_`",
            self.section
        );
        let check = |keys: &Keys| parse::<C>(keys).map(drop);
        self.entries.push((Description { name, schema: C::json_schema, check }, factory));
    }

    /// Returns the mechanisms in the order of their registration.
    pub fn descriptions(&self) -> Vec<Description> {
        self.entries.iter().map(|(description, _)| *description).collect()
    }

    /// Returns the names of the mechanisms.
    pub fn names(&self) -> Vec<&'static str> {
        self.entries.iter().map(|(description, _)| description.name).collect()
    }

    /// Returns the factory of the mechanism called `name`.
    pub fn get(&self, name: &str) -> Option<&Arc<F>> {
        self.entries.iter().find(|(known, _)| known.name == name).map(|(_, factory)| factory)
    }
}

impl<X: 'static, T: 'static> Catalog<Factory<X, T>> {
    /// Adds a mechanism that `build` makes from its keys. The key of an error is relative to the mechanism's table.
    pub fn register<C: Config>(
        &mut self,
        name: &'static str,
        build: impl Fn(&mut C, &X) -> Result<T, Invalid> + Send + Sync + 'static,
    ) {
        let factory =
            move |keys: &mut Keys, context: &X| with_config(keys, |config| build(config, context));
        self.insert::<C>(name, Arc::new(factory));
    }

    /// Makes the mechanism called `name`, and fills the defaults that it has used into `keys`.
    pub fn build(&self, name: &str, keys: &mut Keys, context: &X) -> Result<T, Invalid> {
        let key = format!("{}.{name}", self.section);
        let unknown = || Invalid::unknown(&key, "mechanism", name, &self.names());
        self.get(name).ok_or_else(unknown)?(keys, context).map_err(|invalid| invalid.under(&key))
    }
}

impl<F: ?Sized> Clone for Catalog<F> {
    fn clone(&self) -> Self {
        Self { section: self.section, entries: self.entries.clone() }
    }
}

impl<F: ?Sized> fmt::Debug for Catalog<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.names().fmt(f)
    }
}

fn parse<C: Config>(keys: &Keys) -> Result<C, Invalid> {
    serde_path_to_error::deserialize(toml::Value::Table(keys.clone())).map_err(|error| {
        Invalid::new(error.path().to_string().trim_start_matches('.'), error.inner().message(), "")
    })
}

/// Reads `keys` into a `C` for `work`, and writes back what `work` has made of them.
pub fn with_config<C: Config, T>(
    keys: &mut Keys,
    work: impl FnOnce(&mut C) -> Result<T, Invalid>,
) -> Result<T, Invalid> {
    let mut config = parse(keys)?;
    let made = work(&mut config)?;
    *keys = Keys::try_from(&config)
        .map_err(|error| Invalid::new("", error, "give the keys types that TOML has"))?;
    Ok(made)
}
