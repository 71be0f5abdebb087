//! What an action makes of its key.

use std::time::Duration;

use super::State;
use super::event::Event;
use super::now::Now;
use super::records::{Promotion, Run};
use crate::Priority;
use crate::context::RunLink;
use crate::queue::outcome::{Next, Outcome, Terms, Verdict};
use crate::queue::store::{Failures, Id, LONGEST_SPACING, Location, RunId, Spacing, WaitId};
use crate::time::Tick;

/// How long an add has to wait once an earlier one has brought a run forward in vain. It doubles from there.
const SHORTEST_SPACING: Duration = Duration::from_millis(10);

impl<K> State<K> {
    /// For a key that still counts as running. Returns its new wait, if it is to be parked. It takes the
    /// run's `link` if the key keeps it.
    pub(super) fn apply(
        &mut self,
        run_id: RunId,
        next: Next<Box<dyn Send>>,
        Terms { priority, verdict, outcome, .. }: Terms,
        link: &mut Option<RunLink>,
        now: &mut Now<'_>,
    ) -> Option<(WaitId, RunLink)> {
        let (id, &run) = self.keys.run(run_id);
        let promotion = self.take_promotion(id);
        let before = *self.keys.extra(id);
        let mut failures = match verdict {
            Verdict::Success => Failures::NONE,
            Verdict::Undecided => before.failures,
            Verdict::Failure => Failures {
                count: before.failures.count.saturating_add(1),
                backoff_steps: (before.failures.backoff_steps)
                    .saturating_add(u16::from(!run.began_in_backoff)),
                was_overloaded: before.failures.was_overloaded || outcome.is_overload(),
                ..Failures::NONE
            },
        };

        let (mut advances, mut future) = (0, None);
        // When the next run is due, and the highest priority that it inherits.
        let is_retry = matches!(next, Next::Retry(_));
        let mut request = match next {
            Next::Nothing => None,
            Next::Requeue(delay) => Some((self.after_jitter(delay, now), Priority::Normal)),
            Next::Advance(delay) => {
                if before.advances < self.settings.max_advances {
                    advances = before.advances + 1;
                }
                Some((now.after(delay), Priority::High))
            }
            Next::Retry(at_least) => {
                failures.not_before = now.after(at_least);
                let delay =
                    self.settings.backoff.delay(failures.backoff_steps.into()).max(at_least);
                Some((self.after_jitter(delay, now), Priority::Normal))
            }
            Next::Wait(awaited) => {
                future = Some((awaited, priority.unwrap_or(Priority::High)));
                None
            }
        };
        let mut failed_until = request.map(|(due, _)| due).filter(|_| verdict == Verdict::Failure);
        if verdict == Verdict::Failure || outcome == Outcome::GiveUp {
            // A backoff that a superseding add has reset says nothing of how long the key has failed.
            let is_reset = is_retry && before.failures.is_reset();
            let spacing =
                self.widen_spacing(before.failures, failed_until.filter(|_| !is_reset), now);
            if let Some((due, _)) = request.as_mut().filter(|_| is_reset) {
                *due = spacing.until.max(*due);
                failed_until = Some(*due);
            }
            let is_hurried = match failed_until {
                Some(due) => run.forced_due < due && !now.has_reached(due),
                None => self.keys[id].location() != Location::Nowhere,
            };
            failures.spacing = Spacing { is_hurried, ..spacing };
        }
        failures.backoff_ends = failed_until.unwrap_or(failures.backoff_ends);
        if run.is_superseded {
            let Failures { not_before, spacing, .. } = failures;
            failures = Failures { not_before, spacing, ..Failures::NONE };
        }

        let (wait, parked) = match (future, before.wait) {
            (None, None) => (None, None),
            (future, _) => {
                // Neither a failure nor a run that is out of date says that the key needs no slot.
                let keeps_places = failed_until.is_some() || run.is_superseded;
                self.replace_wait(run_id, future, link, keeps_places, now)
            }
        };
        self.set_history(id, failures, advances, wait);

        let is_spaced = failures.spacing.until != Tick::START && !self.is_awaited(id);
        let spaced = if is_spaced { failures.spacing.until } else { Tick::START };
        let earliest =
            run.forced_due.min(failures.backoff_ends).max(failures.not_before).max(spaced);
        self.postpone(id, earliest, now);
        // After that, which takes the sequence number of a request that it holds back.
        if advances > 0 {
            self.keys[id].seq = run.seq;
            self.record_if_overtaker(id);
        }
        if let Some((due, highest)) = request {
            let wanted = priority.unwrap_or_else(|| self.inherit(id, run, promotion, due, highest));
            self.ask_after_run(id, run, due, wanted, now);
        }
        parked
    }

