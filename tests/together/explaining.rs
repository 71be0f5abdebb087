//! What a queue says of a key that waits for another primitive, and what a limit says of itself.

use std::sync::Arc;

use keylane::{
    Action, Adaptive, AdaptiveLimit, Batcher, Cause, Demand, KeyedMutex, Priority,
    ProvisioningLimit, Rate, SingleFlight, Throttle, WorkQueue, step_aside,
};
use tokio::time::sleep;

use crate::support::secs;

fn zone(name: &str) -> Demand {
    Demand::new().scope("zone", name, 1)
}

/// Every key asks for its demand, and holds what it gets for ever.
fn provision(queue: &WorkQueue<u32>, limit: &ProvisioningLimit<u32>, demand: fn(u32) -> Demand) {
    let (queue, limit) = (queue.clone(), limit.clone());
    let handler = move |key| {
        let admitted = limit.admit_with(key, demand(key));
        async move { admitted.map_or_else(Action::wait_for, |()| Action::done()) }
    };
    tokio::spawn(async move { queue.run(handler).await });
}

#[tokio::test(start_paused = true)]
async fn a_key_in_line_shows_the_limit_its_place_and_the_cap_that_it_lacks() {
    let (mut queue, limit) = (WorkQueue::new(), ProvisioningLimit::named("ironic", 20));
    limit.set_scope_limit("zone", 3);
    provision(&queue, &limit, |_| zone("eu-1"));
    queue.extend(0..983);
    sleep(secs(3600)).await;
    queue.add_spread(3..983, secs(60));
    sleep(secs(3480)).await;

    let why = queue.explain(&16).unwrap();
    assert_eq!(
        why.to_string(),
        r#"waiting for 1h 58m: number 14 of 980 in line for the limit "ironic", whose zone "eu-1" has 3 of 3 in use"#
    );
    assert_eq!((why.cause, &why.holdup), (Cause::Limit, &limit.explain(&16)));
    assert_eq!(why.holdup.unwrap().scope, limit.scopes().pop());
}

