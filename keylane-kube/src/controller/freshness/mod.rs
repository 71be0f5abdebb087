//! Keeps every run from seeing a state from before the last run of its object.
//!
//! Each run leaves a *barrier*: the [`Needs`] that the stores have to meet before the next run of
//! that name starts. A tracked client reports what was written, so `cache` can say what to wait
//! for. Where that is not known, `catch_up` asks the server:
//!
//! | Not known | Asked with |
//! |---|---|
//! | One object's version | A list of its metadata, by name |
//! | Which objects were written, as by another replica | A *comparison* of the store with a list of the collection's metadata |
//! | Why the watch does not show what the server has | A fresh list, and a new watch |
//!
//! # Invariants
//!
//! - A store only moves forward, since each of its lists is fresh. So a need that is met stays met.
//! - A barrier is lifted only by a store that meets it, and never by a timeout or a cancellation.
//! - The server's answers only set goals. A run reads nothing but the store, which the limits have
//!   seen too.
//! - A barrier belongs to a name, so a re-created object inherits that of its predecessor's last
//!   run.
//! - Another replica cannot know of a write that the server may still commit. So the run keeps its
//!   hold on its object until that is settled, and the next owner's comparison comes after it.

mod cache;
mod catch_up;
mod needs;
mod replies;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use futures::future::join_all;
use kube::api::TypeMeta;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use self::cache::Cache;
use self::catch_up::{MAX_WAIT, ask, cover, cover_or_leave_behind, meet};
use self::needs::{Expected, Needs};
use self::replies::Replies;
use super::object::Object;
use super::source::View;
use super::watch::{Moment, ObjectVersion};
use crate::key::{ByName, ObjectKey};
use crate::path::ResourcePath;
use crate::shrink::Shrink;
use crate::writes::{self, Cached, Effect, Observer, Write};

/// How long the barrier of a deleted object is kept for a successor, if no store has met it.
const KEEP_FOR_SUCCESSOR: Duration = Duration::from_secs(600);

pub(super) struct Freshness {
    caches: Vec<Cache>,
    /// The index of each source's first cache, after which come those of its other namespaces.
    sources: Vec<usize>,
    /// The indices of the caches that may have unclaimed writes.
    with_unclaimed: Mutex<BTreeSet<usize>>,
    barriers: Mutex<HashMap<ByName, Barrier>>,
    /// The names whose barrier has outlived their object, oldest first.
    orphans: Mutex<VecDeque<(Instant, ObjectKey)>>,
    /// Set only if the controller has an `on_delete`.
    replies: OnceLock<Replies>,
    subscribed: Once,
}

/// The end of a run, of which the server may still commit a write.
pub(super) struct Unsettled {
    pub until: Instant,
    /// It was cancelled, timed out or panicked.
    pub is_cut_short: bool,
}

#[derive(Default)]
struct Barrier {
    /// What each cache has to show, with the index of that cache.
    needs: Vec<(usize, Needs)>,
    /// The end of a run on an untracked client, which may have written its object.
    untracked_run: Option<Moment>,
    awaited_by: Option<Waiter>,
}

/// The run that is waiting for the stores.
struct Waiter {
    key: ObjectKey,
    /// A new spec or a deletion has come during the wait.
    has_new_intent: Arc<AtomicBool>,
}

