//! What a new owner asks the server, to learn which last runs are left to it.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::hand_over::FreshList;
use super::replay::replay;
use crate::ObjectKey;
use crate::controller::object::{Object, revision_of};
use crate::controller::source::Feed;
use crate::controller::watch::Watch;

/// Tries for as long as a watch may fail. `feed` must have one.
pub async fn take<K: Object>(
    feed: &Feed<K>,
    is_gained: impl Fn(&ObjectKey) -> bool,
) -> kube::Result<FreshList> {
    let began = Instant::now();
    let max_wait = feed.watches[0].state.max_wait().unwrap_or_default();
    loop {
        match try_once(feed, &is_gained).await {
            Err(_) if began.elapsed() < max_wait => sleep(max_wait / 5).await,
            outcome => return outcome,
        }
    }
}

/// Its revision is that of the first namespace's list. What existed then and is in no list is gone.
async fn try_once<K: Object>(
    feed: &Feed<K>,
    is_gained: impl Fn(&ObjectKey) -> bool,
) -> kube::Result<FreshList> {
    let mut fresh_list = FreshList { revision: u64::MAX, ..FreshList::default() };
    for Watch { collection, state } in &feed.watches {
        if state.progress.owed().is_some() {
            fresh_list.left_behind.push(state.clone());
            continue;
        }
        let listing = collection.list(state.list_deadline()).await?;
        fresh_list.objects.extend(listing.objects.into_iter().map(|it| it.key).filter(&is_gained));
        fresh_list.revision = fresh_list.revision.min(listing.revision.unwrap_or_default());
    }
    Ok(fresh_list)
}

/// Those objects that one try shows to exist. A namespace that fails, or takes over `deadline`,
/// adds none.
pub async fn existing<K: Object>(
    feed: &Feed<K>,
    deadline: Duration,
    is_gained: impl Fn(&ObjectKey) -> bool,
) -> HashSet<ObjectKey> {
    let lists = feed.watches.iter().map(|it| timeout(deadline, it.collection.list(deadline)));
    let listings = join_all(lists).await.into_iter().flatten().flatten();
    listings.flat_map(|it| it.objects).map(|it| it.key).filter(is_gained).collect()
}

/// The deletes after the revision `watermark` that the store is past, oldest first, as far as the
/// server still has them. It is asked only if our own watch has missed some: because it began
/// later, or because a list hid them.
pub async fn replay_deletes<K: Object>(
    feed: &Feed<K>,
    watermark: u64,
    list_hid_some: bool,
) -> Vec<Arc<K>> {
    let [Watch { collection, state }] = &feed.watches[..] else {
        return Vec::new();
    };
    // The events would bypass a wrapper.
    let watched_from = state.watched_from.lock().filter(|_| !feed.is_wrapped());
    let Some((_, until)) = watched_from.filter(|(first, _)| watermark < *first || list_hid_some)
    else {
        return Vec::new();
    };
    let mut deleted = Vec::new();
    let deadline = state.max_wait().unwrap_or_default();
    replay(collection, watermark, deadline, |object: K, is_delete| {
        if revision_of(&object).is_none_or(|revision| revision > until) {
            return ControlFlow::Break(());
        }
        deleted.extend(is_delete.then(|| Arc::new(object)));
        ControlFlow::Continue(())
    })
    .await;
    deleted
}
