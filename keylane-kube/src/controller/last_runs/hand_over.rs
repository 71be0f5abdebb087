//! Decides which replica makes the last run of an object that is deleted around a hand-over.
//!
//! A *last run* is the call of `on_delete` for a deleted object. A *partition* is the objects that
//! change owner together: one shard, or all objects under an election. A *successor* is a new object
//! under a deleted one's name. Once it has been reconciled, a late last run for the old object could
//! tear down what was built for the new one.
//!
//! Every replica sees every delete, each at its own time. So the deletes of a partition are divided
//! between the old owner and the new one by their revision:
//!
//! | The old owner has left | The new owner takes |
//! |---|---|
//! | A *watermark*: the revision up to which it has dealt with the deletes | The deletes after the watermark |
//! | A [digest](super::digests) of its objects as the watermark, because its events have no single order by revision | The deletes of the objects that the old owner still had |
//! | Nothing, as after a crash | Only the deletes after a [`FreshList`], which it makes. An earlier one may have had its last run, and a successor |
//!
//! # Invariants
//!
//! - Our watermark never passes a delete that we have left to the next owner. It stands still while
//!   the partition has unclaimed deletes.
//! - It is never behind a delete that we have taken, nor behind a list from which we may have
//!   reconciled a successor. While that revision is not known, there is no watermark.
//! - An owner that loses its Lease and gets it back, with no other owner in between, continues
//!   where it was, since nobody else has dealt with a delete.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use kube::Resource;
use tokio::time::Instant;

use super::digests::{Difference, Digests, is_digest};
use crate::ObjectKey;
use crate::controller::object::revision_of;
use crate::controller::objects::Deleted;
use crate::controller::ownership::{CleanupStatus, Hold, Ownership, Partition, PendingCleanup};
use crate::controller::watch::WatchState;
use crate::replicas::Fence;

/// How long another replica's deleted object is kept, in case that replica hands it to us.
pub(super) const RETENTION: Duration = Duration::from_secs(600);

/// Which objects of some partitions existed at one revision, after we had gained them.
#[derive(Default)]
pub(super) struct FreshList {
    pub revision: u64,
    pub objects: HashSet<ObjectKey>,
    /// The watches of the namespaces that this list does not cover.
    pub left_behind: Vec<Arc<WatchState>>,
}

impl FreshList {
    /// Whether `object` was, or may have been, deleted before this list was made.
    fn shows_gone(&self, key: &ObjectKey, object: &impl Resource) -> bool {
        // Any delete that shows before such a watch has caught up may be from before our time.
        let mut left_behind = self.left_behind.iter();
        if let Some(watch) = left_behind.find(|it| it.namespace.as_deref() == key.namespace()) {
            return watch.progress.owed().is_some();
        }
        let existed = revision_of(object).is_some_and(|it| it <= self.revision);
        existed && !self.objects.contains(key)
    }
}

/// How far the store has got.
#[derive(Clone, Copy)]
pub(super) enum Position {
    /// Exactly at the revision of the last event.
    At(u64),
    /// Just after a list. The watcher does not pass on a list's revision, so this is a lower bound:
    /// the revision of its newest object.
    AtLeast(u64),
}

impl Position {
    fn revision(self) -> u64 {
        let (Self::At(revision) | Self::AtLeast(revision)) = self;
        revision
    }
}

/// One period in which no other replica owned a partition.
struct OwnershipPeriod {
    fence: Fence,
    /// The deletes after this revision are ours. Zero once the store is past the fresh list.
    start: u64,
    /// Kept until the store has reached its revision.
    fresh_list: Option<Arc<FreshList>>,
    /// When we first saw that the fence was lost.
    lapsed: Option<Instant>,
}

impl OwnershipPeriod {
    /// Whether this delete is ours. `alive` is the last position at which the object is known to
    /// have existed.
    fn covers<K: Resource>(&self, deleted: &Deleted<K>, alive: Position) -> bool {
        let outlived =
            |fresh_list: &FreshList| !fresh_list.shows_gone(&deleted.key, &*deleted.object);
        let is_from_list = matches!(alive, Position::AtLeast(_));
        alive.revision() >= self.start
            || is_from_list && self.fresh_list.as_deref().is_some_and(outlived)
    }

    /// Sets the watermark that this period leaves for the next owner.
    fn set_watermark(&self, revision: Option<u64>) {
        self.fence.set_watermark(revision.map(|revision| revision.max(self.start)));
    }

    fn drop_fresh_list_if_passed(&mut self, position: Position) {
        self.fresh_list.take_if(|fresh_list| fresh_list.revision <= position.revision());
        if self.fresh_list.is_none() {
            self.start = 0;
        }
    }
}

