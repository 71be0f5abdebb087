//! One client's connection to the server, with latency and faults.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc;
use http_body::Frame;
use http_body_util::StreamBody;
use kube::Client;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::refusal::Refusal;
use super::request::{Request, Verb};
use super::state::{Answered, Server};
use super::watch::Watch;

/// What goes wrong with one request.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// The server answers with this status code, and does nothing.
    Refuse(u16),
    /// It never arrives, and the caller gets an error.
    Reset,
    /// It never arrives, and the caller hears nothing.
    Hang,
    /// It takes effect, and the caller gets an error.
    LoseReply,
    /// It takes effect, and the caller hears nothing.
    HangReply,
    /// It arrives this much later, even if the caller has given up or died.
    Delay(Duration),
    /// It takes effect, and the reply comes this much later.
    DelayReply(Duration),
    /// It is sent twice, as by a client that retries, and the caller gets the second reply.
    Repeat,
    /// If it accepts any resource version, it is answered from the state of this long ago.
    Stale(Duration),
}

type Hook = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

/// One connection to an [`ApiServer`](super::ApiServer). Its settings apply to all of its clones
/// and clients at once.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    server: Arc<Server>,
    name: Arc<str>,
    conditions: Mutex<Conditions>,
    hook: Mutex<Option<Hook>>,
    healed: Notify,
}

#[derive(Default)]
struct Conditions {
    one_way: Duration,
    watch_lag: Duration,
    cut: bool,
    /// The resource whose watches stall.
    held: Option<String>,
    /// A list that accepts any version is answered from the state of this time, and its watch
    /// stalls.
    stale_since: Option<Instant>,
    /// Ends the watches that are open now, by their resource.
    watches: BTreeMap<String, CancellationToken>,
}

/// The status code, and the body as it comes. `None` if the connection broke.
type Reply = Option<(u16, mpsc::UnboundedReceiver<String>)>;

impl Link {
    pub(super) fn new(server: Arc<Server>, name: &str) -> Self {
        let (conditions, hook, healed) = Default::default();
        Self(Arc::new(Shared { server, name: name.into(), conditions, hook, healed }))
    }

