//! The heap that keyed locks and maps use, as Markdown tables.
//!
//! Counting allocations slows them down, so this is a program apart from the timed benchmarks.

#[allow(dead_code, reason = "only the exact mutexes have memory that follows their keys")]
#[path = "locks/contenders.rs"]
mod contenders;
#[allow(dead_code, reason = "nothing here is async")]
#[path = "values/maps.rs"]
mod maps;
mod support;

use allocation_counter::measure;
use contenders::{ByHand, Lock, Request};
use futures::FutureExt;
use keylane::{KeyedMap, KeyedMutex};
use maps::Map;
use support::{node_name, number, print_header, print_line};

const BURST: usize = 1_000_000;
const SURVIVORS: usize = 100;

fn main() {
    let requests =
        Vec::from_iter((0..BURST).map(|index| Request { key: index as u64, index, writes: true }));

    println!("\nMemory, for a burst of {BURST} `u64` keys of which {SURVIVORS} stay held\n");
    println!(
        "| Lock | Heap when new | Heap for a held key | Guard | Allocations for a key | Heap after the burst |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    print_row::<KeyedMutex<u64>>("keylane", &requests);
    print_row::<lockable::LockPool<u64>>("lockable", &requests);
    print_row::<keyed_lock::r#async::KeyedLock<u64>>("keyed-lock", &requests);
    print_row::<key_mutex::tokio::KeyMutex<u64, ()>>("key-mutex", &requests);
    print_row::<ByHand<u64, tokio::sync::Mutex<()>>>("DashMap", &requests);

    println!("\nHeap for each `u64` value of a map, with its key\n");
    let columns =
        ["u64, 1000", "u64, 1000000", "String, 1000", "String, 1000000", "After the burst"];
    print_header("Map", columns.map(str::to_owned));
    print_map_row("keylane", KeyedMap::new, KeyedMap::new);
    print_map_row("lockable", lockable::LockableHashMap::new, lockable::LockableHashMap::new);
    print_map_row("lockmap", lockmap::LockMap::new, lockmap::LockMap::new);
}

fn print_map_row<N: Map<u64>, S: Map<String>>(name: &str, numbers: fn() -> N, names: fn() -> S) {
    let each = [
        heap_of_map(numbers, number, 1000, 1000) / 1000,
        heap_of_map(numbers, number, BURST, BURST) / BURST,
        heap_of_map(names, node_name, 1000, 1000) / 1000,
        heap_of_map(names, node_name, BURST, BURST) / BURST,
    ];
    let left = format!("{} KB", heap_of_map(numbers, number, BURST, SURVIVORS) / 1000);
    print_line(name, each.map(|bytes| format!("{bytes} B")).into_iter().chain([left]));
}

/// Once it has had `values`, and all but `kept` of them have been removed.
fn heap_of_map<K, M: Map<K>>(
    new: fn() -> M,
    key: fn(usize) -> K,
    values: usize,
    kept: usize,
) -> usize {
    let mut map = None;
    let heap = measure(|| {
        let map = map.insert(new());
        (0..values).for_each(|index| map.blocking_add_one(&key(index)));
        (kept..values).for_each(|index| map.remove(&key(index)));
    });
    heap.bytes_current as usize
}

fn print_row<L: Lock<u64>>(name: &str, requests: &[Request<u64>]) {
    let mut lock = None;
    let new = measure(|| lock = Some(L::for_keys(BURST)));
    let lock = lock.expect("it was just made");

    let mut guards = Vec::with_capacity(BURST);
    let take = |request| lock.lock(request).now_or_never().expect("the key is free");
    let burst = measure(|| guards.extend(requests.iter().map(take)));
    let release = measure(|| guards.truncate(SURVIVORS));

    let left = new.bytes_current + burst.bytes_current + release.bytes_current;
    println!(
        "| {name} | {} B | {} B | {} B | {:.2} | {} KB |",
        new.bytes_current,
        burst.bytes_current / BURST as i64,
        size_of_val(&guards[0]),
        burst.count_total as f64 / BURST as f64,
        left / 1000,
    );
}
