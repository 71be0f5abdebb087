//! Ends the turn of one runtime as soon as it has given another something to do.
//!
//! Otherwise its paused clock would jump to its next timer, such as the timeout of a request that the other
//! has had no chance to answer.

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
pub type Player = Option<usize>;

#[derive(Default)]
pub struct Turns {
    players: Mutex<BTreeMap<Player, (Arc<MainWaker>, RuntimeMetrics)>>,
    /// How many were waiting for the others when the present turn began.
    earlier_wake_ups: AtomicUsize,
    interrupt: Notify,
}

impl Turns {
    pub fn add(self: &Arc<Self>, player: Player) -> (Runtime, Arc<MainWaker>) {
        let (turns, main) = (Arc::downgrade(self), Arc::<MainWaker>::default());
        let mut builder = Builder::new_current_thread();
        builder.enable_all().start_paused(true).on_thread_park(move || {
            turns
                .upgrade()
                .filter(|it| it.has_woken_other_than(player))
                .inspect(|it| it.interrupt());
        });
        let runtime = builder.build().expect("a runtime for a trial");
        self.players.lock().insert(player, (main.clone(), runtime.metrics()));
        (runtime, main)
    }

    pub fn remove(&self, player: Player) {
        self.players.lock().remove(&player);
    }

    fn has_woken_other_than(&self, own: Player) -> bool {
        self.wake_ups_of_others(own) > self.earlier_wake_ups.load(Ordering::Relaxed)
    }

    fn wake_ups_of_others(&self, own: Player) -> usize {
        let players = self.players.lock();
        let others = players.iter().filter(|it| *it.0 != own).map(|it| it.1);
        others
            .map(|(main, tasks)| {
                usize::from(main.is_woken.load(Ordering::Relaxed)) + tasks.global_queue_depth()
            })
            .sum()
    }

    pub fn interrupt(&self) {
        self.interrupt.notify_waiters();
    }

    /// Ends when the turn should.
    pub fn begin(&self, player: Player) -> Notified<'_> {
        self.earlier_wake_ups.store(self.wake_ups_of_others(player), Ordering::Relaxed);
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
