//! How a run takes a lock or a permit over from the future that its key was parked on.
//!
//! That future, or its output, lives until the run has ended. So a run that waited behind it at a lock would wait
//! for ever. The lock's `LockClaims` finds that case, and the run then drops the future. What the future held goes
//! straight to the run. If it went to the next waiter, parked keys that only try the lock would pass it round
//! for ever, and one in the run's own group could never use it.
//!
//! A limit keeps no such claims, so the parked future's link records whose permits it has taken.

use std::any::Any;

use super::current::{Successor, run_link, with_current};
use super::link::ParkedClaim;
use crate::collections::wait_list::Wakeups;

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

/// For a permit of the limit at this address that has just been taken. Call it under no mutex.
pub(crate) fn note_permit(limit: usize) {
    let parked = with_current(|it| it.queue.is_none().then(|| it.frame().link.clone())).flatten();
    if let Some(run) = parked.and_then(|link| link.note_parked_permit(limit)) {
        run.poll_waits_again(&mut Wakeups::default());
    }
}

/// For a caller that can have no permit of `limit` at once. Drops the future that its run's key was parked on, if that
/// has taken one, and returns what the drop [hands over](hand_over). Call it under no mutex.
pub(crate) fn take_permit_over<P: Any>(limit: usize) -> Option<P> {
    struct Succession;

    impl Succession {
        fn end() -> Option<Box<dyn Any + Send + Sync>> {
            with_current(|current| current.frame().wanted_permit.take())??.1
        }
    }

    // The output's drop may panic after the hand-over.
    impl Drop for Succession {
        fn drop(&mut self) {
            drop(Self::end());
        }
    }

    let cancel = run_link()?.take_future_with_permit(limit)?;
    with_current(|current| current.frame().wanted_permit = Some((limit, None)));
    let _succession = Succession;
    cancel.wake();
    Succession::end()?.downcast().ok().map(|permit| *permit)
}

/// For a permit of `limit` that is being dropped. Says whether a run has taken its slot over, as `new_permit`.
pub(crate) fn hand_over<P: Any + Send + Sync>(
    limit: usize,
    new_permit: impl FnOnce() -> P,
) -> bool {
    let give = with_current(|current| {
        let wanted = current.frame.as_mut()?.wanted_permit.as_mut();
        let (_, permit) = wanted.filter(|(of, permit)| *of == limit && permit.is_none())?;
        *permit = Some(Box::new(new_permit()));
        Some(())
    });
    give.flatten().is_some()
}
