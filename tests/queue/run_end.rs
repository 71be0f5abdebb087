//! The hook that sees each run's end.

use std::future::pending;
use std::sync::{Arc, OnceLock, mpsc};

use futures::FutureExt;
use keylane::{Action, KeyState, Outcome, WorkQueue, step_aside};
use tokio::time::sleep;

use crate::harness::*;
use crate::support::trap::unwind;

#[tokio::test(start_paused = true)]
async fn it_sees_every_run_with_its_time_at_work_and_its_whole_error() {
    let (ends, seen) = mpsc::channel();
    let queue = builder().concurrency(9).timeout(secs(5)).on_run_end(move |end| {
        let error = end.reason.map(str::len);
        ends.send((*end.key, end.outcome, end.duration.as_secs(), error)).unwrap();
    });
    let mut queue = queue.build().unwrap();
    queue.extend(["dropped", "errs", "panics", "hangs", "waits"]);
    drop(take(&queue, "dropped"));
    drop(queue.drain());
    let handler = |key| async move {
        sleep(secs(1)).await;
        match key {
            "errs" => return Err("x".repeat(1000)),
            "panics" => sleep(secs(1)).then(|()| async { unwind() }).await,
            "hangs" => pending().await,
            _ => step_aside(sleep(secs(60))).await,
        }
        Ok(work(secs(2), Action::done()).await)
    };
    queue.run(handler).await;
    assert_eq!(
        Vec::from_iter(seen.try_iter()),
        [
            ("dropped", Outcome::Cancelled, 0, None),
            ("errs", Outcome::Error, 1, Some(1000)),
            ("panics", Outcome::Panic, 2, None),
            ("hangs", Outcome::Timeout, 5, None),
            ("waits", Outcome::Done, 3, None),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_one_loses_neither_the_action_nor_the_next_hook() {
    let (ends, seen) = mpsc::channel();
    let queue = builder().on_run_end(|_| unwind());
    let queue = queue.on_run_end(move |end| ends.send((end.delay, end.earlier_failures)).unwrap());
    let queue = queue.build().unwrap();

    // The hook then panics while this thread already does.
    queue.add(1);
    let item = take(&queue, 1);
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
        let _item = item;
        unwind()
    }))
    .unwrap_err();

    let run = queue.add_and_wait(1);
    take(&queue, 1).finish(Action::requeue_after(secs(30)));
    assert_eq!((run.await.unwrap().outcome, due_in(&queue, 1)), (Outcome::Requeue, secs(30)));
    assert_eq!(Vec::from_iter(seen.try_iter()), [(Some(secs(0)), 0), (Some(secs(30)), 1)]);
}

#[test]
fn it_may_call_back_and_finds_its_key_still_running() {
    let own = Arc::new(OnceLock::<WorkQueue<u32>>::new());
    let inside = Arc::downgrade(&own);
    let queue = builder().on_run_end(move |end| {
        let queue = inside.upgrade().unwrap().get().unwrap().clone();
        if queue.status(end.key).unwrap().state == KeyState::Running && *end.key < 3 {
            queue.add(end.key + 1);
        }
    });
    let queue = own.get_or_init(|| queue.build().unwrap());
    queue.add(1);
    assert_eq!(finish_all(queue), [1, 2, 3]);
}
