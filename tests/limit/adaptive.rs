//! A limit for each backend that finds itself.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use keylane::{Adaptive, AdaptiveLimit, AdaptivePermit};
use tokio::time::{Instant, advance, sleep, timeout};
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready};

use crate::support::trap::{self, SITES, Site, TrapKey};
use crate::support::{millis, secs};

fn between<K>(min: usize, max: usize) -> AdaptiveLimit<K> {
    AdaptiveLimit::new(Adaptive::between(min, max)).unwrap()
}

#[test]
fn waiters_go_in_order_and_one_that_leaves_passes_its_turn_on() {
    let limit = between(1, 1);
    let permit = limit.try_acquire("west").unwrap();
    let mut waiters = [(); 3].map(|()| spawn(limit.acquire("west")));
    waiters.iter_mut().for_each(|waiter| assert_pending!(waiter.poll()));
    let [first, mut second, mut third] = waiters;
    assert!(limit.try_acquire("east").is_some());

    permit.succeeded();
    assert!(first.is_woken() && !second.is_woken() && limit.try_acquire("west").is_none());
    drop(first);
    assert!(second.is_woken());
    assert_pending!(third.poll());
    let permit = assert_ready!(second.poll());
    assert!(!third.is_woken());
    drop(permit);
    assert!(third.is_woken());
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_away_gets_probes_and_delays_no_other() {
    let (limit, start, mut calls) = (between(1, 512), Instant::now(), 0);
    while start.elapsed() < secs(600) {
        limit.acquire("west").await.overloaded();
        limit.try_acquire("east").unwrap().succeeded();
        calls += 1;
    }
    assert!((130..=150).contains(&calls), "{calls} calls");
    assert_eq!((limit.limit("west"), limit.limit("east")), (1, 8));

    limit.acquire("west").await.succeeded();
    assert!(limit.try_acquire("west").is_some());
}

#[tokio::test(start_paused = true)]
async fn a_backend_leaves_at_once_or_ten_minutes_after_it_has_learnt_something() {
    let limit = between(1, 512);
    (0..100_000).for_each(|key| limit.try_acquire(key).unwrap().succeeded());
    assert!(limit.is_empty());
    (0..1000).for_each(|key| limit.try_acquire(key).unwrap().overloaded());
    advance(secs(599)).await;
    let in_use = limit.try_acquire(0);
    assert_eq!(limit.len(), 1000);
    advance(secs(1)).await;
    assert_eq!(limit.len(), 1);
    drop(in_use);
    advance(secs(600) + millis(1)).await;
    assert!(limit.is_empty());
}

#[test]
fn a_key_may_panic_and_its_drop_may_call_back_without_a_loss_of_room() {
    let use_twice = |limit: &AdaptiveLimit<TrapKey>| {
        let _held = limit.try_acquire(TrapKey(1));
        drop(spawn(limit.acquire(TrapKey(1))).poll());
    };
    for (site, skip) in SITES.into_iter().flat_map(|site| (0..3).map(move |skip| (site, skip))) {
        let limit = between(1, 512);
        trap::with_panic_at(site, skip, || use_twice(&limit));
        assert!(limit.is_empty(), "{site:?} {skip}");
    }
    for skip in 0..2 {
        let limit = between(1, 512);
        let own = limit.clone();
        trap::arm(Site::Drop, skip, move || _ = own.len());
        use_twice(&limit);
        assert!(trap::disarm() && limit.is_empty());
    }
}

#[test]
fn bounds_of_zero_or_in_the_wrong_order_are_refused() {
    for (min, max) in [(0, 0), (0, 5), (5, 4)] {
        assert!(AdaptiveLimit::<u32>::new(Adaptive::between(min, max)).is_err());
    }
}

/// The calls that 64 callers make in ten minutes. `call` gives the time of the nth, and how it ends.
async fn calls_in_ten_minutes(call: impl Fn(u64) -> (Duration, fn(AdaptivePermit<()>))) -> u64 {
    let (limit, calls) = (between(1, 512), Cell::new(0));
    let caller = async || {
        loop {
            let permit = limit.acquire(()).await;
            let (time, end) = call(calls.replace(calls.get() + 1));
            sleep(time).await;
            end(permit);
        }
    };
    _ = timeout(secs(600), join_all((0..64).map(|_| caller()))).await;
    calls.get()
}

#[tokio::test(start_paused = true)]
async fn permits_that_are_just_dropped_do_not_lower_the_limit_however_long_the_calls() {
    for time in [500, 2000, 60_000] {
        let calls = calls_in_ten_minutes(|_| (millis(time), drop)).await;
        assert!(calls >= 8 * 600_000 / time, "{calls} calls of {time} ms");
    }
    let uneven =
        calls_in_ten_minutes(|n| (millis(if n % 10 == 9 { 11_000 } else { 1000 }), drop)).await;
    assert!(uneven >= 2400, "{uneven} calls");
}

#[tokio::test(start_paused = true)]
async fn nor_do_they_where_only_some_calls_say_how_they_went() {
    let others: [fn(AdaptivePermit<()>); 2] = [AdaptivePermit::succeeded, AdaptivePermit::failed];
    for (other, every) in others.into_iter().flat_map(|other| [(other, 2), (other, 5)]) {
        let call = |n| if n % every == 0 { (millis(100), other) } else { (secs(2), drop as _) };
        let calls = calls_in_ten_minutes(call).await;
        assert!(calls >= 2400, "{calls} calls, of which one in {every} says");
    }
    // Only the refusals are reported, and they soon end.
    let call = |n| {
        if n < 20 { (millis(10), AdaptivePermit::overloaded as _) } else { (secs(2), drop as _) }
    };
    let calls = calls_in_ten_minutes(call).await;
    assert!(calls >= 2000, "{calls} calls after an outage");
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_begins_to_hang_is_noticed_by_the_permits_that_time_out() {
    let call = |n| {
        if n < 10 { (millis(100), AdaptivePermit::succeeded as _) } else { (secs(2), drop as _) }
    };
    let calls = calls_in_ten_minutes(call).await;
    assert!(calls <= 600 / 2, "{calls} calls");
}

#[tokio::test(start_paused = true)]
async fn a_backend_says_its_limit_who_waits_and_when_it_is_next_probed() {
    let limit = AdaptiveLimit::named("regions", Adaptive::between(1, 512)).unwrap();
    let _call = limit.try_acquire("east");
    assert_eq!(
        limit.explain("east").to_string(),
        r#"1 of 8 in flight under the adaptive limit "regions", 0 waiting"#
    );
    (0..5).for_each(|_| limit.try_acquire("west").unwrap().overloaded());
    assert!(limit.explain("west").to_string().ends_with("0 waiting, lowered by overloads"));

    for _ in 0..20 {
        limit.acquire("west").await.overloaded();
    }
    let mut waiter = spawn(limit.acquire("west"));
    assert_pending!(waiter.poll());
    assert_eq!(
        limit.explain("west").to_string(),
        r#"0 of 1 in flight under the adaptive limit "regions", 1 waiting, in an outage, the next probe in 4s"#
    );
    #[cfg(feature = "serde")]
    assert_eq!(
        serde_json::to_value(limit.explain("west")).unwrap(),
        serde_json::json!({
            "limit_name": "regions", "limit": 1, "in_flight": 0, "waiting": 1,
            "is_overloaded": true, "is_in_outage": true, "paused_for": 4.5,
        })
    );
    assert_eq!((limit.explain("north").limit, limit.len()), (8, 2));
}

/// A queue would take the short calls for no-ops, and the overloads for the long calls of an outage.
#[tokio::test(start_paused = true)]
async fn long_calls_that_stop_beside_broken_objects_are_no_outage() {
    let call = |n| match n % 10 {
        0 if n < 1000 => (secs(5), AdaptivePermit::succeeded as _),
        5 => (millis(10), AdaptivePermit::overloaded as _),
        _ => (millis(500), AdaptivePermit::succeeded as _),
    };
    let calls = calls_in_ten_minutes(call).await;
    assert!(calls >= 8 * 1200, "{calls} calls");
}

#[tokio::test(start_paused = true)]
async fn the_calls_to_one_backend_free_all_others_that_have_expired() {
    let (limit, keys) = (between(1, 512), Vec::from_iter((0..1000).map(Arc::new)));
    keys.iter().for_each(|key| limit.try_acquire(key.clone()).unwrap().overloaded());
    advance(secs(300)).await;
    limit.try_acquire(keys[0].clone()).unwrap().succeeded();
    let kept = || {
        limit.try_acquire(Arc::new(-1)).unwrap().succeeded();
        keys.iter().filter(|key| Arc::strong_count(key) > 1).count()
    };
    for expected in [1000, 1, 0] {
        assert_eq!(kept(), expected);
        advance(secs(300)).await;
    }
}
