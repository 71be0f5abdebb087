//! Named slots, as a controller uses them. Each function times so many admissions.

use std::future::ready;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::task::yield_now;

use keylane::{Action, Demand, ProvisioningLimit, WorkQueue};

pub const SLOTS: usize = 20;
pub const WAITING: usize = 1000;
pub const ZONES: [&str; 3] = ["eu-west-1a", "eu-west-1b", "eu-west-1c"];

/// Tells when the first round of all keys is over, and when `admissions` more have been made.
pub struct Progress {
    made: AtomicU64,
    admissions: u64,
    next_milestone: AtomicU64,
    milestone: Notify,
}

impl Progress {
    pub fn new(admissions: u64) -> Self {
        let next_milestone = AtomicU64::new((SLOTS + WAITING) as u64);
        Self { made: AtomicU64::new(0), admissions, next_milestone, milestone: Notify::new() }
    }

    pub fn count(&self) {
        let made = self.made.fetch_add(1, Relaxed) + 1;
        if made == self.next_milestone.load(Relaxed) {
            self.milestone.notify_one();
        }
    }

    /// Runs to the second milestone, and times that from the first. The work may run a little past either.
    pub fn time(&self, runtime: &Runtime, measure: impl Fn(&mut dyn FnMut())) -> Duration {
        let mut run_to_milestone = || runtime.block_on(self.milestone.notified());
        run_to_milestone();
        let (start, before) = (Instant::now(), self.made.load(Relaxed));
        self.next_milestone.store(before + self.admissions, Relaxed);
        measure(&mut run_to_milestone);
        let made = self.made.load(Relaxed) - before;
        start.elapsed().mul_f64(self.admissions as f64 / made as f64)
    }
}

/// The method of the queue that calls the handler.
#[derive(Clone, Copy)]
pub enum Driver {
    Run,
    RunOwned,
}

struct Controller {
    limit: ProvisioningLimit<usize>,
    is_provisioning: Vec<AtomicBool>,
    progress: Progress,
}

impl Controller {
    /// The handler of the guide, for a host that starts its next operation as soon as one is over. An
    /// admission takes two runs: one is refused and parks, and one is admitted.
    fn reconcile(&self, host: usize) -> Action {
        if self.is_provisioning[host].load(Relaxed) {
            self.is_provisioning[host].store(false, Relaxed);
            self.limit.release(&host);
        }
        match self.limit.admit(host) {
            Ok(()) => {
                self.is_provisioning[host].store(true, Relaxed);
                self.progress.count();
                Action::advance()
            }
            Err(ticket) => Action::wait_for(ticket),
        }
    }
}

/// Refuse, park, wake, admit and release, through a queue's handler. `measure` is given the timed part.
pub fn parked(driver: Driver, admissions: u64, measure: impl Fn(&mut dyn FnMut())) -> Duration {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let _context = runtime.enter();
    let controller = Arc::new(Controller {
        limit: ProvisioningLimit::new(0),
        is_provisioning: (0..SLOTS + WAITING).map(|_| AtomicBool::new(false)).collect(),
        progress: Progress::new(admissions),
    });
    let queue = WorkQueue::new();
    (0..SLOTS + WAITING).for_each(|host| queue.add(host));
    let shared = controller.clone();
    let handler = move |host| ready(shared.reconcile(host));
    match driver {
        Driver::Run => runtime.spawn(async move { queue.run(handler).await }),
        Driver::RunOwned => runtime.spawn(queue.run_owned(handler)),
    };

    let Controller { limit, progress, .. } = &*controller;
    while limit.waiting() < SLOTS + WAITING {
        runtime.block_on(yield_now());
    }
    limit.set_limit(SLOTS);
    let time = progress.time(&runtime, measure);
    assert!(limit.waiting() + 2 * SLOTS >= WAITING, "only {} keys wait", limit.waiting());
    time
}

/// Admit and release with nobody waiting, in a zone that has a cap. The demand is built for each call.
pub fn in_a_zone(admissions: u64, measure: impl Fn(&mut dyn FnMut())) -> Duration {
    let limit = ProvisioningLimit::new(SLOTS);
    limit.set_scope_limit("zone", 3);
    let start = Instant::now();
    measure(&mut || {
        for (host, &zone) in (0..admissions).zip(ZONES.iter().cycle()) {
            let demand = Demand::new().scope("zone", black_box(zone), 1);
            assert!(limit.admit_with(host, demand).is_ok());
            assert!(limit.release(&host));
        }
    });
    start.elapsed()
}
