//! Loom models. Each runs under every interleaving, unless it states a bound on preemptions.
//!
//! A lost wake-up leaves a thread blocked for good, which loom reports as a deadlock.

mod pool;
mod provisioning;
mod throttle;

use loom::thread::{self, JoinHandle};

/// Runs `work` on another thread, with its own clone of a handle.
fn beside<H: Clone + 'static, R: 'static>(
    handle: &H,
    work: impl FnOnce(H) -> R + 'static,
) -> JoinHandle<R> {
    let handle = handle.clone();
    thread::spawn(move || work(handle))
}
