//! What each kind of event does to an object's priority and backoff.

use futures::channel::mpsc;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keylane::Priority;
use keylane_kube::ObjectKey;
use kube::runtime::reflector::ObjectRef;

use super::*;
use crate::log::{Log, succeed};

#[tokio::test(start_paused = true)]
async fn no_host_runs_before_its_list_is_complete() {
    let ((script, builder), log) = (controller(), Log::default());
    let _running = log.run(builder, succeed);
    script.list([]).await;
    script.play([Event::Init, Event::InitApply(host("a"))]).await;
    assert_eq!(log.len(), 0);
    script.play([Event::InitApply(host("b")), Event::InitDone]).await;
    assert_eq!(log.take(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_broke_off_counts_for_nothing() {
    let ((script, builder), log) = (controller(), Log::default());
    let _running = log.run(builder.on_delete(log.deletes()), succeed);
    script.list([host("a")]).await;
    script.play([Event::Init, Event::InitApply(host("a")), Event::InitApply(host("b"))]).await;
    script.0.unbounded_send(Err(watcher::Error::NoResourceVersion)).unwrap();
    script.list([host("c")]).await;
    assert_eq!(log.take(), ["a", "deleted a", "c"]);
}

#[tokio::test(start_paused = true)]
async fn an_event_goes_ahead_of_a_relist() {
    let ((script, builder), log) = (controller(), Log::default());
    let _running = log.run(builder, take_a_minute);
    script.list(["a", "b", "c"].map(host)).await;
    pass(5 * MINUTE).await;
    log.take();
    script.list(["a", "b", "c"].map(host)).await;
    script.apply(host("new")).await;
    pass(5 * MINUTE).await;
    assert_eq!(log.take(), ["a", "new", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn only_news_cuts_a_backoff_short() {
    let ((script, builder), log) = (controller(), Log::default());
    let (one, references) = mpsc::unbounded();
    let (all, signals) = mpsc::unbounded();
    let builder = builder.reconcile_on(references).reconcile_all_on(signals);
    let _running = log.run(builder.resync_every(Duration::from_secs(1)), fail);
    script.list([host("a"), host("b")]).await;
    assert_eq!(log.take(), ["a", "b"]);

    script.apply(in_phase("a", Phase::Ready)).await;
    script.list([host("a"), host("b")]).await;
    pass(MINUTE / 2).await;
    assert_eq!(log.len(), 0);

    script.apply(edited("a")).await;
    assert_eq!(log.take(), ["a"]);
    script.list([edited("a"), edited("b")]).await;
    assert_eq!(log.take(), ["b"]);
    let mut deleting = edited("a");
    deleting.metadata.deletion_timestamp = Some(Time(Default::default()));
    script.apply(deleting).await;
    assert_eq!(log.take(), ["a"]);

    pass(MINUTE / 60).await;
    one.unbounded_send(ObjectRef::from_obj(&host("b"))).unwrap();
    pass(MINUTE / 60).await;
    assert_eq!(log.take(), ["b"]);
    all.unbounded_send(()).unwrap();
    settle().await;
    assert_eq!(log.take(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_resync_runs_each_host_once_at_low_priority() {
    let ((script, builder), log) = (controller(), Log::default());
    let builder = builder.resync_every(60 * MINUTE).queue(|queue| queue.seed(1));
    let running = log.run(builder, succeed);
    script.list(["a", "b", "c"].map(host)).await;
    log.take();
    pass(60 * MINUTE).await;
    let status = running.handle.status(&ObjectKey::of(&host("a"))).unwrap();
    assert_eq!(status.priority, Priority::Low);
    pass(60 * MINUTE).await;
    assert_eq!(["a", "b", "c"].map(|name| log.count(name)), [1, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_trigger_for_an_unknown_host_leaves_nothing_behind() {
    let ((script, builder), log) = (controller(), Log::default());
    let (sender, references) = mpsc::unbounded();
    let _running = log.run(builder.reconcile_on(references), succeed);
    script.list([host("a")]).await;
    for name in ["unknown", "a"] {
        sender.unbounded_send(ObjectRef::new(name).within("lab")).unwrap();
    }
    settle().await;
    assert_eq!(log.take(), ["a", "a"]);
}

#[tokio::test(start_paused = true)]
async fn a_relist_of_children_reaches_the_owner_of_one_that_vanished() {
    let ((script, builder), log) = (controller(), Log::default());
    let (sender, child_events) = mpsc::unbounded();
    let _running = log.run(builder.owns_stream::<Host>(child_events), succeed);
    script.list([host("owner")]).await;
    log.take();
    Script(sender).list([]).await;
    assert_eq!(log.take(), ["owner"]);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_moves_to_another_node_leaves_its_old_group() {
    let ((script, builder), log) = (controller(), Log::default());
    let builder = builder.group_by(|host| Some(host.spec.node.clone()), 1);
    let _running = log.run(builder.queue(|queue| queue.concurrency(8)), take_a_minute);
    script.list([host("a"), host("b")]).await;
    assert_eq!(log.take(), ["a"]);
    let mut moved = edited("b");
    moved.spec.node = "elsewhere".into();
    script.apply(moved).await;
    assert_eq!(log.take(), ["b"]);
}
