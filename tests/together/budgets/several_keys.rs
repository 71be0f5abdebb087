//! Each key of a throttle shares its budget by itself, and a request for several has one rank at all.

use super::*;

const HOT: u32 = u32::MAX;
const FAST: u32 = u32::MAX - 1;

/// The keys that each run asks for, of a throttle on which only `FAST` allows more than 10 a second.
fn throttled(
    throttle: &Throttle<u32>,
    calls: &Calls,
    keys_of: fn(Key) -> Vec<u32>,
    action: fn() -> Action,
) -> WorkQueue<Key> {
    throttle.set_rate(FAST, Rate::bucket(200, secs(1), 1)).unwrap();
    let (throttle, calls) = (throttle.clone(), calls.clone());
    serve(fair(), move |key| {
        let (throttle, calls) = (throttle.clone(), calls.clone());
        async move {
            let keys = keys_of(key);
            step_aside(throttle.acquire_all(keys.iter().map(|&key| (key, 1)))).await.unwrap();
            throttle.check_invariants();
            if keys.contains(&HOT) {
                calls.note(key);
            }
            action()
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_waits_one_round_at_a_hot_key_whatever_other_keys_do() {
    let shapes: [fn(Key) -> Vec<u32>; 6] = [
        |key| vec![if key.0 == 'f' { FAST } else { HOT }],
        |key| if key.0 == 'f' { vec![FAST] } else { vec![key.1, HOT] },
        |key| if key.0 == 'f' { vec![FAST] } else { vec![key.1 % 50, HOT] },
        |key| if key.0 == 'f' { vec![FAST] } else { vec![HOT, key.1] },
        |key| match key.0 {
            'f' => vec![FAST],
            'q' => vec![HOT, FAST],
            _ => vec![HOT],
        },
        |key| match key.0 {
            'f' => vec![FAST],
            'q' => vec![FAST, HOT],
            _ => vec![HOT],
        },
    ];
    for (shape, keys_of) in shapes.into_iter().enumerate() {
        let calls = Calls::new();
        let queue =
            throttled(&Throttle::new(TEN_A_SECOND).unwrap(), &calls, keys_of, Action::requeue);
        add(&queue, 'a', 300, Priority::Normal);
        add(&queue, 'f', 20, Priority::Normal);
        line_up().await;
        turns(30).await;
        queue.add(('q', 20));
        turns(2).await;
        assert_eq!(calls.of('q'), 1, "shape {shape}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_with_a_backlog_at_a_fast_key_waits_one_round_at_a_slow_one() {
    let keys_of = |key| match key {
        ('f', 1000) => vec![HOT, FAST],
        ('f', _) => vec![FAST],
        _ => vec![HOT],
    };
    let calls = Calls::new();
    let queue = throttled(&Throttle::new(TEN_A_SECOND).unwrap(), &calls, keys_of, Action::requeue);
    add(&queue, 'a', 5, Priority::Normal);
    add(&queue, 'f', 5, Priority::Normal);
    sleep(secs(30)).await;
    line_up().await;
    queue.add(('f', 1000));
    turns(3).await;
    assert!(calls.of('f') >= 1);
}

#[tokio::test(start_paused = true)]
async fn an_overdue_request_is_overdue_at_all_its_keys() {
    let keys_of = |key: Key| if key.1 % 2 == 0 { vec![0, HOT] } else { vec![HOT, 0] };
    let calls = Calls::new();
    let queue = throttled(&Throttle::new(TEN_A_SECOND).unwrap(), &calls, keys_of, Action::done);
    add(&queue, 'h', 200, Priority::High);
    add(&queue, 'l', 20, Priority::Low);
    line_up().await;
    turns(100).await;
    assert_eq!(calls.len(), 101);
    assert!(calls.tenants()[1..].split('l').all(|high| high.len() <= 9), "{}", calls.tenants());
}

#[tokio::test(start_paused = true)]
async fn a_paused_queue_keeps_no_earlier_key_from_another() {
    let (throttle, calls) = (Throttle::new(TEN_A_SECOND).unwrap(), Calls::new());
    let [paused, other] =
        [(); 2].map(|()| throttled(&throttle, &calls, |key| vec![key.1, HOT], Action::done));
    add(&paused, 'a', 100, Priority::Normal);
    line_up().await;
    paused.pause();
    add(&other, 'b', 100, Priority::Normal);
    turns(100).await;
    assert_eq!((calls.of('a'), calls.of('b')), (1, 100));
    paused.resume();
    turns(100).await;
    assert_eq!(calls.of('a'), 100);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_tenants_clear_now_and_then_earns_them_no_turn_at_the_next() {
    let keys_of =
        |key: Key| if key.0 != 'a' && key.1 % 4 == 0 { vec![FAST, HOT] } else { vec![HOT] };
    let calls = Calls::new();
    let queue = throttled(&Throttle::new(TEN_A_SECOND).unwrap(), &calls, keys_of, Action::done);
    "afg".chars().for_each(|tenant| add(&queue, tenant, 200, Priority::Normal));
    line_up().await;
    turns(300).await;
    assert!(calls.of('a').abs_diff(100) <= 1, "{}", calls.tenants());
}
