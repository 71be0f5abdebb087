//! The server in memory answers as the real one does: each case runs on both.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use keylane_kube::testing::ApiServer;
use kube::api::{
    DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions, WatchEvent,
    WatchParams,
};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::support::{Host, HostSpec, Phase};

on_both!(
    writes_compare_and_swap,
    status_and_spec_are_written_apart,
    pages_show_one_revision,
    a_watch_follows_its_selector,
    a_finalizer_holds_a_delete_up,
    a_json_patch_applies_whole_or_not_at_all,
    an_apply_removes_only_what_its_manager_left_out,
    selectors_take_sets,
);

fn code<T: std::fmt::Debug>(outcome: kube::Result<T>) -> u16 {
    match outcome {
        Err(kube::Error::Api(status)) => status.code,
        other => panic!("not refused: {other:?}"),
    }
}

fn revision(object: &impl ResourceExt) -> u64 {
    object.resource_version().unwrap().parse().unwrap()
}

async fn create(hosts: &Api<Host>, name: &str) -> Host {
    hosts.create(&PostParams::default(), &Host::new(name, HostSpec::default())).await.unwrap()
}

async fn patch(hosts: &Api<Host>, name: &str, patch: Value) -> kube::Result<Host> {
    hosts.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await
}

async fn writes_compare_and_swap(client: Client, namespace: &str) {
    let (leases, post) = (Api::<Lease>::namespaced(client, namespace), PostParams::default());
    let mut blank = Lease::default();
    blank.metadata.name = Some("a".into());
    let first = leases.create(&post, &blank).await.unwrap();
    assert_eq!(code(leases.create(&post, &blank).await), 409);
    assert_eq!(code(leases.replace("a", &post, &blank).await), 422);
    assert_eq!(revision(&leases.replace("a", &post, &first).await.unwrap()), revision(&first));

    let mut edited = first.clone();
    edited.annotations_mut().insert("note".into(), "x".repeat(256 * 1024));
    assert_eq!(code(leases.replace("a", &post, &edited).await), 422);
    edited.annotations_mut().insert("note".into(), "x".into());
    let second = leases.replace("a", &post, &edited).await.unwrap();
    assert!(revision(&second) > revision(&first));
    assert_eq!(code(leases.replace("a", &post, &edited).await), 409);

    let only = |lease: &Lease| {
        let (uid, resource_version) = (lease.uid(), lease.resource_version());
        DeleteParams::default().preconditions(Preconditions { uid, resource_version })
    };
    assert_eq!(code(leases.delete("a", &only(&first)).await), 409);
    leases.delete("a", &only(&second)).await.unwrap();
    assert_eq!(code(leases.delete("a", &only(&second)).await), 404);
    assert_eq!(code(leases.replace("a", &post, &second).await), 409);
    assert_ne!(leases.replace("a", &post, &blank).await.unwrap().uid(), first.uid());
}

async fn status_and_spec_are_written_apart(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client, namespace);
    let created = create(&hosts, "a").await;
    let summary = |host: Host| (host.phase(), host.spec.node, host.metadata.generation);
    let both = json!({"spec": {"node": "n"}, "status": {"phase": "Ready"}});
    let (params, status) = (PatchParams::default(), Patch::Merge(&both));
    let written = hosts.patch_status("a", &params, &status).await.unwrap();
    assert_eq!(summary(written), (Phase::Ready, "".into(), Some(1)));

    let both = json!({"spec": {"node": "n"}, "status": {"phase": "New"}});
    assert_eq!(
        summary(patch(&hosts, "a", both).await.unwrap()),
        (Phase::Ready, "n".into(), Some(2))
    );
    let stale = json!({"metadata": {"resourceVersion": created.resource_version()}});
    assert_eq!(code(patch(&hosts, "a", stale).await), 409);
    assert_eq!(code(patch(&hosts, "b", json!({})).await), 404);
}

async fn pages_show_one_revision(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client, namespace);
    for name in ["c", "a", "b"] {
        create(&hosts, name).await;
    }
    let first = hosts.list(&ListParams::default().limit(2)).await.unwrap();
    hosts.delete("c", &DeleteParams::default()).await.unwrap();
    create(&hosts, "d").await;
    let next =
        ListParams::default().limit(2).continue_token(first.metadata.continue_.as_ref().unwrap());
    let second = hosts.list(&next).await.unwrap();
    assert_eq!(second.metadata.resource_version, first.metadata.resource_version);
    assert_eq!(second.metadata.continue_.as_deref().unwrap_or_default(), "");
    assert_eq!(
        first.iter().chain(&second).map(Host::name_any).collect::<Vec<_>>(),
        ["a", "b", "c"]
    );

    let named = hosts.list(&ListParams::default().fields("metadata.name=d")).await.unwrap();
    assert_eq!(named.items.len(), 1);
}

