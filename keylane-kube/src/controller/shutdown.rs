//! Stopping a controller: gracefully, at a deadline, or on the process's signals.

use std::future::pending;
use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{Stream, StreamExt, stream};
use tokio::signal;
use tokio_util::sync::CancellationToken;

use super::dispatch::Dispatcher;
use super::handle::Handle;
use super::object::Object;
use super::sleep::sleep;
use crate::Error;

/// What starts the shutdown of a controller, or of those of a manager.
#[derive(Default)]
pub(super) struct Triggers {
    pub futures: Vec<BoxFuture<'static, ()>>,
    pub on_signal: bool,
}

impl Triggers {
    pub async fn obey(self, handles: &[Handle]) -> Result<(), Error> {
        let signals = async {
            if self.on_signal {
                obey_signals(handles).await.map_err(Error::Signals)?;
            }
            Ok(())
        };
        let futures = async {
            if FuturesUnordered::from_iter(self.futures).next().await.is_some() {
                handles.iter().for_each(Handle::shutdown);
            }
            Ok(())
        };
        tokio::try_join!(signals, futures).map(drop)
    }
}

/// Once a shutdown has begun, closes the queue after the last runs that are owed, and cancels what
/// still runs after `timeout`.
pub(super) async fn wind_down<K: Object>(
    dispatcher: &Dispatcher<K>,
    handle: &Handle,
    cancel_reconciles: &CancellationToken,
    timeout: Option<Duration>,
) {
    handle.shutting_down().await;
    let close = async {
        if dispatcher.ownership().has_cleanups() {
            dispatcher.keep_only_last_runs();
            dispatcher.queue.resume();
            let cancel_those_aside = async {
                until_all_aside(dispatcher).await;
                cancel_reconciles.cancel();
                pending().await
            };
            tokio::select! {
                biased;
                () = dispatcher.ownership().until_no_cleanups() => {}
                never = cancel_those_aside => never,
            }
        }
        dispatcher.queue.close();
    };
    tokio::join!(close, abort_when_overdue(std::slice::from_ref(handle), timeout));
}

pub(super) async fn abort_when_overdue(handles: &[Handle], timeout: Option<Duration>) {
    if let Some(timeout) = timeout {
        sleep(timeout).await;
        tracing::warn!(?timeout, "the shutdown is overdue: cancelling what still runs");
        handles.iter().for_each(Handle::abort);
    }
}

/// Closing the queue would cancel the reconciles that stand aside, but it has to stay open for the
/// last runs, which may be waiting for just those. The queue tells only how many runs stand aside,
/// so this waits until all do.
async fn until_all_aside<K: Object>(dispatcher: &Dispatcher<K>) {
    loop {
        let stats = dispatcher.queue.stats();
        if stats.running == stats.aside {
            return;
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Shuts down at the first signal, and aborts at the second.
async fn obey_signals(handles: &[Handle]) -> io::Result<()> {
    let mut signals = listen()?;
    signals.next().await;
    tracing::info!("shutting down once the running reconciles end; signal again to cancel them");
    handles.iter().for_each(Handle::shutdown);
    signals.next().await;
    tracing::info!("cancelling the running reconciles");
    handles.iter().for_each(Handle::abort);
    Ok(())
}

#[cfg(unix)]
fn listen() -> io::Result<impl Stream<Item = ()> + Unpin> {
    use signal::unix::{SignalKind, signal};

    let arrivals =
        |kind| signal(kind).map(|mut kind| stream::poll_fn(move |cx| kind.poll_recv(cx)));
    Ok(stream::select(arrivals(SignalKind::interrupt())?, arrivals(SignalKind::terminate())?))
}

#[cfg(windows)]
fn listen() -> io::Result<impl Stream<Item = ()> + Unpin> {
    let mut ctrl_c = signal::windows::ctrl_c()?;
    Ok(stream::poll_fn(move |cx| ctrl_c.poll_recv(cx)))
}
