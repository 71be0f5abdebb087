//! `run`: tasks, errors, panics, timeouts and cancellation.

use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use keylane::{Action, KeyState, WorkQueue};
use tokio::time::{sleep, timeout};

use super::serve;
use crate::harness::*;
use crate::support::trap::unwind;

#[tokio::test(start_paused = true)]
async fn an_error_a_panic_and_a_timeout_each_cost_one_retry() {
    let queue = builder().concurrency(8).timeout(secs(10)).build().unwrap();
    let runs = serve(&queue, |key, earlier_runs| {
        let failure = if earlier_runs == 0 { key } else { "" };
        if failure == "panics when called" {
            unwind();
        }
        async move {
            match failure {
                "errs" => Err("the backend is down"),
                "panics when polled" => unwind(),
                "hangs" => pending().await,
                _ => Ok(Action::done()),
            }
        }
    });
    let keys = ["errs", "panics when called", "panics when polled", "hangs", "works"];
    keys.into_iter().for_each(|key| queue.add(key));
    queue.idle().await;
    let last_runs = keys.map(|key| (runs.of(key).len(), runs.of(key).pop().unwrap().as_secs()));
    assert_eq!(last_runs, [(2, 1), (2, 1), (2, 1), (2, 11), (1, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_frees_the_group_and_counts_no_time_spent_parked() {
    let queue = builder().timeout(secs(10)).group_by(|_| Some(()), 1).concurrency(2);
    let queue = queue.build().unwrap();
    let runs = serve(&queue, |key, earlier_runs| async move {
        match (key, earlier_runs) {
            ("stuck", 0) => pending().await,
            ("parks", 0) => Action::wait_for(sleep(secs(100))),
            _ => Action::done(),
        }
    });
    ["stuck", "parks"].into_iter().for_each(|key| queue.add(key));
    queue.idle().await;
    assert_eq!(runs.of("parks"), [10, 110].map(secs));
}

#[tokio::test(start_paused = true)]
async fn the_concurrency_can_be_turned_while_it_runs() {
    let queue = queue();
    (0..6).for_each(|key| queue.add(key));
    let runs = serve(&queue, |_, _| work(secs(10), Action::done()));
    sleep(secs(1)).await;
    queue.set_concurrency(3).unwrap();
    sleep(secs(1)).await;
    queue.set_concurrency(1).unwrap();
    queue.idle().await;
    assert_eq!(runs.all(), Vec::from_iter((0..6).zip([0, 1, 1, 11, 21, 31].map(secs))));
}

/// Records the state of its key at the moment when the handler that holds it is dropped.
struct Witness(WorkQueue<&'static str>, Arc<std::sync::OnceLock<KeyState>>);

impl Drop for Witness {
    fn drop(&mut self) {
        self.1.set(self.0.status("k").unwrap().state).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_run_cancels_its_handlers_before_it_frees_their_keys() {
    let (queue, seen) = (queue(), Arc::default());
    queue.add("k");
    let run = queue.run(|_| {
        let witness = Witness(queue.clone(), Arc::clone(&seen));
        async move {
            let _witness = witness;
            pending::<Action>().await
        }
    });
    timeout(secs(5), run).await.unwrap_err();
    assert_eq!(queue.get().await.unwrap().failures(), 1);
    assert_eq!(seen.get(), Some(&KeyState::Running));
}

#[test]
fn a_runtime_that_shuts_down_drops_the_handler_and_then_frees_its_key() {
    let (queue, seen) = (queue(), Arc::default());
    queue.add("k");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let mut run = tokio_test::task::spawn(queue.run(|_| {
        let witness = Witness(queue.clone(), Arc::clone(&seen));
        async move { (witness, Action::done()).1 }
    }));
    let entered = runtime.enter();
    assert!(run.poll().is_pending());
    drop(entered);
    drop(runtime);
    assert_eq!(seen.get(), Some(&KeyState::Running));
    assert_eq!(queue.status("k").unwrap().failures, 1);
}

#[tokio::test(start_paused = true)]
async fn dropping_one_run_leaves_the_handlers_of_another_alone() {
    let queue = builder().concurrency(2).build().unwrap();
    queue.add("kept");
    let runs = serve(&queue, |_, _| work(secs(10), Action::done()));
    sleep(secs(1)).await;
    timeout(secs(1), queue.run(|_| ready(Action::done()))).await.unwrap_err();
    queue.idle().await;
    assert_eq!(runs.of("kept"), [secs(0)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn handlers_that_requeue_and_add_all_finish_at_unbounded_concurrency() {
    const KEYS: usize = 10_000;
    let queue = builder().concurrency(usize::MAX).build().unwrap();
    let runs = Arc::new(Vec::from_iter((0..2 * KEYS).map(|_| AtomicU32::new(0))));
    (0..KEYS).for_each(|key| queue.add(key));
    let handler = |key: usize| {
        let (queue, runs) = (queue.clone(), runs.clone());
        async move {
            match runs[key].fetch_add(1, Ordering::Relaxed) {
                _ if key >= KEYS => {}
                ..10 => return Action::requeue(),
                _ => queue.add(KEYS + key),
            }
            Action::done()
        }
    };
    tokio::join!(queue.run(handler), async {
        queue.idle().await;
        queue.close();
    });
    let ran = |range: &[AtomicU32], n| range.iter().all(|r| r.load(Ordering::Relaxed) == n);
    assert!(ran(&runs[..KEYS], 11) && ran(&runs[KEYS..], 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn handlers_run_on_several_threads_at_once() {
    let queue = builder().concurrency(2).build().unwrap();
    (0..2).for_each(|key| queue.add(key));
    let (both_running, drained) = (Arc::new(std::sync::Barrier::new(2)), queue.drain());
    let meet = |_| {
        let both_running = both_running.clone();
        async move {
            both_running.wait();
            Action::done()
        }
    };
    tokio::join!(queue.run(meet), drained);
    assert!(queue.is_empty());
}
