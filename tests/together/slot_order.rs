//! The queue's order holds in a limit's line, and a zone keeps its turn whatever the queue does.

use std::sync::{Arc, Mutex};

use keylane::{
    Action, AddOptions, Priority, ProvisioningLimit, WorkQueue, WorkQueueBuilder, step_aside,
};
use tokio::time::sleep;

use crate::slot_fleet::{Fleet, WAITS, Wait, plain, shared, zone};
use crate::support::secs;

/// Each ten thousand keys are one tenant's.
const QUIET: u32 = 10_000;

fn by_tenant() -> WorkQueueBuilder<u32> {
    WorkQueue::builder().fair_by(|key: &u32| key / QUIET)
}

fn at(priority: Priority) -> AddOptions {
    AddOptions::new().priority(priority)
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_waits_one_round_behind_a_thousand_keys() {
    for wait in WAITS {
        let limit = ProvisioningLimit::new(20);
        let fleet = Fleet::start(by_tenant(), &limit, wait, secs(600), plain);
        fleet.add(0..1000).await;
        fleet.add([QUIET]).await;
        sleep(secs(600)).await;
        assert!(fleet.admitted().contains(&QUIET), "{wait:?}");
        fleet.queue.close();
    }
}

#[tokio::test(start_paused = true)]
async fn so_it_does_where_zones_serve_the_large_tenant_out_of_order() {
    for quiet in [vec![QUIET], vec![QUIET + 1, QUIET], vec![QUIET + 1, QUIET + 3, QUIET, QUIET + 2]]
    {
        let limit = ProvisioningLimit::new(100);
        limit.set_limit_of("zone", "0", 3);
        limit.set_limit_of("zone", "1", 50);
        let fleet = Fleet::start(by_tenant(), &limit, Wait::Ticket, secs(60), |key| zone(key % 2));
        fleet.add(0..1000).await;
        sleep(secs(5 * 60)).await;
        fleet.add(quiet.clone()).await;
        sleep(secs(3 * 60)).await;
        let admitted = fleet.admitted();
        assert!(quiet.iter().all(|key| admitted.contains(key)), "{quiet:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn so_it_does_in_the_second_zone_of_a_rollout() {
    let limit = ProvisioningLimit::new(5);
    limit.set_active_scopes("zone", 1);
    let demand = |key| if key == QUIET { plain(key) } else { zone(key % 3) };
    let fleet = Fleet::start(by_tenant(), &limit, Wait::Ticket, secs(60), demand);
    fleet.add(0..300).await;
    sleep(secs(22 * 60)).await;
    fleet.add([QUIET]).await;
    sleep(secs(60)).await;
    assert!(fleet.admitted().contains(&QUIET));
}

#[tokio::test(start_paused = true)]
async fn an_add_raises_a_run_that_stands_aside_for_a_slot_or_a_permit() {
    for is_named in [true, false] {
        let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(1));
        let served = Arc::new(Mutex::new(Vec::new()));
        (0..20).for_each(|key| queue.add(key));
        let handler = |key: u32, limit: ProvisioningLimit<u32>, served: Arc<Mutex<Vec<_>>>| async move {
            let _permit = if is_named {
                step_aside(limit.wait_for_slot(key)).await;
                None
            } else {
                Some(step_aside(limit.acquire()).await)
            };
            served.lock().unwrap().push(key);
            sleep(secs(10)).await;
            limit.release(&key);
            Action::done()
        };
        tokio::select! {
            () = queue.run(|key| handler(key, limit.clone(), served.clone())) => {}
            () = async {
                sleep(secs(1)).await;
                queue.add_with(15, at(Priority::High));
                sleep(secs(10)).await;
            } => {}
        }
        assert_eq!(*served.lock().unwrap(), [0, 15], "named: {is_named}");
        limit.check_invariants();
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_comes_late_has_saved_nothing_up_and_each_goes_by_age() {
    let limit = ProvisioningLimit::new(1);
    let fleet = Fleet::start(by_tenant(), &limit, Wait::Ticket, secs(10), plain);
    fleet.add(0..200).await;
    sleep(secs(500)).await;
    fleet.add(QUIET..QUIET + 100).await;
    sleep(secs(1000)).await;
    let admitted = fleet.admitted();
    assert!(
        admitted[52..].windows(2).all(|pair| pair[0] / QUIET != pair[1] / QUIET),
        "{admitted:?}"
    );
    let (large, late): (Vec<u32>, Vec<u32>) = admitted.iter().partition(|&&key| key < QUIET);
    assert!(large.is_sorted() && late.is_sorted());
}

#[tokio::test(start_paused = true)]
async fn a_high_run_goes_first_a_low_one_keeps_its_place_and_a_demand_has_the_last_word() {
    for wait in WAITS {
        let limit = ProvisioningLimit::new(0);
        let demand =
            |key| if key == 3 { plain(key).priority(Priority::Normal) } else { plain(key) };
        let fleet = Fleet::start(WorkQueue::builder(), &limit, wait, secs(60), demand);
        let priorities = [Priority::Low, Priority::Normal, Priority::High, Priority::High];
        for (key, priority) in (0..).zip(priorities) {
            fleet.queue.add_with(key, at(priority));
            sleep(secs(1)).await;
        }
        sleep(secs(200)).await;
        limit.set_limit(1);
        sleep(secs(300)).await;
        assert_eq!(fleet.admitted(), [2, 0, 1, 3], "{wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_urgent_event_raises_a_parked_key_for_good_and_it_keeps_its_age() {
    let limit = ProvisioningLimit::new(0);
    let fleet = Fleet::start(WorkQueue::builder(), &limit, Wait::Ticket, secs(60), plain);
    fleet.add(0..5).await;
    for (key, priority) in [(4, Priority::High), (3, Priority::High), (4, Priority::Low)] {
        fleet.queue.add_with(key, at(priority));
        sleep(secs(1)).await;
    }
    limit.set_limit(1);
    sleep(secs(300)).await;
    assert_eq!(fleet.admitted(), [3, 4, 0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn permits_go_in_the_queues_order_too() {
    let (queue, limit) = (by_tenant().build().unwrap(), shared(ProvisioningLimit::<()>::new(0)));
    let order = shared(Mutex::new(Vec::new()));
    let own = queue.clone();
    tokio::spawn(async move {
        own.run(|key| async move {
            let _permit = step_aside(limit.acquire()).await;
            order.lock().unwrap().push(key);
            Action::done()
        })
        .await;
    });
    for (keys, priority) in [
        (0..100, Priority::Normal),
        (QUIET..QUIET + 1, Priority::Normal),
        (100..101, Priority::High),
    ] {
        keys.for_each(|key| queue.add_with(key, at(priority)));
        sleep(secs(1)).await;
    }
    limit.set_limit(1);
    sleep(secs(1)).await;
    assert_eq!(order.lock().unwrap()[..4], [100, 0, QUIET, 1]);
}

#[tokio::test(start_paused = true)]
async fn three_zones_take_three_turns_with_groups_by_zone_and_through_pauses() {
    for wait in [Wait::Ticket, Wait::Timeout] {
        for (width, is_grouped, pauses) in [(1, true, false), (4, true, true), (1, false, true)] {
            let limit = ProvisioningLimit::new(width);
            limit.set_active_scopes("zone", 1);
            let builder =
                WorkQueue::builder().group_by(move |key: &u32| is_grouped.then_some(key % 3), 1);
            let fleet = Fleet::start(builder, &limit, wait, secs(60), |key| zone(key % 3));
            fleet.add(0..60).await;
            while fleet.done() < 60 {
                // A pause outlasts a release only if somebody other than the queue makes it.
                if let Some(holder) = limit.holders().pop().filter(|_| pauses) {
                    fleet.queue.pause();
                    fleet.queue.remove(&holder.key);
                    fleet.finish(holder.key);
                    sleep(secs(100)).await;
                    fleet.queue.resume();
                }
                sleep(secs(10)).await;
            }
            let mut zones = Vec::from_iter(fleet.admitted().iter().map(|key| key % 3));
            zones.dedup();
            assert_eq!(zones, [0, 1, 2], "{wait:?}, {width}, {is_grouped}, {pauses}");
        }
    }
}
