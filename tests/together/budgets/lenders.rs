//! Whose turn a run inherits.

use keylane::KeyedMutex;

use super::*;

/// Behind 1000 keys of its tenant, `('l', 1000)` holds a lock and goes to the throttle after 1 s. `('l', 1001)` and
/// the quiet `('q', 0)` wait for the lock, the latter for `patience`. Says whether the holder calls within 2 s.
async fn holder_goes_soon(priority: Priority, patience: Duration) -> bool {
    let (calls, throttle) = (Calls::new(), Throttle::new(TEN_A_SECOND).unwrap());
    let (locks, noted) = (Arc::new(KeyedMutex::new()), calls.clone());
    let queue = serve(fair(), move |key| {
        let (locks, throttle, calls) = (locks.clone(), throttle.clone(), noted.clone());
        async move {
            if key.0 == 'q' {
                _ = step_aside(timeout(patience, locks.lock(()))).await;
                return Action::done();
            }
            let mut _held = None;
            if key.1 >= 1000 {
                _held = Some(step_aside(locks.lock(())).await);
                step_aside(sleep(secs(1))).await;
            }
            step_aside(throttle.acquire(())).await;
            calls.note(key);
            Action::done()
        }
    });
    add(&queue, 'l', 1002, priority);
    line_up().await;
    add(&queue, 'q', 1, priority);
    sleep(secs(2)).await;
    queue.abort().await;
    calls.all().iter().any(|call| call.0 == ('l', 1000))
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_lends_its_turn_at_any_priority() {
    for priority in [Priority::Low, Priority::Normal, Priority::High] {
        assert!(holder_goes_soon(priority, secs(60)).await, "{priority:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_gives_up_takes_its_turn_back_though_others_still_wait() {
    assert!(!holder_goes_soon(Priority::Normal, millis(500)).await);
}

#[tokio::test(start_paused = true)]
async fn a_run_inherits_from_a_quiet_tenant_that_was_in_its_group_before_it_began_to_wait() {
    let (calls, throttle) = (Calls::new(), Throttle::new(TEN_A_SECOND).unwrap());
    let (noted, group) = (calls.clone(), |key: &Key| (key.0 == 'q' || key.1 >= 1000).then_some(()));
    let queue = serve(fair().group_by(group, 1), move |key| {
        let (throttle, calls) = (throttle.clone(), noted.clone());
        async move {
            if key == ('l', 1000) {
                sleep(secs(1)).await;
            }
            step_aside(throttle.acquire(())).await;
            calls.note(key);
            Action::done()
        }
    });
    add(&queue, 'l', 1002, Priority::Normal);
    line_up().await;
    queue.add(('q', 0));
    sleep(secs(2)).await;
    assert!(calls.all().iter().any(|call| call.0 == ('l', 1000)));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_pays_nothing_for_a_run_that_inherits_from_another_queue() {
    let (calls, locks) = (Calls::new(), Arc::new(KeyedMutex::new()));
    let noted = calls.clone();
    let handler = move |key: Key| {
        let (locks, calls) = (locks.clone(), noted.clone());
        async move {
            if key.1 < 100 {
                calls.note(key);
                sleep(secs(1)).await;
                return Action::requeue();
            }
            let _held = step_aside(locks.lock(())).await;
            step_aside(sleep(secs(10))).await;
            sleep(secs(100)).await;
            Action::done()
        }
    };
    let [queue, other] = [(); 2].map(|()| serve(fair().concurrency(1), handler.clone()));
    // `k` and `q` are each the first tenant of their queue.
    add(&queue, 'k', 8, Priority::Normal);
    queue.add(('l', 100));
    add(&queue, 'l', 8, Priority::Normal);
    sleep(secs(5)).await;
    other.add(('q', 100));
    sleep(secs(200)).await;
    assert!(calls.tenants().ends_with(&"k".repeat(50)), "{}", calls.tenants());
}

#[tokio::test(start_paused = true)]
async fn a_woken_run_moves_to_its_lenders_tenant_only_if_fewer_are_ahead_of_it_there() {
    for lenders_woken in [0, 10] {
        let (calls, locks) = (Calls::new(), Arc::new(KeyedMutex::new()));
        let noted = calls.clone();
        let queue = serve(fair().concurrency(1), move |key| {
            let (locks, calls) = (locks.clone(), noted.clone());
            async move {
                match key {
                    ('l', 100) => {
                        let _held = step_aside(locks.lock(())).await;
                        step_aside(sleep(secs(5))).await;
                    }
                    ('l', _) => step_aside(std::future::pending()).await,
                    // It has the worker while the others are woken, and then waits for the holder.
                    ('q', 100) => {
                        step_aside(sleep(secs(1))).await;
                        sleep(secs(5)).await;
                        drop(step_aside(locks.lock(())).await);
                    }
                    ('q', _) => step_aside(sleep(secs(4))).await,
                    _ => {}
                }
                calls.note(key);
                Action::done()
            }
        });
        add(&queue, 'l', 101, Priority::Normal);
        queue.add(('q', 100));
        line_up().await;
        add(&queue, 'q', lenders_woken, Priority::Normal);
        queue.add_after(('x', 0), secs(2));
        sleep(secs(10)).await;
        assert!(calls.tenants().starts_with('l'), "{}", calls.tenants());
    }
}
