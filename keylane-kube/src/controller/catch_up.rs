//! What a new owner asks the server, to learn which last runs are left to it.

use std::pin::pin;
use std::sync::Arc;

use futures::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use tokio::time::{Instant, sleep, timeout};

use super::Object;
use super::hand_over::{Census, revision_of};
use super::watch::{Watch, no_reply};
use crate::ObjectKey;

pub(super) struct CatchUp<'a, K> {
    /// One for each namespace, and at least one.
    pub watches: &'a [Watch<K>],
    /// The first page of a fresh list of the watched objects.
    pub list_params: ListParams,
    /// Replayed deletes would bypass the wrapper, which may leave objects out.
    pub is_wrapped: bool,
}

impl<K: Object> CatchUp<'_, K> {
    /// Tries for as long as a watch may fail.
    pub async fn census(&self, is_gained: impl Fn(&ObjectKey) -> bool) -> kube::Result<Census> {
        let began = Instant::now();
        let patience = self.watches[0].state.patience().unwrap_or_default();
        loop {
            match self.try_census(&is_gained).await {
                Err(_) if began.elapsed() < patience => sleep(patience / 5).await,
                outcome => return outcome,
            }
        }
    }

    /// Its revision is that of the first namespace's list. What existed then and is in no list is gone.
    async fn try_census(&self, is_gained: impl Fn(&ObjectKey) -> bool) -> kube::Result<Census> {
        let mut census = Census { revision: u64::MAX, ..Census::default() };
        for Watch { api, state } in self.watches {
            let (mut params, deadline) = (self.list_params.clone(), state.list_deadline());
            loop {
                let page = timeout(deadline, api.list_metadata(&params)).await;
                let page = page.map_err(|_| no_reply(deadline))??;
                census.objects.extend(page.iter().map(ObjectKey::of).filter(&is_gained));
                let revision = page.metadata.resource_version.and_then(|it| it.parse().ok());
                census.revision = census.revision.min(revision.unwrap_or_default());
                params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
                if params.continue_token.is_none() {
                    break;
                }
            }
        }
        Ok(census)
    }

    /// The deletes after the revision `note` that the store is past, oldest first, as far as the
    /// server still has them. It is asked only if our own watch has missed some: because it began
    /// later, or because a list hid them.
    pub async fn replay_deletes(&self, note: u64, list_hid_some: bool) -> Vec<Arc<K>> {
        let [Watch { api, state }] = self.watches else { return Vec::new() };
        let watched_from = state.watched_from.lock().filter(|_| !self.is_wrapped);
        let Some((_, until)) = watched_from.filter(|(first, _)| note < *first || list_hid_some)
        else {
            return Vec::new();
        };
        // The server sends its history at once, and does not say where that ends.
        let params = WatchParams {
            label_selector: self.list_params.label_selector.clone(),
            field_selector: self.list_params.field_selector.clone(),
            ..WatchParams::default().timeout(1)
        };
        let mut deleted = Vec::new();
        let replay = async {
            let mut events = pin!(api.watch(&params, &note.to_string()).await?);
            while let Some(event) = events.try_next().await? {
                let (object, is_delete) = match event {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
                    WatchEvent::Deleted(object) => (object, true),
                    WatchEvent::Bookmark(_) => continue,
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                };
                if revision_of(&object).is_none_or(|revision| revision > until) {
                    break;
                }
                deleted.extend(is_delete.then(|| Arc::new(object)));
            }
            Ok(())
        };
        let deadline = state.patience().unwrap_or_default();
        if let Err(error) =
            timeout(deadline, replay).await.unwrap_or_else(|_| Err(no_reply(deadline)))
        {
            tracing::info!(%error, "cannot learn of the deletes that this replica has missed");
        }
        deleted
    }
}
