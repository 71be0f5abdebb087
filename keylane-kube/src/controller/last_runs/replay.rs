//! Recovers the delete events that this replica has missed, by watching again from an old revision.
//!
//! When a watch that lags is replaced by a new list, an object that was deleted meanwhile is simply
//! absent from that list. The list has *hidden* the delete event, and with it the object's final
//! state. The last run should get that state, so [`FinalStates`] fetches it from the server's history.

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

/// How long a replay may take. The watch that was replaced was at least 10 s behind, and the
/// replay's watch may be as slow.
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

/// The final states of all the objects whose deletes one list has hidden. They share one request,
/// which is sent when the first of their last runs needs it.
pub type Replay<K> = Shared<BoxFuture<'static, Arc<HashMap<ObjectKey, Arc<K>>>>>;

/// The final states of the objects whose delete was hidden by a list that we asked for. The store
/// had them as they were some time before, perhaps without what their last reconcile wrote.
pub struct FinalStates<K>(Mutex<HashMap<ObjectKey, Hidden<K>>>);

struct Hidden<K> {
    /// The object as the store last had it. Once nobody holds that, no last run can follow, and the
    /// entry can go.
    last_seen: Weak<K>,
    replay: Replay<K>,
}

impl<K: Object> FinalStates<K> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Records the objects that are `gone` from a new list. Call it before the list advances the
    /// watches' progress, since the replay starts from there.
    pub fn record_hidden(&self, feed: &Feed<K>, gone: &[Arc<K>]) {
        self.forget_unused();
        for Watch { collection, state } in &feed.watches {
            let gone = gone.iter().filter(|it| collection.spans(it.meta().namespace.as_deref()));
            let reached = state.progress.reached();
            if reached == 0 || gone.clone().next().is_none() {
                continue;
            }
            let keys = gone.clone().map(|it| ObjectKey::of(&**it)).collect();
            let replay = find_final_states(collection.clone(), reached, keys).boxed().shared();
            self.0.lock().extend(gone.map(|it| {
                let hidden = Hidden { last_seen: Arc::downgrade(it), replay: replay.clone() };
                (ObjectKey::of(&**it), hidden)
            }));
        }
    }

    /// The replay that the last run of `key` has to wait for, unless it has finished.
    pub fn awaited(&self, key: &ObjectKey) -> Option<Replay<K>> {
        let hidden = self.0.lock();
        let Hidden { last_seen, replay } = hidden.get(key)?;
        (last_seen.strong_count() > 0 && replay.peek().is_none()).then(|| replay.clone())
    }

    /// The final state of `key`, if its replay has finished and has found the delete.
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

/// Replays the events after `revision` until it has seen a delete for each of `keys`, and returns
/// the final states that it has found.
async fn find_final_states<K: Object>(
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
