//! Decides which replica makes the last run of an object that is deleted around a hand-over.
//!
//! Every replica sees every delete, each at its own time. So the deletes of a partition are divided
//! by their revision. An owner that lets go in good order leaves a *note* of the revision up to which
//! it has dealt with them, and the next owner takes those after it. With no note, the next owner
//! takes those after a *census*, a fresh list from when it took over: an earlier delete may have
//! had its last run, and its successor may have been built.
//!
//! Where the deletes have no one order by revision, the note is a [digest](super::digests) instead.
//!
//! An owner that loses its Lease and gets it back, with no other owner in between, goes on where it
//! was: nobody else has dealt with a delete.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use kube::Resource;
use tokio::time::Instant;

use super::digests::{Difference, Digests, is_digest};
use crate::ObjectKey;
use crate::controller::object::revision_of;
use crate::controller::objects::Deleted;
use crate::controller::ownership::{Duty, Hold, Owed, Ownership, Partition};
use crate::controller::watch::WatchState;
use crate::replicas::Fence;

/// How long another replica's deleted object is kept, in case that replica hands it to us.
pub(super) const MEMORY: Duration = Duration::from_secs(600);

/// Which objects of some partitions existed at one revision, after we had gained them.
#[derive(Default)]
pub(super) struct Census {
    pub revision: u64,
    pub objects: HashSet<ObjectKey>,
    /// The watches of the namespaces that it lacks.
    pub left_behind: Vec<Arc<WatchState>>,
}

impl Census {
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
    /// After an event, which has a revision.
    At(u64),
    /// After a list. No event tells its revision, so this is its newest object's.
    AtLeast(u64),
}

impl Position {
    fn revision(self) -> u64 {
        let (Self::At(revision) | Self::AtLeast(revision)) = self;
        revision
    }
}

/// One period in which no other replica owned a partition.
struct Tenure {
    fence: Fence,
    /// The deletes after this revision are ours. Zero once the store is past the census.
    start: u64,
    /// Kept until the store is past it.
    census: Option<Arc<Census>>,
    /// Since when its fence is known to be lost.
    lapsed: Option<Instant>,
}

impl Tenure {
    /// Whether the delete is ours of an object that was last there at `alive`.
    fn covers<K: Resource>(&self, deleted: &Deleted<K>, alive: Position) -> bool {
        let outlived = |census: &Census| !census.shows_gone(&deleted.key, &*deleted.object);
        let is_undated = matches!(alive, Position::AtLeast(_));
        alive.revision() >= self.start || is_undated && self.census.as_deref().is_some_and(outlived)
    }

    fn note(&self, revision: Option<u64>) {
        self.fence.set_note(revision.map(|revision| revision.max(self.start)));
    }

    fn drop_census_if_passed(&mut self, position: Position) {
        self.census.take_if(|census| census.revision <= position.revision());
        if self.census.is_none() {
            self.start = 0;
        }
    }
}

/// A delete that came while we could not take it on.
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

/// A last run that was cut off with the Lease.
pub(super) struct Interrupted<K> {
    object: Arc<K>,
    owed: Arc<Owed>,
    partition: Partition,
    /// The [origin](Fence::origin) of the fence that was lost.
    origin: u64,
    at: Instant,
}

pub(super) struct HandOver<K> {
    position: Position,
    /// The revision for a note. A list hides the objects that came and went before it, and we may
    /// build their successors. So this is never older than our last list, and unknown until an event
    /// or the next watch request dates that.
    date: Option<u64>,
    pub digests: Digests,
    /// Our notes are digests, and not revisions.
    pub is_by_digest: bool,
    /// Counts the lists, to tell whether one ended during a census.
    pub lists: u64,
    tenures: BTreeMap<Partition, Tenure>,
    /// Oldest first, and never empty.
    unclaimed: BTreeMap<Partition, VecDeque<Unclaimed<K>>>,
    /// Oldest first.
    interrupted: Vec<Interrupted<K>>,
}

impl<K: Resource> HandOver<K> {
    pub fn new() -> Self {
        let (tenures, unclaimed, interrupted) = Default::default();
        Self {
            position: Position::AtLeast(0),
            date: None,
            digests: Digests::default(),
            is_by_digest: false,
            lists: 0,
            tenures,
            unclaimed,
            interrupted,
        }
    }

