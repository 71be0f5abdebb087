//! A request for one key or several, which are charged all or none, and the wait for it.
//!
//! Each attempt locks the shards of all its keys in the order of their indices, so two requests cannot
//! deadlock. It checks and charges under that one hold, so no other request spends the budget in
//! between. A request that has to wait is charged nothing, and so has nothing to give back when it
//! is cancelled.

use std::hash::{BuildHasher, Hash};
use std::task::{Context, Poll, ready};

use super::budget::Budget;
use super::error::{Overweight, ThrottleError, Throttled};
use super::table::{BudgetShard, BudgetTable, shard_of};
use crate::Rate;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::context::{self, CallGate};
use crate::coop::{Yield, spend_without_yielding};
use crate::pace::rank::{Offer, Standing};
use crate::sync::BriefMutexGuard;
use crate::time::Tick;
use crate::wait_queue::{
    Attempt, Deferred, Permission, Registration, Step, Wait, WaitQueue, WaitState, Waiting,
};

pub(super) struct Request<'a, K> {
    charges: Charges<'a, K>,
    /// Whether it has tried to pass without joining a wait queue.
    pub(super) has_tried: bool,
    wait: Wait,
    waiting: Option<Waiting<'a>>,
    coop: Yield,
}

/// While it waits, a request is enqueued at its keys up to the first that holds it up.
///
/// If it were enqueued at all of them, a request that waits for its VM would block the whole
/// subscription.
pub(super) struct Charges<'a, K> {
    shards: &'a BudgetTable<K>,
    /// One for each distinct key, in the caller's order.
    parts: Vec<Part<K>>,
    /// The shards of the parts, ascending and distinct.
    lock_order: Vec<usize>,
    /// `Some` while it waits, with the wait queue of each part.
    registration: Option<(Registration, Vec<WaitQueue>)>,
}

enum Outcome {
    Passed,
    /// It could pass, but its task has to yield first. It keeps its place meanwhile.
    Yield,
    Refused(Overweight),
}

struct Part<K> {
    hash: u64,
    key: K,
    weight: u64,
}

impl<'a, K: Hash + Eq + Clone> Request<'a, K> {
    pub(super) fn new(charges: Charges<'a, K>) -> Self {
        let (wait, coop) = Default::default();
        Self { charges, has_tried: false, wait, waiting: None, coop }
    }

    /// It charges in the poll that completes, so a caller that is polled late still stays within
    /// the rate.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Overweight>> {
        let shards = self.charges.shards;
        let is_first_try = !std::mem::replace(&mut self.has_tried, true);
        if is_first_try && passes_at_once(shards, || self.charges.try_pass().is_ok()) {
            return Poll::Ready(Ok(()));
        }
        loop {
            let must_yield = self.coop.is_due();
            let attempt = |attempt: &Attempt<'_>| self.charges.pass_or_enqueue(attempt, must_yield);
            match self.wait.poll(cx, ("throttle", &shards.name), &shards.clock, attempt) {
                Poll::Ready(Outcome::Passed) => {
                    note_passed(shards, true);
                    return Poll::Ready(Ok(()));
                }
                Poll::Ready(Outcome::Yield) => ready!(self.coop.spend(cx)),
                Poll::Ready(Outcome::Refused(error)) => {
                    return self.coop.spend(cx).map(|()| Err(error));
                }
                Poll::Pending => {
                    self.waiting =
                        self.waiting.take().or_else(|| shards.series.waits.begin(&shards.clock));
                    return Poll::Pending;
                }
            }
        }
    }
}

/// Lets an async form try for its budget without joining a wait queue, unless its task has to yield
/// or its queue holds calls back. Outside a run it looks for the context only once.
#[inline(always)]
pub(super) fn passes_at_once<K>(shards: &BudgetTable<K>, pass: impl FnOnce() -> bool) -> bool {
    let is_in_run = context::is_set();
    let has_passed = !Yield::default().is_due() && (!is_in_run || CallGate::is_open()) && pass();
    if has_passed {
        note_passed(shards, is_in_run);
    }
    has_passed
}

#[inline(always)]
fn note_passed<K>(shards: &BudgetTable<K>, may_be_in_run: bool) {
    if may_be_in_run {
        context::note_work();
    }
    spend_without_yielding();
    shards.series.passed.count();
}

