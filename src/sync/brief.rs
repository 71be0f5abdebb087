//! A mutex for critical sections of some nanoseconds, and a way to wait that long.

use std::time::{Duration, Instant};
use std::{hint, thread};

use spin::mutex::SpinMutex;
pub(crate) use spin::mutex::SpinMutexGuard as BriefMutexGuard;

/// From this long on, a waiter is served before those who come later.
const STARVING: Duration = Duration::from_millis(1);
/// A waiter sleeps for this share of what it has waited, and so oversleeps by no more than that.
const NAPS_IN_A_WAIT: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(1);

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
        let (mut patience, mut precedence) = (Patience::default(), None);
        loop {
            if !patience.pause() {
                let waited = patience.waited();
                if waited >= STARVING && precedence.is_none() {
                    precedence = Some(self.precedence.lock());
                } else {
                    thread::sleep(LONGEST_NAP.min(waited / NAPS_IN_A_WAIT));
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

/// The first pauses are spins that double. The rest give the processor away.
const SPINS: u32 = 5;
/// About as long as it takes to put a thread to sleep and wake it.
const PATIENCE: Duration = Duration::from_micros(50);

/// Short pauses, for a wait that will probably be over before a sleeping thread could be woken.
#[derive(Default)]
pub(crate) struct Patience {
    spins: u32,
    /// The end of the spins, so that the shortest waits read no clock.
    since: Option<Instant>,
}

impl Patience {
    /// Pauses, or returns `false` once it is time to sleep.
    pub(crate) fn pause(&mut self) -> bool {
        if self.spins < SPINS {
            (0..2 << self.spins).for_each(|_| hint::spin_loop());
            self.spins += 1;
        } else if self.waited() < PATIENCE {
            thread::yield_now();
        } else {
            return false;
        }
        true
    }

    fn waited(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }
}