    /// What `apply` comes to for a requeue of a key that has no history and no other request.
    #[inline(always)]
    pub(super) fn requeue(&mut self, run: RunId, delay: Duration, terms: Terms, now: &mut Now<'_>) {
        let (id, &Run { priority, .. }) = self.keys.run(run);
        let due = self.after_jitter(delay, now);
        self.keys[id].priority = terms.priority.unwrap_or(priority.min(Priority::Normal));
        if due == Tick::START {
            self.bring_forward(id, due, now);
        } else {
            self.set_timer(id, due);
            self.observe(Event::Delayed, now);
        }
    }

    fn set_history(&mut self, id: Id, failures: Failures, advances: u32, wait: Option<WaitId>) {
        let before = self.keys.extra(id);
        if (failures, advances, wait) != (before.failures, before.advances, before.wait) {
            self.keys.edit_extra(id, |extra| {
                (extra.failures, extra.advances, extra.wait) = (failures, advances, wait);
            });
        }
    }

    /// Returns the wait that the key has from now on, and that again with its link if it is a new one.
    #[inline(never)]
    fn replace_wait(
        &mut self,
        run: RunId,
        future: Option<(Box<dyn Send>, Priority)>,
        link: &mut Option<RunLink>,
        keeps_places: bool,
        now: &mut Now<'_>,
    ) -> (Option<WaitId>, Option<(WaitId, RunLink)>) {
        let id = self.keys.run(run).0;
        let old = self.keys.extra(id).wait;
        let parked = future.map(|(future, priority)| {
            let link = link.take().unwrap_or_else(|| self.new_link(run, None));
            (self.park(id, future, priority, link.clone(), now.get()), link)
        });
        let wait = match &parked {
            Some((wait, _)) => Some(*wait),
            None => old.filter(|&old| self.keep_places(old, link, keeps_places)),
        };
        if let Some(old) = old.filter(|&old| Some(old) != wait) {
            self.discard_wait(old);
        }
        (wait, parked)
    }

    /// The spacing after a run that has failed until `backoff_ends`, or has given up.
    fn widen_spacing(
        &self,
        failures: Failures,
        backoff_ends: Option<Tick>,
        now: &mut Now<'_>,
    ) -> Spacing {
        let before = failures.spacing;
        if !before.is_hurried {
            // Until the backoff has caught up, only the streak keeps late events from starting it anew for ever.
            return Spacing {
                streak: before.streak * u8::from(failures.is_reset()),
                ..Spacing::NONE
            };
        }
        let doubled = SHORTEST_SPACING.saturating_mul(1 << before.streak.min(16));
        let streak = before.streak.saturating_add(1);
        // A give-up or a superseding add resets the backoff, so use the one that the streak would have earned.
        let backoff_ends = backoff_ends
            .unwrap_or_else(|| now.after(self.settings.backoff.delay(u32::from(streak) + 1)));
        let until = now.after(doubled.min(LONGEST_SPACING)).min(backoff_ends);
        Spacing { until, streak, is_hurried: false }
    }

    #[inline]
    fn after_jitter(&mut self, delay: Duration, now: &mut Now<'_>) -> Tick {
        now.after(self.settings.jitter.lengthen(delay, &mut self.rng))
    }

    /// The priority of the next run, where the action names none. If a resync began this run early,
    /// its key gets its own priority back from the time that it was due.
    fn inherit(
        &mut self,
        id: Id,
        run: Run,
        promotion: Option<Promotion>,
        due: Tick,
        highest: Priority,
    ) -> Priority {
        match promotion {
            Some(Promotion { at, to, .. }) if at <= due => {
                return to.max(run.priority).min(highest);
            }
            Some(Promotion { at, to, .. }) => self.promote_later(id, at, to.min(highest)),
            None => {}
        }
        run.priority.min(highest)
    }

    #[inline(always)]
    fn ask_after_run(
        &mut self,
        id: Id,
        run: Run,
        due: Tick,
        priority: Priority,
        now: &mut Now<'_>,
    ) {
        if due != Tick::START {
            self.observe(Event::Delayed, now);
        }
        let resync_comes_first =
            run.is_resynced && self.keys.timer(id).unwrap_or(Tick::START) < due;
        if resync_comes_first && self.keys[id].priority < priority {
            self.promote_later(id, due, priority);
        } else {
            self.raise_priority(id, priority);
        }
        self.bring_forward(id, due, now);
    }

    /// Holds what was asked for during a run back until `earliest`.
    fn postpone(&mut self, id: Id, earliest: Tick, now: &mut Now<'_>) {
        let too_early = self.keys[id].location() != Location::Nowhere
            && self.keys.timer(id).is_none_or(|due| due < earliest)
            && !now.has_reached(earliest);
        if too_early {
            self.withdraw(id, now);
            self.set_timer(id, earliest);
        }
    }
}
