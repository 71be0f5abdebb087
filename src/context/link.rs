//! A [`RunLink`] is the state of one run that its queue shares with the locks, limits and throttles
//! that the run uses. Through it a primitive reads the run's priority and status, and the queue
//! learns what the run waits for.
//!
//! A link is made when a primitive first asks for it, so a run that uses no primitive has none. It
//! outlives its run while the key is in a limit's wait queue, and then tells the limit whether the
//! key could use a slot.
//!
//! | Word | Means |
//! |---|---|
//! | wait | A pending future of one of this crate's primitives. Any other counts as a *call* |
//! | standing | The priority and the tenant by which a run is ranked in a wait queue |
//! | loan | Priority inheritance: a waiter's standing, lent to the run that it waits for |
//! | parked | The key is between two runs, and waits for the future of a `wait_for` |
//! | combinator | A future such as `FuturesUnordered`, which polls only its woken children |
//!
//! # Lock order
//!
//! A link's mutex is taken last, and no waker is woken or dropped under it. So any method may be
//! called under another mutex, except [`RunLink::wake`] and [`RunLink::dependent`], which take the
//! queue's.

use std::mem::{replace, take};
use std::num::NonZeroU32;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::dependent::{Dependent, Epoch};
use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::explain::blocker::Blocker;
use crate::pace::priority::Priority;
use crate::pace::rank::Standing;
use crate::sync::signal::{Listener, Signal};
use crate::sync::{Mutex, MutexGuard};

/// A queue, without the type of its keys.
pub(crate) trait Queue: Send + Sync {
    /// Returns the link of a run that has not ended. It wakes nobody, and runs no user code.
    fn link(self: Arc<Self>, run: NonZeroU32) -> RunLink;
    /// Something that a blocked or suspended run waits for has happened.
    fn wake(&self, link: &RunLink);
    /// The record of what the run's key depends on. `None` once the run has ended, or the key has
    /// been removed.
    fn dependent(self: Arc<Self>, link: &RunLink) -> Option<Arc<Dependent>>;
    /// Whether it is paused or in an outage. This takes no mutex.
    fn holds_calls_back(&self) -> bool;
    /// Lets the run make a call, or says when to ask again.
    fn allow_call(&self, link: &RunLink) -> Result<(), Listener>;
    /// Whether the reply at this address is to a run that has not ended, or to its key's next.
    fn holds_up_reply(&self, _run: NonZeroU32, _reply: usize) -> bool {
        false
    }
    /// Whether its concurrency is adaptive. This takes no mutex.
    fn is_adaptive(&self) -> bool {
        false
    }
    /// The backend has refused the run's call, which the run will repeat.
    fn note_refusal(&self, _: &RunLink) {}
    /// The run is now repeating the call that was refused.
    fn note_repeat(&self, _: &RunLink) {}
}

/// The keys of one group in one queue. They are blocked together, when the group is full or the
/// queue is paused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Cohort {
    pub(crate) queue: u64,
    pub(crate) group: u32,
}

/// What a run's key is doing. Once the run has ended, it is never `Running` or `Stalled` again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    /// The run has not ended.
    Running,
    /// The run has been woken, and cannot go on for want of a worker, or in a pause or an outage.
    Stalled,
    /// The key waits for a future, and runs once that ends.
    Parked,
    /// The key is due and nothing blocks it, or its next run has begun.
    CanRun,
    /// The key is due and has found its group full, as the rest of its cohort would.
    GroupFull,
    /// The key is due and has found its queue paused, as all of that queue's keys would.
    Paused,
    /// This key alone cannot run yet, most often because its last run failed.
    BackingOff,
    /// The queue no longer keeps this link. This is final.
    Gone,
}

impl Status {
    pub(crate) fn has_run_ended(self) -> bool {
        !matches!(self, Self::Running | Self::Stalled)
    }
}

/// What a run does with its worker. Only its queue changes this, under its own mutex.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WorkerState {
    /// It has a worker, and is using it.
    AtWork,
    /// It keeps its worker while it waits for one of this crate's primitives.
    Blocked,
    /// It has lent its worker, and must not be polled.
    Suspended,
}

/// Where a run waits, and for what.
#[derive(Debug, Clone, Default)]
pub(crate) struct WaitSite {
    /// The call of `step_aside`, if there is one.
    pub(crate) at: Option<&'static Location<'static>>,
    pub(crate) blocker: Option<Blocker>,
    /// The primitive has asked the run to keep its worker.
    pub(crate) keeps_worker: bool,
}

