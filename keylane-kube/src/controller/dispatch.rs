//! Decides which objects go into the queue, and at which priority.
//!
//! # Invariants
//!
//! - A trigger adds an object only if this replica may reconcile it. `take_over` adds all the
//!   objects of a partition when it is gained, so nothing is lost by dropping the others.
//! - A trigger is dropped for an object whose run is waiting for the stores. That run reads them
//!   afterwards, so it sees the change.
//! - A deletion gets past any backoff, and also past a `retry_after`.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use keylane::{AddOptions, KeyState, WorkQueue};
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::causes::{AddPolicy, Causes, Trigger};
use super::freshness::Freshness;
use super::long_runs::LongRuns;
use super::object::{Object, revision_of};
use super::objects::Objects;
use super::ownership::{Ownership, Partition};
use super::source::Notice;
use crate::ObjectKey;

/// At a take-over, this many of the most recently written objects go ahead of a backlog. They may
/// have been edited before this replica began to watch.
const NEWEST: usize = 64;

/// The watches of many namespaces or kinds break together, and their relists then trigger every
/// object at most once in this time.
const BETWEEN_RELIST_TRIGGERS: Duration = Duration::from_secs(2);

/// How an object differs from what the store had.
pub(super) struct Update {
    pub key: ObjectKey,
    pub trigger: Option<Trigger>,
    pub begins_deletion: bool,
    /// More than its status has changed, or it is new.
    pub is_edit: bool,
}

pub(super) struct Dispatcher<K: Object> {
    pub queue: WorkQueue<ObjectKey>,
    pub kind: Arc<str>,
    pub causes: Arc<Causes>,
    pub long_runs: Arc<LongRuns>,
    objects: Arc<Objects<K>>,
    ownership: Arc<Ownership>,
    freshness: Arc<Freshness>,
    /// When each of the other replicas' objects was last edited. Its owner may have been dead by
    /// then.
    edited_elsewhere: Mutex<HashMap<ObjectKey, Instant>>,
    signalled: Notify,
    relisted: Notify,
    last_relist_trigger: Mutex<Option<Instant>>,
    /// The handle has ended a pause.
    resumed: Notify,
}

impl<K: Object> Dispatcher<K> {
    pub fn new(
        queue: WorkQueue<ObjectKey>,
        objects: Arc<Objects<K>>,
        ownership: Arc<Ownership>,
        freshness: Arc<Freshness>,
        causes: Causes,
        long_runs: LongRuns,
    ) -> Self {
        let (edited_elsewhere, signalled, relisted, last_relist_trigger, resumed) =
            Default::default();
        Self {
            queue,
            kind: causes.kind.clone(),
            causes: Arc::new(causes),
            long_runs: Arc::new(long_runs),
            objects,
            ownership,
            freshness,
            edited_elsewhere,
            signalled,
            relisted,
            last_relist_trigger,
            resumed,
        }
    }

    pub fn add_updated(&self, update: &Update, is_list: bool) {
        let Update { key, trigger, begins_deletion, is_edit } = update;
        self.freshness.record_update(key);
        let Some(trigger) = trigger else { return };
        let options = if is_list { AddOptions::new().resync() } else { AddOptions::new() };
        if self.add_if_ours(key, options, trigger) {
            if *begins_deletion && !self.freshness.give_to_waiting_run(key, true) {
                self.add_for_deletion(key, options);
            }
            return;
        }
        if *is_edit {
            self.edited_elsewhere.lock().insert(key.clone(), Instant::now());
        }
        // A hand-over starts no run, but may be called off while one from before it goes on.
        let is_running = || self.queue.status(key).is_some_and(|it| it.state == KeyState::Running);
        if (*begins_deletion || trigger.supersedes(key)) && is_running() {
            self.add(key, AddOptions::new().supersede());
        }
    }

    pub fn add_deleted(&self, key: &ObjectKey) {
        if !self.freshness.give_to_waiting_run(key, true) {
            self.add_for_deletion(key, AddOptions::new());
        }
    }

    /// Forgets an object that has had its last run, and starts the `next` one of its name.
    pub fn pass_on(&self, retired: &ObjectKey, next: Option<ObjectKey>) {
        self.freshness.forget(retired);
        if let Some(next) = next {
            self.add(&next, AddOptions::new());
        }
    }

