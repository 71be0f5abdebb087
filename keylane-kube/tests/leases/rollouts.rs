//! The guide's steps for changing how replicas agree.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use keylane_kube::replicas::{ClusterLock, Replica};
use keylane_kube::testing::ApiServer;
use keylane_kube::{Action, ObjectKey, ProvisioningLimit};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::probe::{Probe, builder, set_phase};
use crate::server::{Namespace, linked_replica};
use crate::support::{Host, Phase};
use crate::{LEASE, limit};

/// A cluster lock of another name stands for the other library.
#[derive(Clone, Copy, PartialEq)]
enum ElectedBy {
    TheOther,
    Both,
    Keylane,
}

/// Counts its runs, and notes if it finds another under way.
async fn reconcile(_: Arc<Host>, runs: Arc<Mutex<(u32, bool)>>) -> Result<Action, Infallible> {
    match runs.try_lock() {
        Ok(mut runs) => {
            sleep(Duration::from_millis(100)).await;
            runs.0 += 1;
        }
        Err(_) => runs.lock().await.1 = true,
    }
    Ok(Action::requeue_after(Duration::from_millis(10)))
}

/// Replaces three replicas one by one, for each step. Returns whether two ever reconciled at once.
async fn overlaps_in(steps: &[ElectedBy]) -> bool {
    let server = ApiServer::new();
    let namespace = Namespace::on(&server);
    namespace.create_host("host", "node").await;
    let runs = Arc::new(Mutex::new((0, false)));
    let operate = |replica: Replica, elected, stop: CancellationToken| {
        let (mut builder, runs) = (builder(&namespace), runs.clone());
        if elected != ElectedBy::TheOther {
            builder = builder.leader_election(&replica, "hosts");
        }
        let controller = builder.graceful_shutdown_on(stop.clone().cancelled_owned()).build();
        async move {
            let mut _leading = None;
            if elected != ElectedBy::Keylane {
                let other = ClusterLock::open(&replica, "other").await.unwrap();
                let Some(guard) = stop.run_until_cancelled(other.lock("leader")).await else {
                    return;
                };
                _leading = Some(guard.unwrap());
            }
            controller.unwrap().run(reconcile, runs).await.unwrap();
        }
    };

    let mut fleet = Vec::<(CancellationToken, JoinHandle<()>)>::new();
    for (n, elected) in steps.iter().flat_map(|elected| [*elected; 3]).enumerate() {
        let (replica, stop) =
            (linked_replica(&server, &format!("pod-{n}")).0, CancellationToken::new());
        fleet.push((stop.clone(), tokio::spawn(operate(replica, elected, stop))));
        let before = runs.lock().await.0;
        sleep(Duration::from_secs(2)).await;
        assert!(runs.lock().await.0 >= before + 5, "nobody reconciled");
        if fleet.len() > 3 {
            let (stop, stopped) = fleet.remove(0);
            stop.cancel();
            stopped.await.unwrap();
        }
    }
    fleet.iter().for_each(|(stop, _)| stop.cancel());
    runs.lock().await.1
}

#[tokio::test(start_paused = true)]
async fn two_rollouts_leave_another_library_with_one_leader_and_one_rollout_does_not() {
    assert!(!overlaps_in(&[ElectedBy::TheOther, ElectedBy::Both, ElectedBy::Keylane]).await);
    assert!(overlaps_in(&[ElectedBy::TheOther, ElectedBy::Keylane]).await);
}

#[tokio::test(start_paused = true)]
async fn a_limit_holds_across_a_switch_between_election_and_sharding() {
    let server = ApiServer::new();
    let namespace = Namespace::on(&server);
    namespace.create_hosts(100, |_| "node".into()).await;
    let replicas = ["a", "b", "c"].map(|name| linked_replica(&server, name).0);
    let put = async |numbers: std::ops::Range<u32>, phase| {
        for n in numbers {
            set_phase(&namespace, &format!("host-{n:04}"), phase).await;
        }
    };

    // What a leader left in flight.
    put(0..20, Phase::Provisioning).await;
    let shared = join_all(replicas.iter().map(|it| limit::open(it.clone(), 20))).await;
    let members = replicas.iter().zip(&shared).map(|(replica, limit)| {
        let builder = builder(&namespace).sharded(replica, "hosts");
        Probe::start_idle(builder.cluster_limit(limit.clone(), Host::is_provisioning))
    });
    let members: Vec<_> = members.collect();
    sleep(LEASE / 15).await;
    assert!(!shared[0].try_admit("newcomer").await.unwrap());
    assert_eq!(limit::slots(&namespace).await.len(), 20);
    join_all(members.into_iter().map(Probe::shut_down)).await;

    put(0..10, Phase::Ready).await;
    put(20..30, Phase::Provisioning).await;
    let local = ProvisioningLimit::new(20);
    let elected = builder(&namespace).leader_election(&replicas[0], "hosts");
    let mut leader = Probe::start(elected.limit(local.clone(), Host::is_provisioning));
    leader.next_run().await;
    let newcomer = ObjectKey::of(&namespace.create_host("newcomer", "node").await);
    assert!(local.in_use() == 20 && !local.try_admit(newcomer));
}
