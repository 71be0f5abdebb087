//! A holder and the run that was admitted.

use std::time::Duration;

use loom::thread;

use super::queue::{new_run, tell, within};
use crate::ProvisioningLimit;
use crate::context::Status;
use crate::sync::bounded_model;

#[test]
fn a_listing_that_began_during_a_run_frees_nothing_whenever_that_run_ends() {
    bounded_model(3, || {
        let (limit, run) = (ProvisioningLimit::new(1), new_run(0, 0));
        within(&run, || limit.admit(0)).unwrap();
        let listing = limit.begin_sync();
        let queue = thread::spawn(move || tell(&run, Status::Gone));
        listing.finish([], Duration::ZERO);
        queue.join().unwrap();
        assert!(limit.holds(&0));

        limit.begin_sync().finish([], Duration::ZERO);
        assert!(!limit.holds(&0));
    });
}

#[test]
fn the_end_of_a_run_against_its_admission_is_not_missed() {
    bounded_model(3, || {
        let (limit, run) = (ProvisioningLimit::new(1), new_run(0, 0));
        let ended = run.clone();
        let queue = thread::spawn(move || tell(&ended, Status::Gone));
        within(&run, || limit.admit(0)).unwrap();
        queue.join().unwrap();
        limit.begin_sync().finish([], Duration::ZERO);
        assert_eq!(limit.in_use(), 0);
    });
}
