//! A run that is in an urgent key's way does not wait behind a backlog.

use futures::{StreamExt, stream::FuturesUnordered};
use keylane::{KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore, SingleFlight};

use super::*;

/// What the keys with one number share.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Shared {
    Mutex,
    PlainMutex,
    TriedMutex,
    SeveralKeys,
    Map,
    RwLock,
    Call,
    Group,
}

#[derive(Default)]
struct Locks {
    mutex: KeyedMutex<u32>,
    map: KeyedMap<u32, ()>,
    rw: KeyedRwLock<u32>,
    flights: SingleFlight<u32, ()>,
}

async fn take_turn_holding(shared: Shared, locks: &Locks, key: Key, budget: &Budget) {
    let (is_listed, vm) = (key.0 == 'l', key.1);
    let _held: Box<dyn Send> = match shared {
        Shared::PlainMutex if is_listed => Box::new(locks.mutex.lock(vm).await),
        Shared::TriedMutex if is_listed => Box::new(locks.mutex.try_lock(vm).unwrap()),
        Shared::SeveralKeys => Box::new(step_aside(locks.mutex.lock_all([vm, vm + 5000])).await),
        Shared::Map => Box::new(step_aside(locks.map.lock(vm)).await),
        Shared::RwLock if is_listed => Box::new(step_aside(locks.rw.read(vm)).await),
        Shared::RwLock => Box::new(step_aside(locks.rw.write(vm)).await),
        Shared::Call => {
            return step_aside(locks.flights.run(vm, async { step_aside(budget.turn()).await }))
                .await;
        }
        Shared::Group => Box::new(()),
        _ => Box::new(step_aside(locks.mutex.lock(vm)).await),
    };
    step_aside(budget.turn()).await;
}

/// Serves a queue whose runs note a call when `work` has ended.
fn serve_work<S: Send + Sync + 'static, Fut: Future<Output = ()> + Send + 'static>(
    queue: WorkQueueBuilder<Key>,
    state: S,
    work: impl Fn(Key, Arc<S>) -> Fut + Send + 'static,
) -> (WorkQueue<Key>, Calls) {
    let (calls, state) = (Calls::new(), Arc::new(state));
    let noted = calls.clone();
    let queue = serve(queue, move |key| {
        let (work, calls) = (work(key, state.clone()), noted.clone());
        async move {
            work.await;
            calls.note(key);
            Action::done()
        }
    });
    (queue, calls)
}

fn add_high(queue: &WorkQueue<Key>, key: Key) {
    queue.add_with(key, AddOptions::new().priority(Priority::High));
}

fn keys(calls: &Calls) -> Vec<Key> {
    calls.all().iter().map(|call| call.0).collect()
}

