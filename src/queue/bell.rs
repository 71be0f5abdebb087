//! How a run that stands aside claims a worker at the moment at which it is woken.
//!
//! Its task may be polled much later. Meanwhile the run that woke it, by releasing a lock, has ended,
//! and a new key would have taken that worker.

use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Wake, Waker};

use crate::sync::{AtomicUsize, Mutex};

/// Counts a queue's runs that have been woken and not yet polled. It hands out so many keys fewer.
///
/// A waker adds to it, and takes no mutex of the queue's, since it may be called under anybody's. Only
/// a step takes away from it, so that the getters hear of that.
pub(super) type Claims = Arc<AtomicUsize>;

/// A run that is woken during more polls than this in a row is yielding, and has to let others run.
const EARLY_RINGS_THAT_CLAIM: u8 = 8;

/// Rung by the wakers of all that one run waits for.
#[derive(Default)]
pub(super) struct Bell(Mutex<Rings>);

#[derive(Default)]
struct Rings {
    state: State,
    early_in_a_row: u8,
}

#[derive(Default)]
enum State {
    #[default]
    Silent,
    /// Before it was armed, as during the poll that leads to that.
    Rung,
    Armed(Claims, Waker),
    Claimed,
}

impl Bell {
    /// A ring adds a claim, and wakes `task`, which has to take that back. If an earlier ring claims, this
    /// returns `task` for the caller to wake. It must not be armed.
    pub(super) fn arm(&self, claims: Claims, task: Waker) -> Option<Waker> {
        let Rings { state, early_in_a_row } = &mut *self.0.lock();
        let has_rung = matches!(replace(state, State::Armed(claims, task)), State::Rung);
        *early_in_a_row = if has_rung { early_in_a_row.saturating_add(1) } else { 0 };
        if has_rung && *early_in_a_row <= EARLY_RINGS_THAT_CLAIM { state.ring() } else { None }
    }

    /// Says whether it has added a claim.
    pub(super) fn disarm(&self) -> bool {
        let state = take(&mut self.0.lock().state);
        matches!(state, State::Claimed)
    }

    /// A waker that rings this, and then passes the wake-up on. It is the `last` one if that will do.
    pub(super) fn relay(self: &Arc<Self>, waker: &Waker, last: &mut Option<Arc<Relay>>) -> Waker {
        last.take_if(|last| !Arc::ptr_eq(&last.bell, self) || !last.waker.will_wake(waker));
        let new = || Arc::new(Relay { bell: self.clone(), waker: waker.clone() });
        last.get_or_insert_with(new).clone().into()
    }
}

impl State {
    /// Returns the task to wake.
    fn ring(&mut self) -> Option<Waker> {
        match replace(self, Self::Claimed) {
            Self::Silent | Self::Rung => *self = Self::Rung,
            Self::Claimed => {}
            Self::Armed(claims, task) => {
                claims.fetch_add(1, Ordering::Relaxed);
                return Some(task);
            }
        }
        None
    }
}

pub(super) struct Relay {
    bell: Arc<Bell>,
    waker: Waker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let task = self.bell.0.lock().state.ring();
        // A combinator's waker need not lead to the task, as when its future has been dropped.
        if let Some(task) = task.filter(|task| !task.will_wake(&self.waker)) {
            task.wake();
        }
        self.waker.wake_by_ref();
    }
}