    /// Adds `key` so that it runs at once. No add cuts a `retry_after` short, so the key is removed
    /// first.
    fn add_for_deletion(&self, key: &ObjectKey, options: AddOptions) {
        let remove_if = |state| {
            self.queue.status(key).is_some_and(|it| it.state == state) && self.queue.remove(key)
        };
        // A run that is under way may yet return a `retry_after`. After a remove, its action is
        // ignored.
        remove_if(KeyState::Running);
        self.add(key, options.supersede());
        // A key that is still delayed has a `retry_after`, perhaps from a run that ended just
        // before the first check.
        if remove_if(KeyState::Delayed) {
            self.add(key, options);
        }
    }

    /// An object that the store lacks is skipped: its own event will trigger it.
    pub fn trigger(&self, reference: &ObjectRef<K>, trigger: &Trigger) {
        if let Some(object) = self.objects.store().get(reference) {
            self.add_if_ours(&ObjectKey::of(&*object), AddOptions::new(), trigger);
        }
    }

    /// Queueing another replica's object would only use up our rate and our workers' time.
    fn add_if_ours(&self, key: &ObjectKey, options: AddOptions, trigger: &Trigger) -> bool {
        if !self.ownership.may_reconcile(key) {
            return false;
        }
        if let Some(policy) = self.record(key, trigger) {
            self.add(key, with_policy(options, policy));
        }
        true
    }

    /// `None` if a run that has yet to read the stores stands for the trigger.
    fn record(&self, key: &ObjectKey, trigger: &Trigger) -> Option<AddPolicy> {
        let policy = self.causes.record(key, trigger);
        // A resync does not start now, so no run can stand for it.
        let is_resync = matches!(trigger, Trigger::Resync);
        (is_resync || !self.freshness.give_to_waiting_run(key, policy.supersedes)).then_some(policy)
    }

    /// How the queue is to add `key`, if at all, now that something which it depends on is
    /// notified.
    pub fn on_notify(&self, key: &ObjectKey) -> Option<AddOptions> {
        let trigger = match Notice::present() {
            Some(Notice::Change(event)) => Trigger::of_event(event),
            Some(Notice::EarlierChange) => return None,
            None => Trigger::Notification,
        };
        let policy = self.ownership.may_reconcile(key).then(|| self.record(key, &trigger))??;
        Some(with_policy(AddOptions::new(), policy))
    }

    /// For a trigger that came during a reconcile of `key`, and has turned out to be news.
    pub fn add_news(&self, key: &ObjectKey, policy: AddPolicy) {
        if self.ownership.may_reconcile(key) {
            self.add(key, with_policy(AddOptions::new(), policy));
        }
    }

    /// Ends a reconcile of `key`, and lets what has turned out to be news cut its backoff short.
    pub fn end_reconcile(&self, key: &ObjectKey, advance: Option<Duration>) {
        if let Some(policy) = self.causes.end_run(key, advance) {
            self.add_news(key, policy);
        }
    }

    /// The queue may call a user's closure, such as that of `fair_by`.
    fn add(&self, key: &ObjectKey, options: AddOptions) {
        let add = || self.queue.add_with(key.clone(), options);
        self.objects.closures.guard_key("a closure of the queue", key, add);
    }

    /// Queues every object at low priority: at once, or through
    /// [`serve_triggers_of_all`](Self::serve_triggers_of_all) if that spares runs or requests.
    pub fn trigger_all(&self, trigger: Trigger) {
        let is_signal = matches!(trigger, Trigger::Signal);
        if self.freshness.is_tracked() && (is_signal || self.begin_relist_trigger().is_ok()) {
            self.add_all(AddOptions::new(), &trigger);
        } else {
            if is_signal { &self.signalled } else { &self.relisted }.notify_one();
        }
    }

    /// Records that a relist triggers every object now. If the last did so too recently, returns
    /// the time left to wait.
    fn begin_relist_trigger(&self) -> Result<(), Duration> {
        let mut last = self.last_relist_trigger.lock();
        match last.map(|last| BETWEEN_RELIST_TRIGGERS.saturating_sub(last.elapsed())) {
            None | Some(Duration::ZERO) => *last = Some(Instant::now()),
            Some(left) => return Err(left),
        }
        Ok(())
    }

    pub async fn serve_triggers_of_all(&self) {
        let serve = async |requests: &Notify, trigger| loop {
            requests.notified().await;
            while matches!(trigger, Trigger::RelatedList)
                && let Err(left) = self.begin_relist_trigger()
            {
                sleep(left).await;
            }
            // This pass also stands for the requests that have come meanwhile.
            requests.notified().now_or_never();
            self.freshness.prepare_for_resync().await;
            self.add_all(AddOptions::new(), &trigger);
        };
        tokio::join!(
            serve(&self.signalled, Trigger::Signal),
            serve(&self.relisted, Trigger::RelatedList),
        );
    }

