//! The objects of a source by values of the user's choice.
//!
//! An index is never behind its store. A run starts as soon as the store shows the writes of the
//! last, and must find them here too.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{self, Debug};
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::{RwLock, RwLockWriteGuard};

use super::batch::Batch;
use super::contents::Contents;
use super::event::ObjectEvent;
use super::feed::Feed;
use super::publisher::{Listener, Staged};
use super::readers::Readers;
use super::status::Unindexed;
use crate::ObjectKey;
use crate::controller::object::Object;
use crate::panics::catch;
use crate::shrink::Shrink;

/// Finds the objects of a [`Source`](crate::Source) by a value, with no scan. It comes from
/// [`Source::index`](crate::Source::index), and its clones share one index.
///
/// It holds no copies of the objects, and is kept up to date for as long as there is a clone.
pub struct Index<K: Object, V> {
    shared: Arc<Shared<K, V>>,
    /// Counts this among those that can read the source.
    handle: Arc<()>,
}

type ValuesOf<K, V> = Box<dyn Fn(&K) -> Vec<V> + Send + Sync>;

struct Shared<K: Object, V> {
    values_of: ValuesOf<K, V>,
    contents: Arc<Contents<K>>,
    table: RwLock<Table<K, V>>,
    readers: Readers<V>,
    unindexed: Arc<Unindexed>,
}

impl<K: Object, V: Hash + Eq + Clone + Debug + Send + Sync + 'static> Index<K, V> {
    pub(super) fn new(feed: &Feed<K>, values_of: ValuesOf<K, V>) -> Self {
        let status = &feed.status;
        let shared = Arc::new(Shared {
            values_of,
            contents: feed.contents.clone(),
            table: RwLock::new(Table { objects: HashMap::new(), values: HashMap::new() }),
            readers: Readers::new(status.clone(), &format!("each {} indexed by", status.kind)),
            unindexed: status.add_index(),
        });
        feed.add_follower(Arc::<Shared<K, V>>::downgrade(&shared), || {
            for object in shared.contents.store.state() {
                let key = ObjectKey::of(&*object);
                let values = shared.values_of(&key, &object).unwrap_or_default();
                shared.table.write().insert(key, &object, values);
            }
        });
        Self { shared, handle: status.handles.clone() }
    }

    /// The objects that have `value`, by namespace and name.
    ///
    /// In a reconcile it also depends on that value: the object runs again when one of these
    /// changes or goes, or another gains the value. See [`dependencies`](crate::dependencies).
    ///
    /// # Panics
    ///
    /// In a reconcile of a controller that was not given the source, and anywhere if no controller
    /// was.
    #[track_caller]
    pub fn get<Q>(&self, value: &Q) -> Vec<Arc<K>>
    where
        V: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = V> + ?Sized,
    {
        self.shared.readers.add(|| [value.to_owned()]);
        let table = self.shared.table.read();
        table.objects.get(value).map(|it| it.values().cloned().collect()).unwrap_or_default()
    }
}

impl<K: Object, V> Clone for Index<K, V> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), handle: self.handle.clone() }
    }
}

impl<K: Object, V> Debug for Index<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Index").field("kind", &self.shared.readers.kind).finish_non_exhaustive()
    }
}

impl<K: Object, V> Shared<K, V> {
    /// `None` if the user's closure panics.
    fn values_of(&self, key: &ObjectKey, object: &K) -> Option<Vec<V>> {
        let cause = match catch("the closure of an index", || (self.values_of)(object)) {
            Ok(values) => {
                self.unindexed.lock().remove(key);
                return Some(values);
            }
            Err(cause) => cause,
        };
        if self.unindexed.lock().insert(key.clone(), cause.clone()).is_none() {
            let (kind, message) =
                (&*self.readers.kind, "an object keeps its old values in an index");
            tracing::warn!(kind, object = %key, cause, "{message} until it changes");
        }
        None
    }

    fn stored(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.contents.entry(key.namespace(), key.name()).readable
    }
}

