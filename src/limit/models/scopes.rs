use std::time::Duration;

use loom::future::block_on;
use loom::thread;

use crate::sync::{beside, bounded_model, model};
use crate::{Demand, Priority, ProvisioningLimit};

fn zone(name: &str) -> Demand {
    Demand::new().scope("zone", name, 1)
}

#[test]
fn two_zones_race_for_the_one_turn_and_the_loser_gets_the_next() {
    bounded_model(3, || {
        let limit = ProvisioningLimit::named("nodes", 2);
        limit.set_active_scopes("zone", 1);
        let upgrade = |limit: ProvisioningLimit<&str>, name| {
            block_on(limit.wait_for_slot_with(name, zone(name)));
            assert_eq!(limit.in_use(), 1);
            limit.release(&name);
        };
        let other = beside(&limit, move |limit| upgrade(limit, "b"));
        upgrade(limit.clone(), "a");
        other.join().unwrap();
        limit.check_invariants();
    });
}

#[test]
fn a_demand_against_a_plain_hand_off_loses_no_waiter() {
    bounded_model(3, || {
        let limit = ProvisioningLimit::<u32>::new(1);
        let permit = limit.try_acquire();
        let release = thread::spawn(|| drop(permit));
        let scoped = beside(&limit, |limit| {
            let _ticket = limit.admit_with(0, zone("a"));
            limit.release(&0);
        });
        drop(block_on(limit.acquire()));
        [release, scoped].into_iter().for_each(|thread| thread.join().unwrap());
        limit.check_invariants();
        assert_eq!(limit.in_use(), 0);
    });
}

#[test]
fn a_waiter_never_gets_the_slot_of_the_failure_that_spends_the_budget() {
    model(|| {
        let limit = ProvisioningLimit::named("nodes", 1);
        limit.set_failure_budget(1);
        limit.adopt(0);
        let failure = beside(&limit, |limit| limit.fail(0));
        assert!(limit.try_acquire().is_none() && limit.admit(1).is_err());
        failure.join().unwrap();
    });
}

#[test]
fn a_listing_a_raised_cap_and_a_cleared_failure_together_wake_a_heavy_waiter() {
    bounded_model(2, || {
        let limit = ProvisioningLimit::named("nodes", 3);
        limit.set_scope_limit("zone", 1);
        limit.set_failure_budget(1);
        limit.adopt_with(0, zone("a"));
        limit.fail(9);
        let light = limit.admit_with(1, zone("a").priority(Priority::Low));
        let listing = limit.begin_sync();
        let sync = thread::spawn(|| listing.finish_with([(3, zone("b"))], Duration::ZERO));
        let operator = beside(&limit, |limit| {
            limit.set_limit_of("zone", "a", 3);
            limit.release(&9);
        });
        block_on(limit.wait_for_slot_with(2, Demand::new().scope("zone", "a", 2)));
        [sync, operator].into_iter().for_each(|thread| thread.join().unwrap());
        limit.check_invariants();
        drop(light);
        assert_eq!((limit.in_use(), limit.in_use_of("zone", "a")), (2, 2));
    });
}

#[test]
fn two_keys_race_for_a_zone_that_nobody_waits_for() {
    bounded_model(3, || {
        let limit = ProvisioningLimit::named("nodes", 2);
        limit.set_scope_limit("zone", 1);
        let other = beside(&limit, |limit| limit.try_admit_with(0, zone("a")));
        assert_ne!(limit.try_admit_with(1, zone("a")), other.join().unwrap());
        assert_eq!((limit.in_use(), limit.in_use_of("zone", "a")), (1, 1));
        limit.check_invariants();
    });
}
