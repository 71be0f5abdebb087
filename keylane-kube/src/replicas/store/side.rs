//! Side Leases, through which a replica reaches the others without winning a race.
//!
//! A shared Lease takes one write per round trip, and the nearest replica wins it. A side Lease has a
//! single writer, so a post never has to wait. Safety does not depend on them: a post may be lost,
//! overwritten or read late.
//!
//! They are numbered, and one that is out of use is taken over. So there are never many more than
//! twice the replicas, even for a limit or shards, whose Role need not allow deletes. A lock deletes its own,
//! since it leaves no other Lease behind.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::Store;
use super::format::{Contents, Stored};
use crate::replicas::Error;
use crate::replicas::protocol::Post;

/// How many numbers are tried for one post, when other replicas pick the same.
const TRIES: usize = 3;

pub struct SideLeases<T> {
    holder: String,
    /// By the Lease's revision, so each version is parsed once.
    posts: BTreeMap<u64, Post<T>>,
    /// After a refusal, as by a Role that does not name these Leases.
    suspended_until: Instant,
}

impl<T: Serialize + DeserializeOwned> SideLeases<T> {
    pub fn new(holder: String) -> Self {
        Self { holder, posts: BTreeMap::new(), suspended_until: Instant::now() }
    }

    /// The posts that have not expired, ours too, in the order in which they were written.
    pub fn read(&mut self, store: &Store) -> Vec<&Post<T>> {
        let mut earlier = std::mem::take(&mut self.posts);
        for stored in in_use(store) {
            let parse = || {
                let (by, body) = (stored.holder()?.to_owned(), stored.data().ok()?);
                Some(Post { by, revision: stored.revision, seen: stored.seen, body })
            };
            let post = earlier.remove(&stored.revision).or_else(parse);
            self.posts.extend(post.map(|post| (post.revision, post)));
        }
        self.posts.values().collect()
    }

    pub fn can_post(&self) -> bool {
        self.suspended_until <= Instant::now()
    }

    /// Replaces this replica's post. False if that may have failed.
    pub async fn post(&mut self, store: &Store, body: &T) -> bool {
        let written = async {
            for _ in 0..TRIES {
                let name = self.pick_name(store);
                let base = store.get(&name);
                base.as_ref().map(|base| store.family.check(base)).transpose()?;
                let contents = Contents::new(body).held_by(&self.holder, store.timing);
                if store.swap(&name, base.as_deref(), contents).await?.is_some() {
                    return Ok(true);
                }
                if store.get(&name).map(|it| it.revision) == base.map(|it| it.revision) {
                    store.fetch(&name).await?;
                }
            }
            Ok::<_, Error>(false)
        };
        written.await.unwrap_or_else(|error| {
            tracing::warn!(%error, "could not write a side Lease, so a slow replica may starve");
            if !error.is_transient() {
                self.suspended_until = Instant::now() + 4 * store.timing.lease;
            }
            false
        })
    }

    /// Deletes this replica's side Lease, if it has one. After a failure that is left to expire.
    pub async fn delete_ours(&self, store: &Store) {
        if let Some(ours) = self.ours(store)
            && let Err(error) = store.delete(&ours).await
        {
            tracing::warn!(%error, "could not delete a side Lease");
        }
    }

    fn ours(&self, store: &Store) -> Option<Arc<Stored>> {
        store.watch.cache.side_leases().into_iter().find(|it| it.holder() == Some(&self.holder))
    }

    /// The Lease that we wrote last, or else one of the lowest numbers that are not in use.
    fn pick_name(&self, store: &Store) -> String {
        if let Some(ours) = self.ours(store) {
            return ours.name().to_owned();
        }
        let taken: Vec<_> = in_use(store).collect();
        let names = (0..).map(|number: usize| format!("{}.{number}", store.family.lease_name()));
        let mut free = names.filter(|name| taken.iter().all(|stored| stored.name() != name));
        // At random, because replicas that start together all pick at once.
        free.nth(fastrand::usize(..taken.len() + 4)).expect("the numbers do not end")
    }
}

/// A post that was there before we looked may be of any age, so it does not count.
fn in_use(store: &Store) -> impl Iterator<Item = Arc<Stored>> {
    let (opened_at, now) = (store.opened_at, Instant::now());
    store
        .watch
        .cache
        .side_leases()
        .into_iter()
        .filter(move |it| it.revision > opened_at && it.expiry() > now)
}