async fn a_watch_follows_its_selector(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client, namespace);
    let start = create(&hosts, "a").await.resource_version().unwrap();
    let label = async |value: &str, node: &str| {
        let change = json!({"metadata": {"labels": {"on": value}}, "spec": {"node": node}});
        revision(&patch(&hosts, "a", change).await.unwrap())
    };
    let revisions = [label("yes", "1").await, label("yes", "2").await, label("no", "3").await];
    let back = label("yes", "4").await;
    hosts.delete("a", &DeleteParams::default()).await.unwrap();

    let events =
        hosts.watch(&WatchParams::default().labels("on=yes").disable_bookmarks(), &start).await;
    let summary = |event| match event {
        WatchEvent::<Host>::Added(host) => ("added", revision(&host), host.spec.node),
        WatchEvent::Modified(host) => ("modified", revision(&host), host.spec.node),
        WatchEvent::Deleted(host) => ("deleted", revision(&host), host.spec.node),
        other => panic!("{other:?}"),
    };
    let seen: Vec<_> = events.unwrap().take(5).map_ok(summary).try_collect().await.unwrap();
    let expected = [
        ("added", revisions[0], "1".to_owned()),
        ("modified", revisions[1], "2".to_owned()),
        ("deleted", revisions[2], "2".to_owned()),
        ("added", back, "4".to_owned()),
    ];
    assert_eq!(seen[..4], expected);
    assert!(seen[4].0 == "deleted" && seen[4].1 > back);
}

async fn a_finalizer_holds_a_delete_up(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client, namespace);
    create(&hosts, "a").await;
    patch(&hosts, "a", json!({"metadata": {"finalizers": ["keylane.example/a"]}})).await.unwrap();
    hosts.delete("a", &DeleteParams::default()).await.unwrap();
    let metadata = hosts.get("a").await.unwrap().metadata;
    assert!(metadata.deletion_timestamp.is_some() && metadata.generation == Some(2));
    assert_eq!(metadata.deletion_grace_period_seconds, Some(0));
    patch(&hosts, "a", json!({"metadata": {"finalizers": null}})).await.unwrap();
    assert_eq!(code(hosts.get("a").await), 404);
}

async fn a_json_patch_applies_whole_or_not_at_all(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client, namespace);
    create(&hosts, "a").await;
    let add_first = async |name: &str| {
        let operations = json!([
            {"op": "replace", "path": "/spec/node", "value": name},
            {"op": "test", "path": "/metadata/finalizers", "value": null},
            {"op": "add", "path": "/metadata/finalizers", "value": [name]},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations).unwrap());
        hosts.patch("a", &PatchParams::default(), &patch).await
    };
    assert_eq!(add_first("keylane.example/a").await.unwrap().finalizers(), ["keylane.example/a"]);
    assert_eq!(code(add_first("keylane.example/b").await), 422);
    assert_eq!(hosts.get("a").await.unwrap().spec.node, "keylane.example/a");
}

async fn an_apply_removes_only_what_its_manager_left_out(client: Client, namespace: &str) {
    let hosts = Api::<Host>::namespaced(client, namespace);
    let apply = async |manager: &str, labels: &[&str]| {
        let mut host = Host::new("a", HostSpec::default());
        host.labels_mut().extend(labels.iter().map(|label| (label.to_string(), "on".into())));
        hosts.patch("a", &PatchParams::apply(manager), &Patch::Apply(host)).await.unwrap()
    };
    let labels = |host: &Host| Vec::from_iter(host.labels().keys().cloned());
    assert_eq!(labels(&apply("first", &["a", "b"]).await), ["a", "b"]);
    assert_eq!(labels(&apply("second", &["c"]).await), ["a", "b", "c"]);
    let last = apply("first", &["b"]).await;
    assert_eq!(labels(&last), ["b", "c"]);
    assert_eq!(revision(&apply("first", &["b"]).await), revision(&last));

    let status =
        json!({"apiVersion": "keylane.example/v1", "kind": "Host", "status": {"phase": "Ready"}});
    let (params, status) = (PatchParams::apply("first"), Patch::Apply(status));
    let written = hosts.patch_status("a", &params, &status).await.unwrap();
    assert_eq!((written.phase(), labels(&written)), (Phase::Ready, labels(&last)));
}

async fn selectors_take_sets(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client, namespace);
    for (name, tier) in [("a", json!("web")), ("b", json!("db")), ("c", json!(null))] {
        create(&hosts, name).await;
        patch(&hosts, name, json!({"metadata": {"labels": {"tier": tier}}})).await.unwrap();
    }
    for (selector, expected) in [
        ("tier in (web, db)", "ab"),
        ("tier notin (web,cache)", "bc"),
        ("tier in (web,db),tier!=db", "a"),
        ("tier==db", "b"),
        ("tier", "ab"),
        ("!tier", "c"),
    ] {
        let listed = hosts.list(&ListParams::default().labels(selector)).await.unwrap();
        assert_eq!(String::from_iter(listed.iter().map(Host::name_any)), expected, "{selector}");
    }
}

/// The real server compacts only every five minutes.
#[tokio::test(start_paused = true)]
async fn a_compacted_revision_is_gone() {
    let server = ApiServer::new();
    let hosts = Api::namespaced(server.client(), "lab");
    let old = create(&hosts, "a").await.resource_version().unwrap();
    create(&hosts, "b").await;
    let token = hosts.list(&ListParams::default().limit(1)).await.unwrap().metadata.continue_;
    create(&hosts, "c").await;
    server.compact();
    assert_eq!(code(hosts.list(&ListParams::default().continue_token(&token.unwrap())).await), 410);
    let events: Vec<_> = hosts.watch(&WatchParams::default(), &old).await.unwrap().collect().await;
    assert!(matches!(&events[..], [Ok(WatchEvent::Error(status))] if status.code == 410));
}
