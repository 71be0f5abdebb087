//! A program with a runtime of its own. So it has its own clock, runs only when it is told to, and
//! stops with all of its tasks when it is dropped.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::runtime::Runtime;
use tokio::time::{Instant, advance, timeout};

pub struct Process<'a, T> {
    /// `None` once it has ended.
    main: Option<LocalBoxFuture<'a, thread::Result<T>>>,
    pub runtime: Runtime,
}

impl<'a, T> Process<'a, T> {
    /// `runtime` has a paused clock and one thread.
    pub fn new(runtime: Runtime, main: impl Future<Output = T> + 'a) -> Self {
        Self { main: Some(AssertUnwindSafe(main).catch_unwind().boxed_local()), runtime }
    }

    pub fn now(&self) -> Instant {
        let _clock = self.runtime.enter();
        Instant::now()
    }

    /// Runs for `time`, or until `interrupt` is ready. Returns how the program ended, if it has
    /// done so now. Its other tasks can be run after that.
    pub fn run(&mut self, time: Duration, interrupt: impl Future) -> Option<thread::Result<T>> {
        let main = async {
            match &mut self.main {
                Some(main) => main.await,
                None => pending().await,
            }
        };
        let ended = self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = interrupt => None,
                ended = timeout(time, main) => ended.ok(),
            }
        });
        if ended.is_some() {
            self.drop_main();
        }
        ended
    }

    /// Moves its clock as if it had been stopped for `time`.
    pub fn skip(&self, time: Duration) {
        if !time.is_zero() {
            self.runtime.block_on(advance(time));
        }
    }

    /// Its destructors may spawn, or read the clock.
    fn drop_main(&mut self) {
        let _runtime = self.runtime.enter();
        self.main = None;
    }
}

impl<T> Drop for Process<'_, T> {
    fn drop(&mut self) {
        self.drop_main();
    }
}
