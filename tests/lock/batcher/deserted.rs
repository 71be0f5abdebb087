//! Calls whose callers have all left.

use std::future::pending;
use std::time::Duration;

use futures::FutureExt;
use keylane::Batcher;
use tokio::sync::oneshot;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};

use crate::support::secs;
use crate::waiting;

const GRACE_PERIOD: Duration = secs(60);
const FOR_EVER: u64 = u64::MAX;

/// A call takes as many seconds as its first item says.
fn sleeper() -> Batcher<(), u64, ()> {
    let call = |(), items: Vec<u64>| async move {
        match items[0] {
            FOR_EVER => pending().await,
            seconds => sleep(secs(seconds)).await,
        }
        vec![(); items.len()]
    };
    Batcher::new(2, call).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_hung_call_gives_way_a_minute_after_its_last_caller_has_left() {
    for (arrival, expected) in [(1, 80), (15, 80), (50, 80), (1000, 1000)] {
        let (batcher, start) = (sleeper(), Instant::now());
        let leave_at = |second| timeout(secs(second), batcher.submit((), FOR_EVER));
        let later = async {
            sleep(secs(arrival)).await;
            timeout(secs(3600), batcher.submit((), 0)).await
        };
        assert_eq!(tokio::join!(leave_at(10), leave_at(20), later).2, Ok(Ok(())));
        assert_eq!(start.elapsed(), secs(expected));
        assert!(batcher.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_flush_does_not_hang_with_it() {
    let batcher = sleeper();
    assert!(timeout(secs(1), batcher.submit((), FOR_EVER)).await.is_err());
    let start = Instant::now();
    assert!(timeout(secs(3600), batcher.flush()).await.is_ok());
    assert_eq!(start.elapsed(), GRACE_PERIOD);
}

#[tokio::test(start_paused = true)]
async fn a_slow_call_goes_on_while_one_caller_stays() {
    let batcher = sleeper();
    let (stays, leaves) = (batcher.submit((), 600), timeout(secs(1), batcher.submit((), 600)));
    let (stayed, _, later) = tokio::join!(stays, leaves, batcher.submit((), 0));
    assert_eq!((stayed, later), (Ok(()), Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_slow_call_goes_on_while_it_holds_up_nobody() {
    let batcher = sleeper();
    for item in [600, 0] {
        assert!(timeout(secs(1), batcher.submit((), item)).await.is_err());
    }
    sleep(secs(597)).await;
    assert_eq!(batcher.len(), 1);
}

#[test]
fn a_runtime_without_a_timer_lets_it_finish() {
    let call = |(), items: Vec<oneshot::Receiver<()>>| futures::future::join_all(items);
    let batcher = Batcher::new(1, call).unwrap();
    super::runtime().block_on(async {
        let [(ends_first, first), (ends_second, second)] = [(); 2].map(|()| oneshot::channel());
        let (leaves, mut stays) =
            (waiting(batcher.submit((), first)), batcher.submit((), second).boxed());
        assert!((&mut stays).now_or_never().is_none());
        yield_now().await;
        drop(leaves);
        yield_now().await;
        assert_eq!([ends_first.send(()), ends_second.send(())], [Ok(()); 2]);
        assert_eq!(stays.await, Ok(Ok(())));
    });
}
