//! One of a limit's mutexes, with the backends whose keys hash to it.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::backends::{Backends, Leftovers};
use super::common::Common;
use crate::collections::addressed_map::Address;
use crate::pace::adaptive::{Answer, Call};
use crate::sync::{BriefMutex, BriefMutexGuard};
use crate::time::Tick;

/// Each has an `Arc` of its own, which its permits hold. A single one would have all threads count on
/// one cache line.
#[repr(C)]
pub(super) struct Shard<K> {
    backends: BriefMutex<Backends<K>>,
    common: Arc<Common>,
    /// Keeps the next allocation off these cache lines. Aligning would part the mutex from the `Arc`'s count.
    padding: [u8; align_of::<CachePadded<u8>>()],
}

impl<K> Shard<K> {
    pub(super) fn new(common: &Arc<Common>) -> Self {
        let backends = BriefMutex::new(Backends::new(common.clone()));
        Self { backends, common: common.clone(), padding: [0; align_of::<CachePadded<u8>>()] }
    }

    /// Runs `step` under the mutex, with the time, and then does what it has left over.
    pub(super) fn step<R>(
        &self,
        step: impl FnOnce(&mut Backends<K>, Tick, &mut Leftovers<K>) -> R,
    ) -> R {
        let mut leftovers = Leftovers::default();
        let (mut backends, now) = self.lock(&mut leftovers);
        let result = step(&mut backends, now, &mut leftovers);
        // A panic in the leftovers drops the result, whose destructor may need the mutex.
        drop(backends);
        drop(leftovers);
        result
    }

    /// Also removes the backends that have expired. Drop the `leftovers` after the guard.
    #[inline(always)]
    pub(super) fn lock(
        &self,
        leftovers: &mut Leftovers<K>,
    ) -> (BriefMutexGuard<'_, Backends<K>>, Tick) {
        let mut backends = self.backends.lock();
        // Read under the mutex, so that no backend sees time go back.
        let now = self.common.clock.now();
        backends.remove_expired(now, leftovers);
        (backends, now)
    }

    #[inline]
    pub(super) fn end_call(&self, address: Address, call: Call, answer: Option<Answer>) {
        if answer == Some(Answer::ServedCall) {
            self.common.note_success();
        }
        let mut backends = self.backends.lock();
        // A backend would be forgotten with all that such an end told it, so the clock is not read.
        if let Some(answer @ (Answer::ServedCall | Answer::Failed)) = answer {
            if let Some(removed) = backends.end_lone_call(address) {
                drop(backends);
                self.common.series.count(answer);
                return drop(removed);
            }
        }
        // In this order, a panic releases the mutex before it drops the leftovers.
        let mut leftovers = Leftovers::default();
        let mut backends = backends;
        let answer = backends.end(address, (call, answer), self.common.clock.now(), &mut leftovers);
        drop(backends);
        self.common.series.count(answer);
    }
}
