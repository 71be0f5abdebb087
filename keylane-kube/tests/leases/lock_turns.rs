//! Replicas that want the same key of a lock.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::coordination::v1::Lease;
use keylane_kube::replicas::{ClusterLock, ClusterLockGuard};
use keylane_kube::testing::{ApiServer, Link};
use kube::Api;
use tokio::time::{Instant, sleep, timeout};

use crate::LEASE;
use crate::server::linked_replica;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

async fn open(server: &ApiServer, name: &str, round_trip: Duration) -> (ClusterLock, Link) {
    let (replica, link) = linked_replica(server, name);
    link.set_round_trip(round_trip);
    (ClusterLock::open(&replica, "vms").await.unwrap(), link)
}

#[tokio::test(start_paused = true)]
async fn a_far_replica_gets_its_turns_among_near_ones_that_always_want_the_key() {
    let cases: [(&[u64], _); 5] = [
        (&[10, 100], millis(0)),
        (&[10, 100], millis(200)),
        (&[10, 10, 10, 100], millis(50)),
        (&[10, 10, 100, 500], millis(2000)),
        (&[10, 10, 10], millis(50)),
    ];
    for (round_trips, held) in cases {
        let (server, is_held) = (ApiServer::new(), Cell::new(false));
        // A turn is a hold and four requests: to lock, to unlock, and to post before and after.
        let round: Duration = round_trips.iter().map(|&it| held + 4 * millis(it)).sum();
        // A waiter may lose a round before it asks for a turn, and then waits for one more.
        let longest_wait = 2 * round + millis(200);
        let run = async |(n, &round_trip): (usize, &u64)| {
            let (lock, _link) = open(&server, &format!("pod-{n}"), millis(round_trip)).await;
            let end = Instant::now() + 20 * round;
            while Instant::now() < end {
                let guard = timeout(longest_wait, lock.lock("vm")).await;
                let guard = guard.unwrap_or_else(|_| panic!("{n} of {round_trips:?} starves"));
                assert!(!is_held.replace(true));
                sleep(held).await;
                is_held.set(false);
                guard.unwrap().unlock().await.unwrap();
            }
        };
        join_all(round_trips.iter().enumerate().map(run)).await;
    }
}

/// Makes `waiting` lose a race to `near`, and returns the winner's guard once the loser has posted.
async fn pass_over(near: &ClusterLock, waiting: impl Future) -> ClusterLockGuard {
    let guard = near.lock("vm").await.unwrap();
    let win_again = async {
        sleep(millis(1000)).await;
        guard.unlock().await.unwrap();
        let guard = near.lock("vm").await.unwrap();
        sleep(millis(1000)).await;
        guard
    };
    tokio::select! {
        _ = waiting => panic!("the far replica has won the race"),
        guard = win_again => guard,
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_holds_up_no_other_key_and_ends_when_its_waiter_gives_up() {
    let server = ApiServer::new();
    let (near, _link) = open(&server, "near", millis(10)).await;
    let (far, _link) = open(&server, "far", millis(100)).await;
    let mut waiting = Box::pin(far.lock("vm"));
    pass_over(&near, &mut waiting).await.unlock().await.unwrap();
    assert!(near.try_lock("vm").await.unwrap().is_none());
    assert!(near.try_lock("other").await.unwrap().is_some());

    drop(waiting);
    drop(far);
    sleep(millis(200)).await;
    assert!(near.try_lock("vm").await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn an_unused_turn_costs_a_fifth_of_a_lease_duration_and_a_dead_replica_s_expires() {
    let server = ApiServer::new();
    let (near, _link) = open(&server, "near", millis(10)).await;
    let (far, far_link) = open(&server, "far", millis(100)).await;
    let mut never_polled_again = pin!(far.lock("vm"));
    pass_over(&near, &mut never_polled_again).await.unlock().await.unwrap();
    let time_to_lock = async || {
        let start = Instant::now();
        let guard = near.lock("vm").await.unwrap();
        let elapsed = start.elapsed();
        guard.unlock().await.unwrap();
        elapsed
    };
    assert_eq!(time_to_lock().await, LEASE / 5 + millis(10));

    far_link.set_cut(true);
    sleep(LEASE + LEASE / 5).await;
    assert_eq!(time_to_lock().await, millis(10));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_no_longer_polled_does_not_keep_try_lock_from_a_free_key() {
    let server = ApiServer::new();
    let (near, _link) = open(&server, "near", millis(10)).await;
    let (far, _link) = open(&server, "far", millis(100)).await;
    let mut stalled = pin!(far.lock("vm"));
    pass_over(&near, &mut stalled).await.unlock().await.unwrap();
    sleep(LEASE + LEASE / 2).await;
    let guard = near.try_lock("vm").await.unwrap().expect("the key has long been free");

    // Polled again, it has its turn back, and keeps it however long it waits.
    assert!(timeout(3 * LEASE, &mut stalled).await.is_err());
    guard.unlock().await.unwrap();
    assert!(near.try_lock("vm").await.unwrap().is_none());
    stalled.await.unwrap().unlock().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_nobody_wants_leaves_no_side_lease() {
    for far_replica_dies in [false, true] {
        let server = ApiServer::new();
        let leases = Api::<Lease>::all(server.client());
        let count = async || leases.list(&Default::default()).await.unwrap().items.len();
        let (near, _link) = open(&server, "near", millis(10)).await;
        let (far, far_link) = open(&server, "far", millis(100)).await;
        let mut waiting = Box::pin(far.lock("vm"));
        pass_over(&near, &mut waiting).await.unlock().await.unwrap();
        assert_eq!(count().await, 1);

        // The survivor cleans up after a dead replica. One that closes the lock cannot count on that.
        far_link.set_cut(far_replica_dies);
        let _survivor = far_replica_dies.then_some(near);
        drop(waiting);
        drop(far);
        sleep(3 * LEASE).await;
        assert_eq!(count().await, 0, "the far replica dies: {far_replica_dies}");
    }
}
