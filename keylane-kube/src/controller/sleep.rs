//! A sleep for durations that the user chooses.

use std::time::Duration;

/// Sleeps a day at a time, because tokio's timers do not reach arbitrarily far.
pub(super) async fn sleep(mut left: Duration) {
    while !left.is_zero() {
        let step = left.min(Duration::from_secs(24 * 60 * 60));
        tokio::time::sleep(step).await;
        left -= step;
    }
}
