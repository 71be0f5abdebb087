//! The seeds that a generated test runs.

use std::ops::Range;

/// Those that `KEYLANE_SEEDS` names, if it is set.
pub fn chosen() -> Option<Range<u64>> {
    let text = std::env::var("KEYLANE_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("KEYLANE_SEEDS is N or FIRST..END");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}
