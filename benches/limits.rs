//! The permits of a `ProvisioningLimit` beside tokio's semaphore. Prints a Markdown table.

mod support;

use std::sync::Arc;
use std::time::Instant;

use keylane::ProvisioningLimit;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, yield_now};

use crate::support::{Timer, print_header, print_line, time_in_turns};

const SLOTS: usize = 8;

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

fn main() {
    let runtime = Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let semaphore = || Arc::new(Semaphore::new(SLOTS));
    let columns = ["`ProvisioningLimit`", "tokio `Semaphore`, owned", "borrowed", "over the best"];
    print_header("Nanoseconds for a permit", columns.map(String::from));
    for (work, tasks) in [("Uncontended", 1), ("64 tasks on 8 slots, held across a yield", 64)] {
        let timers = [
            timer(&runtime, tasks, ProvisioningLimit::new(SLOTS)),
            timer(&runtime, tasks, OwnedPermits(semaphore())),
            timer(&runtime, tasks, BorrowedPermits(semaphore())),
        ];
        let nanos = time_in_turns(timers.iter().map(|timer| &**timer as &Timer<'_>));
        let speed = format!("{:.2}×", nanos[1].min(nanos[2]) / nanos[0]);
        print_line(work, nanos.iter().map(|it| format!("{it:.0}")).chain([speed]));
    }
}

/// Shares the rounds among `tasks` tasks, each of which holds its permit across a yield if there
/// are several.
fn timer(runtime: &Runtime, tasks: u64, slots: impl Slots) -> Box<Timer<'_>> {
    Box::new(move |rounds| {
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
    })
}
