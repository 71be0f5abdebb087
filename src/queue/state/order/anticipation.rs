//! Keeping the last free worker for a tenant that is about to want it again.
//!
//! A throttle wakes a tenant's backlog one run at a time, so between two of them the tenant seems to want no
//! worker. If a tenant with far slower runs took it each time, the quick one would get one short run for each
//! long one, whatever its share. Disk schedulers know this as deceptive idleness.
//!
//! So the worker stays idle for a small part of the run that would take it. The quick tenant is charged for that
//! time, and is anticipated only while it is behind, so it never gets more than its share.

use std::time::Duration;

use crate::Priority;
use crate::queue::store::TenantId;
use crate::time::Tick;

/// A tenant counts as slow beside another if its runs take more than so many times as long.
const SLOW: u32 = 4;
/// A worker idles for at most this part of the run that it is kept from.
const PARTS_OF_A_RUN: u32 = 8;
const LONGEST: Duration = Duration::from_secs(10);

/// The tenant has given up a worker, and has runs that wait at a budget.
#[derive(Clone, Copy)]
pub(super) struct Anticipation {
    pub(super) level: Priority,
    pub(super) tenant: TenantId,
    /// What its runs take.
    pub(super) estimate: Duration,
    pub(super) since: Tick,
    /// From when and until when a worker is being kept from a rival.
    pub(super) idle: Option<(Tick, Tick)>,
}

impl Anticipation {
    /// Until when it keeps a worker from a tenant whose runs take this long.
    pub(super) fn ends_for(&self, rival: Duration) -> Tick {
        self.since.after(if self.is_slow(rival) {
            (rival / PARTS_OF_A_RUN).min(LONGEST)
        } else {
            Duration::ZERO
        })
    }

    /// Whether a tenant whose runs take this long may be anticipated in its place.
    pub(super) fn yields_to(&self, other: Duration, now: Tick) -> bool {
        !self.is_slow(other) || self.since.after(LONGEST) <= now
    }

    fn is_slow(&self, other: Duration) -> bool {
        other > self.estimate.saturating_mul(SLOW)
    }
}
