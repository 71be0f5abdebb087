//! Keys that run again when something that they depend on changes.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use allocation_counter::measure;
use futures::FutureExt;
use keylane::{Action, AddOptions, Cause, KeyedNotify, Priority, WorkQueue, step_aside};
use tokio::time::{sleep, timeout};

use crate::harness::*;
use crate::support::trap::{self, SITES, Site, TrapKey, unwind};

/// Gives `key` one run, which depends on `subjects` and ends with `action`.
fn run_once<K: Key, D: Key>(
    queue: &WorkQueue<K>,
    key: K,
    changes: &KeyedNotify<D>,
    subjects: impl IntoIterator<Item = D>,
    action: Action,
) {
    queue.add(key);
    let item = queue.try_get().unwrap();
    subjects.into_iter().for_each(|subject| item.depend_on(changes, subject));
    item.finish(action);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_vms_that_wait_for_their_network_run_twice_each() {
    let (queue, networks) = (queue(), KeyedNotify::new());
    let is_up = Arc::new(Mutex::new(false));
    let (changes, state) = (networks.clone(), is_up.clone());
    let runs = serve(&queue, move |_, _| {
        if !*state.lock().unwrap() {
            changes.depend_on("net");
        }
        async { Action::done() }
    });
    (0..100).for_each(|vm| queue.add(vm));
    queue.idle().await;
    assert_eq!((queue.len(), queue.stats().dependents), (0, 100));

    sleep(secs(600)).await;
    *is_up.lock().unwrap() = true;
    networks.notify("net");
    queue.idle().await;
    assert!((0..100).all(|vm| runs.of(vm) == [0, 600].map(secs)));
    assert_eq!((queue.stats().dependents, networks.len()), (0, 0));
}

#[test]
fn a_change_between_the_look_and_the_dependency_costs_one_run_however_many_follow_it() {
    for others in [0, 10, 100_000] {
        let (queue, changes) = (queue(), KeyedNotify::new());
        queue.add("vm");
        for _ in 0..2 {
            let item = take(&queue, "vm");
            if changes.is_empty() {
                changes.notify(&0);
            }
            (1..=others).for_each(|other| changes.notify(&other));
            item.depend_on(&changes, 0);
            item.finish(Action::done());
        }
        assert!(queue.is_empty(), "{others}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_runs_dependencies_replace_the_last_and_a_failed_runs_add_to_them() {
    let (queue, changes) = (queue(), KeyedNotify::new());
    let listed = || queue.explain("vm").unwrap().depends_on;
    run_once(&queue, "vm", &changes, [1, 2], Action::done());
    run_once(&queue, "vm", &changes, [2, 3], Action::requeue_after(secs(60)));
    assert_eq!(listed(), ["2", "3"]);
    run_once(&queue, "vm", &changes, [4], Action::retry());
    assert_eq!(listed(), ["2", "3", "4"]);

    changes.notify(&1);
    assert!(queue.try_get().is_none());
    changes.notify(&2);
    take(&queue, "vm").finish(Action::done());
    assert!(queue.explain("vm").is_none() && changes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_key_that_gave_up_runs_again_when_the_cause_is_mended_even_much_later() {
    let (queue, changes) = (queue(), KeyedNotify::new());
    run_once(&queue, 0, &changes, ["secret"], Action::give_up());
    (1..200).for_each(|key| run_once(&queue, key, &changes, [], Action::give_up()));
    sleep(secs(3600)).await;
    changes.notify("secret");
    assert_eq!(finish_all(&queue), [0]);
}

#[test]
fn dependents_may_be_in_several_queues_and_leave_with_remove_or_their_queue() {
    let (vms, disks, changes) = (queue(), queue(), KeyedNotify::new());
    run_once(&vms, "kept", &changes, [0], Action::done());
    run_once(&vms, "removed", &changes, [0, 1], Action::done());
    run_once(&disks, 7, &changes, [0, 2], Action::done());
    assert!(vms.remove("removed"));
    assert_eq!(changes.len(), 2);

    changes.notify(&0);
    assert_eq!((finish_all(&vms), disks.unfinished()), (vec!["kept"], vec![7]));
    drop(disks);
    assert!(changes.is_empty());
}

#[test]
fn a_queue_forgets_the_dependents_of_a_notifier_that_is_gone() {
    let (queue, gone, kept) = (queue(), KeyedNotify::new(), KeyedNotify::new());
    run_once(&queue, "a", &gone, [0], Action::done());
    queue.add("b");
    let item = take(&queue, "b");
    [&gone, &kept].into_iter().for_each(|changes| item.depend_on(changes, 0));
    item.finish(Action::done());

    drop(gone);
    queue.check_invariants();
    assert_eq!((queue.stats().dependents, queue.explain("a")), (1, None));
    kept.notify(&0);
    assert_eq!(finish_all(&queue), ["b"]);
}

#[tokio::test(start_paused = true)]
async fn a_cycle_rests_and_explain_shows_it() {
    let (queue, changes) = (queue(), KeyedNotify::new());
    let own = changes.clone();
    let runs = serve(&queue, move |key, _| {
        own.depend_on(if key == "a" { "b" } else { "a" });
        async { Action::done() }
    });
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    sleep(secs(60)).await;
    changes.notify("a");
    sleep(secs(60)).await;

    assert_eq!(runs.all().len(), 3);
    let [a, b] = ["a", "b"].map(|key| queue.explain(key).unwrap());
    assert_eq!((a.cause, a.detail), (Cause::Dependency, r#"depends on "b""#.into()));
    assert_eq!(b.detail, r#"depends on "a" (notified once)"#);
    let snapshot = queue.snapshot();
    assert_eq!((snapshot.causes[&Cause::Dependency], snapshot.longest_dependent.len()), (2, 2));
}

#[test]
fn an_explanation_lists_ten_dependencies_and_keeps_their_text_on_one_line() {
    #[derive(Clone, PartialEq, Eq, Hash)]
    struct Name(u8);
    impl std::fmt::Debug for Name {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            writeln!(f, "{}", self.0)
        }
    }
    let (queue, changes) = (queue(), KeyedNotify::new());
    run_once(&queue, "vm", &changes, (0..50).map(Name), Action::done());
    let why = queue.explain("vm").unwrap();
    assert_eq!(why.depends_on.len(), 10);
    assert!(why.detail.ends_with(r"9\n, and 40 more"), "{why}");
}

#[test]
fn on_notify_chooses_how_a_dependent_is_added() {
    let low = AddOptions::new().priority(Priority::Low);
    let queue = builder().on_notify(move |&key| (key != "muted").then_some(low)).build().unwrap();
    let changes = KeyedNotify::new();
    for key in ["muted", "low"] {
        run_once(&queue, key, &changes, [0], Action::done());
    }
    changes.notify(&0);
    queue.add("event");
    assert_eq!(finish_all(&queue), ["event", "low"]);
}

#[tokio::test(start_paused = true)]
async fn waits_in_a_handler_hold_up_neither_the_key_that_they_need_nor_a_shutdown() {
    for steps_aside in [false, true] {
        let (queue, changes) = (builder().concurrency(4).build().unwrap(), KeyedNotify::new());
        let done = Arc::new(Mutex::new(HashSet::new()));
        let seen = done.clone();
        serve(&queue, move |key: u32, _| {
            let (changes, done) = (changes.clone(), done.clone());
            async move {
                let is_free = || key == 50 || done.lock().unwrap().contains(&(key + 1));
                let wait = changes.wait_until(key + 1, is_free);
                if steps_aside {
                    step_aside(wait).await
                } else {
                    wait.await
                }
                done.lock().unwrap().insert(key);
                changes.notify(&key);
                Action::done()
            }
        });
        (0..=50).chain([99]).for_each(|key| queue.add(key));
        sleep(secs(1)).await;
        assert_eq!(seen.lock().unwrap().len(), 51);
        assert!(queue.explain(&99).unwrap().to_string().contains("a notification"));
        timeout(secs(1), queue.drain()).await.unwrap();
        assert_eq!(queue.unfinished(), [99]);
    }
}

#[test]
fn memory_follows_the_live_dependencies() {
    let (queue, changes) = (queue(), KeyedNotify::new());
    let heap = measure(|| {
        (0..30_000).for_each(|key| run_once(&queue, key, &changes, [key, 0], Action::done()));
        (0..15_000).for_each(|key| assert!(queue.remove(&key)));
        changes.notify(&0);
        assert_eq!(
            std::iter::from_fn(|| queue.try_get()).map(|it| it.finish(Action::done())).count(),
            15_000
        );
        (0..30_000).for_each(|subject| run_once(&queue, 0, &changes, [subject], Action::done()));
    });
    assert!(changes.len() == 1 && heap.bytes_current < 64_000, "{heap:?}");
}

/// Key 0 depends on subject 0, and stays so whatever this does.
fn churn(queue: &WorkQueue<TrapKey>, changes: &KeyedNotify<TrapKey>) {
    run_once(queue, TrapKey(1), changes, [0, 1].map(TrapKey), Action::done());
    drop(queue.explain(&TrapKey(1)));
    changes.notify(&TrapKey(1));
    run_once(queue, TrapKey(1), changes, [TrapKey(2)], Action::done());
    queue.remove(&TrapKey(1));
}

fn trapped() -> (WorkQueue<TrapKey>, KeyedNotify<TrapKey>) {
    let queue = builder().group_by(|key: &TrapKey| Some(TrapKey(key.0)), 1);
    let (queue, changes) = (queue.build().unwrap(), KeyedNotify::new());
    run_once(&queue, TrapKey(0), &changes, [TrapKey(0)], Action::done());
    (queue, changes)
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_key_or_a_subject_costs_no_other_key_its_dependency() {
    for site in SITES {
        for calls_to_skip in 0.. {
            let (queue, changes) = trapped();
            if !trap::with_panic_at(site, calls_to_skip, || churn(&queue, &changes)) {
                assert!(calls_to_skip > 0, "{site:?} was never reached");
                break;
            }
            queue.check_invariants();
            queue.remove(&TrapKey(1));
            changes.notify(&TrapKey(0));
            assert_eq!(finish_all(&queue), [TrapKey(0)], "{site:?} {calls_to_skip}");
            assert!(changes.is_empty(), "{site:?} {calls_to_skip}");
        }
    }
}

#[test]
fn the_drop_and_the_hash_of_a_key_or_a_subject_may_call_back() {
    for site in [Site::Drop, Site::Hash] {
        for calls_to_skip in 0.. {
            let (queue, changes) = trapped();
            let own = (queue.clone(), changes.clone());
            trap::arm(site, calls_to_skip, move || {
                own.0.check_invariants();
                own.1.notify(&TrapKey(7));
            });
            churn(&queue, &changes);
            if !trap::disarm() {
                assert!(calls_to_skip > 0, "{site:?} was never reached");
                break;
            }
        }
    }
}

#[test]
fn a_hook_that_panics_for_one_dependent_keeps_no_other_from_being_added() {
    let hook = |&key: &u32| if key == 1 { unwind() } else { Some(AddOptions::new()) };
    let (queue, changes) = (builder().on_notify(hook).build().unwrap(), KeyedNotify::new());
    (0..3).for_each(|key| run_once(&queue, key, &changes, [()], Action::done()));
    catch_unwind(AssertUnwindSafe(|| changes.notify(&()))).unwrap_err();
    assert_eq!(finish_all(&queue), [0, 2]);
    assert!(queue.idle().now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_key_that_only_depends_keeps_its_reason_and_is_left_to_a_successor() {
    let (queue, changes) = (WorkQueue::new(), KeyedNotify::new());
    (0..1000).for_each(|reader| run_once(&queue, reader, &changes, ["settings"], Action::done()));
    sleep(secs(10)).await;
    run_once(&queue, 1000, &changes, ["net"], Action::done().because("its network is down"));
    sleep(secs(30)).await;

    let first = &queue.snapshot().longest_dependent[0];
    assert_eq!((first.key, first.explanation.elapsed), (1000, Some(secs(30))));
    assert!(first.explanation.detail.contains("its network is down"));
    queue.close();
    assert_eq!(queue.unfinished().len(), 1001);
}

#[test]
fn depend_on_calls_no_closure_that_may_take_the_handlers_mutex() {
    let (state, changes) = (Arc::new(Mutex::new(0)), KeyedNotify::new());
    let own = state.clone();
    let queue =
        WorkQueue::builder().group_by(move |_| Some(*own.try_lock().unwrap()), 1).build().unwrap();
    queue.add("vm");
    let (item, _held) = (queue.try_get().unwrap(), state.lock().unwrap());
    changes.notify("net");
    item.depend_on(&changes, "net");
    item.finish(Action::done());
    assert_eq!(queue.stats().ready, 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_stays_in_the_queue_depends_on_nothing_once_its_notifier_is_gone() {
    let (queue, changes) = (queue(), KeyedNotify::new());
    run_once(&queue, "vm", &changes, ["net"], Action::requeue_after(secs(60)));
    drop(changes);
    assert_eq!((queue.len(), queue.stats().dependents), (1, 0));
}
