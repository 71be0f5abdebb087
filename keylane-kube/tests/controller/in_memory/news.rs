//! Which events cut a backoff short, how loops are slowed, and whom a related object triggers.

use std::fmt::Debug;

use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use keylane::Backoff;
use keylane_kube::{Error, Handle, Object, ObjectKey, track_writes};
use kube::runtime::reflector::ObjectRef;
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

use super::*;
use crate::log::Outcome;

fn client(link: &Link, is_tracked: bool) -> Client {
    if is_tracked { track_writes(link.client()) } else { link.client() }
}

fn slow_to_retry<K: Object<DynamicType = ()>>(api: Api<K>) -> ControllerBuilder<K> {
    let builder = Controller::builder(api, Default::default());
    builder.queue(|queue| queue.backoff(Backoff::exponential(HOUR, HOUR)))
}

async fn fail(_: Arc<Host>) -> Outcome {
    anyhow::bail!("a failure that the test asked for")
}

async fn merge<K: Clone + Debug + DeserializeOwned>(api: &Api<K>, name: &str, patch: Value) {
    let (params, is_status) = (PatchParams::default(), patch.get("status").is_some());
    match is_status {
        true => api.patch_status(name, &params, &Patch::Merge(patch)).await.unwrap(),
        false => api.patch(name, &params, &Patch::Merge(patch)).await.unwrap(),
    };
}

