//! A layer on kube's client that reports each write, and what became of it.

use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use kube::Client;
use kube::api::ObjectMeta;
use kube::client::Body;
use serde::Deserialize;

use super::intent::Intent;
use super::refusals::{Sender, is_json_patch};
use super::report::{Cached, Effect, Observer, Route, TrackedClient, Write, present_run};
use crate::moment::Moment;
use crate::path::ResourcePath;

/// Wraps `client`, so that a controller knows what its reconciler has written. Make every `Api`
/// from the result: those that the controller watches, and those that the reconciler writes
/// through.
///
/// ```no_run
/// # async fn connect() -> kube::Result<kube::Client> {
/// let client = keylane_kube::track_writes(kube::Client::try_default().await?);
/// # Ok(client)
/// # }
/// ```
///
/// An object's next reconcile then waits until the stores show the writes of its last, which costs
/// no request. Without this, the controller asks the server before each rerun, and refuses to start
/// if the reconciler can read a related store. [`fresh_caches`](crate::fresh_caches) has the
/// details.
///
/// It sees creates, patches, replaces and deletes of any kind and any subresource, also in code
/// that you do not own and in tasks that the reconciler spawns. It cannot see the writes of the
/// client that it wraps, so keep no clone of that.
///
/// If the controller's queue is [`adaptive`](keylane::WorkQueueBuilder::adaptive), this also tells it of
/// each request that the API server [refuses for its load](crate#limiting-the-work).
///
/// # Panics
///
/// Outside a tokio runtime.
pub fn track_writes(client: Client) -> Client {
    let (namespace, valid_until) = (client.default_namespace().to_owned(), *client.valid_until());
    let (client, identity) = (Sender::new(client), Arc::<TrackedClient>::default());
    // kube calls a service in a task of its own, but it is the caller that polls the future.
    let service = tower::service_fn(move |request| send(client.clone(), identity.clone(), request));
    Client::new(service, namespace).with_valid_until(valid_until)
}

async fn send(
    client: Sender,
    identity: Arc<TrackedClient>,
    request: Request<Body>,
) -> kube::Result<Response<Body>> {
    if let Some(route) = request.extensions().get::<Route>() {
        route.sign(&identity);
    }
    let uri = request.uri().clone();
    let path = ResourcePath::parse(uri.path()).filter(|path| is_write(request.method(), path));
    let Some(path) = path else { return client.send(request).await };
    let mut observers = identity.observers(path.group, path.plural);
    let is_followed = !observers.is_empty();
    if !is_followed {
        // The next run may read this kind from the server, where a late commit has yet to show too.
        observers.extend(present_run());
    }
    if observers.is_empty() {
        return client.send(request).await;
    }

    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await?;
    if is_dry_run(&head, &body) {
        return client.send(Request::from_parts(head, body.into())).await;
    }
    let mut write = PendingWrite {
        client: &identity,
        observers: observers.into_iter().map(|it| (it.cached(&path), it)).collect(),
        intent: is_followed.then(|| Intent::of(&head, &path, &body)),
        path,
        method: head.method.clone(),
        has_tests: is_json_patch(&head),
        request_body: &body,
        code: None,
        sent: Moment::now(),
    };
    write.record_in_flight(true);
    let response = client.send(Request::from_parts(head, body.clone().into())).await?;
    let code = response.status();
    if !code.is_success() {
        write.refused(code);
        return Ok(response);
    }
    if !is_followed {
        write.code = Some(code);
        return Ok(response);
    }
    let (head, reply) = response.into_parts();
    let reply = reply.collect_bytes().await?;
    write.accepted(code, &reply);
    Ok(Response::from_parts(head, reply.into()))
}

fn is_write(method: &Method, path: &ResourcePath<'_>) -> bool {
    let stores_nothing =
        matches!(path.subresource, Some("attach" | "exec" | "portforward" | "proxy" | "token"));
    matches!(*method, Method::POST | Method::PUT | Method::PATCH | Method::DELETE)
        && !stores_nothing
}

/// A delete has its options in its body. In any other body, `dryRun` is the user's data.
fn is_dry_run(head: &Parts, body: &[u8]) -> bool {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct DeleteOptions {
        dry_run: Vec<String>,
    }

    let asks_in_body =
        || serde_json::from_slice::<DeleteOptions>(body).is_ok_and(|it| !it.dry_run.is_empty());
    head.uri.query().unwrap_or_default().split('&').any(|pair| pair == "dryRun=All")
        || head.method == Method::DELETE && asks_in_body()
}

