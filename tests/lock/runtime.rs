//! The locks among tokio's tasks, on other executors and on plain threads.

use std::hash::{Hash, Hasher};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use futures::poll;
use keylane::{KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore, SingleFlight};
use tokio::task::coop;
use tokio::time::timeout;

use crate::reference::Hashing;
use crate::support::{millis, secs};
use crate::{at_once, sorted, waiting, woken};

/// Repeats `step`, which never has to wait, until a task spawned beside it has run.
async fn assert_sibling_runs<T>(step: impl AsyncFn() -> T) {
    let sibling = tokio::spawn(async {});
    for _ in 0..1000 {
        step().await;
        if sibling.is_finished() {
            return;
        }
    }
    panic!("the sibling task was starved");
}

async fn spend_budget() {
    while coop::has_budget_remaining() {
        coop::consume_budget().await;
    }
}

#[tokio::test]
async fn a_task_that_locks_in_a_loop_lets_its_sibling_run() {
    let (mutex, rwlock, semaphore) =
        (KeyedMutex::new(), KeyedRwLock::new(), KeyedSemaphore::new(1));
    assert_sibling_runs(async || mutex.lock(0).await).await;
    assert_sibling_runs(async || mutex.lock_all([0, 1]).await).await;
    assert_sibling_runs(async || rwlock.read(0).await).await;
    assert_sibling_runs(async || semaphore.acquire(0).await).await;
    let (map, flights) = (KeyedMap::<_, ()>::new(), SingleFlight::new());
    assert_sibling_runs(async || map.lock(0).await).await;
    assert_sibling_runs(async || flights.run(0, async {}).await).await;
}

#[tokio::test]
async fn a_task_that_is_handed_a_key_in_a_loop_lets_its_sibling_run() {
    let lock = KeyedMutex::new();
    assert_sibling_runs(async || {
        let guard = lock.try_lock(0);
        let mut next = pin!(lock.lock(0));
        assert!(poll!(&mut next).is_pending());
        drop(guard);
        next.await
    })
    .await;
}

#[tokio::test]
async fn a_task_that_is_out_of_budget_yields_without_losing_its_place() {
    let lock = KeyedMutex::new();
    let _held = lock.try_lock("held").unwrap();
    spend_budget().await;

    let (mut free, mut held) = (pin!(lock.lock("free")), pin!(lock.lock("held")));
    assert!(poll!(&mut free).is_pending() && poll!(&mut held).is_pending());
    assert_eq!(sorted(lock.lanes()), [("free", 1, 0), ("held", 1, 1)]);
    drop(free.await);
}

