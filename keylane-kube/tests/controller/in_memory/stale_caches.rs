//! What keeps a reconcile off a stale cache where waiting for the watch proves nothing, and its cost.

use std::collections::BTreeSet;

use futures::StreamExt;
use http_body_util::BodyExt;
use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::{Error, Manager, track_writes, wrote};
use kube::api::ObjectMeta;
use kube::client::Body;
use kube::runtime::reflector::Store;
use kube::{Client, Resource};

use super::*;

const LAG: Duration = Duration::from_millis(100);

impl Lab {
    fn maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.server.client(), "lab")
    }

    fn children_ever(&self) -> usize {
        self.server.history::<ConfigMap>().iter().filter(|write| !write.deleted).count()
    }

    /// How many lists of hosts there have been: of one by its name, and of all.
    fn lists_of_hosts(&self) -> (usize, usize) {
        let mut lists = self.server.requests();
        lists.retain(|it| it.request.verb == Verb::List && it.request.resource == "hosts");
        let by_name = lists.iter().filter(|it| it.request.param("fieldSelector").is_some()).count();
        (by_name, lists.len() - by_name)
    }

    fn lagging_link(&self, name: &str, lag: Duration) -> Link {
        let link = self.link(name);
        link.set_watch_lag(lag);
        link
    }
}

fn on(client: &Client) -> ControllerBuilder<Host> {
    Controller::builder(Api::namespaced(client.clone(), "lab"), Default::default())
}

fn child_of(host: &Host) -> ConfigMap {
    let metadata = ObjectMeta {
        generate_name: Some("child-".into()),
        owner_references: Some(Vec::from_iter(host.controller_owner_ref(&()))),
        ..Default::default()
    };
    ConfigMap { metadata, ..Default::default() }
}

fn has_child(store: &Store<ConfigMap>, host: &Host) -> bool {
    store.find(|child| Some(&child.owner_references()[0].uid) == host.uid().as_ref()).is_some()
}

#[derive(Clone, Copy, Debug)]
enum Style {
    Advance,
    Retry,
    Done,
    /// It writes in a task of its own.
    Spawn,
    /// It gives up on the write after a second.
    Impatient,
}

/// Creates a child with a generated name for each host of which the store has none.
fn parent(builder: ControllerBuilder<Host>, client: &Client, style: Style) -> Running {
    let maps = Api::<ConfigMap>::namespaced(client.clone(), "lab");
    let source = Source::new(maps.clone(), Default::default());
    let store = source.store();
    Log::default().run(builder.owns_source(source), move |host| {
        let (maps, is_missing) = (maps.clone(), !has_child(&store, &host));
        async move {
            if !is_missing {
                return Ok(Action::done());
            }
            let create = async move { maps.create(&Default::default(), &child_of(&host)).await };
            match style {
                Style::Spawn => tokio::spawn(create).await??,
                Style::Impatient => tokio::time::timeout(SECOND, create).await??,
                _ => create.await?,
            };
            Ok(match style {
                Style::Retry => Action::retry(),
                Style::Done => Action::done(),
                _ => Action::advance(),
            })
        }
    })
}

/// Counts a host's `failures` up to five, one in each reconcile, and logs each step.
fn stepper(builder: ControllerBuilder<Host>, client: &Client, steps: &Log) -> Running {
    let (hosts, steps) = (Api::<Host>::namespaced(client.clone(), "lab"), steps.clone());
    Log::default().run(builder, move |host| {
        let (hosts, steps) = (hosts.clone(), steps.clone());
        async move {
            let count = host.status.as_ref().map_or(0, |status| status.failures);
            if count == 5 {
                return Ok(Action::done());
            }
            steps.push(count.to_string());
            let status = Patch::Merge(json!({"status": {"failures": count + 1}}));
            hosts.patch_status(&host.name_any(), &Default::default(), &status).await?;
            Ok(Action::advance())
        }
    })
}

const FIVE_STEPS: [&str; 5] = ["0", "1", "2", "3", "4"];

