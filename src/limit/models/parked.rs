//! A ticket and the link of its queue, which these models set by hand.

use std::pin::Pin;

use loom::future::block_on;
use loom::thread;

use super::queue::{new_run, tell, within};
use crate::context::{RunLink, Status};
use crate::sync::{beside, bounded_model, poll_once};
use crate::{Demand, ProvisioningLimit, Ticket};

fn park(limit: &ProvisioningLimit<u32>, key: u32, group: u32) -> (RunLink, Ticket<u32>) {
    park_with(limit, key, group, Demand::new())
}

fn rack(key: u32) -> Demand {
    Demand::new().scope("rack", key.to_string(), 1)
}

fn park_with(
    limit: &ProvisioningLimit<u32>,
    key: u32,
    group: u32,
    demand: Demand,
) -> (RunLink, Ticket<u32>) {
    let link = new_run(0, group);
    let mut ticket = limit.admit_with(key, demand).unwrap_err();
    tell(&link, Status::Parked);
    assert!(within(&link, || poll_once(Pin::new(&mut ticket))).is_pending());
    (link, ticket)
}

fn full() -> ProvisioningLimit<u32> {
    let limit = ProvisioningLimit::new(1);
    limit.adopt(0);
    limit
}

#[test]
fn a_cohort_that_is_blocked_against_a_release_passes_the_slot_on_and_keeps_its_places() {
    bounded_model(3, || {
        let limit = full();
        let [(link, _first), _second, (_, outsider)] =
            [(1, 0), (2, 0), (3, 1)].map(|(key, group)| park(&limit, key, group));
        let release = beside(&limit, |limit| limit.release(&0));
        tell(&link, Status::GroupFull);
        let _turn = block_on(outsider);
        release.join().unwrap();
        assert!(limit.try_admit(3));

        tell(&link, Status::CanRun);
        limit.release(&3);
        assert!(!limit.try_admit(2) && limit.try_admit(1));
        limit.check_invariants();
    });
}

#[test]
fn a_running_key_gets_a_free_slot_while_its_cohort_is_blocked() {
    bounded_model(3, || {
        let limit = full();
        let [(link, _blocked), _running] = [1, 2].map(|key| park(&limit, key, 0));
        tell(&link, Status::GroupFull);
        let release = beside(&limit, |limit| limit.release(&0));
        block_on(limit.wait_for_slot(2));
        release.join().unwrap();
        assert_eq!((limit.in_use(), limit.waiting()), (1, 1));
    });
}

#[test]
fn a_key_that_backs_off_with_no_ticket_keeps_its_place() {
    bounded_model(3, || {
        let limit = full();
        let [(link, ticket), (_, second), _third] = [1, 2, 3].map(|key| park(&limit, key, 0));
        let release = beside(&limit, |limit| limit.release(&0));
        tell(&link, Status::BackingOff);
        drop(ticket);
        let _turn = block_on(second);
        release.join().unwrap();

        tell(&link, Status::CanRun);
        limit.release(&2);
        assert!(limit.try_admit(1));
        limit.check_invariants();
    });
}

#[test]
fn a_link_that_ends_against_the_last_ticket_leaves_no_place_behind() {
    bounded_model(3, || {
        let limit = full();
        let (link, ticket) = park(&limit, 1, 0);
        let queue = thread::spawn(move || tell(&link, Status::Gone));
        let release = beside(&limit, |limit| _ = limit.release(&0));
        drop(ticket);
        [queue, release].into_iter().for_each(|thread| thread.join().unwrap());
        limit.check_invariants();
        assert_eq!((limit.in_use(), limit.waiting(), limit.release(&1)), (0, 0, false));
    });
}

#[test]
fn asking_again_against_the_end_of_the_link_leaves_one_place() {
    bounded_model(3, || {
        let limit = full();
        let (link, _) = park(&limit, 1, 0);
        let queue = thread::spawn(move || tell(&link, Status::Gone));
        let ticket = limit.admit(1).unwrap_err();
        queue.join().unwrap();
        limit.check_invariants();
        assert_eq!(limit.waiting(), 1);
        drop(ticket);
        assert_eq!(limit.waiting(), 0);
    });
}

