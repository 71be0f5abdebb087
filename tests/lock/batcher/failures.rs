//! Calls, keys, items, results and wakers that misbehave.

use std::future::{Ready, pending};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::LazyLock;
use std::task::Context;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use keylane::{BatchError, Batcher};
use tokio::task::yield_now;
use tokio::time::timeout;

use super::runtime;
use crate::support::trap::{self, SITES, Site, TrapKey};
use crate::support::{secs, wakers};
use crate::{waiting, woken};

/// Submits the items 0 to 3 in batches of two, of which the first goes through `spoil`.
async fn with_spoiled_batch(spoil: fn(Vec<u8>) -> Vec<u8>) -> BatchError {
    let batcher = Batcher::new(2, move |(), items: Vec<u8>| async move {
        yield_now().await;
        if items[0] == 0 { spoil(items) } else { items }
    });
    let batcher = batcher.unwrap();
    let results = join_all((0..4).map(|item| batcher.submit((), item))).await;
    let error = results[0].clone().unwrap_err();
    assert_eq!(results[1..], [Err(error.clone()), Ok(2), Ok(3)]);
    error
}

#[tokio::test]
async fn a_panic_fails_its_own_batch_only() {
    let literal = with_spoiled_batch(|_| panic!("no quota")).await;
    assert_eq!(literal.to_string(), "the batch call panicked: no quota");
    let formatted = with_spoiled_batch(|items| panic!("{items:?}")).await;
    assert_eq!(formatted, BatchError::Panicked { message: Some("[0, 1]".into()) });
    let silent = with_spoiled_batch(|_| trap::unwind()).await;
    assert_eq!(silent.to_string(), "the batch call panicked");
}

#[tokio::test]
async fn a_wrong_count_of_results_fails_its_own_batch_only() {
    let too_few = with_spoiled_batch(|_| Vec::new()).await;
    assert_eq!(too_few, BatchError::WrongCount { items: 2, results: 0 });
    let too_many = with_spoiled_batch(|_| vec![0; 3]).await;
    assert_eq!(too_many.to_string(), "the batch call returned 3 results for 2 items");
}

#[tokio::test]
async fn a_panic_before_the_call_has_made_its_future_is_caught_too() {
    let batcher = Batcher::new(1, |(), _: Vec<()>| -> Ready<Vec<()>> { trap::unwind() }).unwrap();
    assert_eq!(batcher.submit((), ()).await, Err(BatchError::Panicked { message: None }));
}

#[test]
fn a_runtime_that_shuts_down_fails_the_running_and_the_waiting_items() {
    let batcher = Batcher::new(1, |(), _: Vec<()>| pending::<Vec<()>>()).unwrap();
    let runtime = runtime();
    let callers = {
        let _context = runtime.enter();
        [(); 2].map(|()| waiting(batcher.submit((), ())))
    };
    runtime.block_on(yield_now());
    drop(runtime);

    for error in callers.map(woken).map(Result::unwrap_err) {
        assert_eq!(error.to_string(), "the task that makes the batch calls was stopped");
    }
    assert!(batcher.is_empty());
}

#[test]
fn a_submit_outside_a_runtime_panics_and_leaves_the_key_usable() {
    let batcher = Batcher::new(1, |(), items: Vec<u8>| async { items }).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| batcher.submit((), 0).now_or_never())).is_err());
    assert_eq!(runtime().block_on(batcher.submit((), 1)), Ok(1));
}

type Trapped = Batcher<TrapKey, TrapKey, TrapKey>;

/// Reaches each place that drops a key, an item or a result, and keeps two callers throughout.
async fn come_and_go(batcher: &Trapped) {
    let submit = |item| batcher.submit(TrapKey(0), TrapKey(item));
    let (first, abandoned, last) = (waiting(submit(0)), waiting(submit(1)), waiting(submit(2)));
    drop(waiting(submit(3)));
    yield_now().await;
    drop(abandoned);
    drop(first.await);
    drop(last.await);
}

fn trapped() -> Trapped {
    let call = |_, items| async {
        yield_now().await;
        yield_now().await;
        items
    };
    Batcher::new(2, call).unwrap()
}

#[test]
fn a_key_an_item_or_a_result_that_panics_leaves_the_batcher_usable() {
    let (runtime, batcher) = (runtime(), trapped());
    let scenario = || {
        runtime.block_on(come_and_go(&batcher));
    };
    for site in SITES {
        let mut calls_to_skip = 0;
        while trap::with_panic_at(site, calls_to_skip, scenario) {
            assert_eq!(runtime.block_on(batcher.submit(TrapKey(0), TrapKey(9))), Ok(TrapKey(9)));
            assert!(batcher.is_empty());
            calls_to_skip += 1;
        }
        assert!(calls_to_skip > 0, "the scenario never reaches {site:?}");
    }
}

#[tokio::test]
async fn the_drop_of_a_key_an_item_or_a_result_may_use_the_batcher() {
    let batcher = trapped();
    for calls_to_skip in 0.. {
        let inner = batcher.clone();
        trap::arm(Site::Drop, calls_to_skip, move || inner.check_invariants());
        come_and_go(&batcher).await;
        if !trap::disarm() {
            assert!(calls_to_skip >= 8, "four keys and four items are dropped");
            break;
        }
    }
}

#[tokio::test]
async fn a_waker_that_calls_back_and_panics_costs_no_other_caller_its_result() {
    let batcher = Batcher::new(2, |(), items: Vec<u8>| async { items }).unwrap();
    let inner = batcher.clone();
    let waker = wakers::on_wake(move || {
        inner.check_invariants();
        trap::unwind()
    });
    let mut first = pin!(batcher.submit((), 0));
    assert!(first.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());

    assert_eq!(tokio::join!(batcher.submit((), 1), batcher.submit((), 2)), (Ok(1), Ok(2)));
    assert_eq!(first.await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_submits_to_its_own_key_fails_and_one_to_another_key_is_served() {
    static BATCHER: LazyLock<Batcher<u8, u8, Option<u8>>> = LazyLock::new(|| {
        let call = |_, targets: Vec<u8>| {
            let target = targets[0];
            async move { vec![if target == 0 { Some(7) } else { submit(target).await }] }
        };
        Batcher::new(1, call).unwrap()
    });
    fn submit(key: u8) -> BoxFuture<'static, Option<u8>> {
        async move { BATCHER.submit(key, 0).await.ok()? }.boxed()
    }

    assert_eq!(BATCHER.submit(1, 2).await, Ok(Some(7)));
    let error = timeout(secs(1), BATCHER.submit(1, 1)).await.expect("it hangs").unwrap_err();
    assert!(error.to_string().contains("submitted to its own key"), "{error}");
    assert_eq!(BATCHER.submit(1, 0).await, Ok(Some(7)));
}
