//! `run_owned`: the tests of `run` once more, and what is particular to tasks that go on.

#![expect(clippy::duplicate_mod, reason = "each module takes `serve` from its parent")]

#[path = "aside.rs"]
mod aside;
#[path = "lending.rs"]
mod lending;
#[path = "pacing.rs"]
mod pacing;
#[path = "run.rs"]
mod run;

use std::collections::HashSet;
use std::future::{pending, ready};
use std::sync::{Arc, Barrier, Mutex};

use futures::FutureExt;
use keylane::{Action, Outcome, step_aside};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use crate::harness::{serve_owned as serve, *};
use crate::support::trap::{self, Site, TrapKey};

#[tokio::test(start_paused = true)]
async fn a_backlog_is_run_in_order_by_few_tasks() {
    let mut queue = builder().concurrency(usize::MAX).build().unwrap();
    let tasks = Arc::new(Mutex::new(HashSet::new()));
    let seen = tasks.clone();
    queue.extend(0..10_000);
    let runs = serve(&queue, move |_, _| {
        seen.lock().unwrap().insert(tokio::task::id());
        ready(Action::done())
    });
    queue.idle().await;
    assert!(runs.all().into_iter().map(|run| run.0).eq(0..10_000));
    assert!(tasks.lock().unwrap().len() <= 3);
}

#[tokio::test(start_paused = true)]
async fn nine_idle_tasks_are_left_after_a_burst() {
    let mut queue = builder().concurrency(1000).build().unwrap();
    queue.extend(0..5000);
    serve(&queue, |_, _| work(secs(1), Action::done()));
    sleep(millis(5500)).await;
    // The tenth is that of `serve`.
    assert_eq!((queue.len(), Handle::current().metrics().num_alive_tasks()), (0, 10));
}

#[tokio::test]
async fn a_backlog_of_handlers_that_never_wait_holds_up_no_timer() {
    let mut queue = queue();
    queue.extend(0..10_000);
    // It has run out before the first run, and fires when tokio next looks at its timers.
    let mut timer = tokio_test::task::spawn(sleep(millis(1)));
    while timer.poll().is_ready() {
        timer = tokio_test::task::spawn(sleep(millis(1)));
    }
    std::thread::sleep(millis(3));
    let runs = serve(&queue, move |_, _| {
        ready(if timer.is_woken() { Action::requeue_after(secs(9000)) } else { Action::done() })
    });
    while runs.all().len() < 10_000 {
        sleep(millis(20)).await;
    }
    assert!(queue.len() >= 10_000 - 100, "{} ran first", 10_000 - queue.len());
}

#[tokio::test]
async fn a_task_that_a_long_run_wakes_waits_for_no_further_run() {
    let mut queue = queue();
    let first = queue.add_and_wait(0);
    queue.extend(1..20);
    let runs = serve(&queue, |_, _| {
        std::thread::sleep(millis(1));
        ready(Action::done())
    });
    let runs_so_far = tokio::spawn(async move { first.await.map(|_| runs.all().len()) });
    // The spare task may have had its turn too.
    assert!(runs_so_far.await.unwrap().unwrap() <= 2);
}

