//! Short-lived controllers that share a lock, a throttle and limits, and wait in every way that users write.
//!
//! A wake-up from another thread can land between a poll and the queue's look at what the run waits for.
//! These queues have no timeout and nobody aborts their tasks, so nothing would mend one that is lost.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join_all, pending, select};
use keylane::{
    Action, Adaptive, AdaptiveLimit, AddOptions, Backoff, Batcher, Item, KeyedMutex, Priority,
    ProvisioningLimit, Rate, SingleFlight, Throttle, WorkQueue,
};
use tokio::task::{JoinSet, yield_now};
use tokio::time::timeout;

use crate::shapes::{Waiter, reply_from_another_task};
use crate::watch::{Inside, Room, ensure, work};

/// How many controllers run at a time.
pub const CONTROLLERS: usize = 3;
const KEYS: usize = 12;
const SLOTS: usize = 2;
const ADAPTIVE_CALLS: usize = 2;
const MILLISECOND: Duration = Duration::from_millis(1);
/// Less than a queue gives an unknown wait, which would hide a lost wake-up.
const PATIENCE: Duration = Duration::from_secs(25);

/// What the controllers share, for the whole soak.
pub struct Shared {
    locks: (KeyedMutex<usize>, [Room; 2]),
    throttle: Throttle<()>,
    adaptive: (AdaptiveLimit<()>, Room),
    permits: (ProvisioningLimit<()>, Room),
    slots: (ProvisioningLimit<usize>, Room),
    /// What a listing shows.
    operations: [AtomicBool; CONTROLLERS * KEYS],
    flights: SingleFlight<(), ()>,
    batcher: Batcher<(), (), ()>,
    runs: AtomicU64,
}

impl Default for Shared {
    fn default() -> Self {
        let adaptive = AdaptiveLimit::new(Adaptive::between(1, ADAPTIVE_CALLS)).unwrap();
        Self {
            locks: Default::default(),
            throttle: Throttle::new(Rate::bucket(8, MILLISECOND, 4)).unwrap(),
            adaptive: (adaptive, Room::default()),
            permits: (ProvisioningLimit::new(1), Room::default()),
            slots: (ProvisioningLimit::new(SLOTS), Room::default()),
            operations: [const { AtomicBool::new(false) }; CONTROLLERS * KEYS],
            flights: SingleFlight::new(),
            batcher: Batcher::new(4, |(), items| reply_from_another_task().map(|()| items))
                .unwrap(),
            runs: AtomicU64::new(0),
        }
    }
}

impl Shared {
    pub fn runs(&self) -> u64 {
        self.runs.load(SeqCst)
    }

    /// An operation shows before the run that was admitted ends, so this needs no grace.
    pub fn sync(&self) {
        let listing = self.slots.0.begin_sync();
        let keys = 0..self.operations.len();
        listing.finish(keys.filter(|&key| self.operations[key].load(SeqCst)), Duration::ZERO);
    }

    fn end_operation(&self, key: usize) -> bool {
        let had_one = self.operations[key].load(SeqCst);
        if had_one {
            ensure(self.slots.0.holds(&key), "a sync frees no slot that is in use");
            // From the moment that listings leave it out, its slot may go to another.
            self.slots.1.leave();
            self.operations[key].store(false, SeqCst);
            self.slots.0.release(&key);
        }
        had_one
    }

    pub async fn settle(&self) {
        let limits_in_use = || {
            let (slots, permits) = (&self.slots.0, &self.permits.0);
            slots.in_use() + slots.waiting() + permits.in_use() + permits.waiting()
        };
        // A parked future that is being polled on another thread goes a moment after its queue.
        while limits_in_use() > 0 || !self.batcher.is_empty() {
            yield_now().await;
        }
        ensure(self.locks.0.is_empty() && self.flights.is_empty(), "no lane is left");
        self.slots.0.check_invariants();
        self.throttle.check_invariants();
    }
}

struct Controller {
    shared: Arc<Shared>,
    queue: WorkQueue<usize>,
    /// Whether a run may wait and keep its worker, so that the queue may let one more go on.
    may_block: bool,
    most_at_work: usize,
    at_work: Room,
    /// Odd from the return of a `pause` to the call of `resume`.
    pauses: AtomicUsize,
    may_cut_work: AtomicBool,
}

