//! `WorkQueue` beside kube-runtime, and how its cost grows. Prints Markdown tables.
//!
//! ```text
//! cargo bench --features kube --bench queue [deployed|peers|growth|timers]
//! ```

mod deployed;
mod events;
mod growth;
mod peers;
mod recorder;

use std::time::Duration;

fn main() {
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let parts: [(&str, fn()); 4] = [
        ("deployed", deployed::report),
        ("peers", peers::report),
        ("growth", growth::report),
        ("timers", growth::report_timers),
    ];
    for (name, report) in parts {
        if only.as_ref().is_none_or(|only| only == name) {
            report();
        }
    }
}

fn median<T: Ord + Copy>(mut samples: Vec<T>) -> T {
    samples.sort();
    samples[samples.len() / 2]
}

/// Of two contenders that take turns.
fn medians(round: impl Fn() -> [Duration; 2]) -> [Duration; 2] {
    let (first, second) = (0..11).map(|_| round().into()).unzip();
    [first, second].map(median)
}

/// Finishes every key that can run, and says how many there were.
fn finish_all<K: Clone + Eq + std::hash::Hash + Send + 'static>(
    queue: &keylane::WorkQueue<K>,
) -> usize {
    std::iter::from_fn(|| queue.try_get()).map(|item| item.finish(keylane::Action::done())).count()
}
