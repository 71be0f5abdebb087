//! Decides which deleted objects get their last run on this replica.
//!
//! A delete that is ours carries a [`PendingCleanup`]. With one replica, every delete is ours. With
//! several, `hand_over` divides them, and `fresh_list` asks the server what it needs to know for
//! that. `replay` finds the final state of an object whose delete a list has hidden.
//!
//! # Invariants
//!
//! - At most one replica has a pending cleanup for a delete. In doubt, none has.
//! - No object is reconciled before this replica knows which last runs of its name come first.
//! - The mutex of `hand_over` is taken before that of `Objects`.

mod digests;
mod fresh_list;
mod hand_over;
mod replay;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::PartialObjectMeta;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::digests::is_digest;
use self::hand_over::{HandOver, Position, RETENTION};
use self::replay::{FinalStates, Replay};
use super::object::{Object, revision_of};
use super::objects::{Deleted, Objects, Work};
use super::ownership::{Hold, Ownership, Partition, PendingCleanup, WHOLE};
use super::source::{Batch, Cause, Feed, ListKind};
use super::watch::Collection;
use crate::ObjectKey;
use crate::finalizer::Finalizers;
use crate::replicas::{Election, Fence};
use crate::shrink::Shrink;

const READ_DEADLINE: Duration = Duration::from_secs(30);

/// A last run waits this long at most for a request that can only lead to a warning.
const WARNING_DEADLINE: Duration = Duration::from_secs(2);

pub(super) struct LastRuns<K: Object> {
    feed: Arc<Feed<K>>,
    objects: Arc<Objects<K>>,
    ownership: Arc<Ownership>,
    /// Whether the user has an `on_delete`.
    are_made: bool,
    /// Set only if the controller has an `on_delete` and there are several replicas.
    hand_over: Option<Mutex<HandOver<K>>>,
    election: Option<Election>,
    final_states: FinalStates<K>,
    /// Used only if the watch has selectors.
    recent: Mutex<RecentLastRuns>,
    pub finalizers: Finalizers,
}

/// An object can leave the selectors, return and be deleted, all before its first departure is
/// looked into. That departure then gets the last run, and the events after it have to be ignored.
#[derive(Default)]
struct RecentLastRuns {
    keys: HashSet<ObjectKey>,
    oldest_first: VecDeque<(Instant, ObjectKey)>,
}

impl<K: Object> LastRuns<K> {
    pub fn new(
        feed: Arc<Feed<K>>,
        objects: Arc<Objects<K>>,
        ownership: Arc<Ownership>,
        are_made: bool,
        election: Option<Election>,
    ) -> Self {
        let hand_over = (are_made && ownership.is_shared()).then(|| Mutex::new(HandOver::new()));
        if let (Some(_), Some(election)) = (&hand_over, &election) {
            election.add_watermark_writer(watermark_name(&feed));
        }
        let (final_states, (recent, finalizers)) = (FinalStates::new(), Default::default());
        Self {
            feed,
            objects,
            ownership,
            are_made,
            hand_over,
            election,
            final_states,
            recent,
            finalizers,
        }
    }

    /// The objects that `batch` removes, with a pending cleanup for each whose last run is ours.
    pub fn assign(&self, batch: &Batch<K>) -> Vec<Deleted<K>> {
        let mut gone: Vec<_> = batch.gone.iter().cloned().map(Deleted::new).collect();
        let ownership = &*self.ownership;
        // The events would bypass a wrapper. A watch that broke has found no history to go on with.
        if self.are_made
            && batch.cause == Cause::List(ListKind::Requested)
            && !self.feed.is_wrapped()
        {
            self.final_states.record_hidden(&self.feed, &batch.gone);
        }
        match &self.hand_over {
            Some(hand_over) => self.advance(&mut hand_over.lock(), batch, &mut gone),
            None if self.are_made => {
                for Deleted { key, cleanup, .. } in &mut gone {
                    *cleanup =
                        ownership.hold(WHOLE).map(|hold| PendingCleanup::new(key, hold, ownership));
                }
            }
            None => {}
        }
        gone
    }

