//! The permits of a `ProvisioningLimit` beside tokio's semaphore.
//!
//! Each figure is the time for one acquire and release.

#![allow(missing_docs, reason = "criterion's macros define a public function")]

use std::sync::Arc;
use std::time::Instant;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, criterion_group, criterion_main};
use keylane::ProvisioningLimit;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, yield_now};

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

criterion_group!(benches, permits);
criterion_main!(benches);
