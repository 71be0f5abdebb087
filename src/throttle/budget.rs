//! The budget of one key: its meter, and any pause, rate of its own or wait queue.
//!
//! It is given the time, and the rate that applies if it has none of its own. A budget that is full
//! and has none of the extras behaves as a new one, so removing it changes nothing. A change that
//! can let a waiter pass sooner wakes the wait queue. One that only delays it need not, since a
//! waiter checks again before it passes.

use super::error::{Overweight, Throttled};
use super::status::BudgetStatus;
use crate::Rate;
use crate::pace::rate::Meter;
use crate::time::Tick;
use crate::wait_queue::{Deferred, WaitQueue};

pub(super) struct Budget {
    meter: Meter,
    /// Most keys have none of this, and stay small.
    extras: Option<Box<Extras>>,
}

#[derive(Default)]
struct Extras {
    own_rate: Option<Rate>,
    paused_until: Tick,
    /// Until then the key is still in use by a larger burst that it had, though its meter may be full.
    lowered_until: Tick,
    recovery: Option<Recovery>,
    wait_queue: Option<WaitQueue>,
}

impl Extras {
    /// Whether it changes anything, other than through its wait queue.
    fn has_effect(&self, default: &Rate, now: Tick) -> bool {
        self.own_rate.is_some()
            || self.paused_until.max(self.lowered_until) > now
            || self.recovery.as_ref().is_some_and(|recovery| !recovery.is_over(default, now))
    }

    fn wake_queue(&self, deferred: &mut Deferred) {
        if let Some(wait_queue) = &self.wait_queue {
            wait_queue.lock().budget_changed(deferred);
        }
    }
}

/// A second meter, which spaces the requests after a pause until it has filled up. It is a bucket
/// whatever the key's rate, since a window lets everything through at once.
struct Recovery {
    from: Tick,
    meter: Meter,
}

impl Recovery {
    /// One request passes at `from`.
    fn new(rate: &Rate, from: Tick) -> Self {
        let mut meter = Meter::new(&rate.as_bucket());
        meter.charge(&rate.as_bucket(), rate.burst() - 1, from);
        Self { from, meter }
    }

    fn is_over(&self, rate: &Rate, now: Tick) -> bool {
        self.from <= now && self.meter.is_full(&rate.as_bucket(), now)
    }
}

impl Budget {
    pub(super) fn new(default: &Rate) -> Self {
        Self { meter: Meter::new(default), extras: None }
    }

    #[inline]
    pub(super) fn rate<'a>(&'a self, default: &'a Rate) -> &'a Rate {
        rate_of(&self.extras, default)
    }

    #[inline]
    pub(super) fn check_weight(&self, default: &Rate, weight: u64) -> Result<u32, Overweight> {
        let burst = self.rate(default).burst();
        u32::try_from(weight).ok().filter(|&it| it <= burst).ok_or(Overweight { weight, burst })
    }

    /// The earliest moment, from `now` on, at which a request passes if nobody is ahead of it.
    #[inline]
    pub(super) fn ready_at(&self, default: &Rate, weight: u32, now: Tick) -> Tick {
        match &self.extras {
            None => self.meter.ready_at(default, weight, now),
            Some(extras) => {
                let rate = self.rate(default);
                let ready_at = self.meter.ready_at(rate, weight, now.max(extras.paused_until));
                let Some(recovery) = &extras.recovery else { return ready_at };
                recovery.meter.ready_at(&rate.as_bucket(), weight, ready_at)
            }
        }
    }

    /// Whether a newcomer passes now. The weight must be one that can pass.
    pub(super) fn check(&self, default: &Rate, weight: u32, now: Tick) -> Result<(), Throttled> {
        let ready_at = self.ready_at(default, weight, now);
        let ready_at = self.estimate_behind_queue(default, weight, now).unwrap_or(ready_at);
        pass_or_wait(ready_at, now)
    }