/// How many of a run's futures are pending, by kind. They are counted, and not flagged in each
/// poll, because a combinator skips the futures that were not woken.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct PendingCounts {
    /// Calls that are made inside `step_aside`, but still need the worker.
    pub(super) calls: isize,
    /// Waits outside `step_aside`.
    pub(super) plain_waits: isize,
    /// Waits inside `step_aside`.
    pub(super) aside_waits: isize,
    /// The waits, of either kind, that only another key's run can end.
    pub(super) slot_waits: isize,
    /// The waits, of either kind, that have asked the run to keep its worker.
    pub(super) keeping_worker: isize,
    /// The part of `keeping_worker` that ends at a set time.
    pub(super) keeping_worker_briefly: isize,
    /// How many waits have been woken. It wraps.
    pub(super) ended_waits: u32,
}

/// How much of the workers' time a tenant has had at each priority, as its queue last worked it out.
#[derive(Clone, Default)]
pub(crate) struct SharedUsage(Arc<[AtomicU64; 3]>);

impl SharedUsage {
    pub(crate) fn get(&self, level: Priority) -> u64 {
        self.0[level as usize].load(Ordering::Relaxed)
    }

    /// How many links share this value. Call it on the tenant's own copy, which is not counted.
    pub(crate) fn links(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    pub(crate) fn set(&self, level: Priority, usage: u64) {
        self.0[level as usize].store(usage, Ordering::Relaxed);
    }
}

/// What is fixed when a link is made.
pub(crate) struct Origin {
    /// `None` for a link that was made only to park its key.
    pub(crate) queue: Option<Weak<dyn Queue>>,
    pub(crate) run: NonZeroU32,
    pub(crate) began: Epoch,
    pub(crate) cohort: Cohort,
    pub(crate) standing: Standing,
    /// The usage of the run's tenant, if it has one.
    pub(crate) usage: Option<SharedUsage>,
    /// The run has its priority from the end of a `wait_for`, and not from whoever added its key.
    pub(crate) is_woken_by_wait: bool,
    /// Its key has failed since it last succeeded.
    pub(crate) is_retry: bool,
}

/// Keeps a key ahead of its queue's backlog while it holds a slot. It may be dropped under any mutex.
pub(crate) struct Hold {
    _token: Arc<()>,
}

/// Whether the future that a run's key was parked on holds a lock, or still waits for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ParkedClaim {
    Holds,
    Waits,
}

#[derive(Clone)]
pub(crate) struct RunLink(Arc<(Origin, Mutex<State>)>);

struct State {
    status: Status,
    has_parked: bool,
    has_timed_out: bool,
    was_offered_slot: bool,
    priority: Priority,
    /// The standings that the run has inherited: at most one for each lock, slot or permit that it
    /// holds.
    loans: WaitList<Standing>,
    /// The wakers of the combinators that its waits are inside of. A poll of the run alone would not reach them.
    combinators: WaitList<Arc<Waker>>,
    /// Woken when `status` changes. The flag marks a subscriber from `watch_for_place`.
    subscribers: WaitList<(Waker, bool)>,
    /// Kept separate from `subscribers`, since a wide fan-out has many subscribers and changes its worker often.
    worker_subscribers: WaitList<Waker>,
    /// How many `subscribers` are marked, which is how many places the key has in limits' wait
    /// queues.
    places: usize,
    /// Alive while the key has a [`Hold`].
    hold: Weak<()>,
    site: WaitSite,
    pending: PendingCounts,
    worker: WorkerState,
    /// Whether the run has been woken since its last poll began.
    is_woken: bool,
    task: Option<Waker>,
    superseded: Option<Arc<Signal>>,
    /// Waking it drops the future that the key is parked on under this link, or its output.
    cancel: Option<Waker>,
    may_yield_guard: bool,
    /// The link under which the key was parked before this run.
    parked: Weak<(Origin, Mutex<State>)>,
    /// The claim of the `parked` link's future on the lock where this run last had to wait.
    parked_claim: Option<ParkedClaim>,
    /// The run that follows this link, whose key is parked under it.
    follower: Weak<(Origin, Mutex<State>)>,
    /// The addresses of the limits whose permits the parked future has taken.
    permits_of: Vec<usize>,
}

impl State {
    fn standing(&self, origin: &Origin) -> Standing {
        let priority = self.loans.iter().fold(self.priority, |it, loan| it.max(loan.priority));
        let better = |best, &loan: &Standing| if loan.is_better_than(best) { loan } else { best };
        self.loans.iter().fold(Standing { priority, ..origin.standing }, better)
    }
}

