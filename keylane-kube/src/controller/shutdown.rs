//! Shutdown on the process's signals.

use std::io;

use futures::{Stream, StreamExt, stream};
use keylane::WorkQueue;
use tokio::signal;

use crate::ObjectKey;

/// Closes the queue at the first signal, and aborts its handlers at the second.
pub(super) async fn obey_signals(queue: &WorkQueue<ObjectKey>) -> io::Result<()> {
    let mut signals = listen()?;
    signals.next().await;
    tracing::info!("shutting down once the running reconciles end; signal again to cancel them");
    queue.close();
    signals.next().await;
    tracing::info!("cancelling the running reconciles");
    queue.abort().await;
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
