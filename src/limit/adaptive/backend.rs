//! One backend: its tuner, its wait queue, and the runs that hold its permits.

use std::task::Waker;

use super::series::Figures;
use super::status::BackendStatus;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{Heirs, RunLink};
use crate::pace::adaptive::{Adaptive, Answer, Call, Tuner};
use crate::time::Tick;
use crate::wait_queue::{self, Attempt, Permission, Registration, Step, WaitQueue, WaitState};

/// Where a backend's limit starts, within the bounds. It is the queue's default too.
pub(super) const START: usize = 8;
/// So many overdue permits may be dropped between two successes, as slow calls that end in a `?` are.
const DROPS_FORGIVEN: u8 = 8;
/// So many overloads of retries between two successes may be their keys' own fault. Any more may be one run's loop.
const SUSPECT_OVERLOADS: u8 = 32;

/// The wake-ups that have to wait until the mutex is released.
#[derive(Default)]
pub(super) struct Deferred {
    wait_queue: wait_queue::Deferred,
    /// Of holders that have inherited a higher priority.
    holders: Wakeups,
}

#[repr(C)]
pub(super) struct Backend {
    tuner: Tuner,
    /// Those in the wait queue, and those that are about to join it.
    waiters: usize,
    /// There is one only while somebody is in it.
    wait_queue: Option<WaitQueue>,
    /// The runs that hold a permit, by the serials of their calls. The oldest inherits from the waiters.
    holders: Heirs,
    /// The overdue permits that have been dropped since the last success.
    overdue_drops: u8,
    /// The overloads of retries since the last success.
    suspect_overloads: u8,
    /// A bit for each of the last successes, set for a retry.
    recoveries: u8,
}

fn begin(tuner: &mut Tuner, holders: &mut Heirs, run: Option<&RunLink>, now: Tick) -> Call {
    let call = tuner.begin(now);
    if let Some(run) = run {
        holders.insert(call.serial(), run.clone());
    }
    call
}

