//! Reads again, from the server's history, the deletes that a list has hidden from our own watch.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::ObjectKey;
use crate::controller::object::Object;
use crate::controller::source::Feed;
use crate::controller::watch::{Collection, Parsed, Watch, history};
use crate::shrink::Shrink;

/// The watch that was replaced was at least 10 s behind, and this one may be too.
const DEADLINE: Duration = Duration::from_secs(30);

/// Gives `visit` each event after `revision`, and whether it is a delete, as far as the server has
/// them. The event of an object that does not parse is left out.
pub async fn replay<K: Object>(
    collection: &Collection,
    revision: u64,
    deadline: Duration,
    mut visit: impl FnMut(K, bool) -> ControlFlow<()>,
) {
    let visit = |object: Parsed<K>, is_delete| {
        object.map_or(ControlFlow::Continue(()), |object| visit(object, is_delete))
    };
    if let Err(error) = history(collection, revision, deadline, visit).await {
        tracing::info!(%error, "cannot learn of the deletes that this replica has missed");
    }
}

/// One request for all that one list has hidden. It is sent when the first last run needs it.
pub type Replay<K> = Shared<BoxFuture<'static, Arc<HashMap<ObjectKey, Arc<K>>>>>;

/// The final states of the objects whose delete was hidden by a list that we asked for. The store
/// had them as they were some time before, perhaps without what their last reconcile wrote.
pub struct FinalStates<K>(Mutex<HashMap<ObjectKey, Hidden<K>>>);

struct Hidden<K> {
    /// Whoever may still make the last run keeps this alive.
    last_seen: Weak<K>,
    replay: Replay<K>,
}

impl<K: Object> FinalStates<K> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Records the objects that a list lacks, while the watches' progress is still from before it.
    pub fn record_hidden(&self, feed: &Feed<K>, gone: &[Arc<K>]) {
        self.forget_unused();
        for Watch { collection, state } in &feed.watches {
            let gone = gone.iter().filter(|it| collection.spans(it.meta().namespace.as_deref()));
            let reached = state.progress.reached();
            if reached == 0 || gone.clone().next().is_none() {
                continue;
            }
            let keys = gone.clone().map(|it| ObjectKey::of(&**it)).collect();
            let replay = find(collection.clone(), reached, keys).boxed().shared();
            self.0.lock().extend(gone.map(|it| {
                let hidden = Hidden { last_seen: Arc::downgrade(it), replay: replay.clone() };
                (ObjectKey::of(&**it), hidden)
            }));
        }
    }

    /// The replay that has yet to tell of `key`.
    pub fn awaited(&self, key: &ObjectKey) -> Option<Replay<K>> {
        let hidden = self.0.lock();
        let Hidden { last_seen, replay } = hidden.get(key)?;
        (last_seen.strong_count() > 0 && replay.peek().is_none()).then(|| replay.clone())
    }

    pub fn get(&self, key: &ObjectKey, last_seen: &Arc<K>) -> Option<Arc<K>> {
        let hidden = self.0.lock();
        // An object that only left the selectors may have come back, and have been deleted since.
        let hidden =
            hidden.get(key).filter(|it| it.last_seen.as_ptr() == Arc::as_ptr(last_seen))?;
        hidden.replay.peek()?.get(key).cloned()
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.remove(|hidden| hidden.remove(key));
    }

    pub fn forget_unused(&self) {
        self.remove(|hidden| {
            Vec::from_iter(hidden.extract_if(|_, it| it.last_seen.strong_count() == 0))
        });
    }

    /// Drops what `take` returns outside the mutex, since the objects are the user's.
    fn remove<T>(&self, take: impl FnOnce(&mut HashMap<ObjectKey, Hidden<K>>) -> T) {
        let mut hidden = self.0.lock();
        let taken = take(&mut hidden);
        hidden.shrink_if_sparse();
        drop((hidden, taken));
    }
}

async fn find<K: Object>(
    collection: Collection,
    revision: u64,
    keys: HashSet<ObjectKey>,
) -> Arc<HashMap<ObjectKey, Arc<K>>> {
    let mut found = HashMap::new();
    replay(&collection, revision, DEADLINE, |object: K, is_delete| {
        let key = ObjectKey::of(&object);
        if is_delete && keys.contains(&key) {
            found.insert(key, Arc::new(object));
        }
        if found.len() == keys.len() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
    .await;
    Arc::new(found)
}