/// What matters of an object, a list or a `Status`.
#[derive(Default, Deserialize)]
struct Document {
    #[serde(default)]
    metadata: ObjectMeta,
}

#[derive(Deserialize)]
struct DeletedList {
    items: Vec<Document>,
}

#[derive(Deserialize)]
struct DeleteStatus {
    details: DeletedObject,
}

#[derive(Deserialize)]
struct DeletedObject {
    uid: String,
}

/// A write on its way. If it is dropped there, by an error or by its caller, it counts as
/// unanswered.
struct PendingWrite<'a> {
    client: &'a Arc<TrackedClient>,
    observers: Vec<(Cached, Arc<dyn Observer>)>,
    path: ResourcePath<'a>,
    intent: Option<Intent>,
    method: Method,
    /// A JSON patch, whose failed precondition is a 422 and not a 409.
    has_tests: bool,
    request_body: &'a [u8],
    /// `None` until it is answered.
    code: Option<StatusCode>,
    sent: Moment,
}

impl PendingWrite<'_> {
    fn record_in_flight(&self, is_in_flight: bool) {
        self.observers.iter().for_each(|(_, it)| it.record_in_flight(&self.path, is_in_flight));
    }

    fn accepted(&mut self, code: StatusCode, reply: &[u8]) {
        self.code = Some(code);
        let is_delete = self.method == Method::DELETE;
        let Document { metadata } = serde_json::from_slice(reply).unwrap_or_default();
        // A list and a `Status` have metadata too, but no UID.
        if metadata.uid.is_some() {
            let is_gone = is_delete && metadata.deletion_timestamp.is_none();
            let effect = if is_gone { Effect::Deleted(&metadata) } else { Effect::of(&metadata) };
            self.tell(metadata.name.as_deref(), effect, Some(reply));
        } else if is_delete && let Ok(DeletedList { items }) = serde_json::from_slice(reply) {
            // The server returns the objects as it found them, and not as it left them.
            for Document { metadata } in &items {
                let effect = match metadata.deletion_timestamp {
                    Some(_) => Effect::of(metadata),
                    None => Effect::Superseded(metadata),
                };
                self.tell(metadata.name.as_deref(), effect, None);
            }
        } else if is_delete && let Ok(DeleteStatus { details }) = serde_json::from_slice(reply) {
            let deleted = ObjectMeta { uid: Some(details.uid), ..ObjectMeta::default() };
            self.tell(self.path.name, Effect::Deleted(&deleted), None);
        } else {
            self.tell_of_request(Effect::Unknown);
        }
    }

    /// kube's client repeats a request after some errors, so a refusal may be that of the second
    /// try.
    fn refused(&mut self, code: StatusCode) {
        self.code = Some(code);
        self.tell_of_request(match code.as_u16() {
            404 if self.path.name.is_some() => Effect::Missing,
            409 if self.path.name.is_none() && self.method == Method::POST => Effect::Exists,
            408 | 504 => Effect::Unanswered,
            422 if self.has_tests => Effect::Unknown,
            409 | 500.. => Effect::Unknown,
            _ => return,
        });
    }

    fn tell_of_request(&self, effect: Effect<'_>) {
        let is_create = self.method == Method::POST && self.path.name.is_none();
        let sent = is_create.then(|| serde_json::from_slice::<Document>(self.request_body).ok());
        let new_name = sent.flatten().and_then(|it| it.metadata.name).filter(|it| !it.is_empty());
        self.tell(self.path.name.or(new_name.as_deref()), effect, None);
    }

    fn tell(&self, name: Option<&str>, effect: Effect<'_>, reply: Option<&[u8]>) {
        let ResourcePath { group, plural, namespace, subresource, .. } = self.path;
        // An update can remove the last finalizer, or a label that a watch selects.
        let is_update = reply.is_some() && self.code != Some(StatusCode::CREATED);
        let may_remove =
            is_update || self.method == Method::DELETE || subresource == Some("eviction");
        let (sent, intent) = (self.sent, self.intent.as_ref());
        for (cached, observer) in &self.observers {
            let (client, cached_before) = (Some(self.client), may_remove.then_some(cached));
            let write = Write {
                group,
                plural,
                namespace,
                name,
                effect,
                client,
                reply,
                cached_before,
                sent,
                intent,
            };
            observer.observe(&write);
        }
    }
}

impl Drop for PendingWrite<'_> {
    fn drop(&mut self) {
        if self.code.is_none() {
            self.tell_of_request(Effect::Unanswered);
        }
        self.record_in_flight(false);
    }
}
