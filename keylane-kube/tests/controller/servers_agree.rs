//! The server in memory answers as the real one does: each case runs on both. These are the answers
//! that operators depend on most. The test `differential` compares many more.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node, PersistentVolumeClaim, Pod, Secret, Service};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use keylane_kube::testing::ApiServer;
use kube::api::{
    DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions, VersionMatch,
    WatchEvent, WatchParams,
};
use kube::{Api, Client, CustomResourceExt, Discovery, Resource, ResourceExt};
use serde::de::DeserializeOwned;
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
    most_kinds_answer_a_delete_with_a_status,
    each_kind_has_its_own_rule_for_generations,
    a_terminating_object_takes_no_new_finalizer,
    an_apply_shares_fields_and_finalizers_with_other_managers,
    a_write_to_the_wrong_address_is_refused,
    what_is_empty_changes_nothing,
    a_field_selector_sees_absent_fields_and_booleans,
    a_list_at_version_zero_is_whole_and_one_in_the_future_times_out,
    discovery_finds_built_in_and_custom_kinds,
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

fn object<K: DeserializeOwned>(name: &str, mut fields: Value) -> K {
    fields["metadata"]["name"] = name.into();
    serde_json::from_value(fields).unwrap()
}

fn pod_spec() -> Value {
    json!({"containers": [{"name": "main", "image": "app:1"}]})
}

fn deployment() -> Deployment {
    let labels = json!({"app": "a"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod_spec()});
    object("a", json!({"spec": {"selector": {"matchLabels": labels}, "template": template}}))
}

async fn most_kinds_answer_a_delete_with_a_status(client: Client, namespace: &str) {
    let (post, delete) = (PostParams::default(), DeleteParams::default());
    let hosts = Api::namespaced(client.clone(), namespace);
    let uid = create(&hosts, "a").await.uid().unwrap();
    let status = hosts.delete("a", &delete).await.unwrap().unwrap_right();
    assert_eq!(status.details.unwrap().uid, uid);

    let maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    maps.create(&post, &object("a", json!({}))).await.unwrap();
    assert!(maps.delete("a", &DeleteParams::default().dry_run()).await.unwrap().is_right());
    assert!(maps.delete("a", &delete).await.unwrap().is_right());
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    pods.create(&post, &object("a", json!({"spec": pod_spec()}))).await.unwrap();
    assert!(pods.delete("a", &delete).await.unwrap().is_left());

    let deployments = Api::namespaced(client, namespace);
    deployments.create(&post, &deployment()).await.unwrap();
    let kept = deployments.delete("a", &DeleteParams::foreground()).await.unwrap().unwrap_left();
    assert_eq!(kept.finalizers(), ["foregroundDeletion"]);
    assert!(deployments.delete("a", &DeleteParams::background()).await.unwrap().is_right());
}

async fn each_kind_has_its_own_rule_for_generations(client: Client, namespace: &str) {
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    let node: Node = object("a", json!({"spec": {"unschedulable": true}}));
    let node = Api::all(client.clone()).create(&dry_run, &node).await.unwrap();
    let service: Service = object("a", json!({"spec": {"ports": [{"port": 80}]}}));
    let service = Api::namespaced(client.clone(), namespace).create(&dry_run, &service).await;
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    let claim: PersistentVolumeClaim = object("a", json!({"spec": spec}));
    let claim = Api::namespaced(client.clone(), namespace).create(&dry_run, &claim).await;
    let all = [node.metadata, service.unwrap().metadata, claim.unwrap().metadata];
    assert_eq!(all.map(|it| it.generation), [None; 3]);

    let (deployments, post) = (Api::namespaced(client, namespace), PostParams::default());
    deployments.create(&post, &deployment()).await.unwrap();
    let mut edited = deployment();
    edited.labels_mut().insert("a".into(), "b".into());
    assert_eq!(deployments.replace("a", &post, &edited).await.unwrap().meta().generation, Some(1));
    edited.annotations_mut().insert("a".into(), "b".into());
    assert_eq!(deployments.replace("a", &post, &edited).await.unwrap().meta().generation, Some(2));
}

async fn a_terminating_object_takes_no_new_finalizer(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client, namespace);
    let finalizers =
        async |all: &[&str]| patch(&hosts, "a", json!({"metadata": {"finalizers": all}})).await;
    create(&hosts, "a").await;
    finalizers(&["keylane.example/a"]).await.unwrap();
    let terminating = hosts.delete("a", &DeleteParams::default()).await.unwrap().unwrap_left();
    assert_eq!(code(finalizers(&["keylane.example/a", "keylane.example/b"]).await), 422);
    assert_eq!(revision(&finalizers(&[]).await.unwrap()), revision(&terminating));
    assert_eq!(code(hosts.get("a").await), 404);
}

