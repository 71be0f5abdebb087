//! One replica's connection to the test's API server, with faults that the test controls.

use std::collections::VecDeque;
use std::sync::Arc;

use http::{Method, Request, Response};
use keylane_kube::replicas::Replica;
use kube::Client;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tower::BoxError;

use crate::LONG;
use crate::support::Namespace;

/// What happens to one write of a Lease.
enum Fault {
    /// It takes effect, and the caller gets an error.
    LoseReply,
    /// It is sent twice, as by a client that retries, and the caller gets the second reply.
    Repeat,
    /// The caller gets an error, and the test gets the request, to deliver late.
    Divert(oneshot::Sender<Request<Body>>),
    /// It takes effect, and the reply waits for the test's word: true to deliver, false to lose it.
    HoldReply(oneshot::Sender<oneshot::Sender<bool>>),
}

#[derive(Default)]
struct State {
    cut: bool,
    blind: bool,
    faults: VecDeque<Fault>,
    requests: usize,
}

#[derive(Clone)]
pub struct Link {
    namespace: Namespace,
    state: Arc<Mutex<State>>,
}

impl Link {
    pub fn new(namespace: &Namespace) -> Self {
        Self { namespace: namespace.clone(), state: Arc::default() }
    }

    /// A link whose watches never tell anything.
    pub fn blind(namespace: &Namespace) -> Self {
        let link = Self::new(namespace);
        link.state.lock().blind = true;
        link
    }

    pub fn replica(&self) -> Replica {
        let link = self.clone();
        let service = tower::service_fn(move |request| link.clone().carry(request));
        let client = Client::new(service, &self.namespace.name);
        Replica::new(client, &self.namespace.name).lease_duration(LONG)
    }

    /// While cut, no new request arrives. Watches that are open go on.
    pub fn set_cut(&self, cut: bool) {
        self.state.lock().cut = cut;
    }

    /// The requests so far, other than watches.
    pub fn requests(&self) -> usize {
        self.state.lock().requests
    }

    pub fn faults_are_spent(&self) -> bool {
        self.state.lock().faults.is_empty()
    }

    pub fn lose_next_reply(&self) {
        self.state.lock().faults.push_back(Fault::LoseReply);
    }

    pub fn repeat_next_write(&self) {
        self.state.lock().faults.push_back(Fault::Repeat);
    }

    pub fn divert_next_write(&self) -> oneshot::Receiver<Request<Body>> {
        let (sender, request) = oneshot::channel();
        self.state.lock().faults.push_back(Fault::Divert(sender));
        request
    }

    /// Resolves once the next write has taken effect, to the switch that decides on its reply.
    pub fn hold_next_reply(&self) -> oneshot::Receiver<oneshot::Sender<bool>> {
        let (sender, written) = oneshot::channel();
        self.state.lock().faults.push_back(Fault::HoldReply(sender));
        written
    }

    async fn carry(self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let server = &self.namespace.client;
        let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
        let is_write = request.method() != Method::GET && request.uri().path().contains("/leases");
        let (blind, fault) = {
            let mut state = self.state.lock();
            state.requests += usize::from(!is_watch);
            if state.cut {
                return Err("the link is cut".into());
            }
            (state.blind, if is_write { state.faults.pop_front() } else { None })
        };
        match fault {
            None if is_watch && blind => std::future::pending().await,
            None => return Ok(server.send(request).await?),
            Some(Fault::LoseReply) => drop(server.send(request).await?),
            Some(Fault::Divert(test)) => drop(test.send(request)),
            Some(Fault::Repeat) => {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await?;
                let copy = || Request::from_parts(head.clone(), body.clone().into());
                server.send(copy()).await?;
                return Ok(server.send(copy()).await?);
            }
            Some(Fault::HoldReply(test)) => {
                let reply = server.send(request).await?;
                let (switch, deliver) = oneshot::channel();
                _ = test.send(switch);
                if deliver.await? {
                    return Ok(reply);
                }
            }
        }
        Err("the reply was lost".into())
    }
}
