//! Behind a budget too, tenants share the workers' time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

/// Each run takes a turn, and then works for as long as its tenant's runs take.
fn serve_runs(
    budget: &Budget,
    workers: usize,
    takes: fn(char) -> Duration,
) -> (WorkQueue<Key>, Calls) {
    let (budget, calls) = (budget.clone(), Calls::new());
    let noted = calls.clone();
    let queue = serve(fair().concurrency(workers), move |key| {
        let (budget, calls) = (budget.clone(), noted.clone());
        async move {
            step_aside(budget.turn()).await;
            calls.note(key);
            sleep(takes(key.0)).await;
            Action::done()
        }
    });
    (queue, calls)
}

/// Those of `q` are quick, and all others slow.
fn quick_or_slow(tenant: char) -> Duration {
    if tenant == 'q' { millis(10) } else { secs(60) }
}

#[tokio::test(start_paused = true)]
async fn quick_runs_do_not_take_turns_with_slow_ones() {
    for (workers, slow_tenants, head_start) in
        [(4, 1, 100), (4, 1, 0), (1, 1, 100), (2, 3, 70), (8, 20, 0), (8, 20, 200)]
    {
        for budget in Budget::both() {
            let (queue, calls) = serve_runs(&budget, workers, quick_or_slow);
            ('A'..).take(slow_tenants).for_each(|it| add(&queue, it, 30, Priority::Normal));
            sleep(secs(head_start)).await;
            add(&queue, 'q', 200, Priority::Normal);
            // A slow run before it is known to be slow, a wait for a worker, and the 20 s of the budget.
            // Each slow tenant that has had no worker yet is owed one first.
            let rounds = 2 + slow_tenants.div_ceil(workers) as u64;
            sleep(secs(60 * rounds + 20)).await;
            assert_eq!(calls.of('q'), 200, "{workers}, {slow_tenants}, {head_start}: {budget:?}");
            queue.abort().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_hundred_quick_runs_take_under_two_minutes_beside_runs_of_one() {
    for budget in Budget::both() {
        let (queue, calls) = serve_runs(&budget, 4, quick_or_slow);
        add(&queue, 's', 2000, Priority::Normal);
        sleep(secs(100)).await;
        add(&queue, 'q', 200, Priority::Normal);
        sleep(secs(120)).await;
        assert_eq!(calls.of('q'), 200, "{budget:?}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_get_equal_time_where_the_workers_are_scarcer_than_the_budget() {
    let takes = |tenant| secs(u64::from(tenant) - u64::from('a') + 2);
    for tenants in [2, 3, 12] {
        for budget in Budget::both() {
            let (queue, calls) = serve_runs(&budget, 4, takes);
            ('a'..)
                .take(tenants)
                .for_each(|it| add(&queue, it, 1500 / tenants as u32, Priority::Normal));
            sleep(secs(600)).await;
            for tenant in ('a'..).take(tenants) {
                let time = takes(tenant).as_secs_f64() * calls.of(tenant) as f64;
                let share = time * tenants as f64 / (4.0 * 600.0);
                assert!((0.9..1.1).contains(&share), "{tenant} of {tenants}: {share}, {budget:?}");
            }
            queue.abort().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_pays_for_the_time_that_a_worker_is_kept_for_it() {
    for budget in Budget::both() {
        let (queue, calls) = serve_runs(&budget, 1, quick_or_slow);
        add(&queue, 's', 100, Priority::Normal);
        add(&queue, 'q', 4000, Priority::Normal);
        sleep(secs(660)).await;
        assert!(calls.of('s').abs_diff(6) <= 1, "{}: {budget:?}", calls.of('s'));
        assert!(calls.of('q').abs_diff(3300) <= 330, "{}: {budget:?}", calls.of('q'));
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_is_kept_in_vain_idles_for_an_eighth_of_a_run() {
    let (throttle, calls) = (Throttle::new(Rate::bucket(1, secs(3600), 20)).unwrap(), Calls::new());
    let noted = calls.clone();
    let queue = serve(fair().concurrency(1), move |key| {
        let (throttle, calls) = (throttle.clone(), noted.clone());
        async move {
            if key.0 == 'q' {
                step_aside(throttle.acquire(())).await;
            }
            calls.note(key);
            sleep(quick_or_slow(key.0)).await;
            Action::done()
        }
    });
    add(&queue, 's', 100, Priority::Normal);
    sleep(secs(590)).await;
    add(&queue, 'q', 30, Priority::Normal);
    sleep(secs(15)).await;
    assert_eq!(
        queue.explain(&('s', 10)).unwrap().detail,
        "it is another tenant's turn, and the last free worker is kept for a tenant with quicker runs"
    );
    sleep(secs(125)).await;
    assert_eq!(calls.of('q'), 20);
    let (_, began) = *calls.all().iter().find(|call| call.0 == ('s', 10)).unwrap();
    assert!((secs(607)..secs(608)).contains(&began), "{began:?}");
    assert_eq!(calls.of('s'), 13, "it is kept once");
}

#[tokio::test(start_paused = true)]
async fn a_thousand_tenants_make_no_herd() {
    let (throttle, polls) = (Throttle::new(TEN_A_SECOND).unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = polls.clone();
    let queue =
        serve(WorkQueue::builder().fair_by(|key: &Key| key.1 / 3).concurrency(4), move |key| {
            let (throttle, polls) = (throttle.clone(), counted.clone());
            async move {
                let mut turn = std::pin::pin!(throttle.acquire(()));
                step_aside(std::future::poll_fn(|cx| {
                    polls.fetch_add(1, Relaxed);
                    turn.as_mut().poll(cx)
                }))
                .await;
                // The workers and the throttle take turns at being the scarcer.
                sleep(millis(if key.1 / 3 % 7 == 0 { 2500 } else { 10 })).await;
                Action::done()
            }
        });
    add(&queue, 'a', 3000, Priority::Normal);
    queue.idle().await;
    // To join, to become first, to pass, after a stall, and for two invitations. Each may take two polls.
    assert!(polls.load(Relaxed) <= 3000 * 12, "{polls:?} polls");
}

#[tokio::test(start_paused = true)]
async fn no_worker_is_kept_for_a_tenant_that_only_waits_for_anothers_run() {
    let throttle = Throttle::new(Rate::bucket(1, secs(500), 1)).unwrap();
    throttle.try_acquire(()).unwrap();
    let in_group = |key: &Key| (key.1 == 0).then_some(());
    let queue = serve(fair().concurrency(1).group_by(in_group, 1), move |key| {
        let throttle = throttle.clone();
        async move {
            match key.1 {
                0 => loop {
                    step_aside(throttle.acquire(())).await;
                },
                _ => sleep(secs(60)).await,
            }
            Action::done()
        }
    });
    add(&queue, 's', 100, Priority::Normal);
    sleep(secs(1)).await;
    queue.add(('q', 0));
    for _ in 0..3000 {
        sleep(secs(1)).await;
        let stats = queue.stats();
        assert_eq!(stats.running - stats.aside, 1, "{:?}", queue.explain(&('s', 99)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_goes_on_while_all_are_blocked_does_not_starve_its_tenants_other_keys() {
    let locks = Arc::new(keylane::KeyedMutex::new());
    let _never_free = locks.lock(()).await;
    let shared = locks.clone();
    let queue = serve(fair().concurrency(1), move |key| {
        let locks = shared.clone();
        async move {
            match key {
                ('p', 0) => loop {
                    step_aside(sleep(millis(1))).await;
                    sleep(secs(5)).await;
                },
                ('p', _) => Action::done(),
                _ => {
                    // Its worker is blocked, so the other run goes on, for five times as long.
                    let _ = timeout(secs(1), locks.lock(())).await;
                    Action::requeue()
                }
            }
        }
    });
    queue.add(('p', 0));
    queue.add(('b', 0));
    sleep(secs(60)).await;
    assert!(timeout(secs(600), queue.add_and_wait(('p', 1))).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_long_run_makes_its_tenants_next_ones_seem_long_unless_it_only_waited_for_a_slot() {
    for (wait, workers) in [("for a slot", 4), ("for a lock", 1), ("aside, and then works", 1)] {
        let (limit, locks) =
            (keylane::ProvisioningLimit::new(1), Arc::new(keylane::KeyedMutex::new()));
        limit.adopt(());
        let (calls, held) = (Calls::new(), locks.try_lock(()).unwrap());
        let shared = (limit.clone(), locks.clone(), calls.clone());
        let queue = serve(fair().concurrency(8), move |key| {
            let (limit, locks, calls) = shared.clone();
            async move {
                match (key, wait) {
                    (('a', 99), "for a slot") => drop(limit.acquire().await),
                    (('a', 99), "for a lock") => drop(locks.lock(()).await),
                    (('a', 99), _) => {
                        drop(step_aside(limit.acquire()).await);
                        sleep(secs(100)).await;
                    }
                    _ => {
                        calls.note(key);
                        std::future::pending().await
                    }
                }
                Action::requeue_after(secs(86_400))
            }
        });
        queue.add(('a', 99));
        sleep(secs(100)).await;
        drop(held);
        limit.release(&());
        sleep(secs(200)).await;
        ['a', 'b'].into_iter().for_each(|tenant| add(&queue, tenant, 8, Priority::Normal));
        sleep(secs(1)).await;
        assert_eq!(calls.of('a'), workers, "it waited {wait}");
    }
}

/// The backlog of `s` is stalled, since the free worker is owed to `q`, whose quick runs have taken the last
/// hundred turns.
async fn passing_a_stalled_tenant(budget: &Budget) -> (WorkQueue<Key>, Calls) {
    let (queue, calls) = serve_runs(budget, 2, |it| if it == 's' { secs(60) } else { millis(10) });
    add(&queue, 's', 100, Priority::Normal);
    sleep(secs(600)).await;
    add(&queue, 'q', 500, Priority::Normal);
    turns(100).await;
    line_up().await;
    (queue, calls)
}

/// A tenant's oldest waiter is within a round of the front, so it waits for the first waiter and one more.
#[track_caller]
fn assert_they_take_turns(order: &str, tenants: [char; 2]) {
    for tenant in tenants {
        assert!(order.split(tenant).all(|others| others.len() <= 2), "{order}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_keeps_passing_a_stalled_one_takes_turns_with_a_newcomer() {
    for is_in_another_queue in [false, true] {
        for budget in Budget::both() {
            let (queue, calls) = passing_a_stalled_tenant(&budget).await;
            let (before, other) = (calls.len(), budget.serve(fair(), &calls));
            add(if is_in_another_queue { &other } else { &queue }, 'n', 100, Priority::Normal);
            turns(100).await;
            assert_they_take_turns(&calls.tenants()[before..], ['q', 'n']);
            queue.abort().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_has_passed_a_stalled_one_takes_turns_with_it_once_workers_are_free() {
    for budget in Budget::both() {
        let (queue, calls) = passing_a_stalled_tenant(&budget).await;
        queue.set_concurrency(1000).unwrap();
        // For the overdue waiter, and for a round in which the tenants catch up.
        turns(1 + 2).await;
        let before = calls.len();
        turns(100).await;
        assert_they_take_turns(&calls.tenants()[before..], ['q', 's']);
        queue.abort().await;
    }
}