async fn an_apply_shares_fields_and_finalizers_with_other_managers(
    client: Client,
    namespace: &str,
) {
    let maps = Api::<ConfigMap>::namespaced(client, namespace);
    let send = async |manager: &str, body: Value| {
        maps.patch("a", &PatchParams::apply(manager), &Patch::Apply(body)).await
    };
    let apply = async |manager: &str, fields: Value| {
        send(manager, json!(object::<ConfigMap>("a", fields))).await
    };
    let with =
        |finalizer: &str| json!({"metadata": {"finalizers": [finalizer]}, "data": {"k": "v"}});
    apply("first", with("keylane.example/a")).await.unwrap();
    let shared = apply("second", with("keylane.example/b")).await.unwrap();
    assert_eq!(shared.finalizers(), ["keylane.example/a", "keylane.example/b"]);
    assert_eq!(code(apply("first", json!({"data": {"k": "other"}})).await), 409);
    let left = apply("first", json!({})).await.unwrap();
    assert_eq!((left.finalizers(), &left.data), (&shared.finalizers()[1..], &shared.data));

    assert_eq!(code(send("first", json!({"apiVersion": "v1", "data": {}})).await), 400);
    assert_eq!(code(send("first", json!(left)).await), 400);
    assert_eq!(apply("second", json!({})).await.unwrap().data, None);
    maps.delete("a", &DeleteParams::default()).await.unwrap();
    assert_eq!(code(apply("first", json!({"metadata": {"uid": left.uid()}})).await), 409);
}

async fn a_write_to_the_wrong_address_is_refused(client: Client, namespace: &str) {
    let (maps, post) =
        (Api::<ConfigMap>::namespaced(client.clone(), namespace), PostParams::default());
    let map = |name, metadata: Value| object::<ConfigMap>(name, json!({"metadata": metadata}));
    assert_eq!(code(maps.create(&post, &map("a", json!({"resourceVersion": "1"}))).await), 500);
    assert_eq!(code(maps.create(&post, &map("Not_Valid", json!({}))).await), 422);
    assert_eq!(code(maps.create(&post, &map("a", json!({"namespace": "default"}))).await), 400);
    let here = map("a", json!({"namespace": namespace}));
    assert_eq!(code(Api::all(client).create(&post, &here).await), 405);
    maps.create(&post, &here).await.unwrap();
    assert_eq!(code(maps.replace("a", &post, &map("b", json!({}))).await), 400);
    let other_uid = Patch::Merge(json!({"metadata": {"uid": "another"}}));
    assert_eq!(code(maps.patch("a", &PatchParams::default(), &other_uid).await), 422);
}

async fn what_is_empty_changes_nothing(client: Client, namespace: &str) {
    let hosts = Api::namespaced(client.clone(), namespace);
    let created = create(&hosts, "a").await;
    let empty = json!({"metadata": {"labels": {}, "finalizers": []}});
    assert_eq!(revision(&patch(&hosts, "a", empty).await.unwrap()), revision(&created));

    let (secrets, post) = (Api::<Secret>::namespaced(client, namespace), PostParams::default());
    let secret = object("a", json!({"stringData": {"k": "v"}}));
    let created = secrets.create(&post, &secret).await.unwrap();
    assert_eq!((json!(created.data), &created.string_data), (json!({"k": "dg=="}), &None));
    assert_eq!(revision(&secrets.replace("a", &post, &secret).await.unwrap()), revision(&created));
}

async fn a_field_selector_sees_absent_fields_and_booleans(client: Client, namespace: &str) {
    let (pods, post) = (Api::<Pod>::namespaced(client, namespace), PostParams::default());
    let mut spec = pod_spec();
    pods.create(&post, &object("a", json!({"spec": spec}))).await.unwrap();
    (spec["nodeName"], spec["hostNetwork"]) = (json!("n"), json!(true));
    pods.create(&post, &object("b", json!({"spec": spec}))).await.unwrap();
    let list = async |fields| pods.list(&ListParams::default().fields(fields)).await;
    for (fields, expected) in [
        ("spec.nodeName=", "a"),
        ("spec.nodeName!=", "b"),
        ("spec.hostNetwork=true", "b"),
        ("spec.hostNetwork=false", "a"),
    ] {
        let listed = list(fields).await.unwrap();
        assert_eq!(String::from_iter(listed.iter().map(Pod::name_any)), expected, "{fields}");
    }
    assert_eq!(code(list("spec.hostname=a").await), 400);
}

