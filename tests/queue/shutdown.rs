//! `close`, `drain` and `abort`.

use std::future::pending;

use keylane::Action;
use tokio::time::{Instant, advance, timeout};
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready};

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn close_hands_out_nothing_more_and_discards_no_key() {
    let queue = builder().concurrency(8).build().unwrap();
    ["parked", "requeued", "done", "ready"].into_iter().for_each(|key| queue.add(key));
    take(&queue, "parked").finish(Action::wait_for(pending::<()>()));
    let (requeued, done) = (take(&queue, "requeued"), take(&queue, "done"));
    queue.add_after("timer", secs(5));

    queue.close();
    assert_eq!(sorted(queue.unfinished()), ["parked", "ready", "timer"]);
    queue.add("later");
    requeued.finish(Action::requeue());
    done.finish(Action::done());
    advance(secs(5)).await;
    assert!(queue.get().await.is_none() && queue.stats().closed);
    assert_eq!(sorted(queue.unfinished()), ["later", "parked", "ready", "requeued", "timer"]);
}

#[test]
fn shutting_down_wakes_every_getter_and_everyone_who_waits_for_it() {
    let queue = queue::<u32>();
    let mut getters = [(); 3].map(|()| spawn(queue.get()));
    let mut closed = spawn(queue.closed());
    getters.iter_mut().for_each(|getter| assert_pending!(getter.poll()));
    assert_pending!(closed.poll());
    drop(queue.drain());
    assert!(getters.iter().all(|getter| getter.is_woken()) && closed.is_woken());
    assert!(getters.iter_mut().all(|getter| assert_ready!(getter.poll()).is_none()));
    assert_ready!(closed.poll());
    assert_ready!(spawn(queue.closed()).poll());
}

#[test]
fn every_drain_waits_for_the_backlog_and_for_keys_added_during_their_run() {
    let queue = queue();
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    let first = take(&queue, "a");
    queue.add("a");
    let mut drains = [spawn(queue.drain()), spawn(queue.drain())];
    first.finish(Action::done());
    for key in ["b", "a"] {
        let item = take(&queue, key);
        drains.iter_mut().for_each(|drain| assert_pending!(drain.poll()));
        item.finish(Action::done());
    }
    assert!(drains.iter_mut().all(|drain| drain.is_woken() && drain.poll().is_ready()));
}

#[test]
fn a_getter_stays_while_a_drain_still_owes_a_running_key_its_next_run() {
    let queue = builder().concurrency(2).build().unwrap();
    queue.add("k");
    let item = take(&queue, "k");
    queue.add("k");
    drop(queue.drain());
    let mut getter = spawn(queue.get());
    assert_pending!(getter.poll());
    item.finish(Action::done());
    assert!(getter.is_woken());
    let _second_run = assert_ready!(getter.poll()).unwrap();
    assert!(assert_ready!(spawn(queue.get()).poll()).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_drain_hands_out_nothing_that_comes_due_after_its_call() {
    let queue = queue();
    queue.add_after("due before", secs(1));
    queue.add_after("due after", secs(2));
    advance(secs(1)).await;
    let drained = queue.drain();
    queue.add("added after");
    advance(secs(1)).await;
    take(&queue, "due before").finish(Action::advance());
    drained.await;
    assert!(queue.try_get().is_none());
    assert_eq!(sorted(queue.unfinished()), ["added after", "due after", "due before"]);
}

#[test]
fn close_cuts_a_drain_short_and_a_drain_does_not_reopen() {
    let queue = queue();
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    let mut drained = spawn(queue.drain());
    let item = take(&queue, "a");
    queue.close();
    assert_pending!(drained.poll());
    item.finish(Action::done());
    assert_ready!(drained.poll());
    assert_ready!(spawn(queue.drain()).poll());
    assert_ready!(spawn(queue.idle()).poll());
    assert_eq!(queue.unfinished(), ["b"]);
}

#[tokio::test(start_paused = true)]
async fn run_returns_once_its_handlers_have_ended() {
    let (queue, start) = (queue(), Instant::now());
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    let handler = |_| {
        queue.close();
        work(secs(10), Action::done())
    };
    queue.run(handler).await;
    assert_eq!((start.elapsed(), queue.unfinished()), (secs(10), vec!["b"]));
}

#[tokio::test(start_paused = true)]
async fn abort_cancels_the_handlers_even_while_run_is_not_polled() {
    let queue = queue();
    queue.add("k");
    let mut run = Box::pin(queue.run(|_| pending::<Action>()));
    timeout(secs(1), &mut run).await.unwrap_err();
    timeout(secs(1), queue.abort()).await.unwrap();
    assert_eq!((queue.unfinished(), queue.status("k").unwrap().failures), (vec!["k"], 1));
    run.await;
}

#[tokio::test]
async fn a_handler_that_has_not_begun_by_the_abort_never_does() {
    let queue = queue();
    queue.add("k");
    let mut run = spawn(queue.run(|_| async { Action::done() }));
    assert_pending!(run.poll());
    queue.abort().await;
    assert_eq!(queue.unfinished(), ["k"]);
}

#[test]
fn abort_acts_at_the_call_and_waits_for_items_from_get() {
    let queue = builder().concurrency(2).build().unwrap();
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    let item = take(&queue, "a");
    let mut aborted = spawn(queue.abort());
    assert!(queue.try_get().is_none());
    assert_pending!(aborted.poll());
    item.finish(Action::done());
    assert_ready!(aborted.poll());
}
