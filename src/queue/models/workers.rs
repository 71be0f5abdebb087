//! The tasks of `run_owned`, one of which must always be there for the next key.

use std::future::{pending, ready};
use std::pin::pin;

use loom::future::block_on;

use super::{SECOND, queue_of};
use crate::sync::{bounded_model, poll_once};
use crate::time::manual::advance;
use crate::{Action, AddOptions, Outcome};

#[test]
fn a_key_that_comes_as_the_last_run_ends_finds_a_task() {
    bounded_model(2, || {
        let queue = queue_of(1, &[1]);
        let mut run = pin!(queue.run_owned(|_| ready(Action::done())));
        assert!(poll_once(run.as_mut()).is_pending());
        assert_eq!(block_on(queue.add_and_wait(2)).unwrap().outcome, Outcome::Done);
        queue.close();
        block_on(run);
        assert!(queue.is_empty());
    });
}

#[test]
fn an_abort_ends_every_task_at_any_moment_and_keeps_the_key() {
    bounded_model(2, || {
        let queue = queue_of(1, &[1]);
        let mut run = pin!(queue.run_owned(|_| pending::<Action>()));
        assert!(poll_once(run.as_mut()).is_pending());
        drop(queue.abort());
        block_on(run);
        assert_eq!((queue.stats().running, queue.unfinished()), (0, vec![1]));
    });
}

#[test]
fn a_timer_that_the_last_run_has_set_finds_a_task() {
    bounded_model(2, || {
        let queue = queue_of(1, &[]);
        let mut run = pin!(queue.run_owned(|_| ready(Action::requeue_after(SECOND))));
        assert!(poll_once(run.as_mut()).is_pending());
        block_on(queue.add_and_wait(1)).unwrap();
        let second_run = queue.add_and_wait_with(1, AddOptions::new().after(SECOND));
        advance(SECOND);
        assert_eq!(block_on(second_run).unwrap().outcome, Outcome::Requeue);
        queue.close();
        block_on(run);
    });
}
