//! Tenants share the workers' time, and no level starves within a group.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keylane::{Action, AddOptions, KeyState, Priority, WorkQueue, step_aside};
use tokio::time::{Instant, sleep};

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

#[tokio::test(start_paused = true)]
async fn a_tenant_that_was_idle_has_saved_nothing_up() {
    let mut queue = builder().fair_by(|job: &Job| job.0).build().unwrap();
    queue.extend(jobs('a', 1).chain(jobs('b', 103)));
    (0..101).for_each(|_| queue.try_get().unwrap().finish(Action::done()));
    queue.extend(jobs('a', 3));
    assert_eq!(tenants_in_order(&queue), "bababa");
}

#[tokio::test(start_paused = true)]
async fn a_turn_is_as_long_as_the_weight_and_a_weight_of_zero_counts_as_one() {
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

#[tokio::test(start_paused = true)]
async fn keys_in_a_full_group_cost_their_tenant_no_turn_and_earn_it_none() {
    let in_group = |job: &Job| (job.0 == 'a' && job.1 < 100).then_some(());
    let builder = builder().concurrency(2).fair_by(|job: &Job| job.0).group_by(in_group, 1);
    let mut queue = builder.build().unwrap();
    queue.extend(jobs('a', 102).chain(jobs('b', 8)));
    let mut hanging = take(&queue, ('a', 0));
    // It keeps its group full, and has no worker for which its tenant would be charged.
    let mut aside = tokio_test::task::spawn(hanging.step_aside(pending::<()>()));
    assert!(aside.poll().is_pending());
    for job in [('b', 0), ('a', 100), ('b', 1), ('a', 101), ('b', 2), ('b', 3), ('b', 4)] {
        take(&queue, job).finish(Action::done());
    }
    drop(aside);
    hanging.finish(Action::done());
    assert!(tenants_in_order(&queue).starts_with("abababaa"));
}

/// Work that grew with the tenants at each hand-out would not end.
#[tokio::test(start_paused = true)]
async fn thirty_thousand_tenants_take_turns_in_one_group_that_is_always_full() {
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

#[tokio::test(start_paused = true)]
async fn a_low_key_that_its_group_serves_out_of_turn_spends_no_turn_of_its_tenant() {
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

#[tokio::test(start_paused = true)]
async fn a_tenant_that_is_busy_elsewhere_gets_its_turn_in_a_slow_group() {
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
    // The group visits one of its two tenants at every other hand-out.
    assert!(hand_outs_until_its_turn.is_some_and(|hand_outs| hand_outs < 4));
}

#[tokio::test(start_paused = true)]
async fn one_overtaking_key_earns_its_tenants_backlog_one_hand_out_of_a_group() {
    let in_group = |job: &Job| (job.1 < 1000).then_some(());
    let weight = |&tenant: &char| if tenant == 'a' { 1 } else { 50 };
    let builder = builder().concurrency(2).fair_by_weighted(|job: &Job| job.0, weight);
    let mut queue = builder.group_by(in_group, 1).build().unwrap();
    queue.extend(jobs('b', 1000).chain(jobs('a', 1000)));
    let fills_the_group = take(&queue, ('b', 0));
    queue.add(('a', 1000));
    take(&queue, ('a', 1000)).finish(Action::done());
    fills_the_group.finish(Action::done());
    let order = tenants_in_order(&queue);
    // Ten turns of its own, and the one visit.
    assert!(order[..510].matches('a').count() <= 11, "{order}");
}

#[tokio::test(start_paused = true)]
async fn slow_runs_of_one_tenant_do_not_fill_the_workers() {
    for (concurrency, head_start) in [(8, 0), (8, 1), (2, 0), (64, 0)] {
        let mut queue =
            builder().concurrency(concurrency).fair_by(|job: &Job| job.0).build().unwrap();
        let start = Instant::now();
        queue.extend(jobs('a', 1000));
        serve(&queue, |job, _| {
            work(if job.0 == 'a' { secs(60) } else { millis(10) }, Action::done())
        });
        if head_start > 0 {
            sleep(secs(head_start)).await;
        }
        for last_run in Vec::from_iter(jobs('b', 200).map(|job| queue.add_and_wait(job))) {
            last_run.await.unwrap();
        }
        assert!(start.elapsed() < secs(120), "{:?} at {concurrency}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_runs_all_hang_gets_one_worker_beyond_its_share() {
    let mut queue = builder().concurrency(8).fair_by(|job: &Job| job.0).build().unwrap();
    queue.extend(jobs('q', 50).chain(jobs('h', 50)));
    serve(&queue, |job, _| work(secs(if job.0 == 'h' { 1 << 20 } else { 5 }), Action::requeue()));
    sleep(secs(3 * 3600)).await;
    let is_running = |job: &Job| queue.status(job).unwrap().state == KeyState::Running;
    assert_eq!(jobs('h', 50).filter(is_running).count(), 5);
}

/// Plays tenants that always have a backlog, each with a weight and the time of its runs. Returns the workers'
/// time that each has had after `warm_up`.
async fn time_at_work(
    concurrency: usize,
    tenants: Vec<(u32, Duration)>,
    steps_aside: bool,
    (warm_up, span): (Duration, Duration),
) -> Vec<Duration> {
    let weights = tenants.clone();
    let builder = builder().concurrency(concurrency);
    let builder = builder.fair_by_weighted(|key: &(usize, _)| key.0, move |&it| weights[it].0);
    let (mut queue, start) = (builder.build().unwrap(), Instant::now());
    // Enough that a tenant does not run out of woken runs while it is owed the workers.
    let keys = 60 * concurrency;
    queue.extend((0..tenants.len()).flat_map(|it| (0..keys).map(move |key| (it, key))));
    let times = Arc::new(Mutex::new(vec![Duration::ZERO; tenants.len()]));
    let counted = times.clone();
    serve(&queue, move |(tenant, _), _| {
        let (time, counted) = (tenants[tenant].1, counted.clone());
        async move {
            if steps_aside {
                step_aside(sleep(millis(1))).await;
            }
            let within = |moment: Duration| moment.clamp(warm_up, warm_up + span);
            counted.lock().unwrap()[tenant] +=
                within(start.elapsed() + time) - within(start.elapsed());
            work(time, Action::requeue()).await
        }
    });
    sleep(warm_up + span).await;
    queue.check_invariants();
    queue.abort().await;
    times.lock().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn tenants_get_the_workers_time_within_a_tenth_of_their_weights() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..12 {
        let tenants = (0..rng.usize(2..6)).map(|_| (rng.u32(1..5), secs(rng.u64(5..=60))));
        let (tenants, concurrency) = (Vec::from_iter(tenants), 1 << rng.u8(..4));
        let span = secs(20_000);
        let times = time_at_work(concurrency, tenants.clone(), rng.bool(), (secs(0), span)).await;
        let weights: u32 = tenants.iter().map(|tenant| tenant.0).sum();
        for (tenant, time) in tenants.iter().zip(&times) {
            let share = time.div_duration_f64(span * concurrency as u32 * tenant.0 / weights);
            assert!((0.9..1.1).contains(&share), "{times:?} for {tenants:?} on {concurrency}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_with_fast_runs_has_its_share_in_every_minute() {
    for minute in [0, 1, 2, 7] {
        let tenants = vec![(1, secs(60)), (1, millis(200))];
        let times = time_at_work(8, tenants, false, (secs(60 * minute), secs(60))).await;
        assert!(times[1] > times[0] / 2, "{times:?} in minute {minute}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_comes_late_has_no_claim_on_the_time_before() {
    let mut queue = builder().concurrency(4).fair_by(|job: &Job| job.0).build().unwrap();
    let runs = serve(&queue, |_, _| work(secs(1), Action::requeue()));
    queue.extend(jobs('a', 20));
    sleep(secs(1000)).await;
    queue.extend(jobs('b', 20));
    sleep(secs(100)).await;
    let late = runs.all().into_iter().filter(|(_, at)| *at > secs(1000));
    assert!((180..=220).contains(&late.filter(|(job, _)| job.0 == 'a').count()));
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_the_time_that_a_tenant_was_owed_before_it_fell_idle() {
    // One that is new, one that is known, and the one that had the time.
    for (late, idle) in [('c', 1), ('k', 1), ('b', 1), ('b', 86_400)] {
        let mut queue = builder().fair_by(|job: &Job| job.0).build().unwrap();
        serve(&queue, |job, _| {
            work(secs(if job == ('b', 0) { 3600 } else { 1 }), Action::requeue_after(secs(1 << 30)))
        });
        // `a` waits an hour for `b`.
        queue.extend([('k', 0), ('b', 0), ('a', 0), ('b', 1)]);
        sleep(secs(3603 + idle)).await;
        queue.extend(jobs(if idle > 1 { 'n' } else { 'a' }, 10_000));
        sleep(secs(10)).await;
        let start = Instant::now();
        queue.add_and_wait((late, 7)).await.unwrap();
        assert!(start.elapsed() <= secs(3), "{late}: {:?}", start.elapsed());
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_that_come_and_go_do_not_starve_one_with_a_backlog() {
    for time in [millis(1), secs(1), secs(60)] {
        let mut queue = builder().concurrency(8).fair_by(|job: &Job| job.0).build().unwrap();
        let runs = serve(&queue, move |_, _| work(time, Action::done()));
        queue.extend(jobs('#', 10_000));
        for tenant in 'a'..='x' {
            let queue = queue.clone();
            tokio::spawn(async move {
                while queue.add_and_wait((tenant, 0)).await.is_ok() {
                    sleep(time).await;
                }
            });
        }
        sleep(600 * time).await;
        let count = |tenant| runs.all().iter().filter(|run| run.0.0 == tenant).count();
        let (backlog, small) = (count('#'), count('a'));
        assert!(10 * backlog >= 9 * small && small >= 150, "{time:?}: {backlog} and {small}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_pays_for_the_whole_run_of_an_item_though_no_getter_waits() {
    let mut queue = builder().fair_by(|job: &Job| job.0).build().unwrap();
    queue.extend(jobs('a', 2).chain(jobs('b', 9)));
    let mut order = String::new();
    while let Some(item) = queue.try_get() {
        order.push(item.key().0);
        sleep(millis(if item.key().0 == 'a' { 4500 } else { 1000 })).await;
        item.finish(Action::done());
    }
    assert_eq!(order, "abbbbbabbbb");
}

#[tokio::test(start_paused = true)]
async fn short_runs_of_a_heavy_tenant_add_up() {
    let tenants = vec![(200, millis(100)), (200, secs(1))];
    let times = time_at_work(1, tenants, false, (secs(0), secs(60))).await;
    assert!(times[0].abs_diff(times[1]) <= secs(2), "{times:?}");
}

#[test]
fn a_group_gives_way_when_it_owes_a_hand_out_to_one_level_and_the_queue_to_another() {
    let queue = builder().group_by(|&key: &char| (key != '-').then_some(()), 1).build().unwrap();
    let add = |key, priority| queue.add_with(key, AddOptions::new().priority(priority));
    add('l', Priority::Low);
    add('-', Priority::High);
    take(&queue, '-').finish(Action::done());
    add('n', Priority::Normal);
    for _ in 0..8 {
        add('h', Priority::High);
        take(&queue, 'h').finish(Action::done());
    }
    add('h', Priority::High);
    assert_eq!(finish_all(&queue), ['l', 'n', 'h']);
}

#[tokio::test(start_paused = true)]
async fn a_tenants_runs_that_keep_coming_back_get_nine_workers_for_each_of_its_new_keys() {
    for tenants in ["a", "ab"] {
        let mut queue = builder().fair_by(|job: &Job| job.0).build().unwrap();
        queue.extend(tenants.chars().flat_map(|tenant| jobs(tenant, 1000)));
        let runs = serve(&queue, |job, _| async move {
            sleep(secs(1)).await;
            for _ in 0..if job < ('a', 3) { 1000 } else { 0 } {
                step_aside(sleep(millis(1))).await;
                sleep(secs(1)).await;
            }
            Action::done()
        });
        sleep(secs(200) * tenants.len() as u32).await;
        let keys = runs.all().iter().filter(|run| run.0.0 == 'a').count();
        assert!((18..=24).contains(&keys), "{keys} keys among {tenants}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_its_share_explains_earns_a_light_tenant_no_run() {
    let tenants = vec![(1, secs(60)), (20, secs(10))];
    let times = time_at_work(1, tenants, false, (secs(0), secs(21 * 600))).await;
    assert!(times[0].abs_diff(secs(600)) <= secs(60), "{times:?}");
}

#[test]
fn a_group_gives_way_only_once_while_it_owes_a_hand_out() {
    let in_group = |job: &Job| job.0.is_alphabetic().then_some(());
    let mut queue = builder().concurrency(2).group_by(in_group, 1).build().unwrap();
    // The older keys take each turn that the queue gives `Normal`.
    queue.extend(jobs('-', 20).chain(jobs('n', 1)));
    let add = |key, priority| queue.add_with((key, 0), AddOptions::new().priority(priority));
    for number in 0..9 {
        add('h', Priority::High);
        let fills_the_group = take(&queue, ('h', 0));
        take(&queue, ('-', number)).finish(Action::done());
        fills_the_group.finish(Action::done());
    }
    for next in ['l', 'n'] {
        add('l', Priority::Low);
        let mut hand_outs = (0..10).map(|_| {
            add('+', Priority::High);
            let item = queue.try_get().unwrap();
            let key = item.key().0;
            item.finish(Action::done());
            key
        });
        assert_eq!(hand_outs.find(|key| key.is_alphabetic()), Some(next));
    }
}

#[tokio::test(start_paused = true)]
async fn a_groups_visits_take_every_other_of_its_hand_outs() {
    let in_group = |job: &Job| (job.0 == 'b' || job.1 == 0).then_some(());
    let builder = builder().concurrency(2).fair_by(|job: &Job| job.0).group_by(in_group, 1);
    let mut queue = builder.build().unwrap();
    queue.extend(jobs('b', 2).chain(jobs('a', 2)));
    let is_visited = |_: &u32| {
        let slow = queue.try_get().unwrap();
        (0..2).for_each(|_| take(&queue, ('a', 1)).finish(Action::requeue()));
        let is_visited = *slow.key() == ('a', 0);
        slow.finish(Action::requeue());
        is_visited
    };
    // `a` is never at the front when the group has room, and shares the visits with `b`.
    assert_eq!((0..100).filter(is_visited).count(), 25);
}

#[tokio::test(start_paused = true)]
async fn a_group_that_has_room_again_serves_the_tenant_that_has_had_the_least_by_then() {
    let in_group = |job: &Job| (job.1 == 0).then_some(());
    let weight = |&tenant: &char| if tenant == 'a' { 2 } else { 1 };
    let builder = builder().concurrency(4).fair_by_weighted(|job: &Job| job.0, weight);
    let mut queue = builder.group_by(in_group, 1).build().unwrap();
    let [fills_the_group, of_a, of_b] = [('x', 0), ('a', 1), ('b', 1)].map(|job| {
        queue.add(job);
        take(&queue, job)
    });
    queue.extend([('b', 0), ('a', 0)]);
    sleep(millis(100)).await;
    of_b.finish(Action::done());
    // Both find the group full while the run of `a` is still expected to take a second.
    assert!(queue.try_get().is_none());
    of_a.finish(Action::done());
    fills_the_group.finish(Action::done());
    assert_eq!(tenants_in_order(&queue), "ab");
}
