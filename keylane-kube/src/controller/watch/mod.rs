//! One watch of one collection: kube's watcher, kept going and observed.

mod collection;
mod progress;
mod retry;
mod state;

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use kube::api::ObjectMeta;
use kube::client::Body;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tower::BoxError;

pub(super) use self::collection::{Collection, Listing, Stamp, name_selector};
pub(super) use self::progress::{Awaited, Moment, Progress};
use self::retry::retrying;
pub(super) use self::retry::{Events, no_reply};
use self::state::Success;
pub(super) use self::state::WatchState;
use crate::replicas::is_dns_label;

/// Where the events of a watch go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Consumer {
    /// Into a store, each before the next is asked for.
    Store,
    /// Into a store, through code of the user's that may hold some back.
    WrappedStore,
    Triggers,
}

/// A collection, and how its watch is doing.
#[derive(Clone)]
pub(super) struct Watch<K> {
    pub api: Api<K>,
    pub state: Arc<WatchState>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Watch<K> {
    pub fn new(api: Api<K>) -> Self {
        // The server answers with an empty list, so nothing else would tell.
        if let Some(namespace) = api.namespace().filter(|it| !it.is_empty() && !is_dns_label(it)) {
            tracing::warn!(
                path = api.resource_url(),
                "this watch will find nothing, because no namespace can be called {namespace:?}: \
                 for several, use Source::in_namespaces"
            );
        }
        Self { state: Arc::new(WatchState::new(api.resource_url())), api }
    }

    /// A list, and then the changes.
    pub fn objects(&self, config: watcher::Config, consumer: Consumer) -> Events<K> {
        let shows = list_shows(&config);
        let events = self.run(consumer, shows, move |api| watcher::watcher(api, config.clone()));
        let unwrap = |event| match event {
            Event::Apply(AnyKind(object)) => Event::Apply(object),
            Event::Delete(AnyKind(object)) => Event::Delete(object),
            Event::Init => Event::Init,
            Event::InitApply(AnyKind(object)) => Event::InitApply(object),
            Event::InitDone => Event::InitDone,
        };
        events.map_ok(unwrap).boxed()
    }

    /// The same for the objects' metadata.
    pub fn metadata(&self, config: watcher::Config) -> Events<impl Resource + use<K>> {
        #[allow(deprecated, reason = "its successor cannot be reached from an Api<K>")]
        self.run(Consumer::Triggers, list_shows(&config), move |api| {
            watcher::metadata_watcher(api, config.clone())
        })
    }

    fn run<T: Send + 'static, S>(
        &self,
        consumer: Consumer,
        list_shows: Success,
        watcher: impl Fn(Api<AnyKind<K>>) -> S + Send + 'static,
    ) -> Events<T>
    where
        S: Stream<Item = watcher::Result<Event<T>>> + Send + 'static,
    {
        let (client, state) = (self.api.clone().into_client(), self.state.clone());
        // A client needs a runtime, which a builder may lack.
        let start = async move {
            let api = Api::all(observed(client, state.clone(), consumer));
            retrying(state, list_shows, move || watcher(api.clone()))
        };
        stream::once(start).flatten().boxed()
    }
}

/// A streaming list is a watch too.
fn list_shows(config: &watcher::Config) -> Success {
    match config.initial_list_strategy {
        watcher::InitialListStrategy::ListWatch => Success::List,
        watcher::InitialListStrategy::StreamingList => Success::Watch,
    }
}

/// A client that sends every request to the collection of `state`, tells it of each watch that opens,
/// and fails one that does not open in time. kube's watcher shows neither.
fn observed(client: Client, state: Arc<WatchState>, consumer: Consumer) -> Client {
    let service = tower::service_fn(move |mut request: http::Request<Body>| {
        let (client, state) = (client.clone(), state.clone());
        request.extensions_mut().insert(state.route.clone());
        let mut query = request.uri().query().unwrap_or_default().to_owned();
        if consumer != Consumer::Triggers {
            query = with_fresh_list(&query);
        }
        let is_watch = query.split('&').any(|pair| pair == "watch=true");
        let revision = query.split('&').find_map(|pair| pair.strip_prefix("resourceVersion="));
        if let Some(Ok(revision)) = revision.map(str::parse) {
            state.watched_from.lock().get_or_insert((revision, revision)).1 = revision;
            state.requested.notify_one();
            // No event tells the revision of a list or a bookmark.
            if consumer == Consumer::Store {
                state.progress.reach(revision);
            }
        }
        let uri = format!("{}?{query}", state.path);
        async move {
            *request.uri_mut() = uri.parse()?;
            if !is_watch {
                return Ok::<_, BoxError>(client.send(request).await?);
            }
            let deadline = state.open_deadline();
            let reply = timeout(deadline, client.send(request)).await;
            let response = reply.map_err(|_| no_reply(deadline))??;
            if response.status().is_success() {
                state.opened.notify_waiters();
            }
            Ok(response)
        }
    });
    Client::new(service, "")
}

/// A list at version 0 may come from a server that lags by any amount, and take a store back in time.
/// kube asks for that with `any_semantic`, and for every streaming list. With no version it is fresh.
fn with_fresh_list(query: &str) -> String {
    let has = |wanted| query.split('&').any(|pair| pair == wanted);
    let (is_stale, is_streaming) = (has("resourceVersion=0"), has("sendInitialEvents=true"));
    let is_kept = |pair: &&str| match *pair {
        "resourceVersion=0" => has("watch=true") && !is_streaming,
        "resourceVersionMatch=NotOlderThan" => !is_stale || is_streaming,
        _ => true,
    };
    query.split('&').filter(is_kept).collect::<Vec<_>>().join("&")
}

/// An `Api<K>` cannot be given another client, and a new one needs the kind's dynamic type, which we
/// may not have. One of this needs none, and [`observed`] puts its path right.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
struct AnyKind<K>(K);

impl<K: Resource> Resource for AnyKind<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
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

    pub fn report(&self, error: &watcher::Error) {
        let Self { kind, watch } = self;
        tracing::warn!(%kind, watch, %error, "the watch failed, and will resume");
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