#[test]
fn the_demands_of_a_full_group_return_in_order_against_a_release() {
    bounded_model(2, || {
        let limit = full();
        let parked = [1, 2, 3].map(|key| park_with(&limit, key, 0, rack(key)));
        tell(&parked[2].0, Status::GroupFull);
        let release = beside(&limit, |limit| limit.release(&0));
        tell(&parked[2].0, Status::CanRun);
        release.join().unwrap();
        for key in 1..=3 {
            limit.check_invariants();
            assert!(limit.explain(&key).is_none(), "{key} was not next");
            assert!(limit.release(&key));
        }
    });
}

#[test]
fn a_pause_against_a_release_passes_the_zone_and_the_slot_to_another_queue() {
    bounded_model(2, || {
        let limit = full();
        limit.set_scope_limit("rack", 1);
        let [(link, _first), _second] = [1, 2].map(|key| park_with(&limit, key, key, rack(0)));
        let other = new_run(1, 0);
        let outsider = within(&other, || limit.admit_with(3, rack(0))).unwrap_err();
        tell(&other, Status::Parked);
        let release = beside(&limit, |limit| limit.release(&0));
        tell(&link, Status::Paused);
        let _turn = block_on(outsider);
        release.join().unwrap();
        limit.check_invariants();

        tell(&link, Status::CanRun);
        limit.release(&3);
        assert!(limit.try_admit_with(1, rack(0)));
    });
}

#[test]
fn a_late_report_of_the_old_link_does_not_move_a_place_that_was_linked_anew() {
    bounded_model(3, || {
        let limit = full();
        let (old, _ticket) = park(&limit, 1, 0);
        let queue = thread::spawn(move || tell(&old, Status::BackingOff));
        let _ticket = within(&new_run(0, 0), || limit.admit(1));
        queue.join().unwrap();
        limit.release(&0);
        limit.check_invariants();
        assert_eq!((limit.in_use(), limit.waiting()), (1, 0));
    });
}

/// A key that is refused in a run, and has not parked yet.
fn refuse(limit: &ProvisioningLimit<u32>, key: u32) -> (RunLink, Ticket<u32>) {
    let link = new_run(0, 0);
    let ticket = within(&link, || limit.admit(key)).unwrap_err();
    (link, ticket)
}

#[test]
fn a_key_that_joins_as_its_cohort_is_blocked_gets_the_slot_while_it_runs() {
    for block in [Status::GroupFull, Status::Paused] {
        bounded_model(2, move || {
            let limit = full();
            let (link, _blocked) = park(&limit, 1, 0);
            let queue = thread::spawn(move || tell(&link, block));
            let (_run, _ticket) = refuse(&limit, 2);
            queue.join().unwrap();
            limit.check_invariants();
            limit.release(&0);
            assert!(limit.explain(&2).is_none() && limit.explain(&1).is_some());
        });
    }
}

#[test]
fn a_block_stops_none_of_many_running_keys_and_all_that_have_parked_since() {
    bounded_model(0, || {
        let limit = full();
        let keys = Vec::from_iter((1..=34).map(|key| refuse(&limit, key)));
        tell(&keys[0].0, Status::Parked);
        tell(&keys[33].0, Status::Parked);
        tell(&keys[33].0, Status::GroupFull);
        limit.check_invariants();
        limit.set_limit(100);
        assert_eq!((limit.in_use(), limit.waiting()), (33, 2));
    });
}

#[test]
fn a_newcomer_takes_a_free_slot_at_once_while_its_cohort_is_blocked() {
    for block in [Status::GroupFull, Status::Paused] {
        bounded_model(2, move || {
            let limit = full();
            let (link, _blocked) = park(&limit, 1, 0);
            tell(&link, block);
            limit.release(&0);
            assert!(within(&new_run(0, 0), || limit.admit(2)).is_ok());
            limit.check_invariants();
        });
    }
}
