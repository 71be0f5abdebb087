//! The backends of one shard: which exist, and when they leave.
//!
//! Most calls find their backend idle, with nothing learnt, and leave it so. Such a *lone call* is stored
//! as no more than its start. It gets its [`Backend`] only if something else happens meanwhile.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::backend::{Backend, Deferred};
use super::common::Common;
use super::series::Figures;
use super::status::BackendStatus;
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::wait_list::WaiterId;
use crate::context::RunLink;
use crate::pace::adaptive::{Answer, Call};
use crate::time::Tick;
use crate::wait_queue::{Attempt, Registration, Step};

/// How long an idle backend keeps what it has learnt.
const MEMORY: Duration = Duration::from_secs(600);
/// How often a shard that is in use has the expired backends of all shards removed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Caller {
    /// Its queue is not holding its calls back.
    pub(super) may_call: bool,
    pub(super) will_wait: bool,
}

enum Entry {
    LoneCall { started: Tick, run: Option<RunLink> },
    Full(Box<Tracked>),
}

/// What every call writes comes first, in this and the types within it, so that it fills few cache lines.
#[repr(C, align(64))]
struct Tracked {
    /// `NEVER` while it is in use.
    expires_at: Tick,
    backend: Backend,
    /// What it has added to the gauges.
    reported: Figures,
    /// Its time in `Backends::expiries`, if it is there.
    listed_at: Option<Tick>,
}

impl Entry {
    #[inline]
    fn expand(&mut self, common: &Common) -> &mut Tracked {
        if let Self::LoneCall { started, run } = self {
            *self = Self::full(common, Some((*started, run.take())));
        }
        let Self::Full(tracked) = self else { unreachable!("it has just been expanded") };
        tracked
    }

    #[cold]
    fn full(common: &Common, lone_call: Option<(Tick, Option<RunLink>)>) -> Self {
        let (mut backend, mut reported) = (Backend::new(common.bounds), Figures::default());
        if let Some((started, run)) = lone_call {
            let call = backend.begin(run.as_ref(), started);
            debug_assert_eq!(call.serial(), Call::first(started).serial());
            reported = common.figures_of_lone_call();
        }
        Self::Full(Box::new(Tracked {
            backend,
            reported,
            expires_at: Tick::NEVER,
            listed_at: None,
        }))
    }

    fn reported(&self, common: &Common) -> Figures {
        match self {
            Self::LoneCall { .. } => common.figures_of_lone_call(),
            Self::Full(tracked) => tracked.reported,
        }
    }
}

/// What has to wait until the mutex is released: wake-ups, and the drop of keys.
pub(super) struct Leftovers<K> {
    deferred: Option<Deferred>,
    keys: Vec<K>,
}

impl<K> Default for Leftovers<K> {
    #[inline]
    fn default() -> Self {
        Self { deferred: None, keys: Vec::new() }
    }
}

/// The fields that every call writes come first, next to the mutex.
#[repr(C)]
pub(super) struct Backends<K> {
    by_key: AddressedMap<K, Entry>,
    /// The first time in `expiries`, or an earlier one.
    next_expiry: Tick,
    next_sweep: Tick,
    /// Each idle backend, at or before the time at which it expires. Using a backend does not move it
    /// here, which would be dear: it is put back later if its time comes too early.
    expiries: BTreeSet<(Tick, Address)>,
    next_waiter: WaiterId,
    common: Arc<Common>,
}

