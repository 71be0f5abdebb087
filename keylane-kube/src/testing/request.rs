//! What an HTTP request asks for.

use std::collections::BTreeMap;

use http::Method;
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};

use super::refusal::Refusal;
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
    /// For example `hosts` or `leases`, also for a subresource. Empty for discovery.
    pub resource: String,
    /// `None` for all namespaces, or a kind that has none.
    pub namespace: Option<String>,
    /// `None` for a create, and for a request about the whole collection.
    pub name: Option<String>,
    /// For example `status`.
    pub subresource: Option<String>,
    query: BTreeMap<String, String>,
    pub(super) path: String,
    pub(super) accept: String,
    pub(super) content_type: String,
    user_agent: String,
}

impl Request {
    pub(super) fn parse(head: &http::request::Parts) -> Result<Self, Refusal> {
        let unsupported = || Refusal::unsupported(format!("{} {}", head.method, head.uri));
        let header = |name| head.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or("");
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let mut request = Self {
            verb: Verb::Get,
            group: String::new(),
            resource: String::new(),
            namespace: None,
            name: None,
            subresource: None,
            query: query.into_owned().collect(),
            path: head.uri.path().trim_end_matches('/').to_owned(),
            accept: header(ACCEPT).to_owned(),
            content_type: header(CONTENT_TYPE).to_owned(),
            user_agent: header(USER_AGENT).to_owned(),
        };
        let Some(path) = ResourcePath::parse(&request.path) else {
            return if head.method == Method::GET { Ok(request) } else { Err(unsupported()) };
        };
        request.verb = match (&head.method, path.name, path.subresource) {
            (&Method::GET, None, _) if request.flag("watch") => Verb::Watch,
            (&Method::GET, None, _) => Verb::List,
            (&Method::POST, None, _) | (&Method::POST, _, Some(_)) => Verb::Create,
            (&Method::DELETE, None, _) => Verb::DeleteCollection,
            (&Method::DELETE, Some(_), None) => Verb::Delete,
            (&Method::GET, Some(_), _) => Verb::Get,
            (&Method::PUT, Some(_), _) => Verb::Update,
            (&Method::PATCH, Some(_), _) => Verb::Patch,
            _ => return Err(unsupported()),
        };
        request.group = path.group.to_owned();
        request.resource = path.plural.to_owned();
        request.namespace = path.namespace.map(str::to_owned);
        request.name = path.name.map(str::to_owned);
        request.subresource = path.subresource.map(str::to_owned);
        Ok(request)
    }

    /// A parameter of the query, such as `resourceVersion`. An empty one counts as absent.
    pub fn param(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether it is anything but a get, a list or a watch.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb, Verb::Get | Verb::List | Verb::Watch)
    }

    /// The version of the API group.
    pub(super) fn version(&self) -> &str {
        self.path.split('/').nth(if self.group.is_empty() { 2 } else { 3 }).unwrap_or_default()
    }

    /// The name under which a write owns the fields that it sets.
    pub(super) fn manager(&self) -> &str {
        let program = self.user_agent.split('/').next().filter(|name| !name.is_empty());
        self.param("fieldManager").or(program).unwrap_or("unknown")
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.query.get(name).is_some_and(|it| it != "0" && !it.eq_ignore_ascii_case("false"))
    }

    pub(super) fn number(&self, name: &str) -> Result<Option<u64>, Refusal> {
        let parsed = self.param(name).map(str::parse).transpose();
        parsed.map_err(|_| Refusal::new(400, format!("{name} is not a number")))
    }
}
