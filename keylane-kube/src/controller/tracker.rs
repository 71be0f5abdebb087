//! Turns watch events into changes of the limit, the store and the queue, always in that order.
//!
//! The limit goes first, because a reconciler that saw the new state could otherwise be admitted
//! and then lose its slot to the old state's release. The queue goes last, so that no object is
//! triggered before the store has it.
//!
//! The user's closures run under none of the mutexes here.

use std::collections::{BTreeSet, HashSet};
use std::mem;
use std::sync::Arc;

use keylane::{AddOptions, KeyState, WorkQueue};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Object;
use super::hand_over::{Census, HandOver, Position, revision_of};
use super::limits::{Limits, SlotChange};
use super::objects::{Deleted, Objects, Work};
use super::ownership::{Duty, Hold, Ownership, Partition, WHOLE};
use crate::ObjectKey;
use crate::replicas::Fence;

pub(super) struct Tracker<K: Object> {
    pub objects: Arc<Objects<K>>,
    pub queue: WorkQueue<ObjectKey>,
    pub limits: Limits<K>,
    pub ownership: Ownership,
    pub makes_last_runs: bool,
    /// Cancels the reconciles and spares the last runs, so it is heeded only where there are any.
    pub cancel_reconciles: CancellationToken,
    /// Only with last runs and several replicas.
    pub hand_over: Option<Mutex<HandOver<K>>>,
    /// Held while an event, or the end of a last run, changes the limits and the objects together.
    pub committing: Mutex<()>,
}

/// What only the task that follows the watch writes.
pub(super) struct Intake<K: Object> {
    store: Writer<K>,
    /// The list that is arriving. The store shows none of it until it is complete.
    listed: Vec<Update>,
}

impl<K: Object> Intake<K> {
    pub fn new(store: Writer<K>) -> Self {
        Self { store, listed: Vec::new() }
    }
}

/// How an object differs from what the store has.
struct Update {
    key: ObjectKey,
    revision: Option<u64>,
    /// It is new, its spec changed or its deletion began, so its backoff no longer applies.
    new_intent: bool,
    slot_changes: Vec<SlotChange>,
}

impl<K: Object> Tracker<K> {
    pub fn apply(&self, Intake { store, listed }: &mut Intake<K>, event: Event<K>) {
        match event {
            Event::Apply(ref object) => {
                let update = self.compare(object);
                let replaced = self.objects.named_like(&update.key);
                let replaced = replaced.filter(|before| !update.key.has_uid_of(&**before));
                self.commit(
                    store,
                    &event,
                    &[update],
                    replaced.map(Deleted::new).into_iter().collect(),
                );
            }
            Event::Delete(ref object) => {
                self.commit(store, &event, &[], vec![Deleted::new(Arc::new(object.clone()))]);
            }
            Event::Init => {
                listed.clear();
                store.apply_watcher_event(&event);
            }
            Event::InitApply(ref object) => {
                listed.push(self.compare(object));
                store.apply_watcher_event(&event);
            }
            Event::InitDone => {
                let listed = mem::take(listed);
                let keys: HashSet<_> = listed.iter().map(|update| &update.key).collect();
                let stored = self.objects.store().state().into_iter().map(Deleted::new);
                let mut vanished: Vec<_> = stored.filter(|it| !keys.contains(&it.key)).collect();
                vanished.sort_unstable_by(|a, b| a.key.cmp(&b.key));
                self.commit(store, &event, &listed, vanished);
            }
        }
    }

    fn compare(&self, object: &K) -> Update {
        let key = ObjectKey::of(object);
        let before = self.objects.live(&key);
        // Kinds without a generation show the start of their deletion by the timestamp alone.
        let intent = |object: &K| {
            let meta = object.meta();
            (meta.generation, meta.deletion_timestamp.is_some())
        };
        Update {
            key,
            revision: revision_of(object),
            new_intent: before.as_deref().map(intent) != Some(intent(object)),
            slot_changes: self.limits.changes(before.as_deref(), object),
        }
    }

    fn commit(
        &self,
        store: &mut Writer<K>,
        event: &Event<K>,
        updates: &[Update],
        mut gone: Vec<Deleted<K>>,
    ) {
        let is_list = matches!(event, Event::InitDone);
        self.assign_last_runs(event, updates, &mut gone);
        let gone_keys: Vec<_> = gone.iter().map(|deleted| deleted.key.clone()).collect();
        {
            let _committing = self.committing.lock();
            let changes = updates
                .iter()
                .flat_map(|it| it.slot_changes.iter().map(|change| (&it.key, change)));
            self.limits.apply(changes, &gone_keys, is_list, &self.ownership);
            self.objects.write(store, event, gone);
        }

        for key in gone_keys {
            self.queue.add(key);
        }
        let options = if is_list { AddOptions::new().resync() } else { AddOptions::new() };
        for Update { key, new_intent, .. } in updates {
            let options = if *new_intent { options } else { options.respect_backoff() };
            self.add_if_ours(key.clone(), options);
        }
    }