async fn a_list_at_version_zero_is_whole_and_one_in_the_future_times_out(
    client: Client,
    namespace: &str,
) {
    let hosts = Api::namespaced(client.clone(), namespace);
    create(&hosts, "a").await;
    let last = create(&hosts, "b").await.resource_version().unwrap();
    // This waits until the server's cache has both.
    hosts
        .list(&ListParams::default().at(&last).matching(VersionMatch::NotOlderThan))
        .await
        .unwrap();
    let get = |query| {
        http::Request::get(format!("{}?{query}", hosts.resource_url())).body(vec![]).unwrap()
    };
    let page: Value = client.request(get("limit=1&resourceVersion=0")).await.unwrap();
    assert_eq!(page["items"].as_array().unwrap().len(), 2);

    // kube's usual client would repeat a 504 for minutes.
    let client = match namespace {
        "lab" => client.clone(),
        _ => {
            let mut config = crate::support::Cluster::shared().await.config().await;
            config.default_retry = false;
            config.try_into().unwrap()
        }
    };
    assert_eq!(code(client.request::<Value>(get("resourceVersion=999999999")).await), 504);
}

async fn discovery_finds_built_in_and_custom_kinds(client: Client, namespace: &str) {
    create(&Api::namespaced(client.clone(), namespace), "a").await;
    let discovery = || Discovery::new(client.clone()).filter(&["", "keylane.example"]);
    for found in [discovery().run().await.unwrap(), discovery().run_aggregated().await.unwrap()] {
        let describe = |group, kind| {
            let (resource, abilities) = found.get(group).unwrap().recommended_kind(kind).unwrap();
            format!("{} {} {:?}", resource.api_version, resource.plural, abilities.scope)
        };
        assert_eq!(describe("", "Node"), "v1 nodes Cluster");
        assert_eq!(describe("keylane.example", "Host"), "keylane.example/v1 hosts Namespaced");
    }
}

#[tokio::test(start_paused = true)]
async fn a_definition_goes_after_its_objects_and_its_kind_with_it() {
    let client = ApiServer::new().client();
    let hosts = Api::namespaced(client.clone(), "lab");
    let definitions = Api::<CustomResourceDefinition>::all(client.clone());
    crate::support::host::install::<Host>(client.clone()).await.unwrap();
    create(&hosts, "a").await;
    patch(&hosts, "a", json!({"metadata": {"finalizers": ["keylane.example/a"]}})).await.unwrap();
    let events = hosts.watch(&WatchParams::default(), "0").await.unwrap();

    definitions.delete(Host::crd_name(), &DeleteParams::default()).await.unwrap();
    assert!(hosts.get("a").await.unwrap().metadata.deletion_timestamp.is_some());
    patch(&hosts, "a", json!({"metadata": {"finalizers": null}})).await.unwrap();
    assert_eq!(code(definitions.get(Host::crd_name()).await), 404);
    assert_eq!(code(hosts.list(&ListParams::default()).await), 404);
    let events: Vec<_> = events.try_collect().await.unwrap();
    assert!(matches!(
        events[..],
        [WatchEvent::Added(_), WatchEvent::Modified(_), WatchEvent::Deleted(_)]
    ));

    crate::support::host::install::<Host>(client).await.unwrap();
    create(&hosts, "a").await;
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_imitated_is_refused_by_name() {
    fn message<T: std::fmt::Debug>(outcome: kube::Result<T>) -> String {
        let Err(kube::Error::Api(status)) = outcome else { panic!("not refused: {outcome:?}") };
        status.message.replace("the API server in memory does not support ", "")
    }
    let client = ApiServer::new().client();
    let deployments = Api::namespaced(client.clone(), "lab");
    deployments.create(&PostParams::default(), &deployment()).await.unwrap();
    assert_eq!(message(deployments.get_scale("a").await), "the subresource scale");
    let patch = Patch::Strategic(json!({"spec": {"template": {"spec": pod_spec()}}}));
    let patched = deployments.patch("a", &PatchParams::default(), &patch).await;
    assert_eq!(message(patched), "a strategic merge patch of containers");
    let ranges = Api::<k8s_openapi::api::core::v1::LimitRange>::namespaced(client, "lab");
    assert_eq!(message(ranges.get("a").await), "limitranges in version v1");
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
