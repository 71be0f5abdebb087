//! What has to hold between ticks, when nothing is left to poll: the right runs have the workers, and no
//! worker, lock, budget or slot idles while somebody could use it.

use std::collections::BTreeMap;

use keylane::KeyState;

use super::books::{Books, Pending, QueueBooks, Resource, Run};
use super::setup::{BUDGET, RATE, Runner, Shutdown};
use super::world::World;

pub type Verdict = Result<(), String>;

fn ensure(holds: bool, violation: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(violation()) }
}

pub fn check(world: &World) -> Verdict {
    let books = world.books();
    let states = (0..world.objects.len()).map(|key| Some(world.queue_of(key).status(&key)?.state));
    let workers = world.queues.each_ref().map(|it| it.stats().running - it.stats().aside);
    let may_keep_a_worker = [0, 1].map(|queue| may_keep_a_worker(world, &books, queue));
    let view = View { world, books: &books, states: states.collect(), workers, may_keep_a_worker };
    for queue in 0..2 {
        view.check_workers(queue)?;
        view.check_close(queue)?;
    }
    view.check_ready_keys()?;
    for resource in [Resource::Lock(0), Resource::Lock(1), Resource::Permits, Resource::SharedCall]
    {
        view.check_exclusive(resource)?;
    }
    view.check_throttle()?;
    view.check_adaptive_limit()?;
    view.check_slots()
}

/// A fair queue may keep its last free worker for a tenant that has given one up and has a run aside at a
/// budget, for an eighth of another tenant's run.
fn may_keep_a_worker(world: &World, books: &Books, queue: usize) -> bool {
    let QueueBooks { tenants, shutdown, .. } = &books.queues[queue];
    let is_at_budget = |run: &Run| {
        let budgets = [Resource::Throttle, Resource::AdaptiveCalls];
        !run.must_keep() && budgets.into_iter().any(|budget| run.has(Pending::For(budget)))
    };
    let is_expected_back = |own: usize| {
        let rivals = tenants.iter().enumerate().filter(|&(tenant, _)| tenant != own);
        let longest = rivals.map(|(_, rival)| rival.longest_run).max().unwrap_or_default();
        tenants[own].last_seen.is_some_and(|seen| seen.elapsed() < longest / 8)
    };
    let waiters = books.runs.iter().filter(|(_, run)| run.queue == queue && is_at_budget(run));
    world.setup.queues[queue].is_fair()
        && shutdown.is_none()
        && waiters.map(|(&key, _)| world.objects[key].tenant.into()).any(is_expected_back)
}

struct View<'a> {
    world: &'a World,
    books: &'a Books,
    states: Vec<Option<KeyState>>,
    /// How many each queue says are taken.
    workers: [usize; 2],
    may_keep_a_worker: [bool; 2],
}

/// A key or a permit that wants room at the limit.
struct Claim {
    key: usize,
    weight: usize,
    zone: Option<usize>,
}

