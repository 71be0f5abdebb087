//! Decides which objects go into the queue, and at which priority.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use keylane::{AddOptions, KeyState, WorkQueue};
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::freshness::Freshness;
use super::give_ups::GiveUps;
use super::object::{Object, revision_of};
use super::objects::Objects;
use super::ownership::{Ownership, Partition};
use crate::ObjectKey;

/// How many of the latest writes may be edits from before this replica began to watch.
const NEWEST: usize = 64;

/// How an object differs from what the store had.
pub(super) struct Update {
    pub key: ObjectKey,
    pub triggers: bool,
    pub ignores_backoff: bool,
    pub begins_deletion: bool,
    /// More than its status has changed, or it is new.
    pub is_edit: bool,
}

pub(super) struct Dispatcher<K: Object> {
    pub queue: WorkQueue<ObjectKey>,
    pub give_ups: GiveUps,
    objects: Arc<Objects<K>>,
    ownership: Arc<Ownership>,
    freshness: Arc<Freshness>,
    /// When each of the other replicas' objects was last edited. Its owner may have been dead by then.
    edited_elsewhere: Mutex<HashMap<ObjectKey, Instant>>,
    all_requested: Notify,
    /// The handle has ended a pause.
    resumed: Notify,
}

impl<K: Object> Dispatcher<K> {
    pub fn new(
        queue: WorkQueue<ObjectKey>,
        objects: Arc<Objects<K>>,
        ownership: Arc<Ownership>,
        freshness: Arc<Freshness>,
    ) -> Self {
        let (give_ups, edited_elsewhere, all_requested, resumed) = Default::default();
        Self {
            queue,
            give_ups,
            objects,
            ownership,
            freshness,
            edited_elsewhere,
            all_requested,
            resumed,
        }
    }

    pub fn add_updated(&self, update: &Update, is_list: bool) {
        let Update { key, triggers, ignores_backoff, begins_deletion, is_edit } = update;
        self.freshness.note_update(key);
        if !triggers || self.freshness.is_waiting(key) {
            return;
        }
        if *begins_deletion {
            self.drop_delay(key);
        }
        let options = if is_list { AddOptions::new().resync() } else { AddOptions::new() };
        if !self.add_if_ours(key, options, *ignores_backoff) && *is_edit {
            self.edited_elsewhere.lock().insert(key.clone(), Instant::now());
        }
    }

    pub fn add_deleted(&self, key: &ObjectKey) {
        if !self.freshness.is_waiting(key) {
            self.drop_delay(key);
            self.queue.add(key.clone());
        }
    }

    /// Forgets an object that has had its last run, and starts the `next` one of its name.
    pub fn pass_on(&self, retired: &ObjectKey, next: Option<ObjectKey>) {
        self.give_ups.forget(retired);
        self.freshness.forget(retired);
        if let Some(next) = next {
            self.queue.add(next);
        }
    }

    /// No add cuts a `retry_after` short, so this forgets the one that `key` has or is about to get.
    fn drop_delay(&self, key: &ObjectKey) {
        let may_be_delayed = self.queue.status(key).is_some_and(|status| match status.state {
            KeyState::Running => true,
            KeyState::Ready => false,
            _ => status.failures > 0,
        });
        if may_be_delayed {
            self.queue.remove(key);
        }
    }

    /// An object that the store lacks is skipped: its own event will trigger it.
    pub fn trigger(&self, reference: &ObjectRef<K>, ignores_backoff: bool) {
        let key = self.objects.store().get(reference).map(|object| ObjectKey::of(&*object));
        if let Some(key) = key.filter(|key| !self.freshness.is_waiting(key)) {
            self.add_if_ours(&key, AddOptions::new(), ignores_backoff);
        }
    }

    /// Queueing another replica's object would only use up our rate and our workers' time.
    pub fn add_if_ours(
        &self,
        key: &ObjectKey,
        mut options: AddOptions,
        ignores_backoff: bool,
    ) -> bool {
        if !self.ownership.may_reconcile(key) {
            return false;
        }
        if !ignores_backoff {
            options = options.respect_backoff().after(self.give_ups.delay_trigger(key));
        }
        self.queue.add_with(key.clone(), options);
        true
    }

    /// Queues every object at low priority: at once, or through
    /// [`serve_triggers_of_all`](Self::serve_triggers_of_all) if that spares each run a request.
    pub fn trigger_all(&self) {
        if self.freshness.is_tracked() {
            self.add_all();
        } else {
            self.all_requested.notify_one();
        }
    }

    pub async fn serve_triggers_of_all(&self) {
        loop {
            self.all_requested.notified().await;
            self.freshness.prepare_for_resync().await;
            self.add_all();
        }
    }

    fn add_all(&self) {
        for key in self.keys_to_reconcile() {
            self.queue.add_with(key, AddOptions::new().resync().respect_backoff());
        }
    }

    pub async fn resync(&self, period: Duration) {
        self.freshness.prepare_for_resync().await;
        self.queue.add_spread(self.keys_to_reconcile(), period);
    }

    fn keys_to_reconcile(&self) -> Vec<ObjectKey> {
        self.objects.keys_where(|key, _| self.ownership.may_reconcile(key))
    }

    /// Queues the objects that this replica has just gained.
    ///
    /// Nothing tells which of them their last owner had got to. Those that were edited within
    /// `window` count as new. Of the rest, the later one was written, the likelier it is owed a run.
    pub fn take_over(&self, gained: &BTreeSet<Partition>, window: Duration) {
        let is_gained = |key: &ObjectKey| gained.contains(&self.ownership.partition_of(key));
        for key in self.objects.deleted_keys().into_iter().filter(is_gained) {
            self.queue.add(key);
        }
        self.forget_edits_older_than(window);
        let edited: HashMap<_, _> =
            self.edited_elsewhere.lock().extract_if(|key, _| is_gained(key)).collect();
        let mut keys = self.objects.keys_where(|_, _| true);
        let revision = |key: &ObjectKey| self.objects.live(key).and_then(|it| revision_of(&*it));
        keys.sort_by_cached_key(|key| Reverse(revision(key)));
        // Their order would not take them past the backlog of an earlier gain.
        let overtaking = if self.queue.stats().ready > NEWEST { NEWEST } else { 0 };
        for (rank, key) in keys.into_iter().enumerate().filter(|(_, key)| is_gained(key)) {
            let (options, is_recent) =
                (AddOptions::new(), rank < overtaking || edited.contains_key(&key));
            self.queue.add_with(key, if is_recent { options } else { options.resync() });
        }
    }

    pub fn forget_edits_older_than(&self, window: Duration) {
        let mut edited = self.edited_elsewhere.lock();
        edited.retain(|_, at| at.elapsed() <= window);
        edited.shrink_to_fit();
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
            self.queue.add(key);
        }
    }

    pub fn note_resume(&self) {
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