/// Runs one controller from its start to its shutdown. `index` tells it from those beside it.
pub async fn play(shared: &Arc<Shared>, index: usize) {
    let (concurrency, runner) = (fastrand::usize(1..=3), fastrand::u8(..3));
    let queue = WorkQueue::builder().concurrency(concurrency).fair_by(|key| key % 3);
    let queue = queue.backoff(Backoff::exponential(MILLISECOND, MILLISECOND)).build().unwrap();
    let may_block = fastrand::bool();
    let controller = Arc::new(Controller {
        shared: shared.clone(),
        queue,
        may_block,
        most_at_work: concurrency + usize::from(may_block),
        at_work: Room::default(),
        pauses: AtomicUsize::new(0),
        may_cut_work: AtomicBool::new(false),
    });
    let (queue, keys) = (&controller.queue, index * KEYS..(index + 1) * KEYS);
    let server = tokio::spawn(serve(controller.clone(), runner));

    let life = async {
        for key in keys.clone() {
            let priority = [Priority::Low, Priority::Normal, Priority::High][fastrand::usize(..3)];
            queue.add_with(key, AddOptions::new().priority(priority));
            controller.disturb().await;
        }
        match fastrand::u8(..6) {
            0 => queue.close(),
            1 => queue.drain().await,
            2 => {
                controller.may_cut_work.store(true, SeqCst);
                queue.abort().await;
            }
            _ => {
                queue.idle().await;
                queue.close();
            }
        }
        ensure(server.await.is_ok(), "a queue's task does not panic");
    };
    if timeout(PATIENCE, life).await.is_err() {
        for (key, explanation) in keys.clone().filter_map(|key| Some((key, queue.explain(&key)?))) {
            eprintln!("key {key} is {explanation}");
        }
        ensure(false, "no wake-up is lost, and no shutdown hangs");
    }
    queue.check_invariants();
    keys.for_each(|key| _ = shared.end_operation(key));
}

async fn serve(controller: Arc<Controller>, runner: u8) {
    let (queue, for_handler) = (&controller.queue, controller.clone());
    let handler = move |key| {
        let controller = for_handler.clone();
        async move { controller.reconcile(key, None).await }
    };
    match runner {
        0 => queue.run(handler).await,
        1 => queue.run_owned(handler).await,
        _ => {
            let mut tasks = JoinSet::new();
            while let Some(mut item) = queue.get().await {
                let controller = controller.clone();
                tasks.spawn(async move {
                    let run = controller.reconcile(*item.key(), Some(&mut item));
                    let action = AssertUnwindSafe(run).catch_unwind().await;
                    item.finish(action.unwrap_or_else(|_| Action::retry()));
                });
            }
            tasks.join_all().await;
        }
    }
}

/// What one run has done so far.
struct Run<'a> {
    controller: &'a Controller,
    /// Shared by the calls that it has in flight.
    at_work: Mutex<Weak<Inside<'a>>>,
    has_worked: AtomicBool,
    is_first_poll: AtomicBool,
}

impl Controller {
    async fn disturb(&self) {
        match fastrand::u8(..8) {
            0 => {
                self.queue.pause();
                self.pauses.fetch_add(1, SeqCst);
                reply_from_another_task().await;
                self.pauses.fetch_add(1, SeqCst);
                self.queue.resume();
            }
            1..4 => yield_now().await,
            _ => {}
        }
    }

    fn waiter<'a>(&'a self, item: Option<&'a mut Item<usize>>) -> Waiter<'a> {
        Waiter { queue: &self.queue, may_block: self.may_block, item }
    }

    async fn reconcile(&self, key: usize, item: Option<&mut Item<usize>>) -> Action {
        self.shared.runs.fetch_add(1, SeqCst);
        if self.shared.end_operation(key) {
            return Action::done();
        }
        let run = Run {
            controller: self,
            at_work: Mutex::default(),
            has_worked: false.into(),
            is_first_poll: true.into(),
        };
        let mut waiter = self.waiter(item);
        if fastrand::u8(..3) == 0 {
            return run.provision(key, &mut waiter).await;
        }

        let mut steps = pin!(async {
            for _ in 0..fastrand::u8(1..=3) {
                if waiter.may_block_outside() && fastrand::u8(..3) == 0 {
                    let branch = || async { run.step(&mut self.waiter(None)).await };
                    join_all((0..3).map(|_| branch())).await;
                } else {
                    run.step(&mut waiter).await;
                }
            }
        });
        let mut end = End { run: &run, is_cancelled: false };
        poll_fn(|cx| {
            end.is_cancelled = false;
            let polled = steps.as_mut().poll(cx);
            end.is_cancelled = polled.is_pending();
            run.is_first_poll.store(false, SeqCst);
            polled
        })
        .await;
        Action::done()
    }
}

struct End<'a, 'b> {
    run: &'a Run<'b>,
    is_cancelled: bool,
}

