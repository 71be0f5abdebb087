//! What a step leaves for its caller to drop once the mutex is released, since that may run user code.

use crate::collections::wait_list::Wakeups;
use crate::context::{RunLink, Status};

/// They are dropped in the order in which they came.
#[derive(Default)]
pub(crate) struct Discards(Vec<Discard>);

/// The first two are too common to be boxed.
#[expect(dead_code, reason = "the values are there to be dropped")]
enum Discard {
    Wakeups(Wakeups),
    Link(EndedLink),
    Other(Box<dyn Send>),
}

/// The link of a run that has ended. Dropping it gives up the link's places, and wakes their limits.
pub(super) struct EndedLink(pub(super) RunLink);

impl Drop for EndedLink {
    fn drop(&mut self) {
        self.0.set_status(Status::Gone, &mut Wakeups::default());
    }
}

impl Discards {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, value: Box<dyn Send>) {
        self.0.push(Discard::Other(value));
    }

    #[inline]
    pub(super) fn extend(&mut self, value: Option<Box<dyn Send>>) {
        value.into_iter().for_each(|value| self.push(value));
    }

    pub(super) fn end_link(&mut self, link: EndedLink) {
        self.0.push(Discard::Link(link));
    }

    #[inline]
    pub(super) fn wake(&mut self, gather: impl FnOnce(&mut Wakeups)) {
        let mut wakeups = Wakeups::default();
        gather(&mut wakeups);
        if !wakeups.is_empty() {
            self.0.push(Discard::Wakeups(wakeups));
        }
    }
}
