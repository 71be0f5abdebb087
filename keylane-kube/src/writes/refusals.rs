//! Shows an adaptive concurrency the requests that the API server refuses.
//!
//! kube's client repeats such a request unseen, so the queue would find only a slow call, and on that evidence
//! raise its concurrency. In an adaptive run a request is therefore sent once and repeated here, by kube's own
//! policy. Each refusal is reported at once, since the rule goes by what becomes of the very next call.

use std::future::pending;

use futures::FutureExt;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use keylane::Adaptive;
use kube::Client;
use kube::client::Body;
use kube::client::retry::RetryPolicy;
use tower::retry::Policy;

use crate::path::ResourcePath;
use crate::retry_after::sending_once;

#[derive(Clone)]
pub(super) struct Sender {
    client: Client,
    once: Client,
}

impl Sender {
    pub fn new(client: Client) -> Self {
        Self { once: sending_once(client.clone()), client }
    }

    pub async fn send(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        // A body that cannot be cloned is a stream, or its sender does the repeating.
        let is_repeated_here = Adaptive::governs_this_run()
            && request.body().try_clone().is_some()
            && is_refused_only_for_load(request.uri().path());
        if is_repeated_here {
            return Box::pin(self.repeat_while_refused(request)).await;
        }
        self.client.send(request).await
    }

    async fn repeat_while_refused(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let (mut policy, (head, body)) = (RetryPolicy::server_retry(), request.into_parts());
        let body = body.collect_bytes().await?;
        let request = || Request::from_parts(head.clone(), body.clone().into());
        loop {
            let reply = self.once.send(request()).await?;
            // A 503 or a 504 can follow the commit, when a proxy or the server gives up on the reply.
            let may_be_done = reply.status() != StatusCode::TOO_MANY_REQUESTS;
            let mut reply = Ok(reply);
            match policy.retry(&mut request(), &mut reply) {
                Some(_) if may_be_done && !is_idempotent(&head) => {
                    // A wait that ended would announce a repeat, and so use up an outage's probe.
                    Adaptive::back_off(pending::<()>()).now_or_never();
                    return reply.map_err(kube::Error::Service);
                }
                Some(wait) => {
                    drop(reply);
                    Adaptive::back_off(wait).await;
                }
                None => return reply.map_err(kube::Error::Service),
            }
        }
    }
}

pub(super) fn is_json_patch(head: &Parts) -> bool {
    head.headers.get(CONTENT_TYPE).is_some_and(|it| it == "application/json-patch+json")
}

/// A second create with `generateName` makes a second object, and a JSON patch may append to a list.
fn is_idempotent(head: &Parts) -> bool {
    head.method != Method::POST && !is_json_patch(head)
}

/// A disruption budget refuses an eviction with a 429 too, and a pod or a node answers for most other subresources.
fn is_refused_only_for_load(path: &str) -> bool {
    ResourcePath::parse(path)
        .is_some_and(|path| matches!(path.subresource, None | Some("status" | "scale")))
}
