//! The items that wait for a batch, in a queue for each key.
//!
//! # Invariants
//!
//! - A key has at most one driver that can make a call. A driver is replaced only before its call or after it.
//! - No item is left without a driver. Whoever leaves a queue without one calls `ensure_driver`, which starts the
//!   next driver or removes the empty queue. It finds the queue empty and removes it under one hold of the mutex,
//!   so an item that is submitted meanwhile is not removed with it.
//! - A driver is spawned outside the mutex, since a spawn can drop the task, whose `Drop` takes the mutex.

use std::hash::{BuildHasher, Hash};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::error::BatchError;
use super::key_queue::{KeyQueue, PendingItem, Step};
use super::reply;
use super::runtime::Runtime;
use crate::DefaultHashBuilder;
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::sync::Mutex;
use crate::sync::reentry::CallId;
use crate::time::{Clock, Tick};

type CallFuture<R> = Pin<Box<dyn Future<Output = Vec<R>> + Send>>;
type Call<K, T, R> = Box<dyn Fn(K, Vec<T>) -> CallFuture<R> + Send + Sync>;
/// Starts the driver for one batch. It is stored because a destructor has none of the bounds that a
/// spawn needs.
pub(super) type SpawnDriver<K, T, R> = fn(&Runtime, Arc<Backlog<K, T, R>>, Address, WaiterId);

pub(super) struct Backlog<K, T, R> {
    /// One mutex is enough: it is held for far less time than a backend call takes.
    by_key: Mutex<AddressedMap<K, KeyQueue<T, R>>>,
    hasher: DefaultHashBuilder,
    max_batch: usize,
    linger: Duration,
    spawn_driver: SpawnDriver<K, T, R>,
    pub(super) clock: Clock,
    pub(super) call: Call<K, T, R>,
}

