//! When a parked key keeps its place, and the slot that was set aside for it.

use std::future::pending;

use futures::FutureExt;
use keylane::{Action, Demand, Priority, ProvisioningLimit, WorkQueue};
use tokio::time::{sleep, timeout};

use crate::support::secs;

/// Runs the next key, which is refused and parks.
fn park(queue: &WorkQueue<u32>, limit: &ProvisioningLimit<u32>) {
    let item = queue.try_get().unwrap();
    let ticket = limit.admit(*item.key()).unwrap_err();
    item.finish(Action::wait_for(ticket));
}

/// Key 0 is parked at a limit of 0. All keys are in one group, which has room for one run.
fn parked() -> (WorkQueue<u32>, ProvisioningLimit<u32>) {
    let queue = WorkQueue::builder().group_by(|_| Some(()), 1).build().unwrap();
    let limit = ProvisioningLimit::new(0);
    queue.add(0);
    park(&queue, &limit);
    (queue, limit)
}

#[tokio::test(start_paused = true)]
async fn a_pause_takes_back_a_slot_that_its_key_has_not_claimed_yet() {
    let (queue, limit) = parked();
    limit.set_limit(1);
    queue.pause();
    assert_eq!(limit.in_use(), 0);
    queue.resume();
    assert_eq!(limit.in_use(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_is_kept_beside_a_full_group_outlasts_an_add_but_no_pause_or_delay() {
    type Event = fn(&WorkQueue<u32>);
    let events: [(Event, usize); 3] =
        [(|it| it.add(0), 1), (WorkQueue::pause, 0), (|it| it.reschedule(0, secs(60)), 0)];
    for (event, kept) in events {
        // The key earns its grace by losing a slot to its group.
        let (queue, limit) = parked();
        queue.add(1);
        let fills_the_group = queue.try_get().unwrap();
        limit.set_limit(1);
        sleep(secs(10)).await;
        limit.set_limit(0);
        fills_the_group.finish(Action::requeue());
        park(&queue, &limit);

        let _fills_the_group = queue.try_get().unwrap();
        limit.set_limit(1);
        assert_eq!(limit.in_use(), 1);
        event(&queue);
        assert_eq!(limit.in_use(), kept);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_keeps_its_age_if_its_slot_is_taken_back_and_not_if_it_is_claimed() {
    let (queue, limit) = parked();
    sleep(secs(3600)).await;
    limit.set_limit(1);
    queue.pause();
    limit.set_limit(0);
    queue.resume();
    park(&queue, &limit);
    assert_eq!(queue.explain(&0).unwrap().elapsed, Some(secs(3600)));

    limit.set_limit(1);
    let item = queue.try_get().unwrap();
    assert!(limit.try_admit(0));
    item.finish(Action::wait_for(pending::<()>()));
    assert_eq!(queue.explain(&0).unwrap().elapsed, Some(secs(0)));
}

#[tokio::test(start_paused = true)]
async fn a_place_goes_with_a_run_that_succeeds_without_asking_though_its_key_stays() {
    let (queue, limit) = parked();
    queue.add(0);
    queue.try_get().unwrap().finish(Action::requeue_after(secs(60)));
    assert_eq!(limit.waiting(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_place_that_a_failed_run_kept_goes_with_the_last_handle_of_its_queue() {
    let (queue, limit) = parked();
    queue.add(0);
    queue.try_get().unwrap().finish(Action::retry());
    assert_eq!(limit.waiting(), 1);
    drop(queue);
    assert_eq!(limit.waiting(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_ticket_that_an_item_has_polled_before_it_parks_keeps_no_slot_in_a_pause() {
    let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(0));
    queue.add(0);
    let (mut item, mut ticket) = (queue.try_get().unwrap(), limit.admit(0).unwrap_err());
    assert!(item.step_aside(&mut ticket).now_or_never().is_none());
    item.finish(Action::wait_for(ticket));
    queue.pause();
    limit.set_limit(1);
    assert_eq!(limit.in_use(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_key_of_a_full_group_keeps_no_slot_for_a_ticket_that_outlives_its_wait() {
    let queue = WorkQueue::builder().group_by(|_| Some(()), 1).build().unwrap();
    let limit = ProvisioningLimit::new(0);
    (&queue).extend([0, 1]);
    let mut ticket = limit.admit(0).unwrap_err();
    queue.try_get().unwrap().finish(Action::wait_for(async move {
        _ = timeout(secs(1), &mut ticket).await;
        Some(ticket)
    }));
    let _fills_the_group = queue.try_get().unwrap();
    sleep(secs(2)).await;
    limit.set_limit(1);
    assert_eq!(limit.in_use(), 0);
}

#[tokio::test(start_paused = true)]
async fn another_queues_pause_takes_no_slot_back_from_a_running_key() {
    let ((other, limit), queue) = (parked(), WorkQueue::new());
    queue.add(1);
    let mut item = queue.try_get().unwrap();
    let _ticket = item.step_aside(async { limit.admit(1) }).await.unwrap_err();
    limit.set_limit(2);
    let _rivals = [2, 3].map(|key| limit.admit_with(key, Demand::new().priority(Priority::High)));
    other.pause();
    assert!(limit.try_admit(1));
}

#[tokio::test(start_paused = true)]
async fn a_wait_starts_anew_after_a_run_that_did_not_wait_or_ask() {
    let (queue, limit) = parked();
    sleep(secs(3600)).await;
    queue.add(0);
    let item = queue.try_get().unwrap();
    drop(item.superseded());
    item.finish(Action::requeue());
    park(&queue, &limit);
    assert_eq!(queue.explain(&0).unwrap().elapsed, Some(secs(0)));
}
