//! Writing files that users keep, with names and cells that come from a scenario.
//!
//! A file is replaced or removed only if its hash proves that this program wrote it and that nobody has edited it. The
//! hash is in the manifest of a [`Folder`], or in the file's own [`Seal`].

mod draft;
mod folder;
mod seal;

use sha2::{Digest, Sha256};

pub(crate) use self::draft::Draft;
pub(crate) use self::folder::{Folder, read_regular};
pub(crate) use self::seal::Seal;

/// Returns `text` as part of a file name: only ASCII letters, digits and `signs`, cut to `longest` characters. If that
/// changes the text, a hash is appended to keep the label distinct from others.
pub(crate) fn label_for(text: &str, signs: &str, longest: usize) -> String {
    let is_kept = |c: char| c.is_ascii_alphanumeric() || signs.contains(c);
    let label: String =
        text.chars().map(|c| if is_kept(c) { c } else { '_' }).take(longest).collect();
    if label == text { label } else { format!("{label}-{:.12x}", Sha256::digest(text)) }
}

/// Returns `text` as a CSV cell that no spreadsheet runs as a formula.
pub(crate) fn inert(text: &str) -> String {
    format!("{}{text}", if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" })
}