impl<K, T, R> Backlog<K, T, R> {
    pub(super) fn new<F, Fut>(
        max_batch: usize,
        linger: Duration,
        spawn_driver: SpawnDriver<K, T, R>,
        call: F,
    ) -> Self
    where
        F: Fn(K, Vec<T>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Vec<R>> + Send + 'static,
    {
        Self {
            by_key: Mutex::new(AddressedMap::new()),
            hasher: DefaultHashBuilder::default(),
            max_batch,
            linger,
            spawn_driver,
            clock: Clock::new(),
            call: Box::new(move |key, items| Box::pin(call(key, items))),
        }
    }

    /// Queues `item`. Panics if the key has no queue and the caller no runtime.
    pub(super) fn submit(
        self: &Arc<Self>,
        key: K,
        item: T,
        runtime: Option<Runtime>,
    ) -> Submission<'_, K, T, R>
    where
        K: Hash + Eq,
    {
        let hash = self.hasher.hash_one(&key);
        let (sender, reply) = reply::channel();
        let (due, mut unused_key) = (self.clock.now().after(self.linger), Some(key));

        let mut wakeups = Wakeups::default();
        let mut by_key = self.by_key.lock();
        let known = by_key.find(hash, |other| Some(other) == unused_key.as_ref()).map(|it| it.0);
        let address = known.unwrap_or_else(|| {
            let runtime = runtime.clone().expect("`Batcher::submit` needs a tokio runtime");
            let key = unused_key.take().expect("a key is stored once");
            by_key.insert(hash, key, KeyQueue::new(self.max_batch, runtime))
        });
        let queue = &mut by_key[address];
        let runtime = runtime.unwrap_or_else(|| queue.first_runtime.clone());
        let id = queue.push(PendingItem { item, reply: sender, runtime, due });
        queue.take_due_waker().into_iter().for_each(|driver| wakeups.push(driver));
        let needs_driver = queue.needs_driver();
        drop(by_key);

        // From here a panic in the key's `Drop` or in a waker withdraws the item.
        let submission =
            Submission { reply, _withdraw: WithdrawOnDrop { backlog: self, address, id } };
        if needs_driver {
            self.ensure_driver(address);
        }
        drop((wakeups, unused_key));
        assert!(
            !CallId::new(&**self, address).is_entered(),
            "a `Batcher` call submitted to its own key, and would wait for itself for ever"
        );
        submission
    }

    /// Applies `depart` to a queue that may be gone. The item that it returns is dropped last, so a
    /// panic in its `Drop` cannot leave the queue without a driver.
    fn leave_queue(
        self: &Arc<Self>,
        address: Address,
        depart: impl FnOnce(&mut KeyQueue<T, R>) -> (Option<PendingItem<T, R>>, Option<Waker>),
    ) {
        let mut wakeups = Wakeups::default();
        let mut by_key = self.by_key.lock();
        let Some(queue) = by_key.get(address) else { return };
        let (_item, replaced) = depart(queue);
        replaced.into_iter().chain(queue.take_due_waker()).for_each(|driver| wakeups.push(driver));
        let needs_driver = queue.needs_driver();
        drop(by_key);
        if needs_driver {
            self.ensure_driver(address);
        }
    }

    pub(super) fn remove_driver(self: &Arc<Self>, address: Address, head: WaiterId) {
        self.leave_queue(address, |queue| queue.remove_driver(head));
    }

    /// A runtime that has shut down drops a driver within the spawn, which leaves the queue without
    /// one again. `is_spawning` turns that recursion, as deep as the queue is long, into this loop.
    fn ensure_driver(self: &Arc<Self>, address: Address) {
        let mut flushed = Vec::new();
        let mut by_key = self.by_key.lock();
        while let Some(queue) = by_key.get(address).filter(|queue| queue.needs_driver()) {
            let Some((head, runtime)) = queue.assign_driver(&mut flushed) else {
                let _key_and_queue = by_key.remove_if(address, |_| true);
                drop(by_key);
                return;
            };
            queue.is_spawning = true;
            drop(by_key);
            (self.spawn_driver)(&runtime, Arc::clone(self), address, head);
            by_key = self.by_key.lock();
            by_key[address].is_spawning = false;
        }
    }

    pub(super) fn gather(&self, address: Address, head: WaiterId, driver: &Waker) -> Step<T, R> {
        let (now, mut waker) = (self.clock.now(), Some(driver.clone()));
        let mut by_key = self.by_key.lock();
        by_key.get(address).map_or(Step::End, |queue| queue.gather(head, now, &mut waker))
    }

    /// For the driver of a running call: when to cancel it. The driver is woken once there is a time.
    pub(super) fn watch_call(&self, address: Address, driver: &Waker) -> Tick {
        let mut waker = Some(driver.clone());
        let mut by_key = self.by_key.lock();
        by_key[address].watch_call(&mut waker)
    }

    /// For the driver of a running call.
    pub(super) fn key(&self, address: Address) -> K
    where
        K: Clone,
    {
        self.by_key.lock().entry(address).0.clone()
    }

    /// Ends all lingering. Each receiver resolves when one key's present items have been served.
    pub(super) fn flush(&self) -> Vec<reply::Receiver<()>> {
        let mut wakeups = Wakeups::default();
        let mut by_key = self.by_key.lock();
        let addresses = Vec::from_iter(by_key.entries().map(|(address, ..)| address));
        let flush = |address| {
            let queue = &mut by_key[address];
            let receiver = queue.flush();
            queue.take_due_waker().into_iter().for_each(|driver| wakeups.push(driver));
            receiver
        };
        addresses.into_iter().map(flush).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.by_key.lock().len()
    }

    pub(super) fn check_invariants(&self) {
        self.by_key.lock().iter().for_each(|(_, queue)| queue.check_invariants());
    }
}

/// Resolves to the result of one item.
pub(super) struct Submission<'a, K, T, R> {
    /// Dropped first, so that withdrawing the item does not wake its own caller.
    reply: reply::Receiver<R>,
    _withdraw: WithdrawOnDrop<'a, K, T, R>,
}

impl<K, T, R> Future for Submission<'_, K, T, R> {
    type Output = Result<R, BatchError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.reply.poll(cx)
    }
}

/// Tells the queue that its caller has left, which withdraws the item unless a batch has taken it.
struct WithdrawOnDrop<'a, K, T, R> {
    backlog: &'a Arc<Backlog<K, T, R>>,
    address: Address,
    id: WaiterId,
}

impl<K, T, R> Drop for WithdrawOnDrop<'_, K, T, R> {
    fn drop(&mut self) {
        let Self { backlog, address, id } = *self;
        backlog.leave_queue(address, |queue| queue.withdraw(id, || backlog.clock.now()));
    }
}
