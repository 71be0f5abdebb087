//! No budget is kept for a run that cannot go on, and no run passes while its queue holds calls back.

use super::*;

/// Lines up `keys` runs of the tenant `a`, and then gives the queue's only worker to a long run.
async fn stalled_queue(budget: &Budget, calls: &Calls, keys: u32, time: u32) -> WorkQueue<Key> {
    let queue = budget.serve(workers(1), calls);
    add(&queue, 'a', keys, Priority::Normal);
    line_up().await;
    queue.add(('w', time));
    queue
}

#[tokio::test(start_paused = true)]
async fn a_queue_with_no_free_worker_holds_up_no_other_and_keeps_its_places() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let _busy = stalled_queue(&budget, &calls, 10, 2000).await;
        add(&budget.serve(workers(1), &calls), 'b', 100, Priority::Normal);
        turns(30).await;
        let expected = ["a", &"b".repeat(20), &"a".repeat(9), "b"].concat();
        assert_eq!(calls.tenants(), expected, "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_it_hold_up_a_caller_outside_a_run_or_a_try() {
    for budget in Budget::both() {
        let _busy = stalled_queue(&budget, &Calls::new(), 10, 600_000).await;
        assert!(timeout(TURN, budget.turn()).await.is_ok(), "{budget:?}");
        turns(2).await;
        assert!(budget.try_turn(), "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_queue_does_not_lose_every_turn_to_an_idle_one() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let busy = budget.serve(workers(1), &calls);
        add(&busy, 'a', 20, Priority::Normal);
        line_up().await;
        (330..500).for_each(|time| busy.add(('w', time)));
        add(&budget.serve(workers(1), &calls), 'b', 1000, Priority::Normal);
        // Each waits for at most two long runs: to become first, and after it has been overtaken.
        sleep(secs(20)).await;
        assert_eq!(calls.of('a'), 20, "{budget:?}");
        assert_eq!(calls.len(), 201, "{budget:?}: a turn was wasted");
    }
}

#[tokio::test(start_paused = true)]
async fn an_overtaken_run_lends_its_worker_through_the_throttles_own_pause() {
    let (throttle, calls) = (Throttle::new(TEN_A_SECOND).unwrap(), Calls::new());
    let budget = Budget::Throttle(throttle.clone());
    let queue = stalled_queue(&budget, &calls, 2, 1000).await;
    budget.turn().await;
    throttle.pause((), secs(600));
    sleep(secs(2)).await;
    assert!(timeout(secs(1), queue.add_and_wait(('w', 1))).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn runs_that_keep_their_workers_pass_those_of_their_own_queue_that_need_one() {
    for budget in Budget::both() {
        for is_plain in [true, false] {
            let (calls, shared) = (Calls::new(), budget.clone());
            let noted = calls.clone();
            let queue = serve(workers(2), move |key| {
                let (budget, calls) = (shared.clone(), noted.clone());
                async move {
                    match key.0 {
                        'a' => step_aside(budget.turn()).await,
                        _ if is_plain => budget.turn().await,
                        // This asks to lend its worker, and does not, since it also waits for a timer.
                        _ => timeout(secs(600), step_aside(budget.turn())).await.unwrap(),
                    }
                    calls.note(key);
                    Action::done()
                }
            });
            add(&queue, 'a', 20, Priority::Normal);
            line_up().await;
            add(&queue, 'k', 20, Priority::Normal);
            turns(40).await;
            assert_eq!(calls.len(), 40, "{budget:?}, {is_plain}: {}", calls.tenants());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_run_passes_in_its_queues_pause_and_all_keep_their_places() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let queue = budget.serve(fair(), &calls);
        add(&queue, 'a', 10_000, Priority::Normal);
        line_up().await;
        queue.pause();
        sleep(secs(60)).await;
        assert_eq!(calls.len(), 1, "{budget:?}");
        queue.resume();
        sleep(TURN * 20 + millis(1)).await;
        let keys = Vec::from_iter(calls.all().iter().map(|call| call.0.1));
        assert_eq!(keys, Vec::from_iter(0..22), "{budget:?}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_back_a_run_that_finds_no_line_but_not_its_try() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let (shared, noted) = (budget.clone(), calls.clone());
        let queue = serve(workers(3), move |key| {
            let (budget, calls) = (shared.clone(), noted.clone());
            async move {
                sleep(secs(key.1.into())).await;
                match key.0 {
                    'a' => step_aside(budget.turn()).await,
                    'p' => budget.turn().await,
                    _ => assert!(budget.try_turn()),
                }
                calls.note(key);
                Action::done()
            }
        });
        [('a', 1), ('p', 2), ('t', 3)].into_iter().for_each(|key| queue.add(key));
        line_up().await;
        queue.pause();
        sleep(secs(60)).await;
        assert_eq!(calls.tenants(), "t", "{budget:?}");
        queue.resume();
        turns(2).await;
        assert_eq!(calls.len(), 3, "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn another_queue_goes_on_through_a_pause_and_a_quiet_tenant_waits_one_round_after_it() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let (paused, other) = (budget.serve(fair(), &calls), budget.serve(fair(), &calls));
        add(&paused, 'a', 500, Priority::Normal);
        line_up().await;
        paused.pause();
        add(&other, 'b', 1000, Priority::Normal);
        turns(600).await;
        assert_eq!((calls.of('a'), calls.of('b')), (1, 600), "{budget:?}");
        paused.resume();
        turns(1).await;
        add(&paused, 'c', 1, Priority::Normal);
        add(&other, 'd', 1, Priority::Normal);
        // The one that is next, and a turn for each of the four tenants.
        turns(1 + 4).await;
        assert_eq!((calls.of('c'), calls.of('d')), (1, 1), "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_gets_only_probes_and_ends_when_the_backend_is_back() {
    for budget in Budget::both() {
        let (calls, shared) = (Calls::new(), budget.clone());
        let noted = calls.clone();
        let queue = serve(fair().adaptive(Adaptive::between(1, 512)), move |key| {
            let (budget, calls) = (shared.clone(), noted.clone());
            async move {
                step_aside(budget.turn()).await;
                calls.note(key);
                sleep(millis(10)).await;
                if calls.0.elapsed() < secs(600) { Action::overloaded() } else { Action::done() }
            }
        });
        add(&queue, 'a', 10_000, Priority::Normal);
        sleep(secs(60)).await;
        let before = calls.len();
        sleep(secs(540)).await;
        // One in 4.5 s, and twice that since a run that steps aside halves the wait.
        let probes = calls.len() - before;
        assert!((100..=240).contains(&probes), "{budget:?}: {probes} calls");
        sleep(secs(10)).await;
        let before = calls.len();
        turns(100).await;
        assert_eq!(calls.len() - before, 100, "{budget:?}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn close_cancels_the_runs_that_wait_and_lets_those_finish_that_have_passed() {
    for budget in Budget::both() {
        let (calls, shared) = (Calls::new(), budget.clone());
        let noted = calls.clone();
        let queue = serve(workers(8), move |key| {
            let (budget, calls) = (shared.clone(), noted.clone());
            async move {
                step_aside(budget.turn()).await;
                calls.note(key);
                step_aside(sleep(secs(5))).await;
                calls.note(('r', key.1));
                Action::done()
            }
        });
        add(&queue, 'a', 100, Priority::Normal);
        line_up().await;
        turns(9).await;
        queue.close();
        sleep(secs(60)).await;
        assert_eq!((calls.of('a'), calls.of('r'), budget.waiting()), (10, 10, 0), "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_heavy_request_passes_though_it_only_ever_gets_the_worker_above_the_concurrency() {
    let throttle = Throttle::new(Rate::window(4, secs(2))).unwrap();
    let locks = Arc::new(keylane::KeyedMutex::new());
    let _never_free = locks.lock(()).await;
    throttle.try_acquire(()).unwrap();
    let shared = locks.clone();
    let queue = serve(workers(1), move |key| {
        let (throttle, locks) = (throttle.clone(), shared.clone());
        async move {
            if key.0 == 'h' {
                step_aside(throttle.acquire_many((), 4)).await.unwrap();
                return Action::done();
            }
            sleep(secs(3)).await;
            throttle.acquire(()).await;
            // Beside a wait its call counts as blocked, which lets one more run go on.
            let _ = timeout(secs(1), locks.lock(())).await;
            Action::requeue()
        }
    });
    let heavy = queue.add_and_wait(('h', 0));
    queue.add(('l', 0));
    assert!(timeout(secs(20), heavy).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_run_does_not_time_out_while_a_throttle_has_it_keep_its_worker() {
    let throttle = Throttle::new(Rate::window(1, secs(60))).unwrap();
    throttle.try_acquire(()).unwrap();
    let shared = throttle.clone();
    let queue = serve(workers(1).timeout(secs(20)), move |key| {
        let throttle = shared.clone();
        async move {
            match key.0 {
                'w' => step_aside(throttle.acquire(())).await,
                _ => sleep(secs(10)).await,
            }
            Action::done()
        }
    });
    let waiter = queue.add_and_wait(('w', 0));
    // The only worker is busy when the next token comes, so that goes to somebody else.
    queue.add_after(('b', 0), secs(55));
    sleep(secs(61)).await;
    throttle.try_acquire(()).unwrap();
    sleep(secs(10)).await;
    assert_eq!(queue.stats().aside, 0);
    assert_eq!(waiter.await.unwrap().outcome, keylane::Outcome::Done);
}

#[tokio::test(start_paused = true)]
async fn a_paused_queues_older_waiter_lets_no_other_queues_starve() {
    let throttle = Throttle::new(Rate::window(1, millis(100))).unwrap();
    throttle.try_acquire(()).unwrap();
    let [paused, idle, busy] = [1, 8, 1].map(|count| {
        let throttle = throttle.clone();
        serve(workers(count), move |key| {
            let throttle = throttle.clone();
            async move {
                step_aside(throttle.acquire(())).await;
                sleep(millis(100)).await;
                if key.0 == 'w' { Action::done() } else { Action::requeue() }
            }
        })
    });
    paused.add(('w', 0));
    sleep(millis(1)).await;
    paused.pause();
    // The idle queue takes every turn that `Low` gets while the busy one has no worker.
    add(&idle, 'e', 4, Priority::Low);
    add(&busy, 'e', 2, Priority::Normal);
    sleep(secs(2)).await;
    add(&busy, 'w', 1, Priority::Low);
    sleep(secs(10)).await;
    assert!(busy.status(&('w', 0)).is_none(), "{:?}", busy.explain(&('w', 0)));
}

#[tokio::test(start_paused = true)]
async fn the_oldest_waiter_goes_ahead_of_any_priority_after_ten_rounds_and_no_sooner() {
    for (passed_over, next) in [(19, 'h'), (20, 'a')] {
        let (budget, calls) =
            (Budget::Throttle(Throttle::new(TEN_A_SECOND).unwrap()), Calls::new());
        let (paused, other) = (budget.serve(fair(), &calls), budget.serve(fair(), &calls));
        add(&paused, 'a', 3, Priority::Normal);
        line_up().await;
        turns(1).await;
        paused.pause();
        add(&other, 'b', 100, Priority::Normal);
        turns(passed_over).await;
        paused.resume();
        add(&other, 'h', 1, Priority::High);
        turns(1).await;
        assert_eq!(calls.tenants(), format!("aa{}{next}", "b".repeat(passed_over as usize)));
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_take_turns_beside_the_old_waiters_of_a_paused_queue() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let (paused, other) = (budget.serve(fair(), &calls), budget.serve(fair(), &calls));
        add(&paused, 'a', 10, Priority::Normal);
        line_up().await;
        paused.pause();
        add(&other, 'b', 200, Priority::Normal);
        turns(15).await;
        add(&other, 'c', 200, Priority::Normal);
        turns(10).await;
        assert_eq!(calls.of('c'), 5, "{budget:?}: {}", calls.tenants());
    }
}

#[tokio::test(start_paused = true)]
async fn another_queues_low_waiters_do_not_use_up_the_turns_of_one_behind_a_stalled_backlog() {
    let (throttle, calls) = (Throttle::new(Rate::window(1, TURN)).unwrap(), Calls::new());
    let [idle, busy] = [8, 1].map(|count| {
        let (throttle, calls) = (throttle.clone(), calls.clone());
        serve(workers(count), move |key| {
            let (throttle, calls) = (throttle.clone(), calls.clone());
            async move {
                step_aside(throttle.acquire(())).await;
                calls.note(key);
                sleep(TURN * 3 / 2).await;
                if key.0 == 'i' { Action::requeue() } else { Action::done() }
            }
        })
    });
    // Too many are older for its age to help it.
    add(&busy, 'b', 500, Priority::Normal);
    add(&idle, 'i', 4, Priority::Low);
    sleep(secs(2)).await;
    add(&busy, 'l', 1, Priority::Low);
    // Ten turns for each `Low` waiter up to itself, and one for each to get a worker.
    turns(5 * 11).await;
    assert_eq!(calls.of('l'), 1, "{}", calls.tenants());
}
