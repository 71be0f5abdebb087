//! The queue's public handle: adding keys, taking them, and looking at them.

mod awaiting;
mod explaining;
mod running;
mod shutdown;
mod snapshots;

use std::borrow::Borrow;
use std::convert::identity;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::options::{AddOptions, Refused};
use super::runtime::{Get, Item, Shared};
use super::settings::require_some;
use super::state::{Arrival, Timing};
use super::status::{KeyStatus, QueueStats};
use crate::ConfigError;

/// A queue of keys to reconcile, in which a key is held once and never runs twice at once.
///
/// Add a key on every event. [`run`](Self::run) calls a handler for it, and the handler's
/// [`Action`](crate::Action) says what comes next. A key that waits for a timer, for its group or
/// for a future holds no worker. Clones are handles to the same queue.
///
/// # Merging
///
/// Requests for one key merge: the earliest time and the highest priority win, and a key that is
/// already due keeps its place. Any number of adds during a run give one more run.
///
/// # Fairness
///
/// Higher [`Priority`](crate::Priority) goes first. Within a level, any
/// [tenants](crate::WorkQueueBuilder::fair_by) share the workers' time, and then the key that came due first goes
/// first. A level that has a key which could run is passed over at most 9 times in a row. The same
/// holds among the hand-outs of one [group](crate::WorkQueueBuilder::group_by). Where the two bounds
/// need the same hand-out, one of them waits for the next.
///
/// That order also holds among the queue's runs at a `Throttle`, an `AdaptiveLimit` and a
/// `ProvisioningLimit`. A key that holds a slot of the latter runs at [`High`](crate::Priority::High), so
/// that it does not keep the slot while it waits behind a backlog.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
/// use keylane::{Action, WorkQueue};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let queue = WorkQueue::new();
/// queue.add("host-1");
/// queue.add("host-1");
/// assert_eq!(queue.len(), 1);
///
/// let item = queue.get().await.unwrap();
/// item.finish(Action::requeue_after(Duration::from_secs(10)));
///
/// let item = queue.get().await.unwrap();
/// assert_eq!(*item.key(), "host-1");
/// item.finish(Action::done());
/// assert!(queue.is_empty());
/// # }
/// ```
pub struct WorkQueue<K> {
    pub(super) shared: Arc<Shared<K>>,
}

impl<K> WorkQueue<K> {
    /// Changes how many items may be out at once.
    ///
    /// Raising it acts at once. Lowering it interrupts nothing, and nothing starts until fewer than
    /// `concurrency` run. An [`adaptive`](crate::WorkQueueBuilder::adaptive) concurrency starts afresh
    /// from there, or from the nearest bound.
    ///
    /// # Errors
    ///
    /// If `concurrency` is zero. The queue is then unchanged.
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), ConfigError> {
        require_some("concurrency", concurrency)?;
        self.shared.step(|inner, _| inner.state.set_concurrency(concurrency));
        Ok(())
    }

    /// Hands out nothing until [`resume`](Self::resume). Adds and timers go on. So do the runs
    /// that have begun, up to the next `Throttle` or `AdaptiveLimit`, which lets none of them pass. A
    /// [`drain`](Self::drain) waits for the `resume` too.
    pub fn pause(&self) {
        self.shared.step(|inner, now| inner.state.set_paused(true, now));
    }

    /// Ends a [`pause`](Self::pause), however many times that was called.
    pub fn resume(&self) {
        self.shared.step(|inner, now| inner.state.set_paused(false, now));
    }

    /// The [name](crate::WorkQueueBuilder::name) that it was given.
    pub fn name(&self) -> Option<&str> {
        self.shared.hooks.name.as_deref()
    }

    /// Counts the keys in each state, in constant time.
    pub fn stats(&self) -> QueueStats {
        self.shared.step(|inner, _| inner.state.stats())
    }

    /// How many keys are ready, delayed, waiting or running.
    pub fn len(&self) -> usize {
        self.shared.step(|inner, _| inner.state.len())
    }

    /// Whether no key is ready, delayed, waiting or running.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Panics if the queue's internal state is inconsistent. For this crate's tests.
    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.shared.step(|inner, _| inner.state.check_invariants());
    }

    /// Whether the queue's mutex is held. For benchmarks.
    #[cfg(all(feature = "test-hooks", not(test)))]
    #[doc(hidden)]
    pub fn is_locked(&self) -> bool {
        self.shared.is_locked()
    }
}

