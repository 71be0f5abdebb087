//! What keeps each key where it is, as far as the queue knows. Asking changes nothing.

use std::borrow::Borrow;
use std::time::Duration;

use super::State;
use super::messages::{KeyDetail, KeySummary};
use super::now::Now;
use super::records::Worker;
use super::tombstones::{Memory, TombstoneId};
use crate::Priority;
use crate::context::WaitSite;
use crate::explain::Cause;
use crate::explain::shortlist::KEYS_PER_LOCK;
use crate::queue::explanation::LastRun;
use crate::queue::outcome::Outcome;
use crate::queue::status::{KeyState, KeyStatus};
use crate::queue::store::{Failures, Id, NO_SEQ, RunId, Scan};
use crate::time::Tick;

impl<K> State<K> {
    pub(crate) fn detail<Q>(&self, hash: u32, key: &Q, now: &mut Now<'_>) -> Option<KeyDetail>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let Some(id) = self.keys.find(hash, key) else {
            return self.detail_of_tombstone(&self.tombstones.find(hash, key)?.1.memory, now.get());
        };
        Some(KeyDetail {
            summary: self.summary(id, now.get()),
            status: self.status_of(id, now),
            site: self.keys[id].run().map(|run| self.cause_of_run(run).1).unwrap_or_default(),
            last_run: self.last_run(id, now.get()),
            concurrency: self.settings.concurrency,
            is_worker_kept: self.order.rotation.keeps_worker(),
            dependent: self.dependent_of(id).map(|name| self.dependent(name)),
        })
    }

    fn detail_of_tombstone(&self, memory: &Memory, now: Tick) -> Option<KeyDetail> {
        let give_up = memory.give_up.as_ref().filter(|give_up| give_up.is_listed);
        let (state, cause) = match give_up {
            Some(_) => (KeyState::GivenUp, Cause::GivenUp),
            None => memory.dependent.and(Some((KeyState::Waiting, Cause::Dependency)))?,
        };
        let (priority, failures) =
            give_up.map_or((Priority::Normal, 0), |it| (it.priority, it.failures));
        let ended = (memory.give_up.as_ref().map(|it| (Outcome::GiveUp, it.at, &it.reason)))
            .or(memory.done.as_ref().map(|(at, reason)| (Outcome::Done, *at, reason)));
        let elapsed = ended.map(|(_, at, _)| now.since(at));
        let (blocker, if_passed_over, worked, seq) = (None, cause, None, NO_SEQ);
        let last_run = ended.map(|(outcome, _, reason)| LastRun {
            outcome,
            reason: reason.clone(),
            ago: elapsed,
        });
        Some(KeyDetail {
            summary: KeySummary {
                state,
                cause,
                blocker,
                if_passed_over,
                elapsed,
                worked,
                seq,
                failures,
            },
            status: KeyStatus { state, priority, failures, due_in: None },
            site: WaitSite::default(),
            last_run,
            concurrency: self.settings.concurrency,
            is_worker_kept: false,
            dependent: memory.dependent.map(|name| self.dependent(name)),
        })
    }

    pub(crate) fn given_up(&self) -> impl Iterator<Item = (TombstoneId, &K)> {
        self.tombstones.listed()
    }

    /// A key that is owed no run until a notification. With it come whether its last run gave a reason, and
    /// how long ago that ended.
    pub(crate) fn resting_dependent(
        &self,
        id: TombstoneId,
        now: Tick,
    ) -> Option<(&K, (bool, Option<Duration>))> {
        let tombstone = self.tombstones.get(id)?;
        let KeyDetail { summary, last_run, .. } =
            self.detail_of_tombstone(&tombstone.memory, now)?;
        let rank = (last_run.is_some_and(|it| it.reason.is_some()), summary.elapsed);
        (summary.cause == Cause::Dependency).then_some((&tombstone.key, rank))
    }

    pub(crate) fn give_ups(&self) -> u64 {
        self.tombstones.give_ups()
    }

    pub(crate) fn begin_scan(&self) -> Scan {
        self.keys.begin_scan()
    }

    /// The next keys of a scan, with their ages as of `start`.
    pub(crate) fn scan_part(
        &self,
        scan: &mut Scan,
        start: Tick,
    ) -> impl Iterator<Item = (&K, KeySummary)> {
        let ids = self.keys.scan_part(scan, KEYS_PER_LOCK);
        ids.map(move |id| (&self.keys[id].key, self.summary(id, start)))
    }

    fn summary(&self, id: Id, now: Tick) -> KeySummary {
        let (entry, extra, state) = (&self.keys[id], self.keys.extra(id), self.state_of(id));
        // A key that was added during its run came due then, and has been ready only since its end.
        let mut since = self.keys.stamps_of(id).map(|it| it.since.max(it.last_run_ended));
        let (mut seq, mut blocker, mut worked) = (entry.seq, None, None);
        let Failures { backoff_ends, not_before, spacing, count: failures, .. } = extra.failures;
        let cause = match (entry.run(), extra.wait) {
            (Some(run_id), _) => {
                let (_, run) = self.keys.run(run_id);
                (since, seq) = (since.and(Some(run.began)), run.seq);
                worked = since.filter(|_| !run.is_suspended).map(|_| now.since(run.work_began));
                let (cause, site) = self.cause_of_run(run_id);
                blocker = site.blocker;
                cause
            }
            _ if self.is_left_behind(id) => Cause::ShutDown,
            (_, Some(wait)) if state == KeyState::Waiting => {
                let site = self.waits[wait].links.last().map(|it| it.0.site()).unwrap_or_default();
                (since, blocker) = (Some(self.waits[wait].since), site.blocker);
                Cause::Future
            }
            _ if state == KeyState::Ready => self.cause_of_ready(id, now),
            _ if ![backoff_ends, not_before, spacing.until]
                .map(Some)
                .contains(&self.keys.timer(id)) =>
            {
                Cause::Timer
            }
            _ if entry.last_outcome() == Some(Outcome::Overloaded) => Cause::Overloaded,
            _ => Cause::Backoff,
        };
        let if_passed_over = self.held_back(id).unwrap_or(Cause::CannotRun);
        let elapsed = since.map(|since| now.since(since));
        KeySummary { state, cause, blocker, if_passed_over, elapsed, worked, seq, failures }
    }

    fn cause_of_run(&self, run: RunId) -> (Cause, WaitSite) {
        let Some(linked) = self.links.get(run.get()) else {
            return (Cause::Running, WaitSite::default());
        };
        match linked.worker {
            Worker::AtWork => (Cause::Running, WaitSite::default()),
            Worker::Blocked => (Cause::Running, linked.link.site()),
            Worker::Suspended { woken: Some(_), .. } => (Cause::NoWorker, WaitSite::default()),
            Worker::Suspended { woken: None, .. } => (Cause::Aside, linked.link.site()),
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
        } else if self.order.rotation.keeps_worker()
            || (is_busy && next_tenant.is_some_and(|next| next != self.keys.labels(id).tenant))
        {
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
