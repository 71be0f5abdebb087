//! What waiting for a slot costs a tenant: no turn, and none of the workers' time.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use keylane::{Action, ProvisioningLimit, WorkQueue};
use tokio::time::{sleep, timeout};

use crate::slot_fleet::{Fleet, Wait, shared, zone};
use crate::support::secs;

/// Even keys need zone 0, whose one slot the key 998 holds. Odd keys need zone 1, and each takes 10 s there. Each
/// thousand keys are one tenant's.
fn beside_a_stuck_zone() -> Fleet {
    let limit = ProvisioningLimit::new(100);
    limit.set_scope_limit("zone", 1);
    limit.adopt_with(998, zone(0));
    let builder = WorkQueue::builder().fair_by(|key: &u32| key / 1000);
    Fleet::start(builder, &limit, Wait::Ticket, secs(10), |key| zone(key % 2))
}

#[tokio::test(start_paused = true)]
async fn progress_in_a_fast_zone_does_not_put_a_tenant_back_in_a_slow_one() {
    let fleet = beside_a_stuck_zone();
    fleet.add([0].into_iter().chain((1..40).step_by(2))).await;
    fleet.add([1000]).await;
    sleep(secs(100)).await;
    fleet.limit.release(&998);
    sleep(secs(1)).await;
    assert!(fleet.limit.holds(&0));
}

#[tokio::test(start_paused = true)]
async fn a_caller_outside_any_run_waits_one_round_in_a_slow_zone() {
    let fleet = beside_a_stuck_zone();
    fleet.add(0..100).await;
    sleep(secs(300)).await;
    let ticket = fleet.limit.admit_with(5000, zone(0)).unwrap_err();
    fleet.limit.release(&998);
    let _turn = ticket.await;
    assert!(fleet.admitted().iter().filter(|&key| key % 2 == 0).count() <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_asks_again_keeps_its_turn_though_its_tenants_backlog_has_grown() {
    let fleet = beside_a_stuck_zone();
    fleet.add([0, 1000]).await;
    fleet.add((2..100).step_by(2)).await;
    fleet.add([0]).await;
    fleet.limit.release(&998);
    sleep(secs(15)).await;
    assert_eq!(fleet.admitted(), [0, 1000]);
}

#[tokio::test(start_paused = true)]
async fn a_tenant_pays_for_its_workers_again_once_its_run_has_its_slot() {
    let queue =
        WorkQueue::builder().concurrency(1).fair_by(|key: &u32| key / 1000).build().unwrap();
    let (limit, quick_runs) = (shared(ProvisioningLimit::new(0)), shared(AtomicU32::new(0)));
    (&queue).extend([0, 1, 1000, 1001]);
    let work = queue.run(|key| async move {
        if key == 0 {
            limit.wait_for_slot(key).await;
            limit.release(&key);
        }
        quick_runs.fetch_add(key / 1000, Relaxed);
        sleep(secs(if key < 1000 { 10 } else { 1 })).await;
        Action::requeue()
    });
    let open = async {
        sleep(secs(1)).await;
        limit.set_limit(1);
    };
    _ = timeout(secs(200), async { tokio::join!(work, open) }).await;
    assert!((90..=110).contains(&quick_runs.load(Relaxed)), "{quick_runs:?}");
}