    fn advance(&self, hand_over: &mut HandOver<K>, batch: &Batch<K>, gone: &mut [Deleted<K>]) {
        let (ownership, present) = (&*self.ownership, batch.present.iter().map(|it| &*it.now));
        let is_opaque = |it: &K| it.meta().resource_version.is_some() && revision_of(it).is_none();
        hand_over.is_by_digest |= self.feed.watches.len() > 1 || present.clone().any(is_opaque);

        let left =
            gone.iter().map(|it| it.key.clone()).filter(|it| self.objects.live(it).is_some());
        let came = batch.present.iter().filter(|it| it.before.is_none());
        let is_remembered = hand_over.is_by_digest && batch.cause != Cause::List(ListKind::First);
        for key in left.chain(came.map(|it| ObjectKey::of(&*it.now))) {
            hand_over.digests.toggle(ownership.partition_of(&key), &key, is_remembered);
        }

        if hand_over.is_by_digest {
            return hand_over.advance_unordered(batch.cause.is_list(), gone, ownership);
        }
        let position = match batch.cause {
            Cause::Event(revision) => revision.map(Position::At),
            Cause::List(_) => present.filter_map(revision_of).max().map(Position::AtLeast),
        };
        hand_over.advance(position.unwrap_or(Position::AtLeast(0)), gone, ownership);
    }

    /// The term, with this controller's own watermark if several share it.
    pub fn own_part_of(&self, term: &Fence) -> Fence {
        let is_shared = self.election.as_ref().is_some_and(Election::has_several_watermark_writers);
        let named = term.with_watermark_name(Some(watermark_name(&self.feed)));
        if is_shared {
            return named;
        }
        // It would go stale, and be passed on if another controller joins the election in this
        // term.
        if self.are_made {
            named.set_watermark(None);
        }
        term.clone()
    }

    /// Records the version from which the watch resumed.
    pub fn record_resume_version(&self, revision: u64) {
        let hand_over = self.hand_over.as_ref().map(Mutex::lock);
        if let Some(mut hand_over) = hand_over.filter(|it| !it.is_by_digest) {
            hand_over.record_resume_version(revision);
        }
    }

    /// What the last run of `key` has to wait for, to be given the object's final state.
    pub fn awaited_replay(&self, key: &ObjectKey) -> Option<Replay<K>> {
        self.are_made.then(|| self.final_states.awaited(key))?
    }

    pub fn final_state(&self, key: &ObjectKey, last_seen: Arc<K>) -> Arc<K> {
        self.final_states.get(key, &last_seen).unwrap_or(last_seen)
    }

    pub fn forget_final_state(&self, key: &ObjectKey) {
        self.final_states.forget(key);
    }

    /// What `key`'s next run has to do, and for a reconcile the hold that lets it.
    pub fn work_for(&self, key: &ObjectKey) -> Option<(Work<K>, Option<Hold>)> {
        // Locked first, so that no earlier object of this name gets its pending cleanup in between.
        let hand_over = self.hand_over.as_ref().map(Mutex::lock);
        let work = self.objects.work_for(key, || self.ownership.is_stopping())?;
        let Work::Reconcile(object) = &work else { return Some((work, None)) };
        let partition = self.ownership.partition_of(key);
        let is_allowed = |hold: &Hold| {
            hand_over.is_none_or(|it| it.allows(partition, hold, key, object))
                && self.ownership.has_caught_up(partition, hold.fence())
                && !self.recent.lock().keys.contains(key)
        };
        let hold = self.ownership.hold(partition).filter(is_allowed);
        Some((work, hold))
    }

    /// Whether an object that has left the store is to have its last run. The watch shows one that
    /// has only left its selectors as deleted too, so then the server is asked.
    pub async fn is_due(&self, key: &ObjectKey) -> kube::Result<bool> {
        let Some(server) = self.selecting(key) else { return Ok(true) };
        let was_made = self.recent.lock().keys.contains(key);
        Ok(!was_made && !server.server_has(key, READ_DEADLINE).await?)
    }

