//! The thread's context, and how a queue polls in it.
//!
//! A run that never waits on this crate costs two swaps for each poll. The link, the frame and the
//! relays are made at its first wait. No user code runs while the context is borrowed.

use std::any::Any;
use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::link::{Queue, RunLink, WaitSite};
use super::relay::{KeepWorker, Parent, Relay, Role};
use crate::collections::addressed_map::Address;
use crate::collections::wait_list::WaiterId;

/// It is empty when its thread ends. Without a destructor, a look at it needs no check for one.
type Slot = ManuallyDrop<RefCell<Option<Current>>>;

#[cfg(not(test))]
thread_local!(static CURRENT: Slot = const { ManuallyDrop::new(RefCell::new(None)) });
#[cfg(test)]
loom::thread_local!(static CURRENT: Slot = ManuallyDrop::new(RefCell::new(None)));

pub(super) struct Current {
    /// `None` for a parked future, which has no run and must not keep its queue alive.
    pub(super) queue: Option<Arc<dyn Queue>>,
    run: NonZeroU32,
    /// Whether the run has done anything but wait.
    has_worked: bool,
    /// The address of the waker that the innermost scope is being polled with. A future that is given
    /// another one is inside a combinator that has wakers of its own.
    pub(super) scope_waker: usize,
    pub(super) frame: Option<Box<Frame>>,
}

/// What is recorded of a run's waits. A *scope* is the handler, or a `step_aside` or a call within it.
pub(super) struct Frame {
    pub(super) link: RunLink,
    /// Whom the innermost scope's waker wakes besides the run.
    pub(super) scope_parent: Parent,
    pub(super) scope_is_aside: bool,
    /// The wait that was last found pending.
    pub(super) site: WaitSite,
    /// What the present poll has found.
    pub(super) has_stepped_aside: bool,
    /// Whether the wait that is being polled has asked the run to keep its worker.
    pub(super) keeps_worker: Option<KeepWorker>,
    /// Rises whenever a wait is polled and is pending.
    pub(super) waits_seen: u32,
    /// Set while the run drops the future that its key was parked on.
    pub(super) successor: Option<Successor>,
    /// Set while it does so for a permit: the limit's address, and the permit once that has been handed over.
    pub(super) wanted_permit: Option<(usize, Option<Box<dyn Any + Send + Sync>>)>,
}

/// A run's wait for one key of a lock.
#[derive(Clone, Copy)]
pub(crate) struct Successor {
    /// The address of the lock's table, and the lane's within that.
    pub(crate) lane: (usize, Address),
    pub(crate) waiter: WaiterId,
    pub(crate) permits: usize,
}

impl Frame {
    fn new(link: RunLink) -> Box<Self> {
        Box::new(Self {
            link,
            scope_parent: None,
            scope_is_aside: false,
            site: WaitSite::default(),
            has_stepped_aside: false,
            keeps_worker: None,
            waits_seen: 0,
            successor: None,
            wanted_permit: None,
        })
    }

    fn has_waits(&self) -> bool {
        let pending = self.link.pending();
        (self.has_stepped_aside && pending.calls == 0)
            || pending.plain_waits + pending.aside_waits > 0
    }
}

impl Current {
    pub(super) fn frame(&mut self) -> &mut Frame {
        let link = || self.queue.clone().expect("a parked future has a frame").link(self.run);
        self.frame.get_or_insert_with(|| Frame::new(link()))
    }
}

#[inline]
pub(super) fn with_current<R>(use_it: impl FnOnce(&mut Current) -> R) -> Option<R> {
    if !cfg!(feature = "queue") {
        return None;
    }
    CURRENT.try_with(|current| current.borrow_mut().as_mut().map(use_it)).ok()?
}

/// Whether a queue is polling the caller.
#[inline]
pub(crate) fn is_set() -> bool {
    with_current(|_| ()).is_some()
}

/// The link of the run, or of the parked key, that this thread is polling. The first call of a run takes
/// its queue's mutex, and wakes nobody.
#[inline]
pub(crate) fn run_link() -> Option<RunLink> {
    with_current(|current| current.frame().link.clone())
}

