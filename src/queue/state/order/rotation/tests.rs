//! The rules that only shift a tenant's usage or its wait a little, which a whole queue would hardly show.

use super::*;
use crate::Priority::{High, Normal};
use crate::queue::state::labels::Label;

fn tenants<const N: usize>(weights: [u32; N]) -> (Rotation, [TenantId; N]) {
    let mut rotation = Rotation::default();
    let ids = weights.map(|weight| {
        let id = rotation.tenants.create(&mut Some(Label::new(0, ())));
        rotation.tenants.join(id).weight = weight;
        id
    });
    (rotation, ids)
}

/// All at `Normal`, and in seconds.
impl Rotation {
    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.advance_to(self.now.after(Duration::from_secs(1)));
            if self.is_aging_due() {
                self.age();
            }
        }
    }

    fn enqueue(&mut self, tenant: TenantId) {
        self.count_queue(Normal, tenant);
        self.exchange(Normal, tenant, None, Some((1, (WaitQueueId::plain(Normal), NO_LABEL))));
    }

    fn dequeue(&mut self, tenant: TenantId) {
        self.exchange(Normal, tenant, Some(1), None);
        self.uncount_queue(Normal, tenant);
    }

    fn start(&mut self, tenant: TenantId) {
        self.count_worker(Normal, tenant, true, None);
    }

    fn run(&mut self, tenant: TenantId, seconds: u64) {
        self.start(tenant);
        self.pass(seconds);
        self.count_worker(Normal, tenant, false, Some(Duration::from_secs(seconds)));
    }

    /// Makes this the estimate of its runs, and charges it nothing.
    fn expect(&mut self, tenant: TenantId, seconds: u64) {
        for _ in 0..64 {
            self.start(tenant);
            self.count_worker(Normal, tenant, false, Some(Duration::from_secs(seconds)));
        }
    }

    fn spent(&self, tenant: TenantId) -> u64 {
        self.share(Normal, tenant).usage.spent() / 1000
    }

    /// How long it takes until the tenant's keys are overdue.
    fn wait_until_overdue(&mut self, tenant: TenantId) -> Option<u64> {
        (1..3600).find(|_| {
            self.pass(1);
            self.is_overdue(Normal, tenant, Need::NewKey)
        })
    }

    /// How long the last worker is kept from this tenant, from now on.
    fn wait_for_kept_worker(&mut self, rival: TenantId) -> u64 {
        let start = self.now;
        while self.keep_worker_from(Normal, rival) {
            assert!(self.keeps_worker());
            self.pass(1);
        }
        assert!(!self.keeps_worker());
        self.now.since(start).as_secs()
    }
}

#[test]
fn time_that_nobody_else_wanted_is_free() {
    let (mut rotation, [a, b]) = tenants([1, 1]);
    rotation.enqueue(b);
    rotation.run(a, 7);
    rotation.dequeue(b);
    rotation.run(a, 100);
    assert_eq!(rotation.spent(a), 7);
}

#[test]
fn a_tenant_that_comes_back_is_raised_to_the_floor_unless_it_was_only_held_up() {
    // It is owed 100 s when it is gone for a `gap`, in which the floor rises and two others work.
    let spent_after = |gap, is_at_budget: bool, has_worker: bool, has_link: bool| {
        let (mut rotation, [own, first, other]) = tenants([1; 3]);
        [own, first].into_iter().for_each(|it| rotation.enqueue(it));
        (0..10).for_each(|_| rotation.run(first, 10));
        [first, other]
            .into_iter()
            .chain(has_worker.then_some(own))
            .for_each(|it| rotation.start(it));
        let _link = has_link.then(|| rotation.tenants[own].usage.clone());
        if is_at_budget {
            rotation.count_at_budget(Normal, own, true);
        }
        rotation.dequeue(own);
        rotation.pass(gap);
        rotation.enqueue(own);
        rotation.spent(own)
    };
    for (has_worker, has_link) in [(false, false), (true, false), (false, true)] {
        assert_eq!(spent_after(3, false, has_worker, has_link), 103);
    }
    // It loses the work that was done meanwhile, and pays for its own worker.
    assert_eq!(spent_after(3, true, false, true), 2 * 3);
    assert_eq!(spent_after(3, false, true, true), 3 * 3 + 3);
    // At a budget it stays two runs below the floor.
    assert_eq!(spent_after(100, true, false, true), 200 - 2 * 10);
}

#[test]
fn a_new_tenant_starts_a_typical_run_behind_another_that_has_not_run_yet() {
    // A single run counts for at most eight typical ones.
    for (last_run, typical) in [(8, 8), (16, 12), (3600, (8 + 64) / 2)] {
        let (mut rotation, [known, first, second]) = tenants([1; 3]);
        rotation.expect(known, 8);
        rotation.run(known, last_run);
        rotation.enqueue(known);
        rotation.enqueue(first);
        rotation.dequeue(known);
        rotation.enqueue(second);
        rotation.enqueue(known);
        assert_eq!([known, first, second].map(|it| rotation.spent(it)), [0, 0, typical]);
    }
}

#[test]
fn a_wait_is_overdue_at_the_first_look_after_four_rounds_of_those_that_compete() {
    let (mut rotation, [own, working, queued, _idle]) = tenants([2, 3, 3, 100]);
    rotation.expect(own, 25);
    rotation.start(working);
    [own, queued].into_iter().for_each(|it| rotation.enqueue(it));
    // A round takes 25 s * 8 / 2. The wait counts from the first look, and four rounds end before the fifth.
    assert_eq!(rotation.wait_until_overdue(own), Some(5 * 120));
    assert_eq!(rotation.age(), [false, true, false]);
    assert!(!rotation.is_overdue(Normal, own, Need::WokenRun));
    assert!(!rotation.is_overdue(Normal, working, Need::NewKey));
}

