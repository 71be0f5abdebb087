use std::time::Duration;

use keylane::{Demand, Priority, ProvisioningLimit, Share};

use super::{Waiters, holders, zone};

#[test]
fn each_scope_has_the_limit_of_its_kind_unless_it_has_its_own() {
    let limit = ProvisioningLimit::new(20);
    limit.set_scope_limit("zone", 3);
    limit.set_limit_of("zone", "small", 1);
    let admitted = |name, keys: std::ops::Range<u32>| {
        keys.filter(|&key| limit.try_admit_with(key, zone(name))).count()
    };
    assert_eq!(
        [admitted("a", 0..9), admitted("new", 10..19), admitted("small", 20..29)],
        [3, 3, 1]
    );
    limit.reset_limit_of("zone", "small");
    assert_eq!((admitted("small", 30..39), limit.in_use_of("zone", "small")), (2, 3));
}

#[test]
fn a_waiter_holds_no_part_of_its_demand_and_holds_up_no_other_zone() {
    let limit = ProvisioningLimit::new(2);
    limit.set_scope_limit("zone", 1);
    let mut waiters = Waiters::new(&limit);
    (0..100).for_each(|key| waiters.ask(key, zone("a")));
    assert_eq!((limit.in_use(), limit.waiting()), (1, 99));
    assert!(limit.try_admit_with(100, zone("b")));
}

#[test]
fn a_full_zone_does_not_hold_up_its_region_in_whichever_order_they_are_named() {
    for (outer, inner) in [("a-region", "zone"), ("z-region", "zone")] {
        let limit = ProvisioningLimit::new(20);
        limit.set_scope_limit(inner, 3);
        limit.set_scope_limit(outer, 192);
        let vm = |zone, vcpus| Demand::new().scope(outer, "eu", vcpus).scope(inner, zone, 1);
        let mut waiters = Waiters::new(&limit);
        waiters.ask(0, vm("a", 2));
        waiters.ask(1, vm("a", 2));
        waiters.ask(3, vm("a", 2));
        waiters.ask(4, vm("a", 128));
        assert!(limit.try_admit_with(2, vm("b", 2)));
    }
}

#[test]
fn a_full_zone_does_not_hold_up_a_region_whose_cap_is_the_smaller_number() {
    for (region, other_zone_came_first) in [("a-region", false), ("z-region", true)] {
        let limit = ProvisioningLimit::new(20);
        limit.set_scope_limit("zone", 64); // In vCPUs.
        limit.set_scope_limit(region, 10); // In VMs.
        let of_account = || Demand::new().scope("account", "main", 1);
        let vm = |zone, vcpus| of_account().scope(region, "eu", 1).scope("zone", zone, vcpus);
        let mut waiters = Waiters::new(&limit);
        if other_zone_came_first {
            waiters.ask(9, vm("b", 1));
        }
        waiters.ask(0, vm("a", 64));
        waiters.ask(1, vm("a", 1));
        assert!(limit.try_admit_with(2, vm("b", 2)));
        assert_eq!(waiters.release(0), [1]);
    }
}

#[test]
fn a_move_between_regions_does_not_make_a_zone_count_as_wide_as_a_region() {
    let limit = ProvisioningLimit::new(20);
    limit.set_scope_limit("zone", 64); // In vCPUs.
    limit.set_scope_limit("region", 10); // In VMs.
    let vm = |zone, vcpus| Demand::new().scope("region", "eu", 1).scope("zone", zone, vcpus);
    assert!(limit.try_admit_with(9, vm("a", 1).scope("region", "us", 1).scope("zone", "c", 1)));
    limit.release(&9);

    let mut waiters = Waiters::new(&limit);
    waiters.ask(0, vm("a", 64));
    waiters.ask(1, vm("a", 1));
    assert!(limit.try_admit_with(2, vm("b", 2)));
}

#[test]
fn a_heavy_waiter_is_not_starved_by_light_ones() {
    let limit = ProvisioningLimit::new(100);
    limit.set_scope_limit("region", 8);
    let vm = |vcpus| Demand::new().scope("region", "eu", vcpus);
    let mut waiters = Waiters::new(&limit);
    (0..8).for_each(|key| waiters.ask(key, vm(1)));
    waiters.ask(99, vm(8));
    for key in 0..8 {
        waiters.ask(10 + key, vm(1));
        assert_eq!(waiters.release(key), if key < 7 { vec![] } else { vec![99] });
    }
}

#[test]
fn a_waiter_for_two_busy_scopes_is_not_starved_though_they_are_never_free_together() {
    let limit = ProvisioningLimit::new(100);
    limit.set_scope_limit("zone", 1);
    let mut waiters = Waiters::new(&limit);
    waiters.ask(0, zone("a"));
    waiters.ask(1, zone("b"));
    waiters.ask(2, zone("a").scope("zone", "b", 1));
    waiters.ask(3, zone("a"));
    waiters.ask(4, zone("b"));
    assert_eq!([1, 0, 4].map(|key| waiters.release(key)), [vec![4], vec![], vec![2]]);
}

