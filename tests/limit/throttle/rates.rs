use std::time::Duration;

use keylane::{Rate, Throttle, ThrottleError};
use proptest::collection::vec;
use proptest::proptest;
use tokio::time::{Instant, advance};

use super::{drain, throttle, wait};
use crate::support::{millis, secs, seeded};

#[tokio::test(start_paused = true)]
async fn a_bucket_refills_by_the_minute_up_to_its_burst() {
    let throttle = throttle(Rate::bucket(4, secs(60), 12));
    let mut refused = Vec::new();
    for requests in [0, 8, 0, 13, 5, 0] {
        refused.push((0..requests).filter(|_| throttle.try_acquire("vm").is_err()).count());
        advance(secs(60)).await;
    }
    assert_eq!(refused, [0, 0, 0, 1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_refill_that_does_not_divide_its_period_does_not_drift() {
    let throttle = throttle(Rate::bucket(3, Duration::from_nanos(10), 3_000));
    drain(&throttle, "k");
    assert_eq!(wait(&throttle, "k"), Duration::from_nanos(4));
    advance(Duration::from_nanos(9_999)).await;
    assert_eq!(drain(&throttle, "k"), 2_999);
    assert_eq!(wait(&throttle, "k"), Duration::from_nanos(1));
}

#[tokio::test(start_paused = true)]
async fn a_window_gives_each_request_back_one_period_later() {
    let throttle = throttle(Rate::window(5, secs(60)));
    throttle.try_acquire_many("k", 2).unwrap();
    advance(secs(10)).await;
    assert_eq!((drain(&throttle, "k"), wait(&throttle, "k")), (3, secs(50)));
    let Err(ThrottleError::Throttled(heavy)) = throttle.try_acquire_many("k", 3) else { panic!() };
    assert_eq!(heavy.to_string(), "throttled: try again in 60s");
    advance(secs(50)).await;
    assert_eq!((drain(&throttle, "k"), wait(&throttle, "k")), (2, secs(10)));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_goes_at_the_earliest_that_a_window_allows() {
    let throttle = throttle(Rate::window(3014, secs(1800)));
    let start = Instant::now();
    for _ in 0..5446 {
        throttle.acquire("deletes").await;
    }
    assert_eq!(start.elapsed(), secs(1800));
    assert_eq!(drain(&throttle, "polls"), 3014);
}

#[tokio::test(start_paused = true)]
async fn a_weight_that_can_never_pass_fails_at_once_and_charges_nothing() {
    for rate in [Rate::bucket(1, secs(1), 1), Rate::window(1, secs(1))] {
        let throttle = throttle(rate);
        let error = throttle.acquire_many("k", 5).await.unwrap_err();
        assert_eq!((error.weight(), error.burst()), (5, 1));
        let refusal = throttle.try_acquire_many("k", 5).unwrap_err();
        assert_eq!(refusal, ThrottleError::Overweight(error));
        let message = "a weight of 5 can never pass: the rate admits at most 1 at once";
        assert_eq!(refusal.to_string(), message);
        assert_eq!(throttle.try_acquire("k"), Ok(()));
    }
}

#[test]
fn a_zero_in_a_rate_is_refused_at_creation_and_live() {
    let good = Rate::window(1, secs(1));
    for (rate, message) in [
        (Rate::bucket(10, secs(1), 0), "invalid rate burst 0: it must be at least 1"),
        (Rate::bucket(0, secs(1), 10), "invalid rate refill 0: it must be at least 1"),
        (Rate::bucket(1, secs(0), 1), "invalid rate period 0ns: it must be longer than zero"),
        (Rate::window(0, secs(1)), "invalid rate count 0: it must be at least 1"),
        (Rate::window(1, secs(0)), "invalid rate period 0ns: it must be longer than zero"),
    ] {
        let error = Throttle::<u32>::new(rate).unwrap_err();
        assert_eq!(error.to_string(), message);
        let throttle = throttle(good);
        assert_eq!(throttle.set_rate("k", rate), Err(error.clone()));
        assert_eq!(throttle.set_default_rate(rate), Err(error));
        assert_eq!(throttle.rate(&"k"), good);
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_rates_neither_panic_nor_wrap() {
    const MAX: u32 = u32::MAX;
    let slowest = [Rate::bucket(1, Duration::MAX, MAX), Rate::window(MAX, Duration::MAX)];
    for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let throttle = throttle(slowest[from]);
        throttle.try_acquire_many("k", MAX).unwrap();
        advance(secs(1000)).await;
        throttle.set_rate("k", slowest[to]).unwrap();
        assert_eq!(wait(&throttle, "k"), Duration::MAX);
    }
    let fastest = throttle(Rate::bucket(MAX, Duration::from_nanos(1), MAX));
    advance(secs(100 * 365 * 24 * 3600)).await;
    fastest.try_acquire_many("k", MAX).unwrap();
    assert_eq!(wait(&fastest, "k"), Duration::from_nanos(1));
}

#[tokio::test(start_paused = true)]
async fn string_keys_share_a_budget_with_their_str() {
    let throttle = Throttle::<String>::new(Rate::window(2, secs(1))).unwrap();
    throttle.try_acquire_ref("k").unwrap();
    throttle.try_acquire("k".to_owned()).unwrap();
    assert!(throttle.try_acquire_ref("k").is_err());
}

/// Lets each request wait or try, after its gap in milliseconds, and returns what passed and when.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn passes(rate: Rate, requests: Vec<(u64, u32, bool)>) -> Vec<(Instant, u32)> {
    let throttle = throttle(rate);
    let mut calls = tokio::task::JoinSet::new();
    for (gap, weight, waits) in requests {
        advance(millis(gap)).await;
        let throttle = throttle.clone();
        calls.spawn(async move {
            let passed = match waits {
                true => throttle.acquire_many("k", weight).await.is_ok(),
                false => throttle.try_acquire_many("k", weight).is_ok(),
            };
            passed.then(|| (Instant::now(), weight))
        });
    }
    calls.join_all().await.into_iter().flatten().collect()
}

fn weight_within(passes: &[(Instant, u32)], from: Instant, span: Duration) -> u32 {
    passes.iter().filter(|(at, _)| (from..from + span).contains(at)).map(|pass| pass.1).sum()
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn a_window_never_admits_more_than_its_n_in_any_span(
        n in 4..12u32,
        per in 1..3000u64,
        requests in vec((0..400u64, 1..=4u32, proptest::bool::ANY), 1..80),
    ) {
        let waiters = requests.iter().filter(|request| request.2).count();
        let passes = passes(Rate::window(n, millis(per)), requests);
        assert!(passes.len() >= waiters.max(1));
        for &(from, _) in &passes {
            assert!(weight_within(&passes, from, millis(per)) <= n);
        }
    }

    #[test]
    fn a_bucket_never_admits_more_than_its_burst_and_its_refill(
        refill in 1..8u32,
        burst in 4..12u32,
        requests in vec((0..400u64, 1..=4u32, proptest::bool::ANY), 1..80),
    ) {
        let passes = passes(Rate::bucket(refill, secs(1), burst), requests);
        assert!(!passes.is_empty());
        for (&(from, _), seconds) in passes.iter().flat_map(|it| [(it, 1), (it, 2), (it, 5)]) {
            assert!(weight_within(&passes, from, secs(seconds.into())) <= burst + refill * seconds);
        }
    }
}
