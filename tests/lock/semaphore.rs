use std::sync::Arc;

use keylane::KeyedSemaphore;

use crate::{assert_still_waits, at_once, sorted, waiting, woken};

#[test]
fn each_key_has_its_own_permits() {
    let semaphore = KeyedSemaphore::new(2);
    let [first, _second] = [at_once(semaphore.acquire("a")), at_once(semaphore.acquire("a"))];
    let _other = semaphore.try_acquire("b").unwrap();
    assert_eq!(["a", "b", "c"].map(|key| semaphore.available_permits(&key)), [0, 1, 2]);
    assert_eq!((semaphore.len(), semaphore.is_empty()), (2, false));

    let third = waiting(semaphore.acquire("a"));
    drop(first);
    assert_eq!(woken(third).num_permits(), 1);
}

#[test]
fn a_large_request_is_not_overtaken_by_small_ones_that_would_fit() {
    let semaphore = KeyedSemaphore::new(3);
    let held = at_once(semaphore.acquire("k"));
    let large = waiting(semaphore.acquire_many("k", 3));
    let mut small = waiting(semaphore.acquire("k"));
    assert!(semaphore.try_acquire("k").is_none());
    assert_eq!(semaphore.available_permits(&"k"), 0);

    drop(held);
    let large = woken(large).unwrap();
    assert_eq!(large.num_permits(), 3);
    assert_still_waits(&mut small);
}

#[test]
fn a_large_request_dropped_after_the_hand_off_passes_on_all_its_permits() {
    let semaphore = KeyedSemaphore::new(3);
    let held = at_once(semaphore.acquire("k"));
    let large = waiting(semaphore.acquire_many("k", 3));
    let small = [(); 3].map(|()| waiting(semaphore.acquire("k")));
    drop(held);
    drop(large);
    drop(small.map(woken));
    assert!(semaphore.is_empty());
}

#[test]
fn a_request_that_can_never_be_met_fails_at_once_in_every_form() {
    let semaphore = Arc::new(KeyedSemaphore::new(2));
    let errors = [
        at_once(semaphore.acquire_many(7, 3)).unwrap_err(),
        at_once(semaphore.acquire_many_ref(&7, 3)).unwrap_err(),
        at_once(semaphore.clone().acquire_many_owned(7, 3)).unwrap_err(),
        semaphore.try_acquire_many(7, 3).unwrap_err(),
        semaphore.clone().try_acquire_many_owned(7, 3).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.to_string(), "cannot acquire 3 permits: permits_per_key is 2");
    }
    assert!(semaphore.is_empty());
}

#[test]
#[should_panic(expected = "invalid permits_per_key 0: it must be at least 1")]
fn a_semaphore_without_permits_is_refused() {
    KeyedSemaphore::<u8>::new(0);
}

#[test]
fn a_request_for_no_permits_takes_none_but_waits_for_its_turn() {
    let semaphore = KeyedSemaphore::new(1);
    let _none = at_once(semaphore.acquire_many("k", 0)).unwrap();
    let held = at_once(semaphore.acquire("k"));
    let (_ahead, none) = (waiting(semaphore.acquire("k")), waiting(semaphore.acquire_many("k", 0)));
    drop(held);
    assert_eq!(woken(none).unwrap().num_permits(), 0);
}

#[test]
fn the_largest_number_of_permits_does_not_overflow() {
    let semaphore = KeyedSemaphore::new(usize::MAX);
    let one = at_once(semaphore.acquire("k"));
    let all = waiting(semaphore.acquire_many("k", usize::MAX));
    drop(one);
    assert_eq!(woken(all).unwrap().num_permits(), usize::MAX);
}

#[test]
fn every_form_of_acquiring_meets_in_one_lane() {
    let semaphore = Arc::new(KeyedSemaphore::<String>::new(14));
    let borrowed = [
        at_once(semaphore.acquire_ref("k")),
        semaphore.blocking_acquire("k".into()),
        at_once(semaphore.acquire_many_ref("k", 2)).unwrap(),
        semaphore.try_acquire_many("k".into(), 3).unwrap().unwrap(),
    ];
    let owned = [
        at_once(semaphore.clone().acquire_owned("k".into())),
        semaphore.clone().try_acquire_owned("k".into()).unwrap(),
        at_once(semaphore.clone().acquire_many_owned("k".into(), 2)).unwrap(),
        semaphore.clone().try_acquire_many_owned("k".into(), 3).unwrap().unwrap(),
    ];
    assert_eq!(borrowed.each_ref().map(|permit| permit.num_permits()), [1, 1, 2, 3]);
    assert_eq!(owned.each_ref().map(|permit| permit.num_permits()), [1, 1, 2, 3]);
    assert!(semaphore.try_acquire_many("k".into(), 1).unwrap().is_none());
    assert_eq!(sorted(semaphore.lanes()), [("k".to_owned(), 8, 0)]);
}