    /// Charges a newcomer if it passes now. The weight must be one that can pass.
    #[inline(always)]
    pub(super) fn try_charge(
        &mut self,
        default: &Rate,
        weight: u32,
        now: Tick,
    ) -> Result<(), Throttled> {
        // The common case by itself, so that the check and the charge share their arithmetic.
        if let Self { meter, extras: None } = self {
            pass_or_wait(meter.ready_at(default, weight, now), now)?;
            meter.charge(default, weight, now);
            return Ok(());
        }
        self.try_charge_with_extras(default, weight, now)
    }

    #[inline(never)]
    fn try_charge_with_extras(
        &mut self,
        default: &Rate,
        weight: u32,
        now: Tick,
    ) -> Result<(), Throttled> {
        self.check(default, weight, now).map(|()| self.charge_newcomer(default, weight, now))
    }

    /// For a request that has passed [`check`](Self::check), and so overtakes only stalled runs.
    pub(super) fn charge_newcomer(&mut self, default: &Rate, weight: u32, now: Tick) {
        self.charge(default, weight, now);
        if let Some(wait_queue) = self.wait_queue() {
            wait_queue.lock().overtake(None);
        }
    }

    fn estimate_behind_queue(&self, default: &Rate, weight: u32, now: Tick) -> Option<Tick> {
        let extras = self.extras.as_ref()?;
        let rate = self.rate(default);
        let backlog = extras.wait_queue.as_ref()?.lock().backlog()? + u64::from(weight);
        let from = now.max(extras.paused_until);
        let spaced = extras
            .recovery
            .as_ref()
            .map(|it| it.meter.backlog_clears_at(&rate.as_bucket(), backlog, from));
        let cleared_at =
            self.meter.backlog_clears_at(rate, backlog, from).max(spaced.unwrap_or(from));
        // The budget may cover waiters that have not been polled yet. A wait of zero would make the
        // caller retry in a hot loop.
        Some(if cleared_at > now { cleared_at } else { now.after(rate.spacing()) })
    }

    #[inline]
    pub(super) fn charge(&mut self, default: &Rate, weight: u32, now: Tick) {
        let Some(extras) = &mut self.extras else { return self.meter.charge(default, weight, now) };
        let rate = extras.own_rate.as_ref().unwrap_or(default);
        self.meter.charge(rate, weight, now);
        extras.recovery.take_if(|recovery| recovery.is_over(rate, now));
        if let Some(recovery) = &mut extras.recovery {
            recovery.meter.charge(&rate.as_bucket(), weight, now);
        }
    }

    pub(super) fn set_left(
        &mut self,
        default: &Rate,
        left: u32,
        now: Tick,
        deferred: &mut Deferred,
    ) {
        self.meter.set_left(rate_of(&self.extras, default), left, now);
        if let Some(extras) = &mut self.extras {
            extras.wake_queue(deferred);
        }
    }

    pub(super) fn wait_queue(&self) -> Option<&WaitQueue> {
        self.extras.as_ref()?.wait_queue.as_ref()
    }

    pub(super) fn open_queue(&mut self) -> &WaitQueue {
        self.extras.get_or_insert_default().wait_queue.get_or_insert_default()
    }

    /// After a request has passed. A wait queue that a cancel leaves empty stays until the next sweep.
    pub(super) fn close_queue_if_unused(&mut self) {
        if let Some(extras) = &mut self.extras {
            extras.wait_queue.take_if(|wait_queue| !wait_queue.lock().is_in_use());
        }
    }

