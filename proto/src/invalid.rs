//! The error for a setting that cannot be used.

use std::fmt::Display;

/// The error for a bad setting. The code that read the file turns the key into a line number.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {cause}; {remedy}")]
pub struct Invalid {
    /// The dotted path of the setting, such as `topology.link[2].ends[0]`.
    pub key: String,
    /// What is wrong with the setting.
    pub cause: String,
    /// What the user should do instead.
    pub remedy: String,
}

impl Invalid {
    /// Returns the error for the setting `key`, with its `cause` and `remedy`.
    pub fn new(key: impl Display, cause: impl Display, remedy: impl Display) -> Self {
        Self { key: key.to_string(), cause: cause.to_string(), remedy: remedy.to_string() }
    }

    /// Returns the error with its key moved into the table at the dotted path `table`.
    #[must_use]
    pub fn under(self, table: &str) -> Self {
        Self { key: format!("{table}.{}", self.key).trim_end_matches('.').into(), ..self }
    }

    /// Returns an error for a `word` that is not among the `known` ones.
    pub fn unknown(key: impl Display, what: &str, word: &str, known: &[impl AsRef<str>]) -> Self {
        let list = known.iter().map(|k| format!("`{}`", k.as_ref())).collect::<Vec<_>>();
        let remedy = format!("{}choose from {}", did_you_mean(word, known), list.join(", "));
        Self::new(key, format!("unknown {what} `{word}`"), remedy)
    }
}

/// Returns "did you mean `…`? " with the closest of `known`, or an empty string if none is close to `word`.
pub fn did_you_mean(word: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let mut best = (0.7, String::new());
    for candidate in known {
        let candidate = candidate.as_ref();
        // Jaro-Winkler forgives a shortened word, and the edit distance a slip in a short one.
        let slips = strsim::damerau_levenshtein(&word, candidate);
        let bonus = if slips <= 1 { 0.75 } else { 0.0 };
        let score = strsim::jaro_winkler(&word, candidate) + bonus;
        if score > best.0 {
            best = (score, format!("did you mean `{candidate}`? "));
        }
    }
    best.1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_only_what_is_close() {
        let keys = ["rate", "delay", "dims", "hosts_per_router"];
        assert_eq!(did_you_mean("rtae", keys), "did you mean `rate`? ");
        assert_eq!(did_you_mean("hosts", keys), "did you mean `hosts_per_router`? ");
        assert_eq!(did_you_mean("H7", ["h1", "h7", "h17"]), "did you mean `h7`? ");
        assert_eq!(did_you_mean("zebra", keys), "");
    }
}