#[test]
fn a_demand_larger_than_a_cap_holds_up_nobody_and_goes_once_it_fits() {
    let limit = ProvisioningLimit::new(10);
    limit.set_scope_limit("zone", 4);
    let mut waiters = Waiters::new(&limit);
    waiters.ask(0, Demand::new().scope("zone", "a", 5));
    waiters.ask(1, zone("a").weight(11));
    assert!(limit.try_admit_with(2, zone("a")) && limit.try_admit(3));
    let why = [0, 1].map(|key| limit.explain(&key).unwrap());
    assert!(why.iter().all(|why| why.is_too_large()));
    assert_eq!(
        why[0].to_string(),
        r#"number 1 of 2 in line for the limit, whose zone "a" allows 4, but it needs 5"#
    );
    assert_eq!(
        why[1].to_string(),
        "number 2 of 2 in line for the limit, which allows 10, but it needs 11"
    );

    limit.set_limit_of("zone", "a", 6);
    assert_eq!(waiters.admitted(), [0]);
}

#[test]
fn a_waiter_that_a_lowered_cap_makes_too_large_stops_holding_up_others() {
    let limit = ProvisioningLimit::new(4);
    let mut waiters = Waiters::new(&limit);
    [1, 4, 1].into_iter().zip(0..).for_each(|(n, key)| waiters.ask(key, Demand::new().weight(n)));
    assert_eq!(
        limit.explain(&2).unwrap().to_string(),
        "number 2 of 2 in line for the limit, which keeps its room for a waiter that comes first"
    );
    limit.set_limit(3);
    assert_eq!(waiters.admitted(), [2]);
}

#[test]
fn a_waiter_that_changes_its_demand_keeps_its_age_and_a_holder_keeps_its_demand() {
    let limit = ProvisioningLimit::new(1);
    let mut waiters = Waiters::new(&limit);
    (0..3).for_each(|key| waiters.ask(key, zone("a")));
    (0..2).for_each(|key| waiters.ask(key, zone("b")));
    limit.adopt_with(0, zone("b"));
    assert_eq!((limit.in_use_of("zone", "a"), limit.in_use_of("zone", "b")), (1, 0));
    assert_eq!(waiters.release(0), [1]);
    assert_eq!((limit.in_use_of("zone", "a"), limit.in_use_of("zone", "b")), (0, 1));
}

#[test]
fn a_slot_that_was_set_aside_does_not_cover_a_larger_demand() {
    let limit = ProvisioningLimit::new(2);
    (0..2).for_each(|key| limit.adopt(key));
    let _ticket = limit.admit(2).unwrap_err();
    limit.release(&0);
    assert!(!limit.try_admit_with(2, Demand::new().weight(2)));
    assert_eq!((limit.in_use(), limit.waiting()), (1, 1));
}

#[test]
fn a_repair_takes_the_next_free_slot() {
    let limit = ProvisioningLimit::new(5);
    limit.set_scope_limit("zone", 5);
    let mut waiters = Waiters::new(&limit);
    (0..1000).for_each(|key| waiters.ask(key, zone("a")));
    waiters.ask(1000, zone("a").priority(Priority::High));
    assert_eq!([0, 1].map(|key| waiters.release(key)), [[1000], [5]]);
}

#[test]
fn no_priority_is_passed_over_more_than_nine_times_in_a_row() {
    for (whole, in_zone) in [(1, 9), (9, 1)] {
        let limit = ProvisioningLimit::new(whole);
        limit.set_scope_limit("zone", in_zone);
        let mut waiters = Waiters::new(&limit);
        for (first, priority) in
            [(0, Priority::High), (100, Priority::Normal), (200, Priority::Low)]
        {
            (first..first + 100).for_each(|key| waiters.ask(key, zone("a").priority(priority)));
        }
        let order = std::iter::successors(Some(0), |&key| waiters.release(key).pop());
        let levels = Vec::from_iter(order.skip(1).take(100).map(|key| key / 100));
        assert!(levels.windows(10).all(|ten| ten.contains(&1) && ten.contains(&2)), "{levels:?}");
        assert!(levels.iter().filter(|&&level| level == 0).count() >= 78, "{levels:?}");
    }
}

#[test]
fn a_listing_recovers_demands_and_frees_them() {
    let limit = ProvisioningLimit::new(20);
    limit.set_scope_limit("zone", 1);
    limit.begin_sync().finish_with([(0, zone("a")), (1, zone("a"))], Duration::ZERO);
    let mut waiters = Waiters::new(&limit);
    waiters.ask(2, zone("a"));
    limit.begin_sync().finish([1], Duration::ZERO);
    assert_eq!((holders(&limit), waiters.admitted()), (vec![1], vec![]));
    limit.begin_sync().finish([], Duration::ZERO);
    assert_eq!(waiters.admitted(), [2]);
}

