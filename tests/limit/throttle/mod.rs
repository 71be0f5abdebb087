mod explaining;
mod live_changes;
mod rates;
mod server_says;
mod several_keys;
mod waiting;

use std::time::Duration;

use keylane::{Rate, Throttle};

fn throttle(rate: Rate) -> Throttle<&'static str> {
    Throttle::new(rate).unwrap()
}

/// Spends all that the key has, and says how much that was.
fn drain(throttle: &Throttle<&'static str>, key: &'static str) -> usize {
    (0..100_000).take_while(|_| throttle.try_acquire(key).is_ok()).count()
}

#[track_caller]
fn wait(throttle: &Throttle<&'static str>, key: &'static str) -> Duration {
    throttle.try_acquire(key).unwrap_err().wait()
}
