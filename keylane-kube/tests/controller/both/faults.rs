//! An object that does not parse, and the echoes of a failing reconciler.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use keylane_kube::{Object, track_writes};
use kube::CustomResource;
use kube::api::{ApiResource, DynamicObject};

use super::*;

on_both!(
    a_number_that_is_too_large_for_its_field_stops_only_its_object,
    a_write_that_raises_the_generation_does_not_cut_its_own_backoff_short,
);

async fn a_number_that_is_too_large_for_its_field_stops_only_its_object(
    client: Client,
    namespace: &str,
) {
    let (hosts, log) = (with_hosts(&client, namespace, 3).await, Log::default());
    let untyped =
        Api::<DynamicObject>::namespaced_with(client, namespace, &ApiResource::erase::<Host>(&()));
    let set_failures = async |name, failures: u64| {
        let status = Patch::Merge(json!({"status": {"failures": failures}}));
        untyped.patch_status(name, &PatchParams::default(), &status).await.unwrap();
    };
    set_failures("host-0", 1 << 40).await;
    let running = log.run(controller(&hosts).on_delete(log.deletes()), succeed);
    running.catch_up(&hosts, "marker").await;
    assert_eq!(["host-0", "host-1", "host-2"].map(|it| log.count(it)), [0, 1, 1]);

    set_failures("host-1", 1 << 40).await;
    running.catch_up(&hosts, "second-marker").await;
    let health = running.handle.health();
    assert!(health.set_aside.len() == 2 && health.failing_requests.is_empty(), "{health}");

    set_failures("host-0", 1).await;
    untyped.delete("host-1", &DeleteParams::default()).await.unwrap();
    running.catch_up(&hosts, "third-marker").await;
    eventually("both have had a run", async || {
        log.count("host-0") + log.count("deleted host-1") == 2
    })
    .await;
    assert!(running.handle.health().set_aside.is_empty());
}

/// A kind with no subresource for its status.
#[derive(
    CustomResource, Clone, Debug, serde::Deserialize, schemars::JsonSchema, serde::Serialize,
)]
#[kube(group = "keylane.example", version = "v1", kind = "Note", namespaced)]
struct NoteSpec {
    text: String,
}

async fn a_write_that_raises_the_generation_does_not_cut_its_own_backoff_short(
    client: Client,
    namespace: &str,
) {
    /// Its reconciler makes the patch that `write` gives, and fails.
    async fn check<K>(client: Client, namespace: &str, spec: Value, write: fn(String) -> Value)
    where
        K: Object<DynamicType = (), Scope = kube::core::NamespaceResourceScope> + serde::Serialize,
    {
        let (users, log) = (Api::<K>::namespaced(client.clone(), namespace), Log::default());
        let object = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": {"name": "a"}, "spec": spec});
        users
            .create(&PostParams::default(), &serde_json::from_value(object).unwrap())
            .await
            .unwrap();
        let api = Api::<K>::namespaced(track_writes(client), namespace);
        let builder = Controller::builder(api.clone(), Config::default());
        let controller = builder
            .queue(|it| it.backoff(keylane::Backoff::exponential(HOUR, HOUR)))
            .build()
            .unwrap();
        let (handle, store) = (controller.handle(), controller.store());
        let reconcile = move |object: Arc<K>, log: Arc<Log>| {
            let (api, patch) =
                (api.clone(), Patch::Merge(write(object.resource_version().unwrap())));
            async move {
                log.push("");
                api.patch("a", &PatchParams::default(), &patch).await?;
                anyhow::bail!("a failure that the test asked for")
            }
        };
        let task = tokio::spawn(controller.run(reconcile, Arc::new(log.clone())));
        let backs_off = async |generation| {
            let has_echo =
                || store.state().iter().any(|it| it.meta().generation >= Some(generation));
            eventually("it has its echo", async || has_echo() && handle.stats().delayed == 1).await;
            let due_in = handle.status(&handle.find(Some(namespace), "a").unwrap()).unwrap().due_in;
            assert!(due_in > Some(HOUR / 2));
        };
        backs_off(2).await;
        assert_eq!(log.len(), 1);
        users
            .patch("a", &PatchParams::default(), &Patch::Merge(write("news".into())))
            .await
            .unwrap();
        backs_off(4).await;
        assert_eq!(log.len(), 2);
        task.abort();
    }

    let mut definition = <Note as kube::CustomResourceExt>::crd();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    definition.spec.versions[0].schema = serde_json::from_value(schema).unwrap();
    let definitions = Api::<CustomResourceDefinition>::all(client.clone());
    definitions.create(&PostParams::default(), &definition).await.unwrap();
    let notes = Api::<Note>::namespaced(client.clone(), namespace);
    eventually("the kind is served", async || notes.list(&Default::default()).await.is_ok()).await;
    check::<Note>(
        client.clone(),
        namespace,
        json!({"text": ""}),
        |it| json!({"status": {"seen": it}}),
    )
    .await;

    let labels = json!({"app": "a"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    check::<Deployment>(
        client,
        namespace,
        spec,
        |it| json!({"metadata": {"annotations": {"seen": it}}}),
    )
    .await;
}
