//! These fail by not compiling.

use std::error::Error;
use std::fmt::Debug;
use std::rc::Rc;
use std::sync::Arc;

use keylane::*;

fn shareable<T: Send + Sync + Debug>() {}
fn error<T: Error + Send + Sync + 'static>() {}
fn send(_: impl Send) {}

#[test]
fn locks_and_guards_are_send_sync_and_debug() {
    shareable::<KeyedMutex<String>>();
    shareable::<KeyedMutexGuard<'_, String>>();
    shareable::<OwnedKeyedMutexGuard<String>>();
    shareable::<KeyedMutexMultiGuard<'_, String>>();
    shareable::<LockAll<'_, String>>();
    shareable::<KeyedRwLock<String>>();
    shareable::<KeyedRwLockReadGuard<'_, String>>();
    shareable::<KeyedRwLockWriteGuard<'_, String>>();
    shareable::<OwnedKeyedRwLockReadGuard<String>>();
    shareable::<OwnedKeyedRwLockWriteGuard<String>>();
    shareable::<KeyedSemaphore<String>>();
    shareable::<KeyedSemaphorePermit<'_, String>>();
    shareable::<OwnedKeyedSemaphorePermit<String>>();
    shareable::<KeyedSemaphoreMultiPermit<'_, String>>();
    shareable::<AcquireAll<'_, String>>();
    shareable::<OwnedKeyedMutexMultiGuard<String>>();
    shareable::<OwnedLockAll<String>>();
    shareable::<KeyedRwLockMultiGuard<'_, String>>();
    shareable::<OwnedKeyedRwLockMultiGuard<String>>();
    shareable::<ReadWriteAll<'_, String>>();
    shareable::<OwnedReadWriteAll<String>>();
    shareable::<OwnedKeyedSemaphoreMultiPermit<String>>();
    shareable::<OwnedAcquireAll<String>>();
    shareable::<KeyedMap<String, u8>>();
    shareable::<KeyedMapGuard<'_, String, u8>>();
    shareable::<OwnedKeyedMapGuard<String, u8>>();
    shareable::<SingleFlight<String, u8>>();
    shareable::<KeyedNotify<String>>();
    shareable::<LaneInfo<String>>();
    shareable::<HolderLabel>();
    error::<TooManyPermits>();
}

#[test]
fn a_task_that_holds_guards_across_awaits_is_send() {
    let mutex = Arc::new(KeyedMutex::<String>::new());
    let rwlock = Arc::new(KeyedRwLock::<&str>::new());
    let semaphore = Arc::new(KeyedSemaphore::<String>::new(1));
    send(async move {
        let _guards = (
            mutex.lock(String::new()).await,
            mutex.lock_ref("k").await,
            mutex.clone().lock_owned(String::new()).await,
            rwlock.read("k").await,
            rwlock.write_ref(&"k").await,
            rwlock.clone().write_owned("k").await,
            semaphore.acquire_ref("k").await,
            semaphore.acquire_many(String::new(), 1).await,
            semaphore.clone().acquire_many_owned(String::new(), 1).await,
            semaphore.acquire_all([String::new()]).await,
        );
        tokio::task::yield_now().await;
    });
}

#[test]
fn a_map_needs_its_values_to_be_send_only() {
    let map = Arc::new(KeyedMap::<String, std::cell::Cell<u8>>::new());
    send(async move {
        let _guards = (map.lock_ref("k").await, map.clone().lock_owned(String::new()).await);
        map.retain(|_, value| value.get() > 0).await;
        map.for_each(|_, value| value.set(0)).await;
    });
}

#[test]
fn a_task_that_shares_calls_is_send_and_may_lend_them_its_locals() {
    let flights = Arc::new(SingleFlight::<String, Result<usize, Arc<std::io::Error>>>::new());
    send(async move {
        let name = String::new();
        let _ = flights.run(name.clone(), async { Ok(name.len()) }).await;
        let _ = flights.run_ref(name.as_str(), async { Ok(name.len()) }).await;
        let _ = flights.run_fallible(name.clone(), async { Ok(name.len()) }).await;
        let _ = flights.run_owned(name.clone(), async { Ok(0) }).await;
        KeyedNotify::new().wait_until(0, || name.is_empty()).await;
    });
}

#[test]
fn a_guard_is_covariant_in_its_lifetime() {
    fn shorten<'a>(guard: KeyedMutexGuard<'static, u8>) -> KeyedMutexGuard<'a, u8> {
        guard
    }
    send(shorten);
}

#[test]
fn lock_all_is_send_even_if_its_iterator_is_not() {
    let lock = KeyedMutex::new();
    let offset = Rc::new(1);
    send(lock.lock_all((0..3).map(move |key| key + *offset)));
}

#[cfg(feature = "batch")]
#[test]
fn a_batcher_needs_its_items_and_results_to_be_send_only() {
    type NotSync = std::cell::Cell<u8>;
    shareable::<Batcher<String, NotSync, NotSync>>();
    error::<BatchError>();
    let batcher = Batcher::new(1, |_: &str, items: Vec<NotSync>| async { items }).unwrap();
    send(async move { batcher.submit("k", NotSync::new(0)).await });
}
