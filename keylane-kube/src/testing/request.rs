//! What an HTTP request asks for, and the server's refusals.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};

use crate::path::ResourcePath;

/// What a request does, in the words of RBAC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "Kubernetes defines them")]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
}

/// One request, without its body.
#[derive(Debug)]
pub struct Request {
    /// What it does.
    pub verb: Verb,
    /// The API group, which is empty for the core kinds.
    pub group: String,
    /// For example `hosts` or `leases`, also for a subresource.
    pub resource: String,
    /// `None` for all namespaces, or a kind that has none.
    pub namespace: Option<String>,
    /// `None` for a create, and for a request about the whole collection.
    pub name: Option<String>,
    /// For example `status`.
    pub subresource: Option<String>,
    query: BTreeMap<String, String>,
    pub(super) content_type: String,
}

impl Request {
    pub(super) fn parse(head: &http::request::Parts) -> Result<Self, Refusal> {
        let unsupported = || Refusal::unsupported(format!("{} {}", head.method, head.uri));
        let path = ResourcePath::parse(head.uri.path()).ok_or_else(unsupported)?;
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let query: BTreeMap<_, _> = query.into_owned().collect();
        let verb = match (&head.method, path.name, path.subresource) {
            (&Method::GET, None, _) if query.contains_key("watch") => Verb::Watch,
            (&Method::GET, None, _) => Verb::List,
            (&Method::POST, None, _) => Verb::Create,
            (&Method::DELETE, None, _) => Verb::DeleteCollection,
            (&Method::DELETE, Some(_), None) => Verb::Delete,
            (&Method::GET, Some(_), _) => Verb::Get,
            (&Method::PUT, Some(_), _) => Verb::Update,
            (&Method::PATCH, Some(_), _) => Verb::Patch,
            _ => return Err(unsupported()),
        };
        let content_type = head.headers.get(http::header::CONTENT_TYPE);
        Ok(Self {
            verb,
            group: path.group.to_owned(),
            resource: path.plural.to_owned(),
            namespace: path.namespace.map(str::to_owned),
            name: path.name.map(str::to_owned),
            subresource: path.subresource.map(str::to_owned),
            query,
            content_type: content_type.and_then(|it| it.to_str().ok()).unwrap_or_default().into(),
        })
    }

    /// A parameter of the query, such as `resourceVersion`. An empty one counts as absent.
    pub fn param(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether it is anything but a get, a list or a watch.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb, Verb::Get | Verb::List | Verb::Watch)
    }

    pub(super) fn number(&self, name: &str) -> Result<Option<u64>, Refusal> {
        let parsed = self.param(name).map(str::parse).transpose();
        parsed.map_err(|_| Refusal::new(400, format!("{name} is not a number")))
    }
}

/// An answer other than success.
#[derive(Debug)]
pub(super) struct Refusal {
    pub code: u16,
    pub reason: &'static str,
    pub message: String,
}

impl Refusal {
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        let reason = match code {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            409 => "Conflict",
            410 => "Expired",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            _ => "InternalError",
        };
        Self { code, reason, message: message.into() }
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(400, format!("the API server in memory does not support {what}"))
    }

    pub fn status(&self) -> String {
        let Self { code, reason, message } = self;
        let status = json!({
            "kind": "Status", "apiVersion": "v1", "status": "Failure",
            "code": code, "reason": reason, "message": message,
        });
        status.to_string()
    }
}

pub(super) fn parse_body(body: &Bytes) -> Result<Value, Refusal> {
    let value = if body.is_empty() { Ok(json!({})) } else { serde_json::from_slice(body) };
    let is_object = |it: &Value| it.is_object() && it.get("metadata").is_none_or(Value::is_object);
    value.ok().filter(is_object).ok_or_else(|| Refusal::new(400, "the body is not a JSON object"))
}
