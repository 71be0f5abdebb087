//! Publishing, outside the mutex, what the state's metrics has counted under it.
//! `docs/monitoring.md` says what the series mean.

#[cfg(feature = "metrics")]
pub(crate) use super::series::Series;
#[cfg(not(feature = "metrics"))]
use crate::queue::state::Report;

/// An uninhabited type, so an `Option` of it takes no room and no branch.
#[cfg(not(feature = "metrics"))]
pub(crate) enum Series {}

#[cfg(not(feature = "metrics"))]
impl Series {
    pub(crate) fn register(_name: &str) -> Option<Self> {
        None
    }

    pub(crate) fn publish(&self, _report: &Report) {}

    pub(crate) fn withdraw(&self, _depth: usize) {}
}
