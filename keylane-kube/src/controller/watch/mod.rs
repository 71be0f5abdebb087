//! One watch of one collection: kube's watcher, kept going and observed.

mod progress;
mod retry;
mod state;

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use kube::api::ObjectMeta;
use kube::client::Body;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tower::BoxError;

pub(super) use self::retry::no_reply;
use self::retry::retrying;
use self::state::Success;
pub(super) use self::state::WatchState;
use crate::replicas::is_dns_label;

pub(super) type Events<K> = BoxStream<'static, watcher::Result<Event<K>>>;

/// A collection, and how its watch is doing.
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

    /// A list, and then the changes. With `is_unbuffered`, the caller promises to deal with each
    /// event before it asks for the next.
    pub fn objects(&self, config: watcher::Config, is_unbuffered: bool) -> Events<K> {
        let shows = list_shows(&config);
        let events =
            self.run(is_unbuffered, shows, move |api| watcher::watcher(api, config.clone()));
        let unwrap = |event| match event {
            Event::Apply(AnyKind(object)) => Event::Apply(object),
            Event::Delete(AnyKind(object)) => Event::Delete(object),
            Event::Init => Event::Init,
            Event::InitApply(AnyKind(object)) => Event::InitApply(object),
            Event::InitDone => Event::InitDone,
        };
        events.map_ok(unwrap).boxed()
    }

    /// The same for the objects' metadata, unbuffered.
    pub fn metadata(&self, config: watcher::Config) -> Events<impl Resource + use<K>> {
        #[allow(deprecated, reason = "its successor cannot be reached from an Api<K>")]
        self.run(true, list_shows(&config), move |api| {
            watcher::metadata_watcher(api, config.clone())
        })
    }

    fn run<T: Send + 'static, S>(
        &self,
        is_unbuffered: bool,
        list_shows: Success,
        watcher: impl Fn(Api<AnyKind<K>>) -> S + Send + 'static,
    ) -> Events<T>
    where
        S: Stream<Item = watcher::Result<Event<T>>> + Send + 'static,
    {
        let (client, state) = (self.api.clone().into_client(), self.state.clone());
        // A client needs a runtime, which a builder may lack.
        let start = async move {
            let api = Api::all(observed(client, state.clone(), is_unbuffered));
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
fn observed(client: Client, state: Arc<WatchState>, is_unbuffered: bool) -> Client {
    let service = tower::service_fn(move |mut request: http::Request<Body>| {
        let (client, state) = (client.clone(), state.clone());
        let query = request.uri().query().unwrap_or_default();
        let is_watch = query.split('&').any(|pair| pair == "watch=true");
        let revision = query.split('&').find_map(|pair| pair.strip_prefix("resourceVersion="));
        if let Some(Ok(revision)) = revision.map(str::parse) {
            state.watched_from.lock().get_or_insert((revision, revision)).1 = revision;
            state.requested.notify_one();
            // No event tells the revision of a list or a bookmark.
            if is_unbuffered {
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
