//! Calls the user's closures on objects, so that a panic stops only the object that caused it.
//!
//! A closure is called on one version of an object many times and from many places. So each is
//! wrapped once, as it is given, and is not called again on a version on which it has panicked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kube::api::ObjectMeta;
use parking_lot::Mutex;

use super::object::Object;
use super::source::{Change, Contents, Filter, Reader};
use super::watch::hash_of;
use crate::ObjectKey;
use crate::panics::catch;

/// The closures that one controller has for the objects of one source.
pub(super) struct Closures<K: Object> {
    contents: Arc<Contents<K>>,
    count: AtomicUsize,
    panics: Mutex<BTreeMap<ObjectKey, Panics>>,
}

/// An unbroken series of versions of one object on which some closure has panicked.
struct Panics {
    latest_cause: String,
    /// The number of a closure, and the hash of a version. Only the last two versions are kept.
    calls: Vec<(usize, u64)>,
}

impl Panics {
    fn include(&self, version: u64) -> bool {
        self.calls.iter().any(|(_, other)| *other == version)
    }
}

/// What [`Health`](crate::Health) asks of them, whatever their kind.
pub(super) trait AnyClosures: Send + Sync {
    /// The objects on whose present version one has panicked, with the cause.
    fn set_aside(&self) -> Vec<(ObjectKey, String)>;
}

impl<K: Object> Closures<K> {
    pub fn new(contents: Arc<Contents<K>>) -> Arc<Self> {
        Arc::new(Self { contents, count: AtomicUsize::new(0), panics: Mutex::default() })
    }

    /// `closure`, which gives `None` in place of a panic. Messages call it `what`.
    pub fn guard<T, F: Fn(&K) -> T>(
        self: &Arc<Self>,
        what: &'static str,
        closure: F,
    ) -> impl Fn(&K) -> Option<T> + use<K, T, F> {
        let (closures, number) = (self.clone(), self.count.fetch_add(1, Ordering::Relaxed));
        move |object| {
            let meta = object.meta();
            if closures.with_panics(meta, |it| it.calls.contains(&(number, version_of(meta)))) {
                return None;
            }
            let record = |cause| closures.record(number, meta, cause);
            catch(what, || Reader::outside(|| closure(object))).map_err(record).ok()
        }
    }

    /// Guards a predicate. If it panics, the change triggers.
    pub fn guard_filter(self: &Arc<Self>, Filter(property): Filter<K>) -> Filter<K> {
        Filter(property.map(|property| {
            let guarded = self.guard("a predicate", move |object| property(object));
            Arc::new(move |object: &K| guarded(object).flatten()) as _
        }))
    }

    /// Calls `code`, which may call a user's closure on `key` alone.
    pub fn guard_key(&self, what: &str, key: &ObjectKey, code: impl FnOnce()) {
        if let Err(cause) = catch(what, || Reader::outside(code))
            && let Some(meta) = self.contents.entry(key.namespace(), key.name()).meta()
        {
            self.record(usize::MAX, meta, cause);
        }
    }

    fn with_panics(&self, meta: &ObjectMeta, look: impl FnOnce(&Panics) -> bool) -> bool {
        let panics = self.panics.lock();
        !panics.is_empty() && panics.get(&ObjectKey::of_metadata(meta)).is_some_and(look)
    }

    fn record(&self, number: usize, meta: &ObjectMeta, cause: String) {
        let (object, call) = (ObjectKey::of_metadata(meta), (number, version_of(meta)));
        let mut panics = self.panics.lock();
        let earlier = panics.remove(&object);
        let is_new = earlier.is_none();
        let mut calls = earlier.map(|it| it.calls).unwrap_or_default();
        calls.retain(|other| *other != call);
        calls.push(call);
        panics.insert(object.clone(), Panics { latest_cause: cause.clone(), calls });
        drop(panics);
        if is_new {
            let kind = &*K::kind(&self.contents.dyntype);
            tracing::warn!(kind, %object, cause, "an object is set aside until it changes");
        }
    }

    /// Forgets the versions from before `change`. Returns whether one panicked on the last of them.
    pub fn move_on(&self, Change { before, now, .. }: &Change<K>) -> bool {
        let mut panics = self.panics.lock();
        if panics.is_empty() {
            return false;
        }
        let key = ObjectKey::of(&**now);
        let Some(of_object) = panics.get_mut(&key) else { return false };
        let (before, now) =
            (before.as_ref().map(|it| version_of(it.meta())), version_of(now.meta()));
        of_object.calls.retain(|(_, version)| Some(*version) == before || *version == now);
        let was_set_aside = before.is_some_and(|before| of_object.include(before));
        if of_object.calls.is_empty() {
            panics.remove(&key);
        }
        was_set_aside
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.panics.lock().remove(key);
    }

    /// Why the present version of an object is set aside, if it is.
    pub fn cause(&self, key: &ObjectKey) -> Option<String> {
        let panics = self.panics.lock();
        self.present_cause(key, panics.get(key)?)
    }

    fn present_cause(&self, key: &ObjectKey, panics: &Panics) -> Option<String> {
        let entry = self.contents.entry(key.namespace(), key.name());
        panics.include(version_of(entry.meta()?)).then(|| panics.latest_cause.clone())
    }
}

impl<K: Object> AnyClosures for Closures<K> {
    fn set_aside(&self) -> Vec<(ObjectKey, String)> {
        let with_cause =
            |(key, panics): (&ObjectKey, _)| Some((key.clone(), self.present_cause(key, panics)?));
        self.panics.lock().iter().filter_map(with_cause).collect()
    }
}

/// The objects of a stream may have no `resourceVersion`.
fn version_of(meta: &ObjectMeta) -> u64 {
    hash_of((&meta.uid, &meta.resource_version, meta.generation))
}
