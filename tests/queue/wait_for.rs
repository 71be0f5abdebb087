//! Keys that wait for a future.

use std::future::{pending, ready};
use std::sync::Arc;

use keylane::{Action, KeyState, Priority, WorkQueue};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::harness::*;
use crate::support::trap::unwind;

/// Parks `"k"` on a future that holds one count of the returned `Arc`, and so does its output.
fn park(queue: &WorkQueue<&'static str>) -> (oneshot::Sender<()>, Arc<()>) {
    let ((end, ended), alive) = (oneshot::channel(), Arc::new(()));
    let held = alive.clone();
    queue.add("k");
    take(queue, "k").finish(Action::wait_for(async move { (ended.await, held) }));
    (end, alive)
}

#[tokio::test(start_paused = true)]
async fn a_parked_key_holds_no_worker_and_returns_at_high_priority() {
    let queue = queue();
    let (end, alive) = park(&queue);
    queue.add("other");
    assert_eq!(finish_all(&queue), ["other"]);

    queue.add("other");
    end.send(()).unwrap();
    sleep(secs(1)).await;
    assert_eq!(queue.status("k").unwrap().priority, Priority::High);
    let item = take(&queue, "k");
    assert_eq!(Arc::strong_count(&alive), 2, "the output lives through the next run");
    item.finish(Action::requeue());
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[tokio::test(start_paused = true)]
async fn an_add_runs_a_parked_key_and_the_future_then_causes_no_run() {
    let queue = queue();
    let (end, alive) = park(&queue);
    queue.add("k");
    let item = take(&queue, "k");
    assert_eq!(Arc::strong_count(&alive), 2, "the future lives through the next run");
    end.send(()).unwrap();
    sleep(secs(1)).await;
    item.finish(Action::done());
    assert_eq!((Arc::strong_count(&alive), queue.len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn remove_and_shutdown_drop_the_future_at_once_and_end_its_task() {
    let ways: [fn(&WorkQueue<&'static str>); 4] = [
        |queue| assert!(queue.remove("k")),
        WorkQueue::close,
        |queue| drop(queue.drain()),
        |queue| drop(queue.abort()),
    ];
    for way in ways {
        let queue = queue();
        let (_end, alive) = park(&queue);
        sleep(secs(1)).await;
        way(&queue);
        assert_eq!(Arc::strong_count(&alive), 1);
        sleep(secs(1)).await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_the_queue_drops_the_future() {
    let (_end, alive) = park(&queue());
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[tokio::test(start_paused = true)]
async fn a_future_that_panics_counts_as_ended() {
    let queue = queue();
    queue.add("k");
    take(&queue, "k").finish(Action::wait_for(async { unwind() as () }));
    assert_eq!(queue.get().await.unwrap().failures(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_delayed_add_is_a_deadline_for_a_wait() {
    let queue = queue();
    let own = queue.clone();
    let runs = serve(&queue, move |key, earlier_runs| {
        if earlier_runs > 0 {
            return ready(Action::done());
        }
        own.add_after(key, secs(30));
        ready(Action::wait_for(pending::<()>()))
    });
    queue.add("k");
    queue.idle().await;
    assert_eq!(runs.of("k"), [0, 30].map(secs));
}

#[test]
fn waiting_outside_a_runtime_panics_and_keeps_the_key() {
    let queue = queue();
    queue.add("k");
    let finish = || take(&queue, "k").finish(Action::wait_for(pending::<()>()));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(finish)).unwrap_err();
    assert_eq!(queue.status("k").unwrap().state, KeyState::Ready);
}

#[test]
fn a_future_or_an_output_that_owns_its_queue_goes_with_the_runtime() {
    for has_ended in [false, true] {
        let (runtime, alive) =
            (tokio::runtime::Builder::new_current_thread().build().unwrap(), Arc::new(()));
        runtime.block_on(async {
            let queue = queue();
            let owned = (queue.clone(), alive.clone());
            queue.add("k");
            take(&queue, "k").finish(Action::wait_for(async move {
                if has_ended { owned } else { pending().await }
            }));
            tokio::task::yield_now().await;
            assert_eq!(queue.stats().ready, usize::from(has_ended));
        });
        drop(runtime);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

#[cfg(feature = "limit")]
mod with_a_limit {
    use keylane::ProvisioningLimit;

    use super::*;

    /// Three hosts want one slot for 600 s each. Returns when each was admitted.
    async fn admissions(b_changes_its_mind: bool) -> Vec<(&'static str, u64)> {
        let (queue, limit) = (queue(), ProvisioningLimit::new(1));
        let (start, mut admitted) = (tokio::time::Instant::now(), Vec::new());
        ["a", "b", "c"].into_iter().for_each(|key| queue.add(key));
        while !queue.is_empty() {
            let item = queue.get().await.unwrap();
            let (key, now) = (*item.key(), start.elapsed().as_secs());
            assert_eq!(item.failures(), 0);
            item.finish(if admitted.iter().any(|&(holder, _)| holder == key) {
                limit.release(&key);
                Action::done()
            } else if key == "b" && now > 0 && b_changes_its_mind {
                Action::done()
            } else if let Err(ticket) = limit.admit(key) {
                Action::wait_for(ticket)
            } else {
                admitted.push((key, now));
                Action::requeue_after(secs(600))
            });
        }
        admitted
    }

    #[test]
    fn a_bare_ticket_is_parked_with_no_task_and_no_runtime() {
        let (queue, limit) = (queue(), ProvisioningLimit::new(0));
        queue.add("k");
        take(&queue, "k").finish(Action::wait_for(limit.admit(String::from("k")).unwrap_err()));
        assert!(queue.explain("k").unwrap().holdup.is_some());
        limit.set_limit(1);
        let _item = take(&queue, "k");
        assert!(limit.admit(String::from("k")).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn parked_tickets_are_served_in_order_without_failures() {
        assert_eq!(admissions(false).await, [("a", 0), ("b", 600), ("c", 1200)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slot_that_its_key_no_longer_asks_for_passes_on() {
        assert_eq!(admissions(true).await, [("a", 0), ("c", 600)]);
    }
}
