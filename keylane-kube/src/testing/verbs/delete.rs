//! Deletes, which finalizers and a Pod's grace period turn into updates.

use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::target::{Outcome, Target, has_finalizer, is_terminating};
use crate::testing::json::{at, items, push, set, text};
use crate::testing::kinds::{CLEANUP_FINALIZER, Trait};
use crate::testing::refusal::{Refusal, require};
use crate::testing::request::Request;
use crate::testing::storage::Version;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::testing) struct DeleteOptions {
    pub dry_run: Option<Vec<String>>,
    pub grace_period_seconds: Option<i64>,
    pub preconditions: Value,
    pub propagation_policy: Option<Propagation>,
}

#[derive(Clone, Copy, Deserialize)]
pub(in crate::testing) enum Propagation {
    Background,
    Foreground,
    Orphan,
}

impl DeleteOptions {
    pub fn of(request: &Request, body: Value) -> Result<Self, Refusal> {
        let in_query = ["dryRun", "gracePeriodSeconds", "propagationPolicy", "orphanDependents"];
        if let Some(name) = in_query.iter().find(|name| request.param(name).is_some()) {
            return Err(Refusal::unsupported(format!("{name} in the query of a delete")));
        }
        if !body["orphanDependents"].is_null() {
            return Err(Refusal::unsupported("orphanDependents"));
        }
        let options: Self =
            serde_json::from_value(body).map_err(|error| Refusal::new(422, error))?;
        let is_known = options.dry_run.iter().flatten().all(|it| it == "All");
        require(is_known, "dryRun", "the only value is All")?;
        Ok(options)
    }
}

impl Propagation {
    pub const FOREGROUND: &str = "foregroundDeletion";
    pub const ORPHAN: &str = "orphan";

    /// The policy that an object's finalizers stand for.
    pub fn asked_by(object: &Value) -> Option<Self> {
        let orphans = has_finalizer(object, Self::ORPHAN).then_some(Self::Orphan);
        orphans.or(has_finalizer(object, Self::FOREGROUND).then_some(Self::Foreground))
    }

    /// Leaves the object the finalizer for this policy, and not the other.
    fn mark(self, object: &mut Value) {
        let wanted = match self {
            Self::Background => None,
            Self::Foreground => Some(Self::FOREGROUND),
            Self::Orphan => Some(Self::ORPHAN),
        };
        let is_unwanted =
            |name| [Self::FOREGROUND, Self::ORPHAN].contains(&name) && Some(name) != wanted;
        let finalizers = items(&object["metadata"]["finalizers"]).iter().map(text);
        let mut finalizers = Vec::from_iter(finalizers.filter(|name| !is_unwanted(name)));
        finalizers.extend(wanted.filter(|name| !has_finalizer(object, name)));
        let finalizers = json!((!finalizers.is_empty()).then_some(finalizers));
        set(object, "metadata.finalizers", finalizers);
    }
}

impl Target<'_> {
    pub fn delete(&mut self, options: &DeleteOptions) -> Result<Outcome, Refusal> {
        self.is_dry_run = options.dry_run.as_ref().is_some_and(|it| !it.is_empty());
        let current = self.current()?;
        for field in ["uid", "resourceVersion"] {
            let wanted = &options.preconditions[field];
            if !wanted.is_null() && *wanted != current.value["metadata"][field] {
                return Err(self.conflict(field));
            }
        }
        let Some(marked) = self.marked(&current.value, options) else {
            return Ok(Outcome::Current(current));
        };
        let has_grace = marked["metadata"]["deletionGracePeriodSeconds"].as_i64() > Some(0);
        let stays = has_grace || self.is_held(&marked);
        // A Pod is marked even if it goes at once.
        let is_marked = (stays || self.kind.is("Pod")) && marked != current.value;
        let last = if is_marked { self.commit(marked, false) } else { current };
        if stays {
            return Ok(Outcome::Current(last));
        }
        let last = self.commit(last.value.clone(), true);
        if self.kind.has(Trait::ShowsDeleted) {
            return Ok(Outcome::Current(last));
        }
        let (id, uid) = (&self.kind.id, &last.value["metadata"]["uid"]);
        let mut details = json!({"name": self.key.1, "kind": id.plural, "uid": uid});
        set(&mut details, "group", json!((!id.group.is_empty()).then_some(&id.group)));
        Ok(Outcome::Gone(json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {},
            "status": "Success", "details": details,
        })))
    }

    pub(super) fn delete_all(
        &mut self,
        listed: &[Arc<Version>],
        options: &DeleteOptions,
    ) -> Result<(), Refusal> {
        for version in listed {
            self.key.1 = text(&version.value["metadata"]["name"]).to_owned();
            self.delete(options)?;
        }
        Ok(())
    }

    /// The object as it is while it terminates. `None` if this delete changes nothing.
    fn marked(&self, old: &Value, options: &DeleteOptions) -> Option<Value> {
        let (mut object, is_first) = (old.clone(), !is_terminating(old));
        let default = self.kind.is("Job").then_some(Propagation::Orphan);
        let propagation = options.propagation_policy.or(Propagation::asked_by(old)).or(default);
        if self.kind.id.is_definition() || self.kind.is("Namespace") {
            if !is_first {
                return None;
            }
            object["metadata"]["deletionTimestamp"] = self.storage.timestamp();
            if self.kind.id.is_definition() {
                push(&mut object, "metadata.finalizers", CLEANUP_FINALIZER.into());
                return Some(object);
            }
            object["status"]["phase"] = "Terminating".into();
        } else {
            let (since, grace) = self.grace(old, options.grace_period_seconds)?;
            let deadline = since.saturating_add(SignedDuration::from_secs(grace)).unwrap_or(since);
            let metadata = &mut object["metadata"];
            metadata["deletionTimestamp"] = deadline.to_string().into();
            metadata["deletionGracePeriodSeconds"] = grace.into();
            if let (true, Some(generation)) = (is_first, metadata["generation"].as_i64()) {
                metadata["generation"] = generation.saturating_add(1).into();
            }
        }
        if let (Some(propagation), false) = (propagation, self.kind.is("Event")) {
            propagation.mark(&mut object);
        }
        Some(object)
    }

    /// When the object was first deleted, and how many seconds it has from then. Only a Pod that
    /// may be running gets any. `None` if it has some, and this delete does not shorten them.
    fn grace(&self, old: &Value, asked: Option<i64>) -> Option<(Timestamp, i64)> {
        let asked = asked.map(|seconds| if seconds < 0 { 1 } else { seconds });
        let Ok(deadline) = text(&old["metadata"]["deletionTimestamp"]).parse::<Timestamp>() else {
            let may_run = self.kind.is("Pod")
                && !at(old, "spec.nodeName").is_null()
                && !matches!(text(at(old, "status.phase")), "Succeeded" | "Failed");
            let grace = asked.or(at(old, "spec.terminationGracePeriodSeconds").as_i64());
            return Some((self.storage.now(), grace.filter(|_| may_run).unwrap_or(0)));
        };
        match old["metadata"]["deletionGracePeriodSeconds"].as_i64().unwrap_or(0) {
            0 => Some((deadline, 0)),
            grace => {
                let since = deadline.saturating_sub(SignedDuration::from_secs(grace)).ok()?;
                Some((since, asked.filter(|asked| *asked < grace)?))
            }
        }
    }
}
