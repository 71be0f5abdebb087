use std::ops::Range;
use std::time::Duration;

use keylane::Phase::{Requested, Running, Stopping};
use keylane::{Member, Phase, Pool, PoolError};
use tokio::time::advance;

use crate::support::secs;

fn adopt(pool: &Pool<u32>, keys: Range<u32>, phase: Phase) {
    keys.for_each(|key| pool.adopt(key, 1, phase));
}

fn keys(members: Vec<Member<u32>>) -> Vec<u32> {
    members.into_iter().map(|member| member.key).collect()
}

#[test]
fn stopping_members_are_no_supply() {
    let pool = Pool::new(100);
    adopt(&pool, 0..10, Running);
    adopt(&pool, 10..30, Stopping);
    assert_eq!(pool.shortfall(18), 8);
}

#[test]
fn at_the_quota_each_finished_stop_makes_room_for_one() {
    let pool = Pool::new(100);
    adopt(&pool, 0..100, Stopping);
    for stopped in 0..8 {
        assert_eq!(pool.shortfall(8), 0);
        let refusal = pool.request(100 + stopped, 1).unwrap_err();
        assert!(matches!(refusal, PoolError::OverQuota { weight: 1, quota: 100, .. }));
        assert!(pool.release(&stopped));
        assert_eq!(pool.shortfall(8), 1);
        pool.request(100 + stopped, 1).unwrap();
    }
    pool.release(&8);
    assert_eq!(pool.shortfall(8), 0);
}

#[test]
fn a_quota_above_max_lets_new_members_start_beside_stopping_ones() {
    let pool = Pool::new(600);
    adopt(&pool, 0..37, Requested);
    adopt(&pool, 100..590, Running);
    adopt(&pool, 600..677, Stopping);
    let stats = pool.stats();
    assert_eq!((stats.running, stats.supply(), stats.total()), (490, 527, 604));
    assert_eq!(pool.shortfall(1000), 0);
    pool.set_quota(1200);
    assert_eq!(pool.shortfall(1000), 73);
}

#[test]
fn lowering_min_makes_idle_members_surplus() {
    let pool = Pool::builder(10).min(5).build().unwrap();
    assert_eq!(pool.shortfall(0), 5);
    adopt(&pool, 0..5, Running);
    assert_eq!(pool.surplus(0), []);
    pool.set_min(0).unwrap();
    assert_eq!(pool.surplus(0).len(), 5);
}

#[test]
fn spares_start_only_while_the_demand_is_not_served() {
    let pool = Pool::builder(100).spare(2).build().unwrap();
    assert_eq!((pool.shortfall(0), pool.shortfall(3), pool.shortfall(u64::MAX)), (0, 5, 100));
    adopt(&pool, 0..5, Requested);
    adopt(&pool, 0..2, Running);
    assert_eq!((pool.shortfall(3), pool.surplus(3)), (0, vec![]));

    pool.set_phase(&2, Running);
    let mut stragglers = keys(pool.surplus(3));
    stragglers.sort_unstable();
    assert_eq!(stragglers, [3, 4]);
    adopt(&pool, 3..5, Stopping);
    assert_eq!((pool.shortfall(3), pool.surplus(3)), (0, vec![]));
}

#[tokio::test(start_paused = true)]
async fn surplus_takes_the_newest_that_can_be_spared() {
    let pool = Pool::new(100);
    for (key, weight, phase) in
        [(0, 9, Requested), (1, 2, Running), (2, 2, Running), (3, 8, Running)]
    {
        pool.adopt(key, weight, phase);
        advance(secs(1)).await;
    }
    assert_eq!(keys(pool.surplus(9)), [0, 2]);
    assert_eq!(keys(pool.surplus(4)), [0, 3]);
}

#[test]
fn a_request_counts_its_weight_once() {
    let pool = Pool::builder(8).quota(100).build().unwrap();
    pool.request(0, 5).unwrap();
    pool.set_phase(&0, Running);
    pool.request(0, 7).unwrap();
    assert_eq!((pool.phase(&0), pool.stats().total()), (Some(Running), 5));

    let refusal = pool.request(1, 4).unwrap_err();
    assert_eq!(refusal.to_string(), "a member of weight 4 would take the pool past its max of 8");
    assert!(pool.phase(&1).is_none() && !pool.set_phase(&1, Running) && !pool.release(&1));
    pool.request(1, 3).unwrap();
}

