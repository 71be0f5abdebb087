//! A local copy of one family of Leases, fed by a watch and by the replies to our own requests.
//!
//! The two come in any order, so each is placed by its revision: no older version replaces a newer
//! one, and no reply brings back a Lease that the watch has seen deleted. A version keeps the time
//! at which it was first seen, since its expiry counts from then.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::format::Stored;

pub struct Cache {
    /// The name of the Lease that is a limit's or a roster's document.
    pub document_name: String,
    known: Mutex<Known>,
    /// Each of these two has one listener.
    pub document_changed: Notify,
    pub side_lease_changed: Notify,
}

#[derive(Default)]
struct Known {
    leases: BTreeMap<String, Cached>,
    /// Every write up to this revision is accounted for.
    watched_to: u64,
}

struct Cached {
    stored: Arc<Stored>,
    /// Cancelled when the Lease is deleted, or is left without a holder.
    vacated: CancellationToken,
}

impl Drop for Cached {
    fn drop(&mut self) {
        self.vacated.cancel();
    }
}

impl Cache {
    pub fn new(document_name: String) -> Self {
        let (known, document_changed, side_lease_changed) = Default::default();
        Self { document_name, known, document_changed, side_lease_changed }
    }

    pub fn get(&self, name: &str) -> Option<Arc<Stored>> {
        self.known.lock().leases.get(name).map(|cached| cached.stored.clone())
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Arc<Stored>> {
        self.known.lock().leases.values().map(|cached| cached.stored.clone()).collect()
    }

    /// In the order of their names.
    pub fn side_leases(&self) -> Vec<Arc<Stored>> {
        let known = self.known.lock();
        let side = known.leases.iter().filter(|(name, _)| self.is_side_lease(name));
        side.map(|(_, cached)| cached.stored.clone()).collect()
    }

    /// Its name ends in a small number, where that of a key ends in a hash.
    fn is_side_lease(&self, name: &str) -> bool {
        let suffix = name.strip_prefix(&self.document_name).and_then(|it| it.strip_prefix('.'));
        suffix.is_some_and(|suffix| suffix.parse::<u32>().is_ok())
    }

    /// The two ways in which a hold on this Lease can end.
    pub fn expiry_and_vacancy(&self, name: &str) -> Option<(Instant, CancellationToken)> {
        self.known.lock().leases.get(name).map(|it| (it.stored.expiry(), it.vacated.clone()))
    }

    pub fn watched_to(&self) -> u64 {
        self.known.lock().watched_to
    }

    /// Records a reply. Returns the same version as it was first seen.
    pub fn record_reply(&self, stored: Stored) -> Arc<Stored> {
        let mut known = self.known.lock();
        if let Some(cached) = known.leases.get(stored.name())
            && cached.stored.revision == stored.revision
        {
            return cached.stored.clone();
        }
        let stored = Arc::new(stored);
        // Otherwise the watch has been past this version, and may have seen it deleted.
        if stored.revision > known.watched_to {
            self.insert(&mut known, stored.clone());
        }
        stored
    }

    /// Records a watch event that is no delete. A bookmark has no Lease.
    pub fn record_event(&self, revision: u64, stored: Option<Stored>) {
        let mut known = self.known.lock();
        known.watched_to = known.watched_to.max(revision);
        if let Some(stored) = stored {
            self.insert(&mut known, Arc::new(stored));
        }
    }

    /// Forgets a Lease, unless a version newer than `last` is known.
    pub fn record_deleted(&self, last: &Stored) {
        let leases = &mut self.known.lock().leases;
        if leases.get(last.name()).is_some_and(|cached| cached.stored.revision <= last.revision) {
            leases.remove(last.name());
            self.announce(last.name());
        }
    }

    pub fn record_list(&self, listed: Vec<Stored>, revision: u64) {
        let mut known = self.known.lock();
        if revision < known.watched_to {
            // etcd was restored from a backup, and what we know never happened.
            known.leases.clear();
        }
        let current: BTreeMap<_, _> = listed.iter().map(|it| (it.name(), it.revision)).collect();
        known.leases.retain(|name, Cached { stored, .. }| {
            stored.revision > revision || current.get(&**name) == Some(&stored.revision)
        });
        for stored in listed {
            self.insert(&mut known, Arc::new(stored));
        }
        known.watched_to = revision;
        self.document_changed.notify_one();
    }

    /// Keeps the newer version, and of two equal ones the one seen first.
    fn insert(&self, known: &mut Known, stored: Arc<Stored>) {
        match known.leases.get_mut(stored.name()) {
            Some(cached) if cached.stored.revision >= stored.revision => return,
            Some(cached) if stored.holder().is_some() => cached.stored = stored.clone(),
            _ => {
                let cached = Cached { stored: stored.clone(), vacated: CancellationToken::new() };
                known.leases.insert(stored.name().to_owned(), cached);
            }
        }
        self.announce(stored.name());
    }

    fn announce(&self, name: &str) {
        if name == self.document_name {
            self.document_changed.notify_one();
        } else if self.is_side_lease(name) {
            self.side_lease_changed.notify_one();
        }
    }
}
