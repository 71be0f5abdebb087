//! The error for a setting that cannot work.

use std::fmt;

/// A setting that cannot work, such as a concurrency of zero.
///
/// The message names the setting, the value it was given and what would be accepted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    setting: &'static str,
    value: String,
    requirement: &'static str,
}

impl ConfigError {
    /// `requirement` completes the sentence "it must ...".
    pub(crate) fn new(
        setting: &'static str,
        value: impl fmt::Debug,
        requirement: &'static str,
    ) -> Self {
        Self { setting, value: format!("{value:?}"), requirement }
    }

    /// The name of the setting that was refused, such as `"concurrency"`.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid {} {}: it must {}", self.setting, self.value, self.requirement)
    }
}

impl std::error::Error for ConfigError {}