impl Drop for End<'_, '_> {
    fn drop(&mut self) {
        let is_cut = self.is_cancelled && self.run.has_worked.load(SeqCst);
        let may_be_cut = self.run.controller.may_cut_work.load(SeqCst);
        ensure(!is_cut || may_be_cut, "only an abort cuts a run that has made a call");
    }
}

impl Run<'_> {
    /// A queue cannot see a call that is answered at once. Nor can it see one beside a wait, if that call
    /// is pending only during the run's first poll.
    async fn call(&self) {
        let Controller { at_work, most_at_work, .. } = self.controller;
        let _at_work = {
            let mut shared = self.at_work.lock().unwrap();
            let enter = || Arc::new(at_work.enter(1, *most_at_work, "the concurrency holds"));
            let inside = shared.upgrade().unwrap_or_else(enter);
            *shared = Arc::downgrade(&inside);
            inside
        };
        let mut reply = pin!(reply_from_another_task());
        poll_fn(|cx| {
            let polled = reply.as_mut().poll(cx);
            let may_be_missed = self.controller.may_block && self.is_first_poll.load(SeqCst);
            self.has_worked.fetch_or(polled.is_pending() && !may_be_missed, SeqCst);
            polled
        })
        .await;
        work().await;
    }

    async fn outside_any_pause<T>(&self, budget: impl Future<Output = T>) -> T {
        let mut budget = pin!(budget);
        poll_fn(|cx| {
            let before = self.controller.pauses.load(SeqCst);
            let polled = budget.as_mut().poll(cx);
            let was_paused = before % 2 == 1 && before == self.controller.pauses.load(SeqCst);
            ensure(polled.is_pending() || !was_paused, "no run passes a budget in a pause");
            polled
        })
        .await
    }

    /// One wait, and the call that it was for.
    async fn step(&self, waiter: &mut Waiter<'_>) {
        let Shared { locks, throttle, adaptive, permits, flights, batcher, .. } =
            &*self.controller.shared;
        match fastrand::u8(..8) {
            0 => {
                let lock = fastrand::usize(..2);
                let _guard = waiter.wait(|| locks.0.lock(lock)).await;
                let _inside = locks.1[lock].enter(1, 1, "a key has one holder");
                self.call().await;
            }
            // A waiter that has been overtaken at either budget keeps its worker.
            1 if waiter.may_block => {
                waiter.wait_for_several(|| self.outside_any_pause(throttle.acquire(()))).await;
                self.call().await;
            }
            2 if waiter.may_block => {
                let permit = waiter.wait(|| self.outside_any_pause(adaptive.0.acquire(()))).await;
                let inside = adaptive.1.enter(1, ADAPTIVE_CALLS, "an adaptive limit's bound holds");
                self.call().await;
                drop(inside);
                permit.succeeded();
            }
            3 => {
                let _permit = waiter.wait(|| permits.0.acquire()).await;
                let _inside = permits.1.enter(1, 1, "the limit is hard");
                self.call().await;
            }
            4 if waiter.may_block => waiter.wait_for_several(|| flights.run((), self.call())).await,
            4 => waiter.aside(flights.run((), self.call())).await,
            5 => {
                let submit = || async {
                    self.has_worked.store(true, SeqCst);
                    ensure(batcher.submit((), ()).await.is_ok(), "a batch is served");
                };
                waiter.wait_for_several(submit).await;
            }
            6 => waiter.wait_for_several(reply_from_another_task).await,
            _ => self.call().await,
        }
    }

    async fn provision(&self, key: usize, waiter: &mut Waiter<'_>) -> Action {
        let Controller { shared, queue, .. } = self.controller;
        let (slots, room) = &shared.slots;
        if waiter.item.is_some() {
            // A limit sees an item only inside its `step_aside`, and no shutdown cancels an item.
            let slot = || async {
                tokio::select! {
                    () = slots.wait_for_slot(key) => true,
                    () = queue.closed() => false,
                }
            };
            if !waiter.wait(slot).await {
                return Action::retry();
            }
        } else if fastrand::bool() {
            waiter.wait(|| slots.wait_for_slot(key)).await;
        } else if let Err(ticket) = slots.admit(key) {
            return match fastrand::u8(..3) {
                0 => Action::wait_for(timeout(MILLISECOND, ticket)),
                1 => Action::wait_for(select(ticket, pending::<()>())),
                _ => Action::wait_for(ticket),
            };
        }

        /// Starts the operation however the run ends, since a call that was sent may have taken effect.
        struct Operation<'a>(&'a AtomicBool);

        impl Drop for Operation<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }

        std::mem::forget(room.enter(1, SLOTS, "the limit is hard, whenever it is synced"));
        let _operation = Operation(&shared.operations[key]);
        self.call().await;
        Action::advance()
    }
}
