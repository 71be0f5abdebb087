//! A concurrency that finds itself.

use std::collections::VecDeque;
use std::future::pending;
use std::iter::from_fn;
use std::sync::Arc;

use keylane::{Action, Adaptive, Backoff, WorkQueue, WorkQueueBuilder, step_aside};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::harness::*;

fn adaptive(start: usize) -> WorkQueueBuilder<u32> {
    let builder = builder().concurrency(start).backoff(Backoff::default());
    builder.adaptive(Adaptive::between(1, 512))
}

fn with_keys(builder: WorkQueueBuilder<u32>, keys: u32) -> WorkQueue<u32> {
    let mut queue = builder.build().unwrap();
    queue.extend(0..keys);
    queue
}

/// A call of one second, to a backend that queues what it cannot serve.
async fn call(backend: Arc<Semaphore>) -> Action {
    let _server = backend.acquire().await;
    work(secs(1), Action::requeue()).await
}

/// The median concurrency over the next 100 s, which leaves out the steps that it tries.
async fn usual_concurrency(queue: &WorkQueue<u32>) -> usize {
    let mut seen = Vec::new();
    for _ in 0..100 {
        sleep(secs(1)).await;
        seen.push(queue.stats().concurrency);
    }
    sorted(seen)[50]
}

#[tokio::test(start_paused = true)]
async fn it_finds_the_capacity_from_below_and_from_above_and_time_aside_is_no_latency() {
    for (start, aside) in [(1, 0), (200, 0), (1, 5)] {
        let (queue, backend) = (with_keys(adaptive(start), 1000), Arc::new(Semaphore::new(20)));
        serve(&queue, move |key, _| {
            let backend = backend.clone();
            async move {
                step_aside(sleep(secs(u64::from(key % 2) * aside))).await;
                call(backend).await
            }
        });
        sleep(secs(250)).await;
        let usual = usual_concurrency(&queue).await;
        assert!((19..=28).contains(&usual), "{usual} from {start}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn it_does_not_move_while_it_is_no_bottleneck_or_for_other_failures() {
    let actions: [fn() -> Action; 3] =
        [Action::requeue, Action::retry, || Action::requeue().count_failure()];
    for (action, keys) in actions.into_iter().zip([7, 100, 100]) {
        let queue = with_keys(adaptive(8), keys);
        serve(&queue, move |_, _| work(secs(1), action()));
        sleep(secs(200)).await;
        assert_eq!(queue.stats().concurrency, 8);
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_always_overloaded_slows_no_other_in_a_busy_or_an_idle_queue() {
    let queue = with_keys(adaptive(8).backoff(Backoff::exponential(millis(5), millis(5))), 1);
    let runs = serve(&queue, |key, _| match key {
        0 => work(millis(10), Action::overloaded()),
        _ => work(secs(1), Action::done()),
    });
    sleep(secs(10)).await;
    assert_eq!(queue.stats().concurrency, 8);
    (&queue).extend(1..=7);
    sleep(millis(1)).await;
    assert!((1..=7).all(|key| runs.of(key) == [secs(10)]));
    (&queue).extend(8..2000);
    sleep(secs(40)).await;
    assert!(queue.stats().concurrency >= 64);
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_refusals_or_timeouts_gets_a_probe_every_few_seconds_and_is_soon_over() {
    for hangs in [false, true] {
        let bounded = adaptive(64).adaptive(Adaptive::between(2, 64)).timeout(secs(1));
        let (queue, back_at) = (with_keys(bounded, 2000), Instant::now() + secs(600));
        let runs = serve(&queue, move |_, _| async move {
            match Instant::now() < back_at {
                true if hangs => pending().await,
                true => work(millis(10), Action::overloaded()).await,
                false => work(millis(200), Action::requeue()).await,
            }
        });
        sleep(secs(600)).await;
        assert!((120..=300).contains(&runs.all().len()), "{} calls", runs.all().len());
        assert_eq!(queue.stats().concurrency, 2);
        sleep(secs(10)).await;
        assert!(queue.stats().concurrency >= 49, "{:?}", queue.stats());
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn set_concurrency_moves_it_within_the_bounds_and_ends_an_outage() {
    let queue = with_keys(adaptive(1).adaptive(Adaptive::between(2, 10)), 100);
    assert_eq!(queue.stats().concurrency, 2);
    while let Some(item) = queue.try_get() {
        item.finish(Action::overloaded_after(secs(60)));
    }
    assert_eq!((queue.stats().delayed, due_in(&queue, 0)), (8, secs(60)));
    for (asked, given) in [(100, 10), (1, 2), (5, 5)] {
        queue.set_concurrency(asked).unwrap();
        assert_eq!(queue.stats().concurrency, given);
    }
    assert_eq!(finish_all(&queue).len(), 92);
}

#[tokio::test(start_paused = true)]
async fn a_lower_concurrency_holds_for_the_very_next_key() {
    let queue = with_keys(adaptive(8), 100);
    let mut items = VecDeque::from_iter(from_fn(|| queue.try_get()));
    while queue.stats().concurrency == 8 {
        items.extend(queue.try_get());
        items.pop_front().unwrap().finish(Action::overloaded_after(secs(60)));
    }
    assert_eq!((items.len(), queue.stats().concurrency), (7, 7));
    assert!(queue.try_get().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_healthy_key_whose_delay_has_run_out_gets_the_next_probe() {
    for builder in [adaptive(1), adaptive(1).group_by(|&key| (key == 99).then_some(()), 1)] {
        let queue = with_keys(builder, 100);
        queue.try_get().unwrap().finish(Action::requeue_after(secs(61)));
        for _ in 0..60 {
            sleep(secs(1)).await;
            queue
                .try_get()
                .into_iter()
                .for_each(|it| it.finish(Action::overloaded_after(secs(600))));
        }
        sleep(secs(5)).await;
        assert_eq!(*queue.try_get().unwrap().key(), 0);
    }
}

#[test]
fn bounds_of_zero_or_in_the_wrong_order_are_refused() {
    for (min, max, setting) in
        [(0, 5, "adaptive minimum"), (5, 0, "adaptive maximum"), (5, 4, "adaptive maximum")]
    {
        let error = adaptive(8).adaptive(Adaptive::between(min, max)).build().unwrap_err();
        assert_eq!(error.setting(), setting);
    }
    let unbounded = adaptive(usize::MAX).adaptive(Adaptive::between(1, usize::MAX));
    assert_eq!(finish_all(&with_keys(unbounded, 100)).len(), 100);
}
