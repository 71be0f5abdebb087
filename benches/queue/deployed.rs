//! `run_owned` as a deployed controller drives it, beside a lean loop on kube-runtime's scheduler.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{self, FuturesUnordered, StreamExt};
use keylane::WorkQueueBuilder;
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::events::{Batch, CONCURRENCY, EVENTS, RESYNC, TIMEOUT};
use crate::events::{serve, with_features, with_timeout};
use crate::recorder::{Recording, build};
use crate::{median, medians};

type Settings = fn() -> WorkQueueBuilder<String>;

pub fn report() {
    let one_thread = Builder::new_current_thread().enable_time().build().unwrap();
    let threads = Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    println!("\n| Time for an event | keylane | kube's `scheduler` | Speed |\n|---|--:|--:|--:|");
    let rows: [(&str, Settings, usize, &Runtime); 6] = [
        ("One at a time", with_timeout, 1, &one_thread),
        ("250 at a time", with_timeout, 250, &one_thread),
        ("One at a time, two threads", with_timeout, 1, &threads),
        ("250 at a time, two threads", with_timeout, 250, &threads),
        (
            "250 at a time, with Prometheus metrics",
            || with_timeout().name("hosts"),
            250,
            &one_thread,
        ),
        (
            "250 at a time, with groups, tenants, adaptive and a hook",
            with_features,
            250,
            &one_thread,
        ),
    ];
    for (work, settings, size, runtime) in rows {
        let [ours, theirs] = medians(|| {
            let ours = runtime.spawn(serve(build(settings(), Recording::Prometheus), size));
            let ours = runtime.block_on(ours).unwrap();
            [ours, runtime.block_on(runtime.spawn(serve_on_scheduler(size))).unwrap()]
        })
        .map(|time| time.as_nanos() as f64 / EVENTS as f64);
        println!("| {work} | {ours:.0} ns | {theirs:.0} ns | {:.2}× |", theirs / ours);
    }

    println!("\n| 250 events at a time | Time under the queue's mutex |\n|---|--:|");
    let rows: [(&str, Settings); 2] = [
        ("With a timeout", with_timeout),
        ("With every feature", || with_features().name("hosts")),
    ];
    for (work, settings) in rows {
        let share = median((0..5).map(|_| share_under_mutex(&one_thread, settings)).collect());
        println!("| {work} | {share}% |");
    }
}

/// The least that does the same job: one task polls all handlers. It has no backoff, no metrics and no guard
/// against a panic, and may run a key twice at once.
async fn serve_on_scheduler(size: usize) -> Duration {
    let (batch, (requests, mut received)) = (Arc::new(Batch::default()), mpsc::unbounded_channel());
    let request = move |message: String, run_at| {
        requests.send(ScheduleRequest { message, run_at }).unwrap();
    };
    let runner = tokio::spawn({
        let (batch, request) = (batch.clone(), request.clone());
        async move {
            let mut due = pin!(scheduler(stream::poll_fn(|cx| received.poll_recv(cx))));
            let (batch, mut running) = (&batch, FuturesUnordered::new());
            loop {
                tokio::select! {
                    biased;
                    Some(key) = running.next() => request(key, tokio::time::Instant::now() + RESYNC),
                    Some(key) = due.next(), if running.len() < CONCURRENCY => running.push(async move {
                        timeout(TIMEOUT, batch.handle(&key)).await.unwrap();
                        key
                    }),
                }
            }
        }
    });
    // With a time in the past, no timer has to fire.
    let past = tokio::time::Instant::now() - Duration::from_secs(1);
    let time = batch.time(size, |key| request(key, past)).await;
    runner.abort();
    time
}

/// In percent. A second thread looks at the mutex, seldom enough to leave its cache line alone.
fn share_under_mutex(runtime: &Runtime, settings: Settings) -> u32 {
    let queue = build(settings(), Recording::Prometheus);
    std::thread::scope(|scope| {
        let served = scope.spawn(|| runtime.block_on(serve(queue.clone(), 250)));
        let (mut looks, mut held) = (0, 0);
        while !served.is_finished() {
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(10) {}
            (looks, held) = (looks + 1, held + u32::from(queue.is_locked()));
        }
        100 * held / looks
    })
}
