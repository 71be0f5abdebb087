//! Ends the time slice of one runtime as soon as it has given another something to do.
//!
//! Otherwise its paused clock would jump to its next timer, such as the timeout of a request that
//! the other has had no chance to answer.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};

use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime, RuntimeMetrics};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// The number of a process, or `None` for the scenario and the server.
pub type RuntimeId = Option<usize>;

#[derive(Default)]
pub struct Scheduler {
    runtimes: Mutex<BTreeMap<RuntimeId, (Arc<MainWaker>, RuntimeMetrics)>>,
    /// How many wake-ups the other runtimes had pending when the present slice began.
    earlier_wake_ups: AtomicUsize,
    interrupt: Notify,
}

impl Scheduler {
    pub fn add(self: &Arc<Self>, id: RuntimeId) -> (Runtime, Arc<MainWaker>) {
        let (scheduler, main) = (Arc::downgrade(self), Arc::<MainWaker>::default());
        let mut builder = Builder::new_current_thread();
        builder.enable_all().start_paused(true).on_thread_park(move || {
            scheduler
                .upgrade()
                .filter(|it| it.has_woken_other_than(id))
                .inspect(|it| it.interrupt());
        });
        let runtime = builder.build().expect("a runtime for a trial");
        self.runtimes.lock().insert(id, (main.clone(), runtime.metrics()));
        (runtime, main)
    }

    pub fn remove(&self, id: RuntimeId) {
        self.runtimes.lock().remove(&id);
    }

    fn has_woken_other_than(&self, own: RuntimeId) -> bool {
        self.wake_ups_of_others(own) > self.earlier_wake_ups.load(Ordering::Relaxed)
    }

    fn wake_ups_of_others(&self, own: RuntimeId) -> usize {
        let runtimes = self.runtimes.lock();
        let others = runtimes.iter().filter(|it| *it.0 != own).map(|it| it.1);
        others
            .map(|(main, tasks)| {
                usize::from(main.is_woken.load(Ordering::Relaxed)) + tasks.global_queue_depth()
            })
            .sum()
    }

    pub fn interrupt(&self) {
        self.interrupt.notify_waiters();
    }

    /// Ends when the slice should.
    pub fn begin(&self, id: RuntimeId) -> Notified<'_> {
        self.earlier_wake_ups.store(self.wake_ups_of_others(id), Ordering::Relaxed);
        self.interrupt.notified()
    }
}

/// Tells whether a runtime's main future has been woken. That is no task, so the runtime does not.
#[derive(Default)]
pub struct MainWaker {
    is_woken: AtomicBool,
    runtime: AtomicWaker,
    has_ended: AtomicBool,
}

impl MainWaker {
    pub async fn run<T>(self: Arc<Self>, main: impl Future<Output = T>) -> T {
        let (mut main, waker) = (pin!(main), Waker::from(self.clone()));
        let output = poll_fn(|cx| {
            self.runtime.register(cx.waker());
            self.is_woken.store(false, Ordering::Relaxed);
            main.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await;
        self.has_ended.store(true, Ordering::Relaxed);
        self.is_woken.store(false, Ordering::Relaxed);
        output
    }
}

impl Wake for MainWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(!self.has_ended.load(Ordering::Relaxed), Ordering::Relaxed);
        self.runtime.wake();
    }
}
