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
use tokio::time::{Instant, sleep, sleep_until};

use super::state::{Success, WatchState};

pub type Events<K> = BoxStream<'static, watcher::Result<Event<K>>>;

/// A watch that is refused in its first event has not worked.
const OPEN_LONG_ENOUGH: Duration = Duration::from_secs(1);

/// The events of the watcher that `start` makes, with a backoff after errors and a deadline on lists.
pub fn retrying<K: Send + 'static, S>(
    state: Arc<WatchState>,
    list_shows: Success,
    mut start: impl FnMut() -> S + Send + 'static,
) -> Events<K>
where
    S: Stream<Item = watcher::Result<Event<K>>> + Send + 'static,
{
    let retrying = Retrying {
        events: start().boxed(),
        start: Box::new(move || start().boxed()),
        state,
        backoff: DefaultBackoff::default(),
        list_shows,
        has_failed: false,
        was_gone: false,
        listing_since: None,
        resume_at: None,
    };
    stream::unfold(retrying, |mut retrying| async { Some((retrying.next().await?, retrying)) })
        .boxed()
}

struct Retrying<K> {
    events: Events<K>,
    start: Box<dyn FnMut() -> Events<K> + Send>,
    state: Arc<WatchState>,
    backoff: DefaultBackoff,
    list_shows: Success,
    /// These two count from when a watch last worked.
    has_failed: bool,
    was_gone: bool,
    listing_since: Option<Instant>,
    resume_at: Option<Instant>,
}

impl<K> Retrying<K> {
    async fn next(&mut self) -> Option<watcher::Result<Event<K>>> {
        if let Some(time) = self.resume_at.take() {
            sleep_until(time).await;
        }
        let event = loop {
            let state = &self.state;
            let list_is_overdue = async { sleep(state.list_deadline()).await };
            let watch_stays_open = async {
                state.opened.notified().await;
                sleep(OPEN_LONG_ENOUGH).await;
            };
            tokio::select! {
                biased;
                event = self.events.next() => break event?,
                () = list_is_overdue, if self.listing_since.is_some() => break Err(self.end_list()),
                () = watch_stays_open, if self.has_failed || state.failure.lock().is_some() => self.recover(),
            }
        };
        match &event {
            Ok(Event::Init) => self.listing_since = Some(Instant::now()),
            Ok(Event::InitApply(_)) => self.state.succeed(Success::Page),
            Ok(Event::InitDone) => {
                let took = self.listing_since.take().map_or(Duration::ZERO, |at| at.elapsed());
                self.state.allow_lists_twice(took);
                self.state.succeed(self.list_shows);
            }
            Ok(Event::Apply(_) | Event::Delete(_)) => self.recover(),
            Err(error) => self.fail(error),
        }
        Some(event)
    }

    /// Gives up on a list that has been silent for too long.
    fn end_list(&mut self) -> watcher::Error {
        let waited = self.state.list_deadline();
        self.state.allow_lists_twice(waited);
        self.state.fail(Instant::now() - waited, String::new(), Success::List);
        self.events = (self.start)();
        watcher::Error::InitialListFailed(no_reply(waited))
    }

    fn recover(&mut self) {
        self.state.succeed(Success::Watch);
        self.was_gone = false;
        if std::mem::take(&mut self.has_failed) {
            self.backoff.reset();
        }
    }

    fn fail(&mut self, error: &watcher::Error) {
        let now = Instant::now();
        // No replica works until its watch is back, and such a try costs the server next to nothing.
        let pause = if self.state.lease().is_some() && found_no_server(error) {
            Duration::from_millis(fastrand::u64(1000..2000))
        } else {
            self.backoff.next().unwrap_or_default()
        };
        let mut resume_at = now + pause;
        self.has_failed = true;
        let ends_with = match error {
            // Routine for a watch that has worked: its revision was compacted, so it lists again.
            watcher::Error::WatchError(status) if status.code == 410 && !self.was_gone => {
                self.was_gone = true;
                // The server has taken a watch request, so an earlier failure to open one lacks only data.
                if !self.state.stalled.get() {
                    self.state.let_failure_end_with(Success::Page);
                }
                Success::Page
            }
            watcher::Error::InitialListFailed(_) => Success::List,
            _ => Success::Watch,
        };
        // After one event that does not parse, the watch goes on.
        if !matches!(error, watcher::Error::WatchFailed(kube::Error::SerdeError(_))) {
            let since = self.state.fail(now, error.to_string(), ends_with);
            match self.state.patience().map(|patience| since + patience) {
                Some(verdict) if verdict <= now => self.state.stalled.set(true),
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