impl Barrier {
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
        let mut caches: Vec<_> = own
            .into_iter()
            .enumerate()
            .map(|(index, view)| Cache::new(index, view, true))
            .collect();
        for view in related {
            match caches.iter_mut().find(|it| Arc::ptr_eq(&it.view.watch, &view.watch)) {
                Some(known) => known.is_related = true,
                None => caches.push(Cache::new(caches.len(), view, false)),
            }
        }
        let mut sources = Vec::from_iter(0..caches.len());
        sources.dedup_by_key(|index| Arc::as_ptr(&caches[*index].view.source));
        let (with_unclaimed, barriers, orphans, replies) = Default::default();
        Self {
            caches,
            sources,
            with_unclaimed,
            barriers,
            orphans,
            replies,
            subscribed: Once::new(),
        }
    }

    /// From now on, keeps what [`with_last_write`](Self::with_last_write) needs.
    pub fn prepare_for_last_runs<K: Object>(&self, dyntype: &K::DynamicType) {
        let (api_version, kind) = (K::api_version(dyntype).into(), K::kind(dyntype).into());
        self.replies.get_or_init(|| Replies::new(TypeMeta { api_version, kind }));
    }

    /// A deleted object as its last reconcile left it, if it was last seen before that.
    pub fn with_last_write<K: Object>(&self, seen: Arc<K>) -> Arc<K> {
        self.replies.get().and_then(|it| it.newer_than(&*seen)).map_or(seen, Arc::new)
    }

    /// Records that the store has a new state of `key`.
    pub fn record_update(&self, key: &ObjectKey) {
        if let Some(replies) = self.replies.get()
            && let Some(stored) = self.own_version(key)
        {
            replies.drop_if_shown(&stored);
        }
    }

    /// What the controller's own store has under `key`'s name.
    fn own_version(&self, key: &ObjectKey) -> Option<ObjectVersion> {
        // Its namespaces share one store.
        self.caches.first()?.view.version_of(key.namespace(), key.name())
    }

    /// The kind of a related store that the reconciler can read, and whose writes nobody reports.
    /// To check that before each run would take a comparison.
    pub async fn unprotected_kind(&self) -> Option<&str> {
        for Cache { view, .. } in self.caches.iter().filter(|it| it.is_related) {
            // A stream has no client. The reconciler most likely writes through the controller's.
            let judged = if view.server.is_some() { view } else { &self.caches[0].view };
            if judged.server.is_some() && view.source.is_readable() {
                judged.source.until_tried().await;
                if !judged.watch.route.is_tracked() && view.source.is_readable() {
                    return Some(&view.source.kind);
                }
            }
        }
        None
    }

    /// Does `work` as a run of `key`, which leaves a barrier however it ends. If it leaves a write
    /// unsettled, `on_unsettled` is told so as it ends. `observer` hears of its writes too.
    pub async fn run<F: Future>(
        self: &Arc<Self>,
        key: &ObjectKey,
        observer: Option<Arc<dyn Observer>>,
        on_unsettled: impl Fn(Unsettled),
        work: F,
    ) -> F::Output {
        struct End<'a, U: Fn(Unsettled)> {
            freshness: &'a Freshness,
            key: &'a ObjectKey,
            on_unsettled: U,
            is_cut_short: bool,
        }

        impl<U: Fn(Unsettled)> Drop for End<'_, U> {
            fn drop(&mut self) {
                let is_cut_short = self.is_cut_short;
                if let Some(until) = self.freshness.end_run(self.key, is_cut_short) {
                    (self.on_unsettled)(Unsettled { until, is_cut_short });
                }
            }
        }

        // The watches have listed by now, so their clients are known.
        self.subscribed.call_once(|| {
            for client in self.caches.iter().flat_map(|it| it.view.watch.route.clients()) {
                client.subscribe(Arc::<Self>::downgrade(self));
            }
        });
        // The store has passed the last write, even if it skipped a version that is no number.
        if let Some(replies) = self.replies.get()
            && self.own_version(key).is_some_and(|it| it.key == *key)
        {
            replies.forget(key);
        }
        // Dropped after `work`, and so after any write that is cancelled with it.
        let mut end = End { freshness: self, key, on_unsettled, is_cut_short: true };
        let run = Arc::new(Run { freshness: self.clone(), key: key.clone(), observer });
        let output = writes::scope(run, work).await;
        end.is_cut_short = false;
        output
    }

    /// Returns until when the server may still commit a write of the run, if it may.
    fn end_run(&self, key: &ObjectKey, is_cut_short: bool) -> Option<Instant> {
        let with_unclaimed = self.with_unclaimed.lock().clone();
        for index in with_unclaimed {
            let mut unclaimed = self.caches[index].unclaimed.lock();
            if unclaimed.prune(&self.caches[index].view) {
                self.with_unclaimed.lock().remove(&index);
            } else {
                self.edit_barrier(key, |barrier| barrier.needs_of(index).merge(&unclaimed));
            }
        }
        if let Some((cache, view)) = self.untracked_cache_of(key) {
            let stored = view.version_of(key.namespace(), key.name());
            // An object with no version has not come from a server.
            if stored.as_ref().is_none_or(|it| it.version.is_some()) {
                self.edit_barrier(key, |barrier| {
                    barrier.untracked_run = stored.map(|_| Moment::now());
                    // Nothing tells whether it was in the middle of a write.
                    if is_cut_short {
                        barrier.needs_of(cache).expect_late_commit();
                    }
                });
            }
        }
        let barriers = self.barriers.lock();
        let needs = &barriers.get(&ByName(key.clone()))?.needs;
        needs.iter().filter_map(|(_, needs)| needs.unsettled_until).max()
    }

    /// Whether a rerun needs no word from the server on its own object.
    pub fn is_tracked(&self) -> bool {
        self.untracked_caches().next().is_none()
    }

    /// [`is_tracked`](Self::is_tracked), for the one watch that has `key`.
    pub fn is_tracked_for(&self, key: &ObjectKey) -> bool {
        self.untracked_cache_of(key).is_none()
    }

    fn untracked_caches(&self) -> impl Iterator<Item = (usize, &View)> {
        let own = self.caches.iter().take_while(|it| it.is_own).map(|it| &it.view).enumerate();
        own.filter(|(_, view)| view.server.is_some() && !view.watch.route.is_tracked())
    }

    fn untracked_cache_of(&self, key: &ObjectKey) -> Option<(usize, &View)> {
        let Cache { index, view, .. } = self.cache_of(0, key.namespace())?;
        (view.server.is_some() && !view.watch.route.is_tracked()).then_some((*index, view))
    }

    /// The one that has the objects of `namespace`, among the caches of the source that begins at
    /// `first`.
    fn cache_of(&self, first: usize, namespace: Option<&str>) -> Option<&Cache> {
        let View { server, source, .. } = &self.caches[first].view;
        Some(&self.caches[first + if server.is_some() { source.index_of(namespace)? } else { 0 }])
    }

    fn caches_of(
        &self,
        group: &str,
        plural: &str,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = &Cache> {
        let caches = self.sources.iter().filter_map(move |first| self.cache_of(*first, namespace));
        caches.filter(move |cache| cache.is_of(group, plural))
    }

    /// Changes the barrier of `key`'s name, and keeps it only if something is left of it.
    fn edit_barrier<T>(&self, key: &ObjectKey, edit: impl FnOnce(&mut Barrier) -> T) -> T {
        let (mut barriers, name) = (self.barriers.lock(), ByName(key.clone()));
        let barrier = barriers.entry(name.clone()).or_default();
        let outcome = edit(barrier);
        if barrier.needs.is_empty()
            && barrier.untracked_run.is_none()
            && barrier.awaited_by.is_none()
        {
            barriers.remove(&name);
            barriers.shrink_if_sparse();
        }
        outcome
    }

    /// Keeps those of `needs` that are not met.
    fn prune(&self, needs: &mut Vec<(usize, Needs)>) {
        needs.retain_mut(|(cache, needs)| !needs.prune(&self.caches[*cache].view));
    }

    /// What a run of `key` has to wait for before it reads the stores, if anything.
    pub fn wait<'a>(&'a self, key: &'a ObjectKey) -> Option<Wait<'a>> {
        self.edit_barrier(key, |barrier| {
            if let (Some(since), Some((cache, view))) =
                (barrier.untracked_run.take(), self.untracked_cache_of(key))
                && view.version_of(key.namespace(), key.name()).is_some()
            {
                let needs = barrier.needs_of(cache);
                needs.since = needs.since.max(since);
                needs.expect(key.clone(), Expected::UNKNOWN);
            }
            for first in &self.sources {
                for (watch, owed) in self.caches[*first].view.source.left_behind(key.namespace()) {
                    let everything =
                        Needs { since: owed, everything: Some(owed), ..Needs::default() };
                    barrier.needs_of(first + watch).merge(&everything);
                }
            }
            let mut needs = mem::take(&mut barrier.needs);
            self.prune(&mut needs);
            barrier.awaited_by = (!needs.is_empty())
                .then(|| Waiter { key: key.clone(), has_new_intent: Arc::default() });
            let has_new_intent = barrier.awaited_by.as_ref()?.has_new_intent.clone();
            Some(Wait { freshness: self, key, needs, has_new_intent })
        })
    }

    /// Hands a trigger to the run of `key` that is waiting for the stores, and returns whether
    /// there is one. That run has yet to read them, so the trigger needs no run of its own.
    pub fn give_to_waiting_run(&self, key: &ObjectKey, is_new_intent: bool) -> bool {
        let barriers = self.barriers.lock();
        let waiter =
            barriers.get(&ByName(key.clone())).and_then(|barrier| barrier.awaited_by.as_ref());
        let Some(waiter) = waiter.filter(|waiter| waiter.key == *key) else { return false };
        // Under the mutex, which the end of the wait takes too, so that the run cannot miss it.
        waiter.has_new_intent.fetch_or(is_new_intent, Ordering::Relaxed);
        true
    }

    /// Forgets an object that has had its last run. A barrier that is not met stays for a
    /// successor.
    pub fn forget(&self, key: &ObjectKey) {
        if let Some(replies) = self.replies.get() {
            replies.forget(key);
        }
        let is_taken = |key: &ObjectKey| self.own_version(key).is_some();
        let is_orphaned = self.edit_barrier(key, |barrier| {
            barrier.untracked_run.take_if(|_| !is_taken(key));
            self.prune(&mut barrier.needs);
            !barrier.needs.is_empty()
        });
        let mut orphans = self.orphans.lock();
        orphans.extend(is_orphaned.then(|| (Instant::now(), key.clone())));
        while let Some((_, old)) = orphans.pop_front_if(|(at, _)| at.elapsed() > KEEP_FOR_SUCCESSOR)
        {
            self.edit_barrier(&old, |barrier| barrier.needs.retain(|_| is_taken(&old)));
        }
        orphans.shrink_if_sparse();
    }

    /// Returns once every store shows all that was written before the call, by anybody. A watch
    /// that takes longer than `max_wait` over that is replaced, and a namespace out of reach is
    /// left behind.
    pub async fn catch_up(&self, max_wait: Duration) {
        let now = Moment::now();
        join_all(self.caches.iter().map(|it| cover_or_leave_behind(&it.view, now, max_wait))).await;
    }

    /// Answers with one comparison what a run of each object would otherwise ask for itself.
    pub async fn prepare_for_resync(&self) {
        let latest =
            self.barriers.lock().values().filter_map(|barrier| barrier.untracked_run).max();
        let Some(latest) = latest else { return };
        let views = self.untracked_caches().map(|(_, view)| view);
        let views = views.filter(|view| !view.watch.is_out_of_reach());
        // One namespace that fails must not hold up the resync of the others.
        _ = timeout(3 * MAX_WAIT, join_all(views.map(|view| cover(view, latest, MAX_WAIT)))).await;
    }

    fn caches_showing(&self, write: &Write<'_>) -> impl Iterator<Item = &Cache> {
        self.caches_of(write.group, write.plural, write.namespace)
    }
}

