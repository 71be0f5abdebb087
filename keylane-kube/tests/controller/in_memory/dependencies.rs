//! A read through a source or an index runs its object again when that changes, and nobody else.

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use keylane::{Cause, KeyedNotify};
use keylane_kube::{Index, track_writes};
use kube::runtime::predicates;
use kube::runtime::reflector::ObjectRef;

use super::*;

/// A controller of hosts on a tracked client, which reads the ConfigMaps.
struct Reading {
    builder: ControllerBuilder<Host>,
    hosts: Source<Host>,
    maps: Source<ConfigMap>,
    client: kube::Client,
}

fn reading(link: &Link) -> Reading {
    let client = track_writes(link.client());
    let hosts = Source::new(Api::namespaced(client.clone(), "lab"), Default::default());
    let maps = Source::new(Api::namespaced(client.clone(), "lab"), Default::default());
    let builder = Controller::for_source(hosts.clone().predicate(predicates::generation));
    Reading { builder: builder.reads(maps.clone()), hosts, maps, client }
}

fn named<K: kube::Resource<DynamicType = ()>>(name: &str) -> ObjectRef<K> {
    ObjectRef::new(name).within("lab")
}

/// Each host reads the map that its image names.
fn read_images(log: &Log, builder: ControllerBuilder<Host>, maps: Source<ConfigMap>) -> Running {
    log.run(builder, move |host| {
        maps.get(&named(&host.spec.image));
        succeed(host)
    })
}

fn by_team(maps: &Source<ConfigMap>) -> Index<ConfigMap, String> {
    maps.index(|map| {
        let teams = &map.data.as_ref().unwrap()["teams"];
        assert_ne!(teams, "panic", "a team that it cannot handle");
        Vec::from_iter(teams.split_whitespace().map(str::to_owned))
    })
}

fn names(maps: Vec<Arc<ConfigMap>>) -> String {
    Vec::from_iter(maps.iter().map(|it| it.name_any())).join(" ")
}

impl Lab {
    async fn set_teams(&self, name: &str, teams: &str) {
        let map =
            ConfigMap { data: Some([("teams".into(), teams.into())].into()), ..config_map(name) };
        let maps = Api::<ConfigMap>::namespaced(self.server.client(), "lab");
        maps.patch(name, &PatchParams::apply("user"), &Patch::Apply(map)).await.unwrap();
    }

    async fn delete_map(&self, name: &str) {
        let maps = Api::<ConfigMap>::namespaced(self.server.client(), "lab");
        maps.delete(name, &DeleteParams::default()).await.unwrap();
    }

    async fn set_image_of(&self, host: usize, image: &str) {
        self.patch(&name(host), json!({"spec": {"image": image}})).await;
    }
}

async fn next_runs(log: &Log) -> Vec<String> {
    sleep(LEASE).await;
    let mut runs = log.take();
    runs.sort();
    runs
}

/// Logs what a reconcile has found, after as long as a request takes.
fn act_on(
    found: String,
    log: &Log,
    host: Arc<Host>,
) -> impl Future<Output = crate::log::Outcome> + use<> {
    let log = log.clone();
    async move {
        tokio::task::yield_now().await;
        log.push(found);
        succeed(host).await
    }
}

fn explain(running: &Running, host: usize) -> Option<keylane::Explanation> {
    running.handle.explain(&running.handle.find(Some("lab"), &name(host))?)
}

#[tokio::test(start_paused = true)]
async fn an_object_that_comes_changes_or_goes_runs_those_who_last_read_it() {
    let (lab, log) = (Lab::with_hosts(100).await, Log::default());
    for host in [3, 4] {
        lab.set_image_of(host, "wanted").await;
    }
    let Reading { builder, maps, .. } = reading(&lab.link("a"));
    let running = read_images(&log, builder, maps);
    assert_eq!(next_runs(&log).await.len(), 100);
    let explanation = explain(&running, 3).unwrap();
    assert_eq!(explanation.cause, Cause::Dependency);
    assert_eq!(explanation.depends_on, ["ConfigMap lab/wanted"]);

    for teams in ["red", "blue"] {
        lab.set_teams("wanted", teams).await;
        lab.set_teams("unread", teams).await;
        assert_eq!(next_runs(&log).await, [3, 4].map(name));
    }
    lab.set_image_of(4, "other").await;
    assert_eq!(next_runs(&log).await, [name(4)]);
    lab.delete_map("wanted").await;
    assert_eq!(next_runs(&log).await, [name(3)]);
}

