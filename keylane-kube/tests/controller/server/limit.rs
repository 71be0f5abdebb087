//! The example operator's limit, judged by what the server committed.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keylane_kube::{Action, ControllerBuilder, ObjectKey, ProvisioningLimit};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::{Gate, HOSTS, delete, namespace_with_hosts, write_status};
use crate::child;
use crate::log::{Log, Running};
use crate::operator::{self, Backend, Context};
use crate::support::{Cluster, Host, Namespace, Phase, config_from, eventually, peak_provisioning};

const LIMIT: usize = 20;
/// Provisioning that ends only when the test says so. No other `ready_at` comes near this.
const ENDLESS: Duration = Duration::from_secs(100_000_000_000);

fn context(hosts: Api<Host>, limit: usize, provisioning_time: Duration) -> Arc<Context> {
    let backend = Backend { hosts, provisioning_time };
    Arc::new(Context { backend, limit: ProvisioningLimit::new(limit) })
}

fn limited(context: &Context) -> ControllerBuilder<Host> {
    let hosts = keylane_kube::Source::new(context.backend.hosts.clone(), Default::default());
    operator::controller(hosts, context)
}

fn operate(log: &Log, builder: ControllerBuilder<Host>, context: &Arc<Context>) -> Running {
    let context = context.clone();
    log.run(builder, move |host| {
        let reconcile = operator::reconcile(host, context.clone());
        async { Ok(reconcile.await?) }
    })
}

fn is_endless(host: &Host) -> bool {
    let ready_at = host.status.as_ref().and_then(|status| status.ready_at);
    ready_at.is_some_and(|at| Duration::from_millis(at) > ENDLESS)
}

async fn wait_until_full(running: &Running, context: &Context, waiting: usize) -> Vec<String> {
    let holders = || running.store.state_filter(Host::is_provisioning);
    eventually("every host provisions or waits", async || {
        holders().len() == LIMIT && context.limit.waiting() == waiting && running.is_quiet()
    })
    .await;
    holders().iter().map(|host| host.name_any()).collect()
}

