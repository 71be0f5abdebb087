//! The tasks of `run_owned`, one of which must always be there for the next key.

use std::future::{pending, ready};
use std::pin::pin;
use std::sync::Arc;

use loom::future::block_on;

use super::{SECOND, queue_of};
use crate::collections::wait_list::Wakeups;
use crate::sync::signal::Signal;
use crate::sync::{bounded_model, poll_once};
use crate::time::manual::advance;
use crate::time::{Clock, Tick};
use crate::{Action, Outcome};

#[test]
fn a_key_that_comes_as_the_last_run_ends_finds_a_task() {
    bounded_model(2, || {
        let queue = queue_of(1, &[1]);
        let mut run = pin!(queue.run_owned(|_| ready(Action::done())));
        assert!(poll_once(run.as_mut()).is_pending());
        assert_eq!(block_on(queue.add_and_wait(2)).unwrap().outcome, Outcome::Done);
        // The ways in which three tasks can end would multiply the model. Others check the end.
        loom::skip_branch();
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
        let (queue, ran_again) = (queue_of(1, &[]), Arc::<Signal>::default());
        let (first_run, signal) = (queue.add_and_wait(1), ran_again.clone());
        let mut run = pin!(queue.run_owned(move |_| {
            if Clock.now() > Tick::START {
                loom::skip_branch();
                signal.fire(&mut Wakeups::default());
            }
            ready(Action::requeue_after(SECOND))
        }));
        assert!(poll_once(run.as_mut()).is_pending());
        block_on(first_run).unwrap();
        // No call of the queue follows, which would wake a task in any case.
        advance(SECOND);
        block_on(ran_again.first_firing());
        queue.close();
        block_on(run);
    });
}

#[test]
fn a_drain_ends_every_task_whether_it_runs_or_is_idle() {
    bounded_model(2, || {
        let queue = queue_of(1, &[1]);
        let mut run = pin!(queue.run_owned(|_| ready(Action::done())));
        assert!(poll_once(run.as_mut()).is_pending());
        drop(queue.drain());
        block_on(run);
        assert!(queue.is_empty());
    });
}
