//! The primitives used together, as the guide advises.

#![cfg(all(feature = "queue", feature = "limit", feature = "batch"))]

#[path = "../support/mod.rs"]
mod support;

mod budgets;
mod controller;
mod explaining;
mod heartbeats;
mod liveness;
mod long_operation;
mod overloads;
mod recipes;
mod slot_endings;
mod slot_fleet;
mod slot_holders;
mod slot_inheritance;
mod slot_offers;
mod slot_order;
mod slot_places;
mod slot_steps;
mod slot_tenants;
mod slots;

proptest::proptest! {
    #![proptest_config(support::seeded(600))]

    #[test]
    fn any_controller_keeps_its_caps_and_makes_progress(
        setup in support::decoded(),
        objects in support::sequences(12),
    ) {
        controller::check(setup, &objects, 1);
    }
}

proptest::proptest! {
    #![proptest_config(support::seeded(200))]

    #[test]
    fn a_high_key_or_a_quiet_tenant_passes_a_crowd_at_any_wait(crowd in support::decoded()) {
        controller::check_order(crowd);
    }
}

proptest::proptest! {
    #![proptest_config(support::seeded(15))]

    /// The bounds on runs and polls are for each key, so they fail on any growth beyond linear.
    #[test]
    fn so_does_one_with_a_hundred_times_the_keys(
        setup in support::decoded(),
        objects in support::sequences(4),
    ) {
        controller::check(setup, &objects, 100);
    }
}
