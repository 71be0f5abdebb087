//! A new intent tells the run that is under way, and starts the key's backoff anew.

use futures::FutureExt;
use keylane::{Action, AddOptions, WorkQueue, step_aside, superseded};
use tokio::time::sleep;

use crate::harness::*;

const NEW_SPEC: AddOptions = AddOptions::new().supersede();

async fn boot() -> Action {
    tokio::select! {
        () = superseded() => {}
        () = step_aside(sleep(secs(600))) => {}
    }
    Action::done()
}

#[tokio::test(start_paused = true)]
async fn only_a_superseding_add_ends_the_wait_and_only_that_runs() {
    for is_owned in [false, true] {
        let queue = queue();
        let runs = if is_owned {
            serve_owned(&queue, |_, _| boot())
        } else {
            serve(&queue, |_, _| boot())
        };
        ["new", "plain"].into_iter().for_each(|key| queue.add(key));
        sleep(secs(5)).await;
        assert_eq!(queue.stats().aside, 2);
        queue.add_with("new", NEW_SPEC);
        queue.add("plain");
        sleep(secs(5)).await;
        queue.add("new");
        queue.idle().await;
        assert_eq!(runs.of("new"), [0, 5, 605].map(secs));
        assert_eq!(runs.of("plain"), [0, 600].map(secs));
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_asks_late_or_from_a_task_still_hears() {
    let queue = queue();
    let runs = serve(&queue, |_, earlier_runs| async move {
        if earlier_runs == 0 {
            sleep(secs(10)).await;
            tokio::spawn(superseded()).await.unwrap();
        }
        Action::done()
    });
    queue.add("vm");
    sleep(secs(5)).await;
    queue.add_with("vm", NEW_SPEC);
    queue.idle().await;
    assert_eq!(runs.of("vm"), [0, 10].map(secs));
}

#[test]
fn outside_a_run_nothing_is_superseded() {
    let queue = queue();
    queue.add_with("vm", NEW_SPEC);
    let item = take(&queue, "vm");
    assert!(item.superseded().now_or_never().is_none());
    queue.add_with("vm", NEW_SPEC);
    assert!(item.superseded().now_or_never().is_some());
    assert!(superseded().now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_new_intent_forgets_the_failures_of_the_old_one_and_of_its_run() {
    for during_run in [false, true] {
        let queue = queue();
        queue.add("vm");
        for _ in 0..6 {
            queue.get().await.unwrap().finish(Action::retry());
        }
        let item = if during_run { queue.get().await } else { None };
        queue.add_with("vm", NEW_SPEC);
        item.into_iter().for_each(|item| item.finish(Action::retry()));

        let item = take(&queue, "vm");
        assert_eq!(item.failures(), 0);
        item.finish(Action::retry());
        assert_eq!(due_in(&queue, "vm"), secs(1));
    }
}

#[tokio::test(start_paused = true)]
async fn what_the_backend_has_asked_for_stays() {
    for during_run in [false, true] {
        let queue = queue();
        queue.add("vm");
        let item = take(&queue, "vm");
        if during_run {
            queue.add_with("vm", NEW_SPEC);
        }
        item.finish(Action::retry_after(secs(30)));
        queue.add_with("vm", NEW_SPEC);
        assert_eq!(due_in(&queue, "vm"), secs(30));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_key_whose_own_events_supersede_does_not_spin() {
    for event_delay in [0, 12, 20, 300, 3000].map(millis) {
        let queue = WorkQueue::new();
        let own = queue.clone();
        let runs = serve(&queue, move |key, _| {
            let own = own.clone();
            tokio::spawn(async move {
                sleep(event_delay).await;
                own.add_with(key, NEW_SPEC);
            });
            work(millis(10), Action::retry())
        });
        queue.add("vm");
        sleep(secs(600)).await;
        assert!(runs.all().len() < 100, "{} runs at {event_delay:?}", runs.all().len());
        queue.close();
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_between_superseding_adds_does_not_start_their_spacing_anew() {
    let (queue, mut spacings) = (queue(), Vec::new());
    for supersedes in [true, true, true, true, false, true, true] {
        if supersedes {
            queue.add_with("vm", NEW_SPEC);
            spacings.push(due_in(&queue, "vm"));
        }
        queue.get().await.unwrap().finish(Action::retry());
    }
    assert_eq!(spacings, [0, 0, 10, 20, 0, 80].map(millis));
}

#[tokio::test(start_paused = true)]
async fn a_superseding_add_that_resets_no_failure_spaces_no_later_add() {
    let queue = queue();
    queue.add("vm");
    let item = take(&queue, "vm");
    queue.add_with("vm", NEW_SPEC.after(secs(60)));
    item.finish(Action::retry_after(secs(5)));
    queue.add_with("vm", NEW_SPEC);
    queue.get().await.unwrap().finish(Action::retry());
    queue.add("vm");
    assert_eq!(due_in(&queue, "vm"), secs(0));
}
