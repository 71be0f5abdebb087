//! Text for people, in which a user's text stays on its line and within its length.

use std::fmt::{self, Display};
use std::time::Duration;

/// The most bytes that are kept of a reason, an error or a name.
const LONGEST_TEXT: usize = 512;

/// Ends in `…` if anything was cut off.
pub(crate) fn cut(text: &str) -> String {
    if text.len() <= LONGEST_TEXT {
        return text.to_owned();
    }
    let end = (0..=LONGEST_TEXT - "…".len()).rfind(|&end| text.is_char_boundary(end));
    [&text[..end.unwrap_or(0)], "…"].concat()
}

/// Escapes what a terminal would act on. Quotes stay, since the text may be a key's `Debug`.
pub(crate) fn on_one_line(text: &str) -> String {
    let mut line = String::new();
    for character in cut(text).chars() {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}

/// A duration in its two largest units, such as `1h 58m`.
pub(crate) struct Brief(pub(crate) Duration);

impl Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(u64, char); 4] = [(86_400, 'd'), (3600, 'h'), (60, 'm'), (1, 's')];
        let seconds = self.0.as_secs();
        let Some(largest) = UNITS.iter().position(|&(size, _)| seconds >= size) else {
            return write!(f, "{}ms", self.0.as_millis());
        };
        let (size, unit) = UNITS[largest];
        write!(f, "{}{unit}", seconds / size)?;
        match UNITS.get(largest + 1) {
            Some(&(part, unit)) if seconds % size >= part => {
                write!(f, " {}{unit}", seconds % size / part)
            }
            _ => Ok(()),
        }
    }
}

/// A titled part of a snapshot's table, unless it has no rows. The first column may be any text.
pub(crate) fn section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    rows: impl IntoIterator<Item = (String, impl Display)>,
) -> fmt::Result {
    const WIDEST_PADDING: usize = 60;
    let rows = Vec::from_iter(rows.into_iter().map(|(name, text)| (on_one_line(&name), text)));
    let Some(width) = rows.iter().map(|(name, _)| name.chars().count()).max() else {
        return Ok(());
    };
    write!(f, "\n\n{title}")?;
    let width = width.min(WIDEST_PADDING);
    rows.iter().try_for_each(|(name, text)| {
        write!(f, "\n{}", format!("  {name:width$}  {text}").trim_end())
    })
}
