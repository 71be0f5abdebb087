//! Who is told of a run's end: the log, and the user's hooks.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tracing::field;

use super::shared::Shared;
use crate::queue::action::Action;
use crate::queue::outcome::Outcome;
use crate::queue::run_end::RunEnd;
use crate::queue::store::RunId;

impl<K> Shared<K> {
    /// For a run that still holds its key, so that the reports of one key come in order, and a
    /// drain waits for them. A panic in here is caught.
    #[inline(always)]
    pub(super) fn report_end(
        &self,
        run: RunId,
        failures: u32,
        action: Action,
        may_log: bool,
    ) -> Action {
        let is_grave =
            matches!(action.outcome(), Outcome::Panic | Outcome::Timeout | Outcome::GiveUp);
        let logs = may_log && (is_grave || action.terms.has_error);
        if logs || !self.hooks.on_run_end.is_empty() {
            // Moved, so that the action of a run with no audience need not be built in memory.
            let reported = action;
            self.tell_of_end(run, failures, &reported, logs);
            return reported;
        }
        action
    }

    #[inline(never)]
    fn tell_of_end(&self, run: RunId, failures: u32, action: &Action, logs: bool) {
        let (hooks, outcome) = (&self.hooks, action.outcome());
        let mut ended = None;
        let needs_key = hooks.show_key.is_some() || !hooks.on_run_end.is_empty();
        if let Some(clone) = hooks.clone_key.get().filter(|_| needs_key) {
            self.shielded("the key's `Clone`", || {
                ended = Some(self.look(|state, now| {
                    let (key, duration) = state.run_so_far(run, now);
                    (clone(key), duration)
                }));
            });
        }
        let reason = action.reason();
        if logs {
            let mut shown = None;
            if let (Some(show), Some((key, _))) = (&hooks.show_key, &ended) {
                self.shielded("`show_key`", || shown = Some(show(key)));
            }
            let _ = catch_unwind(AssertUnwindSafe(|| self.log(outcome, shown.as_deref(), reason)));
        }
        let Some((key, duration)) = ended else { return };
        let (delay, earlier_failures) = (action.delay(), failures);
        let end = RunEnd { key: &key, outcome, reason, duration, delay, earlier_failures };
        for hook in &hooks.on_run_end {
            self.shielded("an `on_run_end` hook", || hook(&end));
        }
        self.shielded("the key's `Drop`", || drop(key));
    }

    fn log(&self, outcome: Outcome, key: Option<&str>, reason: Option<&str>) {
        let queue = self.hooks.name.as_deref();
        match outcome {
            Outcome::Panic => tracing::error!(queue, key, panic = reason, "the handler panicked"),
            Outcome::Timeout => {
                let timeout = self.timeout.map(field::debug);
                tracing::warn!(queue, key, timeout, "the handler timed out");
            }
            Outcome::GiveUp => {
                tracing::error!(queue, key, reason, "the handler gave up on its key")
            }
            _ => {
                tracing::warn!(queue, key, error = reason.map(field::display), "the handler failed")
            }
        }
    }

    fn shielded(&self, culprit: &str, user_code: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(user_code)).is_err() {
            tracing::error!(queue = self.hooks.name, "{culprit} panicked at the end of a run");
        }
    }
}
