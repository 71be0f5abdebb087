//! The bound on passing over the oldest waiter leaves the tenants their weights.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_tenant_that_is_far_heavier_gets_its_whole_turn() {
    for budget in Budget::both() {
        let calls = Calls::new();
        let weight = |tenant: &char| if *tenant == 'b' { 99 } else { 1 };
        let queue =
            budget.serve(WorkQueue::builder().fair_by_weighted(|key: &Key| key.0, weight), &calls);
        add(&queue, 'a', 20, Priority::Normal);
        add(&queue, 'b', 300, Priority::Normal);
        turns(250).await;
        assert_eq!(calls.of('a'), 3, "{budget:?}: {}", calls.tenants());
    }
}
