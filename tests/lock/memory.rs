use std::cell::Cell;
use std::collections::HashSet;
use std::future::{pending, ready};
use std::hash::{BuildHasher, Hash, Hasher};

use allocation_counter::measure;
use foldhash::fast::FixedState;
use futures::FutureExt;
use keylane::{
    DefaultHashBuilder, KeyedGuard, KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore, SingleFlight,
};

use crate::reference::Hashing;
use crate::{at_once, waiting};

#[test]
fn an_uncontended_u64_key_allocates_nothing() {
    let (mutex, rwlock, semaphore) =
        (KeyedMutex::new(), KeyedRwLock::new(), KeyedSemaphore::new(2));
    let heap = measure(|| {
        for key in 0..1000_u64 {
            drop(at_once(mutex.lock(key)));
            drop(mutex.try_lock(key));
            drop(mutex.blocking_lock(key));
            drop([at_once(rwlock.write(key)).downgrade(), at_once(rwlock.read(key))]);
            drop([at_once(semaphore.acquire(key)), at_once(semaphore.acquire(key))]);
        }
    });
    assert_eq!(heap.count_total, 0);
}

#[test]
fn a_few_keys_held_at_once_spread_over_the_shards_and_allocate_nothing() {
    let lock = KeyedMutex::with_hasher(Hashing::Spread);
    let heap = measure(|| drop([0_u8, 1, 2, 3].map(|key| at_once(lock.lock(key)))));
    assert_eq!(heap.count_total, 0);
}

/// 64 random hashes take 40.6 of 64 shards, with a standard deviation of 2.5. Each builder has a seed
/// of its own. Shards take the middle bits of a hash, and tables both ends.
#[test]
fn regular_keys_spread_like_random_ones_under_every_seed() {
    for hasher in std::iter::repeat_with(DefaultHashBuilder::default).take(600) {
        let strided = [1, 1000, 1 << 32].map(|stride| (0..64_u64).map(move |key| key * stride));
        let numbers = strided.map(|keys| Vec::from_iter(keys.map(|key| hasher.hash_one(key))));
        let names = Vec::from_iter((0..64).map(|key| hasher.hash_one(format!("vm-{key}"))));
        for hashes in numbers.iter().chain([&names]) {
            for shift in [0, 32, 58] {
                let used =
                    HashSet::<u64>::from_iter(hashes.iter().map(|it| it >> shift & 63)).len();
                assert!(used >= 22, "{used} of 64, from bit {shift}");
            }
        }
    }
}

#[test]
fn a_key_among_other_held_keys_allocates_nothing_once_there_is_room() {
    let lock = KeyedMutex::new();
    let _held = Vec::from_iter((0..100_u64).map(|key| lock.try_lock(key)));
    let pass = || (100..2000).for_each(|key| drop(lock.try_lock(key)));
    pass();
    assert_eq!(measure(pass).count_total, 0);
}

#[test]
fn a_borrowed_key_is_copied_only_for_a_new_lane() {
    let lock = KeyedRwLock::<String>::new();
    let mut first = None;
    assert_eq!(measure(|| first = Some(at_once(lock.read_ref("k")))).count_total, 1);
    assert_eq!(measure(|| drop(at_once(lock.read_ref("k")))).count_total, 0);
}

thread_local! {
    static KEY_CALLS: Cell<u64> = const { Cell::new(0) };
}

/// Counts its hashes and comparisons.
#[derive(Eq)]
struct Counted(u64);

impl Hash for Counted {
    fn hash<H: Hasher>(&self, state: &mut H) {
        KEY_CALLS.set(KEY_CALLS.get() + 1);
        self.0.hash(state);
    }
}

impl PartialEq for Counted {
    fn eq(&self, other: &Self) -> bool {
        KEY_CALLS.set(KEY_CALLS.get() + 1);
        self.0 == other.0
    }
}

#[test]
fn many_forgotten_calls_for_one_key_take_linear_work() {
    const CALLS: u64 = 5000;
    let flights = SingleFlight::<_, ()>::new();
    let callers = Vec::from_iter((0..CALLS).map(|_| {
        let caller = waiting(flights.run(Counted(0), pending()));
        flights.forget(&Counted(0));
        caller
    }));
    assert_eq!(flights.len(), CALLS as usize);
    assert_eq!(KEY_CALLS.get(), 3 * CALLS, "each round hashes twice, and compares with one call");
    drop(callers);
    assert!(flights.is_empty());
}

/// This and the map's test fix the seed, since the heap that stays depends on how the survivors spread
/// over the shards.
#[test]
fn a_burst_of_a_million_keys_takes_linear_work_and_gives_its_memory_back() {
    const BURST: u64 = 1_000_000;
    let lock = KeyedMutex::with_hasher(FixedState::default());
    let mut guards = Vec::with_capacity(BURST as usize);

    let burst = measure(|| {
        guards.extend((0..BURST).map(|key| lock.try_lock(Counted(key)).unwrap()));
        guards.truncate(100);
    });
    assert_eq!(lock.len(), 100);
    assert!(burst.bytes_current < 64_000, "{burst:?}");
    // Each table that is allocated is filled once, so the bytes bound the work of resizing.
    assert!(burst.bytes_total < 400 * BURST, "{burst:?}");
    assert_eq!(KEY_CALLS.get(), BURST, "a key is hashed once, and compared only on equal hashes");
    assert!((0..100).all(|key| lock.is_locked(&Counted(key))));
}