    fn assign_last_runs(&self, event: &Event<K>, updates: &[Update], gone: &mut [Deleted<K>]) {
        if let Some(hand_over) = &self.hand_over {
            let position = match event {
                // The server gives a delete a revision of its own, so `wrap_watch` made this one up.
                Event::Delete(object) if self.has_version_of(object) => None,
                Event::Apply(object) | Event::Delete(object) => {
                    revision_of(object).map(Position::At)
                }
                _ => updates.iter().filter_map(|it| it.revision).max().map(Position::AtLeast),
            };
            let position = position.unwrap_or(Position::AtLeast(0));
            hand_over.lock().advance(position, gone, &self.ownership);
        } else if self.makes_last_runs {
            for Deleted { key, duty, .. } in gone {
                *duty =
                    self.ownership.hold(WHOLE).map(|hold| Duty::new(key, hold, &self.ownership));
            }
        }
    }

    fn has_version_of(&self, object: &K) -> bool {
        let stored = self.objects.live(&ObjectKey::of(object));
        stored.is_some_and(|stored| revision_of(&*stored) == revision_of(object))
    }

    /// What `key`'s next run has to do, and for a reconcile the hold that lets it.
    pub fn work_for(&self, key: &ObjectKey) -> Option<(Work<K>, Option<Hold>)> {
        // Locked first, so that no earlier object of this name gets its duty in between.
        let hand_over = self.hand_over.as_ref().map(Mutex::lock);
        let work = self.objects.work_for(key, || self.ownership.is_stopping())?;
        let Work::Reconcile(object) = &work else { return Some((work, None)) };
        let partition = self.ownership.partition_of(key);
        let is_allowed =
            |hold: &Hold| hand_over.is_none_or(|it| it.allows(partition, hold, key, object));
        let hold = self.ownership.hold(partition).filter(is_allowed);
        Some((work, hold))
    }

    /// Frees what a deleted object held, and lets the next object of its name start.
    pub fn finish_last_run(&self, key: &ObjectKey, made_here: bool) {
        let next = {
            let _committing = self.committing.lock();
            // An object that left the watch's selector may be back, with the same UID.
            if self.objects.live(key).is_none() {
                self.limits.release_deleted(key, made_here, &self.ownership);
            }
            self.objects.forget(key)
        };
        if let Some(next) = next {
            self.queue.add(next);
        }
    }

    /// Takes on the last runs that the earlier owners of these partitions have left to us.
    pub fn begin_tenures(&self, fences: &[(Partition, Fence)], census: Option<Census>) {
        let Some(hand_over) = &self.hand_over else { return };
        let (mut hand_over, census) = (hand_over.lock(), census.map(Arc::new));
        for (partition, fence) in fences {
            self.objects.keep(hand_over.begin(*partition, fence, census.as_ref(), &self.ownership));
        }
    }

    /// Queues the objects that this replica has just gained.
    pub fn take_over(&self, gained: &BTreeSet<Partition>) {
        self.limits.adopt_owned(&self.objects, &self.ownership);
        self.limits.audit_soon();
        let is_gained = |key: &ObjectKey| gained.contains(&self.ownership.partition_of(key));
        for key in self.objects.deleted_keys().into_iter().filter(is_gained) {
            self.queue.add(key);
        }
        for key in self.objects.keys_where(|key, _| is_gained(key)) {
            self.queue.add_with(key, AddOptions::new().resync());
        }
    }

    /// Drops the reconciles that will not start here, and makes each last run due at once.
    pub fn clear_queue_for_last_runs(&self) {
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

    /// An object that the store lacks is skipped: its own event will trigger it.
    pub fn trigger(&self, reference: &ObjectRef<K>) {
        if let Some(object) = self.objects.store().get(reference) {
            self.add_if_ours(ObjectKey::of(&*object), AddOptions::new().respect_backoff());
        }
    }

    pub fn trigger_all(&self) {
        for key in self.keys_to_reconcile() {
            self.queue.add_with(key, AddOptions::new().resync().respect_backoff());
        }
    }

    pub fn keys_to_reconcile(&self) -> Vec<ObjectKey> {
        self.objects.keys_where(|key, _| self.would_reconcile(key))
    }

    fn add_if_ours(&self, key: ObjectKey, options: AddOptions) {
        if self.would_reconcile(&key) {
            self.queue.add_with(key, options);
        }
    }

    /// Queueing any other object would only use up our rate and our workers' time.
    fn would_reconcile(&self, key: &ObjectKey) -> bool {
        self.ownership.owns(key) && !self.ownership.is_stopping()
    }
}
