//! What a pending future is waiting for.

#[cfg(any(feature = "queue", feature = "limit"))]
use {
    super::{cause::Cause, holdup::Holdup},
    crate::collections::wait_list::WaiterId,
    std::sync::{Arc, Weak},
};

#[derive(Debug, Clone)]
pub(crate) enum Blocker {
    /// Such as `"a lock"`.
    Primitive(&'static str),
    /// A `KeyedNotify`, which may be waiting for another key's run as a limit can.
    Notification,
    /// A throttle or an adaptive limit, with what it is, such as `"throttle"`, and its name.
    #[cfg(any(feature = "queue", feature = "limit"))]
    Budget(&'static str, Option<Arc<str>>),
    /// A place in a limit's line.
    #[cfg(any(feature = "queue", feature = "limit"))]
    Line {
        line: Weak<dyn Line>,
        place: WaiterId,
        /// Only a later run of a slot's holder can end this wait. The queue then lets other keys start
        /// even if such waits hold every worker, and a shutdown cancels the run.
        needs_a_run: bool,
    },
}

#[cfg(any(feature = "queue", feature = "limit"))]
impl Blocker {
    pub(crate) fn needs_a_run(&self) -> bool {
        matches!(self, Self::Notification | Self::Line { needs_a_run: true, .. })
    }
}

/// A limit's line. Both take the limit's mutex, and give `None` for a place that waits no longer.
#[cfg(any(feature = "queue", feature = "limit"))]
pub(crate) trait Line: Send + Sync {
    fn holdup(&self, place: WaiterId) -> Option<Holdup>;
    /// The cause of the holdup, at a fraction of its cost.
    fn cause(&self, place: WaiterId) -> Option<Cause>;
}