#[test]
fn a_line_that_was_long_gives_its_memory_back_while_a_few_still_wait() {
    let lock = KeyedMutex::new();
    let _guard = at_once(lock.lock(0));
    let mut stayers = Vec::new();
    let heap = measure(|| {
        let line = Vec::from_iter((0..20_000).map(|_| waiting(lock.lock(0))));
        stayers.extend(line.into_iter().step_by(5000));
    });
    assert!(heap.bytes_current < 5000, "{heap:?}");
}

#[test]
fn waiters_that_come_and_go_behind_one_that_stays_use_no_more_memory() {
    let lock = KeyedMutex::new();
    let (_guard, _stays) = (at_once(lock.lock(0)), waiting(lock.lock(0)));
    let heap = measure(|| {
        for _ in 0..20_000 {
            assert!(lock.lock(0).now_or_never().is_none());
        }
    });
    assert!(heap.bytes_max < 1000, "{heap:?}");
}

#[test]
fn changing_a_stored_value_allocates_nothing_and_copies_no_key() {
    let map = KeyedMap::<String, u64>::new();
    let keys = Vec::from_iter((0..1000).map(|key| key.to_string()));
    let pass = || keys.iter().for_each(|key| *at_once(map.lock_ref(key)).get_or_insert(0) += 1);
    pass();
    assert_eq!(measure(pass).count_total, 0);
}

#[test]
fn a_map_gives_its_memory_back_after_a_burst_of_values() {
    const BURST: u64 = 200_000;
    let map = KeyedMap::with_hasher(FixedState::default());
    let burst = measure(|| {
        (0..BURST).for_each(|key| *map.blocking_lock(key) = Some(key));
        at_once(map.retain(|&key, _| key < 100));
    });
    assert_eq!(map.len(), 100);
    assert!(burst.bytes_max < 120 * BURST && burst.bytes_current < 64_000, "{burst:?}");
}

#[test]
fn a_value_keeps_no_memory_of_its_waiters_or_its_label() {
    let map = KeyedMap::new();
    *map.blocking_lock(0) = Some(0);
    let heap = measure(|| {
        let guard = at_once(map.lock(0)).labelled("first");
        let line = Vec::from_iter((0..1000).map(|_| waiting(map.lock(0))));
        drop((guard, line));
    });
    assert_eq!((heap.bytes_current, map.len()), (0, 1));
}

#[test]
fn labels_that_come_and_go_beside_a_holder_that_stays_use_no_more_memory() {
    let lock = KeyedRwLock::new();
    let _stays = at_once(lock.read(0)).labelled("stays");
    let heap = measure(|| (0..20_000).for_each(|_| drop(at_once(lock.read(0)).labelled("goes"))));
    assert!(heap.bytes_max < 1000, "{heap:?}");
}

#[test]
fn a_call_that_nobody_shares_allocates_nothing() {
    let flights = SingleFlight::new();
    let heap = measure(|| (0..1000_u64).for_each(|key| _ = at_once(flights.run(key, ready(key)))));
    assert_eq!(heap.count_total, 0);
}

#[test]
fn a_single_flight_gives_its_memory_back_after_a_burst_of_calls_and_of_followers() {
    let flights = SingleFlight::<u32, ()>::new();
    let mut stayers = Vec::new();
    let heap = measure(|| {
        let keys = (0..50_000).chain([0; 20_000]);
        let callers = Vec::from_iter(keys.map(|key| waiting(flights.run(key, pending()))));
        stayers.extend(callers.into_iter().step_by(5000));
    });
    assert_eq!((flights.len(), stayers.len()), (10, 14));
    assert!(heap.bytes_current < 64_000, "{heap:?}");
}

#[test]
fn a_borrowed_string_allocates_nothing_once_its_shard_has_had_one() {
    let lock = KeyedMutex::<String>::new();
    let keys = Vec::from_iter((0..5000).map(|key| format!("{key:040}")));
    let pass = || {
        for (key, other) in keys.iter().zip(&keys[1..]) {
            let guard = at_once(lock.lock_ref(key));
            assert!(lock.is_locked(key) && !lock.is_locked(other));
            drop(guard);
            assert!(!lock.is_locked(key) && lock.try_lock_ref(key.as_str()).is_some());
        }
    };
    pass();
    assert_eq!(measure(pass).count_total, 0);
    assert!(lock.is_empty() && lock.lanes().is_empty());
}

#[test]
fn a_long_string_is_not_kept_and_nor_is_one_that_was_given_by_value() {
    let (lock, long) = (KeyedMutex::<String, _>::with_hasher(Hashing::Same), "x".repeat(1000));
    let uses: [&dyn Fn(); 3] =
        [&|| drop(lock.try_lock_ref(&long)), &|| drop(lock.try_lock_ref(long.as_str())), &|| {
            drop(lock.try_lock(String::with_capacity(1000) + "x"))
        }];
    for use_key in uses {
        let heap = measure(|| {
            drop(lock.try_lock_ref("short"));
            use_key();
        });
        assert_eq!(heap.bytes_current, 0);
    }
}

#[test]
fn a_borrowed_key_that_owns_something_is_dropped_at_its_unlock() {
    let (lock, key) = (KeyedMutex::new(), std::sync::Arc::new(String::from("vm-1")));
    drop(at_once(lock.lock_ref(&key)));
    assert_eq!(std::sync::Arc::strong_count(&key), 1);
}