#[tokio::test]
async fn a_future_dropped_while_it_yields_releases_its_key() {
    let lock = KeyedMutex::new();
    spend_budget().await;
    assert!(poll!(pin!(lock.lock("k"))).is_pending());
    assert!(lock.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_kept_but_not_polled_stalls_its_key_visibly_until_it_is_dropped() {
    let lock = KeyedMutex::new();
    let guard = lock.lock("k").await;
    let mut first = Box::pin(lock.lock("k"));
    assert!(poll!(&mut first).is_pending());
    drop(guard);

    let mut second = pin!(lock.lock("k"));
    assert!(timeout(secs(5), &mut second).await.is_err());
    assert_eq!(sorted(lock.lanes()), [("k", 1, 1)]);
    drop(first);
    assert!(timeout(secs(5), second).await.is_ok());
}

#[test]
fn a_thread_waits_in_the_same_line_as_tasks() {
    let lock = KeyedMutex::new();
    let guard = at_once(lock.lock("k"));
    thread::scope(|scope| {
        let thread = scope.spawn(|| lock.blocking_lock("k"));
        while lock.lanes()[0].waiters == 0 {
            thread::yield_now();
        }
        let task = waiting(lock.lock("k"));
        // A stray unpark must not count as its turn.
        thread.thread().unpark();
        drop(guard);

        let guard = thread.join().unwrap();
        assert!(!task.is_woken());
        drop(guard);
        drop(woken(task));
    });
}

#[test]
fn real_threads_on_another_executor_never_overlap() {
    let lock = KeyedMutex::new();
    let in_use = [(); 3].map(|()| AtomicBool::new(false));
    let work = async || {
        for key in (0..3).cycle().take(3000) {
            let _guard = lock.lock(key).await;
            assert!(!in_use[key].swap(true, Ordering::Relaxed));
            in_use[key].store(false, Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| futures::executor::block_on(work()));
        }
    });
    assert!(lock.is_empty());
}

#[tokio::test]
async fn another_executor_inside_a_task_outlasts_the_budget() {
    let lock = KeyedMutex::new();
    for _ in 0..1000 {
        drop(futures::executor::block_on(lock.lock(0)));
        drop(futures::executor::block_on(lock.lock_all([0, 1])));
    }
    assert!(lock.is_empty() && !coop::has_budget_remaining());
}

#[tokio::test]
async fn a_future_dropped_while_it_yields_puts_the_value_back() {
    let map = KeyedMap::new();
    *map.lock("k").await = Some(1);
    spend_budget().await;
    assert!(poll!(pin!(map.lock("k"))).is_pending());
    assert_eq!(*map.try_lock("k").unwrap(), Some(1));
}

#[test]
fn real_threads_that_block_or_await_lose_no_change_of_a_value() {
    let map = KeyedMap::new();
    let keys = || (0..3).cycle().take(3000);
    let add_one = |count: &mut Option<u32>| *count.get_or_insert(0) += 1;
    thread::scope(|scope| {
        scope.spawn(|| keys().for_each(|key| add_one(&mut map.blocking_lock(key))));
        scope.spawn(|| keys().for_each(|key| add_one(&mut map.blocking_lock_ref(&key))));
        keys().for_each(|key| add_one(&mut futures::executor::block_on(map.lock(key))));
    });
    assert_eq!([0, 1, 2].map(|key| *map.blocking_lock(key)), [Some(3000); 3]);
}

#[test]
fn the_blocking_forms_take_a_borrowed_key_or_own_their_lock() {
    let (mutex, rwlock) = (Arc::new(KeyedMutex::<String>::new()), KeyedRwLock::<String>::new());
    let _held = (mutex.blocking_lock_ref("a"), mutex.clone().blocking_lock_owned("b".into()));
    assert!(mutex.is_locked("a") && mutex.is_locked("b"));

    let _held = (rwlock.blocking_read_ref("read"), rwlock.blocking_write_ref("written"));
    assert!(rwlock.try_read_ref("read").is_some() && rwlock.try_write_ref("read").is_none());
    assert!(rwlock.try_read_ref("written").is_none());

    let semaphore = KeyedSemaphore::<String>::new(3);
    let _held = semaphore.blocking_acquire_ref("k");
    assert_eq!(semaphore.available_permits("k"), 2);
    assert!(semaphore.try_acquire_many_ref("k", 4).is_err());

    let map = Arc::new(KeyedMap::new());
    *map.clone().blocking_lock_owned("k") = Some(1);
    assert_eq!(*map.blocking_lock("k"), Some(1));
}

/// Keys are compared under the shard's mutex. Key 0 takes as long as a holder that was preempted.
#[derive(Eq)]
struct SlowIfZero(u8);

impl PartialEq for SlowIfZero {
    fn eq(&self, other: &Self) -> bool {
        if (self.0, other.0) == (0, 0) {
            thread::sleep(millis(2));
        }
        self.0 == other.0
    }
}

impl Hash for SlowIfZero {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

#[test]
fn a_thread_that_keeps_a_shard_busy_starves_nobody() {
    let lock = KeyedMutex::with_hasher(Hashing::Same);
    let (has_begun, is_done) = (Barrier::new(4), AtomicBool::new(false));
    let _held = lock.try_lock(SlowIfZero(0));
    thread::scope(|scope| {
        let hog = scope.spawn(|| {
            has_begun.wait();
            (0..5000).any(|_| !lock.is_locked(&SlowIfZero(0)) || is_done.load(Ordering::Relaxed))
        });
        thread::scope(|scope| {
            for key in 1..=3 {
                let (lock, has_begun) = (&lock, &has_begun);
                scope.spawn(move || {
                    has_begun.wait();
                    for _ in 0..50 {
                        // So that the hog has the shard again.
                        thread::sleep(millis(1));
                        assert!(!lock.is_locked(&SlowIfZero(key)));
                    }
                });
            }
        });
        is_done.store(true, Ordering::Relaxed);
        assert!(hog.join().unwrap(), "the others got the shard only once the hog had ended");
    });
}

#[test]
fn many_more_threads_than_cores_share_one_shard() {
    let map = KeyedMap::with_hasher(Hashing::Same);
    thread::scope(|scope| {
        for key in (0..4_u8).cycle().take(32) {
            let map = &map;
            scope.spawn(move || {
                (0..500).for_each(|_| *map.blocking_lock(key).get_or_insert(0) += 1)
            });
        }
    });
    assert_eq!([0, 1, 2, 3].map(|key| *map.blocking_lock(key)), [Some(4000); 4]);
}
