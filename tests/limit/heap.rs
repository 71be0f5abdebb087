//! Memory follows the live keys, down as well as up.

use std::time::Duration;

use allocation_counter::measure;
use futures::FutureExt;
use keylane::{Demand, Phase, Pool, ProvisioningLimit, Rate, Throttle};
use tokio_test::assert_pending;
use tokio_test::task::spawn;

use crate::support::{millis, secs};

const BURST: u32 = 50_000;
/// What a few keys may keep of a burst that took megabytes.
const LEFTOVER: i64 = 16 * 1024;

#[track_caller]
fn assert_leaves_little(work: impl FnOnce()) {
    let left = measure(work).bytes_current;
    assert!(left < LEFTOVER, "{left} bytes are left");
}

/// Moves a paused clock from outside an async function.
fn advance(by: Duration) {
    let _ = tokio::time::advance(by).now_or_never();
}

#[test]
fn a_limit_shrinks_around_the_few_keys_that_outlive_a_burst() {
    let limit = ProvisioningLimit::new(0);
    let mut tickets = Vec::new();
    assert_leaves_little(|| {
        (0..BURST).for_each(|key| limit.adopt(key));
        tickets.extend((BURST..2 * BURST).map(|key| limit.admit(key)));
        tickets.truncate(10);
        tickets.shrink_to_fit();
        (10..BURST).for_each(|key| assert!(limit.release(&key)));
    });
    assert_eq!((limit.in_use(), limit.waiting()), (10, 10));
}

#[test]
fn releases_are_remembered_only_while_a_listing_can_finish() {
    let limit = ProvisioningLimit::<u32>::new(1);
    let release_many = || (0..BURST).for_each(|key| assert!(!limit.release(&key)));
    assert_eq!(measure(release_many).count_total, 0);
    assert_leaves_little(|| {
        let _abandoned = limit.begin_sync();
        release_many();
    });
    let _overtaken = limit.begin_sync();
    assert_leaves_little(|| {
        release_many();
        limit.begin_sync().finish([], Duration::ZERO);
        release_many();
    });
}

#[test]
fn tickets_that_come_and_go_leave_nothing_with_their_key() {
    let limit = ProvisioningLimit::new(0);
    let _keeps_the_place = limit.admit(0);
    assert_leaves_little(|| {
        (0..BURST / 10).for_each(|_| assert_pending!(spawn(limit.admit(0).unwrap_err()).poll()));
    });
}

#[test]
fn a_pool_shrinks_when_a_listing_empties_it() {
    let pool = Pool::new(0);
    assert_leaves_little(|| {
        (0..BURST).for_each(|key| pool.adopt(key, 1, Phase::Running));
        pool.begin_sync().finish([(0, 1, Phase::Running)], Duration::ZERO);
    });
}

#[test]
fn a_pool_forgets_releases_when_their_listing_is_abandoned() {
    let pool = Pool::<u32>::new(1);
    assert_leaves_little(|| {
        let _abandoned = pool.begin_sync();
        (0..BURST).for_each(|key| assert!(!pool.release(&key)));
    });
}

#[tokio::test(start_paused = true)]
async fn a_window_keeps_no_record_of_requests_that_weigh_nothing() {
    let throttle = Throttle::new(Rate::window(1, secs(100))).unwrap();
    throttle.try_acquire(0).unwrap();
    assert_leaves_little(|| {
        for _ in 0..BURST / 10 {
            advance(millis(1));
            throttle.try_acquire_many(0, 0).unwrap();
        }
    });
}

#[tokio::test(start_paused = true)]
async fn calls_for_one_key_free_all_the_idle_ones() {
    let calls: [fn(&Throttle<u32>); 2] =
        [|it| _ = it.try_acquire(0), |it| _ = it.try_acquire_all([(0, 1)])];
    let rates = [Rate::bucket(1, secs(10), 1), Rate::window(1, secs(10))];
    for (call, rate) in calls.into_iter().zip(rates) {
        let throttle = Throttle::new(rate).unwrap();
        assert_leaves_little(|| {
            (0..BURST).for_each(|key| throttle.try_acquire(key).unwrap());
            (0..BURST).step_by(10).for_each(|key| throttle.pause(key, secs(10)));
            advance(secs(10));
            (0..32).for_each(|_| call(&throttle));
        });
    }
}

