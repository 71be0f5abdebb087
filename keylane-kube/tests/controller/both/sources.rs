//! Predicates, shared watches, namespaces, and triggers that end a backoff.

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ApiResource, DynamicObject};
use kube::core::DeserializeGuard;
use kube::runtime::predicates;
use kube::runtime::reflector::ObjectRef;

use super::*;

on_both!(
    a_predicate_ends_a_loop_of_status_writes_and_the_store_still_has_them,
    controllers_share_one_watch_and_each_has_its_own_predicate,
    a_list_of_namespaces_is_one_store_and_deletes_no_live_object,
    the_missing_config_map_ends_a_backoff,
    a_stream_of_ones_own_fills_the_store,
    an_object_that_does_not_deserialize_stops_no_other,
    a_kind_may_be_known_only_at_run_time,
);

async fn a_predicate_ends_a_loop_of_status_writes_and_the_store_still_has_them(
    client: Client,
    namespace: &str,
) {
    let (hosts, log) = (with_hosts(&client, namespace, 2).await, Log::default());
    let source = Source::new(hosts.clone(), Config::default()).predicate(predicates::generation);
    let api = hosts.clone();
    let running = log.run(Controller::for_source(source), move |host| {
        let hosts = api.clone();
        async move {
            count_up(&hosts, &host).await?;
            Ok(if host.name_any() == "host-0" { Action::done() } else { Action::give_up() })
        }
    });
    let written = || running.store.state_filter(|host| count_of(host) > 0).len();
    eventually("the store has both writes", async || written() == 2).await;
    running.catch_up(&hosts, "marker").await;
    assert_eq!([log.count("host-0"), log.count("host-1")], [1, 1]);

    patch(&hosts, "host-1", json!({"spec": {"image": "v2"}})).await;
    eventually("a new spec runs it", async || log.count("host-1") == 2).await;
}

async fn controllers_share_one_watch_and_each_has_its_own_predicate(
    client: Client,
    namespace: &str,
) {
    let hosts = with_hosts(&client, namespace, 1).await;
    let [watches, all, specs] = [(); 3].map(|()| Log::default());
    let started = watches.clone();
    let source = Source::new(hosts.clone(), Config::default()).wrap(move |events| {
        started.push("watch");
        events
    });
    let first = all.run(Controller::for_source(source.clone()), succeed);
    let second =
        specs.run(Controller::for_source(source.predicate(predicates::generation)), succeed);
    eventually("both have run it", async || all.len() + specs.len() == 2).await;

    patch(&hosts, "host-0", json!({"metadata": {"labels": {"a": "b"}}})).await;
    first.catch_up(&hosts, "marker").await;
    assert_eq!([all.count("host-0"), specs.count("host-0")], [2, 1]);

    drop(first);
    create(&hosts, "late").await;
    eventually("the second goes on alone", async || specs.count("late") == 1).await;
    assert_eq!((watches.len(), second.store.len()), (1, 3));
}

async fn a_list_of_namespaces_is_one_store_and_deletes_no_live_object(
    client: Client,
    namespace: &str,
) {
    let names = ["a", "b", "unwatched"].map(|suffix| format!("{namespace}-{suffix}"));
    let mut apis = Vec::new();
    for name in &names {
        let metadata = ObjectMeta { name: Some(name.clone()), ..Default::default() };
        let made = Namespace { metadata, ..Default::default() };
        Api::all(client.clone()).create(&PostParams::default(), &made).await.unwrap();
        apis.push(with_hosts(&client, name, 2).await);
    }
    let source = Source::in_namespaces(Api::all(client), Config::default(), &names[..2]).unwrap();
    let log = Log::default();
    let builder = Controller::for_source(source).on_delete(log.deletes());
    let running = log.run(builder, succeed);
    eventually("both have listed", async || log.len() == 4).await;

    for (hosts, name) in apis.iter().zip(["host-0", "host-1", "host-0"]).rev() {
        delete(hosts, name).await;
    }
    running.catch_up(&apis[0], "marker").await;
    running.catch_up(&apis[1], "marker").await;
    assert_eq!([log.count("deleted host-0"), log.count("deleted host-1")], [1, 1]);
    assert_eq!(running.store.len(), 4);
}

