//! Turns watch events into changes of the limits, the store and the queue, always in that order.
//!
//! The limits go first, because a reconciler that saw the new state could otherwise be admitted
//! and then lose its slot to the old state's release. The queue goes last, so that no object is
//! triggered before the store has it.
//!
//! The user's closures run under none of the mutexes here.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::causes::Trigger;
use super::dispatch::{Dispatcher, Update};
use super::last_runs::LastRuns;
use super::limits::{Limits, SlotChange};
use super::object::Object;
use super::objects::{Deleted, Objects};
use super::source::{self, Batch, Cause, Filter, ListKind, Listener, ObjectEvent};
use crate::ObjectKey;

pub(super) struct Ingest<K: Object> {
    filter: Filter<K>,
    limits: Arc<Limits<K>>,
    last_runs: Arc<LastRuns<K>>,
    objects: Arc<Objects<K>>,
    dispatcher: Arc<Dispatcher<K>>,
    /// Held while an event, or the end of a last run, changes the limits and the objects together.
    committing: Mutex<()>,
}

impl<K: Object> Ingest<K> {
    pub fn new(
        filter: Filter<K>,
        limits: Arc<Limits<K>>,
        last_runs: Arc<LastRuns<K>>,
        objects: Arc<Objects<K>>,
        dispatcher: Arc<Dispatcher<K>>,
    ) -> Self {
        Self { filter, limits, last_runs, objects, dispatcher, committing: Mutex::new(()) }
    }

    /// For the change at `index` of those that are present.
    fn compare(&self, batch: &Batch<K>, index: usize) -> (Update, Vec<SlotChange>) {
        let (change, cause) = (&batch.present[index], batch.cause);
        let was_set_aside = self.objects.closures.move_on(change);
        let is_first = cause == Cause::List(ListKind::First);
        let trigger = match change.is_repeat() {
            // A watch that was only replaced has missed nothing that its list does not show.
            true if cause == Cause::List(ListKind::Requested) => None,
            false if was_set_aside => {
                // So that the predicate has its chance to panic on this version too.
                self.filter.passes(change);
                let (kind, meta) = (&self.dispatcher.kind, change.now.meta());
                Some(Trigger::News(ObjectEvent::of_metadata(kind, meta, cause, false)))
            }
            _ if !self.filter.passes(change) => None,
            is_repeat if is_repeat || is_first => Some(Trigger::List),
            _ => batch.events().present[index].clone().map(Trigger::of_event),
        };
        let update = Update {
            key: ObjectKey::of(&*change.now),
            trigger,
            begins_deletion: change.begins_deletion(),
            is_edit: !is_first && change.is_edit(),
        };
        (update, self.limits.changes(change.before.as_deref(), &change.now))
    }

    /// For the unreadable object at `index`. It gets a run that calls nothing and parks it, so that
    /// `explain` has the cause.
    fn set_aside(&self, batch: &Batch<K>, index: usize) -> (Update, Vec<SlotChange>) {
        let (change, cause) = (&batch.unreadable[index], batch.cause);
        let trigger = batch.events().unreadable[index].clone().map(Trigger::News);
        let key = change.now.key.clone();
        let update = Update { key, trigger, begins_deletion: false, is_edit: false };
        (update, self.limits.changes_if_unreadable(change, cause))
    }

    /// Frees what a deleted object held, and lets the next object of its name start.
    pub fn retire(&self, key: &ObjectKey, made_here: bool) {
        let next = {
            let _committing = self.committing.lock();
            // An object that left the watch's selector may be back, with the same UID.
            if self.objects.live(key).is_none() && !self.objects.is_unreadable(key) {
                self.limits.release_deleted(key, made_here);
            }
            self.objects.forget(key)
        };
        if self.objects.live(key).is_none() {
            self.objects.closures.forget(key);
        }
        self.dispatcher.pass_on(key, next);
    }
}

impl<K: Object> Listener<K> for Ingest<K> {
    fn stage(&self, batch: &Batch<K>) -> Box<dyn source::Staged + '_> {
        let present = (0..batch.present.len()).map(|index| self.compare(batch, index));
        let unreadable = (0..batch.unreadable.len()).map(|index| self.set_aside(batch, index));
        let updates = present.chain(unreadable).collect();
        let gone = self.last_runs.assign(batch);
        let gone_keys = gone.iter().map(|deleted| deleted.key.clone()).collect();
        let gone_unread = batch.gone_unread.iter().map(|it| it.key.clone()).collect();
        let is_list = batch.cause.is_list();
        Box::new(Staged { ingest: self, is_list, updates, gone, gone_keys, gone_unread })
    }

    fn record_resume_version(&self, revision: u64) {
        self.last_runs.record_resume_version(revision);
    }
}

struct Staged<'a, K: Object> {
    ingest: &'a Ingest<K>,
    is_list: bool,
    updates: Vec<(Update, Vec<SlotChange>)>,
    gone: Vec<Deleted<K>>,
    gone_keys: Vec<ObjectKey>,
    /// There is no state of these to give to a last run.
    gone_unread: Vec<ObjectKey>,
}

impl<K: Object> source::Staged for Staged<'_, K> {
    fn commit(&mut self, write_store: &mut dyn FnMut()) {
        let Self { ingest, is_list, updates, gone, gone_keys, gone_unread } = self;
        let _committing = ingest.committing.lock();
        let changes = updates
            .iter()
            .flat_map(|(update, changes)| changes.iter().map(|change| (&update.key, change)));
        ingest.limits.apply(changes, gone_keys, *is_list);
        ingest.objects.write(write_store, mem::take(gone));
        for key in gone_unread.iter().filter(|key| !ingest.objects.is_owed_last_run(key)) {
            ingest.limits.release_deleted(key, ingest.dispatcher.ownership().owns(key));
        }
    }

    fn enqueue(&self) {
        let dispatcher = &self.ingest.dispatcher;
        self.gone_keys.iter().for_each(|key| dispatcher.add_deleted(key));
        for key in self.gone_unread.iter().filter(|key| !dispatcher.objects().is_owed_last_run(key))
        {
            dispatcher.queue.remove(key);
            self.ingest.last_runs.log_gone_unread(key);
        }
        self.updates.iter().for_each(|(update, _)| dispatcher.add_updated(update, self.is_list));
    }
}
