//! The events of one watch.

use std::collections::VecDeque;
use std::ops::Bound;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::ApiServer;
use super::request::{Refusal, Request};
use super::selector::Selector;
use super::storage::{Version, Write};

pub(super) struct Watch<'a> {
    server: &'a ApiServer,
    request: &'a Request,
    selector: Selector,
    /// Every write up to this revision has been sent, or is in `backlog`.
    position: u64,
    backlog: VecDeque<String>,
    /// When the server ends the watch. `None` once it has.
    ends: Option<Instant>,
}

impl<'a> Watch<'a> {
    /// `lag` is how far the server's cache is behind.
    pub fn open(
        server: &'a ApiServer,
        request: &'a Request,
        lag: Duration,
    ) -> Result<Self, Refusal> {
        let seconds = request.number("timeoutSeconds")?.filter(|seconds| *seconds > 0);
        let ends = Some(Instant::now() + Duration::from_secs(seconds.unwrap_or(1800)));
        let (selector, backlog) = (Selector::of(request)?, VecDeque::new());
        let position = request.number("resourceVersion")?.unwrap_or(0);
        let mut watch = Self { server, request, selector, position, backlog, ends };

        let mut storage = server.0.storage.lock();
        let is_streaming_list = request.param("sendInitialEvents").is_some();
        if position == 0 || is_streaming_list {
            watch.position = storage.revision_for(request, lag);
            let collection = storage.of(request);
            let objects = collection.objects_at(
                watch.position,
                &watch.selector,
                Bound::Unbounded,
                usize::MAX,
            );
            watch
                .backlog
                .extend(objects.into_iter().map(|(_, version)| line("ADDED", &version.json)));
            if is_streaming_list {
                watch.push_bookmark(json!({"k8s.io/initial-events-end": "true"}));
            }
        } else if let Err(gone) = storage.check_kept(position) {
            watch.backlog.push_back(line("ERROR", &gone.status()));
            watch.ends = None;
        }
        Ok(watch)
    }

    /// The next line of the stream, and when the server sent it.
    pub async fn next(&mut self) -> Option<(String, Instant)> {
        loop {
            if let Some(line) = self.backlog.pop_front() {
                return Some((line, Instant::now()));
            }
            let ends = self.ends?;
            let written = {
                let mut storage = self.server.0.storage.lock();
                let newest = storage.revision;
                let collection = storage.of(self.request);
                for write in collection.writes_after(self.position) {
                    self.position = write.after.revision;
                    if let Some(line) = self.event_for(write) {
                        return (write.at < ends).then_some((line, write.at));
                    }
                }
                self.position = self.position.max(newest);
                collection.written.clone().notified_owned()
            };
            if Instant::now() < ends {
                _ = tokio::time::timeout_at(ends, written).await;
            } else {
                self.ends = None;
                if self.request.param("allowWatchBookmarks").is_some() {
                    self.push_bookmark(json!({}));
                }
            }
        }
    }

    fn event_for(&self, write: &Write) -> Option<String> {
        let before = write.before.as_ref().filter(|before| self.selector.matches(&before.value));
        let is_selected = !write.deleted && self.selector.matches(&write.after.value);
        match (before, is_selected) {
            (None, false) => None,
            (None, true) => Some(line("ADDED", &write.after.json)),
            (Some(_), true) => Some(line("MODIFIED", &write.after.json)),
            // Also an object that leaves the selector is shown as it was before.
            (Some(before), false) => {
                let last = Version::new(before.value.clone(), write.after.revision);
                Some(line("DELETED", &last.json))
            }
        }
    }

    fn push_bookmark(&mut self, annotations: serde_json::Value) {
        let metadata =
            json!({"resourceVersion": self.position.to_string(), "annotations": annotations});
        let bookmark = json!({"apiVersion": "v1", "kind": "Bookmark", "metadata": metadata});
        self.backlog.push_back(line("BOOKMARK", &bookmark.to_string()));
    }
}

fn line(kind: &str, object: &str) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}
