//! The bookkeeping behind the metrics. A queue that reports none has no probe.

use std::time::Duration;

use super::RunId;
use super::entry::Id;
use super::id_map::IdMap;
use crate::time::Tick;

/// How often the ages of running items are published, as in client-go.
const REFRESH_PERIOD: Duration = Duration::from_millis(500);

/// What has happened since the last report. It is published after the mutex is released.
#[derive(Debug, Default)]
pub(in crate::queue) struct Report {
    pub(in crate::queue) depth_change: isize,
    pub(in crate::queue) adds: u64,
    pub(in crate::queue) retries: u64,
    pub(in crate::queue) queued_for: Option<Duration>,
    pub(in crate::queue) worked_for: Option<Duration>,
    /// The sum and the largest of the ages of the running items.
    pub(in crate::queue) ages: Option<(Duration, Duration)>,
}

#[derive(Default)]
pub(super) struct Probe {
    due_since: IdMap<Tick>,
    running_since: IdMap<Tick>,
    next_refresh: Tick,
    report: Report,
}

impl Probe {
    pub(super) fn came_due(&mut self, id: Id, at: Tick) {
        self.due_since.get_or_insert(id, || at);
        self.report.depth_change += 1;
        self.report.adds += 1;
    }

    pub(super) fn no_longer_due(&mut self, id: Id) -> Option<Tick> {
        self.due_since.remove(id).inspect(|_| self.report.depth_change -= 1)
    }

    pub(super) fn asked_with_delay(&mut self) {
        self.report.retries += 1;
    }

    pub(super) fn started(&mut self, id: Id, run: RunId, now: Tick) {
        self.report.queued_for = self.no_longer_due(id).map(|due| now.since(due));
        self.running_since.get_or_insert(run.get(), || now);
    }

    pub(super) fn ended(&mut self, run: RunId, now: Tick) {
        self.report.worked_for = self.running_since.remove(run.get()).map(|start| now.since(start));
        // No refresh is scheduled while nothing runs, so the gauges must reach zero now.
        if self.running_since.is_empty() {
            self.next_refresh = now;
        }
    }

    pub(super) fn follow(&mut self, from: Id, to: Id) {
        self.due_since.rename(from, to);
    }

    pub(super) fn next_refresh(&self, now: Tick) -> Tick {
        if self.running_since.is_empty() {
            Tick::NEVER
        } else if self.next_refresh <= now {
            // The report of the present call is about to refresh.
            now.after(REFRESH_PERIOD)
        } else {
            self.next_refresh
        }
    }

    pub(super) fn take_report(&mut self, now: Tick) -> Report {
        if self.next_refresh <= now {
            self.next_refresh = now.after(REFRESH_PERIOD);
            let ages = self.running_since.iter().map(|(_, &start)| now.since(start));
            self.report.ages = Some(ages.fold(Default::default(), |(sum, longest), age| {
                (age.saturating_add(sum), age.max(longest))
            }));
        }
        std::mem::take(&mut self.report)
    }
}
