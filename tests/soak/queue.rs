//! A controller on the queue and a provisioning limit, and the events that drive it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use keylane::{Action, AddOptions, Backoff, Priority, ProvisioningLimit, WorkQueue, step_aside};

use crate::watch::{Room, ensure, work};

const KEYS: usize = 256;
const GROUPS: usize = 16;
const TENANTS: usize = 5;
const GROUP_LIMIT: usize = 2;
const MOST_WORKERS: usize = 24;
const MOST_SLOTS: usize = 8;
const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Object {
    reconciling: Room,
    /// How many events there have been, and how many had been when the last good run began.
    events: AtomicU64,
    handled: AtomicU64,
    provisioning: AtomicBool,
}

struct Backend {
    objects: Vec<Object>,
    groups: [Room; GROUPS],
    workers: Room,
    slots: Room,
    limit: ProvisioningLimit<usize>,
    runs: AtomicU64,
}

pub struct Queue {
    queue: WorkQueue<usize>,
    backend: Arc<Backend>,
}

impl Default for Queue {
    fn default() -> Self {
        let queue = WorkQueue::builder()
            .name("soak")
            .backoff(Backoff::exponential(MILLISECOND, 4 * MILLISECOND))
            .group_by(|key| Some(key % GROUPS), GROUP_LIMIT)
            .fair_by(|key| key % TENANTS)
            .timeout(5 * MILLISECOND);
        let backend = Backend {
            objects: (0..KEYS).map(|_| Object::default()).collect(),
            groups: Default::default(),
            workers: Room::default(),
            slots: Room::default(),
            limit: ProvisioningLimit::new(MOST_SLOTS),
            runs: AtomicU64::new(0),
        };
        Self { queue: queue.build().unwrap(), backend: Arc::new(backend) }
    }
}

impl Queue {
    /// Both forms take keys from the one queue.
    pub async fn run(&self) {
        let backend = self.backend.clone();
        let handler = move |key| reconcile(backend.clone(), key);
        tokio::join!(self.queue.run(handler.clone()), self.queue.run_owned(handler));
    }

    pub fn runs(&self) -> u64 {
        self.backend.runs.load(SeqCst)
    }

    pub async fn produce(&self) {
        let (queue, key) = (&self.queue, fastrand::usize(..KEYS));
        self.backend.objects[key].events.fetch_add(1, SeqCst);
        match fastrand::u8(..8) {
            0 => queue.add_after(key, MILLISECOND),
            1 => queue.add_with(key, AddOptions::new().priority(Priority::High).respect_backoff()),
            2 => queue.add_spread([key], MILLISECOND),
            3 => queue.reschedule(key, MILLISECOND),
            4 => {
                queue.remove(&key);
                queue.add(key);
            }
            5 => {
                queue.add(key);
                let _permit = self.backend.limit.acquire().await;
                let _inside = self.backend.slots.enter(1, MOST_SLOTS, "the limit is hard");
                return work().await;
            }
            _ => queue.add(key),
        }
        work().await;
    }

    pub fn change_live(&self) {
        let Backend { limit, objects, .. } = &*self.backend;
        self.queue.set_concurrency(fastrand::usize(1..=MOST_WORKERS)).unwrap();
        if fastrand::u8(..8) == 0 {
            self.queue.pause()
        } else {
            self.queue.resume()
        }
        limit.set_limit(fastrand::usize(..=MOST_SLOTS));
        let listing = limit.begin_sync();
        let in_flight = (0..KEYS).filter(|&key| objects[key].provisioning.load(SeqCst));
        listing.finish(in_flight, Duration::MAX);
    }

    pub async fn settle(&self) {
        let Backend { limit, objects, .. } = &*self.backend;
        limit.set_limit(MOST_SLOTS);
        self.queue.resume();
        self.queue.idle().await;
        let is_handled =
            |object: &Object| object.handled.load(SeqCst) == object.events.load(SeqCst);
        ensure(objects.iter().all(is_handled), "no event is lost");
        // A ticket whose task is being polled on another thread goes a moment after its key.
        while limit.in_use() + limit.waiting() > 0 {
            tokio::task::yield_now().await;
        }
        self.queue.check_invariants();
        limit.check_invariants();
    }
}

async fn reconcile(backend: Arc<Backend>, key: usize) -> Result<Action, &'static str> {
    let object = &backend.objects[key];
    let _inside = [
        object.reconciling.enter(1, 1, "a key never runs twice at once"),
        backend.groups[key % GROUPS].enter(1, GROUP_LIMIT, "a group keeps to its limit"),
    ];
    if fastrand::u8(..4) == 0 {
        step_aside(work()).await;
    }
    let _worker = backend.workers.enter(1, MOST_WORKERS, "the concurrency holds");
    backend.runs.fetch_add(1, SeqCst);
    let events = object.events.load(SeqCst);
    work().await;

    if object.provisioning.swap(false, SeqCst) {
        backend.slots.leave();
        ensure(backend.limit.release(&key), "a holder keeps its slot");
    }
    Ok(match fastrand::u16(..1024) {
        0 => std::future::pending().await,
        1..16 => return Err("planned"),
        16..32 => Action::retry_after(MILLISECOND),
        32..96 => Action::requeue(),
        96..160 => Action::advance(),
        160..288 => match backend.limit.admit(key) {
            Ok(()) => {
                std::mem::forget(backend.slots.enter(1, MOST_SLOTS, "the limit is hard"));
                object.provisioning.store(true, SeqCst);
                Action::advance()
            }
            Err(ticket) => Action::wait_for(ticket),
        },
        _ => {
            object.handled.store(events, SeqCst);
            Action::done()
        }
    })
}