impl Backend {
    pub(super) fn new(bounds: Adaptive) -> Self {
        let (tuner, holders) = (Tuner::new(bounds, START), Heirs::default());
        Self {
            tuner,
            waiters: 0,
            wait_queue: None,
            holders,
            overdue_drops: 0,
            suspect_overloads: 0,
            recoveries: 0,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.tuner.in_flight() == 0 && self.waiters == 0
    }

    /// Whether it differs from a new backend in a way that matters.
    #[inline]
    pub(super) fn is_worth_keeping(&self) -> bool {
        self.tuner.has_learnt() || self.overdue_drops > 0
    }

    pub(super) fn figures(&self) -> Figures {
        Figures::new(self.tuner.limit(), self.tuner.in_flight(), self.tuner.is_in_outage())
    }

    /// All but the limit's name.
    pub(super) fn status(&self, now: Tick) -> BackendStatus {
        let tuner = &self.tuner;
        BackendStatus {
            limit_name: None,
            limit: tuner.limit(),
            in_flight: tuner.in_flight(),
            waiting: self.wait_queue.as_ref().map_or(0, |queue| queue.lock().len()),
            is_overloaded: tuner.is_held_back(),
            is_in_outage: tuner.is_in_outage(),
            paused_for: (tuner.next_start() > now).then(|| tuner.next_start().since(now)),
        }
    }

    /// When the next call may begin, unless one ends before.
    fn ready_at(&self) -> Tick {
        if self.tuner.has_room() { self.tuner.next_start() } else { Tick::NEVER }
    }

    /// Begins a call that is known to have room.
    pub(super) fn begin(&mut self, run: Option<&RunLink>, now: Tick) -> Call {
        begin(&mut self.tuner, &mut self.holders, run, now)
    }

    /// Begins a call if there is room, and no waiter that could use it.
    pub(super) fn try_begin(&mut self, run: Option<&RunLink>, now: Tick) -> Option<Call> {
        let queue = self.wait_queue.as_ref().map(WaitQueue::lock);
        if now < self.ready_at() || queue.as_ref().is_some_and(|queue| queue.backlog().is_some()) {
            return None;
        }
        let call = begin(&mut self.tuner, &mut self.holders, run, now);
        if let Some(mut queue) = queue {
            queue.overtake(None);
            queue.set_full(!self.tuner.has_room());
        }
        Some(call)
    }

    /// Keeps the backend for a caller, until that is served or cancels.
    pub(super) fn add_waiter(&mut self) {
        self.waiters += 1;
    }

    /// Begins a waiter's call if it is its turn, and otherwise keeps it in the wait queue. A waiter that
    /// joins the queue, or joins it again with a higher rank, takes the sequence number `id`.
    pub(super) fn begin_or_wait(
        &mut self,
        (id, registration): (WaiterId, &mut Option<Registration>),
        (attempt, waker): (&Attempt<'_>, &mut Option<Waker>),
        now: Tick,
        deferred: &mut Deferred,
    ) -> Step<Call> {
        let ready_at = self.ready_at();
        let mut queue = self.wait_queue.get_or_insert_default().lock();
        registration.iter_mut().for_each(|registration| queue.update(registration));
        let standing = attempt.standing;
        let old = registration.take_if(|it| it.can_move_up(standing, || queue.offer(standing)));
        let own = registration.get_or_insert_with(|| {
            let rank = queue.offer(standing).rank(standing, id);
            let registration = Registration { standing, rank, has_several_keys: false };
            queue.register(&registration);
            registration
        });
        old.iter().for_each(|old| queue.leave(old, &mut deferred.wait_queue));
        let (state, step) = if !queue.is_next(own, attempt.run) {
            (WaitState::Behind, Step::WaitUntil { due: Tick::NEVER, keeps_worker: false })
        } else if ready_at > now {
            let keeps_worker = queue.was_overtaken(own) && !self.tuner.spaces_calls();
            (WaitState::Next, Step::WaitUntil { due: ready_at, keeps_worker })
        } else if attempt.permission == Permission::Granted {
            (
                WaitState::Next,
                Step::Done(begin(&mut self.tuner, &mut self.holders, attempt.run, now)),
            )
        } else {
            (attempt.permission.wait_state(), Step::NeedsPermission)
        };
        queue.set_full(!self.tuner.has_room());
        if matches!(step, Step::Done(_)) {
            queue.serve(own, &mut deferred.wait_queue);
            self.waiters -= 1;
        } else {
            let waker = waker.take().expect("each attempt brings a waker");
            queue.enqueue(own, 1, state, (waker, attempt.run), &mut deferred.wait_queue);
        }
        step
    }

    pub(super) fn cancel(&mut self, registration: Option<&Registration>, deferred: &mut Deferred) {
        self.waiters -= 1;
        if let Some((queue, registration)) = self.wait_queue.as_ref().zip(registration) {
            queue.lock().leave(registration, &mut deferred.wait_queue);
        }
    }

    /// What a permit that was dropped with no answer counts as.
    pub(super) fn judge_drop(
        &mut self,
        call: Call,
        successes_are_reported: bool,
        now: Tick,
    ) -> Answer {
        let is_overdue = successes_are_reported && self.tuner.is_overdue(call, now);
        self.overdue_drops = self.overdue_drops.saturating_add(is_overdue.into());
        let is_timeout = is_overdue && self.overdue_drops > DROPS_FORGIVEN;
        if is_timeout { Answer::Overloaded } else { Answer::Failed }
    }

    /// A key that has failed before may be broken. But where most successes are of such keys, that sets none apart.
    #[inline]
    fn judge_key(&mut self, call: Call, answer: Answer) -> Answer {
        let is_retry = self.holders.get(call.serial()).is_some_and(|run| run.origin().is_retry);
        if answer == Answer::ServedCall {
            (self.recoveries, self.suspect_overloads) =
                (self.recoveries << 1 | u8::from(is_retry), 0);
        }
        let is_suspect = answer == Answer::Overloaded
            && is_retry
            && self.recoveries.count_ones() <= u8::BITS / 2
            && self.suspect_overloads < SUSPECT_OVERLOADS;
        self.suspect_overloads += u8::from(is_suspect);
        if is_suspect { Answer::OverloadedAgain } else { answer }
    }

    pub(super) fn end(
        &mut self,
        call: Call,
        answer: Answer,
        now: Tick,
        deferred: &mut Option<Deferred>,
    ) {
        if answer == Answer::ServedCall && self.overdue_drops > 0 {
            self.overdue_drops = 0;
        }
        let answer = self.judge_key(call, answer);
        self.tuner.end(call, answer, now);
        if !self.holders.is_empty() {
            self.holders.remove(call.serial());
        }
        if let Some(mut queue) = self.wait_queue.as_ref().map(WaitQueue::lock) {
            // The first waiter may then find that calls are spaced, and sets its alarm.
            queue.set_full(!self.tuner.has_room());
            queue.budget_changed(&mut deferred.get_or_insert_default().wait_queue);
        }
    }

    /// Follows every change: frees an empty wait queue, and passes the waiters' priority to a holder.
    #[inline]
    pub(super) fn settle(&mut self, deferred: &mut Option<Deferred>) {
        // Nothing is inherited without a wait queue.
        if self.wait_queue.is_some() {
            self.settle_wait_queue(deferred.get_or_insert_default());
        }
    }

    fn settle_wait_queue(&mut self, deferred: &mut Deferred) {
        self.wait_queue.take_if(|queue| !queue.lock().is_in_use());
        match self.wait_queue.as_ref().filter(|_| !self.holders.is_empty()) {
            Some(queue) => self.holders.lend(queue.lock().lenders(), &mut deferred.holders),
            None => self.holders.end_loan(),
        }
    }
}
