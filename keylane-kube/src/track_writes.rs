//! A layer on kube's client that reports each write of a reconcile.

use http::{Method, Request, Response};
use kube::Client;
use kube::api::ObjectMeta;
use kube::client::Body;
use serde::Deserialize;

use crate::controller::own_writes;
use crate::path::ResourcePath;

/// Wraps `client`, so that each write that a reconciler makes through it counts as if it had called
/// [`wrote`](crate::wrote). That works for `DynamicObject` too, and in code that you do not own.
///
/// ```no_run
/// # async fn connect() -> kube::Result<kube::Client> {
/// let client = keylane_kube::track_writes(kube::Client::try_default().await?);
/// # Ok(client)
/// # }
/// ```
///
/// It reads the metadata in the reply to a write of an object or its `status`, and passes every other
/// request through. So it cannot see a write whose reply is lost, one from a task that the reconciler
/// spawned, a delete of a collection, or one that the server answers with a `Status` and not with the
/// object.
///
/// # Panics
///
/// Outside a tokio runtime.
pub fn track_writes(client: Client) -> Client {
    let (namespace, valid_until) = (client.default_namespace().to_owned(), *client.valid_until());
    // kube calls a service in a task of its own, but it is the caller that polls the future.
    let service = tower::service_fn(move |request| send(client.clone(), request));
    Client::new(service, namespace).with_valid_until(valid_until)
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    #[derive(Deserialize)]
    struct Written {
        metadata: ObjectMeta,
    }

    let kind = kind_written_by(&request);
    let response = client.send(request).await?;
    let Some((group, plural)) = kind.filter(|_| response.status().is_success()) else {
        return Ok(response);
    };
    let (head, body) = response.into_parts();
    let body = body.collect_bytes().await?;
    // A `Status` has metadata too, but no UID.
    if let Ok(Written { metadata }) = serde_json::from_slice(&body)
        && metadata.uid.is_some()
    {
        own_writes::record(&group, &plural, &metadata);
    }
    Ok(Response::from_parts(head, body.into()))
}

/// The group and the plural.
fn kind_written_by(request: &Request<Body>) -> Option<(String, String)> {
    if !own_writes::is_in_reconcile() {
        return None;
    }
    let path = ResourcePath::parse(request.uri().path())?;
    let writes_one_object = match *request.method() {
        Method::POST => path.name.is_none(),
        Method::PUT | Method::PATCH | Method::DELETE => path.name.is_some(),
        _ => false,
    };
    (writes_one_object && matches!(path.subresource, None | Some("status")))
        .then(|| (path.group.into(), path.plural.into()))
}
