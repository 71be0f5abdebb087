//! One watch and its part of a store, for those who do not know its kind.

use std::collections::HashSet;
use std::sync::Arc;

use super::status::FeedStatus;
use crate::ObjectKey;
use crate::controller::watch::{Collection, ObjectVersion, Progress, WatchState};

pub struct View {
    pub group: String,
    pub plural: String,
    pub watch: Arc<WatchState>,
    /// `None` for a user's stream, which has no server to ask.
    pub server: Option<Collection>,
    pub source: Arc<FeedStatus>,
    pub(super) store: Arc<dyn AnyStore>,
}

pub(super) trait AnyStore: Send + Sync {
    fn version_of(&self, namespace: Option<&str>, name: &str) -> Option<ObjectVersion>;
    fn versions(&self, namespace: Option<&str>) -> Vec<ObjectVersion>;
    /// Calls `change` while no event is on its way into the store.
    fn between_events(&self, change: &dyn Fn());
}

impl View {
    pub fn progress(&self) -> &Progress {
        &self.watch.progress
    }

    /// What the store has under this name.
    pub fn version_of(&self, namespace: Option<&str>, name: &str) -> Option<ObjectVersion> {
        self.store.version_of(namespace, name)
    }

    /// Takes `listed` for all that existed at `revision`. The store must have each of those
    /// already.
    ///
    /// Any other object up to that revision has come and gone. Those that the watch has yet to
    /// bring are kept out of the store, and those that it has brought are returned.
    pub fn rule_out_others(&self, listed: &HashSet<ObjectKey>, revision: u64) -> Vec<ObjectKey> {
        // Between two events, so that none can pass the check for outdated versions before this and
        // reach the store after the scan below.
        self.store.between_events(&|| self.progress().set_outdated_up_to(revision));
        let namespace = self.server.as_ref().and_then(|server| server.namespace.as_deref());
        let is_gone =
            |it: &ObjectVersion| it.revision() <= Some(revision) && !listed.contains(&it.key);
        let versions = self.store.versions(namespace).into_iter();
        let mut gone: Vec<_> = versions.filter(is_gone).map(|it| it.key).collect();
        gone.sort_unstable();
        gone
    }
}
