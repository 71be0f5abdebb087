//! The list-and-watch loop that fills the cache.
//!
//! kube's `watcher` does not tell the revision of a list, without which its events cannot be put in
//! order with the replies to our own requests.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::api::WatchEvent;
use tokio::time::{Instant, sleep, timeout};

use super::api::{Leases, WATCH_SECONDS};
use super::cache::Cache;
use super::format::{Stored, parse_revision};
use crate::replicas::Error;

pub struct LeaseWatch {
    pub leases: Leases,
    pub cache: Cache,
}

impl LeaseWatch {
    /// Goes on from the first list, for ever.
    pub async fn follow(&self) {
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let mut outcome = self.watch(&mut failures).await;
            if outcome.is_ok() && began.elapsed() < Duration::from_secs(1) {
                self.back_off(&mut failures).await;
            }
            while let Err(error) = outcome {
                tracing::warn!(%error, family = self.cache.document_name, "listing Leases again");
                self.back_off(&mut failures).await;
                outcome = self.list().await;
            }
        }
    }

    async fn back_off(&self, failures: &mut u32) {
        _ = timeout(self.leases.timing.backoff(*failures), self.leases.recovered.notified()).await;
        *failures = failures.saturating_add(1);
    }

    pub async fn list(&self) -> Result<(), Error> {
        let list = self.leases.list().await?;
        let revision = parse_revision(&self.cache.document_name, list.metadata.resource_version)?;
        let listed = list.items.into_iter().map(Stored::new).collect::<Result<_, _>>()?;
        self.cache.record_list(listed, revision);
        Ok(())
    }

    /// Applies the events of one watch, until the server ends it or should have. Clears `failures`
    /// once the watch has shown that it works.
    async fn watch(&self, failures: &mut u32) -> Result<(), Error> {
        let events = self.leases.watch(self.cache.watched_to()).await?;
        let opened = Instant::now();
        let overdue = sleep(Duration::from_secs(u64::from(WATCH_SECONDS) + 5));
        let mut events = pin!(events.take_until(overdue));
        loop {
            let event = events.next().await;
            if opened.elapsed() >= Duration::from_secs(1) {
                *failures = 0;
            }
            match event.transpose().map_err(|error| self.leases.error("watch", error))? {
                Some(WatchEvent::Added(lease) | WatchEvent::Modified(lease)) => {
                    let stored = Stored::new(lease)?;
                    self.cache.record_event(stored.revision, Some(stored));
                }
                Some(WatchEvent::Deleted(lease)) => {
                    let last = Stored::new(lease)?;
                    self.cache.record_event(last.revision, None);
                    self.cache.record_deleted(&last);
                }
                Some(WatchEvent::Bookmark(mark)) => {
                    let version = Some(mark.metadata.resource_version);
                    self.cache
                        .record_event(parse_revision(&self.cache.document_name, version)?, None);
                }
                Some(WatchEvent::Error(status)) => {
                    return Err(self.leases.error("watch", kube::Error::Api(status)));
                }
                None => return Ok(()),
            }
        }
    }
}
