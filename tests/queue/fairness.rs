//! Tenants take turns, and no level starves within a group.

use keylane::{Action, AddOptions, Priority, WorkQueue};

use crate::harness::*;

type Job = (char, u32);

fn jobs(tenant: char, count: u32) -> impl Iterator<Item = Job> {
    (0..count).map(move |number| (tenant, number))
}

fn tenants_in_order(queue: &WorkQueue<Job>) -> String {
    finish_all(queue).into_iter().map(|(tenant, _)| tenant).collect()
}

#[tokio::test(start_paused = true)]
async fn one_key_waits_one_round_behind_fifty_tenants_with_backlogs() {
    let mut queue = builder().concurrency(8).fair_by(|key: &u32| key / 100).build().unwrap();
    queue.extend(0..5001);
    let runs = serve(&queue, |_, _| work(secs(1), Action::done()));
    queue.idle().await;
    assert_eq!(runs.of(5000), [secs(6)]);
}

#[test]
fn a_tenant_that_was_idle_has_saved_nothing_up() {
    let mut queue = builder().fair_by(|job: &Job| job.0).build().unwrap();
    queue.extend(jobs('a', 1).chain(jobs('b', 103)));
    (0..101).for_each(|_| queue.try_get().unwrap().finish(Action::done()));
    queue.extend(jobs('a', 3));
    assert_eq!(tenants_in_order(&queue), "bababa");
}

#[test]
fn a_turn_is_as_long_as_the_weight_and_a_weight_of_zero_counts_as_one() {
    let weight_of = |&tenant: &char| if tenant == 'a' { 3 } else { 0 };
    let mut queue = builder().fair_by_weighted(|job: &Job| job.0, weight_of).build().unwrap();
    queue.extend(jobs('a', 7).chain(jobs('b', 4)));
    assert_eq!(tenants_in_order(&queue), "aaabaaababb");
}

#[test]
fn priority_comes_before_turns() {
    let mut queue = builder().fair_by(|job: &Job| job.0).build().unwrap();
    queue.extend(jobs('a', 2));
    jobs('b', 2).for_each(|job| queue.add_with(job, AddOptions::new().priority(Priority::High)));
    assert_eq!(tenants_in_order(&queue), "bbaa");
}

#[test]
fn keys_in_a_full_group_cost_their_tenant_no_turn_and_earn_it_none() {
    let in_group = |job: &Job| (job.0 == 'a' && job.1 < 100).then_some(());
    let builder = builder().concurrency(2).fair_by(|job: &Job| job.0).group_by(in_group, 1);
    let mut queue = builder.build().unwrap();
    queue.extend(jobs('a', 102).chain(jobs('b', 8)));
    let hanging = take(&queue, ('a', 0));
    for job in [('b', 0), ('a', 100), ('b', 1), ('a', 101), ('b', 2), ('b', 3), ('b', 4)] {
        take(&queue, job).finish(Action::done());
    }
    hanging.finish(Action::done());
    assert!(tenants_in_order(&queue).starts_with("abababaa"));
}

/// Work that grew with the tenants at each hand-out would not end.
#[test]
fn thirty_thousand_tenants_take_turns_in_one_group_that_is_always_full() {
    const TENANTS: u32 = 30_000;
    let builder = builder().concurrency(2).fair_by(|key: &u32| key / 2).group_by(|_| Some(()), 1);
    let mut queue = builder.build().unwrap();
    queue.extend(0..2 * TENANTS);
    for key in (0..2).flat_map(|round| (0..TENANTS).map(move |tenant| 2 * tenant + round)) {
        let item = queue.try_get().unwrap();
        assert!(*item.key() == key && queue.try_get().is_none());
        item.finish(Action::done());
    }
}

#[test]
fn a_low_key_in_a_busy_group_runs_within_ten_hand_outs_of_that_group() {
    for busy in [Priority::Normal, Priority::High] {
        let queue = builder().concurrency(2).group_by(|job: &Job| Some(job.0), 1).build().unwrap();
        queue.add_with(('a', 0), AddOptions::new().priority(busy));
        queue.add_with(('a', 1), AddOptions::new().priority(Priority::Low));
        for _ in 0..9 {
            let item = take(&queue, ('a', 0));
            queue.add(('b', 0));
            take(&queue, ('b', 0)).finish(Action::done());
            item.finish(Action::requeue().priority(busy));
        }
        take(&queue, ('a', 1)).finish(Action::done());
    }
}

#[test]
fn a_low_key_that_its_group_serves_out_of_turn_spends_no_turn_of_its_tenant() {
    let in_group = |job: &Job| (job.0 == 'a' && job.1 < 2).then_some(());
    let queue = builder().fair_by(|job: &Job| job.0).group_by(in_group, 1).build().unwrap();
    let level = |job| if job == ('a', 0) { Priority::High } else { Priority::Low };
    for job in [('a', 0), ('b', 0), ('a', 1), ('a', 2)] {
        queue.add_with(job, AddOptions::new().priority(level(job)));
    }
    let gets_its_turn = (0..50).any(|_| {
        let item = queue.try_get().unwrap();
        let job = *item.key();
        item.finish(Action::requeue().priority(level(job)));
        job == ('a', 2)
    });
    assert!(gets_its_turn);
}

#[test]
fn a_tenant_that_is_busy_elsewhere_gets_its_turn_in_a_slow_group() {
    let in_group = |job: &Job| (job.0 == 'b' || job.1 == 0).then_some(());
    let builder = builder().concurrency(2).fair_by(|job: &Job| job.0).group_by(in_group, 1);
    let mut queue = builder.build().unwrap();
    queue.extend(jobs('b', 2).chain(jobs('a', 2)));
    let hand_outs_until_its_turn = (0..100).position(|_| {
        let slow = queue.try_get().unwrap();
        take(&queue, ('a', 1)).finish(Action::requeue());
        let is_its_turn = *slow.key() == ('a', 0);
        slow.finish(Action::requeue());
        is_its_turn
    });
    assert_eq!(hand_outs_until_its_turn, Some(19));
}
