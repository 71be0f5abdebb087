//! The watch of the controller's own kind.

mod retry;

use std::sync::Arc;
use std::time::Duration;

use kube::api::ListParams;
use kube::client::Body;
use kube::runtime::watcher::{self, InitialListStrategy, ListSemantic, watcher};
use kube::{Api, Client};
use tokio::time::timeout;
use tower::BoxError;

pub(super) use self::retry::{Events, Health, no_reply, retrying};
use super::Object;

type Wrapper<K> = Box<dyn FnMut(Events<K>) -> Events<K> + Send>;

/// Where the objects come from.
pub(super) struct Source<K> {
    pub api: Api<K>,
    config: watcher::Config,
    /// From `wrap_watch`, innermost first.
    pub wrappers: Vec<Wrapper<K>>,
}

impl<K: Object> Source<K> {
    pub fn new(api: Api<K>, config: watcher::Config) -> Self {
        Self { api, config, wrappers: Vec::new() }
    }

    /// Rules out the lists that a lagging server may answer from its cache. kube asks for a
    /// streaming list at any resource version, so that is one too.
    pub fn insist_on_fresh_lists(&mut self) {
        self.config.list_semantic = ListSemantic::MostRecent;
        self.config.initial_list_strategy = InitialListStrategy::ListWatch;
    }

    /// Whether an object can leave the watch without being deleted.
    pub fn has_selectors(&self) -> bool {
        self.config.label_selector.is_some() || self.config.field_selector.is_some()
    }

    /// The first page of a fresh list of the watched objects.
    pub fn list_params(&self) -> ListParams {
        ListParams {
            label_selector: self.config.label_selector.clone(),
            field_selector: self.config.field_selector.clone(),
            limit: self.config.page_size,
            ..ListParams::default()
        }
    }

    /// Starts a watch, which begins with a list.
    pub fn watch(&mut self, health: &Arc<Health>, dyntype: &K::DynamicType) -> Events<K> {
        let api = match health.lease() {
            Some(lease) => observed(self.api.clone(), dyntype, health.clone(), lease / 3),
            None => self.api.clone(),
        };
        let config = self.config.clone();
        let events = retrying(health.clone(), move || watcher(api.clone(), config.clone()));
        self.wrappers.iter_mut().fold(events, |events, wrap| wrap(events))
    }
}

/// The same collection as `api`, on a client that tells `health` of each watch that opens, and fails
/// one that does not open in time. kube's watcher shows neither.
fn observed<K: Object>(
    api: Api<K>,
    dyntype: &K::DynamicType,
    health: Arc<Health>,
    deadline: Duration,
) -> Api<K> {
    let (path, client) = (api.resource_url().to_owned(), api.into_client());
    let service = tower::service_fn(move |mut request: http::Request<Body>| {
        let (client, health) = (client.clone(), health.clone());
        let query = request.uri().query().unwrap_or_default();
        let is_watch = query.split('&').any(|pair| pair == "watch=true");
        let revision = query.split('&').find_map(|pair| pair.strip_prefix("resourceVersion="));
        if let Some(Ok(revision)) = revision.map(str::parse) {
            health.watched_from.lock().get_or_insert((revision, revision)).1 = revision;
            health.requested.notify_one();
        }
        // Not every kind has a constructor for a namespace, so the new `Api` has the wrong path.
        let uri = format!("{path}?{query}");
        async move {
            *request.uri_mut() = uri.parse()?;
            if !is_watch {
                return Ok::<_, BoxError>(client.send(request).await?);
            }
            let reply = timeout(deadline, client.send(request)).await;
            let response = reply.map_err(|_| no_reply(deadline))??;
            if response.status().is_success() {
                health.opened.notify_waiters();
            }
            Ok(response)
        }
    });
    Api::all_with(Client::new(service, ""), dyntype)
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
