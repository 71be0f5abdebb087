//! A `ProvisioningLimit` beside tokio's semaphore. Prints Markdown tables of permits and of named slots.

mod admissions;
mod peers;
#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;
use std::time::Instant;

use keylane::ProvisioningLimit;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, yield_now};

use crate::admissions::Driver;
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
    print_permits();
    println!();
    print_admissions();
}

fn print_admissions() {
    let columns = ["`ProvisioningLimit`", "tokio `Semaphore`", "over the peer"];
    print_header("Nanoseconds for an admission", columns.map(String::from));
    let parked = |driver| move |count| admissions::parked(driver, count, |work| work());
    let rows: [(_, &Timer<'_>, &Timer<'_>); 3] = [
        ("Parked behind 1000 keys, with `run`", &parked(Driver::Run), &peers::waiting_tasks),
        ("The same with `run_owned`", &parked(Driver::RunOwned), &peers::waiting_tasks),
        (
            "Uncontended, in a zone",
            &|count| admissions::in_a_zone(count, |work| work()),
            &peers::nested_semaphores,
        ),
    ];
    for (work, ours, peer) in rows {
        let nanos = time_in_turns([ours, peer].into_iter());
        let speed = format!("{:.2}×", nanos[1] / nanos[0]);
        print_line(work, nanos.iter().map(|it| format!("{it:.0}")).chain([speed]));
    }
}

fn print_permits() {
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
