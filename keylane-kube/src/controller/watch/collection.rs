//! The requests about one collection.
//!
//! Every question is a list with no `resourceVersion`. So its answer is never stale, and it needs
//! no permission that a watch does not need. One at version 0 could take a store back in time.

use std::time::Duration;

use http::header::ACCEPT;
use kube::api::{ListParams, ObjectMeta, WatchParams};
use kube::core::Request;
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::parse::{Metadata, Parsed, WithMetadata};
use super::reader::read_page;
use super::reply::{self, Lines, no_reply};
use crate::ObjectKey;
use crate::retry_after::sending_once;
use crate::selector::name_selector;
use crate::writes::Route;

const PAGE_SIZE: u32 = 500;

/// The objects that one watch selects, whatever their kind.
#[derive(Clone)]
pub struct Collection {
    client: Client,
    pub path: String,
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
    pub(super) route: Route,
}

/// One version of one object.
pub struct ObjectVersion {
    pub key: ObjectKey,
    pub version: Option<String>,
}

impl ObjectVersion {
    pub fn of(object: &impl Resource) -> Self {
        Self::of_metadata(object.meta())
    }

    pub fn of_metadata(meta: &ObjectMeta) -> Self {
        Self { key: ObjectKey::of_metadata(meta), version: meta.resource_version.clone() }
    }

    pub fn revision(&self) -> Option<u64> {
        self.version.as_deref()?.parse().ok()
    }
}

#[derive(Default)]
pub struct Listing {
    /// The revision that the server answered from, if that is a number.
    pub revision: Option<u64>,
    pub objects: Vec<ObjectVersion>,
}

impl Collection {
    pub fn new<K: Resource + Clone>(api: &Api<K>, config: &watcher::Config) -> Self {
        let present = |text: Option<&str>| text.filter(|it| !it.is_empty()).map(str::to_owned);
        Self {
            client: api.clone().into_client(),
            path: api.resource_url().to_owned(),
            namespace: present(api.namespace()),
            labels: present(config.label_selector.as_deref()),
            fields: present(config.field_selector.as_deref()),
            route: Route::default(),
        }
    }

    /// For a caller that obeys `Retry-After` by itself.
    pub(super) fn sending_once(self) -> Self {
        Self { client: sending_once(self.client), ..self }
    }

    /// Whether an object can leave it without being deleted.
    pub fn has_selectors(&self) -> bool {
        self.labels.is_some() || self.fields.is_some()
    }

    pub fn spans(&self, namespace: Option<&str>) -> bool {
        self.namespace.is_none() || self.namespace.as_deref() == namespace
    }

    /// All its objects. Each page has `deadline` to arrive in.
    pub async fn list(&self, deadline: Duration) -> kube::Result<Listing> {
        let params = self.params(self.fields.clone()).limit(PAGE_SIZE);
        self.pages(&self.path, params, deadline).await
    }

    /// The object with `key`'s name, if it is in the collection.
    pub async fn find(&self, key: &ObjectKey, deadline: Duration) -> kube::Result<Listing> {
        let fields: Vec<_> =
            self.fields.iter().cloned().chain([name_selector(key.name())]).collect();
        self.pages(&self.path_for(key), self.params(Some(fields.join(","))), deadline).await
    }

    /// Whether this very object exists, within the selectors or not.
    pub async fn server_has(&self, key: &ObjectKey, deadline: Duration) -> kube::Result<bool> {
        let params = ListParams::default().fields(&name_selector(key.name()));
        let found = self.pages(&self.path_for(key), params, deadline).await?;
        Ok(found.objects.iter().any(|it| it.key == *key))
    }

