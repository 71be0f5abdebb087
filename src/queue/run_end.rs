//! What a hook is told at the end of a run.

use std::time::Duration;

use super::outcome::Outcome;

/// The end of a run, for [`on_run_end`](crate::WorkQueueBuilder::on_run_end).
#[derive(Debug)]
#[non_exhaustive]
pub struct RunEnd<'a, K> {
    /// The key that ran.
    pub key: &'a K,
    /// Its action, or how it failed.
    pub outcome: Outcome,
    /// What it gave [`Action::because`](crate::Action::because), its error, or its panic's message, in full.
    pub reason: Option<&'a str>,
    /// How long it took, less its time [aside](crate::step_aside).
    pub duration: Duration,
    /// As [`Action::delay`](crate::Action::delay).
    pub delay: Option<Duration>,
    /// How many times in a row the key had failed before this run.
    pub earlier_failures: u32,
}
