//! An observer of the state machine. A [`Tally`] hears each event under the mutex, and
//! [`Series`] publishes its [`Report`] afterwards. `docs/monitoring.md` says what the series mean.

#[cfg(feature = "metrics")]
mod series;
mod tally;

#[cfg(feature = "metrics")]
pub(super) use self::series::Series;
pub(super) use self::tally::{Report, Tally};

/// Has no values, so an `Option` of it takes no room and no branch.
#[cfg(not(feature = "metrics"))]
pub(super) enum Series {}

#[cfg(not(feature = "metrics"))]
impl Series {
    pub(super) fn register(_name: &str) -> Option<Self> {
        None
    }

    pub(super) fn publish(&self, _report: &Report) {}

    pub(super) fn withdraw(&self, _depth: usize) {}
}
