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

use super::dispatch::{Dispatcher, Update};
use super::last_runs::LastRuns;
use super::limits::{Limits, SlotChange};
use super::object::Object;
use super::objects::{Deleted, Objects};
use super::source::{self, Batch, Cause, Change, Filter, ListKind, Owner};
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

    fn compare(&self, change: &Change<K>, cause: Cause) -> (Update, Vec<SlotChange>) {
        // A watch that was only replaced has missed nothing that its list does not show.
        let is_redundant = cause == Cause::List(ListKind::Requested) && change.is_repeat();
        let update = Update {
            key: ObjectKey::of(&*change.now),
            triggers: !is_redundant && self.filter.passes(change),
            ignores_backoff: change.has_new_intent()
                || self.filter.ignores_backoff && !change.is_repeat(),
            begins_deletion: change.begins_deletion(),
            is_edit: cause != Cause::List(ListKind::First) && change.is_edit(),
        };
        (update, self.limits.changes(change.before.as_deref(), &change.now))
    }

    /// Frees what a deleted object held, and lets the next object of its name start.
    pub fn retire(&self, key: &ObjectKey, made_here: bool) {
        let next = {
            let _committing = self.committing.lock();
            // An object that left the watch's selector may be back, with the same UID.
            if self.objects.live(key).is_none() {
                self.limits.release_deleted(key, made_here);
            }
            self.objects.forget(key)
        };
        self.dispatcher.pass_on(key, next);
    }
}

impl<K: Object> Owner<K> for Ingest<K> {
    fn stage(&self, batch: &Batch<K>) -> Box<dyn source::Staged + '_> {
        let updates = batch.present.iter().map(|it| self.compare(it, batch.cause)).collect();
        let gone = self.last_runs.assign(batch);
        let gone_keys = gone.iter().map(|deleted| deleted.key.clone()).collect();
        Box::new(Staged { ingest: self, is_list: batch.cause.is_list(), updates, gone, gone_keys })
    }

    fn date_list(&self, revision: u64) {
        self.last_runs.date_list(revision);
    }
}

struct Staged<'a, K: Object> {
    ingest: &'a Ingest<K>,
    is_list: bool,
    updates: Vec<(Update, Vec<SlotChange>)>,
    gone: Vec<Deleted<K>>,
    gone_keys: Vec<ObjectKey>,
}

impl<K: Object> source::Staged for Staged<'_, K> {
    fn commit(&mut self, write_store: &mut dyn FnMut()) {
        let Self { ingest, is_list, updates, gone, gone_keys } = self;
        let _committing = ingest.committing.lock();
        let changes = updates
            .iter()
            .flat_map(|(update, changes)| changes.iter().map(|change| (&update.key, change)));
        ingest.limits.apply(changes, gone_keys, *is_list);
        ingest.objects.write(write_store, mem::take(gone));
    }

    fn enqueue(&self) {
        let dispatcher = &self.ingest.dispatcher;
        self.gone_keys.iter().for_each(|key| dispatcher.add_deleted(key));
        self.updates.iter().for_each(|(update, _)| dispatcher.add_updated(update, self.is_list));
    }
}