impl<K> Backends<K> {
    pub(super) fn new(common: Arc<Common>) -> Self {
        Self {
            by_key: AddressedMap::new(),
            next_expiry: Tick::NEVER,
            next_sweep: Tick::START.after(SWEEP_INTERVAL),
            expiries: BTreeSet::new(),
            next_waiter: WaiterId::MIN,
            common,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_key.len()
    }

    /// All but the limit's name.
    pub(super) fn status<Q: Eq + ?Sized>(&mut self, hash: u64, key: &Q, now: Tick) -> BackendStatus
    where
        K: Borrow<Q>,
    {
        match self.by_key.find(hash, |known| known.borrow() == key) {
            Some((_, entry)) => entry.expand(&self.common).backend.status(now),
            None => Backend::new(self.common.bounds).status(now),
        }
    }

    /// Begins a call if the caller `may_call` and there is room. If not, and the caller `will_wait`, it counts
    /// as a waiter from here on. Takes the key if the backend is new.
    #[inline(always)]
    pub(super) fn try_begin(
        &mut self,
        (hash, key): (u64, &mut Option<K>),
        run: Option<&RunLink>,
        Caller { may_call, will_wait }: Caller,
        now: Tick,
        leftovers: &mut Leftovers<K>,
    ) -> (Address, Option<Call>)
    where
        K: Eq,
    {
        let common = &*self.common;
        let (address, entry) = match self.by_key.find(hash, |known| key.as_ref() == Some(known)) {
            Some(found) => found,
            None => {
                let key = key.take().expect("a key enters once");
                // At a limit of 1 the first call reaches the limit, which the tuner has to know.
                if may_call && common.first_limit > 1 {
                    let entry = Entry::LoneCall { started: now, run: run.cloned() };
                    let address = self.by_key.insert(hash, key, entry);
                    common.report(Figures::default(), common.figures_of_lone_call());
                    return (address, Some(Call::first(now)));
                }
                let address = self.by_key.insert(hash, key, Entry::full(common, None));
                (address, &mut self.by_key[address])
            }
        };
        let tracked = entry.expand(common);
        let call = if may_call { tracked.backend.try_begin(run, now) } else { None };
        if call.is_none() && will_wait {
            tracked.backend.add_waiter();
        }
        if !tracked.settle(common, now, leftovers) {
            self.list_or_remove(address, leftovers);
        }
        (address, call)
    }

    /// Begins a waiter's call if it is its turn, and otherwise keeps it in the wait queue.
    pub(super) fn begin_or_wait(
        &mut self,
        address: Address,
        registration: &mut Option<Registration>,
        attempt: (&Attempt<'_>, &mut Option<Waker>),
        now: Tick,
        leftovers: &mut Leftovers<K>,
    ) -> Step<Call> {
        let id = self.next_waiter;
        self.next_waiter = id.next();
        self.change(address, now, leftovers, |backend, _, deferred| {
            backend.begin_or_wait(
                (id, registration),
                attempt,
                now,
                deferred.get_or_insert_default(),
            )
        })
    }

    pub(super) fn cancel(
        &mut self,
        address: Address,
        registration: Option<&Registration>,
        now: Tick,
        leftovers: &mut Leftovers<K>,
    ) {
        self.change(address, now, leftovers, |backend, _, deferred| {
            backend.cancel(registration, deferred.get_or_insert_default());
        });
    }

    /// Removes the backend if its call is still a lone one, for an end from which nothing is to be learnt.
    /// The caller drops the result after the mutex.
    #[inline]
    pub(super) fn end_lone_call(&mut self, address: Address) -> Option<impl Sized + use<K>> {
        let removed = self.by_key.remove_if(address, |it| matches!(it, Entry::LoneCall { .. }))?;
        self.common.report(self.common.figures_of_lone_call(), Figures::default());
        Some(removed)
    }

    /// Returns the answer that was counted, for a permit that was dropped with none too.
    #[inline]
    pub(super) fn end(
        &mut self,
        address: Address,
        (call, answer): (Call, Option<Answer>),
        now: Tick,
        leftovers: &mut Leftovers<K>,
    ) -> Answer {
        self.change(address, now, leftovers, |backend, common, deferred| {
            let answer =
                answer.unwrap_or_else(|| backend.judge_drop(call, common.has_seen_success(), now));
            backend.end(call, answer, now, deferred);
            answer
        })
    }

    #[inline]
    fn change<R>(
        &mut self,
        address: Address,
        now: Tick,
        leftovers: &mut Leftovers<K>,
        change: impl FnOnce(&mut Backend, &Common, &mut Option<Deferred>) -> R,
    ) -> R {
        let tracked = self.by_key[address].expand(&self.common);
        let result = change(&mut tracked.backend, &self.common, &mut leftovers.deferred);
        if !tracked.settle(&self.common, now, leftovers) {
            self.list_or_remove(address, leftovers);
        }
        result
    }

    /// For an idle backend. One that is worth keeping must not be in `expiries` yet, and any other goes at once.
    #[inline(never)]
    fn list_or_remove(&mut self, address: Address, leftovers: &mut Leftovers<K>) {
        let tracked = self.by_key[address].expand(&self.common);
        if tracked.backend.is_worth_keeping() {
            tracked.listed_at = Some(tracked.expires_at);
            self.expiries.insert((tracked.expires_at, address));
            self.next_expiry = self.next_expiry.min(tracked.expires_at);
        } else {
            self.remove(address, leftovers);
        }
    }

    #[inline]
    pub(super) fn remove_expired(&mut self, now: Tick, leftovers: &mut Leftovers<K>) {
        if now >= self.next_expiry {
            self.work_off_expiries(now, leftovers);
        }
    }

    #[cold]
    fn work_off_expiries(&mut self, now: Tick, leftovers: &mut Leftovers<K>) {
        while let Some(&(_, address)) = self.expiries.first().filter(|&&(time, _)| time <= now) {
            self.expiries.pop_first();
            let tracked = self.by_key[address].expand(&self.common);
            tracked.listed_at = None;
            match tracked.expires_at {
                Tick::NEVER => {}
                time if time <= now => self.remove(address, leftovers),
                _ => self.list_or_remove(address, leftovers),
            }
        }
        self.next_expiry = self.expiries.first().map_or(Tick::NEVER, |&(time, _)| time);
    }

    #[inline]
    pub(super) fn is_sweep_due(&self, now: Tick) -> bool {
        now >= self.next_sweep
    }

    pub(super) fn note_sweep(&mut self, now: Tick) {
        self.next_sweep = now.after(SWEEP_INTERVAL);
    }

    fn remove(&mut self, address: Address, leftovers: &mut Leftovers<K>) {
        let Some((key, (_, entry))) = self.by_key.remove_if(address, |_| true) else { return };
        leftovers.keys.push(key);
        if let Entry::Full(tracked) = &entry {
            tracked.listed_at.iter().for_each(|&time| _ = self.expiries.remove(&(time, address)));
        }
        self.common.report(entry.reported(&self.common), Figures::default());
    }
}

impl Tracked {
    /// Follows every change of the backend. Returns `false` if it is left idle, and has to be listed or removed.
    #[inline]
    fn settle<K>(&mut self, common: &Common, now: Tick, leftovers: &mut Leftovers<K>) -> bool {
        if common.has_gauges() {
            let figures = self.backend.figures();
            common.report(std::mem::replace(&mut self.reported, figures), figures);
        }
        self.backend.settle(&mut leftovers.deferred);
        let is_idle = self.backend.is_idle();
        self.expires_at = if is_idle { now.after(MEMORY) } else { Tick::NEVER };
        !is_idle || (self.listed_at.is_some() && self.backend.is_worth_keeping())
    }
}

impl<K> Drop for Backends<K> {
    fn drop(&mut self) {
        for (_, entry) in self.by_key.iter() {
            self.common.report(entry.reported(&self.common), Figures::default());
        }
    }
}