#[test]
fn a_weight_of_zero_takes_no_room_but_obeys_a_cap_of_zero() {
    let limit = ProvisioningLimit::new(0);
    let free = || Demand::new().weight(0).scope("zone", "a", 0);
    assert!(!limit.try_admit_with(0, free()));
    limit.set_limit(1);
    assert!(limit.try_admit(1) && limit.try_admit_with(0, free()));
    assert_eq!((limit.in_use(), holders(&limit)), (1, vec![0, 1]));
}

#[test]
fn the_weights_of_a_scope_that_is_named_twice_add_up() {
    let limit = ProvisioningLimit::new(1);
    assert!(limit.try_admit_with(0, zone("a").scope("zone", "a", 2)));
    assert_eq!(limit.in_use_of("zone", "a"), 3);
}

#[test]
fn the_largest_weights_do_not_overflow() {
    let limit = ProvisioningLimit::new(1);
    let huge = || zone("a").scope("zone", "a", usize::MAX).weight(usize::MAX);
    (0..2).for_each(|key| limit.adopt_with(key, huge()));
    assert_eq!((limit.in_use(), limit.in_use_of("zone", "a")), (usize::MAX, usize::MAX));
    (0..2).for_each(|key| assert!(limit.release(&key)));
    assert_eq!((limit.in_use(), limit.scopes()), (0, vec![]));
}

#[test]
fn a_share_rounds_and_clamps_and_refuses_more_than_the_whole() {
    let tenth = Share::percent(10).unwrap();
    assert_eq!([0, 1, 10, 11].map(|nodes| tenth.of(nodes)), [0, 1, 1, 2]);
    assert_eq!([9, 19].map(|nodes| tenth.rounded_down().of(nodes)), [0, 1]);
    assert_eq!([0, 50, 600].map(|nodes| tenth.at_least(1).at_most(10).of(nodes)), [1, 5, 10]);
    assert_eq!(tenth.at_most(2).at_least(3).of(0), 2);
    assert_eq!([tenth.at_most(2).at_most(9).of(600), tenth.at_least(3).at_least(1).of(0)], [2, 3]);
    assert_eq!(Share::percent(100).unwrap().of(usize::MAX), usize::MAX);
    let error = Share::percent(101).unwrap_err();
    assert_eq!(error.to_string(), "invalid percent 101: it must be at most 100");
}

#[test]
fn a_demand_with_many_scopes_waits_at_the_smallest_cap_that_is_full() {
    const KINDS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
    let limit = ProvisioningLimit::new(10);
    KINDS
        .into_iter()
        .zip([9, 8, 7, 3, 2, 1])
        .for_each(|(kind, cap)| limit.set_scope_limit(kind, cap));
    let demand = KINDS.into_iter().fold(Demand::new(), |demand, kind| demand.scope(kind, "x", 1));
    assert!(limit.try_admit_with(0, Demand::new().scope("d", "x", 3).scope("e", "x", 2)));

    let _ticket = limit.admit_with(1, demand).unwrap_err();
    assert_eq!(limit.explain(&1).unwrap().scope.unwrap().kind, "e");
    assert!(limit.try_admit_with(2, Demand::new().scope("a", "x", 1)));
    assert!(!limit.try_admit_with(3, Demand::new().scope("f", "x", 1)));
}

#[test]
fn an_admission_that_passes_nobody_over_starts_the_count_again() {
    let limit = ProvisioningLimit::new(1);
    let urgent = || Demand::new().priority(Priority::High);
    let urgent_keys_served_before_a_plain_one = |most: u32| {
        assert!(limit.try_admit_with(0, urgent()));
        let _plain = limit.admit(100).unwrap_err();
        let passes = |key: &u32| {
            let _ticket = limit.admit_with(*key, urgent());
            limit.release(&(key - 1));
            limit.try_admit_with(*key, urgent())
        };
        (1..=most).take_while(passes).count()
    };
    assert_eq!(urgent_keys_served_before_a_plain_one(5), 5);
    limit.release(&5);
    assert_eq!(urgent_keys_served_before_a_plain_one(20), 9);
}

#[test]
fn an_explanation_cuts_a_long_name_of_a_scope() {
    let limit = ProvisioningLimit::new(1);
    limit.set_scope_limit("zone", 0);
    let _ticket = limit.admit_with(0, zone(&"z".repeat(10_000)));
    assert_eq!(limit.explain(&0).unwrap().scope.unwrap().name, "z".repeat(509) + "…");
}
