//! Operators that would do a thing twice if they were given a stale cache.

use std::collections::BTreeSet;

use keylane_kube::replicas::Replica;
use keylane_kube::{finalizer, track_writes};
use kube::api::ListParams;
use kube::runtime::finalizer::Event;

use super::*;

on_both!(
    a_finalizer_on_an_untracked_client_makes_one_child_each_and_leaks_none,
    a_rolling_restart_of_lagging_shards_applies_nothing_after_its_cleanup,
    deleting_until_the_store_shows_two_leaves_two,
    a_dry_run_is_not_waited_for,
    only_a_deleted_object_gets_a_last_run,
);

const FINALIZER: &str = "keylane.example/child";

fn unnamed_child_of(host: &Host) -> ConfigMap {
    let mut child = child_of(host);
    child.metadata.generate_name = child.metadata.name.take().map(|name| name + "-");
    child.labels_mut().insert("parent".into(), host.name_any());
    child
}

/// The server may keep ConfigMaps of its own in a namespace.
async fn children(maps: &Api<ConfigMap>) -> usize {
    maps.list_metadata(&ListParams::default().labels("parent")).await.unwrap().items.len()
}

async fn delete_all(hosts: &Api<Host>, count: usize) {
    let delete = async |number| delete(hosts, &format!("host-{number}")).await;
    stream::iter(0..count).map(delete).buffered(16).count().await;
}

async fn until_none_is_left(hosts: &Api<Host>) {
    let first = ListParams::default().limit(1);
    eventually("all are gone", async || hosts.list(&first).await.unwrap().items.is_empty()).await;
}

async fn a_finalizer_on_an_untracked_client_makes_one_child_each_and_leaks_none(
    client: Client,
    namespace: &str,
) {
    let hosts = with_hosts(&client, namespace, 500).await;
    let maps = Api::<ConfigMap>::namespaced(client, namespace);
    let named = |host: &Host| host.status.as_ref()?.writer.clone();
    let apis = (hosts.clone(), maps.clone());
    let running = Log::default().run(controller(&hosts), move |host| {
        let (hosts, maps) = apis.clone();
        async move {
            let handle = async |event| {
                match event {
                    Event::Apply(host) if named(&host).is_none() => {
                        let child =
                            maps.create(&Default::default(), &unnamed_child_of(&host)).await?;
                        let status = Patch::Merge(json!({"status": {"writer": child.name_any()}}));
                        hosts.patch_status(&host.name_any(), &Default::default(), &status).await?;
                    }
                    Event::Apply(_) => {}
                    Event::Cleanup(host) => {
                        maps.delete(&named(&host).unwrap(), &Default::default()).await?;
                    }
                }
                Ok::<_, kube::Error>(Action::done())
            };
            Ok(finalizer(&hosts, FINALIZER, host, handle).await?)
        }
    });
    let all_are_named = || running.store.state_filter(|it| named(it).is_some()).len() == 500;
    eventually("each has a child", async || all_are_named() && running.is_quiet()).await;
    assert_eq!(children(&maps).await, 500);
    delete_all(&hosts, 500).await;
    until_none_is_left(&hosts).await;
    assert_eq!(children(&maps).await, 0);
}

/// A watch whose events after the list each come `lag` late.
fn lagging(hosts: &Api<Host>, lag: Duration) -> Source<Host> {
    Source::new(hosts.clone(), Config::default()).wrap(move |events| {
        let delay = move |event| async move {
            use kube::runtime::watcher::Event::{Apply, Delete};
            if matches!(event, Ok(Apply(_) | Delete(_))) {
                tokio::time::sleep(lag).await;
            }
            event
        };
        events.map(delay).buffered(1000)
    })
}

