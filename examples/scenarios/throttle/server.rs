//! A model of one budget of an API. It shares no code with `Throttle`, and so can judge it.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// A 429.
pub struct TooManyRequests {
    pub retry_after: Duration,
}

/// Accepts at most `limit` calls in any span of `window`. A refused call costs nothing.
pub struct Budget {
    limit: usize,
    window: Duration,
    expiries: VecDeque<Instant>,
}

impl Budget {
    pub fn new(limit: u32, window: Duration) -> Self {
        Self { limit: limit as usize, window, expiries: VecDeque::new() }
    }

    pub fn call(&mut self) -> Result<(), TooManyRequests> {
        let now = Instant::now();
        while self.expiries.front().is_some_and(|&expiry| expiry <= now) {
            self.expiries.pop_front();
        }
        if self.expiries.len() == self.limit {
            return Err(TooManyRequests { retry_after: self.expiries[0] - now });
        }
        self.expiries.push_back(now + self.window);
        Ok(())
    }
}
