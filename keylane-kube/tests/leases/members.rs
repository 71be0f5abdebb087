//! Shards among many members, and far ones.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures::future::join_all;
use keylane_kube::replicas::{Fence, Shards};
use keylane_kube::testing::{ApiServer, Fault, Link};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use crate::server::{Namespace, linked_replica};
use crate::shards::join;
use crate::{LEASE, leases, namespace, replica};

on_both_servers! {
    members_of_a_large_roster_come_and_go_through_side_leases,
}

const NEAR: Duration = Duration::from_millis(10);
const SLOW: Duration = Duration::from_millis(500);

struct Fleet {
    members: Vec<Shards>,
    /// One for each shard.
    keys: Vec<String>,
}

impl Fleet {
    fn new(members: Vec<Shards>) -> Self {
        let keys = (0..3000).map(|n| format!("rack-{n}"));
        let by_shard: BTreeMap<_, _> = keys.map(|key| (Sha256::digest(&key)[0], key)).collect();
        assert_eq!(by_shard.len(), 256);
        Self { members, keys: by_shard.into_values().collect() }
    }

    /// All join at once. Their names are in the order of the links.
    async fn join(server: &ApiServer, round_trips: &[Duration]) -> (Self, Vec<Link>) {
        let start = async |(n, round_trip): (usize, &Duration)| {
            let (replica, link) = linked_replica(server, &format!("pod-{n:02}"));
            link.set_round_trip(*round_trip);
            (join(replica).await, link)
        };
        let (members, links) =
            join_all(round_trips.iter().enumerate().map(start)).await.into_iter().unzip();
        (Self::new(members), links)
    }

    /// For each shard that has an owner, which member it is and its fence. No shard has two.
    fn owners(&self) -> Vec<(usize, Fence)> {
        let owner = |key| {
            let members = self.members.iter().enumerate();
            let mut claims =
                members.filter_map(|(n, it)| Some((n, it.claim(key)?.fence().clone())));
            let owner = claims.next();
            assert!(claims.next().is_none(), "{key} has two owners");
            owner
        };
        self.keys.iter().filter_map(owner).collect()
    }

    /// Waits until every shard has had the same owner for a while.
    async fn divided_within(&self, time: Duration) -> Vec<(usize, Fence)> {
        let (start, mut last, mut since) = (Instant::now(), Vec::new(), Instant::now());
        loop {
            let owners = self.owners();
            let tokens: Vec<_> = owners.iter().map(|(_, fence)| fence.token()).collect();
            if tokens.len() < 256 || tokens != last {
                assert!(start.elapsed() <= time, "{} shards have an owner", tokens.len());
                (last, since) = (tokens, Instant::now());
            } else if since.elapsed() >= 2 * SLOW {
                println!("{} members divided in {:?}", self.members.len(), since - start);
                return owners;
            }
            sleep(SLOW / 2).await;
        }
    }
}

fn lost(owners: &[(usize, Fence)]) -> Vec<usize> {
    let mut lost: Vec<_> = owners.iter().filter(|(_, it)| !it.is_held()).map(|(n, _)| *n).collect();
    lost.sort_unstable();
    lost.dedup();
    lost
}

#[tokio::test(start_paused = true)]
async fn fifty_members_keep_their_shards_at_a_round_trip_of_500_ms_even_if_their_relay_dies() {
    let server = ApiServer::new();
    let start = Instant::now();
    let (fleet, links) = Fleet::join(&server, &[SLOW; 50]).await;
    assert!(start.elapsed() < LEASE, "{:?}", start.elapsed());
    let owners = fleet.divided_within(LEASE).await;
    sleep(LEASE).await;
    assert_eq!(lost(&owners), [0; 0]);

    links[0].set_cut(true);
    sleep(LEASE).await;
    fleet.divided_within(LEASE / 3).await;
    assert_eq!(lost(&owners), [0]);
    assert!(leases(&Namespace::on(&server)).await.len() <= 2 * 50 + 5);
}

