//! Who runs when, among a thousand objects.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use keylane::Backoff;
use keylane_kube::{Action, ObjectKey};
use kube::ResourceExt;
use serde_json::json;

use super::{Gate, HOSTS, change_image, controller, namespace_with_hosts, write_status};
use crate::log::Log;
use crate::support::{Cluster, Host, eventually};

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_hundred_hosts_on_a_stuck_node_delay_no_other() {
    let namespace = Cluster::shared().await.namespace("groups").await;
    let node_of = |n| if n < 100 { "stuck".into() } else { format!("node-{}", n % 50) };
    namespace.create_hosts(HOSTS, node_of).await;
    let (log, stuck_node) = (Log::default(), Gate::new(false));
    let builder = controller(&namespace).group_by(|host| Some(host.spec.node.clone()), 1);
    let running = log.run(builder.queue(|queue| queue.concurrency(8)), {
        let stuck_node = stuck_node.clone();
        move |host| {
            let stuck_node = stuck_node.clone();
            async move {
                if host.spec.node == "stuck" {
                    stuck_node.pass().await;
                }
                Ok(Action::done())
            }
        }
    });

    eventually("all other hosts ran", async || log.len() >= 901).await;
    let on_stuck_node = log.entries().into_iter().filter(|name| name.as_str() < "host-0100");
    assert_eq!(on_stuck_node.count(), 1);

    stuck_node.set_open(true);
    eventually("the rest ran", async || running.is_quiet()).await;
    assert_eq!(log.len(), HOSTS);
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn failing_hosts_that_write_their_status_back_off_until_their_spec_changes() {
    let namespace = namespace_with_hosts("backoff", HOSTS).await;
    let day = Duration::from_secs(24 * 60 * 60);
    let builder = controller(&namespace).queue(|q| q.backoff(Backoff::exponential(day, day)));
    let failures = |host: &Host| host.status.as_ref().map_or(0, |status| status.failures);
    let log = Log::default();
    let running = log.run(builder, {
        let namespace = namespace.clone();
        move |host| {
            let namespace = namespace.clone();
            async move {
                let status = json!({"failures": failures(&host) + 1});
                write_status(&namespace, &host.name_any(), status).await;
                anyhow::bail!("the backend is down")
            }
        }
    });
    let settled_at = async |total| {
        let seen =
            || running.store.state().iter().map(|host| failures(host) as usize).sum::<usize>();
        eventually("every write came back", async || seen() >= total && running.is_quiet()).await;
    };

    settled_at(HOSTS).await;
    assert_eq!(log.take().len(), HOSTS);
    assert_eq!(running.handle.stats().delayed, HOSTS);

    change_image(&namespace, "host-0007").await;
    settled_at(HOSTS + 1).await;
    assert_eq!(log.take(), ["host-0007"]);
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_new_host_goes_ahead_of_the_initial_list() {
    let namespace = namespace_with_hosts("priority", HOSTS).await;
    let (log, gate) = (Log::default(), Gate::new(false));
    let running = log.run(controller(&namespace).queue(|queue| queue.concurrency(1)), {
        let gate = gate.clone();
        move |_| {
            let gate = gate.clone();
            async move {
                gate.pass().await;
                Ok(Action::done())
            }
        }
    });
    eventually("the first listed host runs", async || log.len() == 1).await;
    let newcomer = ObjectKey::of(&namespace.create_host("newcomer", "node").await);
    eventually("it is queued", async || running.handle.status(&newcomer).is_some()).await;

    gate.set_open(true);
    eventually("all ran", async || log.len() == HOSTS + 1).await;
    assert_eq!(log.entries()[..3], ["host-0000", "newcomer", "host-0001"]);
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_panic_costs_one_retry_of_one_host() {
    let namespace = namespace_with_hosts("panic", HOSTS).await;
    let (log, armed) = (Log::default(), AtomicBool::new(true));
    let running = log.run(controller(&namespace), move |host: Arc<Host>| {
        let panics = host.name_any() == "host-0500" && armed.swap(false, Ordering::Relaxed);
        async move {
            assert!(!panics, "a panic that the test asked for");
            Ok(Action::done())
        }
    });

    eventually("all ran", async || log.len() > HOSTS && running.is_quiet()).await;
    assert_eq!(running.handle.stats().delayed, 0);
    assert_eq!(log.len(), HOSTS + 1);
    assert_eq!(log.count("host-0500"), 2);
    assert_eq!(HashSet::<String>::from_iter(log.entries()).len(), HOSTS);
    assert!(!running.task.is_finished());
}
