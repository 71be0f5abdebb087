//! A pool's settings, and the checks on them.

use crate::ConfigError;

/// Invariant: `min` is at most `max`.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) min: u64,
    pub(super) max: u64,
    pub(super) quota: Option<u64>,
    pub(super) spare: u64,
}

impl Bounds {
    pub(super) fn up_to(max: u64) -> Self {
        Self { min: 0, max, quota: None, spare: 0 }
    }

    pub(super) fn quota(&self) -> u64 {
        self.quota.unwrap_or(self.max)
    }

    pub(super) fn check_min(&self, min: u64) -> Result<(), ConfigError> {
        if min > self.max {
            return Err(ConfigError::new("min", min, "be at most the pool's max"));
        }
        Ok(())
    }

    pub(super) fn check_max(&self, max: u64) -> Result<(), ConfigError> {
        if max < self.min {
            return Err(ConfigError::new("max", max, "be at least the pool's min"));
        }
        Ok(())
    }
}
