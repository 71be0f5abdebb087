//! Polling a run in its context, and telling the queue what it is waiting for.
//!
//! After each poll a pending run is in one of three states:
//!
//! - *At work*: it waits for nothing of this crate's. The queue is not told.
//! - *Blocked*: it waits on this crate and keeps its worker, because it has not stepped aside or also
//!   waits for something else. Once all workers are blocked, the queue lets one more run go on.
//! - *Suspended*: it waits for nothing but `step_aside`, and has lent its worker. It is not polled until
//!   it has been woken and has a worker again.

use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::coop;

use super::shared::Shared;
use crate::context::{Aside, RunContext, Waits, WorkerState, note_work};
use crate::queue::store::RunId;
use crate::time::{Alarm, Tick};

/// What else a blocked run waits for may be a call, which ends, or a signal that never comes, such as
/// a cancellation token. Where only that run stands between the queue and a hang, it is taken for the
/// latter after this long in which none of its waits has ended. Other wake-ups, such as a heartbeat's,
/// do not count.
const LONGEST_UNKNOWN_WAIT: Duration = Duration::from_secs(30);

pub(super) struct Driver {
    context: RunContext,
    /// Boxed, so that a run that never waits on this crate does not pay for it.
    rest: Option<Box<Rest>>,
    /// Kept from poll to poll while the queue depends on the end of an unknown wait.
    wait_timeout: Option<Box<WaitTimeout>>,
}

struct WaitTimeout {
    ends: Tick,
    alarm: Alarm,
    /// `Waits::ended` when it began.
    ended_waits: u32,
}

/// A run's time between two polls, while it is blocked or suspended.
struct Rest {
    waits: Waits,
    is_suspended: bool,
    since: Tick,
}

impl Rest {
    /// A run that has stepped aside is not to blame if a budget makes it keep its worker.
    fn stops_timeout(&self) -> bool {
        self.is_suspended || self.waits.are_aside
    }
}

