//! When a reconcile waits for the writes of the last one, and for how long.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keylane_kube::track_writes;
use kube::Client;
use kube::runtime::predicates;

use super::*;
use crate::log::Outcome;

const LAG: Duration = Duration::from_secs(5);

async fn write<K>(client: &Client, namespace: &str, name: &str, labels: Value)
where
    K: keylane_kube::Object<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
{
    let (version, kind) = (K::api_version(&()), K::kind(&()));
    let object = Patch::Apply(
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}),
    );
    let api = Api::<K>::namespaced(client.clone(), namespace);
    api.patch(name, &PatchParams::apply("test").force(), &object).await.unwrap();
}

/// How many seconds pass between a first reconcile, which writes, and the next. The ConfigMap `old`
/// is selected from the start.
async fn wait_after<F: Future<Output = Outcome> + Send + 'static>(
    first: impl Fn(Client) -> F + Send + Sync + 'static,
) -> u64 {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    write::<ConfigMap>(&lab.server.client(), "lab", "old", json!({"tier": "web"})).await;
    let link = lab.link("a");
    link.set_watch_lag(LAG);
    let (client, runs) = (track_writes(link.client()), log.clone());
    let selected = watcher::Config::default().labels("tier in (web,db)");
    let maps = Source::<ConfigMap>::new(Api::namespaced(client.clone(), "lab"), selected);
    let _read = maps.store();
    let builder = Controller::builder(Api::namespaced(client.clone(), "lab"), Default::default())
        .owns_source(maps);
    let _running = log.run(builder, move |_| {
        let first = (runs.len() == 1).then(|| first(client.clone()));
        async move {
            let Some(first) = first else { return Ok(Action::done()) };
            sleep(SECOND / 4).await;
            first.await
        }
    });
    let start = Instant::now();
    within(HOUR, "it runs again", || log.len() > 1).await;
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn only_a_write_that_a_watch_will_show_is_waited_for() {
    for (namespace, name, tier, waits) in [
        ("lab", "new", "db", true),
        ("lab", "old", "db", true),
        ("lab", "old", "web", false),
        ("lab", "old", "outside", true),
        ("lab", "new", "outside", false),
        ("elsewhere", "new", "db", false),
    ] {
        let first = move |client| async move {
            write::<ConfigMap>(&client, namespace, name, json!({"tier": tier})).await;
            Ok(Action::advance())
        };
        let expected = if waits { LAG.as_secs() } else { 0 };
        assert_eq!(wait_after(first).await, expected, "{namespace}/{name} {tier}");
    }
    let of_another_kind = async |client| {
        write::<Secret>(&client, "lab", "new", json!({"tier": "db"})).await;
        Ok(Action::advance())
    };
    assert_eq!(wait_after(of_another_kind).await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_objects_own_write_is_waited_for_after_a_failure_too_unless_it_changed_nothing() {
    for (labels, expected) in [(json!({"a": "b"}), LAG.as_secs()), (json!({"watched": "yes"}), 0)] {
        let first = move |client| {
            let labels = labels.clone();
            async move {
                let patch = Patch::Merge(json!({"metadata": {"labels": labels}}));
                let hosts = Api::<Host>::namespaced(client, "lab");
                hosts.patch(&name(0), &PatchParams::default(), &patch).await?;
                anyhow::bail!("a failure after the write")
            }
        };
        assert_eq!(wait_after(first).await, expected);
    }
}

/// A controller with one worker, whose reconciles relabel a watched host and advance.
fn relabel(log: &Log, link: &Link, builder: ControllerBuilder<Host>) -> Running {
    let client = track_writes(link.client());
    log.run(builder.queue(|queue| queue.concurrency(1)), move |host| {
        let client = client.clone();
        async move {
            if host.labels()["watched"] == "no" {
                return Ok(Action::done());
            }
            write::<Host>(&client, "lab", &host.name_any(), json!({"watched": "no"})).await;
            Ok(Action::advance())
        }
    })
}

#[tokio::test(start_paused = true)]
async fn the_wait_holds_no_worker_and_ends_at_a_shutdown() {
    let (lab, log) = (Lab::with_hosts(3).await, Log::default());
    let link = lab.link("a");
    link.set_watch_lag(HOUR);
    let running = relabel(&log, &link, alone(&link));
    sleep(9 * SECOND).await;
    assert_eq!((log.len(), running.handle.stats().aside), (3, 3));

    let start = Instant::now();
    shut_down(running).await;
    assert!(start.elapsed() < SECOND);
}

#[tokio::test(start_paused = true)]
async fn the_event_that_ends_the_wait_causes_no_second_run_and_needs_to_pass_no_predicate() {
    for has_predicate in [false, true] {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.link("a");
        link.set_watch_lag(LAG);
        let source = Source::new(hosts(&link), watcher::Config::default());
        let source = if has_predicate { source.predicate(predicates::generation) } else { source };
        let _running = relabel(&log, &link, Controller::for_source(source));
        within(LAG + SECOND, "it runs again", || log.len() > 1).await;
        sleep(HOUR).await;
        assert_eq!(log.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_its_write_took_out_of_the_selector_gets_no_other_run() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    link.set_watch_lag(LAG);
    let builder =
        Controller::builder(hosts(&link), watcher::Config::default().labels("watched=yes"));
    let _running = relabel(&log, &link, builder.on_delete(log.deletes()));
    sleep(LAG + SECOND).await;
    assert_eq!(log.take(), ["host-000"]);
}

#[tokio::test(start_paused = true)]
async fn an_explanation_names_the_wait_for_writes_and_the_pause_after_it() {
    let lab = Lab::with_hosts(1).await;
    let link = lab.link("a");
    link.set_watch_lag(LAG);
    let running = relabel(&Log::default(), &link, alone(&link));
    sleep(SECOND).await;
    let key = running.handle.find(Some("lab"), &name(0)).unwrap();
    let why = || running.handle.explain(&key).unwrap().to_string();
    assert!(why().contains("for the cache to show the last reconcile's writes"), "{}", why());
    running.handle.pause();
    sleep(LAG).await;
    assert!(why().contains("for the end of a pause"), "{}", why());
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_back_a_reconcile_that_waits_for_its_writes() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    link.set_watch_lag(LAG);
    let running = relabel(&log, &link, alone(&link));
    sleep(SECOND).await;
    running.handle.pause();
    sleep(HOUR).await;
    assert_eq!(log.len(), 1);
    running.handle.resume();
    within(SECOND, "it runs", || log.len() > 1).await;
}

#[tokio::test(start_paused = true)]
async fn an_object_that_its_write_moved_to_another_group_waits_its_turn_there() {
    let tracks = [track_writes, |client| client];
    for (track, is_on_queue) in tracks.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (lab, work) = (Lab::with_hosts(4).await, Log::default());
        let link = lab.link("a");
        link.set_watch_lag(LAG);
        let (hosts, log) = (Api::<Host>::namespaced(track(link.client()), "lab"), work.clone());
        let builder = Controller::builder(hosts.clone(), Default::default());
        let node = |host: &Host| Some(host.spec.node.clone()).filter(|it| !it.is_empty());
        let builder = if is_on_queue {
            let store = builder.store();
            let node = move |key: &keylane_kube::ObjectKey| {
                node(&*store.find(|it| it.name_any() == key.name())?)
            };
            builder.queue(|queue| queue.group_by(node, 1))
        } else {
            builder.group_by(node, 1)
        };
        let _running = Log::default().run(builder, move |host| {
            let (hosts, log) = (hosts.clone(), log.clone());
            async move {
                if host.spec.node.is_empty() {
                    let place = Patch::Merge(json!({"spec": {"node": "n1"}}));
                    hosts.patch(&host.name_any(), &Default::default(), &place).await?;
                    return Ok(Action::advance());
                }
                log.push("begin");
                sleep(SECOND).await;
                log.push("end");
                Ok(Action::done())
            }
        });
        sleep(4 * LAG).await;
        assert_eq!(work.take(), ["begin", "end"].repeat(4));
    }
}
