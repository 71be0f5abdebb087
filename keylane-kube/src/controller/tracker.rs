//! Turns watch events into changes of the limit, the store and the queue, always in that order.
//!
//! The limit goes first, because a reconciler that saw the new state could otherwise be admitted
//! and then lose its slot to the old state's release. The queue goes last, so that no object is
//! triggered before the store has it.
//!
//! The user's closures run under none of the mutexes here.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use keylane::{AddOptions, KeyState, WorkQueue};
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Object;
use super::give_ups::GiveUps;
use super::hand_over::{Census, HandOver, Position, revision_of};
use super::limits::{Limits, SlotChange};
use super::objects::{Deleted, Objects, Work};
use super::own_writes::OwnWrites;
use super::ownership::{Duty, Hold, Ownership, Partition, WHOLE};
use super::source::{Batch, Cause, Change, Filter};
use crate::ObjectKey;
use crate::replicas::{Election, Fence};

pub(super) struct Tracker<K: Object> {
    pub objects: Arc<Objects<K>>,
    pub queue: WorkQueue<ObjectKey>,
    pub limits: Limits<K>,
    pub ownership: Ownership,
    pub filter: Filter<K>,
    pub own_writes: Arc<OwnWrites>,
    pub give_ups: GiveUps,
    /// The handle has ended a pause.
    pub resumed: Notify,
    pub makes_last_runs: bool,
    pub has_one_watch: bool,
    pub election: Option<Election>,
    /// Cancels the reconciles and spares the last runs, so it is heeded only where there are any.
    pub cancel_reconciles: CancellationToken,
    /// Only with last runs and several replicas.
    pub hand_over: Option<Mutex<HandOver<K>>>,
    /// Held while an event, or the end of a last run, changes the limits and the objects together.
    pub committing: Mutex<()>,
}

/// One step of the watch on its way through: `stage`, `commit` and `enqueue`. They are apart because
/// several controllers may share the store.
pub(super) struct Staged<K> {
    is_list: bool,
    updates: Vec<Update>,
    gone: Vec<Deleted<K>>,
    gone_keys: Vec<ObjectKey>,
}

/// How an object differs from what the store has.
struct Update {
    key: ObjectKey,
    revision: Option<u64>,
    triggers: bool,
    ignores_backoff: bool,
    begins_deletion: bool,
    slot_changes: Vec<SlotChange>,
}

impl<K: Object> Tracker<K> {
    pub fn stage(&self, batch: &Batch<K>) -> Staged<K> {
        let updates: Vec<_> = batch.present.iter().map(|change| self.compare(change)).collect();
        let mut gone: Vec<_> = batch.gone.iter().cloned().map(Deleted::new).collect();
        self.assign_last_runs(batch.cause, &updates, &mut gone);
        let gone_keys = gone.iter().map(|deleted| deleted.key.clone()).collect();
        Staged { is_list: batch.cause == Cause::List, updates, gone, gone_keys }
    }

    fn compare(&self, change: &Change<K>) -> Update {
        Update {
            key: ObjectKey::of(&*change.now),
            revision: revision_of(&*change.now),
            triggers: self.filter.passes(change),
            ignores_backoff: change.has_new_intent()
                || self.filter.ignores_backoff && !change.is_repeat(),
            begins_deletion: change.begins_deletion(),
            slot_changes: self.limits.changes(change.before.as_deref(), &change.now),
        }
    }

    pub fn commit(&self, staged: &mut Staged<K>, write_store: impl FnOnce()) {
        let Staged { is_list, updates, gone, gone_keys } = staged;
        let _committing = self.committing.lock();
        let changes =
            updates.iter().flat_map(|it| it.slot_changes.iter().map(|change| (&it.key, change)));
        self.limits.apply(changes, gone_keys, *is_list, &self.ownership);
        self.objects.write(write_store, mem::take(gone));
    }

    pub fn enqueue(&self, Staged { is_list, updates, gone_keys, .. }: &Staged<K>) {
        for key in gone_keys {
            if !self.own_writes.note_change(key, None) {
                self.drop_delay(key);
                self.queue.add(key.clone());
            }
        }
        let options = if *is_list { AddOptions::new().resync() } else { AddOptions::new() };
        for Update { key, revision, triggers, ignores_backoff, begins_deletion, .. } in updates {
            if self.own_writes.note_change(key, *revision) || !triggers {
                continue;
            }
            if *begins_deletion {
                self.drop_delay(key);
            }
            self.add_if_ours(key.clone(), options, *ignores_backoff);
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

    fn assign_last_runs(&self, cause: Cause, updates: &[Update], gone: &mut [Deleted<K>]) {
        if let Some(hand_over) = &self.hand_over {
            if !self.can_use_notes() {
                return hand_over.lock().advance_undated(
                    cause == Cause::List,
                    gone,
                    &self.ownership,
                );
            }
            let position = match cause {
                Cause::Event(revision) => revision.map(Position::At),
                Cause::List => {
                    updates.iter().filter_map(|it| it.revision).max().map(Position::AtLeast)
                }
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

    /// Whether one revision, in the note of a hand-over, can say which deletes we have dealt with.
    pub fn can_use_notes(&self) -> bool {
        self.has_one_watch && self.election.as_ref().is_none_or(Election::has_one_note_writer)
    }

    /// Takes in that the watch has asked for the events after `revision`.
    pub fn date_list(&self, revision: u64) {
        if let Some(hand_over) = self.hand_over.as_ref().filter(|_| self.can_use_notes()) {
            hand_over.lock().date_list(revision);
        }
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
        self.give_ups.forget(key);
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
    pub fn trigger(&self, reference: &ObjectRef<K>, ignores_backoff: bool) {
        let key = self.objects.store().get(reference).map(|object| ObjectKey::of(&*object));
        if let Some(key) = key.filter(|key| !self.own_writes.is_waiting(key)) {
            self.add_if_ours(key, AddOptions::new(), ignores_backoff);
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

    pub fn add_if_ours(&self, key: ObjectKey, mut options: AddOptions, ignores_backoff: bool) {
        if !self.would_reconcile(&key) {
            return;
        }
        if !ignores_backoff {
            options = options.respect_backoff().after(self.give_ups.delay_trigger(&key));
        }
        self.queue.add_with(key, options);
    }

    /// Queueing any other object would only use up our rate and our workers' time.
    pub fn would_reconcile(&self, key: &ObjectKey) -> bool {
        self.ownership.owns(key) && !self.ownership.is_stopping()
    }
}