/// The run that this thread is polling and its queue, if that has an adaptive concurrency.
pub(crate) fn adaptive_run() -> Option<(Arc<dyn Queue>, RunLink)> {
    with_current(|current| {
        let queue = current.queue.as_ref().filter(|queue| queue.is_adaptive())?.clone();
        Some((queue, current.frame().link.clone()))
    })?
}

/// Whether the reply at this address cannot come before the end of the run that this thread is polling.
pub(crate) fn holds_up_reply(reply: usize) -> bool {
    let run = with_current(|current| Some((current.queue.clone()?, current.run))).flatten();
    run.is_some_and(|(queue, run)| queue.holds_up_reply(run, reply))
}

/// Says that the run is making a call, so that `close` lets it finish.
#[inline]
pub(crate) fn note_work() {
    with_current(|current| current.has_worked = true);
}

/// What a pending run that waits on this crate is doing.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Waits {
    /// It waits for nothing else, so it has no call in flight.
    pub(crate) are_all: bool,
    /// That is only presumed, since the queue has waited long enough for whatever else it waits for.
    pub(crate) has_timed_out: bool,
    /// It waits for nothing else, and has asked to lend its worker meanwhile.
    pub(crate) lend_worker: bool,
    /// It would lend its worker, if one of them had not asked to keep it.
    pub(crate) are_aside: bool,
    /// One of them has asked to keep the worker, and ends at a set time, whatever other runs do.
    pub(crate) keep_worker_briefly: bool,
    /// One of them is for a slot that only another key's run can free.
    pub(crate) include_slot: bool,
    /// The run has done anything but wait so far.
    pub(crate) has_worked: bool,
    /// Changes whenever a wait of the run's has been woken.
    pub(crate) ended: u32,
}

/// The context of one run, or of one parked future. It is empty only while it is entered.
pub(crate) struct RunContext(Option<Current>);

impl RunContext {
    #[inline]
    pub(crate) fn of_run(queue: Arc<dyn Queue>, run: NonZeroU32) -> Self {
        let queue = Some(queue);
        Self(Some(Current { queue, run, has_worked: false, scope_waker: 0, frame: None }))
    }

    pub(crate) fn of_parked_key(link: RunLink) -> Self {
        let (run, frame) = (link.origin().run, Some(Frame::new(link)));
        Self(Some(Current { queue: None, run, has_worked: false, scope_waker: 0, frame }))
    }

    /// Makes this the context of the queue's next run in the same task.
    #[inline]
    pub(crate) fn restart(&mut self, run: NonZeroU32) {
        if let Some(current) = &mut self.0 {
            (current.run, current.has_worked, current.frame) = (run, false, None);
        }
    }

    #[inline]
    pub(crate) fn link(&self) -> Option<&RunLink> {
        Some(&self.0.as_ref()?.frame.as_ref()?.link)
    }

    /// Makes this the thread's context during `code`.
    #[inline(always)]
    pub(crate) fn enter<R>(&mut self, code: impl FnOnce() -> R) -> R {
        struct Entered<'a>(&'a mut Option<Current>);

