//! What may cross threads.

use std::error::Error;
use std::fmt::Debug;

use keylane::*;

fn shareable<T: Send + Sync + Debug + Unpin + 'static>() {}
fn sendable(_: impl Send) {}
fn detached(_: impl Future + Send + 'static) {}
fn error<T: Error + Send + Sync + 'static>() {}

#[test]
fn handles_values_and_futures_are_send() {
    shareable::<(WorkQueue<String>, WorkQueueBuilder<String>, Item<String>, Action)>();
    shareable::<(AddOptions, Priority, KeyState, KeyStatus, QueueStats, Backoff, Jitter)>();
    error::<Refused<String>>();
    shareable::<(Explanation, LastRun, Cause, QueueSnapshot<String>, RunEnd<'_, String>)>();
    error::<NotRun>();
    error::<ConfigError>();

    let queue = WorkQueue::<String>::new();
    sendable((queue.get(), queue.idle(), queue.closed()));
    sendable(queue.run(|_| async { Ok::<_, Box<dyn Error>>(Action::done()) }));
    detached(queue.add_and_wait(String::new()));
    detached(queue.run_owned(|_| async { Action::done() }));
    detached(superseded());
    detached(queue.drain());
    detached(queue.abort());
}