    /// This very object as a `T`, if it exists, within the selectors or not.
    pub async fn read<T: Resource + DeserializeOwned>(
        &self,
        key: &ObjectKey,
        deadline: Duration,
    ) -> kube::Result<Option<Parsed<T>>> {
        let (path, params) =
            (self.path_for(key), ListParams::default().fields(&name_selector(key.name())));
        let text = self.list_text(&path, &params, T::metadata_api(), deadline).await?;
        let mut found = None;
        read_page(&text, |parsed: Parsed<T>, _| {
            if parsed.as_ref().map_or_else(|it| it.key.clone(), ObjectKey::of) == *key {
                found = Some(parsed);
            }
        })?;
        Ok(found)
    }

    /// The text of one page of its objects.
    pub(super) async fn page<T: Resource>(
        &self,
        limit: Option<u32>,
        continue_token: Option<String>,
        deadline: Duration,
    ) -> kube::Result<String> {
        let params = ListParams { limit, continue_token, ..self.params(self.fields.clone()) };
        self.list_text(&self.path, &params, T::metadata_api(), deadline).await
    }

    /// Opens a watch after `version`, or with no version one that begins with a fresh list.
    pub(super) async fn watch<T: Resource>(
        &self,
        params: WatchParams,
        version: Option<&str>,
        deadline: Duration,
    ) -> kube::Result<Lines> {
        let params = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            send_initial_events: version.is_none(),
            bookmarks: params.bookmarks || version.is_none(),
            ..params
        };
        let (request, version) = (Request::new(&self.path), version.unwrap_or_default());
        let request = match T::metadata_api() {
            true => request.watch_metadata(&params, version),
            false => request.watch(&params, version),
        };
        let lines = reply::lines(&self.client, self.label(request, "watch")?);
        timeout(deadline, lines).await.map_err(|_| no_reply(deadline))?
    }

    async fn list_text(
        &self,
        path: &str,
        params: &ListParams,
        only_metadata: bool,
        deadline: Duration,
    ) -> kube::Result<String> {
        let request = match only_metadata {
            true => Request::new(path).list_metadata(params),
            false => Request::new(path).list(params),
        };
        let text = reply::text(&self.client, self.label(request, "list")?);
        timeout(deadline, text).await.map_err(|_| no_reply(deadline))?
    }

    /// kube's client names its span after `verb`.
    fn label(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
        verb: &'static str,
    ) -> kube::Result<http::Request<Vec<u8>>> {
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        // An aggregated server may be unable to send metadata alone, and would refuse with a 406.
        if let Some(accept) = request.headers_mut().get_mut(ACCEPT)
            && let Ok(or_whole) = [accept.as_bytes(), b",application/json"].concat().try_into()
        {
            *accept = or_whole;
        }
        request.extensions_mut().insert(verb);
        request.extensions_mut().insert(self.route.clone());
        Ok(request)
    }

    fn params(&self, field_selector: Option<String>) -> ListParams {
        ListParams { label_selector: self.labels.clone(), field_selector, ..ListParams::default() }
    }

    /// With the namespace in the path, the server reads one key and not the whole kind.
    fn path_for(&self, key: &ObjectKey) -> String {
        match (&self.namespace, key.namespace(), self.path.rsplit_once('/')) {
            (None, Some(namespace), Some((prefix, plural))) => {
                format!("{prefix}/namespaces/{namespace}/{plural}")
            }
            _ => self.path.clone(),
        }
    }

    async fn pages(
        &self,
        path: &str,
        mut params: ListParams,
        deadline: Duration,
    ) -> kube::Result<Listing> {
        let mut listing = Listing::default();
        loop {
            let text = self.list_text(path, &params, true, deadline).await?;
            let metadata = read_page(&text, |parsed, _| {
                listing.objects.push(match parsed {
                    Ok(WithMetadata::<Metadata> { metadata: it }) => ObjectVersion {
                        key: ObjectKey::new(it.namespace.as_deref(), &it.name, &it.uid),
                        version: it.resource_version,
                    },
                    Err(unreadable) => ObjectVersion::of_metadata(&unreadable.meta),
                });
            })?;
            listing.revision = metadata.resource_version.and_then(|it| it.parse().ok());
            params.continue_token = metadata.r#continue.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(listing);
            }
        }
    }
}