        impl Entered<'_> {
            #[inline(always)]
            fn swap(&mut self) {
                let _ = CURRENT.try_with(|current| mem::swap(&mut *current.borrow_mut(), self.0));
            }
        }

        impl Drop for Entered<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.swap();
            }
        }

        let mut entered = Entered(&mut self.0);
        entered.swap();
        code()
    }

    #[inline(always)]
    fn poll_once<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if let Some(current) = &mut self.0 {
            current.scope_waker = cx.waker().data().addr();
        }
        self.enter(|| poll(cx))
    }

    /// Polls a parked future, and notes what it waits for.
    pub(crate) fn poll_parked<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let polled = self.poll_once(cx, poll);
        let frame = self.current().frame();
        frame.link.set_site(mem::take(&mut frame.site));
        polled
    }

    /// Polls a run's handler. If that is pending and waits on this crate, `waits` says how.
    #[inline(always)]
    pub(crate) fn poll_run<T>(
        &mut self,
        cx: &mut Context<'_>,
        waits: &mut Option<Waits>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let mut polls_left = 2;
        if self.link().is_none() {
            let polled = self.poll_once(cx, &mut poll);
            if polled.is_ready() {
                return polled;
            }
            let current = self.current();
            if !current.frame.as_ref().is_some_and(|frame| frame.has_waits()) {
                current.has_worked = true;
                return polled;
            }
            polls_left = 1;
        }
        self.poll_with_fresh_wakers(polls_left, waits, &mut poll)
    }

    /// A waker can also be kept by a future that ended or was dropped during the poll, as the loser of a
    /// `select!` is. That one cannot take a second fresh waker, so a second poll tells them apart.
    #[inline(never)]
    fn poll_with_fresh_wakers<T>(
        &mut self,
        polls: usize,
        waits: &mut Option<Waits>,
        poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let link = self.current().frame().link.clone();
        let (mut has_call, mut has_waits) = (true, true);
        for _ in 0..polls {
            let frame = self.current().frame();
            frame.has_stepped_aside = false;
            link.begin_poll();
            let mut relay = Relay::new(link.clone(), None, Role::Work);
            let polled =
                self.poll_once(&mut Context::from_waker(&relay.clone().into()), &mut *poll);
            if polled.is_ready() {
                return polled;
            }
            has_call = relay.is_kept() || link.pending().calls > 0;
            // A call that is answered between the two polls has been made all the same.
            self.current().has_worked |= has_call;
            has_waits = self.current().frame().has_waits();
            if !(has_call && has_waits) {
                break;
            }
        }

        let current = self.current();
        if has_waits {
            let (has_worked, frame, pending) =
                (current.has_worked, current.frame(), link.pending());
            let keeps_worker = pending.keeping_worker > 0;
            link.set_site(WaitSite { keeps_worker, ..frame.site.clone() });
            let are_aside = !has_call && frame.has_stepped_aside && pending.plain_waits == 0;
            *waits = Some(Waits {
                are_all: !has_call,
                has_timed_out: false,
                lend_worker: are_aside && !keeps_worker,
                are_aside,
                keep_worker_briefly: pending.keeping_worker_briefly > 0,
                include_slot: pending.slot_waits > 0,
                has_worked,
                ended: pending.ended_waits,
            });
        }
        Poll::Pending
    }

    #[inline]
    fn current(&mut self) -> &mut Current {
        self.0.as_mut().expect("the context is not entered")
    }
}

/// Where a wake-up of the future that is being polled with `waker` has to go, if a run is polling it.
pub(super) struct Route {
    pub(super) link: RunLink,
    pub(super) parent: Parent,
    pub(super) is_aside: bool,
}

impl Route {
    pub(super) fn of(waker: &Waker) -> Option<Self> {
        let (mut route, is_direct) = with_current(|current| {
            current.queue.as_ref()?;
            let is_direct = current.scope_waker == waker.data().addr();
            let frame = current.frame();
            let (link, is_aside) = (frame.link.clone(), frame.scope_is_aside);
            let parent = is_direct.then(|| frame.scope_parent.clone()).flatten();
            Some((Self { link, parent, is_aside }, is_direct))
        })??;
        if !is_direct {
            route.parent = Some(Arc::new(waker.clone()));
        }
        Some(route)
    }

    /// Polls with `relay`, as the innermost scope. The waits inside it then take this route as well,
    /// and leave the relay to whoever else wants it.
    pub(super) fn poll_in_scope<T>(
        self,
        relay: &Arc<Relay>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        struct Scope(usize, Parent, bool);

        impl Scope {
            fn swap(&mut self) {
                with_current(|current| {
                    mem::swap(&mut current.scope_waker, &mut self.0);
                    mem::swap(&mut current.frame().scope_parent, &mut self.1);
                    mem::swap(&mut current.frame().scope_is_aside, &mut self.2);
                });
            }
        }

        impl Drop for Scope {
            fn drop(&mut self) {
                self.swap();
            }
        }

        let waker = Waker::from(relay.clone());
        let mut scope = Scope(waker.data().addr(), self.parent, self.is_aside);
        scope.swap();
        poll(&mut Context::from_waker(&waker))
    }
}
