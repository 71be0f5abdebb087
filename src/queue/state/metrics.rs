//! From the events of a step to what the series have to show.

use std::mem::take;
use std::time::Duration;

use super::event::Event;
use crate::queue::outcome::Outcome;
use crate::time::Tick;

/// How often the ages of running items are published, as in client-go.
const REFRESH_PERIOD: Duration = Duration::from_millis(500);

/// What has happened since the last report. Times are in seconds.
#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) depth_change: isize,
    pub(crate) adds: u64,
    pub(crate) retries: u64,
    pub(crate) queued_for: Option<f64>,
    pub(crate) ended: Option<(Outcome, f64)>,
    /// Boxed, since most reports have none.
    pub(crate) levels: Option<Box<Levels>>,
}

/// For the gauges that are set, and not moved by differences.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Levels {
    /// Counts the changes, since threads may publish them in any order.
    pub(crate) serial: u64,
    /// The sum and the largest of the ages of the runs that have a worker.
    pub(crate) ages: (Duration, Duration),
    pub(crate) concurrency: usize,
}

#[derive(Default)]
pub(crate) struct Metrics {
    /// The runs that have a worker.
    working: usize,
    next_refresh: Tick,
    levels: Levels,
    report: Report,
}

impl Metrics {
    #[inline(always)]
    pub(super) fn observe(&mut self, event: Event, now: Tick) {
        match event {
            Event::CameDue => {
                self.report.depth_change += 1;
                self.report.adds += 1;
            }
            Event::Withdrawn => self.report.depth_change -= 1,
            Event::Delayed => self.report.retries += 1,
            Event::Started { due_since, .. } => {
                self.report.depth_change -= 1;
                self.report.queued_for = Some(now.seconds_since(due_since));
                self.working += 1;
            }
            Event::SteppedAside { .. } => self.stop_working(now),
            Event::Returned { .. } => self.working += 1,
            Event::Refused { .. } | Event::Repeated { .. } => {}
            Event::Ended { terms, worked, was_aside, .. } => {
                self.report.ended = Some((terms.outcome, worked.as_secs_f64()));
                if !was_aside {
                    self.stop_working(now);
                }
            }
        }
    }

    #[inline]
    fn stop_working(&mut self, now: Tick) {
        self.working -= 1;
        // No refresh is scheduled while nothing runs, so the gauges must reach zero now.
        if self.working == 0 && self.levels.ages != Default::default() {
            self.next_refresh = now;
        }
    }

    pub(crate) fn next_refresh(&self, now: Tick) -> Tick {
        if self.working == 0 {
            Tick::NEVER
        } else if self.next_refresh <= now {
            // The report of the present call is about to refresh.
            now.after(REFRESH_PERIOD)
        } else {
            self.next_refresh
        }
    }

    /// `starts` has, for each run with a worker, when it would have begun had it never stood aside.
    #[inline(always)]
    pub(crate) fn take_report<S: Iterator<Item = Tick>>(
        &mut self,
        now: Tick,
        concurrency: usize,
        starts: impl FnOnce() -> S,
    ) -> Report {
        if self.next_refresh <= now || self.levels.concurrency != concurrency {
            self.update_levels(now, concurrency, starts());
        }
        // A copy of the whole would read across fields that were just written, which stalls.
        let report = &mut self.report;
        Report {
            depth_change: take(&mut report.depth_change),
            adds: take(&mut report.adds),
            retries: take(&mut report.retries),
            queued_for: report.queued_for.take(),
            ended: report.ended.take(),
            levels: report.levels.take(),
        }
    }

    #[cold]
    fn update_levels(&mut self, now: Tick, concurrency: usize, starts: impl Iterator<Item = Tick>) {
        let mut levels = Levels { concurrency, ..self.levels };
        if self.next_refresh <= now {
            self.next_refresh = now.after(REFRESH_PERIOD);
            let ages = starts.take(self.working).map(|start| now.since(start));
            levels.ages = ages.fold(Default::default(), |(sum, longest), age| {
                (age.saturating_add(sum), age.max(longest))
            });
        }
        if levels != self.levels {
            self.levels = Levels { serial: levels.serial + 1, ..levels };
            self.report.levels = Some(Box::new(self.levels));
        }
    }
}