impl<K: Hash + Eq + Clone> WorkQueue<K> {
    /// Asks for a run of `key` now, at [`Priority::Normal`](crate::Priority::Normal). This cuts a backoff short.
    ///
    /// While adds keep doing so and the key keeps failing or giving up, those runs are spaced ever wider,
    /// up to 10 s or its backoff if that is less. So a handler's own events cannot make it spin.
    ///
    /// After a shutdown, this and the other adds keep the key for
    /// [`unfinished`](Self::unfinished).
    #[inline]
    pub fn add(&self, key: K) {
        self.add_with(key, AddOptions::new());
    }

    /// Asks for a run of `key` after exactly `delay`, unless one is due sooner.
    pub fn add_after(&self, key: K, delay: Duration) {
        self.add_with(key, AddOptions::new().after(delay));
    }

    /// Asks for a run of `key`, with a delay, a priority or respect for its backoff.
    #[inline]
    pub fn add_with(&self, key: K, options: AddOptions) {
        self.request(key, Timing::Add(options));
    }

    /// Asks for a run of each key at a random time within `over`, as a
    /// [`resync`](AddOptions::resync) that respects its backoff. This does not hold up events.
    pub fn add_spread(&self, keys: impl IntoIterator<Item = K>, over: Duration) {
        let options = AddOptions::new().spread(over).resync().respect_backoff();
        for key in keys {
            self.add_with(key, options);
        }
    }

    /// As [`add`](Self::add), for callers that can push back on their source.
    ///
    /// # Errors
    ///
    /// If the queue has shut down, or if the key is new and the queue already holds
    /// [`max_keys`](crate::WorkQueueBuilder::max_keys). The error gives the key back.
    pub fn try_add(&self, key: K) -> Result<(), Refused<K>> {
        self.arrive(key, |arrival| {
            let refusal = self.shared.step(|inner, now| -> Option<fn(K) -> Refused<K>> {
                if !inner.state.is_open() {
                    Some(Refused::ShutDown)
                } else if inner.state.is_full_for(arrival) {
                    Some(Refused::Full)
                } else {
                    inner.state.request(arrival, Timing::Add(AddOptions::new()), now);
                    None
                }
            });
            refusal.zip(arrival.key.take()).map_or(Ok(()), |(refused, key)| Err(refused(key)))
        })
    }

    /// Moves the next run of `key` to `delay` from now, earlier or later. A key that has none gets
    /// one.
    ///
    /// It does not override [`Action::retry_after`](crate::Action::retry_after). For a running key
    /// it replaces the adds made so far, and merges with the run's action as an add would.
    pub fn reschedule(&self, key: K, delay: Duration) {
        self.request(key, Timing::Reschedule(delay));
    }

