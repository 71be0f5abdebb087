//! Awaiting a key's next run.

use std::future::pending;

use futures::FutureExt;
use futures::future::join_all;
use keylane::{Action, AddOptions, NotRun, Outcome, Priority};
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready, assert_ready_eq};

use crate::harness::*;
use crate::support::trap::unwind;
use crate::support::wakers;

#[test]
fn a_run_that_is_under_way_is_not_the_answer() {
    let queue = queue();
    let mut first = spawn(queue.add_and_wait(1));
    let stale = take(&queue, 1);
    let mut second = [0; 2].map(|_| spawn(queue.add_and_wait(1)));
    second.iter_mut().for_each(|caller| assert_pending!(caller.poll()));

    stale.finish(Action::done().because("stale"));
    assert_eq!(assert_ready!(first.poll()).unwrap().reason.unwrap(), "stale");
    assert!(!second[0].is_woken());

    take(&queue, 1).finish(Action::done());
    for mut caller in second {
        assert!(caller.is_woken());
        assert_eq!(assert_ready!(caller.poll()).unwrap().reason, None);
    }
    assert!(queue.is_empty());
}

#[tokio::test(start_paused = true)]
async fn every_way_for_a_run_to_end_is_an_answer() {
    let queue = builder().timeout(secs(5)).build().unwrap();
    let runs = ["errs", "panics", "hangs", "parks"].map(|key| queue.add_and_wait(key));
    serve(&queue, |key, _| async move {
        match key {
            "errs" => Err("no route"),
            "panics" => unwind(),
            "parks" => Ok(Action::wait_for(pending::<()>())),
            _ => pending().await,
        }
    });
    let runs = Vec::from_iter(join_all(runs).await.into_iter().map(Result::unwrap));
    let outcomes = [Outcome::Error, Outcome::Panic, Outcome::Timeout, Outcome::Wait];
    assert!(runs.iter().map(|run| run.outcome).eq(outcomes));
    assert_eq!(runs[0].reason.as_deref(), Some("no route"));
}

#[tokio::test(start_paused = true)]
async fn an_abort_cancels_the_run_that_has_started_and_refuses_the_rest() {
    let queue = queue();
    let [started, waiting] = [1, 2].map(|key| queue.add_and_wait(key));
    serve(&queue, |_, _| pending::<Action>());
    tokio::time::sleep(secs(1)).await;
    drop(queue.abort());
    assert_eq!(started.await.unwrap().outcome, Outcome::Cancelled);
    assert_eq!(waiting.await, Err(NotRun::ShutDown));
    assert_eq!(queue.add_and_wait(3).await, Err(NotRun::ShutDown));
    assert_eq!(sorted(queue.unfinished()), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_at_high_priority_goes_ahead_of_a_backlog() {
    let mut queue = queue();
    queue.extend(0..100_000);
    let run = queue.add_and_wait_with(99_999, AddOptions::new().priority(Priority::High));
    let runs = serve(&queue, |_, _| work(secs(1), Action::done()));
    assert_eq!((run.await.unwrap().outcome, runs.of(99_999)), (Outcome::Done, vec![secs(0)]));
}

#[test]
fn a_removal_answers_only_those_whose_run_has_not_started() {
    let queue = queue();
    let mut started = spawn(queue.add_and_wait(1));
    let item = take(&queue, 1);
    let mut next = spawn(queue.add_and_wait(1));
    queue.remove(&1);
    assert_ready_eq!(next.poll(), Err(NotRun::Removed));
    assert_pending!(started.poll());
    item.finish(Action::requeue());
    assert_eq!(assert_ready!(started.poll()).unwrap().outcome, Outcome::Requeue);
}

#[tokio::test(start_paused = true)]
async fn a_drain_refuses_a_run_as_soon_as_it_is_no_longer_owed() {
    let queue = queue();
    queue.add(1);
    let item = take(&queue, 1);
    let [mut postponed, mut due] = [1, 2].map(|key| spawn(queue.add_and_wait(key)));
    drop(queue.drain());
    assert_pending!(postponed.poll());
    item.finish(Action::retry_after(secs(60)));
    assert_ready_eq!(postponed.poll(), Err(NotRun::ShutDown));

    let mut late = spawn(queue.add_and_wait(2));
    take(&queue, 2).finish(Action::done());
    assert!(assert_ready!(due.poll()).is_ok() && assert_ready!(late.poll()).is_ok());
}

#[test]
fn a_queue_that_is_dropped_answers_too() {
    let queue = queue();
    let mut caller = spawn(queue.add_and_wait(1));
    assert_pending!(caller.poll());
    drop(queue);
    assert!(caller.is_woken());
    assert_ready_eq!(caller.poll(), Err(NotRun::ShutDown));
}

#[test]
fn a_caller_is_woken_outside_the_mutex_and_after_the_key_has_left() {
    let (queue, (seen, lengths)) = (queue(), std::sync::mpsc::channel());
    let inside = queue.clone();
    let waker = wakers::on_wake(move || seen.send(inside.len()).unwrap());
    let mut caller = Box::pin(queue.add_and_wait(1));
    assert_pending!(caller.poll_unpin(&mut std::task::Context::from_waker(&waker)));
    take(&queue, 1).finish(Action::done());
    assert_eq!(lengths.try_recv(), Ok(0));
}

#[tokio::test(start_paused = true)]
async fn readiness_waits_for_each_of_a_hundred_thousand_listed_keys() {
    let queue = builder().concurrency(100).build().unwrap();
    let first_runs = Vec::from_iter((0..100_000).map(|key| queue.add_and_wait(key)));
    let runs = serve(&queue, |_, _| work(secs(1), Action::requeue_after(secs(86_400))));
    for run in first_runs {
        assert_eq!(run.await.unwrap().outcome, Outcome::Requeue);
    }
    assert_eq!((runs.all().len(), queue.stats().delayed), (100_000, 100_000));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_awaits_its_own_key_is_refused_and_the_key_runs_again() {
    let (queue, (answers, mut answered)) = (queue(), tokio::sync::mpsc::unbounded_channel());
    let (own, this_run) = (queue.clone(), std::sync::Mutex::new(Some(queue.add_and_wait("k"))));
    serve(&queue, move |key, _| {
        let (queue, answers, this_run) =
            (own.clone(), answers.clone(), this_run.lock().unwrap().take());
        async move {
            let Some(this_run) = this_run else { return Action::done() };
            let answer =
                move |run: Result<keylane::LastRun, _>| answers.send(run.map(drop)).unwrap();
            answer(this_run.await);
            answer(queue.add_and_wait(key).await);
            answer(keylane::step_aside(queue.add_and_wait("other")).await);
            tokio::spawn(queue.add_and_wait(key).map(answer));
            Action::done()
        }
    });
    tokio::time::sleep(secs(1)).await;
    let answers = Vec::from_iter(std::iter::from_fn(|| answered.try_recv().ok()));
    assert_eq!(answers, [Err(NotRun::OwnRun), Err(NotRun::OwnRun), Ok(()), Ok(())]);
}