#[tokio::test(start_paused = true)]
async fn the_holder_that_a_high_key_waits_for_is_next() {
    use Shared::*;
    for shared in [Mutex, PlainMutex, TriedMutex, SeveralKeys, Map, RwLock, Call, Group] {
        for budget in Budget::both() {
            let group = move |key: &Key| (shared == Group).then_some(key.1);
            let (queue, calls) = serve_work(
                WorkQueue::builder().group_by(group, 1),
                (Locks::default(), budget.clone()),
                move |key, it| async move { take_turn_holding(shared, &it.0, key, &it.1).await },
            );
            add(&queue, 'l', 1000, Priority::Low);
            line_up().await;
            add_high(&queue, ('h', 900));
            turns(2).await;
            assert_eq!(
                keys(&calls)[..3],
                [('l', 0), ('l', 900), ('h', 900)],
                "{shared:?}, {budget:?}"
            );
            queue.abort().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_holder_that_a_quiet_tenant_waits_for_goes_in_its_turn() {
    use Shared::*;
    for shared in [Mutex, PlainMutex, TriedMutex, SeveralKeys, Map, RwLock, Call, Group] {
        for budget in Budget::both() {
            let group = move |key: &Key| (shared == Group).then_some(key.1);
            let (queue, calls) = serve_work(
                fair().group_by(group, 1),
                (Locks::default(), budget.clone()),
                move |key, it| async move { take_turn_holding(shared, &it.0, key, &it.1).await },
            );
            add(&queue, 'l', 1000, Priority::Normal);
            line_up().await;
            queue.add(('q', 900));
            // A round for the holder, and one for the key.
            turns(4).await;
            assert_eq!(calls.of('q'), 1, "{shared:?}, {budget:?}: {:?}", keys(&calls));
            queue.check_invariants();
            queue.abort().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenants_turn_passes_along_a_line_of_busy_ones() {
    for budget in Budget::both() {
        let state = (KeyedMutex::new(), budget.clone());
        let (queue, calls) = serve_work(fair(), state, |key, it| async move {
            let _host = step_aside(it.0.lock(key.1)).await;
            step_aside(it.1.turn()).await;
        });
        "abc".chars().for_each(|tenant| add(&queue, tenant, 1000, Priority::Normal));
        line_up().await;
        queue.add(('q', 900));
        // A round of four tenants for each of the three before it, and one for the key.
        turns(16).await;
        assert_eq!(calls.of('q'), 1, "{budget:?}: {:?}", keys(&calls));
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_keeps_a_place_that_is_better_than_its_lenders() {
    for budget in Budget::both() {
        let state = (KeyedMutex::new(), budget.clone());
        let (queue, calls) = serve_work(fair(), state, |key, it| async move {
            let _host = step_aside(it.0.lock(key.1)).await;
            step_aside(it.1.turn()).await;
        });
        add(&queue, 'l', 1000, Priority::Normal);
        queue.add(('m', 5000));
        line_up().await;
        (5001..5100).chain([3]).for_each(|host| queue.add(('m', host)));
        turns(8).await;
        assert!(keys(&calls).contains(&('l', 3)), "{budget:?}: {:?}", keys(&calls));
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_in_a_quiet_tenants_way_gets_a_worker_in_its_turn() {
    let queue = fair().concurrency(1).group_by(|key: &Key| Some(key.1), 1);
    let (queue, calls) = serve_work(queue, (), |key, _| async move {
        if key.0 == 'l' {
            step_aside(sleep(TURN / 4)).await;
        }
        sleep(TURN).await;
    });
    add(&queue, 'l', 100, Priority::Normal);
    line_up().await;
    queue.add(('q', 90));
    turns(5).await;
    assert_eq!(calls.of('q'), 1, "{:?}", keys(&calls));
    queue.check_invariants();
}

#[tokio::test(start_paused = true)]
async fn a_priority_passes_along_a_line_and_through_a_second_lock() {
    for budget in Budget::both() {
        let state = (KeyedMutex::new(), budget.clone());
        let (queue, calls) = serve_work(WorkQueue::builder(), state, |key, it| async move {
            let _outer = if key.0 == 'l' { None } else { Some(step_aside(it.0.lock(5000)).await) };
            let _inner = step_aside(it.0.lock(key.1)).await;
            step_aside(it.1.turn()).await;
        });
        add(&queue, 'l', 1000, Priority::Low);
        for key in [('m', 900), ('m', 800)] {
            queue.add_with(key, AddOptions::new().priority(Priority::Low));
        }
        line_up().await;
        add_high(&queue, ('h', 2000));
        turns(6).await;
        let order =
            [('l', 0), ('l', 900), ('m', 900), ('l', 800), ('m', 800), ('h', 2000), ('l', 1)];
        assert_eq!(keys(&calls), order, "{budget:?}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_oldest_holder_of_a_semaphore_inherits() {
    for budget in Budget::both() {
        let state = (KeyedSemaphore::new(100), budget.clone());
        let (queue, calls) = serve_work(WorkQueue::builder(), state, |key, it| async move {
            let _permit =
                if key.0 == 'b' { None } else { Some(step_aside(it.0.acquire(())).await) };
            step_aside(it.1.turn()).await;
        });
        add(&queue, 'b', 100, Priority::Low);
        add(&queue, 'l', 100, Priority::Low);
        line_up().await;
        add_high(&queue, ('h', 0));
        turns(4).await;
        assert_eq!(keys(&calls)[..3], [('b', 0), ('l', 0), ('h', 0)], "{budget:?}");
        assert!(calls.of('l') <= 2, "{budget:?}: {}", calls.tenants());
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_loan_ends_with_the_lock() {
    for budget in Budget::both() {
        let state = (KeyedMutex::new(), budget.clone());
        let (queue, calls) = serve_work(WorkQueue::builder(), state, |_, it| async move {
            let guard = step_aside(it.0.lock(())).await;
            sleep(millis(1)).await;
            drop(guard);
            step_aside(it.1.turn()).await;
        });
        add(&queue, 'l', 50, Priority::Low);
        sleep(millis(1)).await;
        add_high(&queue, ('h', 0));
        line_up().await;
        turns(1).await;
        assert_eq!(calls.tenants(), "lh", "{budget:?}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_add_raises_the_waits_of_a_fan_out() {
    for budget in Budget::both() {
        let (queue, calls) = serve_work(WorkQueue::builder(), budget.clone(), |_, it| async move {
            step_aside(FuturesUnordered::from_iter([it.turn(), it.turn()]).count()).await;
        });
        add(&queue, 'l', 100, Priority::Low);
        line_up().await;
        add_high(&queue, ('l', 70));
        turns(2).await;
        assert_eq!(keys(&calls), [('l', 70)], "{budget:?}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_newest_follower_inherits_as_soon_as_a_call_falls_to_it() {
    let flights = Arc::new(SingleFlight::<(), ()>::new());
    let mut callers = [(); 2].map(|()| Box::pin(flights.run((), std::future::pending())));
    for caller in &mut callers {
        assert!(futures::poll!(caller).is_pending());
    }
    let (queue, calls) = serve_work(workers(1), flights.clone(), |key, flights| async move {
        match key.0 {
            'w' => sleep(TURN).await,
            _ => step_aside(flights.run((), async {})).await,
        }
    });
    add_high(&queue, ('h', 0));
    add(&queue, 'l', 1, Priority::Low);
    line_up().await;
    add(&queue, 'w', 100, Priority::Normal);
    line_up().await;

    // The oldest follower takes over, and gives up too.
    let [first, mut second] = callers;
    drop(first);
    assert!(futures::poll!(&mut second).is_pending());
    drop(second);
    turns(1).await;
    assert_eq!(calls.tenants(), "wlh");
}

#[tokio::test(start_paused = true)]
async fn a_run_in_a_high_keys_group_gets_the_next_worker_after_any_wait() {
    let queue = workers(1).group_by(|key: &Key| Some(key.1), 1);
    let (queue, calls) = serve_work(queue, (), |key, _| async move {
        if key.0 == 'l' {
            step_aside(sleep(TURN / 4)).await;
        }
        sleep(TURN).await;
    });
    add(&queue, 'l', 100, Priority::Low);
    line_up().await;
    add_high(&queue, ('h', 90));
    turns(3).await;
    assert_eq!(keys(&calls)[1..], [('l', 90), ('h', 90)]);
}
