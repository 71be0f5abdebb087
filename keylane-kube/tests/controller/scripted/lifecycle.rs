//! Settings, the handle and shutdown.

use futures::channel::oneshot;
use futures::{FutureExt, stream};
use keylane_kube::replicas::Election;
use keylane_kube::{Error, Handle, ObjectKey, Source};
use kube::api::DynamicObject;

use super::*;
use crate::log::{Log, succeed};
use crate::support::eventually;

#[tokio::test]
async fn a_setting_that_cannot_work_is_named() {
    let refusal = |builder: ControllerBuilder<Host>| builder.build().unwrap_err().to_string();
    assert!(refusal(controller().1.queue(|queue| queue.concurrency(0))).contains("concurrency"));
    assert!(refusal(controller().1.group_by(|_| Some(()), 0)).contains("group"));
    assert!(refusal(controller().1.resync_every(Duration::ZERO)).contains("resync_every"));
}

#[tokio::test(start_paused = true)]
async fn the_longest_durations_mean_never() {
    let ((script, builder), log) = (controller(), Log::default());
    let running = log.run(builder.resync_every(Duration::MAX).slot_grace(Duration::MAX), succeed);
    script.list([host("a")]).await;
    pass(7 * 24 * 60 * MINUTE).await;
    assert_eq!(log.take(), ["a"]);
    assert!(!running.task.is_finished());
}

#[tokio::test(start_paused = true)]
async fn the_handle_raises_concurrency_at_once() {
    let ((script, builder), log) = (controller(), Log::default());
    let running = log.run(builder, take_a_minute);
    script.list(["a", "b", "c", "d"].map(host)).await;
    running.handle.set_concurrency(3).unwrap();
    settle().await;
    let stats = running.handle.stats();
    assert_eq!((stats.running, stats.ready), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn reconcile_now_goes_ahead_of_a_backlog() {
    let ((script, builder), log) = (controller(), Log::default());
    let running = log.run(builder, take_a_minute);
    script.list([]).await;
    script.play(["a", "b", "c"].map(host).map(Event::Apply)).await;
    running.handle.reconcile_now(&ObjectKey::of(&host("c"))).await.unwrap();
    assert_eq!(log.take()[..2], ["a", "c"]);
}

#[tokio::test(start_paused = true)]
async fn a_graceful_shutdown_ends_the_running_reconcile_and_starts_no_other() {
    let ((script, builder), log) = (controller(), Log::default());
    let (stop, stopped) = oneshot::channel::<()>();
    let mut running = log.run(builder.graceful_shutdown_on(stopped.map(drop)), take_a_minute);
    script.list([host("a"), host("b")]).await;
    stop.send(()).unwrap();
    running.handle.shutting_down().await;
    script.apply(host("late")).await;
    assert_eq!(running.store.len(), 3, "the store follows the watch to the end");
    assert!(!running.task.is_finished());
    (&mut running.task).await.unwrap().unwrap();
    assert_eq!(log.take(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn abort_cancels_the_running_reconcile() {
    let (script, builder) = controller();
    let mut running = Log::default().run(builder, |_| pending());
    script.list([host("a")]).await;
    running.handle.abort();
    (&mut running.task).await.unwrap().unwrap();
    assert_eq!(running.handle.stats().running, 0);
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_is_an_error() {
    let (script, builder) = controller();
    let mut running = Log::default().run(builder, succeed);
    drop(script);
    assert!(matches!((&mut running.task).await.unwrap(), Err(Error::WatchEnded)));
}

#[tokio::test]
async fn a_trigger_that_is_always_ready_starves_nothing() {
    let ((script, builder), log) = (controller(), Log::default());
    let _running = log.run(builder.reconcile_all_on(stream::repeat(())), succeed);
    script.list([host("a")]).await;
    eventually("the host runs", async || log.len() > 1).await;
}

#[cfg(unix)]
#[tokio::test]
async fn one_signal_shuts_down_and_a_second_cancels() {
    if crate::child::orders::<()>().is_none() {
        return assert!(crate::child::spawn(&()).wait().await.unwrap().success());
    }
    let signal_self = |name| {
        let command = format!("kill -{name} {}", std::process::id());
        assert!(
            std::process::Command::new("sh").args(["-c", &command]).status().unwrap().success()
        );
    };
    let ((script, builder), log) = (controller(), Log::default());
    let mut running = log.run(builder.shutdown_on_signal(), |_| pending());
    script.list([host("a")]).await;
    eventually("the host runs", async || log.len() == 1).await;
    signal_self("TERM");
    running.handle.shutting_down().await;
    assert_eq!(running.handle.stats().running, 1);
    signal_self("INT");
    (&mut running.task).await.unwrap().unwrap();
}

#[test]
fn the_public_types_can_cross_threads() {
    fn send<T: Send>() {}
    fn share<T: Send + Sync + 'static>() {}
    send::<Controller<DynamicObject>>();
    send::<ControllerBuilder<DynamicObject>>();
    send::<keylane_kube::Manager>();
    share::<(Source<DynamicObject>, Election, keylane_kube::Health, keylane_kube::NotReconciled)>();
    share::<Handle>();
    share::<ObjectKey>();
    share::<Error>();
}
