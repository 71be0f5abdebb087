//! The work of `admissions` on tokio's semaphore, which has no names, listings or priorities.

use std::hint::black_box;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};
use tokio::runtime::Builder;
use tokio::sync::Semaphore;
use tokio::task::yield_now;

use crate::admissions::{Progress, SLOTS, WAITING, ZONES};

/// A task for each operation, which waits for a permit and holds it across a yield.
pub fn waiting_tasks(admissions: u64) -> Duration {
    fn start(shared: Arc<(Semaphore, Progress)>) {
        tokio::spawn(async move {
            let permit = shared.0.acquire().await;
            shared.1.count();
            yield_now().await;
            drop(permit);
            start(shared);
        });
    }

    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let _context = runtime.enter();
    let shared = Arc::new((Semaphore::new(SLOTS), Progress::new(admissions)));
    (0..SLOTS + WAITING).for_each(|_| start(shared.clone()));
    shared.1.time(&runtime, |work| work())
}

/// A semaphore for each zone and one for all, with each key's permits in a map until it is released.
pub fn nested_semaphores(admissions: u64) -> Duration {
    let semaphore = |permits| Arc::new(Semaphore::new(permits));
    let (whole, zones) =
        (semaphore(SLOTS), HashMap::from_iter(ZONES.map(|zone| (zone, semaphore(3)))));
    let holders = Mutex::new(HashMap::new());
    let start = Instant::now();
    for (host, &zone) in (0..admissions).zip(ZONES.iter().cycle()) {
        let caps = [&zones[black_box(zone)], &whole];
        let permits = caps.map(|cap| cap.clone().try_acquire_owned().unwrap());
        holders.lock().unwrap().insert(host, permits);
        assert!(holders.lock().unwrap().remove(&host).is_some());
    }
    start.elapsed()
}