    /// Forgets `key` with its timer, future, failures and dependencies, and says whether there was anything to
    /// forget. A key that gave up leaves that list, and does not count.
    ///
    /// A running key finishes, and its action is ignored. An add after the `remove` gives one fresh
    /// run, once that run has ended.
    pub fn remove<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.shared.hash(key);
        self.shared.step(|inner, now| inner.state.remove(hash, key, now)).0
    }

    /// Waits for the next key that may run. Returns `None` once the queue has shut down and has
    /// nothing more to hand out.
    ///
    /// # Fairness
    ///
    /// Keys go out in the queue's order. Which of several callers gets a key is unspecified.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no key, and passes any wake-up on to another caller. A call that is kept
    /// alive but no longer polled can swallow the wake-up for one add, until the queue is next used.
    ///
    /// # Panics
    ///
    /// If it has to wait for a time outside a tokio runtime with timers enabled.
    #[inline]
    pub fn get(&self) -> impl Future<Output = Option<Item<K>>> {
        Get::new(&self.shared)
    }

    /// Takes the next key if one may run now.
    #[inline]
    pub fn try_get(&self) -> Option<Item<K>> {
        loop {
            match Item::take(&self.shared) {
                Ok(item) => return Some(item),
                Err(is_behind) if is_behind => {}
                Err(_) => return None,
            }
        }
    }

    /// What `key` is doing, or `None` if the queue does not hold it. [`explain`](Self::explain) also
    /// says why.
    pub fn status<Q>(&self, key: &Q) -> Option<KeyStatus>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.shared.hash(key);
        self.shared.step(|inner, now| inner.state.status(hash, key, now))
    }

    /// Whether `key` is running, and [`group_by`](crate::WorkQueueBuilder::group_by) now gives it another
    /// group than the one that its run counts against. A handler that finds so can add the key and return,
    /// to wait its turn in the new group.
    ///
    /// ```
    /// use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    ///
    /// static NODE: AtomicU32 = AtomicU32::new(1);
    /// let queue = keylane::WorkQueue::builder().group_by(|_| Some(NODE.load(Relaxed)), 1).build()?;
    /// queue.add("vm");
    /// let _running = queue.try_get().unwrap();
    /// assert!(!queue.has_left_its_group(&"vm"));
    /// NODE.store(2, Relaxed);
    /// assert!(queue.has_left_its_group(&"vm"));
    /// # Ok::<(), keylane::ConfigError>(())
    /// ```
    pub fn has_left_its_group(&self, key: &K) -> bool {
        let Some(group_of) = &self.shared.hooks.group_of else { return false };
        let (hash, group) = (self.shared.hash(key), group_of(key));
        self.shared.step(|inner, _| inner.state.runs_outside(hash, key, group.as_ref()))
    }

    /// The keys that are still owed a run, in no particular order.
    ///
    /// After a shutdown these are what a successor has to pick up: the backlog, timers, parked
    /// keys, cancelled runs, whatever was added or requeued later, and the keys that
    /// [depend](crate::KeyedNotify::depend_on) on something.
    pub fn unfinished(&self) -> Vec<K> {
        // Kept outside the step, so that a panicking `Clone` drops no key under the mutex.
        let mut keys = Vec::new();
        self.shared.step(|inner, _| keys.extend(inner.state.unfinished().cloned()));
        keys
    }

    /// Calls `enter` with a key on its way in. What the state has not taken is dropped afterwards.
    #[inline(always)]
    fn arrive<R>(&self, key: K, enter: impl FnOnce(&mut Arrival<'_, K>) -> R) -> R {
        if self.shared.hooks.has_labels() {
            return self.arrive_labelled(key, enter);
        }
        enter(&mut self.unlabelled(key))
    }

    #[inline(never)]
    fn arrive_labelled<R>(&self, key: K, enter: impl FnOnce(&mut Arrival<'_, K>) -> R) -> R {
        self.shared.hooks.clone_key.get_or_init(|| K::clone);
        let labels = &mut self.shared.hooks.labels_of(&key);
        enter(&mut Arrival { hash: self.shared.hash(&key), key: Some(key), labels: Some(labels) })
    }

    #[inline(always)]
    fn request(&self, key: K, timing: Timing) {
        // Not through `arrive`, whose closure would keep a constant `timing` in memory for both ways.
        if self.shared.hooks.has_labels() {
            return self.arrive_labelled(key, move |arrival| self.enter(arrival, timing));
        }
        self.enter(&mut self.unlabelled(key), timing);
    }

    #[inline(always)]
    fn unlabelled(&self, key: K) -> Arrival<'static, K> {
        Arrival { hash: self.shared.hash(&key), key: Some(key), labels: None }
    }

    #[inline(always)]
    fn enter(&self, arrival: &mut Arrival<'_, K>, timing: Timing) {
        self.shared.quick_step(
            &mut self.shared.now(),
            |_| false,
            #[inline(always)]
            move |inner, now| inner.state.request(arrival, timing, now),
            identity,
        );
    }
}

/// Calls [`add`](WorkQueue::add) for each key.
impl<K: Hash + Eq + Clone> Extend<K> for WorkQueue<K> {
    fn extend<I: IntoIterator<Item = K>>(&mut self, keys: I) {
        (&*self).extend(keys);
    }
}

/// Calls [`add`](WorkQueue::add) for each key, through a shared handle.
impl<K: Hash + Eq + Clone> Extend<K> for &WorkQueue<K> {
    fn extend<I: IntoIterator<Item = K>>(&mut self, keys: I) {
        keys.into_iter().for_each(|key| self.add(key));
    }
}

impl<K> Clone for WorkQueue<K> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone() }
    }
}

impl<K> fmt::Debug for WorkQueue<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkQueue")
            .field("name", &self.shared.hooks.name)
            .field("stats", &self.stats())
            .finish()
    }
}