#[tokio::test(start_paused = true)]
async fn one_call_sweeps_all_of_a_small_throttle_and_part_of_a_large_one() {
    let share_left_by_one_call = |keys: u32| {
        let throttle = Throttle::new(Rate::window(1, secs(1))).unwrap();
        let full = measure(|| (0..keys).for_each(|key| throttle.try_acquire(key).unwrap()));
        advance(secs(1));
        let call = measure(|| throttle.try_acquire(0).unwrap());
        1.0 + call.bytes_current as f64 / full.bytes_current as f64
    };
    assert!(share_left_by_one_call(4000) < 0.25);
    assert!((0.75..0.95).contains(&share_left_by_one_call(BURST)));
}

#[tokio::test(start_paused = true)]
async fn a_window_keeps_its_recent_use_and_not_its_n() {
    let throttle = Throttle::new(Rate::window(u32::MAX, secs(100))).unwrap();
    throttle.set_rate(1, Rate::window(u32::MAX, secs(100))).unwrap();
    assert_leaves_little(|| (0..BURST).for_each(|_| throttle.try_acquire(0).unwrap()));
    assert_leaves_little(|| {
        for _ in 0..BURST / 10 {
            advance(millis(1));
            throttle.try_acquire(1).unwrap();
        }
        advance(secs(100));
        throttle.try_acquire(0).unwrap();
    });
}

#[tokio::test(start_paused = true)]
async fn a_request_that_passes_at_once_allocates_nothing() {
    let limit = ProvisioningLimit::<u32>::new(1);
    let throttle = Throttle::<String>::new(Rate::bucket(1, secs(1), 10)).unwrap();
    throttle.try_acquire_ref("known").unwrap();
    let known = "known".to_owned();
    let allocations = measure(|| {
        drop(limit.acquire().now_or_never().unwrap());
        throttle.try_acquire_ref("known").unwrap();
        throttle.acquire(known).now_or_never().unwrap();
    });
    assert_eq!(allocations.count_total, 0);
}

#[test]
fn a_scope_that_is_not_in_use_takes_no_memory() {
    let limit = ProvisioningLimit::new(BURST as usize / 10);
    limit.set_active_scopes("rack", usize::MAX - 1);
    assert_leaves_little(|| {
        let rack = |key: u32| Demand::new().scope("rack", key.to_string(), 1);
        let tickets = Vec::from_iter((0..BURST / 5).map(|key| limit.admit_with(key, rack(key))));
        (0..BURST / 5).for_each(|key| limit.fail(key));
        (0..BURST / 5).for_each(|key| _ = limit.release(&key));
        drop(tickets);
    });
}

#[tokio::test(start_paused = true)]
async fn releases_are_forgotten_after_the_grace_with_no_further_listing() {
    for (grace, forgotten_after) in [(secs(30), secs(30)), (Duration::MAX, secs(3600))] {
        let limit = ProvisioningLimit::<u32>::new(1);
        limit.begin_sync().finish([], grace);
        assert_leaves_little(|| {
            (0..BURST).for_each(|key| _ = limit.release(&key));
            advance(forgotten_after);
            limit.release(&0);
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_stays_in_a_throttle_keeps_nothing_of_its_waiters() {
    let throttle = Throttle::new(Rate::bucket(1, secs(1), 1)).unwrap();
    for key in 0..1000 {
        throttle.pause(key, secs(60));
    }
    assert_leaves_little(|| {
        (0..1000).for_each(|key| assert_pending!(spawn(throttle.acquire(key)).poll()));
        // Counting sweeps.
        assert_eq!(throttle.len(), 1000);
    });
}
