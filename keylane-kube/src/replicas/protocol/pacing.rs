//! When a replica makes its next write to a limit. Safety does not depend on any of this.
//!
//! A write fails if another lands during its round trip. Left to race, near replicas waste most of
//! their requests, and a far one never wins. So:
//!
//! 1. While slots are free, replicas write in the order of the wait queue, a round trip apart.
//! 2. The loser of a race pauses for a random few round trips.
//! 3. One that keeps losing posts a *reservation* in its side Lease. The others hold back until it
//!    has written, and again whenever it is first in the wait queue for a free slot.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Post;
use super::ledger::Ledger;
use crate::replicas::timing::Timing;

/// How many races in a row a replica loses before it posts a reservation.
const LOSSES_BEFORE_ASKING: u32 = 3;

/// What a side Lease of a limit stores.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Reservation {
    pub round_trip_millis: u32,
}

/// What a replica knows when it has something to write.
pub struct PacerInput<'a> {
    pub ledger: &'a Ledger,
    /// When this version of the ledger was first seen.
    pub seen: Instant,
    /// The slots that are free in it.
    pub free: usize,
    /// The revision of the last reservation that was served.
    pub served: u64,
    /// In the order in which they were made.
    pub requests: &'a [&'a Post<Reservation>],
    pub can_ask: bool,
    pub round_trip: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Write now, and record this revision as served.
    Write {
        served: u64,
    },
    /// Post a reservation.
    Ask,
    WaitUntil(Instant),
}

pub struct Pacer {
    replica: String,
    timing: Timing,
    /// The replica that is first in the wait queue while a slot is free, and since when.
    head: Option<(String, Instant)>,
    /// Since when this replica has had something to write.
    wanting_since: Option<Instant>,
    losses: u32,
    paused_until: Option<Instant>,
}

impl Pacer {
    pub fn new(replica: String, timing: Timing) -> Self {
        Self { replica, timing, head: None, wanting_since: None, losses: 0, paused_until: None }
    }

    /// Records the ledger as it is now, whether or not there is something to write.
    pub fn observe(&mut self, ledger: &Ledger, free: usize, now: Instant) {
        let head = ledger.wait_queue.first().filter(|head| free > 0 && **head != self.replica);
        if self.head.as_ref().map(|(known, _)| known) != head {
            self.head = head.map(|head| (head.clone(), now));
        }
    }

    /// When the replicas ahead in the wait queue lose their places, if the first goes on leaving a
    /// slot unused.
    ///
    /// It is sooner for those near the front. So the first live one acts first, and drops all the
    /// dead ones ahead of it at once.
    pub fn pass_over_at(&self, ledger: &Ledger) -> Option<Instant> {
        let (_, since) = self.head.as_ref()?;
        let others_ahead = ledger.position_of(&self.replica).saturating_sub(1);
        let max_wait = self.timing.renew_every();
        Some(
            *since
                + max_wait
                + max_wait.mul_f64(others_ahead as f64 / ledger.wait_queue.len() as f64),
        )
    }

    pub fn next(&mut self, at: &PacerInput<'_>, now: Instant) -> Decision {
        let wanting_since = *self.wanting_since.get_or_insert(now);
        let (mut served, mut start) = (at.served, at.seen);
        for request in at.requests.iter().filter(|request| request.revision > at.served) {
            served = request.revision;
            if request.by == self.replica {
                // By then the last write that began before the others saw the request is known.
                let quiet = request.seen + at.round_trip / 4;
                return if now < quiet {
                    Decision::WaitUntil(quiet)
                } else {
                    Decision::Write { served }
                };
            }
            start = start.max(request.seen) + self.length_of(&request.body);
            if now < start {
                return Decision::WaitUntil(start);
            }
        }
        if self.losses >= LOSSES_BEFORE_ASKING && at.can_ask {
            self.losses = 0;
            return Decision::Ask;
        }

        let slow_head = self.head.as_ref().and_then(|(head, since)| {
            let request = at.requests.iter().find(|request| request.by == *head)?;
            Some(*since + self.length_of(&request.body))
        });
        let ahead = at.ledger.position_of(&self.replica).min(at.free) as u32;
        let queue_length = at.ledger.wait_queue.len() as u32;
        let in_order =
            (at.seen + at.round_trip * ahead).min(wanting_since + at.round_trip * queue_length);
        let is_first = at.free > 0 && at.ledger.wait_queue.first() == Some(&self.replica);
        let paused = self.paused_until.filter(|_| !is_first);
        match [slow_head, paused].into_iter().flatten().fold(in_order, Instant::max) {
            until if now < until => Decision::WaitUntil(until),
            _ => Decision::Write { served },
        }
    }

    /// How long the others hold back: enough for its replica to see the reservation, lose to a
    /// write that was under way, and write again.
    fn length_of(&self, request: &Reservation) -> Duration {
        let round_trip = Duration::from_millis(request.round_trip_millis.into());
        (3 * round_trip + Duration::from_millis(20)).min(self.timing.request_timeout())
    }

    /// `jitter` is a random number from 0 to 1.
    pub fn lost_race(&mut self, round_trip: Duration, jitter: f64, now: Instant) {
        self.losses = self.losses.saturating_add(1);
        let longest = round_trip * (1 << self.losses.min(LOSSES_BEFORE_ASKING));
        self.paused_until = Some(now + longest.mul_f64(jitter));
    }

    /// The write has succeeded, or is no longer needed.
    pub fn finished(&mut self) {
        (self.wanting_since, self.losses, self.paused_until) = (None, 0, None);
    }
}
