//! Defaults, and settings that cannot work.

use keylane::{Action, Backoff, Jitter, Rate, WorkQueue, WorkQueueBuilder};

use crate::harness::*;

#[test]
fn a_bad_setting_is_an_error_that_names_it_and_its_value() {
    let new: fn() -> WorkQueueBuilder<u32> = WorkQueue::builder;
    for (builder, named) in [
        (new().concurrency(0), "concurrency 0"),
        (new().group_by(|&key| Some(key), 0), "group limit 0"),
        (new().max_keys(0), "max_keys 0"),
        (new().timeout(secs(0)), "timeout 0ns"),
        (new().debounce(secs(0), secs(1)), "debounce quiet 0ns"),
        (new().debounce(secs(2), secs(1)), "debounce max_wait 1s"),
        (new().backoff(Backoff::exponential(secs(0), secs(1))), "backoff base 0ns"),
        (new().backoff(Backoff::exponential(secs(2), secs(1))), "backoff cap 1s"),
        (new().jitter(Jitter::fraction(-0.5)), "jitter fraction -0.5"),
        (new().jitter(Jitter::fraction(f64::NAN)), "jitter fraction NaN"),
        (new().jitter(Jitter::fraction(f64::INFINITY)), "jitter fraction inf"),
        (new().jitter(Jitter::for_load(10, secs(1), 0)), "jitter concurrency 0"),
        (new().rate(Rate::bucket(10, secs(1), 0)), "burst 0"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
        assert!(error.to_string().contains(error.setting()));
    }
}

#[test]
fn equal_bounds_are_allowed() {
    let constant = Backoff::exponential(secs(1), secs(1));
    assert!(builder::<u32>().backoff(constant).debounce(secs(1), secs(1)).build().is_ok());
}

#[test]
fn a_live_concurrency_of_zero_changes_nothing() {
    let queue = queue::<u32>();
    assert_eq!(queue.set_concurrency(0).unwrap_err().setting(), "concurrency");
    assert_eq!(queue.stats().concurrency, 1);
}

#[tokio::test(start_paused = true)]
async fn the_defaults_are_the_documented_ones() {
    let queue = WorkQueue::new();
    assert_eq!(queue.stats().concurrency, 8);
    assert_eq!(Backoff::default(), Backoff::exponential(millis(5), secs(1000)));

    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    (0..33).for_each(|_| take(&queue, "a").finish(Action::advance()));
    take(&queue, "b").finish(Action::retry());
    assert!((millis(5)..millis(11) / 2).contains(&due_in(&queue, "b")));
}

#[test]
fn a_second_cap_that_would_replace_the_first_is_refused() {
    let rate = keylane::Rate::window(1, secs(1));
    let twice = [
        ("group_by", builder().group_by(|vm: &u32| Some(*vm), 1).group_by(|vm| Some(vm / 10), 6)),
        ("fair_by", builder().fair_by(|vm: &u32| *vm).fair_by_weighted(|vm| vm / 10, |_| 2)),
        ("rate", builder().rate(rate).rate(rate)),
    ];
    for (setting, builder) in twice {
        assert_eq!(builder.build().unwrap_err().setting(), setting);
    }
}
