//! What goes into the state machine, and what comes out of it.

use std::sync::Arc;
use std::time::Duration;

use super::labels::Labels;
use crate::context::{Dependent, RunLink, WaitSite};
use crate::explain::Cause;
use crate::explain::blocker::Blocker;
use crate::queue::explanation::LastRun;
use crate::queue::options::AddOptions;
use crate::queue::status::{KeyState, KeyStatus};
use crate::queue::store::{Entry, RunId, Seq, WaitId};
use crate::time::Tick;

/// A key on its way in. The state takes what it has to keep, and the caller drops the rest once it
/// has released its mutex.
pub(crate) struct Arrival<'a, K> {
    pub(crate) hash: u32,
    pub(crate) key: Option<K>,
    pub(crate) labels: Option<&'a mut Labels>,
}

impl<K> Arrival<'_, K> {
    #[inline]
    pub(super) fn take_entry(&mut self) -> Entry<K> {
        Entry::new(self.key.take().expect("an arrival enters once"), self.hash)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Timing {
    /// Merges with the key's present request.
    Add(AddOptions),
    /// As `Add`, for a caller that awaits the run, and so is never held back.
    Awaited(AddOptions),
    /// Replaces the time of the key's present request.
    Reschedule(Duration),
}

/// A queue moves only down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    Draining,
    Closed,
}

/// What a getter should do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outlook {
    /// A key can be handed out, or the queue is behind and needs another step to tell.
    Take,
    /// Nothing changes by itself before then, which may be never.
    SleepUntil(Tick),
    /// Nothing will be handed out again.
    Exhausted,
}

pub(crate) struct Started<K> {
    pub(crate) key: K,
    pub(crate) run: RunId,
    pub(crate) failures: u32,
}

pub(crate) struct Finished<K> {
    /// If the key now waits for a future, what to call `end_wait` with, and the future's link.
    pub(crate) wait: Option<(WaitId, RunLink)>,
    /// A key that the queue has let go of.
    pub(crate) key: Option<K>,
}

/// As much about a key as a snapshot needs of every one.
pub(crate) struct KeySummary {
    pub(crate) state: KeyState,
    /// If the blocker is a limit's wait queue, that limit knows better.
    pub(crate) cause: Cause,
    pub(crate) blocker: Option<Blocker>,
    /// The cause if that limit says that the key could not run.
    pub(crate) if_passed_over: Cause,
    pub(crate) elapsed: Option<Duration>,
    /// For a run that has a worker, the time elapsed less its time aside.
    pub(crate) worked: Option<Duration>,
    pub(crate) seq: Seq,
    pub(crate) failures: u32,
}

/// All that an explanation needs from under the mutex.
pub(crate) struct KeyDetail {
    pub(crate) summary: KeySummary,
    pub(crate) status: KeyStatus,
    /// For a run that waits on this crate.
    pub(crate) site: WaitSite,
    pub(crate) last_run: Option<LastRun>,
    pub(crate) concurrency: usize,
    /// The last free worker is being kept for a tenant that is expected back.
    pub(crate) is_worker_kept: bool,
    pub(crate) dependent: Option<Arc<Dependent>>,
}
