//! What a limit lets go of when a run, a key or a queue ends.

use std::future::{pending, ready};
use std::pin::pin;
use std::sync::Arc;

use keylane::{Action, Priority, ProvisioningLimit, WorkQueue, step_aside};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use crate::slot_fleet::shared;
use crate::support::secs;

#[tokio::test(start_paused = true)]
async fn a_drain_ends_if_the_return_of_a_permit_would_let_no_waiting_run_in() {
    let ways: [fn(&ProvisioningLimit<u32>); 2] =
        [|limit| limit.adopt(99), |limit| limit.set_failure_budget(0)];
    for keep_out in ways {
        let (queue, limit) = (WorkQueue::new(), shared(ProvisioningLimit::new(1)));
        let _permit = limit.try_acquire().unwrap();
        keep_out(limit);
        queue.add(0_u32);
        let work = queue.run(|_| async move {
            drop(step_aside(limit.acquire()).await);
            Action::done()
        });
        let drain = async {
            sleep(secs(1)).await;
            queue.drain().await;
        };
        timeout(secs(60), async { tokio::join!(work, drain) }).await.expect("the drain hangs");
    }
}

#[tokio::test(start_paused = true)]
async fn a_removed_key_that_had_no_ticket_left_is_dropped_by_the_next_release() {
    let (queue, limit, name) = (WorkQueue::new(), ProvisioningLimit::new(0), Arc::new(0));
    let ticket = limit.admit(name.clone()).unwrap_err();
    queue.add(0_u32);
    queue.try_get().unwrap().finish(Action::wait_for(async move {
        drop(timeout(secs(1), ticket).await);
        pending::<()>().await;
    }));
    sleep(secs(2)).await;
    queue.remove(&0);
    limit.adopt(Arc::new(1));
    limit.release(&Arc::new(1));
    assert_eq!(Arc::strong_count(&name), 1);
}

#[test]
fn a_limit_keeps_nothing_of_the_runs_that_have_held_its_slots() {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let (queue, limit) = (WorkQueue::new(), shared(ProvisioningLimit::new(2)));
    let heap = allocation_counter::measure(|| {
        (&queue).extend(0..2000_u32);
        drop(queue.drain());
        runtime.block_on(queue.run(|key| async move {
            let _permit = limit.acquire().await;
            assert!(limit.try_admit(key) && limit.release(&key));
            Action::done()
        }));
    });
    assert!(heap.bytes_current < 32 * 1024, "{} bytes", heap.bytes_current);
}

#[tokio::test(start_paused = true)]
async fn an_add_puts_a_holder_ahead_unless_its_key_was_removed_during_its_run() {
    for (is_removed, priority) in [(false, Priority::High), (true, Priority::Normal)] {
        let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(1));
        queue.add(0_u32);
        let work = queue.run(|key| {
            assert!(limit.try_admit(key));
            if is_removed {
                queue.remove(&key);
            }
            ready(Action::done())
        });
        _ = timeout(secs(1), work).await;
        queue.add(0);
        assert_eq!(queue.status(&0).unwrap().priority, priority);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_drops_its_only_ticket_gives_its_place_up_at_once() {
    let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(0));
    queue.add(0_u32);
    let mut work = pin!(queue.run(|key| {
        drop(limit.admit(key));
        pending::<Action>()
    }));
    _ = timeout(secs(1), &mut work).await;
    assert_eq!((queue.stats().running, limit.waiting()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_queue_forgets_a_key_that_has_left_once_its_slot_is_released() {
    let (queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(1));
    let name = Arc::new(0_u32);
    queue.add(name.clone());
    drop(queue.drain());
    queue
        .run(|key| ready(limit.admit(*key).map_or_else(Action::wait_for, |()| Action::done())))
        .await;
    limit.release(&0);
    for _ in 0..30 {
        sleep(secs(1)).await;
        queue.stats();
    }
    assert_eq!(Arc::strong_count(&name), 1);
}
