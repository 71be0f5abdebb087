//! Bringing a limit's holders in line with what is really in flight.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::Instant;

use super::ledger::Change;
use super::{ClusterLimit, Holding, SlotName, checked};
use crate::replicas::Error;

/// The holders of a [`ClusterLimit`] from before the backend was asked what is in flight.
///
/// ```no_run
/// # use std::time::Duration;
/// # use keylane_kube::replicas::{ClusterLimit, Error};
/// # async fn list_provisioning() -> Vec<String> { Vec::new() }
/// # async fn example(limit: ClusterLimit) -> Result<(), Error> {
/// let listing = limit.begin_sync();
/// let in_flight = list_provisioning().await;
/// listing.finish(&in_flight, Duration::from_secs(30)).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a listing changes nothing until it is finished"]
pub struct ClusterListing {
    limit: ClusterLimit,
    began: Instant,
    holders: BTreeMap<String, Holding>,
}

impl ClusterListing {
    pub(super) fn new(limit: ClusterLimit) -> Self {
        let holders = limit.shared.holders.lock().clone();
        Self { limit, began: Instant::now(), holders }
    }

    /// Adopts the names `in_flight` that had no slot when the listing began. Frees every other slot
    /// that nobody has asked for since `grace` before then, by this replica's own watch.
    ///
    /// `grace` has to cover the time from an admission until the backend lists it. A name that was
    /// admitted, listed and released during the listing holds a slot again until the next one.
    ///
    /// # Errors
    ///
    /// As for [`ClusterLimit::admit`]. The changes may still be made later.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it goes on in the background.
    pub async fn finish<'a, N: SlotName + ?Sized + 'a>(
        self,
        in_flight: impl IntoIterator<Item = &'a N>,
        grace: Duration,
    ) -> Result<(), Error> {
        let listed = in_flight.into_iter().map(checked).collect::<Result<BTreeSet<_>, _>>()?;
        // Adoptions go first, so that no waiter gets a slot that one of them needs.
        let new = listed.iter().filter(|name| !self.holders.contains_key(*name));
        let adoptions = new.map(|name| (name, Change::Adopt));
        let unused = self.holders.iter().filter(|(name, holding)| {
            !listed.contains(*name) && self.began.duration_since(holding.since) >= grace
        });
        let releases = unused.map(|(name, holding)| (name, Change::Release(holding.stamp.clone())));
        let change = |(name, change): (&String, _)| self.limit.change(name.clone(), change);
        let changes: Vec<_> = adoptions.chain(releases).map(change).collect();
        try_join_all(changes).await.map(drop)
    }
}