#[tokio::test(start_paused = true)]
async fn twenty_members_keep_their_shards_when_the_server_slows_down_and_requests_hang() {
    let (fleet, links) = Fleet::join(&ApiServer::new(), &[NEAR; 20]).await;
    let owners = fleet.divided_within(LEASE / 5).await;
    links.iter().for_each(|link| link.set_round_trip(SLOW));
    sleep(2 * LEASE).await;
    assert_eq!(lost(&owners), [0; 0]);

    for (n, fault) in
        [(0, Fault::Hang), (0, Fault::HangReply), (7, Fault::Hang), (7, Fault::HangReply)]
    {
        let mut fault = Some(fault);
        links[n].intercept(move |request| fault.take_if(|_| request.is_write()));
        sleep(LEASE).await;
        assert_eq!(lost(&owners), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_far_member_joins_keeps_its_shards_and_leaves() {
    for near in [3, 10] {
        let server = ApiServer::new();
        let (mut fleet, _links) = Fleet::join(&server, &vec![NEAR; near]).await;
        let (replica, link) = linked_replica(&server, "remote");
        link.set_round_trip(3 * SLOW);
        fleet.members.push(join(replica).await);
        let owners = fleet.divided_within(LEASE).await;
        assert!(owners.iter().any(|(owner, _)| *owner == near));
        sleep(4 * LEASE).await;
        assert_eq!(lost(&owners), [0; 0]);

        fleet.members[near].leave().await.unwrap();
        let owners = fleet.divided_within(SLOW).await;
        sleep(LEASE).await;
        assert_eq!(lost(&owners), [0; 0], "a member that has left came back");
    }
}

#[tokio::test(start_paused = true)]
async fn members_that_may_not_write_side_leases_write_the_roster_themselves() {
    let (fleet, links) = Fleet::join(&ApiServer::new(), &[NEAR; 10]).await;
    let owners = fleet.divided_within(LEASE / 5).await;
    for link in &links {
        link.intercept(|request| {
            let is_named = request.name.as_ref().is_none_or(|name| name == "racks.shards");
            (!is_named).then_some(Fault::Refuse(403))
        });
    }
    sleep(5 * LEASE).await;
    assert_eq!(lost(&owners), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_member_whose_watch_is_silent_keeps_its_shards_and_takes_no_other_s() {
    let (fleet, links) = Fleet::join(&ApiServer::new(), &[NEAR; 6]).await;
    let owners = fleet.divided_within(LEASE / 5).await;
    // The first is the relay.
    for link in [&links[0], &links[3]] {
        link.set_watch_lag(100 * LEASE);
    }
    sleep(4 * LEASE).await;
    assert_eq!(lost(&owners), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn restarts_leave_no_growing_number_of_side_leases() {
    let server = ApiServer::new();
    let (mut fleet, _links) = Fleet::join(&server, &[NEAR; 6]).await;
    for n in 0..30 {
        fleet.members.remove(0).leave().await.unwrap();
        fleet.members.push(join(linked_replica(&server, &format!("new-{n}")).0).await);
        sleep(LEASE / 3).await;
    }
    fleet.divided_within(SLOW).await;
    let count = leases(&Namespace::on(&server)).await.len();
    assert!(count <= 24, "{count}");
}

#[tokio::test(start_paused = true)]
async fn a_long_claim_keeps_its_shard_in_use_until_it_ends() {
    let server = ApiServer::new();
    let (mut fleet, _links) = Fleet::join(&server, &[NEAR]).await;
    let claims: Vec<_> = fleet.keys.iter().map(|key| fleet.members[0].claim(key)).collect();
    fleet.members.push(join(linked_replica(&server, "new").0).await);
    sleep(LEASE / 10).await;
    assert!(fleet.owners().len() < 200);
    let owners = fleet.divided_within(LEASE / 5).await;
    assert!(owners.iter().all(|(owner, _)| *owner == 0));

    drop(claims);
    let moved = fleet.divided_within(SLOW).await.iter().filter(|(owner, _)| *owner == 1).count();
    assert!(moved > 56, "{moved}");
}

#[tokio::test(start_paused = true)]
async fn long_claims_that_overlap_do_not_keep_a_shard_for_ever() {
    let server = ApiServer::new();
    let (mut fleet, _links) = Fleet::join(&server, &[NEAR]).await;
    let mut claims = VecDeque::new();
    // Every shard is claimed each second, for 10 seconds.
    for second in 0..90 {
        claims.push_back(Vec::from_iter(fleet.keys.iter().map(|key| fleet.members[0].claim(key))));
        claims.drain(..claims.len().saturating_sub(10));
        if second == 10 {
            fleet.members.push(join(linked_replica(&server, "new").0).await);
        }
        sleep(Duration::from_secs(1)).await;
    }
    assert!(fleet.owners().iter().filter(|(owner, _)| *owner == 1).count() > 56);
}

async fn members_of_a_large_roster_come_and_go_through_side_leases() {
    let namespace = namespace().await;
    // No renewal falls due, and nobody waits out a relay that has failed.
    let mut fleet = Fleet::new(join_all([(); 8].map(|()| join(replica(&namespace)))).await);
    while let Some(member) = fleet.members.pop() {
        member.leave().await.unwrap();
        if !fleet.members.is_empty() {
            fleet.divided_within(LEASE).await;
        }
    }
    assert!(leases(&namespace).await.len() > 1);
}
