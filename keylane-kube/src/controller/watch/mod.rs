//! One watch of one collection, kept going and observed.
//!
//! | Modules | Job |
//! |---|---|
//! | `reflector`, `history` | List and watch, now or in the past |
//! | `retry` | Spaces the tries, and judges a failure |
//! | `collection`, `reply`, `reader`, `parse` | Make a request, take its reply, and read its objects one by one |
//! | `state`, `progress`, `edits` | What others want to know: how it is doing, how far it has got, and what an event changed |

mod collection;
mod edits;
mod history;
mod parse;
mod progress;
mod reader;
mod reflector;
mod reply;
mod retry;
mod state;

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use kube::Resource;
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

pub(super) use self::collection::{Collection, Listing, ObjectVersion};
pub(super) use self::edits::{Edit, Fingerprint, hash_of};
pub(super) use self::history::history;
pub(super) use self::parse::{Parsed, Unreadable};
pub(super) use self::progress::{Awaited, Progress};
use self::reflector::Reflector;
use self::retry::describe;
pub(super) use self::state::{Refusal, WatchState};
pub(super) use crate::moment::Moment;
use crate::replicas::is_dns_label;

/// An object that does not parse is among the errors: see [`Unreadable::from_error`].
pub(super) type Events<K> = BoxStream<'static, watcher::Result<Event<K>>>;

/// A collection, and how its watch is doing.
#[derive(Clone)]
pub(super) struct Watch {
    pub collection: Collection,
    pub state: Arc<WatchState>,
}

impl Watch {
    /// `changed` is told whenever the watch begins or ceases to work.
    pub fn new(collection: Collection, changed: Arc<Notify>) -> Self {
        let Collection { path, namespace, route, .. } = &collection;
        // The server answers with an empty list, so nothing else would tell.
        if let Some(namespace) = namespace.as_ref().filter(|it| !is_dns_label(it)) {
            tracing::warn!(
                path,
                "this watch will find nothing, because no namespace can be called {namespace:?}: \
                 for several, use Source::in_namespaces"
            );
        }
        let state = WatchState::new(path, namespace.clone(), route.clone(), changed);
        Self { state: Arc::new(state), collection }
    }

    /// A list, and then the changes. `feeds_store` says that each event is in the store before the
    /// next is asked for.
    pub fn events<K>(&self, config: watcher::Config, feeds_store: bool) -> Events<K>
    where
        K: Resource + DeserializeOwned + Send + 'static,
    {
        let Self { collection, state } = self.clone();
        // A client needs a runtime, which a builder may lack.
        let start = async move {
            let reflector = Box::new(Reflector::new(collection, state, config, feeds_store));
            stream::unfold(reflector, |mut it| async { Some((it.next().await, it)) })
        };
        start.flatten_stream().boxed()
    }
}

/// Logs and counts the errors of a controller's watches.
pub(super) struct WatchErrors {
    kind: String,
    /// `own` or `related`.
    watch: &'static str,
}

impl WatchErrors {
    pub fn new(kind: impl Into<String>, watch: &'static str) -> Self {
        let errors = Self { kind: kind.into(), watch };
        // A series that starts at zero shows its first error as an increase.
        errors.count(0);
        errors
    }

    /// A refusal lasts, and is logged only when it is new.
    pub fn report(&self, error: &watcher::Error, state: Option<&WatchState>) {
        let (Self { kind, watch }, path) = (self, state.map(|state| &state.path));
        if !state.is_some_and(WatchState::is_refused_again) {
            tracing::warn!(%kind, watch, path, error = describe(error), "the watch failed, and will resume");
        }
        self.count(1);
    }

    #[cfg(feature = "metrics")]
    fn count(&self, errors: u64) {
        let labels = [("kind", self.kind.clone()), ("watch", self.watch.to_owned())];
        metrics::counter!("keylane_watch_errors_total", &labels).increment(errors);
    }

    #[cfg(not(feature = "metrics"))]
    fn count(&self, _: u64) {}
}
