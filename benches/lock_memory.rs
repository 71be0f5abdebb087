//! The heap that keyed locks use, as a Markdown table.
//!
//! Counting allocations slows them down, so this is a program apart from the timed benchmarks.

#[allow(dead_code, reason = "only the exact mutexes have memory that follows their keys")]
#[path = "locks/contenders.rs"]
mod contenders;

use allocation_counter::measure;
use contenders::{ByHand, Lock, Request};
use futures::FutureExt;
use keylane::KeyedMutex;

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