fn explain(handle: &Handle) -> String {
    let key = handle.find(Some("lab"), &name(0)).unwrap();
    handle.explain(&key).map(|it| it.to_string()).unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn a_fix_is_tried_at_once_after_any_number_of_failures() {
    for is_tracked in [false, true] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let client = client(&lab.link("a"), is_tracked);
        let to_host = || Some(ObjectRef::new(&name(0)).within("lab"));
        let builder = Controller::builder(Api::all(client.clone()), Default::default())
            .owns(Api::<ConfigMap>::all(client.clone()), Default::default())
            .watches(Api::<Secret>::all(client.clone()), Default::default(), move |_| to_host())
            .watches_source(Source::new(Api::<Node>::all(client), Default::default()), move |_| {
                to_host()
            });
        let running = log.run(builder, fail);
        let user = lab.server.client();
        let (secrets, nodes) =
            (Api::<Secret>::namespaced(user.clone(), "lab"), Api::<Node>::all(user.clone()));
        let maps = Api::<ConfigMap>::namespaced(user, "lab");
        let (mut child, params) = (config_map("settings"), PostParams::default());
        let metadata = child.metadata.clone();
        child.owner_references_mut().extend(lab.hosts.get(&name(0)).await.unwrap().owner_ref(&()));
        maps.create(&params, &child).await.unwrap();
        nodes
            .create(&params, &Node { metadata: metadata.clone(), ..Default::default() })
            .await
            .unwrap();
        sleep(25 * 60 * SECOND).await;

        for fix in 0..6 {
            // The queue spaces the runs that adds bring forward, by at most 10 s.
            sleep(LEASE).await;
            let key = running.handle.find(Some("lab"), &name(0)).unwrap();
            assert!(running.handle.status(&key).unwrap().due_in > Some(LEASE));
            log.take();
            match fix {
                0 => {
                    _ = secrets
                        .create(
                            &params,
                            &Secret { metadata: metadata.clone(), ..Default::default() },
                        )
                        .await
                        .unwrap()
                }
                1 => {
                    lab.patch(&name(0), json!({"metadata": {"annotations": {"retry": "now"}}}))
                        .await
                }
                2 => merge(&maps, "settings", json!({"data": {"port": "80"}})).await,
                3 => merge(&nodes, "settings", json!({"spec": {"unschedulable": true}})).await,
                4 => merge(&secrets, "settings", json!({"stringData": {"password": "new"}})).await,
                _ => _ = maps.delete("settings", &DeleteParams::default()).await.unwrap(),
            }
            within(SECOND / 5, &format!("fix {fix}, tracked: {is_tracked}"), || log.len() == 1)
                .await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn for_a_kind_without_a_generation_only_an_untracked_change_of_the_status_waits() {
    for is_tracked in [false, true] {
        let (lab, log) = (Lab::with_hosts(0).await, Arc::new(Log::default()));
        let nodes = Api::<Node>::all(lab.server.client());
        let node = Node { metadata: config_map("a").metadata, ..Default::default() };
        nodes.create(&PostParams::default(), &node).await.unwrap();
        let controller =
            slow_to_retry(Api::<Node>::all(client(&lab.link("a"), is_tracked))).build().unwrap();
        let fail = async |_, log: Arc<Log>| {
            log.push("");
            Err("a failure that the test asked for")
        };
        tokio::spawn(controller.run(fail, log.clone()));
        let changes = [
            (json!({"status": {"phase": "Pending"}}), is_tracked),
            (json!({"spec": {"unschedulable": true}}), true),
            (json!({"status": {"phase": "Running"}}), is_tracked),
            (json!({"metadata": {"labels": {"a": "b"}}}), true),
        ];
        for (change, is_news) in changes {
            sleep(LEASE).await;
            log.take();
            merge(&nodes, "a", change.clone()).await;
            sleep(SECOND).await;
            assert_eq!(log.len(), usize::from(is_news), "{change}, tracked: {is_tracked}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_write_of_a_failing_reconcile_cuts_its_backoff_short_whichever_comes_first() {
    // With a slow reply the event comes first, and with a lag it comes after the run.
    for (reply_delay, lag) in [(SECOND, Duration::ZERO), (Duration::ZERO, 5 * SECOND)] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.link("a");
        link.set_watch_lag(lag);
        link.intercept(move |it| it.is_write().then_some(Fault::DelayReply(reply_delay)));
        let client = client(&link, true);
        let (hosts, maps) =
            (Api::namespaced(client.clone(), "lab"), Api::<ConfigMap>::namespaced(client, "lab"));
        let builder = slow_to_retry(hosts.clone()).owns(maps.clone(), Default::default());
        let running = log.run(builder, move |host| {
            let (hosts, maps, version) = (hosts.clone(), maps.clone(), host.resource_version());
            async move {
                merge(&hosts, &name(0), json!({"spec": {"image": version}})).await;
                merge(&hosts, &name(0), json!({"status": {"writer": version}})).await;
                let mut child = config_map("child");
                child.owner_references_mut().extend(host.owner_ref(&()));
                maps.create(&PostParams::default(), &child).await?;
                merge(&maps, "child", json!({"data": {"a": "b"}})).await;
                maps.delete("child", &DeleteParams::default()).await?;
                fail(host).await
            }
        });
        sleep(HOUR / 2).await;
        assert_eq!(log.len(), 1, "{}", explain(&running.handle));
        assert!(explain(&running.handle).contains("triggered by the echo of a write"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_fix_during_a_run_is_news_although_a_write_that_changes_nothing_returns_its_version() {
    let unchanged = [json!({"status": {}}), json!({"metadata": {"labels": {"watched": "yes"}}})];
    let [status, label] = unchanged;
    for (write, lag) in [
        (status.clone(), Duration::ZERO),
        (status, 2 * LEASE),
        (label.clone(), Duration::ZERO),
        (label, 2 * LEASE),
    ] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        set_phase(&lab.hosts, &name(0), Phase::New).await.unwrap();
        let link = lab.link("a");
        link.set_watch_lag(lag);
        let hosts = Api::namespaced(client(&link, true), "lab");
        let _running = log.run(slow_to_retry(hosts.clone()), move |host| {
            let (hosts, write) = (hosts.clone(), write.clone());
            async move {
                sleep(LEASE).await;
                merge(&hosts, &name(0), write).await;
                fail(host).await
            }
        });
        sleep(SECOND).await;
        lab.patch(&name(0), json!({"spec": {"image": "mended"}})).await;
        within(LEASE + lag, "the fix is tried", || log.len() == 2).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_the_watch_has_yet_to_show_is_not_hidden_by_a_write_that_changes_nothing() {
    for (way, edits_child) in [("patch", false), ("apply", true), ("two", true), ("replace", true)]
    {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let (link, mut child) = (lab.link("a"), config_map("child"));
        link.set_watch_lag(5 * SECOND);
        child.owner_references_mut().extend(lab.hosts.get(&name(0)).await.unwrap().owner_ref(&()));
        let users_maps = Api::<ConfigMap>::namespaced(lab.server.client(), "lab");
        users_maps.create(&PostParams::default(), &child).await.unwrap();
        child.data = Some([("ours".into(), "a".into())].into());
        let client = client(&link, true);
        let (hosts, maps) =
            (Api::namespaced(client.clone(), "lab"), Api::namespaced(client, "lab"));
        let builder = slow_to_retry(hosts.clone()).owns(maps.clone(), Default::default());
        let runs = log.clone();
        let running = log.run(builder, move |host| {
            let (hosts, maps, child, run) =
                (hosts.clone(), maps.clone(), child.clone(), runs.len());
            async move {
                sleep(2 * SECOND).await;
                match way {
                    "patch" => merge(&hosts, &name(0), json!({"spec": {"node": "ours"}})).await,
                    "apply" => {
                        maps.patch("child", &PatchParams::apply("us"), &Patch::Apply(child))
                            .await?;
                    }
                    "two" => {
                        merge(&maps, "child", json!({"data": {"one": "a"}})).await;
                        merge(&maps, "child", json!({"data": {"two": "a"}})).await;
                    }
                    _ => {
                        let same: ConfigMap = maps.get("child").await?;
                        maps.replace("child", &PostParams::default(), &same).await?;
                    }
                }
                merge(&hosts, &name(0), json!({"status": {"failures": run}})).await;
                fail(host).await
            }
        });
        sleep(4 * LEASE).await;
        let key = running.handle.find(Some("lab"), &name(0)).unwrap();
        running.handle.reconcile_now(&key).await.unwrap();
        sleep(4 * LEASE).await;
        assert_eq!(log.take().len(), 2, "{way}");
        for edit in ["first", "second"] {
            drop(running.handle.reconcile_now(&key));
            sleep(SECOND).await;
            match edits_child {
                true => merge(&users_maps, "child", json!({"data": {"theirs": edit}})).await,
                false => lab.patch(&name(0), json!({"spec": {"image": edit}})).await,
            }
            sleep(8 * LEASE).await;
            assert_eq!(log.take().len(), 2, "{way}, {edit}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn writes_that_undo_each_other_in_every_run_stay_echoes() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let hosts = Api::namespaced(client(&lab.link("a"), true), "lab");
    let builder = Controller::builder(hosts.clone(), Default::default());
    let builder = builder.queue(|it| it.backoff(Backoff::exponential(HOUR / 4, HOUR / 4)));
    let _running = log.run(builder, move |host| {
        let hosts = hosts.clone();
        async move {
            for phase in [Phase::Provisioning, Phase::New] {
                set_phase(&hosts, &name(0), phase).await?;
                merge(&hosts, &name(0), json!({"metadata": {"labels": {"phase": phase}}})).await;
            }
            fail(host).await
        }
    });
    sleep(HOUR).await;
    assert!((4..=9).contains(&log.len()), "{}", log.len());
}

#[tokio::test(start_paused = true)]
async fn the_same_patch_stays_an_echo_if_it_appends_in_every_run() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    lab.patch(&name(0), json!({"metadata": {"finalizers": ["lab.example/first"]}})).await;
    let hosts = Api::<Host>::namespaced(client(&lab.link("a"), true), "lab");
    let builder = Controller::builder(hosts.clone(), Default::default());
    let builder = builder.queue(|it| it.backoff(Backoff::exponential(HOUR / 4, HOUR / 4)));
    let _running = log.run(builder, move |host| {
        let hosts = hosts.clone();
        async move {
            let append = json!([{"op": "add", "path": "/metadata/finalizers/-", "value": "a.b/c"}]);
            let append = Patch::<()>::Json(serde_json::from_value(append).unwrap());
            hosts.patch(&name(0), &PatchParams::default(), &append).await?;
            fail(host).await
        }
    });
    sleep(HOUR).await;
    assert!((4..=9).contains(&log.len()), "{}", log.len());
    assert_eq!(lab.hosts.get(&name(0)).await.unwrap().finalizers().len(), log.len() + 1);
}

#[tokio::test(start_paused = true)]
async fn a_fix_that_only_the_relist_of_a_stream_shows_is_tried_at_once() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let (sender, events) = futures::channel::mpsc::unbounded();
    let namesake = |map: ConfigMap| Some(ObjectRef::new(&map.name_any()).within("lab"));
    let builder = slow_to_retry(hosts(&lab.link("a"))).watches_stream(events, namesake);
    let _running = log.run(builder, fail);
    sleep(LEASE).await;
    log.take();
    let listed = watcher::Event::InitApply(config_map(&name(1)));
    for event in [watcher::Event::Init, listed, watcher::Event::InitDone] {
        sender.unbounded_send(Ok(event)).unwrap();
    }
    sleep(SECOND).await;
    assert_eq!(log.take(), [name(1)]);
}

#[tokio::test(start_paused = true)]
async fn the_echoes_of_listed_objects_wait_behind_the_rest_of_the_list_and_news_does_not() {
    let lags = [Duration::ZERO, SECOND / 2];
    for (lag, is_tracked) in lags.into_iter().flat_map(|lag| [(lag, true), (lag, false)]) {
        let (lab, log) = (Lab::with_hosts(40).await, Log::default());
        let link = lab.link("a");
        link.set_watch_lag(lag);
        let (hosts, runs) = (Api::namespaced(client(&link, is_tracked), "lab"), log.clone());
        let builder = Controller::builder(hosts.clone(), Default::default());
        let _running = log.run(builder, move |host| {
            let (hosts, run) = (hosts.clone(), runs.len());
            async move {
                sleep(SECOND).await;
                merge(&hosts, &host.name_any(), json!({"status": {"failures": run}})).await;
                Ok(Action::done())
            }
        });
        sleep(4 * SECOND + SECOND / 4).await;
        let all = log.entries();
        assert!((0..40).all(|it| all.contains(&name(it))), "{all:?}");
        lab.patch(&name(39), json!({"spec": {"image": "new"}})).await;
        within(3 * SECOND, "an edit goes first", || log.count(&name(39)) == 2).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_status_that_changes_long_after_a_listed_run_goes_ahead_of_the_list() {
    let (lab, log) = (Lab::with_hosts(400).await, Log::default());
    let _running = log.run(alone(&lab.link("a")), async |_| {
        sleep(SECOND).await;
        Ok(Action::done())
    });
    sleep(12 * SECOND).await;
    set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
    within(2 * SECOND, "it goes first", || log.count(&name(0)) == 2).await;
}

/// A reconciler that writes a new status in each run, and returns what `action` gives.
fn writing(link: &Link, is_tracked: bool, action: fn(usize) -> Action) -> (Log, Running) {
    let (log, hosts) = (Log::default(), Api::namespaced(client(link, is_tracked), "lab"));
    let runs = log.clone();
    let running = log.run(Controller::builder(hosts.clone(), Default::default()), move |_| {
        let (hosts, run) = (hosts.clone(), runs.len());
        async move {
            merge(&hosts, &name(0), json!({"status": {"failures": run}})).await;
            Ok(action(run))
        }
    });
    (log, running)
}

#[tokio::test(start_paused = true)]
async fn giving_up_after_a_write_to_the_status_does_not_spin() {
    for is_tracked in [false, true] {
        let lab = Lab::with_hosts(1).await;
        let (log, _running) = writing(&lab.link("a"), is_tracked, |_| Action::give_up());
        sleep(10 * SECOND).await;
        assert!((2..20).contains(&log.len()), "{}", log.len());
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_triggers_itself_is_slowed_unless_it_advances() {
    let done = |_| Action::done();
    for action in [done, |_| Action::requeue_after(HOUR), |_| Action::advance_after(HOUR)] {
        let lab = Lab::with_hosts(1).await;
        let (log, _running) = writing(&lab.link("a"), true, action);
        sleep(60 * SECOND).await;
        assert!((78..=81).contains(&log.len()), "{}", log.len());
    }
    let lab = Lab::with_hosts(1).await;
    let (log, _running) =
        writing(
            &lab.link("a"),
            true,
            |run| if run < 300 { Action::advance() } else { Action::done() },
        );
    within(LEASE, "all the steps, and a whole burst after them", || log.len() >= 350).await;
}

#[tokio::test(start_paused = true)]
async fn two_controllers_that_undo_each_others_write_are_slowed_and_say_so() {
    let (lab, warnings) = (Lab::with_hosts(1).await, Log::of_warnings("lab/fought-over"));
    lab.create("fought-over").await;
    let start = |image: &'static str| {
        let (log, hosts) = (Log::default(), Api::namespaced(client(&lab.link(image), true), "lab"));
        let running =
            log.run(Controller::builder(hosts.clone(), Default::default()), move |host| {
                let hosts = hosts.clone();
                async move {
                    if host.name_any() == "fought-over" && host.spec.image != image {
                        merge(&hosts, "fought-over", json!({"spec": {"image": image}})).await;
                    }
                    Ok(Action::done())
                }
            });
        (log, running)
    };
    let [(a, first), (b, _second)] = ["a", "b"].map(start);
    sleep(60 * SECOND).await;
    assert!([&a, &b].iter().all(|log| (50..100).contains(&log.len())), "{} {}", a.len(), b.len());
    let key = first.handle.find(Some("lab"), "fought-over").unwrap();
    let explanation = || first.handle.explain(&key).map(|it| it.to_string()).unwrap_or_default();
    within(LEASE, "it is explained", || explanation().contains("Host lab/fought-over, in a loop"))
        .await;

    lab.patch(&name(0), json!({"spec": {"image": "v2"}})).await;
    within(SECOND / 5, "another object is not slowed", || a.count(&name(0)) == 2).await;
    sleep(HOUR).await;
    assert_eq!(warnings.len(), 2, "{:?}", warnings.entries());
}

#[tokio::test(start_paused = true)]
async fn the_limit_on_triggers_can_be_set_and_loses_none() {
    for (burst, period, runs) in [(3, HOUR, 4), (1, Duration::MAX, 2), (1, Duration::ZERO, 11)] {
        let (lab, [log, images]) = (Lab::with_hosts(1).await, [(); 2].map(|()| Log::default()));
        let seen = images.clone();
        let _running = log.run(alone(&lab.link("a")).trigger_limit(burst, period), move |host| {
            seen.push(host.spec.image.clone());
            succeed(host)
        });
        for image in 0..10 {
            sleep(SECOND).await;
            lab.patch(&name(0), json!({"spec": {"image": image.to_string()}})).await;
        }
        sleep(SECOND).await;
        assert_eq!(log.len(), runs);
        sleep(HOUR).await;
        assert!(period == Duration::MAX || images.take().pop().unwrap() == "9");
    }
    let refused = alone(&Lab::with_hosts(0).await.link("a")).trigger_limit(0, SECOND).build();
    assert!(matches!(refused, Err(Error::ZeroTriggerBurst)));
}

#[tokio::test(start_paused = true)]
async fn the_span_of_a_reconcile_names_its_trigger() {
    #[derive(Clone)]
    struct Lines(Log);

    impl std::io::Write for Lines {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            self.0.push(String::from_utf8_lossy(line));
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    // With only one subscriber, tracing would let another thread decide whether the span is wanted.
    Log::of_warnings("no line has this");
    let (lab, lines) = (Lab::with_hosts(1).await, Lines(Log::default()));
    let writer = lines.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone());
    let _local = tracing::subscriber::set_default(subscriber.finish());
    let _running = Log::default().run(alone(&lab.link("a")), async |_| {
        tracing::info!("at work");
        Ok(Action::requeue_after(LEASE))
    });
    sleep(SECOND).await;
    lab.patch(&name(0), json!({"spec": {"image": "v2"}})).await;
    sleep(LEASE + 2 * SECOND).await;
    let triggers = ["a list", "a change of Host lab/host-000", "its last run"];
    let lines = lines.0.take();
    assert_eq!(lines.len(), 3, "{lines:?}");
    for (line, trigger) in lines.iter().zip(triggers) {
        assert!(line.contains(&format!("trigger={trigger}")), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_child_triggers_the_owner_that_it_had_and_the_one_that_it_has_in_every_form() {
    fn by_owner(map: &ConfigMap) -> Vec<ObjectRef<Host>> {
        let owners =
            map.owner_references().iter().filter(|it| it.api_version.starts_with("keylane."));
        owners.map(|it| ObjectRef::new(&it.name).within("lab")).collect()
    }
    for form in ["owns", "owns_source", "watches", "watches_source"] {
        let (lab, log) = (Lab::with_hosts(3).await, Log::default());
        let (link, config) = (lab.link("a"), watcher::Config::default);
        let maps = Api::<ConfigMap>::namespaced(link.client(), "lab");
        let owned_by = async |number, api_version: &str| {
            let key = ObjectKey::of(&lab.hosts.get(&name(number)).await.unwrap());
            let owner = json!({"apiVersion": api_version, "kind": "Host", "name": key.name(), "uid": key.uid()});
            json!({"metadata": {"ownerReferences": [owner]}})
        };
        maps.create(&PostParams::default(), &config_map("child")).await.unwrap();
        merge(&maps, "child", owned_by(0, "keylane.example/v1").await).await;
        let (builder, source) = (alone(&link), || Source::new(maps.clone(), config()));
        let builder = match form {
            "owns" => builder.owns(maps.clone(), config()),
            "owns_source" => builder.owns_source(source()),
            "watches" => builder.watches(maps.clone(), config(), |map| by_owner(&map)),
            _ => builder.watches_source(source(), by_owner),
        };
        let _running = log.run(builder, succeed);
        sleep(SECOND).await;
        assert_eq!(log.take().len(), 3, "{form}");
        for (change, triggered) in [
            (owned_by(1, "keylane.example/v1alpha1").await, vec![0, 1]),
            (json!({"metadata": {"ownerReferences": null}}), vec![1]),
            (owned_by(2, "another.example/v1").await, vec![]),
        ] {
            merge(&maps, "child", change).await;
            sleep(SECOND).await;
            assert_eq!(log.take(), Vec::from_iter(triggered.into_iter().map(name)), "{form}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_object_that_moves_itself_to_another_group_keeps_its_backoff() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    link.set_watch_lag(SECOND);
    let (hosts, runs) = (Api::namespaced(client(&link, true), "lab"), log.clone());
    let builder = Controller::builder(hosts.clone(), Default::default())
        .group_by(|host: &Host| host.labels().get("node").cloned(), 1);
    let running = log.run(builder, move |host| {
        let (hosts, node) = (hosts.clone(), runs.len().to_string());
        async move {
            merge(&hosts, &name(0), json!({"metadata": {"labels": {"node": node}}})).await;
            fail(host).await
        }
    });
    sleep(HOUR).await;
    let key = running.handle.find(Some("lab"), &name(0)).unwrap();
    assert_eq!(running.handle.status(&key).unwrap().failures as usize, log.len());
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_awaits_its_own_next_reconcile_is_told_that_it_is_deferred() {
    use keylane_kube::{Handle, NotReconciled, ObjectKey};

    let lab = Lab::with_hosts(1).await;
    let (handles, log) = (Arc::new(std::sync::OnceLock::<[Handle; 2]>::new()), Log::default());
    let (answers, mut answered) = tokio::sync::mpsc::unbounded_channel();
    let (shared, runs) = (handles.clone(), log.clone());
    let own = log.run(alone(&lab.link("a")), move |host| {
        let (handles, is_first, answers) = (shared.clone(), runs.len() == 1, answers.clone());
        async move {
            sleep(SECOND).await;
            for handle in handles.get().unwrap().iter().filter(|_| is_first) {
                answers.send(handle.reconcile_now(&ObjectKey::of(&*host)).await.map(drop))?;
            }
            Ok(Action::done())
        }
    });
    let other = Log::default().run(alone(&lab.link("b")), succeed);
    handles.get_or_init(|| [own.handle.clone(), other.handle.clone()]);
    sleep(10 * SECOND).await;
    assert_eq!(answered.try_recv(), Ok(Err(NotReconciled::Deferred)));
    assert_eq!(
        answered.try_recv(),
        Ok(Ok(())),
        "another controller can reconcile the object meanwhile"
    );
    assert_eq!(log.len(), 2);
}