/// # For the primitives
impl RunLink {
    pub(crate) fn origin(&self) -> &Origin {
        &self.0.0
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// An id that is unique among the links that are alive.
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Whether any of its waits is inside a combinator, so that a poll of the run may leave it out.
    pub(crate) fn has_combinators(&self) -> bool {
        !self.0.1.lock().combinators.is_empty()
    }

    /// The standing that the run began with, unless an add or a loan has improved it. After an
    /// improvement the run's waits are polled again.
    pub(crate) fn standing(&self) -> Standing {
        self.0.1.lock().standing(self.origin())
    }

    pub(crate) fn status(&self) -> Status {
        self.0.1.lock().status
    }

    /// Whether the run has lent its worker.
    pub(crate) fn is_suspended(&self) -> bool {
        self.0.1.lock().worker == WorkerState::Suspended
    }

    /// Whether the key has been parked under this link, even if the link is gone by now.
    pub(crate) fn has_parked(&self) -> bool {
        self.0.1.lock().has_parked
    }

    /// Has `waker` woken after each later change of the status, other than back to `Running`. Read the
    /// status after this call, so that no change is missed.
    pub(crate) fn watch(&self, waker: Waker) -> Subscription {
        self.subscribe(waker, false)
    }

    /// As `watch`, for a waiter in a limit's wait queue. If the run parks its key, or the key was
    /// parked before, the queue keeps this link until a later run ends without failing, or the key
    /// leaves.
    pub(crate) fn watch_for_place(&self, waker: Waker) -> Subscription {
        self.subscribe(waker, true)
    }

    /// Has `waker` woken whenever the run lends its worker, or gets one back.
    pub(crate) fn watch_worker(&self, waker: Waker) -> Subscription {
        let id = self.0.1.lock().worker_subscribers.push_back(waker);
        Subscription { link: self.clone(), id, is_for_worker: true }
    }

    fn subscribe(&self, waker: Waker, is_place: bool) -> Subscription {
        let mut state = self.0.1.lock();
        state.places += usize::from(is_place);
        let id = state.subscribers.push_back((waker, is_place));
        Subscription { link: self.clone(), id, is_for_worker: false }
    }

    /// Records that a limit has reserved a slot for the key.
    pub(crate) fn note_offer(&self) {
        self.0.1.lock().was_offered_slot = true;
    }

    pub(crate) fn was_offered_slot(&self) -> bool {
        self.0.1.lock().was_offered_slot
    }

    pub(crate) fn has_timed_out(&self) -> bool {
        self.0.1.lock().has_timed_out
    }

    /// Records that the run has timed out. Call it before the handler is dropped.
    pub(crate) fn note_timeout(&self) {
        self.0.1.lock().has_timed_out = true;
    }

    /// The signal that fires when an add with `supersede` makes the run out of date.
    pub(crate) fn superseded(&self) -> Arc<Signal> {
        self.0.1.lock().superseded.get_or_insert_default().clone()
    }

    /// What the run's key depends on. This takes the queue's mutex, so call it under no mutex.
    pub(crate) fn dependent(&self) -> Option<Arc<Dependent>> {
        self.origin().queue.as_ref()?.upgrade()?.dependent(self)
    }

    /// Says that the key holds a slot. It takes effect only if the run has not ended.
    pub(crate) fn hold(&self) -> Hold {
        let mut state = self.0.1.lock();
        let token = state.hold.upgrade().unwrap_or_default();
        state.hold = Arc::downgrade(&token);
        Hold { _token: token }
    }
}

/// # Priorities and loans
impl RunLink {
    /// Raises the run's priority until it ends.
    pub(crate) fn raise_priority(&self, priority: Priority, wakeups: &mut Wakeups) {
        self.change_standing(|state| state.priority = state.priority.max(priority), wakeups);
    }

    pub(super) fn lend(&self, standing: Standing, wakeups: &mut Wakeups) -> Loan {
        let id = self.change_standing(|state| state.loans.push_back(standing), wakeups);
        Loan { heir: self.clone(), id, standing }
    }

    fn change_standing<R>(&self, change: impl FnOnce(&mut State) -> R, wakeups: &mut Wakeups) -> R {
        let mut state = self.0.1.lock();
        let before = state.standing(self.origin());
        let result = change(&mut state);
        if state.standing(self.origin()).is_better_than(before) {
            self.poll_waits_again(wakeups);
        }
        result
    }

    pub(super) fn poll_waits_again(&self, wakeups: &mut Wakeups) {
        wakeups.push(Arc::new(Raised(self.clone())).into());
    }

    /// The caller keeps a clone of `waker` until it has removed it.
    pub(super) fn add_combinator(&self, waker: Arc<Waker>) -> WaiterId {
        self.0.1.lock().combinators.push_back(waker)
    }