#[tokio::test(start_paused = true)]
async fn each_run_of_a_task_has_its_own_timeout_and_failures() {
    let queue = builder().timeout(secs(10)).build().unwrap();
    let runs = [9, 9, 11, 9].into_iter().enumerate().map(|key| queue.add_and_wait(key));
    let runs = futures::future::join_all(Vec::from_iter(runs));
    serve(&queue, |(_, time), _| work(secs(time), Action::done()));
    let outcomes = runs.await.into_iter().map(|run| run.unwrap().outcome);
    assert!(outcomes.eq([Outcome::Done, Outcome::Done, Outcome::Timeout, Outcome::Done]));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_finishes_gives_its_worker_to_a_run_that_stood_aside() {
    let mut queue = queue();
    queue.extend(0..3);
    let runs = serve(&queue, |key, _| async move {
        if key == 0 {
            step_aside(sleep(secs(1))).await;
        }
        work(secs(10), Action::done()).await
    });
    queue.idle().await;
    assert_eq!(runs.of(2), [secs(20)]);
}

#[tokio::test(start_paused = true)]
async fn dropping_it_cancels_its_handlers_starts_no_more_and_leaves_no_task() {
    let mut queue = queue();
    queue.extend([1, 2]);
    timeout(secs(5), queue.run_owned(|_| pending::<Action>())).await.unwrap_err();
    sleep(millis(1)).await;
    assert_eq!([1, 2].map(|key| queue.status(&key).unwrap().failures), [1, 0]);
    assert_eq!((queue.stats().running, Handle::current().metrics().num_alive_tasks()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn it_returns_only_once_the_handler_is_dropped() {
    let (queue, alive) = (queue(), Arc::new(()));
    queue.add(1);
    drop(queue.drain());
    let held = alive.clone();
    queue.run_owned(move |_| work(secs(Arc::strong_count(&held) as u64), Action::done())).await;
    assert_eq!((queue.len(), Arc::strong_count(&alive)), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_key_loses_no_key_and_never_stalls_it() {
    for (site, calls_to_skip) in
        [Site::Clone, Site::Drop].into_iter().flat_map(|it| [(it, 0), (it, 1)])
    {
        let mut queue = queue();
        queue.extend((0..3).map(TrapKey));
        drop(queue.drain());
        trap::arm(site, calls_to_skip, || trap::unwind());
        let run = std::panic::AssertUnwindSafe(queue.run_owned(|_| ready(Action::done())));
        let ended = timeout(secs(60), run.catch_unwind()).await.expect("it has stalled");
        assert!(trap::disarm());
        queue.check_invariants();
        assert_eq!(ended.is_err(), site == Site::Clone);
        assert_eq!(queue.unfinished().len(), queue.len());
        let others_left = queue.unfinished().iter().any(|key| key.0 > 0);
        assert!(ended.is_err() || !others_left, "{site:?} failed another key");
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_next_keys_clone_leaves_the_last_keys_wait_whole() {
    let mut queue = queue();
    queue.extend([1, 2].map(TrapKey));
    trap::arm(Site::Clone, 1, || trap::unwind());
    let run = queue.run_owned(|_| ready(Action::wait_for(sleep(secs(3600)))));
    assert!(timeout(secs(60), tokio::spawn(run)).await.unwrap().unwrap_err().is_panic());
    sleep(secs(60)).await;
    assert_eq!(queue.status(&TrapKey(1)).unwrap().state, keylane::KeyState::Waiting);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn handlers_that_never_yield_spread_over_every_thread() {
    for one_by_one in [false, true].repeat(10) {
        let queue = builder().concurrency(4).build().unwrap();
        let (all_running, (started, starts)) = (Barrier::new(4), std::sync::mpsc::channel());
        let run = tokio::spawn(queue.run_owned(move |_| {
            started.send(()).unwrap();
            all_running.wait();
            ready(Action::done())
        }));
        for key in 0..4 {
            queue.add(key);
            if one_by_one {
                starts.recv().unwrap();
                // Whatever the timing it has to pass. This lets a spare task find no key.
                std::thread::sleep(millis(2));
            }
        }
        queue.drain().await;
        run.await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn events_that_come_one_at_a_time_are_served_by_the_same_tasks() {
    let queue = builder().timeout(secs(10)).build().unwrap();
    let tasks = Arc::new(Mutex::new(HashSet::new()));
    let seen = tasks.clone();
    serve(&queue, move |_, _| {
        seen.lock().unwrap().insert(tokio::task::id());
        work(secs(7), Action::requeue_after(secs(3600)))
    });
    for key in 0..100 {
        // The alarm of an earlier run rings during most of them.
        assert_eq!(queue.add_and_wait(key).await.unwrap().outcome, Outcome::Requeue);
    }
    assert!(tasks.lock().unwrap().len() <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_run_times_out_on_time_after_its_task_has_idled_for_any_while() {
    for idle in [0, 3, 9, 10, 11, 100] {
        let queue = builder().timeout(secs(10)).build().unwrap();
        serve(&queue, |time, _| work(secs(time), Action::done()));
        for _ in 0..3 {
            queue.add_and_wait(1).await.unwrap();
        }
        sleep(secs(idle)).await;
        let start = tokio::time::Instant::now();
        assert_eq!(queue.add_and_wait(60).await.unwrap().outcome, Outcome::Timeout);
        assert_eq!(start.elapsed(), secs(10));
    }
}

#[tokio::test]
async fn a_handler_that_always_spends_its_budget_times_out() {
    let queue = builder().timeout(millis(5)).build().unwrap();
    serve(&queue, |(), _| async {
        while !std::hint::black_box(false) {
            tokio::task::coop::consume_budget().await;
        }
        Action::done()
    });
    assert_eq!(queue.add_and_wait(()).await.unwrap().outcome, Outcome::Timeout);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn idle_tasks_spread_over_every_thread_too() {
    let queue = builder().concurrency(4).build().unwrap();
    let all_running = Barrier::new(4);
    tokio::spawn(queue.run_owned(move |_| {
        all_running.wait();
        ready(Action::done())
    }));
    for _ in 0..50 {
        // One step lets all four go, so each task has to wake the next.
        queue.pause();
        (&queue).extend(0..4);
        queue.resume();
        queue.idle().await;
    }
    assert!(queue.is_empty());
}

#[tokio::test]
async fn a_handler_that_keeps_waking_itself_is_not_polled_long_after_its_timeout() {
    let (queue, polls) = (builder().timeout(millis(2)).build().unwrap(), Arc::new(Mutex::new(0)));
    let counted = polls.clone();
    serve(&queue, move |(), _| {
        let polls = counted.clone();
        std::future::poll_fn(move |cx| {
            *polls.lock().unwrap() += 1;
            std::thread::sleep(millis(1));
            cx.waker().wake_by_ref();
            std::task::Poll::<Action>::Pending
        })
    });
    assert_eq!(queue.add_and_wait(()).await.unwrap().outcome, Outcome::Timeout);
    assert!(*polls.lock().unwrap() <= 2);
}

#[tokio::test(start_paused = true)]
async fn an_empty_queue_does_not_move_a_paused_clock() {
    let queue = builder().timeout(secs(3600)).build().unwrap();
    serve(&queue, |(), _| work(secs(1), Action::done()));
    queue.add_and_wait(()).await.unwrap();
    let (start, (reply, replied)) = (tokio::time::Instant::now(), tokio::sync::oneshot::channel());
    std::thread::spawn(|| {
        // Whatever the timing it has to pass. This lets the runtime fall idle.
        std::thread::sleep(millis(20));
        reply.send(())
    });
    replied.await.unwrap();
    assert_eq!(start.elapsed(), secs(0));
}
