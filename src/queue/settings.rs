//! The plain settings of a queue, and which of them are valid.

use std::time::Duration;

use crate::{Adaptive, Backoff, ConfigError, Jitter, Rate};

#[derive(Debug, Clone, Copy)]
pub(super) struct Settings {
    pub(super) concurrency: usize,
    pub(super) adaptive: Option<Adaptive>,
    pub(super) backoff: Backoff,
    pub(super) jitter: Jitter,
    pub(super) max_advances: u32,
    pub(super) group_limit: usize,
    pub(super) debounce: Option<Debounce>,
    pub(super) rate: Option<Rate>,
    pub(super) max_keys: usize,
    pub(super) timeout: Option<Duration>,
    pub(super) keeps_times: bool,
    /// Whether keys have groups or tenants.
    pub(super) has_labels: bool,
    pub(super) has_tenants: bool,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Debounce {
    pub(super) quiet: Duration,
    pub(super) max_wait: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            concurrency: 8,
            adaptive: None,
            backoff: Backoff::default(),
            jitter: Jitter::default(),
            max_advances: 32,
            group_limit: usize::MAX,
            debounce: None,
            rate: None,
            max_keys: usize::MAX,
            timeout: None,
            keeps_times: false,
            has_labels: false,
            has_tenants: false,
        }
    }
}

impl Settings {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        require_some("concurrency", self.concurrency)?;
        require_some("group limit", self.group_limit)?;
        require_some("max_keys", self.max_keys)?;
        self.adaptive.as_ref().map_or(Ok(()), Adaptive::validate)?;
        self.backoff.validate()?;
        self.jitter.validate()?;
        if let Some(rate) = self.rate {
            rate.validate()?;
        }
        if let Some(timeout) = self.timeout {
            require_time("timeout", timeout)?;
        }
        if let Some(Debounce { quiet, max_wait }) = self.debounce {
            require_time("debounce quiet", quiet)?;
            if max_wait < quiet {
                let requirement = "be at least the quiet spell";
                return Err(ConfigError::new("debounce max_wait", max_wait, requirement));
            }
        }
        Ok(())
    }
}

pub(super) fn require_some(setting: &'static str, count: usize) -> Result<(), ConfigError> {
    if count == 0 { Err(ConfigError::new(setting, count, "be at least 1")) } else { Ok(()) }
}

fn require_time(setting: &'static str, time: Duration) -> Result<(), ConfigError> {
    if time.is_zero() {
        Err(ConfigError::new(setting, time, "be longer than zero"))
    } else {
        Ok(())
    }
}
