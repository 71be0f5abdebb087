//! The reply to each object's latest write of itself, for as long as the store has yet to show it.
//!
//! If a list then shows that the object is gone, the store never will. Its last run would not learn
//! of what the last reconcile made and recorded.

use std::collections::HashMap;
use std::sync::Arc;

use kube::api::TypeMeta;
use parking_lot::Mutex;

use crate::ObjectKey;
use crate::controller::object::Object;
use crate::controller::watch::ObjectVersion;
use crate::shrink::Shrink;

pub struct Replies {
    /// That of the controller's objects.
    types: TypeMeta,
    by_key: Mutex<HashMap<ObjectKey, Reply>>,
}

struct Reply {
    version: Option<String>,
    json: Arc<[u8]>,
}

impl Reply {
    fn is_shown_by(&self, stored: &ObjectVersion) -> bool {
        let revision = self.version.as_deref().and_then(|it| it.parse::<u64>().ok());
        stored.version == self.version || revision.is_some() && stored.revision() >= revision
    }
}

impl Replies {
    pub fn new(types: TypeMeta) -> Self {
        Self { types, by_key: Mutex::default() }
    }

    /// Ignores what is not a whole object in the watch's API version.
    pub fn keep(&self, written: ObjectVersion, json: &[u8]) {
        if serde_json::from_slice::<TypeMeta>(json).is_ok_and(|it| it == self.types) {
            let reply = Reply { version: written.version, json: json.into() };
            self.by_key.lock().insert(written.key, reply);
        }
    }

    pub fn drop_if_shown(&self, stored: &ObjectVersion) {
        self.drop_if(&stored.key, |reply| reply.is_shown_by(stored));
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.drop_if(key, |_| true);
    }

    fn drop_if(&self, key: &ObjectKey, is_done: impl FnOnce(&Reply) -> bool) {
        let mut replies = self.by_key.lock();
        if replies.get(key).is_some_and(is_done) {
            replies.remove(key);
            replies.shrink_if_sparse();
        }
    }

    /// The object as it was written, if `seen` is from before that.
    pub fn newer_than<K: Object>(&self, seen: &K) -> Option<K> {
        let seen = ObjectVersion::of(seen);
        let json =
            self.by_key.lock().get(&seen.key).filter(|it| !it.is_shown_by(&seen))?.json.clone();
        serde_json::from_slice(&json).ok()
    }
}