async fn the_missing_config_map_ends_a_backoff(client: Client, namespace: &str) {
    let (hosts, log) = (with_hosts(&client, namespace, 1).await, Log::default());
    let maps = Api::<ConfigMap>::namespaced(keylane_kube::track_writes(client), namespace);
    let source = Source::new(maps.clone(), Config::default());
    let (cache, namesake) = (source.store(), |map: &ConfigMap| {
        Some(ObjectRef::new(&map.name_any()).within(&map.namespace()?))
    });
    let builder = slow_to_retry(controller(&hosts)).watches_source(source, namesake);
    let running = log.run(builder, move |_| {
        let found = cache.find(|map| map.name_any() == "host-0");
        async { found.map(|_| Action::done()).ok_or(anyhow::anyhow!("no ConfigMap")) }
    });
    eventually("it backs off", async || running.handle.stats().delayed == 1).await;

    let map = child_of(&hosts.get("host-0").await.unwrap());
    maps.create(&PostParams::default(), &map).await.unwrap();
    eventually("it has succeeded", async || log.len() == 2 && running.is_quiet()).await;
    assert_eq!(running.handle.stats().delayed, 0);
}

async fn a_stream_of_ones_own_fills_the_store(client: Client, namespace: &str) {
    let (hosts, log) = (with_hosts(&client, namespace, 2).await, Log::default());
    let source = Source::from_stream(kube::runtime::watcher(hosts.clone(), Config::default()));
    let running = log.run(Controller::for_source(source.clone()), succeed);
    running.catch_up(&hosts, "marker").await;
    assert_eq!((log.len(), source.store().len()), (3, 3));
}

async fn an_object_that_does_not_deserialize_stops_no_other(client: Client, namespace: &str) {
    /// A host whose spec has to have an image that is a number.
    #[derive(Clone, Debug, serde::Deserialize, Resource)]
    #[resource(inherit = Host)]
    struct Strict {
        metadata: ObjectMeta,
        #[serde(rename = "spec", deserialize_with = "numeric_image")]
        _image: u32,
    }

    fn numeric_image<'de, D: serde::Deserializer<'de>>(spec: D) -> Result<u32, D::Error> {
        let spec: HostSpec = serde::Deserialize::deserialize(spec)?;
        spec.image.parse().map_err(serde::de::Error::custom)
    }

    let (hosts, log) = (with_hosts(&client, namespace, 2).await, Log::default());
    patch(&hosts, "host-1", json!({"spec": {"image": "7"}})).await;
    let guarded = Api::<DeserializeGuard<Strict>>::namespaced(client, namespace);
    let reconcile = async |host: Arc<DeserializeGuard<Strict>>, log: Arc<Log>| {
        log.push(format!("{} {}", host.name_any(), host.0.is_ok()));
        anyhow::Ok(Action::done())
    };
    let controller = Controller::builder(guarded, Config::default()).build().unwrap();
    tokio::spawn(controller.run(reconcile, Arc::new(log.clone())));
    eventually("both have run", async || log.len() == 2).await;
    assert_eq!(log.take(), ["host-0 false", "host-1 true"]);
}

async fn a_kind_may_be_known_only_at_run_time(client: Client, namespace: &str) {
    let (kind, log) = (ApiResource::erase::<Host>(&()), Log::default());
    with_hosts(&client, namespace, 1).await;
    let api = Api::<DynamicObject>::all_with(client, &kind);
    let source = Source::in_namespaces_with(api, Config::default(), [namespace], kind).unwrap();
    let reconcile = async |host: Arc<DynamicObject>, log: Arc<Log>| {
        log.push(host.name_any());
        anyhow::Ok(Action::done())
    };
    tokio::spawn(
        Controller::for_source(source).build().unwrap().run(reconcile, Arc::new(log.clone())),
    );
    eventually("it has run", async || log.entries() == ["host-0"]).await;
}