/// A delete that we saw while we were not working on its partition. It is kept in case we gain the
/// partition, and its last run turns out to be ours.
struct Unclaimed<K> {
    deleted: Deleted<K>,
    alive: Position,
    seen: Instant,
}

impl<K: Resource> Unclaimed<K> {
    fn new(object: Arc<K>, alive: Position) -> Self {
        Self { deleted: Deleted::new(object), alive, seen: Instant::now() }
    }
}

/// A last run that was cancelled because the Lease was lost.
pub(super) struct Interrupted<K> {
    object: Arc<K>,
    status: Arc<CleanupStatus>,
    partition: Partition,
    /// The [origin](Fence::origin) of the fence that was lost.
    origin: u64,
    at: Instant,
}

/// One replica's record of the partitions that it has owned, and of the deletes that may yet be its
/// own.
pub(super) struct HandOver<K> {
    position: Position,
    /// The revision for our watermark. A list hides the objects that came and went before it, and
    /// we may build their successors, so this must not be older than our last list. After a list it
    /// is `None` until an event or the next watch request tells the revision.
    watermark_revision: Option<u64>,
    pub digests: Digests,
    /// Our watermarks are digests, and not revisions.
    pub is_by_digest: bool,
    /// Counts the watch's own lists, to tell whether one ended while a [`FreshList`] was being
    /// made.
    pub lists: u64,
    periods: BTreeMap<Partition, OwnershipPeriod>,
    /// Oldest first. A partition that has none has no entry.
    unclaimed: BTreeMap<Partition, VecDeque<Unclaimed<K>>>,
    /// Oldest first.
    interrupted: Vec<Interrupted<K>>,
}

impl<K: Resource> HandOver<K> {
    pub fn new() -> Self {
        let (periods, unclaimed, interrupted) = Default::default();
        Self {
            position: Position::AtLeast(0),
            watermark_revision: None,
            digests: Digests::default(),
            is_by_digest: false,
            lists: 0,
            periods,
            unclaimed,
            interrupted,
        }
    }

    /// Records an event or a list, before the store applies it. Of the objects that it removes,
    /// each one whose last run is ours gets a pending cleanup.
    pub fn advance(&mut self, to: Position, gone: &mut [Deleted<K>], ownership: &Ownership) {
        let alive = match to {
            Position::At(revision) => Position::At(revision.saturating_sub(1)),
            Position::AtLeast(_) => {
                self.lists += 1;
                Position::AtLeast(self.position.revision())
            }
        };
        for deleted in gone {
            let partition = ownership.partition_of(&deleted.key);
            let hold = ownership.hold(partition);
            match hold.and_then(|hold| Some((self.working_period(partition, &hold)?, hold))) {
                Some((period, hold)) => {
                    let is_ours = period.covers(deleted, alive);
                    deleted.cleanup =
                        is_ours.then(|| PendingCleanup::new(&deleted.key, hold, ownership));
                }
                None => {
                    let is_first = !self.unclaimed.contains_key(&partition);
                    // For a delete that a list shows, the watermark from before that list stands.
                    if let (Some(period), Position::At(revision)) =
                        (self.periods.get(&partition).filter(|_| is_first), alive)
                    {
                        period.set_watermark(self.watermark_revision.max(Some(revision)));
                    }
                    let unclaimed = Unclaimed::new(deleted.object.clone(), alive);
                    self.unclaimed.entry(partition).or_default().push_back(unclaimed);
                }
            }
        }
        match to {
            Position::At(revision) => {
                (self.position, self.watermark_revision) = (to, Some(revision))
            }
            Position::AtLeast(_) => (self.position, self.watermark_revision) = (to, None),
        }
        self.update_periods();
    }

    /// As [`advance`](Self::advance), for deletes that cannot be ordered by revision: the resource
    /// versions are not numbers, or the events come from several watches. The store then never
    /// counts as past a fresh list, so a digest or else the fresh list decides.
    pub fn advance_unordered(
        &mut self,
        is_list: bool,
        gone: &mut [Deleted<K>],
        ownership: &Ownership,
    ) {
        let lists = self.lists + u64::from(is_list);
        self.position = Position::AtLeast(0);
        self.advance(Position::AtLeast(0), gone, ownership);
        self.lists = lists;
    }

    /// Records that the watch has resumed from `revision`. That is a safe watermark, since the
    /// store's last list is not newer. The store itself may be behind it, if a wrapper holds events
    /// back.
    pub fn record_resume_version(&mut self, revision: u64) {
        if self.watermark_revision.is_none() && revision >= self.position.revision() {
            self.watermark_revision = Some(revision);
            self.update_periods();
        }
    }