    pub(super) fn is_paused(&self, now: Tick) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.paused_until > now)
    }

    /// All but the throttle's name.
    pub(super) fn status(&mut self, default: &Rate, now: Tick) -> BudgetStatus {
        let pause = self.extras.as_ref().filter(|_| self.is_paused(now));
        BudgetStatus {
            throttle_name: None,
            paused_for: pause.map(|extras| extras.paused_until.since(now)),
            remaining: self.meter.left(rate_of(&self.extras, default), now),
            burst: self.rate(default).burst(),
            waiting: self.wait_queue().map_or(0, |wait_queue| wait_queue.lock().len()),
            wait: self.check(default, 1, now).err().map(|it| it.wait).unwrap_or_default(),
        }
    }

    /// Wakes nobody: the first waiter sees the pause when its own timer fires.
    pub(super) fn pause(&mut self, until: Tick) {
        let extras = self.extras.get_or_insert_default();
        extras.paused_until = extras.paused_until.max(until);
    }

    pub(super) fn pause_without_burst(
        &mut self,
        default: &Rate,
        until: Tick,
        deferred: &mut Deferred,
    ) {
        self.pause(until);
        let rate = *self.rate(default);
        let extras = self.extras.get_or_insert_default();
        extras.recovery = Some(Recovery::new(&rate, extras.paused_until));
        // The recovery that this replaces may have ended later.
        extras.wake_queue(deferred);
    }

    pub(super) fn resume(&mut self, default: &Rate, now: Tick, deferred: &mut Deferred) {
        let rate = *self.rate(default);
        if let Some(extras) = &mut self.extras {
            if let Some(recovery) = extras.recovery.as_mut().filter(|it| it.from > now) {
                *recovery = Recovery::new(&rate, now);
            }
            extras.paused_until = Tick::START;
            extras.wake_queue(deferred);
        }
    }

    pub(super) fn set_own_rate(
        &mut self,
        default: &Rate,
        own_rate: Option<Rate>,
        now: Tick,
        deferred: &mut Deferred,
    ) {
        let old = *self.rate(default);
        self.extras.get_or_insert_default().own_rate = own_rate;
        self.change_rate(&old, own_rate.as_ref().unwrap_or(default), now, deferred);
    }

    pub(super) fn follow_default(
        &mut self,
        old: &Rate,
        new: &Rate,
        now: Tick,
        deferred: &mut Deferred,
    ) {
        if self.extras.as_ref().is_none_or(|extras| extras.own_rate.is_none()) {
            self.change_rate(old, new, now, deferred);
        }
    }

    fn change_rate(&mut self, old: &Rate, new: &Rate, now: Tick, deferred: &mut Deferred) {
        let hides_use = self.extras.as_ref().is_some_and(|extras| now < extras.lowered_until);
        let full_at = self.meter.ready_at(old, old.burst(), now);
        if new.burst() < old.burst() && full_at > now {
            let extras = self.extras.get_or_insert_default();
            extras.lowered_until = extras.lowered_until.max(full_at);
        }
        self.meter.change_rate(old, new, now, hides_use);
        if let Some(extras) = &mut self.extras {
            extras.recovery.take_if(|recovery| recovery.is_over(old, now));
            if let Some(Recovery { from, meter }) = &mut extras.recovery {
                meter.change_rate(&old.as_bucket(), &new.as_bucket(), now.max(*from), true);
            }
            extras.wake_queue(deferred);
            if let Some(wait_queue) = &extras.wait_queue {
                wait_queue.lock().wake_heavier_than(new.burst(), deferred);
            }
        }
    }

    /// An idle key is still kept while a request that an earlier key holds up has a rank in its
    /// wait queue.
    pub(super) fn is_idle(&self, default: &Rate, now: Tick) -> bool {
        self.extras.as_ref().is_none_or(|extras| !extras.has_effect(default, now))
            && self.wait_queue().is_none_or(|wait_queue| wait_queue.lock().len() == 0)
            && self.meter.is_full(default, now)
    }

    /// Frees what is no longer needed, and says whether the key can be removed.
    pub(super) fn tidy(&mut self, default: &Rate, now: Tick) -> bool {
        self.close_queue_if_unused();
        self.extras
            .take_if(|extras| extras.wait_queue.is_none() && !extras.has_effect(default, now));
        self.meter.forget_expired(rate_of(&self.extras, default), now);
        self.extras.is_none() && self.meter.is_full(default, now)
    }
}

#[inline]
fn pass_or_wait(ready_at: Tick, now: Tick) -> Result<(), Throttled> {
    if ready_at == now { Ok(()) } else { Err(Throttled { wait: ready_at.since(now) }) }
}

#[inline]
fn rate_of<'a>(extras: &'a Option<Box<Extras>>, default: &'a Rate) -> &'a Rate {
    extras.as_ref().and_then(|extras| extras.own_rate.as_ref()).unwrap_or(default)
}
