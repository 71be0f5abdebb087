//! Waiters go by priority, then by their tenant's share, then by age.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_high_key_is_next_behind_ten_thousand() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let queue = budget.serve(fair(), &calls);
        add(&queue, 'a', 10_000, Priority::Normal);
        line_up().await;
        assert_eq!(budget.waiting(), 9999);
        add(&queue, 'b', 1, Priority::High);
        turns(2).await;
        assert_eq!(calls.tenants(), "aba", "{budget:?}");
        queue.abort().await;
        assert_eq!(budget.waiting(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_add_raises_a_run_that_is_already_in_line() {
    for (listed, event) in [(Priority::Low, Priority::Normal), (Priority::Normal, Priority::High)] {
        for budget in Budget::both() {
            let calls = Calls::new();
            let queue = budget.serve(fair(), &calls);
            add(&queue, 'a', 100, listed);
            line_up().await;
            queue.add_with(('a', 70), AddOptions::new().priority(event));
            turns(3).await;
            let keys = Vec::from_iter(calls.all().iter().map(|call| call.0.1));
            assert_eq!(keys, [0, 70, 70, 1], "{budget:?}");
            queue.abort().await;
            assert_eq!(budget.waiting(), 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_take_turns_and_each_goes_by_age() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let queue = budget.serve(fair(), &calls);
        add(&queue, 'a', 100, Priority::Normal);
        line_up().await;
        turns(10).await;
        add(&queue, 'b', 3, Priority::Normal);
        turns(8).await;
        assert_eq!(&calls.tenants()[11..], "abababaa", "{budget:?}");
        assert!(calls.all().iter().filter(|call| call.0.0 == 'a').is_sorted());
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_share_by_weight() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let weight = |tenant: &char| if *tenant == 'b' { 3 } else { 1 };
        let queue =
            budget.serve(WorkQueue::builder().fair_by_weighted(|key: &Key| key.0, weight), &calls);
        add(&queue, 'a', 200, Priority::Normal);
        add(&queue, 'b', 200, Priority::Normal);
        line_up().await;
        turns(100).await;
        assert!(calls.of('b').abs_diff(75) <= 1, "{budget:?}: {}", calls.tenants());
    }
}

#[tokio::test(start_paused = true)]
async fn no_priority_is_passed_over_more_than_nine_times() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let queue = budget.serve(WorkQueue::builder(), &calls);
        add(&queue, 'h', 200, Priority::High);
        add(&queue, 'n', 50, Priority::Normal);
        add(&queue, 'l', 50, Priority::Low);
        line_up().await;
        turns(100).await;
        // The first call had nobody to pass over.
        let order = &calls.tenants()[1..];
        for level in ['n', 'l'] {
            assert!(order.split(level).all(|others| others.len() <= 9), "{budget:?}: {order}");
        }
        assert!(calls.of('h') >= 80, "{budget:?}: {order}");
    }
}

#[tokio::test(start_paused = true)]
async fn callers_outside_a_run_count_as_one_tenant() {
    for budget in Budget::both() {
        let calls = Calls::new();
        add(&budget.serve(fair(), &calls), 'a', 100, Priority::Normal);
        line_up().await;
        for n in 0..3 {
            let (budget, calls) = (budget.clone(), calls.clone());
            tokio::spawn(async move {
                budget.turn().await;
                calls.note(('o', n));
            });
        }
        turns(7).await;
        assert_eq!(calls.tenants(), "aaoaoaoa", "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_parked_future_has_its_keys_rank() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let queue = fair().build().unwrap();
        for (tenant, keys) in [('a', 50), ('b', 1)] {
            add(&queue, tenant, keys, Priority::Normal);
            while let Some(item) = queue.try_get() {
                let (key, budget, calls) = (*item.key(), budget.clone(), calls.clone());
                item.finish(Action::wait_for(async move {
                    budget.turn().await;
                    calls.note(key);
                    std::future::pending::<()>().await;
                }));
            }
            sleep(millis(10)).await;
        }
        turns(3).await;
        assert_eq!(calls.tenants(), "aaba", "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_waiter_is_polled_a_few_times_however_long_the_line() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    for budget in Budget::both() {
        let (polls, counted) = (Arc::new(AtomicUsize::new(0)), budget.clone());
        let count = polls.clone();
        let handler = move |key: Key| {
            let (budget, polls) = (counted.clone(), count.clone());
            async move {
                let mut turn = std::pin::pin!(budget.turn());
                step_aside(std::future::poll_fn(|cx| {
                    polls.fetch_add(1, Relaxed);
                    turn.as_mut().poll(cx)
                }))
                .await;
                // Longer than a turn, so that the first in line is often stalled.
                sleep(millis(if key.0 == 'a' { 250 } else { 0 })).await;
                Action::done()
            }
        };
        let queues = [serve(workers(1), handler.clone()), serve(workers(1), handler)];
        add(&queues[0], 'a', 1000, Priority::Normal);
        add(&queues[1], 'b', 1000, Priority::Normal);
        tokio::join!(queues[0].idle(), queues[1].idle());
        // To join, to become first, to pass, and once more after a stall. The queue may poll twice each time.
        assert!(polls.load(Relaxed) <= 2000 * 8, "{budget:?}: {polls:?} polls");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_that_give_up_and_ask_again_neither_hold_up_another_tenant_nor_cost_their_own() {
    for budget in Budget::both() {
        let (calls, shared) = (Calls::new(), budget.clone());
        let noted = calls.clone();
        let queue = serve(fair(), move |key| {
            let (budget, calls) = (shared.clone(), noted.clone());
            let patience = if key.0 == 'a' { millis(1030) } else { secs(600) };
            async move {
                while step_aside(timeout(patience, budget.turn())).await.is_err() {}
                calls.note(key);
                Action::done()
            }
        });
        add(&queue, 'a', 200, Priority::Normal);
        line_up().await;
        turns(25).await;
        add(&queue, 'b', 100, Priority::Normal);
        turns(2).await;
        assert!(calls.of('b') >= 1, "{budget:?}: {}", calls.tenants());
        turns(98).await;
        assert!(calls.of('b').abs_diff(50) <= 5, "{budget:?}: {}", calls.tenants());
        queue.abort().await;
    }
}