impl Driver {
    #[inline]
    pub(super) fn new<K: Send + 'static>(shared: &Arc<Shared<K>>, run: RunId) -> Self {
        Self { context: RunContext::of_run(shared.clone(), run), rest: None, wait_timeout: None }
    }

    /// For the next run of the same task.
    #[inline]
    pub(super) fn restart(&mut self, run: RunId) {
        if self.context.link().is_some() {
            (self.rest, self.wait_timeout) = (None, None);
        }
        self.context.restart(run);
    }

    #[inline(always)]
    pub(super) fn enter<R>(&mut self, code: impl FnOnce() -> R) -> R {
        self.context.enter(code)
    }

    pub(super) fn note_timeout(&self) {
        self.context.link().inspect(|link| link.note_timeout());
    }

    /// Whether the run is blocked or suspended, so that `poll_worker` has to come before its next `poll`.
    #[inline]
    pub(super) fn is_resting(&self) -> bool {
        self.rest.is_some()
    }

    /// Ready once the run may be polled, with the time that its timeout has to leave out.
    pub(super) fn poll_worker<K>(
        &mut self,
        shared: &Shared<K>,
        cx: &mut Context<'_>,
    ) -> Poll<Duration> {
        let (Some(link), Some(rest)) = (self.context.link(), &self.rest) else {
            unreachable!("a run rests only after a wait, which makes its link")
        };
        match link.set_task(cx.waker()).0 {
            WorkerState::AtWork => {}
            // Nothing that the run waits for has woken it, but perhaps its wait has timed out.
            WorkerState::Blocked
                if self.wait_timeout.as_ref().is_some_and(|it| it.ends <= shared.clock.now()) =>
            {
                let waits = Waits { are_all: true, has_timed_out: true, ..rest.waits };
                self.begin_rest(shared, waits, cx);
                if self.is_suspended() || self.is_cut_by_shutdown(shared) {
                    return Poll::Pending;
                }
                return self.poll_worker(shared, cx);
            }
            WorkerState::Blocked => shared.step(|inner, now| inner.state.return_to_work(link, now)),
            WorkerState::Suspended => {
                // A future may have kept the task's own waker from an early poll.
                link.wake();
                return Poll::Pending;
            }
        }
        let rest = self.rest.take().filter(|rest| rest.stops_timeout());
        Poll::Ready(rest.map_or(Duration::ZERO, |rest| shared.clock.now().since(rest.since)))
    }

    /// If this is pending, the caller has to pass `waits` on to `record_pending`, or end the run.
    #[inline(always)]
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        waits: &mut Option<Waits>,
        poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.context.poll_run(cx, waits, poll)
    }

    /// Says whether the run's timeout stands still until its next poll.
    #[inline]
    pub(super) fn record_pending<K>(
        &mut self,
        shared: &Shared<K>,
        waits: Option<Waits>,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some(link) = self.context.link() else { return false };
        let (_, is_woken) = link.set_task(cx.waker());
        match waits {
            // With tokio's budget spent, a future may be ready and only have yielded. The next poll tells.
            Some(_) if !coop::has_budget_remaining() => cx.waker().wake_by_ref(),
            Some(waits) => self.begin_rest(shared, waits, cx),
            None => {
                self.wait_timeout = None;
                if is_woken {
                    cx.waker().wake_by_ref();
                }
            }
        }
        self.rest.as_ref().is_some_and(|rest| rest.stops_timeout())
    }

    fn is_suspended(&self) -> bool {
        self.rest.as_ref().is_some_and(|rest| rest.is_suspended)
    }

    #[inline(never)]
    fn begin_rest<K>(&mut self, shared: &Shared<K>, waits: Waits, cx: &mut Context<'_>) {
        let link = self.context.link().expect("a wait makes its run's link");
        let (is_suspended, is_urgent, since) = shared.step(|inner, now| {
            inner.is_attended = true;
            let (is_suspended, is_urgent) = inner.state.wait(link, waits, now);
            inner.resume_runs(now);
            inner.state.mark_if_stalled(link);
            (is_suspended, is_urgent, now.get())
        });
        self.rest = Some(Box::new(Rest { waits, is_suspended, since }));

        let earlier =
            self.wait_timeout.take().filter(|wait_timeout| wait_timeout.ended_waits == waits.ended);
        if is_urgent && !waits.are_all {
            let wait_timeout = self.wait_timeout.insert(earlier.unwrap_or_else(|| {
                let ends = since.after(LONGEST_UNKNOWN_WAIT);
                Box::new(WaitTimeout { ends, alarm: Alarm::default(), ended_waits: waits.ended })
            }));
            if wait_timeout.alarm.poll_until(&shared.clock, wait_timeout.ends, cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
    }

    /// Whether a shutdown cancels the run. That cuts no call in half: either the run has done nothing but
    /// wait, or it waits for a slot that the queue may never get to free.
    #[inline]
    pub(super) fn is_cut_by_shutdown<K>(&self, shared: &Shared<K>) -> bool {
        self.rest.as_ref().is_some_and(|rest| {
            let is_stuck = rest.waits.include_slot && rest.waits.are_all;
            let has_only_waited = rest.is_suspended && !rest.waits.has_worked;
            (is_stuck && shared.closed.has_fired())
                || (has_only_waited && shared.halted.has_fired())
        })
    }
}

/// `step_aside` for an item, whose holder the queue does not poll.
pub(super) async fn step_item_aside<K: Send + 'static, F: Future>(
    shared: &Arc<Shared<K>>,
    run: RunId,
    at: &'static Location<'static>,
    future: F,
) -> F::Output {
    /// An item goes on when its wait is dropped, so it has to count again at once.
    struct ItemDriver<'a, K>(Driver, &'a Shared<K>);

    impl<K> Drop for ItemDriver<'_, K> {
        fn drop(&mut self) {
            if let Some(link) = self.0.context.link().filter(|_| self.0.rest.is_some()) {
                self.1.step(|inner, now| inner.state.return_to_work(link, now));
            }
        }
    }

    let (mut future, mut aside) = (pin!(future), Aside::default());
    let mut driver = ItemDriver(Driver::new(shared, run), shared);
    // The queue cannot see what an item's holder has done, and never cancels it.
    driver.0.enter(note_work);
    poll_fn(|cx| {
        let (driver, mut waits) = (&mut driver.0, None);
        if driver.is_resting() {
            ready!(driver.poll_worker(shared, cx));
        }
        let polled =
            driver.poll(cx, &mut waits, |cx| aside.poll(at, cx, |cx| future.as_mut().poll(cx)));
        if polled.is_pending() {
            driver.record_pending(shared, waits, cx);
        }
        polled
    })
    .await
}