impl<'a, K: Hash + Eq + Clone> Charges<'a, K> {
    pub(super) fn new(
        shards: &'a BudgetTable<K>,
        charges: impl IntoIterator<Item = (K, u32)>,
    ) -> Self {
        let parts = merge_repeats(charges.into_iter().map(|(key, weight)| Part {
            hash: shards.hasher.hash_one(&key),
            key,
            weight: weight.into(),
        }));
        let mut lock_order: Vec<_> = parts.iter().map(|part| shard_of(part.hash)).collect();
        lock_order.sort_unstable();
        lock_order.dedup();
        Self { shards, parts, lock_order, registration: None }
    }

    /// Passes now or not at all.
    pub(super) fn try_pass(&self) -> Result<(), ThrottleError> {
        let mut locked = self.lock();
        let parts = locked.find_parts(&self.parts)?;
        let now = locked.now;
        let refusals = parts.iter().filter_map(|part| {
            let (budget, default) = locked.budget(part);
            budget.check(default, part.weight, now).err()
        });
        if let Some(longest) = refusals.max_by_key(Throttled::wait) {
            return Err(longest.into());
        }
        locked.charge(&parts, Budget::charge_newcomer);
        Ok(())
    }

    fn pass_or_enqueue(&mut self, attempt: &Attempt<'_>, must_yield: bool) -> Step<Outcome> {
        // Those that no wait queue takes are dropped outside the mutexes.
        let mut wakers = vec![attempt.waker.clone(); self.parts.len()];
        let mut deferred = Deferred::default();
        let mut locked = self.lock();
        let parts = match locked.find_parts(&self.parts) {
            Ok(parts) => parts,
            Err(overweight) => return Step::Done(Outcome::Refused(overweight)),
        };
        let now = locked.now;
        if let Some((registration, wait_queues)) = &mut self.registration {
            wait_queues.iter().for_each(|wait_queue| wait_queue.lock().update(registration));
        }
        let standing = attempt.standing;
        let can_move_up = |(registration, wait_queues): &mut (Registration, Vec<_>)| {
            registration.can_move_up(standing, || offer(wait_queues, standing))
        };
        let old = self.registration.take_if(can_move_up);
        let (registration, wait_queues) =
            self.registration.get_or_insert_with(|| locked.register(&parts, standing, self.shards));
        if let Some((registration, wait_queues)) = old {
            wait_queues
                .iter()
                .for_each(|wait_queue| wait_queue.lock().leave(&registration, &mut deferred));
        }

        // How many wait queues it has reached, and its state in the last of them.
        let holdup =
            parts.iter().zip(&*wait_queues).zip(1..).find_map(|((part, wait_queue), reached)| {
                if !wait_queue.lock().is_next(registration, attempt.run) {
                    return Some((
                        reached,
                        WaitState::Behind,
                        Step::WaitUntil { due: Tick::NEVER, keeps_worker: false },
                    ));
                }
                let (budget, default) = locked.budget(part);
                let due = budget.ready_at(default, part.weight, now);
                (due > now).then(|| {
                    let keeps_worker = attempt.run.is_some()
                        && !budget.is_paused(now)
                        && wait_queues
                            .iter()
                            .any(|wait_queue| wait_queue.lock().was_overtaken(registration));
                    (reached, WaitState::Next, Step::WaitUntil { due, keeps_worker })
                })
            });
        let (reached, last_state, step) = match holdup {
            Some(holdup) => holdup,
            None if must_yield => (parts.len(), WaitState::Next, Step::Done(Outcome::Yield)),
            None if attempt.permission != Permission::Granted => {
                (parts.len(), attempt.permission.wait_state(), Step::NeedsPermission)
            }
            None => {
                locked.charge(&parts, Budget::charge);
                wait_queues
                    .iter()
                    .for_each(|wait_queue| wait_queue.lock().serve(registration, &mut deferred));
                parts.iter().for_each(|part| locked.budget(part).0.close_queue_if_unused());
                self.registration = None;
                return Step::Done(Outcome::Passed);
            }
        };

        // A run that is behind others is not woken, so nothing would show that its queue is stalled or
        // paused. It must not keep its earlier keys from other queues meanwhile.
        let earlier_state = match last_state {
            WaitState::Behind if attempt.run.is_some() => WaitState::Blocked,
            WaitState::Behind => WaitState::Next,
            state => state,
        };
        for ((part, wait_queue), number) in parts.iter().zip(&*wait_queues).zip(1..) {
            if number > reached {
                wait_queue.lock().dequeue(registration, &mut deferred);
                continue;
            }
            let state = if number == reached { last_state } else { earlier_state };
            let waker = wakers.pop().expect("each part has a waker");
            let mut wait_queue = wait_queue.lock();
            wait_queue.enqueue(
                registration,
                part.weight,
                state,
                (waker, attempt.run),
                &mut deferred,
            );
            if number < reached {
                wait_queue.note_cleared(registration);
            }
        }
        step
    }