/// A client to which the versions of all but Leases look like `v17`.
pub(super) fn with_opaque_versions(client: Client) -> Client {
    const PLAIN: &str = r#""resourceVersion":""#;
    const OPAQUE: &str = r#""resourceVersion":"v"#;
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let client = client.clone();
        async move {
            let is_lease = request.uri().path().contains("/leases");
            let shown = if is_lease { PLAIN } else { OPAQUE };
            let (mut head, body) = request.into_parts();
            head.uri = head.uri.to_string().replace("Version=v", "Version=").parse().unwrap();
            let body = String::from_utf8_lossy(&body.collect_bytes().await?).replace(OPAQUE, PLAIN);
            let response =
                client.send(http::Request::from_parts(head, body.into_bytes().into())).await?;
            let rewrite = move |chunk: bytes::Bytes| {
                bytes::Bytes::from(String::from_utf8_lossy(&chunk).replace(PLAIN, shown))
            };
            Ok::<_, kube::Error>(
                response.map(|body| body.map_frame(move |it| it.map_data(rewrite))),
            )
        }
    });
    Client::new(service, "lab")
}

#[tokio::test(start_paused = true)]
async fn a_related_store_that_can_be_read_on_an_untracked_client_is_refused_with_the_cure() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    let maps =
        || Source::new(Api::<ConfigMap>::namespaced(link.client(), "lab"), Default::default());
    for builder in [alone(&link), Role::Election.builder(&link), on(&track_writes(link.client()))] {
        let mut running = parent(builder, &link.client(), Style::Advance);
        let error = (&mut running.task).await.unwrap().unwrap_err();
        assert!(matches!(&error, Error::UntrackedClient { kind, .. } if kind == "ConfigMap"));
        assert!(error.to_string().contains("keylane_kube::track_writes(client)"), "{error}");
    }
    let kept = maps();
    let controller = alone(&link).owns_source(kept.clone()).build().unwrap();
    let manager = Manager::new().add(controller, |host, _| succeed(host), Arc::new(()));
    assert!(matches!(manager.run().await, Err(Error::UntrackedClient { .. })));
    assert!(lab.server.requests().iter().all(|it| it.request.resource != "leases"));
    assert_eq!(lab.children_ever(), 0);

    let _only_triggered = log.run(alone(&link).owns_source(maps()), succeed);
    within(SECOND, "it runs", || log.len() == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_tracked_client_creates_a_child_once_and_asks_the_server_nothing() {
    for style in [Style::Advance, Style::Retry, Style::Spawn] {
        let lab = Lab::with_hosts(10).await;
        let client = track_writes(lab.lagging_link("a", LAG).client());
        let _running = parent(on(&client), &client, style);
        sleep(60 * SECOND).await;
        let lists = lab.server.requests().iter().filter(|it| it.request.verb == Verb::List).count();
        assert_eq!((lab.children_ever(), lists), (10, 2), "{style:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_watch_is_replaced_and_never_trusted() {
    for is_tracked in [false, true] {
        let (lab, steps) = (Lab::with_hosts(1).await, Log::default());
        let client = lab.lagging_link("a", HOUR).client();
        let client = if is_tracked { track_writes(client) } else { client };
        let _running = stepper(on(&client), &client, &steps);
        sleep(60 * SECOND).await;
        assert_eq!(steps.take(), FIVE_STEPS);
    }
    let lab = Lab::with_hosts(1).await;
    let client = track_writes(lab.lagging_link("a", HOUR).client());
    let running = parent(on(&client), &client, Style::Advance);
    sleep(280 * SECOND).await;
    assert_eq!((lab.children_ever(), running.is_quiet()), (1, true));
}

#[tokio::test(start_paused = true)]
async fn no_reconcile_follows_a_write_for_as_long_as_nothing_can_show_it() {
    for is_tracked in [false, true] {
        let (lab, steps) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.lagging_link("a", 2 * HOUR);
        let mut lists = 0;
        link.intercept(move |it| {
            lists += usize::from(it.verb == Verb::List);
            (it.verb == Verb::List && lists > 1).then_some(Fault::Refuse(500))
        });
        let client = if is_tracked { track_writes(link.client()) } else { link.client() };
        let running = stepper(on(&client), &client, &steps);
        sleep(HOUR).await;
        assert_eq!((steps.len(), running.handle.health().is_ready()), (1, false));
        link.set_watch_lag(Duration::ZERO);
        link.intercept(|_| None);
        sleep(120 * SECOND).await;
        assert_eq!(steps.take(), FIVE_STEPS);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_reply_is_lost_or_not_waited_for_is_not_repeated() {
    for fault in [Fault::LoseReply, Fault::HangReply, Fault::Delay(3 * SECOND), Fault::Reset] {
        for lag in [LAG, 8 * SECOND, HOUR] {
            let (lab, steps) = (Lab::with_hosts(1).await, Log::default());
            let link = lab.lagging_link("a", lag);
            let client = track_writes(link.client());
            let mut once = Some(fault);
            link.intercept(move |it| once.take_if(|_| it.verb == Verb::Create));
            let running = parent(on(&client), &client, Style::Impatient);
            sleep(60 * SECOND).await;
            assert_eq!(lab.children_ever(), 1, "{fault:?} at {lag:?}");
            drop(running);

            fail_next(&link, Verb::Patch, fault);
            let builder = on(&client).queue(|queue| queue.timeout(SECOND));
            let _running = stepper(builder, &client, &steps);
            sleep(120 * SECOND).await;
            let repeats = usize::from(fault == Fault::Reset);
            assert_eq!(steps.take()[repeats..], FIVE_STEPS, "{fault:?} at {lag:?}");
        }
    }
}

/// Its next create of a child arrives three seconds late.
fn delay_next_child(link: &Link) {
    let mut once = Some(Fault::Delay(3 * SECOND));
    link.intercept(move |it| {
        once.take_if(|_| it.verb == Verb::Create && it.resource == "configmaps")
    });
}

/// Creates a child for each host of which the server lists none, and gives each run a second.
fn uncached_parent(builder: ControllerBuilder<Host>, client: &Client) -> Running {
    let maps = Api::<ConfigMap>::namespaced(client.clone(), "lab");
    Log::default().run(builder.queue(|queue| queue.timeout(SECOND)), move |host| {
        let maps = maps.clone();
        async move {
            if maps.list(&Default::default()).await?.items.is_empty() {
                maps.create(&Default::default(), &child_of(&host)).await?;
            }
            Ok(Action::done())
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_run_that_timed_out_is_not_repeated_before_its_write_commits_on_any_client() {
    for track in [track_writes, |client| client] {
        let (lab, steps) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.lagging_link("a", LAG);
        let client = track(link.client());
        fail_next(&link, Verb::Patch, Fault::Delay(3 * SECOND));
        let running = stepper(on(&client).queue(|queue| queue.timeout(SECOND)), &client, &steps);
        sleep(120 * SECOND).await;
        assert_eq!(steps.take(), FIVE_STEPS);
        drop(running);

        delay_next_child(&link);
        let _running = uncached_parent(on(&client), &client);
        sleep(120 * SECOND).await;
        assert_eq!(lab.children_ever(), 1, "of a kind that no source covers");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Departure {
    Shutdown,
    Abort,
    Drop,
    /// It stays, and the members that join are due most of its shards.
    None,
}

#[tokio::test(start_paused = true)]
async fn a_write_that_commits_late_is_not_repeated_by_the_next_owner() {
    type Start = fn(Role, &Link) -> Running;
    let cached: Start = |role, link| {
        let client = track_writes(link.client());
        parent(role.on(on(&client), link), &client, Style::Impatient)
    };
    let untracked: Start = |role, link| uncached_parent(role.builder(link), &link.client());
    let departures = [Departure::Shutdown, Departure::Abort, Departure::Drop, Departure::None];
    for (role, departure) in ROLES.into_iter().flat_map(|role| departures.map(|it| (role, it))) {
        for (start, name) in [(cached, "tracked"), (untracked, "untracked")] {
            let lab = Lab::with_hosts(0).await;
            let link = lab.link("a");
            let old = start(role, &link);
            sleep(LEASE).await;
            delay_next_child(&link);
            lab.create("x").await;
            sleep(SECOND / 2).await;
            let _new = Vec::from_iter((0..8).map(|_| start(role, &lab.link("b"))));
            match departure {
                Departure::Shutdown => old.handle.shutdown(),
                Departure::Abort => old.handle.abort(),
                Departure::Drop => old.task.abort(),
                Departure::None => {}
            }
            sleep(4 * LEASE).await;
            assert_eq!(lab.children_ever(), 1, "{role:?} {departure:?} {name}");
            assert_eq!(old.task.is_finished(), departure != Departure::None);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nor_by_the_process_that_follows_a_single_replica() {
    let lab = Lab::with_hosts(1).await;
    let link = lab.link("a");
    let client = track_writes(link.client());
    delay_next_child(&link);
    let old = parent(on(&client), &client, Style::Impatient);
    sleep(SECOND / 2).await;
    shut_down(old).await;
    let _new = parent(on(&client), &client, Style::Impatient);
    sleep(LEASE).await;
    assert_eq!(lab.children_ever(), 1);
}

#[derive(Clone, Copy, Debug)]
enum Removal {
    Delete,
    DeleteCollection,
    LostReply,
    LastFinalizer,
    Relabel,
}

/// A first run removes a selected child, `age` after its creation, on a watch that is 3 s behind. Returns
/// the most children that a later run saw in the store, and how often the children were listed.
async fn after_removal(removal: Removal, age: Duration, is_opaque: bool) -> (usize, usize) {
    let (lab, seen) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.lagging_link("a", 3 * SECOND);
    if matches!(removal, Removal::LostReply) {
        link.intercept(|it| (it.verb == Verb::Delete).then_some(Fault::LoseReply));
    }
    let client =
        track_writes(if is_opaque { with_opaque_versions(link.client()) } else { link.client() });
    let maps = Api::<ConfigMap>::namespaced(client.clone(), "lab");
    let source = Source::new(maps.clone(), watcher::Config::default().labels("mine"));
    let (store, log) = (source.store(), seen.clone());
    let _running = Log::default().run(on(&client).owns_source(source), move |_| {
        log.push(store.len().to_string());
        let (maps, is_first) = (maps.clone(), log.len() == 1);
        async move {
            if !is_first {
                return Ok(Action::requeue_after(SECOND / 10));
            }
            sleep(SECOND + age).await;
            let patch = async |metadata| {
                let patch = Patch::Merge(json!({"metadata": metadata}));
                maps.patch("child", &Default::default(), &patch).await
            };
            match removal {
                Removal::Delete | Removal::LostReply => {
                    _ = maps.delete("child", &Default::default()).await?
                }
                Removal::DeleteCollection => {
                    maps.delete_collection(&Default::default(), &Default::default()).await?;
                }
                Removal::LastFinalizer => _ = patch(json!({"finalizers": null})).await?,
                Removal::Relabel => _ = patch(json!({"labels": null})).await?,
            }
            Ok(Action::advance())
        }
    });
    sleep(SECOND).await;
    let mut child = child_of(&lab.hosts.get(&name(0)).await.unwrap());
    child.metadata.name = Some("child".into());
    child.labels_mut().insert("mine".into(), "yes".into());
    let has_finalizer = matches!(removal, Removal::LastFinalizer);
    child.finalizers_mut().extend(has_finalizer.then(|| "keylane.example/child".into()));
    lab.maps().create(&Default::default(), &child).await.unwrap();
    if has_finalizer {
        lab.maps().delete("child", &Default::default()).await.unwrap();
    }
    sleep(2 * LEASE).await;
    let most = seen.entries()[1..].iter().map(|count| count.parse().unwrap()).max();
    let mut lists = lab.server.requests();
    lists.retain(|it| it.request.verb == Verb::List && it.request.resource == "configmaps");
    (most.expect("it ran again"), lists.len())
}

#[tokio::test(start_paused = true)]
async fn a_child_that_was_removed_before_the_store_showed_it_is_seen_by_no_later_run() {
    use Removal::*;
    for removal in [Delete, DeleteCollection, LostReply, LastFinalizer, Relabel] {
        for is_opaque in [false, true] {
            let (most, _) = after_removal(removal, SECOND, is_opaque).await;
            assert_eq!(most, 0, "{removal:?}, opaque: {is_opaque}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn removing_a_child_that_the_store_has_costs_no_request() {
    use Removal::*;
    for removal in [Delete, DeleteCollection, LastFinalizer, Relabel] {
        assert_eq!(after_removal(removal, 4 * SECOND, false).await, (0, 1), "{removal:?}");
    }
}

/// Logs the `failures` of each host that gets a last run.
fn logging_final_states(builder: ControllerBuilder<Host>, log: &Log) -> ControllerBuilder<Host> {
    let log = log.clone();
    builder.on_delete(move |host| {
        log.push(format!("{:?}", host.status.as_ref().map(|it| it.failures)));
        async { anyhow::Ok(()) }
    })
}

#[tokio::test(start_paused = true)]
async fn a_last_run_sees_the_last_write_though_our_own_relist_hid_it() {
    for (is_tracked, lag) in [(true, LEASE), (true, HOUR), (false, LEASE)] {
        let (lab, seen) = (Lab::with_hosts(3).await, Log::default());
        let client = lab.lagging_link("a", lag).client();
        let client = if is_tracked { track_writes(client) } else { client };
        let _running = stepper(logging_final_states(on(&client), &seen), &client, &Log::default());
        sleep(SECOND).await;
        lab.hosts.delete_collection(&Default::default(), &Default::default()).await.unwrap();
        sleep(4 * LEASE).await;
        assert_eq!(seen.take(), ["Some(1)"; 3], "tracked: {is_tracked}, at {lag:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn so_it_does_on_a_tracked_client_if_the_server_has_lost_the_history() {
    for is_opaque in [false, true] {
        let (lab, seen) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.lagging_link("a", HOUR);
        let client = track_writes(if is_opaque {
            with_opaque_versions(link.client())
        } else {
            link.client()
        });
        let _running = stepper(logging_final_states(on(&client), &seen), &client, &Log::default());
        sleep(SECOND).await;
        lab.delete(&name(0)).await;
        lab.server.compact();
        link.set_watch_lag(Duration::ZERO);
        link.break_watches();
        sleep(LEASE).await;
        assert_eq!(seen.take(), ["Some(1)"], "opaque: {is_opaque}");
    }
}

#[tokio::test(start_paused = true)]
async fn so_it_does_if_the_write_was_the_last_leaders() {
    let (lab, seen) = (Lab::with_hosts(1).await, Log::default());
    let old = Log::default()
        .run(logging_final_states(Role::Election.builder(&lab.link("a")), &seen), succeed);
    sleep(SECOND).await;
    let (link, slow) = (lab.link("b"), lab.lagging_link("hosts", 3 * SECOND));
    let _new = Log::default()
        .run(logging_final_states(Role::Election.on(alone(&slow), &link), &seen), succeed);
    sleep(LEASE).await;
    let status = Patch::Merge(json!({"status": {"failures": 7}}));
    lab.hosts.patch_status(&name(0), &Default::default(), &status).await.unwrap();
    shut_down(old).await;
    sleep(SECOND / 4).await;
    lab.delete(&name(0)).await;
    sleep(2 * LEASE).await;
    assert_eq!(seen.take(), ["Some(7)"]);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_the_client_repeats_is_waited_for_though_it_is_refused() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.lagging_link("a", SECOND);
    fail_next(&link, Verb::Delete, Fault::Repeat);
    let client = track_writes(link.client());
    let hosts = Api::<Host>::namespaced(client.clone(), "lab");
    let _running = log.run(on(&client), move |host| {
        let hosts = hosts.clone();
        async move {
            Ok(hosts.delete(&host.name_any(), &Default::default()).await.map(|_| Action::done())?)
        }
    });
    sleep(60 * SECOND).await;
    assert_eq!(log.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn versions_that_are_no_numbers_cause_no_second_child_and_no_repeated_step() {
    for is_tracked in [false, true] {
        let (lab, steps) = (Lab::with_hosts(1).await, Log::default());
        let client = with_opaque_versions(lab.lagging_link("a", LAG).client());
        let client = if is_tracked { track_writes(client) } else { client };
        let running = stepper(on(&client), &client, &steps);
        sleep(2 * SECOND).await;
        assert_eq!(steps.take(), FIVE_STEPS);
        assert!(running.store.state()[0].resource_version().unwrap().starts_with('v'));
        if is_tracked {
            let running = parent(on(&client), &client, Style::Advance);
            sleep(SECOND).await;
            assert_eq!((lab.children_ever(), running.is_quiet()), (1, true));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn versions_that_are_no_numbers_cause_no_second_last_run() {
    for (role, lag) in ROLES.into_iter().flat_map(|role| [(role, LAG), (role, 2 * LEASE)]) {
        let (lab, log) = (Lab::with_hosts(20).await, Log::default());
        let start = |link: &Link| {
            let builder = role.on(on(&with_opaque_versions(link.client())), link);
            Log::default().run(builder.on_delete(log.deletes()), succeed)
        };
        let delete = async |numbers: std::ops::Range<usize>| {
            for number in numbers {
                lab.delete(&name(number)).await;
                lab.create(&name(number)).await;
            }
        };
        let old = start(&lab.link("a"));
        sleep(LEASE).await;
        let _new = start(&lab.lagging_link("b", lag));
        sleep(LEASE).await;
        delete(0..10).await;
        sleep(SECOND).await;
        shut_down(old).await;
        sleep(3 * LEASE).await;
        delete(10..20).await;
        sleep(3 * LEASE).await;
        let distinct = BTreeSet::from_iter(log.entries()).len();
        assert_eq!((log.len(), distinct), (20, 20), "{role:?} at {lag:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_owner_sees_the_children_of_the_last() {
    for role in ROLES {
        for lag in [SECOND / 2, 3 * SECOND, HOUR] {
            let lab = Lab::with_hosts(0).await;
            let start = |link: &Link| {
                let client = track_writes(link.client());
                parent(role.on(on(&client), link), &client, Style::Done)
            };
            let old = start(&lab.link("a"));
            sleep(SECOND).await;
            let (link, slow) = (lab.link("b"), lab.lagging_link("children", lag));
            let builder = role.on(on(&track_writes(link.client())), &link);
            let _new = parent(builder, &track_writes(slow.client()), Style::Done);
            sleep(LEASE).await;
            for number in 0..40 {
                lab.create(&name(number)).await;
            }
            sleep(SECOND / 5).await;
            shut_down(old).await;
            sleep(4 * LEASE).await;
            assert_eq!(lab.children_ever(), 40, "{role:?} at {lag:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_owner_is_not_given_an_object_that_came_and_went_before_it() {
    for role in ROLES {
        let (lab, log) = (Lab::with_hosts(0).await, Log::default());
        let old = Log::default().run(role.builder(&lab.link("a")), succeed);
        sleep(SECOND).await;
        let link = lab.lagging_link("hosts", 3 * SECOND);
        let _new = log.run(role.on(alone(&link), &lab.link("b")), succeed);
        sleep(LEASE).await;
        for number in 0..20 {
            lab.create(&name(number)).await;
            sleep(SECOND / 20).await;
            lab.delete(&name(number)).await;
        }
        shut_down(old).await;
        sleep(LEASE).await;
        lab.create("later").await;
        sleep(LEASE).await;
        assert_eq!(log.take(), ["later"], "{role:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_owner_of_a_child_that_came_and_went_unseen_runs_after_the_relist() {
    let lab = Lab::with_hosts(1).await;
    let link = lab.lagging_link("a", HOUR);
    let client = track_writes(link.client());
    let _running = parent(on(&track_writes(lab.link("b").client())), &client, Style::Done);
    sleep(SECOND).await;
    lab.maps().delete_collection(&Default::default(), &Default::default()).await.unwrap();
    lab.server.compact();
    link.set_watch_lag(Duration::ZERO);
    link.break_watches();
    within(LEASE, "the child is made again", || lab.children_ever() == 2).await;
}

/// Creates a child through `link` in each reconcile. A last run logs how many the store has.
fn counter_of_children(
    builder: ControllerBuilder<Host>,
    link: &Link,
    action: fn() -> Action,
    counts: &Log,
) -> Running {
    let maps = Api::<ConfigMap>::namespaced(track_writes(link.client()), "lab");
    let source = Source::new(maps.clone(), Default::default());
    let (store, counts) = (source.store(), counts.clone());
    let builder = builder.owns_source(source).on_delete(move |_| {
        counts.push(store.len().to_string());
        async { anyhow::Ok(()) }
    });
    Log::default().run(builder, move |host| {
        let maps = maps.clone();
        async move { Ok(maps.create(&Default::default(), &child_of(&host)).await.map(|_| action())?) }
    })
}

#[tokio::test(start_paused = true)]
async fn a_last_run_sees_the_children_of_the_last_reconcile() {
    let (lab, counts) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.lagging_link("a", 3 * SECOND);
    let _running = counter_of_children(alone(&lab.link("b")), &link, Action::done, &counts);
    sleep(SECOND).await;
    lab.delete(&name(0)).await;
    sleep(LEASE).await;
    assert_eq!(counts.take(), ["1"]);
}

#[tokio::test(start_paused = true)]
async fn so_does_one_in_a_shutdown_that_began_to_wait_as_a_reconcile() {
    let (lab, counts) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.lagging_link("a", 2 * SECOND);
    let running = counter_of_children(alone(&lab.link("b")), &link, Action::advance, &counts);
    sleep(SECOND / 2).await;
    lab.delete(&name(0)).await;
    sleep(SECOND / 2).await;
    shut_down(running).await;
    assert_eq!(counts.take(), ["1"]);
}

#[tokio::test(start_paused = true)]
async fn a_last_run_that_waits_for_a_store_is_made_before_a_short_shutdown_times_out() {
    let (lab, counts) = (Lab::with_hosts(1).await, Log::default());
    let (builder, link) = (alone(&lab.link("b")), lab.lagging_link("a", HOUR));
    let running =
        counter_of_children(builder.shutdown_timeout(SECOND), &link, Action::done, &counts);
    sleep(SECOND).await;
    lab.delete(&name(0)).await;
    sleep(SECOND).await;
    shut_down(running).await;
    assert_eq!(counts.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_last_run_that_waits_for_a_broken_store_is_made_before_its_replica_steps_down() {
    for role in ROLES {
        for action in [Action::done, Action::advance] {
            let (lab, counts) = (Lab::with_hosts(0).await, Log::default());
            let link = lab.link("a");
            let running = counter_of_children(role.builder(&lab.link("b")), &link, action, &counts);
            sleep(LEASE).await;
            link.intercept(|it| (!it.is_write()).then_some(Fault::Refuse(403)));
            link.break_watches();
            lab.create("short-lived").await;
            sleep(SECOND).await;
            lab.delete("short-lived").await;
            within(2 * LEASE, "it steps down", || !running.handle.health().leading).await;
            // A member stops counting as a leader when it begins to let go.
            sleep(LEASE / 3).await;
            assert_eq!((lab.children_ever(), counts.len()), (1, 1), "{role:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_to_a_second_cluster_delays_nothing_and_one_through_a_second_client_is_waited_for()
{
    for (is_same_cluster, is_tracked) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let (lab, other, log) =
            (Lab::with_hosts(1).await, Lab::with_hosts(50).await, Log::default());
        let server = if is_same_cluster { &lab.server } else { &other.server };
        let second = if is_tracked { track_writes(server.client()) } else { server.client() };
        let (hosts, runs) = (Api::namespaced(second, "lab"), log.clone());
        let builder = on(&track_writes(lab.lagging_link("a", 5 * SECOND).client()));
        let _running = log.run(builder, move |_| {
            let (hosts, is_first) = (hosts.clone(), runs.len() == 1);
            async move {
                if !is_first {
                    return Ok(Action::done());
                }
                let written = set_phase(&hosts, &name(0), Phase::Ready).await?;
                if !is_tracked {
                    wrote(&written);
                }
                Ok(Action::advance())
            }
        });
        let start = Instant::now();
        within(HOUR, "it runs again", || log.len() == 2).await;
        assert_eq!(start.elapsed().as_secs(), if is_same_cluster { 5 } else { 0 });
    }
}

#[tokio::test(start_paused = true)]
async fn an_untracked_client_asks_once_for_a_rerun_and_once_for_a_whole_resync() {
    let (lab, steps) = (Lab::with_hosts(1).await, Log::default());
    let client = lab.lagging_link("a", LAG).client();
    let _running = stepper(on(&client), &client, &steps);
    sleep(60 * SECOND).await;
    assert_eq!((steps.len(), lab.lists_of_hosts()), (5, (5, 1)));

    let (lab, log) = (Lab::with_hosts(100).await, Log::default());
    let (link, (signal, signals)) = (lab.link("a"), futures::channel::mpsc::unbounded());
    let builder = alone(&link).resync_every(HOUR).reconcile_all_on(signals.boxed());
    let _running = log.run(builder, succeed);
    sleep(SECOND).await;
    signal.unbounded_send(()).unwrap();
    sleep(SECOND).await;
    assert_eq!((log.len(), lab.lists_of_hosts()), (200, (0, 2)));
    lab.server.compact();
    lab.create("new").await;
    lab.add_two_and_compact().await;
    link.break_watches();
    sleep(2 * HOUR - 3 * SECOND).await;
    assert!(log.len() >= 300 && lab.lists_of_hosts().0 == 0, "{:?}", lab.lists_of_hosts());
}

#[tokio::test(start_paused = true)]
async fn no_list_takes_a_store_back_in_time() {
    let config = watcher::Config::default;
    for config in [config().any_semantic(), config().streaming_lists()] {
        let (lab, phases) = (Lab::with_hosts(1).await, Log::default());
        sleep(2 * HOUR).await;
        set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
        let (link, seen) = (lab.link("a"), phases.clone());
        link.intercept(|_| Some(Fault::Stale(HOUR)));
        let _running = Log::default().run(Controller::builder(hosts(&link), config), move |host| {
            seen.push(format!("{:?}", host.phase()));
            succeed(host)
        });
        sleep(SECOND).await;
        assert_eq!(phases.take(), ["Ready"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_leaves_the_selector_returns_and_is_deleted_gets_one_last_run() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.lagging_link("a", 5 * SECOND);
    let builder =
        Controller::builder(hosts(&link), watcher::Config::default().labels("watched=yes"));
    let _running = log.run(builder.on_delete(log.deletes()), succeed);
    for watched in ["no", "yes"] {
        sleep(SECOND).await;
        lab.patch(&name(0), json!({"metadata": {"labels": {"watched": watched}}})).await;
    }
    sleep(SECOND).await;
    lab.delete(&name(0)).await;
    sleep(LEASE).await;
    assert_eq!(log.take(), ["host-000", "deleted host-000"]);
}
