//! Shows text from a user's file so that it cannot forge or hide lines on a terminal.

/// The longest run of spaces that is not escaped. A longer one could push the text after it onto a line of its own.
const MOST_SPACES: usize = 4;

/// Returns `text` for one line. Line breaks, control characters, invisible characters and long runs of spaces are
/// escaped, as in `\n` and `\u{1b}`.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    let mut spaces = 0;
    for character in text.chars() {
        spaces = if character == ' ' { spaces + 1 } else { 0 };
        match character {
            ' ' if spaces > MOST_SPACES => shown.extend(character.escape_unicode()),
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// Returns `text` with a `?` for each byte of a control character, except for line feeds and tabs. Every other
/// character keeps its offset.
pub(crate) fn without_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        let ends_line = character == '\n' || character == '\r' && characters.peek() == Some(&'\n');
        if character.is_control() && character != '\t' && !ends_line {
            shown.extend(std::iter::repeat_n('?', character.len_utf8()));
        } else {
            shown.push(character);
        }
    }
    shown
}
