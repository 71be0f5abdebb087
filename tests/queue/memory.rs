//! Memory follows the live keys.

use std::pin::pin;

use allocation_counter::measure;
use futures::FutureExt;
use futures::future::select;
use keylane::{Action, WorkQueue};

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn pulling_a_key_earlier_again_and_again_takes_no_memory() {
    let queue = queue();
    queue.add_after("k", secs(2_000_000));
    let heap = measure(|| (0..1_000_000).for_each(|n| queue.add_after("k", secs(1_999_999 - n))));
    assert_eq!(heap.bytes_total, 0);
    assert_eq!(due_in(&queue, "k"), secs(1_000_000));
}

#[tokio::test(start_paused = true)]
async fn removed_keys_take_their_failures_with_them() {
    let queue = queue();
    let heap = measure(|| {
        for key in 0..100_000 {
            queue.add(key);
            queue.try_get().unwrap().finish(Action::retry());
        }
        (0..100_000).for_each(|key| assert!(queue.remove(&key)));
    });
    assert!(queue.is_empty() && heap.bytes_current < 32_000, "{heap:?}");
    queue.add(7);
    take(&queue, 7).finish(Action::retry());
    assert_eq!(due_in(&queue, 7), secs(1));
}

#[test]
fn a_burst_that_is_worked_off_in_order_gives_its_memory_back() {
    let queue = queue();
    let heap = measure(|| {
        (0..100_000).for_each(|key| queue.add(key));
        (0..99_990).for_each(|_| queue.try_get().unwrap().finish(Action::done()));
    });
    queue.check_invariants();
    assert!(queue.len() == 10 && heap.bytes_current < 32_000, "{heap:?}");
}

#[test]
fn a_stream_of_keys_that_never_come_back_leaves_nothing_behind() {
    let queue = queue();
    (0..10).for_each(|key| queue.add(key));
    let heap = measure(|| {
        for key in 10..200_000 {
            queue.add(key);
            queue.try_get().unwrap().finish(Action::done());
        }
    });
    assert!(heap.bytes_max < 32_000, "{heap:?}");
}

#[test]
fn a_few_scattered_survivors_pin_no_memory() {
    let queue = WorkQueue::builder().concurrency(usize::MAX).group_by(|key| Some(key / 2), 2);
    let queue = queue.build().unwrap();
    let mut survivors = Vec::with_capacity(10);
    let heap = measure(|| {
        (0..50_000).for_each(|key| queue.add(key));
        for item in Vec::from_iter(std::iter::from_fn(|| queue.try_get())) {
            if item.key() % 5000 == 0 { survivors.push(item) } else { item.finish(Action::done()) }
        }
    });
    queue.check_invariants();
    assert!(queue.len() == 10 && heap.bytes_current < 64_000, "{heap:?}");
}

#[test]
fn run_keeps_nothing_for_each_handler_that_has_ended() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let queue = queue();
    let mut run = pin!(queue.run(|_| async { Action::done() }));
    let heap = measure(|| {
        (0..10_000).for_each(|key| queue.add(key));
        runtime.block_on(select(&mut run, pin!(queue.idle())));
    });
    assert!(queue.is_empty() && heap.bytes_current < 64_000, "{heap:?}");
}

#[test]
fn cancelled_waits_leave_nothing_behind() {
    let queue = queue();
    queue.add_after("k", std::time::Duration::MAX);
    let heap = measure(|| {
        for _ in 0..10_000 {
            assert!(queue.closed().now_or_never().is_none());
            assert!(queue.idle().now_or_never().is_none());
            assert!(queue.get().now_or_never().is_none());
        }
    });
    assert!(heap.bytes_current < 1000, "{heap:?}");
}

#[test]
fn a_warm_queue_allocates_nothing_for_a_run() {
    let queue = queue();
    let round = || {
        queue.add(1_u64);
        queue.try_get().unwrap().finish(Action::done());
    };
    let rounds = || (0..1000).for_each(|_| round());
    rounds();
    assert_eq!(measure(rounds).count_total, 0);
}

#[test]
fn keys_that_fail_with_long_errors_and_leave_keep_nothing() {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let (runtime, error) = (runtime.unwrap(), "x".repeat(4000));
    let _paused_clock = runtime.enter();
    let queue = builder().keep_times().build().unwrap();
    let fail_and_leave = |key: u32| {
        drop(queue.add_and_wait(key));
        queue.try_get().unwrap().finish(Action::retry().after_error(&error));
        queue.add(key);
        let last = if key % 2 == 0 { Action::give_up() } else { Action::done() };
        queue.try_get().unwrap().finish(last.because(error.clone()));
    };
    let one_by_one = measure(|| {
        for key in 0..30_000 {
            fail_and_leave(key);
            runtime.block_on(tokio::time::advance(secs(1)));
        }
    });
    assert!(one_by_one.bytes_max < 128_000, "{one_by_one:?}");

    // A key that gave up is remembered for 20 s, so that adds cannot make it spin.
    let all_at_once = measure(|| {
        (30_000..60_000).for_each(fail_and_leave);
        runtime.block_on(tokio::time::advance(secs(20)));
        assert!(queue.is_empty());
    });
    assert!(all_at_once.bytes_current < 128_000, "{all_at_once:?}");
}

#[test]
fn callers_that_stop_awaiting_a_run_leave_nothing_behind() {
    let queue = queue();
    let heap = measure(|| (0..100_000).for_each(|_| _ = queue.add_and_wait(1).now_or_never()));
    assert!(heap.bytes_max < 4000, "{heap:?}");
}