    pub(super) fn remove_combinator(&self, id: WaiterId) {
        self.0.1.lock().combinators.remove(id);
    }
}

/// # The future that the run's key was parked on
impl RunLink {
    /// Stores the waker that drops the future on which the key parks under this link. `cancel` must
    /// not keep that future alive.
    pub(crate) fn set_future(&self, cancel: Waker, may_yield_guard: bool) {
        let mut state = self.0.1.lock();
        (state.cancel, state.may_yield_guard) = (Some(cancel), may_yield_guard);
    }

    /// Whether the output of the future that the key is parked on may hold what a run waits for.
    pub(crate) fn may_yield_guard(&self) -> bool {
        self.0.1.lock().may_yield_guard
    }

    /// Connects a new run's link to the link under which its key was last parked, so that the run
    /// can take a lock over from that future. See `takeover`.
    pub(crate) fn follow(&self, parked: &Self) {
        let mut state = parked.0.1.lock();
        if state.cancel.is_some() {
            state.follower = Arc::downgrade(&self.0);
            drop(state);
            self.0.1.lock().parked = Arc::downgrade(&parked.0);
        }
    }

    /// The future that the key is parked on has taken a permit of `limit`. Returns the key's run, if it has one,
    /// which may be waiting for that permit.
    pub(super) fn note_parked_permit(&self, limit: usize) -> Option<Self> {
        let mut state = self.0.1.lock();
        if !state.permits_of.contains(&limit) {
            state.permits_of.push(limit);
        }
        state.follower.upgrade().map(Self)
    }

    /// What drops the future that this run's key was parked on, if that has taken a permit of `limit`.
    pub(super) fn take_future_with_permit(&self, limit: usize) -> Option<Waker> {
        let parked = self.0.1.lock().parked.upgrade()?;
        let mut state = parked.1.lock();
        if state.permits_of.contains(&limit) { state.cancel.take() } else { None }
    }

    pub(super) fn follows_parked_future(&self) -> bool {
        self.parked_address().is_some()
    }

    /// The [`address`](Self::address) of the link that this one follows.
    pub(super) fn parked_address(&self) -> Option<usize> {
        let parked = &self.0.1.lock().parked;
        (parked.strong_count() > 0).then(|| parked.as_ptr().addr())
    }

    pub(super) fn set_parked_claim(&self, claim: Option<ParkedClaim>) {
        self.0.1.lock().parked_claim = claim;
    }

    /// If the parked future's claim `is_in_the_way`, stops following that future, and returns the
    /// waker that drops it.
    pub(super) fn take_parked_future(
        &self,
        is_in_the_way: impl FnOnce(ParkedClaim) -> bool,
    ) -> Option<Waker> {
        let parked = {
            let mut state = self.0.1.lock();
            state.parked_claim.take().filter(|&claim| is_in_the_way(claim))?;
            take(&mut state.parked).upgrade()?
        };
        parked.1.lock().cancel.take()
    }
}

/// A standing that a run has until this is dropped.
pub(super) struct Loan {
    heir: RunLink,
    id: WaiterId,
    standing: Standing,
}

impl Loan {
    pub(super) fn standing(&self) -> Standing {
        self.standing
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.heir.0.1.lock().loans.remove(self.id);
    }
}

/// A waker that has every wait of a run polled again, so that each sees what has changed, such as
/// the run's standing. As a waker it can be put in `Wakeups`, and run after the caller's mutex is
/// released.
struct Raised(RunLink);

impl Wake for Raised {
    fn wake(self: Arc<Self>) {
        let combinators = Vec::from_iter(self.0.0.1.lock().combinators.iter().cloned());
        combinators.iter().for_each(|waker| waker.wake_by_ref());
        // A run that is woken already has to move up among those that want a worker.
        self.0.send_wake_up(self.0.0.1.lock());
    }
}

/// Unsubscribes when it is dropped. That drops its waker, so if the waker is user code, drop this
/// under no mutex.
pub(crate) struct Subscription {
    link: RunLink,
    id: WaiterId,
    is_for_worker: bool,
}

impl Subscription {
    pub(crate) fn link(&self) -> &RunLink {
        &self.link
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // Declared before the guard, so that the waker is dropped after the mutex is released.
        let _subscriber;
        let mut state = self.link.0.1.lock();
        _subscriber = if self.is_for_worker {
            state.worker_subscribers.remove(self.id).map(|waker| (waker, false))
        } else {
            state.subscribers.remove(self.id)
        };
        state.places -= usize::from(matches!(_subscriber, Some((_, true))));
    }
}

/// # For the queue
impl RunLink {
    /// `hold` is alive if the key already holds a slot.
    pub(crate) fn new(origin: Origin, hold: Weak<()>) -> Self {
        let state = State {
            status: Status::Running,
            has_parked: false,
            has_timed_out: false,
            was_offered_slot: false,
            priority: origin.standing.priority,
            loans: WaitList::default(),
            combinators: WaitList::default(),
            subscribers: WaitList::default(),
            worker_subscribers: WaitList::default(),
            places: 0,
            hold,
            site: WaitSite::default(),
            pending: PendingCounts::default(),
            worker: WorkerState::AtWork,
            is_woken: false,
            task: None,
            superseded: None,
            cancel: None,
            may_yield_guard: false,
            parked: Weak::new(),
            parked_claim: None,
            follower: Weak::new(),
            permits_of: Vec::new(),
        };
        Self(Arc::new((origin, Mutex::new(state))))
    }

