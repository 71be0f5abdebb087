//! What an action makes of its key.

use std::time::Duration;

use super::promotions::Promotion;
use super::runs::Run;
use super::{Now, State};
use crate::Priority;
use crate::park_link::ParkLink;
use crate::queue::event::Event;
use crate::queue::outcome::{Next, Terms, Verdict};
use crate::queue::store::{Failures, Id, Location, WaitId};
use crate::time::Tick;

impl<K> State<K> {
    /// For a key that still counts as running. Returns its new wait, if it is to be parked.
    pub(super) fn apply(
        &mut self,
        id: Id,
        run: Run,
        next: Next<Box<dyn Send>>,
        Terms { priority, verdict, outcome, .. }: Terms,
        now: &mut Now<'_>,
    ) -> Option<(WaitId, ParkLink)> {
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

        let (mut advances, mut parked) = (0, None);
        // When the next run is due, and the highest priority that it inherits.
        let request = match next {
            Next::Nothing => None,
            Next::Requeue(delay) => Some((self.after_jitter(delay, now), Priority::Normal)),
            Next::Advance(delay) => {
                if before.advances < self.settings.max_advances {
                    advances = before.advances + 1;
                    self.keys[id].place = run.place;
                }
                Some((now.after(delay), Priority::High))
            }
            Next::Retry(at_least) => {
                failures.not_before = now.after(at_least);
                let delay =
                    self.settings.backoff.delay(failures.backoff_steps.into()).max(at_least);
                Some((self.after_jitter(delay, now), Priority::Normal))
            }
            Next::Wait(future) => {
                parked = Some(self.park(id, future, priority.unwrap_or(Priority::High), now.get()));
                None
            }
        };
        let failed_until = request.map(|(due, _)| due).filter(|_| verdict == Verdict::Failure);
        failures.backoff_ends = failed_until.unwrap_or(failures.backoff_ends);

        let mut wait = parked.as_ref().map(|&(wait, _)| wait);
        match before.wait {
            Some(old) if failed_until.is_some() && self.keep_place(old) => wait = Some(old),
            Some(old) => self.discard_wait(old),
            None => {}
        }
        if (failures, advances, wait) != (before.failures, before.advances, before.wait) {
            self.keys.edit_extra(id, |extra| {
                (extra.failures, extra.advances, extra.wait) = (failures, advances, wait);
            });
        }

        self.postpone(id, run.forced_due.min(failures.backoff_ends).max(failures.not_before), now);
        if let Some((due, highest)) = request {
            let wanted = priority.unwrap_or_else(|| self.inherit(id, run, promotion, due, highest));
            self.ask_after_run(id, run, due, wanted, now);
        }
        parked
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
            self.keys.set_timer(id, earliest);
        }
    }
}