    fn update_periods(&mut self) {
        for (partition, period) in &mut self.periods {
            if !self.unclaimed.contains_key(partition) {
                period.set_watermark(
                    self.is_by_digest
                        .then(|| self.digests.watermark(*partition))
                        .or(self.watermark_revision),
                );
                period.drop_fresh_list_if_passed(self.position);
            }
        }
    }

    /// Whether `partition` has a delete that we know of only from a list, and so cannot place
    /// before or after `watermark`.
    pub fn has_unordered_delete(&self, partition: Partition, watermark: u64) -> bool {
        let mut deletes = self.unclaimed.get(&partition).into_iter().flatten();
        deletes.any(|it| matches!(it.alive, Position::AtLeast(revision) if revision < watermark))
    }

    /// Records deletes that the server has replayed, oldest first, in place of what we knew of
    /// them.
    pub fn prepend(&mut self, objects: Vec<Arc<K>>, ownership: &Ownership) {
        let with_position = |object: Arc<K>| {
            let alive = revision_of(&*object).unwrap_or_default().saturating_sub(1);
            Unclaimed::new(object, Position::At(alive))
        };
        let replayed: Vec<_> = objects.into_iter().map(with_position).collect();
        // An object can leave the selectors more than once.
        let latest: HashMap<_, _> =
            replayed.iter().map(|it| (&it.deleted.key, it.alive.revision())).collect();
        for deletes in self.unclaimed.values_mut() {
            deletes.retain(|it| {
                latest.get(&it.deleted.key).is_none_or(|alive| *alive < it.alive.revision())
            });
        }
        for earlier in replayed.into_iter().rev() {
            let partition = ownership.partition_of(&earlier.deleted.key);
            self.unclaimed.entry(partition).or_default().push_front(earlier);
        }
    }

    /// The ownership period of `hold`, if we are working on the partition. `None` until
    /// [`begin`](Self::begin) is called, and while there are unclaimed deletes, which need another
    /// `begin`.
    fn working_period(&self, partition: Partition, hold: &Hold) -> Option<&OwnershipPeriod> {
        let period = self.period(partition, hold.fence()?)?;
        (!self.unclaimed.contains_key(&partition)).then_some(period)
    }

    fn period(&self, partition: Partition, fence: &Fence) -> Option<&OwnershipPeriod> {
        self.periods.get(&partition).filter(|period| period.fence.token() == fence.token())
    }

    /// Whether `live` may be reconciled: we know which last runs come before it, and it is not an
    /// object that was deleted before we took over.
    pub fn allows(&self, partition: Partition, hold: &Hold, key: &ObjectKey, live: &K) -> bool {
        self.working_period(partition, hold).is_some_and(|period| {
            !period.fresh_list.as_ref().is_some_and(|fresh_list| fresh_list.shows_gone(key, live))
        })
    }

    /// Whether we have worked on `partition` before, with no other owner since.
    pub fn continues(&self, partition: Partition, fence: &Fence) -> bool {
        self.periods.get(&partition).is_some_and(|it| it.fence.origin() == fence.origin())
    }

    /// Handles a last run whose fence was lost. If we are already working on its partition again,
    /// this returns a new pending cleanup. Otherwise it keeps the run for [`begin`](Self::begin).
    /// If there has been another owner since, it does neither.
    pub fn interrupt(
        &mut self,
        object: &Arc<K>,
        cleanup: &PendingCleanup,
        ownership: &Ownership,
    ) -> Option<Arc<PendingCleanup>> {
        let lost = cleanup.fence().filter(|fence| !fence.is_held())?;
        let (partition, status) =
            (ownership.partition_of(&ObjectKey::of(&**object)), cleanup.status.clone());
        if !self.continues(partition, lost) {
            return None;
        }
        match ownership.hold(partition).filter(|it| self.working_period(partition, it).is_some()) {
            Some(hold) => return Some(PendingCleanup::resume(status, hold, ownership)),
            None => {
                let (object, origin, at) = (object.clone(), lost.origin(), Instant::now());
                self.interrupted.push(Interrupted { object, status, partition, origin, at });
            }
        }
        None
    }

    pub fn take_interrupted(&mut self) -> Vec<Interrupted<K>> {
        std::mem::take(&mut self.interrupted)
    }

    /// Whether the last owner has left a digest that matches no state that our store has had so
    /// far.
    pub fn is_short_of_watermark(&self, partition: Partition, fence: &Fence) -> bool {
        self.is_by_digest
            && !self.continues(partition, fence)
            && fence.inherited_watermark().is_some_and(is_digest)
            && self.left_to_us(partition, fence).is_none()
    }