    pub async fn resync(&self, period: Duration) {
        self.freshness.prepare_for_resync().await;
        self.add_all(AddOptions::new().spread(period), &Trigger::Resync);
    }

    fn add_all(&self, options: AddOptions, trigger: &Trigger) {
        for key in self.keys_to_reconcile() {
            self.add_if_ours(&key, options.resync(), trigger);
        }
    }

    fn keys_to_reconcile(&self) -> Vec<ObjectKey> {
        self.objects.keys_where(|key, _| self.ownership.may_reconcile(key))
    }

    /// Queues the objects that this replica has just gained.
    ///
    /// Nothing tells which of them their last owner had got to. Those that were edited within
    /// `window` count as new. Of the rest, the later one was written, the likelier it is owed a
    /// run.
    pub fn take_over(&self, gained: &BTreeSet<Partition>, window: Duration) {
        let is_gained = |key: &ObjectKey| gained.contains(&self.ownership.partition_of(key));
        for key in self.objects.deleted_keys().into_iter().filter(is_gained) {
            self.add(&key, AddOptions::new());
        }
        self.forget_edits_older_than(window);
        let edited: HashMap<_, _> =
            self.edited_elsewhere.lock().extract_if(|key, _| is_gained(key)).collect();
        let mut keys = self.objects.keys_where(|_, _| true);
        keys.extend(self.objects.unreadable_keys().filter(|key| self.objects.live(key).is_none()));
        let revision = |key: &ObjectKey| self.objects.live(key).and_then(|it| revision_of(&*it));
        keys.sort_by_cached_key(|key| Reverse(revision(key)));
        // Low-priority keys run in order, so these would wait behind the backlog of an earlier
        // take-over.
        let overtaking = if self.queue.stats().ready > NEWEST { NEWEST } else { 0 };
        for (rank, key) in keys.into_iter().enumerate().filter(|(_, key)| is_gained(key)) {
            let (options, is_recent) =
                (AddOptions::new(), rank < overtaking || edited.contains_key(&key));
            self.causes.record(&key, &Trigger::TakeOver);
            self.add(&key, if is_recent { options } else { options.resync() });
        }
    }

    pub fn forget_edits_older_than(&self, window: Duration) {
        let mut edited = self.edited_elsewhere.lock();
        edited.retain(|_, at| at.elapsed() <= window);
        edited.shrink_to_fit();
    }

    /// Drops the dependencies of the objects that have moved to another replica. Only a run can
    /// replace dependencies, so each gets one, which calls nothing.
    pub fn forget_others_dependencies(&self) {
        let is_left =
            |key: &ObjectKey| !self.ownership.owns(key) && self.queue.status(key).is_none();
        if self.queue.stats().dependents > 0 {
            self.queue
                .unfinished()
                .into_iter()
                .filter(is_left)
                .for_each(|key| self.add(&key, AddOptions::new().resync()));
        }
    }

    /// Drops the reconciles that will not start here, and makes each last run due at once.
    pub fn keep_only_last_runs(&self) {
        let is_waiting = |key: &ObjectKey, _: &K| {
            self.queue.status(key).is_some_and(|status| status.state != KeyState::Running)
        };
        for key in self.objects.keys_where(is_waiting) {
            self.queue.remove(&key);
        }
        for key in self.objects.deleted_keys() {
            self.add(&key, AddOptions::new());
        }
    }

    pub fn notify_resume(&self) {
        self.resumed.notify_waiters();
    }

    pub async fn until_not_paused(&self) {
        loop {
            let resumed = self.resumed.notified();
            if !self.queue.stats().paused {
                return;
            }
            resumed.await;
        }
    }

    pub fn objects(&self) -> &Objects<K> {
        &self.objects
    }

    pub fn ownership(&self) -> &Ownership {
        &self.ownership
    }
}

fn with_policy(options: AddOptions, policy: AddPolicy) -> AddOptions {
    let AddPolicy { cuts_backoff, supersedes, delay, is_low } = policy;
    let options = if is_low { options.resync() } else { options };
    let options = if cuts_backoff { options } else { options.respect_backoff() };
    if supersedes { options.supersede() } else { options }.after(delay)
}
