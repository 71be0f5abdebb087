//! Runs that have a worker when an outage begins, and wait at a throttle.

use super::*;

/// 200 runs wait plainly, and the backend refuses every call.
fn in_an_outage() -> (WorkQueue<Key>, Calls) {
    let (calls, throttle) = (Calls::new(), Throttle::new(TEN_A_SECOND).unwrap());
    let noted = calls.clone();
    let queue = serve(workers(200).adaptive(Adaptive::between(200, 200)), move |key| {
        let (throttle, calls) = (throttle.clone(), noted.clone());
        async move {
            throttle.acquire(()).await;
            calls.note(key);
            Action::overloaded()
        }
    });
    add(&queue, 'a', 200, Priority::Normal);
    (queue, calls)
}

#[tokio::test(start_paused = true)]
async fn runs_that_keep_their_workers_at_a_throttle_call_only_as_probes() {
    let (_queue, calls) = in_an_outage();
    sleep(secs(15)).await;
    let before = calls.len();
    sleep(secs(45)).await;
    // At most one in 4.5 s, where the throttle would allow 450.
    let probes = calls.len() - before;
    assert!((1..=10).contains(&probes), "{before} calls, and then {probes}");
}

#[tokio::test(start_paused = true)]
async fn a_drain_lets_the_runs_that_have_begun_go_at_the_throttles_pace() {
    let (queue, calls) = in_an_outage();
    sleep(secs(15)).await;
    drop(queue.drain());
    turns(200).await;
    assert!(calls.len() >= 200, "{} calls", calls.len());
}
