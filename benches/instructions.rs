//! Instructions for each operation on the hot paths, counted by valgrind's callgrind.
//!
//! ```text
//! cargo bench --bench instructions [--features metrics] [-- TEXT]
//! ```
//!
//! `TEXT` picks the rows whose names contain it. Counts do not depend on the machine's load, so
//! they show a change of a few percent. They leave out cache misses and contention.

#[path = "limits/admissions.rs"]
mod admissions;
#[path = "scopes/load.rs"]
mod scopes_load;

use std::future::ready;
use std::hint::black_box;
use std::pin::Pin;
use std::process::Command;
use std::task::{Context, Waker};
use std::time::Duration;

use admissions::Driver;
use keylane::{
    Action, KeyedMap, KeyedMutex, Phase, Pool, ProvisioningLimit, Rate, SingleFlight, Throttle,
    WorkQueue,
};
use scopes_load::{Bottleneck, Crowd};
use tokio::runtime::{Builder, Runtime};

const OPERATIONS: u64 = 20_000;
const HOUR: Duration = Duration::from_secs(3600);
/// Tells this program that it runs under callgrind, and which row to run.
const ROW_VARIABLE: &str = "KEYLANE_COUNTED_ROW";

/// Each row calls [`counted`] once, on `OPERATIONS` operations.
const ROWS: &[(&str, fn())] = &[
    ("lock: lock, unlock", || lock(0)),
    ("lock: the same among 1000 held keys", || lock(1000)),
    ("lock: the same with a `String`, by reference", lock_string),
    ("lock: hand-off between tasks", lock_hand_off),
    ("lock: change one of a map's 1000 values", map_change),
    ("lock: the same, blocking", map_change_blocking),
    ("lock: a single flight, alone", flight_alone),
    ("queue: add, get, finish", || burst(WorkQueue::new())),
    ("queue: the same, one key at a time", queue_one_at_a_time),
    ("queue: add to a waiting key", queue_merge),
    ("queue: timer set, then removed", queue_timer_removed),
    ("queue: timer set, run out, get, finish", queue_timer_runs_out),
    ("queue: add, get, requeue", || queue_again(WorkQueue::add, Action::requeue)),
    // Adds that keep cutting a backoff short are spaced, and the count would have to wait for that.
    ("queue: reschedule, get, retry", || {
        queue_again(|queue, key| queue.reschedule(key, Duration::ZERO), Action::retry)
    }),
    ("queue: in groups of 100", queue_grouped),
    #[cfg(feature = "metrics")]
    ("queue: named, with no recorder", || burst(WorkQueue::builder().name("q").build().unwrap())),
    ("queue: `run` with an empty handler", || queue_run(false)),
    ("queue: `run_owned` with an empty handler", || queue_run(true)),
    ("limit: admit, release", || limit_admit(|_| ())),
    ("limit: the same, with scopes set", || limit_admit(cap_zones)),
    ("limit: refuse, release, admit", || limit_hand_off(|_| ())),
    ("limit: those three, with scopes set", || limit_hand_off(cap_zones)),
    ("limit: permit", limit_permit),
    ("limit: admit, release in a zone", || _ = admissions::in_a_zone(OPERATIONS, counted)),
    ("limit: parked behind 1000 keys, with `run`", || limit_parked(Driver::Run)),
    ("limit: the same with `run_owned`", || limit_parked(Driver::RunOwned)),
    ("scopes: hand-off, 100 wait for the whole", || scoped_hand_off(100, Bottleneck::Whole)),
    ("scopes: the same, 100,000 wait", || scoped_hand_off(100_000, Bottleneck::Whole)),
    ("scopes: hand-off, 100 wait for zones", || scoped_hand_off(100, Bottleneck::Zones)),
    ("scopes: the same, 100,000 wait for zones", || scoped_hand_off(100_000, Bottleneck::Zones)),
    ("pool: `surplus` of 100 members, with none to spare", || pool_surplus(100)),
    ("pool: the same, of 10,000", || pool_surplus(10_000)),
    ("scopes: hand-off, 300 wait for turns", || scoped_hand_off(300, Bottleneck::Turns)),
    ("scopes: the same, 3000 wait for turns", || scoped_hand_off(3000, Bottleneck::Turns)),
    ("throttle: bucket", || throttle(Rate::bucket(1, HOUR, 1000))),
    ("throttle: the same through `acquire`", throttle_acquire),
    ("throttle: window", || throttle(Rate::window(1000, HOUR))),
    ("throttle: `set_rate` behind 100 waiters", || set_rate(100)),
    ("throttle: the same, behind 100,000", || set_rate(100_000)),
];

