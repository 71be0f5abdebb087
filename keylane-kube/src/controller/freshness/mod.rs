//! Keeps every run from seeing a state from before the last run of its object.
//!
//! Each run leaves a *debt*: the [`Needs`] that the stores have to meet before the next run of that
//! name starts. A tracked client tells what was written, so `cache` can say what to wait for. Wherever
//! that is not known, the need is a question, which `catch_up` puts to the server:
//!
//! | Not known | Asked with |
//! |---|---|
//! | One object's version | A list of its metadata, by name |
//! | Which objects were written, as by another replica | A *survey*: a list of the collection's metadata |
//! | Why the watch does not show what the server has | A fresh list, and a new watch |
//!
//! # Invariants
//!
//! - A store only moves forward, since each of its lists is fresh. So a need that is met stays met.
//! - A debt is paid only by a store that meets it. No timeout and no cancellation forgives one.
//! - Answers only set goals. A run reads nothing but the store, which the limits have seen too.
//! - A debt belongs to a name, so a re-created object inherits that of the last run before it.

mod cache;
mod catch_up;
mod needs;

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use self::cache::Cache;
use self::catch_up::{PATIENCE, ask, cover, meet};
use self::needs::{Expected, Needs};
use super::source::View;
use super::watch::Moment;
use crate::key::{ByName, ObjectKey};
use crate::shrink::smaller_capacity;
use crate::writes::{self, Observer, Write};

/// How long the debt of a deleted object is kept for a successor, if no store has met it.
const INHERITANCE: Duration = Duration::from_secs(600);

pub(super) struct Freshness {
    caches: Vec<Cache>,
    debts: Mutex<HashMap<ByName, Debt>>,
    /// The names whose debt has outlived their object, oldest first.
    orphans: Mutex<VecDeque<(Instant, ObjectKey)>>,
    subscribed: Once,
}

#[derive(Default)]
struct Debt {
    /// By the index of the cache.
    needs: Vec<(usize, Needs)>,
    /// The end of a run on an untracked client, which may have written its object.
    untracked_run: Option<Moment>,
    /// The run that is waiting for it.
    awaited_by: Option<ObjectKey>,
}

impl Debt {
    fn needs_of(&mut self, cache: usize) -> &mut Needs {
        let position = self.needs.iter().position(|(index, _)| *index == cache);
        let position = position.unwrap_or_else(|| {
            self.needs.reserve_exact(1);
            self.needs.push((cache, Needs::default()));
            self.needs.len() - 1
        });
        &mut self.needs[position].1
    }
}

impl Freshness {
    pub fn new(own: Vec<View>, related: Vec<View>) -> Self {
        let mut caches: Vec<_> = own.into_iter().map(|view| Cache::new(view, true)).collect();
        for view in related {
            match caches.iter_mut().find(|it| Arc::ptr_eq(&it.view.watch, &view.watch)) {
                Some(known) => known.is_related = true,
                None => caches.push(Cache::new(view, false)),
            }
        }
        let (debts, orphans) = Default::default();
        Self { caches, debts, orphans, subscribed: Once::new() }
    }

    /// The kind of a related store that the reconciler can read, and whose writes nobody reports.
    /// To check that before each run would take a survey.
    pub async fn unprotected_kind(&self) -> Option<&str> {
        for Cache { view, .. } in self.caches.iter().filter(|it| it.is_related) {
            // A stream has no client. The reconciler most likely writes through the controller's.
            let judged = if view.server.is_some() { view } else { &self.caches[0].view };
            if judged.server.is_some() && view.source.is_readable() {
                judged.source.until_listed().await;
                if !judged.watch.route.is_tracked() && view.source.is_readable() {
                    return Some(&view.source.kind);
                }
            }
        }
        None
    }

