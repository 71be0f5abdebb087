//! Callers on several runtimes, of which some shut down or are no longer driven.

use std::future::pending;
use std::time::Duration;

use keylane::{BatchError, Batcher};
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use tokio_test::task::Spawn;

use crate::support::secs;
use crate::waiting;

/// The call for a batch that begins with this item never ends.
const HANGS: u32 = u32::MAX;

type Echo = Batcher<(), u32, u32>;
type Outcome = Result<u32, BatchError>;

fn echo(max_batch: usize, linger: Duration) -> Echo {
    let call = |(), items: Vec<u32>| async move {
        sleep(secs(1)).await;
        if items[0] == HANGS { pending().await } else { items }
    };
    Batcher::with_linger(max_batch, linger, call).unwrap()
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn submit_on<'a>(
    runtime: &Runtime,
    batcher: &'a Echo,
    item: u32,
) -> Spawn<impl Future<Output = Outcome> + use<'a>> {
    let _context = runtime.enter();
    waiting(batcher.submit((), item))
}

fn finish_on(runtime: &Runtime, caller: impl Future<Output = Outcome>) -> Outcome {
    runtime.block_on(async { timeout(secs(3600), caller).await.expect("the caller is stranded") })
}

#[test]
fn a_runtime_that_shuts_down_before_or_in_its_linger_or_its_call_fails_only_its_own_item() {
    for (max_batch, has_run) in [(1, false), (1, true), (8, false), (8, true)] {
        let (stops, stays, batcher) = (runtime(), runtime(), echo(max_batch, secs(5)));
        let (first, next) = (submit_on(&stops, &batcher, HANGS), submit_on(&stays, &batcher, 1));
        if has_run {
            stops.block_on(yield_now());
        }
        drop(stops);
        assert_eq!(finish_on(&stays, next), Ok(1));
        assert_eq!(finish_on(&stays, first), Err(BatchError::Aborted));
        assert!(batcher.is_empty());
    }
}

#[test]
fn nobody_depends_on_the_runtime_of_a_caller_that_was_served_or_has_left() {
    for (is_served, shuts_down) in [(true, true), (true, false), (false, true), (false, false)] {
        let (earlier, stays, batcher) = (runtime(), runtime(), echo(1, Duration::ZERO));
        let (first, next) = (submit_on(&earlier, &batcher, 0), submit_on(&stays, &batcher, 1));
        if is_served {
            assert_eq!(finish_on(&earlier, first), Ok(0));
        } else {
            drop(first);
        }
        let _idle = Some(earlier).filter(|_| !shuts_down);
        assert_eq!(finish_on(&stays, next), Ok(1));
    }
}

#[test]
fn a_long_line_of_a_stopped_runtime_is_passed_without_recursion() {
    let (stops, stays, batcher) = (runtime(), runtime(), echo(1, Duration::ZERO));
    let _stranded = Vec::from_iter((0..50_000).map(|item| submit_on(&stops, &batcher, item)));
    let last = submit_on(&stays, &batcher, 1);
    drop(stops);
    assert_eq!(finish_on(&stays, last), Ok(1));
}

#[test]
fn a_caller_outside_any_runtime_may_join_a_key_that_is_in_use() {
    let (runtime, batcher) = (runtime(), echo(1, Duration::ZERO));
    let _first = submit_on(&runtime, &batcher, 0);
    assert_eq!(finish_on(&runtime, waiting(batcher.submit((), 1))), Ok(1));
}
