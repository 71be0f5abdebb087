//! Lets a queue's key depend on a notifier's key.
//!
//! A handler reads the state first and calls `depend_on` afterwards, so a change can fall in between. It is not
//! lost. A run records the process-wide epoch before it reads anything, and a change is notified after it has been
//! made. So a change that the run has missed is notified at a later epoch. If that comes after the subscription, it
//! wakes the subscriber. If it came before, `add_dependent` finds it among the recent notifications. The
//! subscription and that check happen under one hold of the notifier's mutex.

use std::fmt::Debug;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::KeyedNotify;
use super::registry::Subscription;
use crate::context::{self, Dependency, RunLink};
use crate::explain::text::on_one_line;

impl<K: Hash + Eq + Clone + Debug + Send + 'static> KeyedNotify<K> {
    /// In a handler of [`WorkQueue::run`](crate::WorkQueue::run): has the handler's own key added again whenever
    /// `key` is notified, as by [`add`](crate::WorkQueue::add). So it cuts a backoff short.
    ///
    /// - It may come long after the handler has read the state. If `key` may have been notified since the run
    ///   began, a dependency that is new costs one more run.
    /// - The run must read the state itself. If runs share a read through a [`SingleFlight`](crate::SingleFlight), which can
    ///   give an older answer, [`forget`](crate::SingleFlight::forget) the key before you notify.
    /// - A run's dependencies replace those of the last, so state them on every run. A failed run's add to them.
    /// - They outlast [`Action::done`](crate::Action::done) and [`give_up`](crate::Action::give_up). Such a key
    ///   holds no task, and counts for neither [`len`](crate::WorkQueue::len) nor [`idle`](crate::WorkQueue::idle).
    ///   It is among the [`unfinished`](crate::WorkQueue::unfinished).
    /// - They end with [`remove`](crate::WorkQueue::remove), or with the last handle to this notifier.
    /// - [`explain`](crate::WorkQueue::explain) lists them, and says how often each has been notified.
    ///
    /// For an item from `get` there is [`Item::depend_on`](crate::Item::depend_on). Anywhere else, a task
    /// that the handler spawns too, there is no key to add, and this logs a warning.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::collections::HashSet;
    /// use std::sync::{Arc, Mutex};
    /// use keylane::{Action, KeyedNotify, WorkQueue};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let (vms, networks) = (WorkQueue::new(), KeyedNotify::new());
    /// let up = Arc::new(Mutex::new(HashSet::new()));
    ///
    /// let (changes, state) = (networks.clone(), up.clone());
    /// tokio::spawn(vms.run_owned(move |vm| {
    ///     let mut up = state.lock().unwrap();
    ///     if up.contains("net-1") {
    ///         up.insert(vm);
    ///     } else {
    ///         changes.depend_on("net-1");
    ///     }
    ///     async { Action::done() }
    /// }));
    ///
    /// vms.add("vm-1");
    /// vms.idle().await;
    /// assert_eq!(vms.explain("vm-1").unwrap().detail, r#"depends on "net-1""#);
    ///
    /// up.lock().unwrap().insert("net-1");
    /// networks.notify("net-1");
    /// vms.idle().await;
    /// assert!(up.lock().unwrap().contains("vm-1"));
    /// # }
    /// ```
    #[track_caller]
    pub fn depend_on(&self, key: K) {
        match context::run_link().filter(|link| !link.status().has_run_ended()) {
            Some(run) => self.add_dependent(&run, key),
            None => {
                let at = std::panic::Location::caller();
                tracing::warn!(%at, "`depend_on` was called outside a queue's handler, and does nothing");
            }
        }
    }

    pub(crate) fn add_dependent(&self, run: &RunLink, key: K) {
        let (hash, mut key) = (self.registry.hasher.hash_one(&key), Some(key));
        let Some(dependent) = run.dependent() else { return };
        let mut table = self.registry.table.lock();
        let address = table.enter(hash, &mut key);
        let subject = (Arc::as_ptr(&self.registry).addr(), address);
        if dependent.renew(subject) {
            return;
        }
        let listeners = &mut table.keys[address];
        let id = listeners.wakers.push_back(dependent.waker(subject));
        let subscription = Subscription { registry: Arc::downgrade(&self.registry), address, id };
        let dependency = KeyDependency { subscription, earlier: listeners.notifications };
        dependent.insert(subject, Arc::new(dependency));
        let may_have_missed = table.recent.may_include(hash, run.origin().began);
        drop(table);
        if may_have_missed {
            dependent.add_running_key();
        }
    }
}

struct KeyDependency<K> {
    subscription: Subscription<K>,
    /// The key's notifications before it began.
    earlier: u64,
}

impl<K: Clone + Debug + Send> Dependency for KeyDependency<K> {
    fn describe(&self) -> Option<String> {
        let registry = self.subscription.registry.upgrade()?;
        let table = registry.table.lock();
        let (key, listeners) = table.keys.entry(self.subscription.address);
        let (key, notifications) = (key.clone(), listeners.notifications - self.earlier);
        drop(table);
        let name = on_one_line(&format!("{key:?}"));
        Some(match notifications {
            0 => name,
            1 => format!("{name} (notified once)"),
            times => format!("{name} (notified {times} times)"),
        })
    }

    fn has_notifier(&self) -> bool {
        self.subscription.registry.strong_count() > 0
    }
}
