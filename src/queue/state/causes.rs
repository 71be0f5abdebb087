//! What keeps each key where it is, as far as the queue knows. Asking changes nothing.

use std::borrow::Borrow;
use std::panic::Location as SourceLocation;
use std::time::Duration;

use super::given_up::{Surrender, SurrenderId};
use super::{Now, State};
use crate::explain::Cause;
use crate::explain::blocker::Blocker;
use crate::explain::shortlist::KEYS_PER_LOCK;
use crate::queue::explanation::LastRun;
use crate::queue::outcome::Outcome;
use crate::queue::status::{KeyState, KeyStatus};
use crate::queue::store::{Failures, Id, NO_PLACE, Place, RunId, Scan};
use crate::time::Tick;

/// As much about a key as a snapshot needs of every one.
pub(crate) struct Glance {
    pub(crate) state: KeyState,
    /// If the blocker is a limit's line, that limit knows better.
    pub(crate) cause: Cause,
    pub(crate) blocker: Option<Blocker>,
    /// The cause if that limit says that the key could not run.
    pub(crate) if_passed_over: Cause,
    pub(crate) elapsed: Option<Duration>,
    /// For a run that has a worker, the time elapsed less its time aside.
    pub(crate) worked: Option<Duration>,
    pub(crate) place: Place,
    pub(crate) failures: u32,
}

/// All that an explanation needs from under the mutex.
pub(crate) struct Sighting {
    pub(crate) glance: Glance,
    pub(crate) status: KeyStatus,
    pub(crate) aside_at: Option<&'static SourceLocation<'static>>,
    pub(crate) last_run: Option<LastRun>,
    pub(crate) concurrency: usize,
}

impl<K> State<K> {
    pub(crate) fn sight<Q>(&self, hash: u32, key: &Q, now: &mut Now<'_>) -> Option<Sighting>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let Some(id) = self.keys.find(hash, key) else {
            return Some(self.sight_given_up(&self.given_up.find(hash, key)?.1, now.get()));
        };
        let aside = self.keys[id].run().and_then(|run| self.asides.get(run.get()));
        Some(Sighting {
            glance: self.glance(id, now.get()),
            status: self.status_of(id, now),
            aside_at: aside.and_then(|aside| Some(aside.purpose.as_ref()?.at)),
            last_run: self.last_run(id, now.get()),
            concurrency: self.settings.concurrency,
        })
    }

    fn sight_given_up(&self, surrender: &Surrender<K>, now: Tick) -> Sighting {
        let &Surrender { at, priority, failures, ref reason, .. } = surrender;
        let (state, cause, elapsed) = (KeyState::GivenUp, Cause::GivenUp, Some(now.since(at)));
        let (blocker, if_passed_over, worked, place) = (None, cause, None, NO_PLACE);
        Sighting {
            glance: Glance {
                state,
                cause,
                blocker,
                if_passed_over,
                elapsed,
                worked,
                place,
                failures,
            },
            status: KeyStatus { state, priority, failures, due_in: None },
            aside_at: None,
            last_run: Some(LastRun {
                outcome: Outcome::GiveUp,
                reason: reason.clone(),
                ago: elapsed,
            }),
            concurrency: self.settings.concurrency,
        }
    }

    pub(crate) fn given_up(&self) -> impl Iterator<Item = (SurrenderId, &K)> {
        self.given_up.iter()
    }

    pub(crate) fn give_ups(&self) -> u64 {
        self.given_up.ever()
    }

    pub(crate) fn begin_scan(&self) -> Scan {
        self.keys.begin_scan()
    }

    /// The next keys of a scan, with their ages as of `start`.
    pub(crate) fn scan_part(
        &self,
        scan: &mut Scan,
        start: Tick,
    ) -> impl Iterator<Item = (&K, Glance)> {
        let ids = self.keys.scan_part(scan, KEYS_PER_LOCK);
        ids.map(move |id| (&self.keys[id].key, self.glance(id, start)))
    }

    fn glance(&self, id: Id, now: Tick) -> Glance {
        let (entry, extra, state) = (&self.keys[id], self.keys.extra(id), self.state_of(id));
        // A key that was added during its run came due then, and has been ready only since its end.
        let mut since = self.keys.stamps_of(id).map(|it| it.since.max(it.last_run_ended));
        let (mut place, mut blocker, mut worked) = (entry.place, None, None);
        let Failures { backoff_ends, not_before, count: failures, .. } = extra.failures;
        let cause = match (entry.run(), extra.wait) {
            (Some(run_id), _) => {
                let (_, run) = self.keys.run(run_id);
                (since, place) = (since.and(Some(run.began)), run.place);
                worked = since.filter(|_| !run.is_aside).map(|_| now.since(run.work_began));
                let cause;
                (cause, blocker) = self.cause_of_run(run_id);
                cause
            }
            _ if self.is_left_behind(id) => Cause::ShutDown,
            (_, Some(wait)) if state == KeyState::Waiting => {
                (since, blocker) = (Some(self.waits[wait].since), self.waits[wait].link.blocker());
                Cause::Future
            }
            _ if state == KeyState::Ready => self.cause_of_ready(id, now),
            _ if ![backoff_ends, not_before].map(Some).contains(&self.keys.timer(id)) => {
                Cause::Timer
            }
            _ if entry.last_outcome() == Some(Outcome::Overloaded) => Cause::Overloaded,
            _ => Cause::Backoff,
        };
        let if_passed_over = self.held_back(id).unwrap_or(Cause::CannotRun);
        let elapsed = since.map(|since| now.since(since));
        Glance { state, cause, blocker, if_passed_over, elapsed, worked, place, failures }
    }

    fn cause_of_run(&self, run: RunId) -> (Cause, Option<Blocker>) {
        match self.asides.get(run.get()).map(|aside| &aside.purpose) {
            None => (Cause::Running, None),
            Some(None) => (Cause::NoWorker, None),
            Some(Some(purpose)) => (Cause::Aside, purpose.blocker.clone()),
        }
    }

    /// What would keep the key from running however many workers were free.
    fn held_back(&self, id: Id) -> Option<Cause> {
        let is_group_full = || self.order.is_full(self.keys.labels(id).group);
        self.is_paused.then_some(Cause::Paused).or(is_group_full().then_some(Cause::GroupFull))
    }

    fn cause_of_ready(&self, id: Id, now: Tick) -> Cause {
        let is_busy = self.keys.running() >= self.run_limit;
        let is_overloaded = self.tuning.as_ref().is_some_and(|tuning| {
            tuning.tuner.next_start() > now || (is_busy && tuning.tuner.is_held_back())
        });
        let next_tenant = self.order.rotation.next_tenant(self.keys[id].priority);
        if let Some(cause) = self.held_back(id) {
            cause
        } else if is_overloaded {
            Cause::Overloaded
        } else if is_busy && next_tenant.is_some_and(|next| next != self.keys.labels(id).tenant) {
            Cause::TenantsTurn
        } else if is_busy {
            Cause::NoWorker
        } else if self.meter.as_ref().is_some_and(|(rate, it)| it.ready_at(rate, 1, now) > now) {
            Cause::Rate
        } else {
            Cause::NotTaken
        }
    }
}
