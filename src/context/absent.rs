//! The run context in a build that has only locks and batches, where there can be no run.

use std::task::{Context, Poll};

use crate::explain::blocker::Blocker;

pub(crate) fn is_set() -> bool {
    false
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
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        poll(cx)
    }
}
