//! Turns a panic in user code into a cause that can be reported.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A cause may quote a value of any size.
const LONGEST_CAUSE: usize = 300;

/// Calls `code`. If that panics, the error says so, and calls it `what`.
pub(crate) fn catch<T>(what: &str, code: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|panic| match message_of(&*panic) {
        Some(message) => format!("{what} panicked: {message}"),
        None => format!("{what} panicked"),
    })
}

pub(crate) fn message_of(panic: &(dyn Any + Send)) -> Option<String> {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    message.or_else(|| panic.downcast_ref::<&str>().copied()).map(one_line)
}

/// The start of `text`, fit for a log line.
pub(crate) fn one_line(text: &str) -> String {
    let printable = |letter: char| if letter.is_control() { ' ' } else { letter };
    let mut letters = text.trim().chars().map(printable);
    let start: String = letters.by_ref().take(LONGEST_CAUSE).collect();
    if letters.next().is_some() { start + "…" } else { start }
}