    /// Takes in an event or a list, before the store does, and gives a duty to each of the objects
    /// that it removes whose last run is ours.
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
            match hold.and_then(|hold| Some((self.working_tenure(partition, &hold)?, hold))) {
                Some((tenure, hold)) => {
                    let is_ours = tenure.covers(deleted, alive);
                    deleted.duty = is_ours.then(|| Duty::new(&deleted.key, hold, ownership));
                }
                None => {
                    let is_first = !self.unclaimed.contains_key(&partition);
                    // For a delete that a list shows, the note from before that list stands.
                    if let (Some(tenure), Position::At(revision)) =
                        (self.tenures.get(&partition).filter(|_| is_first), alive)
                    {
                        tenure.note(self.date.max(Some(revision)));
                    }
                    let unclaimed = Unclaimed::new(deleted.object.clone(), alive);
                    self.unclaimed.entry(partition).or_default().push_back(unclaimed);
                }
            }
        }
        match to {
            Position::At(revision) => (self.position, self.date) = (to, Some(revision)),
            Position::AtLeast(_) => (self.position, self.date) = (to, None),
        }
        self.update_tenures();
    }

    /// [`advance`](Self::advance), where no revision can divide the deletes: the versions are no numbers,
    /// or the events come from several watches, in no one order. The store then never counts as past a
    /// census, so a digest or else the census decides.
    pub fn advance_undated(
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

    /// Records that the watch has resumed from `revision`. The store may be behind
    /// that, if a wrapper holds events back, but the last list that it has is not ahead of it.
    pub fn date_list(&mut self, revision: u64) {
        if self.date.is_none() && revision >= self.position.revision() {
            self.date = Some(revision);
            self.update_tenures();
        }
    }

    fn update_tenures(&mut self) {
        for (partition, tenure) in &mut self.tenures {
            if !self.unclaimed.contains_key(partition) {
                tenure.note(self.is_by_digest.then(|| self.digests.note(*partition)).or(self.date));
                tenure.drop_census_if_passed(self.position);
            }
        }
    }

    /// Whether a list has shown a delete in `partition` that may be from before `note` or after.
    pub fn has_undated_delete(&self, partition: Partition, note: u64) -> bool {
        let mut deletes = self.unclaimed.get(&partition).into_iter().flatten();
        deletes.any(|it| matches!(it.alive, Position::AtLeast(revision) if revision < note))
    }

    /// Takes in deletes that the server has replayed, oldest first, in place of what we knew of them.
    pub fn prepend(&mut self, objects: Vec<Arc<K>>, ownership: &Ownership) {
        let dated = |object: Arc<K>| {
            let alive = revision_of(&*object).unwrap_or_default().saturating_sub(1);
            Unclaimed::new(object, Position::At(alive))
        };
        let replayed: Vec<_> = objects.into_iter().map(dated).collect();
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

    /// The tenure that `hold` is part of, unless it has yet to [`begin`](Self::begin), or to begin
    /// again after a time in which it took on no deletes.
    fn working_tenure(&self, partition: Partition, hold: &Hold) -> Option<&Tenure> {
        let tenure = self.tenure(partition, hold.fence()?)?;
        (!self.unclaimed.contains_key(&partition)).then_some(tenure)
    }

    fn tenure(&self, partition: Partition, fence: &Fence) -> Option<&Tenure> {
        self.tenures.get(&partition).filter(|tenure| tenure.fence.token() == fence.token())
    }

    /// Whether `live` may be reconciled: we know which last runs come before it, and it is not an
    /// object that was deleted before we took over.
    pub fn allows(&self, partition: Partition, hold: &Hold, key: &ObjectKey, live: &K) -> bool {
        self.working_tenure(partition, hold).is_some_and(|tenure| {
            !tenure.census.as_ref().is_some_and(|census| census.shows_gone(key, live))
        })
    }

    /// Whether we have worked on `partition` before, with no other owner since.
    pub fn goes_on(&self, partition: Partition, fence: &Fence) -> bool {
        self.tenures.get(&partition).is_some_and(|it| it.fence.origin() == fence.origin())
    }

    /// Keeps a last run whose fence was lost for [`begin`](Self::begin), or returns its new duty if
    /// that has been called already.
    pub fn interrupt(
        &mut self,
        object: &Arc<K>,
        duty: &Duty,
        ownership: &Ownership,
    ) -> Option<Arc<Duty>> {
        let lost = duty.fence().filter(|fence| !fence.is_held())?;
        let (partition, owed) =
            (ownership.partition_of(&ObjectKey::of(&**object)), duty.owed.clone());
        if !self.goes_on(partition, lost) {
            return None;
        }
        match ownership.hold(partition).filter(|it| self.working_tenure(partition, it).is_some()) {
            Some(hold) => return Some(Duty::resume(owed, hold, ownership)),
            None => {
                let (object, origin, at) = (object.clone(), lost.origin(), Instant::now());
                self.interrupted.push(Interrupted { object, owed, partition, origin, at });
            }
        }
        None
    }

    pub fn take_interrupted(&mut self) -> Vec<Interrupted<K>> {
        std::mem::take(&mut self.interrupted)
    }

    /// Whether the last owner has left a digest that the store has yet to pass through.
    pub fn is_short_of_note(&self, partition: Partition, fence: &Fence) -> bool {
        self.is_by_digest
            && !self.goes_on(partition, fence)
            && fence.inherited_note().is_some_and(is_digest)
            && self.left_to_us(partition, fence).is_none()
    }

    /// Of the objects that are gone, this has those that the last owner had when it let go.
    fn left_to_us(&self, partition: Partition, fence: &Fence) -> Option<Difference> {
        self.digests.since(partition, fence.inherited_note().filter(|it| is_digest(*it))?)
    }

    /// No census is needed once the store has seen every delete that the last owner dealt with.
    pub fn needs_census(&self, fence: &Fence) -> bool {
        let is_past = |note| matches!(self.position, Position::At(revision) if revision >= note);
        !fence.inherited_note().is_some_and(is_past)
    }

    /// Starts or resumes work on a partition, and returns the deletes of it that fall to us.
    ///
    /// `census` has to be there if it was needed, and to be newer than the last list.
    pub fn begin(
        &mut self,
        partition: Partition,
        fence: &Fence,
        census: Option<&Arc<Census>>,
        ownership: &Ownership,
    ) -> Vec<Deleted<K>> {
        // All holds first: if the partition closes meanwhile, its deletes stay for the next owner.
        let hold = || {
            ownership
                .hold(partition)
                .filter(|it| it.fence().map(Fence::token) == Some(fence.token()))
        };
        let count = self.unclaimed.get(&partition).map_or(0, VecDeque::len)
            + self.interrupted.iter().filter(|it| it.partition == partition).count();
        let Some(mut holds) = (0..=count).map(|_| hold()).collect::<Option<Vec<_>>>() else {
            return Vec::new();
        };

        let goes_on = self.goes_on(partition, fence);
        let left_to_us = self.left_to_us(partition, fence).filter(|_| !goes_on);
        if !goes_on {
            let note = fence.inherited_note().filter(|it| !is_digest(*it));
            let dates = [note, census.map(|census| census.revision)];
            let start = dates.into_iter().flatten().min().unwrap_or_default();
            let tenure =
                Tenure { fence: fence.clone(), start, census: census.cloned(), lapsed: None };
            self.tenures.insert(partition, tenure);
        }
        let tenure = self.tenures.get_mut(&partition).expect("it is there or was just made");
        (tenure.fence, tenure.lapsed) = (fence.clone(), None);
        let digest = self.is_by_digest.then(|| self.digests.note(partition));
        tenure.note(digest.or(self.date).or(census.map(|census| census.revision)));

        let mut hold = || holds.pop().expect("one for each delete");
        let mut ours = Vec::new();
        for it in self.interrupted.extract_if(.., |it| it.partition == partition) {
            if it.origin == fence.origin() {
                let duty = Some(Duty::resume(it.owed, hold(), ownership));
                ours.push(Deleted { duty, ..Deleted::new(it.object) });
            }
        }
        for Unclaimed { deleted, alive, .. } in
            self.unclaimed.remove(&partition).unwrap_or_default()
        {
            // A version that is no number cannot show that the last owner has not dealt with it.
            let can_be_placed = goes_on
                || revision_of(&*deleted.object).is_some()
                || census.is_some_and(|it| it.objects.contains(&deleted.key));
            let is_ours = match &left_to_us {
                Some(objects) => objects.contains(&deleted.key),
                None => can_be_placed && tenure.covers(&deleted, alive),
            };
            if is_ours {
                let duty = Some(Duty::new(&deleted.key, hold(), ownership));
                ours.push(Deleted { duty, ..deleted });
            }
        }
        tenure.drop_census_if_passed(self.position);
        ours
    }

    /// Drops what is too old to be handed to us or to go on. Returns the last runs that this loses.
    pub fn forget_old(&mut self) -> Vec<Interrupted<K>> {
        self.tenures.retain(|_, Tenure { fence, lapsed, .. }| {
            fence.is_held() || lapsed.get_or_insert_with(Instant::now).elapsed() < MEMORY
        });
        self.unclaimed.retain(|_, deletes| {
            deletes.retain(|unclaimed| unclaimed.seen.elapsed() < MEMORY);
            deletes.shrink_to(2 * deletes.len());
            !deletes.is_empty()
        });
        self.digests.forget_older_than(MEMORY);
        self.interrupted.extract_if(.., |it| it.at.elapsed() >= MEMORY).collect()
    }
}
