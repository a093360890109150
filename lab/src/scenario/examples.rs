//! The built-in scenarios: the files of `examples/`, compiled in.

use xorfabric_proto::did_you_mean;

use crate::Error;

macro_rules! examples {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../examples/", $name, ".toml")))),*]
    };
}

const EXAMPLES: &[(&str, &str)] = examples![
    "hotspot",
    "hotspot-busy",
    "incast",
    "buffer-sharing",
    "tree-saturation",
    "busy-fat-tree",
    "busy-dragonfly",
    "torus-load",
    "lossy-path",
    "dead-spine",
    "in-network",
    "collision",
    "grid",
    "pod-shift",
    "all-reduce",
    "redis-victim"
];

/// Returns the names of all built-in scenarios.
pub fn names() -> impl Iterator<Item = &'static str> {
    EXAMPLES.iter().map(|example| example.0)
}

/// Returns the TOML text of the built-in scenario `name`.
pub fn text(name: &str) -> Result<&'static str, Error> {
    EXAMPLES.iter().find(|example| example.0 == name).map(|example| example.1).ok_or_else(|| {
        let remedy = format!("{}`xorfabric examples` lists them", did_you_mean(name, names()));
        Error::bad_input(format!("there is no built-in scenario `{name}`"), remedy)
    })
}

/// Returns a line for each built-in scenario: its name, and the first sentence of its opening comment.
pub fn list() -> String {
    let width = names().map(str::len).max().unwrap_or(0);
    let line = |(name, text): &(&str, &str)| {
        let comment: Vec<_> = text.lines().map_while(|line| line.strip_prefix("# ")).collect();
        let comment = comment.join(" ");
        format!(
            "{name:width$}  {}\n",
            comment.split_inclusive(". ").next().unwrap_or_default().trim()
        )
    };
    EXAMPLES.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Source;

    #[test]
    fn every_file_is_built_in_and_runs_without_a_warning() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples")).unwrap();
        let scenarios = files.flatten().filter(|entry| entry.path().is_file());
        assert_eq!(scenarios.count(), EXAMPLES.len());
        for name in names() {
            let case = Source::built_in(name, &Default::default()).unwrap().load(&[]).unwrap();
            assert!(case.warnings.is_empty() && case.may_run().is_ok(), "{name}");
        }
    }
}
