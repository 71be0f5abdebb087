//! Awaiting a run, and asking why, beside the calls that change the answer.

use loom::future::block_on;

use super::{builder, on_thread, queue_of};
use crate::sync::{bounded_model, model};
use crate::{Action, Cause, NotRun, Outcome};

#[test]
fn a_caller_that_races_a_finish_hears_of_a_run_that_started_after_it() {
    bounded_model(3, || {
        let queue = queue_of(1, &[1]);
        let stale = queue.try_get().unwrap();
        let caller = on_thread(&queue, |queue| block_on(queue.add_and_wait(1)));
        stale.finish(Action::give_up());
        block_on(queue.get()).unwrap().finish(Action::done());
        assert_eq!(caller.join().unwrap().unwrap().outcome, Outcome::Done);
        queue.check_invariants();
    });
}

#[test]
fn a_caller_that_races_a_close_is_refused() {
    model(|| {
        let queue = queue_of(1, &[]);
        let caller = on_thread(&queue, |queue| block_on(queue.add_and_wait(1)));
        queue.close();
        assert_eq!(caller.join().unwrap(), Err(NotRun::ShutDown));
    });
}

#[test]
fn a_removal_that_races_a_start_refuses_the_caller_only_if_nothing_ran() {
    model(|| {
        let queue = queue_of(1, &[]);
        let run = queue.add_and_wait(1);
        let remover = on_thread(&queue, |queue| queue.remove(&1));
        let ran = queue.try_get().map(|item| item.finish(Action::done()));
        assert_eq!(block_on(run).map(drop), ran.ok_or(NotRun::Removed));
        remover.join().unwrap();
    });
}

#[test]
fn a_snapshot_that_races_the_end_of_a_run_finds_the_other_key() {
    model(|| {
        let queue = builder(1).on_run_end(|_| ()).build().unwrap();
        [1, 2].into_iter().for_each(|key| queue.add(key));
        let item = queue.try_get().unwrap();
        let asker = on_thread(&queue, |queue| queue.snapshot());
        item.finish(Action::give_up());
        let snapshot = asker.join().unwrap();
        let [waiting] = &snapshot.longest_waiting[..] else { panic!("{snapshot}") };
        assert!(matches!(waiting.explanation.cause, Cause::NoWorker | Cause::NotTaken));
    });
}
