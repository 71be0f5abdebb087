//! The behaviour of `WorkQueue`.

#![cfg(feature = "queue")]

#[path = "../support/mod.rs"]
mod support;

mod adaptive;
mod aging;
mod aside;
mod awaiting;
mod backoff;
mod dependencies;
mod explaining;
mod failures;
mod fairness;
mod foreign_code;
mod getters;
mod groups;
mod harness;
mod lending;
mod memory;
mod merging;
#[cfg(feature = "metrics")]
mod metrics;
mod order;
mod pacing;
mod reference;
mod resync;
mod run;
mod run_end;
mod run_owned;
mod send_sync;
mod settings;
mod shutdown;
mod snapshot;
mod superseding;
mod traces;
mod wait_for;

use harness::serve;

proptest::proptest! {
    #![proptest_config(support::seeded(600))]

    #[test]
    fn the_queue_matches_its_reference_model(
        setup in support::decoded(),
        ops in support::sequences(120),
    ) {
        reference::check(setup, ops);
    }
}
