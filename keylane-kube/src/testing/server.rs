//! The public handle of the API server in memory.

use std::fmt;
use std::sync::Arc;

use kube::{Client, Resource};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;

use super::kinds::KindId;
use super::link::Link;
use super::state::{Answered, Server, State};
use super::view;

/// One server in memory. Clones are cheap, and share it.
#[derive(Clone)]
pub struct ApiServer(pub(super) Arc<Server>);

/// One write that the server committed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Revision<K> {
    /// Its place in the order of all writes, of every kind. This is the `resourceVersion`.
    pub number: u64,
    /// The object as written, or as it last was if `deleted`.
    pub object: K,
    /// Whether this write removed the object.
    pub deleted: bool,
    /// The name of the link that it came over. That is empty for [`ApiServer::client`], and
    /// `server` for the server's own work, such as garbage collection.
    pub link: Arc<str>,
}

impl ApiServer {
    /// An empty server on the current runtime. Its clients may be on other runtimes.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[expect(clippy::new_without_default, reason = "it depends on where it is called")]
    pub fn new() -> Self {
        let (state, answered) = (Mutex::new(State::new()), Mutex::default());
        Self(Arc::new(Server { runtime: Handle::current(), state, answered }))
    }

    /// A client with no latency and no faults.
    pub fn client(&self) -> Client {
        self.link("").client()
    }

    /// A new connection, which [`requests`](Self::requests) shows under `name`.
    pub fn link(&self, name: &str) -> Link {
        Link::new(self.0.clone(), name)
    }

    /// Whether the server deletes objects whose owners are gone, and finishes deletes in the
    /// foreground and those that orphan, as a cluster's garbage collector does.
    ///
    /// It is off at first, as on a kube-apiserver with no controller manager. Once on, it acts
    /// right after each request, and at once on what has piled up.
    pub fn set_garbage_collection(&self, is_on: bool) {
        self.0.state.lock().set_garbage_collection(is_on);
    }

    /// Answers 410 from now on to a watch or a page that resumes from before the newest write.
    pub fn compact(&self) {
        self.0.state.lock().storage.compact();
    }

    /// The [number](Revision::number) of the newest write.
    pub fn revision(&self) -> u64 {
        self.0.state.lock().storage.revision
    }

    /// Every request so far, in the order of the answers.
    pub fn requests(&self) -> Vec<Answered> {
        self.0.answered.lock().clone()
    }

    /// Every write so far to an object of kind `K`, in the order of commit.
    ///
    /// # Panics
    ///
    /// If one of them does not deserialize as `K`.
    pub fn history<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Vec<Revision<K>> {
        let storage = &mut self.0.state.lock().storage;
        let log = storage.of(&KindId::new(&K::group(&()), &K::plural(&()))).log.iter();
        log.map(|write| Revision {
            number: write.after.revision,
            object: serde_json::from_str(&view::typed(
                &K::api_version(&()),
                &K::kind(&()),
                &write.after.json,
            ))
            .expect("an object of that kind"),
            deleted: write.deleted,
            link: write.link.clone(),
        })
        .collect()
    }
}

impl fmt::Debug for ApiServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiServer").field("revision", &self.revision()).finish_non_exhaustive()
    }
}
