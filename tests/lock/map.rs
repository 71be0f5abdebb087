use std::panic::{AssertUnwindSafe, catch_unwind};

use keylane::KeyedMap;

use crate::reference::Hashing;
use crate::support::trap;
use crate::{assert_still_waits, at_once, sorted, waiting, woken};

/// Each key has itself for a value.
fn filled(keys: u32) -> KeyedMap<u32, u32> {
    let map = KeyedMap::new();
    (0..keys).for_each(|key| *map.blocking_lock(key) = Some(key));
    map
}

fn entries(map: &KeyedMap<u32, u32>) -> Vec<(u32, u32)> {
    let mut entries = Vec::new();
    at_once(map.for_each(|&key, value| entries.push((key, *value))));
    entries.sort();
    entries
}

#[test]
fn a_some_stays_and_a_none_leaves_nothing() {
    let map = filled(2);
    assert_eq!(at_once(map.lock(0)).take(), Some(0));
    assert_eq!(*at_once(map.lock(7)), None);
    assert_eq!((map.len(), entries(&map)), (1, vec![(1, 1)]));
}

#[test]
fn len_and_keys_count_a_key_once_whether_it_has_a_value_or_is_locked_or_both() {
    let map = filled(2);
    let _held = [at_once(map.lock(1)), at_once(map.lock(2))];
    let mut keys = map.keys();
    keys.sort();
    assert_eq!((map.len(), keys), (3, vec![0, 1, 2]));
    assert_eq!(sorted(map.lanes()), [(1, 1, 0), (2, 1, 0)]);
    assert_eq!([0, 1, 2].map(|key| map.is_locked(&key)), [false, true, true]);
}

#[test]
fn each_waiter_gets_what_the_one_before_it_left() {
    let map = filled(1);
    let mut guard = at_once(map.lock(0));
    let (first, mut second) = (waiting(map.lock(0)), waiting(map.lock(0)));
    *guard = Some(5);
    drop(guard);
    assert!(map.try_lock(0).is_none());

    assert_still_waits(&mut second);
    assert_eq!(woken(first).take(), Some(5));
    assert_eq!(*woken(second), None);
    assert!(map.is_empty());
}

#[test]
fn a_cancel_on_either_side_of_the_hand_off_loses_no_value() {
    let map = filled(1);
    let guard = at_once(map.lock(0));
    let [handed, cancelled, handed_next, last] = [(); 4].map(|()| waiting(map.lock(0)));
    drop((guard, cancelled, handed));
    assert!(handed_next.is_woken());
    drop((handed_next, last));
    assert_eq!(entries(&map), [(0, 0)]);
}

#[test]
fn a_holder_that_panics_leaves_the_value_as_it_had_it() {
    let map = filled(1);
    let change_and_panic = || {
        let mut guard = map.blocking_lock(0);
        *guard = Some(9);
        trap::unwind()
    };
    assert!(catch_unwind(AssertUnwindSafe(change_and_panic)).is_err());
    assert_eq!(entries(&map), [(0, 9)]);
}

#[test]
fn keys_with_the_same_hash_keep_their_own_values() {
    let map = KeyedMap::with_hasher(Hashing::Same);
    let guards = [0_u8, 1, 2].map(|key| (key, at_once(map.lock(key))));
    guards.into_iter().rev().for_each(|(key, mut guard)| *guard = Some(key));
    assert_eq!([0, 1, 2].map(|key| *map.blocking_lock(key)), [Some(0), Some(1), Some(2)]);
}

#[test]
fn retain_changes_and_removes_values_and_visits_each_once() {
    let map = filled(1000);
    at_once(map.retain(|key, value| {
        *value += 1;
        key % 400 == 0
    }));
    assert_eq!(entries(&map), [(0, 1), (400, 401), (800, 801)]);
}

#[test]
fn retain_waits_for_a_held_key_holding_no_other_and_sees_what_its_holder_left() {
    let map = filled(100);
    let mut guard = at_once(map.lock(50));
    let retain = waiting(map.retain(|_, value| *value == 777));
    assert_eq!(sorted(map.lanes()), [(50, 1, 1)]);
    *guard = Some(777);
    drop(guard);
    woken(retain);
    assert_eq!(entries(&map), [(50, 777)]);
}

#[test]
fn a_visit_skips_a_value_that_was_removed_meanwhile_and_does_not_bring_it_back() {
    let map = filled(1000);
    let mut visits = 0;
    at_once(map.for_each(|_, _| {
        visits += 1;
        (0..1000).filter_map(|key| map.try_lock(key)).for_each(|mut other| *other = None);
    }));
    assert_eq!((visits, map.len()), (1, 1));
}

#[test]
fn a_retain_that_is_cancelled_or_panics_loses_no_value() {
    let map = filled(100);
    let guard = at_once(map.lock(50));
    drop((waiting(map.retain(|_, _| true)), guard));
    let panics = || at_once(map.retain(|_, _| trap::unwind()));
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!(entries(&map), Vec::from_iter((0..100).map(|key| (key, key))));
}

#[test]
fn a_map_of_large_values_is_made_on_a_small_stack() {
    let use_map = || {
        let map = KeyedMap::<u8, [u8; 8192]>::new();
        *map.blocking_lock(0) = Some([1; 8192]);
        map.len()
    };
    let thread = std::thread::Builder::new().stack_size(500_000).spawn(use_map);
    assert_eq!(thread.unwrap().join().unwrap(), 1);
}

#[test]
fn a_guard_prints_its_value() {
    assert_eq!(format!("{:?}", filled(2).blocking_lock(1)), "Some(1)");
}
