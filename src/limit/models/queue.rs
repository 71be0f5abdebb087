//! A queue's side of a link, which the models play by hand.

use std::num::NonZeroU32;

use crate::collections::wait_list::Wakeups;
use crate::context::{Cohort, Origin, RunContext, RunLink, Status};

pub(super) fn new_run(queue: u64, group: u32) -> RunLink {
    let origin = Origin {
        is_retry: false,
        began: Default::default(),
        usage: None,
        queue: None,
        run: NonZeroU32::MIN,
        cohort: Cohort { queue, group },
        standing: Default::default(),
        is_woken_by_wait: false,
    };
    RunLink::new(origin, Default::default())
}

/// Runs `code` as if its queue were polling it.
pub(super) fn within<R>(link: &RunLink, code: impl FnOnce() -> R) -> R {
    RunContext::of_parked_key(link.clone()).enter(code)
}

pub(super) fn tell(link: &RunLink, status: Status) {
    link.set_status(status, &mut Wakeups::default());
}
