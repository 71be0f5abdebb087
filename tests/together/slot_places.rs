//! A place in line belongs to the key, and not to a future.

use std::cell::Cell;
use std::future::ready;

use keylane::{Action, Backoff, Demand, ProvisioningLimit, WorkQueue};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use crate::slot_fleet::{Fleet, WAITS, Wait, plain};
use crate::support::secs;

#[tokio::test(start_paused = true)]
async fn keys_are_admitted_in_order_however_they_wait() {
    for wait in WAITS {
        let limit = ProvisioningLimit::new(2);
        let fleet = Fleet::start(WorkQueue::builder(), &limit, wait, secs(100), plain);
        for key in 0..50 {
            fleet.add([key]).await;
        }
        sleep(secs(25 * 100)).await;
        assert_eq!(fleet.admitted(), Vec::from_iter(0..50), "{wait:?}");
        assert!(wait == Wait::Timeout || fleet.runs() <= 3 * 50, "{wait:?}: {}", fleet.runs());
    }
}

#[tokio::test(start_paused = true)]
async fn the_room_that_is_kept_for_a_heavy_key_outlasts_its_timeouts() {
    let limit = ProvisioningLimit::new(2);
    (100..102).for_each(|key| limit.adopt(key));
    let demand = |key| Demand::new().weight(if key == 0 { 2 } else { 1 });
    let fleet = Fleet::start(WorkQueue::builder(), &limit, Wait::Timeout, secs(1000), demand);
    fleet.add(0..2).await;
    for key in 100..102 {
        limit.release(&key);
        sleep(secs(200)).await;
    }
    assert_eq!(fleet.admitted(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_parked_with_no_ticket_left_gets_no_slot_and_keeps_its_place() {
    let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(0));
    let ticket = limit.admit(0).unwrap_err();
    queue.add(0);
    queue.try_get().unwrap().finish(Action::wait_for(async move {
        drop(timeout(secs(1), ticket).await);
        sleep(secs(100)).await;
    }));
    let _others = [1, 2].map(|key| limit.admit(key));
    sleep(secs(2)).await;
    limit.set_limit(1);
    assert!(limit.try_admit(1));
    sleep(secs(100)).await;
    limit.release(&1);
    assert!(!limit.try_admit(2) && limit.try_admit(0));
}

#[tokio::test(start_paused = true)]
async fn the_first_in_line_stays_first_after_an_event_during_its_run_and_a_failure() {
    let queue =
        WorkQueue::builder().backoff(Backoff::exponential(secs(5), secs(5))).build().unwrap();
    let (limit, runs) = (ProvisioningLimit::new(0), Cell::new(0));
    let work = queue.run(|key: u32| {
        runs.set(runs.get() + u32::from(key == 0));
        match (key, runs.get()) {
            (0, 1) => queue.add(0),
            (0, 2) => return ready(Err("unreachable")),
            _ => {}
        }
        ready(Ok(limit.admit(key).map_or_else(Action::wait_for, |()| Action::done())))
    });
    (&queue).extend(0..1000);
    _ = timeout(secs(60), work).await;
    assert_eq!((runs.get(), limit.explain(&0).unwrap().number), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn a_place_goes_with_a_run_that_succeeds_without_asking() {
    let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(0));
    let is_wanted = Cell::new(true);
    let mut work = std::pin::pin!(queue.run(|key: u32| {
        ready(match is_wanted.get().then(|| limit.admit(key)) {
            Some(Err(ticket)) => Action::wait_for(timeout(secs(10), ticket)),
            _ => Action::done(),
        })
    }));
    queue.add(0);
    _ = timeout(secs(25), &mut work).await;
    assert_eq!(limit.waiting(), 1);
    is_wanted.set(false);
    _ = timeout(secs(10), &mut work).await;
    limit.check_invariants();
    assert_eq!((limit.waiting(), limit.release(&0)), (0, false));
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_comes_free_in_a_pause_costs_one_run_though_each_key_has_its_own_group() {
    let limit = ProvisioningLimit::new(0);
    limit.set_scope_limit("host", 1);
    let builder = WorkQueue::builder().group_by(|&key: &u32| Some(key), 1);
    let demand = |key: u32| Demand::new().scope("host", key.to_string(), 1);
    let fleet = Fleet::start(builder, &limit, Wait::Ticket, secs(600), demand);
    fleet.add(0..5000).await;
    fleet.queue.pause();
    limit.set_limit(1);
    sleep(secs(1)).await;
    drop(limit.try_acquire().expect("the slot is kept for nobody"));
    fleet.queue.resume();
    sleep(secs(1)).await;
    assert_eq!((fleet.admitted(), fleet.runs()), (vec![0], 5001));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_runs_long_after_its_offer_is_not_admitted_under_a_limit_of_zero() {
    let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(0));
    queue.add(0);
    queue.try_get().unwrap().finish(Action::wait_for(limit.admit(0).unwrap_err()));
    limit.set_limit(1);
    limit.set_limit(0);
    sleep(secs(598)).await;
    queue.try_get().unwrap().finish(Action::wait_for(limit.admit(0).unwrap_err()));
    assert!(queue.try_get().is_none());
    limit.set_limit(1);
    assert!(queue.try_get().is_some_and(|_item| limit.try_admit(0)));
}

#[test]
fn parked_keys_that_are_removed_give_their_memory_back_with_no_further_call() {
    for wait in [Wait::Ticket, Wait::Select] {
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let (limit, _entered) = (ProvisioningLimit::new(0), runtime.enter());
        let fleet = Fleet::start(WorkQueue::builder(), &limit, wait, secs(1), plain);
        let heap = allocation_counter::measure(|| {
            runtime.block_on(async {
                fleet.add(0..30_000).await;
                (0..30_000).for_each(|key| _ = fleet.queue.remove(&key));
                sleep(secs(1)).await;
            });
        });
        // Tokio keeps the room of its run queue, 8 bytes for each task and up to as much again.
        assert!(heap.bytes_current < 16 * 30_000, "{wait:?}: {} bytes", heap.bytes_current);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_superseded_before_it_asks_again_keeps_the_keys_place() {
    let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(0));
    for key in 0..3 {
        queue.add(key);
        queue.try_get().unwrap().finish(Action::wait_for(limit.admit(key).unwrap_err()));
    }
    sleep(secs(1)).await;
    queue.add(0);
    let out_of_date = queue.try_get().unwrap();
    queue.add_with(0, keylane::AddOptions::new().supersede());
    out_of_date.finish(Action::done());
    sleep(secs(1)).await;
    queue.try_get().unwrap().finish(Action::wait_for(limit.admit(0).unwrap_err()));
    limit.set_limit(1);
    assert_eq!(*queue.get().await.unwrap().key(), 0);
}
