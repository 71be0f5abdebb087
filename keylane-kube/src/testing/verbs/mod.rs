//! Every request about objects but a watch.
//!
//! A request that is wrong in two ways gets the refusal that kube-apiserver would give, so the
//! order of the checks in these files matters.

mod delete;
mod patch;
mod read;
mod target;
mod write;

use std::time::Duration;

use serde_json::{Value, json};

pub(super) use self::delete::{DeleteOptions, Propagation};
use self::target::Outcome;
pub(super) use self::target::{Target, has_finalizer, is_terminating};
use super::kinds::Kinds;
use super::refusal::{Refusal, require};
use super::request::{Request, Verb};
use super::storage::Storage;
use super::view::View;

/// The status code and the body. `lag` is how far the server's cache is behind.
pub(super) fn answer(
    storage: &mut Storage,
    kinds: &mut Kinds,
    request: &Request,
    body: &[u8],
    lag: Duration,
) -> Result<(u16, String), Refusal> {
    let mut body = parse(request, body)?;
    if request.verb == Verb::Create && request.resource == "selfsubjectaccessreviews" {
        body["status"] = json!({"allowed": true});
        return Ok((201, body.to_string()));
    }
    let kind = kinds.resolve(request, &body)?;
    let view = View::of(request, kind.clone())?;
    let dry_run = request.param("dryRun");
    require(matches!(dry_run, None | Some("All")), "dryRun", "the only value is All")?;
    let part = |part: &Option<String>| part.clone().unwrap_or_default();
    let mut target = Target {
        is_status: request.subresource.is_some(),
        is_dry_run: dry_run.is_some(),
        is_strict: request.param("fieldValidation") == Some("Strict"),
        manager: request.manager(),
        ..Target::new(storage, &kind, (part(&request.namespace), part(&request.name)))
    };
    let outcome = match request.verb {
        Verb::Get => Outcome::Current(target.get(request, lag)?),
        Verb::List => {
            let (metadata, items) = target.list(request, lag)?;
            return Ok((200, view.list(&metadata, items.iter())));
        }
        Verb::Create => target.post(body)?,
        Verb::Update => target.put(body)?,
        Verb::Patch => target.patch(request, body)?,
        Verb::Delete => target.delete(&DeleteOptions::of(request, body)?)?,
        Verb::DeleteCollection => {
            let options = DeleteOptions::of(request, body)?;
            let (metadata, items) = target.list(request, Duration::ZERO)?;
            target.delete_all(&items, &options)?;
            return Ok((200, view.list(&metadata, items.iter())));
        }
        Verb::Watch => unreachable!("a watch is a stream"),
    };
    Ok(match outcome {
        Outcome::Created(version) => (201, view.object(&version)),
        Outcome::Current(version) => (200, view.object(&version)),
        Outcome::Gone(status) => (200, status.to_string()),
    })
}

fn parse(request: &Request, body: &[u8]) -> Result<Value, Refusal> {
    if body.is_empty() {
        return Ok(json!({}));
    }
    let is_well_formed = |body: &Value| match &*request.content_type {
        patch::JSON_PATCH if request.verb == Verb::Patch => body.is_array(),
        _ => body.is_object() && (body["metadata"].is_object() || body["metadata"].is_null()),
    };
    match serde_json::from_slice(body) {
        Err(_) if request.content_type.contains("yaml") => Err(Refusal::unsupported("YAML")),
        parsed => parsed.ok().filter(is_well_formed).ok_or_else(|| {
            Refusal::new(400, "the body is not the JSON that its content type calls for")
        }),
    }
}
