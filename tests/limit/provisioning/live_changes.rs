//! The result depends on the present caps and waiters, and not on the order in which they came.

use std::time::Duration;

use keylane::{Demand, Priority, ProvisioningLimit};
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready};

use super::{Waiters, full, holders, join, zone};

type Change = fn(&ProvisioningLimit<u32>);

#[test]
fn a_lower_limit_takes_back_the_youngest_keys_turn_whichever_was_given_first() {
    let limit = ProvisioningLimit::new(0);
    let _older = limit.admit_with(0, Demand::new().priority(Priority::Low)).unwrap_err();
    let _younger = limit.admit(1).unwrap_err();
    limit.set_limit(1);
    let _at_normal = limit.admit(0).unwrap_err();
    limit.set_limit(2);
    limit.set_limit(1);
    assert_eq!([1, 0].map(|key| limit.try_admit(key)), [false, true]);
}

#[test]
fn a_zone_cap_that_changes_after_the_keys_have_asked_fills_the_region() {
    let one_each: Change = |limit| limit.set_scope_limit("zone", 1);
    let one_by_one: Change =
        |limit| (0..10).for_each(|name| limit.set_limit_of("zone", &name.to_string(), 1));
    for (region, expected) in [(8, 8), (50, 10)] {
        for before in [100, usize::MAX, 0] {
            for change in [one_each, one_by_one] {
                let limit = ProvisioningLimit::new(0);
                limit.set_scope_limit("region", region);
                limit.set_scope_limit("zone", before);
                let mut waiters = Waiters::new(&limit);
                for key in 0..100 {
                    waiters.ask(key, zone(&(key / 10).to_string()).scope("region", "eu", 1));
                }
                change(&limit);
                limit.set_limit(100);
                assert_eq!(waiters.admitted().len(), expected, "from {before}");
            }
        }
    }
}

#[test]
fn a_region_cap_that_is_raised_past_the_zones_is_met_after_them() {
    let limit = ProvisioningLimit::new(100);
    limit.set_scope_limit("region", 1);
    limit.set_scope_limit("zone", 2);
    let mut waiters = Waiters::new(&limit);
    (0..50)
        .for_each(|key| waiters.ask(key, zone(&(key / 10).to_string()).scope("region", "eu", 1)));
    limit.set_scope_limit("region", 20);
    assert_eq!(waiters.admitted(), [1, 10, 11, 20, 21, 30, 31, 40, 41]);
}

#[test]
fn a_lower_cap_or_a_halt_takes_back_the_offers_that_no_longer_fit_and_they_keep_their_order() {
    let changes: [(Change, Change, &[u32]); 6] = [
        (|it| it.set_limit(0), |it| it.set_limit(4), &[]),
        (|it| it.set_limit(3), |it| it.set_limit(4), &[0, 1, 2]),
        (|it| it.set_scope_limit("zone", 1), |it| it.set_scope_limit("zone", 9), &[0, 1]),
        (|it| it.set_active_scopes("zone", 1), |it| it.set_active_scopes("zone", 2), &[0, 2, 4]),
        (|it| it.set_limit_of("zone", "a", 0), |it| it.reset_limit_of("zone", "a"), &[1, 3, 5]),
        (|it| it.set_failure_budget(0), |it| it.set_failure_budget(1), &[]),
    ];
    for (lower, restore, expected) in changes {
        let limit = ProvisioningLimit::new(0);
        let demand = |key: u32| zone(["a", "b"][key as usize % 2]);
        let _tickets = Vec::from_iter((0..6).map(|key| limit.admit_with(key, demand(key))));
        limit.set_limit(4);
        lower(&limit);
        assert_eq!((limit.in_use(), limit.waiting()), (expected.len(), 6 - expected.len()));
        let admitted =
            || Vec::from_iter((0..6).filter(|&key| limit.try_admit_with(key, demand(key))));
        assert_eq!(admitted(), expected);

        restore(&limit);
        let first = (0..6).filter(|key| !expected.contains(key)).take(4 - expected.len());
        let mut all = Vec::from_iter(first.chain(expected.iter().copied()));
        all.sort_unstable();
        assert_eq!(admitted(), all);
    }
}

#[test]
fn an_offer_is_not_claimed_past_a_cap_that_an_adoption_has_filled() {
    let limit = full(2);
    let _ticket = join(&limit, 2);
    let mut permit = spawn(limit.acquire());
    assert_pending!(permit.poll());
    (0..2).for_each(|key| assert!(limit.release(&key)));
    limit.adopt(9);
    assert_pending!(permit.poll());
    limit.adopt(8);
    assert!(!limit.try_admit(2));

    limit.release(&9);
    assert!(limit.try_admit(2) && !permit.is_woken());
    limit.release(&8);
    drop(assert_ready!(permit.poll()));
}

#[test]
fn a_holder_from_a_plain_listing_counts_in_its_zone_once_it_states_it() {
    let ways: [Change; 4] = [
        |limit| limit.admit_with(0, zone("a").weight(3)).unwrap(),
        |limit| assert!(limit.try_admit_with(0, zone("a").weight(3))),
        |limit| limit.adopt_with(0, zone("a").weight(3)),
        |limit| limit.begin_sync().finish_with([(0, zone("a").weight(3))], Duration::ZERO),
    ];
    for state in ways {
        let limit = ProvisioningLimit::new(9);
        limit.set_scope_limit("zone", 1);
        limit.begin_sync().finish([0], Duration::ZERO);
        (0..2).for_each(|_| state(&limit));
        assert_eq!((limit.in_use(), limit.in_use_of("zone", "a")), (3, 1));
        assert!(!limit.try_admit_with(1, zone("a")));

        limit.admit_with(0, zone("b").scope("region", "eu", 2)).unwrap();
        assert_eq!((limit.in_use_of("zone", "b"), limit.in_use_of("region", "eu")), (0, 2));
        limit.release(&0);
        assert_eq!((limit.in_use(), limit.scopes()), (0, vec![]));
    }
}

#[test]
fn a_waiter_that_a_plain_listing_names_counts_with_the_demand_that_it_waited_with() {
    let limit = ProvisioningLimit::new(0);
    let _ticket = limit.admit_with(0, Demand::new().scope("zone", "a", 4));
    limit.begin_sync().finish([0], Duration::ZERO);
    assert_eq!((holders(&limit), limit.in_use_of("zone", "a")), (vec![0], 4));
}
