//! The public setting.

use crate::ConfigError;

/// The bounds of a concurrency that finds itself, for
/// [`WorkQueueBuilder::adaptive`](crate::WorkQueueBuilder::adaptive) and
/// [`AdaptiveLimit`](crate::AdaptiveLimit). They are its only settings.
///
#[doc = include_str!("../../../docs/adaptive.md")]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Adaptive {
    pub(super) min: usize,
    pub(super) max: usize,
}

impl Adaptive {
    /// From `min` to `max` calls at once. A zero, or bounds in the wrong order, are a
    /// [`ConfigError`] where they are put to use.
    pub const fn between(min: usize, max: usize) -> Self {
        Self { min, max }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if self.min == 0 {
            Err(ConfigError::new("adaptive minimum", self.min, "be at least 1"))
        } else if self.max < self.min {
            Err(ConfigError::new("adaptive maximum", self.max, "be at least the minimum"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn clamp(&self, limit: usize) -> usize {
        limit.clamp(self.min, self.max)
    }
}
