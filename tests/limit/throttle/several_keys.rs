use std::hash::{Hash, Hasher};

use futures::future::{join, join_all};
use keylane::{Rate, Throttle, ThrottleError};
use tokio::time::{Instant, advance, timeout};
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready_err};

use super::{drain, throttle};
use crate::support::{millis, secs};

#[tokio::test(start_paused = true)]
async fn a_refusal_charges_no_key_and_names_the_longest_wait() {
    let throttle = throttle(Rate::window(3, secs(10)));
    throttle.pause("short", secs(1));
    throttle.pause("long", secs(7));
    let refusal = throttle.try_acquire_all([("free", 1), ("long", 1), ("short", 1)]);
    assert!(matches!(refusal, Err(ThrottleError::Throttled(it)) if it.wait() == secs(7)));
    let refusal = throttle.try_acquire_all([("free", 1), ("long", 1), ("other", 4)]);
    assert!(matches!(refusal, Err(ThrottleError::Overweight(_))));
    assert_eq!(drain(&throttle, "free"), 3);
}

#[tokio::test(start_paused = true)]
async fn the_weights_of_a_repeated_key_add_up() {
    let throttle = throttle(Rate::window(5, secs(10)));
    throttle.try_acquire_all([("a", 1), ("b", 1), ("a", 2)]).unwrap();
    assert_eq!((drain(&throttle, "a"), drain(&throttle, "b")), (2, 4));
    let error = throttle.acquire_all([("c", u32::MAX), ("c", 2)]).await.unwrap_err();
    assert_eq!(error.weight(), u64::from(u32::MAX) + 2);
}

#[tokio::test(start_paused = true)]
async fn no_keys_pass_at_once() {
    let throttle = throttle(Rate::window(1, secs(10)));
    assert_eq!((throttle.try_acquire_all([]), throttle.acquire_all([]).await), (Ok(()), Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_request_has_charged_no_key() {
    let throttle = throttle(Rate::window(3, secs(60)));
    drain(&throttle, "subscription");
    let request = throttle.acquire_all([("vm", 1), ("subscription", 1)]);
    assert!(timeout(secs(1), request).await.is_err());
    assert_eq!(drain(&throttle, "vm"), 3);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_for_one_vm_does_not_hold_up_its_subscription() {
    let throttle = &throttle(Rate::bucket(1, secs(15), 1));
    throttle.set_rate("subscription", Rate::bucket(1, secs(1), 1)).unwrap();
    let start = Instant::now();
    let passed_after = join_all(["a", "a", "a", "b", "c"].map(|vm| async move {
        throttle.acquire_all([(vm, 1), ("subscription", 1)]).await.unwrap();
        start.elapsed().as_secs()
    }));
    assert_eq!(passed_after.await, [0, 15, 30, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_request_steps_out_of_a_later_line_when_an_earlier_key_is_paused() {
    let throttle = throttle(Rate::window(1, secs(1)));
    drain(&throttle, "subscription");
    let mut paused = spawn(throttle.acquire_all([("vm", 1), ("subscription", 1)]));
    assert_pending!(paused.poll());
    throttle.pause("vm", secs(600));
    advance(secs(1)).await;
    assert_pending!(paused.poll());
    assert_eq!(drain(&throttle, "subscription"), 1);
}

#[tokio::test(start_paused = true)]
async fn opposite_orders_do_not_deadlock() {
    let throttle = throttle(Rate::window(1, secs(1)));
    throttle.try_acquire_all([("a", 1), ("b", 1)]).unwrap();
    let start = Instant::now();
    let request = async |first, second| {
        throttle.acquire_all([(first, 1), (second, 1)]).await.unwrap();
        start.elapsed().as_secs()
    };
    assert_eq!(timeout(secs(60), join(request("a", "b"), request("b", "a"))).await, Ok((1, 2)));
}

#[tokio::test(start_paused = true)]
async fn two_busy_keys_that_are_never_free_together_do_not_starve_a_request_for_both() {
    let throttle = throttle(Rate::bucket(1, secs(1), 1));
    for key in ["a", "b"] {
        let throttle = throttle.clone();
        tokio::spawn(async move {
            loop {
                throttle.acquire(key).await;
            }
        });
        tokio::time::sleep(millis(500)).await;
    }
    assert_eq!(timeout(secs(3), throttle.acquire_all([("a", 1), ("b", 1)])).await, Ok(Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_becomes_too_heavy_leaves_every_line() {
    let throttle = throttle(Rate::window(5, secs(60)));
    drain(&throttle, "b");
    let mut request = spawn(throttle.acquire_all([("a", 1), ("b", 5)]));
    assert_pending!(request.poll());
    throttle.set_rate("b", Rate::window(4, secs(60))).unwrap();
    assert_ready_err!(request.poll());
    assert_eq!(drain(&throttle, "a"), 5);
}

#[derive(Clone, PartialEq, Eq)]
struct Colliding(u32);

impl Hash for Colliding {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

#[tokio::test(start_paused = true)]
async fn keys_with_one_hash_keep_their_own_budgets_and_lines() {
    let throttle = Throttle::new(Rate::window(1, secs(60))).unwrap();
    throttle.try_acquire(Colliding(2)).unwrap();
    let mut request = spawn(throttle.acquire_all([0, 1, 2].map(|key| (Colliding(key), 1))));
    assert_pending!(request.poll());
    drop(request);
    let passes = [0, 1, 2].map(|key| throttle.try_acquire(Colliding(key)).is_ok());
    assert_eq!(passes, [true, true, false]);
}