async fn a_rolling_restart_of_lagging_shards_applies_nothing_after_its_cleanup(
    client: Client,
    namespace: &str,
) {
    let hosts = with_hosts(&client, namespace, 40).await;
    let resources = Arc::new(parking_lot::Mutex::new(BTreeSet::new()));
    let start = |source| {
        let replica = Replica::new(client.clone(), namespace);
        let builder = Controller::for_source(source).sharded(&replica, "hosts");
        let (hosts, resources) = (hosts.clone(), resources.clone());
        Log::default().run(builder, move |host| {
            let (hosts, resources) = (hosts.clone(), resources.clone());
            async move {
                let handle = async |event: Event<Host>| {
                    match event {
                        Event::Apply(host) => resources.lock().insert(host.name_any()),
                        Event::Cleanup(host) => resources.lock().remove(&host.name_any()),
                    };
                    Ok::<_, kube::Error>(Action::done())
                };
                Ok(finalizer(&hosts, FINALIZER, host, handle).await?)
            }
        })
    };
    let mut old = start(Source::new(hosts.clone(), Config::default()));
    eventually("all are applied", async || resources.lock().len() == 40).await;
    let new = start(lagging(&hosts, Duration::from_secs(3)));
    eventually("it has shards", async || new.handle.health().leading && new.is_quiet()).await;

    delete_all(&hosts, 40).await;
    eventually("the old one has cleaned up", async || {
        resources.lock().len() < 40 && old.is_quiet()
    })
    .await;
    old.handle.shutdown();
    (&mut old.task).await.unwrap().unwrap();
    until_none_is_left(&hosts).await;
    eventually("the new one has caught up", async || new.store.is_empty() && new.is_quiet()).await;
    assert_eq!(*resources.lock(), BTreeSet::new());
}

async fn deleting_until_the_store_shows_two_leaves_two(client: Client, namespace: &str) {
    let host = create(&Api::namespaced(client.clone(), namespace), "host").await;
    let client = track_writes(client);
    let hosts = Api::namespaced(client.clone(), namespace);
    let maps = Api::<ConfigMap>::namespaced(client, namespace);
    for by_collection in [false, true] {
        for _ in children(&maps).await..5 {
            maps.create(&Default::default(), &unnamed_child_of(&host)).await.unwrap();
        }
        let source = Source::new(maps.clone(), Config::default().labels("parent"));
        let (store, api, log) = (source.store(), maps.clone(), Log::default());
        let running = log.run(controller(&hosts).owns_source(source.clone()), move |_| {
            let (maps, has_surplus) = (api.clone(), store.len() > 2);
            async move {
                if !has_surplus {
                    return Ok(Action::done());
                }
                // The count is the cache's, and the choice the server's, so a stale count deletes too many.
                let any = maps.list(&ListParams::default().labels("parent")).await?.items.remove(0);
                if by_collection {
                    let only =
                        ListParams::default().fields(&format!("metadata.name={}", any.name_any()));
                    maps.delete_collection(&Default::default(), &only).await?;
                } else {
                    maps.delete(&any.name_any(), &Default::default()).await?;
                }
                Ok(Action::advance())
            }
        });
        let has_shrunk = || log.len() > 0 && source.store().len() <= 2;
        eventually("it has shrunk", async || has_shrunk() && running.is_quiet()).await;
        assert_eq!(children(&maps).await, 2, "by_collection: {by_collection}");
    }
}

async fn a_dry_run_is_not_waited_for(client: Client, namespace: &str) {
    let (hosts, log) = (with_hosts(&track_writes(client), namespace, 1).await, Log::default());
    let (lists, api, runs) = (Log::default(), hosts.clone(), log.clone());
    let seen = lists.clone();
    let source = Source::new(hosts, Config::default()).wrap(move |events| {
        seen.push("list");
        events
    });
    let running = log.run(Controller::for_source(source), move |host| {
        let (hosts, is_first) = (api.clone(), runs.len() == 1);
        async move {
            if !is_first {
                return Ok(Action::done());
            }
            hosts.delete(&host.name_any(), &DeleteParams::default().dry_run()).await?;
            let dry = PostParams { dry_run: true, ..Default::default() };
            hosts.create(&dry, &Host::new("never", HostSpec::default())).await?;
            Ok(Action::advance())
        }
    });
    eventually("it runs again", async || log.len() == 2 && running.is_quiet()).await;
    // A wait for what never comes would end only with another list.
    assert_eq!((lists.len(), running.handle.stats().delayed), (1, 0));
}

async fn only_a_deleted_object_gets_a_last_run(client: Client, namespace: &str) {
    let (hosts, log) = (with_hosts(&client, namespace, 2).await, Log::default());
    let builder = Controller::builder(hosts.clone(), Config::default().labels("!retired"));
    let running = log.run(builder.on_delete(log.deletes()), succeed);
    eventually("both have run", async || log.len() == 2).await;
    patch(&hosts, "host-0", json!({"metadata": {"labels": {"retired": "yes"}}})).await;
    delete(&hosts, "host-1").await;
    running.catch_up(&hosts, "marker").await;
    assert_eq!([log.count("deleted host-0"), log.count("deleted host-1")], [0, 1]);
}