impl<K: Object, V: Hash + Eq + Clone + Debug + Send + Sync + 'static> Listener<K> for Shared<K, V> {
    fn stage(&self, batch: &Batch<K>) -> Box<dyn Staged + '_> {
        let fills_store = batch.fills_store;
        let edit = |(event, now): (&ObjectEvent, Option<&Arc<K>>)| {
            let values = match now {
                Some(now) => self.values_of(&event.object, now),
                None => {
                    self.unindexed.lock().remove(&event.object);
                    Some(Vec::new())
                }
            };
            Edit {
                event: event.clone(),
                values,
                object: now.filter(|_| !fills_store).cloned(),
                old: Box::default(),
            }
        };
        let edits = batch.store_events().map(edit).collect();
        Box::new(Edits { index: self, fills_store, edits })
    }
}

struct Edits<'a, K: Object, V> {
    index: &'a Shared<K, V>,
    fills_store: bool,
    edits: Vec<Edit<K, V>>,
}

struct Edit<K, V> {
    event: ObjectEvent,
    /// `None` if it keeps those that it has.
    values: Option<Vec<V>>,
    /// `None` if it is gone, or if the store gets it first.
    object: Option<Arc<K>>,
    /// The values that it had, once it is committed.
    old: Box<[V]>,
}

impl<K: Object, V: Hash + Eq + Clone + Debug + Send + Sync + 'static> Staged for Edits<'_, K, V> {
    /// A closure of the store's `find` may read the index, so the store is not written under the
    /// index's lock. The index goes first, and afterwards swaps its copies for the store's.
    ///
    /// An empty store calls no closure. A list that fills one goes there first, so that it is in
    /// memory only once.
    fn commit(&mut self, write_store: &mut dyn FnMut()) {
        let mut table = self.index.table.write();
        if self.fills_store {
            write_store();
        }
        for Edit { event, values, object, old } in &mut self.edits {
            *old = table.remove(&event.object);
            let values = values.get_or_insert_with(|| old.to_vec());
            if !values.is_empty()
                && let Some(object) = object.take().or_else(|| self.index.stored(&event.object))
            {
                table.insert(event.object.clone(), &object, values.clone());
            }
        }
        if !self.fills_store {
            RwLockWriteGuard::unlocked(&mut table, write_store);
            for Edit { event, .. } in &self.edits {
                self.index.stored(&event.object).inspect(|it| table.replace(&event.object, it));
            }
        }
    }

    fn enqueue(&self) {
        // A relist may change every object of a value, and each may be its reader too.
        let mut seen = HashSet::new();
        for Edit { event, values, old, .. } in &self.edits {
            let touched = old
                .iter()
                .chain(values.iter().flatten())
                .filter(|it| seen.insert((*it, event.is_delete, event.looks_like_echo)));
            touched.for_each(|value| self.index.readers.notify(value, event));
        }
    }
}

struct Table<K, V> {
    /// None of these is empty.
    objects: HashMap<V, BTreeMap<ObjectKey, Arc<K>>>,
    /// Kept, because the closure may give another answer if it is asked again.
    values: HashMap<ObjectKey, Box<[V]>>,
}

impl<K, V: Hash + Eq + Clone> Table<K, V> {
    fn insert(&mut self, key: ObjectKey, object: &Arc<K>, values: Vec<V>) {
        for value in &values {
            self.objects.entry(value.clone()).or_default().insert(key.clone(), object.clone());
        }
        if !values.is_empty() {
            self.values.insert(key, values.into());
        }
    }

    fn replace(&mut self, key: &ObjectKey, object: &Arc<K>) {
        for value in self.values.get(key).into_iter().flatten() {
            self.objects.entry(value.clone()).or_default().insert(key.clone(), object.clone());
        }
    }

    /// Returns the values that it had.
    fn remove(&mut self, key: &ObjectKey) -> Box<[V]> {
        let values = self.values.remove(key).unwrap_or_default();
        for value in &values {
            if self
                .objects
                .get_mut(value)
                .is_some_and(|it| it.remove(key).is_some() && it.is_empty())
            {
                self.objects.remove(value);
            }
        }
        self.objects.shrink_if_sparse();
        self.values.shrink_if_sparse();
        values
    }
}
