//! Threads that pass one key around with `blocking_lock`, alone and beside threads that never wait.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use keylane::KeyedMutex;

use crate::support::{print_header, print_line};

const RUN_TIME: Duration = Duration::from_secs(1);
/// Long enough that a thread is mostly preempted while it holds the key, so that a line forms.
const HOLD: Duration = Duration::from_micros(1);

pub fn print() {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    println!("\nThousands a second with `blocking_lock`, held for {HOLD:?}, on {cores} core(s)\n");
    let columns = ["keylane: locks", "hand-overs", "tokio `Mutex`: locks", "hand-overs"];
    print_header("Threads", columns.map(String::from));
    for (threads, busy) in [(2, 0), (4, 0), (2, cores), (4, cores)] {
        let (keylane, tokio) = (KeyedMutex::new(), tokio::sync::Mutex::new(()));
        let counts = [
            pass_around(threads, busy, || keylane.blocking_lock(0)),
            pass_around(threads, busy, || tokio.blocking_lock()),
        ];
        let thousands = |count| format!("{:.1}", count as f64 / RUN_TIME.as_secs_f64() / 1000.0);
        print_line(
            &format!("{threads}, beside {busy} busy"),
            counts.into_iter().flatten().map(thousands),
        );
    }
}

/// Counts the locks, and those of them that followed another thread's.
fn pass_around<Guard>(threads: usize, busy: usize, lock: impl Fn() -> Guard + Sync) -> [usize; 2] {
    let is_over = AtomicBool::new(false);
    let [last_holder, locks, hand_overs] = [0; 3].map(AtomicUsize::new);
    let spin_while = |goes_on: &dyn Fn() -> bool| {
        while goes_on() {
            spin_loop();
        }
    };
    let pass = |thread| {
        while !is_over.load(Relaxed) {
            let (_guard, since) = (lock(), Instant::now());
            locks.fetch_add(1, Relaxed);
            hand_overs.fetch_add((last_holder.swap(thread, Relaxed) != thread).into(), Relaxed);
            spin_while(&|| since.elapsed() < HOLD);
        }
    };
    thread::scope(|scope| {
        (0..busy).for_each(|_| _ = scope.spawn(|| spin_while(&|| !is_over.load(Relaxed))));
        (0..threads).for_each(|thread| _ = scope.spawn(move || pass(thread)));
        thread::sleep(RUN_TIME);
        is_over.store(true, Relaxed);
    });
    [locks, hand_overs].map(AtomicUsize::into_inner)
}
