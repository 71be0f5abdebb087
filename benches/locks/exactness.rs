//! What exactness buys: how long a key waits that nobody else wants.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keylane::KeyedMutex;
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::contenders::{Hashed, Lock, Request};
use crate::support::node_name;
use crate::support::{print_header, print_line};
use crate::work::THREADS;

const BUSY_KEYS: usize = 32;
const HOLD: Duration = Duration::from_millis(20);
const PROBES: usize = 5000;
const PROBES_AT_ONCE: usize = 10;

pub fn print() {
    println!(
        "\nThe wait for an unrelated key, while {BUSY_KEYS} are held for {HOLD:?} at a time\n"
    );
    print_header("Lock", ["Median", "99th percentile", "Worst"].map(String::from));
    print_waits::<KeyedMutex<String>>("keylane");
    print_waits::<Hashed<2>>("hashed 2");
    print_waits::<Hashed<8>>("hashed 8");
    print_waits::<Hashed<32>>("hashed 32");
    print_waits::<Hashed<128>>("hashed 128");
    print_waits::<Hashed<1024>>("hashed 1024");
}

fn print_waits<L: Lock<String>>(name: &str) {
    let runtime = Builder::new_multi_thread().worker_threads(THREADS).enable_time().build();
    let mut waits =
        runtime.expect("a runtime").block_on(waits(Arc::new(L::for_keys(BUSY_KEYS + PROBES))));
    waits.sort();
    let ranks = [PROBES / 2, PROBES * 99 / 100, PROBES - 1];
    print_line(name, ranks.map(|rank| format!("{:.0?}", waits[rank])));
}

async fn waits(lock: Arc<impl Lock<String>>) -> Vec<Duration> {
    let caller =
        |index| (Arc::clone(&lock), Request { key: node_name(index), index, writes: true });

    let _holders =
        JoinSet::from_iter((0..BUSY_KEYS).map(caller).map(|(lock, request)| async move {
            loop {
                let _guard = lock.lock(&request).await;
                sleep(HOLD).await;
            }
        }));

    let mut probes = JoinSet::new();
    for probe in 0..PROBES {
        if probe % PROBES_AT_ONCE == 0 {
            sleep(Duration::from_millis(1)).await;
        }
        let (lock, request) = caller(BUSY_KEYS + probe);
        probes.spawn(async move {
            let start = Instant::now();
            let _guard = lock.lock(&request).await;
            start.elapsed()
        });
    }
    probes.join_all().await
}
