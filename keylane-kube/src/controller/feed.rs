//! Feeds the watch's events to the tracker, and starts the watch afresh when asked.

use std::sync::Arc;

use futures::StreamExt;
use kube::runtime::watcher::Event;
use tokio::sync::{Notify, watch};

use super::Object;
use super::tracker::{Intake, Tracker};
use super::watch::{Health, Source, WatchErrors};

pub(super) struct Feed {
    pub health: Arc<Health>,
    /// Whether the present watch has got to the end of a list.
    listed: watch::Sender<bool>,
    restart: Notify,
}

impl Feed {
    pub fn new(health: Arc<Health>) -> Self {
        Self { health, listed: watch::Sender::new(false), restart: Notify::new() }
    }

    /// Returns if the stream ends, which only a wrapped one can.
    pub async fn run<K: Object>(
        &self,
        tracker: &Tracker<K>,
        mut source: Source<K>,
        mut intake: Intake<K>,
    ) {
        let dyntype = tracker.objects.dyntype();
        let errors = WatchErrors::new(K::kind(dyntype), "own");
        loop {
            let mut events = source.watch(&self.health, dyntype);
            let follow = async {
                while let Some(event) = events.next().await {
                    let ends_list = matches!(event, Ok(Event::InitDone));
                    match event {
                        Ok(event) => tracker.apply(&mut intake, event),
                        Err(error) => errors.report(&error),
                    }
                    if ends_list {
                        self.listed.send_replace(true);
                    }
                    // A stream that is always ready must not starve the rest of the task.
                    tokio::task::coop::consume_budget().await;
                }
            };
            tokio::select! {
                // The old watch must not end a list that `list_afresh` takes for its own.
                biased;
                () = self.restart.notified() => {}
                // So that a request is never taken for the date of a list that ends after it.
                () = self.date_lists(tracker), if tracker.hand_over.is_some() => {}
                () = follow => return,
            }
        }
    }

    /// kube's watcher tells the revision of a list only to the server, in its next request.
    async fn date_lists<K: Object>(&self, tracker: &Tracker<K>) {
        while let Some(hand_over) = &tracker.hand_over {
            self.health.requested.notified().await;
            if let Some((_, latest)) = *self.health.watched_from.lock() {
                hand_over.lock().date_list(latest);
            }
        }
    }

    pub async fn until_listed(&self) {
        _ = self.listed.subscribe().wait_for(|listed| *listed).await;
    }

    /// Waits until the store has a list that began after the call. Call it in the task of `run`.
    pub async fn list_afresh(&self) {
        self.listed.send_replace(false);
        self.restart.notify_one();
        self.until_listed().await;
    }
}
