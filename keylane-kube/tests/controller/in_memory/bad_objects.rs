//! Objects that do not parse, and those on which a closure panics.

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::replicas::ClusterLimit;
use keylane_kube::{Demand, LimitRules, NotReconciled, ObjectKey, ProvisioningLimit, Share};
use kube::Resource;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::ObjectRef;

use super::*;

const TOO_LARGE: u64 = 1 << 40;

impl Lab {
    /// The hosts, for writes whose reply is no `Host`.
    fn untyped(&self) -> Api<DynamicObject> {
        Api::namespaced_with(self.server.client(), "lab", &ApiResource::erase::<Host>(&()))
    }

    async fn set_failures(&self, name: &str, failures: u64) {
        let status = Patch::Merge(json!({"status": {"failures": failures}}));
        self.untyped().patch_status(name, &PatchParams::default(), &status).await.unwrap();
    }

    async fn set_image(&self, name: &str, image: Value) {
        let spec = Patch::Merge(json!({"spec": {"image": image}}));
        self.untyped().patch(name, &PatchParams::default(), &spec).await.unwrap();
    }

    async fn delete_untyped(&self, name: &str) {
        self.untyped().delete(name, &DeleteParams::default()).await.unwrap();
    }
}

fn assert_set_aside(running: &Running, name: &str, cause: &str) {
    let health = running.handle.health();
    assert!(health.set_aside[&format!("Host lab/{name}")].contains(cause), "{health}");
    assert!(health.is_ready() && health.is_live() && health.to_string().contains(name), "{health}");
    let key = running.handle.find(Some("lab"), name).unwrap();
    let explanation = running.handle.explain(&key).unwrap().to_string();
    assert!(explanation.contains(cause), "{explanation}");
}

#[tokio::test(start_paused = true)]
async fn an_object_in_a_list_that_does_not_parse_is_named_once_and_all_others_run() {
    let config = watcher::Config::default;
    for (number, config) in
        [config(), config().page_size(2), config().streaming_lists()].into_iter().enumerate()
    {
        let (lab, log, bad) =
            (Lab::with_hosts(3).await, Log::default(), format!("bad-in-list-{number}"));
        let [warnings, leaks] = [&*bad, "another-hosts-secret"].map(Log::of_warnings);
        lab.set_image(&name(0), json!("another-hosts-secret")).await;
        lab.create(&bad).await;
        lab.set_failures(&bad, TOO_LARGE).await;
        let link = lab.link("a");
        let running = log.run(Controller::builder(hosts(&link), config), succeed);
        sleep(SECOND).await;
        assert_eq!(log.take(), [0, 1, 2].map(name));
        assert_set_aside(&running, &bad, "status.failures does not parse");
        let key = running.handle.find(Some("lab"), &bad).unwrap();
        assert_eq!(running.handle.reconcile_now(&key).await, Err(NotReconciled::SetAside));

        lab.hide(&link, lab.set_failures(&bad, TOO_LARGE + 1)).await;
        sleep(HOUR).await;
        assert!(
            matches!(&warnings.entries()[..], [only] if only.contains("expected u32")),
            "{:?}",
            warnings.entries()
        );
        assert_eq!((leaks.len(), log.count(&bad)), (0, 0));

        lab.set_failures(&bad, 1).await;
        within(SECOND, "it runs once it is mended", || log.count(&bad) == 1).await;
        assert!(running.handle.health().set_aside.is_empty());
        assert_eq!(running.handle.explain(&key), None);
    }
}

