//! Plays trials on all cores, and says how far it has got.

use std::io::{Write, stderr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

const PROGRESS_EVERY: Duration = Duration::from_secs(10);
/// Of real time.
const LONGEST_TRIAL: Duration = Duration::from_secs(300);

/// Calls `play` for each number below `count`, until one gives an error. Returns the error of the
/// lowest number, or else all results in order.
///
/// It uses threads of its own even for one, since the caller's may be in a runtime.
pub fn play_all<T: Send, E: Send>(
    count: usize,
    play: impl Fn(usize, &CancellationToken) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let (next, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let watchdogs = Vec::from_iter((0..cores.min(count)).map(|_| Mutex::new(None)));
    let (sender, finished) = channel();
    let mut results = thread::scope(|scope| {
        for watchdog in &watchdogs {
            let (sender, next, has_failed, play) = (sender.clone(), &next, &has_failed, &play);
            scope.spawn(move || {
                while !has_failed.load(Ordering::Relaxed) {
                    let (number, token) =
                        (next.fetch_add(1, Ordering::Relaxed), CancellationToken::new());
                    if number >= count {
                        return;
                    }
                    *watchdog.lock() = Some((Instant::now(), token.clone()));
                    let result = play(number, &token);
                    has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
                    _ = sender.send((number, result));
                }
            });
        }
        drop(sender);
        let (mut results, mut report_at) = (Vec::new(), Instant::now() + PROGRESS_EVERY);
        loop {
            match finished.recv_timeout(report_at.saturating_duration_since(Instant::now())) {
                Ok(result) => results.push(result),
                Err(RecvTimeoutError::Disconnected) => return results,
                Err(RecvTimeoutError::Timeout) => {
                    report_at = Instant::now() + PROGRESS_EVERY;
                    let test = thread::current().name().unwrap_or("explore").to_owned();
                    // Not `eprintln`, which a test would show only once it has ended.
                    _ = writeln!(stderr(), "{test}: {} of {count} trials", results.len());
                    let running = watchdogs.iter().filter_map(|it| it.lock().clone());
                    running
                        .filter(|it| it.0.elapsed() > LONGEST_TRIAL)
                        .for_each(|it| it.1.cancel());
                }
            }
        }
    });
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}
