//! Loom models of the batcher. Loom threads stand in for its tasks.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::time::Duration;

use loom::future::block_on;
use loom::sync::atomic::{AtomicBool, Ordering};
use loom::thread;

use super::backlog::Backlog;
use super::runtime::Runtime;
use super::{BatchError, driver};
use crate::sync::{bounded_model, poll_once};
use crate::time::manual::advance;

const LINGER: Duration = Duration::from_secs(1);
/// The call for a batch that begins with this item never ends.
const HANGS: u8 = 99;

/// Each item's result is the batch that it was in.
#[derive(Clone)]
struct Echo {
    backlog: Arc<Backlog<(), u8, Vec<u8>>>,
    runtime: Runtime,
}

/// Lives as long as a call does.
struct Running(Arc<AtomicBool>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.store(false, Ordering::SeqCst);
    }
}

impl Echo {
    fn new(max_batch: usize, linger: Duration) -> Self {
        let running = Arc::new(AtomicBool::new(false));
        let backlog = Backlog::new(max_batch, linger, driver::spawn, move |(), items: Vec<u8>| {
            assert!(!running.swap(true, Ordering::SeqCst), "a key has two calls at once");
            let running = Running(running.clone());
            async move {
                let _running = running;
                if items[0] == HANGS { pending().await } else { vec![items.clone(); items.len()] }
            }
        });
        Self { backlog: Arc::new(backlog), runtime: Runtime::default() }
    }

    fn submit(&self, item: u8) -> impl Future<Output = Result<Vec<u8>, BatchError>> {
        self.backlog.submit((), item, Some(self.runtime.clone()))
    }

    fn assert_ends_empty(&self) {
        self.runtime.join_all();
        assert_eq!(self.backlog.len(), 0);
    }
}

#[test]
fn an_item_that_races_the_end_of_its_line_is_served_in_one_call_at_a_time() {
    bounded_model(3, || {
        let echo = Echo::new(2, Duration::ZERO);
        let (first, second) = (echo.submit(0), echo.submit(1));
        assert!(block_on(first).unwrap().contains(&0));
        assert!(block_on(second).unwrap().contains(&1));
        echo.assert_ends_empty();
    });
}

#[test]
fn the_item_that_fills_a_batch_ends_the_linger() {
    bounded_model(4, || {
        let echo = Echo::new(2, Duration::MAX);
        for submission in [echo.submit(0), echo.submit(1)] {
            assert_eq!(block_on(submission), Ok(vec![0, 1]));
        }
        echo.assert_ends_empty();
    });
}

#[test]
fn a_withdrawal_that_empties_the_line_ends_its_driver() {
    bounded_model(4, || {
        let echo = Echo::new(2, Duration::MAX);
        drop(echo.submit(0));
        echo.assert_ends_empty();
    });
}

#[test]
fn a_withdrawal_that_races_the_end_of_the_linger_strands_nobody() {
    bounded_model(3, || {
        let echo = Echo::new(3, LINGER);
        let (leaves, stays) = (echo.submit(0), echo.submit(1));
        advance(LINGER);
        drop(leaves);
        assert_eq!(block_on(stays).unwrap().last(), Some(&1));
        echo.assert_ends_empty();
    });
}

#[test]
fn an_item_that_races_one_of_a_stopped_runtime_is_served() {
    bounded_model(3, || {
        let (echo, mut stopped) = (Echo::new(1, Duration::ZERO), Runtime::default());
        stopped.has_shut_down = true;
        let backlog = echo.backlog.clone();
        let other = thread::spawn(move || block_on(backlog.submit((), 0, Some(stopped))));
        assert_eq!(block_on(echo.submit(1)), Ok(vec![1]));
        assert_eq!(other.join().unwrap(), Err(BatchError::Aborted));
        echo.assert_ends_empty();
    });
}

#[test]
fn an_item_is_served_behind_a_hung_call_whether_it_comes_before_its_caller_leaves_or_after() {
    for comes_first in [true, false] {
        bounded_model(3, move || {
            let echo = Echo::new(1, Duration::ZERO);
            let hung = echo.submit(HANGS);
            let early = comes_first.then(|| echo.submit(1));
            drop(hung);
            let later = early.unwrap_or_else(|| echo.submit(1));
            advance(Duration::from_secs(60));
            assert_eq!(block_on(later), Ok(vec![1]));
            echo.assert_ends_empty();
        });
    }
}

#[test]
fn a_flush_that_races_the_start_of_a_linger_ends_it() {
    bounded_model(3, || {
        let echo = Echo::new(2, Duration::MAX);
        let submission = echo.submit(0);
        let flushed = echo.backlog.flush().pop().unwrap();
        let _ = block_on(poll_fn(|cx| flushed.poll(cx)));
        assert_eq!(poll_once(std::pin::pin!(submission)), Ok(vec![0]).into());
        echo.assert_ends_empty();
    });
}
