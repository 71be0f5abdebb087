//! Which deleted objects get their last run on this replica.
//!
//! A delete that is ours carries a [`Duty`]. With one replica every delete is. With several,
//! `hand_over` divides them, and `census` asks the server what it needs to know for that.

mod census;
mod hand_over;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use self::hand_over::{HandOver, MEMORY, Position};
use super::object::{Object, revision_of};
use super::objects::{Deleted, Objects, Work};
use super::ownership::{Duty, Hold, Ownership, Partition, WHOLE};
use super::source::{Batch, Cause, Feed};
use crate::ObjectKey;
use crate::replicas::{Election, Fence};
use crate::shrink::smaller_capacity;

const READ_DEADLINE: Duration = Duration::from_secs(30);

pub(super) struct LastRuns<K: Object> {
    feed: Arc<Feed<K>>,
    objects: Arc<Objects<K>>,
    ownership: Arc<Ownership>,
    /// Whether the user has an `on_delete`.
    are_made: bool,
    /// Only with last runs and several replicas.
    hand_over: Option<Mutex<HandOver<K>>>,
    election: Option<Election>,
    /// Only with selectors.
    made_lately: Mutex<MadeLately>,
}

/// An object can leave the selectors, return and be deleted, all before its first departure is looked
/// into. That departure then gets the last run, and the events after it have to be ignored.
#[derive(Default)]
struct MadeLately {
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
            election.add_note_writer();
        }
        let made_lately = Mutex::default();
        Self { feed, objects, ownership, are_made, hand_over, election, made_lately }
    }

    /// The objects that `batch` removes, with a duty for each whose last run is ours.
    pub fn assign(&self, batch: &Batch<K>) -> Vec<Deleted<K>> {
        let mut gone: Vec<_> = batch.gone.iter().cloned().map(Deleted::new).collect();
        let ownership = &*self.ownership;
        match &self.hand_over {
            Some(hand_over) if self.can_use_notes() => {
                let revisions = batch.present.iter().filter_map(|it| revision_of(&*it.now));
                let position = match batch.cause {
                    Cause::Event(revision) => revision.map(Position::At),
                    Cause::List(_) => revisions.max().map(Position::AtLeast),
                };
                hand_over.lock().advance(
                    position.unwrap_or(Position::AtLeast(0)),
                    &mut gone,
                    ownership,
                );
            }
            Some(hand_over) => {
                hand_over.lock().advance_undated(batch.cause.is_list(), &mut gone, ownership);
            }
            None if self.are_made => {
                for Deleted { key, duty, .. } in &mut gone {
                    *duty = ownership.hold(WHOLE).map(|hold| Duty::new(key, hold, ownership));
                }
            }
            None => {}
        }
        gone
    }

    /// Whether one revision, in the note of a hand-over, can say which deletes we have dealt with.
    fn can_use_notes(&self) -> bool {
        self.feed.watches.len() == 1
            && self.election.as_ref().is_none_or(Election::has_one_note_writer)
    }

    /// Records the version from which the watch resumed.
    pub fn date_list(&self, revision: u64) {
        if let Some(hand_over) = self.hand_over.as_ref().filter(|_| self.can_use_notes()) {
            hand_over.lock().date_list(revision);
        }
    }

    /// What `key`'s next run has to do, and for a reconcile the hold that lets it.
    pub fn work_for(&self, key: &ObjectKey) -> Option<(Work<K>, Option<Hold>)> {
        // Locked first, so that no earlier object of this name gets its duty in between.
        let hand_over = self.hand_over.as_ref().map(Mutex::lock);
        let work = self.objects.work_for(key, || self.ownership.is_stopping())?;
        let Work::Reconcile(object) = &work else { return Some((work, None)) };
        let partition = self.ownership.partition_of(key);
        let is_allowed = |hold: &Hold| {
            hand_over.is_none_or(|it| it.allows(partition, hold, key, object))
                && self.ownership.has_caught_up(partition, hold.fence())
                && !self.made_lately.lock().keys.contains(key)
        };
        let hold = self.ownership.hold(partition).filter(is_allowed);
        Some((work, hold))
    }

    /// Whether an object that has left the store is to have its last run. The watch shows one that
    /// has only left its selectors as deleted too, so then the server is asked.
    pub async fn is_due(&self, key: &ObjectKey) -> kube::Result<bool> {
        let mut collections = self.feed.collections.iter().filter(|it| it.has_selectors());
        let Some(server) = collections.find(|it| it.spans(key.namespace())) else {
            return Ok(true);
        };
        let was_made = self.made_lately.lock().keys.contains(key);
        Ok(!was_made && !server.server_has(key, READ_DEADLINE).await?)
    }

    pub fn note_made(&self, key: &ObjectKey) {
        if !self.feed.has_selectors() {
            return;
        }
        let MadeLately { keys, oldest_first } = &mut *self.made_lately.lock();
        while let Some((_, old)) = oldest_first.pop_front_if(|(at, _)| at.elapsed() > MEMORY) {
            keys.remove(&old);
        }
        if let Some(capacity) = smaller_capacity(keys.len(), keys.capacity()) {
            keys.shrink_to(capacity);
            oldest_first.shrink_to(capacity);
        }
        keys.insert(key.clone());
        oldest_first.push_back((Instant::now(), key.clone()));
    }

    /// Deals with a last run that was cut off with our ownership. It is still ours if the Lease comes
    /// back with no other owner in between. Returns the duty anew if it has already.
    pub fn interrupt(&self, object: &Arc<K>, duty: &Duty) -> Option<Arc<Duty>> {
        self.hand_over.as_ref()?.lock().interrupt(object, duty, &self.ownership)
    }

    /// Takes on the last runs that the earlier owners of these partitions have left to us. The store
    /// must have caught up since we gained them.
    pub async fn take_over(&self, fences: &BTreeMap<Partition, Fence>) -> kube::Result<()> {
        let (Some(hand_over), ownership) = (&self.hand_over, &*self.ownership) else {
            return Ok(());
        };
        let mut new = fences.clone();
        new.retain(|partition, fence| !hand_over.lock().goes_on(*partition, fence));
        let is_new = |key: &ObjectKey| new.contains_key(&ownership.partition_of(key));
        let notes =
            || new.iter().filter_map(|(partition, it)| Some((*partition, it.inherited_note()?)));

        // A list that ends meanwhile is newer than the census, and may hide more deletes.
        let (mut census, mut lists) = (None, None);
        while lists != Some(hand_over.lock().lists) {
            lists = Some(hand_over.lock().lists);
            if new.values().any(|fence| hand_over.lock().needs_census(fence)) {
                census = Some(Arc::new(census::take(&self.feed, is_new).await?));
            }
            let oldest_note = notes().map(|(_, note)| note).min();
            if let Some(note) = oldest_note.filter(|_| self.can_use_notes()) {
                let list_hid_some =
                    notes().any(|(it, note)| hand_over.lock().has_undated_delete(it, note));
                let mut deleted = census::replay_deletes(&self.feed, note, list_hid_some).await;
                deleted.retain(|object| is_new(&ObjectKey::of(&**object)));
                hand_over.lock().prepend(deleted, ownership);
            }
        }
        let mut hand_over = hand_over.lock();
        for (partition, fence) in fences {
            self.objects.keep(hand_over.begin(*partition, fence, census.as_ref(), ownership));
        }
        Ok(())
    }

    /// Drops what is too old to be handed to us.
    pub fn forget_old(&self) {
        // They log as they are dropped, which is user code.
        let _lost = self.hand_over.as_ref().map(|hand_over| hand_over.lock().forget_old());
    }

    /// Gives up every last run that is still owed, as the controller ends.
    pub fn abandon(&self) {
        self.objects.drop_duties();
        let _lost = self.hand_over.as_ref().map(|hand_over| hand_over.lock().take_interrupted());
    }
}
