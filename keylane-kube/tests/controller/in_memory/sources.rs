//! Sources through relists, failures, late starts and hand-overs.

use std::collections::BTreeSet;

use futures::stream;
use keylane_kube::{Error, ProvisioningLimit, track_writes};
use kube::runtime::predicates;
use kube::runtime::reflector::ObjectRef;

use super::*;

fn source_in(link: &Link, namespaces: &[&str]) -> Result<Source<Host>, Error> {
    Source::in_namespaces(hosts(link), watcher::Config::default(), namespaces)
}

fn in_two_namespaces(link: &Link) -> ControllerBuilder<Host> {
    Controller::for_source(source_in(link, &["lab", "other"]).unwrap())
}

impl Lab {
    pub(super) fn elsewhere(&self) -> Self {
        Self { server: self.server.clone(), hosts: Api::namespaced(self.server.client(), "other") }
    }

    /// Makes the link's watches miss `writes`, so that they have to list again.
    pub(super) async fn hide(&self, link: &Link, writes: impl Future<Output = ()>) {
        link.set_watch_lag(HOUR);
        writes.await;
        self.server.compact();
        link.set_watch_lag(Duration::ZERO);
        link.break_watches();
        sleep(LEASE).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_related_relist_triggers_first_for_what_changed_came_or_went() {
    let (lab, log) = (Lab::with_hosts(6).await, Log::default());
    let (related, link) = (lab.elsewhere(), lab.link("related"));
    for number in 0..4 {
        related.create(&name(number)).await;
        related.patch(&name(number), json!({"spec": {"node": name(number)}})).await;
    }
    let source = Source::new(Api::namespaced(link.client(), "other"), Default::default());
    let by_node = |other: &Host| Some(ObjectRef::new(&other.spec.node).within("lab"));
    let own = Api::namespaced(track_writes(lab.link("a").client()), "lab");
    let builder = Controller::builder(own, Default::default())
        .watches_source(source.predicate(predicates::generation), by_node);
    let _running = log.run(builder, succeed);
    sleep(SECOND).await;
    assert_eq!(log.take().len(), 6);

    let writes = async {
        related.delete(&name(0)).await;
        related.patch(&name(1), json!({"spec": {"node": name(4)}})).await;
        set_phase(&related.hosts, &name(2), Phase::Ready).await.unwrap();
    };
    lab.hide(&link, writes).await;
    assert_eq!(log.take(), [0, 1, 4, 2, 3, 5].map(name));
}

#[tokio::test(start_paused = true)]
async fn a_predicate_holds_for_a_relist_and_lets_the_start_of_a_deletion_through() {
    let (lab, log) = (Lab::with_hosts(3).await, Log::default());
    lab.patch(&name(1), json!({"metadata": {"finalizers": ["keylane.example/a"]}})).await;
    let link = lab.link("a");
    let _running =
        log.run(Controller::for_source(source(&link).predicate(predicates::labels)), succeed);
    sleep(SECOND).await;
    log.take();
    let writes = async {
        lab.patch(&name(0), json!({"spec": {"image": "v2"}})).await;
        lab.delete(&name(1)).await;
        lab.patch(&name(2), json!({"metadata": {"labels": {"a": "b"}}})).await;
    };
    lab.hide(&link, writes).await;
    assert_eq!(log.take(), [name(1), name(2)]);
}

#[tokio::test(start_paused = true)]
async fn no_reconcile_starts_and_no_replica_stands_until_a_related_store_that_it_reads_has_filled()
{
    let (lab, [a, b]) = (Lab::with_hosts(1).await, [(); 2].map(|()| Log::default()));
    let slow = lab.link("related");
    fail_all(&slow, Verb::List, Fault::Refuse(403));
    let related = Source::<Host>::new(Api::all(track_writes(slow.client())), Default::default());
    let _read = related.store();
    let _alone = a.run(alone(&lab.link("a")).watches_source(related.clone(), |_| None), succeed);
    let _elected = b.run(Role::Election.builder(&lab.link("b")).owns_source(related), succeed);
    sleep(3 * LEASE).await;
    assert_eq!(a.len(), 0);
    assert!(lab.server.requests().iter().all(|it| it.request.resource != "leases"));
    slow.intercept(|_| None);
    within(5 * LEASE, "both run", || a.len() + b.len() == 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_sees_the_children_that_the_last_one_made() {
    let config = watcher::Config::default;
    for config in [config(), config().any_semantic(), config().streaming_lists()] {
        let (lab, seen) = (Lab::with_hosts(1).await, Log::default());
        let first = Log::default().run(Role::Election.builder(&lab.link("a")), succeed);
        sleep(SECOND).await;
        let lagging = lab.link("b");
        lagging.intercept(|it| {
            (it.param("resourceVersion") == Some("0")).then_some(Fault::Stale(LEASE))
        });
        let children =
            Source::<Host>::new(Api::namespaced(track_writes(lagging.client()), "other"), config);
        let (store, sizes) = (children.store(), seen.clone());
        let builder = Role::Election.builder(&lab.link("b")).owns_source(children);
        let _second = Log::default().run(builder, move |host| {
            sizes.push(store.len().to_string());
            succeed(host)
        });
        sleep(2 * LEASE).await;

        lagging.set_watch_lag(LEASE);
        lab.elsewhere().create("child").await;
        shut_down(first).await;
        within(SECOND, "the second leads", || seen.len() > 0).await;
        assert_eq!(seen.take(), ["1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn namespaces_that_cannot_exist_are_refused_with_the_cause() {
    let link = ApiServer::new().link("a");
    assert!(matches!(source_in(&link, &[]), Err(Error::NoNamespaces { .. })));
    let too_long = "a".repeat(64);
    for (bad, cause) in [
        ("a,b", "comma"),
        (" b", "white space"),
        ("b\n", "white space"),
        ("", "empty"),
        ("Shop", "lower-case"),
        ("a/b", "hyphens"),
        (&too_long, "63"),
    ] {
        let error = source_in(&link, &["lab", bad]).unwrap_err();
        assert!(matches!(&error, Error::InvalidNamespace { name, .. } if name == bad), "{error}");
        assert!(error.to_string().contains(cause) && error.to_string().contains("Host"), "{error}");
    }

    let warnings = Log::of_warnings("no namespace can be called");
    for namespace in ["lab", "lab,other"] {
        _ = alone(&link)
            .owns(Api::<Host>::namespaced(link.client(), namespace), Default::default());
    }
    assert!(matches!(&warnings.take()[..], [only] if only.contains("lab,other")));
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_starts_late_on_a_shared_source_has_its_limit_in_step() {
    for has_stopped in [false, true] {
        let (lab, in_use) = (Lab::with_hosts(2).await, Log::default());
        set_phase(&lab.hosts, &name(0), Phase::Provisioning).await.unwrap();
        let tracked = Api::namespaced(track_writes(lab.link("a").client()), "lab");
        let source = Source::new(tracked, Default::default());
        let mut early = Some(Log::default().run(Controller::for_source(source.clone()), succeed));
        sleep(SECOND).await;
        early.take_if(|_| has_stopped);
        set_phase(&lab.hosts, &name(1), Phase::Provisioning).await.unwrap();
        sleep(SECOND).await;

        let (limit, seen) = (ProvisioningLimit::new(5), in_use.clone());
        let builder = Controller::for_source(source).limit(limit.clone(), Host::is_provisioning);
        let _late = Log::default().run(builder, move |host| {
            seen.push(limit.in_use().to_string());
            succeed(host)
        });
        sleep(SECOND).await;
        assert_eq!(in_use.take(), ["2", "2"]);
        let requests = lab.server.requests();
        let lists = requests.iter().filter(|it| it.request.verb == Verb::List).count();
        assert_eq!(lists, 1 + usize::from(has_stopped));
    }
}

#[tokio::test(start_paused = true)]
async fn a_relist_of_one_namespace_shows_its_deletes_and_leaves_the_other_alone() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let (other, link) = (lab.elsewhere(), lab.link("a"));
    other.create("far").await;
    let running = log.run(in_two_namespaces(&link).on_delete(log.deletes()), succeed);
    sleep(SECOND).await;
    assert_eq!(log.take(), ["host-000", "host-001", "far"]);

    link.intercept(|it| (it.namespace.as_deref() == Some("other")).then_some(Fault::Refuse(403)));
    let writes = async {
        lab.delete(&name(0)).await;
        lab.delete(&name(1)).await;
        lab.create(&name(1)).await;
    };
    lab.hide(&link, writes).await;
    let mut runs = log.take();
    runs.dedup_by(|again, first| again == first && again == "host-001");
    assert_eq!(runs, ["deleted host-000", "deleted host-001", "host-001"]);
    assert_eq!(running.store.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_replica_steps_down_if_all_its_namespaces_fail_and_not_if_one_does() {
    let (lab, log) = (Lab::with_hosts(0).await, Log::default());
    let link = lab.link("a");
    let running = log.run(Role::Election.on(in_two_namespaces(&link), &link), succeed);
    sleep(LEASE).await;
    link.intercept(|it| (it.namespace.as_deref() == Some("other")).then_some(Fault::Refuse(403)));
    link.break_watches();
    sleep(4 * LEASE).await;
    lab.create("a").await;
    within(SECOND, "it still works", || log.len() == 1).await;

    fail_all(&link, Verb::Watch, Fault::Refuse(403));
    link.break_watches();
    within(2 * LEASE, "it steps down", || !running.handle.health().leading).await;
}

#[tokio::test(start_paused = true)]
async fn the_audit_asks_in_the_namespace_of_each_holder() {
    let lab = Lab::with_hosts(0).await;
    let (other, link, limit) = (lab.elsewhere(), lab.link("a"), ProvisioningLimit::new(1));
    let key = keylane_kube::ObjectKey::of(&other.create("far").await);
    let builder = in_two_namespaces(&link).limit(limit.clone(), Host::is_provisioning);
    let _running = Log::default().run(builder, succeed);
    sleep(SECOND).await;
    assert!(limit.admit(key).is_ok());
    within(3 * LEASE, "the unused slot is taken back", || limit.in_use() == 0).await;
}

#[tokio::test(start_paused = true)]
async fn across_namespaces_a_hand_over_repeats_no_last_run_and_the_next_owner_makes_its_own() {
    for role in ROLES {
        let (lab, log) = (Lab::with_hosts(20).await, Log::default());
        let other = lab.elsewhere();
        for number in 20..40 {
            other.create(&name(number)).await;
        }
        let start = |link: &Link| {
            Log::default()
                .run(role.on(in_two_namespaces(link), link).on_delete(log.deletes()), succeed)
        };
        let delete = async |numbers: std::ops::Range<usize>| {
            for number in numbers {
                lab.delete(&name(number)).await;
                other.delete(&name(20 + number)).await;
            }
            sleep(SECOND).await;
        };
        let (first, link) = (start(&lab.link("a")), lab.link("b"));
        sleep(LEASE).await;
        // The second sees the early deletes only after it has taken over.
        let lagging = source_in(&link, &["lab", "other"]).unwrap().wrap(|events| {
            futures::StreamExt::then(events, async |event| {
                if matches!(event, Ok(watcher::Event::Delete(_))) {
                    sleep(SECOND).await;
                }
                event
            })
        });
        let builder = role.on(Controller::for_source(lagging), &link).on_delete(log.deletes());
        let _second = Log::default().run(builder, succeed);
        sleep(LEASE).await;
        delete(0..10).await;
        shut_down(first).await;
        sleep(2 * LEASE).await;
        delete(10..20).await;
        sleep(2 * LEASE).await;
        assert_eq!((log.len(), BTreeSet::from_iter(log.entries()).len()), (40, 40), "{role:?}");
    }
}

#[tokio::test]
async fn a_source_that_cannot_work_is_refused() {
    let link = ApiServer::new().link("a");
    let of_stream = || Controller::for_source(Source::from_stream(stream::pending()));
    let limited = of_stream().limit(ProvisioningLimit::new(1), Host::is_provisioning);
    let handing_over = Role::Election.on(of_stream(), &link).on_delete(Log::default().deletes());
    for builder in [limited, handing_over] {
        assert!(matches!(builder.build(), Err(Error::SourceWithoutApi)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_can_run_on_a_stream_and_a_related_stream_that_ends_is_an_error() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    let own = Source::from_stream(kube::runtime::watcher(hosts(&link), Default::default()));
    let _running = log.run(Role::Election.on(Controller::for_source(own), &link), succeed);
    within(SECOND, "it leads", || log.len() == 1).await;

    let ended = Source::<Host>::from_stream(stream::empty());
    let mut running = log.run(alone(&link).owns_source(ended), succeed);
    assert!(matches!((&mut running.task).await.unwrap(), Err(Error::WatchEnded)));
}
