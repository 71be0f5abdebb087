//! A request for one key or several, which are charged all or none, and the wait for it.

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
use crate::ranked_line::{Attempt, Gate, Leftovers, Line, Seat, Stance, Step, Wait, Waiting};
use crate::sync::BriefMutexGuard;
use crate::time::Tick;

pub(super) struct Request<'a, K> {
    charges: Charges<'a, K>,
    /// Whether it has tried to pass without joining a line.
    pub(super) has_tried: bool,
    wait: Wait,
    waiting: Option<Waiting<'a>>,
    coop: Yield,
}

/// While it waits, a request stands in the lines of its keys up to the first that holds it up.
///
/// Standing in all of them would let a request that waits for its VM block the whole subscription.
pub(super) struct Charges<'a, K> {
    shards: &'a BudgetTable<K>,
    /// One for each distinct key, in the caller's order.
    parts: Vec<Part<K>>,
    /// The shards of the parts, ascending and distinct.
    lock_order: Vec<usize>,
    /// `Some` while it waits, with the line of each part.
    seat: Option<(Seat, Vec<Line>)>,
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
            let attempt = |attempt: &Attempt<'_>| self.charges.pass_or_stand(attempt, must_yield);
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

/// Lets an async form try for its budget without joining a line, unless its task has to yield or its queue
/// holds calls back. Outside a run it looks for the context only once.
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
        Self { shards, parts, lock_order, seat: None }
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

    fn pass_or_stand(&mut self, attempt: &Attempt<'_>, must_yield: bool) -> Step<Outcome> {
        // Those that no line takes are dropped outside the mutexes.
        let mut wakers = vec![attempt.waker.clone(); self.parts.len()];
        let mut leftovers = Leftovers::default();
        let mut locked = self.lock();
        let parts = match locked.find_parts(&self.parts) {
            Ok(parts) => parts,
            Err(overweight) => return Step::Done(Outcome::Refused(overweight)),
        };
        let now = locked.now;
        if let Some((seat, lines)) = &mut self.seat {
            lines.iter().for_each(|line| line.lock().update(seat));
        }
        let standing = attempt.standing;
        let can_move_up = |(seat, lines): &mut (Seat, Vec<_>)| {
            seat.can_move_up(standing, || offer(lines, standing))
        };
        let old = self.seat.take_if(can_move_up);
        let (seat, lines) =
            self.seat.get_or_insert_with(|| locked.enter(&parts, standing, self.shards));
        if let Some((seat, lines)) = old {
            lines.iter().for_each(|line| line.lock().leave(&seat, &mut leftovers));
        }

        // How many lines it has reached, and its stance in the last of them.
        let holdup = parts.iter().zip(&*lines).zip(1..).find_map(|((part, line), reached)| {
            if !line.lock().is_next(seat, attempt.run) {
                return Some((
                    reached,
                    Stance::Behind,
                    Step::WaitUntil { due: Tick::NEVER, keeps_worker: false },
                ));
            }
            let (budget, default) = locked.budget(part);
            let due = budget.ready_at(default, part.weight, now);
            (due > now).then(|| {
                let keeps_worker = attempt.run.is_some()
                    && !budget.is_paused(now)
                    && lines.iter().any(|line| line.lock().was_overtaken(seat));
                (reached, Stance::Next, Step::WaitUntil { due, keeps_worker })
            })
        });
        let (reached, last_stance, step) = match holdup {
            Some(holdup) => holdup,
            None if must_yield => (parts.len(), Stance::Next, Step::Done(Outcome::Yield)),
            None if attempt.gate != Gate::Open => {
                (parts.len(), attempt.gate.stance(), Step::AtGate)
            }
            None => {
                locked.charge(&parts, Budget::charge);
                lines.iter().for_each(|line| line.lock().serve(seat, &mut leftovers));
                parts.iter().for_each(|part| locked.budget(part).0.close_line_if_unused());
                self.seat = None;
                return Step::Done(Outcome::Passed);
            }
        };

        // A run that is behind others is not woken, so nothing would show that its queue is stalled or
        // paused. It must not keep its earlier keys from other queues meanwhile.
        let earlier_stance = match last_stance {
            Stance::Behind if attempt.run.is_some() => Stance::Away,
            Stance::Behind => Stance::Next,
            stance => stance,
        };
        for ((part, line), number) in parts.iter().zip(&*lines).zip(1..) {
            if number > reached {
                line.lock().step_out(seat, &mut leftovers);
                continue;
            }
            let stance = if number == reached { last_stance } else { earlier_stance };
            let waker = wakers.pop().expect("each part has a waker");
            line.lock().stand(seat, part.weight, stance, (waker, attempt.run), &mut leftovers);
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
        let Some((seat, lines)) = &self.seat else { return };
        let mut leftovers = Leftovers::default();
        lines.iter().for_each(|line| line.lock().leave(seat, &mut leftovers));
    }
}

fn offer(lines: &[Line], standing: Standing) -> Offer {
    lines.iter().map(|line| line.lock().offer(standing)).max().unwrap_or(Offer::Alone(0))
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

    /// Gives a request its one rank, and enters it in the lines of all its keys.
    fn enter(
        &mut self,
        parts: &[LockedPart],
        standing: Standing,
        shards: &BudgetTable<K>,
    ) -> (Seat, Vec<Line>) {
        let lines =
            Vec::from_iter(parts.iter().map(|part| self.budget(part).0.open_line().clone()));
        let rank = offer(&lines, standing).rank(standing, shards.next_place());
        let seat = Seat { standing, rank, has_several_keys: parts.len() > 1 };
        lines.iter().for_each(|line| line.lock().enter(&seat));
        (seat, lines)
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