#[test]
fn a_key_cannot_be_requested_again_until_it_has_stopped() {
    let pool = Pool::new(8);
    pool.adopt(0, 1, Stopping);
    let listing = pool.begin_sync();
    assert_eq!(pool.request(0, 1), Err(PoolError::StillStopping));
    listing.finish([], Duration::ZERO);
    assert_eq!(pool.request(0, 1), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn members_are_overdue_by_their_time_in_one_phase() {
    let pool = Pool::new(8);
    adopt(&pool, 0..2, Requested);
    advance(secs(10)).await;
    adopt(&pool, 2..3, Requested);
    pool.set_phase(&0, Requested);
    pool.set_phase(&1, Stopping);
    advance(secs(5)).await;
    assert_eq!(keys(pool.overdue(Requested, secs(5))), [0, 2]);
    assert_eq!(keys(pool.overdue(Requested, secs(15))), [0]);
    assert_eq!(pool.overdue(Stopping, secs(6)), []);
    assert_eq!(pool.overdue(Requested, Duration::MAX), []);
}

#[test]
fn min_above_max_is_refused_at_creation_and_live() {
    let error = Pool::<u32>::builder(4).min(5).build().unwrap_err();
    assert_eq!(error.to_string(), "invalid min 5: it must be at most the pool's max");
    let pool = Pool::<u32>::builder(4).min(4).build().unwrap();
    assert_eq!(pool.set_min(5).unwrap_err().setting(), "min");
    assert_eq!(pool.set_max(3).unwrap_err().setting(), "max");
    assert_eq!((pool.stats().min, pool.stats().max), (4, 4));
}

#[test]
fn the_quota_follows_max_until_it_is_set() {
    let pool = Pool::<u32>::new(4);
    pool.set_max(6).unwrap();
    assert_eq!(pool.stats().quota, 6);
    pool.set_quota(7);
    pool.set_max(9).unwrap();
    assert_eq!(pool.stats().quota, 7);
}

#[test]
fn a_listing_undoes_nothing_that_happened_after_it_began() {
    let pool = Pool::new(8);
    adopt(&pool, 0..4, Running);
    let listing = pool.begin_sync();
    pool.set_phase(&0, Stopping);
    pool.release(&1);
    pool.request(4, 1).unwrap();
    let listed = [(0, 1, Running), (1, 1, Running), (2, 1, Stopping), (5, 20, Running)];
    listing.finish(listed, Duration::ZERO);
    let phases = [0, 1, 2, 3, 4, 5].map(|key| pool.phase(&key));
    assert_eq!(
        phases,
        [Some(Stopping), None, Some(Stopping), None, Some(Requested), Some(Running)]
    );
    assert_eq!(pool.stats().total(), 23);
}

#[tokio::test(start_paused = true)]
async fn within_the_grace_a_listing_moves_members_only_forward() {
    let pool = Pool::new(8);
    adopt(&pool, 0..3, Running);
    let sync = || {
        pool.begin_sync().finish([(0, 1, Requested), (1, 1, Stopping)], secs(30));
        [0, 1, 2].map(|key| pool.phase(&key))
    };
    assert_eq!(sync(), [Some(Running), Some(Stopping), Some(Running)]);
    advance(secs(30)).await;
    assert_eq!(sync(), [Some(Requested), Some(Stopping), None]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_lags_does_not_bring_back_a_member_released_within_the_grace() {
    let pool = Pool::new(9);
    let sync = || pool.begin_sync().finish([(0, 1, Stopping)], secs(30));
    sync();
    assert!(pool.release(&0));
    for (wait, expected) in [(1, None), (28, None), (1, Some(Stopping))] {
        advance(secs(wait)).await;
        sync();
        assert_eq!(pool.phase(&0), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_surplus_passes_over_heavy_members_and_takes_those_of_no_weight() {
    let pool = Pool::new(100);
    for (key, weight) in [(0, 0), (1, 2), (2, 1), (3, 5)] {
        pool.adopt(key, weight, Running);
        advance(secs(1)).await;
    }
    assert_eq!([8, 6, 5].map(|demand| keys(pool.surplus(demand))), [&[0][..], &[2, 0], &[2, 1, 0]]);
    pool.release(&0);
    assert!(pool.surplus(8).is_empty());
    pool.request(4, 0).unwrap();
    assert_eq!(keys(pool.surplus(8)), [4]);
}

#[tokio::test(start_paused = true)]
async fn the_first_listing_does_not_bring_back_a_member_released_within_the_grace() {
    let pool = Pool::new(10);
    pool.adopt(0, 1, Phase::Stopping);
    pool.release(&0);
    pool.begin_sync().finish([(0, 1, Phase::Running)], secs(30));
    assert_eq!(pool.stats().running, 0);
}