    /// A client on the current runtime. Unlike kube's usual one, it repeats no request by itself.
    pub fn client(&self) -> Client {
        let link = self.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let link = link.clone();
            async move {
                let (head, body) = request.into_parts();
                let reply = link.send(&head, body.collect_bytes().await?).await;
                let (code, chunks) = reply.ok_or("the connection was reset")?;
                let frames = chunks.map(|text| Ok::<_, Infallible>(Frame::data(Bytes::from(text))));
                Ok::<_, BoxError>(
                    http::Response::builder().status(code).body(StreamBody::new(frames))?,
                )
            }
        });
        Client::new(service, "default")
    }

    /// Makes each request take `time`, half of it each way, and each event half of it.
    pub fn set_round_trip(&self, time: Duration) {
        self.0.conditions.lock().one_way = time / 2;
    }

    /// Delays the events of watches by this much more.
    pub fn set_watch_lag(&self, lag: Duration) {
        self.0.conditions.lock().watch_lag = lag;
    }

    /// A partition. While it lasts, requests and replies vanish, and watches stall.
    pub fn set_cut(&self, cut: bool) {
        self.0.conditions.lock().cut = cut;
        self.0.healed.notify_waiters();
    }

    /// Ends the open watches. What they had not delivered is lost.
    pub fn break_watches(&self) {
        let watches = std::mem::take(&mut self.0.conditions.lock().watches);
        watches.values().for_each(CancellationToken::cancel);
    }

    pub(super) fn break_watches_of(&self, resource: &str) {
        self.0.conditions.lock().watches.remove(resource).inspect(|it| it.cancel());
    }

    /// Asks `hook` about each request from now on, in place of any earlier hook.
    pub fn intercept(&self, hook: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        *self.0.hook.lock() = Some(Box::new(hook));
    }

    /// Stalls the watches of one resource, until this is called with `None`.
    pub(super) fn hold_watches(&self, resource: Option<&str>) {
        self.0.conditions.lock().held = resource.map(str::to_owned);
        self.0.healed.notify_waiters();
    }

    /// Imitates a replica of the server whose cache has stood still since `time`.
    pub(super) fn set_stale_since(&self, time: Option<Instant>) {
        self.0.conditions.lock().stale_since = time;
        self.0.healed.notify_waiters();
    }

    async fn send(&self, head: &http::request::Parts, body: Bytes) -> Reply {
        let request = match Request::parse(head) {
            Ok(request) => Arc::new(request),
            Err(refusal) => return Some(whole(refusal.code, refusal.status())),
        };
        let fault = self.0.hook.lock().as_mut().and_then(|hook| hook(&request));
        if fault == Some(Fault::Hang) || self.is_cut() {
            return pending().await;
        }
        let (reply, replied) = oneshot::channel();
        self.0.server.runtime.spawn(self.clone().serve(request, body, fault, reply));
        match replied.await {
            Ok(reply) => reply,
            Err(_) => pending().await,
        }
    }

    /// Runs on the server's runtime. Dropping `reply` leaves the caller waiting.
    async fn serve(
        self,
        request: Arc<Request>,
        body: Bytes,
        fault: Option<Fault>,
        reply: oneshot::Sender<Reply>,
    ) {
        let [mut there, mut back] = [self.0.conditions.lock().one_way; 2];
        let mut lag =
            self.0.conditions.lock().stale_since.map_or(Duration::ZERO, |it| it.elapsed());
        match fault {
            Some(Fault::Delay(delay)) => there += delay,
            Some(Fault::DelayReply(delay)) => back += delay,
            Some(Fault::Stale(behind)) => lag = behind,
            _ => {}
        }
        wait_until(Instant::now() + there).await;

        let (server, mut watch) = (&self.0.server, None);
        let before = server.state.lock().storage.revision;
        let execute = || server.state.lock().answer(&self.0.name, &request, &body, lag);
        let outcome = match fault {
            Some(Fault::Reset) => return drop(reply.send(None)),
            Some(Fault::Refuse(code)) => Err(Refusal::new(code, "an injected fault")),
            _ if request.verb == Verb::Watch => {
                Watch::open(&server.state, &request, lag).map(|opened| {
                    watch = Some(opened);
                    (200, String::new())
                })
            }
            Some(Fault::Repeat) => execute().and_then(|_| execute()),
            _ => execute(),
        };
        let (code, text) = outcome.unwrap_or_else(|refusal| (refusal.code, refusal.status()));
        let (link, at) = (self.0.name.clone(), Instant::now());
        let revisions = before..server.state.lock().storage.revision;
        server.answered.lock().push(Answered {
            request: request.clone(),
            link,
            code,
            at,
            revisions,
        });
        let broken =
            self.0.conditions.lock().watches.entry(request.resource.clone()).or_default().clone();

        wait_until(at + back).await;
        match (fault, watch) {
            _ if self.is_cut() => {}
            (Some(Fault::HangReply), _) => {}
            (Some(Fault::LoseReply), _) => _ = reply.send(None),
            (_, None) => _ = reply.send(Some(whole(code, text))),
            (_, Some(watch)) => {
                let (lines, body) = mpsc::unbounded();
                _ = reply.send(Some((code, body)));
                // In this order, so that what is due at the same moment is lost.
                tokio::select! {
                    biased;
                    () = broken.cancelled() => {}
                    () = self.stream(&request, watch, lines) => {}
                }
            }
        }
    }

    async fn stream(
        &self,
        request: &Request,
        mut watch: Watch<'_>,
        lines: mpsc::UnboundedSender<String>,
    ) {
        while let Some((line, sent)) = watch.next().await {
            let delay = {
                let conditions = self.0.conditions.lock();
                conditions.one_way + conditions.watch_lag
            };
            wait_until(sent + delay).await;
            loop {
                let healed = self.0.healed.notified();
                if !self.is_stalled(request, sent) {
                    break;
                }
                healed.await;
            }
            if lines.unbounded_send(line).is_err() {
                return;
            }
        }
    }

    /// Whether a watch keeps back an event that the server `sent` then.
    fn is_stalled(&self, watch: &Request, sent: Instant) -> bool {
        let Conditions { cut, held, stale_since, .. } = &*self.0.conditions.lock();
        *cut || held.as_ref() == Some(&watch.resource)
            || stale_since.is_some_and(|it| it < sent) && watch.resource != "leases"
    }

    fn is_cut(&self) -> bool {
        self.0.conditions.lock().cut
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("name", &self.0.name).finish_non_exhaustive()
    }
}

fn whole(code: u16, text: String) -> (u16, mpsc::UnboundedReceiver<String>) {
    let (sender, body) = mpsc::unbounded();
    _ = sender.unbounded_send(text);
    (code, body)
}

/// Unlike a sleep, this takes no time at all on a link with no latency.
async fn wait_until(time: Instant) {
    if Instant::now() < time {
        sleep_until(time).await;
    }
}