    fn lock(&self) -> LockedShards<'a, K> {
        self.sweep_if_due();
        let guards =
            self.lock_order.iter().map(|&index| (index, self.shards.lock(index))).collect();
        LockedShards { guards, now: self.shards.clock.now() }
    }

    /// A sweep drops keys, so it comes before anything is charged: a panic then loses nothing.
    fn sweep_if_due(&self) {
        let Some(&shard) = self.lock_order.first() else { return };
        let (sweep_at, now) = (self.shards.lock(shard).sweep_at, self.shards.clock.now());
        if now >= sweep_at {
            self.shards.sweep_due(shard, now);
        }
    }
}

impl<K> Drop for Charges<'_, K> {
    fn drop(&mut self) {
        let Some((registration, wait_queues)) = &self.registration else { return };
        let mut deferred = Deferred::default();
        wait_queues
            .iter()
            .for_each(|wait_queue| wait_queue.lock().leave(registration, &mut deferred));
    }
}

fn offer(wait_queues: &[WaitQueue], standing: Standing) -> Offer {
    wait_queues
        .iter()
        .map(|wait_queue| wait_queue.lock().offer(standing))
        .max()
        .unwrap_or(Offer::Alone(0))
}

/// Adds the weight of each repeated key to its first mention.
fn merge_repeats<K: Eq>(parts: impl Iterator<Item = Part<K>>) -> Vec<Part<K>> {
    let mut merged: Vec<Part<K>> = Vec::with_capacity(parts.size_hint().0);
    let mut seen = HashedMap::<(), usize>::default();
    for part in parts {
        match seen.find_by_value(part.hash, |&index| merged[index].key == part.key) {
            Some(first) => merged[seen[first]].weight += part.weight,
            None => {
                seen.insert(part.hash, (), merged.len());
                merged.push(part);
            }
        }
    }
    merged
}

/// The shards of a request, all locked at once.
struct LockedShards<'a, K> {
    guards: Vec<(usize, BriefMutexGuard<'a, BudgetShard<K>>)>,
    now: Tick,
}

/// Where a part's budget is while its shard is locked, and a weight that can pass there.
struct LockedPart {
    shard: usize,
    position: Position,
    weight: u32,
}

impl<K: Eq + Clone> LockedShards<'_, K> {
    /// Runs all the user code of a step, before the step changes anything.
    fn find_parts(&mut self, parts: &[Part<K>]) -> Result<Vec<LockedPart>, Overweight> {
        // An insertion moves other entries, so positions are taken only after the last one.
        for Part { hash, key, .. } in parts {
            let shard = self.shard(shard_of(*hash));
            if shard.budgets.find(*hash, key).is_none() {
                shard.insert(*hash, key.clone());
            }
        }
        let find = |part: &Part<K>| {
            let shard = self.shard(shard_of(part.hash));
            let position = shard.budgets.find(part.hash, &part.key);
            let position = position.expect("a throttle's key must be equal to its own clone");
            let weight = shard.budgets[position].check_weight(&shard.default, part.weight)?;
            Ok(LockedPart { shard: shard_of(part.hash), position, weight })
        };
        parts.iter().map(find).collect()
    }

    /// Gives a request its one rank, and registers it in the wait queues of all its keys.
    fn register(
        &mut self,
        parts: &[LockedPart],
        standing: Standing,
        shards: &BudgetTable<K>,
    ) -> (Registration, Vec<WaitQueue>) {
        let wait_queues =
            Vec::from_iter(parts.iter().map(|part| self.budget(part).0.open_queue().clone()));
        let rank = offer(&wait_queues, standing).rank(standing, shards.next_waiter_id());
        let registration = Registration { standing, rank, has_several_keys: parts.len() > 1 };
        wait_queues.iter().for_each(|wait_queue| wait_queue.lock().register(&registration));
        (registration, wait_queues)
    }

    fn charge(&mut self, parts: &[LockedPart], charge: fn(&mut Budget, &Rate, u32, Tick)) {
        let now = self.now;
        for part in parts {
            let (budget, default) = self.budget(part);
            charge(budget, default, part.weight, now);
        }
    }

    fn budget(&mut self, part: &LockedPart) -> (&mut Budget, &Rate) {
        let shard = self.shard(part.shard);
        (&mut shard.budgets[part.position], &shard.default)
    }

    fn shard(&mut self, index: usize) -> &mut BudgetShard<K> {
        let at = self.guards.partition_point(|&(locked, _)| locked < index);
        &mut self.guards[at].1
    }
}