#[tokio::test(start_paused = true)]
async fn events_that_do_not_parse_depose_nobody_and_delay_nothing() {
    for role in ROLES {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let running = log.run(role.builder(&lab.link("a")), succeed);
        sleep(LEASE).await;
        for round in 0..100 {
            lab.set_failures(&name(0), TOO_LARGE + round).await;
            sleep(11 * SECOND).await;
            assert!(running.handle.health().leading);
        }
        lab.create("new").await;
        within(SECOND, "a new host runs", || log.count("new") == 1).await;
        assert_eq!(log.count(&name(0)), 1);
        assert_set_aside(&running, &name(0), "expected u32");
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_does_not_parse_keeps_its_slot_until_its_delete_and_has_its_last_run() {
    for is_hidden in [false, true] {
        let (lab, log, limit) =
            (Lab::with_hosts(1).await, Log::default(), ProvisioningLimit::new(1));
        set_phase(&lab.hosts, &name(0), Phase::Provisioning).await.unwrap();
        let link = lab.link("a");
        let builder = alone(&link).limit(limit.clone(), Host::is_provisioning);
        let running = Log::default().run(builder.on_delete(log.deletes()), succeed);
        sleep(SECOND).await;
        lab.set_failures(&name(0), TOO_LARGE).await;
        sleep(HOUR).await;
        assert_eq!((limit.in_use(), running.store.len(), log.len()), (1, 1, 0));

        let delete = async {
            lab.delete_untyped(&name(0)).await;
            lab.create("new").await;
        };
        if is_hidden {
            lab.hide(&link, delete).await
        } else {
            delete.await
        };
        within(SECOND, "its slot is free", || limit.in_use() == 0).await;
        assert_eq!(log.take(), ["deleted host-000"]);
        assert!(running.handle.health().set_aside.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_was_never_read_takes_a_slot_until_it_is_mended_or_deleted() {
    for role in [None, Some(Role::Election), Some(Role::Shards)] {
        let (lab, limit) = (Lab::with_hosts(3).await, ProvisioningLimit::new(5));
        lab.set_failures(&name(0), TOO_LARGE).await;
        lab.set_failures(&name(1), TOO_LARGE).await;
        let link = lab.link("a");
        let shared = ClusterLimit::open(&replica(&link), "slots", 5).await.unwrap();
        let builder = match role {
            Some(Role::Shards) => alone(&link).cluster_limit(shared.clone(), Host::is_provisioning),
            _ => alone(&link).limit(limit.clone(), Host::is_provisioning),
        };
        let builder = role.into_iter().fold(builder, |builder, role| role.on(builder, &link));
        let running = Log::default().run(builder, succeed);
        let in_use = || limit.in_use() + shared.in_use();
        sleep(10 * LEASE).await;
        assert_eq!(in_use(), 2, "{role:?}");
        assert_set_aside(&running, &name(1), "expected u32");

        lab.delete_untyped(&name(0)).await;
        within(LEASE, "the deleted one's is free", || in_use() == 1).await;
        lab.set_failures(&name(1), 0).await;
        within(2 * LEASE, "the mended one's is free", || in_use() == 0).await;
        assert_eq!(running.handle.stats().waiting, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_spec_takes_no_slot_and_a_bad_status_takes_one() {
    let (lab, limit) = (Lab::with_hosts(2).await, ProvisioningLimit::new(5));
    let builder = alone(&lab.link("a")).limit(limit.clone(), Host::is_provisioning);
    let _running = Log::default().run(builder, succeed);
    sleep(SECOND).await;
    lab.set_image(&name(0), json!(7)).await;
    sleep(SECOND).await;
    assert_eq!(limit.in_use(), 0);
    lab.set_failures(&name(1), TOO_LARGE).await;
    sleep(HOUR).await;
    assert_eq!(limit.in_use(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_child_that_does_not_parse_triggers_its_owner_and_stops_nothing() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let (owner, link) = (lab.hosts.get(&name(0)).await.unwrap(), lab.link("a"));
    let related = Source::new(hosts(&link), watcher::Config::default().labels("child"));
    let own = Controller::builder(hosts(&link), watcher::Config::default().labels("!child"));
    let running = log.run(own.owns_source(related), succeed);
    sleep(SECOND).await;
    log.take();
    let metadata = json!({"name": "child", "labels": {"child": "yes"}, "ownerReferences": [owner.owner_ref(&())]});
    let child = json!({"apiVersion": "keylane.example/v1", "kind": "Host", "metadata": metadata, "spec": 7});
    lab.untyped()
        .create(&PostParams::default(), &serde_json::from_value(child).unwrap())
        .await
        .unwrap();
    sleep(SECOND).await;
    assert!(running.handle.health().set_aside.contains_key("Host lab/child"));
    lab.delete_untyped("child").await;
    sleep(SECOND).await;
    assert_eq!(log.take(), [0, 0].map(name));
    assert!(running.handle.health().set_aside.is_empty());
}

fn check(host: &Host) {
    assert!(host.spec.image != "bad", "a panic that the test asked for");
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_panics_on_an_object_sets_only_that_aside() {
    type Setup = fn(Source<Host>) -> ControllerBuilder<Host>;
    fn limited(source: Source<Host>, rules: LimitRules<Host>) -> ControllerBuilder<Host> {
        Controller::for_source(source).limit_with(ProvisioningLimit::new(5), rules)
    }
    fn giving<T: Clone>(value: T) -> impl Fn(&Host) -> T {
        move |host| {
            check(host);
            value.clone()
        }
    }
    let setups: [Setup; 8] = [
        |it| Controller::for_source(it).group_by(giving(Some(1)), 1),
        |it| Controller::for_source(it.predicate(giving(Some(1)))),
        |it| Controller::for_source(it.wrap(|events| events.modify(|host| check(host)))),
        |it| {
            Controller::for_source(it.wrap(|events| {
                events.then(async |event| event.map(|event| event.modify(|host| check(host))))
            }))
        },
        |it| limited(it, LimitRules::new(giving(false))),
        |it| limited(it, LimitRules::new(|_| false).demand(giving(Demand::new()))),
        |it| limited(it, LimitRules::new(|_| false).failed(giving(false))),
        |it| {
            limited(
                it,
                LimitRules::new(|_| false).scope_share(
                    "zone",
                    Share::percent(50).unwrap(),
                    giving(None),
                ),
            )
        },
    ];
    for (number, setup) in setups.into_iter().enumerate() {
        let (lab, log, bad) =
            (Lab::with_hosts(2).await, Log::default(), format!("bad-for-closure-{number}"));
        let warnings = Log::of_warnings(&bad);
        lab.create(&bad).await;
        lab.set_image(&bad, json!("bad")).await;
        let running = log.run(setup(source(&lab.link("a"))).on_delete(log.deletes()), succeed);
        for failures in 1..4 {
            sleep(LEASE).await;
            lab.set_failures(&bad, failures).await;
        }
        lab.create("new").await;
        sleep(SECOND).await;
        assert_eq!(log.take(), ["host-000", "host-001", "new"], "{number}");
        assert_set_aside(&running, &bad, "panicked: a panic that the test asked for");
        assert_eq!(warnings.len(), 1, "{:?}", warnings.entries());

        lab.set_image(&bad, json!("good")).await;
        within(SECOND, "it runs once it is mended", || log.count(&bad) == 1).await;
        assert!(running.handle.health().set_aside.is_empty());
        lab.set_image(&bad, json!("bad")).await;
        lab.delete(&bad).await;
        within(SECOND, "it has its last run", || log.count(&format!("deleted {bad}")) == 1).await;
        assert!(running.handle.health().set_aside.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_of_the_queue_that_panics_on_a_key_stops_no_other() {
    let (lab, log) = (Lab::with_hosts(3).await, Log::default());
    let tenant =
        |key: &ObjectKey| assert!(key.name() != name(1), "a panic that the test asked for");
    let builder = alone(&lab.link("a")).queue(|queue| queue.fair_by(tenant));
    let running = log.run(builder.resync_every(LEASE), succeed);
    sleep(2 * LEASE + SECOND).await;
    assert!(log.count(&name(0)) > 1 && log.count(&name(2)) > 1);
    assert!(running.handle.health().set_aside.contains_key("Host lab/host-001"));
}

#[tokio::test(start_paused = true)]
async fn a_mapper_that_panics_on_an_object_still_maps_the_others() {
    fn namesake(map: &ConfigMap) -> Option<ObjectRef<Host>> {
        assert!(map.name_any() != "bad", "a panic that the test asked for");
        Some(ObjectRef::new(&map.name_any()).within("lab"))
    }
    for form in ["watches", "watches_source", "watches_stream"] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let (link, config) = (lab.link("a"), watcher::Config::default());
        let (builder, maps) = (alone(&link), Api::<ConfigMap>::namespaced(link.client(), "lab"));
        let builder = match form {
            "watches" => builder.watches(maps.clone(), config, |map| namesake(&map)),
            "watches_source" => builder.watches_source(Source::new(maps.clone(), config), namesake),
            _ => builder
                .watches_stream(kube::runtime::watcher(maps.clone(), config), |map| namesake(&map)),
        };
        let running = log.run(builder, succeed);
        sleep(SECOND).await;
        log.take();
        for name in ["bad", "host-000"] {
            maps.create(&PostParams::default(), &config_map(name)).await.unwrap();
        }
        sleep(SECOND).await;
        assert_eq!(log.take(), ["host-000"], "{form}");
        assert_eq!(running.handle.health().set_aside.len(), usize::from(form != "watches_stream"));
        maps.delete("bad", &DeleteParams::default()).await.unwrap();
        within(SECOND, "it is forgotten", || running.handle.health().set_aside.is_empty()).await;
    }
}
