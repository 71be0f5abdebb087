//! Failures, backoff and jitter.

use std::future::ready;
use std::time::Duration;

use keylane::{Action, AddOptions, Backoff, Jitter};
use tokio::time::{Instant, advance, sleep};

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn a_storm_of_events_does_not_inflate_the_backoff() {
    let queue = builder().backoff(Backoff::default()).build().unwrap();
    let mended = Instant::now() + secs(60);
    let runs = serve(&queue, move |_, _| {
        ready(if Instant::now() < mended { Action::retry() } else { Action::done() })
    });
    for _ in 0..20 {
        queue.add("k");
        sleep(millis(100)).await;
    }
    queue.idle().await;
    // Without the events, the run that succeeds would come at 81.9 s. Doubling from any start gives one
    // within twice the time that the fault has lasted.
    assert!(runs.of("k").last() < Some(&secs(2 + 2 * 60)));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_cut_its_backoff_short_counts_a_failure_but_repeats_the_backoff() {
    let queue = queue();
    for failures in 0..5 {
        drop(queue.add_and_wait("k"));
        let item = take(&queue, "k");
        assert_eq!(item.failures(), failures);
        item.finish(Action::retry());
        assert_eq!(due_in(&queue, "k"), secs(1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_adds_its_own_key_with_respect_still_backs_off() {
    let queue = queue();
    let own = queue.clone();
    let runs = serve(&queue, move |key, _| {
        own.add_with(key, AddOptions::new().respect_backoff());
        ready(Action::retry())
    });
    queue.add("k");
    sleep(secs(40)).await;
    assert_eq!(runs.of("k"), [0, 1, 3, 7, 15, 31].map(secs));
}

#[tokio::test(start_paused = true)]
async fn a_plain_add_during_a_failing_run_cuts_the_new_backoff_short() {
    let queue = queue();
    queue.add("k");
    let item = take(&queue, "k");
    queue.add_with("k", AddOptions::new().respect_backoff());
    queue.add_after("k", millis(300));
    item.finish(Action::retry());
    assert_eq!(due_in(&queue, "k"), millis(300));
}

#[tokio::test(start_paused = true)]
async fn a_resync_leaves_a_backoff_alone() {
    let queue = queue();
    queue.add("k");
    take(&queue, "k").finish(Action::retry());
    queue.add_spread(["k"], millis(10));
    assert_eq!(due_in(&queue, "k"), secs(1));
}

#[tokio::test(start_paused = true)]
async fn backoff_is_per_key_and_starts_over_after_a_success() {
    let queue = queue();
    queue.add("a");
    for wait in [1, 2, 4] {
        take(&queue, "a").finish(Action::retry());
        assert_eq!(due_in(&queue, "a"), secs(wait));
        if wait == 2 {
            queue.add("b");
            take(&queue, "b").finish(Action::retry());
            assert_eq!(due_in(&queue, "b"), secs(1));
            queue.remove("b");
        }
        advance(secs(wait)).await;
    }
    take(&queue, "a").finish(Action::done());
    queue.add("a");
    take(&queue, "a").finish(Action::retry());
    assert_eq!(due_in(&queue, "a"), secs(1));
}

#[tokio::test(start_paused = true)]
async fn only_retry_and_wait_for_keep_the_failure_count() {
    for (action, failures) in [
        (Action::done(), 0),
        (Action::give_up(), 0),
        (Action::requeue(), 0),
        (Action::advance(), 0),
        (Action::wait_for(std::future::pending::<()>()), 1),
        (Action::retry(), 2),
    ] {
        let queue = queue();
        queue.add("k");
        drop(take(&queue, "k"));
        queue.add("k");
        let item = take(&queue, "k");
        drop(queue.add_and_wait("k"));
        item.finish(action);
        assert_eq!(take(&queue, "k").failures(), failures);
    }
}

#[test]
fn backoff_stays_at_its_cap_for_any_failure_count() {
    let backoff = Backoff::exponential(secs(1), secs(60));
    for failures in [7, 31, 32, 63, 64, 1024, u32::MAX] {
        assert_eq!(backoff.delay(failures), secs(60));
    }
    assert_eq!([0, 1, 6].map(|failures| backoff.delay(failures)), [0, 1, 32].map(secs));
    let widest = Backoff::exponential(Duration::from_nanos(1), Duration::MAX);
    assert_eq!(widest.delay(u32::MAX), Duration::MAX);
}

#[tokio::test(start_paused = true)]
async fn nothing_brings_a_key_before_its_retry_after() {
    let queue = queue();
    queue.add("k");
    let item = take(&queue, "k");
    queue.add("k");
    item.finish(Action::retry_after(secs(30)));
    queue.add("k");
    queue.reschedule("k", secs(1));
    assert_eq!(due_in(&queue, "k"), secs(30));
}

#[tokio::test(start_paused = true)]
async fn retry_after_waits_for_a_longer_backoff_unless_the_key_is_added() {
    let queue = queue();
    queue.add("k");
    take(&queue, "k").finish(Action::retry_after(millis(200)));
    assert_eq!(due_in(&queue, "k"), secs(1));
    queue.add("k");
    assert_eq!(due_in(&queue, "k"), millis(200));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_gave_up_runs_again_only_when_it_is_added() {
    let queue = queue();
    let runs = serve(&queue, |_, _| ready(Action::give_up()));
    for _ in 0..2 {
        queue.add("k");
        sleep(secs(5000)).await;
    }
    assert_eq!(runs.of("k"), [0, 5000].map(secs));
}

/// The shortest and the longest of 500 delays.
fn delays(jitter: Jitter, action: fn() -> Action) -> (Duration, Duration) {
    let queue = builder().jitter(jitter).seed(7).build().unwrap();
    let delay = |key| {
        queue.add(key);
        queue.try_get().unwrap().finish(action());
        let delay = due_in(&queue, key);
        queue.remove(&key);
        delay
    };
    let all = sorted((0..500).map(delay).collect());
    (all[0], all[499])
}

#[tokio::test(start_paused = true)]
async fn jitter_fills_its_range_and_only_lengthens() {
    let after_10: fn() -> Action = || Action::requeue_after(secs(10));
    for (jitter, action, least, most) in [
        (Jitter::default(), after_10, secs(10), secs(11)),
        (Jitter::fraction(0.5), Action::retry, secs(1), millis(1500)),
        (Jitter::up_to(secs(4)), Action::requeue, secs(0), secs(4)),
        (Jitter::for_load(1000, millis(100), 10), after_10, secs(10), secs(29)),
    ] {
        let (shortest, longest) = delays(jitter, action);
        let margin = (most - least) / 50;
        assert!((least..least + margin).contains(&shortest), "{jitter:?}: {shortest:?}");
        assert!((most - margin..most).contains(&longest), "{jitter:?}: {longest:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn jitter_leaves_advance_and_add_after_exact() {
    let jitter = Jitter::up_to(secs(5));
    assert_eq!(delays(jitter, || Action::advance_after(secs(2))), (secs(2), secs(2)));
    assert_eq!(delays(Jitter::default(), Action::requeue), (secs(0), secs(0)));
    let queue = builder().jitter(jitter).build().unwrap();
    queue.add_after("k", secs(2));
    assert_eq!(due_in(&queue, "k"), secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_delayed_add_with_respect_during_a_run_waits_for_the_later_of_delay_and_backoff() {
    for (delay, due) in [(300, 1000), (5000, 5000)] {
        let queue = queue();
        queue.add("k");
        take(&queue, "k").finish(Action::retry());
        queue.add("k");
        let item = take(&queue, "k");
        queue.add_with("k", AddOptions::new().after(millis(delay)).respect_backoff());
        item.finish(Action::wait_for(std::future::pending::<()>()));
        assert_eq!(due_in(&queue, "k"), millis(due));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_own_events_cannot_make_failing_keys_spin() {
    let endings: [fn() -> Action; 4] = [
        Action::retry,
        Action::give_up,
        || Action::requeue_after(secs(60)).count_failure(),
        || Action::wait_for(std::future::pending::<()>()).count_failure(),
    ];
    for (ending, lag) in endings.into_iter().flat_map(|it| [0, 300].map(|lag| (it, lag))) {
        let mut queue = builder().concurrency(8).backoff(Backoff::default()).build().unwrap();
        let own = queue.clone();
        let runs = serve(&queue, move |key, _| {
            let own = own.clone();
            match lag {
                0 => own.add(key),
                _ => drop(tokio::spawn(async move {
                    sleep(millis(lag)).await;
                    own.add(key);
                })),
            }
            ready(ending())
        });
        // More than the queue lists as having given up.
        queue.extend(0..110);
        sleep(secs(600)).await;
        queue.abort().await;
        for key in [0, 109] {
            let runs = runs.of(key);
            assert!(runs.len() < 100, "{} runs with {:?} at {lag} ms", runs.len(), ending());
            assert!(runs.windows(2).all(|pair| pair[1] - pair[0] <= secs(10) + millis(lag)));
            assert!(runs.last() >= Some(&secs(589)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_spacing_of_adds_is_no_wider_than_the_backoff() {
    for gives_up in [false, true] {
        let queue = builder().backoff(Backoff::exponential(millis(5), secs(2))).build().unwrap();
        let own = queue.clone();
        let runs = serve(&queue, move |key, _| {
            own.add(key);
            ready(if gives_up { Action::give_up() } else { Action::retry() })
        });
        queue.add("k");
        sleep(secs(100)).await;
        let gaps = Vec::from_iter(runs.of("k").windows(2).map(|pair| pair[1] - pair[0]));
        assert_eq!((gaps[0], gaps.iter().max()), (secs(0), Some(&secs(2))));
    }
}

#[tokio::test(start_paused = true)]
async fn an_add_after_a_quiet_spell_and_one_that_is_awaited_run_a_failing_key_at_once() {
    let queue = builder().backoff(Backoff::exponential(secs(600), secs(600))).build().unwrap();
    let fail = || take(&queue, "k").finish(Action::retry());
    for _ in 0..20 {
        queue.add("k");
        advance(due_in(&queue, "k")).await;
        fail();
    }
    queue.add("k");
    assert_eq!(due_in(&queue, "k"), secs(10));
    drop(queue.add_and_wait("k"));
    fail();

    advance(secs(700)).await;
    fail();
    queue.add("k");
    fail();
}

#[test]
fn the_reason_of_an_error_has_its_whole_chain_of_causes() {
    let error = anyhow::anyhow!("connection refused").context("listing disks");
    let action = keylane::IntoAction::into_action(Err::<(), _>(error));
    assert_eq!(action.reason(), Some("listing disks: connection refused"));
}

#[tokio::test(start_paused = true)]
async fn an_add_for_the_end_of_the_backoff_hurries_nothing_and_so_spaces_no_later_add() {
    for during_run in [false, true] {
        let queue = queue();
        queue.add("k");
        let mut item = Some(take(&queue, "k"));
        item.take_if(|_| !during_run).into_iter().for_each(|it| it.finish(Action::retry()));
        queue.add_after("k", secs(1));
        item.into_iter().for_each(|it| it.finish(Action::retry()));
        queue.get().await.unwrap().finish(Action::retry());
        queue.add("k");
        assert_eq!(due_in(&queue, "k"), secs(0));
    }
}

#[tokio::test(start_paused = true)]
async fn only_give_ups_in_quick_succession_space_the_next_add() {
    for (between, spacing) in [(secs(19), millis(10)), (secs(20), secs(0))] {
        let mut queue = queue();
        // More than the queue lists as having given up.
        queue.extend(0..110);
        (0..110).for_each(|key| take(&queue, key).finish(Action::give_up()));
        advance(between).await;
        for key in [0, 109] {
            queue.add(key);
            take(&queue, key).finish(Action::give_up());
            queue.add(key);
            assert_eq!(due_in(&queue, key), spacing);
            queue.remove(&key);
        }
    }
}
