//! `KeyedMap` and `SingleFlight` beside their peers, as the tables of `docs/performance.md`.
//!
//! ```text
//! cargo bench --features flight-peers --bench values [-- KeyedMap | SingleFlight]
//! ```

mod flights;
mod maps;
#[path = "../support/mod.rs"]
mod support;
mod work;

use std::iter::repeat_with;
use std::sync::Arc;

use keylane::{KeyedMap, SingleFlight};
use lockable::LockableHashMap;
use lockmap::LockMap;

use crate::flights::{AsyncSingleflight, RsSingleflight};
use crate::maps::{Key, Map};
use crate::support::{Timer, node_name, number, print_header, print_line, time_in_turns, zipf};
use crate::work::Work;

const THREADS: usize = 2;

/// Nanoseconds for one operation of each contender. Keylane comes first.
struct Row {
    name: String,
    nanos: Vec<f64>,
}

fn main() {
    let text = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let is_wanted = |table: &str| text.as_ref().is_none_or(|text| table.contains(text));
    if is_wanted("KeyedMap") {
        let (mut in_tasks, mut on_threads) = (Vec::new(), Vec::new());
        for values in [1000, 1_000_000] {
            time_maps("u64", number, values, &mut in_tasks, &mut on_threads);
            time_maps("String", node_name, values, &mut in_tasks, &mut on_threads);
        }
        print("`KeyedMap`: nanoseconds to lock, change and unlock", &["lockable"], &in_tasks);
        print("The same, blocking", &["lockmap", "lockmap, 64 shards"], &on_threads);
    }
    if is_wanted("SingleFlight") {
        let mut rows = time_flights("u64", number);
        rows.extend(time_flights("String", node_name));
        let peers = ["singleflight-async", "async_singleflight", "rs-singleflight", "turboflight"];
        print("`SingleFlight`: nanoseconds for each caller", &peers, &rows);
    }
}

fn time_maps<K: Key>(
    kind: &str,
    key: fn(usize) -> K,
    values: usize,
    in_tasks: &mut Vec<Row>,
    on_threads: &mut Vec<Row>,
) {
    let keylane = filled(KeyedMap::new(), key, values);
    let lockable = filled(LockableHashMap::new(), key, values);
    let lockmap = filled(LockMap::new(), key, values);
    let sharded = filled(LockMap::with_capacity_and_shard_amount(0, 64), key, values);

    let mut indexes = Vec::from_iter(0..values);
    fastrand::Rng::with_seed(1).shuffle(&mut indexes);
    let shuffled = Arc::from_iter(indexes.into_iter().map(key));
    let skewed = Arc::from_iter(repeat_with(zipf(values)).take(values.max(64_000)).map(key));

    for (pattern, keys, tasks, threads) in
        [("uncontended", shuffled, 1, 1), ("Zipf", skewed, 1000, THREADS)]
    {
        let name = format!("{kind}, {values} values, {pattern}");
        let work = Work::new(tasks, threads, &keys);
        in_tasks.push(time(&name, &work, &[work.in_tasks(&keylane), work.in_tasks(&lockable)]));
        let work = Work::new(threads, threads, &keys);
        let timers =
            [work.on_threads(&keylane), work.on_threads(&lockmap), work.on_threads(&sharded)];
        on_threads.push(time(&name, &work, &timers));
    }
}

fn filled<K, M: Map<K>>(map: M, key: fn(usize) -> K, values: usize) -> Arc<M> {
    (0..values).for_each(|index| map.blocking_add_one(&key(index)));
    Arc::new(map)
}

fn time_flights<K: Key>(kind: &str, key: fn(usize) -> K) -> Vec<Row> {
    let (one, many) = (Arc::from([key(0)]), (0..1024).map(key).collect());
    let skewed = repeat_with(zipf(10_000)).take(64_000).map(key).collect();
    let patterns = [
        ("alone", Work::new(1, 1, &many)),
        ("64 callers, one thread", Work::new(64, 1, &one)),
        ("64 callers, two threads", Work::new(64, THREADS, &one)),
        ("1000 callers, Zipf", Work::new(1000, THREADS, &skewed)),
    ];
    let rows = patterns.iter().map(|(pattern, work)| {
        let timers = [
            work.sharing(SingleFlight::new()),
            work.sharing(singleflight_async::SingleFlight::new()),
            work.sharing(AsyncSingleflight::new()),
            work.sharing(RsSingleflight::new()),
            work.sharing(turboflight::SingleFlight::new()),
        ];
        time(&format!("{kind}, {pattern}"), work, &timers)
    });
    rows.collect()
}

fn time<K: Key>(name: &str, work: &Work<K>, timers: &[Box<Timer<'_>>]) -> Row {
    let rounds = time_in_turns(timers.iter().map(|timer| &**timer as &Timer<'_>));
    let nanos = rounds.into_iter().map(|round| round / work.callers() as f64).collect();
    Row { name: name.to_owned(), nanos }
}

fn print(title: &str, peers: &[&str], rows: &[Row]) {
    println!("\n{title}\n");
    let columns = [&["keylane"], peers, &["over the best"]].concat();
    print_header("Work", columns.into_iter().map(str::to_owned));
    for Row { name, nanos } in rows {
        let speed = nanos[1..].iter().copied().fold(f64::INFINITY, f64::min) / nanos[0];
        print_line(name, nanos.iter().map(|it| format!("{it:.0}")).chain([format!("{speed:.2}×")]));
    }
}
