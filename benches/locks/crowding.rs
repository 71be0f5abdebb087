//! How the shards' mutexes behave when their holder does not run.

use std::hash::{Hash, Hasher};
use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use keylane::KeyedMutex;

use crate::contenders::{Hashed, Lock, Request};
use crate::support::{print_header, print_line};
use crate::work::THREADS;

const CROWD: usize = 8 * THREADS;
const RUN_TIME: Duration = Duration::from_secs(1);
const STALLS: usize = 21;

pub fn print() {
    for (keys, shared) in [("keys of their own", false), ("the same 1024 keys", true)] {
        println!("\n{CROWD} threads on {keys}, for {RUN_TIME:?}\n");
        let columns = ["Million locks", "Least share of a thread", "Longest 64 locks"];
        print_header("Lock", columns.map(String::from));
        print_crowd::<KeyedMutex<u64>>("keylane", shared);
        print_crowd::<lockable::LockPool<u64>>("lockable", shared);
        print_crowd::<lockmap::LockMap<u64, ()>>("lockmap", shared);
        print_crowd::<Hashed<1024>>("hashed 1024", shared);
    }

    println!("\nHow late a waiter is, after a shard's holder was stalled\n");
    print_header("Stall", ["Median", "Worst"].map(String::from));
    for stall in [100, 1000, 10_000, 100_000].map(Duration::from_micros) {
        let mut delays = [(); STALLS].map(|()| delay_after(stall));
        delays.sort();
        let ranks = [STALLS / 2, STALLS - 1];
        print_line(&format!("{stall:?}"), ranks.map(|rank| format!("{:.0?}", delays[rank])));
    }
}

fn print_crowd<L: Lock<u64>>(name: &str, shared: bool) {
    let (lock, all_ready) = (L::for_keys(0), Barrier::new(CROWD));
    let run = async |thread: usize| {
        let first = if shared { 0 } else { thread * 1024 };
        let mut random = fastrand::Rng::with_seed(thread as u64);
        all_ready.wait();
        let (start, mut locks, mut longest) = (Instant::now(), 0_u32, Duration::ZERO);
        while start.elapsed() < RUN_TIME {
            let began = Instant::now();
            for _ in 0..64 {
                let index = first + random.usize(..1024);
                black_box(&lock.lock(&Request { key: index as u64, index, writes: true }).await);
            }
            (locks, longest) = (locks + 64, longest.max(began.elapsed()));
        }
        (f64::from(locks), longest)
    };
    let (locks, longest): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let run = &run;
        let threads = Vec::from_iter((0..CROWD).map(|it| scope.spawn(move || block_on(run(it)))));
        threads.into_iter().map(|thread| thread.join().expect("no panic")).unzip()
    });
    let (total, least) =
        (locks.iter().sum::<f64>(), locks.iter().copied().fold(f64::MAX, f64::min));
    let cells = [
        format!("{:.1}", total / 1e6),
        format!("{:.0}%", 100.0 * least * CROWD as f64 / total),
        format!("{:.0?}", longest.iter().max().expect("there is a thread")),
    ];
    print_line(name, cells);
}

/// All of these are one key. Its copy is made under the shard's mutex, and runs this first.
struct Stalling<'a>(&'a (dyn Fn() + Sync));

impl Clone for Stalling<'_> {
    fn clone(&self) -> Self {
        self.0();
        Self(self.0)
    }
}

impl Hash for Stalling<'_> {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl PartialEq for Stalling<'_> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Stalling<'_> {}

/// From the end of the stall until a thread that has waited through it has had the shard.
fn delay_after(stall: Duration) -> Duration {
    let (has_begun, ended) = (Barrier::new(2), std::sync::OnceLock::new());
    let sleep = || {
        has_begun.wait();
        thread::sleep(stall);
        ended.get_or_init(Instant::now);
    };
    let (key, lock) = (Stalling(&sleep), KeyedMutex::new());
    thread::scope(|scope| {
        scope.spawn(|| lock.try_lock_ref(&key));
        has_begun.wait();
        black_box(lock.is_locked(&key));
        ended.get().expect("the shard was held until then").elapsed()
    })
}
