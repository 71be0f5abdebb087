//! The finalizer helper, and deletes that meet a delay.

use std::convert::Infallible;

use keylane_kube::finalizer;
use kube::runtime::finalizer::Event;
use kube::runtime::predicates;

use super::*;

on_both!(
    a_finalizer_stays_until_the_cleanup_is_done_and_spares_those_of_others,
    a_finalizer_is_not_added_on_a_stale_copy_nor_removed_from_a_successor,
    a_cleanup_that_requeues_keeps_its_finalizer_and_fails,
    a_delete_overrides_any_delay,
);

const OURS: &str = "keylane.example/ours";
const THEIRS: &str = "keylane.example/theirs";

async fn a_finalizer_stays_until_the_cleanup_is_done_and_spares_those_of_others(
    client: Client,
    namespace: &str,
) {
    let (hosts, log) = (with_hosts(&client, namespace, 2).await, Log::default());
    patch(&hosts, "host-1", json!({"metadata": {"finalizers": [THEIRS]}})).await;
    let source = Source::new(hosts.clone(), Config::default()).predicate(predicates::generation);
    let (api, calls) = (hosts.clone(), log.clone());
    let running = Log::default().run(Controller::for_source(source), move |host| {
        let (hosts, calls) = (api.clone(), calls.clone());
        async move {
            let reconcile = async |event: Event<Host>| match event {
                Event::Apply(host) => {
                    assert!(host.finalizers().iter().any(|it| it == OURS));
                    calls.push("apply");
                    kube::Result::<_>::Ok(Action::done())
                }
                Event::Cleanup(host) => {
                    calls.push(format!("cleanup {}", count_of(&host)));
                    keylane_kube::wrote(&count_up(&hosts, &host).await?);
                    Ok(if count_of(&host) < 2 { Action::advance() } else { Action::done() })
                }
            };
            Ok(finalizer(&hosts, OURS, host, reconcile).await?)
        }
    });
    eventually("both are applied", async || log.count("apply") == 2).await;
    patch(&hosts, "host-0", json!({"metadata": {"finalizers": null}})).await;
    eventually("one that is stripped is put back", async || log.count("apply") == 3).await;

    delete(&hosts, "host-0").await;
    delete(&hosts, "host-1").await;
    let is_left = async || hosts.get("host-1").await.unwrap().finalizers() == [THEIRS];
    eventually("ours are removed", async || running.store.len() == 1 && is_left().await).await;
    eventually("all runs have ended", async || running.is_quiet()).await;
    assert_eq!(
        ["apply", "cleanup 0", "cleanup 1", "cleanup 2"].map(|it| log.count(it)),
        [3, 2, 2, 2]
    );
}

async fn a_finalizer_is_not_added_on_a_stale_copy_nor_removed_from_a_successor(
    client: Client,
    namespace: &str,
) {
    let hosts = with_hosts(&client, namespace, 0).await;
    let finish = async |_| Ok::<_, Infallible>(Action::done());
    let stale = Arc::new(create(&hosts, "a").await);
    patch(&hosts, "a", json!({"metadata": {"finalizers": [THEIRS]}})).await;
    let action = finalizer(&hosts, OURS, stale, finish).await.unwrap();
    assert_eq!(action.outcome(), keylane::Outcome::Retry);
    assert_eq!(hosts.get("a").await.unwrap().finalizers(), [THEIRS]);

    delete(&hosts, "a").await;
    let terminating = Arc::new(hosts.get("a").await.unwrap());
    _ = finalizer(&hosts, THEIRS, terminating.clone(), finish).await.unwrap();
    let again = finalizer(&hosts, THEIRS, terminating.clone(), finish).await.unwrap();
    assert_eq!(again.outcome(), keylane::Outcome::Done, "it is gone");
    create(&hosts, "a").await;
    patch(&hosts, "a", json!({"metadata": {"finalizers": [THEIRS]}})).await;
    let action = finalizer(&hosts, THEIRS, terminating, finish).await.unwrap();
    assert_eq!(action.outcome(), keylane::Outcome::Retry);
    assert_eq!(hosts.get("a").await.unwrap().finalizers(), [THEIRS]);
}

async fn a_cleanup_that_requeues_keeps_its_finalizer_and_fails(client: Client, namespace: &str) {
    let hosts = with_hosts(&client, namespace, 1).await;
    patch(&hosts, "host-0", json!({"metadata": {"finalizers": [OURS]}})).await;
    delete(&hosts, "host-0").await;
    let terminating = Arc::new(hosts.get("host-0").await.unwrap());
    let requeue = async |_| Ok::<_, Infallible>(Action::requeue_after(HOUR).because("wiping"));
    let action = finalizer(&hosts, OURS, terminating, requeue).await.unwrap();
    assert_eq!((action.outcome(), action.delay()), (keylane::Outcome::Error, Some(HOUR)));
    let reason = action.reason().unwrap();
    assert!(reason.starts_with("wiping: ") && reason.contains("Action::done()"), "{reason}");
    assert_eq!(hosts.get("host-0").await.unwrap().finalizers(), [OURS]);
}

async fn a_delete_overrides_any_delay(client: Client, namespace: &str) {
    let (hosts, log) = (with_hosts(&client, namespace, 2).await, Log::default());
    patch(&hosts, "host-0", json!({"metadata": {"finalizers": [THEIRS]}})).await;
    let builder = controller(&hosts).on_delete(log.deletes());
    let running = log.run(builder, async |_| Ok(Action::retry_after(HOUR)));
    eventually("both are delayed", async || running.handle.stats().delayed == 2).await;

    patch(&hosts, "host-0", json!({"spec": {"image": "v2"}})).await;
    running.catch_up(&hosts, "marker").await;
    assert_eq!(log.count("host-0"), 1, "a new spec waits");
    delete(&hosts, "host-0").await;
    delete(&hosts, "host-1").await;
    eventually("both run", async || log.count("host-0") == 2 && log.count("deleted host-1") == 1)
        .await;
}
