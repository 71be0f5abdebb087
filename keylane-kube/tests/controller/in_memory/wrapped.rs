//! Replicas with last runs, whose `wrap_watch` brings objects that their own watch does not select.

use futures::channel::mpsc;
use futures::{StreamExt, stream};
use kube::runtime::watcher::Event;

use super::*;

type Injector = mpsc::UnboundedSender<watcher::Result<Event<Host>>>;

/// Watches the hosts with `watched=yes`, and merges in what is sent.
fn merging(role: Role, link: &Link, log: &Log) -> (Running, Injector) {
    let (injector, injected) = mpsc::unbounded();
    let injected = Arc::new(parking_lot::Mutex::new(injected));
    let builder =
        Controller::builder(hosts(link), watcher::Config::default().labels("watched=yes"))
            .on_delete(log.deletes())
            .wrap_watch(move |own| {
                let injected = injected.clone();
                stream::select(own, stream::poll_fn(move |cx| injected.lock().poll_next_unpin(cx)))
            });
    (log.run(role.on(builder, link), succeed), injector)
}

async fn unselect(lab: &Lab, name: &str) -> Host {
    lab.patch(name, json!({"metadata": {"labels": {"watched": "no"}}})).await;
    lab.hosts.get(name).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn objects_of_a_stream_in_place_of_the_own_are_not_taken_for_deleted() {
    for role in ROLES {
        let (lab, log) = (Lab::with_hosts(3).await, Log::default());
        let (link, all) = (lab.link("a"), lab.hosts.clone());
        let none = watcher::Config::default().labels("watched=no");
        let builder = Controller::builder(hosts(&link), none)
            .on_delete(log.deletes())
            .wrap_watch(move |_| watcher(all.clone(), Default::default()));
        let _running = log.run(role.on(builder, &link), succeed);
        sleep(LEASE).await;
        assert_eq!(log.len(), 3, "{role:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_is_merged_in_is_reconciled_and_gets_its_last_run() {
    for role in ROLES {
        let (lab, log) = (Lab::with_hosts(2).await, Log::default());
        let outsider = unselect(&lab, &name(1)).await;
        let (_running, injector) = merging(role, &lab.link("a"), &log);
        sleep(LEASE).await;
        injector.unbounded_send(Ok(Event::Apply(outsider.clone()))).unwrap();
        sleep(SECOND).await;
        assert_eq!(log.take(), ["host-000", "host-001"], "{role:?}");

        // With a version from before the take-over, which no delete from the server would have.
        injector.unbounded_send(Ok(Event::Delete(outsider))).unwrap();
        sleep(SECOND).await;
        assert_eq!(log.take(), ["deleted host-001"], "{role:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_moved_from_the_own_watch_to_a_merged_one_is_taken_over() {
    let (lab, log) = (Lab::with_hosts(20).await, Log::default());
    let (link, other) = (lab.link("a"), Log::default());
    let _crashing = other.run(Role::Shards.builder(&link), succeed);
    let (_running, injector) = merging(Role::Shards, &lab.link("b"), &log);
    sleep(LEASE).await;
    log.take();
    for number in 0..20 {
        let moved = unselect(&lab, &name(number)).await;
        sleep(SECOND).await;
        injector.unbounded_send(Ok(Event::Apply(moved))).unwrap();
    }
    link.set_cut(true);
    sleep(2 * LEASE).await;
    assert!((0..20).all(|number| log.count(&name(number)) > 0), "{:?}", log.entries());
}
