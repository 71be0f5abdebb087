//! `Throttle` beside governor's keyed limiter, and permits beside tokio's semaphore.
//!
//! Each figure is the time for one request, or for one acquire and release.

#![allow(missing_docs, reason = "criterion's macros define a public function")]

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, criterion_group, criterion_main};
use foldhash::fast::RandomState as FoldHash;
use governor::clock::{Clock, MonotonicClock, QuantaClock, QuantaUpkeepClock};
use governor::{Quota, RateLimiter};
use keylane::{ProvisioningLimit, Rate, Throttle};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, yield_now};

const KEYS: u64 = 1000;
/// No bucket refills noticeably during a run, so its burst decides whether requests pass.
const PERIOD: Duration = Duration::from_secs(1);

struct Requests<K> {
    /// The keys that each thread asks for, in turn.
    threads: Vec<Vec<K>>,
    burst: NonZeroU32,
}

impl<K: Hash + Eq + Clone + Send + Sync> Requests<K> {
    fn compare(&self, criterion: &mut Criterion, name: &str) {
        let group = &mut criterion.benchmark_group(format!("throttle/{name}"));
        let throttle = Throttle::<K>::new(Rate::bucket(1, PERIOD, self.burst.get())).unwrap();
        self.bench(group, "keylane", |key| throttle.try_acquire_ref(key).is_ok());

        self.governor::<std::hash::RandomState>(group, "governor", QuantaClock::default());
        self.governor::<FoldHash>(group, "governor, foldhash", QuantaClock::default());
        // The clock that tokio reads, and so the one that `Throttle` pays for.
        self.governor::<FoldHash>(group, "governor, foldhash, std clock", MonotonicClock);
        // A thread stores the time once a millisecond, and a request only loads it.
        let coarse = QuantaUpkeepClock::from_interval(Duration::from_millis(1)).unwrap();
        self.governor::<FoldHash>(group, "governor, foldhash, clock thread", coarse);
    }

    fn governor<S: BuildHasher + Default + Clone + Send + Sync>(
        &self,
        group: &mut BenchmarkGroup<'_, WallTime>,
        name: &str,
        clock: impl Clock + Sync,
    ) {
        let quota = Quota::with_period(PERIOD).unwrap().allow_burst(self.burst);
        let limiter = RateLimiter::dashmap_with_clock_and_hasher(quota, clock, S::default());
        self.bench(group, name, |key| limiter.check_key(key).is_ok());
    }

    fn bench(
        &self,
        group: &mut BenchmarkGroup<'_, WallTime>,
        name: &str,
        ask: impl Fn(&K) -> bool + Sync,
    ) {
        let start_together = Barrier::new(self.threads.len());
        let time = |keys: &[K], requests: u64| {
            start_together.wait();
            let start = Instant::now();
            for key in keys.iter().cycle().take(requests as usize) {
                black_box(ask(key));
            }
            start.elapsed()
        };
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|requests| {
                thread::scope(|scope| {
                    let spawn = |keys| scope.spawn(move || time(Vec::as_slice(keys), requests));
                    let threads: Vec<_> = self.threads.iter().map(spawn).collect();
                    threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
                })
            });
        });
    }
}

fn throttle(criterion: &mut Criterion) {
    // The floor under every row of ours: only this clock follows a test that pauses time.
    criterion.bench_function("throttle/tokio's clock alone", |bencher| {
        let start = tokio::time::Instant::now();
        bencher.iter(|| start.elapsed());
    });

    let numbers = |first: u64| (first..first + KEYS).collect::<Vec<_>>();
    let names = (0..KEYS).map(|node| format!("aks-nodepool1-12345678-vmss{node:06x}")).collect();
    let (ample, spent) = (NonZeroU32::MAX, NonZeroU32::MIN);

    Requests { threads: vec![numbers(0)], burst: ample }.compare(criterion, "u64 passes");
    Requests { threads: vec![numbers(0)], burst: spent }.compare(criterion, "u64 refused");
    Requests::<String> { threads: vec![names], burst: ample }.compare(criterion, "String passes");
    Requests { threads: vec![numbers(0), numbers(KEYS)], burst: ample }
        .compare(criterion, "two threads, own keys");
    Requests { threads: vec![vec![0u64]; 2], burst: ample }
        .compare(criterion, "two threads, one key");
}

trait Slots: Clone + Send + Sync + 'static {
    fn take(&self) -> impl Future<Output = impl Send> + Send;
}

impl Slots for ProvisioningLimit<()> {
    fn take(&self) -> impl Future<Output = impl Send> + Send {
        self.acquire()
    }
}

/// Like ours, this permit can move into another task.
#[derive(Clone)]
struct OwnedPermits(Arc<Semaphore>);

impl Slots for OwnedPermits {
    fn take(&self) -> impl Future<Output = impl Send> + Send {
        Arc::clone(&self.0).acquire_owned()
    }
}

#[derive(Clone)]
struct BorrowedPermits(Arc<Semaphore>);

impl Slots for BorrowedPermits {
    fn take(&self) -> impl Future<Output = impl Send> + Send {
        self.0.acquire()
    }
}

fn permits(criterion: &mut Criterion) {
    const SLOTS: usize = 8;
    let semaphore = || Arc::new(Semaphore::new(SLOTS));
    for (name, tasks) in [("uncontended", 1), ("64 tasks on 8 slots", 64)] {
        let group = &mut criterion.benchmark_group(format!("permits/{name}"));
        bench_permits(group, "keylane", tasks, ProvisioningLimit::new(SLOTS));
        bench_permits(group, "tokio, owned", tasks, OwnedPermits(semaphore()));
        bench_permits(group, "tokio, borrowed", tasks, BorrowedPermits(semaphore()));
    }
}

/// Shares the rounds among `tasks` tasks, each of which holds its permit across a yield if there
/// are several.
fn bench_permits(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    tasks: u64,
    slots: impl Slots,
) {
    let runtime = Runtime::new().unwrap();
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|rounds| {
            let start = Instant::now();
            let mut all = JoinSet::new();
            for task in 0..tasks {
                let slots = slots.clone();
                let work = async move {
                    for _ in 0..(rounds + task) / tasks {
                        let _permit = slots.take().await;
                        if tasks > 1 {
                            yield_now().await;
                        }
                    }
                };
                all.spawn_on(work, runtime.handle());
            }
            runtime.block_on(all.join_all());
            start.elapsed()
        });
    });
}

criterion_group!(benches, throttle, permits);
criterion_main!(benches);
