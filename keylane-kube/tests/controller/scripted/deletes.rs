//! Last runs, and names that are used again.

use std::sync::atomic::{AtomicU32, Ordering};

use keylane_kube::ObjectKey;
use kube::ResourceExt;

use super::*;
use crate::log::{Log, succeed};

#[tokio::test(start_paused = true)]
async fn the_last_run_sees_the_final_state_and_does_not_wait_out_a_backoff() {
    let ((script, builder), log) = (controller(), Log::default());
    let deleted = log.clone();
    let builder = builder.on_delete(move |host| {
        deleted.push(format!("deleted when {:?}", host.phase()));
        async { anyhow::Ok(()) }
    });
    let running = log.run(builder, fail);
    script.list([host("a")]).await;
    script.delete(in_phase("a", Phase::Ready)).await;
    assert_eq!(log.take(), ["a", "deleted when Ready"]);
    assert!(running.handle.stats().delayed == 0 && running.store.is_empty());
}

#[tokio::test(start_paused = true)]
async fn objects_of_one_name_run_one_after_the_other() {
    let ((script, builder), log) = (controller(), Log::default());
    let deleted = log.clone();
    let builder = builder.queue(|queue| queue.concurrency(8)).on_delete(move |host| {
        deleted.push(format!("deleted {}", host.uid().unwrap()));
        async { anyhow::Ok(()) }
    });
    let _running = log.run(builder, take_a_minute);
    script.list([host("a")]).await;
    script.delete(host("a")).await;
    script.apply(recreated("a", 2)).await;
    script.list([recreated("a", 3)]).await;
    script.apply(recreated("a", 4)).await;
    assert_eq!(log.take(), ["a"]);
    pass(MINUTE).await;
    assert_eq!(log.take(), ["deleted a-1", "deleted a-2", "deleted a-3", "a"]);
}

#[tokio::test(start_paused = true)]
async fn a_recreated_host_does_not_inherit_a_backoff() {
    let ((script, builder), log) = (controller(), Log::default());
    let running = log.run(builder, fail);
    script.list([host("a")]).await;
    script.list([recreated("a", 2)]).await;
    assert_eq!(log.take(), ["a", "a"]);
    let status = |host| running.handle.status(&ObjectKey::of(&host));
    assert!(status(host("a")).is_none());
    assert_eq!(status(recreated("a", 2)).unwrap().failures, 1);
}

#[tokio::test(start_paused = true)]
async fn a_last_run_is_retried_until_it_succeeds_and_the_successor_waits() {
    let ((script, builder), log) = (controller(), Log::default());
    let (deleted, attempts) = (log.clone(), AtomicU32::new(0));
    let builder = builder.on_delete(move |_| {
        deleted.push("last run");
        let attempt = attempts.fetch_add(1, Ordering::Relaxed);
        async move {
            match attempt {
                0 => Err("the backend is down"),
                1 => panic!("a panic that the test asked for"),
                _ => Ok(()),
            }
        }
    });
    let _running = log.run(builder, succeed);
    script.list([host("a")]).await;
    script.list([recreated("a", 2)]).await;
    pass(10 * MINUTE).await;
    assert_eq!(log.take(), ["a", "last run", "last run", "last run", "a"]);
}

#[tokio::test(start_paused = true)]
async fn a_last_run_waits_for_its_group() {
    let ((script, builder), log) = (controller(), Log::default());
    let builder = builder.group_by(|host| Some(host.spec.node.clone()), 1).on_delete(log.deletes());
    let _running = log.run(builder.queue(|queue| queue.concurrency(8)), take_a_minute);
    script.list([host("a"), host("b")]).await;
    script.delete(host("b")).await;
    assert_eq!(log.take(), ["a"]);
    pass(MINUTE).await;
    assert_eq!(log.take(), ["deleted b"]);
}
