//! Loom behind parking_lot's interface, and the way to run a model.

use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, PoisonError};
use std::task::{Context, Poll, Waker};

pub(crate) use loom::sync::MutexGuard;
pub(crate) use loom::sync::atomic::AtomicUsize;
pub(crate) use loom::thread::JoinHandle;

/// The stack size of a model's thread, in words.
const STACK: usize = 0x4000;

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) type BriefMutex<T> = Mutex<T>;
pub(crate) type BriefMutexGuard<'a, T> = MutexGuard<'a, T>;

/// One pause shows all that more would, with fewer interleavings.
#[derive(Default)]
pub(crate) struct SpinWait {
    is_spent: bool,
}

impl SpinWait {
    pub(crate) fn are_cores_busy() -> bool {
        false
    }

    pub(crate) fn pause(&mut self) -> bool {
        !std::mem::replace(&mut self.is_spent, true)
    }
}

/// A task is a thread of the model.
pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    loom::thread::spawn(|| loom::future::block_on(task))
}

/// More would make more tasks than loom has threads.
pub(crate) fn runtime_threads() -> usize {
    1
}

/// Runs `scenario` under every interleaving.
pub(crate) fn model(scenario: impl Fn() + Send + Sync + 'static) {
    check(None, scenario);
}

/// Runs `scenario` under every interleaving that has at most `preemptions` forced switches.
pub(crate) fn bounded_model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    check(Some(preemptions), scenario);
}

fn check(preemption_bound: Option<usize>, scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemption_bound;
    let scenario = Arc::new(scenario);
    builder.check(move || {
        crate::time::manual::reset();
        // The stack of loom's first thread is too small for an unoptimised build to make a queue on.
        let (thread, scenario) = (loom::thread::Builder::new().stack_size(STACK), scenario.clone());
        thread
            .spawn(move || scenario())
            .expect("loom has a thread")
            .join()
            .expect("it does not panic");
    });
}

/// Polls once with a waker that does nothing, which makes a future join its wait queue.
pub(crate) fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Runs `work` on another thread, with its own clone of a handle.
pub(crate) fn beside<H: Clone + 'static, R: 'static>(
    handle: &H,
    work: impl FnOnce(H) -> R + 'static,
) -> JoinHandle<R> {
    let handle = handle.clone();
    loom::thread::spawn(move || work(handle))
}