    /// Does `work` as a run of `key`, which leaves a debt however it ends.
    pub async fn run<F: Future>(self: &Arc<Self>, key: &ObjectKey, work: F) -> F::Output {
        struct End<'a>(&'a Freshness, &'a ObjectKey);

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.end_run(self.1);
            }
        }

        // The watches have listed by now, so their clients are known.
        self.subscribed.call_once(|| {
            for client in self.caches.iter().flat_map(|it| it.view.watch.route.clients()) {
                client.subscribe(Arc::<Self>::downgrade(self));
            }
        });
        // Dropped after `work`, and so after any write that is cancelled with it.
        let _end = End(self, key);
        writes::scope(Arc::new(Run { freshness: self.clone(), key: key.clone() }), work).await
    }

    fn end_run(&self, key: &ObjectKey) {
        for (index, Cache { view, unclaimed, .. }) in self.caches.iter().enumerate() {
            let mut unclaimed = unclaimed.lock();
            if !unclaimed.prune(view) {
                self.edit_debt(key, |debt| debt.needs_of(index).merge(&unclaimed));
            }
        }
        // An object with no version has not come from a server.
        let has_version = |view: &View| {
            view.stamp(key.namespace(), key.name()).is_some_and(|it| it.version.is_some())
        };
        if self.untracked_cache_of(key).is_some_and(|(_, view)| has_version(view)) {
            self.edit_debt(key, |debt| debt.untracked_run = Some(Moment::now()));
        }
    }

    /// Whether a rerun needs no word from the server on its own object.
    pub fn is_tracked(&self) -> bool {
        self.untracked_caches().next().is_none()
    }

    fn untracked_caches(&self) -> impl Iterator<Item = (usize, &View)> {
        let own = self.caches.iter().take_while(|it| it.is_own).map(|it| &it.view).enumerate();
        own.filter(|(_, view)| view.server.is_some() && !view.watch.route.is_tracked())
    }

    fn untracked_cache_of(&self, key: &ObjectKey) -> Option<(usize, &View)> {
        self.untracked_caches().find(|(_, view)| view.spans(key.namespace()))
    }

    /// Changes the debt of `key`'s name, and keeps it only if something is left of it.
    fn edit_debt<T>(&self, key: &ObjectKey, edit: impl FnOnce(&mut Debt) -> T) -> T {
        let (mut debts, name) = (self.debts.lock(), ByName(key.clone()));
        let debt = debts.entry(name.clone()).or_default();
        let outcome = edit(debt);
        if debt.needs.is_empty() && debt.untracked_run.is_none() && debt.awaited_by.is_none() {
            debts.remove(&name);
            if let Some(capacity) = smaller_capacity(debts.len(), debts.capacity()) {
                debts.shrink_to(capacity);
            }
        }
        outcome
    }

    /// Keeps those of `needs` that are not met.
    fn prune(&self, needs: &mut Vec<(usize, Needs)>) {
        needs.retain_mut(|(cache, needs)| !needs.prune(&self.caches[*cache].view));
    }

    /// What a run of `key` has to wait for before it reads the stores, if anything.
    pub fn wait<'a>(&'a self, key: &'a ObjectKey) -> Option<Wait<'a>> {
        let needs = self.edit_debt(key, |debt| {
            if let (Some(since), Some((cache, view))) =
                (debt.untracked_run.take(), self.untracked_cache_of(key))
                && view.stamp(key.namespace(), key.name()).is_some()
            {
                let needs = debt.needs_of(cache);
                needs.since = needs.since.max(since);
                needs.expect(key.clone(), Expected::UNKNOWN);
            }
            let mut needs = mem::take(&mut debt.needs);
            self.prune(&mut needs);
            debt.awaited_by = (!needs.is_empty()).then(|| key.clone());
            needs
        });
        (!needs.is_empty()).then(|| Wait { freshness: self, key, needs })
    }

    /// Whether a run of `key` is waiting. It has yet to read the stores, so it stands for any run that a
    /// change would trigger now.
    pub fn is_waiting(&self, key: &ObjectKey) -> bool {
        let debts = self.debts.lock();
        debts.get(&ByName(key.clone())).is_some_and(|debt| debt.awaited_by.as_ref() == Some(key))
    }

    /// Lets go of an object that has had its last run.
    pub fn forget(&self, key: &ObjectKey) {
        let is_taken = |key: &ObjectKey| {
            let mut own = self.caches.iter().take_while(|it| it.is_own);
            own.any(|it| it.view.stamp(key.namespace(), key.name()).is_some())
        };
        let is_orphaned = self.edit_debt(key, |debt| {
            debt.untracked_run.take_if(|_| !is_taken(key));
            self.prune(&mut debt.needs);
            !debt.needs.is_empty()
        });
        let mut orphans = self.orphans.lock();
        orphans.extend(is_orphaned.then(|| (Instant::now(), key.clone())));
        while let Some((_, old)) = orphans.pop_front_if(|(at, _)| at.elapsed() > INHERITANCE) {
            self.edit_debt(&old, |debt| debt.needs.retain(|_| is_taken(&old)));
        }
        if let Some(capacity) = smaller_capacity(orphans.len(), orphans.capacity()) {
            orphans.shrink_to(capacity);
        }
    }

    /// Returns once every store shows all that was written before the call, by anybody. A watch that
    /// takes longer than `patience` over that is replaced.
    pub async fn catch_up(&self, patience: Duration) {
        let now = Moment::now();
        join_all(self.caches.iter().map(|cache| cover(&cache.view, now, patience))).await;
    }

    /// Answers with one survey what a run of each object would otherwise ask for itself.
    pub async fn prepare_for_resync(&self) {
        let latest = self.debts.lock().values().filter_map(|debt| debt.untracked_run).max();
        let Some(latest) = latest else { return };
        let views = self.untracked_caches().map(|(_, view)| view);
        // One namespace that fails must not hold up the resync of the others.
        _ = timeout(3 * PATIENCE, join_all(views.map(|view| cover(view, latest, PATIENCE)))).await;
    }

    fn caches_showing(&self, write: &Write<'_>) -> impl Iterator<Item = (usize, &Cache)> {
        self.caches.iter().enumerate().filter(move |(_, cache)| cache.may_show(write))
    }
}

