//! The handle, and the error policy.

use k8s_openapi::api::events::v1;
use keylane::{Cause, Outcome};
use keylane_kube::{NotReconciled, with_error_policy};
use kube::runtime::events::{Event, EventType, Recorder};

use super::*;

on_both!(
    the_handle_explains_a_backoff_cuts_it_short_and_awaits_the_run,
    a_pause_holds_reconciles_back_and_a_shutdown_ends_it,
    an_error_policy_records_an_event_and_chooses_a_delay_that_a_new_spec_ends,
);

async fn the_handle_explains_a_backoff_cuts_it_short_and_awaits_the_run(
    client: Client,
    namespace: &str,
) {
    let (hosts, log) = (with_hosts(&client, namespace, 1).await, Log::default());
    let runs = log.clone();
    let mut running = log.run(slow_to_retry(controller(&hosts)), move |_| {
        let is_first = runs.len() == 1;
        async move {
            anyhow::ensure!(!is_first, "quota exceeded");
            Ok(Action::done().because("mended"))
        }
    });
    let handle = running.handle.clone();
    eventually("it backs off", async || handle.stats().delayed == 1).await;
    let key = handle.find(Some(namespace), "host-0").unwrap();
    let why = handle.explain(&key).unwrap();
    assert!(why.cause == Cause::Backoff && why.to_string().contains("quota exceeded"), "{why}");
    let snapshot = serde_json::to_value(handle.snapshot()).unwrap();
    assert_eq!(snapshot["most_failed"][0]["key"]["name"], "host-0");

    let run = handle.reconcile_now(&key).await.unwrap();
    assert_eq!((run.outcome, run.reason.as_deref()), (Outcome::Done, Some("mended")));
    let unknown = ObjectKey::of(&Host::new("unknown", HostSpec::default()));
    assert_eq!(handle.reconcile_now(&unknown).await, Err(NotReconciled::NotFound));
    assert_eq!(handle.find(Some(namespace), "unknown"), None);

    handle.shutdown();
    (&mut running.task).await.unwrap().unwrap();
    assert_eq!(handle.reconcile_now(&key).await, Err(NotReconciled::ShutDown));
}

async fn a_pause_holds_reconciles_back_and_a_shutdown_ends_it(client: Client, namespace: &str) {
    let (hosts, log) = (with_hosts(&client, namespace, 0).await, Log::default());
    let mut running = log.run(controller(&hosts).on_delete(log.deletes()), succeed);
    let handle = running.handle.clone();
    handle.pause();
    let key = ObjectKey::of(&create(&hosts, "a").await);
    eventually("it is due", async || handle.stats().ready == 1).await;
    assert_eq!((log.len(), handle.explain(&key).unwrap().cause), (0, Cause::Paused));
    handle.resume();
    eventually("it has run", async || log.len() == 1 && running.is_quiet()).await;

    handle.pause();
    let asked = handle.reconcile_now(&key);
    delete(&hosts, "a").await;
    eventually("it is gone", async || running.store.is_empty()).await;
    handle.shutdown();
    (&mut running.task).await.unwrap().unwrap();
    assert_eq!(log.take(), ["a", "deleted a"]);
    assert!(asked.await.is_err(), "a last run is no reconcile");
}

async fn an_error_policy_records_an_event_and_chooses_a_delay_that_a_new_spec_ends(
    client: Client,
    namespace: &str,
) {
    #[derive(Debug, thiserror::Error)]
    #[error("no such image")]
    struct NoImage(Duration);

    async fn reconcile(host: Arc<Host>, _: Arc<Recorder>) -> Result<Action, NoImage> {
        if host.spec.image.is_empty() { Err(NoImage(HOUR)) } else { Ok(Action::done()) }
    }

    async fn policy(host: Arc<Host>, error: NoImage, events: Arc<Recorder>) -> Action {
        let (reason, action, note) = ("Failed".into(), "Reconcile".into(), Some(error.to_string()));
        let event = Event { type_: EventType::Warning, reason, note, action, secondary: None };
        events.publish(&event, &host.object_ref(&())).await.unwrap();
        Action::requeue_after(error.0)
    }

    let hosts = with_hosts(&client, namespace, 1).await;
    let controller = controller(&hosts).build().unwrap();
    let (handle, events) = (controller.handle(), Recorder::new(client.clone(), "test".into()));
    tokio::spawn(controller.run(with_error_policy(reconcile, policy), Arc::new(events)));
    eventually("it is delayed", async || handle.stats().delayed == 1).await;
    let why = handle.explain(&handle.find(Some(namespace), "host-0").unwrap()).unwrap();
    assert!(why.failures == 1 && why.due_in > Some(HOUR * 9 / 10), "{why}");
    assert_eq!(why.last_run.unwrap().outcome, Outcome::Error);
    let events = Api::<v1::Event>::namespaced(client, namespace).list(&Default::default()).await;
    let notes = Vec::from_iter(events.unwrap().into_iter().filter_map(|event| event.note));
    assert_eq!(notes, ["no such image"]);

    patch(&hosts, "host-0", json!({"spec": {"image": "v2"}})).await;
    eventually("it has run again", async || handle.stats().delayed == 0).await;
}
