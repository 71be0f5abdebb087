//! Slows down an object that triggers itself in each reconcile that its error policy gives up on.
//!
//! The queue has no backoff for a run that asks for no retry. Nor can a trigger be dropped, because
//! nothing tells the reconciler's own write from the one that the object waits for. So it is delayed.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use keylane::Backoff;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::ObjectKey;
use crate::shrink::smaller_capacity;

/// An object that has no trigger for this long after a reconcile is not in a loop. A watch may lag so far.
const REST: Duration = Duration::from_secs(30);

tokio::task_local! {
    static GAVE_UP: Cell<bool>;
}

/// Lets an error policy within `reconcile` call [`note`].
pub(super) fn scope<F: Future>(reconcile: F) -> impl Future<Output = F::Output> {
    GAVE_UP.scope(Cell::new(false), reconcile)
}

/// Says that the present reconcile has failed, and has set no time for another.
pub(super) fn note() {
    _ = GAVE_UP.try_with(|gave_up| gave_up.set(true));
}

/// The objects whose last reconcile ended so.
#[derive(Default)]
pub(super) struct GiveUps(Mutex<HashMap<ObjectKey, Streak>>);

struct Streak {
    length: u32,
    delays_until: Instant,
    /// When the latest reconcile ended, unless it still runs.
    ended_at: Option<Instant>,
    /// These two count from the start of the latest reconcile.
    has_delayed: bool,
    was_triggered_without_rest: bool,
}

impl GiveUps {
    /// A trigger may come before the reconcile's outcome does, so this assumes that it will fail again.
    pub fn begin_reconcile(&self, key: &ObjectKey) {
        let mut streaks = self.0.lock();
        let Some(streak) = streaks.get_mut(key) else { return };
        let now = Instant::now();
        // Not by the time now, since a wait for a worker is no rest.
        if !std::mem::take(&mut streak.was_triggered_without_rest) {
            streak.length = 0;
        }
        streak.length = streak.length.saturating_add(1);
        streak.delays_until = now + Backoff::default().delay(streak.length);
        (streak.ended_at, streak.has_delayed) = (None, false);
    }

    /// Call it within [`scope`]. Returns whether a trigger was delayed that should not have been.
    pub fn end_reconcile(&self, key: &ObjectKey) -> bool {
        if !GAVE_UP.with(Cell::get) {
            return self.remove(key).is_some_and(|streak| streak.has_delayed);
        }
        let (mut streaks, now) = (self.0.lock(), Instant::now());
        let streak = streaks.entry(key.clone()).or_insert(Streak {
            length: 1,
            delays_until: now,
            ended_at: None,
            has_delayed: false,
            was_triggered_without_rest: false,
        });
        streak.ended_at = Some(now);
        streak.delays_until = now + Backoff::default().delay(streak.length);
        false
    }

    /// How long a trigger that comes now has to wait.
    pub fn delay_trigger(&self, key: &ObjectKey) -> Duration {
        self.0.lock().get_mut(key).map_or(Duration::ZERO, |streak| {
            let now = Instant::now();
            streak.was_triggered_without_rest |=
                streak.ended_at.is_none_or(|ended_at| now <= ended_at + REST);
            if !streak.was_triggered_without_rest {
                return Duration::ZERO;
            }
            let delay = streak.delays_until.saturating_duration_since(now);
            streak.has_delayed |= !delay.is_zero();
            delay
        })
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.remove(key);
    }

    fn remove(&self, key: &ObjectKey) -> Option<Streak> {
        let mut streaks = self.0.lock();
        if streaks.is_empty() {
            return None;
        }
        let streak = streaks.remove(key);
        if let Some(capacity) = smaller_capacity(streaks.len(), streaks.capacity()) {
            streaks.shrink_to(capacity);
        }
        streak
    }
}
