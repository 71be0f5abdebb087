//! A key in each state of a queue, and the cause that `explain` gives for it.

use std::future::pending;
use std::time::Duration;

use keylane::{
    Action, Adaptive, Cause, IntoAction, KeyState, Outcome, Rate, WorkQueue, step_aside,
};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::harness::*;
use crate::support::trap::unwind;

#[track_caller]
fn assert_why<K: Key>(queue: &WorkQueue<K>, key: K, cause: Cause, text: &str) {
    let why = queue.explain(&key).expect("an unknown key");
    assert_eq!((why.cause, why.to_string().as_str()), (cause, text));
}

#[tokio::test(start_paused = true)]
async fn a_key_runs_or_lacks_a_worker_or_a_taker() {
    let mut queue = builder().keep_times().build().unwrap();
    queue.extend([1, 2]);
    let not_taken = "ready for 0ms: a worker is free, but no `run` or `get` has taken it";
    assert_why(&queue, 1, Cause::NotTaken, not_taken);

    sleep(secs(60)).await;
    let running = take(&queue, 1);
    queue.add(1);
    sleep(secs(7080)).await;
    assert_why(&queue, 1, Cause::Running, "running for 1h 58m");
    let busy = "ready for 1h 59m: every worker is busy, at a concurrency of 1";
    assert_why(&queue, 2, Cause::NoWorker, busy);
    running.finish(Action::done());
    assert_why(&queue, 1, Cause::NotTaken, not_taken);
    assert!(queue.explain(&3).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_full_group_a_pause_and_a_shutdown_each_come_before_the_last() {
    let mut queue = builder().group_by(|_| Some(0), 1).build().unwrap();
    queue.extend([1, 2]);
    let _running = take(&queue, 1);
    assert_why(&queue, 2, Cause::GroupFull, "ready: its group is full");
    queue.pause();
    assert_why(&queue, 2, Cause::Paused, "ready: the queue is paused");
    drop(queue.drain());
    queue.add(3);
    assert_eq!(
        [2, 3].map(|key| queue.explain(&key).unwrap().cause),
        [Cause::Paused, Cause::ShutDown]
    );
    queue.close();
    assert_why(&queue, 2, Cause::ShutDown, "ready: the queue has shut down");
    assert_why(&queue, 1, Cause::Running, "running");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_has_had_its_turn_waits_for_the_next() {
    let mut queue = builder().fair_by(|key| key / 10).build().unwrap();
    queue.extend([10, 11, 20]);
    let _running = take(&queue, 10);
    let causes = [11, 20].map(|key| queue.explain(&key).unwrap().cause);
    assert_eq!(causes, [Cause::TenantsTurn, Cause::NoWorker]);
}

#[tokio::test(start_paused = true)]
async fn the_rate_holds_a_key_back_while_a_worker_is_free() {
    let mut queue = builder().rate(Rate::window(1, secs(60))).build().unwrap();
    queue.extend([1, 2]);
    take(&queue, 1).finish(Action::done());
    assert_why(&queue, 2, Cause::Rate, "ready: the queue's rate allows no run yet");
}

#[tokio::test(start_paused = true)]
async fn an_overloaded_backend_is_the_cause_for_those_it_refused_and_for_the_rest() {
    let mut queue = builder().adaptive(Adaptive::between(1, 8)).build().unwrap();
    queue.extend(0..100);
    while let Some(item) = queue.try_get() {
        item.finish(Action::overloaded().because("503"));
    }
    let refused = r#"delayed, due in 1s: the backend is overloaded; failed once, with "503""#;
    assert_why(&queue, 0, Cause::Overloaded, refused);
    let held_back = "ready: the backend is overloaded, so the concurrency is down to 1";
    assert_why(&queue, 99, Cause::Overloaded, held_back);
}

#[tokio::test(start_paused = true)]
async fn a_backoff_shows_the_last_error() {
    let queue = queue();
    queue.add(1);
    for failure in 1..=24 {
        let error = if failure < 24 { "no route" } else { "quota exceeded" };
        queue.get().await.unwrap().finish(Err::<Action, _>(error).into_action());
    }
    let text = r#"delayed, due in 1m: failed 24 times, last with "quota exceeded""#;
    assert_why(&queue, 1, Cause::Backoff, text);

    queue.add(1);
    take(&queue, 1).finish(Action::advance_after(secs(5)).keep_failures());
    assert_why(&queue, 1, Cause::Timer, "delayed, due in 5s: failed 24 times");
}

#[tokio::test(start_paused = true)]
async fn a_panic_a_timeout_and_a_cancelled_run_are_told_apart() {
    let mut queue = builder().concurrency(9).timeout(millis(500)).build().unwrap();
    queue.extend(["dropped", "panics", "panics oddly", "hangs"]);
    drop(take(&queue, "dropped"));
    serve(&queue, |key, _| async move {
        match key {
            "panics" => std::panic::resume_unwind(Box::new(String::from("index 7"))),
            "panics oddly" => unwind(),
            _ => pending::<Action>().await,
        }
    });
    sleep(millis(600)).await;
    let details = ["dropped", "panics", "panics oddly", "hangs"]
        .map(|key| queue.explain(&key).unwrap().detail.replace("failed once, with ", ""));
    assert_eq!(details, ["a cancelled run", r#"the panic "index 7""#, "a panic", "a timeout"]);
}

#[tokio::test(start_paused = true)]
async fn a_timer_shows_what_the_last_run_said_until_the_next_has_ended() {
    let queue = builder().keep_times().build().unwrap();
    queue.add_after(1, Duration::MAX);
    assert_why(&queue, 1, Cause::Timer, "delayed for 0ms, never due");

    queue.add(1);
    take(&queue, 1).finish(Action::requeue_after(secs(90_000)).because("booting"));
    sleep(secs(30)).await;
    assert_why(
        &queue,
        1,
        Cause::Timer,
        r#"delayed for 30s, due in 1d: its last run said "booting""#,
    );
    assert_eq!(queue.explain(&1).unwrap().last_run.unwrap().ago, Some(secs(30)));

    queue.add(1);
    take(&queue, 1).finish(Action::advance_after(secs(61)));
    assert_why(&queue, 1, Cause::Timer, "delayed for 0ms, due in 1m 1s");
    assert_eq!(queue.explain(&1).unwrap().last_run.unwrap().outcome, Outcome::Advance);
}

#[tokio::test(start_paused = true)]
async fn a_wait_keeps_its_age_through_an_add_and_not_past_its_end() {
    let queue = queue();
    let (end, ended) = oneshot::channel::<()>();
    queue.add(1);
    take(&queue, 1).finish(Action::wait_for(pending::<()>()));
    sleep(secs(3600)).await;
    queue.add(1);
    take(&queue, 1).finish(Action::wait_for(ended).because("a reboot"));
    sleep(secs(60)).await;
    let text = r#"waiting for 1h 1m: parked for a future; its last run said "a reboot""#;
    assert_why(&queue, 1, Cause::Future, text);

    drop(end);
    queue.get().await.unwrap().finish(Action::wait_for(pending::<()>()));
    assert_why(&queue, 1, Cause::Future, "waiting for 0ms: parked for a future");
}

#[tokio::test(start_paused = true)]
async fn a_run_aside_names_the_call_that_is_still_pending_and_then_lacks_a_worker() {
    let mut queue = queue();
    queue.extend([1, 2]);
    let line = line!() + 5;
    serve(&queue, |key, _| async move {
        if key == 2 {
            sleep(secs(5)).await;
        }
        let long = step_aside(sleep(secs(10)));
        let short = step_aside(sleep(secs(1)));
        futures::future::join_all([futures::FutureExt::boxed(long), Box::pin(short)]).await;
        pending::<Action>().await
    });
    sleep(secs(7)).await;
    let why = queue.explain(&1).unwrap();
    assert_eq!(why.cause, Cause::Aside);
    assert_eq!(why.detail, format!("standing aside at {}:{line}:20, for a future", file!()));

    sleep(secs(10)).await;
    assert_eq!(
        [1, 2].map(|key| queue.explain(&key).unwrap().cause),
        [Cause::Running, Cause::NoWorker]
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_that_gave_up_is_told_from_a_success_until_it_has_had_one() {
    let queue = queue();
    queue.add(1);
    take(&queue, 1).finish(Action::retry());
    queue.add(1);
    take(&queue, 1).finish(Action::give_up().because("no such image"));
    sleep(secs(300)).await;
    let text = r#"given up 5m ago: failed once; its last run said "no such image""#;
    assert_why(&queue, 1, Cause::GivenUp, text);
    assert!(queue.is_empty() && queue.status(&1).is_none());

    queue.add(1);
    let why = queue.explain(&1).unwrap();
    assert_eq!((why.state, why.last_run.unwrap().outcome), (KeyState::Ready, Outcome::GiveUp));
    take(&queue, 1).finish(Action::done());
    assert!(queue.explain(&1).is_none());
}

#[test]
fn the_latest_hundred_that_gave_up_are_remembered_whatever_their_hashes() {
    #[derive(Debug, Clone, PartialEq, Eq)]
    struct Colliding(u32);
    impl std::hash::Hash for Colliding {
        fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
    }

    let mut queue = queue();
    queue.extend((0..250).map(Colliding));
    std::iter::from_fn(|| queue.try_get()).for_each(|item| item.finish(Action::give_up()));
    assert!(!queue.remove(&Colliding(249)));
    let known = (0..250).filter(|&key| queue.explain(&Colliding(key)).is_some());
    assert!(known.eq(150..249));
}

#[test]
fn a_long_reason_is_cut_between_characters() {
    let queue = queue();
    queue.add(1);
    take(&queue, 1).finish(Action::retry().because("é".repeat(10_000)));
    let reason = queue.explain(&1).unwrap().last_run.unwrap().reason.unwrap();
    assert_eq!(reason, "é".repeat(254) + "…");
}

#[tokio::test(start_paused = true)]
async fn an_action_after_an_error_keeps_its_next_run_and_counts_as_a_failure() {
    let queue = queue();
    queue.add(1);
    take(&queue, 1).finish(Action::requeue_after(secs(300)).after_error("no route"));
    assert_why(&queue, 1, Cause::Backoff, r#"delayed, due in 5m: failed once, with "no route""#);
    queue.add(1);
    take(&queue, 1).finish(Action::give_up().after_error("404").because("attaching"));
    let text = r#"given up 0ms ago: failed 2 times; its last run said "attaching: 404""#;
    assert_why(&queue, 1, Cause::GivenUp, text);
    assert_eq!(Action::done().because("a").after_error("b").reason(), Some("a: b"));

    let outcomes = [Action::done(), Action::give_up(), Action::overloaded()]
        .map(|action| action.after_error("").outcome());
    assert_eq!(outcomes, [Outcome::Error, Outcome::GiveUp, Outcome::Overloaded]);
}

#[tokio::test(start_paused = true)]
async fn a_delay_counts_from_the_call_that_began_it() {
    let queue = builder().keep_times().build().unwrap();
    queue.add(1);
    sleep(secs(60)).await;
    queue.reschedule(1, secs(5));
    queue.add_after(2, secs(5));
    for key in [1, 2] {
        assert_why(&queue, key, Cause::Timer, "delayed for 0ms, due in 5s");
    }
}

#[test]
fn an_adaptive_queue_that_is_only_busy_does_not_blame_the_backend() {
    let mut queue = builder().adaptive(Adaptive::between(1, 8)).build().unwrap();
    queue.extend([1, 2]);
    let _running = take(&queue, 1);
    assert_eq!(queue.explain(&2).unwrap().cause, Cause::NoWorker);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_an_adaptive_queue_could_start_now_is_not_called_overloaded() {
    let queue = builder().adaptive(Adaptive::between(1, 8)).build().unwrap();
    queue.add("k");
    assert_eq!(queue.explain("k").unwrap().cause, Cause::NotTaken);
}
