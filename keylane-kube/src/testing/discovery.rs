//! The documents that list the kinds which this server serves.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::kinds::{Kind, Kinds, Trait, is_built_in_group};
use super::refusal::Refusal;
use super::request::Request;

const STATUS_VERBS: [&str; 3] = ["get", "patch", "update"];

pub(super) fn answer(kinds: &Kinds, request: &Request) -> Result<Value, Refusal> {
    let is_aggregated = request.accept.contains("as=APIGroupDiscoveryList");
    let groups: BTreeSet<_> = kinds.all().map(|kind| &*kind.id.group).collect();
    let named_groups = groups.iter().copied().filter(|group| !group.is_empty());
    let missing = |group| match is_built_in_group(group) {
        true => Refusal::unsupported(format!("the API at {}", request.path)),
        false => Refusal::new(404, format!("no kind is installed at {}", request.path)),
    };
    let resources =
        |group, version| resource_list(kinds, group, version).ok_or_else(|| missing(group));
    match request.path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["version"] => Ok(json!({
            "major": "1", "minor": "34", "gitVersion": "v1.34.0", "gitCommit": "",
            "gitTreeState": "", "buildDate": "", "goVersion": "", "compiler": "", "platform": "",
        })),
        ["api"] if is_aggregated => Ok(aggregated(kinds, [""].into_iter())),
        ["apis"] if is_aggregated => Ok(aggregated(kinds, named_groups)),
        ["api"] => {
            Ok(json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}))
        }
        ["apis"] => {
            let groups = Value::from_iter(named_groups.map(|name| group(kinds, name)));
            Ok(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups}))
        }
        ["apis", name] if groups.contains(name) => {
            let mut group = group(kinds, name);
            (group["apiVersion"], group["kind"]) = ("v1".into(), "APIGroup".into());
            Ok(group)
        }
        ["apis", name] => Err(missing(name)),
        ["api", version] => resources("", version),
        ["apis", name, version] => resources(name, version),
        _ => Err(Refusal::unsupported(format!("GET {}", request.path))),
    }
}

/// The preferred one comes first.
fn versions<'a>(kinds: &'a Kinds, group: &str) -> Vec<&'a str> {
    let of_group = kinds.all().filter(|kind| kind.id.group == group);
    let mut versions = Vec::from_iter(BTreeSet::from_iter(of_group.map(|kind| &*kind.version)));
    versions.sort_by_cached_key(|version| Reverse(kube::core::Version::parse(version).priority()));
    versions
}

fn served<'a>(kinds: &'a Kinds, group: &str, version: &str) -> impl Iterator<Item = &'a Kind> {
    kinds.all().filter(move |kind| kind.id.group == group && kind.version == version)
}

fn group(kinds: &Kinds, name: &str) -> Value {
    let entry = |version| json!({"groupVersion": format!("{name}/{version}"), "version": version});
    let versions = Value::from_iter(versions(kinds, name).into_iter().map(entry));
    json!({"name": name, "preferredVersion": versions[0], "versions": versions})
}

fn verbs(kind: &Kind) -> Value {
    let all = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];
    all.into_iter().filter(|verb| *verb != "deletecollection" || !kind.is("Namespace")).collect()
}

fn resource_list(kinds: &Kinds, group: &str, version: &str) -> Option<Value> {
    let mut resources = Vec::new();
    for kind in served(kinds, group, version) {
        let entry = |name: &str, singular: &str, verbs: Value| {
            json!({
                "name": name, "singularName": singular, "kind": kind.name,
                "namespaced": kind.is_namespaced(), "verbs": verbs,
            })
        };
        resources.push(entry(&kind.id.plural, &kind.singular, verbs(kind)));
        if !kind.short_names.is_empty() {
            resources.last_mut()?["shortNames"] = json!(kind.short_names);
        }
        if kind.has(Trait::Status) {
            resources.push(entry(&format!("{}/status", kind.id.plural), "", json!(STATUS_VERBS)));
        }
    }
    let group_version = served(kinds, group, version).next()?.api_version();
    Some(json!({
        "apiVersion": "v1", "kind": "APIResourceList",
        "groupVersion": group_version, "resources": resources,
    }))
}

fn aggregated<'a>(kinds: &Kinds, groups: impl Iterator<Item = &'a str>) -> Value {
    let resource = |kind: &Kind| {
        let of_kind = json!({"group": kind.id.group, "version": kind.version, "kind": kind.name});
        let status =
            json!({"subresource": "status", "responseKind": of_kind, "verbs": STATUS_VERBS});
        json!({
            "resource": kind.id.plural, "singularResource": kind.singular, "responseKind": of_kind,
            "scope": if kind.is_namespaced() { "Namespaced" } else { "Cluster" },
            "verbs": verbs(kind), "shortNames": kind.short_names,
            "subresources": Value::from_iter(kind.has(Trait::Status).then_some(status)),
        })
    };
    let items = groups.map(|group| {
        let versions = versions(kinds, group).into_iter().map(|version| {
            let resources = Value::from_iter(served(kinds, group, version).map(resource));
            json!({"version": version, "resources": resources, "freshness": "Current"})
        });
        json!({"metadata": {"name": group}, "versions": Value::from_iter(versions)})
    });
    json!({
        "apiVersion": "apidiscovery.k8s.io/v2", "kind": "APIGroupDiscoveryList",
        "metadata": {}, "items": Value::from_iter(items),
    })
}
