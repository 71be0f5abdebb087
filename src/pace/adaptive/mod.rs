//! A concurrency that finds itself: a state machine that is given each call's end, and the time.
//!
//! The limit is the lower of two. `search` looks for the least that gives full throughput, and
//! `ceiling` keeps below what the backend refuses.

mod ceiling;
mod search;
#[cfg(test)]
mod tests;
mod window;

use self::ceiling::Ceiling;
use self::search::Search;
use crate::ConfigError;
use crate::time::Tick;

/// The bounds of a concurrency that finds itself, for
/// [`WorkQueueBuilder::adaptive`](crate::WorkQueueBuilder::adaptive) and
/// [`AdaptiveLimit`](crate::AdaptiveLimit). They are its only settings.
///
#[doc = include_str!("../../../docs/adaptive.md")]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Adaptive {
    min: usize,
    max: usize,
}

impl Adaptive {
    /// From `min` to `max` calls at once. A zero, or bounds in the wrong order, are a
    /// [`ConfigError`] where they are put to use.
    pub const fn between(min: usize, max: usize) -> Self {
        Self { min, max }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if self.min == 0 {
            Err(ConfigError::new("adaptive minimum", self.min, "be at least 1"))
        } else if self.max < self.min {
            Err(ConfigError::new("adaptive maximum", self.max, "be at least the minimum"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn clamp(&self, limit: usize) -> usize {
        limit.clamp(self.min, self.max)
    }
}

/// What a call's end says about the backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Answer {
    Served,
    Overloaded,
    /// The caller's last call was overloaded too, so the fault may be its own.
    OverloadedAgain,
    Nothing,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    serial: u64,
    pub(crate) started: Tick,
}

#[derive(Debug)]
pub(crate) struct Tuner {
    bounds: Adaptive,
    search: Search,
    ceiling: Ceiling,
    calls: Calls,
}

#[derive(Debug, Clone, Copy, Default)]
struct Calls {
    in_flight: usize,
    last_serial: u64,
    /// The latest call that took the last room.
    last_to_fill: u64,
}

impl Tuner {
    /// The bounds must be valid.
    pub(crate) fn new(bounds: Adaptive, start: usize) -> Self {
        let search = Search::new(bounds.clamp(start));
        Self { bounds, search, ceiling: Ceiling::default(), calls: Calls::default() }
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.search.level().min(self.ceiling.limit()).max(self.bounds.min)
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.calls.in_flight
    }

    pub(crate) fn has_room(&self) -> bool {
        self.calls.in_flight < self.limit()
    }

    /// Whether it is any different from a new one, apart from the calls in flight.
    pub(crate) fn has_learnt(&self) -> bool {
        self.calls.last_to_fill > 0 || self.ceiling != Ceiling::default()
    }

    /// Whether overloads keep the limit lower than it would be.
    pub(crate) fn is_held_back(&self) -> bool {
        self.ceiling.limit() < self.search.level()
    }

    /// No call may begin before this. It lies ahead only in an outage.
    #[inline]
    pub(crate) fn next_start(&self) -> Tick {
        self.ceiling.next_probe()
    }

    /// Forgets what has been learnt, and starts from `limit`.
    pub(crate) fn restart_at(&mut self, limit: usize) {
        *self = Self { calls: self.calls, ..Self::new(self.bounds, limit) };
    }

    pub(crate) fn begin(&mut self, now: Tick) -> Call {
        self.calls.in_flight += 1;
        self.calls.last_serial += 1;
        if self.calls.in_flight >= self.limit() {
            self.calls.last_to_fill = self.calls.last_serial;
        }
        self.ceiling.note_start(now);
        Call { serial: self.calls.last_serial, started: now }
    }

    pub(crate) fn end(&mut self, call: Call, answer: Answer, now: Tick) {
        self.calls.in_flight -= 1;
        // Only a call during which the limit was reached says what that limit does.
        let (limit, was_limited) = (self.limit(), self.calls.last_to_fill >= call.serial);
        let mut latency = None;
        match answer {
            Answer::Served => {
                self.ceiling.note_served(was_limited, self.search.level());
                latency = was_limited.then(|| now.since(call.started).as_secs_f64());
            }
            Answer::Overloaded => self.ceiling.lower(limit, self.calls.in_flight, self.bounds, now),
            Answer::OverloadedAgain => self.ceiling.prolong_outage(now),
            Answer::Nothing => {}
        }
        self.search.note_end(call.serial, latency, limit, self.calls, self.bounds);
    }
}