async fn end_provisioning(namespace: &Namespace, names: &[String]) {
    for name in names {
        write_status(namespace, name, json!({"readyAt": 0})).await;
    }
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn at_most_twenty_provision_across_kills_and_restarts() {
    if let Some((kubeconfig, namespace, time)) = child::orders::<(PathBuf, String, Duration)>() {
        let client = config_from(&kubeconfig).await.try_into().unwrap();
        let context = context(Api::namespaced(client, &namespace), LIMIT, time);
        let controller = limited(&context).build().unwrap();
        return controller.run(operator::reconcile, context).await.unwrap();
    }
    let kubeconfig = Cluster::shared().await.kubeconfig();
    let namespace = namespace_with_hosts("restart", HOSTS - LIMIT).await;
    let start = |time: Duration| child::spawn(&(&kubeconfig, &namespace.name, time));

    // One kill lands amid the work, and one with every slot taken.
    let mut process = start(Duration::from_millis(500));
    namespace.wait_until_ready(2 * LIMIT).await;
    process.kill().await.unwrap();
    let mut process = start(ENDLESS);
    namespace.wait_for_hosts(LIMIT, is_endless).await;
    process.kill().await.unwrap();

    // These are listed before the holders, so they ask before any holder is reconciled.
    for n in 0..LIMIT {
        namespace.create_host(&format!("ahead-{n}"), "node").await;
    }
    let context = context(namespace.hosts(), LIMIT, Duration::ZERO);
    let running = operate(&Log::default(), limited(&context), &context);
    running.store.wait_until_ready().await.unwrap();
    let new = running.store.state_filter(|host| host.phase() == Phase::New).len();
    let holders = wait_until_full(&running, &context, new).await;
    end_provisioning(&namespace, &holders).await;

    let ready = || running.store.state_filter(|host| host.phase() == Phase::Ready).len();
    eventually("all are ready", async || ready() == HOSTS).await;
    assert_eq!(peak_provisioning(&namespace.history().await), LIMIT);
    assert_eq!(context.limit.in_use(), 0);
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn refused_hosts_do_not_poll_and_deleted_holders_free_their_slots() {
    let namespace = namespace_with_hosts("refused", HOSTS).await;
    let (log, context) = (Log::default(), context(namespace.hosts(), LIMIT, ENDLESS));
    let running = operate(&log, limited(&context), &context);

    let mut holders = wait_until_full(&running, &context, HOSTS - LIMIT).await;
    for round in 1..=3 {
        for name in &holders {
            delete(&namespace, name).await;
        }
        let waiting = HOSTS - LIMIT * (round + 1);
        eventually("the deletes are seen", async || running.store.len() == waiting + LIMIT).await;
        holders = wait_until_full(&running, &context, waiting).await;
    }

    let mut runs = HashMap::<String, usize>::new();
    for name in log.entries() {
        *runs.entry(name).or_default() += 1;
    }
    let refused = running.store.state_filter(|host| host.phase() == Phase::New);
    assert_eq!(refused.len(), HOSTS - 4 * LIMIT);
    assert!(refused.iter().all(|host| runs[&host.name_any()] == 1), "a refused host ran again");
    let due_in = |host: &Host| running.handle.status(&ObjectKey::of(host)).unwrap().due_in;
    assert!(refused.iter().all(|host| due_in(host).is_none()), "a refused host has a timer");
    let patches = namespace.requests().iter().filter(|request| request.verb == "patch").count();
    assert!(patches <= 4 * LIMIT, "{patches} writes for {} admissions", 4 * LIMIT);
    assert_eq!(peak_provisioning(&namespace.history().await), LIMIT);
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_slot_that_is_never_used_passes_on() {
    let namespace = namespace_with_hosts("unused", 3).await;
    let (log, context) = (Log::default(), context(namespace.hosts(), 1, ENDLESS));
    let limit = context.limit.clone();
    let builder = limited(&context).slot_grace(Duration::ZERO);
    let admitted = Log::default();
    let _running = log.run(builder, {
        let admitted = admitted.clone();
        move |host| {
            let action = limit.admit(ObjectKey::of(&*host)).map_or_else(Action::wait_for, |()| {
                admitted.push(host.name_any());
                Action::done()
            });
            async { Ok(action) }
        }
    });
    eventually("each has had the slot", async || admitted.len() == 3).await;
    eventually("the slot is free", async || context.limit.in_use() == 0).await;
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_lagging_watch_frees_no_slot() {
    let namespace = namespace_with_hosts("lagging", 2).await;
    let (log, context) = (Log::default(), context(namespace.hosts(), 0, ENDLESS));
    let watch = Gate::new(true);
    let source = keylane_kube::Source::new(namespace.hosts(), Default::default());
    let builder =
        operator::controller(watch.before_watch(source), &context).slot_grace(Duration::ZERO);
    let running = operate(&log, builder, &context);
    eventually("both wait", async || context.limit.waiting() == 2).await;

    watch.set_open(false);
    context.limit.set_limit(1);
    let lists = || namespace.requests().iter().filter(|request| request.verb == "list").count();
    eventually("the slot was audited three times", async || lists() >= 4).await;

    assert!(running.store.state_filter(Host::is_provisioning).is_empty(), "the store must lag");
    assert_eq!(context.limit.waiting(), 1);
    assert_eq!(peak_provisioning(&namespace.history().await), 1);
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_slow_reconcile_keeps_the_slot_that_it_has_not_used_yet() {
    let namespace = namespace_with_hosts("slow", 2).await;
    let context = context(namespace.hosts(), 2, ENDLESS);
    let limit = context.limit.clone();
    let builder = limited(&context).slot_grace(Duration::ZERO);
    let log = Log::default();
    let _running = log.run(builder, move |host| {
        let limit = limit.clone();
        async move {
            if host.name_any() == "host-0000" {
                assert!(limit.try_admit(ObjectKey::of(&*host)));
                std::future::pending::<()>().await;
            }
            Ok(Action::done())
        }
    });
    eventually("the slow one is admitted", async || context.limit.in_use() == 1).await;

    // An audit has passed once this younger slot, which nothing uses, is taken back.
    let idle = ObjectKey::of(&namespace.hosts().get("host-0001").await.unwrap());
    assert!(context.limit.try_admit(idle.clone()));
    eventually("the idle slot is free", async || !context.limit.holds(&idle)).await;
    assert_eq!(context.limit.in_use(), 1);
}