    pub(crate) fn has_places(&self) -> bool {
        self.0.1.lock().places > 0
    }

    pub(crate) fn held(&self) -> Weak<()> {
        self.0.1.lock().hold.clone()
    }

    pub(crate) fn site(&self) -> WaitSite {
        self.0.1.lock().site.clone()
    }

    pub(super) fn set_site(&self, site: WaitSite) {
        self.0.1.lock().site = site;
    }

    pub(crate) fn set_status(&self, status: Status, wakeups: &mut Wakeups) {
        let mut state = self.0.1.lock();
        state.has_parked |= status == Status::Parked;
        if replace(&mut state.status, status) != status && status != Status::Running {
            state.subscribers.iter().for_each(|(waker, _)| wakeups.push(waker.clone()));
        }
    }

    /// Returns whether the run has been woken since its last poll began.
    pub(crate) fn set_worker(&self, worker: WorkerState, wakeups: &mut Wakeups) -> bool {
        let mut state = self.0.1.lock();
        let was_suspended = replace(&mut state.worker, worker) == WorkerState::Suspended;
        if was_suspended != (worker == WorkerState::Suspended) {
            state.worker_subscribers.iter().for_each(|waker| wakeups.push(waker.clone()));
        }
        state.is_woken
    }

    /// Returns whether the run is still dormant: its count of ended waits is still `ended`. If so,
    /// it clears `is_woken`, so that the next wake-up reaches the queue too.
    pub(crate) fn doze(&self, ended: u32) -> bool {
        let mut state = self.0.1.lock();
        let is_dormant = state.pending.ended_waits == ended;
        state.is_woken &= !is_dormant;
        is_dormant
    }

    /// The waker of the run's task, unless that has been woken since its last poll.
    pub(crate) fn take_task(&self) -> Option<Waker> {
        self.0.1.lock().task.take()
    }

    /// Stores the waker of the run's task. Returns what the run does with its worker, and whether it has
    /// been woken since its last poll began.
    pub(crate) fn set_task(&self, task: &Waker) -> (WorkerState, bool) {
        let task = task.clone();
        let _stale;
        let mut state = self.0.1.lock();
        _stale = state.task.replace(task);
        (state.worker, state.is_woken)
    }

    /// Call it at the start of a poll. It clears `is_woken`, since the poll handles every wake-up
    /// so far.
    pub(super) fn begin_poll(&self) {
        let mut state = self.0.1.lock();
        state.is_woken = false;
        if state.status == Status::Stalled {
            state.status = Status::Running;
        }
    }

    /// Wakes the run: its task if it is at work, and otherwise its queue, which knows when it may go on.
    ///
    /// The queue changes the worker's state and reads `is_woken` in one step. So a wake-up that races the
    /// end of a poll is seen either there or here.
    pub(crate) fn wake(&self) {
        let state = self.0.1.lock();
        if !state.is_woken {
            self.send_wake_up(state);
        }
    }

    fn send_wake_up(&self, mut state: MutexGuard<'_, State>) {
        state.is_woken = true;
        if state.worker == WorkerState::AtWork {
            let task = state.task.take();
            drop(state);
            task.into_iter().for_each(Waker::wake);
        } else {
            drop(state);
            if let Some(queue) = self.origin().queue.as_ref().and_then(Weak::upgrade) {
                queue.wake(self);
            }
        }
    }

    pub(super) fn pending(&self) -> PendingCounts {
        self.0.1.lock().pending
    }

    pub(super) fn count_pending(&self, change: impl FnOnce(&mut PendingCounts)) {
        change(&mut self.0.1.lock().pending);
    }
}

debug_as_name!(RunLink);