#[test]
fn only_a_hand_out_in_turn_starts_a_wait_anew() {
    for (in_turn, looks) in [(false, 1), (true, 2)] {
        let (mut rotation, [own]) = tenants([1]);
        rotation.enqueue(own);
        rotation.pass(120);
        rotation.note_served(Normal, own, Need::NewKey, in_turn);
        assert_eq!(rotation.wait_until_overdue(own), Some(looks * 120));
    }
}

#[test]
fn of_the_overdue_tenants_that_have_a_worker_one_at_a_time_gets_another() {
    let (mut rotation, [without, first, second]) = tenants([1; 3]);
    [without, first, second].into_iter().for_each(|it| rotation.enqueue(it));
    rotation.pass(240);
    [first, second].into_iter().for_each(|it| rotation.start(it));
    for (tenant, is_extra) in [(without, false), (first, true)] {
        rotation.note_served(Normal, tenant, Need::NewKey, true);
        assert_eq!(rotation.is_overdue(Normal, second, Need::NewKey), !is_extra);
    }
    rotation.run(first, 0);
    assert!(rotation.is_overdue(Normal, second, Need::NewKey));
}

#[test]
fn tenants_with_blocked_runs_take_turns_at_being_rescued() {
    let (mut rotation, ids @ [a, b]) = tenants([1, 1]);
    for tenant in ids {
        rotation.count_blocked(Normal, tenant, true, false);
        rotation.add_woken(Normal, tenant, RunId::MIN);
    }
    assert_eq!(ids.map(|last| rotation.next_beside_blocked(Normal, last).unwrap().0), [b, a]);
}

/// The first tenant has just ended a run of 1 s, and has another at a budget. The second is 100 s ahead of it,
/// wants a worker, and has runs that take this long.
fn quick_beside(rivals_runs: u64) -> (Rotation, [TenantId; 3]) {
    let (mut rotation, ids @ [quick, rival, _]) = tenants([1; 3]);
    [quick, rival].into_iter().for_each(|it| rotation.enqueue(it));
    rotation.run(rival, 100);
    rotation.expect(rival, rivals_runs);
    rotation.count_at_budget(Normal, quick, true);
    rotation.run(quick, 1);
    rotation.dequeue(quick);
    (rotation, ids)
}

#[test]
fn a_worker_is_kept_from_a_slow_run_for_an_eighth_of_it_and_at_most_ten_seconds() {
    for (rivals_runs, kept) in [(4, 0), (24, 3), (800, 10)] {
        let (mut rotation, [quick, rival, _]) = quick_beside(rivals_runs);
        assert_eq!(rotation.wait_for_kept_worker(rival), kept);
        rotation.pass(5);
        rotation.start(rival);
        assert_eq!(rotation.spent(quick), 1 + kept);
    }
}

#[test]
fn a_worker_is_kept_only_for_a_tenant_that_is_away_and_behind() {
    let is_kept_after = |change: fn(&mut Rotation, [TenantId; 3])| {
        let (mut rotation, ids) = quick_beside(24);
        change(&mut rotation, ids);
        rotation.keep_worker_from(Normal, ids[1])
    };
    assert!(!is_kept_after(|it, [quick, ..]| it.enqueue(quick)));
    assert!(!is_kept_after(|it, [quick, ..]| _ = it.add_woken(Normal, quick, RunId::MIN)));
    assert!(!is_kept_after(|it, [quick, ..]| it.count_at_budget(Normal, quick, false)));
    let catch_up = |share: &mut Share| share.usage.charge(99_000_000_000, 1);
    let (mut rotation, [quick, rival, other]) = quick_beside(24);
    rotation.count_worker(High, rival, true, Some(Duration::from_secs(100)));
    assert!(!rotation.keep_worker_from(High, rival), "from another priority");
    for tenant in [quick, other] {
        rotation.count_at_budget(Normal, tenant, true);
        rotation.count_at_budget(Normal, tenant, false);
        assert!(rotation.keep_worker_from(Normal, rival), "one of its runs is still there");
    }
    rotation.update(Normal, quick, catch_up);
    assert!(!rotation.keep_worker_from(Normal, rival));
}

#[test]
fn a_slow_tenant_is_anticipated_in_place_of_a_quick_one_only_after_ten_seconds() {
    for (its_runs, after, takes_over) in [(4, 0, true), (5, 9, false), (5, 10, true)] {
        let (mut rotation, [_, _, other]) = quick_beside(24);
        rotation.expect(other, its_runs);
        rotation.count_at_budget(Normal, other, true);
        rotation.start(other);
        rotation.pass(after);
        rotation.count_worker(Normal, other, false, None);
        assert_eq!(rotation.anticipation.unwrap().tenant == other, takes_over);
    }
}

#[test]
fn no_worker_is_kept_for_a_tenant_whose_own_runs_have_turned_slow() {
    let (mut rotation, [quick, rival, _]) = quick_beside(24);
    rotation.start(quick);
    rotation.count_worker(Normal, quick, false, Some(Duration::from_secs(20)));
    assert_eq!(rotation.wait_for_kept_worker(rival), 0);
}
