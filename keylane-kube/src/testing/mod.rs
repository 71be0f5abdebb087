//! A Kubernetes API server in memory, for tests.
//!
#![doc = include_str!("../../docs/testing.md")]

mod link;
mod patch;
mod request;
mod selector;
mod storage;
mod verbs;
mod watch;

use std::fmt;
use std::sync::Arc;

use kube::{Client, Resource};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::time::Instant;

pub use self::link::{Fault, Link};
pub use self::request::{Request, Verb};
use self::storage::Storage;

/// One server in memory. Clones are cheap, and share it.
#[derive(Clone)]
pub struct ApiServer(Arc<Shared>);

struct Shared {
    /// Requests run here, so that they take effect even if their client gives up or dies.
    runtime: Handle,
    storage: Mutex<Storage>,
    answered: Mutex<Vec<Answered>>,
}

/// One request that the server answered. A watch counts once, when it starts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answered {
    /// What was asked.
    pub request: Arc<Request>,
    /// The name of the link that it came over.
    pub link: Arc<str>,
    /// The HTTP status code.
    pub code: u16,
    /// When it took effect.
    pub at: Instant,
}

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
}

impl ApiServer {
    /// An empty server on the current runtime. Its clients may be on other runtimes.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[expect(clippy::new_without_default, reason = "it depends on where it is called")]
    pub fn new() -> Self {
        let (storage, answered) = (Mutex::new(Storage::new()), Mutex::default());
        Self(Arc::new(Shared { runtime: Handle::current(), storage, answered }))
    }

    /// A client with no latency and no faults.
    pub fn client(&self) -> Client {
        self.link("").client()
    }

    /// A new connection, which [`requests`](Self::requests) shows under `name`.
    pub fn link(&self, name: &str) -> Link {
        Link::new(self.clone(), name)
    }

    /// Answers 410 from now on to a watch or a page that resumes from before the newest write.
    pub fn compact(&self) {
        self.0.storage.lock().compact();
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
        let mut storage = self.0.storage.lock();
        let log = storage.collection(&K::group(&()), &K::plural(&())).log.iter();
        log.map(|write| Revision {
            number: write.after.revision,
            object: serde_json::from_str(&write.after.json).expect("an object of that kind"),
            deleted: write.deleted,
        })
        .collect()
    }
}

impl fmt::Debug for ApiServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let revision = self.0.storage.lock().revision;
        f.debug_struct("ApiServer").field("revision", &revision).finish_non_exhaustive()
    }
}