impl View<'_> {
    fn runs_of(&self, queue: usize) -> impl Iterator<Item = (&usize, &Run)> {
        self.books.runs.iter().filter(move |(_, run)| run.queue == queue)
    }

    fn waiters(&self, resource: Resource) -> impl Iterator<Item = (usize, &Run)> + Clone {
        let runs = self.books.runs.iter().map(|(&key, run)| (key, run));
        runs.filter(move |(_, run)| run.has(Pending::For(resource)))
    }

    fn may_be_in_outage(&self, queue: usize) -> bool {
        self.world.setup.queues[queue].is_adaptive() && self.books.queues[queue].has_seen_overload
    }

    fn has_free_worker(&self, queue: usize) -> bool {
        let taken = self.workers[queue] + usize::from(self.may_keep_a_worker[queue]);
        taken < self.world.concurrency[queue] && !self.may_be_in_outage(queue)
    }

    /// Whether the run would be polled if it were woken.
    fn can_go_on(&self, run: &Run) -> bool {
        run.must_keep() || self.has_free_worker(run.queue)
    }

    /// Whether it would also be let through to a call.
    fn can_call(&self, run: &Run) -> bool {
        let queue = &self.books.queues[run.queue];
        let is_paused = queue.is_paused && queue.shutdown != Some(Shutdown::Close);
        self.can_go_on(run) && !is_paused && !self.may_be_in_outage(run.queue)
    }

    fn is_group_full(&self, key: usize) -> bool {
        self.world.group_of(key).is_some_and(|(group, limit)| self.books.in_use(group) >= limit)
    }

    /// Whether the key would be handed out if it were due.
    fn can_start(&self, key: usize) -> bool {
        let queue = self.world.objects[key].queue;
        let books = &self.books.queues[queue];
        let is_paced =
            self.world.settings_of(key).is_paced() && books.hand_outs.count(RATE.1) >= RATE.0;
        let is_open = !books.is_paused && books.shutdown.is_none();
        self.has_free_worker(queue) && is_open && !is_paced && !self.is_group_full(key)
    }

    fn check_workers(&self, queue: usize) -> Verdict {
        let least = self.runs_of(queue).filter(|(_, run)| run.must_keep()).count();
        let most = self.runs_of(queue).filter(|(_, run)| !run.must_lend()).count();
        let (workers, runs) = (self.workers[queue], || Vec::from_iter(self.runs_of(queue)));
        ensure(workers >= least, || format!("a run lends its worker beside a call: {:?}", runs()))?;
        ensure(workers <= most, || format!("a run keeps its worker while aside: {:?}", runs()))?;
        ensure(workers <= self.world.concurrency[queue] + 1, || format!("{workers} workers"))
    }

    fn check_close(&self, queue: usize) -> Verdict {
        if self.books.queues[queue].shutdown != Some(Shutdown::Close)
            || self.world.setup.queues[queue].runner == Runner::Get
        {
            return Ok(());
        }
        self.runs_of(queue).try_for_each(|(key, run)| {
            ensure(run.has_worked || run.has_seemed_to_work || !run.must_lend(), || {
                format!("close spared key {key}, which has only waited")
            })
        })
    }

    fn check_ready_keys(&self) -> Verdict {
        (0..self.states.len()).try_for_each(|key| {
            ensure(self.states[key] != Some(KeyState::Ready) || !self.can_start(key), || {
                format!("a worker idles while key {key} is ready")
            })
        })
    }

    /// What is handed to one waiter may lie unused, but only while that one has no worker.
    fn check_exclusive(&self, resource: Resource) -> Verdict {
        let mut waiters = self.waiters(resource).peekable();
        let is_wanted = waiters.peek().is_some() && waiters.all(|(_, run)| self.can_call(run));
        ensure(!is_wanted || self.books.in_use(resource) > 0, || format!("{resource:?} idles"))
    }

    /// A heavy waiter is right to keep lighter ones from the budget.
    fn check_throttle(&self) -> Verdict {
        let left = BUDGET.0.saturating_sub(self.books.throttle_passes.count(BUDGET.1));
        let mut waiters = self.waiters(Resource::Throttle);
        let all_fit = waiters.clone().all(|(key, _)| self.world.objects[key].weight <= left);
        match waiters.find(|(_, run)| self.can_call(run)) {
            Some((key, _)) if all_fit && !self.books.is_throttle_paused() => {
                Err(format!("the throttle idles while key {key} could use it"))
            }
            _ => Ok(()),
        }
    }

    /// Its limit is at least 1, unless it has heard of an overload.
    fn check_adaptive_limit(&self) -> Verdict {
        let has_heard = self.books.refused_calls > 0
            || self.books.queues.iter().any(|it| it.has_seen_overload || it.shutdown.is_some());
        let is_wanted = self.waiters(Resource::AdaptiveCalls).any(|(_, run)| self.can_call(run));
        ensure(has_heard || !is_wanted || self.books.in_use(Resource::AdaptiveCalls) > 0, || {
            "the adaptive limit idles".into()
        })
    }

    /// Sorts the keys into those for which room may be kept, and those that are in line. Each of the
    /// latter comes with whether it could use a slot now.
    fn claims(&self) -> (Vec<Claim>, Vec<(Claim, bool)>) {
        let (mut kept, mut in_line, mut kept_for_group) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (key, progress) in self.books.keys.iter().enumerate() {
            let slot = self.world.objects[key].slot;
            let weight = slot.map_or(1, |slot| slot.weight);
            let claim = || Claim { key, weight, zone: slot.map(|slot| slot.zone) };
            let run = self.books.runs.get(&key);
            let is_paused = self.books.queues[self.world.objects[key].queue].is_paused;
            if progress.operation_ends.is_none() && self.world.slots.holds(&key) {
                kept.push(claim());
            } else if let Some(run) = run.filter(|run| run.has(Pending::For(Resource::Slots))) {
                match self.can_call(run) {
                    true => in_line.push((claim(), true)),
                    // Each branch of a fan-out may have been given a permit.
                    false => kept.extend((0..if slot.is_some() { 1 } else { 3 }).map(|_| claim())),
                }
            } else if progress.is_in_line {
                match self.states[key] {
                    Some(KeyState::Running) => kept.push(claim()),
                    // One key of a full group may keep a slot, once it has lost one.
                    Some(KeyState::Ready) if self.is_group_full(key) => {
                        let group = self.world.group_of(key).map(|(group, _)| group);
                        kept_for_group.entry((group, claim().zone, weight)).or_insert_with(claim);
                    }
                    Some(KeyState::Ready) if !is_paused => kept.push(claim()),
                    _ => {}
                }
                let is_parked = self.states[key] == Some(KeyState::Waiting);
                in_line.push((claim(), is_parked && self.can_start(key)));
            }
        }
        kept.extend(kept_for_group.into_values());
        (kept, in_line)
    }

    /// A waiter that does not fit is right to keep lighter ones from the room that it is waiting for.
    fn check_slots(&self) -> Verdict {
        if self.books.broken > 0 || self.books.is_limit_closed {
            return Ok(());
        }
        let ((kept, in_line), setup) = (self.claims(), &self.world.setup);
        let room = |resource, cap: usize, zone: Option<usize>| {
            let kept = kept.iter().filter(|claim| zone.is_none() || claim.zone == zone);
            cap.saturating_sub(
                self.books.in_use(resource) + kept.map(|it| it.weight).sum::<usize>(),
            )
        };
        let in_all = room(Resource::Slots, setup.slots(), None);
        let in_zones =
            [0, 1].map(|zone| room(Resource::Zone(zone), setup.zone_limit(), Some(zone)));
        let heaviest = |zone: Option<usize>| {
            let claims = in_line.iter().filter(|(claim, _)| zone.is_none() || claim.zone == zone);
            claims.map(|(claim, _)| claim.weight).max().unwrap_or(0)
        };
        let has_room = [0, 1].map(|zone| heaviest(Some(zone)) <= in_zones[zone]);
        let could_use = |(claim, can_go): &&(Claim, bool)| {
            *can_go && claim.zone.is_none_or(|zone| has_room[zone])
        };
        match in_line.iter().find(could_use) {
            Some((claim, _)) if heaviest(None) <= in_all => {
                Err(format!("a slot idles while key {} could use it", claim.key))
            }
            _ => Ok(()),
        }
    }
}
