//! A tenant whose hung run uses up its share still gets a worker now and then.

use std::future::pending;
use std::sync::{Arc, Mutex};

use keylane::{Action, KeyedMutex, WorkQueue, WorkQueueBuilder, step_aside};
use tokio::time::{Instant, sleep};

use crate::harness::*;

type Job = (char, u32);

fn light_and_heavy(builder: WorkQueueBuilder<Job>) -> WorkQueue<Job> {
    let weight = |&tenant: &char| if tenant == 'a' { 1 } else { 20 };
    builder.fair_by_weighted(|job: &Job| job.0, weight).build().unwrap()
}

/// Beside `b`, which is far heavier and always has a backlog, the first run of `a` hangs. Returns the minutes in
/// which its later runs begin, within 21.
async fn minutes_of_light_tenant<Fut: Future<Output = Action> + Send + 'static>(
    builder: WorkQueueBuilder<Job>,
    later_run: fn() -> Fut,
) -> Vec<u64> {
    let mut queue = light_and_heavy(builder.concurrency(5));
    queue.extend((0..10).flat_map(|number| [('a', number), ('b', number)]));
    let runs = serve(&queue, move |job, _| async move {
        match job {
            ('a', 0) => pending().await,
            ('a', _) => later_run().await,
            _ => work(secs(1), Action::requeue()).await,
        }
    });
    sleep(secs(21 * 60)).await;
    queue.check_invariants();
    let later = runs.all().into_iter().filter(|(job, _)| job.0 == 'a' && job.1 > 0);
    later.map(|(_, at)| at.as_secs() / 60).collect()
}

#[tokio::test(start_paused = true)]
async fn it_starts_a_key_every_four_minutes_also_in_a_group_that_a_rival_keeps_full() {
    for is_grouped in [false, true] {
        let group = move |&job: &Job| (is_grouped && job != ('a', 0)).then_some(());
        let builder = WorkQueue::builder().group_by(group, 1);
        let minutes = minutes_of_light_tenant(builder, || work(secs(1), Action::done())).await;
        assert_eq!(minutes, [4, 8, 12, 16, 20], "grouped: {is_grouped}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_gets_no_third_worker_if_that_run_hangs_too() {
    assert_eq!(minutes_of_light_tenant(builder(), pending).await, [4]);
}

#[tokio::test(start_paused = true)]
async fn its_run_that_has_stood_aside_gets_a_worker_back() {
    let mut queue = light_and_heavy(builder().concurrency(2));
    serve(&queue, |job, _| async move {
        match job {
            ('a', 0) => pending().await,
            ('a', _) => step_aside(work(secs(10), Action::done())).await,
            _ => work(secs(1), Action::requeue()).await,
        }
    });
    queue.extend([('a', 0), ('a', 1)]);
    sleep(secs(1)).await;
    queue.extend([('b', 0), ('b', 1)]);
    sleep(secs(200)).await;
    assert!(queue.status(&('a', 1)).is_some());
    sleep(secs(60)).await;
    assert!(queue.status(&('a', 1)).is_none());
}

/// The blocked run may be waiting for the other, so this does not take minutes.
#[tokio::test(start_paused = true)]
async fn beside_a_blocked_run_its_other_run_wins_every_tenth_contest() {
    let (locks, turns) = (Arc::new(KeyedMutex::new()), Arc::new(Mutex::new(Vec::new())));
    let (own_locks, noted) = (locks.clone(), turns.clone());
    let _held = locks.try_lock(()).unwrap();
    let mut queue = light_and_heavy(builder().concurrency(2));
    serve(&queue, move |job, _| {
        let (locks, turns) = (own_locks.clone(), noted.clone());
        async move {
            match job {
                ('a', 0) => drop(locks.lock(()).await),
                ('a', _) => loop {
                    step_aside(sleep(millis(1))).await;
                    turns.lock().unwrap().push(Instant::now());
                    sleep(secs(1)).await;
                },
                _ => {}
            }
            work(secs(1), Action::requeue()).await
        }
    });
    queue.extend([('a', 0), ('a', 1)]);
    sleep(secs(1)).await;
    queue.extend([('b', 0), ('b', 1)]);
    sleep(secs(100)).await;
    let turns = turns.lock().unwrap();
    let gaps = Vec::from_iter(turns.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()));
    // Its own second, one in which it is not woken yet, and nine that it loses.
    assert!(gaps.ends_with(&[11; 5]), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_gets_its_turns_never_goes_ahead_of_them() {
    for keeps_coming_back in [false, true] {
        let mut queue = builder().fair_by(|job: &Job| job.0).build().unwrap();
        let turns = Arc::new(Mutex::new(Vec::new()));
        let noted = turns.clone();
        serve(&queue, move |(tenant, _), _| {
            let turns = noted.clone();
            async move {
                loop {
                    turns.lock().unwrap().extend((tenant == 'a').then(Instant::now));
                    sleep(secs(if tenant == 'a' { 7 } else { 1 })).await;
                    if !keeps_coming_back {
                        return Action::requeue();
                    }
                    step_aside(sleep(millis(1))).await;
                }
            }
        });
        queue.extend([('a', 0), ('a', 1), ('b', 0), ('b', 1)]);
        sleep(secs(1800)).await;
        let turns = turns.lock().unwrap();
        let gaps = Vec::from_iter(turns.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()));
        assert!(gaps.ends_with(&[7 + 7; 100]), "{gaps:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_overdue_tenant_whose_last_key_is_removed_is_passed_by() {
    let mut queue = light_and_heavy(builder());
    queue.extend([('b', 0), ('b', 1), ('a', 0)]);
    let long_run = take(&queue, ('b', 0));
    for _ in 0..3 {
        sleep(secs(120)).await;
        queue.add(('b', 1));
    }
    queue.remove(&('a', 0));
    long_run.finish(Action::done());
    assert_eq!(finish_all(&queue), [('b', 1)]);
}