    /// The deleted objects that the last owner still had when it handed over, according to its
    /// digest. Their last runs are ours.
    fn left_to_us(&self, partition: Partition, fence: &Fence) -> Option<Difference> {
        self.digests.since(partition, fence.inherited_watermark().filter(|it| is_digest(*it))?)
    }

    /// No fresh list is needed once the store has seen every delete that the last owner dealt with.
    pub fn needs_fresh_list(&self, fence: &Fence) -> bool {
        let is_past =
            |watermark| matches!(self.position, Position::At(revision) if revision >= watermark);
        !fence.inherited_watermark().is_some_and(is_past)
    }

    /// Starts or resumes work on a partition, and returns the deletes whose last runs are ours. If
    /// one was [needed](Self::needs_fresh_list), `fresh_list` must be given, and be newer than the
    /// watch's last list.
    pub fn begin(
        &mut self,
        partition: Partition,
        fence: &Fence,
        fresh_list: Option<&Arc<FreshList>>,
        ownership: &Ownership,
    ) -> Vec<Deleted<K>> {
        // Take all the holds before changing anything. If the partition closes meanwhile, its
        // deletes then stay unclaimed, and the watermark leaves them to the next owner.
        let hold = || {
            ownership
                .hold(partition)
                .filter(|it| it.fence().map(Fence::token) == Some(fence.token()))
        };
        let count = self.unclaimed.get(&partition).map_or(0, VecDeque::len)
            + self.interrupted.iter().filter(|it| it.partition == partition).count();
        // One more than is needed, to check that the partition is open even if `count` is 0.
        let Some(mut holds) = (0..=count).map(|_| hold()).collect::<Option<Vec<_>>>() else {
            return Vec::new();
        };

        let continues = self.continues(partition, fence);
        let left_to_us = self.left_to_us(partition, fence).filter(|_| !continues);
        if !continues {
            let watermark = fence.inherited_watermark().filter(|it| !is_digest(*it));
            let revisions = [watermark, fresh_list.map(|fresh_list| fresh_list.revision)];
            let start = revisions.into_iter().flatten().min().unwrap_or_default();
            let period = OwnershipPeriod {
                fence: fence.clone(),
                start,
                fresh_list: fresh_list.cloned(),
                lapsed: None,
            };
            self.periods.insert(partition, period);
        }
        let period = self.periods.get_mut(&partition).expect("it is there or was just made");
        (period.fence, period.lapsed) = (fence.clone(), None);
        let digest = self.is_by_digest.then(|| self.digests.watermark(partition));
        period.set_watermark(
            digest.or(self.watermark_revision).or(fresh_list.map(|fresh_list| fresh_list.revision)),
        );

        let mut hold = || holds.pop().expect("one for each delete");
        let mut ours = Vec::new();
        for it in self.interrupted.extract_if(.., |it| it.partition == partition) {
            if it.origin == fence.origin() {
                let cleanup = Some(PendingCleanup::resume(it.status, hold(), ownership));
                ours.push(Deleted { cleanup, ..Deleted::new(it.object) });
            }
        }
        for Unclaimed { deleted, alive, .. } in
            self.unclaimed.remove(&partition).unwrap_or_default()
        {
            // Without a numeric version, only an unbroken ownership or the fresh list can prove that
            // the last owner has not dealt with this delete.
            let can_be_placed = continues
                || revision_of(&*deleted.object).is_some()
                || fresh_list.is_some_and(|it| it.objects.contains(&deleted.key));
            let is_ours = match &left_to_us {
                Some(objects) => objects.contains(&deleted.key),
                None => can_be_placed && period.covers(&deleted, alive),
            };
            if is_ours {
                let cleanup = Some(PendingCleanup::new(&deleted.key, hold(), ownership));
                ours.push(Deleted { cleanup, ..deleted });
            }
        }
        period.drop_fresh_list_if_passed(self.position);
        ours
    }

    /// Drops whatever is older than [`RETENTION`]. Returns the interrupted last runs among that,
    /// which will now never finish.
    pub fn forget_old(&mut self) -> Vec<Interrupted<K>> {
        self.periods.retain(|_, OwnershipPeriod { fence, lapsed, .. }| {
            fence.is_held() || lapsed.get_or_insert_with(Instant::now).elapsed() < RETENTION
        });
        self.unclaimed.retain(|_, deletes| {
            deletes.retain(|unclaimed| unclaimed.seen.elapsed() < RETENTION);
            deletes.shrink_to(2 * deletes.len());
            !deletes.is_empty()
        });
        self.digests.forget_older_than(RETENTION);
        self.interrupted.extract_if(.., |it| it.at.elapsed() >= RETENTION).collect()
    }
}
