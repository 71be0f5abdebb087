//! A new spec from somebody else, or a deletion, tells the reconcile that is under way. Nothing else does.

use std::convert::Infallible;
use std::future::pending;

use k8s_openapi::api::core::v1::ConfigMap;
use keylane::{step_aside, superseded};
use keylane_kube::{finalizer, track_writes};
use kube::runtime::finalizer::Event;

use super::*;

/// Logs `superseded`, unless ten minutes pass first.
async fn wait(log: &Log) -> Action {
    tokio::select! {
        () = superseded() => log.push("superseded"),
        () = step_aside(sleep(600 * SECOND)) => {}
    }
    Action::done()
}

fn api(link: &Link, is_tracked: bool) -> Api<Host> {
    Api::namespaced(if is_tracked { track_writes(link.client()) } else { link.client() }, "lab")
}

fn run_waiting(log: &Log, builder: ControllerBuilder<Host>) -> Running {
    let log = log.clone();
    Log::default().run(builder, move |_| {
        let log = log.clone();
        async move { Ok(wait(&log).await) }
    })
}

fn image(image: &str) -> Value {
    json!({"spec": {"image": image}})
}

#[tokio::test(start_paused = true)]
async fn a_spec_and_a_deletion_supersede_and_a_status_a_label_and_a_resync_do_not() {
    for is_tracked in [false, true] {
        let (lab, log) = (Lab::with_hosts(2).await, Log::default());
        lab.patch(&name(1), json!({"metadata": {"finalizers": ["example.com/other"]}})).await;
        let builder = Controller::builder(api(&lab.link("a"), is_tracked), Default::default());
        let _running = run_waiting(&log, builder.resync_every(SECOND));
        let since = async || {
            sleep(5 * SECOND).await;
            log.take().len()
        };
        since().await;
        set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
        lab.patch(&name(0), json!({"metadata": {"labels": {"a": "b"}}})).await;
        assert_eq!(since().await, 0);

        lab.patch(&name(0), image("new")).await;
        sleep(SECOND / 20).await;
        assert_eq!((log.take().len(), since().await), (1, 0));
        for host in [0, 1] {
            lab.delete(&name(host)).await;
            assert_eq!(since().await, 1);
        }
        lab.patch(&name(1), image("too late")).await;
        assert_eq!(since().await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_kind_without_a_generation_goes_by_its_content() {
    let (lab, log) = (Lab::with_hosts(0).await, Log::default());
    let maps = Api::<ConfigMap>::namespaced(lab.server.client(), "lab");
    maps.create(&PostParams::default(), &config_map("a")).await.unwrap();
    let watched = Api::<ConfigMap>::all(track_writes(lab.link("a").client()));
    let controller = Controller::builder(watched, Default::default()).build().unwrap();
    let reconcile = async |_, log: Arc<Log>| Ok::<_, Infallible>(wait(&log).await);
    tokio::spawn(controller.run(reconcile, Arc::new(log.clone())));
    let patches = [json!({"metadata": {"labels": {"a": "b"}}}), json!({"data": {"a": "b"}})];
    for (expected, patch) in patches.into_iter().enumerate() {
        sleep(SECOND).await;
        maps.patch("a", &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
        sleep(SECOND).await;
        assert_eq!(log.len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spec_that_only_a_relist_shows_supersedes() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let link = lab.link("a");
    let _running = run_waiting(&log, alone(&link));
    sleep(SECOND).await;
    link.set_cut(true);
    lab.patch(&name(0), image("new")).await;
    lab.patch(&name(0), image("newer")).await;
    lab.server.compact();
    link.break_watches();
    link.set_cut(false);
    sleep(4 * LEASE).await;
    assert_eq!(log.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reconciles_own_spec_does_not_supersede_and_anothers_does_once_its_write_is_answered() {
    for (reply_delay, is_edited) in [(0, false), (3, false), (0, true), (3, true)] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.link("a");
        fail_next(&link, Verb::Patch, Fault::DelayReply(reply_delay * SECOND));
        let (hosts, own) = (api(&link, true), log.clone());
        let builder = Controller::builder(hosts.clone(), Default::default());
        let _running = Log::default().run(builder, move |host| {
            let (hosts, log) = (hosts.clone(), own.clone());
            async move {
                let defaults = Patch::Merge(json!({"spec": {"node": "chosen"}}));
                hosts.patch(&host.name_any(), &PatchParams::default(), &defaults).await?;
                Ok(wait(&log).await)
            }
        });
        sleep(SECOND).await;
        if is_edited {
            lab.patch(&name(0), image("new")).await;
        }
        sleep(3 * SECOND).await;
        assert_eq!(log.len(), usize::from(is_edited), "a reply after {reply_delay} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_spec_starts_the_backoff_anew() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let backoff = keylane::Backoff::exponential(SECOND, HOUR);
    let builder = alone(&lab.link("a")).queue(|queue| queue.backoff(backoff));
    let running = log.run(builder, async |_| anyhow::bail!("it fails"));
    sleep(HOUR).await;
    lab.patch(&name(0), image("new")).await;
    sleep(SECOND / 10).await;
    let key = running.handle.find(Some("lab"), &name(0)).unwrap();
    assert_eq!(running.handle.status(&key).unwrap().failures, 1);
}

#[tokio::test(start_paused = true)]
async fn a_new_spec_or_a_deletion_during_a_wait_for_the_cache_starts_the_backoff_anew() {
    for change in ["spec", "deletion", "delete"] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        if change == "deletion" {
            lab.patch(&name(0), json!({"metadata": {"finalizers": ["example.com/other"]}})).await;
        }
        let link = lab.link("a");
        link.set_watch_lag(5 * SECOND);
        let (hosts, runs) = (api(&link, true), log.clone());
        let builder = Controller::builder(hosts.clone(), Default::default())
            .on_delete(async |_| Err::<(), _>("it fails too"));
        let running = log.run(builder, move |_| {
            let (hosts, run) = (hosts.clone(), runs.len());
            async move {
                assert!(futures::FutureExt::now_or_never(superseded()).is_none());
                // The change comes before the last write, so the run that waits for that is given both.
                if run == 5 {
                    sleep(2 * SECOND).await;
                }
                let status = Patch::Merge(json!({"status": {"failures": run}}));
                hosts.patch_status(&name(0), &PatchParams::default(), &status).await?;
                anyhow::bail!("it fails")
            }
        });
        within(HOUR, "the fifth run has begun", || log.len() == 5).await;
        let key = running.handle.find(Some("lab"), &name(0)).unwrap();
        let failures = || running.handle.status(&key).unwrap().failures;
        match change {
            "spec" => lab.patch(&name(0), image("new")).await,
            _ => lab.delete(&name(0)).await,
        }
        within(3 * SECOND, "the fifth run has failed", || failures() == 5).await;
        within(6 * SECOND, "the backoff starts anew", || failures() < 5).await;
        let explanation = running.handle.explain(&key).unwrap().to_string();
        assert!(!explanation.contains("panic"), "{change}: {explanation}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cleanup_that_was_superseded_keeps_the_finalizer() {
    const FINALIZER: &str = "example.com/ours";
    let lab = Lab::with_hosts(1).await;
    lab.patch(&name(0), json!({"metadata": {"finalizers": [FINALIZER]}})).await;
    lab.delete(&name(0)).await;
    let (queue, hosts) = (keylane::WorkQueue::new(), lab.hosts.clone());
    tokio::spawn(queue.run_owned(move |name: String| {
        let hosts = hosts.clone();
        async move {
            let host = Arc::new(hosts.get(&name).await.unwrap());
            let clean_up = async |_: Event<Host>| {
                tokio::select! {
                    () = superseded() => Ok::<_, Infallible>(Action::done()),
                    never = pending() => never,
                }
            };
            finalizer(&hosts, FINALIZER, host, clean_up).await
        }
    }));
    for _ in 0..2 {
        queue.add_with(name(0), keylane::AddOptions::new().supersede());
        sleep(SECOND).await;
    }
    assert_eq!(lab.hosts.get(&name(0)).await.unwrap().finalizers(), [FINALIZER]);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_changes_nothing_hides_no_new_spec_of_a_kind_without_a_generation() {
    let label = json!([{"op": "add", "path": "/metadata/labels", "value": {"a": "b"}}]);
    let labelled = json!({"metadata": {"name": "a", "labels": {"a": "b"}}});
    for patch in
        [Patch::Merge(labelled.clone()), Patch::Json(serde_json::from_value(label).unwrap())]
    {
        let (lab, log) = (Lab::with_hosts(0).await, Log::default());
        let (maps, link) =
            (Api::<ConfigMap>::namespaced(lab.server.client(), "lab"), lab.link("a"));
        maps.create(&PostParams::default(), &serde_json::from_value(labelled.clone()).unwrap())
            .await
            .unwrap();
        link.set_watch_lag(2 * SECOND);
        let own = Api::<ConfigMap>::namespaced(track_writes(link.client()), "lab");
        let controller = Controller::builder(own.clone(), Default::default()).build().unwrap();
        let reconcile = move |_, log: Arc<Log>| {
            let (own, patch) = (own.clone(), patch.clone());
            async move {
                sleep(SECOND).await;
                own.patch("a", &PatchParams::default(), &patch).await?;
                Ok::<_, kube::Error>(wait(&log).await)
            }
        };
        tokio::spawn(controller.run(reconcile, Arc::new(log.clone())));
        sleep(SECOND / 2).await;
        maps.patch("a", &PatchParams::default(), &Patch::Merge(json!({"data": {"a": "b"}})))
            .await
            .unwrap();
        sleep(5 * SECOND).await;
        assert_eq!(log.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_is_superseded_also_while_its_shard_is_being_handed_over() {
    let (lab, log) = (Lab::with_hosts(20).await, Log::default());
    let first = run_waiting(&log, Role::Shards.builder(&lab.link("a")));
    sleep(2 * LEASE).await;
    let _second = Log::default().run(Role::Shards.builder(&lab.link("b")), succeed);
    let is_handed_over = |number| {
        let key = first.handle.find(Some("lab"), &name(number)).unwrap();
        futures::FutureExt::now_or_never(first.handle.reconcile_now(&key)).is_some()
    };
    within(2 * LEASE, "a hand-over begins", || (0..20).any(is_handed_over)).await;
    for number in 0..20 {
        lab.patch(&name(number), image("new")).await;
    }
    sleep(SECOND / 10).await;
    assert_eq!(log.len(), 20);
}
