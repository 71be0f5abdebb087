//! What `owns` and `watches` keep of a related object: its identity, and whom it names.
//!
//! A change triggers for the state before it too. Nothing can read these stores, so an object is
//! mapped as it arrives and then dropped, and the answer stands for that state.
//!
//! A mapper that reads the controller's store may have another answer for the same state later. So
//! where that store can be read, nothing is mapped before it has filled, and the object is kept to
//! be asked about again.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

use futures::StreamExt;
use kube::Resource;
use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::change::is_same_version;
use super::contents::Contents;
use super::feed::Feed;
use super::status::FeedStatus;
use crate::controller::object::slim_metadata;
use crate::controller::watch::{Collection, Unreadable};
use crate::panics::catch;
use crate::path::ResourcePath;

/// A namespace and a name.
pub type Name = (Option<String>, String);

#[derive(Clone, Debug, Deserialize)]
pub struct Mapped {
    metadata: ObjectMeta,
    #[serde(skip)]
    pub names: Arc<[Arc<Name>]>,
    /// Whom the state before it named when this one came, as far as that was kept.
    #[serde(skip)]
    pub names_before: Arc<[Arc<Name>]>,
    /// The mutex spares it from being `Sync`.
    #[serde(skip)]
    object: Option<Arc<Mutex<dyn Any + Send>>>,
}

/// Watches `collection`, and has each object mapped. `mapper` may read the store of `own`.
pub fn feed<T>(
    collection: Collection,
    config: watcher::Config,
    own: Arc<FeedStatus>,
    mapper: impl FnMut(T) -> Vec<Name> + Send + 'static,
) -> Feed<Mapped>
where
    T: Resource + Clone + DeserializeOwned + Send + 'static,
{
    let kind = KindPath::new(&collection.path);
    let mut feed = Feed::watching(vec![collection], config, kind);
    let (contents, mapper) = (feed.contents.clone(), Box::new(mapper));
    let mapping = Mapping { contents, mapper, names: Interner::new(), lists: Interner::new() };
    let shared = Arc::new((own, Mutex::new(mapping)));
    feed.open = Arc::new(move |watch, config, feeds_store| {
        let shared = shared.clone();
        let map = move |event| {
            let shared = shared.clone();
            async move {
                let (own, mapping) = &*shared;
                if matches!(event, Ok(Event::InitApply(_) | Event::Apply(_) | Event::Delete(_))) {
                    own.until(|own| own.has_listed() || !own.is_readable()).await;
                }
                mapping.lock().map_event(event?, own.is_readable())
            }
        };
        watch.events::<T>(config, feeds_store).then(map).boxed()
    });
    feed
}

struct Mapping<T> {
    contents: Arc<Contents<Mapped>>,
    mapper: Box<dyn FnMut(T) -> Vec<Name> + Send>,
    /// A mapper may name every object for each related one, so equal answers are kept once.
    names: Interner<Name>,
    lists: Interner<[Arc<Name>]>,
}

impl<T: Resource + Clone + Send + 'static> Mapping<T> {
    fn map_event(&mut self, event: Event<T>, keeps_object: bool) -> watcher::Result<Event<Mapped>> {
        let (object, event, is_deleted): (_, fn(_) -> _, _) = match event {
            Event::Init => return Ok(Event::Init),
            Event::InitDone => return Ok(Event::InitDone),
            Event::InitApply(object) => (object, Event::InitApply, false),
            Event::Apply(object) => (object, Event::Apply, false),
            Event::Delete(object) => (object, Event::Delete, true),
        };
        self.map(object, keeps_object).map(event).map_err(|it| it.into_error(is_deleted))
    }

    fn map(&mut self, object: T, keeps_object: bool) -> Result<Mapped, Box<Unreadable>> {
        let meta = object.meta();
        let metadata = slim_metadata(meta);
        let before = self.contents.entry_like(meta).readable;
        let before = before.filter(|it| !is_same_version(&it.metadata, meta));
        let before = before.and_then(|before| match &before.object {
            Some(kept) => kept.lock().downcast_ref::<T>().cloned(),
            // The mapper may read another store, where a newer selector may have matched the old
            // labels.
            None => (before.metadata.labels != meta.labels).then(|| {
                let mut relabelled = object.clone();
                relabelled.meta_mut().labels.clone_from(&before.metadata.labels);
                relabelled
            }),
        });
        let kept = keeps_object.then(|| Arc::new(Mutex::new(object.clone())) as _);
        let names_before = before.and_then(|it| self.names_of(it).ok()).unwrap_or_default();
        match self.names_of(object) {
            Ok(names) => Ok(Mapped { metadata, names, names_before, object: kept }),
            Err(cause) => Err(Unreadable::new(metadata, cause)),
        }
    }

    fn names_of(&mut self, object: T) -> Result<Arc<[Arc<Name>]>, String> {
        let names = catch("a mapper", || (self.mapper)(object))?;
        let names = names.into_iter().map(|it| self.names.intern(it.into())).collect();
        Ok(self.lists.intern(names))
    }
}

/// Gives out one copy of equal values.
struct Interner<T: ?Sized> {
    values: HashSet<Arc<T>>,
    /// Those that are no longer used are dropped when it has this many.
    sweep_at: usize,
}

impl<T: Eq + Hash + ?Sized> Interner<T> {
    fn new() -> Self {
        Self { values: HashSet::new(), sweep_at: 0 }
    }

    fn intern(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some(known) = self.values.get(&value) {
            return known.clone();
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|it| Arc::strong_count(it) > 1);
            self.sweep_at = 2 * self.values.len();
            self.values.shrink_to(self.sweep_at);
        }
        self.values.insert(value.clone());
        value
    }
}

/// The group and the plural, which is all that an `Api` tells of its kind. The store has a clone of
/// this with each key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KindPath(Arc<(String, String)>);

impl KindPath {
    fn new(path: &str) -> Self {
        let (group, plural) =
            ResourcePath::parse(path).map_or(("", path), |it| (it.group, it.plural));
        Self(Arc::new((group.to_owned(), plural.to_owned())))
    }
}

impl Resource for Mapped {
    type DynamicType = KindPath;
    type Scope = DynamicResourceScope;

    /// Only for messages.
    fn kind(path: &KindPath) -> Cow<'_, str> {
        Self::plural(path)
    }

    fn group(path: &KindPath) -> Cow<'_, str> {
        Cow::Borrowed(&path.0.0)
    }

    fn version(_: &KindPath) -> Cow<'_, str> {
        "".into()
    }

    fn plural(path: &KindPath) -> Cow<'_, str> {
        Cow::Borrowed(&path.0.1)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
