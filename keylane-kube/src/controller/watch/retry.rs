//! Keeps one of kube's watchers going, and judges whether it works.
//!
//! kube's `default_backoff` is reset by the `Init` before each list, so it never slows a list that
//! keeps failing. And kube gives a list no deadline.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use kube::runtime::utils::Backoff;
use kube::runtime::watcher::{self, DefaultBackoff, Event};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until};

pub type Events<K> = BoxStream<'static, watcher::Result<Event<K>>>;

/// The API server ends a list after a minute by itself.
const LIST_DEADLINE: Duration = Duration::from_secs(65);

/// A watch that is refused in its first event has not worked.
const OPEN_LONG_ENOUGH: Duration = Duration::from_secs(1);

/// Whether the watch of one kind works. It outlives any one watcher.
pub struct Health {
    /// The replica's lease duration. Without one there is nobody to make way for, and no stall.
    lease: Option<Duration>,
    /// How long a list may be silent. It grows for a server that needs longer.
    list_deadline: Mutex<Duration>,
    stalled: watch::Sender<bool>,
    /// The server has accepted a watch request, which no event shows.
    pub opened: Notify,
    /// The revisions that the first and the latest watch request started from.
    pub watched_from: Mutex<Option<(u64, u64)>>,
    /// There has been another such request.
    pub requested: Notify,
}

impl Health {
    pub fn new(lease: Option<Duration>) -> Arc<Self> {
        let list_deadline = Mutex::new(lease.unwrap_or(LIST_DEADLINE));
        let (stalled, opened, watched_from, requested) = Default::default();
        Arc::new(Self { lease, list_deadline, stalled, opened, watched_from, requested })
    }

    pub fn lease(&self) -> Option<Duration> {
        self.lease
    }

    pub fn list_deadline(&self) -> Duration {
        *self.list_deadline.lock()
    }

    /// How long failures may last. A replica that cannot renew its Lease stops work as soon.
    pub fn patience(&self) -> Option<Duration> {
        self.lease.map(|lease| lease / 3 * 2)
    }

    pub async fn until_stalled(&self) {
        _ = self.stalled.subscribe().wait_for(|stalled| *stalled).await;
    }

    pub async fn until_working(&self) {
        _ = self.stalled.subscribe().wait_for(|stalled| !stalled).await;
    }
}

/// The events of the watcher that `start` makes, with a backoff after errors and a deadline on lists.
pub fn retrying<K: Send + 'static, S>(
    health: Arc<Health>,
    mut start: impl FnMut() -> S + Send + 'static,
) -> Events<K>
where
    S: Stream<Item = watcher::Result<Event<K>>> + Send + 'static,
{
    let retrying = Retrying {
        events: start().boxed(),
        start: Box::new(move || start().boxed()),
        health,
        backoff: DefaultBackoff::default(),
        listing_since: None,
        failing_since: None,
        resume_at: None,
    };
    stream::unfold(retrying, |mut retrying| async { Some((retrying.next().await?, retrying)) })
        .boxed()
}

struct Retrying<K> {
    events: Events<K>,
    start: Box<dyn FnMut() -> Events<K> + Send>,
    health: Arc<Health>,
    backoff: DefaultBackoff,
    listing_since: Option<Instant>,
    failing_since: Option<Instant>,
    resume_at: Option<Instant>,
}

impl<K> Retrying<K> {
    async fn next(&mut self) -> Option<watcher::Result<Event<K>>> {
        if let Some(time) = self.resume_at.take() {
            sleep_until(time).await;
        }
        let event = loop {
            let health = &self.health;
            let list_is_overdue = async { sleep(health.list_deadline()).await };
            let watch_stays_open = async {
                health.opened.notified().await;
                sleep(OPEN_LONG_ENOUGH).await;
            };
            tokio::select! {
                biased;
                event = self.events.next() => break event?,
                () = list_is_overdue, if self.listing_since.is_some() => break Err(self.end_list()),
                () = watch_stays_open, if self.failing_since.is_some() => self.recover(),
            }
        };
        match &event {
            Ok(Event::Init) => self.listing_since = Some(Instant::now()),
            Ok(Event::InitApply(_)) => {}
            Ok(Event::InitDone) => {
                let took = self.listing_since.take().map_or(Duration::ZERO, |at| at.elapsed());
                let usual = self.health.lease.unwrap_or(LIST_DEADLINE);
                *self.health.list_deadline.lock() = usual.max(2 * took);
            }
            Ok(Event::Apply(_) | Event::Delete(_)) => self.recover(),
            Err(error) => self.fail(error),
        }
        Some(event)
    }

    /// Gives up on a list that has been silent for too long.
    fn end_list(&mut self) -> watcher::Error {
        let waited = self.health.list_deadline();
        *self.health.list_deadline.lock() = 2 * waited;
        self.failing_since.get_or_insert(Instant::now() - waited);
        self.events = (self.start)();
        watcher::Error::InitialListFailed(no_reply(waited))
    }

    fn recover(&mut self) {
        if self.failing_since.take().is_some() {
            self.backoff.reset();
            self.health.stalled.send_replace(false);
        }
    }

    fn fail(&mut self, error: &watcher::Error) {
        let now = Instant::now();
        // No replica works until its watch is back, and such a try costs the server next to nothing.
        let pause = if self.health.lease.is_some() && found_no_server(error) {
            Duration::from_millis(fastrand::u64(1000..2000))
        } else {
            self.backoff.next().unwrap_or_default()
        };
        let mut resume_at = now + pause;
        // After one event that does not parse, the watch goes on.
        if !matches!(error, watcher::Error::WatchFailed(kube::Error::SerdeError(_))) {
            let since = *self.failing_since.get_or_insert(now);
            match self.health.patience().map(|patience| since + patience) {
                Some(verdict) if verdict <= now => _ = self.health.stalled.send_replace(true),
                // Try once more in time, so that the verdict is neither late nor on old evidence.
                Some(verdict) => resume_at = resume_at.min(verdict),
                None => {}
            }
        }
        self.resume_at = Some(resume_at);
    }
}

/// Whether a watch request got no answer, or a proxy's.
fn found_no_server(error: &watcher::Error) -> bool {
    match error {
        watcher::Error::WatchStartFailed(kube::Error::Api(status)) => {
            matches!(status.code, 502..=504)
        }
        error => matches!(error, watcher::Error::WatchStartFailed(_)),
    }
}

pub fn no_reply(waited: Duration) -> kube::Error {
    kube::Error::Service(format!("no reply in {waited:?}").into())
}