/// Hears of the writes that belong to no run.
impl Observer for Freshness {
    fn follows(&self, group: &str, plural: &str) -> bool {
        self.caches.iter().any(|cache| cache.is_of(group, plural))
    }

    fn observe(&self, write: &Write<'_>) {
        for (_, cache) in self.caches_showing(write) {
            let mut unclaimed = cache.unclaimed.lock();
            cache.record(write, &mut unclaimed);
            // Each run would ask the same question again, while one survey answers it for all.
            if unclaimed.objects.iter().any(|(_, expected)| expected.is_unknown()) {
                unclaimed.widen();
            }
        }
    }
}

/// Hears of the writes of one run.
struct Run {
    freshness: Arc<Freshness>,
    key: ObjectKey,
}

impl Observer for Run {
    fn follows(&self, group: &str, plural: &str) -> bool {
        self.freshness.follows(group, plural)
    }

    fn observe(&self, write: &Write<'_>) {
        for (index, cache) in self.freshness.caches_showing(write) {
            self.freshness.edit_debt(&self.key, |debt| cache.record(write, debt.needs_of(index)));
        }
    }
}

/// A debt that a run has taken on. What is left of it goes back when this is dropped.
pub(super) struct Wait<'a> {
    freshness: &'a Freshness,
    key: &'a ObjectKey,
    needs: Vec<(usize, Needs)>,
}

impl Wait<'_> {
    /// Asks the server what has to be asked, once. Returns whether nothing is left to wait for.
    pub async fn ask(&mut self) -> bool {
        for (cache, needs) in self.needs.iter_mut().filter(|(_, it)| it.everything.is_none()) {
            // `finish` tries again.
            _ = ask(&self.freshness.caches[*cache].view, needs).await;
        }
        self.freshness.prune(&mut self.needs);
        self.needs.is_empty()
    }

    pub async fn finish(mut self) {
        let caches = &self.freshness.caches;
        join_all(self.needs.iter_mut().map(|(cache, it)| meet(&caches[*cache].view, it))).await;
        self.needs.clear();
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.freshness.edit_debt(self.key, |debt| {
            debt.awaited_by.take_if(|key| key == self.key);
            self.needs.iter().for_each(|(cache, needs)| debt.needs_of(*cache).merge(needs));
        });
    }
}
