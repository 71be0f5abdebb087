//! Bringing a limit's holders in line with what is really in flight.

use std::collections::BTreeSet;
use std::time::Duration;

use super::handle::ClusterLimit;
use super::holders::Holders;
use super::name::{SlotName, checked};
use super::releases::Mark;
use crate::replicas::Error;
use crate::replicas::protocol::ledger::Change;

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
    began: Mark,
    holders: Holders,
}

impl ClusterLimit {
    /// Starts to bring the holders in line with the backend. Call it before asking the backend what
    /// is in flight. A controller does this for the limits that it is given.
    pub fn begin_sync(&self) -> ClusterListing {
        let holders = self.shared.holders.lock().clone();
        ClusterListing { limit: self.clone(), began: self.shared.releases.lock().mark(), holders }
    }
}

impl ClusterListing {
    /// Adopts the names `in_flight` that had no slot when the listing began. Frees every other slot
    /// that nobody has asked for since `grace` before then, by this replica's own watch.
    ///
    /// `grace` has to cover the time from an admission until the backend lists it, and from a release
    /// until it no longer does. A name is not adopted if, since `grace` before the listing began, this
    /// handle or a clone has released it, or has seen another replica free its slot.
    ///
    /// # Errors
    ///
    /// As for [`ClusterLimit::admit`]. If the Lease has no room for the names, nothing changes.
    /// After any other error, the changes may still be made later.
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
        let released = self.limit.shared.releases.lock().since(self.began, grace);
        let new = listed.difference(&released).filter(|name| !self.holders.contains_key(*name));
        let adoptions = new.map(|name| (name, Change::Adopt));
        let unused = self.holders.iter().filter(|(name, holding)| {
            !listed.contains(*name) && self.began.at.duration_since(holding.stamped_since) >= grace
        });
        let releases = unused.map(|(name, holding)| (name, Change::Release(holding.stamp.clone())));
        // The releases make room for the adoptions.
        let changes = releases.chain(adoptions).map(|(name, change)| (name.clone(), change));
        let changes: Vec<_> = changes.collect();
        if changes.is_empty() { Ok(()) } else { self.limit.edit(changes).await.map(drop) }
    }
}
