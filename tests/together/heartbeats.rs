//! A crowd of runs that wait for a slot beside a heartbeat neither holds up other keys nor starves.

use std::sync::Mutex;

use keylane::{Action, ProvisioningLimit, WorkQueue};
use tokio::time::{Instant, sleep};

use crate::slot_fleet::shared;
use crate::support::secs;

const CROWD: u32 = 20;

/// The queue has one worker. Keys beyond the crowd work for 1 s, and note when they began.
async fn with_a_crowd() -> (WorkQueue<u32>, &'static Mutex<Vec<Instant>>) {
    let queue = WorkQueue::builder().concurrency(1).build().unwrap();
    let (limit, began) = (shared(ProvisioningLimit::new(0)), shared(Mutex::new(Vec::new())));
    tokio::spawn(queue.run_owned(move |key| async move {
        if key < CROWD {
            let heartbeat = async {
                loop {
                    sleep(secs(7)).await;
                }
            };
            tokio::select! {
                () = limit.wait_for_slot(key) => {}
                () = heartbeat => {}
            }
        }
        began.lock().unwrap().push(Instant::now());
        sleep(secs(1)).await;
        Action::done()
    }));
    (&queue).extend(0..CROWD);
    sleep(secs(3600)).await;
    assert_eq!(queue.stats().running, CROWD as usize);
    (queue, began)
}

#[tokio::test(start_paused = true)]
async fn a_new_key_waits_for_one_of_them_at_most() {
    let (queue, _) = with_a_crowd().await;
    for _ in 0..5 {
        let start = Instant::now();
        queue.add_and_wait(CROWD).await.unwrap();
        assert!(start.elapsed() <= secs(31), "{:?}", start.elapsed());
        sleep(secs(10)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn one_of_them_gets_every_tenth_worker_beside_a_backlog() {
    let (queue, began) = with_a_crowd().await;
    (&queue).extend(CROWD..1000);
    sleep(secs(300)).await;
    let began = began.lock().unwrap();
    let streaks = began.chunk_by(|&last, &next| next - last <= secs(1)).map(<[_]>::len);
    assert_eq!(Vec::from_iter(streaks.take(5)), [9; 5]);
}

#[tokio::test(start_paused = true)]
async fn they_get_the_worker_above_the_concurrency_too_while_nobody_else_wants_it() {
    let (queue, _) = with_a_crowd().await;
    assert_eq!(queue.stats().aside, CROWD as usize - 2);
}

#[tokio::test(start_paused = true)]
async fn close_gives_a_call_beside_a_wait_for_a_slot_thirty_seconds_however_long_it_has_taken() {
    let queue = WorkQueue::builder().concurrency(2).build().unwrap();
    let (limit, ended) = (shared(ProvisioningLimit::new(0)), shared(Mutex::new(Vec::new())));
    let running = tokio::spawn(queue.run_owned(move |key| async move {
        let call = async {
            sleep(secs(key)).await;
            ended.lock().unwrap().push(key);
        };
        tokio::join!(limit.wait_for_slot(key), call);
        Action::done()
    }));
    queue.add(329);
    sleep(secs(300)).await;
    queue.close();
    running.await.unwrap();
    assert_eq!(*ended.lock().unwrap(), [329]);
}