#[tokio::test(start_paused = true)]
async fn the_cause_follows_the_limit_while_the_key_stays_parked() {
    let (mut queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(1));
    limit.set_failure_budget(1);
    provision(&queue, &limit, |key| Demand::new().weight(if key == 2 { 5 } else { 1 }));
    queue.extend(0..3);
    sleep(secs(1)).await;
    let causes = || [1, 2].map(|key| queue.explain(&key).unwrap().cause);
    assert_eq!(causes(), [Cause::Limit, Cause::TooLarge]);

    limit.fail(0);
    assert_eq!(causes(), [Cause::FailureBudget, Cause::TooLarge]);
    let counts = [(Cause::TooLarge, 1), (Cause::FailureBudget, 1)].into();
    assert_eq!((&queue.snapshot().causes, &limit.snapshot().causes), (&counts, &counts));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_a_limit_passes_over_shows_why_it_cannot_run() {
    let (mut queue, limit) = (WorkQueue::new(), ProvisioningLimit::new(1));
    provision(&queue, &limit, |_| Demand::new());
    queue.extend(0..3);
    sleep(secs(1)).await;
    queue.pause();
    limit.release(&0);
    sleep(secs(1)).await;
    assert_eq!(queue.snapshot().causes, [(Cause::Paused, 2)].into());
    assert_eq!(limit.snapshot().causes, [(Cause::CannotRun, 2)].into());
}

#[tokio::test(start_paused = true)]
async fn a_run_aside_names_the_primitive_however_deep_it_lies() {
    let throttle = Arc::new(Throttle::new(Rate::window(1, secs(600))).unwrap());
    let batcher = Batcher::new(1, |_: u8, items: Vec<u8>| async {
        sleep(secs(600)).await;
        items
    });
    let (batcher, limit) = (Arc::new(batcher.unwrap()), ProvisioningLimit::<u8>::named("disks", 0));
    throttle.acquire(0).await;
    let (locks, calls) = (Arc::new(KeyedMutex::new()), Arc::new(SingleFlight::<u8, ()>::new()));
    let backends = Arc::new(AdaptiveLimit::new(Adaptive::between(1, 1)).unwrap());
    let for_holder = backends.clone();
    let _held = (locks.clone().lock_owned(0).await, for_holder.acquire(0).await);
    let leader = calls.clone();
    tokio::spawn(async move { leader.run(0, std::future::pending()).await });

    let mut queue = WorkQueue::new();
    let primitives = ["a throttle", "a batch", "a lock", "a shared call", "an adaptive limit"];
    queue.extend(primitives.into_iter().chain(["permit", "slot"]));
    let handler = move |key| {
        let (throttle, batcher, limit) = (throttle.clone(), batcher.clone(), limit.clone());
        let (locks, calls, backends) = (locks.clone(), calls.clone(), backends.clone());
        let wait = async move {
            match key {
                "a throttle" => throttle.acquire(0).await,
                "a batch" => drop(batcher.submit(0, 0).await),
                "a lock" => drop(locks.lock(0).await),
                "a shared call" => calls.run(0, async {}).await,
                "an adaptive limit" => drop(backends.acquire(0).await),
                "permit" => drop(limit.acquire().await),
                _ => limit.wait_for_slot(0).await,
            }
        };
        async move {
            _ = step_aside(tokio::time::timeout(secs(300), wait)).await;
            Action::done()
        }
    };
    let worker = queue.clone();
    tokio::spawn(async move { worker.run(handler).await });
    sleep(secs(60)).await;

    for key in primitives {
        let why = queue.explain(key).unwrap();
        assert!(why.cause == Cause::Aside && why.detail.ends_with(key), "{why}");
    }
    for (key, number) in [("permit", 1), ("slot", 2)] {
        let why = queue.explain(key).unwrap();
        let text =
            format!("as number {number} of 2 in line for the limit \"disks\", which allows 0");
        assert!(why.cause == Cause::TooLarge && why.detail.contains(&text), "{why}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_of_many_waiters_has_its_own_number_by_priority_and_then_age() {
    for has_priorities in [false, true] {
        let limit = ProvisioningLimit::new(0);
        let is_urgent = |key: &u32| has_priorities && key % 7 == 0;
        let ask = |key| {
            let priority = if is_urgent(&key) { Priority::High } else { Priority::Normal };
            (key, limit.admit_with(key, Demand::new().priority(priority)))
        };
        let mut tickets = Vec::from_iter((0..3000).map(ask));
        tickets.retain(|(key, _)| key % 5 != 1);
        tickets.sort_by_key(|(key, _)| !is_urgent(key));
        let numbers = tickets.iter().map(|(key, _)| limit.explain(key).unwrap().number);
        assert!(numbers.eq(1..=2400));
    }
}

#[tokio::test(start_paused = true)]
async fn a_limits_table_shows_its_scopes_holders_waiters_and_failures() {
    let limit = ProvisioningLimit::named("ironic", 20);
    limit.set_scope_limit("zone", 1);
    limit.fail("host-0");
    assert!(limit.try_admit_with("host-1", zone("a\nb")));
    sleep(secs(60)).await;
    let _first = limit.admit_with("host-2", zone("a\nb"));
    sleep(secs(5)).await;
    let _again = limit.admit_with("host-2", zone("a\nb"));
    assert_eq!(
        limit.snapshot().to_string(),
        r#"limit "ironic": 1 of 20 in use, 1 waiting, 1 failed

by cause
  limit  1

blocking scopes
  zone "a\nb"  1 of 1 in use, 1 waiting

longest holding
  "host-1"  1m 5s

longest waiting
  "host-2"  5s: number 1 of 1 in line for the limit "ironic", whose zone "a\nb" has 1 of 1 in use

failed
  "host-0""#
    );
}

#[tokio::test(start_paused = true)]
async fn a_large_limit_is_counted_whole_and_listed_in_short() {
    let limit = ProvisioningLimit::new(1000);
    limit.set_scope_limit("zone", 1);
    // Zone n has 2n + 1 keys, of which the first is admitted.
    let mut tickets = Vec::new();
    for key in 0..10_000_u32 {
        tickets.extend(limit.admit_with(key, zone(&key.isqrt().to_string())).err());
        tokio::time::advance(secs(1)).await;
    }
    let snapshot = limit.snapshot();
    assert_eq!(snapshot.causes, [(Cause::Limit, 9900)].into());
    assert!(snapshot.longest_holding.iter().map(|it| it.key).eq((0..10).map(|n| n * n)));
    assert!(snapshot.longest_waiting.iter().map(|it| it.holdup.number).eq(1..=10));
    assert!(
        snapshot.blocking_scopes.iter().map(|it| it.waiting).eq((90..100).rev().map(|n| 2 * n))
    );
}
