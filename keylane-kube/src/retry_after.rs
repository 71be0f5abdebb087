//! What it takes to obey a `Retry-After` across requests.
//!
//! kube's client repeats a throttled request by itself, and sleeps out the `Retry-After` unseen. A
//! deadline of ours would cut that sleep short, and the next try would come too early. So a request
//! with a deadline is sent once, and its sender does the waiting.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, Request, Response};
use kube::Client;
use kube::client::Body;
use tower::service_fn;

/// kube-apiserver asks for less. A proxy's mistake should not stop a replica for days.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// A client that sends each request through `client` exactly once.
pub(crate) fn sending_once(client: Client) -> Client {
    // kube repeats only a request whose body it can clone. It cannot clone that of a response, and
    // has no other way to make such a body.
    let echo = |request: Request<Body>| Ok::<_, Infallible>(Response::new(request.into_body()));
    let echo = Client::new(service_fn(move |request| ready(echo(request))), "");
    let send = move |request: Request<Body>| {
        let (client, echo) = (client.clone(), echo.clone());
        async move {
            let (head, body) = request.into_parts();
            let body = echo.send(Request::new(body)).await?.into_body();
            client.send(Request::from_parts(head, body)).await
        }
    };
    Client::new(service_fn(send), "")
}

/// How long a reply with these headers asks its client to wait.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_WAIT))
}
