//! What `docs/adaptive.md` advises where the rule does badly.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_group_or_the_queues_rate_keeps_a_throttled_queue_from_flooding_an_outage() {
    let rate = Rate::bucket(200, secs(1), 20);
    let (backend, throttle) = (Backend::new(64), Arc::new(Throttle::new(rate).unwrap()));
    let queue = backend.serve(adaptive().group_by(|_| Some(()), 128), 5000, move |backend, _| {
        let throttle = throttle.clone();
        async move {
            step_aside(throttle.acquire(())).await;
            backend.call_then(Action::requeue()).await
        }
    });
    backend.assert_outage_is_probed(200 + 128, 200, "a group").await;
    queue.abort().await;

    let backend = Backend::new(64);
    let handler = async |backend: Arc<Backend>, _| backend.call_then(Action::requeue()).await;
    backend.serve(adaptive().rate(rate), 5000, handler);
    backend.assert_outage_is_probed(300, 200, "a rate").await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_in_the_batchers_call_protects_the_backend() {
    let backend = Backend::new(4);
    let called = backend.clone();
    let call = move |_: u32, items: Vec<u32>| {
        let backend = called.clone();
        async move { vec![backend.call_within_limit(false).await; items.len()] }
    };
    let batcher = Arc::new(Batcher::new(10, call).unwrap());
    let queue = backend.serve(WorkQueue::builder(), 20_000, move |_, key| {
        let batcher = batcher.clone();
        async move {
            let is_served = step_aside(batcher.submit(key / 10, key)).await.unwrap();
            if is_served { Action::done() } else { Action::retry() }
        }
    });
    let (served, refused) = backend.play(4, 240).await;
    assert!(queue.is_empty() && refused <= served / 20, "{served} served, {refused} refused");
}

#[tokio::test(start_paused = true)]
async fn a_limit_around_the_calls_probes_an_outage_however_slow_the_no_ops() {
    let backend = Backend::new(64);
    backend.serve(WorkQueue::builder().concurrency(256), 2000, async |backend, _| {
        sleep(millis(60)).await;
        let is_done = backend.draw(2) == 0 || backend.call_within_limit(false).await;
        if is_done { Action::requeue() } else { Action::retry() }
    });
    backend.assert_outage_is_probed(300, FULL_RATE, "slow no-ops").await;
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_is_said_to_have_failed_is_no_timeout_however_late() {
    for (says_so, expected) in [(true, 8), (false, 1)] {
        let limit = AdaptiveLimit::new(BOUNDS).unwrap();
        limit.acquire(()).await.succeeded();
        for _ in 0..20 {
            let permit = limit.acquire(()).await;
            sleep(secs(2)).await;
            if says_so {
                permit.failed();
            }
        }
        assert_eq!(limit.limit(&()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn broken_keys_that_retry_are_no_outage() {
    let backend = Backend::new(64);
    let queue = backend.serve(adaptive(), 2000, async |backend, key| {
        if key >= 1000 {
            return backend.call_then(Action::done()).await;
        }
        sleep(REFUSAL).await;
        Action::retry()
    });
    sleep(secs(30)).await;
    assert_eq!(queue.len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_maximum_at_the_capacity_has_nothing_refused_even_after_no_ops() {
    let (backend, start) = (Backend::new(64), Instant::now());
    let queue = adaptive().adaptive(Adaptive::between(1, 64));
    backend.serve(queue, 1000, move |backend, _| async move {
        if start.elapsed() >= secs(2) {
            return backend.call_then(Action::requeue()).await;
        }
        sleep(millis(5)).await;
        Action::requeue()
    });
    let (served, refused) = backend.play(64, 60).await;
    assert!(served >= FULL_RATE * 50 && refused == 0, "{served} served, {refused} refused");
}

#[tokio::test(start_paused = true)]
async fn a_limit_is_not_held_up_by_objects_that_are_reported_as_failed() {
    let (backend, queue) = (Backend::new(64), WorkQueue::builder().concurrency(512));
    let queue = backend.serve(queue, 2000, async |backend, key| {
        if key >= 1000 {
            let is_served = backend.call_within_limit(false).await;
            return if is_served { Action::done() } else { Action::retry() };
        }
        let permit = step_aside(backend.limit.acquire(())).await;
        sleep(REFUSAL).await;
        permit.failed();
        Action::retry()
    });
    sleep(secs(30)).await;
    assert_eq!(queue.len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn the_queues_rate_suits_a_backend_that_allows_less_than_one_call_at_a_time() {
    let rate = Rate::bucket(1, secs(1), 1);
    let quota = Arc::new(Throttle::new(rate).unwrap());
    let queue =
        Backend::new(64).serve(adaptive().rate(rate), 300, move |backend, _| {
            let is_allowed = quota.try_acquire(()).is_ok();
            async move {
                if is_allowed { backend.call_then(Action::done()).await } else { refuse().await }
            }
        });
    sleep(secs(301)).await;
    assert!(queue.is_empty());
}
