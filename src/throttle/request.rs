//! A request for one key or several, which are charged all or none, and the wait for it.

use std::hash::{BuildHasher, Hash};
use std::task::{Context, Poll, Waker, ready};

use super::budget::Budget;
use super::line::Arrival;
use super::table::{BudgetShard, BudgetTable, shard_of};
use super::{Overweight, ThrottleError, Throttled};
use crate::Rate;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::collections::wait_list::Wakeups;
use crate::context;
use crate::coop::{Yield, spend_without_yielding};
use crate::explain::blocker::Blocker;
use crate::sync::BriefMutexGuard;
use crate::time::{Alarm, Tick};

/// While it waits, a request stands in the lines of its keys up to the first that holds it up.
///
/// Standing in all of them would let a request that waits for its VM block the whole subscription.
pub(super) struct Request<'a, K> {
    shards: &'a BudgetTable<K>,
    /// One for each distinct key, in the caller's order.
    parts: Vec<Part<K>>,
    /// The shards of the parts, ascending and distinct.
    lock_order: Vec<usize>,
    /// `Some` while it stands in any line.
    arrival: Option<Arrival>,
    alarm: Alarm,
    coop: Yield,
}

#[derive(PartialEq)]
enum Step {
    Passed,
    /// It could pass, but its task has to yield first. It keeps its place meanwhile.
    Yield,
    /// When to look again, unless it is woken.
    WaitUntil(Tick),
}

struct Part<K> {
    hash: u64,
    key: K,
    weight: u64,
}

impl<'a, K: Hash + Eq + Clone> Request<'a, K> {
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
        Self {
            shards,
            parts,
            lock_order,
            arrival: None,
            alarm: Alarm::default(),
            coop: Yield::default(),
        }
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
        locked.charge(&parts);
        Ok(())
    }

    /// It charges in the poll that completes, so a caller that is polled late still stays within
    /// the rate.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Overweight>> {
        context::poll_wait(cx, || Blocker::Primitive("a throttle"), |cx| self.poll_in_line(cx))
    }

    fn poll_in_line(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Overweight>> {
        loop {
            match self.pass_or_stand(cx.waker()) {
                Ok(Step::Passed) => {
                    spend_without_yielding();
                    return Poll::Ready(Ok(()));
                }
                Ok(Step::Yield) => ready!(self.coop.spend(cx)),
                Ok(Step::WaitUntil(due)) => {
                    ready!(self.alarm.poll_until(&self.shards.clock, due, cx))
                }
                Err(overweight) => return self.coop.spend(cx).map(|()| Err(overweight)),
            }
        }
    }

    fn pass_or_stand(&mut self, waker: &Waker) -> Result<Step, Overweight> {
        // Each is swapped for the one that a line held, which is then dropped outside the mutexes.
        let mut wakers = vec![Some(waker.clone()); self.parts.len()];
        let mut unused = Vec::new();
        let mut wakeups = Wakeups::default();
        let mut locked = self.lock();
        let parts = locked.find_parts(&self.parts)?;
        let now = locked.now;
        let holdup = parts.iter().enumerate().find_map(|(index, part)| {
            let (budget, default) = locked.budget(part);
            let ready_at = budget.ready_at(default, part.weight, self.arrival, now);
            (ready_at > now).then_some((index, ready_at))
        });

        let (step, lines_to_stand_in) = match holdup {
            Some((index, ready_at)) => (Step::WaitUntil(ready_at), index + 1),
            None if self.coop.is_due() => (Step::Yield, parts.len()),
            None => (Step::Passed, 0),
        };
        if step != Step::Passed {
            self.arrival.get_or_insert_with(|| self.shards.next_arrival());
        } else {
            locked.charge(&parts);
        }
        if let Some(arrival) = self.arrival {
            for (index, (part, waker)) in parts.iter().zip(&mut wakers).enumerate() {
                let line = locked.budget(part).0.line_mut();
                if index < lines_to_stand_in {
                    *waker = line.stand(arrival, part.weight, waker.take());
                } else {
                    unused.extend(line.leave(arrival, &mut wakeups));
                }
            }
        }
        self.arrival = self.arrival.filter(|_| step != Step::Passed);
        Ok(step)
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

impl<K> Drop for Request<'_, K> {
    fn drop(&mut self) {
        let Some(arrival) = self.arrival else { return };
        let mut own_wakers = Vec::new();
        let mut wakeups = Wakeups::default();
        let stands_in = |budget: &Budget| budget.line().is_some_and(|line| line.contains(arrival));
        for part in &self.parts {
            let budgets = &mut self.shards.lock(shard_of(part.hash)).budgets;
            if let Some(position) = budgets.find_by_value(part.hash, stands_in) {
                own_wakers.extend(budgets[position].line_mut().leave(arrival, &mut wakeups));
            }
        }
    }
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
    /// Runs all the foreign code of a step, before the step changes anything.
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

    fn charge(&mut self, parts: &[LockedPart]) {
        let now = self.now;
        for part in parts {
            let (budget, default) = self.budget(part);
            budget.charge(default, part.weight, now);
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
