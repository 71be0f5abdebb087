//! Gets and lists.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::target::Target;
use crate::testing::refusal::{Refusal, require};
use crate::testing::request::Request;
use crate::testing::selector::{Key, Selector};
use crate::testing::storage::Version;

impl Target<'_> {
    pub(super) fn get(
        &mut self,
        request: &Request,
        lag: Duration,
    ) -> Result<Arc<Version>, Refusal> {
        let Some(at_least) = request.number("resourceVersion")? else { return self.current() };
        self.storage.check_reached(at_least)?;
        let revision = self.storage.cached_revision(&self.kind.id, at_least, lag);
        let unseen = self.storage.of(&self.kind.id).writes_after(revision);
        match unseen.iter().find(|write| write.key == self.key) {
            Some(write) => write.before.clone().ok_or_else(|| self.not_found()),
            None => self.current(),
        }
    }

    /// The metadata of the list, and its items.
    pub(super) fn list(
        &mut self,
        request: &Request,
        lag: Duration,
    ) -> Result<(Value, Vec<Arc<Version>>), Refusal> {
        let selector = Selector::of(request, self.kind)?;
        // The cache serves a list at version 0, and it does not page.
        let is_any =
            request.param("resourceVersion") == Some("0") && request.param("continue").is_none();
        let limit = request.number("limit")?.filter(|limit| *limit > 0 && !is_any);
        let (revision, start) = self.start_of_list(request, limit.is_some(), lag)?;
        self.storage.check_reached(revision)?;
        self.storage.check_kept(revision)?;

        let limit = limit.map_or(usize::MAX, |limit| limit as usize);
        let collection = self.storage.of(&self.kind.id);
        let objects = collection.objects_at(revision, &selector, start, limit.saturating_add(1));
        let (page, rest) = objects.split_at(limit.min(objects.len()));
        let mut metadata = json!({"resourceVersion": revision.to_string()});
        if let (Some((last, _)), [_, ..]) = (page.last(), rest) {
            metadata["continue"] = json!((revision, Bound::Excluded(last))).to_string().into();
        }
        Ok((metadata, page.iter().map(|(_, version)| Arc::clone(version)).collect()))
    }

    fn start_of_list(
        &mut self,
        request: &Request,
        is_paged: bool,
        lag: Duration,
    ) -> Result<(u64, Bound<Key>), Refusal> {
        let (asked, token) = (request.number("resourceVersion")?, request.param("continue"));
        let matching = request.param("resourceVersionMatch");
        let fits = match (matching, asked, token) {
            (None, ..) | (Some("NotOlderThan"), Some(_), None) => true,
            (Some(matching), asked, token) => {
                matching == "Exact" && asked > Some(0) && token.is_none()
            }
        };
        require(fits, "resourceVersionMatch", "it does not fit resourceVersion and continue")?;
        let revision = match (token, asked) {
            (Some(_), Some(1..)) => {
                return Err(Refusal::new(400, "a list that continues takes no resourceVersion"));
            }
            (Some(token), _) => {
                let invalid = |_| Refusal::new(400, "the continue token is not valid");
                return serde_json::from_str(token).map_err(invalid);
            }
            (None, None) => self.storage.revision,
            (None, Some(exact)) if matching.map_or(is_paged, |it| it == "Exact") => exact,
            (None, Some(at_least)) => {
                self.storage.cached_revision(&self.kind.id, at_least, lag).max(at_least)
            }
        };
        Ok((revision, Bound::Unbounded))
    }
}