#[tokio::test(start_paused = true)]
async fn a_relist_runs_the_readers_of_what_has_changed_and_no_other() {
    let (lab, log) = (Lab::with_hosts(4).await, Log::default());
    for (host, map) in ["new", "changed", "gone", "same"].into_iter().enumerate() {
        lab.set_image_of(host, map).await;
        lab.set_teams(map, "red").await;
    }
    lab.delete_map("new").await;
    let (link, client) = (lab.link("maps"), lab.link("hosts").client());
    let maps = Source::new(Api::all(track_writes(link.client())), Default::default());
    let builder = Controller::builder(Api::all(client), Default::default()).reads(maps.clone());
    let _running = read_images(&log, builder, maps);
    next_runs(&log).await;

    link.set_cut(true);
    lab.set_teams("new", "red").await;
    lab.set_teams("changed", "blue").await;
    lab.delete_map("gone").await;
    lab.server.compact();
    link.break_watches();
    link.set_cut(false);
    sleep(4 * LEASE).await;
    assert_eq!(next_runs(&log).await, [0, 1, 2].map(name));
}

#[tokio::test(start_paused = true)]
async fn a_change_during_a_run_brings_another_only_if_it_came_after_the_read() {
    for (reads_at, runs) in [(1, 2), (3, 1)] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let Reading { builder, maps, .. } = reading(&lab.link("a"));
        let _running = log.run(builder, move |host| {
            let maps = maps.clone();
            async move {
                sleep(reads_at * SECOND).await;
                maps.get(&named("wanted"));
                sleep(3 * SECOND).await;
                succeed(host).await
            }
        });
        sleep(2 * SECOND).await;
        lab.set_teams("wanted", "red").await;
        assert_eq!(next_runs(&log).await.len(), runs, "read after {reads_at} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_chain_of_one_kind_runs_each_link_twice_whatever_the_predicate() {
    let (lab, log) = (Lab::with_hosts(11).await, Log::default());
    let Reading { builder, hosts, client, .. } = reading(&lab.link("a"));
    let running = log.run(builder, move |host| {
        let api = Api::namespaced(client.clone(), "lab");
        let number: usize = host.name_any()[5..].parse().unwrap();
        let next = hosts.get(&named(&name(number + 1)));
        async move {
            if next.is_some_and(|next| next.phase() == Phase::Ready) {
                set_phase(&api, &host.name_any(), Phase::Ready).await?;
            }
            Ok(Action::done())
        }
    });
    assert_eq!(next_runs(&log).await.len(), 11);
    set_phase(&lab.hosts, &name(10), Phase::Ready).await.unwrap();
    sleep(SECOND).await;
    assert!(running.store.state().iter().all(|host| host.phase() == Phase::Ready));
    sleep(HOUR).await;
    assert_eq!(log.take(), Vec::from_iter((0..10).rev().map(name)));
}

#[tokio::test(start_paused = true)]
async fn a_change_of_what_was_read_cuts_a_backoff_short_and_an_echo_does_not() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    lab.set_teams("scratch", "").await;
    let Reading { builder, maps, client, .. } = reading(&lab.link("a"));
    let backoff = keylane::Backoff::exponential(HOUR, HOUR);
    let _running = log.run(builder.queue(|queue| queue.backoff(backoff)), move |_| {
        let api = Api::<ConfigMap>::namespaced(client.clone(), "lab");
        let version = maps.get(&named("scratch")).unwrap().resource_version();
        maps.get(&named("wanted"));
        async move {
            let patch = Patch::Merge(json!({"data": {"after": version}}));
            api.patch("scratch", &PatchParams::default(), &patch).await?;
            anyhow::bail!("it fails")
        }
    });
    assert_eq!(next_runs(&log).await.len(), 1);
    lab.set_teams("wanted", "red").await;
    assert_eq!(next_runs(&log).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_new_owner_depends_anew_and_the_old_one_runs_nothing() {
    for role in ROLES {
        let (lab, logs) = (Lab::with_hosts(20).await, [Log::default(), Log::default()]);
        for host in 0..20 {
            lab.set_image_of(host, "wanted").await;
        }
        let start = |replica: usize| {
            let link = lab.link(&replica.to_string());
            let Reading { builder, maps, .. } = reading(&link);
            read_images(&logs[replica], role.on(builder, &link), maps)
        };
        let first = start(0);
        sleep(2 * LEASE).await;
        let second = start(1);
        let handles = [first.handle.clone(), second.handle.clone()];
        for leaves in [None, Some(first)] {
            let has_left = leaves.is_some();
            if let Some(first) = leaves {
                shut_down(first).await;
            }
            sleep(4 * LEASE).await;
            logs.iter().for_each(|log| drop(log.take()));
            lab.set_teams("wanted", &lab.server.revision().to_string()).await;
            let mut runs = [next_runs(&logs[0]).await, logs[1].take()].concat();
            runs.sort();
            assert_eq!(runs, Vec::from_iter((0..20).map(name)), "{role:?}");
            sleep(HOUR / 6).await;
            let dependents =
                handles[usize::from(has_left)..].iter().map(|it| it.stats().dependents);
            assert_eq!(dependents.sum::<usize>(), 20, "{role:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_deleted_object_leaves_no_dependency_even_if_its_last_run_reads() {
    let (lab, log) = (Lab::with_hosts(3).await, Log::default());
    let Reading { builder, maps, .. } = reading(&lab.link("a"));
    let (for_last_run, deletes) = (maps.clone(), log.deletes());
    let builder = builder.on_delete(move |host| {
        for_last_run.get(&named("wanted"));
        deletes(host)
    });
    let running = read_images(&log, builder, maps);
    next_runs(&log).await;
    assert_eq!(running.handle.stats().dependents, 3);
    lab.delete(&name(0)).await;
    assert_eq!(next_runs(&log).await, ["deleted host-000"]);
    assert_eq!(running.handle.stats().dependents, 2);
}

#[tokio::test(start_paused = true)]
async fn an_object_of_the_whole_cluster_is_found_and_followed_under_any_namespace() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let Reading { builder, client, .. } = reading(&lab.link("a"));
    let nodes = Source::new(Api::<Node>::all(client), Default::default());
    let found = log.clone();
    let _running = Log::default().run(builder.reads(nodes.clone()), move |host| {
        found.push(nodes.get(&named("n1")).is_some().to_string());
        succeed(host)
    });
    sleep(SECOND).await;
    let node = Node { metadata: config_map("n1").metadata, ..Node::default() };
    Api::all(lab.server.client()).create(&PostParams::default(), &node).await.unwrap();
    assert_eq!(next_runs(&log).await, ["false", "true"]);
}

#[tokio::test(start_paused = true)]
async fn a_read_of_a_source_that_the_controller_was_not_given_fails_and_names_the_cure() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    let Reading { builder, maps, client, .. } = reading(&link);
    let _other = Log::default().run(builder, succeed);
    let running = read_images(&log, alone(&link), maps);
    sleep(SECOND).await;
    let text = explain(&running, 0).unwrap().to_string();
    assert!(
        text.contains("Host reads a Source of ConfigMap") && text.contains(".reads("),
        "{text}"
    );

    let unused = Source::new(Api::<ConfigMap>::all(client), Default::default());
    let read = std::panic::AssertUnwindSafe(|| by_team(&unused).get("red"));
    let panic = std::panic::catch_unwind(read).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("no controller fills"));
}

#[tokio::test(start_paused = true)]
async fn a_notifier_of_the_users_is_a_trigger_too() {
    let (lab, log, changes) = (Lab::with_hosts(1).await, Log::default(), KeyedNotify::new());
    let own = changes.clone();
    let running = log.run(alone(&lab.link("a")), move |_| {
        own.depend_on("rack");
        async {
            sleep(SECOND).await;
            Ok(Action::give_up())
        }
    });
    next_runs(&log).await;
    changes.notify("rack");
    sleep(SECOND / 2).await;
    assert!(explain(&running, 0).unwrap().detail.contains("triggered by a notification"));
    assert_eq!(log.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_index_follows_its_objects_and_runs_the_readers_of_their_old_and_new_values() {
    let (lab, log) = (Lab::with_hosts(3).await, Log::default());
    for (host, team) in ["red", "blue", "green"].into_iter().enumerate() {
        lab.set_image_of(host, team).await;
    }
    lab.set_teams("b", "red red").await;
    let Reading { builder, maps, .. } = reading(&lab.link("a"));
    let (index, found) = (by_team(&maps), log.clone());
    let running = Log::default().run(builder, move |host| {
        found.push(format!("{}: {}", host.spec.image, names(index.get(&host.spec.image))));
        succeed(host)
    });
    assert_eq!(next_runs(&log).await, ["blue: ", "green: ", "red: b"]);
    assert_eq!(explain(&running, 0).unwrap().depends_on, [r#"each ConfigMap indexed by "red""#]);

    lab.set_teams("a", "red blue").await;
    assert_eq!(next_runs(&log).await, ["blue: a", "red: a b"]);
    lab.set_teams("a", "blue green").await;
    assert_eq!(next_runs(&log).await, ["blue: a", "green: a", "red: b"]);
    lab.delete_map("b").await;
    assert_eq!(next_runs(&log).await, ["red: "]);

    let (late, stored) = (by_team(&maps), maps.get(&named("a")).unwrap());
    assert!(Arc::ptr_eq(&late.get("green")[0], &stored));
}

#[tokio::test(start_paused = true)]
async fn an_index_equals_a_scan_through_edits_and_relists_and_shares_the_stores_objects() {
    const TEAMS: [&str; 4] = ["red", "blue", "green", ""];
    let (lab, mut rng) = (Lab::with_hosts(0).await, fastrand::Rng::with_seed(1));
    let link = lab.link("a");
    let Reading { builder, maps, .. } = reading(&link);
    let (index, _running) = (by_team(&maps), Log::default().run(builder, succeed));
    for _ in 0..40 {
        let is_relisted = rng.bool();
        link.set_cut(is_relisted);
        for _ in 0..rng.u8(1..6) {
            let (map, teams) = (name(rng.usize(..8)), [0; 2].map(|_| TEAMS[rng.usize(..4)]));
            lab.set_teams(&map, &teams.join(" ")).await;
            if rng.u8(..3) == 0 {
                lab.delete_map(&map).await;
            }
        }
        if is_relisted {
            lab.server.compact();
            link.break_watches();
            link.set_cut(false);
        }
        sleep(4 * LEASE).await;
        for team in &TEAMS[..3] {
            let has_it = |map: &ConfigMap| map.data.as_ref().unwrap()["teams"].contains(team);
            let (found, mut scanned) = (index.get(*team), maps.store().state_filter(has_it));
            scanned.sort_by_key(|it| it.name_any());
            assert!(found.iter().map(Arc::as_ptr).eq(scanned.iter().map(Arc::as_ptr)), "{team}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_index_shows_the_writes_of_the_last_reconcile() {
    let (lab, log) = (Lab::with_hosts(5).await, Log::default());
    let link = lab.link("a");
    link.set_watch_lag(3 * SECOND);
    let Reading { builder, maps, client, .. } = reading(&link);
    let (index, store) = (by_team(&maps), maps.store());
    let _running = log.run(builder, move |host| {
        let api = Api::namespaced(client.clone(), "lab");
        let is_missing = index.get(&host.name_any()).is_empty();
        async move {
            if !is_missing {
                return Ok(Action::done());
            }
            let mut map = ConfigMap::default();
            map.metadata.generate_name = Some("child-".into());
            map.data = Some([("teams".into(), host.name_any())].into());
            api.create(&PostParams::default(), &map).await?;
            Ok(Action::advance())
        }
    });
    sleep(HOUR).await;
    assert_eq!((store.len(), log.len()), (5, 10));
}

#[tokio::test(start_paused = true)]
async fn an_object_on_which_an_index_panics_keeps_its_values_and_stops_no_other() {
    let (lab, warnings) = (Lab::with_hosts(0).await, Log::of_warnings("lab/unindexable"));
    lab.set_teams("unindexable", "red").await;
    let Reading { builder, maps, .. } = reading(&lab.link("a"));
    let (index, running) = (by_team(&maps), Log::default().run(builder, succeed));
    sleep(SECOND).await;
    lab.set_teams("unindexable", "panic").await;
    lab.set_teams("other", "red").await;
    sleep(SECOND).await;
    assert_eq!(names(index.get("red")), "other unindexable");
    let set_aside = running.handle.health().set_aside;
    let (object, cause) = set_aside.iter().next().unwrap();
    assert!(object == "ConfigMap lab/unindexable" && cause.contains("a team that it cannot"));
    assert_eq!(warnings.len(), 1);

    lab.set_teams("unindexable", "blue").await;
    sleep(SECOND).await;
    assert_eq!(names(index.get("red")), "other");
    assert!(running.handle.health().set_aside.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_read_in_a_namespace_that_cannot_be_listed_fails_until_it_can() {
    let (lab, found) = (Lab::with_hosts(1).await, Log::default());
    let elsewhere = Api::<ConfigMap>::namespaced(lab.server.client(), "other");
    elsewhere.create(&PostParams::default(), &config_map("wanted")).await.unwrap();
    let link = lab.link("a");
    link.intercept(|it| (it.namespace.as_deref() == Some("other")).then_some(Fault::Refuse(403)));
    let api = Api::<ConfigMap>::all(track_writes(link.client()));
    let (maps, log) =
        (Source::in_namespaces(api, Default::default(), ["lab", "other"]).unwrap(), found.clone());
    let running = Log::default().run(alone(&link).reads(maps.clone()), move |host| {
        act_on(
            maps.get(&ObjectRef::new("wanted").within("other")).is_some().to_string(),
            &log,
            host,
        )
    });
    sleep(HOUR).await;
    let text = explain(&running, 0).unwrap().detail;
    assert!(text.contains("cannot read ConfigMap other/wanted: its namespace"), "{text}");
    link.intercept(|_| None);
    sleep(8 * LEASE).await;
    assert_eq!(found.entries(), ["true"]);
}

#[tokio::test(start_paused = true)]
async fn a_child_that_has_never_parsed_is_not_taken_for_missing() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let Reading { builder, hosts, .. } = reading(&lab.link("a"));
    let owner = kube::Resource::owner_ref(&lab.hosts.get(&name(0)).await.unwrap(), &());
    lab.create("child").await;
    let spoilt = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"image": 7}});
    lab.hosts.patch("child", &PatchParams::default(), &Patch::Merge(spoilt)).await.unwrap_err();
    let found = log.clone();
    let running = Log::default().run(builder, move |host| {
        act_on(
            format!("{} {}", host.name_any(), hosts.get(&named("child")).is_some()),
            &found,
            host,
        )
    });
    assert_eq!(next_runs(&log).await, [""; 0]);
    for host in [0, 1] {
        let text = explain(&running, host).unwrap().detail;
        assert!(text.contains("lab/child") && text.contains("does not parse"), "{text}");
    }
    lab.patch("child", json!({"spec": {"image": "v1"}})).await;
    sleep(LEASE).await;
    assert_eq!(next_runs(&log).await, ["child true", "host-000 true", "host-001 true"]);
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_reads_may_be_set_off_by_another_controllers_reconcile() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    let Reading { builder, maps, .. } = reading(&link);
    let first =
        log.run(builder.group_by(move |_| Some(maps.get(&named("groups")).is_some()), 1), succeed);
    next_runs(&log).await;
    let handle = first.handle.clone();
    let _second = Log::default().run(alone(&link), move |host| {
        drop(handle.reconcile_now(&keylane_kube::ObjectKey::of(&*host)));
        succeed(host)
    });
    assert_eq!((next_runs(&log).await.len(), first.handle.health().set_aside.len()), (1, 0));
}
