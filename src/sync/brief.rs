//! A mutex for critical sections of some nanoseconds.

use std::thread;
use std::time::Duration;

use spin::mutex::SpinMutex;
pub(crate) use spin::mutex::SpinMutexGuard as BriefMutexGuard;

use super::spin_wait::SpinWait;

/// From this long on, a waiter is served before those who come later.
const STARVING: Duration = Duration::from_millis(1);
/// A waiter sleeps for this share of what it has waited, and so oversleeps by no more than that.
const SLEEPS_IN_A_WAIT: u32 = 8;
/// A sleep of no time would return without leaving the core.
const SHORTEST_SLEEP: Duration = Duration::from_micros(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Unlocks with a plain store, which saves one of the two atomic operations of an ordinary mutex.
///
/// The price is that an unlock wakes nobody, so waiters have to look again by themselves. They
/// sleep in between, which lets a holder that was preempted run, whatever its priority.
pub(crate) struct BriefMutex<T> {
    value: SpinMutex<T>,
    /// Held by a starving waiter, until it has the value. Everybody else holds back meanwhile, and
    /// other starving ones park here.
    precedence: parking_lot::Mutex<()>,
}

impl<T> BriefMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: SpinMutex::new(value), precedence: parking_lot::Mutex::new(()) }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> BriefMutexGuard<'_, T> {
        let guard = if self.precedence.is_locked() { None } else { self.value.try_lock() };
        guard.unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> BriefMutexGuard<'_, T> {
        let (mut spin, mut precedence) = (SpinWait::default(), None);
        loop {
            if !spin.pause() {
                let waited = spin.waited();
                if waited >= STARVING && precedence.is_none() {
                    precedence = Some(self.precedence.lock());
                } else {
                    thread::sleep((waited / SLEEPS_IN_A_WAIT).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
                }
            }
            // Looking before trying leaves the cache line with the holder.
            if (precedence.is_some() || !self.precedence.is_locked()) && !self.value.is_locked() {
                if let Some(guard) = self.value.try_lock() {
                    return guard;
                }
            }
        }
    }
}
