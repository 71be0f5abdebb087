//! Holds back all requests for Leases once the server has asked one of them to wait.

use std::sync::Arc;

use http::{Request, Response};
use kube::Client;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tower::service_fn;

use crate::retry_after::{retry_after, sending_once};

/// A client that sends each request once through `client`, and none before the server allows it.
pub fn obeying_retry_after(client: Client) -> Client {
    let not_before = Mutex::new(Instant::now());
    let sender = Arc::new(Sender { client: sending_once(client), not_before });
    Client::new(service_fn(move |request| sender.clone().send(request)), "")
}

struct Sender {
    client: Client,
    not_before: Mutex<Instant>,
}

impl Sender {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        while let Some(allowed) = self.wait_until() {
            sleep_until(allowed).await;
        }
        let reply = self.client.send(request).await?;
        if let Some(wait) = retry_after(reply.headers()) {
            let seconds = wait.as_secs();
            tracing::warn!(seconds, "the API server asks to hold back requests for Leases");
            let mut not_before = self.not_before.lock();
            *not_before = not_before.max(Instant::now() + wait);
        }
        Ok(reply)
    }

    fn wait_until(&self) -> Option<Instant> {
        Some(*self.not_before.lock()).filter(|allowed| *allowed > Instant::now())
    }
}