    /// The collection of `key`, if it has selectors.
    fn selecting(&self, key: &ObjectKey) -> Option<&Collection> {
        Some(&self.feed.watch_of(key.namespace())?.collection).filter(|it| it.has_selectors())
    }

    /// A check that warns if the object has only left the selectors and still has a finalizer of
    /// ours. `None` if that cannot be so.
    pub fn warn_of_finalizer<'a>(
        &'a self,
        key: &'a ObjectKey,
        last_seen: &K,
    ) -> Option<BoxFuture<'a, ()>> {
        let ours =
            |all: &[String]| all.iter().find(|it| self.finalizers.lock().contains(*it)).cloned();
        let server = self.selecting(key).filter(|_| self.ownership.owns(key))?;
        ours(last_seen.finalizers())?;
        let warn = async move {
            let found =
                server.read::<PartialObjectMeta<DynamicObject>>(key, WARNING_DEADLINE).await;
            if let Ok(Some(Ok(object))) = found
                && let Some(finalizer) = ours(object.finalizers())
            {
                tracing::warn!(
                    kind = self.feed.status.kind,
                    object = %key,
                    finalizer,
                    "an object has left the selectors with our finalizer, and cannot be deleted until it \
                     matches them again or somebody removes that"
                );
            }
        };
        Some(warn.boxed())
    }

    /// Records that an object is gone of which no version could be read.
    pub fn log_gone_unread(&self, key: &ObjectKey) {
        if self.are_made && self.ownership.owns(key) {
            let kind = &self.feed.status.kind;
            tracing::error!(kind, object = %key, "an object that could never be read is gone, and has no last run");
        }
    }

    pub fn record_made(&self, key: &ObjectKey) {
        if !self.feed.has_selectors() {
            return;
        }
        let RecentLastRuns { keys, oldest_first } = &mut *self.recent.lock();
        while let Some((_, old)) = oldest_first.pop_front_if(|(at, _)| at.elapsed() > RETENTION) {
            keys.remove(&old);
        }
        keys.shrink_if_sparse();
        oldest_first.shrink_if_sparse();
        keys.insert(key.clone());
        oldest_first.push_back((Instant::now(), key.clone()));
    }

    /// Deals with a last run that was cut off with our ownership. It is still ours if the Lease
    /// comes back with no other owner in between. Returns the pending cleanup anew if it has
    /// already.
    pub fn interrupt(
        &self,
        object: &Arc<K>,
        cleanup: &PendingCleanup,
    ) -> Option<Arc<PendingCleanup>> {
        self.hand_over.as_ref()?.lock().interrupt(object, cleanup, &self.ownership)
    }

    /// Where watermarks are digests, follows the objects for `time` after their first list. A
    /// watermark from before that list would mean nothing to us, while another replica may know it.
    pub async fn gather_history(&self, time: Duration) {
        let Some(hand_over) = &self.hand_over else { return };
        self.feed.status.until(|it| it.has_listed()).await;
        if hand_over.lock().is_by_digest {
            sleep(time).await;
        }
    }

    /// Waits up to `max_wait` for the store to reach the digests that the earlier owners of these
    /// partitions left. It never does if the watch began later. So this first lists the objects
    /// that still exist, and returns those: their deletes are ours either way.
    pub async fn follow_up_to_watermarks(
        &self,
        fences: &BTreeMap<Partition, Fence>,
        max_wait: Duration,
    ) -> HashSet<ObjectKey> {
        let is_short = |(partition, fence): (&Partition, &Fence)| {
            self.hand_over
                .as_ref()
                .is_some_and(|it| it.lock().is_short_of_watermark(*partition, fence))
        };
        if !fences.iter().any(is_short) {
            return HashSet::new();
        }
        let is_gained = |key: &ObjectKey| fences.contains_key(&self.ownership.partition_of(key));
        let began = Instant::now();
        let existed = fresh_list::existing(&self.feed, max_wait, is_gained).await;
        for gained in fences {
            while began.elapsed() < max_wait && is_short(gained) {
                sleep(max_wait / 50).await;
            }
        }
        existed
    }

    /// Takes on the last runs that the earlier owners of these partitions have left to us. The
    /// store must have caught up since we gained them. `existed` has objects that were there after
    /// that gain.
    pub async fn take_over(
        &self,
        fences: &BTreeMap<Partition, Fence>,
        existed: HashSet<ObjectKey>,
    ) -> kube::Result<()> {
        let (Some(hand_over), ownership) = (&self.hand_over, &*self.ownership) else {
            // We may build the successors of objects that a watermark leaves to the next owner. A
            // term's watermarks may be those of other controllers, so its election sees to them.
            if self.election.is_none() {
                fences.values().for_each(|fence| fence.set_watermark(None));
            }
            return Ok(());
        };
        let mut new = fences.clone();
        new.retain(|partition, fence| !hand_over.lock().continues(*partition, fence));
        let is_new = |key: &ObjectKey| new.contains_key(&ownership.partition_of(key));
        let watermarks = || {
            let all = new
                .iter()
                .filter_map(|(partition, it)| Some((*partition, it.inherited_watermark()?)));
            all.filter(|(_, watermark)| !is_digest(*watermark))
        };

        // A list of our watch that ends meanwhile is newer than `fresh_list`, and may hide more
        // deletes.
        let (mut fresh_list, mut lists) = (None, None);
        while lists != Some(hand_over.lock().lists) {
            lists = Some(hand_over.lock().lists);
            if new.values().any(|fence| hand_over.lock().needs_fresh_list(fence)) {
                fresh_list = Some(fresh_list::take(&self.feed, is_new).await?);
            }
            let oldest_watermark = watermarks().map(|(_, watermark)| watermark).min();
            if let Some(watermark) = oldest_watermark.filter(|_| !hand_over.lock().is_by_digest) {
                let list_hid_some = watermarks()
                    .any(|(it, watermark)| hand_over.lock().has_unordered_delete(it, watermark));
                let mut deleted =
                    fresh_list::replay_deletes(&self.feed, watermark, list_hid_some).await;
                deleted.retain(|object| is_new(&ObjectKey::of(&**object)));
                hand_over.lock().prepend(deleted, ownership);
            }
        }
        let mut hand_over = hand_over.lock();
        // No revision will tell that the delete of one of these is ours. But the store has caught
        // up, so each was still there when we took over.
        if let Some(fresh_list) = fresh_list.as_mut().filter(|_| hand_over.is_by_digest) {
            let stored = self.objects.store().state().into_iter().map(|it| ObjectKey::of(&*it));
            fresh_list.objects.extend(stored.filter(is_new).chain(existed));
        }
        let fresh_list = fresh_list.map(Arc::new);
        for (partition, fence) in fences {
            self.objects.keep(hand_over.begin(*partition, fence, fresh_list.as_ref(), ownership));
        }
        Ok(())
    }

    /// Drops what is too old to be handed to us.
    pub fn forget_old(&self) {
        // They log as they are dropped, which is user code.
        let _lost = self.hand_over.as_ref().map(|hand_over| hand_over.lock().forget_old());
        self.final_states.forget_unused();
    }

    /// Gives up every last run that is still owed, as the controller ends.
    pub fn abandon(&self) {
        self.objects.drop_cleanups();
        let _lost = self.hand_over.as_ref().map(|hand_over| hand_over.lock().take_interrupted());
    }
}

/// Tells a controller from the others of its election, alike on every replica. Part of the stored
/// format.
fn watermark_name<K: Object>(feed: &Feed<K>) -> Arc<str> {
    let path = feed.watches.iter().map(|it| &*it.state.path).min();
    let selectors = feed
        .watches
        .iter()
        .take(1)
        .map(|it| &it.collection)
        .flat_map(|it| [&it.labels, &it.fields]);
    let parts: Vec<_> = path.into_iter().chain(selectors.flatten().map(String::as_str)).collect();
    parts.join(" ").into()
}
