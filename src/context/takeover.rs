//! How a run takes a lock over from the future that its key was parked on.
//!
//! That future, or its output, lives until the run has ended. So a run that waited behind it at a lock would wait
//! for ever. The lock's `LockClaims` finds that case, and the run then drops the future. What the future held goes
//! straight to the run. If it went to the next waiter, parked keys that only try the lock would pass it round
//! for ever, and one in the run's own group could never use it.

use super::current::{Successor, with_current};
use super::link::ParkedClaim;

/// Whether the caller is a run whose key's future or output may still hold a lock.
pub(crate) fn follows_parked_future() -> bool {
    with_current(|current| current.frame().link.follows_parked_future()) == Some(true)
}

/// For a waiter that has just been polled in vain. Drops the future that its run's key was parked on, if that holds
/// the lock, or waits for it and the run `will_wait` too. Says whether it did. Call it under no mutex.
pub(crate) fn take_over(successor: Successor, will_wait: bool) -> bool {
    struct Succession;

    impl Drop for Succession {
        fn drop(&mut self) {
            with_current(|current| current.frame().successor = None);
        }
    }

    let is_in_the_way = |claim| will_wait || claim == ParkedClaim::Holds;
    let cancel = with_current(|current| {
        let frame = current.frame();
        let cancel = frame.link.take_parked_future(is_in_the_way)?;
        frame.successor = Some(successor);
        Some(cancel)
    });
    let Some(cancel) = cancel.flatten() else { return false };
    let _succession = Succession;
    cancel.wake();
    true
}

/// The wait for which this thread is dropping a parked future.
#[inline]
pub(crate) fn successor() -> Option<Successor> {
    with_current(|current| current.frame.as_ref()?.successor)?
}