/// Observes the writes that belong to no run.
impl Observer for Freshness {
    fn follows(&self, group: &str, plural: &str) -> bool {
        self.sources.iter().any(|first| self.caches[*first].is_of(group, plural))
    }

    fn cached(&self, path: &ResourcePath<'_>) -> Cached {
        self.caches_of(path.group, path.plural, path.namespace)
            .filter_map(|it| Some((it.index, it.view.version_of(path.namespace, path.name?)?.key)))
            .collect()
    }

    fn observe(&self, write: &Write<'_>) {
        for cache in self.caches_showing(write) {
            let mut unclaimed = cache.unclaimed.lock();
            cache.record(write, &mut unclaimed);
            self.with_unclaimed.lock().insert(cache.index);
            // Each run would ask the same question again, while one comparison answers it for all.
            if unclaimed.objects.iter().any(|(_, expected)| expected.is_unknown()) {
                unclaimed.widen();
            }
        }
    }
}

/// Observes the writes of one run.
struct Run {
    freshness: Arc<Freshness>,
    key: ObjectKey,
    observer: Option<Arc<dyn Observer>>,
}

impl Observer for Run {
    fn follows(&self, group: &str, plural: &str) -> bool {
        self.freshness.follows(group, plural)
            || self.observer.as_ref().is_some_and(|it| it.follows(group, plural))
    }

