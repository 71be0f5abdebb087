//! What must not mislead the rule: no-ops, errors, time aside, broken keys and calls that hang.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_run_that_keeps_stepping_aside_does_not_put_the_probes_off() {
    let backend = Backend::new(64);
    backend.serve(adaptive(), 2000, async |backend, key| {
        if key == 0 {
            loop {
                step_aside(sleep(secs(2))).await;
            }
        }
        backend.call_then(Action::requeue()).await
    });
    backend.assert_outage_is_probed(300, FULL_RATE, "a poller").await;
}

#[tokio::test(start_paused = true)]
async fn probes_that_step_aside_neither_flood_an_outage_nor_prolong_it() {
    let backend = Backend::new(64);
    backend.serve(adaptive(), 2000, async |backend, _| {
        step_aside(sleep(millis(100))).await;
        backend.call_then(Action::requeue()).await
    });
    backend.play(0, 600).await;
    let (_, calls) = backend.play(0, 600).await;
    assert!(calls <= 300, "{calls} calls");

    let backend = Backend::new(0);
    let queue = backend.serve(adaptive(), 1000, async |backend, key| match key {
        100..600 => step_aside(pending()).await,
        _ => backend.call_then(Action::done()).await,
    });
    while queue.stats().aside == 0 {
        sleep(secs(1)).await;
    }
    backend.play(64, 60).await;
    assert_eq!(queue.len(), 500);
}

