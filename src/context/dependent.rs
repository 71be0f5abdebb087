//! What one key of a queue depends on.
//!
//! The queue owns a key's [`Dependent`], also while the key is owed no run. That owns the key's
//! subscriptions, and a subscription's waker leads back to it weakly. So whichever of the queue and the
//! notifier goes first, nothing of the dependency stays.
//!
//! Its mutex is taken inside a queue's and inside a notifier's, and no user code runs under it.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use crate::DefaultHashBuilder;
use crate::collections::addressed_map::Address;
use crate::collections::shrink::smaller_capacity;
use crate::sync::Mutex;

/// A point in the order of all the notifications of a process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

static EPOCH: AtomicU64 = AtomicU64::new(0);

impl Epoch {
    /// The caller sees every change that was notified up to this epoch.
    #[inline(always)]
    pub(crate) fn current() -> Self {
        Self(EPOCH.load(Ordering::Acquire))
    }

    pub(crate) fn advance() -> Self {
        Self(EPOCH.fetch_add(1, Ordering::AcqRel) + 1)
    }
}

/// A queue, as its dependents see it.
pub(crate) trait Dependents: Send + Sync {
    /// Adds the dependent's key, unless that has been removed. It asks for the key's group and tenant only if it `relabels`.
    fn add(&self, dependent: &Dependent, relabels: bool);
    /// Forgets the dependent if it depends on nothing.
    fn release(&self, dependent: &Dependent);
}

/// A subscription to one key of a notifier. Dropping it takes that one's mutex, and may drop the key.
pub(crate) trait Dependency: Send + Sync {
    /// `None` once the notifier is gone. It runs user code.
    fn describe(&self) -> Option<String>;
    fn has_notifier(&self) -> bool;
}

/// The address of a notifier, and of a key in it. A dependency keeps both from being reused.
pub(crate) type Subject = (usize, Address);

pub(crate) struct Dependent {
    queue: Weak<dyn Dependents>,
    /// Its name in that queue.
    pub(crate) id: NonZeroU32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    dependencies: HashMap<Subject, Record, DefaultHashBuilder>,
    /// Rises with each `renew` and `insert`.
    serial: u64,
    /// The serial at the end of the last run.
    run_began: u64,
}

struct Record {
    dependency: Arc<dyn Dependency>,
    /// When a run last stated it.
    serial: u64,
}

/// # For a notifier
impl Dependent {
    /// Says whether the key depends on `subject` already. If so, it goes on doing so after this run.
    pub(crate) fn renew(&self, subject: Subject) -> bool {
        let state = &mut *self.state.lock();
        state.serial += 1;
        state.dependencies.get_mut(&subject).map(|record| record.serial = state.serial).is_some()
    }

    /// For a subject that `renew` has not found.
    pub(crate) fn insert(&self, subject: Subject, dependency: Arc<dyn Dependency>) {
        let state = &mut *self.state.lock();
        state.dependencies.insert(subject, Record { dependency, serial: state.serial });
    }

    /// What the notifier keeps for a dependency. Drop it under no mutex.
    pub(crate) fn waker(self: &Arc<Self>, subject: Subject) -> Waker {
        Arc::new(Edge(Arc::downgrade(self), subject)).into()
    }

    /// For the key's own run, which may hold a mutex that the closures of `group_by` and `fair_by` take.
    pub(crate) fn add_running_key(&self) {
        self.queue.upgrade().inspect(|queue| queue.add(self, false));
    }
}

/// # For the queue
impl Dependent {
    pub(crate) fn new(queue: Weak<dyn Dependents>, id: NonZeroU32) -> Arc<Self> {
        Arc::new(Self { queue, id, state: Mutex::default() })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.state.lock().dependencies.is_empty()
    }

    /// Gives up what the run has not stated, for the caller to drop. A run that failed may not have got to
    /// state it all, and so gives up nothing.
    pub(crate) fn end_run(&self, has_failed: bool) -> Vec<Arc<dyn Dependency>> {
        let State { dependencies, serial, run_began } = &mut *self.state.lock();
        let (began, mut stale) = (std::mem::replace(run_began, *serial), Vec::new());
        if !has_failed {
            dependencies.retain(|_, record| {
                stale.extend((record.serial <= began).then(|| record.dependency.clone()));
                record.serial > began
            });
            if let Some(capacity) = smaller_capacity(dependencies.len(), dependencies.capacity()) {
                dependencies.shrink_to(capacity);
            }
        }
        stale
    }

    /// The `most` that were stated first, and how many there are. Call it under no mutex.
    pub(crate) fn describe(&self, most: usize) -> (Vec<String>, usize) {
        let state = self.state.lock();
        let mut records = Vec::from_iter(state.dependencies.values());
        records.sort_unstable_by_key(|record| record.serial);
        let first = Vec::from_iter(records.iter().take(most).map(|it| it.dependency.clone()));
        let count = records.len();
        drop(state);
        (first.iter().filter_map(|dependency| dependency.describe()).collect(), count)
    }
}

struct Edge(Weak<Dependent>, Subject);

impl Wake for Edge {
    fn wake(self: Arc<Self>) {
        if let Some(dependent) = self.0.upgrade() {
            dependent.queue.upgrade().inspect(|queue| queue.add(&dependent, true));
        }
    }
}

/// A notifier that is dropped can add no key again, so its dependents need not be remembered for it.
impl Drop for Edge {
    fn drop(&mut self) {
        let Some(dependent) = self.0.upgrade() else { return };
        let mut state = dependent.state.lock();
        if state.dependencies.get(&self.1).is_some_and(|it| !it.dependency.has_notifier()) {
            let _record = state.dependencies.remove(&self.1);
            drop(state);
            dependent.queue.upgrade().inspect(|queue| queue.release(&dependent));
        }
    }
}
