//! The events of one watch.

use std::collections::VecDeque;
use std::ops::Bound;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::refusal::{Refusal, require};
use super::request::Request;
use super::selector::Selector;
use super::state::State;
use super::storage::{Version, Write};
use super::view::View;

pub(super) struct Watch<'a> {
    state: &'a Mutex<State>,
    view: View,
    selector: Selector,
    sends_bookmarks: bool,
    /// The collection's count of those when the watch began.
    uninstalls: u64,
    /// Every write up to this revision has been sent, or is in `backlog`.
    position: u64,
    backlog: VecDeque<String>,
    /// When the server ends the watch. `None` once it has.
    ends: Option<Instant>,
}

impl<'a> Watch<'a> {
    /// `lag` is how far the server's cache is behind.
    pub fn open(
        state: &'a Mutex<State>,
        request: &Request,
        lag: Duration,
    ) -> Result<Self, Refusal> {
        let State { storage, kinds, .. } = &mut *state.lock();
        let kind = kinds.resolve(request, &Value::Null)?;
        let seconds = request.number("timeoutSeconds")?.filter(|seconds| *seconds > 0);
        let lasts = Duration::from_secs(seconds.unwrap_or(1800).min(u32::MAX.into()));
        let asked = request.number("resourceVersion")?;
        let mut watch = Self {
            state,
            selector: Selector::of(request, &kind)?,
            view: View::of(request, kind.clone())?,
            sends_bookmarks: request.flag("allowWatchBookmarks"),
            uninstalls: storage.of(&kind.id).uninstalls,
            position: asked.unwrap_or(0),
            backlog: VecDeque::new(),
            ends: Some(Instant::now() + lasts),
        };

        let says_whether = request.param("sendInitialEvents").is_some();
        let matching = request.param("resourceVersionMatch");
        let fault = "a watch takes NotOlderThan with sendInitialEvents, and nothing without";
        require(matching == says_whether.then_some("NotOlderThan"), "resourceVersionMatch", fault)?;
        let is_streaming_list = request.flag("sendInitialEvents");
        if watch.position == 0 || is_streaming_list {
            if let Err(too_new) = storage.check_reached(watch.position) {
                return Ok(watch.ending_with(&too_new));
            }
            watch.position = match asked {
                Some(at_least) => storage.cached_revision(&kind.id, at_least, lag),
                None => storage.revision,
            };
            if is_streaming_list || !says_whether {
                let (all, collection) = (Bound::Unbounded, storage.of(&kind.id));
                let objects =
                    collection.objects_at(watch.position, &watch.selector, all, usize::MAX);
                watch.backlog = objects.iter().map(|(_, it)| watch.event("ADDED", it)).collect();
            }
            if is_streaming_list {
                watch.push_bookmark(json!({"k8s.io/initial-events-end": "true"}));
            }
        } else if let Err(gone) = storage.check_kept(watch.position) {
            return Ok(watch.ending_with(&gone));
        }
        Ok(watch)
    }

    fn ending_with(self, error: &Refusal) -> Self {
        Self { backlog: [line("ERROR", &error.status())].into(), ends: None, ..self }
    }

    /// The next line of the stream, and when the server sent it.
    pub async fn next(&mut self) -> Option<(String, Instant)> {
        loop {
            if let Some(line) = self.backlog.pop_front() {
                return Some((line, Instant::now()));
            }
            let ends = self.ends?;
            let written = {
                let State { storage, kinds, .. } = &mut *self.state.lock();
                self.view.learn_name(kinds);
                let newest = storage.revision;
                let collection = storage.of(&self.view.kind.id);
                for write in collection.writes_after(self.position) {
                    self.position = write.after.revision;
                    if let Some(line) = self.event_for(write) {
                        return (write.at < ends).then_some((line, write.at));
                    }
                }
                if collection.uninstalls != self.uninstalls {
                    return None;
                }
                self.position = self.position.max(newest);
                collection.written.clone().notified_owned()
            };
            if Instant::now() < ends {
                _ = tokio::time::timeout_at(ends, written).await;
            } else {
                self.ends = None;
                if self.sends_bookmarks {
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
            (None, true) => Some(self.event("ADDED", &write.after)),
            (Some(_), true) => Some(self.event("MODIFIED", &write.after)),
            // Also an object that leaves the selector is shown as it was before.
            (Some(before), false) => {
                let last = Version::new(before.value.clone(), write.after.revision);
                Some(self.event("DELETED", &last))
            }
        }
    }

    fn push_bookmark(&mut self, annotations: Value) {
        let bookmark =
            Version::new(json!({"metadata": {"annotations": annotations}}), self.position);
        self.backlog.push_back(self.event("BOOKMARK", &bookmark));
    }

    fn event(&self, kind: &str, version: &Version) -> String {
        line(kind, &self.view.object(version))
    }
}

fn line(kind: &str, object: &str) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}