fn main() {
    if let Ok(wanted) = std::env::var(ROW_VARIABLE) {
        let (_, row) = ROWS.iter().find(|(name, _)| *name == wanted).expect("no such row");
        return row();
    }
    let text = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    println!("| Work | Instructions |\n|---|--:|");
    for (name, _) in ROWS {
        if text.as_ref().is_none_or(|text| name.contains(text)) {
            println!("| {name} | {:.1} |", count(name) as f64 / OPERATIONS as f64);
        }
    }
}

/// Runs one row in a copy of this program, under callgrind.
fn count(row: &str) -> u64 {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg("--toggle-collect=instructions::counted")
        .arg(std::env::current_exe().unwrap())
        .env(ROW_VARIABLE, row)
        .output()
        .expect("valgrind is not installed");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "\"{row}\" failed:\n{log}");
    let total = log.lines().find_map(|line| line.split_once("Collected :")?.1.trim().parse().ok());
    total.filter(|&total| total > 0).unwrap_or_else(|| panic!("nothing was counted:\n{log}"))
}

/// Callgrind counts only inside this function, which it finds by name.
#[inline(never)]
fn counted(work: &mut dyn FnMut()) {
    black_box(&mut *work)();
    // Keeps the call above from becoming a jump.
    black_box(());
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

fn counted_async(mut work: impl AsyncFnMut()) {
    let runtime = runtime();
    counted(&mut || runtime.block_on(work()));
}

fn lock(held: u64) {
    let locks = KeyedMutex::new();
    let _held = Vec::from_iter((0..held).map(|n| locks.try_lock(OPERATIONS + n)));
    counted_async(async || {
        for key in 0..OPERATIONS {
            drop(black_box(locks.lock(key).await));
        }
    });
}

fn lock_string() {
    let locks = KeyedMutex::<String>::new();
    let keys = Vec::from_iter((0..OPERATIONS).map(|n| format!("default/host-{n:06}")));
    counted_async(async || {
        for key in &keys {
            drop(black_box(locks.lock_ref(key.as_str()).await));
        }
    });
}

fn counters() -> KeyedMap<u64, u64> {
    let map = KeyedMap::new();
    (0..1000).for_each(|key| *map.blocking_lock(key) = Some(0));
    map
}

fn map_change() {
    let map = counters();
    counted_async(async || {
        for n in 0..OPERATIONS {
            *map.lock(n % 1000).await.get_or_insert(0) += 1;
        }
    });
}

fn map_change_blocking() {
    let map = counters();
    counted(&mut || {
        (0..OPERATIONS).for_each(|n| *map.blocking_lock(n % 1000).get_or_insert(0) += 1)
    });
}

fn flight_alone() {
    let flights = SingleFlight::new();
    counted_async(async || {
        for key in 0..OPERATIONS {
            black_box(flights.run(key, ready(key)).await);
        }
    });
}

fn lock_hand_off() {
    let locks = KeyedMutex::new();
    let take_turns = async || {
        for _ in 0..OPERATIONS / 2 {
            let _guard = locks.lock(0_u64).await;
            tokio::task::yield_now().await;
        }
    };
    counted_async(async || _ = tokio::join!(take_turns(), take_turns()));
}

async fn finish_next(queue: &WorkQueue<u64>) {
    queue.get().await.unwrap().finish(Action::done());
}

fn burst(queue: WorkQueue<u64>) {
    counted_async(async || {
        (0..OPERATIONS).for_each(|key| queue.add(key));
        for _ in 0..OPERATIONS {
            finish_next(&queue).await;
        }
    });
    assert!(queue.is_empty());
}

fn queue_one_at_a_time() {
    let queue = WorkQueue::new();
    counted_async(async || {
        for key in 0..OPERATIONS {
            queue.add(key);
            finish_next(&queue).await;
        }
    });
}

fn queue_again(ask: impl Fn(&WorkQueue<u64>, u64), action: fn() -> Action) {
    let queue = WorkQueue::new();
    counted_async(async || {
        for _ in 0..OPERATIONS {
            ask(&queue, 0);
            queue.get().await.unwrap().finish(action());
        }
    });
}

fn queue_merge() {
    let queue = WorkQueue::new();
    let mut add_all = || (0..OPERATIONS).for_each(|key| queue.add(key));
    add_all();
    counted(&mut add_all);
}

fn queue_timer_removed() {
    let queue = WorkQueue::builder().seed(1).build().unwrap();
    counted_async(async || {
        (0..OPERATIONS).for_each(|key| queue.add_after(key, scattered_delay(key)));
        (0..OPERATIONS).for_each(|key| assert!(queue.remove(&key)));
    });
}

/// On the paused clock, which takes more instructions to read than the real one.
fn queue_timer_runs_out() {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let _context = runtime.enter();
    let queue = WorkQueue::builder().seed(1).build().unwrap();
    counted(&mut || {
        runtime.block_on(async {
            (0..OPERATIONS).for_each(|key| queue.add_after(key, scattered_delay(key)));
            tokio::time::advance(24 * HOUR).await;
            for _ in 0..OPERATIONS {
                finish_next(&queue).await;
            }
        });
    });
}

/// A different delay for each key, in no order, since the factor shares no divisor with the count.
fn scattered_delay(key: u64) -> Duration {
    HOUR + Duration::from_secs(key * 7919 % OPERATIONS)
}

fn queue_grouped() {
    burst(WorkQueue::builder().group_by(|key: &u64| Some(key / 100), 1).build().unwrap());
}

/// In small rounds: around a large table, the cost of allocating tasks varies with the hash's seed.
fn queue_run(is_owned: bool) {
    const KEYS: u64 = 200;
    counted_async(async || {
        for _ in 0..OPERATIONS / KEYS {
            let queue = WorkQueue::builder().concurrency(8).build().unwrap();
            (0..KEYS).for_each(|key| queue.add(key));
            drop(queue.drain());
            let handler = |_| ready(Action::done());
            if is_owned {
                queue.run_owned(handler).await
            } else {
                queue.run(handler).await
            }
            assert!(queue.is_empty());
        }
    });
}

/// Takes the limit off its plain FIFO, as a ticket that is parked in a queue does too.
fn cap_zones(limit: &ProvisioningLimit<u64>) {
    limit.set_scope_limit("zone", 3);
}

fn limit_admit(set_up: fn(&ProvisioningLimit<u64>)) {
    let limit = ProvisioningLimit::new(20);
    set_up(&limit);
    counted(&mut || {
        for key in 0..OPERATIONS {
            assert!(limit.admit(key).is_ok());
            assert!(limit.release(&key));
        }
    });
}

fn limit_hand_off(set_up: fn(&ProvisioningLimit<u64>)) {
    let limit = ProvisioningLimit::new(1);
    set_up(&limit);
    limit.adopt(0);
    counted_async(async || {
        for key in 1..=OPERATIONS {
            let ticket = limit.admit(key).unwrap_err();
            assert!(limit.release(&(key - 1)));
            let _turn = ticket.await;
            assert!(limit.admit(key).is_ok());
        }
    });
}

fn limit_permit() {
    let limit = ProvisioningLimit::<()>::new(20);
    counted_async(async || {
        for _ in 0..OPERATIONS {
            drop(black_box(limit.acquire().await));
        }
    });
}

fn limit_parked(driver: Driver) {
    admissions::parked(driver, OPERATIONS, counted);
}

fn scoped_hand_off(waiters: usize, bottleneck: Bottleneck) {
    let mut crowd = Crowd::new(waiters, bottleneck);
    counted(&mut || (0..OPERATIONS).for_each(|_| crowd.turn_over()));
}

fn pool_surplus(members: u64) {
    let pool = Pool::new(u64::MAX);
    (0..members).for_each(|key| pool.adopt(key, 4, Phase::Running));
    let demand = 4 * members - 1;
    counted(&mut || (0..OPERATIONS).for_each(|_| assert!(pool.surplus(demand).is_empty())));
}

fn set_rate(waiters: usize) {
    let runtime = runtime();
    let _timer = runtime.enter();
    let rate = Rate::bucket(1, HOUR, 2);
    let throttle = Throttle::new(rate).unwrap();
    throttle.try_acquire(()).unwrap();
    let mut line = Vec::from_iter((0..waiters).map(|_| throttle.acquire_all([((), 2)])));
    for waiter in &mut line {
        assert!(Pin::new(waiter).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }
    counted(&mut || (0..OPERATIONS).for_each(|_| throttle.set_rate((), rate).unwrap()));
}

fn throttle(rate: Rate) {
    let throttle = Throttle::new(rate).unwrap();
    let mut ask = || (0..OPERATIONS).for_each(|n| throttle.try_acquire(n % 1000).unwrap());
    // The first round makes the keys.
    ask();
    counted(&mut ask);
}

fn throttle_acquire() {
    let throttle = Throttle::new(Rate::bucket(1, HOUR, 1000)).unwrap();
    (0..1000).for_each(|key| throttle.try_acquire(key).unwrap());
    counted_async(async || {
        for n in 0..OPERATIONS {
            throttle.acquire(n % 1000).await;
        }
    });
}