#[tokio::test(start_paused = true)]
async fn no_ops_do_not_end_an_outage() {
    for (percent, time) in [(30, 0), (90, 0), (90, 5), (50, 15), (50, 40)] {
        let backend = Backend::new(64);
        let queue = backend.serve(adaptive().concurrency(64), 2000, move |backend, _| async move {
            if backend.draw(100) >= percent {
                return backend.call_then(Action::requeue()).await;
            } else if time > 0 {
                sleep(millis(time)).await;
            }
            Action::requeue()
        });
        let case = format!("{percent}% no-ops of {time} ms");
        backend.assert_outage_is_probed(300, FULL_RATE * 9 / 10, &case).await;
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn nor_do_the_steps_that_lead_up_to_a_call() {
    let steps: [(_, _, fn() -> Action); 4] = [
        ("advance", 0, Action::advance),
        ("keep_failures", 0, || Action::advance().keep_failures()),
        ("a slow keep_failures", 60, || Action::advance().keep_failures()),
        ("wait_for", 0, || Action::wait_for(async {})),
    ];
    for (case, time, step) in steps {
        let (backend, mut stepped) = (Backend::new(64), HashSet::new());
        let queue = backend.serve(adaptive(), 2000, move |backend, key| {
            let calls = !stepped.insert(key) && stepped.remove(&key);
            async move {
                if calls {
                    return backend.call_then(Action::requeue()).await;
                } else if time > 0 {
                    sleep(millis(time)).await;
                }
                step()
            }
        });
        backend.assert_outage_is_probed(300, FULL_RATE * 3 / 4, case).await;
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_ends_when_the_backend_answers_with_errors() {
    let failures: [fn() -> Action; 2] = [|| Action::requeue().after_error("400"), Action::give_up];
    for failure in failures {
        let backend = Backend::new(0);
        let queue = backend.serve(adaptive(), 2000, move |backend, _| async move {
            backend.call_then(failure()).await
        });
        sleep(secs(60)).await;
        let (answered, _) = backend.play(64, 30).await;
        assert!(answered > 800 && queue.stats().concurrency == 8, "{answered}");
        queue.abort().await;
    }

    let limit = AdaptiveLimit::new(BOUNDS).unwrap();
    for _ in 0..20 {
        limit.acquire(()).await.overloaded();
    }
    let start = Instant::now();
    for _ in 0..16 {
        let _permit = limit.acquire(()).await;
        sleep(millis(200)).await;
    }
    assert!(start.elapsed() < secs(8) && limit.limit(&()) > 1, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn broken_objects_do_not_bring_an_adaptive_limit_down() {
    for (percent, is_scattered) in [(10, true), (30, true), (10, false)] {
        let (backend, queue) = (Backend::new(64), WorkQueue::builder().concurrency(512));
        let queue = backend.serve(queue, 1000, move |backend, key| async move {
            let rank = if is_scattered { Rng::with_seed(key.into()).u32(..) } else { key };
            match backend.call_within_limit(rank % 100 < percent).await {
                true => Action::requeue_after(secs(1)),
                false => Action::retry(),
            }
        });
        let start = Instant::now();
        while backend.play(64, 30).await.0 < FULL_RATE * 30 * 85 / 100 {
            assert!(start.elapsed() < secs(300), "{percent}% broken");
        }
        let (served, refused) = backend.play(64, 30).await;
        assert!(served >= FULL_RATE * 30 * 3 / 4 && refused <= served / 10, "{percent}%: {served}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_retries_of_one_broken_key_do_not_lower_an_adaptive_limit() {
    let backend = Backend::new(64);
    let queue = backend.serve(WorkQueue::builder(), 1, async |backend, _| {
        backend.call_within_limit(true).await;
        backend.refused.fetch_add(1, Relaxed);
        Action::retry()
    });
    while backend.refused.load(Relaxed) < 12 {
        sleep(millis(100)).await;
    }
    assert_eq!(backend.limit.limit(&()), 8);
    queue.abort().await;
}

#[tokio::test(start_paused = true)]
async fn a_region_that_hangs_until_the_queues_timeout_does_not_keep_the_workers() {
    let (backend, hangs) = (Backend::new(64), Arc::new(AtomicBool::new(false)));
    let (sick, is_sick) = (Backend::new(64), hangs.clone());
    backend.serve(WorkQueue::builder().timeout(secs(30)), 2000, move |backend, key| {
        let (backend, is_sick) =
            (if key % 2 == 0 { backend } else { sick.clone() }, is_sick.clone());
        async move {
            let permit = step_aside(backend.limit.acquire(())).await;
            if key % 2 == 1 && is_sick.load(Relaxed) {
                pending::<()>().await;
            }
            assert!(backend.call().await);
            permit.succeeded();
            Action::requeue_after(secs(1))
        }
    });
    let (before, _) = backend.play(64, 60).await;
    hangs.store(true, Relaxed);
    sleep(secs(90)).await;
    let (during, _) = backend.play(64, 60).await;
    assert!(before > 1000 && during >= before, "{before}, then {during}");
}

#[tokio::test(start_paused = true)]
async fn it_falls_though_every_key_has_been_refused_before() {
    let backend = Backend::new(4);
    let handler = async |backend: Arc<Backend>, _| backend.call_then(Action::done()).await;
    let queue = backend.serve(adaptive().concurrency(512), 500, handler);
    let (_, refused) = backend.play(4, 30).await;
    assert!(queue.is_empty() && refused <= 600, "{} left, {refused} refused", queue.len());

    let backend = Backend::new(64);
    backend.serve(adaptive(), 1000, async |backend, _| backend.call_then(Action::requeue()).await);
    backend.play(64, 20).await;
    backend.play(0, 7200).await;
    let (served, refused) = backend.play(4, 30).await;
    assert!(served >= 450 && refused <= 60, "{served} served, {refused} refused");
}

#[tokio::test(start_paused = true)]
async fn a_healthy_key_does_not_wait_behind_the_probes_of_broken_ones() {
    for (broken, idle) in [(7, 7200), (20, 7200), (1000, 600), (1000, 7200)] {
        let queue = adaptive().concurrency(64);
        let queue = Backend::new(64).serve(queue, broken, move |backend, key| async move {
            if key < broken { refuse().await } else { backend.call_then(Action::done()).await }
        });
        sleep(secs(idle)).await;
        assert!(broken > 7 || queue.stats().concurrency >= 60);
        let ran = timeout(secs(5), queue.add_and_wait(broken)).await;
        assert!(ran.is_ok(), "{broken} broken keys, after {idle} s");
        queue.check_invariants();
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn broken_newcomers_leave_every_other_probe_to_the_line() {
    let backend = Backend::new(0);
    let queue = backend.serve(adaptive(), 100, async |backend, key| match key {
        ..100 => backend.call_then(Action::done()).await,
        _ => refuse().await,
    });
    for key in 100..175 {
        queue.add(key);
        backend.play(if key < 160 { 0 } else { 64 }, 1).await;
        queue.check_invariants();
    }
    assert!(backend.served.load(Relaxed) > 0);
}

/// One call a second, where one at a time would make five.
#[tokio::test(start_paused = true)]
async fn a_small_quota_is_found_by_a_queue_and_by_a_limit() {
    for case in ["a queue", "a queue whose runs step aside", "a limit"] {
        let quota = Arc::new(Throttle::new(Rate::bucket(1, secs(1), 5)).unwrap());
        let (backend, has_limit) = (Backend::new(64), case == "a limit");
        let queue = if has_limit { WorkQueue::builder() } else { adaptive() };
        let queue = backend.serve(queue, 200, move |backend, _| {
            let quota = quota.clone();
            async move {
                if case == "a queue whose runs step aside" {
                    step_aside(sleep(millis(20))).await;
                }
                let permit = if has_limit {
                    Some(step_aside(backend.limit.acquire(())).await)
                } else {
                    None
                };
                if quota.try_acquire(()).is_ok() {
                    let action = backend.call_then(Action::requeue()).await;
                    permit.into_iter().for_each(AdaptivePermit::succeeded);
                    return action;
                }
                backend.refused.fetch_add(1, Relaxed);
                let action = refuse().await;
                permit.into_iter().for_each(AdaptivePermit::overloaded);
                action
            }
        });
        backend.play(64, 1000).await;
        let (served, refused) = backend.play(64, 2000).await;
        assert!(served >= 1400 && refused <= served / 20, "{case}: {served}, {refused} refused");
        queue.abort().await;
    }
}
