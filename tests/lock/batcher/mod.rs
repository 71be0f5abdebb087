mod deserted;
mod failures;
mod runtimes;
mod timing;

use keylane::Batcher;

#[test]
fn a_batch_of_nothing_is_refused() {
    let error = Batcher::new(0, |(), items: Vec<()>| async { items }).unwrap_err();
    assert_eq!(error.to_string(), "invalid max_batch 0: it must be at least 1");
}

#[test]
fn a_burst_of_keys_gives_its_memory_back() {
    let batcher = Batcher::new(8, |_: u32, items: Vec<()>| async { items }).unwrap();
    let heap = allocation_counter::measure(|| {
        let submissions = (0..10_000).map(|key| batcher.submit(key, ()));
        runtime().block_on(futures::future::try_join_all(submissions)).unwrap();
    });
    assert!(heap.bytes_current < 10_000, "{heap:?}");
}

/// A runtime without a timer.
fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().build().unwrap()
}
