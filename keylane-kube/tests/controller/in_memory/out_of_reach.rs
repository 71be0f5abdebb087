//! Namespaces that are forbidden, and kinds that are not installed.

use std::cell::Cell;
use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::{ObjectKey, ProvisioningLimit, track_writes};
use kube::api::ObjectMeta;
use kube::{Client, Resource};

use super::*;

fn close(link: &Link, resource: &'static str, fault: Fault) {
    link.intercept(move |it| {
        (it.namespace.as_deref() == Some("other") && it.resource == resource).then_some(fault)
    });
}

fn in_both<K>(client: &Client) -> Source<K>
where
    K: keylane_kube::Object<DynamicType = (), Scope = kube::core::NamespaceResourceScope>,
{
    Source::in_namespaces(Api::all(client.clone()), Default::default(), ["lab", "other"]).unwrap()
}

async fn near_and_far() -> Lab {
    let lab = Lab::with_hosts(0).await;
    lab.create("near").await;
    lab.elsewhere().create("far").await;
    lab
}

#[tokio::test(start_paused = true)]
async fn a_namespace_that_cannot_be_listed_at_the_start_stops_only_its_own_objects() {
    let faults = [
        (Fault::Refuse(403), SECOND),
        (Fault::Refuse(500), 12 * SECOND),
        (Fault::Hang, 12 * SECOND),
    ];
    for role in [None, Some(Role::Election), Some(Role::Shards)] {
        for (fault, bound) in faults {
            let (lab, log) = (near_and_far().await, Log::default());
            let link = lab.link("a");
            close(&link, "hosts", fault);
            let builder = Controller::for_source(in_both(&link.client())).on_delete(log.deletes());
            let builder = role.into_iter().fold(builder, |builder, role| role.on(builder, &link));
            let running = log.run(builder, succeed);
            let what = format!("{role:?} {fault:?}");
            within(bound + role.map_or(Duration::ZERO, |_| LEASE), &what, || log.len() == 1).await;
            sleep(10 * LEASE).await;
            assert_eq!(log.take(), ["near"], "{what}");
            let health = running.handle.health();
            assert!(health.leading && health.to_string().contains("other/hosts"), "{health}");
            assert_eq!(health.is_ready(), fault == Fault::Refuse(403), "{health}");

            link.intercept(|_| None);
            within(HOUR / 8, "the other runs", || log.count("far") == 1).await;
            lab.elsewhere().delete("far").await;
            within(SECOND, "it has its last run", || log.count("deleted far") == 1).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_owner_goes_on_without_a_namespace_that_has_been_closed_and_trusts_nothing_of_it() {
    for role in ROLES {
        let (lab, [log, deletes]) = (near_and_far().await, [(); 2].map(|()| Log::default()));
        lab.elsewhere().create("gone").await;
        let builder = |link: &Link| {
            let builder = Controller::for_source(in_both(&link.client()));
            role.on(builder, link).on_delete(deletes.deletes())
        };
        let (first, link) = (Log::default().run(builder(&lab.link("a")), succeed), lab.link("b"));
        sleep(LEASE).await;
        let second = log.run(builder(&link), succeed);
        sleep(LEASE).await;
        close(&link, "hosts", Fault::Refuse(403));
        link.break_watches();
        sleep(SECOND).await;
        lab.elsewhere().delete("gone").await;
        sleep(SECOND).await;
        shut_down(first).await;
        sleep(LEASE).await;
        log.take();
        for round in 0..10 {
            lab.patch("near", json!({"spec": {"image": round.to_string()}})).await;
            lab.create(&name(round)).await;
            within(SECOND, "the open namespace is served", || log.len() == 2).await;
            assert!(!log.take().contains(&"far".to_owned()));
            sleep(LEASE).await;
        }
        let far = second.handle.find(Some("other"), "far").unwrap();
        let mut run = tokio::spawn(second.handle.reconcile_now(&far));
        sleep(LEASE).await;
        let explanation = second.handle.explain(&far).unwrap().to_string();
        assert!(
            explanation.contains("other/hosts") && explanation.contains("403"),
            "{explanation}"
        );

        link.intercept(|_| None);
        tokio::time::timeout(5 * LEASE, &mut run).await.unwrap().unwrap().unwrap();
        sleep(LEASE).await;
        assert!(deletes.len() <= 1, "{role:?} {:?}", deletes.entries());
        assert_eq!(log.count("gone"), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_admits_nobody_while_a_namespace_that_may_have_some_in_flight_cannot_be_listed() {
    for size in [2, usize::MAX] {
        let (lab, limit) = (near_and_far().await, ProvisioningLimit::new(size));
        set_phase(&lab.elsewhere().hosts, "far", Phase::Provisioning).await.unwrap();
        let (link, log, slots) = (lab.link("a"), Log::default(), limit.clone());
        close(&link, "hosts", Fault::Refuse(403));
        let builder = Controller::for_source(in_both(&link.client()));
        let _running = log.run(builder.limit(limit.clone(), Host::is_provisioning), move |host| {
            let ticket = slots.admit(ObjectKey::of(&*host)).err();
            async { Ok(ticket.map_or(Action::done(), Action::wait_for)) }
        });
        sleep(HOUR).await;
        assert_eq!((log.take(), limit.waiting()), (vec!["near".to_owned()], 1));
        link.intercept(|_| None);
        within(62 * SECOND, "both have a slot", || limit.in_use() == 2 && limit.waiting() == 0)
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_waits_for_its_own_namespace_of_a_related_store_and_for_no_other() {
    let (lab, log) = (near_and_far().await, Log::default());
    let link = lab.link("a");
    close(&link, "configmaps", Fault::Refuse(403));
    let client = track_writes(link.client());
    let maps = in_both::<ConfigMap>(&client);
    let _read = maps.store();
    let running = log.run(Controller::for_source(in_both(&client)).owns_source(maps), succeed);
    sleep(HOUR).await;
    assert_eq!(log.take(), ["near"]);
    let far = running.handle.find(Some("other"), "far").unwrap();
    assert!(running.handle.explain(&far).unwrap().to_string().contains("other/configmaps"));
    link.intercept(|_| None);
    within(62 * SECOND, "the other runs", || log.count("far") > 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_related_kind_that_is_not_installed_stops_nothing_and_is_watched_once_it_comes() {
    for role in [None, Some(Role::Election), Some(Role::Shards)] {
        for is_read in [false, true] {
            let (lab, log) = (Lab::with_hosts(1).await, Log::default());
            let link = lab.link("a");
            link.intercept(|it| (it.resource == "configmaps").then_some(Fault::Refuse(404)));
            let client = track_writes(link.client());
            let maps = Api::<ConfigMap>::namespaced(client.clone(), "lab");
            let builder = Controller::builder(Api::all(client), Default::default());
            let builder = if is_read {
                let source = Source::new(maps, Default::default());
                let _read = source.store();
                builder.owns_source(source)
            } else {
                builder.owns(maps, Default::default())
            };
            let builder = role.into_iter().fold(builder, |builder, role| role.on(builder, &link));
            let running = log.run(builder, succeed);
            within(2 * SECOND, "it runs", || log.len() == 1).await;
            sleep(HOUR).await;
            let health = running.handle.health();
            assert!(health.is_ready() && health.is_live() && health.leading, "{health}");
            assert!(health.to_string().contains("is the kind installed?"), "{health}");

            link.intercept(|_| None);
            sleep(70 * SECOND).await;
            assert_eq!(running.handle.health().to_string(), "synced, leading");
            log.take();
            let mut child = config_map("child");
            child.owner_references_mut().extend(running.store.state()[0].owner_ref(&()));
            let maps = Api::namespaced(lab.server.client(), "lab");
            maps.create(&PostParams::default(), &child).await.unwrap();
            within(SECOND, "a child triggers", || log.len() == 1).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_related_kind_that_only_triggers_stops_nothing_however_it_fails() {
    for fault in [Fault::Refuse(403), Fault::Refuse(500), Fault::Hang] {
        for is_short_form in [false, true] {
            let (lab, log) = (Lab::with_hosts(1).await, Log::default());
            let link = lab.link("a");
            link.intercept(move |it| (it.resource == "configmaps").then_some(fault));
            let (builder, maps) =
                (Role::Election.builder(&link), Api::<ConfigMap>::all(link.client()));
            let builder = match is_short_form {
                true => builder.owns(maps, Default::default()),
                false => builder.owns_source(Source::new(maps, Default::default())),
            };
            let running = log.run(builder, succeed);
            within(12 * SECOND, "it runs", || log.len() == 1).await;
            sleep(10 * LEASE).await;
            let health = running.handle.health();
            assert!(health.leading && !health.is_ready() && log.len() == 1, "{health}");
            link.intercept(|_| None);
            within(HOUR / 8, "it makes up for lost triggers", || log.len() == 2).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn objects_whose_kind_is_no_longer_served_are_not_taken_for_deleted() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let link = lab.link("a");
    let running = Log::default().run(alone(&link).on_delete(log.deletes()), succeed);
    sleep(LEASE).await;
    link.intercept(|_| Some(Fault::Refuse(404)));
    link.break_watches();
    sleep(HOUR).await;
    assert_eq!((running.store.len(), log.len()), (2, 0));
    assert!(!running.handle.health().is_ready());
}

thread_local! {
    static VISITS: Cell<usize> = const { Cell::new(0) };
}

/// A ConfigMap that counts how often it is looked at.
#[derive(Clone, Debug, serde::Deserialize)]
struct Counted(ConfigMap);

impl Resource for Counted {
    type DynamicType = ();
    type Scope = kube::core::NamespaceResourceScope;

    fn kind((): &()) -> std::borrow::Cow<'_, str> {
        ConfigMap::kind(&())
    }

    fn group((): &()) -> std::borrow::Cow<'_, str> {
        ConfigMap::group(&())
    }

    fn version((): &()) -> std::borrow::Cow<'_, str> {
        ConfigMap::version(&())
    }

    fn plural((): &()) -> std::borrow::Cow<'_, str> {
        ConfigMap::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        VISITS.set(VISITS.get() + 1);
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[tokio::test(start_paused = true)]
async fn a_relist_of_ten_times_the_namespaces_is_ten_times_the_work() {
    let visits = async |count: usize| {
        let (lab, names) = (Lab::with_hosts(0).await, BTreeSet::from_iter((0..count).map(name)));
        for (namespace, number) in
            names.iter().flat_map(|it| (0..5).map(move |number| (it, number)))
        {
            let maps = Api::namespaced(lab.server.client(), namespace);
            maps.create(&PostParams::default(), &config_map(&name(number))).await.unwrap();
        }
        let link = lab.link("a");
        let client = track_writes(link.client());
        let source = || {
            Source::<Counted>::in_namespaces(Api::all(client.clone()), Default::default(), &names)
                .unwrap()
        };
        let controller = Controller::for_source(source()).owns_source(source()).build().unwrap();
        let task =
            tokio::spawn(controller.run(async |_, _| anyhow::Ok(Action::done()), Arc::new(())));
        sleep(LEASE).await;
        VISITS.set(0);
        lab.hide(&link, lab.add_two_and_compact()).await;
        task.abort();
        VISITS.get()
    };
    let (few, many) = (visits(10).await, visits(100).await);
    assert!(few > 500 && many < 12 * few, "{few} and {many}");
}