    fn cached(&self, path: &ResourcePath<'_>) -> Cached {
        self.freshness.cached(path)
    }

    fn record_in_flight(&self, path: &ResourcePath<'_>, is_in_flight: bool) {
        self.observer.iter().for_each(|observer| observer.record_in_flight(path, is_in_flight));
    }

    fn observe(&self, write: &Write<'_>) {
        let Self { freshness, key, observer } = self;
        observer.iter().for_each(|observer| observer.observe(write));
        for cache in freshness.caches_showing(write) {
            freshness
                .edit_barrier(key, |barrier| cache.record(write, barrier.needs_of(cache.index)));
        }
        match (write.effect, write.reply, freshness.replies.get()) {
            // Also if no store will show it: the next run may read it from the server.
            (Effect::Unanswered, ..) => {
                freshness.edit_barrier(key, |barrier| barrier.needs_of(0).expect_late_commit());
            }
            (Effect::Stored(object), Some(json), Some(replies))
                if object.uid.as_deref() == Some(key.uid()) =>
            {
                let version = object.resource_version.clone();
                replies.keep(ObjectVersion { key: key.clone(), version }, json);
                // Its event may have come first.
                freshness.record_update(key);
            }
            _ => {}
        }
    }
}

/// A barrier that a run is waiting for. If the wait is cancelled, what is not met is put back for
/// the next run.
pub(super) struct Wait<'a> {
    freshness: &'a Freshness,
    key: &'a ObjectKey,
    needs: Vec<(usize, Needs)>,
    /// As [`Waiter::has_new_intent`]. It no longer changes once this is dropped.
    pub has_new_intent: Arc<AtomicBool>,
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
        self.freshness.edit_barrier(self.key, |barrier| {
            barrier.awaited_by.take_if(|waiter| waiter.key == *self.key);
            self.needs.iter().for_each(|(cache, needs)| barrier.needs_of(*cache).merge(needs));
        });
    }
}
