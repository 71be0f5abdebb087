use keylane::{Rate, Throttle};
use tokio_test::assert_pending;
use tokio_test::task::spawn;

use crate::support::secs;

#[tokio::test(start_paused = true)]
async fn a_key_says_what_is_left_who_waits_and_how_long_it_is_paused() {
    let throttle = Throttle::named("wri\ntes", Rate::bucket(4, secs(60), 12)).unwrap();
    assert_eq!(
        throttle.explain("vm").to_string(),
        r#"12 of 12 left in the throttle "wri\ntes", 0 waiting"#
    );
    assert!(throttle.is_empty());

    throttle.try_acquire_many("vm", 12).unwrap();
    throttle.pause("vm", secs(30));
    let mut waiters = [(); 4].map(|()| spawn(throttle.acquire("vm")));
    waiters.iter_mut().for_each(|waiter| assert_pending!(waiter.poll()));
    let status = throttle.explain("vm");
    assert_eq!(
        status.to_string(),
        r#"0 of 12 left in the throttle "wri\ntes", paused for 30s, 4 waiting, a newcomer would wait 1m 15s"#
    );
    #[cfg(feature = "serde")]
    assert_eq!(
        serde_json::to_value(status).unwrap(),
        serde_json::json!({
            "throttle_name": "wri\ntes", "remaining": 0, "burst": 12, "waiting": 4, "paused_for": 30.0, "wait": 75.0,
        })
    );
}

#[test]
fn a_pause_with_no_end_says_so() {
    let throttle = super::throttle(Rate::window(3, secs(1)));
    throttle.pause("vm", std::time::Duration::MAX);
    assert_eq!(
        throttle.explain("vm").to_string(),
        "3 of 3 left in the throttle, paused until it is resumed, 0 waiting"
    );
}
