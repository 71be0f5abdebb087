use std::sync::Arc;

use keylane::{KeyedMutex, KeyedRwLock, KeyedSemaphore};
use tokio_test::{assert_pending, task};

use crate::{assert_still_waits, at_once, sorted, waiting, woken};

#[test]
fn one_guard_holds_every_key_and_a_repeated_key_once() {
    let lock = KeyedMutex::new();
    let guard = at_once(lock.lock_all([3, 1, 3, 2, 1]));
    assert_eq!(sorted(lock.lanes()), [(1, 1, 0), (2, 1, 0), (3, 1, 0)]);
    drop(guard);
    assert!(lock.is_empty());
}

#[test]
fn no_keys_need_no_wait() {
    let lock = KeyedMutex::<u8>::new();
    let _guard = at_once(lock.lock_all([]));
    assert!(lock.is_empty());
}

#[test]
fn keys_are_collected_at_the_call_and_taken_at_the_first_poll() {
    let lock = KeyedMutex::new();
    let mut keys = vec![1, 2];
    let future = lock.lock_all(keys.iter().copied());
    keys.clear();
    assert!(lock.is_empty());

    let _guard = at_once(future);
    assert_eq!(lock.len(), 2);
}

#[test]
fn earlier_keys_are_held_during_a_wait_and_released_by_a_cancel() {
    let lock = KeyedMutex::new();
    let _middle = at_once(lock.lock(2));
    let all = waiting(lock.lock_all([3, 2, 1]));
    assert_eq!(sorted(lock.lanes()), [(1, 1, 0), (2, 1, 1)]);

    let first = waiting(lock.lock(1));
    drop(all);
    drop(woken(first));
    assert_eq!(sorted(lock.lanes()), [(2, 1, 0)]);
}

#[test]
fn opposite_orders_do_not_deadlock() {
    let lock = KeyedMutex::new();
    let both = at_once(lock.lock_all([1, 2]));
    let (up, mut down) = (waiting(lock.lock_all([1, 2])), waiting(lock.lock_all([2, 1])));
    drop(both);
    let up = woken(up);
    assert_still_waits(&mut down);
    drop(up);
    drop(woken(down));
}

#[test]
fn it_is_woken_for_each_key_that_it_waits_for() {
    let lock = KeyedMutex::new();
    let [first, second] = [1, 2].map(|key| at_once(lock.lock(key)));
    let mut all = task::spawn(lock.lock_all([1, 2]));
    for guard in [first, second] {
        assert_pending!(all.poll());
        drop(guard);
        assert!(all.is_woken());
    }
    drop(woken(all));
}

#[test]
fn acquire_all_takes_one_permit_of_each_key_and_gives_them_back_if_cancelled() {
    let semaphore = KeyedSemaphore::new(2);
    let available = || [1, 2, 3].map(|key| semaphore.available_permits(&key));
    let _held = [at_once(semaphore.acquire_all([3, 2, 2])), at_once(semaphore.acquire_all([3]))];
    assert_eq!(available(), [2, 1, 0]);

    let all = waiting(semaphore.acquire_all([3, 2, 1]));
    assert_eq!(available(), [1, 0, 0]);
    drop(all);
    assert_eq!(available(), [2, 1, 0]);
}

#[test]
fn an_owned_guard_of_several_keys_outlives_its_handle_on_another_thread() {
    let lock = Arc::new(KeyedMutex::new());
    let all = lock.clone().lock_all_owned([2, 1, 2]);
    let guard = std::thread::spawn(|| at_once(all)).join().unwrap();
    assert_eq!(sorted(lock.lanes()), [(1, 1, 0), (2, 1, 0)]);
    drop(guard);
    assert!(lock.is_empty());
}

#[test]
fn a_key_that_is_both_read_and_written_is_written_once() {
    let lock = KeyedRwLock::new();
    let _guard = at_once(lock.read_write_all([1, 2, 1], [3, 2]));
    assert_eq!(sorted(lock.lanes()), [(1, 1, 0), (2, 1, 0), (3, 1, 0)]);
    assert_eq!([1, 2, 3].map(|key| lock.try_read(key).is_some()), [true, false, false]);
}

#[test]
fn copies_in_opposite_directions_do_not_deadlock() {
    let lock = KeyedRwLock::new();
    let both = at_once(lock.write_all([1, 2]));
    let there = waiting(lock.read_write_all([1], [2]));
    let mut back = waiting(lock.read_write_all([2], [1]));
    drop(both);
    let there = woken(there);
    assert_still_waits(&mut back);
    drop(there);
    drop(woken(back));
}

#[test]
fn readers_of_several_keys_share_them_and_keep_a_writer_out() {
    let lock = KeyedRwLock::new();
    let readers = [at_once(lock.read_all([1, 2])), at_once(lock.read_all([2, 1]))];
    let writer = waiting(lock.write_all([2]));
    drop(readers);
    drop(woken(writer));
}
