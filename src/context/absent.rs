//! The run context in a build that has only locks and batches, where there can be no run.

use std::task::{Context, Poll, Waker};

use crate::collections::addressed_map::Address;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::explain::blocker::Blocker;

pub(crate) fn is_set() -> bool {
    false
}

pub(crate) fn poll_passive<T>(
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    poll(cx)
}

pub(crate) enum RunLink {}

impl RunLink {
    pub(crate) fn has_timed_out(&self) -> bool {
        match *self {}
    }
}

pub(crate) fn run_link() -> Option<RunLink> {
    None
}

#[derive(Default)]
pub(crate) struct LockClaims(());

impl LockClaims {
    pub(crate) fn note(&mut self, _: WaiterId, run: RunLink, _: bool, _: &mut Wakeups) {
        match run {}
    }

    pub(crate) fn grant(&mut self, _: WaiterId) {}

    pub(crate) fn end(&mut self, _: WaiterId) {}

    pub(crate) fn pass_on(&mut self, _: &mut Wakeups) {}
}

pub(crate) struct Successor {
    pub(crate) lane: (usize, Address),
    pub(crate) waiter: WaiterId,
    pub(crate) permits: usize,
}

pub(crate) fn follows_parked_future() -> bool {
    false
}

pub(crate) fn take_over(_: Successor, _will_wait: bool) -> bool {
    false
}

pub(crate) fn successor() -> Option<Successor> {
    None
}

pub(crate) fn note_work() {}

pub(crate) fn poll_wait<T>(
    cx: &mut Context<'_>,
    _blocker: impl FnOnce() -> Blocker,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    poll(cx)
}

#[derive(Default)]
pub(crate) struct Call(());

impl Call {
    pub(crate) fn poll_with<T>(
        &mut self,
        waker: &Waker,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        poll(&mut Context::from_waker(waker))
    }

    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        poll(cx)
    }
}
