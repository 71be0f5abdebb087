//! Related objects.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;
use kube::{Resource, ResourceExt};

use super::{controller, namespace_with_hosts};
use crate::log::{Log, succeed};
use crate::support::eventually;

/// Makes changes until one arrives as an event, and not in the related kind's first list, which
/// triggers every host. From then on that watch is known to be up.
async fn until_only(name: &str, log: &Log, mut change: impl AsyncFnMut(usize)) {
    let mut attempt = 0;
    eventually("a change triggers its host alone", async || {
        log.take();
        attempt += 1;
        change(attempt).await;
        eventually("the host runs", async || log.count(name) > 0).await;
        log.entries().iter().all(|run| run == name)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_child_triggers_its_owner_when_it_comes_and_when_it_goes() {
    let namespace = namespace_with_hosts("owns", 3).await;
    let (log, children) = (Log::default(), namespace.api::<ConfigMap>());
    let _running =
        log.run(controller(&namespace).owns(children.clone(), Config::default()), succeed);
    let owner = namespace.hosts().get("host-0001").await.unwrap();
    let create = async |name: String| {
        let owner_references = Some(Vec::from_iter(owner.controller_owner_ref(&())));
        let metadata = ObjectMeta { name: Some(name), owner_references, ..Default::default() };
        let child = ConfigMap { metadata, ..Default::default() };
        children.create(&PostParams::default(), &child).await.unwrap();
    };
    until_only("host-0001", &log, async |attempt| create(format!("child-{attempt}")).await).await;

    log.take();
    children.delete("child-1", &DeleteParams::default()).await.unwrap();
    eventually("the owner runs", async || log.count("host-0001") > 0).await;
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_watched_object_triggers_the_host_that_the_mapper_names() {
    let namespace = namespace_with_hosts("watches", 3).await;
    let (log, secrets) = (Log::default(), namespace.api::<Secret>());
    let mapper = |secret: Secret| Some(ObjectRef::new("host-0002").within(&secret.namespace()?));
    let builder = controller(&namespace).watches(secrets.clone(), Config::default(), mapper);
    let _running = log.run(builder, succeed);
    until_only("host-0002", &log, async |attempt| {
        let metadata = ObjectMeta { name: Some(format!("secret-{attempt}")), ..Default::default() };
        let secret = Secret { metadata, ..Default::default() };
        secrets.create(&PostParams::default(), &secret).await.unwrap();
    })
    .await;
}
