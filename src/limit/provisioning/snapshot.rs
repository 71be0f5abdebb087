//! Asking a limit why: about one key, or about all.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::handle::ProvisioningLimit;
use super::names::KeyState;
use super::report::Holder;
use super::scheduler::ScopeId;
use crate::explain::blocker::Line;
use crate::explain::shortlist::{KEYS_PER_LOCK, ROWS, Shortlist};
use crate::explain::text::{Brief, cut, section};
use crate::explain::{Cause, Holdup, ScopeUsage};

/// A whole limit, from [`ProvisioningLimit::snapshot`]. Each list has at most 10 rows.
///
/// It displays as a table, in which a key is shown by its `Debug`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LimitSnapshot<K> {
    /// The limit's name, if it has one.
    pub name: Option<String>,
    /// As [`ProvisioningLimit::limit`].
    pub limit: usize,
    /// As [`ProvisioningLimit::in_use`].
    pub in_use: usize,
    /// As [`ProvisioningLimit::waiting`].
    pub waiting: usize,
    /// How many keys have failed, and are not yet released.
    pub failures: usize,
    /// How many keys wait for each cause. Callers of `acquire` have no key, and are not counted.
    pub causes: BTreeMap<Cause, usize>,
    /// The scopes that stop the most keys.
    pub blocking_scopes: Vec<ScopeUsage>,
    /// The keys that have held a slot the longest.
    pub longest_holding: Vec<Holder<K>>,
    /// The keys that have been waiting the longest.
    pub longest_waiting: Vec<WaitingKey<K>>,
    /// Some of the keys that have failed. [`ProvisioningLimit::failed`] gives all.
    pub failed: Vec<K>,
}

/// A key in the wait queue, in a [`LimitSnapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct WaitingKey<K> {
    /// The name that it asked under.
    pub key: K,
    /// How long ago it joined the wait queue.
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub age: Duration,
    /// Why it has no slot.
    pub holdup: Holdup,
}

/// # Explaining
impl<K> ProvisioningLimit<K> {
    /// Why a waiting key has no slot. It is `None` if the key holds one, has one set aside, or has
    /// not asked.
    ///
    /// To give the key its number, it counts those ahead of it, a hundred or so at a time.
    pub fn explain<Q>(&self, key: &Q) -> Option<Holdup>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.names.hasher.hash_one(key);
        let members = &self.names.keys.lock().registry.members;
        self.names.slots.holdup(members[members.find(hash, key)?].value.waiter_id()?)
    }

    /// Counts the waiting keys by cause, and picks out the keys and scopes that stand out.
    ///
    /// It visits every key, a few hundred each time that it takes the mutex. So the limit works on
    /// meanwhile, and the counts are exact only for one that stands still. With very many keys, call
    /// it in `spawn_blocking`.
    ///
    /// ```
    /// let limit = keylane::ProvisioningLimit::named("ironic", 1);
    /// let _tickets = ["host-1", "host-2"].map(|host| limit.admit(host));
    ///
    /// let snapshot = limit.snapshot();
    /// assert_eq!(snapshot.longest_holding[0].key, "host-1");
    /// assert_eq!(snapshot.longest_waiting[0].holdup.number, 1);
    /// println!("{snapshot}");
    /// ```
    pub fn snapshot(&self) -> LimitSnapshot<K>
    where
        K: Clone + Eq,
    {
        let (mut holders, mut waiters) = (Shortlist::new(), Shortlist::new());
        let (mut causes, mut stopped_at) = (BTreeMap::new(), BTreeMap::new());
        for first in (0..).step_by(KEYS_PER_LOCK) {
            let mut stops = Vec::new();
            let keys = self.names.keys.lock();
            let Some(part) = keys.registry.members.part(first, KEYS_PER_LOCK) else { break };
            self.names.slots.read(|scheduler| {
                for (key, record) in part {
                    match record.value {
                        KeyState::Holding { since, .. } => holders.offer(Reverse(since), key),
                        KeyState::Waiting { waiter_id, since } => {
                            let Some(stop) = scheduler.cause(waiter_id) else { continue };
                            stops.push(stop);
                            waiters.offer(Reverse((waiter_id, since)), key);
                        }
                    }
                }
            });
            drop(keys);
            for (cause, scope) in stops {
                *causes.entry(cause).or_default() += 1;
                scope.into_iter().for_each(|scope| *stopped_at.entry(scope).or_default() += 1);
            }
            holders.trim();
            waiters.trim();
        }

        let mut failed = Vec::new();
        let keys = self.names.keys.lock();
        failed.extend(keys.failed.iter().take(ROWS).map(|(key, _)| key.clone()));
        let failures = keys.failed.len();
        drop(keys);

        let now = self.names.now();
        let holders = holders.finish().map(|(since, key)| Holder { key, age: now.since(since.0) });
        let waiters = waiters.finish().filter_map(|(Reverse((waiter_id, since)), key)| {
            Some(WaitingKey {
                key,
                age: now.since(since),
                holdup: self.names.slots.holdup(waiter_id)?,
            })
        });
        LimitSnapshot {
            name: self.names.slots.name.as_deref().map(cut),
            limit: self.limit(),
            in_use: self.in_use(),
            waiting: self.waiting(),
            failures,
            causes,
            blocking_scopes: self.blocking_scopes(stopped_at),
            longest_holding: holders.collect(),
            longest_waiting: waiters.collect(),
            failed,
        }
    }

    fn blocking_scopes(&self, stopped_at: BTreeMap<ScopeId, usize>) -> Vec<ScopeUsage> {
        let mut scopes = Vec::from_iter(stopped_at);
        scopes.sort_by_key(|&(_, keys)| Reverse(keys));
        let usage = |(scope, _)| self.names.slots.read(|scheduler| scheduler.usage(scope));
        scopes.into_iter().take(ROWS).filter_map(usage).collect()
    }
}

impl<K: fmt::Debug> fmt::Display for LimitSnapshot<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { limit, in_use, waiting, failures, .. } = self;
        f.write_str("limit")?;
        self.name.iter().try_for_each(|name| write!(f, " {name:?}"))?;
        write!(f, ": {in_use} of {limit} in use, {waiting} waiting, {failures} failed")?;

        section(f, "by cause", self.causes.iter().map(|(cause, keys)| (cause.to_string(), keys)))?;
        let scopes = self.blocking_scopes.iter().map(|scope| {
            let ScopeUsage { kind, name, limit, in_use, waiting } = scope;
            (format!("{kind} {name:?}"), format!("{in_use} of {limit} in use, {waiting} waiting"))
        });
        section(f, "blocking scopes", scopes)?;
        let holders = self.longest_holding.iter();
        section(f, "longest holding", holders.map(|it| (format!("{:?}", it.key), Brief(it.age))))?;
        let waiters = self.longest_waiting.iter().map(|WaitingKey { key, age, holdup }| {
            (format!("{key:?}"), format!("{}: {holdup}", Brief(*age)))
        });
        section(f, "longest waiting", waiters)?;
        section(f, "failed", self.failed.iter().map(|key| (format!("{key:?}"), "")))
    }
}
